//! What the live verdict remembers of episodes whose steps it has dropped.

use std::collections::BTreeMap;

use crate::{Finding, Verdict, slow};

/// Only this many of a job's episodes are remembered: those that cost most.
const MAX_EPISODES: usize = 20;

/// An episode is final once this many verdicts in a row have had it as over.
const CONFIRMATIONS: u32 = 3;

/// The slowdowns of each job's last verdict, by the id of its first process. With each is the number
/// of verdicts in which it has been over.
#[derive(Default)]
pub struct PastFindings(BTreeMap<u32, Vec<(Finding, u32)>>);

impl PastFindings {
    /// Gives `verdicts` the episodes that are over, and the true beginning of those that go on.
    pub fn complete(&mut self, verdicts: &mut [Verdict]) {
        let mut known = std::mem::take(&mut self.0);
        for verdict in verdicts {
            let Some(&job) = verdict.processes.first() else { continue };
            let (count, findings) = (verdict.findings.len(), &mut verdict.findings);
            let earlier = known.remove(&job).unwrap_or_default();
            for (old, confirmations) in &earlier {
                let is_final = *confirmations >= CONFIRMATIONS;
                match findings.iter_mut().find(|new| is_same(old, new)) {
                    // The old one was found while all its steps and events were there.
                    Some(new) if is_final && new.until_step.is_some() => *new = old.clone(),
                    Some(new) => keep_beginning(old, new),
                    None => findings.extend(is_final.then(|| old.clone())),
                }
            }
            if findings.len() > count {
                slow::sort(findings);
                verdict.checked.retain(|&cause| findings.iter().all(|it| it.cause != cause));
            }
            let remember = |new: &Finding| {
                let before = earlier.iter().find(|(old, _)| is_same(old, new)).map_or(0, |it| it.1);
                (new.clone(), new.until_step.map_or(0, |_| before.saturating_add(1)))
            };
            let episodes =
                findings.iter().filter(|it| it.shape.is_some() && it.since_step.is_some());
            self.0.insert(job, episodes.take(MAX_EPISODES).map(remember).collect());
        }
    }
}

fn is_same(old: &Finding, new: &Finding) -> bool {
    let begins_before_end = |one: &Finding, other: &Finding| {
        other.until_step.is_none_or(|end| one.since_step < Some(end))
    };
    let shares_a_rank = old.ranks == new.ranks || old.ranks.iter().any(|it| new.ranks.contains(it));
    old.cause == new.cause
        && shares_a_rank
        && begins_before_end(old, new)
        && begins_before_end(new, old)
}

fn keep_beginning(old: &Finding, new: &mut Finding) {
    if let (Some(first), Some(seen)) = (old.since_step, new.since_step.filter(|_| new.began_unseen))
        && first < seen
    {
        new.lost_ms += (seen - first) as f64 * old.lost_ms_per_step;
        (new.since_step, new.since_ns, new.began_unseen) =
            (old.since_step, old.since_ns, old.began_unseen);
        new.growth_ms = new.growth_ms.or(old.growth_ms);
        new.headline = new.slow_headline();
    }
}
