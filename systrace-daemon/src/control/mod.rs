//! The switchboard: which collectors are on, as the user, the clock and the guard will have it.
//!
//! It has a thread of its own that never waits for the job, so a window closes on time.

mod backend;
mod collector;
mod guard;
mod metering;
mod requests;
mod settings;
mod socket;
pub mod sys_trace;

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
pub use backend::Backend;
pub use settings::{Wishes, keys};
pub use socket::Server;
use systrace_common::process::{COUNTERS as NUMBERS, SCHED_COUNTER, STACKS_COUNTER, Switches};
use systrace_control::{Reply, Settings};
use systrace_recording::proto::{
    Change, CollectorStatus,
    change::{Author, Mode},
    collector_status::State,
};
use tokio::sync::oneshot;

use self::{collector::Collector, guard::Guard};
use crate::{
    catalog::{COUNTERS, Catalog, FTRACE, TELEMETRY},
    clock,
    kernel::Hooks,
    recorder::News,
    telemetry,
    tracker::{Notice, Outcome, Selection, Tally, status},
    windows::{Outlet, Roster, Running, counters, ftrace},
};

pub enum Order {
    Status(oneshot::Sender<Reply>),
    /// These two name a collector.
    Enable(String, Settings, oneshot::Sender<Reply>),
    Disable(String, oneshot::Sender<Reply>),
    /// From the tracker: it has done what a request called for, with these outcomes.
    Attached {
        collector: usize,
        outcomes: Vec<Outcome>,
        reply: oneshot::Sender<Reply>,
    },
    /// From the recorder: by process and collector, what has happened in so many nanoseconds.
    Metered(Vec<(u32, [Usage; NUMBERS])>, u64),
    Stop,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub hits: u32,
    pub spent_ns: u32,
    pub lost: u32,
}

/// The switchboard's lines to the other threads.
pub struct Wiring {
    pub orders: Sender<Order>,
    pub notices: Sender<Notice>,
    pub news: SyncSender<News>,
    pub roster: Roster,
    pub is_sampling: Arc<AtomicBool>,
    pub driver_root: PathBuf,
}

pub struct Switchboard {
    catalog: Arc<Catalog>,
    hooks: Hooks,
    /// By their numbers.
    collectors: Vec<Collector>,
    guard: Option<Guard>,
    trap_ns: u64,
    wiring: Wiring,
    pub folder: String,
    started: Instant,
}

impl Switchboard {
    /// All is off.
    pub fn new(
        catalog: Arc<Catalog>,
        hooks: Hooks,
        budget: Option<f64>,
        trap_ns: u64,
        wiring: Wiring,
    ) -> Self {
        let collector = |name: &String| Collector::new(name.clone(), catalog.is_window(name));
        let collectors = catalog.collectors.iter().map(collector).collect();
        let (guard, folder, now) = (budget.map(Guard::new), String::new(), Instant::now());
        Self { catalog, hooks, collectors, guard, trap_ns, wiring, folder, started: now }
    }

