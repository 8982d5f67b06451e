//! Jobs that hang. Time plays no part in where their hosts and devices come to rest.

mod record;

use std::{collections::BTreeMap, io, path::Path};

use rand::{RngExt as _, SeedableRng as _, rngs::SmallRng};
use serde::{Deserialize, Serialize};

use crate::{
    Job,
    layout::Axis,
    program::{self, Op},
};

/// Each rank's program goes on for this many steps after the one with the fault.
const LATER_STEPS: u32 = 3;

/// What one rank does wrong.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HangKind {
    /// It leaves out a collective.
    Missing,
    /// It calls a broadcast that the others do not.
    Extra,
    /// It passes fewer elements.
    Size,
    /// It swaps a collective with the next.
    Order,
    /// Its host stops.
    Host,
    /// A kernel of its never ends.
    Device,
}

/// When the daemons attach.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Attach {
    /// They see the communicators made, and so know their names and numbers.
    AtTheStart,
    /// They see some steps.
    Midway,
    /// They see none.
    WhenHung,
}

/// A hang in the step after the last of a [`Job`].
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Hang {
    /// What goes wrong.
    pub kind: HangKind,
    /// The culprit.
    pub rank: u32,
    /// How far into the step, from 0 to 1.
    pub position: f64,
    /// What the daemons have seen.
    pub attach: Attach,
    /// Whether PyTorch's Flight Recorder is on.
    pub has_flight_recorder: bool,
}

/// One thing that a host asks for.
#[derive(Clone, Copy)]
struct Call {
    op: Op,
    /// A collective of all ranks, whatever `op` says.
    is_of_all: bool,
    name: &'static str,
    count: u64,
    line: u32,
    step: u32,
}

/// Where a rank has come to rest.
struct Rest {
    calls: Vec<Call>,
    /// How many of them its host has made, and its device has finished.
    issued: usize,
    done: usize,
    host: Host,
}

#[derive(Clone, Copy, PartialEq)]
enum Host {
    Asleep,
    InLaunch,
    InSync,
    InCollective,
}

/// The kind of a group, or `None` for all ranks, and its lowest rank.
type Group = (Option<usize>, u32);

impl Hang {
    /// One at a rank and a place that the job's seed decides.
    pub fn random(job: &Job, kind: HangKind, attach: Attach, has_flight_recorder: bool) -> Self {
        let random = &mut SmallRng::seed_from_u64(!job.seed);
        loop {
            let (rank, position) = (random.random_range(0..job.layout.ranks()), random.random());
            let hang = Self { kind, rank, position, attach, has_flight_recorder };
            // Two collectives on different groups can often change places without harm.
            if hang.run(job).iter().all(|rest| rest.done < rest.calls.len()) {
                return hang;
            }
        }
    }

    /// Writes a recording for each node of eight ranks into `output`.
    pub fn record(&self, job: &Job, output: &Path) -> io::Result<()> {
        record::write(job, self, &self.run(job), output)
    }

    fn run(&self, job: &Job) -> Vec<Rest> {
        let rest = |rank| Rest {
            calls: calls_of(job, rank),
            issued: 0,
            done: 0,
            host: Host::InCollective,
        };
        let mut rests = Vec::from_iter((0..job.layout.ranks()).map(rest));
        let stop = self.strike(job, &mut rests[self.rank as usize].calls);
        finish_what_can_be(job, &mut rests, |rank, index| rank == self.rank && Some(index) == stop);

        for (rank, rest) in (0..).zip(&mut rests) {
            let step = rest.calls.get(rest.done).map_or(u32::MAX, |call| call.step);
            let step_length = rest.calls.iter().filter(|call| call.step == 0).count();
            let mut limits = vec![(rest.done + 1, Host::InCollective)];
            if let Some(accelerator) = job.accelerator {
                let queue = (accelerator.queue_steps * step_length as f64).ceil() as usize;
                let sync = rest.calls.iter().position(|it| {
                    it.step > step && it.step.is_multiple_of(accelerator.sync_every)
                });
                limits = vec![(rest.done + queue, Host::InLaunch)];
                limits.extend(sync.map(|index| (index, Host::InSync)));
            }
            limits.extend(
                stop.filter(|_| (rank, self.kind) == (self.rank, HangKind::Host))
                    .map(|it| (it, Host::Asleep)),
            );
            let (issued, host) =
                limits.into_iter().min_by_key(|limit| limit.0).unwrap_or((0, Host::Asleep));
            (rest.issued, rest.host) = (issued.min(rest.calls.len()), host);
        }
        rests
    }

