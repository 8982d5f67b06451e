//! The recorder of one job: this program again, as a child process.

use std::{
    collections::HashMap,
    io,
    net::Shutdown,
    os::{fd::OwnedFd, unix::net},
    process::ExitStatus,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use systrace_control::{Overview, Reply, Request};
use tokio::{
    io::BufReader,
    net::UnixStream,
    process::Command,
    sync::{mpsc, oneshot},
};

use super::{scanner::Candidate, users::Identity};
use crate::{
    kernel::DispatcherSlot,
    protocol::{self, FromRecorder, Start, ToRecorder},
};

const MAX_QUEUED_MESSAGES: usize = 64;

/// What has become of the recorder with this pid.
pub enum Event {
    Ready { pid: u32, recording: String, summary: String },
    Exited { pid: u32, status: io::Result<ExitStatus>, last_overview: Overview },
}

pub struct Recorder {
    pub pid: u32,
    pub roots: Vec<Candidate>,
    pub identity: Identity,
    pub is_ready: bool,
    pub slot: Option<DispatcherSlot>,
    pub client: Client,
    /// `None` once the recorder has been asked to stop.
    socket: Option<net::UnixStream>,
}

/// Sends requests to a recorder.
#[derive(Clone)]
pub struct Client {
    queue: mpsc::Sender<ToRecorder>,
    awaited: Arc<Mutex<HashMap<u64, oneshot::Sender<Reply>>>>,
}

impl Recorder {
    pub fn start(
        start: Start,
        roots: Vec<Candidate>,
        events: mpsc::UnboundedSender<Event>,
    ) -> io::Result<Self> {
        let (socket, its_end) = net::UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let (reader, mut writer) = UnixStream::from_std(socket.try_clone()?)?.into_split();
        // This path still leads to the running version after an upgrade of the package.
        let mut child = Command::new("/proc/self/exe")
            .arg0("systrace-daemon")
            .arg("--recorder")
            .env_remove("NOTIFY_SOCKET")
            .process_group(0)
            .stdin(OwnedFd::from(its_end))
            .spawn()?;
        let (pid, slot) = (child.id().unwrap_or_default(), start.slot);
        let labels = start.options.label.iter().cloned().collect();
        let identity = Identity { labels, user: start.user, ..Identity::default() };

        let (queue, mut queued) = mpsc::channel(MAX_QUEUED_MESSAGES);
        tokio::spawn(async move {
            protocol::send(&mut writer, &start).await?;
            while let Some(message) = queued.recv().await {
                protocol::send(&mut writer, &message).await?;
            }
            io::Result::Ok(())
        });
        let client = Client { queue, awaited: Arc::default() };
        let replies = client.clone();
        tokio::spawn(async move {
            let (mut reader, mut last_overview) = (BufReader::new(reader), Overview::default());
            while let Some(message) = protocol::receive(&mut reader).await {
                match message {
                    FromRecorder::Ready { recording, summary } => {
                        events.send(Event::Ready { pid, recording, summary })?
                    }
                    FromRecorder::Reply(number, reply) => drop(replies.deliver(number, reply)),
                    FromRecorder::Finished(overview) => last_overview = overview,
                }
            }
            // No further reply can come, so nobody must wait for one.
            let _ = replies.awaited.lock().map(|mut awaited| awaited.clear());
            events.send(Event::Exited { pid, status: child.wait().await, last_overview })
        });
        Ok(Self { pid, roots, identity, is_ready: false, slot, client, socket: Some(socket) })
    }

    /// Whether `candidate` is of this recorder's job.
    pub fn wants(&self, candidate: &Candidate) -> bool {
        self.socket.is_some() && candidate.belongs_with(&self.roots)
    }

    /// If the message cannot be sent, the next scan offers the candidate again.
    pub fn follow(&mut self, candidate: Candidate) {
        if self.client.queue.try_send(ToRecorder::Follow(candidate.id)).is_ok() {
            self.roots.push(candidate);
        }
    }

    pub fn stop(&mut self) {
        let _ = self.socket.take().map(|socket| socket.shutdown(Shutdown::Write));
    }
}

impl Client {
    /// Returns `None` if the recorder is stopping.
    pub async fn request(self, request: Request) -> Option<Reply> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let ((reply, replied), number) =
            (oneshot::channel(), NEXT_NUMBER.fetch_add(1, Ordering::Relaxed));
        if let Ok(mut awaited) = self.awaited.lock() {
            awaited.retain(|_, reply| !reply.is_closed());
            awaited.insert(number, reply);
        }
        self.queue.send(ToRecorder::Request(number, request)).await.ok()?;
        replied.await.ok()
    }

    fn deliver(&self, number: u64, reply: Reply) -> Option<()> {
        self.awaited.lock().ok()?.remove(&number)?.send(reply).ok()
    }
}
