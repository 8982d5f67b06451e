//! What a rank loses in waiting for a CPU, and to the kernel on one.

use systrace_recording::{Column, Role, ledger::total, words};

use super::{Loss, data::workers};
use crate::profile::{Profile, Span};

/// With fewer page faults in a step, the kernel's time has other causes.
const MIN_FAULTS: f64 = 200.0;
/// A page fault takes at most this long, even in a virtual machine.
const MAX_FAULT_MS: f64 = 0.004;

/// The pool's real work would take less time on as many threads as there are CPUs.
pub fn too_many_threads(profile: &Profile) -> Option<Loss> {
    let (threads, cpus) = excess_threads(profile)?;
    let own = |is_in_pool| {
        let those = profile.moments.iter().filter(move |it| it.labels.is_thread_pool == is_in_pool);
        profile.ms_of(those.filter(|it| !it.is_waiting()))
    };
    let helpers_ms = profile.ms_in(profile.pool_threads.values().copied());
    let waited_ms = own(true) + profile.column_ms(Column::RunQueue);
    let detail = format!(": {threads} threads for each rank, which has {cpus:.1} CPUs");
    Some(Loss { ms: waited_ms - helpers_ms / cpus, stack: None, detail })
}

pub fn too_many_workers(profile: &Profile) -> Option<Loss> {
    let (count, cpus) = (workers(profile), cpus_of(profile)?);
    (count as f64 > cpus.ceil() && !is_confined(profile) && excess_threads(profile).is_none())
        .then_some(())?;
    let detail = format!(": {count} workers for each rank, which has {cpus:.1} CPUs");
    Some(Loss { detail, ..queued(profile, |wait| is_behind_job(profile, wait)) })
}

pub fn confined(profile: &Profile) -> Option<Loss> {
    let affinity = profile
        .affinity
        .as_ref()
        .filter(|_| is_confined(profile) && excess_threads(profile).is_none())?;
    let (cpus, all) = (words::ranges(affinity.cpus.iter().copied().collect()), affinity.host_cpus);
    let detail = format!(": it may use only CPU {cpus} of {all}");
    Some(Loss { detail, ..queued(profile, |wait| is_behind_job(profile, wait)) })
}

pub fn quota(profile: &Profile) -> Option<Loss> {
    Some(queued(profile, |wait| wait.is_throttled))
}

pub fn page_faults(profile: &Profile) -> Option<Loss> {
    let sum = |name| {
        profile
            .steps
            .iter()
            .filter_map(|row| row.totals.get(name))
            .fold(0, |sum, it| it.saturating_add(sum))
    };
    let faults = sum(total::SOFT_FAULTS) as f64 / profile.steps.len() as f64;
    // A rank copies its pages after each fork, and a pool's threads share the faults out.
    let has_forked = profile.children.iter().any(|it| profile.times.has(it.start_ns));
    (faults >= MIN_FAULTS && !has_forked && !profile.runs_ahead()).then_some(())?;
    let threads = (profile.pool_threads.len() as f64 + 1.0).min(cpus_of(profile)?.max(1.0));
    Some(Loss {
        ms: profile.per_step(sum(total::SYSTEM_TIME)).min(faults * MAX_FAULT_MS) / threads,
        stack: None,
        detail: format!(": {faults:.0} in each step"),
    })
}

/// Its share of the CPUs that it may run on.
fn cpus_of(profile: &Profile) -> Option<f64> {
    Some(profile.affinity.as_ref()?.cpus.len() as f64 / profile.ranks_on_cpus as f64)
}

/// Its compute threads and its CPUs, if it has more of the first.
fn excess_threads(profile: &Profile) -> Option<(usize, f64)> {
    let (threads, cpus) = (profile.pool_threads.len() + 1, cpus_of(profile)?);
    (threads as f64 > cpus.ceil()).then_some((threads, cpus))
}

/// Whether the host has CPUs that the job's ranks may not use, even if each has its own.
fn is_confined(profile: &Profile) -> bool {
    let local_ranks = profile.ranks_on_node.max(1);
    let affinity = profile.affinity.as_ref();
    affinity
        .zip(cpus_of(profile))
        .is_some_and(|(it, cpus)| (cpus * local_ranks as f64).round() < f64::from(it.host_cpus))
}

fn is_behind_job(profile: &Profile, wait: &Span) -> bool {
    !wait.is_throttled && profile.job_pids.iter().any(|&pid| Some(pid.into()) == wait.neighbour_pid)
}

/// A wait for a CPU costs nothing while the device has work.
fn queued(profile: &Profile, is_it: impl Fn(&Span) -> bool) -> Loss {
    let mut times = profile.times_of(profile.own_spans(Role::RunQueue).filter(|it| is_it(it)));
    if profile.runs_ahead() {
        times = times.and(&profile.idle_times());
    }
    Loss { ms: profile.per_step(times.ns()), ..Loss::default() }
}
