//! Events that wait for their stacks on the way to the writer.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use systrace_timeline::{
    Event, Writer,
    proto::{Loss, Process, loss::Cause},
};

use crate::stacks::Ticket;

/// Beyond these, events go without.
const MAX_WAITING: usize = 50_000;
pub const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Outbox {
    /// They leave in order, since a reader must get a free before its address is used again.
    waiting: VecDeque<(Event, Ticket, Instant)>,
    /// The writer takes no events of a process after its exit.
    exits: Vec<Process>,
    /// By process, the stacks that were lost and are not recorded as such yet.
    losses: BTreeMap<u32, Loss>,
}

impl Outbox {
    pub fn event(&mut self, event: Event, stack: Ticket, writer: &mut Writer) {
        self.waiting.push_back((event, stack, Instant::now()));
        let is_full = self.waiting.len() > MAX_WAITING;
        if let Some((event, stack, _)) =
            self.waiting.pop_front_if(|(_, stack, _)| is_full || stack.is_ready())
        {
            self.write(event, &stack, writer);
        }
    }

    pub fn process(&mut self, process: Process, writer: &mut Writer) {
        if process.exit_ns.is_some() {
            self.exits.push(process);
        } else {
            writer.facts().processes.push(process);
        }
    }

    /// Hands over what is ready, or with `is_last`, everything.
    pub fn release(&mut self, is_last: bool, writer: &mut Writer) {
        let now = Instant::now();
        let is_due = |(_, stack, since): &mut (Event, Ticket, Instant)| {
            is_last || stack.is_ready() || now - *since > PATIENCE
        };
        while let Some((event, stack, _)) = self.waiting.pop_front_if(is_due) {
            self.write(event, &stack, writer);
        }
        let is_settled = |process: &mut Process| {
            self.waiting.iter().all(|(event, ..)| event.process != process.id)
        };
        writer.facts().processes.extend(self.exits.extract_if(.., is_settled));
        writer.facts().losses.extend(std::mem::take(&mut self.losses).into_values());
    }

    fn write(&mut self, event: Event, stack: &Ticket, writer: &mut Writer) {
        if stack.is_a_loss() {
            let (process, time_ns) = (event.process, event.start_ns);
            let first = || Loss {
                process,
                cause: Cause::StackShed.into(),
                start_ns: time_ns,
                ..Loss::default()
            };
            let loss = self.losses.entry(process).or_insert_with(first);
            (loss.count, loss.start_ns, loss.end_ns) =
                (loss.count + 1, loss.start_ns.min(time_ns), loss.end_ns.max(time_ns));
        }
        writer.event(stack.attach(event));
    }
}
