//! What frames and threads are called in the output. Their text may hold any character.

use systrace_recording::{
    Frame, History, Language,
    proto::{Process, process::Part},
    words::{file_name, from_own_line},
};

/// For adding up samples: Python by its line, and other code by its function.
pub fn summed(frame: &Frame) -> String {
    match (frame.lang, &frame.function, &frame.module) {
        (Language::Python, ..) | (_, None, None) => frame.located(),
        (_, Some(function), _) => function.to_string(),
        (_, None, Some(module)) => format!("({})", file_name(module)),
    }
}

/// The line that a user can change: the innermost that is in no installed package.
pub fn culprit(stack: Option<&[Frame]>) -> String {
    from_own_line(stack.unwrap_or_default()).first().map_or("(no stack)".into(), Frame::located)
}

/// Such as `rank 3`.
pub fn process(process: &Process) -> String {
    match (process.part(), &process.rank) {
        (Part::Worker, Some(rank)) => format!("workers of rank {}", rank.number),
        (_, Some(rank)) => format!("rank {}", rank.number),
        (_, None) => format!("process {} (pid {})", process.name, process.pid),
    }
}

/// The name that a thread gave itself.
pub fn thread_name<'a>(node: &'a History, process: &Process, tid: u32) -> &'a str {
    node.threads.get(&(process.id, tid)).map_or("thread", String::as_str)
}

/// A name for the thread that is the same in all ranks.
pub fn thread_kind(node: &History, process: &Process, tid: u32) -> String {
    if tid == process.pid {
        "main thread".into()
    } else {
        format!("thread {}", thread_name(node, process, tid))
    }
}

/// Such as `rank 3`, or else `pid 4121`.
pub fn who(rank: Option<u32>, pid: u32) -> String {
    rank.map_or(format!("pid {pid}"), |number| format!("rank {number}"))
}
