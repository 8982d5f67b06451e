//! Collectors turn the kernel's events about one process into records.
//!
//! They own no file, thread or kernel handle: events go in, and [`Output`]s come out.

mod calls;
mod forward;
mod sched;

use std::sync::Arc;

use systrace_timeline::{
    End, Event, Role, Stack,
    ledger::{InFlight, OnCpu},
};

use self::{calls::Calls, forward::Forward, sched::Sched};
use crate::{
    catalog::Catalog,
    kernel::{KernelEvent, Payload},
    target::ThreadState,
};

#[derive(Debug, PartialEq)]
pub enum Output {
    /// A call or stage began. Its span follows as an event when it ends.
    Began {
        role: Role,
        tid: u32,
        time_ns: u64,
    },
    Event(Event),
    Ran(OnCpu),
    ThreadNamed {
        tid: u32,
        name: Arc<str>,
    },
}

/// What collectors may consult.
pub struct Context<'a> {
    pub catalog: &'a Catalog,
    /// Symbolises a return address.
    pub caller: &'a mut dyn FnMut(u64) -> Stack,
}

/// All the collectors of one process.
pub struct Collectors {
    calls: Calls,
    forward: Forward,
    sched: Option<Sched>,
}

impl Collectors {
    pub fn new(process: u32, with_sched: bool) -> Self {
        Self {
            calls: Calls::new(process),
            forward: Forward::new(process),
            sched: with_sched.then(|| Sched::new(process)),
        }
    }

    /// Takes in threads whose past was not seen.
    pub fn adopt(&mut self, threads: Vec<ThreadState>, time_ns: u64, out: &mut Vec<Output>) {
        for thread in threads {
            if let Some(sched) = &mut self.sched {
                sched.assume(&thread, time_ns);
            }
            out.push(Output::ThreadNamed { tid: thread.tid, name: thread.name.into() });
        }
    }

    pub fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let (tid, time_ns) = (event.header.tid, event.header.time_ns);
        let first = out.len();
        match event.payload {
            Payload::Enter { call, text } => self.calls.enter(&call, text, context, out),
            Payload::Return { call } => self.calls.leave(&call, context.catalog, out),
            Payload::ThreadExit => {
                self.calls.thread_exited(tid, time_ns, out);
                self.forward.thread_exited(tid);
            }
            Payload::Exec => self.end_calls(End::Exited, Some(time_ns), out),
            _ => {}
        }
        if out.len() > first {
            let inferred = self.forward.infer(&out[first..], self.calls.in_flight());
            out.extend(inferred.map(Output::Event));
        }
        if let Some(sched) = &mut self.sched {
            sched.handle(event, out);
        }
    }

    /// Ends all that is in flight, because the process exited or events were dropped.
    pub fn end_all(&mut self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        self.end_calls(how, time_ns, out);
        if let Some(sched) = &mut self.sched {
            sched.end_all(how, time_ns, out);
        }
    }

    pub fn in_flight(&self) -> InFlight {
        let mut in_flight = self.sched.as_ref().map(Sched::in_flight).unwrap_or_default();
        in_flight.spans.extend(self.calls.in_flight().cloned());
        in_flight
    }

    fn end_calls(&mut self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        self.calls.end_all(how, time_ns, out);
        self.forward.forget();
    }
}

#[cfg(test)]
mod tests;
