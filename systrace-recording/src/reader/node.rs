//! One run of the daemon on one host, as its files have it.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::{Range, RangeInclusive},
    path::PathBuf,
    sync::Arc,
};

use derive_more::{Deref, DerefMut};

use super::{
    Damage, History, Imported, JobFiles, SegmentFile, Storage, Stream,
    expected::{Expected, MAX_LAG_NS, has_lost},
    followed::latest_stream,
    line_up::renumber,
};
use crate::{
    Event,
    device::ACTIVITY,
    proto::{Chunk, CollectorStatus, Cost, FileTotal, Import, Loss, loss::Cause},
    segment::Fault,
};

/// The recording of one node: its [`History`], its events, and what recording them lost and cost.
#[derive(Clone, Debug, Default, Deref, DerefMut)]
pub struct NodeRecording {
    #[deref]
    #[deref_mut]
    history: History,
    /// The folder of its ledger.
    pub folder: PathBuf,
    /// The service has deleted some of its segments.
    pub is_pruned: bool,
    /// The furthest that the wall clock moved from where the origin puts it.
    pub clock_shift_ns: u64,
    /// All that was dropped.
    pub losses: Vec<Loss>,
    /// File calls by process id and path.
    pub files: BTreeMap<(u32, String), FileTotal>,
    /// The events, in one stream for each rank and one for each launcher.
    pub streams: Vec<Stream>,
    /// The vendors' traces that are among its streams, oldest first.
    pub imports: Vec<Imported>,
    /// The source of its first trace, if no daemon had a part in it.
    pub import: Option<Import>,
    cost: Cost,
    /// The ranks that are judged with those of other nodes.
    pub(crate) joined: BTreeSet<u32>,
    /// What joining has added to those ranks' step numbers.
    step_shifts: BTreeMap<u32, Vec<i64>>,
    /// The files to read the ledger from again, after [`Self::unload`].
    unloaded: Option<JobFiles>,
    /// Where its events are, if it is being followed. It then has no `streams`.
    pub(super) followed_in: Option<Arc<dyn Storage>>,
}

impl NodeRecording {
    /// Whether a rank is part of a [cluster](crate::cluster).
    pub fn has_joined(&self, process: u32) -> bool {
        self.joined.contains(&process)
    }

    /// Whether the bridge or an import may show a process's kernels.
    pub fn times_kernels(&self, process: u32) -> bool {
        let is_bridged = |it: &CollectorStatus| it.process == process && it.collector == ACTIVITY;
        self.statuses_of(process).any(is_bridged) || self.import_of(process).is_some()
    }

    /// What the probes have taken of a CPU, by the guard's estimate.
    pub fn cost_percent(&self) -> Option<f64> {
        let Cost { paid_ns, elapsed_ns } = self.cost;
        (elapsed_ns > 0).then(|| 100.0 * paid_ns as f64 / elapsed_ns as f64)
    }

    /// Whether only its latest part is at hand.
    pub fn is_followed(&self) -> bool {
        self.followed_in.is_some()
    }

    /// Whether its events take long to fetch.
    pub fn is_remote(&self) -> bool {
        self.followed_in.iter().any(|it| it.is_remote())
            || self.streams.iter().any(Stream::is_remote)
    }

