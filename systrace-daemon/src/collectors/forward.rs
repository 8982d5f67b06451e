//! The forward pass of a model that no wrapper marks.
//!
//! It is taken to be all that the thread did between its last stage and a backward pass, so it
//! is marked as an estimate.

use std::collections::HashMap;

use systrace_recording::{End, Event, Role};

use super::Output;

pub struct Forward {
    process: u32,
    /// The job marks its own forward passes, so none is inferred.
    is_marked: bool,
    /// By thread, when its last stage ended.
    free_since_ns: HashMap<u32, u64>,
}

impl Forward {
    pub fn new(process: u32) -> Self {
        Self { process, is_marked: false, free_since_ns: HashMap::new() }
    }

    /// Watches what one event made of the calls, and returns the pass that it reveals.
    pub fn infer(
        &mut self,
        outputs: &[Output],
        in_flight: impl Iterator<Item = Event>,
    ) -> Option<Event> {
        let mut backward = None;
        for output in outputs {
            match *output {
                Output::Began { role: Role::Forward, .. } => self.is_marked = true,
                Output::Began { role: Role::Backward, tid, time_ns } => {
                    backward = Some((tid, time_ns))
                }
                Output::Event(ref span) | Output::Stacked(ref span, _) => self.ended(span),
                _ => {}
            }
        }
        let (tid, end_ns) = backward.filter(|_| !self.is_marked)?;
        let mut start_ns = self.free_since_ns.remove(&tid)?;
        for span in in_flight.filter(|span| span.start_ns < end_ns) {
            match span.role() {
                // Activation checkpointing runs backward passes inside a backward pass.
                Some(Role::Backward) => return None,
                // The pass lies inside whatever encloses the backward.
                Some(Role::Range | Role::Optimizer) if span.tid == tid => {
                    start_ns = start_ns.max(span.start_ns + 1)
                }
                _ => {}
            }
        }
        let span = Event::open_span(self.process, tid, start_ns, "forward".into(), Role::Forward);
        Some(Event { estimated: true, ..span.ended(End::Returned, Some(end_ns)) })
    }

    pub fn thread_exited(&mut self, tid: u32) {
        self.free_since_ns.remove(&tid);
    }

    pub fn forget(&mut self) {
        (self.is_marked, self.free_since_ns) = Default::default();
    }

    fn ended(&mut self, span: &Event) {
        let Some(end_ns) = span.end_ns() else { return };
        let encloses_last_stage =
            || self.free_since_ns.get(&span.tid).is_some_and(|&since_ns| span.start_ns < since_ns);
        match span.role() {
            Some(Role::Data | Role::Backward | Role::Optimizer) => {}
            Some(Role::Range) if encloses_last_stage() => {}
            _ => return,
        }
        self.free_since_ns.insert(span.tid, end_ns);
    }
}
