//! When a recording ends, and with what status the daemon does.

use std::{
    future::pending,
    io::{self, Write as _},
    os::unix::process::ExitStatusExt as _,
    path::PathBuf,
    process::{Child, ExitCode, ExitStatus},
    sync::atomic::Ordering,
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result};
use nix::unistd::{getpgrp, tcgetpgrp};
use tokio::{
    select,
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
    time::sleep,
};

use crate::{logging::log_line, target::Target, trace::Tracing};

/// A signal that was sent to the job too should give the job's status, if that comes promptly.
const GRACE_FOR_THE_JOB: Duration = Duration::from_secs(1);

/// The signals that end a recording.
pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Option<Signal>,
    has_job: bool,
}

impl Signals {
    /// A job must be started first, so that it inherits what the caller chose to ignore.
    pub fn listen(has_job: bool) -> Result<Self> {
        let ignored = procfs::process::Process::myself()?.status()?.sigign;
        let under_nohup = ignored & (1 << (libc::SIGHUP - 1)) != 0;
        if has_job {
            // Schedulers warn a whole job with these. A handler outlives its stream.
            for kind in
                [SignalKind::user_defined1(), SignalKind::user_defined2(), SignalKind::quit()]
            {
                drop(signal(kind)?);
            }
        }
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (!under_nohup).then(|| signal(SignalKind::hangup())).transpose()?,
            has_job,
        })
    }

    /// Returns the number of the signal.
    async fn stop(&mut self) -> i32 {
        loop {
            select! {
                // Ctrl-C reaches a job of ours by itself, and that job may take its time to end.
                _ = self.interrupt.recv() => if !(self.has_job && is_in_foreground()) { return libc::SIGINT },
                _ = self.terminate.recv() => return libc::SIGTERM,
                Some(()) = async { self.hangup.as_mut()?.recv().await } => return libc::SIGHUP,
            }
        }
    }
}

fn is_in_foreground() -> bool {
    std::fs::File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

/// Whether the daemon's exit would end the job: as the end of a container or a Slurm task, or
/// by closing the terminal that sudo made.
fn holds_the_job_up() -> bool {
    let is_set = |name| std::env::var_os(name).is_some();
    std::process::id() == 1 || is_set("SLURM_JOB_ID") || (is_set("SUDO_UID") && is_in_foreground())
}

/// Sees the recording to its end, and then waits for the `job`, which is never signalled.
pub async fn supervise(
    tracing: Result<Tracing>,
    mut signals: Signals,
    duration: Option<Duration>,
    job: Option<Child>,
) -> Result<ExitCode> {
    let Some(mut job) = job else {
        record(tracing?, &mut signals, duration).await?;
        return Ok(ExitCode::SUCCESS);
    };
    let (exited, status) = oneshot::channel::<io::Result<ExitStatus>>();
    let pid = job.id();
    thread::Builder::new().name("wait".into()).spawn(move || exited.send(job.wait()))?;

    let recorded = async { record(tracing?, &mut signals, duration).await }.await;
    let mut signal = recorded.inspect_err(|error| log::error!("{error:#}")).unwrap_or(None);
    if signal.take_if(|_| holds_the_job_up()).is_some() {
        log_line(format_args!(
            "waiting for the job (pid {pid}), which would end with the daemon. Signal again to exit"
        ));
    }
    let give_up = async {
        let signal = match signal {
            Some(signal) => signal,
            None => signals.stop().await,
        };
        sleep(GRACE_FOR_THE_JOB).await;
        signal
    };
    // As a shell reports them. Only the job's own success gives 0.
    let code = select! {
        status = status => {
            let status = status?.context("cannot wait for the job")?;
            status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0))
        }
        signal = give_up => {
            log_line(format_args!("the job (pid {pid}) goes on untraced"));
            128 + signal
        }
    };
    Ok(ExitCode::from(code as u8))
}

/// Records for the service, which names further roots on standard input and closes that to stop it.
/// The last overview goes to standard output.
pub async fn serve(tracing: Tracing, mut signals: Signals) -> Result<ExitCode> {
    let (more, stop, overview) =
        (tracing.more.clone(), tracing.stop.clone(), tracing.overview.clone());
    thread::Builder::new().name("orders".into()).spawn(move || {
        let pids = io::stdin().lines().map_while(Result::ok).filter_map(|line| line.parse().ok());
        pids.filter_map(|pid| Target::open(pid).ok()).for_each(|root| drop(more.send(root)));
        stop.store(true, Ordering::Relaxed);
    })?;
    let folder = finish(tracing, &mut signals, None).await?.0;
    log_line(format_args!("recorded {}", folder.display()));
    // The service may be gone.
    let _ = writeln!(io::stdout(), "{}", serde_json::to_string(&*overview.borrow())?);
    Ok(ExitCode::SUCCESS)
}

/// Returns the signal that ended the recording, if one did.
async fn record(
    tracing: Tracing,
    signals: &mut Signals,
    duration: Option<Duration>,
) -> Result<Option<i32>> {
    let (folder, signal) = finish(tracing, signals, duration).await?;
    let folder = quoted(&folder.to_string_lossy());
    log_line(format_args!(
        "recorded {folder}. Next:\n  systrace report {folder}\n  systrace stacks {folder}\n  systrace export {folder} --output job.pftrace"
    ));
    Ok(signal)
}

async fn finish(
    tracing: Tracing,
    signals: &mut Signals,
    duration: Option<Duration>,
) -> Result<(PathBuf, Option<i32>)> {
    let Tracing { stop, mut finished, server: _server, .. } = tracing;
    let time_is_up = async {
        match duration {
            Some(duration) => sleep(duration).await,
            None => pending().await,
        }
    };
    let (outcome, signal) = select! {
        outcome = &mut finished => (Some(outcome), None),
        () = time_is_up => (None, None),
        signal = signals.stop() => (None, Some(signal)),
    };
    stop.store(true, Ordering::Relaxed);
    let outcome = match outcome {
        Some(outcome) => outcome,
        None => finished.await,
    };
    let folder = outcome
        .context("recording stopped because of a fault in the daemon. Please report it")??;
    Ok((folder, signal))
}

/// As a shell word, so that the commands can be pasted.
fn quoted(path: &str) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || "/._-+".contains(letter);
    if path.chars().all(is_plain) {
        path.into()
    } else {
        format!("'{}'", path.replace('\'', r"'\''"))
    }
}
