//! What the tracker is told, and what it tells.

use std::sync::Arc;

use systrace_recording::{
    Event, Kind, RESIDENT_MEMORY,
    proto::{CollectorStatus, Level, collector_status::State},
};

use super::{Activity, Identity, Outcome, Selection};
use crate::{
    catalog::{MEMORY, PAGING},
    clock,
    collectors::Functions,
    target::Target,
};

const LEVEL_RESOLUTION: u64 = 64 << 10;

/// From the recorder. Processes go by their ids.
pub enum Notice {
    /// The handle is missing if the process was gone too soon.
    Appeared {
        id: u32,
        parent: Option<u32>,
        target: Option<Arc<Target>>,
    },
    Execed(u32),
    Active(u32, Activity),
    ThreadStarted(u32),
    /// A watched code object at this address.
    CodeFreed(u32, u64),
    Exited(u32),
    /// From the switchboard.
    Selected(Selection),
    /// Likewise: it wants the outcomes of the collector with this number, once its probes are set.
    Ask(usize, Answer),
}

pub type Answer = Box<dyn FnOnce(Vec<Outcome>) + Send>;

/// To the recorder.
pub enum Finding {
    Identity {
        id: u32,
        name: String,
        identity: Identity,
    },
    Status(CollectorStatus),
    Functions(u32, Functions),
    /// A counter of the process that it names.
    Reading(Event),
    Level(Level),
    /// `/proc` shows that it has exited.
    Gone(u32),
}

/// Those of a process's counters that are wanted.
pub fn readings(id: u32, target: &Target, selection: &Selection) -> impl Iterator<Item = Event> {
    let resident = selection.is_on(MEMORY).then(|| target.resident_bytes()).flatten();
    let faults = selection.is_on(PAGING).then(|| target.faults()).flatten();
    let all = [
        (RESIDENT_MEMORY, "bytes", resident),
        ("minor faults", "count", faults.map(|[minor, _]| minor)),
        ("major faults", "count", faults.map(|[_, major]| major)),
    ];
    all.into_iter().filter_map(move |(name, unit, value)| {
        let kind = Kind::Counter { value: value? as f64, unit: unit.into() };
        Some(Event::new(id, 0, clock::now_ns(), name.into(), kind))
    })
}

/// Its resident memory, if that is no longer what it was `before`.
pub fn level(id: u32, target: &Target, selection: &Selection, before: &mut u64) -> Option<Level> {
    let bytes = selection.is_on(MEMORY).then(|| target.anonymous_bytes())??;
    (bytes.abs_diff(*before) >= LEVEL_RESOLUTION).then_some(())?;
    let has_risen = bytes > std::mem::replace(before, bytes);
    let room_bytes = has_risen.then(|| target.room_bytes()).flatten();
    let (time_ns, pool) = (clock::now_ns(), RESIDENT_MEMORY.into());
    Some(Level { process: id, time_ns, pool, bytes, room_bytes, tensors: false })
}

/// Process 0 stands for all.
pub fn status(
    process: u32,
    collector: &str,
    subject: &str,
    (state, reason): (State, String),
) -> CollectorStatus {
    let (collector, subject, state) = (collector.into(), subject.into(), state.into());
    CollectorStatus {
        process,
        collector,
        subject,
        state,
        reason,
        since_ns: clock::now_ns(),
        late: false,
    }
}
