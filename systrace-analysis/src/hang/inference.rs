//! A process that makes no step may only have nothing to do, or wait for one that has.

use std::{ops::Range, slice};

use systrace_recording::{
    Inside, Role,
    proto::{Process, process::Part},
};

use super::state::State;
use crate::{
    catalog::Labeller,
    evidence::Evidence,
    job_view::JobView,
    lines::{Tally, waits_on_queue},
};

/// A process is at work if it is sampled in a model for this share of the time.
const WORKING_SHARE: f64 = 0.2;
/// The ranks of a server wait in these for the one that gets the requests.
const IDLE_COLLECTIVES: [&str; 2] = ["broadcast", "recv"];
const MAX_EXAMINED: usize = 16;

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

/// A process of the recording that runs a model in `window`, and trains nothing.
pub fn other_role_at_work<'a>(job: &JobView<'a>, window: &Range<u64>) -> Option<&'a Process> {
    let (node, _) = job.home(job.ranks[0].id);
    // A cluster numbers its processes anew, and has only the ranks of one role.
    (!job.source.is_cluster()).then_some(())?;
    let is_other = |it: &&Process| {
        it.exit_ns.is_none_or(|ns| ns > window.start)
            && job.ranks.iter().all(|rank| rank.id != it.id)
    };
    let mut others = job.processes.values().filter(is_other);
    let has_stepped = |it: &&Process| {
        node.inferring.contains(&it.id)
            && job.rows_of(it).last().is_some_and(|row| row.end_ns() > window.start)
    };
    others.clone().find(has_stepped).or_else(|| {
        let is_untrained = |it: &&Process| {
            it.lead == it.id && (it.part() != Part::Rank || node.inferring.contains(&it.id))
        };
        let leads = others.by_ref().filter(is_untrained).chain(job.ranks.iter().copied());
        leads.take(MAX_EXAMINED).find_map(|lead| running_a_model(job, lead, window))
    })
}

/// Of `lead` and its descendants, one that runs a model and is none of the job's ranks.
fn running_a_model<'a>(
    job: &JobView<'a>,
    lead: &Process,
    window: &Range<u64>,
) -> Option<&'a Process> {
    let (events, mut labeller) = (job.evidence(lead, window.clone()), Labeller::default());
    let mut is_in_model = |it: &Evidence| {
        let labels = labeller.of_stack(it.stack.as_deref().unwrap_or_default());
        labels.is_forward && !labels.is_data_worker
    };
    let running =
        events.iter().filter(|it| it.is_sample() && !it.is_blocked() && it.inside().is_none());
    let running =
        running.filter(|it| job.ranks.iter().all(|rank| rank.id != it.process) && is_in_model(it));
    let times: Tally<_> =
        running.map(|it| (it.process, it.ns_in(slice::from_ref(window)))).collect();
    (times.total() as f64 >= WORKING_SHARE * (window.end - window.start) as f64).then_some(())?;
    job.processes.get(&times.top()?)
}
