//! Answering for all of the service's recorders as if they were one daemon.

use std::{
    fs::File,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use systrace_control::{Overview, Reply, Request, Status};
use systrace_recording::Printable;
use tokio::{
    sync::Semaphore,
    task::{JoinSet, spawn_blocking},
    time::timeout,
};

use super::{
    recorder::Client,
    recordings::Recordings,
    users::{Identity, UserLimits},
};
use crate::{
    collectors::FTRACE,
    server::{Backend, View},
};

const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
const ATTACH_TIMEOUT: Duration = Duration::from_secs(50);
/// A job that has failed must still be there for a scrape or two.
const FAILED_JOB_RETENTION: Duration = Duration::from_secs(600);
/// So many threads may read recordings for clients.
const MAX_READERS: usize = 4;
const MAX_FAILED_JOBS: usize = 16;
/// The service is unhealthy if no scan has finished for this long.
const SCAN_TIMEOUT: Duration = Duration::from_secs(60);
const NO_JOBS: &str = "no job is being traced. Use the config file for those to come";
const FTRACE_IS_SHARED: &str = "ftrace names other users' processes, and a job's owner can read its recording. Start another daemon on the job, with --pid";

#[derive(Clone)]
pub struct Aggregator {
    started: Instant,
    state: Arc<Mutex<State>>,
    view: View,
}

#[derive(Default)]
pub struct State {
    /// The oldest comes first.
    pub recorders: Vec<(Identity, Client)>,
    pub folder: String,
    pub budget_percent: Option<f64>,
    pub last_scan: Option<Instant>,
    pub untraced_jobs: usize,
    /// `None` if users have no access.
    pub user_limits: Option<UserLimits>,
    failed_jobs: Vec<(Instant, Identity, Overview)>,
    /// The events that were lost by recorders that have exited.
    lost_events: u64,
}

impl Aggregator {
    pub fn new() -> Self {
        Self { started: Instant::now(), state: Arc::default(), view: View::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the losses and the failed jobs of a recorder that has exited.
    pub fn add_finished(&self, job: Identity, mut overview: Overview) {
        let mut state = self.state();
        state.lost_events += std::mem::take(&mut overview.lost_events);
        overview.jobs.retain(|job| job.status == "failed");
        state
            .failed_jobs
            .extend((!overview.jobs.is_empty()).then(|| (Instant::now(), job, overview)));
        let excess = state.failed_jobs.len().saturating_sub(MAX_FAILED_JOBS);
        state.failed_jobs.drain(..excess);
    }

    /// A recorder that is stalled or stopping gives no reply.
    pub async fn ask_all(&self, request: &Request) -> Vec<Reply> {
        let limit =
            if let Request::Enable { .. } = request { ATTACH_TIMEOUT } else { QUERY_TIMEOUT };
        let mut requests = JoinSet::new();
        for (index, (_, recorder)) in self.recorders().into_iter().enumerate() {
            let reply = timeout(limit, recorder.request(request.clone()));
            requests.spawn(async move { Some((index, reply.await.ok()??)) });
        }
        let mut replies: Vec<_> = requests.join_all().await.into_iter().flatten().collect();
        replies.sort_by_key(|(index, reply)| (matches!(reply, Reply::Error(_)), *index));
        replies.into_iter().map(|(_, reply)| reply).collect()
    }

    fn recorders(&self) -> Vec<(Identity, Client)> {
        self.state().recorders.iter().filter(|(job, _)| job.is_in(&self.view)).cloned().collect()
    }

    async fn overview(&self) -> Overview {
        let replies = self.ask_all(&Request::Top {}).await;
        let mut state = self.state();
        state.failed_jobs.retain(|(when, ..)| when.elapsed() < FAILED_JOB_RETENTION);
        let live = replies
            .into_iter()
            .filter_map(|it| if let Reply::Top(it) = it { Some(it) } else { None });
        let failed = state.failed_jobs.iter().filter(|(_, job, _)| job.is_in(&self.view));
        let mut all = Overview { untraced_jobs: state.untraced_jobs, ..Overview::default() };
        all.lost_events = if self.view == View::default() { state.lost_events } else { 0 };
        for overview in live.chain(failed.map(|(.., it)| it.clone())) {
            all.lost_events += overview.lost_events;
            all.jobs.extend(overview.jobs);
        }
        all
    }

    async fn status(&self) -> Status {
        let replies = self.ask_all(&Request::Status {}).await;
        let state = self.state();
        let own = Status {
            pid: std::process::id(),
            folder: state.folder.clone(),
            seconds: self.started.elapsed().as_secs_f64(),
            budget_percent: state.budget_percent,
            ..Status::default()
        };
        replies.into_iter().fold(own, merge)
    }

    async fn change(&self, mut request: Request) -> Result<Reply> {
        if self.view.user.is_some() {
            let limits = self.state().user_limits.clone();
            limits.context("only root may switch collectors now")?.apply(&mut request)?;
        }
        let recorders = self.recorders();
        let is_ftrace = matches!(&request, Request::Enable { collector, .. } if collector.trim().eq_ignore_ascii_case(FTRACE));
        ensure!(
            !is_ftrace || recorders.iter().all(|(job, _)| job.user.is_none()),
            FTRACE_IS_SHARED
        );
        let none = || match &self.view {
            View { job: Some(id), .. } => {
                format!("no job `{}` is being traced. See `systrace jobs`", Printable(id))
            }
            View { user: Some(_), .. } => {
                "no job of yours is being traced. See `systrace jobs`".into()
            }
            _ => NO_JOBS.into(),
        };
        self.ask_all(&request).await.into_iter().reduce(add_refusal).with_context(none)
    }

    /// A stalled disk must not hold up the service.
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(Recordings) -> T + Send + 'static,
    ) -> Result<T> {
        let (folder, view) = (self.state().folder.clone(), self.view.clone());
        static READERS: Semaphore = Semaphore::const_new(MAX_READERS);
        // The thread holds the permit, since it goes on if the client leaves.
        let permit = READERS.acquire().await?;
        let opened = spawn_blocking(move || {
            let _permit = permit;
            Recordings::open(folder.as_ref(), view).map(read)
        });
        opened.await?.context("the service cannot read its output folder")
    }

    async fn try_to_answer(&self, request: Request) -> Result<Reply> {
        Ok(match request {
            Request::Top {} => Reply::Top(self.overview().await),
            Request::Status {} => Reply::Status(self.status().await),
            Request::Enable { .. } | Request::Disable { .. } => self.change(request).await?,
            Request::Jobs {} => Reply::Jobs(self.read(|it| it.jobs()).await??),
            Request::List { path } => {
                self.read(move |it| it.list(&path)).await?.map_or(Reply::NotFound, Reply::Entries)
            }
            Request::Open { .. } => Reply::NotFound,
        })
    }
}

impl Backend for Aggregator {
    async fn answer(&self, request: Request) -> Reply {
        self.try_to_answer(request).await.unwrap_or_else(|it| Reply::Error(format!("{it:#}")))
    }

    fn is_healthy(&self) -> bool {
        self.state().last_scan.unwrap_or(self.started).elapsed() < SCAN_TIMEOUT
    }

    fn serves_users(&self) -> bool {
        self.state().user_limits.is_some()
    }

    fn restrict(&self, view: View) -> Result<Self> {
        Ok(Self { view, ..self.clone() })
    }

    async fn open(&self, path: PathBuf) -> Option<File> {
        self.read(move |it| it.segment(&path)).await.ok()?
    }
}

/// Refusals are sorted last, so `first` is one only if every recorder has refused.
fn add_refusal(mut first: Reply, other: Reply) -> Reply {
    if let (Reply::Done(sentences), Reply::Error(reason)) = (&mut first, other) {
        sentences.push(format!("not in every job: {reason}"));
    }
    first
}

/// Counts add up. The other fields are those of the job that a collector costs most.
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
