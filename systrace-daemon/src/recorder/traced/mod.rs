//! One process on its way into the recording: its collectors, its ledger and its losses.

mod counts;
mod outputs;

use std::{ops::Range, sync::Arc};

use foldhash::HashMap;
use systrace_common::process::{COUNTERS, Followed};
use systrace_recording::{
    End, Event, Kind, Writer,
    ledger::Ledger,
    proto::{LedgerRow, Process},
};

use super::outbox::{self, Outbox};
use crate::{
    catalog::{Catalog, SCHED, STAGES},
    clock,
    collectors::{Collectors, Context, Functions, Output, Settings},
    kernel::{KernelEvent, Payload},
    stacks::{Capture, Familiar, Stacks, Tick, Ticket},
    target::{Image, Target},
    tracker::Activity,
};

/// Stacks whose events have yet to come. Each CPU can be sending a few at once.
const MAX_CAPTURES: usize = 1024;

/// What all processes share.
pub struct Shared {
    pub catalog: Arc<Catalog>,
    pub settings: Settings,
    pub stacks: Stacks,
    pub familiar: Familiar,
    pub outbox: Outbox,
    pub writer: Writer,
    /// By collector, how long a call must take to be recorded.
    pub shortest_ns: [u64; COUNTERS],
    /// For the ledgers of the processes that they name, with their times.
    pub totals: Vec<(u32, &'static str, u64, u64)>,
    /// Records lost to a full ring so far.
    pub lost: u64,
}

pub struct Traced {
    /// As last written.
    pub process: Process,
    pub activity: Activity,
    /// `/proc` shows that it has exited, whether or not an event says so.
    pub is_gone: bool,
    pub target: Option<Arc<Target>>,
    /// By the thread and time of their events.
    captures: HashMap<(u32, u64), Capture>,
    collectors: Collectors,
    pub ledger: Ledger,
    outputs: Vec<Output>,
    /// Nothing before this time was dropped unnoticed.
    seen_until_ns: u64,
    drops_seen: u32,
    /// Encloses the drops that are not recorded as a loss yet.
    blind: Option<Range<u64>>,
    /// The kernel's counters as last recorded.
    counted: Followed,
    /// And as last told to the switchboard.
    metered: Followed,
}

impl Traced {
    pub fn new(
        process: Process,
        target: Option<Arc<Target>>,
        since_ns: u64,
        settings: Settings,
    ) -> Self {
        Self {
            activity: Activity::None,
            is_gone: false,
            target,
            captures: HashMap::default(),
            collectors: Collectors::new(process.id, process.pid, settings),
            ledger: Ledger::new(process.id, process.pid, since_ns),
            outputs: Vec::new(),
            seen_until_ns: since_ns,
            drops_seen: 0,
            blind: None,
            counted: Followed::default(),
            metered: Followed::default(),
            process,
        }
    }

    pub fn has_exited(&self) -> bool {
        self.process.exit_ns.is_some()
    }

    /// Reads from `/proc` what the threads are doing, for those that events have not shown.
    pub fn adopt_threads(&mut self, shared: &mut Shared) {
        let threads = self.target.as_deref().map(Target::threads).unwrap_or_default();
        self.collectors.adopt(threads, clock::now_ns(), &mut self.outputs);
        self.record_outputs(shared);
    }

    pub fn handle(&mut self, event: &KernelEvent<'_>, shared: &mut Shared) {
        let header = event.header;
        self.notice_drops(header.drops, header.time_ns, shared);
        let key = (header.tid, header.time_ns);
        if let Payload::Piece(piece) = event.payload {
            if self.captures.len() >= MAX_CAPTURES {
                self.captures.clear();
            }
            return self.captures.entry(key).or_default().add(piece);
        }

        let mut capture = self.captures.remove(&key);
        let python = capture
            .as_ref()
            .filter(|_| matches!(event.payload, Payload::Sample))
            .map(|capture| capture.python.clone());
        let is_at_probe = matches!(event.payload, Payload::Enter { .. });
        let is_recurring = is_at_probe
            || matches!(
                event.payload,
                Payload::Stall(_) | Payload::FileStall(_) | Payload::Holder(_)
            );
        let mut stack = || match (&self.target, capture.take()) {
            (Some(target), Some(capture)) => shared.stacks.recognise(
                target,
                Capture { is_at_probe, is_recurring, ..capture },
                &mut shared.familiar,
            ),
            _ => Ticket::shed(),
        };
        let mut ask = |question| match &self.target {
            Some(target) => shared.stacks.ask(target, question),
            None => Ticket::shed(),
        };
        let mut context = Context {
            catalog: &shared.catalog,
            python: python.as_ref(),
            stack: &mut stack,
            ask: &mut ask,
            shortest_ns: &shared.shortest_ns,
        };
        self.collectors.handle(event, &mut context, &mut self.outputs);
        self.record_outputs(shared);
        match (event.payload, &self.target) {
            (Payload::ThreadExit, _) => {
                self.ledger.thread_ended(header.tid);
                shared.writer.thread_ended(self.process.id, header.tid);
            }
            (Payload::Exec, Some(target)) => *target.image() = Image::default(),
            _ => {}
        }
    }

