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
    server::Server,
    service, stacks,
    supervise::{self, Signals, supervise},
    target::{Target, tree},
    trace,
};

/// Left to itself, glibc keeps what was once needed to read a large symbol table, in each thread.
#[expect(unsafe_code, reason = "no crate wraps mallopt")]
fn give_back_large_blocks() {
    const LARGE_BYTES: i32 = 256 << 10;
    // SAFETY: it only sets a parameter, before any other thread runs.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, LARGE_BYTES) };
}

/// Runs the daemon with the arguments of this process.
pub fn main() -> ExitCode {
    give_back_large_blocks();
    systrace_manual::write_if_asked(Options::command);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(start());
        // A read of a stuck process may never return, and must not hold up the exit.
        runtime.shutdown_background();
        crate::kernel::detaching::stop_detaching();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        log_line(format_args!("error: {error:#}"));
        ExitCode::FAILURE
    })
}

async fn start() -> Result<ExitCode> {
    let options = config::load()?;
    if options.symbol_server {
        return Ok(stacks::symbol_server::serve().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS));
    }
    if let Some(source) = options.telemetry_reader {
        return Ok(telemetry::read(source, &options.recording.driver_root));
    }
    if let Some(name) = &options.tracefs_cleaner {
        crate::kernel::tracefs::clean_up(name)?;
        return Ok(ExitCode::SUCCESS);
    }
    if options.detacher {
        crate::kernel::detaching::outlive_the_daemon()?;
        return Ok(ExitCode::SUCCESS);
    }
    logging::init();
    if options.check {
        return Ok(check::run(&options.recording));
    }
    let caller = Caller::identify();
    if options.discover {
        return service::run(options, caller.owner, config::load).await;
    }
    if options.recorder {
        return supervise::record_for_service().await;
    }
    run(&options, &caller).await
}

async fn run(options: &Options, caller: &Caller) -> Result<ExitCode> {
    let named = options.pid.iter().map(|&pid| tree::open_named(pid)).collect::<Result<Vec<_>>>()?;
    let signals = options.command.is_empty().then(|| Signals::listen(false)).transpose()?;
    let prepared = trace::prepare(&options.recording, caller.owner, None, None)?;
    let server = match Server::start(options, caller.owner, prepared.backend.clone()) {
        Ok(server) => server,
        Err(error) => {
            prepared.writer.discard();
            return Err(error);
        }
    };
    let on_ready = |summary| log_line(format_args!("{summary}"));
    if let Some(signals) = signals {
        let tracing = prepared.start(named, on_ready);
        return supervise(tracing, server, signals, options.duration, None).await;
    }

    let (program, arguments) = (&options.command[0], &options.command[1..]);
    let job = match caller.spawn(program, arguments) {
        Ok(job) => job,
        Err(error) => {
            prepared.writer.discard();
            log_line(format_args!(
                "error: cannot start {}: {error}. Check its name and your PATH",
                program.display()
            ));
            // These are the statuses that a shell would give.
            let is_missing = error.kind() == io::ErrorKind::NotFound;
            return Ok(ExitCode::from(if is_missing { 127 } else { 126 }));
        }
    };
    let signals = Signals::listen(true)?;
    let tracing = Target::open(job.id())
        .map_err(Into::into)
        .and_then(|target| prepared.start(vec![target], on_ready));
    supervise(tracing, server, signals, options.duration, Some(job)).await
}

#[test]
fn the_reference_is_current() {
    use crate::collectors::TABLE;

    let (windows, defaults): (Vec<_>, Vec<_>) = TABLE.iter().partition(|it| it.window.is_some());
    let defaults = defaults.iter().map(|it| [it.name, it.sees].map(String::from));
    let windows =
        windows.iter().filter_map(|it| Some([it.name, it.sees, it.window?].map(String::from)));
    let page = systrace_manual::reference(Options::command())
        + "\n## Collectors\n"
        + &systrace_manual::table(["On by default", "Records"], defaults)
        + &systrace_manual::table(["Window", "Records", "While it is open"], windows);
    expect_test::expect_file!["../../docs/reference/systrace-daemon.md"].assert_eq(&page);
}
