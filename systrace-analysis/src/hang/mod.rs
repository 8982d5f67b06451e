//! A job that has stopped stepping, and the rank that the others wait for.

mod state;
mod threads;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use itertools::Itertools as _;
use systrace_recording::{Inside, Role, proto::Process, words::period};

use self::state::{Activity, State};
use super::{
    Cause, Finding, Layout, Verdict, death,
    evidence::Evidence,
    job_view::{JobView, names, numbers},
    lines::{Tally, line, own_line, place},
};

const SECOND: u64 = 1_000_000_000;
/// A job is examined once it has made no step for this long, and for so many usual steps.
const MIN_STALL_NS: u64 = 10 * SECOND;
const MIN_STALL_STEPS: u64 = 5;
/// The least stall in a recording that is over, or before a rank timed out.
const MIN_FINAL_STALL_NS: u64 = 2 * SECOND;
/// The least stall of a job that has yet to step, or whose ranks all wait and never stepped.
const SET_UP_NS: u64 = 60 * SECOND;
const MAX_LONG_TASK_NS: u64 = 300 * SECOND;
/// Probes and stacks take a moment to start.
const ATTACH_NS: u64 = SECOND / 2;
const MAX_EXAMINED_NS: u64 = 3600 * SECOND;
const LISTED_PLACES: usize = 4;

struct Stall {
    times: Range<u64>,
    /// The end of the stall, which is examined.
    window: Range<u64>,
    /// The step that did not end.
    step: Option<u64>,
    /// A rank that waited has given up.
    has_timed_out: bool,
}

pub fn find(job: &JobView<'_>, verdict: &mut Verdict) -> Option<Finding> {
    let stall = Stall::of(job)?;
    let state = |rank| {
        let Range { start, end } = stall.times;
        let from = start.saturating_sub(MIN_STALL_NS).max(end.saturating_sub(MAX_EXAMINED_NS));
        let events = job.evidence(rank, from..end);
        State::of(rank, job.thread_of(rank), &events, start, &stall.window)
    };
    let states: Vec<_> = job.ranks.iter().copied().map(state).collect();
    let stalled_ns = stall.times.end - stall.times.start;
    let lasted = period(stalled_ns as f64 / 1e9);
    let has_waiters = states.iter().any(State::is_waiting);
    let is_overdue = stall.has_timed_out || stalled_ns >= MAX_LONG_TASK_NS;
    let is_busy = |state: &&State<'_>| match state.activity {
        Activity::LongTask => !is_overdue,
        Activity::Working => !(is_overdue && has_waiters),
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
        Some(_) => has_waiters || states.iter().all(|state| state.activity != Activity::Unseen),
        None if has_waiters => !culprits.is_empty() || stalled_ns >= SET_UP_NS,
        None => is_locked && stalled_ns >= MIN_STALL_NS,
    };
    // A rank that has crashed can take long over its exit.
    let first_out = job.ranks.iter().filter(|it| it.exit_ns.is_some()).min_by_key(|it| it.exit_ns);
    let is_on_its_way_out = |state: &&State<'_>| {
        first_out.is_some_and(|it| it.id == state.rank.id && death::has_ended_itself(it))
            && !state.is_waiting()
    };
    (is_hung && !culprits.iter().any(is_on_its_way_out))
        .then(|| to_finding(job, &stall, &states, &culprits, why))
}

impl Stall {
    fn of(job: &JobView<'_>) -> Option<Self> {
        let ends = job.last_steps().filter_map(|row| match (row.step()?, row.partial) {
            (step, true) => Some((row.start_ns, step)),
            (step, false) => Some((row.end_ns(), step.saturating_add(1))),
        });
        let last = ends.max();
        let born_ns = job.ranks.iter().map(|rank| rank.start_ns).max()?;
        let since_ns = last.map_or(born_ns.max(job.start_ns) + ATTACH_NS, |(ns, _)| ns);
        let recent = job.rows_of(job.ranks[0]).iter().rev().filter(|row| row.is_whole_step());
        let lengths = recent.take(20).map(|it| it.end_ns() - it.start_ns).sorted().collect_vec();
        let usual_ns = lengths.get(lengths.len() / 2).copied().unwrap_or(0);

        let first_out =
            job.ranks.iter().filter(|it| it.exit_ns.is_some()).min_by_key(|it| it.exit_ns);
        let mut end_ns = first_out.and_then(|rank| rank.exit_ns).unwrap_or(job.end_ns);
        let mut min_stall_ns = match last {
            None if born_ns > job.start_ns => SET_UP_NS,
            None if job.finished => MIN_FINAL_STALL_NS,
            _ => MIN_STALL_NS,
        };
        let mut has_timed_out = false;
        if let Some(rank) = first_out {
            (end_ns.saturating_sub(since_ns) >= MIN_FINAL_STALL_NS).then_some(())?;
            job.ranks.iter().any(|rank| death::has_failed(rank)).then_some(())?;
            if let Some(gave_up_ns) = gave_up(job, rank, since_ns..end_ns) {
                (end_ns, min_stall_ns, has_timed_out) = (gave_up_ns, MIN_FINAL_STALL_NS, true);
            }
        }
        let min_stall_ns = min_stall_ns.max(usual_ns.saturating_mul(MIN_STALL_STEPS));
        // The stall begins with as much of a step as could be done.
        let quiet_ns = end_ns.saturating_sub(since_ns.saturating_add(usual_ns.saturating_mul(2)));
        (quiet_ns >= min_stall_ns).then(|| Self {
            times: since_ns..end_ns,
            window: end_ns - quiet_ns.min(MIN_STALL_NS)..end_ns,
            step: last.map(|(_, step)| step),
            has_timed_out,
        })
    }
}

