//! Events that wait for their stacks on the way to the writer.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use foldhash::fast::RandomState;
use systrace_recording::{
    Batch, Event, Frame, Inside, arg, incident,
    proto::{Loss, Process, loss::Cause},
};
use weak_table::PtrWeakKeyHashMap;

use crate::{
    catalog::{Catalog, MatchCache},
    stacks::PendingStack,
};

/// Beyond these limits, an event is recorded without its stack.
const MAX_WAITING: usize = 50_000;
pub const STACK_TIMEOUT: Duration = Duration::from_secs(5);

pub struct StackQueue {
    catalog: Arc<Catalog>,
    matches: MatchCache,
    /// What stacks have been found to show.
    known: PtrWeakKeyHashMap<Weak<[Frame]>, StackFacts, RandomState>,
    /// They leave in order, since a reader must get a free before its address is used again.
    waiting: VecDeque<(Event, PendingStack, Instant)>,
    /// The writer takes no events of a process after its exit.
    exits: Vec<Process>,
    /// The samples that have proved to be in launches, for their ledgers.
    pub in_launches: Vec<Event>,
    /// By process and tid, the threads whose samples show that they run backward for others.
    pub backward_threads: BTreeSet<(u32, u32)>,
    /// The processes that samples have found in a device's runtime.
    pub device_users: BTreeSet<u32>,
    /// By process and cause, those that are not recorded yet.
    losses: BTreeMap<(u32, i32), Loss>,
}

#[derive(Clone, Copy)]
struct StackFacts {
    is_of_backward_thread: bool,
    inside: Option<Inside>,
}

impl StackQueue {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        let (matches, known, waiting, exits, losses) = Default::default();
        let (in_launches, backward_threads, device_users) = Default::default();
        Self {
            catalog,
            matches,
            known,
            waiting,
            exits,
            in_launches,
            backward_threads,
            device_users,
            losses,
        }
    }

    pub fn event(&mut self, event: Event, stack: PendingStack, batch: &mut Batch) {
        self.waiting.push_back((event, stack, Instant::now()));
        let is_full = self.waiting.len() > MAX_WAITING;
        if let Some((event, stack, _)) =
            self.waiting.pop_front_if(|(_, stack, _)| is_full || stack.is_ready())
        {
            self.write(event, &stack, batch);
        }
    }

    pub fn process(&mut self, process: Process, batch: &mut Batch) {
        if process.exit_ns.is_some() {
            self.exits.push(process);
        } else {
            batch.facts.processes.push(process);
        }
    }

    /// Hands over what is ready, or with `is_last`, everything.
    pub fn release(&mut self, is_last: bool, batch: &mut Batch) {
        let now = Instant::now();
        let is_due = |(_, stack, since): &mut (Event, PendingStack, Instant)| {
            is_last || stack.is_ready() || now - *since > STACK_TIMEOUT
        };
        while let Some((event, stack, _)) = self.waiting.pop_front_if(is_due) {
            self.write(event, &stack, batch);
        }
        let is_settled = |process: &mut Process| {
            self.waiting.iter().all(|(event, ..)| event.process != process.id)
        };
        batch.facts.processes.extend(self.exits.extract_if(.., is_settled));
        batch.facts.losses.extend(std::mem::take(&mut self.losses).into_values());
    }

    /// Merges losses with the same process and cause, since they can come by the thousand.
    pub fn loss(&mut self, loss: Loss) {
        let merge = |sum: &mut Loss| {
            sum.count += loss.count;
            (sum.start_ns, sum.end_ns) =
                (sum.start_ns.min(loss.start_ns), sum.end_ns.max(loss.end_ns));
        };
        self.losses.entry((loss.process, loss.cause)).and_modify(merge).or_insert(loss);
    }

    fn write(&mut self, mut event: Event, stack: &PendingStack, batch: &mut Batch) {
        if &*event.name == incident::SOCKET_WAIT && event.role().is_none() {
            // Most waits prove to be for something else.
            let event = stack.attach(event);
            return batch.events.extend(event.arg(incident::ADDRESS).is_some().then_some(event));
        }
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
        let patterns = &self.catalog.frame_patterns;
        if let Some((frames, sample)) = stack.frames().zip(event.as_sample()) {
            let judge = || StackFacts {
                is_of_backward_thread: patterns.is_of_backward_thread(frames),
                inside: patterns.inside(frames, sample.is_blocked, &mut self.matches),
            };
            let facts = *self.known.entry(frames.clone()).or_insert_with(judge);
            if facts.is_of_backward_thread {
                self.backward_threads.insert((event.process, event.tid));
            }
            if let Some(inside) = facts.inside {
                let is_in_runtime = matches!(inside, Inside::Launch | Inside::DeviceWait);
                self.device_users.extend(is_in_runtime.then_some(event.process));
                self.in_launches.extend((inside == Inside::Launch).then(|| event.clone()));
                event.set(arg::INSIDE, inside.name());
            }
        }
        batch.events.push(stack.attach(event));
    }
}
