//! Choosing what to do from the command line.

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::CommandFactory as _;

use crate::{
    caller::Caller,
    check,
    collectors::telemetry,
    config,
    logging::{self, log_line},
    options::Options,
    service, stacks,
    supervise::{self, Signals, supervise},
    target::{Target, tree},
    trace,
};

/// Runs the daemon with the arguments of this process.
#[tokio::main(flavor = "current_thread")]
pub async fn main() -> ExitCode {
    systrace_manual::write_if_asked(Options::command);
    start().await.unwrap_or_else(|error| {
        log_line(format_args!("error: {error:#}"));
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
    if let Some(instance) = &options.ftrace_cleaner {
        crate::collectors::ftrace::clean_up(instance)?;
        return Ok(ExitCode::SUCCESS);
    }
    logging::init();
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
            log_line(format_args!(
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
