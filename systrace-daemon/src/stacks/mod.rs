//! From a copy of a thread's stack to its frames, with names.
//!
//! That reads the job's memory and files, and can be slow. So it has a thread of its own, and
//! whoever wants a stack gets a [`PendingStack`] for it at once.

mod blocked;
mod cache;
mod capture;
mod dwarf;
mod kernels;
mod lookups;
mod merge;
mod names;
mod native;
mod pending;
mod resolve;
mod sandbox;
mod symbol_protocol;
pub mod symbol_server;
mod symbols;
mod unwind;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

pub use blocked::{Sampler, Tick, Wait};
pub use cache::StackCache;
pub use capture::Capture;
pub use kernels::Clue;
pub use lookups::Lookup;
pub use names::demangle;
pub use pending::PendingStack;

use self::{cache::Trail, lookups::Answers, resolve::Resolver};
use crate::{
    binary::Libraries,
    target::{Image, Target},
};

/// Copies that may wait their turn. More are shed, their native frames first.
const MAX_QUEUED_BYTES: usize = 32 << 20;

const QUESTION_BYTES: usize = 512;

enum Order {
    Resolve {
        target: Arc<Target>,
        image: Image,
        capture: Box<Capture>,
        trail: Trail,
        pending: PendingStack,
    },
    Ask {
        target: Arc<Target>,
        question: Lookup,
        pending: PendingStack,
    },
    Ping(mpsc::Sender<()>),
}

/// A handle to the thread that resolves stacks.
#[derive(Clone)]
pub struct Stacks {
    orders: mpsc::Sender<Order>,
    queued_bytes: Arc<AtomicUsize>,
}

impl Stacks {
    pub fn start(libraries: Arc<Libraries>) -> io::Result<Self> {
        let (orders, queue) = mpsc::channel();
        let stacks = Self { orders, queued_bytes: Arc::default() };
        let queued_bytes = stacks.queued_bytes.clone();
        thread::Builder::new().name("stacks".into()).spawn(move || {
            let mut resolver = Resolver::new(libraries);
            let mut answers = Answers::default();
            for order in queue {
                match order {
                    Order::Resolve { target, image, capture, trail, pending } => {
                        queued_bytes.fetch_sub(capture.bytes(), Ordering::Relaxed);
                        pending.fill(resolver.resolve(&target, image, *capture, &trail));
                    }
                    Order::Ask { target, question, pending } => {
                        queued_bytes.fetch_sub(QUESTION_BYTES, Ordering::Relaxed);
                        pending.answer(answers.answer(resolver.process(&target), question));
                    }
                    Order::Ping(answer) => drop(answer.send(())),
                }
            }
        })?;
        Ok(stacks)
    }

    pub fn resolve(&self, target: &Arc<Target>, capture: Capture) -> PendingStack {
        self.unwind(target, capture, Trail::default())
    }

    /// Likewise, but at once if the stack is `familiar`.
    pub fn recognise(
        &self,
        target: &Arc<Target>,
        mut capture: Capture,
        familiar: &mut StackCache,
    ) -> PendingStack {
        let image = target.image().clone();
        let is_behind = self.queued_bytes.load(Ordering::Relaxed) > MAX_QUEUED_BYTES / 4 * 3;
        if is_behind
            && !capture.python.frames.is_empty()
            && !familiar.knows(target.pid, &image, &capture)
        {
            capture.native = None;
        }
        familiar.resolve(target.pid, &image, capture, |capture, trail| {
            self.unwind(target, capture, trail)
        })
    }

    fn unwind(&self, target: &Arc<Target>, capture: Capture, trail: Trail) -> PendingStack {
        self.order(capture.bytes(), |pending| Order::Resolve {
            target: target.clone(),
            image: target.image().clone(),
            capture: capture.into(),
            trail,
            pending,
        })
    }

    pub fn ask(&self, target: &Arc<Target>, question: Lookup) -> PendingStack {
        self.order(QUESTION_BYTES, |pending| Order::Ask {
            target: target.clone(),
            question,
            pending,
        })
    }

    fn order(&self, bytes: usize, order: impl FnOnce(PendingStack) -> Order) -> PendingStack {
        if self.queued_bytes.load(Ordering::Relaxed) > MAX_QUEUED_BYTES {
            return PendingStack::shed();
        }
        self.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
        let pending = PendingStack::default();
        self.orders.send(order(pending.clone())).map_or_else(|_| PendingStack::shed(), |()| pending)
    }

    /// Waits until all tickets so far are filled, or `patience` is spent.
    pub fn catch_up(&self, patience: Duration) {
        let (answer, answered) = mpsc::channel();
        if self.orders.send(Order::Ping(answer)).is_ok() {
            let _ = answered.recv_timeout(patience);
        }
    }
}
