//! Pairs the entries of the generic call probe with their returns, and makes of them what the
//! catalog says. This serves `stages`, `collectives`, `sync`, `memory`, `tensors` and `api` alike.

mod collectives;
mod frame;
mod kernels;
mod lock_holder;
mod memory;
mod queue;
mod ranges;

use std::{collections::BTreeMap, mem, sync::Arc};

use systrace_common::event::{self, Call, CallWithText, MAX_TEXT};
use systrace_recording::{End, Event, Kind, RESIDENT_MEMORY, Role, arg, proto::loss::Cause};

use self::{
    collectives::Communicators,
    frame::{Frame, Work},
    kernels::Kernels,
    lock_holder::LockHolder,
    memory::Allocations,
    queue::Queue,
    ranges::Ranges,
};
use super::{COLLECTIVES, Context, Handler, MEMORY, Output, Reading, STAGES, Update};
use crate::{
    catalog::{Action, Catalog, Place, Probe, Source},
    kernel::{KernelEvent, until_nul},
    target::Target,
};

const UNREADABLE: &str = "(unreadable name)";

#[derive(Default)]
pub struct Calls {
    process: u32,
    /// By thread, the outermost first.
    frames: BTreeMap<u32, Vec<Frame>>,
    ranges: Ranges,
    allocations: Allocations,
    communicators: Communicators,
    kernels: Kernels,
    queue: Queue,
    lock_holder: LockHolder,
}

/// A string that a probe has read from the process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Text<'a> {
    /// The start of the string. It is empty if it was not asked for, or not mapped in.
    bytes: &'a [u8],
    address: u64,
}

pub fn poll_memory(target: &Target) -> Vec<Reading> {
    Vec::from_iter(target.resident_bytes().map(|bytes| (RESIDENT_MEMORY, "bytes", bytes)))
}

impl Handler for Calls {
    fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let (tid, time_ns) = (event.header.tid, event.header.time_ns);
        match (event.header.kind, event.read::<Call>()) {
            (event::Kind::ENTER, Some(call)) => {
                let text = event
                    .read::<CallWithText>()
                    .map(|it| Text { bytes: until_nul(&it.text), address: it.address });
                self.enter(call, text.unwrap_or_default(), context, out);
            }
            (event::Kind::RETURN, Some(call)) => self.leave(call, context, out),
            (event::Kind::THREAD_EXIT, _) => self.thread_exited(tid, time_ns, out),
            (event::Kind::EXEC, _) => {
                // The process goes on as another program, without its memory.
                let free = |memory| {
                    Event::new(self.process, tid, time_ns, "exec".into(), Kind::Free(memory))
                };
                self.allocations.free_all(free, out);
                self.end_all(End::Exited, Some(time_ns), context.catalog, out);
            }
            _ => {}
        }
    }

    fn update(&mut self, update: &Update<'_>, catalog: &Catalog, out: &mut Vec<Output>) {
        if let Update::Switched { collector, is_on: false } = *update
            && let Ok(number) = catalog.number_of(collector)
        {
            self.turn_off(number, catalog, out);
        }
    }

    fn end_all(&mut self, how: End, time_ns: Option<u64>, _: &Catalog, out: &mut Vec<Output>) {
        for frame in mem::take(&mut self.frames).into_values().flatten().rev() {
            self.give_up(frame, how, time_ns, out);
        }
        self.ranges.end_all(how, time_ns, out);
        self.lock_holder.end(how, time_ns, out);
        self.queue = Queue::default();
        if how == End::Lost {
            self.allocations.lose_track();
            self.communicators.lose_count();
        } else {
            (self.allocations, self.communicators, self.kernels) = Default::default();
        }
    }
}

impl Calls {
    pub fn new(process: u32) -> Self {
        Self { process, ..Self::default() }
    }

