//! The recorder drains the ring, and has the collectors turn its events into batches of records.
//!
//! It never waits for the job, the tracker or the analysis.

mod privacy;
mod processes;
mod stack_queue;
mod traced;
mod warnings;
mod writer_thread;

use std::{
    mem,
    path::PathBuf,
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, Sender, TryRecvError},
    },
    time::Duration,
};

use anyhow::{Result, ensure};
pub use processes::Processes;
use systrace_recording::{
    Batch,
    proto::{Loss, loss::Cause},
};
pub use traced::Shared;
pub use writer_thread::WriterThread;

use crate::{
    clock,
    kernel::{FocusTables, ProcessTable, Ring},
    messages::{ControlCommand, RecorderMessage, TrackerUpdate},
    target::{Target, tree},
};

/// A killed daemon loses this much, the steps whose ends are not certain yet, and the events that
/// wait for their stacks.
const FLUSH_INTERVAL_NS: u64 = 400_000_000;
const CLOCK_INTERVAL_NS: u64 = 10_000_000_000;
/// A collector's thread blocks while this many of its messages wait.
pub const MAX_QUEUED_MESSAGES: usize = 256;
/// How long a stop can go unnoticed.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// Events get their time before their place in the ring, so the ledger stays this far behind.
const REORDER_SLACK_NS: u64 = 50_000_000;

/// The recorder's connections to the kernel and to other threads.
pub struct Inputs {
    pub ring: Ring,
    pub table: ProcessTable,
    pub focus: FocusTables,
    pub updates: Receiver<TrackerUpdate>,
    pub messages: Receiver<RecorderMessage>,
    pub control: Sender<ControlCommand>,
}

pub struct Recorder {
    inputs: Inputs,
    processes: Processes,
    writer: WriterThread,
    flushed_ns: u64,
    clocked_ns: u64,
    unfollowed: u64,
}

impl Recorder {
    pub fn new(inputs: Inputs, processes: Processes, writer: WriterThread) -> Self {
        let now_ns = clock::now_ns();
        Self { inputs, processes, writer, flushed_ns: now_ns, clocked_ns: now_ns, unfollowed: 0 }
    }

    /// Records until the job is gone or `stop` is set, seals the recording and returns its folder.
    /// Once `attached` is set, calls `announce` with the numbers of ranks and processes.
    pub fn run(
        mut self,
        stop: &AtomicBool,
        attached: &AtomicBool,
        new_roots: &Receiver<Target>,
        announce: impl FnOnce(usize, usize),
    ) -> Result<PathBuf> {
        let mut announce = Some(announce);
        let mut tracker_lives = true;
        while tracker_lives
            && !stop.load(Ordering::Relaxed)
            && !self.processes.are_gone()
            && !self.writer.has_failed()
        {
            let until_flush_ns =
                (self.flushed_ns + FLUSH_INTERVAL_NS).saturating_sub(clock::now_ns());
            let longest = if announce.is_some() { LONGEST_SLEEP / 20 } else { LONGEST_SLEEP };
            self.inputs
                .ring
                .wait(longest.min(Duration::from_millis(until_flush_ns.div_ceil(1_000_000))));
            new_roots.try_iter().for_each(|root| self.follow(root));
            let is_attached = attached.load(Ordering::Acquire);
            tracker_lives = self.receive();
            if let Some(announce) = announce.take_if(|_| is_attached) {
                announce(self.processes.ranks(), self.processes.len());
            }
            if clock::now_ns() - self.flushed_ns < FLUSH_INTERVAL_NS {
                self.drain(clock::now_ns());
            } else {
                let now_ns = self.catch_up();
                flush(&mut self.processes, &self.writer, now_ns);
                self.processes.choose_detail(now_ns, |kept| self.inputs.focus.set(kept));
                // What the programs sent before they knew is taken in as before.
                self.drain(clock::now_ns());
                self.processes.refocus();
                let elapsed_ns = now_ns - mem::replace(&mut self.flushed_ns, now_ns);
                let metering = self.processes.take_metering(elapsed_ns);
                let _ = self.inputs.control.send(ControlCommand::Metered(metering));
            }
        }
        let folder = self.finish()?;
        ensure!(
            tracker_lives,
            "tracing stopped because of a fault in the daemon. Please report it"
        );
        Ok(folder)
    }

    fn follow(&mut self, root: Target) {
        // Forks that the kernel has seen come first, so that none is adopted twice.
        self.drain(clock::now_ns());
        let followed = tree::follow(vec![root], |it, parent| {
            self.inputs.table.follow(it.pid, it.start_ns, parent)
        });
        for (target, parent) in followed.inspect_err(|it| log::warn!("{it:#}")).unwrap_or_default()
        {
            if !self.processes.knows(&target) {
                self.processes.adopt(target, parent, clock::now_ns());
            }
        }
    }