    /// Turns on all but those that are `off`, and returns what then holds for all processes.
    /// It fails only for those that the user has `asked_for`.
    pub fn set_up(
        &mut self,
        is_off: impl Fn(&str) -> bool,
        mut asked_for: BTreeMap<String, Wishes>,
    ) -> Result<Vec<CollectorStatus>> {
        let mut statuses = Vec::new();
        for number in 0..self.collectors.len() {
            let name = self.collectors[number].name.clone();
            let wishes = asked_for.remove(&name);
            let collector = &mut self.collectors[number];
            (collector.is_asked_for, collector.wishes) =
                (wishes.is_some(), wishes.unwrap_or_default());
            let outcome = match (!is_off(&name)).then(|| self.start(number)) {
                None => (State::Disabled, String::new()),
                Some(Ok(())) if self.collectors[number].needs_sched() && !self.has_sched() => {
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
            // Where the others are attached is the tracker's to say.
            if !collector.is_window
                && (outcome.0 != State::Attached || !collector.hooks().is_empty())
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
        let pids =
            |collector: &Collector| Some((collector.name.clone(), collector.wishes.pids.clone()?));
        Selection {
            off: off.map(|collector| collector.name.clone()).collect(),
            pids: self.collectors.iter().filter_map(pids).collect(),
        }
    }

    pub fn tallies(&self) -> Vec<Tally> {
        self.collectors.iter().map(|collector| collector.tally.clone()).collect()
    }

    /// Works until it is told to stop. The programs stay attached until the result is dropped.
    pub fn run(mut self, orders: &Receiver<Order>) -> Hooks {
        self.started = Instant::now();
        for number in 0..self.collectors.len() {
            let Collector { is_window, is_asked_for, wishes, .. } = &self.collectors[number];
            let limit = wishes.duration;
            if *is_window && *is_asked_for {
                self.announce(number, Author::User);
            }
            self.collectors[number].until = deadline(limit);
        }
        loop {
            let due =
                self.collectors.iter().flat_map(|it| it.until.into_iter().chain(it.retry)).min();
            let patience =
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match orders.recv_timeout(patience) {
                Ok(Order::Status(reply)) => drop(reply.send(Reply::Status(self.status()))),
                Ok(Order::Enable(name, settings, reply)) => self.open(&name, &settings, reply),
                Ok(Order::Disable(name, reply)) => {
                    drop(reply.send(self.disable(&name).unwrap_or_else(requests::refusal)));
                }
                Ok(Order::Attached { collector, outcomes, reply }) => {
                    drop(reply.send(self.confirm(collector, &outcomes)));
                }
                Ok(Order::Metered(usages, elapsed_ns)) => self.meter(&usages, elapsed_ns as f64),
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Order::Stop) | Err(RecvTimeoutError::Disconnected) => return self.hooks,
            }
            self.keep_time();
        }
    }

    fn keep_time(&mut self) {
        let is_due = |then: &mut Instant| *then <= Instant::now();
        for number in 0..self.collectors.len() {
            let collector = &mut self.collectors[number];
            collector.forget_finished();
            if collector.until.take_if(is_due).is_some() {
                if collector.outlasts_its_time {
                    collector.is_asked_for = false;
                } else {
                    self.turn_off(number, Author::Timer);
                }
            } else if collector.retry.take_if(is_due).is_some() && self.start(number).is_ok() {
                self.apply();
                self.announce(number, Author::Guard);
            }
        }
    }

    /// Gets a collector going, short of what [`Self::apply`] does.
    fn start(&mut self, number: usize) -> Result<()> {
        let (has_sched, Wiring { news, roster, driver_root, .. }) =
            (self.has_sched(), &self.wiring);
        let collector = &mut self.collectors[number];
        let mut start = || {
            let hooks = if collector.needs_sched() && !has_sched { &[] } else { collector.hooks() };
            hooks.iter().try_for_each(|&hook| self.hooks.attach(hook))?;
            let outlet = Outlet::new(news.clone(), roster.clone());
            anyhow::Ok(match &*collector.name {
                FTRACE => Some(ftrace::open(&collector.wishes.ftrace, outlet)?),
                COUNTERS => Some(counters::open(
                    collector.wishes.pids.clone(),
                    &collector.wishes.counters,
                    outlet,
                )?),
                TELEMETRY => Some(telemetry::open(driver_root, outlet)?),
                _ => None,
            })
        };
        let running = start().inspect_err(|error| {
            (collector.is_broken, collector.note) = (!collector.is_window, format!("{error:#}"));
        })?;
        let limit = running.as_ref().and_then(|running| running.limit.clone());
        collector.note = [collector.wishes.text.clone()]
            .into_iter()
            .chain(limit)
            .filter(|it| !it.is_empty())
            .collect::<Vec<_>>()
            .join(". ");
        (collector.mode, collector.running, collector.is_broken) = (Mode::On, running, false);
        collector.spent_ns = (0.0, 0.0);
        Ok(())
    }

    fn turn_off(&mut self, number: usize, author: Author) {
        let collector = &mut self.collectors[number];
        (collector.mode, collector.until, collector.retry) = (Mode::Off, None, None);
        collector.running.iter_mut().for_each(Running::close);
        collector.closing.extend(collector.running.take());
        let (paid_ns, elapsed_ns) = collector.spent_ns;
        let is_telling = collector.is_window && collector.has_measured_cost() && elapsed_ns > 0.0;
        let cost =
            is_telling.then(|| format!("it cost {:.1}% of a CPU", 100.0 * paid_ns / elapsed_ns));
        collector.note = cost.unwrap_or_default();
        self.apply();
        self.announce(number, author);
    }

    /// Brings the kernel and the other threads in line with the collectors' modes.
    fn apply(&mut self) {
        let bits = |is_set: &dyn Fn(&Collector) -> bool| {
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
            self.collectors.iter().filter(|it| it.is_on() && (has_sched || !it.needs_sched()));
        let wanted: Vec<_> = working.flat_map(Collector::hooks).copied().collect();
        let switched = self.hooks.switch(switches);
        self.hooks.retain(|hook| wanted.contains(&hook));
        if let Err(error) =
            switched.and(wanted.iter().try_for_each(|&hook| self.hooks.attach(hook)))
        {
            log::warn!("cannot switch the collectors: {error:#}");
        }
        let is_sampling = self.collectors[usize::from(STACKS_COUNTER)].is_on();
        self.wiring.is_sampling.store(is_sampling, Ordering::Relaxed);
        let _ = self.wiring.notices.send(Notice::Selected(self.selection()));
    }

    /// Has a collector's present mode recorded.
    fn announce(&self, number: usize, author: Author) {
        let Collector { name, mode, note, wishes, .. } = &self.collectors[number];
        let change = Change {
            time_ns: clock::now_ns(),
            collector: name.clone(),
            mode: (*mode).into(),
            author: author.into(),
            detail: note.clone(),
        };
        let _ = self.wiring.news.send(News::Changed {
            number,
            change,
            shortest_ns: wishes.shortest_ns,
        });
    }
}

fn deadline(limit: Option<Duration>) -> Option<Instant> {
    limit.filter(|limit| !limit.is_zero()).map(|limit| Instant::now() + limit)
}
