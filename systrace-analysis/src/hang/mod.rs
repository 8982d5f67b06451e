//! A job that has stopped stepping, and the rank that the others wait for.

mod causes;
mod culprits;
mod inference;
mod stall;
mod state;

use std::{collections::BTreeSet, time::Duration};

use systrace_recording::{
    Inside,
    proto::Process,
    words::{clock, period},
};

use self::{
    stall::{MIN_STALL_NS, SET_UP_NS, Stall},
    state::{Activity, State},
};
use super::{
    Cause, FailureKind, Finding, Investigation, Verdict,
    collectives::{Blame, Comparison},
    death,
    job_view::{JobView, names, numbers},
    lines::{Tally, line, place},
};

const MINUTE: u64 = 60_000_000_000;
/// Work that keeps the job from stepping is a hang only after this long, which is gloo's timeout.
const MAX_LONG_TASK_NS: u64 = 30 * MINUTE;
const MAX_EXAMINED_NS: u64 = 60 * MINUTE;
/// The events of so many ranks are fetched and held together.
const RANKS_AT_ONCE: usize = 64;
const LISTED_PLACES: usize = 4;
/// The file calls of a rank that goes round a loop are recorded for this long.
const POLL_WINDOW: Duration = Duration::from_secs(5);

/// `has_silent` says that the recording of some other ranks has stopped.
pub fn find(job: &JobView<'_>, has_silent: bool, verdict: &mut Verdict) -> Option<Finding> {
    let stall = Stall::of(job)?;
    let (mut states, mut calls) = (Vec::new(), Comparison::default());
    // In a job with long steps, the first rank mostly shows that nothing is wrong.
    let (first, others) = job.ranks.split_at_checked(1)?;
    for ranks in [first].into_iter().chain(others.chunks(RANKS_AT_ONCE)) {
        let times = |&rank| (rank, examined_since_ns(job, rank, &stall)..stall.times.end);
        let each = job.source.evidence_of_each(&Vec::from_iter(ranks.iter().map(times)));
        for (&rank, events) in ranks.iter().zip(each) {
            let tid = job.thread_of(rank);
            let state = State::of(rank, tid, &events, stall.times.start, &stall.window);
            (!stall.is_brief || state.is_waiting()).then_some(())?;
            calls.add(job, rank, &events, stall.times.clone());
            states.push(state);
        }
    }
    let departure = calls.departure(job);
    if departure.as_ref().is_some_and(|it| it.is_certain) && states.iter().any(State::is_waiting) {
        return Some(to_finding(job, &stall, &states, departure?));
    }
    (!(stall.is_brief || stall.may_be_idle && inference::are_idle(&states))).then_some(())?;

    let has_waiters = states.iter().any(State::is_waiting);
    let is_overdue = stall.has_timed_out || stall.length_ns() >= MAX_LONG_TASK_NS;
    let is_busy = |state: &&State<'_>| match state.activity {
        Activity::LongTask => !is_overdue,
        Activity::Working => !(is_overdue && has_waiters),
        _ => false,
    };
    if let Some(busy) = states.iter().find(is_busy) {
        let (who, at, lasted) = (names(&[busy.rank]), place(busy.stack.as_ref()), lasted(&stall));
        let sentence = format!("no step for {lasted}, but {who} is still at work, at {at}");
        verdict.unseen.extend((stall.step.is_some() || job.scope.is_dump).then_some(sentence));
        return None;
    }
    let mut blame = culprits::find(job, &stall, &states, &calls, departure, verdict.layout);
    let may_wait = !is_overdue
        && !job.is_inference()
        && crate::roles::may_wait_for_another_role(blame.explanation.kind);
    if let Some(other) =
        may_wait.then(|| inference::other_role_at_work(job, &stall.window)).flatten()
    {
        let sentence = format!(
            "no step for {}, but {} (pid {}) is still running a model, as in a rollout",
            lasted(&stall),
            other.name,
            other.pid
        );
        // Workers that never pause would look the same beside a trainer that is stuck.
        verdict.waits_for_rollout = true;
        verdict.unseen.extend((stall.step.is_some() || job.scope.is_dump).then_some(sentence));
        return None;
    }
    let pending_ns =
        calls.numbered.pending_since_ns().map(|ns| job.unix_ns(stall.times.end).saturating_sub(ns));
    let is_locked = states.iter().any(|state| state.inside == Some(Inside::LockWait));
    let is_hung = match stall.step.is_some() || job.scope.is_dump {
        true => has_waiters || states.iter().all(|state| state.activity != Activity::Unseen),
        false if has_waiters => {
            // Ranks wait for each other as they set up, while one downloads or prepares data.
            let is_setting_up = !job.finished && calls.numbered.is_before_any_repeat();
            !blame.culprits.is_empty() && !is_setting_up
                || pending_ns.unwrap_or(0).max(stall.length_ns()) >= SET_UP_NS
        }
        false => is_locked && stall.length_ns() >= MIN_STALL_NS,
    };
    // A rank that has crashed can take long over its exit.
    let is_on_its_way_out = |&index: &usize| {
        let state = &states[index];
        death::first_out(job)
            .is_some_and(|it| it.id == state.rank.id && death::has_ended_itself(it))
            && !state.is_waiting()
    };
    (is_hung && !blame.culprits.iter().any(is_on_its_way_out)).then_some(())?;

    let may_wait_for_task = may_wait
        && pending_ns.is_none_or(|ns| ns < MAX_LONG_TASK_NS)
        && !blame.culprits.is_empty()
        && blame.culprits.iter().all(|&index| inference::waits_for_remote_work(&states[index]));
    if may_wait_for_task && !job.scope.is_dump {
        let state = &states[blame.culprits[0]];
        verdict.waits_for_rollout = true;
        verdict.unseen.push(format!(
            "no step for {}, but {} may be waiting for work here or on another node, at {}",
            lasted(&stall),
            names(&[state.rank]),
            place(state.stack.as_ref())
        ));
        return None;
    }
    let may_be_at_work = job.absent() > 0
        && !has_silent
        && !is_overdue
        && !crate::machine::has_failed_since(job, stall.times.start);
    if blame.explanation.kind == FailureKind::AllWaiting && may_be_at_work {
        verdict.unseen.push(format!(
            "no step for {}, but a rank on another node may be evaluating, saving or compiling",
            lasted(&stall)
        ));
        // A running daemon can wait and see, and the culprit's node raises the alarm.
        verdict.waits_for_absent = !job.finished;
        job.finished.then_some(())?;
    }
    if let Some(&first) =
        blame.culprits.first().filter(|_| blame.explanation.kind == FailureKind::Stuck)
    {
        let pid = states[first].rank.pid;
        verdict.investigations.push(Investigation {
            collector: "io-calls",
            pid,
            duration: POLL_WINDOW,
        });
    }
    if let Some(ns) = pending_ns.filter(|_| stall.step.is_none()) {
        let sentence =
            format!("the oldest pending collective was called {} ago", period(ns as f64 / 1e9));
        blame.explanation.evidence.push(sentence);
    }
    let mut finding = to_finding(job, &stall, &states, blame);
    if job.scope.is_dump && (may_wait_for_task || pending_ns.is_none_or(|ns| ns < MIN_STALL_NS)) {
        finding.headline = format!(
            "HUNG, or in a long wait: no progress in the {} it was watched",
            lasted(&stall)
        );
    }
    Some(finding)
}

