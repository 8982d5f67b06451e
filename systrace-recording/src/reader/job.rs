//! All that is known of one run of the daemon, short of its events.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Range, RangeInclusive},
    path::PathBuf,
};

use super::{
    Imported, Stream,
    files::{JobFiles, SegmentFile},
    hindsight::demote_helpers,
    line_up::{line_up, renumber},
};
use crate::{
    Column,
    cluster::Correction,
    device::ACTIVITY,
    proto::{
        Change, Chunk, ClockSnapshot, CollectorStatus, Cost, Device, FileTotal, Group, Import,
        LedgerRow, Level, Loss, Process, change::Mode, collector_status::State, loss::Cause,
        process::Part,
    },
    segment::Fault,
};

/// One run of the daemon on one host.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// Where it is.
    pub folder: PathBuf,
    /// The host's name.
    pub host: String,
    /// Such as `pod` and `slurm_job`.
    pub labels: BTreeMap<String, String>,
    /// The service has deleted some of its segments.
    pub is_pruned: bool,
    /// The clocks as it began.
    pub origin: ClockSnapshot,
    /// The last moment that is recorded.
    pub end_ns: u64,
    /// False while the daemon runs, and if it was killed.
    pub finished: bool,
    /// The furthest that the wall clock moved from where the origin puts it.
    pub clock_shift_ns: u64,
    /// The last word on each process, by id.
    pub processes: BTreeMap<u32, Process>,
    /// Names by process id and tid.
    pub threads: BTreeMap<(u32, u32), String>,
    /// The last word on each collector, by process id, collector and subject.
    pub statuses: BTreeMap<(u32, String, String), CollectorStatus>,
    /// All that was dropped.
    pub losses: Vec<Loss>,
    /// Each time that a collector was switched, in order.
    pub changes: Vec<Change>,
    /// By process id and path.
    pub files: BTreeMap<(u32, String), FileTotal>,
    /// Rows by process id, in order, with steps lined up across ranks.
    pub ledgers: BTreeMap<u32, Vec<LedgerRow>>,
    /// By process id and pool, in order.
    pub levels: BTreeMap<(u32, String), Vec<Level>>,
    /// What tracing has cost in all.
    pub cost: Cost,
    /// The events, in one stream for each rank and one for each launcher.
    pub streams: Vec<Stream>,
    /// By process id and number.
    pub devices: BTreeMap<(u32, u32), Device>,
    /// The vendors' traces that are among its streams, oldest first.
    pub imports: Vec<Imported>,
    /// If no daemon had a part in it: the trace that it began as.
    pub import: Option<Import>,
    /// By process id and name.
    pub groups: BTreeMap<(u32, String), Group>,
    /// What puts its wall clock right, if it is part of a cluster.
    pub(crate) correction: Option<Correction>,
    /// The ranks that are judged with those of other recordings.
    pub(crate) joined: BTreeSet<u32>,
    /// What that has added to their step numbers.
    pub(super) step_shifts: BTreeMap<u32, Vec<i64>>,
    /// Where its ledgers are, if they are not held.
    pub(super) shelved: Option<JobFiles>,
    pub(super) has_header: bool,
}

impl Job {
    /// Converts a recorded time to Unix nanoseconds, by the clock of its cluster if it has one.
    pub fn unix_ns(&self, time_ns: u64) -> u64 {
        let own_ns =
            time_ns.wrapping_sub(self.origin.boottime_ns).wrapping_add(self.origin.realtime_ns);
        self.correction.map_or(own_ns, |correction| correction.apply(own_ns))
    }

    /// The recorded times that some Unix times are.
    pub fn own_times(&self, unix_ns: Range<u64>) -> Range<u64> {
        let own = |unix_ns: u64| {
            let own_ns = self.correction.map_or(unix_ns, |correction| correction.undo(unix_ns));
            own_ns.saturating_add(self.origin.boottime_ns).saturating_sub(self.origin.realtime_ns)
        };
        own(unix_ns.start)..own(unix_ns.end)
    }

    /// Whether a rank is part of a [cluster](crate::cluster).
    pub fn has_joined(&self, process: u32) -> bool {
        self.joined.contains(&process)
    }