    fn enter(
        &mut self,
        call: &Call,
        text: Text<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let catalog = context.catalog;
        let (Some(probe), Some(symbol)) =
            (catalog.probe(call.probe), catalog.symbols.get(call.symbol))
        else {
            return;
        };
        if let Action::Demangle = probe.action {
            return;
        }
        let (tid, time_ns) = (call.header.tid, call.header.time_ns);
        // Stacks grow down, so calls that were entered at this depth or deeper are over. But a
        // vendor's function may have jumped here.
        let last = self.frames.get(&tid).and_then(|frames| frames.last()).filter(|it| it.may_jump);
        let is_jump =
            last.is_some_and(|it| it.entry.function != call.function && probe.needs_returns());
        // A spin lock jumps back to its own start.
        if last.is_some_and(|it| {
            (it.entry.function, it.entry.stack_pointer, it.entry.values)
                == (call.function, call.stack_pointer, call.values)
        }) && probe.runtime.as_ref().is_some_and(|(_, runtime)| runtime.never_diverted)
        {
            return;
        }
        let depth = call.stack_pointer.saturating_sub(is_jump.into());
        if let Action::Catch = probe.action {
            return self.abandon(tid, depth, End::Unwound, Some(time_ns), out);
        }
        self.abandon(tid, depth, End::Lost, None, out);

        let name = match &probe.name {
            _ if !text.bytes.is_empty() && probe.is_named_by_text() => name_from(text.bytes),
            Some(name) => name.clone(),
            None if probe.is_named_by_text() => UNREADABLE.into(),
            None => symbol.name.clone(),
        };
        let is_range = matches!(probe.action, Action::Open { .. } | Action::Push);
        let role = is_range.then(|| catalog.role_of(&name)).flatten().unwrap_or(probe.role());
        let mut span = Event::open_span(self.process, tid, time_ns, name, role);
        span.args = probe.read_args(call);
        match &probe.action {
            Action::Label => return self.ranges.label(span),
            Action::Close { handle, end } => {
                return self.ranges.close(probe, handle.number(call), *end, time_ns, out);
            }
            Action::Release => return self.lock_holder.release(tid, time_ns, out),
            Action::Pop => return self.ranges.pop(probe, tid, time_ns, out),
            Action::Push => return self.ranges.push(probe, span, out),
            Action::Mark => {
                return out
                    .push(Output::Event(Event { kind: Kind::Instant { size: None }, ..span }));
            }
            Action::Open { handle, .. } => {
                self.ranges.begin(probe, &mut span, out);
                if let Source::Entry(handle) = handle {
                    let stack = probe.takes_stack().then(|| context.stacks.stack());
                    return self.ranges.hold(probe, handle.number(call), (span, stack), out);
                }
            }
            _ => {}
        }

        let mut frame = Frame::new(*call, probe, symbol, span);
        self.begin(&mut frame, probe, text, context, out);
        if probe.needs_returns() {
            self.frames.entry(tid).or_default().push(frame);
        } else {
            self.finish(frame, probe, None, context, out);
        }
    }

    fn leave(&mut self, call: &Call, context: &mut Context<'_>, out: &mut Vec<Output>) {
        let tid = call.header.tid;
        self.abandon(tid, call.stack_pointer.saturating_sub(1), End::Lost, None, out);
        // There are several if one jumped to another, and none if the call began before the
        // attach or its entry is counted as lost.
        let is_over = |frame: &mut Frame| frame.entry.stack_pointer == call.stack_pointer;
        while let Some(frame) = self.frames.get_mut(&tid).and_then(|frames| frames.pop_if(is_over))
        {
            let Some(probe) = context.catalog.probe(frame.entry.probe) else { continue };
            if call.value(Call::RETURNED).is_some() {
                self.finish(frame, probe, Some(call), context, out);
            } else if matches!(probe.action, Action::Call { .. }) || probe.is_a_task() {
                // A tail call: the function's own work is done, but not that of the one it jumps to.
                frame.estimated().emit(End::Returned, Some(call.header.time_ns), out);
            } else {
                self.give_up(frame, End::Lost, None, out);
            }
        }
    }

    /// Spans with handles outlive their thread, since another can close them.
    fn thread_exited(&mut self, tid: u32, time_ns: u64, out: &mut Vec<Output>) {
        self.abandon(tid, u64::MAX, End::Exited, Some(time_ns), out);
        self.frames.remove(&tid);
        self.ranges.thread_exited(tid, time_ns, out);
        self.allocations.thread_exited(tid);
        self.queue.thread_exited(tid);
        self.lock_holder.release(tid, time_ns, out);
    }

    fn turn_off(&mut self, collector: usize, catalog: &Catalog, out: &mut Vec<Output>) {
        let is_its = |probe: u32| catalog.owner_of_probe(probe) == Some(collector);
        let all = self.frames.values_mut();
        let its: Vec<_> =
            all.flat_map(|frames| frames.extract_if(.., |it| is_its(it.entry.probe))).collect();
        its.into_iter().rev().for_each(|frame| self.give_up(frame, End::Lost, None, out));
        let groups = (0..catalog.groups.len()).filter(|&it| catalog.owner(it) == Some(collector));
        let mut probes = groups.flat_map(|group| &catalog.groups[group].probes);
        if probes.any(|probe| matches!(probe.action, Action::Acquire)) {
            self.lock_holder.end(End::Lost, None, out);
        }
        match &*catalog.collectors[collector] {
            MEMORY => self.allocations.lose_track(),
            STAGES => self.ranges.end_stages(out),
            COLLECTIVES => {
                self.ranges.end_collectives(out);
                self.communicators.lose_count();
            }
            _ => {}
        }
    }

    pub fn in_flight(&self) -> impl Iterator<Item = Event> {
        let calls = self.frames.values().flatten().flat_map(Frame::in_flight);
        calls.chain(self.ranges.in_flight()).chain(self.lock_holder.in_flight())
    }