/// Judges the imported dumps of a Flight Recorder.
pub fn find_in_dumps(job: &JobView<'_>, verdict: &mut Verdict) {
    let mut calls = Comparison::default();
    for &rank in job.ranks {
        calls.numbered.add(rank, &job.evidence(rank, 0..u64::MAX), 0);
    }
    let Some(Blame { culprits, explanation, is_certain }) =
        calls.numbered.mismatch(job).or_else(|| calls.numbered.holdup(job))
    else {
        verdict
            .unseen
            .push("no collective is pending in these dumps, and they hold nothing else".into());
        return;
    };
    let assumption = "the dumps are taken to be of a job that had stopped. A running one has pending collectives too";
    verdict.unseen.extend((!is_certain).then(|| assumption.into()));
    let blamed = Vec::from_iter(culprits.iter().map(|&index| job.ranks[index]));
    let waiting =
        (0..job.ranks.len()).filter(|it| calls.numbered.is_waiting(*it) && !culprits.contains(it));
    let since_ns = calls.numbered.pending_since_ns().unwrap_or(job.unix_ns(job.end_ns));
    let finding = Finding {
        headline: format!("HUNG since {}", clock(since_ns)),
        waiting_ranks: numbers(&Vec::from_iter(waiting.map(|index| job.ranks[index]))),
        since_ns,
        ..job.finding(Cause::Hang, &blamed, &explanation.what)
    };
    verdict.findings.push(explanation.complete(finding));
}

