//! Spans that one call begins and another ends.

use std::collections::BTreeMap;

use foldhash::HashMap;
use systrace_recording::{End, Event, Role};

use crate::{catalog::Probe, collectors::Output, stacks::PendingStack};

/// Bounds what a job that never closes its ranges can make the daemon hold.
const MAX_OPEN: usize = 4096;

/// Each vendor's library numbers and nests its ranges on its own.
type Scope = Option<usize>;
/// A span that waits for its handle to be closed, and its stack if it has one.
type Held = (Event, Option<PendingStack>);

#[derive(Default)]
pub struct Ranges {
    handles: BTreeMap<(Scope, u64), Held>,
    /// By thread, the outermost first.
    pushed: BTreeMap<(u32, Scope), Vec<Event>>,
    /// By thread, the name, start and arguments for the next span that the thread opens.
    labels: HashMap<u32, Event>,
}

fn scope(probe: &Probe) -> Scope {
    probe.runtime.as_ref().map(|&(group, _)| group)
}

fn began(span: &Event) -> Option<Output> {
    Some(Output::Began { role: span.role()?, tid: span.tid, time_ns: span.start_ns })
}

fn ended(how: End, time_ns: Option<u64>) -> impl Fn(Event) -> Output {
    move |span| Output::Event(span.ended(how, time_ns))
}

fn closed(how: End, time_ns: Option<u64>) -> impl Fn(Held) -> Output {
    move |(span, stack)| match stack {
        Some(stack) => Output::Stacked(span.ended(how, time_ns), stack),
        None => ended(how, time_ns)(span),
    }
}

impl Ranges {
    pub fn label(&mut self, label: Event) {
        self.labels.insert(label.tid, label);
    }

    pub fn begin(&mut self, probe: &Probe, span: &mut Event, out: &mut Vec<Output>) {
        if !probe.is_named_by_text()
            && let Some(label) = self.labels.remove(&span.tid)
        {
            (span.name, span.start_ns) = (label.name, label.start_ns);
            span.args.extend(label.args);
        }
        out.extend(began(span));
    }

    /// Keeps `span` until its handle is closed.
    pub fn hold(
        &mut self,
        probe: &Probe,
        handle: Option<u64>,
        (mut span, stack): Held,
        out: &mut Vec<Output>,
    ) {
        let displaced = match handle.map(|handle| (scope(probe), handle)) {
            // A handle that is in use again was freed without being closed. But with no tool
            // loaded, NVTX and MSTX give all ranges one number, so the next end may be the other's.
            Some(key) => {
                span.estimated = key.0.is_some() && self.handles.contains_key(&key);
                self.handles.insert(key, (span, stack)).or_else(|| self.shed_oldest_handle())
            }
            None => Some((span, stack)),
        };
        out.extend(displaced.map(closed(End::Lost, None)));
    }

    pub fn close(
        &mut self,
        probe: &Probe,
        handle: Option<u64>,
        how: End,
        time_ns: u64,
        out: &mut Vec<Output>,
    ) {
        let span = handle.and_then(|handle| self.handles.remove(&(scope(probe), handle)));
        out.extend(span.map(closed(how, Some(time_ns))));
    }

    pub fn push(&mut self, probe: &Probe, span: Event, out: &mut Vec<Output>) {
        out.extend(began(&span));
        let spans = self.pushed.entry((span.tid, scope(probe))).or_default();
        spans.push(span);
        let excess = spans.len().saturating_sub(MAX_OPEN);
        out.extend(spans.drain(..excess).map(ended(End::Lost, None)));
    }

    /// With nothing to end, the range began before the attach.
    pub fn pop(&mut self, probe: &Probe, tid: u32, time_ns: u64, out: &mut Vec<Output>) {
        let span = self.pushed.get_mut(&(tid, scope(probe))).and_then(Vec::pop);
        out.extend(span.map(ended(End::Returned, Some(time_ns))));
    }

    pub fn thread_exited(&mut self, tid: u32, time_ns: u64, out: &mut Vec<Output>) {
        self.labels.remove(&tid);
        let its = self.pushed.extract_if((tid, None)..=(tid, Some(usize::MAX)), |_, _| true);
        let spans = its.flat_map(|(_, spans)| spans.into_iter().rev());
        out.extend(spans.map(ended(End::Exited, Some(time_ns))));
    }

    /// Ends all but the collectives.
    pub fn end_stages(&mut self, out: &mut Vec<Output>) {
        let is_a_stage = |_: &_, (span, _): &mut Held| span.role() != Some(Role::Collective);
        let held = self.handles.extract_if(.., is_a_stage).map(|(_, held)| held);
        out.extend(held.map(closed(End::Lost, None)));
        let pushed = std::mem::take(&mut self.pushed).into_values().flatten();
        out.extend(pushed.map(ended(End::Lost, None)));
    }

    pub fn end_all(&mut self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        let Self { handles, pushed, .. } = std::mem::take(self);
        let pushed = pushed.into_values().flatten().map(|span| (span, None));
        let mut spans = Vec::from_iter(handles.into_values().chain(pushed));
        spans.sort_by_key(|(span, _)| std::cmp::Reverse(span.start_ns));
        out.extend(spans.into_iter().map(closed(how, time_ns)));
    }

    pub fn end_collectives(&mut self, out: &mut Vec<Output>) {
        let its = self.handles.extract_if(.., |_, (span, _)| span.role() == Some(Role::Collective));
        out.extend(its.map(|(_, held)| held).map(closed(End::Lost, None)));
    }

    pub fn in_flight(&self) -> impl Iterator<Item = Event> {
        let held = self.handles.values().map(|(span, stack)| match stack {
            Some(stack) => stack.attach_if_ready(span.clone()),
            None => span.clone(),
        });
        held.chain(self.pushed.values().flatten().cloned())
    }

    fn shed_oldest_handle(&mut self) -> Option<Held> {
        (self.handles.len() > MAX_OPEN).then_some(())?;
        let (&oldest, _) = self.handles.iter().min_by_key(|(_, (span, _))| span.start_ns)?;
        self.handles.remove(&oldest)
    }
}
