//! Answering for all of the service's recorders as if they were one daemon.

use std::{
    os::{linux::net::SocketAddrExt as _, unix::net},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use systrace_control::{Overview, Reply, Request, Status};
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::UnixStream,
    task::JoinSet,
    time::timeout,
};

/// For a question, and for probes to attach.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(50));
const MAX_REPLY_BYTES: u64 = 1 << 20;
/// A job that has failed must still be there for a scrape or two.
const MOURNING: Duration = Duration::from_secs(600);
const MAX_MOURNED: usize = 16;
/// A scan can be held up by a process whose memory is locked.
const MAX_SILENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Directory(Arc<Mutex<Entries>>);

pub struct Entries {
    /// Their pids and sockets.
    pub recorders: Vec<(u32, String)>,
    pub folder: String,
    pub budget_percent: Option<f64>,
    pub scanned: Instant,
    pub untraced_jobs: usize,
    started: Instant,
    ended: Vec<(Instant, Overview)>,
    /// By recorders that have ended.
    lost_events: u64,
}

impl Directory {
    pub fn new() -> Self {
        let (now, (recorders, folder, ended)) = (Instant::now(), Default::default());
        let entries = Entries {
            recorders,
            folder,
            budget_percent: None,
            scanned: now,
            untraced_jobs: 0,
            started: now,
            ended,
            lost_events: 0,
        };
        Self(Arc::new(Mutex::new(entries)))
    }

    pub fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_healthy(&self) -> bool {
        self.entries().scanned.elapsed() < MAX_SILENCE
    }

    pub fn remember(&self, mut last_word: Overview) {
        let mut entries = self.entries();
        entries.lost_events += std::mem::take(&mut last_word.lost_events);
        last_word.jobs.retain(|job| job.status == "failed");
        entries.ended.extend((!last_word.jobs.is_empty()).then(|| (Instant::now(), last_word)));
        let excess = entries.ended.len().saturating_sub(MAX_MOURNED);
        entries.ended.drain(..excess);
    }

    pub async fn answer(&self, request: Request) -> Result<Reply> {
        let replies = self.ask_all(&request).await;
        let mut entries = self.entries();
        match request {
            Request::Top {} => {
                entries.ended.retain(|(when, _)| when.elapsed() < MOURNING);
                let live = replies
                    .into_iter()
                    .filter_map(|it| if let Reply::Top(it) = it { Some(it) } else { None });
                let mut all = Overview {
                    lost_events: entries.lost_events,
                    untraced_jobs: entries.untraced_jobs,
                    ..Overview::default()
                };
                for overview in live.chain(entries.ended.iter().map(|(_, it)| it.clone())) {
                    all.lost_events += overview.lost_events;
                    all.jobs.extend(overview.jobs);
                }
                Ok(Reply::Top(all))
            }
            Request::Status {} => {
                Ok(Reply::Status(replies.into_iter().fold(entries.status(), merge)))
            }
            _ => {
                ensure!(
                    !replies.is_empty(),
                    "no job is being traced. Use the config file for those to come"
                );
                let mut sentences = Vec::new();
                let (refusals, count) = (
                    replies.iter().filter(|it| matches!(it, Reply::Error(_))).count(),
                    replies.len(),
                );
                for reply in replies {
                    match reply {
                        Reply::Error(reason) if refusals == count => bail!(reason),
                        Reply::Error(reason) => {
                            sentences.push(format!("not in every job: {reason}"))
                        }
                        Reply::Done(done) if sentences.is_empty() => sentences = done,
                        _ => {}
                    }
                }
                Ok(Reply::Done(sentences))
            }
        }
    }

    /// Those that are starting or stopping give no reply.
    pub async fn ask_all(&self, request: &Request) -> Vec<Reply> {
        let patience = if let Request::Enable { .. } = request { PATIENCE.1 } else { PATIENCE.0 };
        let line = serde_json::to_string(request).unwrap_or_default() + "\n";
        let recorders = self.entries().recorders.clone();
        let questions: JoinSet<_> = (recorders.into_iter())
            .map(|(pid, socket)| {
                let question = ask(pid, socket, line.clone());
                async move { Some((pid, timeout(patience, question).await.ok()?.ok()?)) }
            })
            .collect();
        let mut replies: Vec<_> = questions.join_all().await.into_iter().flatten().collect();
        replies.sort_by_key(|(pid, reply)| (matches!(reply, Reply::Error(_)), *pid));
        replies.into_iter().map(|(_, reply)| reply).collect()
    }
}

impl Entries {
    fn status(&self) -> Status {
        Status {
            pid: std::process::id(),
            folder: self.folder.clone(),
            seconds: self.started.elapsed().as_secs_f64(),
            processes: 0,
            pids: Vec::new(),
            budget_percent: self.budget_percent,
            collectors: Vec::new(),
        }
    }
}

async fn ask(pid: u32, socket: String, line: String) -> Result<Reply> {
    let address = net::SocketAddr::from_abstract_name(socket)?;
    let mut stream = UnixStream::connect_addr(&address.into()).await?;
    // Anyone can take an abstract name.
    ensure!(stream.peer_cred()?.pid() == Some(pid.cast_signed()), "that is not the recorder");
    stream.write_all(line.as_bytes()).await?;
    let mut reply = Vec::new();
    stream.take(MAX_REPLY_BYTES).read_to_end(&mut reply).await?;
    Ok(serde_json::from_slice(&reply)?)
}

/// Counts add up. Of the rest, the dearest job's is shown.
fn merge(mut all: Status, reply: Reply) -> Status {
    let Reply::Status(status) = reply else { return all };
    all.processes += status.processes;
    all.pids.extend(status.pids);
    for mut collector in status.collectors {
        match all.collectors.iter_mut().find(|known| known.name == collector.name) {
            None => all.collectors.push(collector),
            Some(known) => {
                if collector.cost_percent > known.cost_percent {
                    std::mem::swap(known, &mut collector);
                }
                known.events += collector.events;
                known.lost += collector.lost;
            }
        }
    }
    all
}
