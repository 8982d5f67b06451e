//! The control socket. Anyone may reach it, so it checks who asks before it reads anything.

mod metrics;
mod socket_file;
mod sys_trace;

use std::{
    collections::HashMap,
    fs::File,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::{
        fd::{AsFd as _, AsRawFd as _},
        linux::net::SocketAddrExt as _,
        unix::net::{self, SocketAddr},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use systrace_control::{ABSTRACT_PREFIX, Envelope, MAX_REQUEST_BYTES, Reply, Request, SOCKET_NAME};
use systrace_metrics::{ACCEPT_RETRY_DELAY, Activity, Connections};
use systrace_recording::Owner;
use tokio::{
    io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader},
    net::{UnixListener, UnixStream},
    task::JoinSet,
    time::{sleep, timeout},
};

use self::{
    metrics::Metrics,
    socket_file::{SocketFile, reader_group},
};
use crate::{clock, logging::log_line, options::Options};

const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// Users share so many caps on connections, since one user can have thousands of uids.
const USER_GROUPS: u32 = 16;
const NOT_OWNER: &str = "this daemon is another user's. Run this as that user, or with sudo";
const NOT_ROOT: &str = "only root may switch collectors. Run this with sudo";
pub const NOT_THE_SERVICE: &str = "this daemon is not the service, and has only one recording. Name its folder, and leave out --job";

/// What answers requests: this process's own recorder, or all those of the service.
pub trait Backend: Clone + Send + Sync + 'static {
    fn answer(&self, request: Request) -> impl Future<Output = Reply> + Send;
    fn is_healthy(&self) -> bool;

    /// Whether any user may ask about jobs of their own.
    fn serves_users(&self) -> bool {
        false
    }

    /// A backend that knows only the jobs in `view`.
    fn restrict(&self, view: View) -> Result<Self> {
        if view == View::default() { Ok(self.clone()) } else { bail!(NOT_THE_SERVICE) }
    }

    /// Opens the segment that a [`Request::Open`] names.
    fn open(&self, _path: PathBuf) -> impl Future<Output = Option<File>> + Send {
        async { None }
    }
}

/// The jobs that a request is about. By default those are all.
#[derive(Clone, Default, PartialEq)]
pub struct View {
    /// Only this user's.
    pub user: Option<u32>,
    /// Only those of this name.
    pub job: Option<String>,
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

/// What a client may do.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Access {
    None,
    /// Read this user's jobs, and open windows on them.
    Own(u32),
    /// Read all jobs.
    Read,
    Root,
}

#[derive(Clone)]
struct Clients<B> {
    owner: Option<Owner>,
    backend: B,
}

