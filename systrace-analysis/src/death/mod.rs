//! The first thing that went wrong in a job that has lost a rank.

mod ending;
mod shortage;
mod victim;

use std::{ops::Range, ptr};

use itertools::Itertools as _;
use systrace_recording::{
    proto::{Process, process::Part},
    words,
};

pub use self::ending::explain_exception;
use self::{
    ending::Ending,
    victim::{LAST_MOMENTS_NS, has_error_of_victim, is_victim},
};
use super::{
    Cause, FailureKind, Finding, Verdict,
    collectives::Comparison,
    evidence::EvidenceSet,
    explanation::Explanation,
    job_view::{JobView, names, numbers},
};

const SIGHUP: u32 = 1;
const SIGINT: u32 = 2;
const SIGABRT: u32 = 6;
const SIGBUS: u32 = 7;
const SIGKILL: u32 = 9;
const SIGTERM: u32 = 15;
/// The signals with which a job is asked to end.
const ENDING_SIGNALS: [u32; 3] = [SIGHUP, SIGINT, SIGTERM];
/// From `SIGSTOP` to `SIGTTOU`.
pub const STOPPING_SIGNALS: Range<u32> = 19..23;
/// Ranks that were signalled together exit within this time. Python takes longer over SIGINT.
const TOGETHER_NS: u64 = 100_000_000;
const SIGINT_TOGETHER_NS: u64 = 3_000_000_000;
/// This much time before the first exit is examined.
const EXAMINED_NS: u64 = 60_000_000_000;
/// A signal is followed back through this many launchers and shells.
const MAX_SENDERS: usize = 4;
const LISTED_CONSEQUENCES: usize = 3;

pub fn has_failed(rank: &Process) -> bool {
    rank.exit.is_some_and(|exit| exit.status != Some(0))
}

/// Whether it has failed, and not for being asked to end.
pub fn has_crashed(process: &Process) -> bool {
    has_failed(process)
        && !process.exit.is_some_and(|it| it.signal.is_some_and(|it| ENDING_SIGNALS.contains(&it)))
}

/// Whether the rank exited with an error, or aborted as a watchdog does.
pub fn has_ended_itself(rank: &Process) -> bool {
    rank.exit
        .is_some_and(|it| matches!((it.status, it.signal), (Some(1..), _) | (_, Some(SIGABRT))))
}

pub fn first_out<'a>(job: &JobView<'a>) -> Option<&'a Process> {
    job.ranks.iter().copied().filter(|it| it.exit_ns.is_some()).min_by_key(|it| it.exit_ns)
}

/// How a process has ended, by the `events` of its rank.
pub fn explain_end(job: &JobView<'_>, process: &Process, events: &EvidenceSet) -> Explanation {
    Ending::of(process, events.notes(process.id), 0).explain(job)
}

/// A rank that has failed.
struct Casualty<'a> {
    rank: &'a Process,
    /// Its own, or that of the worker that it died of.
    ending: Ending<'a>,
    /// It failed in a collective, as one does that has lost a peer.
    is_victim: bool,
    /// Only its exception makes it a victim, as its last collective was not recorded.
    is_inferred: bool,
}

