//! A job that has stopped stepping, and the rank that the others wait for.

mod state;
mod threads;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use systrace_recording::{Inside, Role, proto::Process, words::period};

use self::state::{Doing, State};
use super::{
    Cause, Finding, Layout, Verdict,
    clues::Clue,
    cohort::{Cohort, names, number, numbers},
    death,
    lines::{Tally, line, own_line, place},
};

const SECOND: u64 = 1_000_000_000;
/// No step for this long, and for so many usual steps, is looked into.
const PATIENCE: (u64, u64) = (10 * SECOND, 5);
/// A recording that is over cannot wait for that, and neither can a rank that has timed out.
const LAST_WORD_NS: u64 = 2 * SECOND;
/// For a job that has yet to make its first step, or where every rank waits and none was seen to step.
const SET_UP_NS: u64 = 60 * SECOND;
const CHORE_NS: u64 = 300 * SECOND;
/// Probes and stacks take a moment to start.
const ATTACH_NS: u64 = SECOND / 2;
const MAX_EXAMINED_NS: u64 = 3600 * SECOND;
const LISTED_PLACES: usize = 4;

struct Stall {
    times: Range<u64>,
    /// The part that is looked at.
    window: Range<u64>,
    /// The one that did not end.
    step: Option<u64>,
    /// A rank that waited has given up.
    has_timed_out: bool,
}

pub fn find(cohort: &Cohort<'_>, verdict: &mut Verdict) -> Option<Finding> {
    let stall = Stall::of(cohort)?;
    let state = |rank| {
        let Range { start, end } = stall.times;
        let clues = cohort.clues(
            rank,
            start.saturating_sub(PATIENCE.0).max(end.saturating_sub(MAX_EXAMINED_NS))..end,
        );
        State::of(rank, cohort.thread_of(rank), &clues, start, &stall.window)
    };
    let states: Vec<_> = cohort.ranks.iter().copied().map(state).collect();
    let stalled_ns = stall.times.end - stall.times.start;
    let lasted = period(stalled_ns as f64 / 1e9);
    let has_waiters = states.iter().any(State::is_waiting);
    let is_overdue = stall.has_timed_out || stalled_ns >= CHORE_NS;
    let is_busy = |state: &&State<'_>| match state.doing {
        Doing::Chore => !is_overdue,
        Doing::Working => !(is_overdue && has_waiters),
        _ => false,
    };
    if let Some(busy) = states.iter().find(is_busy) {
        let (who, at) = (names(&[busy.rank]), place(busy.stack.as_ref()));
        let sentence = format!("no step for {lasted}, but {who} is still at work, at {at}");
        verdict.unseen.extend(stall.step.map(|_| sentence));
        return None;
    }
    let (culprits, why) = culprits(&states, verdict.layout);
    let is_locked = states.iter().any(|state| state.inside == Some(Inside::LockWait));
    let is_hung = match stall.step {
        Some(_) => has_waiters || states.iter().all(|state| state.doing != Doing::Unseen),
        None if has_waiters => !culprits.is_empty() || stalled_ns >= SET_UP_NS,
        None => is_locked && stalled_ns >= PATIENCE.0,
    };
    // One that has crashed can take long over its exit.
    let first_out =
        cohort.ranks.iter().filter(|it| it.exit_ns.is_some()).min_by_key(|it| it.exit_ns);
    let is_on_its_way_out = |state: &&State<'_>| {
        first_out.is_some_and(|it| it.id == state.rank.id && death::has_ended_itself(it))
            && !state.is_waiting()
    };
    (is_hung && !culprits.iter().any(is_on_its_way_out))
        .then(|| word(cohort, &stall, &states, &culprits, why))
}

