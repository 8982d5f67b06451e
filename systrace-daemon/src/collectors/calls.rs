//! Spans and allocations from the generic call probe, as the catalog directs. This serves the
//! `stages`, `collectives` and `memory` collectors alike.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    sync::Arc,
};

use systrace_common::{
    event::{Call, MAX_TEXT},
    probe::Report,
};
use systrace_timeline::{End, Event, Kind, Memory, Role, Space, Value};

use super::{Context, Output};
use crate::{catalog::Action, stacks::Ticket};

/// Bounds what a job that never closes its ranges can make the daemon hold.
const MAX_OPEN_HANDLES: usize = 4096;

/// A probed function that a thread is inside.
struct Frame {
    entry: Call,
    span: Event,
    stack: Option<Ticket>,
}

pub struct Calls {
    process: u32,
    /// By thread, the outermost first.
    frames: BTreeMap<u32, Vec<Frame>>,
    handles: BTreeMap<u64, Event>,
    /// By thread, the name and start of the next span that it opens.
    labels: HashMap<u32, (Arc<str>, u64)>,
}

impl Calls {
    pub fn new(process: u32) -> Self {
        Self { process, frames: BTreeMap::new(), handles: BTreeMap::new(), labels: HashMap::new() }
    }

    pub fn enter(
        &mut self,
        call: &Call,
        text: &[u8],
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let Some(probe) = context.catalog.probe(call.probe) else { return };
        let (tid, time_ns) = (call.header.tid, call.header.time_ns);
        // Stacks grow down, so calls that were entered at this depth or deeper are over.
        let (how, when) = if let Action::Catch = probe.action {
            (End::Unwound, Some(time_ns))
        } else {
            (End::Lost, None)
        };
        self.abandon(tid, call.stack_pointer, how, when, out);

        let (role, name, start_ns) = match &probe.action {
            Action::Catch | Action::Collect => return,
            Action::Label { name } => {
                return drop(self.labels.insert(tid, (name.clone(), time_ns)));
            }
            Action::Close { end } => {
                let span = call.value(0).and_then(|handle| self.handles.remove(&handle));
                return out.extend(span.map(|span| Output::Event(span.ended(*end, Some(time_ns)))));
            }
            Action::Call { role, name } => (*role, name.clone(), time_ns),
            Action::Alloc { name, .. } | Action::Free { name, .. } => {
                (Role::Api, name.clone(), time_ns)
            }
            Action::Open { role, .. } if !text.is_empty() => {
                let name = name_from(text);
                (context.catalog.role_of(&name).unwrap_or(*role), name, time_ns)
            }
            Action::Open { role, name } if probe.site.text.wanted != 0 => {
                (*role, name.clone(), time_ns)
            }
            Action::Open { role, name } => {
                let (name, start_ns) =
                    self.labels.remove(&tid).unwrap_or_else(|| (name.clone(), time_ns));
                (*role, name, start_ns)
            }
        };
        out.push(Output::Began { role, tid, time_ns: start_ns });
        let span = Event::open_span(self.process, tid, start_ns, name, role);
        if probe.needs_returns() {
            let stack = (probe.site.report == Report::CALL_AND_STACK).then(&mut context.stack);
            self.frames.entry(tid).or_default().push(Frame { entry: *call, span, stack });
        } else {
            self.hold(call.value(0), span, out);
        }
    }