    fn begin(
        &mut self,
        frame: &mut Frame,
        probe: &Probe,
        text: Text<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let outer = self.frames.entry(frame.span.tid).or_default();
        if outer.iter().any(|outer| outer.covers(frame)) {
            return frame.work = Work::Nothing;
        }
        let layer = outer.iter().find(|outer| outer.is_layer && frame.is_layer);
        frame.pending = match layer {
            Some(layer) => layer.pending.clone(),
            None => probe.takes_stack().then(|| context.stacks.stack()),
        };
        match &probe.action {
            Action::Alloc(alloc) => self.allocations.begin_alloc(alloc, frame),
            Action::Free(free) => self.allocations.begin_free(free, frame, outer),
            Action::Collective(collective) => self.communicators.begin(collective, frame, out),
            Action::Launch { kernel, caller } => {
                self.kernels.launch(kernel.as_ref(), caller, text, frame, context);
            }
            Action::Connect(_) | Action::NameKernel { .. } => {
                frame.work = Work::SavingText(text.bytes.into(), text.address);
            }
            Action::UseDevice { .. }
            | Action::Retain { .. }
            | Action::Map { .. }
            | Action::Unmap { .. }
            | Action::Disconnect { .. }
            | Action::Acquire => {
                frame.work = Work::Nothing;
            }
            _ => {}
        }
        self.queue.begin(&probe.action, frame, outer);
        if matches!(frame.work, Work::Span) && !matches!(probe.action, Action::Open { .. }) {
            let (tid, time_ns) = (frame.span.tid, frame.span.start_ns);
            let role = if frame.waits { Role::DeviceWait } else { probe.role() };
            out.push(Output::Began { role, tid, time_ns });
        }
    }

    /// `returned` is `None` for a probe that needs none.
    fn finish(
        &mut self,
        mut frame: Frame,
        probe: &Probe,
        returned: Option<&Call>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let entry = frame.entry;
        let end_ns = returned.unwrap_or(&entry).header.time_ns;
        let duration_ns = end_ns.saturating_sub(entry.header.time_ns);
        let shortest_ns = context.shortest_ns.get(usize::from(probe.site.counter));
        let failure = returned.and_then(|returned| probe.failure(returned));
        let outer = self.frames.entry(frame.span.tid).or_default();
        match &probe.action {
            Action::Open { handle, .. } => {
                return self.ranges.hold(
                    probe,
                    handle.read(&entry, returned),
                    (frame.span, frame.pending),
                    out,
                );
            }
            Action::Acquire => return self.lock_holder.acquire(frame.span, end_ns, out),
            Action::Call { .. } if shortest_ns.is_some_and(|&least| duration_ns < least) => return,
            Action::Alloc(alloc) => {
                self.allocations.allocated(alloc, &mut frame, returned, failure, outer, out);
            }
            Action::Free(_) => self.allocations.freed(&mut frame, failure, outer, out),
            Action::Collective(collective) if failure.is_some() => {
                self.communicators.failed(collective, &mut frame);
            }
            _ if failure.is_some() => {}
            Action::Connect(connect) => self.communicators.connect(connect, &frame, returned),
            Action::Disconnect { communicator } => {
                self.communicators.disconnect(communicator.number(&entry));
            }
            Action::Retain { handle } => self.allocations.retain(handle.read(&entry, returned)),
            Action::Map { handle, address } => {
                self.allocations.map(handle.number(&entry), address.number(&entry));
            }
            Action::Unmap { address, size } => {
                self.allocations.unmap(address.number(&entry), size.number(&entry), &frame, out);
            }
            Action::UseDevice { device } => self.allocations.use_device(&entry, device),
            Action::NameKernel { handle, name } => {
                self.kernels.name(handle.read(&entry, returned), name, &frame, context);
            }
            _ => {}
        }
        // Not all of a vendor's functions return a status.
        let key = if let Place::Selected { .. } = probe.place { "returned" } else { arg::STATUS };
        if let Some(status) = failure.filter(|_| probe.runtime.is_some()) {
            frame.span.set(key, i64::from(status));
        }
        frame.emit(End::Returned, Some(end_ns), out);
    }

    /// Ends the thread's calls that were entered at `stack_pointer` or deeper.
    fn abandon(
        &mut self,
        tid: u32,
        stack_pointer: u64,
        how: End,
        time_ns: Option<u64>,
        out: &mut Vec<Output>,
    ) {
        let is_over = |frame: &mut Frame| frame.entry.stack_pointer <= stack_pointer;
        while let Some(frame) = self.frames.get_mut(&tid).and_then(|frames| frames.pop_if(is_over))
        {
            if how == End::Lost && matches!(frame.work, Work::Allocating { .. }) {
                let during = frame.span.start_ns..frame.span.start_ns;
                out.push(Output::missed(MEMORY, Cause::ReturnMissed, 1, during));
            }
            self.give_up(frame, how, time_ns, out);
        }
    }

    /// Ends a call whose result is not known.
    fn give_up(&mut self, mut frame: Frame, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        self.allocations.give_up(&mut frame, how, out);
        frame.emit(how, time_ns, out);
    }
}

fn name_from(text: &[u8]) -> Arc<str> {
    let name = String::from_utf8_lossy(text);
    if text.len() < MAX_TEXT - 1 {
        name.into()
    } else {
        format!("{}…", name.trim_end_matches('\u{fffd}')).into()
    }
}
