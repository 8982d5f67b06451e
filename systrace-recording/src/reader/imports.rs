//! Joining vendors' traces to the recordings of their processes, or else to each other.
//!
//! That is done on reading, so an import alters no recording, and either may come first.

use std::{mem::take, ops::Range};

use super::NodeRecording;
use crate::proto::{Import, Process};

/// A vendor's trace within a [`NodeRecording`].
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Imported {
    /// The id of the traced process.
    pub process: u32,
    pub source: Import,
    /// The name of its own folder.
    pub folder: String,
    /// From its first event to its last, on the job's clock.
    pub times: Range<u64>,
}

impl NodeRecording {
    /// The last trace that was imported for a process.
    pub fn import_of(&self, process: u32) -> Option<&Imported> {
        self.imports.iter().rfind(|import| import.process == process)
    }

    /// Whether it is made of a Flight Recorder's dumps, which join nothing but each other.
    pub fn is_of_dumps(&self) -> bool {
        self.import.as_ref().is_some_and(|it| it.tool == crate::flight_recorder::FLIGHT_RECORDER)
    }

    /// What puts the times of `trace` on this job's clock, if the two can be of the same time.
    fn shift_for(&self, trace: &Self) -> Option<u64> {
        let is_since_boot = |node: &Self| node.import.as_ref().is_some_and(|it| it.since_boot);
        (self.is_of_dumps() == trace.is_of_dumps()).then_some(())?;
        let shift_ns = match (is_since_boot(trace), &self.import) {
            (true, None) => 0,
            (its, Some(own)) if its != own.since_boot || self.host != trace.host => return None,
            _ => trace.unix_ns(0).wrapping_sub(self.unix_ns(0)),
        };
        let times = trace.times(shift_ns);
        (times.start <= self.end_ns && self.origin.boottime_ns < times.end).then_some(shift_ns)
    }

    fn times(&self, shift_ns: u64) -> Range<u64> {
        // No recording has a time before the host's boot.
        let shifted =
            |time_ns: u64| time_ns.wrapping_add(shift_ns).cast_signed().max(0).cast_unsigned();
        shifted(self.origin.boottime_ns)..shifted(self.end_ns) + 1
    }

    /// Takes in `trace` as that of the process with the id `process`, which may be a new one.
    fn add_trace(&mut self, mut trace: Self, process: u32, shift_ns: u64) {
        let times = trace.times(shift_ns);
        let (Some(source), Some((_, its))) = (trace.import.take(), trace.processes.pop_first())
        else {
            return;
        };
        let new = || Process { id: process, lead: process, ..its };
        let lead = self.processes.entry(process).or_insert_with(new).lead;
        if self.import.is_some() {
            let start_ns = times.start.min(self.origin.boottime_ns);
            (self.origin.realtime_ns, self.origin.boottime_ns) = (self.unix_ns(start_ns), start_ns);
            self.end_ns = self.end_ns.max(times.end - 1);
            for mut row in take(&mut trace.ledgers).into_values().flatten() {
                (row.process, row.start_ns) = (process, row.start_ns.wrapping_add(shift_ns));
                row.end_ns = row.end_ns.wrapping_add(shift_ns);
                self.ledgers.entry(process).or_default().push(row);
            }
        }
        for ((_, tid), name) in take(&mut trace.threads) {
            self.threads.entry((process, tid)).or_insert(name);
        }
        self.streams.extend(trace.streams.into_iter().map(|it| it.placed(process, lead, shift_ns)));
        let folder = trace.folder.file_name().unwrap_or_default().to_string_lossy().into();
        self.imports.push(Imported { process, source, folder, times });
    }
}

/// How well `process` matches the process of a trace. `None` if it cannot be the same.
fn fit(process: &Process, traced: &Process) -> Option<u8> {
    let numbers = process.rank.as_ref().zip(traced.rank.as_ref());
    let numbers = numbers.filter(|(known, _)| !known.guessed || process.pid != traced.pid);
    let is_that_rank = numbers.map(|(known, traced)| known.number == traced.number);
    // In a container, the job knows itself by another pid.
    let has_that_pid = process.pid == traced.pid && traced.pid != 0;
    match (is_that_rank, has_that_pid) {
        (Some(false), _) | (None, false) => None,
        _ => Some(u8::from(is_that_rank.is_some()) + 2 * u8::from(has_that_pid)),
    }
}

pub fn join(all: Vec<NodeRecording>) -> Vec<NodeRecording> {
    let (mut traces, mut nodes): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|node| node.import.is_some());
    traces.sort_by_key(|trace| trace.origin.realtime_ns);
    for trace in traces {
        let Some(traced) = trace.processes.values().next() else { continue };
        let mut best = None;
        for (index, node) in nodes.iter().enumerate() {
            let Some(shift_ns) = node.shift_for(&trace) else { continue };
            let times = trace.times(shift_ns);
            let is_alive = |it: &&Process| {
                node.import.is_some()
                    || it.start_ns < times.end && it.exit_ns.is_none_or(|ns| ns >= times.start)
            };
            let is_candidate = |it: &&Process| it.lead == it.id || it.pid == traced.pid;
            let known = node.processes.values().filter(is_alive).filter(is_candidate);
            let fits = known.filter_map(|it| Some((fit(it, traced)?, it.id)));
            // Traces of several ranks are compared with each other.
            let new = node.processes.keys().last().map_or(1, |last| last + 1);
            let place = fits.max().or(node.import.as_ref().map(|_| (0, new)));
            let score = |fit| (node.import.is_none(), fit, node.host == trace.host);
            best = best.max(place.map(|(fit, process)| (score(fit), index, process, shift_ns)));
        }
        let (_, index, process, shift_ns) = best.unwrap_or_else(|| {
            // The trace fits nowhere, so it begins a recording that later traces may join.
            let mut empty = trace.clone();
            (empty.processes, empty.threads, empty.ledgers, empty.streams) = Default::default();
            nodes.push(empty);
            (Default::default(), nodes.len() - 1, 1, 0)
        });
        nodes[index].add_trace(trace, process, shift_ns);
    }
    nodes
}
