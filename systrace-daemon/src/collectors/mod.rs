//! Collectors turn the kernel's events about one process into records.
//!
//! They own no file, thread or kernel handle: events go in, and [`Output`]s come out.

mod calls;
mod device;
mod forward;
mod gc;
mod python;
mod samples;
mod sched;
mod stage;
mod waits;

use std::{ops::Range, sync::Arc};

pub use python::{Function, Functions};
use systrace_common::process::COUNTERS;
use systrace_recording::{
    End, Event, Role,
    ledger::{InFlight, OnCpu},
    proto::{FileTotal, loss::Cause},
};

use self::{
    calls::Calls, device::Device, forward::Forward, gc::Gc, python::PythonCalls, samples::Samples,
    sched::Sched, stage::Stages, waits::Waits,
};
use crate::{
    catalog::{Catalog, GC, IO_CALLS, PAGING, SCHED},
    kernel::{KernelEvent, Payload},
    python::Frames,
    stacks::{Question, Tick, Ticket},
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
    /// An event that is to get a stack.
    Stacked(Event, Ticket),
    /// One that the ledger must not go by: it is from samples, which miss short calls, or it has
    /// more in it than a wait.
    Aside(Event, Option<Ticket>),
    /// A kernel, copy or collective as a device ran it.
    OnDevice(Event),
    /// Why the bridge does not record. Empty if it does again.
    Hindered(String),
    /// A span that is only for the ledger.
    Claim(Event),
    /// Something to add to the process's own ledger.
    Total {
        name: &'static str,
        amount: u64,
        time_ns: u64,
    },
    /// Likewise, to that of the rank that it works for.
    RankTotal {
        name: &'static str,
        amount: u64,
        time_ns: u64,
    },
    File(FileTotal),
    /// The function that makes up a step has ended.
    Stepped {
        tid: u32,
        time_ns: u64,
    },
    /// What a collector knows that it has not seen.
    Missed {
        collector: &'static str,
        cause: Cause,
        count: u64,
        during: Range<u64>,
    },
    /// From now on, collectives may have numbers that are this process's own.
    EstimatesSequence,
    Ran(OnCpu),
    ThreadNamed {
        tid: u32,
        name: Arc<str>,
    },
}

#[cfg(test)]
impl Output {
    pub fn event(&self) -> Option<&Event> {
        match self {
            Self::Event(event)
            | Self::Stacked(event, _)
            | Self::Aside(event, _)
            | Self::OnDevice(event) => Some(event),
            _ => None,
        }
    }
}

/// What collectors may consult.
pub struct Context<'a> {
    pub catalog: &'a Catalog,
    /// The Python frames that came with the event.
    pub python: Option<&'a Frames>,
    /// Has the event's stack resolved.
    pub stack: &'a mut dyn FnMut() -> Ticket,
    pub ask: &'a mut dyn FnMut(Question) -> Ticket,
    /// By collector, how long a call must take to be recorded.
    pub shortest_ns: &'a [u64; COUNTERS],
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub with_sched: bool,
    pub sample_period_ns: u64,
}

/// All the collectors of one process.
pub struct Collectors {
    calls: Calls,
    device: Device,
    forward: Forward,
    gc: Gc,
    python: PythonCalls,
    samples: Samples,
    sched: Option<Sched>,
    stages: Stages,
    waits: Waits,
    process: u32,
}

