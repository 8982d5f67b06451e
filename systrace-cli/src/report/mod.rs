//! `systrace report`: the verdict, and the step times and ledgers that it rests on.

mod amounts;
mod device;
pub mod html;
mod nodes;
mod rank;
mod scope;
mod text;
mod training;
mod unseen;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Serialize;
use systrace_analysis::diagnosis::{Cause, Finding, Scope, Source, Status, Verdict};
use systrace_recording::{Job, Recording, words};

use self::{
    nodes::ClusterReport,
    rank::RankReport,
    training::{MAX_DETAILED, Training, judge},
};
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
    clusters: Vec<ClusterReport>,
    /// The worst first.
    #[serde(skip)]
    trainings: Vec<Training>,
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
    pub fn of(recording: &Recording, scope: Scope) -> Result<Self> {
        let (mut ranks, mut trainings, gaps) = judge(recording, &scope);
        let is_given =
            |it: &Training| it.verdict.layout.is_some_and(|it| it.source == Source::Given);
        ensure!(
            scope.parallelism.is_none() || trainings.iter().any(is_given),
            "the sizes in --parallel do not fit the job's ranks. Check them against its world size"
        );
        // The worst first, and of those the latest.
        trainings.sort_by_key(|Training { verdict, ranks: its, .. }| {
            let first = verdict.findings.first();
            let first = first.map(|it| (!it.culprits.is_empty(), it.lost_ms_per_step as u64));
            let restarts = ranks[its.start].restarts;
            std::cmp::Reverse((verdict.status(), first, ranks[its.start].job, restarts, its.start))
        });
        for training in &trainings {
            let detailed = training.detailed(&ranks);
            for alike in
                Vec::from_iter(detailed.chunk_by(|&it, &next| ranks[it].job == ranks[next].job))
            {
                let job = recording.jobs[ranks[alike[0]].job].loaded();
                alike.iter().for_each(|&index| ranks[index].add_devices(&job, &scope));
            }
        }

        let findings = trainings.iter().flat_map(|training| {
            let its = &ranks[training.ranks.clone()];
            training.verdict.findings.iter().map(move |finding| {
                let is_first = |rank: &&RankReport| {
                    finding
                        .culprits
                        .first()
                        .is_some_and(|it| (it.pid, &it.host) == (rank.pid, &rank.host))
                };
                FindingReport {
                    finding: finding.clone(),
                    job: its.iter().find(is_first).unwrap_or(&its[0]).job,
                }
            })
        });
        let verdicts = || trainings.iter().map(|training| &training.verdict);
        let mut checked = verdicts().next().map(|it| it.checked.clone()).unwrap_or_default();
        checked.retain(|cause| verdicts().all(|it| it.checked.contains(cause)));
        let cluster =
            |it: &Training| Some(ClusterReport::of(&recording.clusters[it.cluster?], &it.verdict));
        Ok(Self {
            status: verdicts().next().map(Verdict::status).unwrap_or_default(),
            findings: findings.collect(),
            checked,
            unseen: unseen::list(recording, &gaps, &trainings, &ranks),
            lost_events: lost_events(&recording.jobs),
            jobs: recording.jobs.iter().map(JobReport::of).collect(),
            clusters: trainings.iter().filter_map(cluster).collect(),
            ranks,
            trainings,
            scope,
        })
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
