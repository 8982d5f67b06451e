//! One process on its way into the recording: its collectors, its ledger and its losses.

mod counts;
mod focus;
mod model;
mod outputs;
mod ranges;

use std::{ops::Range, sync::Arc};

use foldhash::HashMap;
use systrace_common::{
    event::Kind as EventKind,
    process::{COUNTERS, Followed},
};
use systrace_recording::{
    Batch, End, Event, Kind,
    ledger::Ledger,
    proto::{LedgerRow, Process, collector_status::State},
};

use self::{
    model::{Decision, ModelSearch},
    ranges::RangeCounts,
};
use super::stack_queue::{STACK_TIMEOUT, StackQueue};
use crate::{
    catalog::Catalog,
    clock,
    collectors::{
        Collectors, Context, OpenSpans, Output, PYTHON, SCHED, STAGES, Setup, StackSource, Update,
    },
    detail::{Detail, Focus},
    kernel::KernelEvent,
    messages::{Activity, Functions, Membership, Metering, TrackerMessage, status},
    stacks::{Capture, Lookup, PendingStack, StackCache, Stacks, Tick},
    target::{Image, Target, ThreadIds, ThreadState},
};

/// Stacks whose events have yet to come. Each CPU can be sending a few at once.
const MAX_CAPTURES: usize = 1024;
const CAPTURE_TIMEOUT_NS: u64 = 10_000_000;

/// What all processes share.
pub struct Shared {
    pub catalog: Arc<Catalog>,
    pub setup: Setup,
    pub detail: Detail,
    pub stacks: Stacks,
    stack_cache: StackCache,
    pub stack_queue: StackQueue,
    /// What the next flush will write.
    pub batch: Batch,
    /// By collector, how long a call must take to be recorded.
    pub shortest_ns: [u64; COUNTERS],
    /// Amounts for ledgers: the process, the name of the total, the amount and its time.
    pub totals: Vec<(u32, &'static str, u64, u64)>,
    pub metering: Metering,
    /// Records lost to a full ring so far.
    pub lost: u64,
}

impl Shared {
    pub fn new(catalog: Arc<Catalog>, setup: Setup, stacks: Stacks, detail: Detail) -> Self {
        let (stack_queue, (stack_cache, batch, shortest_ns, totals, metering, lost)) =
            (StackQueue::new(catalog.clone()), Default::default());
        Self {
            catalog,
            setup,
            detail,
            stacks,
            stack_cache,
            stack_queue,
            batch,
            shortest_ns,
            totals,
            metering,
            lost,
        }
    }
}

/// The stack of one event, which is resolved when a collector first asks for it.
struct EventStack<'a> {
    target: Option<&'a Arc<Target>>,
    stacks: &'a Stacks,
    cache: &'a mut StackCache,
    capture: Option<Capture>,
    pending: Option<PendingStack>,
}

impl StackSource for EventStack<'_> {
    fn stack(&mut self) -> PendingStack {
        let resolve = || match (self.target, self.capture.take()) {
            (Some(target), Some(capture)) => self.stacks.recognise(target, capture, self.cache),
            _ => PendingStack::shed(),
        };
        self.pending.get_or_insert_with(resolve).clone()
    }

    fn look_up(&mut self, lookup: Lookup) -> PendingStack {
        self.target.map_or_else(PendingStack::shed, |target| self.stacks.ask(target, lookup))
    }
}

pub struct Traced {
    /// As last written.
    pub process: Process,
    pub activity: Activity,
    /// Its place in the largest group that it has communicated in.
    pub membership: Option<Membership>,
    /// `/proc` shows that it has exited, whether or not an event says so.
    pub is_gone: bool,
    pub target: Option<Arc<Target>>,
    /// By the thread and time of their events.
    captures: HashMap<(u32, u64), Capture>,
    collectors: Collectors,
    thread_ids: ThreadIds,
    model: ModelSearch,
    ranges: RangeCounts,
    /// As the tracker was last told.
    pub can_spare_ranges: bool,
    pub ledger: Ledger,
    /// Set while the recording is brief.
    pub focus: Option<Focus>,
    /// Its next step is overdue after this time. `None` until it has stepped.
    pub step_deadline_ns: Option<u64>,
    /// Samples have found it in a device's runtime, which only native frames show.
    pub uses_device: bool,
    /// The thread of its last step.
    stepping_tid: u32,
    usual_step_ns: u64,
    /// By collector, the share of its latest steps that is in that collector's waits.
    wait_shares: [f64; COUNTERS],
    outputs: Vec<Output>,
    /// Nothing before this time was dropped unnoticed.
    seen_until_ns: u64,
    drops_seen: u32,
    /// Encloses the drops that are not recorded as a loss yet.
    blind: Option<Range<u64>>,
    /// The kernel's counters as last recorded.
    counted: Followed,
    /// The kernel's counters as last sent to the control thread.
    metered: Followed,
}

