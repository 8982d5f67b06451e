//! `systrace status`, `enable` and `disable`: talking to a running daemon.

use std::{
    fmt,
    io::{self, Write as _},
    path::PathBuf,
};

use anyhow::{Result, bail, ensure};
use systrace_control::{Collector, Overview, Reply, Request, Status};
use systrace_recording::Printable;

use crate::{json_name, socket::Socket};

pub const UNEXPECTED_REPLY: &str = "the daemon sent an unexpected reply";

#[derive(Clone, Default, clap::Args)]
pub struct Daemon {
    /// Only this job of the service's: a Slurm id, a pod, or an id from `systrace jobs`
    #[arg(long, value_name = "ID")]
    pub job: Option<String>,
    /// The daemon's socket, or its --output. It is needed only if several daemons run
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Daemon {
    pub fn status(&self) -> Result<Status> {
        match self.ask(Request::Status {})? {
            Reply::Status(status) => Ok(status),
            _ => bail!(UNEXPECTED_REPLY),
        }
    }

    pub fn overview(&self) -> Result<Overview> {
        let Reply::Top(overview) = self.ask(Request::Top {})? else { bail!(UNEXPECTED_REPLY) };
        if let Some(id) = self.job.as_ref().filter(|_| overview.jobs.is_empty()) {
            bail!("no job `{}` is being traced. See `systrace jobs`", Printable(id));
        }
        Ok(overview)
    }

    pub fn change(&self, request: Request) -> Result<()> {
        let Reply::Done(sentences) = self.ask(request)? else { bail!(UNEXPECTED_REPLY) };
        Ok(sentences.iter().try_for_each(|it| writeln!(io::stdout(), "{}", Printable(it)))?)
    }

    /// The one that the user has named, or else all.
    pub fn sockets(&self) -> Vec<Socket> {
        self.socket.clone().map_or_else(Socket::all, |path| vec![Socket::Path(path)])
    }

    fn ask(&self, request: Request) -> Result<Reply> {
        let (mut sockets, job) = (self.sockets(), self.job.as_deref());
        let count = sockets.len();
        ensure!(count > 0, "no daemon is running here. If it runs in a container, give --socket");
        if count > 1 && (job.is_some() || !rustix::process::geteuid().is_root()) {
            let has_any = |reply| matches!(reply, Reply::Status(status) if status.processes > 0);
            sockets.retain(|socket| socket.ask(job, Request::Status {}).is_ok_and(has_any));
        }
        ensure!(
            sockets.len() == 1,
            "{count} daemons are running. Give --socket the --output of the one that you mean"
        );
        sockets[0].ask(job, request)
    }
}

pub fn write_status(out: &mut fmt::Formatter<'_>, status: &Status) -> fmt::Result {
    let Status { pid, folder, seconds, processes, budget_percent, collectors, .. } = status;
    let budget = budget_percent.map_or("off".into(), |percent| format!("{percent}%"));
    let (folder, es) = (Printable(folder), if *processes == 1 { "" } else { "es" });
    writeln!(out, "daemon {pid}  {processes} process{es}  {seconds:.0} s into {folder}")?;
    writeln!(out, "budget {budget}\n")?;
    let mut row = |[name, state, events, lost, cost, note]: [&str; 6]| {
        let line = format!("{name:<14}{state:<10}{events:>11}{lost:>9}{cost:>8}  {note}");
        writeln!(out, "{}", Printable(line.trim_end()))
    };
    row(["collector", "state", "events", "lost", "cost", ""])?;
    for Collector { name, state, events, lost, cost_percent, seconds_left, note } in collectors {
        let cost = cost_percent.map_or("-".into(), |percent| format!("{percent:.2}%"));
        let left = seconds_left.map(|seconds| format!("for {seconds:.0} s more. "));
        let note = left.unwrap_or_default() + note;
        let [events, lost] = [events, lost].map(u64::to_string);
        row([name, json_name(state), &events, &lost, &cost, &note])?;
    }
    Ok(())
}
