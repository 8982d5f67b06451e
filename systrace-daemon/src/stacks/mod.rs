//! From a copy of a thread's stack to its frames, with names.
//!
//! Resolving reads the job's memory and files, which can be slow. So it has a thread of its own, and
//! callers get a [`PendingStack`] at once.

mod blocked;
mod bounded;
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
mod torchscript;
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

pub use blocked::{Sampler, Sighting, Subject, Tick, Wait};
pub use bounded::Cache;
pub use cache::StackCache;
pub use capture::Capture;
pub use kernels::KernelRef;
pub use lookups::Lookup;
pub use names::demangle;
pub use pending::PendingStack;

use self::{cache::ReturnSlots, pending::Outcome, resolve::Resolver};
use crate::{binary::Libraries, target::Target};

/// Captures beyond this backlog are shed, their native frames first.
const MAX_QUEUED_BYTES: usize = 32 << 20;
/// What a lookup counts for in the backlog.
const LOOKUP_BYTES: usize = 512;

type Task = Box<dyn FnOnce(&mut Resolver) + Send>;

/// A handle to the thread that resolves stacks.
#[derive(Clone)]
pub struct Stacks {
    tasks: mpsc::Sender<Task>,
    queued_bytes: Arc<AtomicUsize>,
}

impl Stacks {
    pub fn start(libraries: Arc<Libraries>) -> io::Result<Self> {
        let (tasks, queue) = mpsc::channel::<Task>();
        thread::Builder::new().name("stacks".into()).spawn(move || {
            let mut resolver = Resolver::new(libraries);
            queue.into_iter().for_each(|task| task(&mut resolver));
        })?;
        Ok(Self { tasks, queued_bytes: Arc::default() })
    }

    /// Resolves a capture, without unwinding it if `cache` has the same stack.
    pub fn recognise(
        &self,
        target: &Arc<Target>,
        mut capture: Capture,
        cache: &mut StackCache,
    ) -> PendingStack {
        let image = target.image().clone();
        let is_behind = self.queued_bytes.load(Ordering::Relaxed) > MAX_QUEUED_BYTES / 4 * 3;
        let has_python = !capture.python.frames.is_empty();
        if is_behind && has_python && !cache.contains(target.pid, &image, &capture) {
            capture.native = None;
        }
        cache.resolve(target.pid, &image, capture, |capture, slots| {
            self.resolve(target, capture, slots)
        })
    }

    fn resolve(&self, target: &Arc<Target>, capture: Capture, slots: ReturnSlots) -> PendingStack {
        let (image, target) = (target.image().clone(), target.clone());
        self.submit(capture.bytes(), move |resolver| {
            Outcome::Resolved(resolver.resolve(&target, image, capture, &slots))
        })
    }

    pub fn ask(&self, target: &Arc<Target>, lookup: Lookup) -> PendingStack {
        let target = target.clone();
        self.submit(LOOKUP_BYTES, move |resolver| Outcome::Args(resolver.look_up(&target, lookup)))
    }

    fn submit(
        &self,
        bytes: usize,
        work: impl FnOnce(&mut Resolver) -> Outcome + Send + 'static,
    ) -> PendingStack {
        if self.queued_bytes.load(Ordering::Relaxed) > MAX_QUEUED_BYTES {
            return PendingStack::shed();
        }
        self.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
        let pending = PendingStack::default();
        let (result, queued_bytes) = (pending.clone(), self.queued_bytes.clone());
        let task: Task = Box::new(move |resolver| {
            queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
            result.fill(work(resolver));
        });
        self.tasks.send(task).map_or_else(|_| PendingStack::shed(), |()| pending)
    }

    /// Waits until everything that is pending now has been resolved, or for `timeout`.
    pub fn catch_up(&self, timeout: Duration) {
        let (done, wait) = mpsc::channel::<()>();
        let _ = self.tasks.send(Box::new(move |_| drop(done)));
        let _ = wait.recv_timeout(timeout);
    }
}
