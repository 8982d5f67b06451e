//! Messages on standard error.

use std::{
    fmt,
    io::{self, Write as _},
};

use log::Level;
use systrace_recording::redact;

/// Shows warnings and errors, or what `$SYSTRACE_LOG` selects.
pub fn init() {
    env_logger::Builder::from_env(
        env_logger::Env::new().filter_or("SYSTRACE_LOG", "systrace=warn"),
    )
    .format(|out, record| {
        let level = match record.level() {
            Level::Warn => "warning".into(),
            level => level.as_str().to_lowercase(),
        };
        writeln!(out, "{level}: {}", redact(&record.args().to_string()))
    })
    .init();
}

/// Writes a line in one piece, because a job may share the stream. Unlike `eprintln!`, this
/// survives a closed pipe.
pub fn log_line(line: fmt::Arguments<'_>) {
    let _ = io::stderr().write_all(format!("{}\n", redact(&line.to_string())).as_bytes());
}
