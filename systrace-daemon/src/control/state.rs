//! What the control thread knows of one collector.

use std::time::{Duration, Instant, SystemTime};

use systrace_control::State;
use systrace_recording::proto::change::Mode;

use super::{guard::Storm, sampling::Schedule};
use crate::{
    collectors::{Collector, CollectorSettings, CollectorThread, Entry, GC},
    kernel::TrapCosts,
    messages::Usage,
    tracker::LinkCount,
};

/// A job pays this many times what a trap takes in a loop, as each also costs it some of its caches.
/// It is fitted to the benchmark's part `burdens`.
const INDIRECT_FACTOR: f64 = 1.25;
/// What a tracepoint takes to get to its program.
const DISPATCH_NS: u64 = 200;
/// Waits that take this share of a rank's time, and this many times what it costs to see them, are
/// what a verdict is about.
const MIN_WAIT_SHARE: f64 = 0.1;
const MIN_WAITS_PER_COST: f64 = 5.0;
/// The weight of the latest reading in the cost that is shown.
const SMOOTHING: f64 = 0.2;

/// A collector that the guard has shed is in a lesser mode, but for turns of being fully on.
#[derive(Clone, Copy)]
pub struct Shed {
    pub mode: Mode,
    /// When the next turn begins, or the present one ends.
    pub due: Instant,
    pub turn: Duration,
}

pub struct CollectorState {
    pub name: String,
    pub row: &'static Collector,
    pub mode: Mode,
    /// The user named it, so the guard leaves it alone.
    pub is_asked_for: bool,
    pub is_window: bool,
    pub settings: CollectorSettings,
    /// When the duration that the user gave is over.
    pub until: Option<Instant>,
    /// It was on by default, so when that time is over it stays on, under the guard again.
    pub stays_on: bool,
    /// Set once the guard has shed it, until it fits the budget again.
    pub shed: Option<Shed>,
    times_shed: u32,
    /// The reason for its mode, for the user.
    pub note: String,
    pub is_broken: bool,
    pub link_count: LinkCount,
    pub thread: Option<CollectorThread>,
    /// Earlier threads that are still sending their last records.
    pub closing: Vec<CollectorThread>,
    pub events: u64,
    pub lost: u64,
    /// A share of one CPU.
    pub cost: f64,
    /// The largest share of a rank's steps that is in its waits.
    pub wait_share: f64,
    /// Since it was last turned on, the time that it has cost, and that has passed.
    pub spent_ns: (f64, f64),
    pub storm: Storm,
    /// It has been told to give up its ranges, whatever its mode has become since.
    pub has_shed_ranges: bool,
}

impl CollectorState {
    pub fn new(name: String, is_window: bool) -> Self {
        Self {
            row: Collector::named(&name),
            name,
            mode: Mode::Off,
            is_asked_for: false,
            is_window,
            settings: CollectorSettings::default(),
            until: None,
            shed: None,
            times_shed: 0,
            note: String::new(),
            is_broken: false,
            link_count: LinkCount::default(),
            thread: None,
            closing: Vec::new(),
            stays_on: false,
            events: 0,
            lost: 0,
            cost: 0.0,
            wait_share: 0.0,
            spent_ns: (0.0, 0.0),
            storm: Storm::default(),
            has_shed_ranges: false,
        }
    }

    pub fn is_on(&self) -> bool {
        self.mode != Mode::Off
    }

    /// When its state is next to change by the clock.
    pub fn due(&self) -> Option<Instant> {
        self.until.or(self.shed.map(|it| it.due))
    }

    /// The mode that the guard would put it in next, if there is one.
    pub fn when_shed(&self) -> Option<Mode> {
        let mut modes = [Mode::On].iter().chain(self.row.shedding);
        let now = if self.mode == Mode::WithoutRanges { Mode::On } else { self.mode };
        modes.find(|&&mode| mode == now).and(modes.next().copied())
    }

    pub fn has_stacks_to_lose(&self) -> bool {
        self.row.shedding.contains(&Mode::Stackless)
    }