    /// The communicators that a process has used.
    pub fn groups_of(&self, process: u32) -> impl Iterator<Item = &Group> {
        let from_id = self.groups.range((process, String::new())..).map(|(_, group)| group);
        from_id.take_while(move |group| group.process == process)
    }

    pub(crate) fn renumber(&mut self, process: u32, shifts: Vec<i64>) {
        let rows = self.ledgers.get_mut(&process).filter(|_| self.shelved.is_none());
        rows.into_iter().for_each(|rows| renumber(rows, &shifts));
        self.step_shifts.insert(process, shifts);
    }

    /// The ranks, in order. If no process looked like one, those that the daemon was pointed at.
    pub fn ranks(&self) -> Vec<&Process> {
        let mut ranks: Vec<_> =
            self.processes.values().filter(|process| process.part() == Part::Rank).collect();
        if ranks.is_empty() {
            ranks.extend(self.processes.values().filter(|process| process.lead == process.id));
        }
        ranks.sort_by_key(|process| {
            process.rank.as_ref().map(|rank| (&rank.job, rank.restarts, rank.number))
        });
        ranks
    }

    /// The rows of a process.
    pub fn ledger(&self, process: u32) -> &[LedgerRow] {
        self.ledgers.get(&process).map_or(&[], Vec::as_slice)
    }

    /// The collectors' statuses that hold for a process.
    pub fn statuses_of(&self, process: u32) -> impl Iterator<Item = &CollectorStatus> {
        let of = |id: u32| {
            let from_id = self.statuses.range((id, String::new(), String::new())..);
            from_id.map(|(_, status)| status).take_while(move |status| status.process == id)
        };
        of(0).chain(of(process))
    }

    /// Whether a column of a process's ledger was looked for, so that a zero in it means something.
    pub fn measures(&self, process: &Process, column: Column) -> bool {
        let collector = match column {
            Column::Unexplained => return true,
            Column::Gc => "gc",
            Column::PeerWait => "collectives",
            Column::DeviceWait => "sync",
            Column::RunQueue | Column::Running => "sched",
            Column::Paging => "paging",
            Column::Gil => "gil",
            Column::Data => "stages",
            Column::Io => "io",
            Column::Lock => "locks",
        };
        let mut states =
            self.statuses_of(process.id).filter(|it| it.collector == collector).peekable();
        states.peek().is_some() && states.all(|status| status.state() == State::Attached)
    }

    /// Whether the bridge or an import may show a process's kernels.
    pub fn times_kernels(&self, process: u32) -> bool {
        let is_bridged = |it: &CollectorStatus| it.process == process && it.collector == ACTIVITY;
        self.statuses_of(process).any(is_bridged) || self.import_of(process).is_some()
    }

    /// Those that telemetry has seen a process use.
    pub fn devices_of(&self, process: u32) -> impl Iterator<Item = &Device> {
        self.devices.range((process, 0)..=(process, u32::MAX)).map(|(_, device)| device)
    }

    /// What the probes have taken of a CPU, by the guard's estimate.
    pub fn cost_percent(&self) -> Option<f64> {
        let Cost { paid_ns, elapsed_ns } = self.cost;
        (elapsed_ns > 0).then(|| 100.0 * paid_ns as f64 / elapsed_ns as f64)
    }

    /// The levels of each of a process's pools. None is empty.
    pub fn levels_of(&self, process: u32) -> impl Iterator<Item = &[Level]> {
        let from_id = self.levels.range((process, String::new())..);
        from_id.take_while(move |((id, _), _)| *id == process).map(|(_, levels)| &**levels)
    }

    /// The last stretch for which `collector` was turned on during the recording.
    pub fn last_window(&self, collector: &str) -> Option<Range<u64>> {
        let its = self.changes.iter().filter(|change| change.collector == collector);
        let start_ns = its.clone().rfind(|change| change.mode() == Mode::On)?.time_ns;
        let mut ends = its.filter(|change| change.mode() == Mode::Off && change.time_ns > start_ns);
        Some(start_ns..ends.next().map_or(u64::MAX, |change| change.time_ns))
    }

