//! Step times and ledgers, from the ledger files alone.

mod amounts;
mod text;
mod unseen;

use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use serde::Serialize;
use systrace_timeline::{
    Column, Job, Recording,
    proto::{Exit, LedgerRow, Loss, Process, collector_status::State, loss::Cause},
};

pub use self::unseen::{not_recorded, of_stacks as unseen_of_stacks};

/// The collector that each column depends on. A column that was not measured is left out,
/// because a zero would say that the time was looked for.
const MEASURED_BY: [(Column, &str); 10] = [
    (Column::Gc, "gc"),
    (Column::PeerWait, "collectives"),
    (Column::DeviceWait, "sync"),
    (Column::RunQueue, "sched"),
    (Column::Paging, "paging"),
    (Column::Gil, "gil"),
    (Column::Data, "stages"),
    (Column::Io, "io"),
    (Column::Lock, "locks"),
    (Column::Running, "sched"),
];

#[derive(Serialize)]
pub struct Report {
    /// Null: no rule judges a job, and `healthy` would be a claim.
    status: Option<()>,
    ranks: Vec<RankReport>,
    findings: [(); 0],
    unseen: Vec<String>,
    lost_events: u64,
    jobs: Vec<JobReport>,
}

#[derive(Serialize)]
struct JobReport {
    folder: String,
    host: String,
    started: String,
    seconds: f64,
    finished: bool,
}

#[derive(Serialize)]
struct RankReport {
    rank: Option<u32>,
    rank_guessed: bool,
    host: String,
    pid: u32,
    name: String,
    /// An index into `jobs`.
    job: usize,
    restarts: u32,
    steps: usize,
    step_ms_mean: Option<f64>,
    step_ms_median: Option<f64>,
    step_ms_p99: Option<f64>,
    step_ms_max: Option<f64>,
    /// `step`, or `second` for a rank that had no steps.
    ledger_per: &'static str,
    ledger_ms: BTreeMap<Column, f64>,
    /// Per step or second, like the ledger.
    totals: BTreeMap<String, f64>,
    files: Vec<amounts::File>,
    exit: Option<Exit>,
}

impl Report {
    pub fn of(recording: &Recording) -> Self {
        let jobs = &recording.jobs;
        let ranks = jobs.iter().enumerate().flat_map(|(index, job)| {
            job.ranks().into_iter().map(move |process| RankReport::of(index, job, process))
        });
        Self {
            status: None,
            ranks: ranks.collect(),
            findings: [],
            unseen: unseen::list(recording),
            lost_events: lost_events(jobs),
            jobs: jobs.iter().map(JobReport::of).collect(),
        }
    }
}

/// Such a loss is of no record that is known to have been due.
pub fn is_of_stacks(loss: &Loss) -> bool {
    matches!(loss.cause(), Cause::StackShed | Cause::SamplerLate | Cause::WaitUnjudged)
}

pub fn lost_events(jobs: &[Job]) -> u64 {
    let of_events = jobs
        .iter()
        .flat_map(|job| &job.losses)
        .filter(|loss| loss.cause() != Cause::TooManyProcesses && !is_of_stacks(loss));
    of_events.fold(0, |total, loss| total.saturating_add(loss.count))
}

impl JobReport {
    fn of(job: &Job) -> Self {
        Self {
            folder: job.folder.to_string_lossy().into(),
            host: job.host.clone(),
            started: humantime::format_rfc3339_seconds(
                UNIX_EPOCH + Duration::from_nanos(job.origin.realtime_ns),
            )
            .to_string(),
            seconds: job.end_ns.saturating_sub(job.origin.boottime_ns) as f64 / 1e9,
            finished: job.finished,
        }
    }
}

impl RankReport {
    fn of(index: usize, job: &Job, process: &Process) -> Self {
        let length_ms = |row: &&LedgerRow| (row.end_ns - row.start_ns) as f64 / 1e6;
        let steps: Vec<_> =
            job.ledger(process.id).iter().filter(|row| row.is_whole_step()).collect();
        let mut lengths_ms: Vec<f64> = steps.iter().map(length_ms).collect();
        lengths_ms.sort_by(f64::total_cmp);
        let quantile = |share: f64| {
            lengths_ms
                .get(((lengths_ms.len() as f64 * share).ceil() as usize).checked_sub(1)?)
                .copied()
        };

        let (rows, units, ledger_per) = if steps.is_empty() {
            let rows: Vec<_> = job.ledger(process.id).iter().collect();
            let seconds = rows.iter().map(length_ms).sum::<f64>() / 1e3;
            (rows, seconds, "second")
        } else {
            (steps, lengths_ms.len() as f64, "step")
        };
        let mut ledger_ms = BTreeMap::new();
        if units > 0.0 {
            ledger_ms.extend(measured_columns(job, process).map(|column| (column, 0.0)));
            for share in rows.iter().flat_map(|row| &row.shares) {
                *ledger_ms.entry(share.column()).or_default() += share.ns as f64;
            }
            ledger_ms.values_mut().for_each(|total| *total /= 1e6 * units);
        }

        Self {
            rank: process.rank.as_ref().map(|rank| rank.number),
            rank_guessed: process.rank.as_ref().is_some_and(|rank| rank.guessed),
            host: job.host.clone(),
            pid: process.pid,
            name: process.name.clone(),
            job: index,
            restarts: process.rank.as_ref().map_or(0, |rank| rank.restarts),
            steps: lengths_ms.len(),
            step_ms_mean: (!lengths_ms.is_empty())
                .then(|| lengths_ms.iter().sum::<f64>() / lengths_ms.len() as f64),
            step_ms_median: quantile(0.5),
            step_ms_p99: quantile(0.99),
            step_ms_max: quantile(1.0),
            ledger_per,
            ledger_ms,
            totals: amounts::totals(&rows, units),
            files: amounts::files(job, process),
            exit: process.exit,
        }
    }
}

fn measured_columns(job: &Job, process: &Process) -> impl Iterator<Item = Column> {
    let is_working = |collector: &str| {
        let mut states =
            job.statuses_of(process.id).filter(|status| status.collector == collector).peekable();
        states.peek().is_some() && states.all(|status| status.state() == State::Attached)
    };
    let measured: Vec<_> =
        MEASURED_BY.into_iter().filter(|(_, collector)| is_working(collector)).collect();
    measured.into_iter().map(|(column, _)| column).chain([Column::Unexplained])
}