    pub fn forget_finished(&mut self) {
        for finished in self.closing.extract_if(.., |closing| closing.is_finished()) {
            (self.events, self.lost) =
                (self.events + finished.events(), self.lost + finished.lost());
        }
    }

    /// Whether it is on only for a turn, after which the guard judges it.
    pub fn is_taking_turn(&self) -> bool {
        self.shed.is_some() && self.mode == Mode::On
    }

    /// Puts it in a lesser `mode`. When it is fully on, it costs `overshoot` times what it may.
    pub fn shed_to(&mut self, mode: Mode, overshoot: f64, step: Duration) -> Schedule {
        self.times_shed += u32::from(self.is_taking_turn());
        // Nothing needs a turn of one that goes on recording, so those only become rarer.
        let overshoot = if mode == Mode::Off { overshoot } else { f64::INFINITY };
        let schedule = Schedule::new(overshoot, step, self.times_shed);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let due = Instant::now() + schedule.until_next_turn(now);
        let turn = Duration::from_secs(schedule.turn_s);
        (self.mode, self.shed) = (mode, Some(Shed { mode, due, turn }));
        schedule
    }

    /// The nanoseconds that `usage` has cost a process.
    pub fn price(&self, usage: Usage, traps: TrapCosts) -> f64 {
        let hit_ns = match self.row.entry {
            Entry::Tracepoint => DISPATCH_NS,
            Entry::Probe => traps.emulated_ns,
            Entry::Interrupt => traps.stepped_ns,
        };
        INDIRECT_FACTOR * (u64::from(usage.hits) * hit_ns + u64::from(usage.spent_ns)) as f64
    }

    /// Whether a verdict is likely to be about its waits or its collections.
    pub fn explains_steps(&self, sched: &Self) -> bool {
        let cost = self.cost + if self.row.needs_sched() { sched.cost } else { 0.0 };
        (self.row.needs_sched() || self.name == GC)
            && self.wait_share >= MIN_WAIT_SHARE.max(MIN_WAITS_PER_COST * cost)
    }

    /// Notes what the process that it cost most has paid in `elapsed_ns`.
    pub fn meter(&mut self, paid_ns: f64, elapsed_ns: f64) {
        self.cost += SMOOTHING * (paid_ns / elapsed_ns - self.cost);
        self.spent_ns = (self.spent_ns.0 + paid_ns, self.spent_ns.1 + elapsed_ns);
    }

    pub fn has_measured_cost(&self) -> bool {
        self.row.thread.is_none()
    }

    pub fn status(&self, has_sched: bool) -> systrace_control::Collector {
        let lacks_sched = self.is_on() && self.row.needs_sched() && !has_sched;
        // This and the tracker each hold one reference, and each link holds another.
        let is_attached = LinkCount::strong_count(&self.link_count) > 2;
        let threads = || self.thread.iter().chain(&self.closing);
        let state = match self.mode {
            _ if lacks_sched => State::Off,
            Mode::OverBudget if self.has_stacks_to_lose() => State::Stackless,
            Mode::On | Mode::Brief | Mode::OverBudget | Mode::WithoutRanges => State::On,
            Mode::Stackless => State::Stackless,
            Mode::Off if self.is_broken => State::Broken,
            Mode::Off if self.shed.is_some() => State::Shed,
            Mode::Off if is_attached || !self.closing.iter().all(CollectorThread::is_finished) => {
                State::Detaching
            }
            Mode::Off => State::Off,
        };
        let left = self.due().map(|then| then.saturating_duration_since(Instant::now()));
        systrace_control::Collector {
            name: self.name.clone(),
            state,
            events: self.events + threads().map(CollectorThread::events).sum::<u64>(),
            lost: self.lost + threads().map(CollectorThread::lost).sum::<u64>(),
            cost_percent: self.has_measured_cost().then_some(100.0 * self.cost),
            seconds_left: left.map(|left| left.as_secs_f64()),
            note: if lacks_sched { "it needs `sched`".into() } else { self.note.clone() },
        }
    }
}
