//! The `python` collector: spans for the calls of listed functions.
//!
//! Writes to a watched code object's count give exact edges, and samples estimate the rest. A
//! rise may be any new reference, so it is only a candidate until a fall shows a frame that has
//! ended in the same slot. What is not proven so is marked as an estimate, or left out.

mod sampled;
mod watched;

use std::{collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, HashSet};
use systrace_common::{event::Kind, python::RawFrame};
use systrace_recording::{End, Event, Role, arg, ledger::ModelCall};

use super::{Context, Handler, OpenSpans, Output, Setup, Update};
use crate::{
    catalog::Catalog,
    kernel::KernelEvent,
    messages::{Ending, Function, Functions},
    stacks::PendingStack,
};

/// Bounds a recursion, and references that are never dropped.
const MAX_CALLS_PER_THREAD: usize = 4096;
const IDLE_NS: u64 = 30_000_000_000;
/// From 3.11, a caller may step over a call's inline caches while the callee runs.
const MAX_CACHE_BYTES: u32 = 20;

struct Call {
    code: u64,
    /// See [`Reference::slot`](systrace_common::watch::Reference::slot).
    slot: u64,
    caller: RawFrame,
    span: Event,
    stack: PendingStack,
    origin: Origin,
    /// It is known to be a call, and has its number.
    is_proven: bool,
    /// When it was last known to run.
    seen_ns: u64,
    /// When it seems to have ended, by the last sample.
    suspected_end_ns: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Sample,
    Write {
        /// The native instruction.
        writer: u64,
        /// It could as well be the reference that a frame object takes over as a call ends.
        may_be_an_end: bool,
    },
}

#[derive(Default)]
struct Thread {
    /// In the order of their starts.
    calls: Vec<Call>,
    /// The time of the last write or sample.
    seen_ns: u64,
    /// Where the last call ended.
    free_slot: u64,
}

pub struct PythonCalls {
    threads: BTreeMap<u32, Thread>,
    shared: Shared,
}

/// The state that all threads of a process share.
#[derive(Default)]
struct Shared {
    process: u32,
    period_ns: u64,
    functions: Functions,
    numbers: HashMap<Arc<str>, i64>,
    /// Native instructions that have been seen to begin a call.
    call_writers: HashSet<u64>,
}

pub fn handler(setup: Setup) -> Box<dyn Handler> {
    Box::new(PythonCalls::new(setup.process, setup.sample_period_ns))
}

impl Handler for PythonCalls {
    fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let (tid, time_ns) = (event.header.tid, event.header.time_ns);
        match event.header.kind {
            Kind::SAMPLE if let Some(frames) = context.python => {
                self.sample(tid, time_ns, frames, &context.stacks.stack(), out);
            }
            Kind::CODE_TAKEN | Kind::CODE_DROPPED | Kind::CODE_JUMPED | Kind::CODE_FREED
                if let Some(change) = event.read() =>
            {
                self.count_changed(change, || context.stacks.stack(), out)
            }
            Kind::THREAD_EXIT => self.thread_exited(tid, time_ns, out),
            Kind::EXEC => self.end_all(End::Exited, Some(time_ns), context.catalog, out),
            _ => {}
        }
    }

    fn update(&mut self, update: &Update<'_>, _: &Catalog, out: &mut Vec<Output>) {
        match *update {
            Update::Functions(functions) => self.define(functions.clone(), out),
            Update::Tick(tick) => {
                for wait in tick.current_waits() {
                    if let Some(frames) = &wait.python {
                        self.sample(wait.tid, tick.time_ns, frames, &wait.stack, out);
                    }
                }
            }
            Update::Flush { now_ns, .. } => {
                self.threads.retain(|_, it| !it.calls.is_empty() || it.seen_ns + IDLE_NS > now_ns)
            }
            _ => {}
        }
    }

    fn end_all(&mut self, how: End, time_ns: Option<u64>, _: &Catalog, out: &mut Vec<Output>) {
        self.end_where(|_| true, how, time_ns, out);
        self.threads.clear();
    }

    fn list_open(&self, _: &Catalog, open: &mut OpenSpans) {
        open.for_ledger.spans.extend(self.in_flight(false));
        open.estimates.extend(self.in_flight(true));
    }
}

impl PythonCalls {
    pub fn new(process: u32, period_ns: u64) -> Self {
        Self {
            threads: BTreeMap::new(),
            shared: Shared { process, period_ns, ..Shared::default() },
        }
    }

    /// Calls of a function that is no longer seen as it was are given up.
    pub fn define(&mut self, functions: Functions, out: &mut Vec<Output>) {
        let before = std::mem::replace(&mut self.shared.functions, functions.clone()).by_code;
        let has_changed = |call: &Call| before.get(&call.code) != functions.by_code.get(&call.code);
        self.end_where(has_changed, End::Lost, None, out);
    }

