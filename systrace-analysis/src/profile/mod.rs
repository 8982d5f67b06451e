//! Where the thread that steps spends its time, moment by moment.

#![expect(missing_docs, reason = "a field has a comment where its name does not say it all")]

mod breakdown;
mod forward;
mod read;

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{
    Column, Role, Stack,
    proto::{Affinity, Device, LedgerRow, Process},
};

pub use self::breakdown::{Breakdown, Line};
use crate::{Wait, catalog::Labels, intervals::Intervals, lines::heaviest};

/// Where stages nest, as a pass does in an optimizer's closure, the first counts.
#[derive(Clone, Copy, Debug, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Data,
    Backward,
    Forward,
    Optimizer,
    Other,
}

/// One sample of the thread that steps.
#[derive(Clone)]
pub struct Moment {
    pub time_ns: u64,
    pub ns: u64,
    /// How far into the profile it is, from 0 to 1.
    pub(crate) progress: f32,
    /// Its Python frames, if it has any.
    pub stack: Option<Stack>,
    pub(crate) labels: Labels,
    /// They are those of another sample, which had native frames.
    pub(crate) has_borrowed_labels: bool,
    pub is_blocked: bool,
    /// It sleeps until another thread has run the backward pass.
    is_behind_backward: bool,
    pub stage: Stage,
    /// The column of the ledger that has it.
    pub column: Column,
    /// The device was busy meanwhile, so it cost the job nothing.
    pub is_hidden: bool,
}

/// A span of the thread that steps, or of a worker.
pub(crate) struct Span {
    pub times: Range<u64>,
    pub role: Role,
    pub is_own: bool,
    pub is_estimated: bool,
    pub name: Arc<str>,
    pub path: Option<Arc<str>>,
    pub neighbour_pid: Option<u64>,
    pub is_throttled: bool,
}

/// How long a worker was sampled on a CPU, and how long with a batch to make.
#[derive(Default)]
pub(crate) struct WorkerTime {
    pub running_ns: u64,
    pub busy_ns: u64,
}

/// Some steps of one rank.
pub struct Profile {
    pub rank: Process,
    pub host: String,
    pub steps: Vec<LedgerRow>,
    /// In order.
    pub moments: Vec<Moment>,
    pub(crate) times: Intervals,
    pub(crate) spans: Vec<Span>,
    /// The rank's descendants that were alive meanwhile.
    pub(crate) children: Vec<Process>,
    /// The pids of all the node's traced processes.
    pub(crate) job_pids: Vec<u32>,
    pub(crate) affinity: Option<Affinity>,
    pub(crate) devices: Vec<Device>,
    /// How many ranks may run on those CPUs, with this one.
    pub(crate) ranks_on_cpus: usize,
    pub(crate) ranks_on_node: usize,
    /// By thread that is part of a pool for operators, how long it was sampled at real work.
    pub(crate) pool_threads: BTreeMap<u32, u64>,
    /// By the id of each child that is a DataLoader's worker.
    pub(crate) workers: BTreeMap<u32, WorkerTime>,
    /// When the thread was found waiting for each peer of a socket.
    pub(crate) peers: Vec<(u64, Arc<str>)>,
}

impl Stage {
    pub const ALL: [Self; 5] =
        [Self::Data, Self::Forward, Self::Backward, Self::Optimizer, Self::Other];

    fn role(self) -> Option<Role> {
        match self {
            Self::Data => Some(Role::Data),
            Self::Backward => Some(Role::Backward),
            Self::Forward => Some(Role::Forward),
            Self::Optimizer => Some(Role::Optimizer),
            Self::Other => None,
        }
    }
}

impl Moment {
    /// What it is blocked on, if no column of the ledger tells.
    pub fn wait(&self) -> Option<Wait> {
        self.labels.wait.filter(|_| self.column == Column::Unexplained)
    }

    /// Whether it waits for other ranks or for the device.
    pub fn is_waiting(&self) -> bool {
        matches!(self.column, Column::PeerWait | Column::DeviceWait)
    }
}

impl Profile {
    /// The milliseconds per step that `ns` in all make.
    pub fn per_step(&self, ns: u64) -> f64 {
        ns as f64 / 1e6 / self.steps.len() as f64
    }

    pub fn step_ms(&self) -> f64 {
        self.per_step(self.times.ns())
    }

    pub fn column_ms(&self, column: Column) -> f64 {
        self.ms_in(self.steps.iter().map(|row| row.ns(column)))
    }

    /// By what it waits for, the milliseconds per step that the ledger leaves unexplained.
    pub fn waits_ms(&self) -> BTreeMap<Wait, f64> {
        let blocked = || self.moments.iter().filter(|it| it.column == Column::Unexplained);
        let (all_ms, sampled_ms) = (self.column_ms(Column::Unexplained), self.ms_of(blocked()));
        // While `sched` is off, running is unexplained too.
        let scale = if self.column_ms(Column::Running) > 0.0 {
            all_ms / sampled_ms
        } else {
            (all_ms / sampled_ms).min(1.0)
        };
        let of = |wait| (wait, scale * self.ms_of(blocked().filter(|it| it.wait() == Some(wait))));
        Wait::ALL.into_iter().map(of).filter(|(_, ms)| *ms > 0.0).collect()
    }

    pub(crate) fn ms_of<'a>(&self, moments: impl Iterator<Item = &'a Moment>) -> f64 {
        self.ms_in(moments.map(|it| it.ns))
    }

    pub(crate) fn own_spans(&self, role: Role) -> impl Iterator<Item = &Span> + Clone {
        self.spans.iter().filter(move |span| span.is_own && span.role == role)
    }

    /// The parts of its steps that are in `spans`.
    pub(crate) fn times_of<'a>(&self, spans: impl Iterator<Item = &'a Span>) -> Intervals {
        Intervals::from_iter(spans.map(|span| span.times.clone())).and(&self.times)
    }

    /// Whether its device has work queued for a good part of each step.
    pub(crate) fn runs_ahead(&self) -> bool {
        const LEAST_WAITING: f64 = 0.05;
        self.backlog_ms() >= LEAST_WAITING * self.step_ms()
    }

    pub(crate) fn backlog_ms(&self) -> f64 {
        self.ms_in(self.steps.iter().map(LedgerRow::device_backlog_ns))
    }

    /// The milliseconds per step that `all_ns` make together.
    pub(crate) fn ms_in(&self, all_ns: impl Iterator<Item = u64>) -> f64 {
        self.per_step(all_ns.fold(0, u64::saturating_add))
    }
}

/// The commonest stack under the commonest line of `moments`.
pub(crate) fn stack_of<'a>(moments: impl Iterator<Item = &'a Moment>) -> Option<Stack> {
    heaviest(moments.map(|it| (it.stack.as_ref(), it.ns)))
}
