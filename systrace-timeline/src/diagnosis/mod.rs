//! Which rank is slow, stuck, dead or leaking, why, and at which line.
//!
//! The rules decide from a [`Job`]'s ledgers. Only for the evidence of what they suspect do they
//! ask a [`Witness`] for events. `docs/diagnosis.md` gives each rule and its thresholds.

mod clues;
mod cohort;
mod death;
mod finding;
mod hang;
mod leak;
mod lines;
mod slow;
mod watch;
mod witness;

use std::ops::Range;

pub use finding::{Cause, Culprit, Finding, Leak, Shape, Status, Verdict};
pub use watch::Watch;

use self::{cohort::Cohort, witness::Witness};
use crate::{Job, proto::LedgerRow};

/// The part of a recording to judge.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Unix time.
    pub since_ns: u64,
    /// Only these steps. Unless they reach its end, hangs and deaths go unjudged.
    pub steps: Option<Range<u64>>,
    /// The steps to hold those against, in place of the ones before a change.
    pub baseline: Option<Range<u64>>,
}

impl Scope {
    /// Whether `row` is to be judged.
    pub fn has(&self, job: &Job, row: &LedgerRow) -> bool {
        let is_listed = |steps: &Range<u64>| row.step.is_some_and(|step| steps.contains(&step));
        job.unix_ns(row.end_ns) > self.since_ns && self.steps.as_ref().is_none_or(is_listed)
    }
}

/// A verdict on each training job in a recording, and on each of its restarts.
pub fn diagnose(job: &Job, scope: &Scope) -> Vec<Verdict> {
    judge(job, scope, job)
}

fn judge(job: &Job, scope: &Scope, witness: &dyn Witness) -> Vec<Verdict> {
    let verdict = |cohort: Cohort<'_>| {
        let mut verdict = cohort.verdict();
        if job.import.is_some() {
            // Nothing but its devices was seen.
            slow::find_in_imports(&cohort, &mut verdict);
            return verdict;
        }
        if cohort.has_its_end_in_scope() {
            // After a hang, the first to die is one that grew tired of waiting.
            let fatal =
                hang::find(&cohort, &mut verdict).or_else(|| death::find(&cohort, &mut verdict));
            verdict.findings.extend(fatal);
        }
        slow::find(&cohort, &mut verdict);
        slow::find_in_imports(&cohort, &mut verdict);
        leak::find(&cohort, &mut verdict);
        verdict
    };
    let ranks = job.ranks();
    let cohorts = Cohort::split(&ranks).map(|ranks| Cohort { job, scope, witness, ranks });
    cohorts.filter(|cohort| job.unix_ns(cohort.end_ns()) > scope.since_ns).map(verdict).collect()
}
