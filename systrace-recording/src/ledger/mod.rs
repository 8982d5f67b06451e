//! The step ledger: every nanosecond of a step goes to exactly one column.

mod anchor;
mod boundary;
mod columns;
mod graphs;
mod inference;
mod late;
mod launches;
mod owner;
mod summary;
pub mod total;

use std::{collections::BTreeSet, mem};

pub(crate) use anchor::Anchor;
pub use columns::{COLUMNS, has_column};
pub use inference::ModelCall;
pub(crate) use launches::move_launch_waits;
pub use summary::{StepSummary, Steps};

use self::{
    boundary::{Boundaries, Boundary},
    graphs::Graphs,
    inference::Inference,
    late::Late,
    owner::{Claim, Interval, owners},
};
use crate::Sample;
use crate::{
    Column, End, Event, Kind, Role, arg,
    proto::{Addendum, LedgerRow, Share},
};

/// The length of a row before the first step.
const STEPLESS_ROW_NS: u64 = 1_000_000_000;
const MAX_RUN_QUEUE_DELAY_NS: u64 = 10_000_000_000;

/// A stretch in which a thread was seen to have a CPU.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct OnCpu {
    pub tid: u32,
    pub start_ns: u64,
    /// When it left; `u64::MAX` if it has not.
    pub end_ns: u64,
}

/// What has begun in a process and not ended.
#[derive(Debug, Default)]
#[expect(missing_docs, reason = "the names say it")]
pub struct InFlight {
    pub spans: Vec<Event>,
    pub on_cpu: Vec<OnCpu>,
}

/// Turns the spans of one process, as they begin and end, into [`LedgerRow`]s.
#[derive(Debug, Default)]
pub struct Ledger {
    boundaries: Boundaries,
    graphs: Graphs,
    /// Set while its rows are calls of a model.
    inference: Option<Inference>,
    has_trained: bool,
    /// Threads that run backward for the one that steps.
    helpers: BTreeSet<u32>,
    /// Threads that may prove to be the one that steps. Others' intervals are not kept.
    candidates: BTreeSet<u32>,
    intervals: Vec<Interval>,
    collective_ends: Vec<u64>,
    enqueues: Vec<u64>,
    /// How many collectives the row has enqueued, and the sum of their times.
    row_enqueues: (u128, u128),
    /// Additions to totals, as time, name and amount.
    amounts: Vec<(u64, &'static str, u64)>,
    late: Late,
    /// A collective is on the device, and nothing has waited for that yet.
    has_enqueued: bool,
    /// The row being filled. It is accounted for up to its `end_ns`.
    row: LedgerRow,
    shares: [u64; COLUMNS.len()],
    /// The number and start of the last step that was seen to begin.
    last_step: Option<(u64, u64)>,
    typical_step_ns: Option<u64>,
}

impl Ledger {
    /// Starts at `start_ns`. Until a thread steps, the rows are about `main_tid`.
    pub fn new(process: u32, main_tid: u32, start_ns: u64) -> Self {
        let (tid, end_ns) = (main_tid, start_ns);
        let row = LedgerRow { process, tid, start_ns, end_ns, ..LedgerRow::default() };
        Self { candidates: [main_tid].into(), row, ..Self::default() }
    }

    /// Notes that `tid` runs backward on behalf of other threads.
    pub fn add_helper(&mut self, tid: u32) {
        self.graphs.note_training();
        self.helpers.insert(tid);
        self.candidates.insert(tid);
    }

    /// The threads whose time its rows may come to hold.
    pub fn threads(&self) -> impl Iterator<Item = u32> {
        self.candidates.iter().copied()
    }

    /// Notes that a thread is gone, and its number free for another.
    pub fn thread_ended(&mut self, tid: u32) {
        self.helpers.remove(&tid);
        self.candidates.remove(&tid);
    }