    /// The step that `process`, or the rank that it works for, was in at `time_ns`.
    pub fn step_at(&self, process: &Process, time_ns: u64) -> Option<u64> {
        let rows =
            self.ledger(if process.part() == Part::Worker { process.lead } else { process.id });
        let begun = rows.partition_point(|row| row.start_ns <= time_ns);
        let row = rows[..begun].last()?;
        if time_ns < row.end_ns {
            row.step
        } else if begun == rows.len() && !row.partial && !self.finished {
            row.step?.checked_add(1)
        } else {
            None
        }
    }

    pub(super) fn read(files: &JobFiles, damage: &mut Vec<String>) -> Option<Self> {
        let JobFiles { folder, ledger, streams, is_pruned, .. } = files;
        let mut job = Self { is_pruned: *is_pruned, folder: folder.clone(), ..Self::default() };
        let known_damage = damage.len();

        // Event segments repeat the facts, so they can fill whatever hole the ledger has.
        let mut holes: Vec<RangeInclusive<u64>> = Vec::new();
        let mut hole_from = ledger.is_empty().then_some(0);
        for (index, segment) in ledger.iter().enumerate() {
            if index > 0 && segment.number != ledger[index - 1].number + 1 {
                hole_from.get_or_insert(job.end_ns.saturating_add(1));
            }
            let read = each_chunk(segment, |chunk| {
                holes.extend(hole_from.take().map(|from| from..=chunk.time_ns.saturating_sub(1)));
                job.absorb(chunk);
            });
            match read {
                Ok(()) => {}
                Err(Fault::Unsealed) if index + 1 == ledger.len() && job.has_header => {}
                Err(fault) => {
                    damage.push(segment.describe(&fault));
                    hole_from.get_or_insert(job.end_ns.saturating_add(1));
                }
            }
        }
        holes.extend(hole_from.map(|from| from..=u64::MAX));
        if !holes.is_empty() {
            for segment in streams.iter().flatten() {
                // `Stream::new` reports the faults of these.
                let _ = each_chunk(segment, |chunk| {
                    if holes.iter().any(|hole| hole.contains(&chunk.time_ns)) {
                        job.absorb(chunk);
                    }
                });
            }
        }

        let capped = job.losses.iter().any(|loss| loss.cause() == Cause::DiskCap);
        for run in streams.iter().chain([ledger]).filter(|_| !job.is_pruned) {
            damage.extend(missing_segment(run, capped));
        }
        if ledger.is_empty() && !job.is_pruned {
            damage.push(format!("{} has lost its ledger files", job.folder.display()));
        }
        job.streams = streams
            .iter()
            .map(|segments| Stream::new(segments.clone(), job.finished, damage))
            .collect();
        if !job.has_header {
            if damage.len() == known_damage {
                damage.push(format!("{} is truncated", job.folder.display()));
            }
            return None;
        }
        job.settle();
        Some(job)
    }

    /// Draws the conclusions that take all the facts.
    pub(super) fn settle(&mut self) {
        let has_steps = |id| {
            self.ledgers.get(&id).is_some_and(|rows| rows.iter().any(|row| row.step.is_some()))
        };
        demote_helpers(&mut self.processes, has_steps);
        self.order_ledgers();
        self.order_changes();
        self.levels.values_mut().for_each(|levels| levels.sort_by_key(|level| level.time_ns));
    }

