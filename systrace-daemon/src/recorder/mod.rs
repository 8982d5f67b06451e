//! The recorder empties the ring into the recording. It never waits for the tracker.

mod outbox;
mod overview;
mod processes;
mod sentry;
mod traced;

use std::{
    io,
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, Sender, TryRecvError},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
pub use outbox::Outbox;
pub use processes::Processes;
pub use sentry::Sentry;
use systrace_control::Overview;
use systrace_recording::{
    Event,
    proto::{Change, CollectorStatus, Cost, Device, Loss, loss::Cause},
};
use tokio::sync::watch;
pub use traced::Shared;

use crate::{
    clock,
    control::Order,
    kernel::Ring,
    target::{Target, tree},
    tracker::Finding,
};

/// With the wait for a step's end to be certain, a killed daemon loses less than a second, and
/// the events that wait for their stacks.
const FLUSH_INTERVAL_NS: u64 = 400_000_000;
const CLOCK_INTERVAL_NS: u64 = 10_000_000_000;
/// So many can wait, and a window is held up beyond that.
pub const NEWS: usize = 256;
/// How long a stop can go unnoticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// Events get their time before their place in the ring, so the ledger stays this far behind.
const REORDER_SLACK_NS: u64 = 50_000_000;

/// From the switchboard and its windows.
pub enum News {
    Changed {
        number: usize,
        change: Change,
        shortest_ns: u64,
    },
    Events(Vec<Event>),
    /// For ledgers, each with its process.
    Totals {
        time_ns: u64,
        amounts: Vec<(u32, &'static str, u64)>,
    },
    Lost(Loss),
    Status(CollectorStatus),
    Cost(Cost),
    Device(Device),
}

pub struct Recorder {
    ring: Ring,
    findings: Receiver<Finding>,
    news: Receiver<News>,
    orders: Sender<Order>,
    pub processes: Processes,
    disk: Disk,
    flushed_ns: u64,
    clocked_ns: u64,
    unfollowed: u64,
}

impl Recorder {
    pub fn new(
        ring: Ring,
        findings: Receiver<Finding>,
        news: Receiver<News>,
        orders: Sender<Order>,
        processes: Processes,
        sentry: Sentry,
    ) -> Self {
        let now_ns = clock::now_ns();
        Self {
            ring,
            findings,
            news,
            orders,
            processes,
            disk: Disk { sentry, reported: Vec::new() },
            flushed_ns: now_ns,
            clocked_ns: now_ns,
            unfollowed: 0,
        }
    }

    /// Records until the job is gone or `stop` is set, and seals the recording. Once `attached`
    /// is set, calls `announce` with the numbers of ranks and processes.
    pub fn run(
        mut self,
        stop: &AtomicBool,
        attached: &AtomicBool,
        newcomers: &Receiver<Target>,
        announce: impl FnOnce(usize, usize),
    ) -> Result<()> {
        let mut announce = Some(announce);
        let mut tracker_lives = true;
        while tracker_lives && !stop.load(Ordering::Relaxed) && !self.processes.are_gone() {
            let until_flush_ns =
                (self.flushed_ns + FLUSH_INTERVAL_NS).saturating_sub(clock::now_ns());
            let longest = if announce.is_some() { LONGEST_SLEEP / 20 } else { LONGEST_SLEEP };
            self.ring.wait(longest.min(Duration::from_millis(until_flush_ns.div_ceil(1_000_000))));
            newcomers.try_iter().for_each(|root| self.follow(root));
            let is_attached = attached.load(Ordering::Acquire);
            tracker_lives = self.learn();
            if let Some(announce) = announce.take_if(|_| is_attached) {
                announce(self.processes.ranks(), self.processes.len());
            }
            if clock::now_ns() - self.flushed_ns < FLUSH_INTERVAL_NS {
                self.drain(clock::now_ns());
            } else {
                let now_ns = self.catch_up();
                self.disk.flush(&mut self.processes, now_ns);
                self.disk.sentry.judge(now_ns, false, &self.processes.shared.writer);
                let elapsed_ns = now_ns - std::mem::replace(&mut self.flushed_ns, now_ns);
                let _ = self.orders.send(Order::Metered(self.processes.take_usages(), elapsed_ns));
            }
        }
        self.finish();
        ensure!(
            tracker_lives,
            "tracing stopped because of a fault in the daemon. Please report it"
        );
        Ok(())
    }

    pub fn overview(&self) -> watch::Receiver<Overview> {
        self.disk.sentry.overview.subscribe()
    }

    fn follow(&mut self, root: Target) {
        // Forks that the kernel has seen come first, so that none is adopted twice.
        self.drain(clock::now_ns());
        let followed = tree::follow(vec![root], self.processes.table());
        for (target, parent) in followed.inspect_err(|it| log::warn!("{it:#}")).unwrap_or_default()
        {
            if !self.processes.knows(&target) {
                self.processes.adopt(target, parent, clock::now_ns());
            }
        }
    }

