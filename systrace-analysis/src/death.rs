//! The first rank to exit, and how.

use systrace_recording::{
    End, Role,
    proto::{Exit, Process},
};

use super::{
    Cause, Finding, Verdict,
    evidence::{Evidence, EvidenceKind},
    job_view::{JobView, names, numbers},
    lines::place,
};

const SIGINT: u32 = 2;
const SIGABRT: u32 = 6;
const SIGKILL: u32 = 9;
/// The signals with which a job is asked to stop.
const STOP_SIGNALS: [u32; 3] = [1, SIGINT, 15];
/// Ranks that were signalled together exit within this time. Python takes longer over SIGINT.
const TOGETHER_NS: u64 = 100_000_000;
const SIGINT_TOGETHER_NS: u64 = 3_000_000_000;
/// This much time before a rank's exit is examined. A longer wait is one for a dead peer.
const LAST_MOMENTS_NS: u64 = 10_000_000_000;

pub fn has_failed(rank: &Process) -> bool {
    rank.exit.is_some_and(|exit| exit.status != Some(0))
}

/// Whether the rank exited with an error, or aborted as a watchdog does.
pub fn has_ended_itself(rank: &Process) -> bool {
    rank.exit
        .is_some_and(|it| matches!((it.status, it.signal), (Some(1..), _) | (_, Some(SIGABRT))))
}

/// Such as `rank 1 exited with status 3`.
pub fn first_exit(job: &JobView<'_>) -> Option<String> {
    let first = *exited(job).first()?;
    Some(format!("{} {}", names(&[first]), first.exit?))
}

fn exited<'a>(job: &JobView<'a>) -> Vec<&'a Process> {
    let mut exited: Vec<_> = job.ranks.iter().copied().filter(|it| it.exit.is_some()).collect();
    exited.sort_by_key(|rank| rank.exit_ns);
    exited
}

pub fn find(job: &JobView<'_>, verdict: &mut Verdict) -> Option<Finding> {
    let exited = exited(job);
    let (first, last) = (exited.first()?, exited.last()?);
    let signal = first.exit?.signal;
    let spread_ns = last.exit_ns?.saturating_sub(first.exit_ns?);
    let is_at_once = exited.len() == job.ranks.len()
        && exited.iter().all(|rank| rank.exit == first.exit)
        && spread_ns <= if signal == Some(SIGINT) { SIGINT_TOGETHER_NS } else { TOGETHER_NS };
    if is_at_once && signal.is_some_and(|signal| STOP_SIGNALS.contains(&signal)) {
        let sentence = format!("the job was told to stop: each rank {}", first.exit?);
        verdict.unseen.push(sentence);
        return None;
    }

    // A rank that loses a peer can be out sooner than the peer, which is still printing its error.
    let is_victim = |rank: &Process| {
        let end_ns = rank.exit_ns.unwrap_or(job.end_ns);
        let since_ns = end_ns.saturating_sub(LAST_MOMENTS_NS);
        let is_relevant = |event: &Evidence| match event.kind {
            EvidenceKind::Span(Role::Collective | Role::PeerWait, End::Unwound) => {
                event.times.end > since_ns
            }
            EvidenceKind::Span(Role::PeerWait | Role::DeviceWait, End::Open | End::Exited) => {
                // A watchdog aborts a rank whose peer on another node is gone.
                let is_aborted =
                    job.absent() > 0 && rank.exit.is_some_and(|it| it.signal == Some(SIGABRT));
                is_aborted || event.times.start <= since_ns && first.exit_ns <= Some(since_ns)
            }
            _ => false,
        };
        job.evidence(rank, since_ns..end_ns)
            .iter()
            .any(|it| it.process == rank.id && is_relevant(it))
    };
    // A launcher ends the rest. One of those is the culprit only if there can be no other.
    let is_collateral = |rank: &Process| {
        let is_ended =
            rank.exit.and_then(|exit| exit.signal).is_some_and(|it| STOP_SIGNALS.contains(&it));
        rank.id != first.id && is_ended && (!has_failed(first) || job.absent() > 0)
    };
    let failed = || exited.iter().copied().filter(|rank| has_failed(rank));
    let early_leaver = || {
        let mut left = job.ranks.iter().filter(|it| it.exit.is_none() || has_failed(it));
        (!has_failed(first) && left.any(|rank| is_victim(rank))).then_some(*first)
    };
    let culprit =
        failed().find(|rank| !is_collateral(rank) && !is_victim(rank)).or_else(early_leaver);
    let subject = culprit.or_else(|| failed().next())?;
    let culprits = if is_at_once && signal == Some(SIGKILL) && spread_ns < TOGETHER_NS / 10 {
        exited.clone()
    } else {
        Vec::from_iter(culprit)
    };
    Some(to_finding(job, &exited, subject, &culprits))
}

