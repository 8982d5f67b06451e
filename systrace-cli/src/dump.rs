//! `systrace dump`: the last moment of the service's recording of a job, or a moment's recording
//! that is shown and thrown away.

use std::{env, fmt, process::Stdio, sync::Arc};

use anyhow::{Context as _, Result, bail, ensure};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use systrace_analysis::{Scope, report::Report};
use systrace_recording::{Printable, Recording, proto::Process};

use crate::{
    control::Daemon,
    daemon,
    filter::Filter,
    service::{Service, files_of},
    stacks::{self, Stacks},
};

/// Long enough for the daemon to look up what a thread has waited for for a second.
const DURATION: &str = "1600ms";
/// What shows nothing of a job that is stuck, and takes time to start and to stop.
const DISABLED_COLLECTORS: &str = "gc,memory,paging,telemetry,device,resources";
/// Of a longer recording, only so much is judged.
const MOMENT_NS: u64 = 3_000_000_000;

#[derive(Serialize)]
pub struct Dump {
    #[serde(flatten)]
    report: Report,
    stacks: Stacks,
}

impl Dump {
    pub fn of(pids: &[u32], daemon: &Daemon, is_full: bool) -> Result<Self> {
        let is_root = rustix::process::geteuid().is_root();
        match pids {
            [] => Self::of_recording(&from_service(pids, daemon)?, is_full),
            _ if !is_root && let Ok(recording) = from_service(pids, daemon) => {
                Self::of_recording(&recording, is_full)
            }
            _ => Self::record(pids, is_full),
        }
    }

    fn record(pids: &[u32], is_full: bool) -> Result<Self> {
        // Dying of these would leave the folder behind. The daemon ends by itself in a moment.
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::default())?;
        }
        let folder = tempfile::tempdir().context("cannot make a temporary folder. Set TMPDIR")?;
        let mut daemon = daemon::command(pids, folder.path())?;
        daemon.args([
            "--duration",
            DURATION,
            "--disable",
            DISABLED_COLLECTORS,
            "--enable",
            "io-calls",
        ]);
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SYSTRACE_"))
        {
            // A service's settings could have it listen on a port, or turn off what is needed.
            daemon.env_remove(name);
        }
        let outcome = daemon.stdin(Stdio::null()).output();
        let outcome = outcome.with_context(|| daemon::cannot_start(&daemon))?;
        let log = String::from_utf8_lossy(&outcome.stderr);
        if !outcome.status.success() {
            match log.split_once("error: ") {
                Some((_, cause)) => bail!("{}", cause.trim()),
                None => bail!("the daemon did not run ({}). {}", outcome.status, log.trim()),
            }
        }

        Self::of_recording(&Recording::open(&[folder.path()])?, is_full)
    }

    fn of_recording(recording: &Recording, is_full: bool) -> Result<Self> {
        let end_ns = recording.nodes.iter().map(|it| it.unix_ns(it.end_ns)).max().unwrap_or(0);
        let since_ns = end_ns.saturating_sub(MOMENT_NS);
        Ok(Self {
            stacks: Stacks::of(recording, &Filter::default(), is_full)?,
            report: Report::of(recording, Scope { is_dump: true, since_ns, ..Scope::default() }),
        })
    }
}

/// The recordings in progress of the job with these `pids`, or else of the caller's latest.
fn from_service(pids: &[u32], daemon: &Daemon) -> Result<Recording> {
    let mut service = Service::find(daemon).context("dump needs --pid or the service")?;
    service.latest()?;
    service.jobs.retain(|job| job.about.is_running);
    ensure!(!service.jobs.is_empty(), "that job has ended. `systrace report` says how");
    let jobs = if pids.is_empty() { service.latest()? } else { service.jobs };
    let mut recording = Recording::of(files_of(&jobs)?, u64::MAX)?;
    let is_named = |process: &Process| process.exit_ns.is_none() && pids.contains(&process.pid);
    recording.retain(|node| pids.is_empty() || node.processes.values().any(is_named));
    ensure!(!recording.nodes.is_empty(), "the service traces no such process");
    Ok(recording)
}

/// The verdict comes last, where the eye is.
pub fn write(out: &mut fmt::Formatter<'_>, dump: &Dump) -> fmt::Result {
    stacks::text::write(out, &dump.stacks)?;
    for verdict in dump.report.jobs.iter().map(|job| &job.verdict) {
        if verdict.findings.is_empty() {
            writeln!(
                out,
                "{}  {}  NOT SEEN TO BE STUCK",
                Printable(&verdict.name),
                verdict.size()
            )?;
        } else {
            write!(out, "{verdict}")?;
        }
        verdict.unseen.iter().try_for_each(|it| writeln!(out, "UNSEEN   {}", Printable(it)))?;
    }
    Ok(())
}