    /// Takes in what other threads have sent, and returns whether the tracker still runs.
    fn receive(&mut self) -> bool {
        for _ in 0..MAX_QUEUED_MESSAGES {
            let Ok(message) = self.inputs.messages.try_recv() else { break };
            self.handle(message);
        }
        loop {
            match self.inputs.updates.try_recv() {
                Ok(update) => {
                    if let TrackerUpdate::StagesHandedOver(_, time_ns) = update {
                        self.drain(time_ns);
                    }
                    self.processes.apply(update)
                }
                Err(error) => return error == TryRecvError::Empty,
            }
        }
    }

    fn handle(&mut self, message: RecorderMessage) {
        let shared = &mut self.processes.shared;
        match message {
            RecorderMessage::Switched { collector, change, shortest_ns } => {
                shared.shortest_ns[collector] = shortest_ns;
                self.drain(change.time_ns);
                self.processes.switch(change);
            }
            RecorderMessage::Events(events) => {
                shared.batch.events.extend(events);
                if self.writer.is_full(&shared.batch) {
                    let now_ns = self.catch_up();
                    flush(&mut self.processes, &self.writer, now_ns);
                }
            }
            RecorderMessage::Totals { time_ns, amounts } => {
                shared.totals.extend(
                    amounts.into_iter().map(|(id, name, amount)| (id, name, amount, time_ns)),
                );
            }
            RecorderMessage::Status(status) => self.processes.apply(TrackerUpdate::Status(status)),
            RecorderMessage::Cost(cost) => shared.batch.facts.costs.push(cost),
            RecorderMessage::Device(device) => shared.batch.facts.devices.push(device),
            RecorderMessage::Level(level) => shared.batch.facts.levels.push(level),
            RecorderMessage::Resource(used) => shared.batch.facts.resources.push(used),
            RecorderMessage::Affinity(cpus) => shared.batch.facts.affinities.push(cpus),
            RecorderMessage::Fault(fault) => shared.batch.facts.faults.push(fault),
            RecorderMessage::Lost(loss) => shared.stack_queue.loss(loss),
        }
    }

    fn drain(&mut self, until_ns: u64) {
        let Self { inputs: Inputs { ring, table, .. }, processes, writer, .. } = self;
        processes.fetch_ticks();
        ring.drain(until_ns, |event| {
            processes.handle(&event, |pid| table.get(pid));
            if writer.is_full(&processes.shared.batch) {
                flush(processes, writer, event.header.time_ns);
            }
        });
        processes.handle_ticks(until_ns);
        let Shared { stack_queue, batch, .. } = &mut processes.shared;
        stack_queue.release(false, batch);
    }

    /// Takes in all that has happened, dropped or not, and returns the time that this holds for.
    fn catch_up(&mut self) -> u64 {
        // In this order: whatever the table counts happened before the events that are left.
        let before_ns = clock::now_ns();
        let entries = self.inputs.table.all();
        let unfollowed = self.inputs.table.unfollowed();
        let now_ns = clock::now_ns();
        self.drain(now_ns);
        self.processes
            .reconcile(entries, before_ns, |pid, start_ns| self.inputs.table.forget(pid, start_ns));

        let facts = &mut self.processes.shared.batch.facts;
        if unfollowed > self.unfollowed {
            let count = unfollowed - mem::replace(&mut self.unfollowed, unfollowed);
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

    fn finish(mut self) -> Result<PathBuf> {
        let _ = self.inputs.control.send(ControlCommand::Stop);
        // The channel closes once the collectors' threads have sent all that they have.
        while let Ok(message) = self.inputs.messages.recv() {
            self.handle(message);
        }
        self.receive();
        let time_ns = self.catch_up();
        self.processes.shared.stacks.catch_up(stack_queue::STACK_TIMEOUT);
        let Shared { stack_queue, batch, .. } = &mut self.processes.shared;
        stack_queue.release(false, batch);
        let in_flight = self.processes.gather(|traced, shared| traced.stop(time_ns, shared));
        let Shared { mut batch, mut stack_queue, lost, .. } = self.processes.shared;
        stack_queue.release(true, &mut batch);
        for (entry, reason) in &self.processes.unmatched {
            log::warn!("{entry} never matched a function: {reason}");
        }
        batch.facts.clocks.push(clock::snapshot());
        if lost > 0 {
            log::warn!(
                "{lost} events were lost because the ring buffer was full. Raise --ring-size"
            );
        }
        self.writer.finish(Batch { time_ns, in_flight, ..batch })
    }
}

fn flush(processes: &mut Processes, writer: &WriterThread, now_ns: u64) {
    let certain_ns = now_ns.saturating_sub(REORDER_SLACK_NS);
    let in_flight = processes.gather(|traced, shared| traced.advance(certain_ns, shared));
    let Shared { stack_queue, batch, .. } = &mut processes.shared;
    stack_queue.release(false, batch);
    (batch.time_ns, batch.in_flight) = (now_ns, in_flight);
    writer.submit(batch);
}

#[cfg(test)]
mod tests;