impl Stall {
    fn of(cohort: &Cohort<'_>) -> Option<Self> {
        let job = cohort.job;
        let ends = cohort.last_steps().filter_map(|row| match (row.step()?, row.partial) {
            (step, true) => Some((row.start_ns, step)),
            (step, false) => Some((row.end_ns(), step.saturating_add(1))),
        });
        let last = ends.max();
        let born_ns = cohort.ranks.iter().map(|rank| rank.start_ns).max()?;
        let since_ns = last.map_or(born_ns.max(job.origin.boottime_ns) + ATTACH_NS, |(ns, _)| ns);
        let recent = cohort.laps_of(cohort.ranks[0]).iter().rev().filter(|row| row.is_whole_step());
        let mut lengths: Vec<_> = recent.take(20).map(|row| row.end_ns() - row.start_ns).collect();
        lengths.sort_unstable();
        let usual_ns = lengths.get(lengths.len() / 2).copied().unwrap_or(0);

        let first_out =
            cohort.ranks.iter().filter(|it| it.exit_ns.is_some()).min_by_key(|it| it.exit_ns);
        let mut end_ns = first_out.and_then(|rank| rank.exit_ns).unwrap_or(job.end_ns);
        let mut patience_ns = match last {
            None if born_ns > job.origin.boottime_ns => SET_UP_NS,
            None if job.finished => LAST_WORD_NS,
            _ => PATIENCE.0,
        };
        let mut has_timed_out = false;
        if let Some(rank) = first_out {
            (end_ns.saturating_sub(since_ns) >= LAST_WORD_NS).then_some(())?;
            cohort.ranks.iter().any(|rank| death::has_failed(rank)).then_some(())?;
            if let Some(gave_up_ns) = gave_up(cohort, rank, since_ns..end_ns) {
                (end_ns, patience_ns, has_timed_out) = (gave_up_ns, LAST_WORD_NS, true);
            }
        }
        let patience_ns = patience_ns.max(usual_ns.saturating_mul(PATIENCE.1));
        // The stall begins with as much of a step as could be done.
        let quiet_ns = end_ns.saturating_sub(since_ns.saturating_add(usual_ns.saturating_mul(2)));
        (quiet_ns >= patience_ns).then(|| Self {
            times: since_ns..end_ns,
            window: end_ns - quiet_ns.min(PATIENCE.0)..end_ns,
            step: last.map(|(_, step)| step),
            has_timed_out,
        })
    }
}

/// When a rank that has ended itself stopped waiting, if it had waited for most of `times`.
fn gave_up(cohort: &Cohort<'_>, rank: &Process, times: Range<u64>) -> Option<u64> {
    death::has_ended_itself(rank).then_some(())?;
    let window = times.start.max(times.end.saturating_sub(SET_UP_NS))..times.end;
    let clues = cohort.clues(rank, window.clone());
    let is_wait = |clue: &&Clue| {
        let is_marked = matches!(clue.inside(), Some(Inside::PeerWait | Inside::DeviceWait));
        clue.process == rank.id
            && (is_marked || clue.is(Role::PeerWait) || clue.is(Role::DeviceWait))
    };
    let end_ns = clues.iter().filter(is_wait).map(|clue| clue.times.end.min(times.end)).max()?;
    (end_ns > window.start.midpoint(window.end)).then_some(end_ns)
}