    /// Notes that a stage or call began. [`Self::ended`] must follow.
    pub fn began(&mut self, role: Role, tid: u32) {
        if matches!(role, Role::Backward | Role::Optimizer) {
            self.end_inference();
        }
        self.candidates.insert(tid);
        self.boundaries.began(role, tid);
        self.graphs.began(role);
    }

    /// Notes that a span ended, in whatever way.
    pub fn ended(&mut self, span: &Event) {
        let Kind::Span { role, end_ns, end } = span.kind else { return };
        let seen_end_ns = end_ns.filter(|_| matches!(end, End::Returned | End::Unwound));
        let boundary = seen_end_ns.map(|time_ns| Boundary { time_ns, tid: span.tid });
        self.boundaries.ended(role, boundary);
        match role {
            Role::Graph if self.graphs.ends_a_step(span.number(arg::GRAPH).unwrap_or(0)) => {
                boundary.into_iter().for_each(|end| self.boundaries.graph_ended(end));
            }
            Role::Collective if span.arg(arg::CALL).is_some() => {
                self.has_enqueued = true;
                self.enqueues.push(span.origin_ns());
            }
            // A send or receive returns at once, so its end is not the same moment on other ranks.
            Role::Collective if span.arg(arg::PEER).is_some() => {}
            // Where collectives are only enqueued, DDP's wait for them only orders streams.
            Role::PeerWait if self.has_enqueued && self.helpers.contains(&span.tid) => return,
            Role::Collective => self.collective_ends.extend(seen_end_ns),
            Role::DeviceWait if mem::take(&mut self.has_enqueued) => {
                self.collective_ends.extend(seen_end_ns)
            }
            _ => {}
        }
        if let Some(end_ns) = end_ns.filter(|_| self.candidates.contains(&span.tid)) {
            self.intervals.extend(interval(span, end_ns));
        }
    }

    /// From now on, only [`Self::step_call_ended`] ends a step.
    pub fn expect_step_calls(&mut self) {
        self.end_inference();
        self.boundaries.go_by_calls();
    }

    /// Notes that the function which makes up a step has ended. Optimizers end none after that.
    pub fn step_call_ended(&mut self, tid: u32, time_ns: u64) {
        self.end_inference();
        self.boundaries.call_ended(Boundary { time_ns, tid });
    }

    /// Notes time that a thread spent on a CPU.
    pub fn ran(&mut self, on_cpu: OnCpu) {
        if self.candidates.contains(&on_cpu.tid) {
            self.intervals.push(on_cpu.into());
        }
    }

    /// Adds to a [total] of the row that holds `time_ns`, or of the next if that is closed.
    pub fn add(&mut self, name: &'static str, amount: u64, time_ns: u64) {
        self.amounts.extend((amount > 0).then_some((time_ns, name, amount)));
    }

    /// Notes a kernel, in the row that launched it, even if that is closed.
    pub fn ran_on_device(&mut self, work: &Event) {
        let Some(end_ns) = work.end_ns().filter(|_| work.role() == Some(Role::Kernel)) else {
            return;
        };
        let time_ns = work.origin_ns();
        for (name, amount) in [(total::KERNELS, 1), (total::KERNEL_TIME, end_ns - work.start_ns)] {
            self.add_late(name, amount, time_ns);
        }
    }

    /// Notes a sample that found its thread in a launch, even if its row is closed.
    pub fn sampled_in_launch(&mut self, sample: &Event) {
        let counts = sample.tid == self.row.tid || self.helpers.contains(&sample.tid);
        let Some(Sample { is_blocked, period_ns, count }) = sample.as_sample().filter(|_| counts)
        else {
            return;
        };
        let name = if is_blocked { total::BLOCKED_IN_LAUNCH } else { total::RUNNING_IN_LAUNCH };
        (0..count)
            .for_each(|tick| self.add_late(name, period_ns, sample.start_ns + tick * period_ns));
    }

    fn add_late(&mut self, name: &'static str, amount: u64, time_ns: u64) {
        if time_ns < self.row.start_ns {
            self.late.add(name, amount, time_ns);
        } else {
            self.add(name, amount, time_ns);
        }
    }

