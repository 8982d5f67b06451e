//! What a job loses by the way in which its steps are written.

use std::{collections::BTreeMap, ops::Range};

use itertools::Itertools as _;
use systrace_recording::{Activity, Column, Role, words};

use super::{Gain, Loss, Sources};
use crate::{
    intervals::Intervals,
    lines::Tally,
    profile::{Moment, Profile, Stage, stack_of},
    statistics::{mean, median},
};

/// Something is in every step if it is in this share of them.
const NEARLY_ALL: f64 = 0.8;
/// The name of the span in which DDP waits for its all-reduces.
const REDUCTION: &str = "wait for gradients";
/// A peer is looked up within this time of the sample that found the wait.
const LOOKUP_NS: u64 = 5_000_000;

/// After each synchronisation the device is idle until the host launches again.
pub fn sync_in_each_step(profile: &Profile) -> Option<Loss> {
    let syncs = profile.times_of(profile.own_spans(Role::DeviceWait));
    let has_one =
        profile.steps.iter().map(|row| f64::from(syncs.ns_in(row.start_ns..row.end_ns) > 0));
    (profile.runs_ahead() && mean(has_one) >= NEARLY_ALL).then_some(())?;
    let idle = profile.idle_times().without(&syncs);
    let idle_ms =
        median(profile.steps.iter().map(|row| idle.ns_in(row.start_ns..row.end_ns) as f64 / 1e6));
    Some(Loss {
        ms: idle_ms.min(profile.column_ms(Column::DeviceWait)),
        stack: stack_of(profile.moments.iter().filter(|it| syncs.has(it.time_ns))),
        ..Loss::default()
    })
}

/// Only the last all-reduce before an update is needed.
pub fn reduce_for_each_batch(profile: &Profile) -> Option<Loss> {
    let updates = profile.own_spans(Role::Optimizer).map(|it| it.times.end).sorted().collect_vec();
    let reductions = profile.own_spans(Role::PeerWait).filter(|it| &*it.name == REDUCTION);
    let by_update =
        reductions.into_group_map_by(|it| updates.partition_point(|&ns| ns <= it.times.start));
    let count = median(by_update.values().map(|all| all.len() as f64));
    (count > 1.0 && !updates.is_empty()).then_some(())?;
    let needless =
        profile.times_of(by_update.values().flat_map(|all| all[..all.len() - 1].iter().copied()));
    Some(Loss {
        ms: profile.per_step(needless.ns()),
        stack: stack_of(profile.moments.iter().filter(|it| needless.has(it.time_ns))),
        detail: format!(", {count} in a step"),
    })
}

/// Each step waits for whichever rank collects in it. If all collected together, it would wait once.
pub fn unaligned_gc(profiles: &[Profile]) -> Option<Gain<'_>> {
    (!profiles.iter().any(Profile::runs_ahead)).then_some(())?;
    let mut longest = BTreeMap::new();
    for row in profiles.iter().flat_map(|it| &it.steps) {
        let known = longest.entry(row.step).or_insert(0);
        *known = row.ns(Column::Gc).max(*known);
    }
    let own_ms = profiles.iter().map(|it| it.column_ms(Column::Gc)).fold(0.0, f64::max);
    let collecting =
        profiles.iter().flat_map(|it| &it.moments).filter(|it| it.column == Column::Gc);
    let ms = mean(longest.into_values().map(|ns| ns as f64 / 1e6)) - own_ms;
    let loss = Loss { ms, stack: stack_of(collecting), ..Loss::default() };
    Some(Gain { loss, step_ms: mean(profiles.iter().map(Profile::step_ms)), ranks: Vec::new() })
}

/// The pauses for `activity`, if at least so many steps have one.
pub fn pauses<'a>(sources: &Sources<'a>, activity: Activity, least: usize) -> Option<Gain<'a>> {
    let (steps, stepping) = (&sources.timeline.steps, sources.timeline.stepping_times()?);
    let (_, times) = sources.timeline.pauses().into_iter().find(|(it, _)| *it == activity)?;
    let step_of = |pause: Range<u64>| {
        steps.partition_point(|it| it.times.end <= pause.start.midpoint(pause.end))
    };
    let count = times.within(stepping.clone()).map(step_of).dedup().count();
    (count >= least).then_some(())?;
    let (all_ns, per_step) =
        (times.ns_in(stepping.clone()) as f64, |ns: f64| ns / 1e6 / steps.len() as f64);
    let each = words::ms(all_ns / 1e6 / count as f64);
    let detail = format!(", {count} times in {} steps, for {each} ms each", steps.len());
    let loss = Loss { ms: per_step(all_ns), stack: (sources.stack_in)(activity), detail };
    Some(Gain {
        loss,
        step_ms: per_step(stepping.end.saturating_sub(stepping.start) as f64),
        ranks: Vec::new(),
    })
}

pub fn is_other_wait(moment: &Moment) -> bool {
    moment.wait().is_some() || moment.column == Column::Io && moment.stage != Stage::Data
}

/// Only the user's own lines count: a framework's loop has much that they cannot change.
pub fn is_other_work(moment: &Moment) -> bool {
    let is_users = moment.stack.as_ref().is_some_and(|it| it[0].is_users());
    moment.stage == Stage::Other && moment.column == Column::Running && is_users
}

/// Such as ` for a socket to 10.0.0.7:443`.
pub fn awaited(profile: &Profile, moments: &[&Moment]) -> String {
    let kinds: Tally<_> = moments.iter().map(|it| (it.wait(), it.ns)).collect();
    let times = Intervals::from_iter(
        moments
            .iter()
            .map(|it| it.time_ns.saturating_sub(LOOKUP_NS)..it.time_ns.saturating_add(it.ns)),
    );
    let name = match kinds.top().flatten() {
        Some(wait) => {
            let peers = profile.peers.iter().filter(|(ns, _)| times.has(*ns));
            let peer = peers.map(|(_, peer)| (peer, 1)).collect::<Tally<_>>().top();
            wait.title().to_owned() + &peer.map(|it| format!(" to {it}")).unwrap_or_default()
        }
        None => {
            let calls = profile
                .own_spans(Role::Io)
                .filter_map(|it| Some((it.path.as_ref()?, times.ns_in(it.times.clone()))));
            calls.collect::<Tally<_>>().top().map_or("a file".into(), ToString::to_string)
        }
    };
    format!(" for {name}")
}
