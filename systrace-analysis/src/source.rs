//! Where the rules get events from: a recording's files, or the daemon's memory.

use std::{borrow::Cow, ops::Range};

use systrace_recording::{Event, History, NodeRecording, Stack, proto::Process};

use crate::{
    evidence::EvidenceSet,
    heap::{Grouping, Heap, Window},
    usage::Usage,
};

/// An event is written up to this long after its end, when it waits for its stack.
const LATENESS_NS: u64 = 6_000_000_000;

pub trait EventSource {
    /// The events of `rank` and its workers: at least the ones in `times` that are still there.
    fn evidence(&self, rank: &Process, times: Range<u64>) -> Cow<'_, EvidenceSet>;

    /// The same for several ranks, which a source may fetch side by side.
    fn evidence_of_each(&self, wanted: &[(&Process, Range<u64>)]) -> Vec<Cow<'_, EvidenceSet>> {
        wanted.iter().map(|(rank, times)| self.evidence(rank, times.clone())).collect()
    }

    /// The instants and samples of any `lead` on the node of `rank`, with that node's own ids.
    fn neighbour_evidence(
        &self,
        _rank: &Process,
        lead: &Process,
        times: Range<u64>,
    ) -> Cow<'_, EvidenceSet> {
        self.evidence(lead, times)
    }

    /// The recorded allocations of `process` that have grown most steadily in `pool`.
    fn growing_site(&self, _process: &Process, _pool: &str) -> Option<GrowingSite> {
        None
    }

    /// What the devices of `rank` did in `times`, as far as that is still there.
    fn usage(&self, rank: &Process, times: Range<u64>) -> Usage;

    /// The history of the node that has a process, and its id there.
    fn home(&self, id: u32) -> (&History, u32);

    /// Converts a time of the source's own clock to Unix time.
    fn unix_ns(&self, time_ns: u64) -> u64;

    /// Converts a time of the node that has `rank` to the source's own clock.
    fn shared_time(&self, _rank: &Process, time_ns: u64) -> u64 {
        time_ns
    }

    /// The times of the last trace that was imported for `rank`.
    fn imported_times(&self, _rank: &Process) -> Option<Range<u64>> {
        None
    }
}

pub struct GrowingSite {
    pub stack: Option<Stack>,
    /// How much it has grown while it was recorded.
    pub bytes: u64,
    /// Older blocks are freed about as fast, whose sizes were not seen.
    pub may_be_replacing: bool,
}

impl GrowingSite {
    pub fn of(heap: &Heap, pool: &str) -> Option<Self> {
        let sites = heap.sites.iter().filter(|site| heap.pools[site.pool].pool.to_string() == pool);
        let site = sites.filter(|it| it.growth.is_steady()).max_by_key(|it| it.growth.bytes())?;
        Some(Self {
            stack: site.stack.clone(),
            bytes: site.growth.bytes().cast_unsigned(),
            may_be_replacing: heap.may_be_replacing(site),
        })
    }
}

impl EventSource for NodeRecording {
    fn evidence(&self, rank: &Process, times: Range<u64>) -> Cow<'_, EvidenceSet> {
        let mut events = EvidenceSet::default();
        each_overlapping_event(self, rank, times, |event| events.add(&event));
        Cow::Owned(events)
    }

    fn growing_site(&self, process: &Process, pool: &str) -> Option<GrowingSite> {
        // It takes all of a process's events.
        (!self.is_followed()).then_some(())?;
        let mut heap = Heap::new(Window::of(self, process, |_| true), Grouping::Lines);
        self.each_event(process.lead, 0..u64::MAX, |event| {
            if event.process == process.id {
                heap.add(&event, self.step_at(process, event.start_ns));
            }
        });
        GrowingSite::of(&heap, pool)
    }

    fn usage(&self, rank: &Process, times: Range<u64>) -> Usage {
        let mut usage = Usage::default();
        if self.times_kernels(rank.id) || self.devices_of(rank.id).next().is_some() {
            each_device_event(self, rank, times, |event| usage.add(event));
        }
        usage
    }

    fn home(&self, id: u32) -> (&History, u32) {
        (self, id)
    }

    fn unix_ns(&self, time_ns: u64) -> u64 {
        History::unix_ns(self, time_ns)
    }

    fn imported_times(&self, rank: &Process) -> Option<Range<u64>> {
        Some(self.import_of(rank.id)?.times.clone())
    }
}

/// Visits the events of `rank` in `times` that a [`Usage`] may have a use for.
pub fn each_device_event(
    node: &NodeRecording,
    rank: &Process,
    times: Range<u64>,
    mut visit: impl FnMut(&Event),
) {
    for stream in node.streams_of(rank.lead) {
        stream.each_event(times.start..times.end.saturating_add(LATENESS_NS), |it| {
            if it.process == rank.id && Usage::takes(&it) && times.contains(&it.origin_ns()) {
                visit(&it);
            }
        });
    }
}

/// Visits the events of `rank` and its workers that overlap `times`.
pub fn each_overlapping_event(
    node: &NodeRecording,
    rank: &Process,
    times: Range<u64>,
    mut visit: impl FnMut(Event),
) {
    node.each_event(rank.id, times.start..times.end.saturating_add(LATENESS_NS), |event| {
        let longest_ns = if event.role().is_some() { u64::MAX } else { LATENESS_NS };
        let end_ns = event.end_ns().unwrap_or(event.start_ns.saturating_add(longest_ns));
        if event.start_ns < times.end && end_ns > times.start {
            visit(event);
        }
    });
}
