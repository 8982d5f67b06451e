//! Which collectors are on, as the user, the windows' timers and the budget decide.
//!
//! This has a thread of its own that never waits for the job, so a window closes on time.

mod guard;
mod metering;
mod requests;
mod sampling;
mod shedding;
mod state;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
pub use requests::DEFAULT_WINDOW;
use systrace_common::process::{SCHED_COUNTER, STACKS_COUNTER, Switches};
use systrace_control::Reply;
use systrace_recording::proto::{
    Change, CollectorStatus,
    change::{Author, Mode},
    collector_status::State,
};

use self::{guard::Guard, state::CollectorState};
use crate::{
    catalog::Catalog,
    clock,
    collectors::{COLLECTIVES, CollectorSettings, CollectorThread, ThreadContext},
    detail::Detail,
    kernel::{Hooks, TrapCosts},
    messages::{ControlCommand, RecorderMessage, Selection, TrackerMessage, status},
    target::ProcessList,
    tracker::LinkCount,
};

/// The control thread's connections to the others.
pub struct Channels {
    /// To the control thread itself.
    pub control: Sender<ControlCommand>,
    pub tracker: Sender<TrackerMessage>,
    pub recorder: SyncSender<RecorderMessage>,
    pub processes: ProcessList,
    pub is_sampling: Arc<AtomicBool>,
    pub detail: Detail,
    pub driver_root: PathBuf,
}

pub struct CollectorControl {
    catalog: Arc<Catalog>,
    hooks: Hooks,
    /// Indexed by collector number.
    collectors: Vec<CollectorState>,
    guard: Option<Guard>,
    trap_costs: TrapCosts,
    /// How long a step takes, as of the last metering.
    step: Duration,
    channels: Channels,
    pub folder: String,
    started: Instant,
}

impl CollectorControl {
    /// Every collector starts out off.
    pub fn new(
        catalog: Arc<Catalog>,
        hooks: Hooks,
        budget: Option<f64>,
        trap_costs: TrapCosts,
        channels: Channels,
    ) -> Self {
        let collector = |name: &String| CollectorState::new(name.clone(), catalog.is_window(name));
        let collectors = catalog.collectors.iter().map(collector).collect();
        let (guard, folder, now) = (budget.map(Guard::new), String::new(), Instant::now());
        let step = Duration::ZERO;
        Self { catalog, hooks, collectors, guard, trap_costs, step, channels, folder, started: now }
    }

    /// Turns on all but those that are `off`, and returns what then holds for all processes.
    /// It fails only for those that the user has `asked_for`.
    pub fn set_up(
        &mut self,
        is_off: impl Fn(&str) -> bool,
        mut asked_for: BTreeMap<String, CollectorSettings>,
    ) -> Result<Vec<CollectorStatus>> {
        let mut statuses = Vec::new();
        for number in 0..self.collectors.len() {
            let name = self.collectors[number].name.clone();
            let settings = asked_for.remove(&name);
            let collector = &mut self.collectors[number];
            (collector.is_asked_for, collector.settings) =
                (settings.is_some(), settings.unwrap_or_default());
            let outcome = match (!is_off(&name)).then(|| self.start(number)) {
                None => (State::Disabled, String::new()),
                Some(Ok(())) if self.collectors[number].row.needs_sched() && !self.has_sched() => {
                    (State::Broken, "that needs `sched`, which is off".into())
                }
                Some(Ok(())) => (State::Attached, String::new()),
                Some(Err(error)) if self.collectors[number].is_window => {
                    return Err(error.context(format!("cannot turn `{name}` on")));
                }
                Some(Err(error)) => {
                    log::warn!("the {name} collector is off: {error:#}");
                    (State::Broken, format!("{error:#}"))
                }
            };
            let collector = &self.collectors[number];
            // For a collector that has only probes, the tracker reports each process.
            if !collector.is_window
                && (outcome.0 != State::Attached || !collector.row.hooks.is_empty())
            {
                statuses.push(status(0, &name, self.catalog.sees(&name), outcome));
            }
        }
        self.apply();
        Ok(statuses)
    }