/// With what singles them out.
fn culprits<'a>(
    states: &'a [State<'a>],
    layout: Option<Layout>,
) -> (Vec<&'a State<'a>>, &'static str) {
    let those = |is_it: &dyn Fn(&State<'_>) -> bool| {
        let found: Vec<_> = states.iter().filter(|state| is_it(state)).collect();
        Some(found).filter(|found| !found.is_empty() && found.len() < states.len())
    };
    // The stages of a pipeline make different calls.
    let stage = |state: &State<'_>| Some(layout?.stage(number(state.rank)?));
    let mut counts = BTreeMap::new();
    for state in states {
        let most = counts.entry(stage(state)).or_insert(0);
        *most = state.entered.0.max(*most);
    }
    let most = |state: &State<'_>| counts[&stage(state)];
    // On a device every collective is seen enqueued, so their counts say more.
    let counts_tell = states
        .iter()
        .any(|it| it.doing == Doing::Waiting(Role::DeviceWait) && it.entered.0 != most(it));
    let is_telling = |strays: &[&State<'_>]| 2 * strays.len() <= states.len() && !counts_tell;
    let line = |state: &State<'_>| state.stack.as_deref().and_then(own_line).cloned();
    let lines: Tally<_> = states.iter().map(|state| (line(state), 1)).collect();
    let has_stages = counts.len() > 1;
    let majority = lines
        .ranked()
        .into_iter()
        .find(|(_, share)| *share > 0.5 && !has_stages)
        .map(|(line, _)| line);
    if let Some(found) = those(&|state| state.inside == Some(Inside::Stopped)) {
        (found, "does not run")
    } else if let Some(mut found) = those(&|state| !state.is_waiting()) {
        // A rank can also wait unseen, in a launch that finds the device's queue full.
        for is_likelier in
            [&(|it: &State<'_>| it.entered.0 < most(it)) as &dyn Fn(&State<'_>) -> bool, &|it| {
                it.doing != Doing::Unseen
            }]
        {
            if found.iter().any(|state| is_likelier(state)) {
                found.retain(|state| is_likelier(state));
            }
        }
        let has_entered =
            found.iter().all(|state| most(state) > 0 && state.entered.0 == most(state));
        (found, if has_entered { "is not waiting with the others" } else { NEVER_ENTERED })
    } else if let Some(found) = those(&|state| state.has_strayed).filter(|it| is_telling(it)) {
        (found, "has left the path that its steps take")
    } else if let Some(found) = those(&|state| state.entered.0 < most(state)) {
        (found, NEVER_ENTERED)
    } else if let Some(found) = majority.and_then(|usual| those(&|state| line(state) != usual)) {
        (found, "is not where the others are")
    } else if states.iter().any(State::is_waiting) {
        (Vec::new(), "every rank here is waiting")
    } else {
        (states.iter().collect(), "has stopped stepping")
    }
}

const NEVER_ENTERED: &str = "never entered the collective";

fn word(
    cohort: &Cohort<'_>,
    stall: &Stall,
    states: &[State<'_>],
    culprits: &[&State<'_>],
    why: &str,
) -> Finding {
    let blamed: Vec<_> = culprits.iter().map(|state| state.rank).collect();
    let ids = BTreeSet::from_iter(blamed.iter().map(|rank| rank.id));
    let is_blamed = |state: &State<'_>| ids.contains(&state.rank.id);
    let others: Vec<_> = states.iter().filter(|state| !is_blamed(state)).collect();
    let first = culprits.first();
    let stack = first.and_then(|state| state.stack.as_ref());
    let instead = first.map(|state| format!(", and is {} at {}", state.how(), place(stack)));
    let what = format!("{why}{}", instead.unwrap_or_default());
    let mut finding = cohort.finding(Cause::Hang, &blamed, &what);
    finding.point_at(stack.map_or(&[], |stack| stack));

    let mut evidence = Vec::new();
    if let Some(state) = first {
        let clues = cohort.clues(state.rank, stall.window.clone());
        evidence = threads::evidence(cohort, state, &clues, &stall.window);
    }
    let place_of =
        |state: &State<'_>| format!("{} at {}", state.how(), line(state.stack.as_deref()));
    let rest = || culprits.iter().skip(1).chain(&others);
    let places: Tally<_> = rest().map(|state| (place_of(state), 1)).collect();
    for (place, _) in places.ranked().into_iter().rev().take(LISTED_PLACES) {
        let there: Vec<_> = rest().filter(|it| place_of(it) == place).map(|it| it.rank).collect();
        evidence.push(format!("{}: {place}", names(&there)));
    }
    evidence.extend(death::first_exit(cohort).map(|exit| format!("later, {exit}")));

    let advice = match first.map(|state| state.inside) {
        Some(Some(Inside::Stopped)) => format!("resume it: kill -CONT {}", blamed[0].pid),
        Some(Some(Inside::LockWait)) => "take locks in the same order on every thread".into(),
        Some(_) if first.is_some_and(|state| state.is_waiting()) => {
            format!("make every rank reach {}, or none", line(stack.map(|it| &**it)))
        }
        Some(_) if first.is_some_and(|state| state.doing != Doing::Stuck) => {
            "share that work out among the ranks, or raise the collectives' timeout".into()
        }
        Some(_) => format!("see why it does not get past {}", line(stack.map(|it| &**it))),
        None if cohort.absent() > 0 => {
            format!("record the {} ranks that are not in this recording", cohort.absent())
        }
        None => "check that all call the same collective. If so, it is a device or the network, \
            and device timing is needed to decide"
            .into(),
    };
    let (clock, lasted) = (cohort.clock(stall.times.start), stall.times.end - stall.times.start);
    let lasted = period(lasted as f64 / 1e9);
    let collective = others.first().and_then(|state| state.entered.1.clone());
    let waiting: Vec<_> = others.iter().map(|state| state.rank).collect();
    Finding {
        headline: match stall.step {
            Some(step) => format!("HUNG in step {step} ({clock}), for {lasted}"),
            None => format!("HUNG since {clock} or earlier: no step in {lasted}"),
        },
        evidence,
        advice,
        waiting_ranks: numbers(&waiting),
        waiting_in: collective
            .filter(|name| others.iter().all(|it| it.entered.1.as_ref() == Some(name))),
        since_step: stall.step,
        since_ns: cohort.job.unix_ns(stall.times.start),
        ..finding
    }
}
