//! Reaching a daemon's control socket, and one exchange with it.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufRead as _, BufReader, IoSliceMut, Read as _, Write as _},
    mem::MaybeUninit,
    os::{fd::AsRawFd as _, unix::net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use systrace_control::{ABSTRACT_PREFIX, Envelope, Reply, Request, SOCKET_NAME};

/// Probes can take long to attach.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug)]
pub enum Socket {
    Path(PathBuf),
    Abstract(String),
}

impl Socket {
    /// Those of the daemons in this network namespace.
    pub fn all() -> Vec<Self> {
        let sockets = fs::read("/proc/net/unix").unwrap_or_default();
        let sockets = String::from_utf8_lossy(&sockets);
        let names: BTreeSet<_> = sockets
            .lines()
            .filter_map(|line| line.split_whitespace().nth(7)?.strip_prefix('@'))
            .filter(|name| name.starts_with(ABSTRACT_PREFIX))
            .collect();
        let live = names.into_iter().filter(|name| connect_to_roots(name).is_some());
        live.map(|name| Self::Abstract(name.into())).collect()
    }

    /// A refusal is an error.
    pub fn ask(&self, job: Option<&str>, request: Request) -> Result<Reply> {
        Ok(self.exchange(&Envelope { job: job.map(Into::into), request })?.0)
    }

    /// Also returns the file that came with the reply, if one did.
    pub fn exchange(&self, envelope: &Envelope) -> Result<(Reply, Option<File>)> {
        let mut stream = match self {
            Self::Path(path) => connect(path)?,
            Self::Abstract(name) => connect_to_roots(name).context("the daemon has stopped")?,
        };
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        // A refusal can come before the request is through.
        let _ = writeln!(stream, "{}", serde_json::to_string(envelope)?);
        match receive(&stream)
            .context("the daemon did not answer. It may be stopped, or on its way out")?
        {
            (Reply::Error(reason), _) => bail!(reason),
            answer => Ok(answer),
        }
    }
}

/// A descriptor comes with the first byte.
fn receive(stream: &UnixStream) -> Result<(Reply, Option<File>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut line, mut control) = (vec![b' '], RecvAncillaryBuffer::new(&mut space));
    recvmsg(stream, &mut [IoSliceMut::new(&mut line)], &mut control, RecvFlags::empty())?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next().map(File::from),
        _ => None,
    });
    BufReader::new(stream.take(MAX_REPLY_BYTES)).read_until(b'\n', &mut line)?;
    Ok((serde_json::from_slice(&line)?, file))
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
