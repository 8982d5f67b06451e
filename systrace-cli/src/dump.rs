//! `systrace dump`: a moment's recording of a running job, which is shown and thrown away.

use std::{
    env, fmt,
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Context as _, Result, ensure};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use systrace_analysis::{Scope, report::Report};
use systrace_recording::{Printable, Recording};

use crate::{
    filter::Filter,
    stacks::{self, Stacks},
};

const DAEMON: &str = "systrace-daemon";
/// Long enough for the daemon to look up what a thread has waited for for a second.
const DURATION: &str = "1600ms";
/// What shows nothing of a job that is stuck, and takes time to start and to stop.
const UNNEEDED: &str = "gc,memory,paging,telemetry,device,resources";

#[derive(Serialize)]
pub struct Dump {
    #[serde(flatten)]
    report: Report,
    stacks: Stacks,
}

impl Dump {
    pub fn of(pids: &[u32], is_full: bool) -> Result<Self> {
        // Dying of these would leave the folder behind. The daemon ends by itself in a moment.
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::default())?;
        }
        let folder = tempfile::tempdir().context("cannot make a temporary folder. Set TMPDIR")?;
        let beside = env::current_exe()?.with_file_name(DAEMON);
        let mut daemon = Command::new(if beside.exists() { beside } else { DAEMON.into() });
        daemon
            .args(pids.iter().map(|pid| format!("--pid={pid}")))
            .arg("--output")
            .arg(folder.path());
        daemon.args(["--duration", DURATION, "--disable", UNNEEDED, "--enable", "io-calls"]);
        for (name, _) in
            env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SYSTRACE_"))
        {
            // A service's settings could have it listen on a port, or turn off what is needed.
            daemon.env_remove(name);
        }
        let outcome = daemon.stdin(Stdio::null()).output();
        let outcome = outcome.with_context(|| {
            format!("cannot start {DAEMON}. Put it beside this program, or in the PATH")
        })?;
        let log = String::from_utf8_lossy(&outcome.stderr);
        ensure!(
            outcome.status.success(),
            "{}",
            log.rsplit("error: ").next().unwrap_or_default().trim()
        );

        let recording = Recording::open(&[folder.path()])?;
        let stacks = Stacks::of(&recording, &Filter::default(), is_full)?;
        Ok(Self {
            stacks,
            report: Report::of(&recording, Scope { is_dump: true, ..Scope::default() }),
        })
    }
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
