//! Judging each run of each job, whether one recording has it or many.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use systrace_recording::{Activity, Recording, ledger::Steps};

use super::{RankReport, unseen};
use crate::{
    Opportunity, Scope, Verdict, diagnose, diagnose_cluster,
    goodput::timeline::Timeline,
    intervals::Intervals,
    profile::{Breakdown, Profile},
};

/// Of a larger job, only so many ranks are printed and have their devices summed.
pub const MAX_DETAILED: usize = 32;

/// One run of a job.
#[derive(Default)]
pub struct Job {
    pub verdict: Verdict,
    /// An index into the recording's clusters, if it spans several recordings.
    pub cluster: Option<usize>,
    /// Indexes into the report's ranks. There is at least one.
    pub ranks: Range<usize>,
    /// Of its latest ordinary steps. Only the first few jobs have these three.
    pub profiles: Vec<Profile>,
    pub breakdown: Option<Breakdown>,
    pub opportunities: Vec<Opportunity>,
    pub(super) timeline: Timeline,
    /// The hosts and pids of all its findings.
    culprits: BTreeSet<(String, u32)>,
}

/// Returns the ranks, the jobs, and for each node what its recording does not show.
pub fn judge(
    recording: &Recording,
    scope: &Scope,
) -> (Vec<RankReport>, Vec<Job>, Vec<Vec<String>>) {
    let judged = recording.map_nodes(|index, node| {
        let verdicts = diagnose(node, scope);
        let processes =
            verdicts.iter().flat_map(|it| &it.processes).filter_map(|id| node.processes.get(id));
        let ranks =
            Vec::from_iter(processes.map(|process| RankReport::of(index, node, process, scope)));
        (verdicts, (ranks, unseen::of_node(node)))
    });
    let (verdicts, (reports, gaps)): (Vec<_>, (Vec<_>, Vec<_>)) = judged.into_iter().collect();
    let mut reports =
        BTreeMap::from_iter(reports.into_iter().flatten().map(|it| ((it.node, it.process), it)));
    let (mut ranks, mut jobs) = (Vec::new(), Vec::new());
    let mut add = |verdict: Verdict, cluster, homes: Vec<(usize, u32)>| {
        let first = ranks.len();
        ranks.extend(homes.iter().filter_map(|home| reports.remove(home)));
        let culprits = verdict.findings.iter().flat_map(|finding| &finding.culprits);
        let culprits = culprits.map(|it| (it.host.clone(), it.pid)).collect();
        let job = Job { verdict, cluster, ranks: first..ranks.len(), culprits, ..Job::default() };
        jobs.extend((!job.ranks.is_empty()).then_some(job));
    };
    for (index, its) in verdicts.iter().enumerate() {
        for verdict in its.iter().filter(|verdict| !verdict.is_partial) {
            add(verdict.clone(), None, verdict.processes.iter().map(|&id| (index, id)).collect());
        }
    }
    for (index, cluster) in recording.clusters.iter().enumerate() {
        let homes = BTreeSet::from_iter(cluster.rank_homes());
        let partial = cluster.members.iter().flat_map(|member| {
            let is_its =
                |it: &&Verdict| it.processes.iter().any(|&id| homes.contains(&(member.node, id)));
            verdicts[member.node].iter().filter(is_its).collect::<Vec<_>>()
        });
        if let Some(verdict) =
            diagnose_cluster(cluster, &recording.nodes, scope, &Vec::from_iter(partial))
        {
            add(verdict, Some(index), cluster.rank_homes().collect());
        }
    }
    (ranks, jobs, gaps)
}

impl Job {
    pub fn blames(&self, rank: &RankReport) -> bool {
        self.culprits.contains(&(rank.host.clone(), rank.pid))
    }

    /// The rows of a rank, in Unix time.
    pub fn rows_of<'a>(&self, recording: &'a Recording, rank: &RankReport) -> Cow<'a, Steps> {
        if let Some((cluster, number)) = self.cluster.zip(rank.rank) {
            return Cow::Borrowed(recording.clusters[cluster].rows_of(number));
        }
        let node = recording.nodes[rank.node].loaded();
        let mut rows = Steps::of(node.ledger(rank.process));
        rows.convert_times(|time_ns| node.unix_ns(time_ns));
        Cow::Owned(rows)
    }

    /// The number and the Unix times of each step.
    pub fn steps(&self) -> impl Iterator<Item = (u64, Range<u64>)> {
        self.timeline.steps.iter().map(|step| (step.number, step.times.clone()))
    }

    /// The Unix times of each pause.
    pub fn pauses(&self) -> impl Iterator<Item = (Activity, Range<u64>)> {
        let each =
            |(activity, all): (Activity, Intervals)| all.into_iter().map(move |it| (activity, it));
        self.timeline.pauses().into_iter().flat_map(each)
    }

    /// The indexes of all its ranks, or else of some culprits and of others from all over the job.
    pub fn detailed(&self, ranks: &[RankReport]) -> Vec<usize> {
        if self.ranks.len() <= MAX_DETAILED {
            return self.ranks.clone().collect();
        }
        let (culprits, others): (Vec<_>, Vec<_>) =
            self.ranks.clone().partition(|&it| self.blames(&ranks[it]));
        let spread = |all: Vec<usize>| {
            // An even stride would meet the same place in each node or group.
            let stride = all.len().div_ceil(MAX_DETAILED / 2) | 1;
            all.into_iter().step_by(stride)
        };
        Vec::from_iter(BTreeSet::from_iter(spread(culprits).chain(spread(others))))
    }
}