fn to_finding(
    job: &JobView<'_>,
    exited: &[&Process],
    subject: &Process,
    culprits: &[&Process],
) -> Finding {
    let (exit, exit_ns) = (subject.exit.unwrap_or_default(), subject.exit_ns.unwrap_or(0));
    let what = match culprits {
        [] => format!("{} {exit} after a collective failed", names(&[subject])),
        _ if has_failed(subject) => exit.to_string(),
        _ => format!("{exit}, while others still needed it"),
    };
    let finding = job.finding(Cause::RankExit, culprits, &what);

    let events = job.evidence(subject, exit_ns.saturating_sub(LAST_MOMENTS_NS)..exit_ns);
    let is_its = |event: &&Evidence| {
        let is_users =
            event.stack.as_ref().is_some_and(|it| it.iter().any(|frame| frame.is_users()));
        event.tid == job.thread_of(subject) && event.is_sample() && is_users
    };
    let last_seen = events.iter().filter(is_its).max_by_key(|event| event.times.end);
    let at = last_seen.map(|event| place(event.stack.as_ref()));
    let sentence =
        at.map(|at| format!("its last sample, which need not be where it ended, is at {at}"));
    let mut evidence = Vec::from_iter(sentence);
    let others: Vec<_> = (job.ranks.iter().copied())
        .filter(|rank| rank.id != subject.id && culprits.iter().all(|it| it.id != rank.id))
        .collect();
    if let Some(next) = exited.iter().find(|rank| others.iter().any(|it| it.id == rank.id)) {
        let seconds = next.exit_ns.unwrap_or(0).wrapping_sub(exit_ns).cast_signed() as f64 / 1e9;
        let when = if seconds < 0.0 { "earlier, having lost it" } else { "later" };
        let how = next.exit.unwrap_or_default();
        evidence.push(format!("{} {how} {:.2} s {when}", names(&[next]), seconds.abs()));
    }
    let advice = match exit {
        _ if culprits.is_empty() => "look for a rank that died on another node, or at the network",
        Exit { oom_killed: true, .. } => {
            "give it more memory. `systrace memory` shows what it held"
        }
        Exit { status: Some(0), .. } => "give every rank the same number of batches",
        Exit { signal: Some(signal), .. }
            if signal == SIGKILL || STOP_SIGNALS.contains(&signal) =>
        {
            "find who sent that: a scheduler, an eviction, or a user"
        }
        _ => "read the end of that rank's log, and not the other ranks'",
    };
    let mut latest = job.rows_of(subject).iter().rev();
    let step = latest.find_map(|row| row.step()?.checked_add(u64::from(!row.partial)));
    let in_step = step.map(|step| format!(" in step {step}")).unwrap_or_default();
    Finding {
        headline: format!("FAILED{in_step} ({})", job.clock(exit_ns)),
        evidence,
        advice: advice.into(),
        waiting_ranks: numbers(&Vec::from_iter(others.into_iter().filter(|it| it.exit.is_none()))),
        since_step: step,
        since_ns: job.unix_ns(exit_ns),
        ..finding
    }
}
