//! What one rank has been doing while the job made no step.

use std::{ops::Range, slice};

use systrace_recording::{Inside, Role, Stack, proto::Process};

use crate::{
    evidence::{Evidence, EvidenceSet},
    lines::{Tally, heaviest, own_line},
};

/// A thread gets nowhere if so few stacks have this share of its samples.
const STUCK_STACKS: usize = 6;
const STUCK_SHARE: f64 = 0.9;
/// A thread that has finished file calls for this share of the time is reading or writing.
const BUSY_WITH_FILES: f64 = 0.1;
/// Samples must cover this share of the time to be conclusive.
const SEEN: f64 = 0.3;
const ENOUGH_SAMPLES: usize = 30;
const STAGES: [Role; 4] = [Role::Data, Role::Forward, Role::Backward, Role::Optimizer];
const WAITS: [Role; 3] = [Role::Collective, Role::PeerWait, Role::DeviceWait];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    /// It waits for other ranks, or for a device that may be waiting for them.
    Waiting(Role),
    /// Asleep, or going round a small loop.
    Stuck,
    /// A checkpoint, a compilation or the work of its children, which can look stuck for minutes.
    LongTask,
    Working,
    Unseen,
}

pub struct State<'a> {
    pub rank: &'a Process,
    pub tid: u32,
    pub activity: Activity,
    pub stack: Option<Stack>,
    /// It was sampled in the steps before, and never at that line.
    pub has_strayed: bool,
    pub inside: Option<Inside>,
    pub is_blocked: bool,
    /// The native function, if it is blocked.
    pub blocked_in: Option<String>,
    /// The collectives that it has asked for since the job's last step, and the last one's name.
    pub entered: (usize, Option<String>),
    /// It waits for peers, but is not seen in a collective. It may be in a store or a rendezvous.
    may_be_past_collective: bool,
    /// How many of those its device is known to have finished, as a later sync has returned.
    pub completed: Option<usize>,
    /// It waits for its device to finish, and not for room in its queue.
    pub is_in_sync: bool,
}

impl<'a> State<'a> {
    /// `window` is the end of a stall that began at `since_ns`.
    pub fn of(
        rank: &'a Process,
        tid: u32,
        events: &EvidenceSet,
        since_ns: u64,
        window: &Range<u64>,
    ) -> Self {
        let in_window = events.iter().map(|event| (event, event.ns_in(slice::from_ref(window))));
        let all: Vec<_> = in_window.filter(|(it, ns)| it.process == rank.id && *ns > 0).collect();
        let of = |tid| all.iter().copied().filter(move |(event, _)| event.tid == tid);
        let samples = || of(tid).filter(|(event, _)| event.is_sample());
        let inside =
            samples().map(|(it, ns)| (it.inside(), ns)).collect::<Tally<_>>().top().flatten();
        let share = |ns: u64| ns as f64 / (window.end - window.start) as f64;

        let is_backward = |(it, ns): (&Evidence, u64)| it.is(Role::Backward) && share(ns) > 0.5;
        let has_helpers = inside == Some(Inside::Backward) || of(tid).any(is_backward);
        let is_waiting_in = |role, marked| {
            let its = all.iter().filter(|(event, _)| event.tid == tid || has_helpers);
            let sum = |is_it: &dyn Fn(&Evidence) -> bool| {
                its.clone().filter(|(event, _)| is_it(event)).map(|(_, ns)| ns).sum()
            };
            share(sum(&|event| event.is(role))).max(share(sum(&|it| it.inside() == Some(marked))))
                > 0.5
        };
        let waits = [
            (Role::PeerWait, Inside::PeerWait),
            (Role::DeviceWait, Inside::DeviceWait),
            (Role::DeviceWait, Inside::Launch),
        ];
        let places: Tally<_> =
            samples().filter_map(|(it, ns)| Some((it.stack.as_ref()?, ns))).collect();
        // A host that keeps its queue full is in launches too, but in many different ones.
        let is_at_one_place = places.top().is_none_or(|top| places.share(top) > STUCK_SHARE);
        let waiting = waits.into_iter().find(|&(role, marked)| {
            is_waiting_in(role, marked) && (marked != Inside::Launch || is_at_one_place)
        });

        let is_progress = |(event, _): &(&Evidence, u64)| {
            let is_inside = window.start < event.times.start && event.times.end < window.end;
            is_inside && STAGES.iter().chain(&WAITS).any(|&role| event.is(role))
        };
        let filed = of(tid).filter(|(event, _)| {
            event.is(Role::Io) && !event.is_poll() && event.times.end < window.end
        });
        // A library can compute for minutes in one call or one small loop.
        let is_computing =
            share(samples().filter(|(it, _)| it.is_running_package()).map(|(_, ns)| ns).sum())
                > 0.5;
        let is_asleep =
            of(tid).any(|(event, ns)| event.is(Role::OffCpu) && share(ns) > STUCK_SHARE);
        let is_sampled = share(places.total()) >= SEEN;
        let activity = match waiting {
            _ if inside == Some(Inside::Stopped) => Activity::Stuck,
            _ if of(tid).filter(is_progress).count() > 2 => Activity::Working,
            Some((role, _)) => Activity::Waiting(role),
            _ if share(filed.map(|(_, ns)| ns).sum()) > BUSY_WITH_FILES => Activity::Working,
            _ if inside == Some(Inside::Chore)
                || is_computing
                || has_busy_worker(rank, events, window) =>
            {
                Activity::LongTask
            }
            _ if is_asleep || is_sampled && is_going_round(&places) => Activity::Stuck,
            _ if is_sampled => Activity::Working,
            _ => Activity::Unseen,
        };

        let states: Tally<_> =
            samples().map(|(it, ns)| ((it.is_blocked(), &it.detail), ns)).collect();
        let (is_blocked, blocked_in) = states.top().unwrap_or((is_asleep, &None));
        let is_new = |it: &&Evidence| {
            it.process == rank.id && (since_ns..window.end).contains(&it.times.start)
        };
        let collectives = events.iter().filter(|event| event.is(Role::Collective)).filter(is_new);
        let last = collectives.clone().max_by_key(|event| event.times.start);
        let syncs = events
            .iter()
            .filter(|it| it.is(Role::DeviceWait) && !it.is_open() && it.times.end < window.start);
        let is_earlier = |it: &&Evidence| {
            it.process == rank.id && it.is(Role::Collective) && it.times.start < since_ns
        };
        let earlier_ns = events.iter().filter(is_earlier).map(|it| it.times.start).max();
        let synced_ns = syncs
            .filter(|it| it.process == rank.id)
            .map(|it| it.times.start)
            .max()
            .filter(|&ns| Some(ns) >= earlier_ns);
        let stack = heaviest(samples().map(|(event, ns)| (event.stack.as_ref(), ns)));
        let is_awaited = |(it, ns): &(&Evidence, u64)| {
            (it.is(Role::Collective) || it.is(Role::PeerWait)) && share(*ns) > 0.5
        };
        // A barrier on a device has a span only for its enqueueing.
        let called_at = last.and_then(|it| own_line(it.stack.as_ref()?));
        let is_at_call = called_at.is_some() && called_at == stack.as_deref().and_then(own_line);
        let may_be_past_collective = activity == Activity::Waiting(Role::PeerWait)
            && !is_at_call
            && !all.iter().any(is_awaited);
        let earlier =
            events.iter().filter(|it| it.tid == tid && it.is_sample() && it.times.start < since_ns);
        let mut lines = earlier.filter_map(|event| own_line(event.stack.as_ref()?));
        let has_strayed = lines.clone().count() >= ENOUGH_SAMPLES
            && stack.as_deref().and_then(own_line).is_some_and(|now| lines.all(|line| line != now));
        Self {
            rank,
            tid,
            activity,
            stack,
            has_strayed,
            may_be_past_collective,
            inside,
            is_blocked,
            blocked_in: blocked_in.as_deref().map(String::from),
            completed: synced_ns
                .map(|ns| collectives.clone().filter(|it| it.times.start < ns).count()),
            is_in_sync: waiting == Some((Role::DeviceWait, Inside::DeviceWait)),
            entered: (collectives.count(), last.map(|event| event.name.to_string())),
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.activity, Activity::Waiting(_))
    }

