//! `systrace record`: has the daemon trace a job, and reports on it at the end.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    os::unix::process::ExitStatusExt as _,
    path::{Path, PathBuf},
    process::{self, ExitCode},
    sync::Arc,
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context as _, Result};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::{
    consts::{SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2},
    iterator::Signals,
};
use systrace_analysis::{Scope, report::Report};
use systrace_recording::{Disk, JobFiles, Recording, Storage};

use crate::{daemon, period, print_verdict, progress, report, say, sources::HELD_BYTES};

const OUTPUTS: &str = "systrace-out";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("job").required(true))]
pub struct Options {
    /// Where the recording goes [default: a new folder in systrace-out]
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
    /// A TOML file with any options of systrace-daemon
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Trace a job that is running: its launcher, or a rank. Ctrl-C then ends only the recording. Repeatable
    #[arg(long, short, value_delimiter = ',', group = "job")]
    pid: Vec<u32>,
    /// Stop recording after this long, such as 30s or 5min
    #[arg(long, value_name = "TIME", value_parser = period)]
    duration: Option<Duration>,
    /// Windows to open, or default collectors that are to record everything
    #[arg(long, value_name = "A,B")]
    enable: Vec<String>,
    /// The share of a CPU that tracing may cost a process, such as 5%, or off
    #[arg(long, value_name = "PERCENT")]
    budget: Option<String>,
    /// The job to start, such as torchrun with its arguments. It runs as you, with your environment
    #[arg(last = true, group = "job")]
    command: Vec<OsString>,
}

/// Returns the job's own status.
pub fn run(options: &Options) -> Result<ExitCode> {
    let Options { output, config, pid, duration, enable, budget, command } = options;
    let output = output.clone().unwrap_or_else(|| {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        Path::new(OUTPUTS).join(format!("{}-{}", time.replace(['-', ':'], ""), process::id()))
    });
    let before = BTreeSet::from_iter(recordings(&output).into_iter().map(|it| it.folder));
    let mut daemon = daemon::command(pid, &output)?;
    daemon.args(config.iter().flat_map(|path| ["--config".as_ref(), path.as_os_str()]));
    daemon.args(duration.map(|it| format!("--duration={}ms", it.as_millis())));
    daemon.args(enable.iter().map(|names| format!("--enable={names}")));
    daemon.args(budget.iter().map(|share| format!("--budget={share}")));
    daemon.arg("--").args(command);

    let mut child = daemon.spawn().with_context(|| daemon::cannot_start(&daemon))?;
    // A terminal and a scheduler send these to the job too, and the verdict is still to come.
    let (mut signals, daemon_pid) =
        (Signals::new([SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?, Pid::from_child(&child));
    let listening = signals.handle();
    let relay = thread::spawn(move || {
        for _ in signals.forever().filter(|&signal| signal == SIGTERM) {
            let _ = kill_process(daemon_pid, Signal::TERM);
        }
    });
    let status = child.wait()?;
    listening.close();
    let _ = relay.join();

    let mut new = recordings(&output);
    new.retain(|files| !before.contains(&files.folder));
    // Without one, the daemon or sudo has said why.
    if !new.is_empty()
        && let Err(error) = print_report(new)
    {
        say("error", &format!("{error:#}"));
    }
    Ok(ExitCode::from(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8))
}

fn recordings(output: &Path) -> Vec<JobFiles> {
    JobFiles::find(&(Arc::new(Disk) as Arc<dyn Storage>), output).unwrap_or_default()
}

fn print_report(files: Vec<JobFiles>) -> Result<()> {
    let judge = || anyhow::Ok(Report::of(&Recording::of(files, HELD_BYTES)?, Scope::default()));
    print_verdict(&progress::during("judging", judge)?, false, report::write)
}
