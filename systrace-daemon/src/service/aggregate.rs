//! Answering for all of the service's recorders as if they were one daemon.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use systrace_control::{Overview, Reply, Request, Status};
use tokio::{task::JoinSet, time::timeout};

use super::recorder::Client;
use crate::server::Backend;

const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
const ATTACH_TIMEOUT: Duration = Duration::from_secs(50);
/// A job that has failed must still be there for a scrape or two.
const FAILED_JOB_RETENTION: Duration = Duration::from_secs(600);
const MAX_FAILED_JOBS: usize = 16;
/// The service is unhealthy if no scan has finished for this long.
const SCAN_TIMEOUT: Duration = Duration::from_secs(60);
const NO_JOBS: &str = "no job is being traced. Use the config file for those to come";

#[derive(Clone)]
pub struct Aggregator {
    started: Instant,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// The oldest comes first.
    pub recorders: Vec<Client>,
    pub folder: String,
    pub budget_percent: Option<f64>,
    pub last_scan: Option<Instant>,
    pub untraced_jobs: usize,
    failed_jobs: Vec<(Instant, Overview)>,
    /// The events that were lost by recorders that have exited.
    lost_events: u64,
}

impl Aggregator {
    pub fn new() -> Self {
        Self { started: Instant::now(), state: Arc::default() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the losses and the failed jobs of a recorder that has exited.
    pub fn add_finished(&self, mut overview: Overview) {
        let mut state = self.state();
        state.lost_events += std::mem::take(&mut overview.lost_events);
        overview.jobs.retain(|job| job.status == "failed");
        state.failed_jobs.extend((!overview.jobs.is_empty()).then(|| (Instant::now(), overview)));
        let excess = state.failed_jobs.len().saturating_sub(MAX_FAILED_JOBS);
        state.failed_jobs.drain(..excess);
    }

    /// A recorder that is stalled or stopping gives no reply.
    pub async fn ask_all(&self, request: &Request) -> Vec<Reply> {
        let limit =
            if let Request::Enable { .. } = request { ATTACH_TIMEOUT } else { QUERY_TIMEOUT };
        let mut requests = JoinSet::new();
        for (index, recorder) in self.state().recorders.iter().enumerate() {
            let reply = timeout(limit, recorder.clone().request(request.clone()));
            requests.spawn(async move { Some((index, reply.await.ok()??)) });
        }
        let mut replies: Vec<_> = requests.join_all().await.into_iter().flatten().collect();
        replies.sort_by_key(|(index, reply)| (matches!(reply, Reply::Error(_)), *index));
        replies.into_iter().map(|(_, reply)| reply).collect()
    }
}

impl Backend for Aggregator {
    fn is_healthy(&self) -> bool {
        self.state().last_scan.unwrap_or(self.started).elapsed() < SCAN_TIMEOUT
    }

    async fn answer(&self, request: Request) -> Reply {
        let replies = self.ask_all(&request).await;
        let mut state = self.state();
        match request {
            Request::Top {} => {
                state.failed_jobs.retain(|(when, _)| when.elapsed() < FAILED_JOB_RETENTION);
                let live = replies
                    .into_iter()
                    .filter_map(|it| if let Reply::Top(it) = it { Some(it) } else { None });
                let mut all = Overview {
                    lost_events: state.lost_events,
                    untraced_jobs: state.untraced_jobs,
                    ..Overview::default()
                };
                for overview in live.chain(state.failed_jobs.iter().map(|(_, it)| it.clone())) {
                    all.lost_events += overview.lost_events;
                    all.jobs.extend(overview.jobs);
                }
                Reply::Top(all)
            }
            Request::Status {} => {
                let own = Status {
                    pid: std::process::id(),
                    folder: state.folder.clone(),
                    seconds: self.started.elapsed().as_secs_f64(),
                    budget_percent: state.budget_percent,
                    ..Status::default()
                };
                Reply::Status(replies.into_iter().fold(own, merge))
            }
            _ => replies.into_iter().reduce(add_refusal).unwrap_or(Reply::Error(NO_JOBS.into())),
        }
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
