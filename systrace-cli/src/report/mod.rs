//! `systrace report`: the verdict, and the step times and ledgers that it rests on.

mod amounts;
mod device;
pub mod html;
mod rank;
mod scope;
mod text;
mod unseen;

use std::collections::BTreeMap;

use serde::Serialize;
use systrace_timeline::{
    Job, Recording,
    diagnosis::{Cause, Finding, Scope, Status, Verdict, diagnose},
    words,
};

use self::rank::RankReport;
pub use self::{
    scope::ScopeOptions,
    unseen::{not_recorded, of_stacks as unseen_of_stacks},
};

#[derive(Serialize)]
pub struct Report {
    status: Status,
    ranks: Vec<RankReport>,
    pub findings: Vec<FindingReport>,
    checked: Vec<Cause>,
    unseen: Vec<String>,
    lost_events: u64,
    jobs: Vec<JobReport>,
    /// Each with its index into `jobs`.
    #[serde(skip)]
    verdicts: Vec<(usize, Verdict)>,
    #[serde(skip)]
    scope: Scope,
}

#[derive(Serialize)]
pub struct FindingReport {
    #[serde(flatten)]
    finding: Finding,
    /// An index into `jobs`.
    job: usize,
}

#[derive(Serialize)]
struct JobReport {
    folder: String,
    host: String,
    labels: BTreeMap<String, String>,
    started: String,
    seconds: f64,
    finished: bool,
    cost_percent: Option<f64>,
}

impl Report {
    pub fn of(recording: &Recording, scope: Scope) -> Self {
        let jobs = &recording.jobs;
        let (mut ranks, mut verdicts) = (Vec::new(), Vec::new());
        for (index, job) in jobs.iter().enumerate() {
            for verdict in diagnose(job, &scope) {
                let processes = verdict.processes.iter().filter_map(|id| job.processes.get(id));
                ranks.extend(processes.map(|process| RankReport::of(index, job, process, &scope)));
                verdicts.push((index, verdict));
            }
        }
        // The worst first, and of those the latest.
        verdicts.reverse();
        verdicts.sort_by_key(|(_, verdict)| {
            let first = verdict
                .findings
                .first()
                .map(|it| (!it.culprits.is_empty(), it.lost_ms_per_step as u64));
            std::cmp::Reverse((verdict.status(), first))
        });

        let findings = verdicts.iter().flat_map(|(job, verdict)| {
            verdict.findings.iter().map(|it| FindingReport { finding: it.clone(), job: *job })
        });
        let mut checked = verdicts.first().map(|(_, it)| it.checked.clone()).unwrap_or_default();
        checked.retain(|cause| verdicts.iter().all(|(_, it)| it.checked.contains(cause)));
        Self {
            status: verdicts.first().map(|(_, verdict)| verdict.status()).unwrap_or_default(),
            findings: findings.collect(),
            checked,
            unseen: unseen::list(recording, &verdicts, &ranks),
            lost_events: lost_events(jobs),
            jobs: jobs.iter().map(JobReport::of).collect(),
            ranks,
            verdicts,
            scope,
        }
    }
}

pub fn lost_events(jobs: &[Job]) -> u64 {
    let of_events = jobs.iter().flat_map(|job| &job.losses).filter(|loss| loss.is_of_events());
    of_events.fold(0, |total, loss| total.saturating_add(loss.count))
}

impl JobReport {
    fn of(job: &Job) -> Self {
        Self {
            folder: job.folder.to_string_lossy().into(),
            host: job.host.clone(),
            labels: job.labels.clone(),
            started: words::date(job.origin.realtime_ns),
            seconds: job.end_ns.saturating_sub(job.origin.boottime_ns) as f64 / 1e9,
            finished: job.finished,
            cost_percent: job.cost_percent(),
        }
    }
}
