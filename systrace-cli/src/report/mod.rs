//! `systrace report`: the verdict, and the step times and ledgers that it rests on.

mod amounts;
mod device;
pub mod html;
mod nodes;
mod rank;
mod scope;
mod text;
mod unseen;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use anyhow::{Result, ensure};
use serde::Serialize;
use systrace_timeline::{
    Job, Recording,
    diagnosis::{Cause, Finding, Scope, Source, Status, Verdict, diagnose, diagnose_cluster},
    words,
};

use self::{nodes::ClusterReport, rank::RankReport};
pub use self::{
    scope::ScopeOptions,
    unseen::{not_recorded, of_stacks as unseen_of_stacks},
};

/// Of a larger job, only so many ranks are printed and have their devices summed.
const MAX_DETAILED: usize = 32;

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

/// One run of a job.
struct Training {
    verdict: Verdict,
    /// An index into the recording's clusters, if it spans several recordings.
    cluster: Option<usize>,
    /// Indexes into the report's ranks. There is at least one.
    ranks: Range<usize>,
    /// The hosts and pids of all its findings.
    culprits: BTreeSet<(String, u32)>,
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
            for alike in detailed
                .chunk_by(|&one, &other| ranks[one].job == ranks[other].job)
                .collect::<Vec<_>>()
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

/// Also returns what each job does not show.
fn judge(
    recording: &Recording,
    scope: &Scope,
) -> (Vec<RankReport>, Vec<Training>, Vec<Vec<String>>) {
    let judged = recording.map_jobs(|index, job| {
        let verdicts = diagnose(job, scope);
        let processes =
            verdicts.iter().flat_map(|it| &it.processes).filter_map(|id| job.processes.get(id));
        let ranks =
            Vec::from_iter(processes.map(|process| RankReport::of(index, job, process, scope)));
        (verdicts, (ranks, unseen::of_job(job)))
    });
    let (verdicts, (reports, gaps)): (Vec<_>, (Vec<_>, Vec<_>)) = judged.into_iter().collect();
    let mut reports =
        BTreeMap::from_iter(reports.into_iter().flatten().map(|it| ((it.job, it.process), it)));
    let (mut ranks, mut trainings) = (Vec::new(), Vec::new());
    let mut add = |verdict: Verdict, cluster, members: Vec<(usize, u32)>| {
        let first = ranks.len();
        ranks.extend(members.iter().filter_map(|member| reports.remove(member)));
        let culprits = verdict.findings.iter().flat_map(|finding| &finding.culprits);
        let culprits = culprits.map(|it| (it.host.clone(), it.pid)).collect();
        let training = Training { verdict, cluster, ranks: first..ranks.len(), culprits };
        trainings.extend((!training.ranks.is_empty()).then_some(training));
    };
    for (index, its) in verdicts.iter().enumerate() {
        for verdict in its.iter().filter(|verdict| !verdict.is_partial) {
            add(verdict.clone(), None, verdict.processes.iter().map(|&id| (index, id)).collect());
        }
    }
    for (index, cluster) in recording.clusters.iter().enumerate() {
        let members = BTreeSet::from_iter(cluster.members());
        let partial = cluster.nodes.iter().flat_map(|node| {
            let is_its =
                |it: &&Verdict| it.processes.iter().any(|&id| members.contains(&(node.job, id)));
            verdicts[node.job].iter().filter(is_its).collect::<Vec<_>>()
        });
        if let Some(verdict) =
            diagnose_cluster(cluster, &recording.jobs, scope, &Vec::from_iter(partial))
        {
            add(verdict, Some(index), cluster.members().collect());
        }
    }
    (ranks, trainings, gaps)
}

impl Training {
    fn blames(&self, rank: &RankReport) -> bool {
        self.culprits.contains(&(rank.host.clone(), rank.pid))
    }

    /// The indexes of all its ranks, or else of some culprits and of others from all over the job.
    fn detailed(&self, ranks: &[RankReport]) -> Vec<usize> {
        if self.ranks.len() <= MAX_DETAILED {
            return self.ranks.clone().collect();
        }
        let (culprits, others): (Vec<_>, Vec<_>) =
            self.ranks.clone().partition(|&it| self.blames(&ranks[it]));
        let spread = |all: Vec<usize>| {
            let stride = all.len().div_ceil(MAX_DETAILED / 2).max(1);
            all.into_iter().step_by(stride)
        };
        Vec::from_iter(BTreeSet::from_iter(spread(culprits).chain(spread(others))))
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
