//! What collectors give to the recorder.

use std::{ops::Range, sync::Arc};

use systrace_recording::{
    Event, Role,
    ledger::{ModelCall, OnCpu},
    proto::{Fault, FileTotal, loss::Cause},
};

use crate::stacks::{Lookup, PendingStack};

#[derive(Debug, PartialEq)]
pub enum Output {
    /// A call or stage began. Its span follows as an event when it ends.
    Began {
        role: Role,
        tid: u32,
        time_ns: u64,
    },
    Event(Event),
    /// An event that is to get a stack.
    Stacked(Event, PendingStack),
    /// An event for the recording that the ledger must not count. It is estimated from samples,
    /// which miss short calls, or it includes more than the wait.
    RecordOnly(Event, Option<PendingStack>),
    /// An event that is to get its arguments from a lookup.
    LookedUp(Event, Lookup),
    /// A kernel, copy or collective as a device ran it.
    OnDevice(Event),
    /// A launch that the bridge saw. Its thread is numbered as in the job's pid namespace.
    Launch(Event),
    /// Why the bridge does not record for a collector. The reason is empty if it does again.
    BridgeFault {
        collector: &'static str,
        reason: String,
    },
    /// A span that is only for the ledger.
    LedgerOnly(Event),
    /// Something to add to the process's own ledger.
    Total {
        name: &'static str,
        amount: u64,
        time_ns: u64,
    },
    /// Something to add to the ledger of the rank that the process works for.
    RankTotal {
        name: &'static str,
        amount: u64,
        time_ns: u64,
    },
    File(FileTotal),
    Fault(Fault),
    /// The function that makes up a step has ended.
    Stepped {
        tid: u32,
        time_ns: u64,
    },
    ModelCalled(ModelCall),
    /// What a collector knows that it has not seen.
    Missed {
        collector: &'static str,
        cause: Cause,
        count: u64,
        during: Range<u64>,
    },
    /// From now on, the sequence numbers of collectives may differ from those of other ranks.
    EstimatesSequence,
    Ran(OnCpu),
    /// A thread has waited this long for a CPU that the daemon had.
    Displaced {
        tid: u32,
        ns: u64,
    },
    ThreadNamed {
        tid: u32,
        name: Arc<str>,
    },
}

impl Output {
    pub fn missed(collector: &'static str, cause: Cause, count: u64, during: Range<u64>) -> Self {
        Self::Missed { collector, cause, count, during }
    }

    #[cfg(test)]
    pub fn event(&self) -> Option<&Event> {
        match self {
            Self::Event(event)
            | Self::Stacked(event, _)
            | Self::RecordOnly(event, _)
            | Self::Launch(event)
            | Self::OnDevice(event) => Some(event),
            _ => None,
        }
    }
}
