//! The verdicts on recordings that are being followed, joined across their nodes.

use std::collections::{BTreeMap, BTreeSet};

use systrace_recording::{
    Contact, Followed, NodeRecording, Recording,
    ledger::{StepSummary, Steps},
    proto::Process,
};

use crate::{
    Scope, Verdict, diagnose_cluster, job_view::JobView, of_growth, of_ranks_together, statistics,
};

/// A recording that ends so long before another of its job has more on its way.
const LAG_NS: u64 = 7_000_000_000;
const RECENT_STEPS: usize = 20;

/// How one run of a job is doing.
#[derive(Debug)]
pub struct LatestVerdict {
    /// What a report would say of its latest part.
    pub verdict: Verdict,
    /// The name of the recording that has its first rank, and that rank's id there.
    pub run: String,
    /// The labels of that recording.
    pub labels: BTreeMap<String, String>,
    /// The pids of its ranks, by host.
    pub ranks: BTreeMap<String, BTreeSet<u32>>,
    /// The hosts that have fallen silent.
    pub silent_hosts: BTreeSet<String>,
    /// The Unix time at which it ended, or up to which it is recorded.
    pub end_ns: u64,
    /// The recording of some node is behind the others, so the verdict may yet change.
    pub is_incomplete: bool,
    /// All its ranks have exited, or are no longer recorded.
    pub has_ended: bool,
    /// The mean of its latest steps.
    pub step_ms: Option<f64>,
}

impl LatestVerdict {
    /// One for each run that `followed` have ranks of.
    pub fn all(followed: &[&Followed], scope: &Scope) -> Vec<Self> {
        let mut growths = Vec::new();
        let recording = Recording::of_followed(followed, |node| {
            growths.push(JobView::each_of(node, scope, node, |job| {
                let mut verdict = job.verdict();
                of_growth(job, node, &mut verdict);
                verdict
            }));
        });
        let (Recording { nodes, clusters, .. }, mut all) = (&recording, Vec::new());
        for cluster in clusters {
            let homes = BTreeSet::from_iter(cluster.rank_homes());
            let partial = cluster.members.iter().flat_map(|member| {
                let is_its = |id: &u32| homes.contains(&(member.node, *id));
                growths[member.node].iter().filter(move |it| it.processes.iter().any(is_its))
            });
            let verdict = diagnose_cluster(cluster, nodes, scope, &Vec::from_iter(partial));
            let ranks = cluster.rank_processes().map(|it| cluster.home(it.id));
            let ranks = ranks.map(|(node, id)| (&nodes[node], &nodes[node].processes[&id]));
            let rows = cluster.ranks.keys().next().map_or(Steps::none(), |&it| cluster.rows_of(it));
            all.extend(verdict.and_then(|it| Self::new(it, &Vec::from_iter(ranks), rows)));
        }
        for (followed, joined) in followed.iter().zip(nodes) {
            let is_alone = |rank: &&Process| !joined.has_joined(rank.id);
            if joined.ranks().iter().any(is_alone) {
                all.extend(Self::of_node(&followed.snapshot(), joined, scope));
            }
        }
        all
    }

    /// Those on the ranks of `node` that are not `joined` to others.
    fn of_node(node: &NodeRecording, joined: &NodeRecording, scope: &Scope) -> Vec<Self> {
        let verdicts = JobView::each_of(node, scope, node, |job| {
            if joined.has_joined(job.ranks[0].id) {
                return Verdict { is_partial: true, ..job.verdict() };
            }
            let mut verdict = of_ranks_together(job);
            of_growth(job, node, &mut verdict);
            verdict
        });
        let complete = |verdict: Verdict| {
            let processes = verdict.processes.iter().filter_map(|id| node.processes.get(id));
            let ranks = Vec::from_iter(processes.map(|it| (node, it)));
            let rows = Steps::of(node.ledger(ranks.first()?.1.id));
            Self::new(verdict, &ranks, &rows)
        };
        verdicts.into_iter().filter(|it| !it.is_partial).filter_map(complete).collect()
    }

    fn new(verdict: Verdict, ranks: &[(&NodeRecording, &Process)], rows: &Steps) -> Option<Self> {
        let (first_node, first) = ranks.first()?;
        let end_of = |node: &NodeRecording| node.unix_ns(node.end_ns);
        let ends = ranks.iter().map(|(node, it)| node.unix_ns(it.exit_ns.unwrap_or(node.end_ns)));
        let end_ns = ends.max()?;
        let running = ranks.iter().filter(|(node, it)| it.exit_ns.is_none() && !node.finished);
        let (silent, heard): (Vec<_>, Vec<_>) =
            running.map(|(node, _)| *node).partition(|node| node.contact != Contact::Heard);
        let mut pids: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (node, rank) in ranks {
            pids.entry(node.host.clone()).or_default().insert(rank.pid);
        }
        let recent = rows.whole().rev().take(RECENT_STEPS);
        let lengths = Vec::from_iter(recent.map(StepSummary::length_ms));
        Some(Self {
            verdict,
            run: format!("{}/{}", first_node.folder.file_name()?.display(), first.id),
            labels: first_node.labels.clone(),
            ranks: pids,
            silent_hosts: silent.iter().map(|node| node.host.clone()).collect(),
            end_ns,
            is_incomplete: heard.iter().any(|node| end_of(node).saturating_add(LAG_NS) < end_ns),
            has_ended: heard.is_empty(),
            step_ms: (!lengths.is_empty()).then(|| statistics::mean(lengths)),
        })
    }
}