pub fn find(job: &JobView<'_>, verdict: &mut Verdict) -> Option<Finding> {
    let exited = job
        .ranks
        .iter()
        .copied()
        .filter(|it| it.exit.is_some())
        .sorted_by_key(|it| it.exit_ns)
        .collect_vec();
    let (first, last) = (*exited.first()?, exited.last()?);
    let times = first.exit_ns?.saturating_sub(EXAMINED_NS)..job.end_ns;
    let failed = exited.iter().filter(|rank| has_failed(rank));
    let casualties = failed
        .map(|rank| Casualty::of(job, rank, first, times.start))
        .sorted_by_key(|it| it.ending.time_ns)
        .collect_vec();

    // A job ends its rollout workers and servers when it has no more use for them.
    let is_dismissed = |it: &Casualty<'_>| it.ending.is_asked_by_the_job(job);
    (!job.is_inference() || casualties.is_empty() || !casualties.iter().all(is_dismissed))
        .then_some(())?;

    let signal = first.exit?.signal;
    let spread_ns = last.exit_ns?.saturating_sub(first.exit_ns?);
    let is_at_once = exited.len() == job.ranks.len()
        && exited.iter().all(|rank| rank.exit == first.exit)
        && spread_ns <= if signal == Some(SIGINT) { SIGINT_TOGETHER_NS } else { TOGETHER_NS };
    if let Some(earliest) = casualties.first() {
        let signals =
            casualties.iter().map(|it| it.ending.signal().filter(|it| ENDING_SIGNALS.contains(it)));
        let is_signalled_together = is_at_once
            && signal.is_some_and(|it| ENDING_SIGNALS.contains(&it))
            || casualties.len() == job.ranks.len()
                && matches!(signals.into_iter().all_equal_value(), Ok(Some(_)))
                && casualties.iter().map(|it| it.ending.sender_name()).all_equal()
                && casualties.iter().all(|it| it.ending.sender(job).is_none());
        let of_launcher = launcher_ending(job, earliest, &times);
        if is_signalled_together
            || of_launcher.is_some()
            || earliest.ending.sender(job).is_some() && has_failed(first)
        {
            return of_whole_job(job, of_launcher.as_ref(), earliest, verdict);
        }
    }

    // A launcher ends the rest. One of those is the culprit only if there can be no other.
    let is_collateral = |it: &Casualty<'_>| {
        it.ending.sender(job).is_some()
            || it.rank.id != first.id
                && !has_crashed(it.rank)
                && (!has_failed(first) || job.absent() > 0)
    };
    let culprit = casualties.iter().find(|it| !is_collateral(it) && !it.is_victim);
    let is_left_waiting = |rank: &&Process| {
        rank.exit.is_none()
            && is_victim(
                job,
                rank,
                first,
                &job.evidence(rank, job.end_ns.saturating_sub(LAST_MOMENTS_NS)..job.end_ns),
            )
    };
    if culprit.is_none()
        && !has_failed(first)
        && (casualties.iter().any(|it| it.is_victim) || job.ranks.iter().any(is_left_waiting))
    {
        let what = format!("{}, while others still needed it", first.exit?);
        let explanation = Explanation::new(
            FailureKind::EarlyExit,
            what,
            "give every rank the same number of batches",
        );
        return Some(to_finding(job, first, first.exit_ns?, &[first], explanation));
    }
    let subject = culprit.or(casualties.first())?;
    let (mut explanation, time_ns) = (subject.explain(job), subject.ending.time_ns);
    let mut culprits = Vec::from_iter(culprit.map(|it| it.rank));
    let is_of_collective = subject.is_victim || subject.ending.signal() == Some(SIGABRT);
    if let Some(mismatch) = is_of_collective.then(|| mismatch_before(job, time_ns)).flatten() {
        culprits = mismatch.culprits.iter().map(|&index| job.ranks[index]).collect();
        explanation = mismatch.explanation.with([format!(
            "as a result, {} {}",
            names(&[subject.rank]),
            explanation.what
        )]);
    } else if subject.ending.was_sent_too_much() {
        // The rank that aborts is the one with the smaller tensor, whichever is wrong.
        let who = names(&[subject.rank]);
        culprits.clear();
        explanation.evidence.insert(0, format!("as a result, {who} {}", explanation.what));
        explanation.kind = FailureKind::Mismatch;
        explanation.what = format!(
            "the ranks' collectives differ, as {who} received a larger tensor than its own"
        );
        explanation.advice =
            "make all ranks call the same collective, on tensors of one size and type".into();
    } else if culprit.is_none() {
        let failure = format!("{} {}", names(&[subject.rank]), explanation.what);
        explanation.what = match subject.is_inferred {
            true => format!("{failure}, probably because a collective failed"),
            false => format!("after a collective failed, {failure}"),
        };
        explanation.advice = "look for a rank that died on another node, or at the network. This rank's log has the error".into();
    } else if is_at_once && signal == Some(SIGKILL) && spread_ns < TOGETHER_NS / 10 {
        culprits = exited;
    } else if let Some(taker) =
        shortage::memory_taker(job, &subject.ending).filter(|it| it.id != subject.rank.id)
    {
        explanation.what =
            format!("used up the memory, and then {} {}", names(&[subject.rank]), explanation.what);
        culprits = vec![taker];
    }
    Some(to_finding(job, subject.rank, time_ns, &culprits, explanation))
}

