//! The live verdict. It has a thread of its own, which may fall behind or panic without costing
//! the recording an event.

mod findings;
mod overview;

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, Receiver, Sender, SyncSender},
    },
    thread,
    time::{Duration, Instant},
};

pub use findings::{Diagnosis, Investigator};
use systrace_control::Overview;
use systrace_recording::{Batch, proto::Facts};
use tokio::sync::watch;

/// Beyond this, the analysis gets only the facts of a batch.
const MAX_QUEUED_EVENTS: usize = 100_000;
/// Beyond this, it is taken to be stuck. That is several minutes' worth.
const MAX_QUEUED_BATCHES: usize = 1024;
/// The interval is chosen so that judging takes `CPU_SHARE` of a CPU, within these bounds.
const MIN_INTERVAL_NS: u64 = 1_000_000_000;
const MAX_INTERVAL_NS: u64 = 2_500_000_000;
/// The longest interval while the job is steady.
const MAX_STEADY_INTERVAL_NS: u64 = 6_000_000_000;
/// The interval while steps have just become much longer.
const URGENT_INTERVAL_NS: u64 = 400_000_000;
const CPU_SHARE: f64 = 0.001;
const RETRY_AFTER_PANIC_NS: u64 = 60_000_000_000;

pub trait Analysis: Send + 'static {
    /// Takes in a batch, and returns the facts that follow from it. Unless `is_whole`, its events
    /// have been dropped.
    fn see(&mut self, batch: &Batch, is_whole: bool) -> Facts;

    /// Whether a new finding is likely, so that the next verdict should not wait.
    fn is_urgent(&self) -> bool {
        false
    }

    /// Whether a new finding is unlikely, so that the next verdict can wait longer.
    fn can_wait(&self) -> bool {
        false
    }

    /// Returns the verdicts so far, and whether they have a new finding.
    fn judge(&mut self, now_ns: u64, is_last: bool) -> (Overview, bool);
}

/// What the analysis gives back to the recording.
pub enum Feedback {
    Facts(Box<Facts>),
    NewFinding,
}

/// A handle to the thread of an [`Analysis`].
pub struct LiveAnalysis {
    inputs: Option<SyncSender<Input>>,
    queued_events: Arc<AtomicUsize>,
    feedback: Receiver<Feedback>,
    overview: watch::Sender<Option<Overview>>,
}

struct Input {
    batch: Batch,
    is_whole: bool,
    /// How many events the disk has refused so far.
    unwritten: u64,
}

struct Worker<A> {
    analysis: A,
    queued_events: Arc<AtomicUsize>,
    feedback: Sender<Feedback>,
    overview: watch::Sender<Option<Overview>>,
}

impl LiveAnalysis {
    /// `overview` holds `None` while the analysis is failing.
    pub fn start(
        analysis: impl Analysis,
        overview: watch::Sender<Option<Overview>>,
    ) -> io::Result<Self> {
        let (inputs, queue) = mpsc::sync_channel(MAX_QUEUED_BATCHES);
        let ((give_back, feedback), queued_events) =
            (mpsc::channel(), Arc::<AtomicUsize>::default());
        let worker = Worker {
            analysis,
            queued_events: queued_events.clone(),
            feedback: give_back,
            overview: overview.clone(),
        };
        thread::Builder::new().name("analyse".into()).spawn(move || worker.run(&queue))?;
        Ok(Self { inputs: Some(inputs), queued_events, feedback, overview })
    }

    /// Never waits.
    pub fn submit(&mut self, mut batch: Batch, unwritten: u64) {
        let Some(inputs) = &self.inputs else { return };
        let is_whole = self.queued_events.load(Relaxed) <= MAX_QUEUED_EVENTS;
        if !is_whole {
            batch.events = Vec::new();
        }
        self.queued_events.fetch_add(batch.events.len(), Relaxed);
        if inputs.try_send(Input { batch, is_whole, unwritten }).is_err() {
            log::error!(
                "the live verdict has stopped because of a fault in the daemon. Please report it. Recording goes on"
            );
            self.inputs = None;
            self.overview.send_replace(None);
        }
    }

    /// What has come back so far, or within `timeout` unless the analysis ends sooner.
    pub fn feedback(&self, timeout: Duration) -> impl Iterator<Item = Feedback> {
        let deadline = Instant::now() + timeout;
        std::iter::from_fn(move || {
            self.feedback.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
        })
    }
}

impl<A: Analysis> Worker<A> {
    fn run(mut self, queue: &Receiver<Input>) {
        let (mut judged_ns, mut interval_ns) = (0, 0);
        while let Ok(first) = queue.recv() {
            // Catching up comes first, so that a slow judgement is not repeated on stale data.
            let mut latest = self.see(first);
            while let Ok(next) = queue.try_recv() {
                latest = self.see(next);
            }
            let Batch { time_ns, is_last, .. } = latest.batch;
            let due_ns = judged_ns
                + match interval_ns {
                    RETRY_AFTER_PANIC_NS => interval_ns,
                    _ if self.analysis.is_urgent() => URGENT_INTERVAL_NS,
                    _ if self.analysis.can_wait() => interval_ns,
                    _ => interval_ns.min(MAX_INTERVAL_NS),
                };
            if is_last || time_ns >= due_ns {
                (judged_ns, interval_ns) = (time_ns, self.judge(&latest));
            }
            if is_last {
                return;
            }
        }
    }

    fn see(&mut self, input: Input) -> Input {
        let facts = self.analysis.see(&input.batch, input.is_whole);
        let _ = self.feedback.send(Feedback::Facts(facts.into()));
        self.queued_events.fetch_sub(input.batch.events.len(), Relaxed);
        input
    }

    /// Returns how long to wait before the next time, in nanoseconds.
    fn judge(&mut self, Input { batch, unwritten, .. }: &Input) -> u64 {
        let began = Instant::now();
        let judge = AssertUnwindSafe(|| self.analysis.judge(batch.time_ns, batch.is_last));
        let Ok((mut overview, has_new_finding)) = catch_unwind(judge) else {
            log::error!(
                "a rule of the live verdict has failed. Please report it. Recording goes on"
            );
            self.overview.send_replace(None);
            return RETRY_AFTER_PANIC_NS;
        };
        if has_new_finding {
            let _ = self.feedback.send(Feedback::NewFinding);
        }
        overview.lost_events += unwritten;
        self.overview.send_replace(Some(overview));
        (began.elapsed().div_f64(CPU_SHARE).as_nanos() as u64)
            .clamp(MIN_INTERVAL_NS, MAX_STEADY_INTERVAL_NS)
    }
}