    /// Changes the culprit's calls, or returns the index of the one that it never gets past.
    fn strike(&self, job: &Job, calls: &mut Vec<Call>) -> Option<usize> {
        let is_fit = |call: &Call| match self.kind {
            HangKind::Host | HangKind::Device => matches!(call.op, Op::Kernel { .. }),
            HangKind::Size => matches!(call.op, Op::Collective(_)) && call.name != ALL_TO_ALL,
            _ => matches!(call.op, Op::Collective(_)),
        };
        let fit = Vec::from_iter(
            (0..calls.len()).filter(|&it| calls[it].step == job.steps && is_fit(&calls[it])),
        );
        let index = fit[(self.position * fit.len() as f64) as usize];
        match self.kind {
            HangKind::Missing => drop(calls.remove(index)),
            HangKind::Extra => {
                calls.insert(index, Call { name: "broadcast", count: 1, line: 900, ..calls[index] })
            }
            HangKind::Size => calls[index].count -= 1,
            HangKind::Order => {
                let is_other = |it: &Call| {
                    is_fit(it) && (it.name != ALL_TO_ALL || calls[index].name != ALL_TO_ALL)
                };
                let next = index + 1 + calls[index + 1..].iter().position(is_other)?;
                let steps = [index, next].map(|it| calls[it].step);
                calls.swap(index, next);
                [calls[index].step, calls[next].step] = steps;
            }
            HangKind::Host | HangKind::Device => return Some(index),
        }
        None
    }
}

const ALL_TO_ALL: &str = "all_to_all";

/// The collectives of a step differ in size, and the last reduces the loss over all ranks.
fn calls_of(job: &Job, rank: u32) -> Vec<Call> {
    let program = program::of_stage(job, job.layout.place(Axis::Stages, rank));
    let call = |(index, &op): (u32, &Op)| {
        let name = match op {
            Op::Kernel { .. } => "kernel",
            Op::Send { .. } => "send",
            Op::Receive { .. } => "recv",
            Op::Collective(Axis::Shards) => "all_gather",
            Op::Collective(Axis::Experts) => ALL_TO_ALL,
            Op::Collective(_) => "all_reduce",
        };
        Call {
            op,
            is_of_all: false,
            name,
            count: 1024 * u64::from(index + 1),
            line: 300 + index,
            step: 0,
        }
    };
    let loss = Call {
        op: Op::Collective(Axis::Replicas),
        is_of_all: true,
        name: "all_reduce",
        count: 2,
        line: 800,
        step: 0,
    };
    let step = Vec::from_iter((0..).zip(&program).map(call).chain([loss]));
    (0..=job.steps + LATER_STEPS)
        .flat_map(|number| step.iter().map(move |&call| Call { step: number, ..call }))
        .collect()
}

impl Call {
    /// Its group and that one's members, unless it is a kernel.
    fn group(&self, job: &Job, rank: u32) -> Option<(Group, impl Iterator<Item = u32> + use<>)> {
        let axis = match self.op {
            Op::Kernel { .. } => return None,
            Op::Collective(axis) => axis,
            Op::Send { .. } | Op::Receive { .. } => Axis::Stages,
        };
        let (kind, leader, size, stride) = match self.is_of_all {
            true => (None, 0, job.layout.ranks(), 1),
            false => (
                Some(axis as usize),
                job.layout.leader(axis, rank),
                job.layout.size(axis),
                job.layout.stride(axis),
            ),
        };
        Some(((kind, leader), (0..size).map(move |place| leader + place * stride)))
    }

    /// The other rank of a send or a receive.
    fn peer(&self, job: &Job, rank: u32) -> Option<u32> {
        let is_later = match self.op {
            Op::Send { is_forward } => is_forward,
            Op::Receive { is_forward } => !is_forward,
            _ => return None,
        };
        let stride = job.layout.stride(Axis::Stages);
        Some(if is_later { rank + stride } else { rank - stride })
    }
}

/// A collective ends once all its members have come to it with the same operation and size.
fn finish_what_can_be(job: &Job, rests: &mut [Rest], is_stop: impl Fn(u32, usize) -> bool) {
    let (mut arrivals, mut mail) =
        (BTreeMap::<Group, Vec<u32>>::new(), BTreeMap::<(u32, u32), u32>::new());
    let mut runnable = Vec::from_iter(0..job.layout.ranks());
    let head = |rests: &[Rest], rank: u32| {
        rests[rank as usize].calls.get(rests[rank as usize].done).copied()
    };
    while let Some(rank) = runnable.pop() {
        let Some(call) = head(rests, rank).filter(|_| !is_stop(rank, rests[rank as usize].done))
        else {
            continue;
        };
        let finished = match (call.op, call.peer(job, rank), call.group(job, rank)) {
            (Op::Send { .. }, Some(peer), _) => {
                *mail.entry((rank, peer)).or_default() += 1;
                runnable.extend(
                    head(rests, peer)
                        .and_then(|it| matches!(it.op, Op::Receive { .. }).then_some(peer)),
                );
                vec![rank]
            }
            (_, Some(peer), _) => {
                let Some(count) = mail.get_mut(&(peer, rank)).filter(|count| **count > 0) else {
                    continue;
                };
                *count -= 1;
                vec![rank]
            }
            (_, _, Some((group, members))) => {
                let arrived = arrivals.entry(group).or_default();
                if !arrived.contains(&rank) {
                    arrived.push(rank);
                }
                let is_alike = |&member: &u32| {
                    head(rests, member).is_some_and(|it| {
                        it.name == call.name && (it.count == call.count || it.name == ALL_TO_ALL)
                    })
                };
                if arrived.len() < members.size_hint().0 || !arrived.iter().all(is_alike) {
                    continue;
                }
                std::mem::take(arrived)
            }
            _ => vec![rank],
        };
        finished.iter().for_each(|&rank| rests[rank as usize].done += 1);
        runnable.extend(finished);
    }
}
