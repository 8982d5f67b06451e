//! Judging each run of each job, whether one recording has it or many.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use systrace_analysis::diagnosis::{Scope, Verdict, diagnose, diagnose_cluster};
use systrace_recording::Recording;

use super::{RankReport, unseen};

/// Of a larger job, only so many ranks are printed and have their devices summed.
pub const MAX_DETAILED: usize = 32;

/// One run of a job.
pub struct Training {
    pub verdict: Verdict,
    /// An index into the recording's clusters, if it spans several recordings.
    pub cluster: Option<usize>,
    /// Indexes into the report's ranks. There is at least one.
    pub ranks: Range<usize>,
    /// The hosts and pids of all its findings.
    culprits: BTreeSet<(String, u32)>,
}

/// Also returns what each job does not show.
pub fn judge(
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
    pub fn blames(&self, rank: &RankReport) -> bool {
        self.culprits.contains(&(rank.host.clone(), rank.pid))
    }

    /// The indexes of all its ranks, or else of some culprits and of others from all over the job.
    pub fn detailed(&self, ranks: &[RankReport]) -> Vec<usize> {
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