    /// Adds the facts of a chunk.
    pub fn absorb(&mut self, chunk: Chunk) {
        if let Some(header) = chunk.header {
            (self.labels, self.import) = (header.labels, header.import);
            (self.host, self.origin, self.has_header) =
                (header.host, header.origin.unwrap_or_default(), true);
        }
        let is_latest = chunk.time_ns >= self.end_ns;
        self.end_ns = self.end_ns.max(chunk.time_ns);
        self.finished |= chunk.finished;
        let facts = chunk.facts.unwrap_or_default();
        for clock in facts.clocks {
            let shift_ns = clock.realtime_ns.abs_diff(self.unix_ns(clock.boottime_ns));
            self.clock_shift_ns = self.clock_shift_ns.max(shift_ns);
        }
        for process in facts.processes {
            if is_latest
                || self.processes.get(&process.id).is_none_or(|known| known.exit_ns.is_none())
            {
                self.processes.insert(process.id, process);
            }
        }
        self.threads.extend(
            facts.threads.into_iter().map(|thread| ((thread.process, thread.tid), thread.name)),
        );
        for status in facts.statuses {
            self.statuses
                .insert((status.process, status.collector.clone(), status.subject.clone()), status);
        }
        self.losses.extend(facts.losses);
        self.changes.extend(facts.changes);
        for more in facts.files {
            let key = (more.process, more.path.clone());
            self.files.entry(key).and_modify(|file| file.add(&more)).or_insert(more);
        }
        for level in facts.levels {
            self.levels.entry((level.process, level.pool.clone())).or_default().push(level);
        }
        for Cost { paid_ns, elapsed_ns } in facts.costs {
            self.cost.paid_ns = self.cost.paid_ns.saturating_add(paid_ns);
            self.cost.elapsed_ns = self.cost.elapsed_ns.saturating_add(elapsed_ns);
        }
        for row in facts.rows.into_iter().filter(|row| row.start_ns <= row.end_ns) {
            self.ledgers.entry(row.process).or_default().push(row);
        }
        self.devices.extend(facts.devices.into_iter().map(|it| ((it.process, it.number), it)));
        self.groups.extend(facts.groups.into_iter().map(|it| ((it.process, it.name.clone()), it)));
        for more in facts.addenda {
            let rows = self.ledgers.get_mut(&more.process).into_iter().flatten().rev();
            let mut recent = rows.take_while(|row| row.start_ns >= more.row_start_ns);
            if let Some(row) = recent.find(|row| row.start_ns == more.row_start_ns) {
                let total = row.totals.entry(more.total).or_default();
                *total = total.saturating_add(more.amount);
            }
        }
    }

    fn order_changes(&mut self) {
        self.changes.sort_by_key(|change| change.time_ns);
        self.changes.dedup();
        let was_turned_on = |collector: &str| {
            self.changes.iter().any(|it| it.collector == collector && it.mode() == Mode::On)
        };
        self.statuses.retain(|_, status| {
            status.state() != State::Disabled || !was_turned_on(&status.collector)
        });
    }

    fn order_ledgers(&mut self) {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, rows) in &mut self.ledgers {
            rows.sort_by_key(|row| row.start_ns);
            rows.dedup();
            let process = self.processes.get(id).filter(|process| process.part() == Part::Rank);
            if let Some(rank) = process.and_then(|process| process.rank.as_ref()) {
                groups.entry((&rank.job, rank.restarts)).or_default().push(rows.as_mut_slice());
            }
        }
        // A profiler has numbered its steps itself.
        groups.into_values().filter(|_| self.import.is_none()).for_each(line_up);
    }
}

impl Loss {
    /// Such a loss is of no record that is known to have been due.
    pub fn is_of_stacks(&self) -> bool {
        matches!(self.cause(), Cause::StackShed | Cause::SamplerLate | Cause::WaitUnjudged)
    }

    /// Whether its count is one of events.
    pub fn is_of_events(&self) -> bool {
        self.cause() != Cause::TooManyProcesses && !self.is_of_stacks()
    }
}

impl FileTotal {
    /// Adds the numbers of `more`.
    pub fn add(&mut self, more: &Self) {
        self.calls = self.calls.saturating_add(more.calls);
        self.bytes_read = self.bytes_read.saturating_add(more.bytes_read);
        self.bytes_written = self.bytes_written.saturating_add(more.bytes_written);
        self.ns = self.ns.saturating_add(more.ns);
    }
}

fn each_chunk(segment: &SegmentFile, mut visit: impl FnMut(Chunk)) -> Result<(), Fault> {
    let mut chunks = segment.open()?;
    while let Some(chunk) = chunks.next()? {
        visit(chunk);
    }
    Ok(())
}

/// The disk cap deletes from the front, and records that as a loss.
fn missing_segment(run: &[SegmentFile], capped: bool) -> Option<String> {
    let first = if capped { run.first()?.number } else { 1 };
    let (_, after_gap) = (u64::from(first)..)
        .zip(run)
        .find(|(number, segment)| *number != u64::from(segment.number))?;
    Some(format!("the segment before {} is missing", after_gap.path.display()))
}
