//! What frames and threads are called in the output. Their text may hold any character.

use systrace_timeline::{Frame, Job, Language, proto::Process};

/// With its line, or else its place in its library.
pub fn located(frame: &Frame) -> String {
    let function = frame.function.as_deref().unwrap_or("(unknown)");
    match frame {
        Frame { file: Some(file), line: Some(line), .. } => format!("{function} ({file}:{line})"),
        Frame { file: Some(file), .. } => format!("{function} ({file})"),
        Frame { module: Some(module), offset: Some(offset), .. } => {
            format!("{function} ({module}+{offset:#x})")
        }
        Frame { lang: Language::Kernel, .. } => format!("{function} (kernel)"),
        Frame { lang: Language::Python, .. } => format!("{function} (Python)"),
        _ => function.into(),
    }
}

/// For adding up samples: Python by its line, and other code by its function.
pub fn summed(frame: &Frame) -> String {
    match (frame.lang, &frame.function, &frame.module) {
        (Language::Python, ..) | (_, None, None) => located(frame),
        (_, Some(function), _) => function.to_string(),
        (_, None, Some(module)) => format!("({})", file_name(module)),
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn thread_name<'a>(job: &'a Job, process: &Process, tid: u32) -> &'a str {
    job.threads.get(&(process.id, tid)).map_or("thread", String::as_str)
}

/// Alike in all ranks.
pub fn thread_kind(job: &Job, process: &Process, tid: u32) -> String {
    if tid == process.pid {
        "main thread".into()
    } else {
        format!("thread {}", thread_name(job, process, tid))
    }
}
