//! What is known of one host's processes, apart from their events.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::{helpers::demote_helpers, line_up::line_up};
use crate::{
    Activity, Column,
    cluster::{Correction, StepSummaries},
    ledger::{self, Steps},
    proto::{
        Affinity, Change, Chunk, ClockSnapshot, CollectorStatus, Device, Fault, Group, LedgerRow,
        Level, Pause, Process, Resource, ResourceUse, change::Mode, collector_status::State,
        process::Part,
    },
};

/// Whether an unfinished recording still grows, while those of other nodes do.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Contact {
    /// It does, or nothing else does.
    #[default]
    Heard,
    /// It has not for some seconds. A busy disk or link can do that too.
    Silent,
    /// It has not for minutes.
    Lost,
}

/// The facts that the rules judge, whether they come from files or from a running daemon.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The host's name.
    pub host: String,
    /// Such as `pod` and `slurm_job`.
    pub labels: BTreeMap<String, String>,
    /// The clocks at the start of the recording.
    pub origin: ClockSnapshot,
    /// The last moment that is recorded.
    pub end_ns: u64,
    /// False while the daemon runs, and if it was killed.
    pub finished: bool,
    /// Only a watcher can tell that it is anything but [`Contact::Heard`].
    pub contact: Contact,
    /// The latest record of each process, by id.
    pub processes: BTreeMap<u32, Process>,
    /// Names by process id and tid.
    pub threads: BTreeMap<(u32, u32), String>,
    /// The latest status of each collector, by process id, collector and subject.
    pub statuses: BTreeMap<(u32, String, String), CollectorStatus>,
    /// Each time that a collector was switched, in order.
    pub changes: Vec<Change>,
    /// The collectors that were off at the start, and were turned on later.
    pub enabled_late: BTreeSet<String>,
    /// Rows by process id, in order, with steps lined up across ranks.
    pub ledgers: BTreeMap<u32, Vec<LedgerRow>>,
    /// The processes that only run a model, and whose steps are its calls.
    pub inferring: BTreeSet<u32>,
    /// Memory levels by process id and pool, in order.
    pub levels: BTreeMap<(u32, String), Vec<Level>>,
    /// The use of each resource under each limit, in order.
    pub resources: BTreeMap<(Resource, String), Vec<ResourceUse>>,
    /// What ranks did other than training, by process id, in the order of their starts.
    pub pauses: BTreeMap<u32, Vec<Pause>>,
    /// By process id.
    pub affinities: BTreeMap<u32, Affinity>,
    /// What went wrong in the machine, in order.
    pub faults: Vec<Fault>,
    /// Devices by process id and number.
    pub devices: BTreeMap<(u32, u32), Device>,
    /// Communicators by process id and name.
    pub groups: BTreeMap<(u32, String), Group>,
    /// What puts the host's wall clock right, if it is part of a cluster.
    pub(crate) correction: Option<Correction>,
}

impl History {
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

    /// The communicators that a process has used.
    pub fn groups_of(&self, process: u32) -> impl Iterator<Item = &Group> {
        let from_id = self.groups.range((process, String::new())..).map(|(_, group)| group);
        from_id.take_while(move |group| group.process == process)
    }

    /// The ranks, in order. If no process looked like one, those that the daemon was pointed at.
    pub fn ranks(&self) -> Vec<&Process> {
        let mut ranks =
            Vec::from_iter(self.processes.values().filter(|it| it.part() == Part::Rank));
        if ranks.is_empty() {
            ranks.extend(self.processes.values().filter(|process| process.lead == process.id));
        }
        ranks.sort_by_key(|it| (it.launch(), self.inferring.contains(&it.id), it.rank_number()));
        ranks
    }

    /// The rows of all ranks in their compact form.
    pub fn summaries(&self) -> StepSummaries {
        let of = |id| (id, Steps::of(self.ledger(id)));
        self.ranks().into_iter().map(|process| of(process.id)).collect()
    }

    /// The rows of a process.
    pub fn ledger(&self, process: u32) -> &[LedgerRow] {
        self.ledgers.get(&process).map_or(&[], Vec::as_slice)
    }

    /// The pauses of a process. There are none if they were not looked for.
    pub fn pauses_of(&self, process: u32) -> &[Pause] {
        self.pauses.get(&process).map_or(&[], Vec::as_slice)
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
        let Some(collector) = column.collector() else { return true };
        let mut states =
            self.statuses_of(process.id).filter(|it| it.collector == collector).peekable();
        states.peek().is_some() && states.all(|status| status.state() == State::Attached)
    }

    /// Those that telemetry has seen a process use.
    pub fn devices_of(&self, process: u32) -> impl Iterator<Item = &Device> {
        self.devices.range((process, 0)..=(process, u32::MAX)).map(|(_, device)| device)
    }

