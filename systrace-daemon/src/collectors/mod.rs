//! Collectors, each of which records one aspect of a job. [`TABLE`] describes them all.
//!
//! Most turn the kernel's events about one process into records with a [`Handler`], which owns no
//! file, thread or kernel handle. The rest have a [`CollectorThread`].

mod calls;
mod counters;
mod device;
mod forward;
mod ftrace;
mod gc;
mod incidents;
mod lasting;
mod network;
mod output;
mod paging;
mod python;
mod resources;
mod samples;
mod sched;
mod settings;
mod stage;
mod table;
pub mod telemetry;
mod thread;
mod waits;

pub use output::Output;
pub use settings::{CollectorSettings, setting_keys};
pub use table::*;
pub use thread::{CollectorThread, ThreadContext};

use systrace_common::{event::Kind, process::COUNTERS as MAX_COLLECTORS};
use systrace_recording::{End, Event, ledger::InFlight};

use self::{calls::Calls, forward::Forward, stage::Stages};
use crate::{
    catalog::Catalog,
    detail::Focus,
    kernel::KernelEvent,
    messages::Functions,
    python::Frames,
    stacks::{Lookup, PendingStack, Tick},
    target::ThreadState,
};

/// A collector's state for one process.
#[expect(unused_variables, reason = "the defaults do nothing")]
pub trait Handler: Send {
    /// Gets every kernel event of the process, and picks out its own kinds.
    fn handle(&mut self, event: &KernelEvent<'_>, context: &mut Context<'_>, out: &mut Vec<Output>);

    /// Gets what happens outside the ring.
    fn update(&mut self, update: &Update<'_>, catalog: &Catalog, out: &mut Vec<Output>) {}

    /// Ends all that is in flight, because the process exited or events were dropped.
    fn end_all(
        &mut self,
        how: End,
        time_ns: Option<u64>,
        catalog: &Catalog,
        out: &mut Vec<Output>,
    ) {
    }

    fn list_open(&self, catalog: &Catalog, open: &mut OpenSpans) {}
}

pub enum Update<'a> {
    /// These threads were found in `/proc`, so their past was not seen.
    Adopted { threads: &'a [ThreadState], time_ns: u64 },
    /// The scheduler's events of other threads will mostly be missing, until those are adopted.
    Focused(&'a Focus),
    /// The Python functions to time have changed.
    Functions(&'a Functions),
    /// The sampler has read the blocked threads.
    Tick(&'a Tick),
    /// The ends of what a collector has in flight will not be seen once it is off.
    Switched { collector: &'a str, is_on: bool },
    /// It is time to give out what is held back.
    Flush { now_ns: u64, is_last: bool },
}

#[derive(Default)]
pub struct OpenSpans {
    pub for_ledger: InFlight,
    /// Those that the ledger must not count, as with [`Output::RecordOnly`].
    pub estimates: Vec<Event>,
    /// The end of the oldest span that is held back and may yet count in the ledger.
    pub undecided_ns: Option<u64>,
}

impl OpenSpans {
    pub fn into_events(mut self) -> Vec<Event> {
        self.for_ledger.spans.append(&mut self.estimates);
        self.for_ledger.spans
    }
}

/// What a handler may consult about one event.
pub struct Context<'a> {
    pub catalog: &'a Catalog,
    /// The Python frames that came with a sample.
    pub python: Option<&'a Frames>,
    /// By collector, how long a call must take to be recorded.
    pub shortest_ns: &'a [u64; MAX_COLLECTORS],
    pub stacks: &'a mut dyn StackSource,
    /// Set while the recording is brief.
    pub focus: Option<&'a Focus>,
}

/// The way to the thread that resolves stacks.
pub trait StackSource {
    /// The stack that came with the event. It is only resolved if this is called.
    fn stack(&mut self) -> PendingStack;

    fn look_up(&mut self, lookup: Lookup) -> PendingStack;
}

/// What a handler is made from.
#[derive(Clone, Copy)]
pub struct Setup {
    pub process: u32,
    pub pid: u32,
    pub with_sched: bool,
    pub with_incidents: bool,
    pub sample_period_ns: u64,
}

/// All the collectors of one process.
pub struct Collectors {
    /// It serves every collector that has probes in the catalog.
    calls: Calls,
    handlers: Vec<Box<dyn Handler>>,
    forward: Forward,
    stages: Stages,
}

impl Collectors {
    pub fn new(setup: Setup) -> Self {
        Self {
            calls: Calls::new(setup.process),
            handlers: TABLE.iter().filter_map(|row| row.handler).map(|new| new(setup)).collect(),
            forward: Forward::new(setup.process),
            stages: Stages::default(),
        }
    }

    pub fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let first = out.len();
        self.each().for_each(|handler| handler.handle(event, context, out));
        self.stages.label(&mut out[first..]);
        let inferred = self.forward.infer(&out[first..], self.calls.in_flight());
        out.extend(inferred.map(Output::Event));
        if event.header.kind == Kind::THREAD_EXIT {
            self.forward.thread_exited(event.header.tid);
            self.stages.thread_exited(event.header.tid);
        } else if event.header.kind == Kind::EXEC {
            self.forget_stages();
        }
    }

    pub fn update(&mut self, update: &Update<'_>, catalog: &Catalog, out: &mut Vec<Output>) {
        let first = out.len();
        self.each().for_each(|handler| handler.update(update, catalog, out));
        self.stages.label(&mut out[first..]);
    }

    pub fn end_all(
        &mut self,
        how: End,
        time_ns: Option<u64>,
        catalog: &Catalog,
        out: &mut Vec<Output>,
    ) {
        self.each().for_each(|handler| handler.end_all(how, time_ns, catalog, out));
        self.forget_stages();
    }

    pub fn open_spans(&self, catalog: &Catalog) -> OpenSpans {
        let mut open = OpenSpans::default();
        open.for_ledger.spans.extend(self.calls.in_flight());
        self.handlers.iter().for_each(|handler| handler.list_open(catalog, &mut open));
        open
    }

    fn each(&mut self) -> impl Iterator<Item = &mut dyn Handler> {
        let calls: &mut dyn Handler = &mut self.calls;
        [calls].into_iter().chain(self.handlers.iter_mut().map(|it| &mut **it as &mut dyn Handler))
    }

    pub fn forget_stages(&mut self) {
        self.forward.forget();
        self.stages.forget();
    }
}

#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