impl Server {
    pub fn start(options: &Options, owner: Option<Owner>, backend: impl Backend) -> Result<Self> {
        let mut server = Self::default();
        if let Some(address) = &options.metrics {
            let hides_scripts = options.discover && !options.service.scripts_in_metrics;
            let metrics = Metrics { backend: backend.clone(), hides_scripts };
            let (url, task) = systrace_metrics::listen(address, metrics)?;
            log_line(format_args!("metrics at {url}"));
            server.tasks.spawn(task);
        }
        let clients = Clients { owner, backend };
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
            // Each kind of client has its own cap, so that no user keeps root from closing a window.
            let mut connections = HashMap::<_, Connections>::new();
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    sleep(ACCEPT_RETRY_DELAY).await;
                    continue;
                };
                let access = self.access(&stream);
                let answer = |activity| self.clone().answer(stream, protocol, access, activity);
                let kind = match access {
                    Access::Own(user) => Access::Own(user % USER_GROUPS),
                    other => other,
                };
                connections.entry(kind).or_default().add(answer).await;
            }
        })
    }

    fn access(&self, stream: &UnixStream) -> Access {
        let Ok(peer) = stream.peer_cred() else { return Access::None };
        let is_member = |gid| peer.gid() == gid || peer_groups(stream).contains(&gid);
        match peer.uid() {
            0 => Access::Root,
            uid if self.owner.is_some_and(|owner| owner.uid == uid) => Access::Read,
            _ if reader_group(self.owner).is_some_and(is_member) => Access::Read,
            uid if self.backend.serves_users() && peer.pid().is_some_and(shares_pid_namespace) => {
                Access::Own(uid)
            }
            _ => Access::None,
        }
    }

    async fn answer(
        self,
        mut stream: UnixStream,
        protocol: Protocol,
        access: Access,
        activity: Activity,
    ) {
        let text = match protocol {
            Protocol::Ours => {
                let reply = self.reply(&mut stream, access, &activity).await;
                let reply = reply.unwrap_or_else(|error| Reply::Error(format!("{error:#}")));
                serde_json::to_string(&reply).unwrap_or_default() + "\n"
            }
            // Every request of sysTrace's protocol switches a collector, which only root may.
            Protocol::SysTrace if access != Access::Root => sys_trace::FAILURE.into(),
            Protocol::SysTrace => {
                let message =
                    timeout(CLIENT_TIMEOUT, sys_trace::read(&mut stream)).await.unwrap_or_default();
                activity
                    .while_answering(sys_trace::acknowledge(&self.backend, &message))
                    .await
                    .into()
            }
        };
        let _ = timeout(CLIENT_TIMEOUT, stream.write_all(text.as_bytes())).await;
    }

    async fn reply(
        &self,
        stream: &mut UnixStream,
        access: Access,
        activity: &Activity,
    ) -> Result<Reply> {
        ensure!(access != Access::None, NOT_OWNER);
        let mut line = Vec::new();
        let mut reader = BufReader::new((&mut *stream).take(MAX_REQUEST_BYTES + 1));
        timeout(CLIENT_TIMEOUT, reader.read_until(b'\n', &mut line))
            .await
            .map_err(|_| anyhow!("no request came. Send one line of JSON"))??;
        ensure!(
            line.len() as u64 <= MAX_REQUEST_BYTES,
            "the request is too long. It may have {MAX_REQUEST_BYTES} bytes"
        );
        let Envelope { job, request } = serde_json::from_slice(&line).map_err(|error| {
            anyhow!(r#"that is no request: {error}. Send a line like {{"command": "status"}}"#)
        })?;
        let is_a_change = matches!(request, Request::Enable { .. } | Request::Disable { .. });
        let user = match access {
            Access::Own(user) => Some(user),
            Access::Read if is_a_change => {
                ensure!(self.backend.serves_users(), NOT_ROOT);
                Some(stream.peer_cred()?.uid())
            }
            _ => None,
        };
        let backend = self.backend.restrict(View { user, job })?;
        let Request::Open { path } = request else {
            return Ok(activity.while_answering(sys_trace::answer(&backend, request)).await);
        };
        let Some(file) = activity.while_answering(backend.open(path)).await else {
            return Ok(Reply::NotFound);
        };
        send_descriptor(stream, &file)?;
        Ok(Reply::Done(Vec::new()))
    }
}

/// The containers of different tenants often have the same uid.
fn shares_pid_namespace(pid: i32) -> bool {
    let of = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/pid")).ok();
    of(&pid.to_string()).is_some_and(|its| Some(its) == of("self"))
}

/// A descriptor needs a byte to travel with. A space leaves the JSON that follows as it is.
fn send_descriptor(stream: &UnixStream, file: &File) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (descriptors, mut control) = ([file.as_fd()], SendAncillaryBuffer::new(&mut space));
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(stream, &[IoSlice::new(b" ")], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// The supplementary groups that the client had when it connected. Unlike a read of its files in
/// `/proc`, this cannot block.
#[expect(unsafe_code, reason = "neither nix nor rustix has SO_PEERGROUPS")]
fn peer_groups(stream: &UnixStream) -> Vec<libc::gid_t> {
    const NGROUPS_MAX: usize = 1 << 16;
    let mut groups: Vec<libc::gid_t> = vec![0; NGROUPS_MAX];
    let (socket, mut bytes) = (stream.as_raw_fd(), size_of_val(&*groups) as libc::socklen_t);
    let buffer = groups.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `bytes` bytes, which is the size of the buffer.
    let status = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &mut bytes)
    };
    groups.truncate(if status == 0 { bytes as usize / size_of::<libc::gid_t>() } else { 0 });
    groups
}
