//! The control socket. Anyone may reach it, so it checks who asks before it reads anything.

mod backend;
mod metrics;
pub mod sys_trace;

use std::{
    fs::File,
    io,
    os::{
        fd::AsRawFd as _,
        linux::net::SocketAddrExt as _,
        unix::{
            fs::{FileTypeExt as _, MetadataExt as _},
            net::{self, SocketAddr},
        },
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use procfs::process::Process;
use rustix::{
    fs::{AtFlags, Gid, Mode, OFlags, Uid},
    io::Errno,
    net as raw,
};
use systrace_control::{ABSTRACT_PREFIX, MAX_REQUEST_BYTES, Reply, Request, SOCKET_NAME};
use systrace_recording::Owner;
use tokio::{
    io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader},
    net::{UnixListener, UnixStream, unix::UCred},
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};

pub use self::backend::Backend;
use crate::{clock, options::Options};

const PATIENCE: Duration = Duration::from_secs(5);
const MAX_CLIENTS: usize = 16;
const STRANGER: &str = "this daemon is another user's. Run this as that user, or with sudo";
const NOT_ROOT: &str = "only root may switch collectors. Run this with sudo";

/// Listens until it is dropped.
pub struct Server {
    tasks: JoinSet<()>,
    files: Vec<SocketFile>,
    clients: Clients,
}

/// Its folder may be a user's, so it is reached through a descriptor and follows no link.
struct SocketFile {
    _folder: File,
    path: PathBuf,
}

#[derive(Clone, Copy)]
enum Protocol {
    Ours,
    SysTrace,
}

#[derive(Clone)]
struct Clients {
    owner: Option<Owner>,
    backend: Backend,
    places: Arc<Semaphore>,
}

impl Server {
    /// Listens on the abstract socket with that `name`, or else where clients find it by themselves.
    pub fn start(owner: Option<Owner>, backend: Backend, name: Option<&str>) -> Result<Self> {
        let clients = Clients { owner, backend, places: Semaphore::new(MAX_CLIENTS).into() };
        let mut server = Self { tasks: JoinSet::new(), files: Vec::new(), clients };
        let public = format!("{ABSTRACT_PREFIX}{}-{}", std::process::id(), clock::now_ns());
        let address = SocketAddr::from_abstract_name(name.unwrap_or(&public))?;
        server.serve(net::UnixListener::bind_addr(&address)?, Protocol::Ours)?;
        Ok(server)
    }

    /// It fails only for an address that the user gave.
    pub fn listen_as_asked(&mut self, options: &Options) -> Result<()> {
        if let Some(address) = &options.metrics {
            self.tasks.spawn(metrics::listen(address, self.clients.backend.clone())?);
        }
        if let Some(folder) = &options.compat_socket {
            self.listen_at(&folder.join(sys_trace::socket_name()), Protocol::SysTrace)?;
        }
        if let Some(path) = &options.socket {
            return self.listen_at(path, Protocol::Ours);
        }
        let outcome = self.listen_at(&options.output.join(SOCKET_NAME), Protocol::Ours);
        outcome.unwrap_or_else(|it| log::warn!("{it:#}"));
        Ok(())
    }

    fn listen_at(&mut self, path: &Path, protocol: Protocol) -> Result<()> {
        let flag = match protocol {
            Protocol::Ours => "--socket",
            Protocol::SysTrace => "--compat-socket",
        };
        let (listener, file) = bind(path, self.clients.owner).map_err(|error| {
            anyhow!("cannot listen at {}: {error:#}. Give {flag} another path", path.display())
        })?;
        self.files.push(file);
        Ok(self.serve(listener, protocol)?)
    }

    fn serve(&mut self, listener: net::UnixListener, protocol: Protocol) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let (listener, clients) = (UnixListener::from_std(listener)?, self.clients.clone());
        self.tasks.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::spawn(clients.clone().answer(stream, protocol))),
                    // Most likely there are no descriptors to be had just now.
                    Err(_) => sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(())
    }
}