    /// The collective that it has last asked for, unless it may be waiting for something else.
    pub fn collective(&self) -> Option<&str> {
        self.entered.1.as_deref().filter(|_| !self.may_be_past_collective)
    }

    /// Such as `blocked in read`.
    pub fn how(&self) -> String {
        match (self.activity, self.inside, &self.blocked_in) {
            (Activity::Waiting(Role::DeviceWait), ..) => "waiting for its device".into(),
            (Activity::Waiting(_), ..) => match self.collective() {
                Some(collective) => format!("waiting in {collective}"),
                None => "waiting for other ranks".into(),
            },
            (Activity::Unseen, ..) => "not sampled".into(),
            (_, Some(Inside::Stopped), _) => {
                "stopped by a signal, a debugger or the freezer".into()
            }
            (_, Some(Inside::LockWait), _) => "waiting for a lock".into(),
            (.., Some(function))
                if self.stack.as_ref().is_none_or(|it| own_line(it) == it.first()) =>
            {
                format!(
                    "blocked in {}",
                    function.trim_start_matches("__GI_").trim_start_matches('_')
                )
            }
            _ if self.is_blocked => "blocked".into(),
            _ => "running".into(),
        }
    }
}

/// Whether a worker makes progress: it runs varied code, or completes file calls.
fn has_busy_worker(rank: &Process, events: &EvidenceSet, window: &Range<u64>) -> bool {
    let theirs =
        events.iter().filter(|event| event.process != rank.id && event.times.end < window.end);
    let theirs = theirs.map(|event| (event, event.ns_in(slice::from_ref(window))));
    let share = |ns: u64| ns as f64 / (window.end - window.start) as f64;
    let running = theirs.clone().filter(|(event, _)| event.is_sample() && !event.is_blocked());
    let places: Tally<_> = running.filter_map(|(it, ns)| Some((it.stack.as_ref()?, ns))).collect();
    share(places.total()) >= SEEN && !is_going_round(&places)
        || share(theirs.filter(|(event, _)| event.is(Role::Io)).map(|(_, ns)| ns).sum())
            > BUSY_WITH_FILES
}

fn is_going_round(places: &Tally<&Stack>) -> bool {
    places.ranked().iter().take(STUCK_STACKS).map(|(_, share)| share).sum::<f64>() >= STUCK_SHARE
}