impl<'a> Casualty<'a> {
    fn of(job: &JobView<'a>, rank: &'a Process, first: &Process, since_ns: u64) -> Self {
        let events = job.evidence(rank, since_ns..rank.exit_ns.unwrap_or(job.end_ns));
        let stepped_ns = job.rows_of(rank).whole().next_back().map_or(0, |row| row.end_ns());
        let own =
            Ending::of(rank, events.notes(rank.id), stepped_ns).with_last_sample(job, &events);
        let workers = job
            .processes
            .range(rank.id..)
            .map(|(_, it)| it)
            .filter(|it| it.lead == rank.id && it.id != rank.id);
        let of_worker = own.is_about_a_worker().then(|| {
            let endings = workers
                .filter(|it| it.exit_ns.is_none_or(|ns| ns >= since_ns))
                .map(|it| Ending::of(it, events.notes(it.id), 0));
            endings.filter(|it| it.has_led_to(&own)).min_by_key(|it| it.time_ns)
        });
        let of_worker = of_worker.flatten();
        let is_victim = of_worker.is_none() && is_victim(job, rank, first, &events);
        let is_inferred = of_worker.is_none()
            && !is_victim
            && has_error_of_victim(job, &own, &events, stepped_ns);
        Self {
            rank,
            ending: of_worker.unwrap_or(own),
            is_victim: is_victim || is_inferred,
            is_inferred,
        }
    }

    fn explain(&self, job: &JobView<'_>) -> Explanation {
        let (explanation, process) = (self.ending.explain(job), self.ending.process);
        if process.id == self.rank.id {
            return explanation;
        }
        let own = format!("as a result, the rank {}", self.rank.exit.unwrap_or_default());
        Explanation {
            what: format!("its worker (pid {}) {}", process.pid, explanation.what),
            ..explanation
        }
        .with([own])
    }
}

/// Some libraries abort on a mismatch, and do not hang.
fn mismatch_before(job: &JobView<'_>, time_ns: u64) -> Option<crate::collectives::Blame> {
    let mut calls = Comparison::default();
    for &rank in job.ranks {
        let since_ns = Comparison::since_ns(job, rank)?;
        calls.add(job, rank, &job.evidence(rank, since_ns..time_ns), time_ns..time_ns);
    }
    calls.departure(job).filter(|it| it.is_certain)
}

/// What befell a launcher before its first rank failed, or made it end that one.
fn launcher_ending<'a>(
    job: &JobView<'a>,
    earliest: &Casualty<'a>,
    times: &Range<u64>,
) -> Option<Ending<'a>> {
    let rank = earliest.rank;
    let ending_of = |launcher: &'a Process| {
        let (node, id) = job.home(launcher.id);
        let lead = node.processes.get(&node.processes.get(&id)?.lead)?;
        Some(Ending::of(
            launcher,
            job.source.neighbour_evidence(rank, lead, times.clone()).notes(id),
            0,
        ))
    };
    let is_root = |it: &&Process| {
        let is_its = it.start_ns <= rank.start_ns && it.exit_ns.is_none_or(|ns| ns > rank.start_ns);
        it.part() == Part::Other
            && it.lead == it.id
            && is_its
            && ptr::eq(job.home(it.id).0, job.home(rank.id).0)
    };
    let is_earlier =
        |it: &Ending<'_>| it.signal().is_some() && it.time_ns <= earliest.ending.time_ns;
    let first = match earliest.ending.sender(job) {
        Some(sender) => {
            ending_of(sender).filter(|it| is_earlier(it) || it.is_launchers_own_error())
        }
        None if earliest.ending.signal().is_some() => None,
        None => {
            ending_of(job.processes.values().filter(is_root).exactly_one().ok()?).filter(|it| {
                is_earlier(it)
                    && it.process.exit_ns <= Some(earliest.ending.time_ns)
                    && has_failed(it.process)
            })
        }
    };
    std::iter::successors(first, |it| ending_of(it.sender(job)?).filter(is_earlier))
        .take(MAX_SENDERS)
        .last()
}

