//! Waits for locks, held back until their stacks show whether the threads were merely idle.
//!
//! In a stripped Python the frames cannot show that a lock is Python's, so it keeps the name
//! `semaphore`. If such a build has its `_queue` module built in, `SimpleQueue.get` looks like a
//! lock.

use std::collections::VecDeque;

use systrace_recording::{Event, Language, proto::loss::Cause};

use crate::{
    catalog::Catalog,
    collectors::{LOCKS, Output},
    stacks::PendingStack,
};

pub const SEMAPHORE: &str = "semaphore";
const MAX_UNCLASSIFIED: usize = 4096;

#[derive(Default)]
pub struct Locks {
    unclassified: VecDeque<(Event, PendingStack)>,
}

impl Locks {
    pub fn add(
        &mut self,
        span: Event,
        stack: PendingStack,
        catalog: &Catalog,
        out: &mut Vec<Output>,
    ) {
        self.unclassified.push_back((span, stack));
        self.classify(catalog, false, out);
    }

    /// The end of the oldest wait that is held back.
    pub fn undecided_ns(&self) -> Option<u64> {
        self.unclassified.front().and_then(|(span, _)| span.end_ns())
    }

    /// With `is_last`, those that still have no stack are classified without.
    pub fn classify(&mut self, catalog: &Catalog, is_last: bool, out: &mut Vec<Output>) {
        loop {
            let is_due = is_last || self.unclassified.len() > MAX_UNCLASSIFIED;
            let next = self.unclassified.pop_front_if(|(_, stack)| {
                is_due || stack.is_shed_or_missed() || stack.frames().is_some()
            });
            let Some((mut span, stack)) = next else { return };
            let at_ns = span.start_ns;
            match is_contention(&span, &stack, catalog) {
                Some(false) => {}
                Some(true) => {
                    // In CPython, whatever waits on a semaphore is one of its own locks.
                    let mut frames = stack.frames().into_iter().flat_map(|it| it.iter());
                    if &*span.name == SEMAPHORE && frames.any(is_pythons_lock) {
                        span.name = "Python lock".into();
                    }
                    out.push(Output::Stacked(span, stack));
                }
                None => out.push(Output::missed(LOCKS, Cause::WaitUnjudged, 1, at_ns..at_ns)),
            }
        }
    }
}

fn is_pythons_lock(frame: &systrace_recording::Frame) -> bool {
    let name = frame.function.as_deref().unwrap_or_default();
    frame.lang == Language::Native
        && (name.starts_with("PyThread_acquire_lock") || name.starts_with("_PyMutex_Lock"))
}

/// Returns `None` if that depends on a stack which the wait lacks.
pub fn is_contention(span: &Event, stack: &PendingStack, catalog: &Catalog) -> Option<bool> {
    match stack.frames() {
        Some(frames) => Some(!catalog.frame_patterns.is_parked(frames)),
        None => (&*span.name != SEMAPHORE).then_some(true),
    }
}
