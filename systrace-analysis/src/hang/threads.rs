//! What the other threads and the workers of a stuck rank have to do with it.

use std::{collections::BTreeMap, ops::Range, slice};

use systrace_recording::{Inside, Role, Stack};

use super::state::State;
use crate::{
    evidence::{Evidence, EvidenceSet},
    job_view::JobView,
    lines::{heaviest, place, waits_on_queue},
};

/// Returns a sentence for each stuck worker, or for a chain of locks.
pub fn evidence(
    job: &JobView<'_>,
    state: &State<'_>,
    events: &EvidenceSet,
    window: &Range<u64>,
) -> Vec<String> {
    let weighed = events.iter().map(|event| (event, event.ns_in(slice::from_ref(window))));
    let all: Vec<_> = weighed.filter(|(_, ns)| *ns > 0).collect();
    let stack_of = |tid: u32| -> Option<Stack> {
        let samples = all.iter().filter(|(event, _)| event.tid == tid && event.is_sample());
        heaviest(samples.map(|(event, ns)| (event.stack.as_ref(), *ns)))
    };

    if state.stack.as_ref().is_some_and(waits_on_queue) {
        let workers = job.processes.values().filter(|it| it.lead == state.rank.id);
        let stuck = workers.filter(|worker| worker.id != state.rank.id).filter_map(|worker| {
            let stack = stack_of(worker.pid).filter(|stack| !waits_on_queue(stack))?;
            Some(format!("its worker (pid {}) is at {}", worker.pid, place(Some(&stack))))
        });
        return stuck.take(3).collect();
    }

    let is_lock_wait = |event: &Evidence| {
        let lasts = event.times.end >= window.end && event.is(Role::LockWait);
        event.process == state.rank.id && (lasts || event.inside() == Some(Inside::LockWait))
    };
    let mut holders: BTreeMap<u32, Option<u32>> = BTreeMap::new();
    for (wait, _) in all.iter().filter(|(event, _)| is_lock_wait(event)) {
        let holder = holders.entry(wait.tid).or_default();
        *holder = holder.or(wait.holder_tid);
    }
    let name = |tid| job.thread_name(state.rank.id, tid);
    let at = |tid| format!("{} at {}", name(tid), place(stack_of(tid).as_ref()));
    let (chain, is_cycle) = follow(&holders, state.tid);
    if chain.len() > 1 {
        let links: Vec<_> = chain.iter().map(|&tid| at(tid)).collect();
        let what = if is_cycle { "a lock cycle" } else { "a chain of locks" };
        return vec![format!("{what}: {}", links.join(" waits for "))];
    }
    if holders.len() < 2 || !holders.contains_key(&state.tid) {
        return Vec::new();
    }
    let waiters: Vec<_> = holders.keys().map(|&tid| at(tid)).collect();
    vec![format!("likely a lock cycle, though no owner is known: {}", waiters.join(" and "))]
}

/// From `tid` through each lock's holder, and whether that came back to a thread on the way.
fn follow(holders: &BTreeMap<u32, Option<u32>>, tid: u32) -> (Vec<u32>, bool) {
    let mut chain = vec![tid];
    while let Some(&Some(holder)) = holders.get(&chain[chain.len() - 1]) {
        let is_cycle = chain.contains(&holder);
        chain.push(holder);
        if is_cycle {
            return (chain, true);
        }
    }
    (chain, false)
}