    pub fn has_sched(&self) -> bool {
        self.collectors[usize::from(SCHED_COUNTER)].is_on()
    }

    pub fn selection(&self) -> Selection {
        let off = self.collectors.iter().filter(|collector| !collector.is_on());
        let pids = |collector: &CollectorState| {
            Some((collector.name.clone(), collector.settings.pids.clone()?))
        };
        Selection {
            off: off.map(|collector| collector.name.clone()).collect(),
            pids: self.collectors.iter().filter_map(pids).collect(),
            is_without_ranges: self.collectors.iter().any(|it| it.has_shed_ranges),
        }
    }

    pub fn link_counts(&self) -> Vec<LinkCount> {
        self.collectors.iter().map(|collector| collector.link_count.clone()).collect()
    }

    /// Works until it is told to stop. The programs stay attached until the result is dropped.
    pub fn run(mut self, commands: &Receiver<ControlCommand>) -> Hooks {
        self.started = Instant::now();
        for number in 0..self.collectors.len() {
            let CollectorState { is_window, is_asked_for, settings, .. } = &self.collectors[number];
            let limit = settings.duration;
            if *is_window && *is_asked_for {
                self.announce(number, Author::User);
            }
            self.collectors[number].until = deadline(limit);
        }
        loop {
            let due = self.collectors.iter().filter_map(CollectorState::due).min();
            let timeout =
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match commands.recv_timeout(timeout) {
                Ok(ControlCommand::Status(reply)) => drop(reply.send(Reply::Status(self.status()))),
                Ok(ControlCommand::Enable(name, settings, reply)) => {
                    self.open(&name, &settings, reply)
                }
                Ok(ControlCommand::Investigate(name, settings)) => {
                    self.investigate(&name, &settings)
                }
                Ok(ControlCommand::Disable(name, reply)) => {
                    drop(reply.send(self.disable(&name).unwrap_or_else(requests::refusal)));
                }
                Ok(ControlCommand::Attached { collector, outcomes, reply }) => {
                    drop(reply.send(self.confirm(collector, &outcomes)));
                }
                Ok(ControlCommand::Metered(metering)) => self.meter(&metering),
                Err(RecvTimeoutError::Timeout) => {}
                Ok(ControlCommand::Stop) | Err(RecvTimeoutError::Disconnected) => {
                    return self.hooks;
                }
            }
            self.run_timers();
        }
    }

    fn run_timers(&mut self) {
        let is_due = |then: &mut Instant| *then <= Instant::now();
        for number in 0..self.collectors.len() {
            let collector = &mut self.collectors[number];
            collector.forget_finished();
            if collector.until.take_if(is_due).is_some() {
                if collector.stays_on {
                    collector.is_asked_for = false;
                    self.pin_detail();
                } else {
                    self.turn_off(number, Author::Timer);
                }
            } else if collector.shed.is_some_and(|mut it| is_due(&mut it.due)) {
                self.toggle_sampling(number);
            }
        }
    }

    /// Attaches a collector's hooks and starts its thread. [`Self::apply`] must follow.
    fn start(&mut self, number: usize) -> Result<()> {
        let (has_sched, Channels { recorder, processes, driver_root, detail, .. }) =
            (self.has_sched(), &self.channels);
        let collector = &mut self.collectors[number];
        let mut start = || {
            if has_sched || !collector.row.needs_sched() {
                collector.row.hooks.iter().try_for_each(|hook| self.hooks.attach(hook))?;
            }
            let context = ThreadContext::new(
                recorder.clone(),
                processes.clone(),
                driver_root.clone(),
                detail.clone(),
            );
            collector.row.thread.map(|start| start(&collector.settings, context)).transpose()
        };
        let thread = start().inspect_err(|error| {
            (collector.is_broken, collector.note) = (!collector.is_window, format!("{error:#}"));
        })?;
        let limit = thread.as_ref().and_then(|thread| thread.limit.clone());
        collector.note = [collector.settings.text.clone()]
            .into_iter()
            .chain(limit)
            .filter(|it| !it.is_empty())
            .collect::<Vec<_>>()
            .join(". ");
        (collector.mode, collector.thread, collector.is_broken) = (Mode::On, thread, false);
        (collector.spent_ns, collector.has_shed_ranges) = ((0.0, 0.0), false);
        Ok(())
    }