fn bind(path: &Path, owner: Option<Owner>) -> Result<(net::UnixListener, SocketFile)> {
    let name = path.file_name().context("it names no file")?;
    let folder = File::open(Path::new(".").join(path.parent().unwrap_or(path)))?;
    // That also gets round the 107 bytes of a socket's address.
    let path = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
    let address = raw::SocketAddrUnix::new(&path)?;
    let new_socket = || {
        let flags = raw::SocketFlags::CLOEXEC | raw::SocketFlags::NONBLOCK;
        raw::socket_with(raw::AddressFamily::UNIX, raw::SocketType::STREAM, flags, None)
    };
    if let Ok(existing) = path.symlink_metadata() {
        ensure!(existing.file_type().is_socket(), "something else is there");
        let is_dead = raw::connect(new_socket()?, &address) == Err(Errno::CONNREFUSED);
        ensure!(is_dead, "another daemon listens there");
        std::fs::remove_file(&path)?;
    }
    let socket = new_socket()?;
    // The file gets the socket's mode. To change it later would be to follow a link.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    raw::bind(&socket, &address)?;
    let file = SocketFile { _folder: folder, path };
    raw::listen(&socket, MAX_CLIENTS as i32)?;
    // Some network file systems refuse. Its owner can still find the daemon without it.
    let _ = owner.map(|owner| hand_over(&file.path, owner));
    Ok((socket.into(), file))
}

/// The folder's owner may have put another file in its place meanwhile.
fn hand_over(path: &Path, owner: Owner) -> Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let found = file.metadata()?;
    ensure!(found.file_type().is_socket() && found.nlink() == 1, "it is not the socket");
    let (uid, gid) = (Some(Uid::from_raw(owner.uid)), Some(Gid::from_raw(owner.gid)));
    rustix::fs::chownat(&file, "", uid, gid, AtFlags::EMPTY_PATH)?;
    if readers(Some(owner)).is_some() {
        rustix::fs::chmod(
            format!("/proc/self/fd/{}", file.as_raw_fd()),
            Mode::from_raw_mode(0o660),
        )?;
    }
    Ok(())
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

impl Clients {
    async fn answer(self, mut stream: UnixStream, protocol: Protocol) {
        let text = match protocol {
            Protocol::Ours => {
                let reply = self.reply(&mut stream).await;
                let reply = reply.unwrap_or_else(|error| Reply::Error(format!("{error:#}")));
                serde_json::to_string(&reply).unwrap_or_default() + "\n"
            }
            Protocol::SysTrace => {
                self.acknowledge(&mut stream).await.unwrap_or(sys_trace::FAILURE).into()
            }
        };
        let _ = timeout(PATIENCE, stream.write_all(text.as_bytes())).await;
    }

    /// Every request of that protocol switches a collector, which only root may.
    async fn acknowledge(&self, stream: &mut UnixStream) -> Option<&'static str> {
        stream.peer_cred().ok().filter(|peer| peer.uid() == 0)?;
        let message = timeout(PATIENCE, sys_trace::read(stream)).await.unwrap_or_default();
        Some(sys_trace::acknowledge(&self.backend, &message).await)
    }

    async fn reply(&self, stream: &mut UnixStream) -> Result<Reply> {
        let peer = stream.peer_cred()?;
        let uid = peer.uid();
        let is_a_reader = || readers(self.owner).is_some_and(|gid| is_in_group(&peer, gid));
        ensure!(uid == 0 || self.owner.is_some_and(|it| it.uid == uid) || is_a_reader(), STRANGER);
        // A user must not be able to keep root from closing a window.
        let _place = (uid != 0).then(|| self.places.try_acquire()).transpose();
        ensure!(_place.is_ok(), "the daemon has too many clients. Try again");

        let mut line = Vec::new();
        let mut reader = BufReader::new(stream.take(MAX_REQUEST_BYTES + 1));
        timeout(PATIENCE, reader.read_until(b'\n', &mut line))
            .await
            .map_err(|_| anyhow!("no request came. Send one line of JSON"))??;
        ensure!(
            line.len() as u64 <= MAX_REQUEST_BYTES,
            "the request is too long. It may have {MAX_REQUEST_BYTES} bytes"
        );
        let request = serde_json::from_slice(&line).map_err(|error| {
            anyhow!(r#"that is no request: {error}. Send a line like {{"command": "status"}}"#)
        })?;
        let is_a_question = matches!(request, Request::Top {} | Request::Status {});
        ensure!(uid == 0 || is_a_question, NOT_ROOT);
        sys_trace::answer(&self.backend, request).await
    }
}

/// The group that recordings are shared with, if they belong to no one user.
fn readers(owner: Option<Owner>) -> Option<u32> {
    owner.filter(|owner| owner.uid == 0).map(|owner| owner.gid)
}

fn is_in_group(peer: &UCred, gid: u32) -> bool {
    let status = peer.pid().and_then(|pid| Process::new(pid).ok()?.status().ok());
    peer.gid() == gid || status.is_some_and(|it| it.euid == peer.uid() && it.groups.contains(&gid))
}
