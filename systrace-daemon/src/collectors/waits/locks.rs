//! Waits for locks, held back until their stacks show whether the threads were merely idle.

use std::collections::VecDeque;

use systrace_recording::{Event, Language, proto::loss::Cause};

use crate::{
    catalog::Catalog,
    collectors::{LOCKS, Output},
    stacks::PendingStack,
};

pub const SEMAPHORE: &str = "semaphore";
const MAX_UNJUDGED: usize = 4096;

#[derive(Default)]
pub struct Locks {
    unjudged: VecDeque<(Event, PendingStack)>,
}

impl Locks {
    pub fn add(
        &mut self,
        span: Event,
        stack: PendingStack,
        catalog: &Catalog,
        out: &mut Vec<Output>,
    ) {
        self.unjudged.push_back((span, stack));
        self.judge(catalog, false, out);
    }

    /// The end of the oldest that is held back.
    pub fn undecided_ns(&self) -> Option<u64> {
        self.unjudged.front().and_then(|(span, _)| span.end_ns())
    }

    /// With `is_last`, those that still have no stack are judged without.
    pub fn judge(&mut self, catalog: &Catalog, is_last: bool, out: &mut Vec<Output>) {
        loop {
            let is_due = is_last || self.unjudged.len() > MAX_UNJUDGED;
            let next = self
                .unjudged
                .pop_front_if(|(_, stack)| is_due || stack.is_void() || stack.frames().is_some());
            let Some((mut span, stack)) = next else { return };
            match is_contention(&span, &stack, catalog) {
                Some(false) => {}
                Some(true) => {
                    // In CPython, whatever waits on a semaphore is one of its own locks.
                    let mut frames = stack.frames().unwrap_or_default().iter();
                    if &*span.name == SEMAPHORE && frames.any(is_pythons_lock) {
                        span.name = "Python lock".into();
                    }
                    out.push(Output::Stacked(span, stack));
                }
                None => out.push(Output::Missed {
                    collector: LOCKS,
                    cause: Cause::WaitUnjudged,
                    count: 1,
                    during: span.start_ns..span.start_ns,
                }),
            }
        }
    }
}

fn is_pythons_lock(frame: &systrace_recording::Frame) -> bool {
    let name = frame.function.as_deref().unwrap_or_default();
    frame.lang == Language::Native
        && (name.starts_with("PyThread_acquire_lock") || name.starts_with("_PyMutex_Lock"))
}

/// `None` if only the stack that it lacks could tell.
pub fn is_contention(span: &Event, stack: &PendingStack, catalog: &Catalog) -> Option<bool> {
    match stack.frames() {
        Some(frames) => Some(!catalog.frame_patterns.is_parked(frames)),
        None => (&*span.name != SEMAPHORE).then_some(true),
    }
}