    /// The events of `lead` and its workers.
    pub fn streams_of(&self, lead: u32) -> impl Iterator<Item = Cow<'_, Stream>> {
        let latest = self.followed_in.as_ref().and_then(|it| latest_stream(it, self, lead));
        let held = self.streams.iter().filter(move |it| it.lead() == Some(lead));
        held.map(Cow::Borrowed).chain(latest.map(Cow::Owned))
    }

    /// Visits the events of `lead` and its workers in the segments around `times`, except a profiler's.
    pub fn each_event(&self, lead: u32, times: Range<u64>, mut visit: impl FnMut(Event)) {
        let streams = self.streams_of(lead).filter(|it| !it.is_imported() || self.is_of_dumps());
        streams.for_each(|stream| stream.each_event(times.clone(), &mut visit));
    }

    /// The recording with all its rows, levels and files, which are not held for a large cluster.
    pub fn loaded(&self) -> Cow<'_, Self> {
        // The damage was noted when the ledger was first read.
        let read = |files| Some(Self::read_ledger(files, &Damage::default())?.0);
        let Some(whole) = self.unloaded.as_ref().and_then(read) else { return Cow::Borrowed(self) };
        let mut node = Self { files: whole.files, unloaded: None, ..self.clone() };
        (node.ledgers, node.levels) = (whole.history.ledgers, whole.history.levels);
        node.resources = whole.history.resources;
        self.step_shifts.iter().for_each(|(&id, shifts)| node.renumber(id, shifts.clone()));
        Cow::Owned(node)
    }

    /// Keeps only the latest facts and no files, until it is [loaded](Self::loaded).
    pub(super) fn unload(&mut self, files: JobFiles) {
        self.keep_only_latest();
        (self.files, self.unloaded) = (<_>::default(), Some(files));
    }

    /// Keeps only the last row of each ledger, and the last level of each pool and resource.
    pub(super) fn keep_only_latest(&mut self) {
        self.ledgers.values_mut().for_each(|rows| *rows = Vec::from_iter(rows.pop()));
        self.levels.values_mut().for_each(|levels| *levels = Vec::from_iter(levels.pop()));
        self.resources.values_mut().for_each(|uses| *uses = Vec::from_iter(uses.pop()));
    }

    pub(crate) fn renumber(&mut self, process: u32, shifts: Vec<i64>) {
        let is_whole = self.unloaded.is_none() && !self.is_followed();
        let rows = self.history.ledgers.get_mut(&process).filter(|_| is_whole);
        rows.into_iter().for_each(|rows| renumber(rows, &shifts));
        self.step_shifts.insert(process, shifts);
    }

    /// Verifies up to `verified_bytes` of the event files.
    pub(super) fn read(files: &JobFiles, verified_bytes: u64, damage: &Damage) -> Option<Self> {
        let is_locked = files.is_being_written();
        let (mut node, expected) = Self::read_ledger(files, damage)?;
        expected.note_missing(files, &node, damage);
        for segments in &files.streams {
            let stream =
                Stream::new(segments, &node, expected.end_of(segments, &node), is_locked, damage);
            stream.verify(verified_bytes / files.streams.len() as u64);
            node.streams.push(stream);
        }
        Some(node)
    }

    fn read_ledger(files: &JobFiles, damage: &Damage) -> Option<(Self, Expected)> {
        let JobFiles { folder, ledger, streams, is_pruned, .. } = files;
        let mut node = Self { is_pruned: *is_pruned, folder: folder.clone(), ..Self::default() };
        let (mut has_header, mut expected) = (false, Expected::default());
        let is_locked = files.is_being_written();
        // Event segments repeat the facts, so they can fill whatever hole the ledger has.
        let mut holes: Vec<RangeInclusive<u64>> = Vec::new();
        let lacks_start = ledger.first().is_none_or(|first| first.number > 1);
        let mut hole_from = lacks_start.then_some(0);
        for (index, segment) in ledger.iter().enumerate() {
            if index > 0 && segment.number != ledger[index - 1].number + 1 {
                hole_from.get_or_insert(node.end_ns.saturating_add(1));
            }
            let read = each_chunk(segment, |chunk| {
                holes.extend(hole_from.take().map(|from| from..=chunk.time_ns.saturating_sub(1)));
                expected.add(&chunk, &node);
                has_header |= node.absorb(chunk);
            });
            let is_last = index + 1 == ledger.len();
            let may_be_growing = is_last && has_header && !node.finished;
            // An unfinished ledger is whole, unless the events go on after it.
            let is_overtaken = |is_suspect: bool| {
                let is_later =
                    |it: Chunk| it.finished || it.time_ns > node.end_ns.saturating_add(MAX_LAG_NS);
                let lasts =
                    streams.iter().filter_map(|run| run.last()).filter(|it| !it.is_remote());
                let mut lasts = lasts.filter(|it| !is_locked && (is_suspect || it.is_sealed()));
                lasts.any(|it| it.skim().0.is_some_and(is_later))
            };
            match read {
                Ok(()) if may_be_growing && !is_pruned && is_overtaken(true) => {
                    damage.note(&segment.path, "is followed by a segment that is missing")
                }
                Ok(()) => continue,
                Err(Fault::Unsealed) if may_be_growing && !is_overtaken(segment.length == 0) => {
                    continue;
                }
                Err(Fault::Unsealed | Fault::Torn) if is_last && has_header && is_locked => {
                    continue;
                }
                Err(fault) if fault.is_deleted() && (is_locked || *is_pruned) => continue,
                Err(fault) => damage.note(&segment.path, fault),
            }
            hole_from.get_or_insert(node.end_ns.saturating_add(1));
        }
        // What the cap or the service deleted on purpose is not made good.
        if lacks_start
            && !holes.is_empty()
            && (*is_pruned || is_locked || has_lost(&node, 0, Cause::DiskCap))
        {
            holes.remove(0);
        }
        holes.extend(hole_from.map(|from| from..=u64::MAX));
        for segment in streams.iter().flatten().filter(|_| !holes.is_empty()) {
            // The streams note the faults of these segments.
            let _ = each_chunk(segment, |chunk| {
                if holes.iter().any(|hole| hole.contains(&chunk.time_ns)) {
                    has_header |= node.absorb(chunk);
                }
            });
        }
        if ledger.is_empty() && !is_pruned {
            damage.note(folder, "has lost its ledger files");
        }
        if !has_header {
            damage.infer(ledger.first().map_or(folder, |it| &it.path), Fault::Torn);
        }
        // A profiler has numbered its steps itself.
        if node.import.is_some() {
            node.sort()
        } else {
            node.settle()
        }
        has_header.then_some((node, expected))
    }

    /// Adds the facts of a chunk, and returns whether it has a header.
    fn absorb(&mut self, mut chunk: Chunk) -> bool {
        let import = chunk.header.as_mut().map(|header| header.import.take());
        let facts = chunk.facts.get_or_insert_default();
        self.losses.append(&mut facts.losses);
        for more in facts.files.drain(..) {
            let key = (more.process, more.path.clone());
            self.files.entry(key).and_modify(|file| file.add(&more)).or_insert(more);
        }
        for Cost { paid_ns, elapsed_ns } in facts.costs.drain(..) {
            self.cost.paid_ns = self.cost.paid_ns.saturating_add(paid_ns);
            self.cost.elapsed_ns = self.cost.elapsed_ns.saturating_add(elapsed_ns);
        }
        let clocks = mem::take(&mut facts.clocks);
        self.history.absorb(chunk);
        let shifts = clocks.iter().map(|it| it.realtime_ns.abs_diff(self.unix_ns(it.boottime_ns)));
        self.clock_shift_ns = shifts.fold(self.clock_shift_ns, u64::max);
        import.map(|import| self.import = import).is_some()
    }
}

fn each_chunk(segment: &SegmentFile, mut visit: impl FnMut(Chunk)) -> Result<(), Fault> {
    let mut chunks = segment.open()?;
    while let Some(chunk) = chunks.next()? {
        visit(chunk);
    }
    Ok(())
}
