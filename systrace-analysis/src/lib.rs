//! Which rank is slow, stuck, dead or leaking, why, and at which line.
//!
//! The rules decide from a [`History`]'s ledgers. Only for the evidence of what they suspect do they
//! ask an `EventSource` for events. `docs/diagnosis.md` gives the method.

#![forbid(unsafe_code)]

mod catalog;
mod cluster;
mod collectives;
pub mod compare;
mod death;
mod evidence;
mod explanation;
mod finding;
mod goodput;
mod groups;
mod hang;
pub mod heap;
mod intervals;
mod job_view;
mod kind;
pub mod labels;
pub mod memory;
pub mod report;
pub mod sink;
mod usage;

mod latest;
mod layout;
mod leak;
mod lines;
mod live;
mod machine;
mod opportunity;
mod past;
pub mod profile;
mod recent;
mod roles;
mod silence;
mod slow;
mod source;
mod statistics;
mod trend;
mod warning;

use std::ops::Range;

pub use catalog::Wait;
pub use finding::{
    Action, Cause, Culprit, FaultyPart, Finding, Investigation, Leak, Sensitivity, Shape, Shortage,
    Status, Verdict, Warning,
};
pub use goodput::Goodput;
pub use kind::FailureKind;
pub use latest::LatestVerdict;
pub use layout::{Axis, Layout, Parallelism, Source};
pub use live::LiveDiagnosis;
pub use opportunity::Opportunity;
pub use recent::HistoryLimit;

use self::{cluster::ClusterSource, job_view::JobView};
use systrace_recording::{History, NodeRecording, cluster::Cluster, proto::LedgerRow};

/// The part of a recording to judge.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Only what ended after this Unix time.
    pub since_ns: u64,
    /// Only these steps. Unless they reach its end, hangs and deaths go unjudged.
    pub steps: Option<Range<u64>>,
    /// The steps to compare with, in place of the ones before a change.
    pub baseline: Option<Range<u64>>,
    /// How the ranks are laid out, if the user knows.
    pub parallelism: Option<Parallelism>,
    /// The user asks why a job is stuck now, so a second without progress counts as a hang.
    pub is_dump: bool,
}

impl Scope {
    /// Whether `row` is to be judged.
    pub fn has(&self, node: &History, row: &LedgerRow) -> bool {
        self.has_step(node.unix_ns(row.end_ns), row.step)
    }

    /// Whether a step that ends at that Unix time is to be judged.
    pub fn has_step(&self, end_ns: u64, step: Option<u64>) -> bool {
        end_ns > self.since_ns && is_among(step, &self.steps)
    }
}

/// Whether `step` is one of `steps`. `None` stands for all steps, and the time outside them.
pub fn is_among(step: Option<u64>, steps: &Option<Range<u64>>) -> bool {
    steps.as_ref().is_none_or(|steps| step.is_some_and(|step| steps.contains(&step)))
}

/// A verdict on each training job in a recording, and on each of its restarts. One that is part
/// of a cluster gets only a [partial](Verdict::is_partial) one.
pub fn diagnose(node: &NodeRecording, scope: &Scope) -> Vec<Verdict> {
    JobView::each_of(node, scope, node, |job| {
        let is_partial = node.has_joined(job.ranks[0].id);
        let is_alone = !is_partial && node.import.is_none();
        let mut verdict = if is_alone { of_ranks_together(job) } else { job.verdict() };
        match node.import {
            Some(_) if node.is_of_dumps() => hang::find_in_dumps(job, &mut verdict),
            // An import shows nothing but the devices.
            Some(_) => {
                verdict.layout = Layout::of(job, &mut verdict.unseen);
                slow::imports::find(job, &mut verdict);
            }
            None => of_growth(job, node, &mut verdict),
        }
        Verdict { is_partial, ..verdict }
    })
}

/// `partial` are the verdicts on its nodes. `None` if it had ended before the `scope`.
pub fn diagnose_cluster(
    cluster: &Cluster,
    nodes: &[NodeRecording],
    scope: &Scope,
    partial: &[&Verdict],
) -> Option<Verdict> {
    let (source, ranks) =
        (ClusterSource { cluster, nodes }, Vec::from_iter(cluster.rank_processes()));
    let &Cluster { ref processes, ref rows, start_ns, end_ns, finished, .. } = cluster;
    let job = JobView {
        ranks: &ranks,
        apart: 0,
        processes,
        rows,
        start_ns,
        end_ns,
        finished,
        scope,
        source: &source,
    };
    job.is_in_scope().then_some(())?;
    let mut verdict = of_ranks_together(&job);
    leak::gather(&job, partial, &mut verdict);
    verdict.warnings.extend(partial.iter().flat_map(|it| &it.warnings).cloned());
    warning::keep_nearest(&mut verdict.warnings);
    verdict.unseen.splice(..0, source.gaps());
    Some(verdict)
}

/// Applies the rules on what the ranks of one node use more and more of.
fn of_growth(job: &JobView<'_>, history: &History, verdict: &mut Verdict) {
    leak::find(job, history, verdict);
    warning::find(job, history, verdict);
}

/// Applies the rules that compare ranks with each other.
fn of_ranks_together(job: &JobView<'_>) -> Verdict {
    let mut verdict = job.verdict();
    verdict.layout = Layout::of(job, &mut verdict.unseen);
    if job.has_its_end_in_scope() {
        let (recorded, silent): (Vec<_>, Vec<_>) =
            job.ranks.iter().partition(|rank| job.is_recorded_to_the_end(rank));
        let recorded = JobView { ranks: &recorded, ..*job };
        // After a hang, the first to die is one that grew tired of waiting.
        let fatal = hang::find(&recorded, !silent.is_empty(), &mut verdict)
            .or_else(|| death::find(&recorded, &mut verdict));
        verdict.findings.extend(fatal);
        silence::explain(job, &silent, &mut verdict);
    }
    slow::find(job, &mut verdict);
    slow::imports::find(job, &mut verdict);
    machine::explain(job, &mut verdict);
    // Whoever stops a slow job wants to know why it was slow.
    verdict.findings.sort_by_key(|finding| finding.status() == Status::Stopped);
    for finding in &mut verdict.findings {
        let chain = verdict.layout.and_then(|layout| layout.chain(finding));
        finding.evidence.extend(chain);
    }
    verdict
}
