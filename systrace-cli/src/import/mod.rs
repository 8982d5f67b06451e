//! `systrace import`: a vendor's trace becomes a recording, which readers join to the daemon's.
//!
//! A trace says what its times and numbers mean only further on, or in other files. So it is
//! first read into a [`Spool`] on disk, and written from that.

mod chrome;
mod draft;
mod flight_recorder;
mod input;
mod json;
mod links;
mod number;
mod pickle;
mod rocprof_csv;
mod rocprof_json;
mod spool;
mod write;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use systrace_recording::{Recording, proto::Process};

use self::{draft::Draft, input::explain, json::Json, spool::Spool};

const EDITED_REMEDY: &str = "Give the file as the profiler wrote it";
const NOT_A_TRACE: &str = "it is not a trace that can be imported. Give the JSON of torch.profiler, \
    the JSON or CSV of rocprofv3, msprof's trace_view.json, or a folder of a Flight Recorder's dumps";

#[derive(clap::Args)]
pub struct Options {
    /// The JSON of torch.profiler, the JSON or a CSV file of rocprofv3, or msprof's
    /// trace_view.json, gzipped or not. Or a dump of PyTorch's Flight Recorder, or a folder of them
    file: PathBuf,
    /// The daemon's --output to add it to, or a new folder
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// The rank that it is of [default: what the trace says]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
}

/// What a trace says of itself.
#[derive(Default)]
struct TraceInfo {
    tool: &'static str,
    /// What is to be added to its times to get Unix time. `None` if they count from the boot.
    base_ns: Option<u64>,
    host: Option<String>,
    pid: Option<u32>,
    rank: Option<u32>,
    world_size: Option<u32>,
    notes: Vec<String>,
}

/// Returns what to tell the user.
pub fn run(Options { file, output, rank }: &Options) -> Result<Vec<String>> {
    let unwritable = || {
        format!(
            "cannot write to {}. Give --output a writable folder with free space",
            output.display()
        )
    };
    let draft = Draft::create(output).with_context(unwritable)?;
    if file.is_dir() || flight_recorder::is_dump(file) {
        return flight_recorder::write(&flight_recorder::read(file, *rank)?, output, &draft)
            .with_context(unwritable);
    }
    let mut spool = Spool::new(output).with_context(unwritable)?;
    let mut info =
        read(file, &mut spool).with_context(|| format!("cannot import {}", file.display()))?;
    spool.flush().with_context(unwritable)?;
    ensure!(
        !spool.is_empty(),
        "cannot import {}: it holds no kernel, copy, collective or range. Profile again, with the device's activity on",
        file.display()
    );
    info.rank = rank.or(info.rank);
    let written = write::write(spool, &info, file, draft).with_context(unwritable)?;
    let folder = output.join(&written.folder);
    let mut sentences = vec![format!("imported {} into {}", written.counts, folder.display())];
    sentences.extend(info.notes.iter().cloned().chain(written.notes));
    sentences.extend(describe_join(output, &written.folder, &info));
    Ok(sentences)
}

fn read(path: &Path, spool: &mut Spool) -> Result<TraceInfo> {
    let mut input = input::open(path)?;
    let start = loop {
        let bytes = input.fill_buf().map_err(explain)?;
        let length = bytes.len();
        ensure!(length > 0, "it is empty. Wait for the profiler to finish, or copy it again");
        match bytes.trim_ascii_start().first() {
            Some(&first) => break first,
            None => input.consume(length),
        }
    };
    if !matches!(start, b'{' | b'[') {
        return rocprof_csv::read(path, input, spool);
    }
    let (mut json, mut trace, mut rocprof) = (Json::new(input), chrome::Trace::default(), None);
    if start == b'[' {
        trace.read_events(&mut json, spool)?;
    } else {
        json.each_member(|json, key| match key {
            rocprof_json::KEY => rocprof_json::read(json, spool).map(|info| rocprof = Some(info)),
            _ => trace.read_member(json, key, spool),
        })?;
    }
    json.expect_the_end()?;
    match rocprof {
        Some(info) => Ok(info),
        None if trace.is_known() => trace.info(spool),
        None => bail!(NOT_A_TRACE),
    }
}

/// Which recording readers will join it to.
fn describe_join(output: &Path, folder: &str, info: &TraceInfo) -> Option<String> {
    let recording = Recording::open(&[output]).ok()?;
    let (job, import) = recording
        .nodes
        .iter()
        .find_map(|job| Some((job, job.imports.iter().find(|it| it.folder == folder)?)))?;
    if job.import.is_none() {
        let Process { pid, rank, .. } = job.processes.get(&import.process)?;
        let who = rank.as_ref().map(|rank| format!("rank {}, ", rank.number)).unwrap_or_default();
        return Some(format!("it joins {who}pid {pid} of {}", job.folder.display()));
    }
    let remedy =
        if info.rank.is_some() { "" } else { ". If its pid is a container's, give --rank" };
    let has_recordings = recording.nodes.iter().any(|job| job.import.is_none());
    has_recordings.then(|| {
        format!("it stands alone, as no recording there has its process at its time{remedy}")
    })
}
