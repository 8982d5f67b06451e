//! Slowdowns, in four stages: [`model`] puts the ranks' steps side by side, [`detect`] finds the
//! episodes that chance does not explain, [`attribute`] says who began each and what it costs, and
//! [`explain`] gives its cause and its line.

mod attribute;
mod detect;
mod explain;
pub mod imports;
mod judge;
mod limits;
mod model;
mod samples;
mod sensitivity;
mod wording;

use std::collections::BTreeMap;

use self::{judge::Judge, limits::MIN_STEPS, model::Table};
use crate::{
    Cause, Finding, Verdict,
    job_view::{JobView, names},
};

/// A job with more episodes has only those listed that cost most.
const MAX_FINDINGS: usize = 20;

pub fn find(job: &JobView<'_>, verdict: &mut Verdict) {
    let (mut findings, mut unjudged) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for table in Table::all(job, verdict.layout) {
        if table.judged.len() >= MIN_STEPS {
            let lacks_baseline = job.scope.baseline.is_some() && table.judged.start < MIN_STEPS;
            verdict.unseen.extend(lacks_baseline.then(|| {
                format!(
                    "the steps to compare with are not used, as it takes {MIN_STEPS} whole ones"
                )
            }));
            findings.extend(Judge::new(job, &table).run(verdict));
        } else if !table.is_by_seconds {
            unjudged.entry(table.judged.len()).or_default().extend(table.ranks);
        }
    }
    verdict.unseen.extend(unjudged.iter().map(|(count, ranks)| {
        format!(
            "{}: {count} whole steps are too few to judge speed by, as it takes {MIN_STEPS}. Record for longer, or widen --steps and --since",
            names(ranks)
        )
    }));
    if job.last_steps().next().is_none() && verdict.findings.is_empty() {
        verdict.unseen.push("no step was seen. If the job has steps and no PyTorch optimizer, give the daemon --py-step".into());
    }
    sort(&mut findings);
    if findings.len() > MAX_FINDINGS {
        let more = findings.split_off(MAX_FINDINGS).len();
        verdict.unseen.push(format!(
            "{more} episodes that cost less are not listed: narrow --steps or --since to see them"
        ));
    }
    verdict.checked.sort();
    verdict.checked.dedup();
    verdict.checked.retain(|&it| it != Cause::Unknown && findings.iter().all(|f| f.cause != it));
    verdict.findings.extend(findings);
}

/// The worst status first, and then what has cost most in all.
pub fn sort(findings: &mut [Finding]) {
    findings.sort_by(|one, other| {
        other.status().cmp(&one.status()).then(other.lost_ms.total_cmp(&one.lost_ms))
    });
}