impl Collectors {
    pub fn new(process: u32, pid: u32, settings: Settings) -> Self {
        Self {
            calls: Calls::new(process),
            device: Device::new(process),
            forward: Forward::new(process),
            gc: Gc::new(process),
            python: PythonCalls::new(process, settings.sample_period_ns),
            samples: Samples::new(process, settings.sample_period_ns),
            sched: settings.with_sched.then(|| Sched::new(process)),
            stages: Stages::default(),
            waits: Waits::new(process, pid),
            process,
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

    pub fn define(&mut self, functions: Functions, out: &mut Vec<Output>) {
        let first = out.len();
        self.python.define(functions, out);
        self.stages.label(&mut out[first..]);
    }

    pub fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let (tid, time_ns) = (event.header.tid, event.header.time_ns);
        if let Payload::Activity(activity) = event.payload {
            return self.device.handle(activity, out);
        }
        self.waits.handle(event, self.sched.as_ref(), context, out);
        let first = out.len();
        match event.payload {
            Payload::Enter { call, text } => self.calls.enter(call, text, context, out),
            Payload::Return { call } => self.calls.leave(call, context, out),
            Payload::Sample => {
                let stack = (context.stack)();
                if let Some(frames) = context.python {
                    self.python.sample(tid, time_ns, frames, &stack, out);
                }
                out.push(self.samples.running(tid, time_ns, stack));
            }
            Payload::Count(change) => self.python.count_changed(change, &mut context.stack, out),
            Payload::Gc { is_begin: true, collection } => {
                self.gc.begin(collection, &mut context.stack, out)
            }
            Payload::Gc { is_begin: false, collection } => self.gc.end(collection, out),
            Payload::ThreadExit => {
                self.calls.thread_exited(tid, time_ns, out);
                self.python.thread_exited(tid, time_ns, out);
                self.forward.thread_exited(tid);
                self.stages.thread_exited(tid);
            }
            Payload::Exec => {
                self.calls.execed(tid, time_ns, out);
                self.end_calls(End::Exited, Some(time_ns), out);
            }
            // The thread that these name need not be running.
            Payload::ThreadStart
            | Payload::Stall(_)
            | Payload::FileStall(_)
            | Payload::Holder(_) => return,
            _ => {}
        }
        if out.len() > first {
            self.stages.label(&mut out[first..]);
            let inferred = self.forward.infer(&out[first..], self.calls.in_flight());
            out.extend(inferred.map(Output::Event));
        }
        if let Some(sched) = &mut self.sched {
            sched.handle(event, context, out);
        }
    }

    pub fn tick(&mut self, tick: &Tick, out: &mut Vec<Output>) {
        let first = out.len();
        for (wait, is_current) in &tick.waits {
            if let Some(frames) = wait.python.as_ref().filter(|_| *is_current) {
                self.python.sample(wait.tid, tick.time_ns, frames, &wait.stack, out);
            }
        }
        self.stages.label(&mut out[first..]);
        self.samples.tick(tick, out);
    }

    /// Gives out what is held back only to save space.
    pub fn flush(&mut self, now_ns: u64, is_last: bool, catalog: &Catalog, out: &mut Vec<Output>) {
        self.waits.flush(if is_last { u64::MAX } else { now_ns }, catalog, out);
        self.python.forget_idle_threads(now_ns);
        self.samples.notice_lapse(now_ns, out);
        self.samples.flush(out);
    }

    /// Ends all that is in flight, because the process exited or events were dropped.
    pub fn end_all(
        &mut self,
        how: End,
        time_ns: Option<u64>,
        catalog: &Catalog,
        out: &mut Vec<Output>,
    ) {
        self.end_calls(how, time_ns, out);
        self.waits.end_all(how, time_ns, catalog, out);
        self.samples.flush(out);
        if let Some(sched) = &mut self.sched {
            sched.end_all(how, time_ns, out);
        }
    }

    /// The end of the oldest span that may yet prove to be one for the ledger.
    pub fn undecided_ns(&self) -> Option<u64> {
        self.waits.undecided_ns()
    }

    pub fn start_sched(&mut self) {
        self.sched.get_or_insert_with(|| Sched::new(self.process));
    }

    /// Ends what the collector with that number has in flight, as its ends will not be seen.
    pub fn turn_off(&mut self, number: usize, catalog: &Catalog, out: &mut Vec<Output>) {
        let name = &*catalog.collectors[number];
        self.calls.turn_off(number, catalog, out);
        match name {
            SCHED => {
                self.waits.end_all(End::Lost, None, catalog, out);
                self.sched
                    .take()
                    .into_iter()
                    .for_each(|mut sched| sched.end_all(End::Lost, None, out));
            }
            GC => self.gc.end_all(End::Lost, None, out),
            PAGING => self.waits.end_housekeeping(End::Lost, None, out),
            IO_CALLS => self.waits.end_file_calls(End::Lost, None, out),
            _ => {}
        }
    }

    pub fn in_flight(&self, catalog: &Catalog) -> InFlight {
        let mut in_flight = self.sched.as_ref().map(Sched::in_flight).unwrap_or_default();
        in_flight.spans.extend(self.calls.in_flight());
        in_flight.spans.extend(self.gc.in_flight());
        in_flight.spans.extend(self.waits.in_flight(catalog));
        in_flight.spans.extend(self.python.in_flight(false));
        in_flight
    }

    /// See [`Output::Aside`].
    pub fn estimates_in_flight(&self) -> impl Iterator<Item = Event> {
        self.python.in_flight(true)
    }

    fn end_calls(&mut self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        self.calls.end_all(how, time_ns, out);
        self.gc.end_all(how, time_ns, out);
        self.python.end_all(how, time_ns, out);
        self.forward.forget();
        self.stages.forget();
    }
}

#[cfg(test)]
mod tests;
