//! When a recording ends, and with what status the daemon does.

use std::{
    io,
    os::{
        fd::AsFd as _,
        unix::{net, process::ExitStatusExt as _},
    },
    path::PathBuf,
    process::{Child, ExitCode, ExitStatus},
    sync::atomic::Ordering,
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result};
use nix::unistd::{getpgrp, tcgetpgrp};
use systrace_recording::Owner;
use tokio::{
    io::BufReader,
    net::UnixStream,
    select,
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, oneshot},
    time::sleep,
};

use crate::{
    logging::log_line,
    protocol::{self, FromRecorder, ProcessId, Start, ToRecorder},
    server::{Backend as _, Server},
    target::Target,
    trace::{self, Tracing},
};

/// A signal that was sent to the job too should give the job's status, if that comes promptly.
const JOB_EXIT_TIMEOUT: Duration = Duration::from_secs(1);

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
            // Schedulers send these to a whole job as a warning, and they must not end the daemon.
            // tokio keeps the handler after the stream is dropped.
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
fn exit_would_end_job() -> bool {
    let is_set = |name| std::env::var_os(name).is_some();
    std::process::id() == 1 || is_set("SLURM_JOB_ID") || (is_set("SUDO_UID") && is_in_foreground())
}

/// Sees the recording to its end, and then waits for the `job`, which is never signalled.
pub async fn supervise(
    tracing: Result<Tracing>,
    server: Server,
    mut signals: Signals,
    duration: Option<Duration>,
    job: Option<Child>,
) -> Result<ExitCode> {
    let Some(mut job) = job else {
        record(tracing?, server, &mut signals, duration).await?;
        return Ok(ExitCode::SUCCESS);
    };
    let (exited, status) = oneshot::channel::<io::Result<ExitStatus>>();
    let pid = job.id();
    thread::Builder::new().name("wait".into()).spawn(move || exited.send(job.wait()))?;

    let recorded = async { record(tracing?, server, &mut signals, duration).await }.await;
    let mut signal = recorded.inspect_err(|error| log::error!("{error:#}")).unwrap_or(None);
    if signal.take_if(|_| exit_would_end_job()).is_some() {
        log_line(format_args!(
            "waiting for the job (pid {pid}), which would end with the daemon. Signal again to exit"
        ));
    }
    let give_up = async {
        let signal = match signal {
            Some(signal) => signal,
            None => signals.stop().await,
        };
        sleep(JOB_EXIT_TIMEOUT).await;
        signal
    };
    // The codes are those that a shell reports, so only the job's own success gives 0.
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

/// Records one job as a child of the service, whose socket is standard input.
pub async fn record_for_service() -> Result<ExitCode> {
    let socket = net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let (reader, mut writer) = UnixStream::from_std(socket)?.into_split();
    let mut reader = BufReader::new(reader);
    let Some(Start { options, owner, user, roots, slot }) = protocol::receive(&mut reader).await
    else {
        return Ok(ExitCode::SUCCESS);
    };
    let open =
        |root: ProcessId| Target::open_exactly(root.pid, root.start_ns).filter(Target::is_alive);
    // Some may have exited already.
    let roots: Vec<_> = roots.into_iter().filter_map(open).collect();
    if roots.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    let mut signals = Signals::listen(false)?;
    let mut prepared =
        trace::prepare(&options, owner.map(|(uid, gid)| Owner { uid, gid }), user, slot)?;
    prepared.writer.share_the_cap();
    let (backend, overview) = (prepared.backend.clone(), prepared.backend.overview.clone());
    let (queue, mut queued) = mpsc::unbounded_channel();
    let (ready, replies) = (queue.clone(), queue.clone());
    let recording = prepared.writer.path().file_name().unwrap_or_default().to_string_lossy().into();
    let on_ready = move |summary| drop(ready.send(FromRecorder::Ready { recording, summary }));
    let tracing = prepared.start(roots, on_ready)?;

    let (stop, new_roots) = (tracing.stop.clone(), tracing.new_roots.clone());
    tokio::spawn(async move {
        while let Some(message) = protocol::receive(&mut reader).await {
            match message {
                ToRecorder::Follow(root) => drop(open(root).map(|root| new_roots.send(root))),
                ToRecorder::Request(number, request) => {
                    let (backend, replies) = (backend.clone(), replies.clone());
                    tokio::spawn(async move {
                        replies.send(FromRecorder::Reply(number, backend.answer(request).await))
                    });
                }
            }
        }
        stop.store(true, Ordering::Relaxed);
    });
    let sender = tokio::spawn(async move {
        while let Some(message) = queued.recv().await
            && protocol::send(&mut writer, &message).await.is_ok()
            && !matches!(message, FromRecorder::Finished(_))
        {}
    });
    let (folder, _) = finish(tracing, &mut signals, None).await?;
    log_line(format_args!("recorded {}", folder.display()));
    let _ = queue.send(FromRecorder::Finished(overview.borrow().clone().unwrap_or_default()));
    sender.await?;
    Ok(ExitCode::SUCCESS)
}

/// Returns the signal that ended the recording, if one did.
async fn record(
    tracing: Tracing,
    _server: Server,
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
    let Tracing { stop, mut finished, .. } = tracing;
    let (outcome, signal) = select! {
        outcome = &mut finished => (Some(outcome), None),
        () = sleep(duration.unwrap_or(Duration::MAX)) => (None, None),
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

/// Quotes a path for the shell, so that the commands can be pasted.
fn quoted(path: &str) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || "/._-+".contains(letter);
    if path.chars().all(is_plain) {
        path.into()
    } else {
        format!("'{}'", path.replace('\'', r"'\''"))
    }
}
