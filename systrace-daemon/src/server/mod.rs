//! The control socket. Anyone may reach it, so it checks who asks before it reads anything.

mod metrics;
mod socket_file;
mod sys_trace;

use std::{
    io,
    os::{
        linux::net::SocketAddrExt as _,
        unix::net::{self, SocketAddr},
    },
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use procfs::process::Process;
use systrace_control::{ABSTRACT_PREFIX, MAX_REQUEST_BYTES, Reply, Request, SOCKET_NAME};
use systrace_recording::Owner;
use tokio::{
    io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader},
    net::{UnixListener, UnixStream, unix::UCred},
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};

use self::socket_file::{SocketFile, reader_group};
use crate::{clock, options::Options};

const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// A failed `accept` most likely means that no descriptor is free just now.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_CLIENTS: usize = 16;
const NOT_OWNER: &str = "this daemon is another user's. Run this as that user, or with sudo";
const NOT_ROOT: &str = "only root may switch collectors. Run this with sudo";

/// What answers requests: this process's own recorder, or all those of the service.
pub trait Backend: Clone + Send + Sync + 'static {
    fn answer(&self, request: Request) -> impl Future<Output = Result<Reply>> + Send;
    fn is_healthy(&self) -> bool;
}

/// Listens until it is dropped.
#[derive(Default)]
pub struct Server {
    tasks: JoinSet<()>,
    files: Vec<SocketFile>,
}

#[derive(Clone, Copy)]
enum Protocol {
    Ours,
    SysTrace,
}

#[derive(Clone)]
struct Clients<B> {
    owner: Option<Owner>,
    backend: B,
    places: Arc<Semaphore>,
}

impl Server {
    pub fn start(options: &Options, owner: Option<Owner>, backend: impl Backend) -> Result<Self> {
        let mut server = Self::default();
        if let Some(address) = &options.metrics {
            server.tasks.spawn(metrics::listen(address, backend.clone())?);
        }
        let clients = Clients { owner, backend, places: Semaphore::new(MAX_CLIENTS).into() };
        let name = format!("{ABSTRACT_PREFIX}{}-{}", std::process::id(), clock::now_ns());
        let listener = net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        server.tasks.spawn(clients.clone().serve(listener, Protocol::Ours)?);

        let mut listen_at = |path: &Path, flag, protocol| {
            let (listener, file) = SocketFile::bind(path, owner).map_err(|error| {
                anyhow!("cannot listen at {}: {error:#}. Give {flag} another path", path.display())
            })?;
            server.files.push(file);
            server.tasks.spawn(clients.clone().serve(listener, protocol)?);
            anyhow::Ok(())
        };
        if let Some(folder) = &options.compat_socket {
            let path = folder.join(sys_trace::socket_name());
            listen_at(&path, "--compat-socket", Protocol::SysTrace)?;
        }
        let default_path = options.recording.output.join(SOCKET_NAME);
        let path = options.socket.as_ref().unwrap_or(&default_path);
        match listen_at(path, "--socket", Protocol::Ours) {
            // Clients can still find the abstract socket.
            Err(error) if options.socket.is_none() => log::warn!("{error:#}"),
            outcome => outcome?,
        }
        Ok(server)
    }
}

impl<B: Backend> Clients<B> {
    fn serve(
        self,
        listener: net::UnixListener,
        protocol: Protocol,
    ) -> io::Result<impl Future<Output = ()>> {
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        Ok(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::spawn(self.clone().answer(stream, protocol))),
                    Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
                }
            }
        })
    }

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
        let _ = timeout(CLIENT_TIMEOUT, stream.write_all(text.as_bytes())).await;
    }

    /// Every request of sysTrace's protocol switches a collector, which only root may.
    async fn acknowledge(&self, stream: &mut UnixStream) -> Option<&'static str> {
        stream.peer_cred().ok().filter(|peer| peer.uid() == 0)?;
        let message = timeout(CLIENT_TIMEOUT, sys_trace::read(stream)).await.unwrap_or_default();
        Some(sys_trace::acknowledge(&self.backend, &message).await)
    }

    async fn reply(&self, stream: &mut UnixStream) -> Result<Reply> {
        let peer = stream.peer_cred()?;
        let uid = peer.uid();
        let is_a_reader = || reader_group(self.owner).is_some_and(|gid| is_in_group(&peer, gid));
        ensure!(uid == 0 || self.owner.is_some_and(|it| it.uid == uid) || is_a_reader(), NOT_OWNER);
        // A user must not be able to keep root from closing a window.
        let _place = (uid != 0).then(|| self.places.try_acquire()).transpose();
        ensure!(_place.is_ok(), "the daemon has too many clients. Try again");

        let mut line = Vec::new();
        let mut reader = BufReader::new(stream.take(MAX_REQUEST_BYTES + 1));
        timeout(CLIENT_TIMEOUT, reader.read_until(b'\n', &mut line))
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

fn is_in_group(peer: &UCred, gid: u32) -> bool {
    let status = peer.pid().and_then(|pid| Process::new(pid).ok()?.status().ok());
    peer.gid() == gid || status.is_some_and(|it| it.euid == peer.uid() && it.groups.contains(&gid))
}
