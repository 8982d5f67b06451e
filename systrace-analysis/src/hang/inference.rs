//! A process that makes no step may only have nothing to do, or wait for one that has.

use std::{ops::Range, ptr, slice};

use systrace_recording::{
    Inside, Role,
    proto::{Process, process::Part},
};

use super::state::State;
use crate::{
    catalog::Labeller,
    evidence::{Evidence, EvidenceSet},
    job_view::JobView,
    lines::{Tally, waits_on_queue},
};

/// A process is at work if it is sampled in a model for this share of the time.
const WORKING_SHARE: f64 = 0.2;
/// The ranks of a server wait in these for the one that gets the requests.
const IDLE_COLLECTIVES: [&str; 2] = ["broadcast", "recv"];
const MAX_EXAMINED: usize = 16;
/// An event loop waits one frame down, in this file.
const SELECTORS: &str = "/selectors.py";

/// When the oldest call of a model began that one of its ranks is still in.
pub fn busy_since_ns(job: &JobView<'_>, times: Range<u64>) -> Option<u64> {
    let of_rank = |rank: &&Process| {
        let is_call = |it: &&Evidence| {
            it.process == rank.id && it.is_open() && (it.is(Role::Forward) || it.is(Role::Data))
        };
        job.evidence(rank, times.clone()).iter().filter(is_call).map(|it| it.times.start).min()
    };
    job.ranks.iter().filter_map(of_rank).min()
}

/// For ranks that only run a model, and are in no call of it.
pub fn are_idle(states: &[State<'_>]) -> bool {
    let is_idle = |state: &State<'_>| match state.is_waiting() {
        true => state.entered.1.as_deref().is_some_and(|it| IDLE_COLLECTIVES.contains(&it)),
        false => {
            state.inside != Some(Inside::LockWait)
                || state.stack.as_ref().is_some_and(waits_on_queue)
        }
    };
    states.iter().all(is_idle)
}

/// Whether it has asked for work that any node may be doing, or waits to be given its next task.
pub fn waits_for_remote_work(state: &State<'_>) -> bool {
    let (stack, mut labeller) = (state.stack.as_deref().unwrap_or_default(), Labeller::default());
    let innermost =
        stack.iter().find(|it| !it.file.as_ref().is_some_and(|file| file.ends_with(SELECTORS)));
    labeller.of_stack(stack).is_server_request
        || state.is_blocked && labeller.of_stack(innermost).is_task_wait
}

/// A process on one of the job's nodes that runs a model in `window`, and trains nothing.
pub fn other_role_at_work<'a>(job: &JobView<'a>, window: &Range<u64>) -> Option<&'a Process> {
    let by_node = job.ranks.chunk_by(|it, next| ptr::eq(job.home(it.id).0, job.home(next.id).0));
    let mut unexamined = MAX_EXAMINED;
    by_node.into_iter().find_map(|ranks| at_work_beside(job, ranks, window, &mut unexamined))
}

/// `ranks` are those of one node. The events of at most `unexamined` more processes are read.
fn at_work_beside<'a>(
    job: &JobView<'a>,
    ranks: &[&Process],
    window: &Range<u64>,
    unexamined: &mut usize,
) -> Option<&'a Process> {
    let (node, _) = job.home(ranks[0].id);
    let own = Vec::from_iter(ranks.iter().map(|rank| job.home(rank.id).1));
    let is_in_window = |ns| job.source.shared_time(ranks[0], ns) > window.start;
    let is_other = |it: &&Process| it.exit_ns.is_none_or(is_in_window) && !own.contains(&it.id);
    let others = node.processes.values().filter(is_other);
    let has_stepped = |it: &&Process| {
        node.inferring.contains(&it.id)
            && node.ledger(it.id).last().is_some_and(|row| is_in_window(row.end_ns))
    };
    others.clone().find(has_stepped).or_else(|| {
        let is_untrained = |it: &&Process| {
            it.lead == it.id && (it.part() != Part::Rank || node.inferring.contains(&it.id))
        };
        let trainers = own.iter().filter_map(|id| node.processes.get(id));
        others.filter(is_untrained).chain(trainers).take(*unexamined).find_map(|lead| {
            *unexamined -= 1;
            let events = job.source.neighbour_evidence(ranks[0], lead, window.clone());
            node.processes.get(&running_a_model(&events, &own, window)?)
        })
    })
}

/// The id of a process that `events` show to run a model, and that is none of the `trainers`.
fn running_a_model(events: &EvidenceSet, trainers: &[u32], window: &Range<u64>) -> Option<u32> {
    let mut labeller = Labeller::default();
    let mut is_in_model = |it: &Evidence| {
        let labels = labeller.of_stack(it.stack.as_deref().unwrap_or_default());
        labels.is_forward && !labels.is_data_worker
    };
    let running =
        events.iter().filter(|it| it.is_sample() && !it.is_blocked() && it.inside().is_none());
    let running = running.filter(|it| !trainers.contains(&it.process) && is_in_model(it));
    let times: Tally<_> =
        running.map(|it| (it.process, it.ns_in(slice::from_ref(window)))).collect();
    (times.total() as f64 >= WORKING_SHARE * (window.end - window.start) as f64).then_some(())?;
    times.top()
}