/// When a rank that has ended itself stopped waiting, if it had waited for most of `times`.
fn gave_up(job: &JobView<'_>, rank: &Process, times: Range<u64>) -> Option<u64> {
    death::has_ended_itself(rank).then_some(())?;
    let window = times.start.max(times.end.saturating_sub(SET_UP_NS))..times.end;
    let events = job.evidence(rank, window.clone());
    let is_wait = |event: &&Evidence| {
        let is_marked =
            matches!(event.inside(), Some(Inside::PeerWait | Inside::DeviceWait | Inside::Launch));
        event.process == rank.id
            && (is_marked || event.is(Role::PeerWait) || event.is(Role::DeviceWait))
    };
    let end_ns = events.iter().filter(is_wait).map(|event| event.times.end.min(times.end)).max()?;
    (end_ns > window.start.midpoint(window.end)).then_some(end_ns)
}

/// The ranks to blame, and what singles them out.
fn culprits<'a>(
    states: &'a [State<'a>],
    layout: Option<Layout>,
) -> (Vec<&'a State<'a>>, &'static str) {
    let those = |is_it: &dyn Fn(&State<'_>) -> bool| {
        let found: Vec<_> = states.iter().filter(|state| is_it(state)).collect();
        Some(found).filter(|found| !found.is_empty() && found.len() < states.len())
    };
    // The stages of a pipeline make different calls.
    let stage = |state: &State<'_>| Some(layout?.stage(state.rank.rank_number()?));
    let mut counts = BTreeMap::new();
    for state in states {
        let most = counts.entry(stage(state)).or_insert(0);
        *most = state.entered.0.max(*most);
    }
    let most = |state: &State<'_>| counts[&stage(state)];
    // On a device every collective is seen enqueued, so their counts say more.
    let counts_differ = states
        .iter()
        .any(|it| it.activity == Activity::Waiting(Role::DeviceWait) && it.entered.0 != most(it));
    let is_relevant = |strays: &[&State<'_>]| 2 * strays.len() <= states.len() && !counts_differ;
    let line = |state: &State<'_>| state.stack.as_deref().and_then(own_line).cloned();
    let lines: Tally<_> = states.iter().map(|state| (line(state), 1)).collect();
    let has_stages = counts.len() > 1;
    let majority = lines.top().filter(|line| lines.share(line) > 0.5 && !has_stages);
    if let Some(found) = those(&|state| state.inside == Some(Inside::Stopped)) {
        (found, "does not run")
    } else if let Some(mut found) = those(&|state| !state.is_waiting()) {
        // A rank can also wait unseen, in a launch that finds the device's queue full.
        for is_likelier in
            [&(|it: &State<'_>| it.entered.0 < most(it)) as &dyn Fn(&State<'_>) -> bool, &|it| {
                it.activity != Activity::Unseen
            }]
        {
            if found.iter().any(|state| is_likelier(state)) {
                found.retain(|state| is_likelier(state));
            }
        }
        let has_entered =
            found.iter().all(|state| most(state) > 0 && state.entered.0 == most(state));
        (found, if has_entered { "is not waiting with the others" } else { NEVER_ENTERED })
    } else if let Some(found) = those(&|state| state.has_strayed).filter(|it| is_relevant(it)) {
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

fn to_finding(
    job: &JobView<'_>,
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
    let mut finding = job.finding(Cause::Hang, &blamed, &what);
    finding.point_at(stack.map_or(&[], |stack| stack));

    let mut evidence = Vec::new();
    if let Some(state) = first {
        let events = job.evidence(state.rank, stall.window.clone());
        evidence = threads::evidence(job, state, &events, &stall.window);
    }
    let place_of =
        |state: &State<'_>| format!("{} at {}", state.how(), line(state.stack.as_deref()));
    let rest = || culprits.iter().skip(1).chain(&others);
    let places: Tally<_> = rest().map(|state| (place_of(state), 1)).collect();
    for (place, _) in places.ranked().into_iter().rev().take(LISTED_PLACES) {
        let there: Vec<_> = rest().filter(|it| place_of(it) == place).map(|it| it.rank).collect();
        evidence.push(format!("{}: {place}", names(&there)));
    }
    evidence.extend(death::first_exit(job).map(|exit| format!("later, {exit}")));

    let advice = match first.map(|state| state.inside) {
        Some(Some(Inside::Stopped)) => format!("resume it: kill -CONT {}", blamed[0].pid),
        Some(Some(Inside::LockWait)) => "take locks in the same order on every thread".into(),
        Some(_) if first.is_some_and(|state| state.is_waiting()) => {
            format!("make every rank reach {}, or none", line(stack.map(|it| &**it)))
        }
        Some(_) if first.is_some_and(|state| state.activity != Activity::Stuck) => {
            "share that work out among the ranks, or raise the collectives' timeout".into()
        }
        Some(_) => format!("see why it does not get past {}", line(stack.map(|it| &**it))),
        None if job.absent() > 0 => {
            format!("record the {} ranks that are not in this recording", job.absent())
        }
        None => "check that all call the same collective. If so, it is a device or the network, \
            and device timing is needed to decide"
            .into(),
    };
    let (clock, lasted) = (job.clock(stall.times.start), stall.times.end - stall.times.start);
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
        since_ns: job.unix_ns(stall.times.start),
        ..finding
    }
}
