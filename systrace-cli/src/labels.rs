//! What frames and threads are called in the output. Their text may hold any character.

use systrace_timeline::{
    Frame, Job, Language,
    proto::{Process, process::Part},
};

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

/// The line that a user can change: the innermost that is in no installed package.
pub fn culprit(stack: Option<&[Frame]>) -> String {
    let stack = stack.unwrap_or_default();
    let mut python = stack.iter().filter(|frame| frame.lang == Language::Python);
    let is_installed = |file: &str| {
        file.starts_with("<frozen ")
            || ["/site-packages/", "/dist-packages/", "/lib/python"]
                .iter()
                .any(|part| file.contains(part))
    };
    let own =
        python.clone().find(|frame| frame.file.as_deref().is_some_and(|file| !is_installed(file)));
    own.or_else(|| python.next()).or(stack.first()).map_or("(no stack)".into(), located)
}

/// Such as `rank 3`.
pub fn process(process: &Process) -> String {
    match (process.part(), &process.rank) {
        (Part::Worker, Some(rank)) => format!("workers of rank {}", rank.number),
        (_, Some(rank)) => format!("rank {}", rank.number),
        (_, None) => format!("process {} (pid {})", process.name, process.pid),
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
