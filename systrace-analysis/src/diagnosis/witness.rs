//! Where the rules get events from: a recording's files, or the daemon's memory.

use std::{borrow::Cow, ops::Range};

use systrace_recording::{Job, Stack, device::Usage, proto::Process};

use super::clues::Clues;
use crate::heap::{Grouping, Heap, Window};

pub trait Witness {
    /// Those of `rank` and its workers: at least the ones in `times` that are still there.
    fn clues(&self, rank: &Process, times: Range<u64>) -> Cow<'_, Clues>;

    /// The recorded allocations of `process` that have grown most steadily in `pool`.
    fn grower(&self, process: &Process, pool: &str) -> Option<Grower>;

    /// What the devices of `rank` did in `times`, as far as that is still there.
    fn usage(&self, rank: &Process, times: Range<u64>) -> Usage;

    /// If it speaks for several recordings: the one that has a process, and its id there.
    fn home(&self, _id: u32) -> Option<(&Job, u32)> {
        None
    }
}

pub struct Grower {
    pub stack: Option<Stack>,
    /// Older blocks are freed about as fast, whose sizes were not seen.
    pub may_be_replacing: bool,
}

impl Grower {
    pub fn of(heap: &Heap, pool: &str) -> Option<Self> {
        let sites = heap.sites.iter().filter(|site| heap.pools[site.pool].pool.to_string() == pool);
        let site = sites.filter(|it| it.growth.is_steady()).max_by_key(|it| it.growth.bytes())?;
        Some(Self { stack: site.stack.clone(), may_be_replacing: heap.may_be_replacing(site) })
    }
}

impl Witness for Job {
    fn clues(&self, rank: &Process, times: Range<u64>) -> Cow<'_, Clues> {
        let mut clues = Clues::default();
        self.each_clue(rank, times, |event| clues.add(event));
        Cow::Owned(clues)
    }

    fn grower(&self, process: &Process, pool: &str) -> Option<Grower> {
        let mut heap = Heap::new(Window::of(self, process, |_| true), Grouping::Lines);
        self.each_event(process.lead, 0..u64::MAX, |event| {
            if event.process == process.id {
                heap.add(event, self.step_at(process, event.start_ns));
            }
        });
        Grower::of(&heap, pool)
    }

    fn usage(&self, rank: &Process, times: Range<u64>) -> Usage {
        let mut usage = Usage::default();
        if self.times_kernels(rank.id) || self.devices_of(rank.id).next().is_some() {
            self.each_device_event(rank, times, |event| usage.add(event));
        }
        usage
    }
}
