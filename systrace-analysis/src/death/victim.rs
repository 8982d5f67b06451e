//! Whether a rank has failed only because it lost a peer.

use std::slice;

use systrace_recording::{
    Column, End, Frame, Inside, Role,
    proto::{Process, change::Mode},
};

use super::{SIGABRT, ending::Ending, has_failed};
use crate::{
    evidence::{Evidence, EvidenceKind, EvidenceSet},
    job_view::JobView,
    lines::{Tally, own_line},
};

/// A rank that waited for longer than this before its exit waited for a dead peer.
pub const LAST_MOMENTS_NS: u64 = 10_000_000_000;
/// Samples show one long wait if a single stack has this share of that time.
const WAITING_SHARE: f64 = 0.8;
const WAITS: [Inside; 3] = [Inside::PeerWait, Inside::DeviceWait, Inside::Launch];
/// What PyTorch raises when a collective fails.
const COLLECTIVE_ERRORS: [&str; 4] =
    ["RuntimeError", "DistError", "DistBackendError", "DistNetworkError"];
/// The file of PyTorch's collectives, and the function in which DDP shares a model's buffers.
const COLLECTIVES_FILE: &str = "/torch/distributed/distributed_c10d.py";
const BUFFER_BROADCAST: &str = "_distributed_broadcast_coalesced";

/// Whether a collective of the rank's has failed, or it waited to the end for a peer that was gone.
/// `first` is the first rank to have exited.
pub fn is_victim(job: &JobView<'_>, rank: &Process, first: &Process, events: &EvidenceSet) -> bool {
    let end_ns = rank.exit_ns.unwrap_or(job.end_ns);
    let last_moments = end_ns.saturating_sub(LAST_MOMENTS_NS)..end_ns;
    // A watchdog aborts a rank whose peer on another node is gone.
    let is_aborted = job.absent() > 0 && rank.exit.is_some_and(|it| it.signal == Some(SIGABRT));
    let is_peer_long_gone = first.exit_ns <= Some(last_moments.start);
    let is_relevant = |event: &Evidence| match event.kind {
        EvidenceKind::Span(Role::Collective | Role::PeerWait, End::Unwound) => {
            event.times.end > last_moments.start
        }
        EvidenceKind::Span(Role::PeerWait | Role::DeviceWait, End::Open | End::Exited) => {
            is_aborted || event.times.start <= last_moments.start && is_peer_long_gone
        }
        _ => false,
    };
    let own = || events.iter().filter(|it| it.process == rank.id);
    // A wait has no span if it is in a launch, or began while its collector was off.
    let waits =
        own().filter(|it| it.is_sample() && it.inside().is_some_and(|it| WAITS.contains(&it)));
    let places: Tally<_> =
        waits.map(|it| (&it.stack, it.ns_in(slice::from_ref(&last_moments)))).collect();
    let longest_ns = places.top().map_or(0.0, |top| places.share(top) * places.total() as f64);
    own().any(is_relevant)
        || (is_aborted || is_peer_long_gone) && longest_ns >= WAITING_SHARE * LAST_MOMENTS_NS as f64
}

/// Whether a rank's exception looks like that of a failed collective which was not recorded, and
/// it may have lost a peer. Its last step ended at `stepped_ns`.
pub fn has_error_of_victim(
    job: &JobView<'_>,
    ending: &Ending<'_>,
    events: &EvidenceSet,
    stepped_ns: u64,
) -> bool {
    let traceback = ending.note.as_ref().and_then(|it| it.lines.as_deref()).unwrap_or_default();
    let is_in_collective = traceback.first().is_some_and(|frame| {
        frame.file.as_deref().is_some_and(|it| it.ends_with(COLLECTIVES_FILE))
            || frame.function.as_deref().is_some_and(|it| it.ends_with(BUFFER_BROADCAST))
    });
    let has_waited_there = |sample: &Evidence| {
        let stack = sample.stack.as_deref().unwrap_or_default();
        sample.is_blocked()
            && sample.inside() == Some(Inside::PeerWait)
            && is_same_line(stack.first(), traceback.first())
            && is_same_line(own_line(stack), own_line(traceback))
    };
    // A recorded peer that failed earlier is blamed in any case.
    let may_have_lost_peer =
        job.absent() > 0 || job.ranks.iter().any(|it| it.exit.is_some() && !has_failed(it));
    ending.exception().is_some_and(|it| COLLECTIVE_ERRORS.contains(&it))
        && may_have_lost_peer
        && may_lack_last_collective(job, ending, stepped_ns)
        && (is_in_collective || events.iter().any(has_waited_there))
}

fn is_same_line(one: Option<&Frame>, other: Option<&Frame>) -> bool {
    one.zip(other).is_some_and(|(one, other)| (&one.file, one.line) == (&other.file, other.line))
}

fn may_lack_last_collective(job: &JobView<'_>, ending: &Ending<'_>, stepped_ns: u64) -> bool {
    let rank = ending.process;
    let changes = job.home(rank.id).0.changes.iter().filter(|it| it.collector == "collectives");
    let modes = changes.map(|it| (job.source.shared_time(rank, it.time_ns), it.mode()));
    let at_last_step = modes.clone().rfind(|(ns, _)| *ns <= stepped_ns);
    let since = modes.filter(|(ns, _)| (stepped_ns..ending.time_ns).contains(ns));
    !job.measures(rank, Column::PeerWait)
        || at_last_step.into_iter().chain(since).any(|(_, mode)| mode == Mode::Off)
}
