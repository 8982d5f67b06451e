//! What a rank loses in waiting for batches.

use itertools::Itertools as _;
use systrace_recording::{Column, Role, proto::Process};

use super::Loss;
use crate::{
    intervals::Intervals,
    lines::Tally,
    profile::{Moment, Profile, Span, Stage, WorkerTime, stack_of},
};

/// Workers must have been started this often.
const MIN_STARTS: usize = 2;
/// The kernel rounds the start of a process down by up to this much.
const TICK_NS: u64 = 10_000_000;
/// Workers hold a rank up only if they have a batch to make for this share of the time.
const BUSY_SHARE: f64 = 0.6;
/// Storage is what is slow if those who make the batches wait for it for this share of the time.
const STORAGE_SHARE: f64 = 0.5;
/// More workers are advised if the rank's CPUs would let them take away this share of the waiting.
const REMOVABLE_SHARE: f64 = 0.75;

/// `mistake` is the index of the entry whose frames start and end workers.
pub fn worker_starts(profile: &Profile, mistake: usize) -> Option<Loss> {
    let firsts = first_batches(profile);
    (firsts.len() >= MIN_STARTS).then_some(())?;
    let waits = profile.times_of(firsts.iter().copied());
    let around = profile
        .moments
        .iter()
        .filter(|it| it.labels.mistake == Some(mistake) && !waits.has(it.time_ns));
    Some(Loss {
        ms: profile.per_step(waits.ns()) + profile.ms_of(around.clone()),
        stack: stack_of(profile.moments.iter().filter(|it| waits.has(it.time_ns)).chain(around)),
        detail: format!(", {} times in {} steps", firsts.len(), profile.steps.len()),
    })
}

pub fn too_few_workers(profile: &Profile) -> Option<Loss> {
    let (loss, waits) = waiting(profile)?;
    (storage(profile, &waits).is_none() && has_room_for_workers(profile, &waits)).then_some(())?;
    let detail = match workers(profile) {
        0 => ", which the rank makes itself".into(),
        count => format!(" from its {count} worker processes"),
    };
    Some(Loss { detail, ..loss })
}

pub fn costly_batches(profile: &Profile) -> Option<Loss> {
    let (loss, waits) = waiting(profile)?;
    (storage(profile, &waits).is_none() && !has_room_for_workers(profile, &waits)).then_some(loss)
}

pub fn slow_storage(profile: &Profile) -> Option<Loss> {
    let (loss, waits) = waiting(profile)?;
    let (share, path) = storage(profile, &waits)?;
    let detail = path.map(|path| format!(", such as {path}")).unwrap_or_default();
    Some(Loss { ms: loss.ms * share, detail, ..loss })
}

/// How many workers it has at the end.
pub fn workers(profile: &Profile) -> usize {
    let end_ns = profile.times.last().map(|it| it.end);
    loaders(profile).filter(|it| it.exit_ns.is_none() || it.exit_ns >= end_ns).count()
}

fn loaders(profile: &Profile) -> impl Iterator<Item = &Process> {
    profile.children.iter().filter(|it| profile.workers.contains_key(&it.id))
}

fn workers_ms(profile: &Profile, ns: fn(&WorkerTime) -> u64) -> f64 {
    profile.workers.values().map(|it| profile.per_step(ns(it))).sum()
}

/// The waits for the first batch of workers that have just been started.
fn first_batches(profile: &Profile) -> Vec<&Span> {
    let batches = profile.own_spans(Role::Data).sorted_by_key(|it| it.times.end).collect_vec();
    let births = loaders(profile).map(|it| it.start_ns).filter(|&ns| profile.times.has(ns));
    let firsts = births.map(|ns| batches.partition_point(|it| it.times.end <= ns + TICK_NS));
    firsts.unique().filter_map(|index| batches.get(index).copied()).collect()
}

/// The other waits for batches, as far as the device has no work meanwhile.
fn waiting(profile: &Profile) -> Option<(Loss, Intervals)> {
    // Handing a batch over takes time too, however many workers stand idle.
    let capacity_ms = workers(profile) as f64 * profile.step_ms();
    (workers_ms(profile, |it| it.busy_ns) >= BUSY_SHARE * capacity_ms).then_some(())?;
    let all = profile.times_of(profile.own_spans(Role::Data));
    let mut waits = all.without(&profile.times_of(first_batches(profile).into_iter()));
    if profile.runs_ahead() {
        waits = waits.and(&profile.idle_times());
    }
    let is_it = |it: &Moment| {
        it.stage == Stage::Data && it.labels.mistake.is_none() && waits.has(it.time_ns)
    };
    let loss = Loss::at(profile, is_it)?;
    let others = profile.moments.iter().filter(|it| waits.has(it.time_ns) && !is_it(it));
    Some((Loss { ms: profile.per_step(waits.ns()) - profile.ms_of(others), ..loss }, waits))
}

/// If those who make the batches mostly wait for files: for what share of the time, and for which.
fn storage(profile: &Profile, waits: &Intervals) -> Option<(f64, Option<String>)> {
    let makers = workers(profile);
    let calls = profile.spans.iter().filter(|it| matches!(it.role, Role::Io | Role::Paging));
    let files: Tally<_> = calls.map(|it| (&it.path, waits.ns_in(it.times.clone()))).collect();
    let share = files.total() as f64 / (waits.ns() as f64 * makers.max(1) as f64);
    (share >= STORAGE_SHARE)
        .then(|| (share.min(1.0), files.top().and_then(|it| it.as_deref()).map(Into::into)))
}

/// Whether the batches are made by waiting, or else the rank has CPUs that nothing uses.
fn has_room_for_workers(profile: &Profile, waits: &Intervals) -> bool {
    if profile.own_spans(Role::RunQueue).any(|wait| wait.is_throttled) {
        return false;
    }
    let Some(affinity) = &profile.affinity else { return true };
    let cpus = affinity.cpus.len() as f64 / profile.ranks_on_cpus as f64;
    let making = profile.moments.iter().filter(|it| !it.is_blocked && waits.has(it.time_ns));
    let making_ms = profile.ms_of(making) + workers_ms(profile, |it| it.running_ns);
    let other_ms =
        profile.column_ms(Column::Running) + profile.ms_in(profile.pool_threads.values().copied());
    let fastest_step_ms = (making_ms + other_ms) / cpus;
    let (step_ms, waiting_ms) = (profile.step_ms(), profile.per_step(waits.ns()));
    step_ms - fastest_step_ms >= REMOVABLE_SHARE * waiting_ms
}
