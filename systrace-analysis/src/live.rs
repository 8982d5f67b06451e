//! The same rules on a recording that is being made, from a bounded memory of its latest part.

use std::{
    borrow::Cow,
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use systrace_recording::{
    Batch, DETAIL, Event, History, Kind, Role,
    ledger::Steps,
    proto::{Chunk, Facts, Header, LedgerRow, Level, Process},
};

use super::{
    Scope, Verdict,
    evidence::EvidenceSet,
    goodput::pauses::PauseFinder,
    groups::Groups,
    job_view::JobView,
    of_growth, of_ranks_together,
    past::PastFindings,
    recent::HistoryLimit,
    source::{EventSource, GrowingSite},
    usage::Usage,
};
use crate::heap::{Grouping, Heap, Window};

/// The events that are kept of a rank and its workers: about half a minute of a busy one.
const MAX_EVIDENCE: usize = 8192;
/// A process with more live blocks starts afresh.
const MAX_BLOCKS: u64 = 100_000;
/// A slowdown has just begun if this many steps are all slower than is usual in so many before them.
const LATEST_STEPS: usize = 4;
const EARLIER_STEPS: usize = 48;
const MAX_OPTIMIZER_ENDS: usize = 256;
const SECOND: u64 = 1_000_000_000;
/// What devices did is kept as sums over such slices of time.
const SLICE_NS: u64 = SECOND / 2;
const SLICES: u64 = 60;

/// Takes in the batches of a recording as they are written.
#[derive(Default)]
pub struct LiveDiagnosis {
    history: History,
    /// By the id of the process that leads them.
    events: BTreeMap<u32, EvidenceSet>,
    heaps: BTreeMap<u32, LiveHeap>,
    /// By process, when its latest optimizer steps ended, after the number of the earlier ones.
    optimizer_ends: BTreeMap<u32, (u64, VecDeque<u64>)>,
    /// By process and slice.
    usages: BTreeMap<(u32, u64), Usage>,
    groups: Groups,
    pauses: PauseFinder,
    past: PastFindings,
}

struct LiveHeap {
    heap: Heap,
    /// By pool: the least since the last flush, and the last level that was given out.
    lows: Vec<(u64, u64)>,
}

impl LiveDiagnosis {
    /// Starts on the recording that has this header.
    pub fn new(header: Header) -> Self {
        let mut live = Self::default();
        live.history.absorb(Chunk { header: Some(header), ..Chunk::default() });
        live
    }

    /// Takes in a batch. Returns the facts that follow from its events, for the recording: the
    /// levels of recorded allocations, the communicators in use, and the pauses in training.
    pub fn ingest(&mut self, batch: &Batch) -> Facts {
        let &Batch { time_ns: now_ns, ref events, ref in_flight, .. } = batch;
        let mut derived = Facts::default();
        for span in events.iter().filter(|event| event.role() == Some(Role::Optimizer)) {
            let (earlier, ends) = self.optimizer_ends.entry(span.process).or_default();
            ends.extend(span.end_ns());
            *earlier += ends.drain(..ends.len().saturating_sub(MAX_OPTIMIZER_ENDS)).count() as u64;
        }
        let is_of_memory = |event: &&Event| matches!(event.kind, Kind::Alloc(_) | Kind::Free(_));
        for event in events.iter().filter(is_of_memory) {
            let new = || LiveHeap::new(event.start_ns);
            // Its step is not known yet, but optimizers and seconds serve as well to tell growth by.
            let ends = self.optimizer_ends.get(&event.process);
            let steps = ends.map_or(0, |(earlier, ends)| {
                earlier + ends.partition_point(|&end_ns| end_ns <= event.start_ns) as u64
            });
            let heap = self.heaps.entry(event.process).or_insert_with(new);
            heap.add(event, steps + event.start_ns / SECOND);
        }
        for (&process, heaps) in &mut self.heaps {
            derived.levels.extend(heaps.levels(process, now_ns));
        }
        let mut groups = BTreeMap::new();
        for event in events {
            let changed = self.groups.count(event).into_iter().flatten();
            groups.extend(changed.map(|group| ((group.process, group.name.clone()), group)));
        }
        derived.groups.extend(groups.into_values());
        let mut kept = batch.facts.clone();
        kept.changes.retain(|it| it.collector != DETAIL);
        kept.levels.extend_from_slice(&derived.levels);
        kept.groups.extend_from_slice(&derived.groups);
        kept.rows.iter_mut().for_each(Steps::drop_other_totals);
        self.history.absorb(Chunk { time_ns: now_ns, facts: Some(kept), ..Chunk::default() });
        derived.pauses = self.pauses.see(batch, &self.history);
        let pauses = Facts { pauses: derived.pauses.clone(), ..Facts::default() };
        self.history.absorb(Chunk { time_ns: now_ns, facts: Some(pauses), ..Chunk::default() });

        for event in events.iter().filter(|event| Usage::takes(event)) {
            let slice = event.origin_ns().min(now_ns) / SLICE_NS;
            self.usages.entry((event.process, slice)).or_default().add(event);
        }
        self.usages.retain(|&(_, slice), _| slice + SLICES > now_ns / SLICE_NS);
        self.events.values_mut().for_each(|events| events.forget(MAX_EVIDENCE));
        for event in events.iter().chain(in_flight) {
            if let Some(process) = self.history.processes.get(&event.process) {
                self.events.entry(process.lead).or_default().add(event);
            }
        }
        derived
    }

    /// Notes that some events were not seen. A missed free would look like a leak, so the
    /// allocations are followed afresh.
    pub fn skip_events(&mut self) {
        self.heaps.clear();
    }

    /// The latest part of the recording, and the verdicts on it.
    pub fn judge(&mut self) -> (History, Vec<Verdict>) {
        HistoryLimit::FULL.trim(&mut self.history);
        let processes = &self.history.processes;
        self.events.retain(|id, _| processes.contains_key(id));
        self.optimizer_ends.retain(|id, _| processes.contains_key(id));
        self.groups.retain(|id| processes.contains_key(&id));
        self.heaps.retain(|id, it| processes.contains_key(id) && it.blocks() <= MAX_BLOCKS);
        let mut history = self.history.clone();
        history.settle();
        self.history.inferring.clone_from(&history.inferring);
        let mut verdicts = JobView::each_of(&history, &Scope::default(), self, |job| {
            let mut verdict = of_ranks_together(job);
            of_growth(job, &history, &mut verdict);
            verdict
        });
        self.past.complete(&mut verdicts);
        (history, verdicts)
    }

    /// Whether some rank's latest steps are much longer than those before them.
    pub fn has_just_slowed(&self) -> bool {
        let has_just_stepped = |rows: &&Vec<LedgerRow>| {
            rows.last().is_some_and(|it| it.end_ns.saturating_add(SECOND) >= self.history.end_ns)
        };
        self.history.ledgers.values().filter(has_just_stepped).any(|rows| {
            let mut lengths = rows
                .iter()
                .rev()
                .take(LATEST_STEPS + EARLIER_STEPS)
                .map(|it| it.end_ns - it.start_ns);
            let shortest_ns = lengths.by_ref().take(LATEST_STEPS).min().unwrap_or(0);
            let mut earlier = Vec::from_iter(lengths);
            earlier.sort_unstable();
            earlier.get(earlier.len() / 2).is_some_and(|&usual_ns| shortest_ns / 3 > usual_ns / 2)
        })
    }
}

impl EventSource for LiveDiagnosis {
    fn evidence(&self, rank: &Process, _: Range<u64>) -> Cow<'_, EvidenceSet> {
        self.events.get(&rank.id).map(Cow::Borrowed).unwrap_or_default()
    }

    fn growing_site(&self, process: &Process, pool: &str) -> Option<GrowingSite> {
        GrowingSite::of(&self.heaps.get(&process.id)?.heap, pool)
    }

    fn usage(&self, rank: &Process, times: Range<u64>) -> Usage {
        let (first, last) = (times.start.div_ceil(SLICE_NS), times.end / SLICE_NS);
        let mut usage = Usage::default();
        let slices = self.usages.range((rank.id, first)..(rank.id, last.max(first)));
        slices.for_each(|(_, slice)| usage.merge(slice));
        usage
    }

    fn home(&self, id: u32) -> (&History, u32) {
        (&self.history, id)
    }

    fn unix_ns(&self, time_ns: u64) -> u64 {
        self.history.unix_ns(time_ns)
    }
}

impl LiveHeap {
    fn new(since_ns: u64) -> Self {
        Self { heap: Heap::new(Window::endless(since_ns), Grouping::Lines), lows: Vec::new() }
    }

    fn blocks(&self) -> u64 {
        self.heap.pools.iter().map(|usage| usage.live.blocks).sum()
    }

    fn add(&mut self, event: &Event, step: u64) {
        let removed = self.heap.add(event, Some(step)).removed;
        self.lows.resize(self.heap.pools.len(), (0, 0));
        if let Some(block) = removed {
            let (low, _) = &mut self.lows[self.heap.sites[block.site].pool];
            *low = self.heap.usage_of(block).live.bytes.min(*low);
        }
    }

    fn levels(&mut self, process: u32, time_ns: u64) -> impl Iterator<Item = Level> {
        self.heap.pools.iter().zip(&mut self.lows).filter_map(move |(usage, (low, reported))| {
            let bytes = std::mem::replace(low, usage.live.bytes);
            let (pool, tensors) = (usage.pool.to_string(), usage.pool.is_tensors);
            let level = Level { process, time_ns, pool, bytes, room_bytes: None, tensors };
            (std::mem::replace(reported, bytes) != bytes).then_some(level)
        })
    }
}
