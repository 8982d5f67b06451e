//! A heap for each process that a recording's events come from.

use std::{collections::BTreeMap, io, ops::Range};

use systrace_recording::{Event, Kind, NodeRecording, proto::Process};

use super::{Change, Grouping, Heap, Window};
use crate::sink::{Place, ProcessKey, Sink, process_key};

/// The heaps of all processes.
pub struct Heaps {
    steps: Option<Range<u64>>,
    grouping: Grouping,
    /// A process has a heap once it has allocated.
    pub by_process: BTreeMap<ProcessKey, Heap>,
}

impl Heaps {
    /// Growth and peaks are those of `steps`.
    pub fn new(steps: Option<Range<u64>>, grouping: Grouping) -> Self {
        Self { steps, grouping, by_process: BTreeMap::new() }
    }

    /// The heap of a process, which may be a new one.
    pub fn of(&mut self, node: &NodeRecording, process: &Process) -> &mut Heap {
        let window = || Window::of(node, process, |step| crate::is_among(step, &self.steps));
        self.by_process
            .entry(process_key(node, process))
            .or_insert_with(|| Heap::new(window(), self.grouping))
    }

    /// `None` if it is no allocation or free.
    pub fn add(&mut self, place: Place<'_>, event: &Event) -> Option<(&Heap, Change)> {
        matches!(event.kind, Kind::Alloc(_) | Kind::Free(_)).then_some(())?;
        let heap = self.of(place.node, place.process);
        let change = heap.add(event, place.step);
        Some((heap, change))
    }

    /// Takes in an event from outside the wanted steps.
    pub fn add_unwanted(&mut self, place: Place<'_>, event: &Event) {
        if let Kind::Alloc(_) | Kind::Free(_) = event.kind {
            self.of(place.node, place.process).add_unwanted(event);
        }
    }

    /// Each heap with its node and its process.
    pub fn all<'b>(
        &'b self,
        nodes: &'b [NodeRecording],
    ) -> impl Iterator<Item = (&'b NodeRecording, &'b Process, &'b Heap)> {
        let processes = nodes
            .iter()
            .flat_map(|node| node.processes.values().map(move |process| (node, process)));
        processes.filter_map(|(node, process)| {
            Some((node, process, self.by_process.get(&process_key(node, process))?))
        })
    }
}

impl Sink for Heaps {
    fn heaps(&mut self) -> Option<&mut Heaps> {
        Some(self)
    }

    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()> {
        self.add(place, event);
        Ok(())
    }
}
