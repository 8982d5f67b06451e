//! A job whose processes have different roles, as in reinforcement learning: some train, and some
//! only run a model. Each role is judged by itself, and then they are held against each other.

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
    if let Some(cause) = fatal.min_by_key(|it| it.since_ns).cloned() {
        let of_trainers =
            joined.iter_mut().filter(|it| !it.is_inference).flat_map(|it| &mut it.findings);
        of_trainers.filter(|it| follows_from(it, &cause)).for_each(|it| blame(it, &cause));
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
        (Cause::Hang, Some(kind)) => may_wait_for_another_role(kind),
        (_, Some(FailureKind::Exception)) => {
            cause.cause == Cause::RankExit
                && (cause.since_ns..cause.since_ns + CONSEQUENCE_NS).contains(&finding.since_ns)
        }
        _ => false,
    }
}

fn blame(finding: &mut Finding, cause: &Finding) {
    let result = format!("as a result, {}", finding.summary.trim_start_matches("not known: "));
    let mut waiting_ranks = [&*finding.ranks, &finding.waiting_ranks].concat();
    waiting_ranks.sort_unstable();
    *finding = Finding {
        cause: finding.cause,
        headline: finding.headline.clone(),
        evidence: vec![result],
        waiting_ranks,
        waiting_in: None,
        since_step: finding.since_step,
        ..cause.clone()
    };
}
