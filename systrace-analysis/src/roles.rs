//! A job whose processes have different roles, as in reinforcement learning: some train, and some
//! only run a model. Each role is judged by itself, and then they are held against each other.

use itertools::Itertools as _;

use crate::{Cause, FailureKind, Finding, Status, Verdict, slow};

/// Trainers notice a dead worker within this time.
const CONSEQUENCE_NS: u64 = 60_000_000_000;

/// Takes the verdicts on one recording.
pub fn join(verdicts: Vec<Verdict>) -> Vec<Verdict> {
    let mut joined: Vec<Verdict> = Vec::new();
    for verdict in verdicts {
        let is_alike = |it: &&mut Verdict| {
            let traits =
                |it: &Verdict| (it.is_inference, it.is_partial, it.world_size, it.name.clone());
            verdict.is_inference && traits(it) == traits(&verdict)
        };
        match joined.iter_mut().find(is_alike) {
            Some(known) => merge(known, verdict),
            None => joined.push(verdict),
        }
    }
    let of_inference = joined.iter().filter(|it| it.is_inference).flat_map(|it| &it.findings);
    let fatal = of_inference.filter(|it| it.status() >= Status::Hung && !it.culprits.is_empty());
    let fatal = fatal.cloned().sorted_by_key(|it| it.since_ns).collect_vec();
    for finding in joined.iter_mut().filter(|it| !it.is_inference).flat_map(|it| &mut it.findings) {
        if let Some(cause) = fatal.iter().find(|it| follows_from(finding, it)) {
            blame(finding, cause);
        }
    }
    joined
}

/// Whether a hang of this kind may be no more than a wait for another process.
pub fn may_wait_for_another_role(kind: FailureKind) -> bool {
    use FailureKind::{AllWaiting, Pipe, Polling, Socket, Stuck, Worker};
    matches!(kind, Pipe | Socket | Polling | Stuck | Worker | AllWaiting)
}

fn merge(known: &mut Verdict, more: Verdict) {
    known.processes.extend(more.processes);
    known.findings.extend(more.findings);
    slow::sort(&mut known.findings);
    known.warnings.extend(
        more.warnings
            .into_iter()
            .filter(|it| {
                it.shortage.is_some()
                    || known.warnings.iter().all(|other| other.finding.parts != it.finding.parts)
            })
            .collect::<Vec<_>>(),
    );
    known.investigations.extend(more.investigations);
    known.checked.retain(|cause| more.checked.contains(cause));
    known.is_conclusive &= more.is_conclusive;
    known.waits_for_absent |= more.waits_for_absent;
    known.sensitivity =
        known.sensitivity.into_iter().chain(more.sensitivity).reduce(|one, other| one.worse(other));
    let new = Vec::from_iter(more.unseen.into_iter().filter(|it| !known.unseen.contains(it)));
    known.unseen.extend(new);
}

fn follows_from(finding: &Finding, cause: &Finding) -> bool {
    match (finding.cause, finding.kind) {
        (Cause::Hang, Some(kind)) => {
            // A worker that died long before was replaced. One that fails long after may only have
            // given up on the trainers, unless they are seen to wait for a message.
            let waits_for_message = matches!(kind, FailureKind::Pipe | FailureKind::Socket);
            may_wait_for_another_role(kind)
                && (cause.cause == Cause::Hang
                    || finding.since_ns < cause.since_ns + CONSEQUENCE_NS)
                && (waits_for_message || cause.since_ns < finding.since_ns + CONSEQUENCE_NS)
        }
        (_, Some(FailureKind::Exception)) => {
            cause.cause == Cause::RankExit
                && (cause.since_ns..cause.since_ns + CONSEQUENCE_NS).contains(&finding.since_ns)
        }
        _ => false,
    }
}

fn blame(finding: &mut Finding, cause: &Finding) {
    let result = finding.as_a_result();
    let mut waiting_ranks = [&*finding.ranks, &finding.waiting_ranks].concat();
    waiting_ranks.sort_unstable();
    *finding = Finding {
        cause: finding.cause,
        headline: finding.headline.clone(),
        evidence: vec![result],
        waiting_ranks,
        waiting_in: None,
        kind: finding.kind,
        since_step: finding.since_step,
        since_ns: finding.since_ns,
        ..cause.clone()
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_death_near_the_start_of_a_hang_is_its_cause() {
        let follows = |kind, death_s: u64| {
            let at = |cause, seconds: u64| Finding {
                cause,
                kind: Some(kind),
                since_ns: seconds * 1_000_000_000,
                ..Finding::default()
            };
            follows_from(&at(Cause::Hang, 1000), &at(Cause::RankExit, death_s))
        };
        assert_eq!(
            [100, 990, 1010, 1500].map(|it| follows(FailureKind::Stuck, it)),
            [false, true, true, false]
        );
        assert_eq!([100, 1500].map(|it| follows(FailureKind::Pipe, it)), [false, true]);
        assert!(!follows(FailureKind::Lock, 1000));
    }
}
