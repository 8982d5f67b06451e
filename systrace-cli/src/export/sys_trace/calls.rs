//! `hbm/`, `io/` and `Mutex/`, in which each call is one entry.

use std::io;

use serde_json::json;
use systrace_recording::{Event, History, Kind, Language, Space, arg};

use super::{
    Output, Owner, microseconds, omissions,
    schema::{Block, FileCall, Io, NativeFrame, OPEN, ProcMem},
    thread_name,
};

pub const MUTEX: &str = "Mutex";
const MAX_FRAMES: usize = 32;

pub fn memory(owner: &Owner, event: &Event, output: &mut Output) -> io::Result<()> {
    let memory = match &event.kind {
        Kind::Alloc(memory) | Kind::Free(memory) => memory,
        Kind::Instant { size: Some(_) } => return output.omissions.skip(omissions::FAILED),
        _ => return Ok(()),
    };
    let is_hbm = memory.space() == Space::Device && event.arg(arg::TENSOR).is_none();
    let Some(address) = memory.address.filter(|_| is_hbm) else {
        return output.omissions.skip(omissions::NOT_HBM);
    };
    let (batch, stage) = owner.stages.at(event.start_ns);
    let mut block = Block { address, batch, stage, ..Block::default() };
    let mut message = ProcMem { rank: owner.number, ..ProcMem::default() };
    if let Kind::Alloc(_) = event.kind {
        (block.size, block.frames) = (memory.size.unwrap_or(0), native_frames(event));
        message.allocs.push(block);
    } else {
        message.frees.push(block);
    }
    output.write(owner, &message)
}

fn native_frames(event: &Event) -> Vec<NativeFrame> {
    let native =
        event.stack.iter().flat_map(|it| it.iter()).filter(|it| it.lang == Language::Native);
    let mut frames = Vec::from_iter(native.filter_map(|frame| {
        Some(NativeFrame { offset: frame.offset?, library: frame.module.as_deref()?.into() })
    }));
    // Inlined functions share an address.
    frames.dedup();
    frames.truncate(MAX_FRAMES);
    frames
}

pub fn file_call(
    owner: &Owner,
    node: &History,
    span: &Event,
    output: &mut Output,
) -> io::Result<()> {
    let sort = match &*span.name {
        "read" | "pread64" | "readv" | "preadv" | "preadv2" => 1,
        "write" | "pwrite64" | "writev" | "pwritev" | "pwritev2" => 2,
        "rename" | "renameat" | "renameat2" => 9,
        "open" | "openat" | "openat2" | "creat" if !output.options.json => OPEN,
        "close" => 11,
        "fsync" | "fdatasync" => 12,
        "mkdir" | "mkdirat" => 13,
        "rmdir" => 14,
        "unlink" | "unlinkat" => 15,
        _ => return output.omissions.skip(omissions::UNTYPED),
    };
    let Some((start_ns, end_ns)) = output.edges(node, span) else { return Ok(()) };
    let (batch, stage) = owner.stages.at(span.start_ns);
    let call = FileCall {
        start_us: microseconds(start_ns),
        duration_us: microseconds(end_ns) - microseconds(start_ns),
        batch,
        stage,
        sort,
        rank: owner.number,
        path: span.text(arg::PATH).map(|path| path.to_string()).unwrap_or_default(),
    };
    output.write(owner, &Io { call })
}

pub fn is_of_pthread(span: &Event) -> bool {
    ["pthread_", "sem_"].iter().any(|start| span.name.starts_with(start))
}

pub fn lock_call(
    owner: &Owner,
    node: &History,
    span: &Event,
    output: &mut Output,
) -> io::Result<()> {
    let Some((start_ns, end_ns)) = output.edges(node, span) else { return Ok(()) };
    let entry = json!({
        "cat": "pthread_sync", "name": span.name, "ph": "X",
        "ts": microseconds(start_ns), "dur": (end_ns - start_ns) as f64 / 1e3,
        "pid": owner.number.to_string(), "tid": format!("{MUTEX}_{}", span.tid),
        "args": { "comm": thread_name(node, span) },
    });
    let file = owner.chrome_trace(MUTEX, "{\"traceEvents\": [\n", "\n]}\n");
    output.files.append(file, entry.to_string().as_bytes())
}
