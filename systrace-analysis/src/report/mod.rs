//! `systrace report`: the verdict, and the step times and ledgers that it rests on.

#![expect(missing_docs, reason = "a field has a comment where its name does not say it all")]

mod amounts;
mod cluster;
pub mod device;
pub mod device_time;
mod rank;
mod run;
mod step;
mod time;
pub mod unseen;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{NodeRecording, Recording, words};

use self::{
    cluster::ClusterReport,
    run::{MAX_DETAILED, judge},
    time::Gathered,
};
use crate::{
    Cause, Finding, Goodput, Opportunity, Scope, Sensitivity, Status, Verdict, Warning,
    profile::Breakdown,
};

pub use self::{
    amounts::{File, Owner, mean_ms},
    rank::RankReport,
    run::Job,
    step::StepReport,
};

/// Of more jobs, only the worst have their events read for a profile.
const MAX_PROFILED_JOBS: usize = 8;

/// What `systrace report --json` prints.
#[derive(JsonSchema, Serialize)]
pub struct Report {
    /// That of the job that is worst off.
    pub status: Status,
    pub ranks: Vec<RankReport>,
    /// What is wrong, the worst first.
    pub findings: Vec<FindingReport>,
    /// What will run out, the nearest first, and faults of the machine that have cost nothing yet.
    pub warnings: Vec<Warning>,
    /// What would make the first job that has steps faster, the largest gain first.
    pub opportunities: Vec<Opportunity>,
    /// What the wall time of that job went to.
    pub goodput: Option<Goodput>,
    #[serde(flatten)]
    pub breakdown: Breakdown,
    /// Only with `--step`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<StepReport>,
    /// The causes that were looked for throughout, and not found.
    pub checked: Vec<Cause>,
    /// The smallest slowdown of one rank that would nearly always have been found, as a fraction of
    /// a step. It holds for waits, and for code that the peers do not run. Null if speed was not
    /// judged.
    pub sensitivity: Option<f64>,
    /// The same for a CPU or a device that is slower at everything.
    pub uniform_sensitivity: Option<f64>,
    /// A sentence for each loss, guess, blind spot and damaged file.
    pub unseen: Vec<String>,
    /// Events that were dropped, not written, or deleted by the disk cap.
    pub lost_events: u64,
    /// The recordings that were read.
    #[serde(rename = "jobs")]
    pub nodes: Vec<NodeReport>,
    /// The jobs that span several recordings.
    pub clusters: Vec<ClusterReport>,
    /// The worst first.
    #[serde(skip)]
    pub jobs: Vec<Job>,
    #[serde(skip)]
    pub scope: Scope,
}

#[derive(JsonSchema, Serialize)]
pub struct FindingReport {
    #[serde(flatten)]
    finding: Finding,
    /// An index into the report's `jobs`.
    #[serde(rename = "job")]
    node: usize,
}

/// One daemon's recording of one job.
#[derive(JsonSchema, Serialize)]
pub struct NodeReport {
    pub folder: String,
    pub host: String,
    pub labels: BTreeMap<String, String>,
    /// A UTC time.
    pub started: String,
    pub seconds: f64,
    /// False while it is being written, and if its daemon was killed.
    pub finished: bool,
    /// An estimate of the share of a CPU that tracing cost the process that it cost most.
    pub cost_percent: Option<f64>,
}