    pub fn thread_exited(&mut self, tid: u32, time_ns: u64, out: &mut Vec<Output>) {
        self.end_where(|call| call.span.tid == tid, End::Exited, Some(time_ns), out);
        // A tick that found the thread may still be on its way.
        self.threads.insert(tid, Thread { seen_ns: time_ns, ..Thread::default() });
    }

    /// The calls under way whose start was seen, or else those that samples have found.
    pub fn in_flight(&self, are_sampled: bool) -> impl Iterator<Item = Event> {
        let calls = self.threads.values().flat_map(|thread| &thread.calls);
        calls
            .filter(move |call| call.is_proven && (call.origin == Origin::Sample) == are_sampled)
            .map(|call| call.stack.attach_if_ready(call.span.clone()))
    }

    fn end_where(
        &mut self,
        is_over: impl Fn(&Call) -> bool,
        how: End,
        time_ns: Option<u64>,
        out: &mut Vec<Output>,
    ) {
        for thread in self.threads.values_mut() {
            let over: Vec<_> = thread.calls.extract_if(.., |call| is_over(call)).collect();
            out.extend(over.into_iter().rev().filter_map(|call| call.ended(how, time_ns)));
        }
    }
}

impl Thread {
    fn push(&mut self, call: Call, out: &mut Vec<Output>) {
        if self.calls.len() >= MAX_CALLS_PER_THREAD {
            let oldest = self.calls.iter().position(|call| !call.is_proven).unwrap_or(0);
            out.extend(self.calls.remove(oldest).ended(End::Lost, None));
        }
        self.calls.push(call);
    }

    /// Ends the calls that are shown to be over, though their ends were not seen.
    fn end_unseen(
        &mut self,
        shared: &Shared,
        is_over: impl Fn(&Call) -> bool,
        time_ns: u64,
        out: &mut Vec<Output>,
    ) {
        while let Some(index) = self.calls.iter().rposition(&is_over) {
            let mut call = self.calls.remove(index);
            call.span.estimated = true;
            // Up to 3.11, the frame of a call that raises lives on in the traceback.
            let how = if call.origin == Origin::Sample { End::Returned } else { End::Lost };
            let end_ns = call.suspected_end_ns.unwrap_or(time_ns).max(call.seen_ns);
            self.finish(shared, call, how, end_ns, out);
        }
    }

    fn finish(&self, shared: &Shared, call: Call, how: End, time_ns: u64, out: &mut Vec<Output>) {
        let is_outermost =
            call.is_proven && !self.calls.iter().any(|it| it.is_proven && it.code == call.code);
        let ending = shared
            .functions
            .by_code
            .get(&call.code)
            .and_then(|it| it.ends)
            .filter(|_| is_outermost);
        let (tid, times) = (call.span.tid, call.span.start_ns..time_ns);
        out.extend(ending.and_then(|ending| match ending {
            Ending::Step => Some(Output::Stepped { tid, time_ns }),
            _ if call.origin == Origin::Sample => None,
            _ => Some(Output::ModelCalled(ModelCall {
                tid,
                times,
                begins_its_row: ending == Ending::WholeIteration,
            })),
        }));
        out.extend(call.ended(how, Some(time_ns)));
    }
}

impl Shared {
    fn span(&self, function: &Function, tid: u32, start_ns: u64) -> Event {
        Event::open_span(self.process, tid, start_ns, function.name.clone(), function.role)
    }

    fn prove(&mut self, call: &mut Call, out: &mut Vec<Output>) {
        if std::mem::replace(&mut call.is_proven, true) {
            return;
        }
        let number = self.numbers.entry(call.span.name.clone()).or_default();
        *number += 1;
        call.span.set(arg::CALL, *number);
        if let (Origin::Write { .. }, Some(role)) = (call.origin, call.span.role()) {
            // Inference says nothing of how the job marks the passes that train.
            let ending = self.functions.by_code.get(&call.code).and_then(|it| it.ends);
            let role =
                if ending.is_some_and(|it| it != Ending::Step) { Role::Python } else { role };
            out.push(Output::Began { role, tid: call.span.tid, time_ns: call.span.start_ns });
        }
    }

    /// Whether `frame` is the caller of `call`, still at that very call.
    fn is_calling(&self, frame: &RawFrame, call: &Call) -> bool {
        let reach = if self.functions.minor >= 11 { MAX_CACHE_BYTES } else { 0 };
        (frame.address, frame.code) == (call.caller.address, call.caller.code)
            && frame.instruction.wrapping_sub(call.caller.instruction) as u32 <= reach
    }
}

impl Call {
    fn ended(self, how: End, time_ns: Option<u64>) -> Option<Output> {
        let span = self.span.ended(how, time_ns);
        self.is_proven.then(|| match self.origin {
            Origin::Sample => Output::RecordOnly(span, Some(self.stack)),
            Origin::Write { .. } => Output::Stacked(span, self.stack),
        })
    }
}

#[cfg(test)]
mod tests;