    pub fn leave(&mut self, call: &Call, context: &mut Context<'_>, out: &mut Vec<Output>) {
        let (tid, time_ns) = (call.header.tid, call.header.time_ns);
        self.abandon(tid, call.stack_pointer.saturating_sub(1), End::Lost, None, out);
        let is_this_call = |frame: &mut Frame| {
            (frame.entry.stack_pointer, frame.entry.probe) == (call.stack_pointer, call.probe)
        };
        // Without a frame, the call began before the attach or its entry is counted as lost.
        let Some(Frame { entry, span, stack }) =
            self.frames.get_mut(&tid).and_then(|frames| frames.pop_if(is_this_call))
        else {
            return;
        };
        let memory = |space: &Space, address, size| Memory {
            address,
            size,
            space: (*space).into(),
            device: None,
        };
        match context.catalog.probe(call.probe).map(|probe| &probe.action) {
            // A tail call: the function's own work is done, but not that of the one it jumps to.
            Some(Action::Call { .. }) if call.value(Call::RETURNED).is_none() => {
                out.push(Output::Event(Event {
                    estimated: true,
                    ..span.ended(End::Returned, Some(time_ns))
                }));
            }
            _ if call.value(Call::RETURNED).is_none() => {
                out.push(Output::Event(span.ended(End::Lost, None)))
            }
            Some(Action::Open { .. }) => self.hold(call.value(Call::OUTPUT), span, out),
            // An address is the job's from the return of its allocation to the entry of its
            // free. With those times, one that is reused by another thread stays in order.
            Some(Action::Alloc { space, .. }) => {
                let (address, size) = (call.value(Call::OUTPUT), entry.value(0));
                let event = Event {
                    start_ns: time_ns,
                    kind: Kind::Alloc(memory(space, address, size)),
                    ..span
                };
                out.push(Output::Stacked(unless_failed(event, call, size), (context.stack)()));
            }
            Some(Action::Free { space, .. }) => {
                let event = Event { kind: Kind::Free(memory(space, entry.value(0), None)), ..span };
                out.push(Output::Stacked(
                    unless_failed(event, call, None),
                    stack.unwrap_or_else(Ticket::shed),
                ));
            }
            _ => out.push(Output::Event(span.ended(End::Returned, Some(time_ns)))),
        }
    }

    /// Spans with handles outlive their thread, since another can close them.
    pub fn thread_exited(&mut self, tid: u32, time_ns: u64, out: &mut Vec<Output>) {
        self.abandon(tid, u64::MAX, End::Exited, Some(time_ns), out);
        self.frames.remove(&tid);
        self.labels.remove(&tid);
    }

    pub fn end_all(&mut self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        self.labels.clear();
        let frames = mem::take(&mut self.frames).into_values().flatten().map(|frame| frame.span);
        let mut spans: Vec<_> = frames.chain(mem::take(&mut self.handles).into_values()).collect();
        spans.sort_by_key(|span| std::cmp::Reverse(span.start_ns));
        out.extend(spans.into_iter().map(|span| Output::Event(span.ended(how, time_ns))));
    }

    pub fn in_flight(&self) -> impl Iterator<Item = &Event> {
        self.frames.values().flatten().map(|frame| &frame.span).chain(self.handles.values())
    }

    /// Keeps `span` until its handle is closed.
    fn hold(&mut self, handle: Option<u64>, span: Event, out: &mut Vec<Output>) {
        let displaced = match handle {
            // A handle that is in use again was freed without being closed.
            Some(handle) => self.handles.insert(handle, span).or_else(|| self.shed_oldest_handle()),
            None => Some(span),
        };
        out.extend(displaced.map(|span| Output::Event(span.ended(End::Lost, None))));
    }

    fn shed_oldest_handle(&mut self) -> Option<Event> {
        (self.handles.len() > MAX_OPEN_HANDLES).then_some(())?;
        let (&oldest, _) = self.handles.iter().min_by_key(|(_, span)| span.start_ns)?;
        self.handles.remove(&oldest)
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
        let Some(frames) = self.frames.get_mut(&tid) else { return };
        while let Some(frame) = frames.pop_if(|frame| frame.entry.stack_pointer <= stack_pointer) {
            out.push(Output::Event(frame.span.ended(how, time_ns)));
        }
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

/// A call that failed moved no memory, and becomes an instant with its status.
fn unless_failed(mut event: Event, returned: &Call, size: Option<u64>) -> Event {
    // A status is a C int, so the register's upper half is noise.
    let status = returned.values[Call::RETURNED] as i32;
    if status != 0 {
        event.kind = Kind::Instant { size };
        event.args.push(("status".into(), Value::Integer(status.into())));
    }
    event
}