/// No rank is to blame, as they were all ended: from outside, or by a launcher.
fn of_whole_job(
    job: &JobView<'_>,
    of_launcher: Option<&Ending<'_>>,
    earliest: &Casualty<'_>,
    verdict: &mut Verdict,
) -> Option<Finding> {
    let ending = of_launcher.unwrap_or(&earliest.ending);
    let who = of_launcher.map_or("each rank".into(), |it| {
        format!("its launcher {} (pid {})", it.process.name, it.process.pid)
    });
    let mut explanation = ending.explain(job);
    explanation.what = format!("{who} {}", explanation.what);
    let is_asked = ending.signal().is_some_and(|it| ENDING_SIGNALS.contains(&it));
    // Ctrl-C is no news, and a launcher ends its ranks for each elastic restart.
    if is_asked
        && (ending.signal() == Some(SIGINT) || !ending.has_note() || ending.sender(job).is_some())
        || of_launcher.is_none() && !is_asked
    {
        verdict.unseen.push(format!("the job was told to stop: {}", explanation.what));
        return None;
    }
    if is_asked {
        explanation = Explanation { kind: FailureKind::JobStopped, stack: None, ..explanation };
    }
    let summary = format!("no rank: {}", explanation.what);
    Some(Finding { summary, ..to_finding(job, ending.process, ending.time_ns, &[], explanation) })
}

/// `subject` is the process that failed at `time_ns`.
fn to_finding(
    job: &JobView<'_>,
    subject: &Process,
    time_ns: u64,
    culprits: &[&Process],
    explanation: Explanation,
) -> Finding {
    let others = job
        .ranks
        .iter()
        .copied()
        .filter(|it| it.id != subject.id && culprits.iter().all(|culprit| culprit.id != it.id));
    let (exited, running): (Vec<_>, Vec<_>) = others.partition(|it| it.exit.is_some());
    let alike = exited.into_iter().into_group_map_by(|it| it.exit.unwrap_or_default().to_string());
    let first_ns = |ranks: &[&Process]| ranks.iter().filter_map(|it| it.exit_ns).min().unwrap_or(0);
    let consequences = alike
        .into_iter()
        .sorted_by_key(|(how, ranks)| (first_ns(ranks), how.clone()))
        .map(|(how, ranks)| {
            let seconds = first_ns(&ranks).wrapping_sub(time_ns).cast_signed() as f64 / 1e9;
            let each = if ranks.len() > 1 { "each of " } else { "" };
            let when = if seconds < 0.0 { "earlier, after it lost this peer" } else { "later" };
            format!("a consequence: {each}{} {how} {:.2} s {when}", names(&ranks), seconds.abs())
        });
    let explanation = explanation.with(consequences.take(LISTED_CONSEQUENCES));

    let stepper = if subject.part() == Part::Rank { subject } else { job.ranks[0] };
    let step = job
        .rows_of(stepper)
        .iter()
        .rev()
        .find_map(|row| row.step()?.checked_add(u64::from(!row.is_partial())));
    let in_step = step.map(|step| format!(" in step {step}")).unwrap_or_default();
    let outcome = if explanation.kind == FailureKind::JobStopped { "STOPPED" } else { "FAILED" };
    let finding = Finding {
        headline: format!("{outcome}{in_step} ({})", words::clock(job.unix_ns(time_ns))),
        waiting_ranks: numbers(&running),
        since_step: step,
        since_ns: job.unix_ns(time_ns),
        ..job.finding(Cause::RankExit, culprits, &explanation.what)
    };
    explanation.complete(finding)
}