fn examined_since_ns(job: &JobView<'_>, rank: &Process, stall: &Stall) -> u64 {
    let earlier_ns = stall
        .times
        .start
        .saturating_sub(MIN_STALL_NS)
        .max(stall.times.end.saturating_sub(MAX_EXAMINED_NS));
    Comparison::since_ns(job, rank).map_or(earlier_ns, |ns| ns.min(earlier_ns))
}

fn lasted(stall: &Stall) -> String {
    period(stall.length_ns() as f64 / 1e9)
}

fn to_finding(job: &JobView<'_>, stall: &Stall, states: &[State<'_>], blame: Blame) -> Finding {
    let Blame { culprits, mut explanation, .. } = blame;
    let blamed = Vec::from_iter(culprits.iter().map(|&index| states[index].rank));
    let ids = BTreeSet::from_iter(blamed.iter().map(|rank| rank.id));
    let others = Vec::from_iter(states.iter().filter(|state| !ids.contains(&state.rank.id)));

    // The summary has the place of a culprit that is stuck by itself.
    let described = culprits.first().filter(|&&first| !states[first].is_waiting());
    let rest = || {
        states
            .iter()
            .enumerate()
            .filter(|(index, _)| Some(index) != described)
            .map(|(_, state)| state)
    };
    let place_of =
        |state: &State<'_>| format!("{} at {}", state.how(), line(state.stack.as_deref()));
    let places: Tally<_> = rest().map(|state| (place_of(state), 1)).collect();
    for (place, _) in places.ranked().into_iter().rev().take(LISTED_PLACES) {
        let there = Vec::from_iter(rest().filter(|it| place_of(it) == place));
        let (who, at) = (
            names(&there.iter().map(|it| it.rank).collect::<Vec<_>>()),
            line(there[0].stack.as_deref()),
        );
        if !explanation
            .evidence
            .iter()
            .any(|it| it.starts_with(&format!("{who}: ")) && it.ends_with(&at))
        {
            explanation.evidence.push(format!("{who}: {place}"));
        }
    }
    explanation.evidence.extend(
        death::first_out(job).and_then(|it| Some(format!("later, {} {}", names(&[it]), it.exit?))),
    );

    let (clock, lasted) = (job.clock(stall.times.start), lasted(stall));
    let collective = others.first().and_then(|state| state.collective());
    let finding = Finding {
        headline: match stall.step {
            Some(step) => format!("HUNG in step {step} ({clock}), for {lasted}"),
            None => format!("HUNG since {clock} or earlier: no step in {lasted}"),
        },
        waiting_ranks: numbers(&Vec::from_iter(others.iter().map(|state| state.rank))),
        waiting_in: collective
            .filter(|&name| others.iter().all(|it| it.collective() == Some(name)))
            .map(String::from),
        since_step: stall.step,
        since_ns: job.unix_ns(stall.times.start),
        ..job.finding(Cause::Hang, &blamed, &explanation.what)
    };
    explanation.complete(finding)
}
