//! One pass over the events: the heaps, the resident memory and the failures.

use std::{collections::BTreeMap, io};

use systrace_analysis::heap::Pool;
use systrace_recording::{Event, Kind, RESIDENT_MEMORY, arg};

use super::{Failure, Resident, holders};
use crate::{
    feed::{Place, ProcessKey, Sink, process_key},
    heaps::Heaps,
    labels,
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

pub(super) struct Gatherer<'a> {
    pub heaps: Heaps<'a>,
    pub notes: BTreeMap<ProcessKey, Notes>,
    pub top: usize,
}

impl Sink for Gatherer<'_> {
    fn takes_other_steps(&self) -> bool {
        true
    }

    fn other_step(&mut self, place: Place<'_>, event: &Event) {
        self.heaps.add_unwanted(place, event);
    }

    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()> {
        let Place { job, process, step } = place;
        match event.kind {
            Kind::Counter { value, .. } if *event.name == *RESIDENT_MEMORY => {
                let is_inside = self.heaps.of(job, process).window.times.contains(&event.start_ns);
                let notes = self.notes.entry(process_key(job, process)).or_default();
                notes.weigh(event.start_ns, value as u64, is_inside);
            }
            Kind::Instant { size: Some(size) } => {
                let Some(pool) = Pool::of(event) else { return Ok(()) };
                let heap = self.heaps.of(job, process);
                let is_beside = |index: usize| heap.pools[index].pool.space == pool.space;
                let beside = (0..heap.pools.len())
                    .filter(|&index| is_beside(index))
                    .map(|index| &heap.pools[index]);
                let failure = Failure {
                    call: event.name.to_string(),
                    pool: pool.to_string(),
                    size,
                    status: event.arg(arg::STATUS).cloned(),
                    time_ns: job.unix_ns(event.start_ns),
                    step,
                    line: labels::culprit(event.stack.as_deref()),
                    stack: event.stack.clone(),
                    live_bytes: beside
                        .map(|usage| (usage.pool.to_string(), usage.live.bytes))
                        .collect(),
                    holders: holders(heap, self.top, |site| {
                        is_beside(site.pool).then_some(site.live)
                    }),
                };
                let notes = self.notes.entry(process_key(job, process)).or_default();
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
        let resident = self.resident.get_or_insert(Resident {
            bytes,
            peak_bytes: 0,
            growth_bytes: 0.0,
            ends: None,
        });
        (resident.bytes, resident.peak_bytes) = (bytes, resident.peak_bytes.max(bytes));
        if is_in_window {
            resident.ends.get_or_insert([(time_ns, bytes); 2])[1] = (time_ns, bytes);
        }
    }
}
