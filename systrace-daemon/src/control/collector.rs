//! What the switchboard knows of one collector.

use std::time::{Duration, Instant};

use systrace_common::process::{GC_COUNTER, IO_CALLS_COUNTER, PYTHON_COUNTER, STACKS_COUNTER};
use systrace_control::State;
use systrace_recording::proto::change::Mode;

use super::{Usage, settings::Wishes};
use crate::{
    catalog::{
        ACTIVITY, COUNTERS, FTRACE, GIL, IO, IO_CALLS, LOCKS, MEMORY, PAGING, PYTHON, SCHED,
        STACKS, STAGES, TELEMETRY,
    },
    kernel::Hook,
    tracker::Tally,
    windows::Running,
};

const FIRST_RETRY: Duration = Duration::from_secs(15);
const LAST_RETRY: Duration = Duration::from_secs(600);
/// What a tracepoint takes to get to its program.
const DISPATCH_NS: u64 = 200;
/// A timer's interrupt, which a program cannot see either. It is about as dear as a trap.
const TRAPPING: [u16; 3] = [STACKS_COUNTER, PYTHON_COUNTER, GC_COUNTER];
/// The weight of the latest reading in the cost that is shown.
const SMOOTHING: f64 = 0.2;

pub struct Collector {
    pub name: String,
    pub mode: Mode,
    /// The user named it, so the guard leaves it alone.
    pub is_asked_for: bool,
    pub is_window: bool,
    pub wishes: Wishes,
    /// When the user's time for it is over.
    pub until: Option<Instant>,
    /// It was on by default, and then only goes back to that.
    pub outlasts_its_time: bool,
    /// When the guard is to undo what it did to it.
    pub retry: Option<Instant>,
    patience: Duration,
    /// Why it is as it is.
    pub note: String,
    pub is_broken: bool,
    pub tally: Tally,
    /// The thread of a window that has one.
    pub running: Option<Running>,
    pub closing: Vec<Running>,
    pub events: u64,
    pub lost: u64,
    /// A share of one CPU.
    cost: f64,
    /// Since it was last turned on, the time that it has cost, and that has passed.
    pub spent_ns: (f64, f64),
}

impl Collector {
    pub fn new(name: String, is_window: bool) -> Self {
        Self {
            name,
            mode: Mode::Off,
            is_asked_for: false,
            is_window,
            wishes: Wishes::default(),
            until: None,
            retry: None,
            patience: FIRST_RETRY,
            note: String::new(),
            is_broken: false,
            tally: Tally::default(),
            running: None,
            closing: Vec::new(),
            outlasts_its_time: false,
            events: 0,
            lost: 0,
            cost: 0.0,
            spent_ns: (0.0, 0.0),
        }
    }

    pub fn is_on(&self) -> bool {
        self.mode != Mode::Off
    }

    pub fn hooks(&self) -> &'static [Hook] {
        match &*self.name {
            SCHED => &[Hook::Scheduler],
            STACKS => &[Hook::Timers],
            GIL | IO => &[Hook::Waits],
            LOCKS => &[Hook::Waits, Hook::Wakers],
            PAGING => &[Hook::Waits, Hook::Paging],
            IO_CALLS => &[Hook::FileCalls],
            _ => &[],
        }
    }

    /// Only the scheduler's events end its waits.
    pub fn needs_sched(&self) -> bool {
        self.hooks().contains(&Hook::Waits)
    }

    /// What the guard can do to it next. It keeps steps, and frees.
    pub fn when_shed(&self) -> Option<Mode> {
        match (&*self.name, self.mode) {
            (_, Mode::Off | Mode::OverBudget) => None,
            (SCHED | STACKS | ACTIVITY, _) => Some(Mode::Off),
            (STAGES, _) | (MEMORY | PYTHON, Mode::Stackless) => Some(Mode::OverBudget),
            (_, Mode::On) => Some(Mode::Stackless),
            (_, Mode::Stackless) => Some(Mode::Off),
        }
    }

    pub fn forget_finished(&mut self) {
        for finished in self.closing.extract_if(.., |closing| closing.is_finished()) {
            (self.events, self.lost) =
                (self.events + finished.events(), self.lost + finished.lost());
        }
    }

    /// It waits twice as long each time.
    pub fn plan_retry(&mut self) {
        if self.retry.is_none() {
            self.retry = Some(Instant::now() + self.patience);
            self.patience = LAST_RETRY.min(2 * self.patience);
        }
    }

    /// `number` is its own.
    pub fn price(number: usize, usage: Usage, trap_ns: u64) -> f64 {
        let traps = number > IO_CALLS_COUNTER.into() || TRAPPING.contains(&(number as u16));
        let hit_ns = if traps { trap_ns } else { DISPATCH_NS };
        (u64::from(usage.hits) * hit_ns + u64::from(usage.spent_ns)) as f64
    }

    /// Notes what the process that it cost most has paid in `elapsed_ns`.
    pub fn meter(&mut self, paid_ns: f64, elapsed_ns: f64) {
        self.cost += SMOOTHING * (paid_ns / elapsed_ns - self.cost);
        self.spent_ns = (self.spent_ns.0 + paid_ns, self.spent_ns.1 + elapsed_ns);
    }

    pub fn has_measured_cost(&self) -> bool {
        !matches!(&*self.name, FTRACE | COUNTERS | TELEMETRY)
    }

    pub fn status(&self, has_sched: bool) -> systrace_control::Collector {
        let lacks_sched = self.is_on() && self.needs_sched() && !has_sched;
        // The tracker has a clone too.
        let is_attached = Tally::strong_count(&self.tally) > 2;
        let threads = || self.running.iter().chain(&self.closing);
        let state = match self.mode {
            _ if lacks_sched => State::Off,
            Mode::On | Mode::OverBudget => State::On,
            Mode::Stackless => State::Stackless,
            Mode::Off if self.is_broken => State::Broken,
            Mode::Off if self.retry.is_some() => State::Shed,
            Mode::Off if is_attached || !self.closing.iter().all(Running::is_finished) => {
                State::Detaching
            }
            Mode::Off => State::Off,
        };
        let left =
            self.until.or(self.retry).map(|then| then.saturating_duration_since(Instant::now()));
        systrace_control::Collector {
            name: self.name.clone(),
            state,
            events: self.events + threads().map(Running::events).sum::<u64>(),
            lost: self.lost + threads().map(Running::lost).sum::<u64>(),
            cost_percent: self.has_measured_cost().then_some(100.0 * self.cost),
            seconds_left: left.map(|left| left.as_secs_f64()),
            note: if lacks_sched { "it needs `sched`".into() } else { self.note.clone() },
        }
    }
}
