//! What the daemon's threads send to each other. Processes are named by the daemon's ids, not pids.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
use systrace_common::process::COUNTERS;
use systrace_control::{Reply, Settings};
use systrace_recording::{
    Event, Role,
    proto::{
        Affinity, Change, CollectorStatus, Cost, Device, Fault, Level, Loss, Rank, ResourceUse,
        collector_status::State, process::Part,
    },
};
use tokio::sync::oneshot;

use crate::{clock, target::Target};

/// To the thread that switches collectors.
pub enum ControlCommand {
    Status(oneshot::Sender<Reply>),
    Enable(String, Settings, oneshot::Sender<Reply>),
    Disable(String, oneshot::Sender<Reply>),
    /// The live verdict wants a window opened.
    Investigate(String, Settings),
    /// The tracker has set the probes that an `Enable` called for.
    Attached {
        collector: usize,
        outcomes: Vec<Outcome>,
        reply: oneshot::Sender<Reply>,
    },
    Metered(Metering),
    Stop,
}

/// To the recorder, from the control thread and from collectors that have threads.
pub enum RecorderMessage {
    Switched {
        collector: usize,
        change: Change,
        shortest_ns: u64,
    },
    Events(Vec<Event>),
    /// Amounts for the ledger, each with its process and the name of its total.
    Totals {
        time_ns: u64,
        amounts: Vec<(u32, &'static str, u64)>,
    },
    Lost(Loss),
    Status(CollectorStatus),
    Cost(Cost),
    Device(Device),
    Level(Level),
    Resource(ResourceUse),
    Affinity(Affinity),
    Fault(Fault),
}

/// To the tracker, from the recorder and the control thread.
pub enum TrackerMessage {
    /// `target` is missing if the process exited before it could be opened.
    Appeared {
        id: u32,
        parent: Option<u32>,
        target: Option<Arc<Target>>,
    },
    Execed(u32),
    Active(u32, Activity, Option<Membership>),
    /// Its model is to be watched, or no longer.
    Model(u32, Option<Model>),
    CanSpareRanges(u32, bool),
    ThreadStarted(u32),
    /// The watched code object at this address was freed.
    CodeFreed(u32, u64),
    Exited(u32),
    Selected(Selection),
    /// Asks for the outcomes of the collector with this number, once its probes are set.
    ReportOutcomes(usize, OutcomeCallback),
}

pub type OutcomeCallback = Box<dyn FnOnce(Vec<Outcome>) + Send>;

/// From the tracker to the recorder.
pub enum TrackerUpdate {
    Identity {
        id: u32,
        name: String,
        identity: Identity,
    },
    Status(CollectorStatus),
    Functions(u32, Functions),
    DebugVariables(u32, Vec<String>),
    Counter(Event),
    Level(Level),
    /// By this time, Python functions have taken the place of its ranges, or the reverse.
    StagesHandedOver(u32, u64),
    /// `/proc` shows that the process has exited.
    Gone(u32),
}

/// What tracing has done since the last flush.
#[derive(Default)]
pub struct Metering {
    /// By process and collector.
    pub usages: HashMap<u32, [Usage; COUNTERS]>,
    /// By process, for how long the daemon has kept the thread that steps from a CPU.
    pub displaced_ns: HashMap<u32, u64>,
    pub elapsed_ns: u64,
    /// How long the slowest rank's steps take, or 0.
    pub step_ns: u64,
    /// Some process opens very many ranges, and could spare them.
    pub has_many_ranges: bool,
}

/// What a collector's programs have done for one process.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub hits: u32,
    pub spent_ns: u32,
    pub lost: u32,
    /// The share of the latest steps that is in its waits.
    pub wait_share: f64,
}

/// Whether something could be attached, and the reason if there is one.
pub type Outcome = (State, String);

/// Which collectors are on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub off: BTreeSet<String>,
    /// The pids of each collector that is on in some processes only.
    pub pids: BTreeMap<String, BTreeSet<u32>>,
    /// Python functions are to mark the steps in place of ranges, wherever they can.
    pub is_without_ranges: bool,
}

impl Selection {
    pub fn is_on(&self, collector: &str) -> bool {
        !self.off.contains(collector)
    }

    pub fn is_on_in(&self, collector: &str, pid: u32) -> bool {
        self.is_on(collector) && self.pids.get(collector).is_none_or(|pids| pids.contains(&pid))
    }
}

/// The most that a process has been seen to do.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Activity {
    #[default]
    None,
    /// It has entered a collective, which a rank's checkpoint writer does too.
    Communicates,
    /// It runs a model, and has not been seen to train.
    Infers,
    /// It has stepped an optimizer.
    Steps,
}

/// The place of a process in a process group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Membership {
    pub size: u32,
    pub rank: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub part: Part,
    pub lead: u32,
    pub rank: Option<Rank>,
}

/// The listed Python functions that one process has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Functions {
    /// Python's minor version.
    pub minor: u8,
    pub by_code: BTreeMap<u64, Function>,
    /// The user's step function is among them, so optimizers end no steps.
    pub names_steps: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    pub name: Arc<str>,
    pub fingerprint: u32,
    pub role: Role,
    pub is_watched: bool,
    /// What each outermost call ends.
    pub ends: Option<Ending>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Step,
    /// An iteration of inference, which includes the work before the call.
    Iteration,
    /// One that is only the call.
    WholeIteration,
}

/// The function through which a process that trains nothing calls its model.
#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub code: u64,
    pub name: Arc<str>,
}

/// The status of a collector as of now. Process 0 stands for all processes.
pub fn status(
    process: u32,
    collector: &str,
    subject: &str,
    (state, reason): Outcome,
) -> CollectorStatus {
    let (collector, subject, state) = (collector.into(), subject.into(), state.into());
    let since_ns = clock::now_ns();
    CollectorStatus { process, collector, subject, state, reason, since_ns, late: false }
}