impl Report {
    pub fn of(recording: &Recording, scope: Scope) -> Self {
        let (mut ranks, mut jobs, gaps) = judge(recording, &scope);
        // The worst first, and of those the latest.
        jobs.sort_by_key(|Job { verdict, ranks: its, .. }| {
            let first = verdict.findings.first();
            let first = first.map(|it| (!it.culprits.is_empty(), it.lost_ms_per_step as u64));
            let restarts = ranks[its.start].restarts;
            std::cmp::Reverse((verdict.status(), first, ranks[its.start].node, restarts, its.start))
        });
        for (position, job) in jobs.iter_mut().enumerate() {
            let (detailed, mut gathered) = (job.detailed(&ranks), Gathered::default());
            let profiled = if position < MAX_PROFILED_JOBS { detailed.len() } else { 0 };
            for alike in
                Vec::from_iter(detailed.chunk_by(|&it, &next| ranks[it].node == ranks[next].node))
            {
                let node = recording.nodes[ranks[alike[0]].node].loaded();
                for &index in alike {
                    ranks[index].add_devices(&node, &scope);
                    gathered.add(&node, &mut ranks[index], &scope, profiled);
                }
            }
            gathered.complete(job, recording, &ranks);
        }
        time::join_restarts(&mut jobs, &ranks);
        let single =
            scope.steps.as_ref().filter(|it| it.end - it.start == 1 && scope.baseline.is_none());
        // All that a verdict on one step has to say is that one is too few.
        jobs.iter_mut().filter(|_| single.is_some()).for_each(|job| job.verdict.unseen.clear());
        let stepping = jobs.iter().filter(|job| job.steps().next().is_some());
        let stepping = stepping.min_by_key(|job| job.verdict.is_inference);

        let findings = jobs.iter().flat_map(|job| {
            let its = &ranks[job.ranks.clone()];
            job.verdict.findings.iter().map(move |finding| {
                let first = finding.culprits.first().map(|it| (it.pid, &it.host));
                let rank = its.iter().find(|rank| first == Some((rank.pid, &rank.host)));
                FindingReport { finding: finding.clone(), node: rank.unwrap_or(&its[0]).node }
            })
        });
        let verdicts = || jobs.iter().map(|job| &job.verdict);
        let mut warnings = Vec::from_iter(verdicts().flat_map(|it| &it.warnings).cloned());
        warnings.sort_by(|one, other| one.seconds_left().total_cmp(&other.seconds_left()));
        let mut checked = verdicts().next().map(|it| it.checked.clone()).unwrap_or_default();
        checked.retain(|cause| verdicts().all(|it| it.checked.contains(cause)));
        let sensitivity = verdicts().filter_map(|it| it.sensitivity).reduce(Sensitivity::worse);
        let cluster =
            |it: &Job| Some(ClusterReport::of(&recording.clusters[it.cluster?], &it.verdict));
        Self {
            status: verdicts().next().map_or(Status::Unknown, Verdict::status),
            findings: findings.collect(),
            warnings,
            opportunities: stepping.map(|it| it.opportunities.clone()).unwrap_or_default(),
            goodput: stepping.and_then(|it| it.verdict.goodput.clone()),
            breakdown: stepping.and_then(|it| it.breakdown.clone()).unwrap_or_default(),
            step: single
                .zip(stepping)
                .and_then(|(it, job)| StepReport::of(recording, job, &ranks, it.start)),
            checked,
            sensitivity: sensitivity.map(|it| it.extra_work),
            uniform_sensitivity: sensitivity.map(|it| it.uniform),
            unseen: unseen::list(recording, &gaps, &jobs, &ranks),
            lost_events: lost_events(&recording.nodes),
            nodes: recording.nodes.iter().map(NodeReport::of).collect(),
            clusters: jobs.iter().filter_map(cluster).collect(),
            ranks,
            jobs,
            scope,
        }
    }
}

pub fn lost_events(nodes: &[NodeRecording]) -> u64 {
    let of_events = nodes.iter().flat_map(|node| &node.losses).filter(|loss| loss.is_of_events());
    of_events.fold(0, |total, loss| total.saturating_add(loss.count))
}

impl NodeReport {
    fn of(node: &NodeRecording) -> Self {
        Self {
            folder: node.folder.to_string_lossy().into(),
            host: node.host.clone(),
            labels: node.labels.clone(),
            started: words::date(node.origin.realtime_ns),
            seconds: node.end_ns.saturating_sub(node.origin.boottime_ns) as f64 / 1e9,
            finished: node.finished,
            cost_percent: node.cost_percent(),
        }
    }
}