    /// What is to be added to rows that were given out.
    pub fn take_addenda(&mut self) -> impl Iterator<Item = Addendum> + use<> {
        self.late.take(self.row.process)
    }

    /// The rows that are complete, given that everything up to `now_ns` has been added.
    pub fn advance(&mut self, now_ns: u64, in_flight: &InFlight) -> Vec<LedgerRow> {
        // The end of a wait for a CPU can come to light late, so time in one is not yet certain.
        let is_queued =
            |span: &&Event| span.tid == self.row.tid && span.role() == Some(Role::RunQueue);
        let queued_ns = in_flight.spans.iter().find(is_queued).map_or(now_ns, |span| span.start_ns);
        self.boundaries.tick(now_ns);
        self.account(
            queued_ns.clamp(now_ns.saturating_sub(MAX_RUN_QUEUE_DELAY_NS), now_ns),
            in_flight,
        )
    }

    /// Accounts for all decided steps, and for the time after them up to `until_ns`.
    fn account(&mut self, until_ns: u64, in_flight: &InFlight) -> Vec<LedgerRow> {
        if self.inference.is_some() {
            return self.account_for_inference(until_ns, in_flight);
        }
        let mut rows = Vec::new();
        let mut timeline = self.timeline(self.row.tid, in_flight);
        for Boundary { time_ns, tid } in self.boundaries.take() {
            if self.row.step.is_none() {
                self.fill_until(time_ns, &timeline, &mut rows);
            }
            if mem::replace(&mut self.row.tid, tid) != tid {
                timeline = self.timeline(tid, in_flight);
            }
            self.fill_until(time_ns, &timeline, &mut rows);
            self.begin_step(&mut rows);
        }
        let certain_ns =
            self.boundaries.undecided_ns().map_or(until_ns, |time_ns| time_ns.min(until_ns));
        self.fill_until(certain_ns, &timeline, &mut rows);
        self.intervals.retain(|interval| interval.end_ns > self.row.end_ns);
        rows
    }

    fn timeline(&self, tid: u32, in_flight: &InFlight) -> Vec<(u64, Column)> {
        let spans = in_flight.spans.iter().filter_map(|span| interval(span, u64::MAX));
        let open = Vec::from_iter(spans.chain(in_flight.on_cpu.iter().map(|&it| it.into())));
        owners(self.intervals.iter().chain(&open), tid, &self.helpers)
    }

    /// The last rows before a gap in the events from `from_ns` to `to_ns`, or before the end.
    /// `in_flight` is what was open at `from_ns`.
    pub fn interrupt(&mut self, from_ns: u64, to_ns: u64, in_flight: &InFlight) -> Vec<LedgerRow> {
        self.boundaries.interrupt();
        let mut rows = self.account(from_ns, in_flight);
        let last = self.cut(true);
        let has_seconds = self.last_step.is_none() && self.inference.is_none();
        rows.extend(
            (last.step.is_some() || has_seconds && last.end_ns > last.start_ns).then_some(last),
        );
        self.row.start_ns = to_ns.max(self.row.end_ns);
        self.row.end_ns = self.row.start_ns;
        self.intervals.clear();
        self.collective_ends.clear();
        self.enqueues.clear();
        rows
    }

    fn fill_until(&mut self, time_ns: u64, timeline: &[(u64, Column)], rows: &mut Vec<LedgerRow>) {
        while self.last_step.is_none() && self.row.start_ns + STEPLESS_ROW_NS <= time_ns {
            self.account_until(self.row.start_ns + STEPLESS_ROW_NS, timeline);
            rows.push(self.cut(false));
        }
        self.account_until(time_ns, timeline);
    }

