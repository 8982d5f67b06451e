//! `systrace-daemon`: records a running training job from outside, with eBPF.
//!
//! `docs/architecture.md` shows how the parts fit together.

mod binary;
mod caller;
mod catalog;
mod check;
mod clock;
mod collectors;
mod config;
mod control;
mod kernel;
mod metrics;
mod options;
mod python;
mod recorder;
mod service;
mod stacks;
mod supervise;
mod target;
mod telemetry;
mod trace;
mod tracker;
mod windows;

use std::{
    fmt,
    io::{self, Write as _},
    process::ExitCode,
};

use anyhow::Result;
use clap::CommandFactory as _;

use crate::{
    caller::Caller,
    options::Options,
    supervise::{Signals, supervise},
    target::{Target, tree},
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    systrace_manual::write_if_asked(Options::command);
    start().await.unwrap_or_else(|error| {
        say(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

async fn start() -> Result<ExitCode> {
    let options = config::load()?;
    if options.symbol_server {
        return Ok(stacks::symbol_server::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS));
    }
    if let Some(vendor) = options.telemetry_reader {
        return Ok(telemetry::read(vendor, &options.driver_root));
    }
    env_logger::Builder::from_env(
        env_logger::Env::new().filter_or("SYSTRACE_LOG", "systrace=warn"),
    )
    .format(|out, record| {
        let level = if record.level() == log::Level::Warn {
            "warning".into()
        } else {
            record.level().as_str().to_lowercase()
        };
        writeln!(out, "{level}: {}", record.args())
    })
    .init();
    if options.check {
        return Ok(check::run(&options));
    }
    let caller = Caller::identify();
    if options.discover {
        return service::run(options, caller.owner).await;
    }
    if options.supervised.is_some() {
        // Some may have been short-lived.
        let roots: Vec<_> =
            options.pid.iter().filter_map(|&pid| tree::open_named(pid).ok()).collect();
        if roots.is_empty() {
            return Ok(ExitCode::SUCCESS);
        }
        let signals = Signals::listen(false)?;
        return supervise::serve(trace::prepare(&options, caller.owner)?.start(roots)?, signals)
            .await;
    }
    run(&options, &caller).await
}

async fn run(options: &Options, caller: &Caller) -> Result<ExitCode> {
    let named = options.pid.iter().map(|&pid| tree::open_named(pid)).collect::<Result<Vec<_>>>()?;
    let Some((program, arguments)) = options.command.split_first() else {
        let signals = Signals::listen(false)?;
        let tracing = trace::prepare(options, caller.owner)?.start(named);
        return supervise(tracing, signals, options.duration, None).await;
    };

    let prepared = trace::prepare(options, caller.owner)?;
    let job = match caller.spawn(program, arguments) {
        Ok(job) => job,
        Err(error) => {
            prepared.discard();
            say(format_args!(
                "error: cannot start {}: {error}. Check its name and your PATH",
                program.display()
            ));
            // As a shell would.
            return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }));
        }
    };
    let signals = Signals::listen(true)?;
    let tracing =
        Target::open(job.id()).map_err(Into::into).and_then(|target| prepared.start(vec![target]));
    supervise(tracing, signals, options.duration, Some(job)).await
}

/// Writes a line to standard error in one piece, as a job may share it. Unlike `eprintln!`, this
/// survives a closed pipe.
fn say(line: fmt::Arguments<'_>) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
