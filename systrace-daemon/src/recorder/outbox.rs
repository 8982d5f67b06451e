//! Events that wait for their stacks on the way to the writer.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use systrace_recording::{
    Event, Kind, Writer, arg,
    proto::{Loss, Process, loss::Cause},
};

use crate::{
    catalog::{Catalog, Told},
    stacks::Ticket,
};

/// Beyond these, events go without.
const MAX_WAITING: usize = 50_000;
pub const PATIENCE: Duration = Duration::from_secs(5);

pub struct Outbox {
    catalog: Arc<Catalog>,
    told: Told,
    /// They leave in order, since a reader must get a free before its address is used again.
    waiting: VecDeque<(Event, Ticket, Instant)>,
    /// The writer takes no events of a process after its exit.
    exits: Vec<Process>,
    /// By process and cause, those that are not recorded yet.
    losses: BTreeMap<(u32, i32), Loss>,
}

impl Outbox {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        let (told, waiting, exits, losses) = Default::default();
        Self { catalog, told, waiting, exits, losses }
    }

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

    /// Adds it to others of its kind, since they can come by the thousand.
    pub fn loss(&mut self, loss: Loss) {
        let merge = |sum: &mut Loss| {
            sum.count += loss.count;
            (sum.start_ns, sum.end_ns) =
                (sum.start_ns.min(loss.start_ns), sum.end_ns.max(loss.end_ns));
        };
        self.losses.entry((loss.process, loss.cause)).and_modify(merge).or_insert(loss);
    }

    fn write(&mut self, mut event: Event, stack: &Ticket, writer: &mut Writer) {
        if stack.is_a_loss() {
            self.loss(Loss {
                process: event.process,
                cause: Cause::StackShed.into(),
                count: 1,
                start_ns: event.start_ns,
                end_ns: event.start_ns,
                ..Loss::default()
            });
        }
        let frames = stack.frames().filter(|_| event.kind == Kind::Sample);
        if let Some(inside) =
            frames.and_then(|frames| self.catalog.telltales.inside(frames, &mut self.told))
        {
            event.set(arg::INSIDE, inside.name());
        }
        writer.event(stack.attach(event));
    }
}
