//! The control socket. Anyone may reach it, so it checks who asks before it reads anything.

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
    sync::{Arc, mpsc::Sender},
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use rustix::{
    fs::{AtFlags, Gid, Mode, OFlags, Uid},
    io::Errno,
    net as raw,
};
use systrace_control::{ABSTRACT_PREFIX, MAX_REQUEST_BYTES, Overview, Reply, Request};
use systrace_timeline::Owner;
use tokio::{
    io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader},
    net::{UnixListener, UnixStream},
    sync::{Semaphore, oneshot, watch},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::Order;
use crate::clock;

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

#[derive(Clone)]
struct Clients {
    owner: Option<Owner>,
    orders: Sender<Order>,
    overview: watch::Receiver<Overview>,
    places: Arc<Semaphore>,
}

impl Server {
    /// Listens where clients find it by themselves.
    pub fn start(
        owner: Option<Owner>,
        orders: Sender<Order>,
        overview: watch::Receiver<Overview>,
    ) -> Result<Self> {
        let clients =
            Clients { owner, orders, overview, places: Semaphore::new(MAX_CLIENTS).into() };
        let mut server = Self { tasks: JoinSet::new(), files: Vec::new(), clients };
        let name = format!("{ABSTRACT_PREFIX}{}-{}", std::process::id(), clock::now_ns());
        server.serve(net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?)?;
        Ok(server)
    }

    pub fn listen_at(&mut self, path: &Path) -> Result<()> {
        let (listener, file) = bind(path, self.clients.owner).map_err(|error| {
            anyhow!("cannot listen at {}: {error:#}. Give --socket another path", path.display())
        })?;
        self.files.push(file);
        Ok(self.serve(listener)?)
    }

    fn serve(&mut self, listener: net::UnixListener) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let (listener, clients) = (UnixListener::from_std(listener)?, self.clients.clone());
        self.tasks.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::spawn(clients.clone().answer(stream))),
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
fn hand_over(path: &Path, Owner { uid, gid }: Owner) -> Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let found = file.metadata()?;
    ensure!(found.file_type().is_socket() && found.nlink() == 1, "it is not the socket");
    let (uid, gid) = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
    Ok(rustix::fs::chownat(&file, "", uid, gid, AtFlags::EMPTY_PATH)?)
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

impl Clients {
    async fn answer(self, mut stream: UnixStream) {
        let reply = self.reply(&mut stream).await;
        let reply = reply.unwrap_or_else(|error| Reply::Error(format!("{error:#}")));
        let line = serde_json::to_string(&reply).unwrap_or_default() + "\n";
        let _ = timeout(PATIENCE, stream.write_all(line.as_bytes())).await;
    }

    async fn reply(&self, stream: &mut UnixStream) -> Result<Reply> {
        let uid = stream.peer_cred()?.uid();
        ensure!(uid == 0 || self.owner.is_some_and(|owner| owner.uid == uid), STRANGER);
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
        let (reply, replied) = oneshot::channel();
        let order = match request {
            Request::Top {} => return Ok(Reply::Top(self.overview.borrow().clone())),
            Request::Status {} => Order::Status(reply),
            _ if uid != 0 => bail!(NOT_ROOT),
            Request::Enable { collector, settings } => Order::Enable(collector, settings, reply),
            Request::Disable { collector } => Order::Disable(collector, reply),
        };
        let _ = self.orders.send(order);
        replied.await.map_err(|_| anyhow!("the recording has ended"))
    }
}