    fn account_until(&mut self, time_ns: u64, timeline: &[(u64, Column)]) {
        let mut next = timeline.partition_point(|&(edge_ns, _)| edge_ns <= self.row.end_ns);
        while self.row.end_ns < time_ns {
            let owner =
                next.checked_sub(1).map_or(Column::Unexplained, |current| timeline[current].1);
            let until_ns = timeline.get(next).map_or(time_ns, |&(edge_ns, _)| edge_ns.min(time_ns));
            self.shares[owner as usize] += until_ns - self.row.end_ns;
            self.row.end_ns = until_ns;
            next += 1;
        }
        let ended = self.collective_ends.extract_if(.., |end_ns| *end_ns <= time_ns).max();
        self.row.synchronised_ns = self.row.synchronised_ns.max(ended);
        for at_ns in self.enqueues.extract_if(.., |at_ns| *at_ns <= time_ns) {
            self.row.enqueued_ns = self.row.enqueued_ns.max(Some(at_ns));
            self.row_enqueues = (self.row_enqueues.0 + 1, self.row_enqueues.1 + u128::from(at_ns));
        }
        for (_, name, amount) in self.amounts.extract_if(.., |(at_ns, ..)| *at_ns < time_ns) {
            match self.row.totals.get_mut(name) {
                Some(total) => *total = total.saturating_add(amount),
                None => drop(self.row.totals.insert(name.into(), amount)),
            }
        }
    }

    fn begin_step(&mut self, rows: &mut Vec<LedgerRow>) {
        let ended = self.cut(false);
        let step = match (ended.step, self.last_step) {
            (Some(step), _) => {
                let length_ns = ended.end_ns - ended.start_ns;
                self.typical_step_ns =
                    Some(self.typical_step_ns.map_or(length_ns, |ns| (7 * ns + length_ns) / 8));
                rows.push(ended);
                step + 1
            }
            (None, Some((step, start_ns))) => {
                self.row.after_loss = true;
                let elapsed_ns = self.row.start_ns - start_ns;
                let steps =
                    self.typical_step_ns.and_then(|ns| (elapsed_ns + ns / 2).checked_div(ns));
                step + steps.unwrap_or(1).max(1)
            }
            (None, None) => 0,
        };
        self.row.step = Some(step);
        self.last_step = Some((step, self.row.start_ns));
    }

    /// Ends the row where it is accounted for, and starts one without a step there.
    fn cut(&mut self, partial: bool) -> LedgerRow {
        let LedgerRow { process, tid, start_ns, end_ns, .. } = self.row;
        self.late.closed(start_ns..end_ns);
        let next = LedgerRow { process, tid, start_ns: end_ns, end_ns, ..LedgerRow::default() };
        let shares = mem::take(&mut self.shares);
        let share = |column: Column| Share { column: column.into(), ns: shares[column as usize] };
        let shares = COLUMNS.into_iter().map(share).filter(|share| share.ns > 0).collect();
        let (count, sum_ns) = mem::take(&mut self.row_enqueues);
        let mean_enqueue_lead_ns =
            self.row.enqueued_ns.unwrap_or(0) - sum_ns.checked_div(count).unwrap_or(0) as u64;
        LedgerRow { partial, shares, mean_enqueue_lead_ns, ..mem::replace(&mut self.row, next) }
    }
}

impl LedgerRow {
    /// Whether it is a step that was seen from end to end.
    pub fn is_whole_step(&self) -> bool {
        self.step.is_some() && !self.partial
    }

    /// The time that a column has of it.
    pub fn ns(&self, column: Column) -> u64 {
        self.shares.iter().find(|share| share.column() == column).map_or(0, |share| share.ns)
    }
}

fn interval(span: &Event, end_ns: u64) -> Option<Interval> {
    let claim = Claim::of(span.role()?)?;
    Some(Interval { tid: span.tid, claim, start_ns: span.start_ns, end_ns })
}

impl From<OnCpu> for Interval {
    fn from(OnCpu { tid, start_ns, end_ns }: OnCpu) -> Self {
        Self { tid, claim: Claim::Column(Column::Running), start_ns, end_ns }
    }
}