    /// The levels of each of a process's pools. None is empty.
    pub fn levels_of(&self, process: u32) -> impl Iterator<Item = &[Level]> {
        let from_id = self.levels.range((process, String::new())..);
        from_id.take_while(move |((id, _), _)| *id == process).map(|(_, levels)| &**levels)
    }

    /// Whether the recording has been brief at any time.
    pub fn was_brief(&self) -> bool {
        self.changes.iter().any(|change| change.mode() == Mode::Brief)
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
        let rows = self.ledger(process.stepping_id());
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

    /// Sorts the facts, lines up the ranks' steps and demotes helpers. That takes all the facts.
    pub fn settle(&mut self) {
        self.sort();
        let mut nodes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, rows) in &mut self.ledgers {
            let process = self.processes.get(id).filter(|process| process.part() == Part::Rank);
            if let Some(launch) = process.and_then(Process::launch) {
                nodes
                    .entry((launch, self.inferring.contains(id)))
                    .or_default()
                    .push(rows.as_mut_slice());
            }
        }
        nodes.into_values().for_each(line_up);
    }

    /// Adds the facts of a chunk.
    pub fn absorb(&mut self, chunk: Chunk) {
        if let Some(header) = chunk.header {
            (self.host, self.labels) = (header.host, header.labels);
            self.origin = header.origin.unwrap_or_default();
        }
        let is_latest = chunk.time_ns >= self.end_ns;
        self.end_ns = self.end_ns.max(chunk.time_ns);
        self.finished |= chunk.finished;
        let facts = chunk.facts.unwrap_or_default();
        for process in facts.processes {
            if is_latest
                || self.processes.get(&process.id).is_none_or(|known| known.exit_ns.is_none())
            {
                self.processes.insert(process.id, process);
            }
        }
        self.threads.extend(facts.threads.into_iter().map(|it| ((it.process, it.tid), it.name)));
        let key = |it: &CollectorStatus| (it.process, it.collector.clone(), it.subject.clone());
        self.statuses.extend(facts.statuses.into_iter().map(|it| (key(&it), it)));
        self.changes.extend(facts.changes);
        self.faults.extend(facts.faults);
        for level in facts.levels {
            self.levels.entry((level.process, level.pool.clone())).or_default().push(level);
        }
        for pause in facts.pauses.into_iter().filter(|it| it.start_ns <= it.end_ns) {
            self.pauses.entry(pause.process).or_default().push(pause);
        }
        self.affinities.extend(facts.affinities.into_iter().map(|it| (it.process, it)));
        for used in facts.resources {
            self.resources.entry((used.resource(), used.scope.clone())).or_default().push(used);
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

    /// Whether a process only runs a model, and no collective ties it to others.
    pub fn goes_at_own_pace(&self, id: u32) -> bool {
        self.inferring.contains(&id) && self.groups_of(id).next().is_none()
    }

    /// Like [`Self::settle`], but leaves the step numbers as they are.
    pub(super) fn sort(&mut self) {
        for (&id, rows) in &mut self.ledgers {
            rows.sort_by_key(|row| row.start_ns);
            rows.dedup();
            ledger::move_launch_waits(rows);
            if rows.last().is_some_and(|row| row.inference) {
                self.inferring.insert(id);
                let pauses = self.pauses.entry(id).or_default();
                pauses.retain(|it| {
                    ![Activity::Generation, Activity::Evaluation].contains(&it.activity())
                });
            } else {
                // It was attached to in an evaluation or a rollout, and has gone on to train.
                rows.iter_mut()
                    .filter(|row| row.inference)
                    .for_each(|row| (row.step, row.inference) = (None, false));
            }
        }
        let has_steps =
            |id| self.ledgers.get(&id).into_iter().flatten().any(|it| it.step.is_some());
        demote_helpers(&mut self.processes, has_steps);
        self.levels.values_mut().for_each(|levels| levels.sort_by_key(|level| level.time_ns));
        self.resources.values_mut().for_each(|uses| uses.sort_by_key(|it| it.time_ns));
        self.pauses.values_mut().for_each(|pauses| pauses.sort_by_key(|it| it.start_ns));
        self.faults.sort_by_key(|fault| fault.time_ns);
        self.changes.sort_by_key(|change| change.time_ns);
        self.changes.dedup();
        let was_turned_on = |collector: &str| {
            self.changes.iter().any(|it| it.collector == collector && it.mode() == Mode::On)
        };
        let outdated = self
            .statuses
            .extract_if(.., |_, it| it.state() == State::Disabled && was_turned_on(&it.collector));
        self.enabled_late.extend(outdated.map(|(_, status)| status.collector));
    }
}
