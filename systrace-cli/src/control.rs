//! `systrace status`, `enable` and `disable`: talking to a running daemon.

use std::{
    collections::BTreeSet,
    fmt,
    fs::{self, File},
    io::{self, BufRead as _, BufReader, Read as _, Write as _},
    os::{fd::AsRawFd as _, unix::net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use systrace_control::{ABSTRACT_PREFIX, Collector, Overview, Reply, Request, SOCKET_NAME, Status};
use systrace_recording::Printable;

use crate::json_name;

/// Probes can take long to attach.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Daemon {
    /// The daemon's socket, or its --output. A lone daemon is found without
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Daemon {
    pub fn status(&self) -> Result<Status> {
        match self.ask(&Request::Status {})? {
            Reply::Status(status) => Ok(status),
            _ => bail!("the daemon sent an unexpected reply"),
        }
    }

    pub fn overview(&self) -> Result<Overview> {
        match self.ask(&Request::Top {})? {
            Reply::Top(overview) => Ok(overview),
            _ => bail!("the daemon sent an unexpected reply"),
        }
    }

    pub fn change(&self, request: &Request) -> Result<()> {
        let Reply::Done(sentences) = self.ask(request)? else {
            bail!("the daemon sent an unexpected reply")
        };
        Ok(sentences.iter().try_for_each(|it| writeln!(io::stdout(), "{}", Printable(it)))?)
    }

    fn ask(&self, request: &Request) -> Result<Reply> {
        let mut stream = match &self.socket {
            Some(path) => connect(path)?,
            None => connect_to_the_lone_daemon()?,
        };
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        // A refusal can come before the request is through.
        let _ = writeln!(stream, "{}", serde_json::to_string(request)?);
        let mut line = String::new();
        let reply = BufReader::new(stream.take(MAX_REPLY_BYTES))
            .read_line(&mut line)
            .map_err(anyhow::Error::from)
            .and_then(|_| Ok(serde_json::from_str(&line)?))
            .context("the daemon did not answer. It may be stopped, or on its way out")?;
        match reply {
            Reply::Error(reason) => bail!(reason),
            reply => Ok(reply),
        }
    }
}

fn connect(path: &Path) -> Result<UnixStream> {
    let path = if path.is_dir() { &path.join(SOCKET_NAME) } else { path };
    // A socket's address holds only 107 bytes.
    let through_its_folder = |error: io::Error| match path.parent().zip(path.file_name()) {
        Some((folder, name)) if error.kind() == io::ErrorKind::InvalidInput => {
            let folder = File::open(folder)?;
            let short = format!("/proc/self/fd/{}", folder.as_raw_fd());
            UnixStream::connect(Path::new(&short).join(name))
        }
        _ => Err(error),
    };
    UnixStream::connect(path).or_else(through_its_folder).map_err(|error| {
        let remedy = if error.kind() == io::ErrorKind::PermissionDenied {
            "Run this as the user who started the daemon, or with sudo"
        } else {
            "No daemon is running there: check --socket"
        };
        anyhow::anyhow!("cannot reach {}: {error}. {remedy}", path.display())
    })
}

fn connect_to_the_lone_daemon() -> Result<UnixStream> {
    let sockets = fs::read("/proc/net/unix").unwrap_or_default();
    let sockets = String::from_utf8_lossy(&sockets);
    let names: BTreeSet<_> = sockets
        .lines()
        .filter_map(|line| line.split_whitespace().nth(7)?.strip_prefix('@'))
        .filter(|name| name.starts_with(ABSTRACT_PREFIX))
        .collect();
    let mut daemons: Vec<_> = names.into_iter().filter_map(connect_to_roots).collect();
    match (daemons.pop(), daemons.len()) {
        (None, _) => bail!("no daemon is running here. If it runs in a container, give --socket"),
        (Some(daemon), 0) => Ok(daemon),
        (_, others) => bail!(
            "{} daemons are running. Give --socket the --output of the one that you mean",
            others + 1
        ),
    }
}

/// Any user can bind an abstract name, so only a socket of root's is trusted.
#[cfg(target_os = "linux")]
fn connect_to_roots(name: &str) -> Option<UnixStream> {
    use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?).ok()?;
    net::sockopt::socket_peercred(&socket).ok().filter(|peer| peer.uid.is_root())?;
    Some(UnixStream::from(socket)).filter(|stream| stream.set_nonblocking(false).is_ok())
}

#[cfg(not(target_os = "linux"))]
fn connect_to_roots(_: &str) -> Option<UnixStream> {
    None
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
