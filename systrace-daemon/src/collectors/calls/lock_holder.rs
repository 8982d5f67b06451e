//! Which thread holds a lock that all of them share, such as the GIL.

use systrace_recording::{End, Event, arg};

use crate::collectors::Output;

#[derive(Default)]
pub struct LockHolder {
    current: Option<Event>,
}

impl LockHolder {
    /// A release that the compiler has inlined has no probe, so that hold ends when the next begins.
    pub fn acquire(&mut self, mut span: Event, time_ns: u64, out: &mut Vec<Output>) {
        // One function that acquires can call another.
        if self.current.as_ref().is_some_and(|current| current.tid == span.tid) {
            return;
        }
        self.current.iter_mut().for_each(|unreleased| unreleased.estimated = true);
        self.end(End::Returned, Some(time_ns), out);
        span.start_ns = time_ns;
        span.set(arg::HOLDS, span.name.clone());
        self.current = Some(span);
    }

    pub fn release(&mut self, tid: u32, time_ns: u64, out: &mut Vec<Output>) {
        if self.current.as_ref().is_some_and(|span| span.tid == tid) {
            self.end(End::Returned, Some(time_ns), out);
        }
    }

    pub fn end(&mut self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        out.extend(self.current.take().map(|span| Output::Event(span.ended(how, time_ns))));
    }

    pub fn in_flight(&self) -> Option<Event> {
        self.current.clone()
    }
}