    pub fn tick(&mut self, tick: &Tick, shared: &mut Shared) {
        self.collectors.tick(tick, &mut self.outputs);
        self.record_outputs(shared);
    }

    pub fn define(&mut self, functions: Functions, shared: &mut Shared) {
        if functions.names_steps {
            self.ledger.expect_step_calls();
        }
        self.collectors.define(functions, &mut self.outputs);
        self.record_outputs(shared);
    }

    pub fn switch(&mut self, collector: usize, is_on: bool, time_ns: u64, shared: &mut Shared) {
        match (&*shared.catalog.collectors[collector], is_on) {
            (SCHED, true) => {
                self.collectors.start_sched();
                self.adopt_threads(shared);
            }
            (_, true) => {}
            (STAGES, false) => {
                self.interrupt_ledger(time_ns..time_ns, shared);
                self.collectors.end_all(End::Lost, None, &shared.catalog, &mut self.outputs);
            }
            (_, false) => self.collectors.turn_off(collector, &shared.catalog, &mut self.outputs),
        }
        self.record_outputs(shared);
    }

    /// Brings the ledger up to `now_ns`, and returns the spans in flight.
    pub fn advance(&mut self, now_ns: u64, shared: &mut Shared) -> Vec<Event> {
        if self.has_exited() {
            return Vec::new();
        }
        self.collectors.flush(now_ns, false, &shared.catalog, &mut self.outputs);
        self.record_outputs(shared);
        let in_flight = self.collectors.in_flight(&shared.catalog);
        let recent = now_ns.saturating_sub(outbox::PATIENCE.as_nanos() as u64)..now_ns;
        if self.collectors.undecided_ns().is_none_or(|time_ns| !recent.contains(&time_ns)) {
            // Events that were dropped after the last one may be known only to the kernel as yet.
            let rows = self.ledger.advance(now_ns.min(self.seen_until_ns), &in_flight);
            self.record_rows(rows, shared);
        }
        in_flight.spans.into_iter().chain(self.collectors.estimates_in_flight()).collect()
    }

    /// Closes the ledger as the recording ends, and returns the spans in flight.
    pub fn stop(&mut self, now_ns: u64, shared: &mut Shared) -> Vec<Event> {
        if self.has_exited() {
            return Vec::new();
        }
        self.collectors.flush(now_ns, true, &shared.catalog, &mut self.outputs);
        self.record_outputs(shared);
        let spans = self.interrupt_ledger(now_ns..now_ns, shared);
        spans.into_iter().chain(self.collectors.estimates_in_flight()).collect()
    }

    pub fn exit(&mut self, time_ns: u64, how: End, shared: &mut Shared) {
        self.collectors.flush(time_ns, false, &shared.catalog, &mut self.outputs);
        self.record_outputs(shared);
        self.interrupt_ledger(time_ns..time_ns, shared);
        self.collectors.end_all(
            how,
            (how == End::Exited).then_some(time_ns),
            &shared.catalog,
            &mut self.outputs,
        );
        self.record_outputs(shared);
        self.process.exit_ns = Some(time_ns);
        if let Some(exit) = self.process.exit.filter(|exit| exit.status != Some(0)) {
            let mut mark = Event::new(
                self.process.id,
                0,
                time_ns,
                "exit".into(),
                Kind::Instant { size: None },
            );
            for (name, number) in [("status", exit.status), ("signal", exit.signal)] {
                number.into_iter().for_each(|number| mark.set(name, u64::from(number)));
            }
            mark.set("oom_killed", exit.oom_killed);
            shared.writer.event(mark);
        }
        shared.outbox.process(self.process.clone(), &mut shared.writer);
    }

    fn interrupt_ledger(&mut self, gap: Range<u64>, shared: &mut Shared) -> Vec<Event> {
        let in_flight = self.collectors.in_flight(&shared.catalog);
        let rows = self.ledger.interrupt(gap.start, gap.end, &in_flight);
        self.record_rows(rows, shared);
        in_flight.spans
    }

    fn record_rows(&mut self, rows: Vec<LedgerRow>, shared: &mut Shared) {
        let leads = self.process.lead == self.process.id;
        shared
            .writer
            .facts()
            .rows
            .extend(rows.into_iter().filter(|row| leads || row.step.is_some()));
        shared.writer.facts().addenda.extend(self.ledger.take_addenda());
    }
}