    fn turn_off(&mut self, number: usize, author: Author) {
        let collector = &mut self.collectors[number];
        (collector.mode, collector.until, collector.shed) = (Mode::Off, None, None);
        collector.thread.iter_mut().for_each(CollectorThread::close);
        collector.closing.extend(collector.thread.take());
        let (paid_ns, elapsed_ns) = collector.spent_ns;
        let has_cost = collector.is_window && collector.has_measured_cost() && elapsed_ns > 0.0;
        let cost =
            has_cost.then(|| format!("it cost {:.1}% of a CPU", 100.0 * paid_ns / elapsed_ns));
        collector.note = cost.unwrap_or_default();
        self.apply();
        self.announce(number, author);
    }

    /// Brings the kernel and the other threads in line with the collectors' modes.
    fn apply(&mut self) {
        let bits = |is_set: &dyn Fn(&CollectorState) -> bool| {
            let set = self.collectors.iter().enumerate().filter(|(_, collector)| is_set(collector));
            set.fold(0, |bits, (number, _)| bits | 1 << number)
        };
        let switches = Switches {
            off: bits(&|collector| !collector.is_on()),
            stackless: bits(&|collector| {
                matches!(collector.mode, Mode::Stackless | Mode::OverBudget)
            }),
        };
        let has_sched = self.has_sched();
        let working =
            self.collectors.iter().filter(|it| it.is_on() && (has_sched || !it.row.needs_sched()));
        let wanted: Vec<_> = working.flat_map(|it| it.row.hooks).copied().collect();
        let switched = self.hooks.switch(switches);
        self.hooks.retain(&wanted);
        if let Err(error) =
            switched.and(wanted.iter().try_for_each(|&hook| self.hooks.attach(hook)))
        {
            log::warn!("cannot switch the collectors: {error:#}");
        }
        let is_sampling = self.collectors[usize::from(STACKS_COUNTER)].is_on();
        self.channels.is_sampling.store(is_sampling, Ordering::Relaxed);
        if !self.selection().is_on(COLLECTIVES) {
            self.channels.detail.note_lack_of_collectives();
        }
        self.pin_detail();
        let _ = self.channels.tracker.send(TrackerMessage::Selected(self.selection()));
    }

    /// Whoever has asked for a collector wants to see what goes on around its events too.
    fn pin_detail(&self) {
        let is_asked_for = self.collectors.iter().any(|it| it.is_asked_for && it.is_on());
        self.channels.detail.pin(self.guard.is_none() || is_asked_for);
    }

    /// Writes a collector's present mode to the recording.
    fn announce(&self, number: usize, author: Author) {
        let CollectorState { name, mode, note, settings, .. } = &self.collectors[number];
        let change = Change {
            time_ns: clock::now_ns(),
            collector: name.clone(),
            mode: (*mode).into(),
            author: author.into(),
            detail: note.clone(),
        };
        let _ = self.channels.recorder.send(RecorderMessage::Switched {
            collector: number,
            change,
            shortest_ns: settings.shortest_ns,
        });
    }
}

fn deadline(limit: Option<Duration>) -> Option<Instant> {
    limit.filter(|limit| !limit.is_zero()).map(|limit| Instant::now() + limit)
}
