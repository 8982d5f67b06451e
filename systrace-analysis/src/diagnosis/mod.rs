//! Which rank is slow, stuck, dead or leaking, why, and at which line.
//!
//! The rules decide from a [`Job`]'s ledgers. Only for the evidence of what they suspect do they
//! ask a [`Witness`] for events. `docs/diagnosis.md` gives each rule and its thresholds.

mod clues;
mod cohort;
mod death;
mod finding;
mod groups;
mod hang;
mod joined;
mod layout;
mod leak;
mod lines;
mod slow;
mod watch;
mod witness;

use std::ops::Range;

pub use finding::{Cause, Culprit, Finding, Leak, Shape, Status, Verdict};
pub use layout::{Axis, Layout, Parallelism, Source};
pub use watch::Watch;

use self::{cohort::Cohort, joined::Joined, witness::Witness};
use systrace_recording::{Job, cluster::Cluster, ledger::Lap, proto::LedgerRow};

/// The part of a recording to judge.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Unix time.
    pub since_ns: u64,
    /// Only these steps. Unless they reach its end, hangs and deaths go unjudged.
    pub steps: Option<Range<u64>>,
    /// The steps to hold those against, in place of the ones before a change.
    pub baseline: Option<Range<u64>>,
    /// How the ranks are laid out, if the user knows.
    pub parallelism: Option<Parallelism>,
}

impl Scope {
    /// Whether `row` is to be judged.
    pub fn has(&self, job: &Job, row: &LedgerRow) -> bool {
        self.has_step(job.unix_ns(row.end_ns), row.step)
    }

    /// Whether a step that ends at that Unix time is.
    pub fn has_step(&self, end_ns: u64, step: Option<u64>) -> bool {
        let is_listed = |steps: &Range<u64>| step.is_some_and(|step| steps.contains(&step));
        end_ns > self.since_ns && self.steps.as_ref().is_none_or(is_listed)
    }

    fn has_lap(&self, job: &Job, lap: &Lap) -> bool {
        self.has_step(job.unix_ns(lap.end_ns()), lap.step())
    }
}

/// A verdict on each training job in a recording, and on each of its restarts. One that is part
/// of a cluster gets only a [partial](Verdict::is_partial) one.
pub fn diagnose(job: &Job, scope: &Scope) -> Vec<Verdict> {
    judge(job, scope, job)
}

/// `partial` are the verdicts on its nodes. `None` if it had ended before the `scope`.
pub fn diagnose_cluster(
    cluster: &Cluster,
    jobs: &[Job],
    scope: &Scope,
    partial: &[&Verdict],
) -> Option<Verdict> {
    let (witness, ranks) = (Joined { cluster, jobs }, Vec::from_iter(cluster.processes()));
    let cohort =
        Cohort { job: &cluster.job, scope, witness: &witness, ranks: &ranks, laps: &cluster.laps };
    cohort.is_in_scope().then_some(())?;
    let mut verdict = of_ranks_together(&cohort);
    leak::gather(&cohort, partial, &mut verdict);
    verdict.unseen.splice(..0, witness.gaps());
    Some(verdict)
}

fn judge(job: &Job, scope: &Scope, witness: &dyn Witness) -> Vec<Verdict> {
    let verdict = |cohort: Cohort<'_>| {
        if job.import.is_some() {
            // Nothing but its devices was seen.
            let mut verdict = cohort.verdict();
            slow::find_in_imports(&cohort, &mut verdict);
            return verdict;
        }
        let is_partial = job.has_joined(cohort.ranks[0].id);
        let mut verdict = if is_partial { cohort.verdict() } else { of_ranks_together(&cohort) };
        leak::find(&cohort, &mut verdict);
        Verdict { is_partial, ..verdict }
    };
    let (ranks, laps) = (job.ranks(), &job.laps());
    let cohorts = Cohort::split(&ranks).map(|ranks| Cohort { job, scope, witness, ranks, laps });
    cohorts.filter(Cohort::is_in_scope).map(verdict).collect()
}

/// By the rules that hold ranks against each other.
fn of_ranks_together(cohort: &Cohort<'_>) -> Verdict {
    let mut verdict = cohort.verdict();
    verdict.layout = Layout::of(cohort, &mut verdict.unseen);
    if cohort.has_its_end_in_scope() {
        let (heard, silent): (Vec<_>, Vec<_>) =
            cohort.ranks.iter().partition(|rank| cohort.is_heard_to_the_end(rank));
        let heard = Cohort { ranks: &heard, ..*cohort };
        // After a hang, the first to die is one that grew tired of waiting.
        let fatal = hang::find(&heard, &mut verdict).or_else(|| death::find(&heard, &mut verdict));
        verdict.findings.extend(fatal);
        joined::mention_silent(cohort, &silent, &mut verdict);
    }
    slow::find(cohort, &mut verdict);
    slow::find_in_imports(cohort, &mut verdict);
    for finding in &mut verdict.findings {
        let chain = verdict.layout.and_then(|layout| layout.chain(finding));
        finding.evidence.extend(chain);
    }
    verdict
}
