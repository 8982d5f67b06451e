//! A heap for each process that a recording's events come from.

use std::collections::BTreeMap;

use systrace_analysis::heap::{Change, Grouping, Heap, Window};
use systrace_recording::{Event, Job, Kind, proto::Process};

use crate::{
    feed::{Place, ProcessKey, process_key},
    filter::Filter,
};

pub const NO_ALLOCATIONS: &str = "there are no such allocations. A job whose pools have stopped \
    growing makes none: record with --enable tensors to see each tensor";

pub struct Heaps<'a> {
    filter: &'a Filter,
    grouping: Grouping,
    pub by_process: BTreeMap<ProcessKey, Heap>,
}

impl<'a> Heaps<'a> {
    pub fn new(filter: &'a Filter, grouping: Grouping) -> Self {
        Self { filter, grouping, by_process: BTreeMap::new() }
    }

    pub fn of(&mut self, job: &Job, process: &Process) -> &mut Heap {
        let window = || Window::of(job, process, |step| self.filter.has_step(step));
        self.by_process
            .entry(process_key(job, process))
            .or_insert_with(|| Heap::new(window(), self.grouping))
    }

    /// `None` if it is no allocation or free.
    pub fn add(&mut self, place: Place<'_>, event: &Event) -> Option<(&Heap, Change)> {
        matches!(event.kind, Kind::Alloc(_) | Kind::Free(_)).then_some(())?;
        let heap = self.of(place.job, place.process);
        let change = heap.add(event, place.step);
        Some((heap, change))
    }

    pub fn add_unwanted(&mut self, place: Place<'_>, event: &Event) {
        if let Kind::Alloc(_) | Kind::Free(_) = event.kind {
            self.of(place.job, place.process).add_unwanted(event);
        }
    }

    /// Each with its job and its process.
    pub fn all<'b>(
        &'b self,
        jobs: &'b [Job],
    ) -> impl Iterator<Item = (&'b Job, &'b Process, &'b Heap)> {
        let processes =
            jobs.iter().flat_map(|job| job.processes.values().map(move |process| (job, process)));
        processes.filter_map(|(job, process)| {
            Some((job, process, self.by_process.get(&process_key(job, process))?))
        })
    }
}