    /// Takes in the tracker's findings, and returns whether more can come.
    fn learn(&mut self) -> bool {
        for _ in 0..NEWS {
            let Ok(news) = self.news.try_recv() else { break };
            self.hear(news);
        }
        loop {
            match self.findings.try_recv() {
                Ok(finding) => self.processes.learn(finding),
                Err(error) => return error == TryRecvError::Empty,
            }
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Changed { number, change, shortest_ns } => {
                self.processes.shared.shortest_ns[number] = shortest_ns;
                self.drain(change.time_ns);
                self.processes.switch(number, change);
            }
            News::Events(events) => {
                events.into_iter().for_each(|event| self.processes.shared.writer.event(event));
                if self.processes.shared.writer.is_full() {
                    let now_ns = self.catch_up();
                    self.disk.flush(&mut self.processes, now_ns);
                }
            }
            News::Totals { time_ns, amounts } => {
                let timed =
                    amounts.into_iter().map(|(id, name, amount)| (id, name, amount, time_ns));
                self.processes.shared.totals.extend(timed);
            }
            News::Status(status) => self.processes.learn(Finding::Status(status)),
            News::Cost(cost) => self.processes.shared.writer.facts().costs.push(cost),
            News::Device(device) => self.processes.shared.writer.facts().devices.push(device),
            News::Lost(loss) => self.processes.shared.outbox.loss(loss),
        }
    }

    fn drain(&mut self, until_ns: u64) {
        self.processes.fetch_ticks();
        self.ring.drain(until_ns, |event| {
            self.processes.handle(&event);
            if self.processes.shared.writer.is_full() {
                self.disk.flush(&mut self.processes, event.header.time_ns);
            }
        });
        self.processes.handle_ticks(until_ns);
        let Shared { outbox, writer, .. } = &mut self.processes.shared;
        outbox.release(false, writer);
    }

    /// Takes in all that has happened, dropped or not, and returns the time that this holds for.
    fn catch_up(&mut self) -> u64 {
        // In this order: whatever the table counts happened before the events that are left.
        let before_ns = clock::now_ns();
        let entries = self.processes.table().all();
        let unfollowed = self.processes.table().unfollowed();
        let now_ns = clock::now_ns();
        self.drain(now_ns);
        self.processes.reconcile(entries, before_ns);

        let facts = self.processes.shared.writer.facts();
        if unfollowed > self.unfollowed {
            let count = unfollowed - std::mem::replace(&mut self.unfollowed, unfollowed);
            let cause = Cause::TooManyProcesses.into();
            facts.losses.push(Loss {
                cause,
                count,
                start_ns: self.flushed_ns,
                end_ns: now_ns,
                ..Loss::default()
            });
        }
        if now_ns - self.clocked_ns >= CLOCK_INTERVAL_NS {
            facts.clocks.push(clock::snapshot());
            self.clocked_ns = now_ns;
        }
        now_ns
    }

    fn finish(mut self) {
        let _ = self.orders.send(Order::Stop);
        // It hangs up once its windows have sent all that they have.
        while let Ok(news) = self.news.recv() {
            self.hear(news);
        }
        self.learn();
        let now_ns = self.catch_up();
        self.processes.shared.stacks.catch_up(outbox::PATIENCE);
        let in_flight = self.processes.gather(|traced, shared| traced.stop(now_ns, shared));
        let Shared { mut writer, mut outbox, lost, .. } = self.processes.shared;
        outbox.release(true, &mut writer);
        for (entry, reason) in &self.processes.unmatched {
            log::warn!("{entry} never matched a function: {reason}");
        }
        writer.facts().clocks.push(clock::snapshot());
        let path = writer.path().to_owned();
        self.disk.sentry.see(now_ns, &mut writer, &in_flight);
        self.disk.sentry.judge(now_ns, true, &writer);
        self.disk.report(writer.finish(now_ns, in_flight), &path);
        if lost > 0 {
            log::warn!(
                "{lost} events were lost because the ring buffer was full. Raise --ring-size"
            );
        }
    }
}

struct Disk {
    /// It sees all that goes there, whether or not that can be written.
    sentry: Sentry,
    /// The user is told of each sort of failure once, not at every flush.
    reported: Vec<io::ErrorKind>,
}

impl Disk {
    fn flush(&mut self, processes: &mut Processes, now_ns: u64) {
        let certain_ns = now_ns.saturating_sub(REORDER_SLACK_NS);
        let in_flight = processes.gather(|traced, shared| traced.advance(certain_ns, shared));
        let Shared { outbox, writer, .. } = &mut processes.shared;
        outbox.release(false, writer);
        self.sentry.see(now_ns, writer, &in_flight);
        self.report(writer.flush(now_ns, in_flight), writer.path());
    }

    fn report(&mut self, result: io::Result<()>, path: &std::path::Path) {
        if let Some(error) = result.err().filter(|error| !self.reported.contains(&error.kind())) {
            self.reported.push(error.kind());
            log::warn!(
                "cannot write to {}: {error}. Make room there, or change --max-disk or --output. \
                 What is recorded stays readable, and what is dropped meanwhile is counted",
                path.display()
            );
        }
    }
}