impl Traced {
    pub fn new(process: Process, target: Option<Arc<Target>>, since_ns: u64, setup: Setup) -> Self {
        Self {
            activity: Activity::None,
            membership: None,
            is_gone: false,
            target,
            captures: HashMap::default(),
            collectors: Collectors::new(setup),
            thread_ids: ThreadIds::default(),
            model: ModelSearch::default(),
            ranges: RangeCounts::default(),
            can_spare_ranges: false,
            ledger: Ledger::new(process.id, process.pid, since_ns),
            focus: None,
            step_deadline_ns: None,
            uses_device: false,
            stepping_tid: 0,
            usual_step_ns: u64::MAX,
            wait_shares: [0.0; _],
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
        let mut threads = self.target.as_deref().map(Target::threads).unwrap_or_default();
        let named =
            |it: &ThreadState| Output::ThreadNamed { tid: it.tid, name: it.name.as_str().into() };
        self.outputs.extend(threads.iter().map(named));
        // No event would end what the others are found in.
        threads.retain(|it| self.focus.as_ref().is_none_or(|focus| focus.has(it.tid)));
        self.update(&Update::Adopted { threads: &threads, time_ns: clock::now_ns() }, shared);
    }

    pub fn handle(&mut self, event: &KernelEvent<'_>, shared: &mut Shared) {
        let header = event.header;
        self.notice_drops(header.drops, header.time_ns, shared);
        let key = (header.tid, header.time_ns);
        if Capture::PIECES.contains(&header.kind) {
            if self.captures.len() >= MAX_CAPTURES {
                // These lost their events, which come within microseconds.
                self.captures
                    .retain(|&(_, time_ns), _| time_ns + CAPTURE_TIMEOUT_NS > header.time_ns);
            }
            if self.captures.len() >= MAX_CAPTURES && !self.captures.contains_key(&key) {
                return;
            }
            return self.captures.entry(key).or_default().add(event);
        }

        let is_at_probe = header.kind == EventKind::ENTER;
        let is_recurring = is_at_probe
            || [EventKind::STALL, EventKind::FILE_STALL, EventKind::HOLDER].contains(&header.kind);
        let capture = self.captures.remove(&key).map(|it| {
            let is_python_sample = header.kind == EventKind::SAMPLE && it.native.is_none();
            Capture { is_at_probe, is_recurring: is_recurring || is_python_sample, ..it }
        });
        let python = capture
            .as_ref()
            .filter(|_| header.kind == EventKind::SAMPLE)
            .map(|it| it.python.clone());
        let Shared { catalog, stacks, stack_cache: cache, shortest_ns, .. } = shared;
        let stacks =
            &mut EventStack { target: self.target.as_ref(), stacks, cache, capture, pending: None };
        let focus = self.focus.as_ref();
        let mut context = Context { catalog, python: python.as_ref(), shortest_ns, stacks, focus };
        self.collectors.handle(event, &mut context, &mut self.outputs);
        if let Some(frames) = context.python.filter(|_| self.model.is_searching()) {
            self.model.add_sample(frames, context.stacks.stack());
        }
        self.record_outputs(shared);
        match (header.kind, &self.target) {
            (EventKind::THREAD_EXIT, _) => {
                self.ledger.thread_ended(header.tid);
                shared.batch.ended_threads.push((self.process.id, header.tid));
            }
            (EventKind::EXEC, Some(target)) => *target.image() = Image::default(),
            _ => {}
        }
    }

    /// What the tracker is to know, if its model is to be watched from now on, or no longer.
    pub fn choose_model(&mut self, shared: &mut Shared) -> Option<TrackerMessage> {
        let (id, patterns) = (self.process.id, &shared.catalog.frame_patterns);
        match self.model.decide(self.ledger.has_trained(), clock::now_ns(), patterns)? {
            Decision::Watch(model) => return Some(TrackerMessage::Model(id, Some(model))),
            Decision::Trains => {}
            Decision::TooHot => {
                self.ledger.end_inference();
                let reason = "it calls its model too often for that to be cheap. --py-step names a function that runs less often";
                let outcome = (State::Absent, reason.into());
                shared.batch.facts.statuses.push(status(
                    id,
                    PYTHON,
                    "iterations of inference",
                    outcome,
                ));
            }
        }
        Some(TrackerMessage::Model(id, None))
    }

    pub fn tick(&mut self, tick: &Tick, shared: &mut Shared) {
        self.update(&Update::Tick(tick), shared);
    }

    pub fn define(&mut self, functions: &Functions, shared: &mut Shared) {
        if functions.names_steps {
            self.ledger.expect_step_calls();
        }
        self.update(&Update::Functions(functions), shared);
    }

    pub fn switch(&mut self, collector: &str, is_on: bool, time_ns: u64, shared: &mut Shared) {
        if (collector, is_on) == (STAGES, false) {
            // Without stages there are no steps, so the ledger has a gap.
            self.interrupt_ledger(time_ns..time_ns, shared);
            return self.end_all(End::Lost, None, shared);
        }
        self.update(&Update::Switched { collector, is_on }, shared);
        if (collector, is_on) == (SCHED, true) {
            self.adopt_threads(shared);
        }
    }

    /// What the tracker is to know, if that has changed.
    pub fn weigh_ranges(&mut self) -> Option<TrackerMessage> {
        let can = self.ranges.can_be_spared();
        let has_changed = std::mem::replace(&mut self.can_spare_ranges, can) != can;
        has_changed.then_some(TrackerMessage::CanSpareRanges(self.process.id, can))
    }

    /// The end of a stage that is open may go unseen, and with it the end of the step.
    pub fn hand_over_stages(&mut self, time_ns: u64, shared: &mut Shared) {
        self.interrupt_ledger(time_ns..time_ns, shared);
        self.update(&Update::Switched { collector: STAGES, is_on: false }, shared);
        self.collectors.forget_stages();
    }

    /// Brings the ledger up to `now_ns`, and returns the spans in flight.
    pub fn advance(&mut self, now_ns: u64, shared: &mut Shared) -> Vec<Event> {
        if self.has_exited() {
            return Vec::new();
        }
        self.update(&Update::Flush { now_ns, is_last: false }, shared);
        let open = self.collectors.open_spans(&shared.catalog);
        let recent = now_ns.saturating_sub(STACK_TIMEOUT.as_nanos() as u64)..now_ns;
        if open.undecided_ns.is_none_or(|time_ns| !recent.contains(&time_ns)) {
            // Events that were dropped after the last one may be known only to the kernel as yet.
            let rows = self.ledger.advance(now_ns.min(self.seen_until_ns), &open.for_ledger);
            self.record_rows(rows, shared);
        }
        open.into_events()
    }

    /// Closes the ledger as the recording ends, and returns the spans in flight.
    pub fn stop(&mut self, now_ns: u64, shared: &mut Shared) -> Vec<Event> {
        if self.has_exited() {
            return Vec::new();
        }
        self.update(&Update::Flush { now_ns, is_last: true }, shared);
        self.interrupt_ledger(now_ns..now_ns, shared).into_events()
    }

    pub fn exit(&mut self, time_ns: u64, how: End, shared: &mut Shared) {
        self.update(&Update::Flush { now_ns: time_ns, is_last: false }, shared);
        self.interrupt_ledger(time_ns..time_ns, shared);
        self.end_all(how, (how == End::Exited).then_some(time_ns), shared);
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
            shared.batch.events.push(mark);
        }
        shared.stack_queue.process(self.process.clone(), &mut shared.batch);
    }

    fn update(&mut self, update: &Update<'_>, shared: &mut Shared) {
        self.collectors.update(update, &shared.catalog, &mut self.outputs);
        self.record_outputs(shared);
    }

    fn end_all(&mut self, how: End, time_ns: Option<u64>, shared: &mut Shared) {
        self.collectors.end_all(how, time_ns, &shared.catalog, &mut self.outputs);
        self.record_outputs(shared);
    }

    fn interrupt_ledger(&mut self, gap: Range<u64>, shared: &mut Shared) -> OpenSpans {
        let open = self.collectors.open_spans(&shared.catalog);
        let rows = self.ledger.interrupt(gap.start, gap.end, &open.for_ledger);
        self.record_rows(rows, shared);
        open
    }

    fn record_rows(&mut self, rows: Vec<LedgerRow>, shared: &mut Shared) {
        for row in rows.iter().filter(|row| row.is_whole_step()) {
            self.note_step(row, shared);
            self.meter_waits(row, &shared.catalog);
        }
        let leads = self.process.lead == self.process.id;
        shared.batch.facts.rows.extend(rows.into_iter().filter(|row| leads || row.step.is_some()));
        shared.batch.facts.addenda.extend(self.ledger.take_addenda());
    }
}
