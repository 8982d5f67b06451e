//! Whether a job has gone without a step for long enough to be examined.

use std::ops::Range;

use itertools::Itertools as _;
use systrace_recording::{Inside, Role, proto::Process};

use crate::{death, evidence::Evidence, job_view::JobView};

const SECOND: u64 = 1_000_000_000;
/// A job is examined once it has made no step for this long, and for so many usual steps.
pub const MIN_STALL_NS: u64 = 10 * SECOND;
const MIN_STALL_STEPS: u64 = 5;
/// The least stall in a recording that is over, before a rank timed out, or for a mismatch.
const SHORT_STALL_NS: u64 = 2 * SECOND;
/// The least stall of a job that the user says is stuck.
const DUMP_STALL_NS: u64 = SECOND / 2;
/// The least stall of a job that has yet to step, or whose ranks all wait and never stepped.
pub const SET_UP_NS: u64 = 60 * SECOND;
/// Probes and stacks take a moment to start.
const ATTACH_NS: u64 = SECOND / 2;

pub struct Stall {
    pub times: Range<u64>,
    /// The end of the stall, which is examined.
    pub window: Range<u64>,
    /// The step that did not end.
    pub step: Option<u64>,
    /// A rank that waited has given up.
    pub has_timed_out: bool,
    /// It is too short for a hang, unless the ranks have made calls that cannot match.
    pub is_brief: bool,
    /// Its ranks only run a model, and none is in a call of it.
    pub may_be_idle: bool,
}

impl Stall {
    pub fn of(job: &JobView<'_>) -> Option<Self> {
        let ends = job.last_steps().filter_map(|row| match (row.step()?, row.is_partial()) {
            (step, true) => Some((row.start_ns(), step)),
            (step, false) => Some((row.end_ns(), step.saturating_add(1))),
        });
        let last = ends.max();
        let born_ns = job.ranks.iter().map(|rank| rank.start_ns).max()?;
        let mut since_ns = last.map_or(born_ns.max(job.start_ns) + ATTACH_NS, |(ns, _)| ns);
        let recent = job.rows_of(job.ranks[0]).whole().rev();
        let lengths = recent.take(20).map(|it| it.end_ns() - it.start_ns()).sorted().collect_vec();
        let usual_ns = lengths.get(lengths.len() / 2).copied().unwrap_or(0);

        let first_out = death::first_out(job);
        let mut end_ns = first_out.and_then(|rank| rank.exit_ns).unwrap_or(job.end_ns);
        let mut may_be_idle = false;
        if job.is_inference() && since_ns.saturating_add(DUMP_STALL_NS) < end_ns {
            let busy_ns = super::inference::busy_since_ns(
                job,
                since_ns.max(end_ns.saturating_sub(SHORT_STALL_NS))..end_ns,
            );
            (since_ns, may_be_idle) =
                (since_ns.max(busy_ns.unwrap_or(0)).min(end_ns), busy_ns.is_none());
        }
        let mut min_stall_ns = match last {
            _ if job.scope.is_dump => DUMP_STALL_NS,
            None if born_ns > job.start_ns => SET_UP_NS,
            None if job.finished => SHORT_STALL_NS,
            _ => MIN_STALL_NS,
        };
        let mut has_timed_out = false;
        if let Some(rank) = first_out {
            (end_ns.saturating_sub(since_ns) >= SHORT_STALL_NS).then_some(())?;
            job.ranks.iter().any(|rank| death::has_failed(rank)).then_some(())?;
            if let Some(gave_up_ns) = gave_up(job, rank, since_ns..end_ns) {
                (end_ns, min_stall_ns, has_timed_out) = (gave_up_ns, SHORT_STALL_NS, true);
            }
        }
        let min_stall_ns = min_stall_ns.max(usual_ns.saturating_mul(MIN_STALL_STEPS));
        // The stall begins with as much of a step as could be done.
        let quiet_ns = end_ns.saturating_sub(since_ns.saturating_add(usual_ns.saturating_mul(2)));
        let is_brief = quiet_ns < min_stall_ns;
        (!is_brief || end_ns.saturating_sub(since_ns) >= SHORT_STALL_NS).then(|| Self {
            times: since_ns..end_ns,
            window: end_ns - if is_brief { SHORT_STALL_NS } else { quiet_ns.min(MIN_STALL_NS) }
                ..end_ns,
            step: last.map(|(_, step)| step),
            has_timed_out,
            is_brief,
            may_be_idle,
        })
    }

    pub fn length_ns(&self) -> u64 {
        self.times.end - self.times.start
    }
}

/// When a rank that has ended itself stopped waiting, if it was waiting near the end of `times`.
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
