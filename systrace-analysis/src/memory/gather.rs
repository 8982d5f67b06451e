//! One pass over the events: the heaps, the resident memory and the failures.

use std::{collections::BTreeMap, io, ops::Range};

use systrace_recording::{Event, Kind, RESIDENT_MEMORY, arg};

use super::{Failure, Resident, holders};
use crate::{
    heap::{Grouping, Heaps, Pool},
    labels,
    sink::{Place, ProcessKey, Sink, process_key},
};

/// The first failure is kept, and the last few.
const MAX_FAILURES: usize = 3;

/// What is gathered of a process beside its heap.
#[derive(Default)]
pub(super) struct Notes {
    pub resident: Option<Resident>,
    pub failed_allocations: u64,
    pub failures: Vec<Failure>,
}

pub struct MemorySink {
    pub(super) heaps: Heaps,
    pub(super) notes: BTreeMap<ProcessKey, Notes>,
    pub(super) top: usize,
}

impl MemorySink {
    /// Lists are cut to their `top` entries.
    pub fn new(steps: Option<Range<u64>>, top: usize) -> Self {
        Self { heaps: Heaps::new(steps, Grouping::Lines), notes: BTreeMap::new(), top }
    }
}

impl Sink for MemorySink {
    fn heaps(&mut self) -> Option<&mut Heaps> {
        Some(&mut self.heaps)
    }

    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()> {
        let Place { node, process, step } = place;
        match event.kind {
            Kind::Counter { value, .. } if *event.name == *RESIDENT_MEMORY => {
                let is_inside = self.heaps.of(node, process).window.times.contains(&event.start_ns);
                let notes = self.notes.entry(process_key(node, process)).or_default();
                notes.weigh(event.start_ns, value as u64, is_inside);
            }
            Kind::Instant { size: Some(size) } => {
                let Some(pool) = Pool::of(event) else { return Ok(()) };
                let heap = self.heaps.of(node, process);
                let is_beside = |index: usize| heap.pools[index].pool.space == pool.space;
                let beside = heap.pools.iter().filter(|it| it.pool.space == pool.space);
                let failure = Failure {
                    call: event.name.to_string(),
                    pool: pool.to_string(),
                    size,
                    status: event.arg(arg::STATUS).cloned(),
                    time_ns: node.unix_ns(event.start_ns),
                    step,
                    line: labels::culprit(event.stack.as_deref()),
                    stack: event.stack.clone(),
                    live_bytes: beside.map(|it| (it.pool.to_string(), it.live.bytes)).collect(),
                    holders: holders(heap, self.top, |it| is_beside(it.pool).then_some(it.live)),
                };
                let notes = self.notes.entry(process_key(node, process)).or_default();
                notes.failed_allocations += 1;
                notes.failures.push(failure);
                if notes.failures.len() > MAX_FAILURES {
                    notes.failures.remove(1);
                }
            }
            _ => drop(self.heaps.add(place, event)),
        }
        Ok(())
    }
}

impl Notes {
    fn weigh(&mut self, time_ns: u64, bytes: u64, is_in_window: bool) {
        let resident = self.resident.get_or_insert_default();
        (resident.bytes, resident.peak_bytes) = (bytes, resident.peak_bytes.max(bytes));
        if is_in_window {
            resident.ends.get_or_insert([(time_ns, bytes); 2])[1] = (time_ns, bytes);
        }
    }
}
