//! Keeping only the latest part of a job that is still being recorded.

use std::collections::BTreeSet;

use super::Job;
use crate::proto::{Process, process::Part};

/// The first rows line the ranks up, and are their past when a fault has filled the rest.
const FIRST_ROWS: usize = 64;
const LATEST_ROWS: usize = 600;
const MAX_LEVELS: usize = 256;
const MAX_THREADS: usize = 4096;
const MAX_CHANGES: usize = 64;
/// How long a rank is remembered after its exit, and any other process.
const MOURNING_NS: (u64, u64) = (600_000_000_000, 5_000_000_000);

impl Job {
    /// Drops old rows and long-dead processes, so that memory stays bounded.
    pub fn forget_the_past(&mut self) {
        // The ranks of a job go together, or the last to be remembered would be the first to die.
        let is_mourned = |process: &Process, ns| {
            process.exit_ns.is_none_or(|exit_ns| exit_ns.saturating_add(ns) > self.end_ns)
        };
        let launch =
            |process: &Process| process.rank.as_ref().map(|it| (it.job.clone(), it.restarts));
        let ranks = self.processes.values().filter(|process| process.part() == Part::Rank);
        let jobs: BTreeSet<_> =
            ranks.filter(|it| is_mourned(it, MOURNING_NS.0)).filter_map(launch).collect();
        self.processes.retain(|_, process| match (process.part(), launch(process)) {
            (Part::Rank, Some(job)) => jobs.contains(&job),
            (Part::Rank, None) => is_mourned(process, MOURNING_NS.0),
            _ => is_mourned(process, MOURNING_NS.1),
        });
        // A job may start a thread for each step. Their names only grace a finding.
        if self.threads.len() > MAX_THREADS {
            self.threads.clear();
        }
        let is_known = |id: &u32| *id == 0 || self.processes.contains_key(id);
        self.threads.retain(|(id, _), _| is_known(id));
        self.statuses.retain(|(id, ..), _| is_known(id));
        self.ledgers.retain(|id, _| is_known(id));
        self.devices.retain(|(id, _), _| is_known(id));
        self.groups.retain(|(id, _), _| is_known(id));
        self.levels.retain(|(id, _), _| is_known(id));
        self.changes.drain(..self.changes.len().saturating_sub(MAX_CHANGES));

        for rows in self.ledgers.values_mut() {
            if rows.last().is_some_and(|row| row.step.is_some()) {
                rows.retain(|row| row.step.is_some());
            }
            let middle = FIRST_ROWS..rows.len().saturating_sub(LATEST_ROWS);
            if !middle.is_empty() && rows.drain(middle).any(|row| row.after_loss) {
                rows[FIRST_ROWS].after_loss = true;
            }
        }
        // Thinned out, they reach ever further back.
        for levels in self.levels.values_mut().filter(|levels| levels.len() > MAX_LEVELS) {
            let spacing_ns =
                (self.end_ns - levels[0].time_ns.min(self.end_ns)) / (MAX_LEVELS as u64 / 2);
            let last = levels.pop();
            levels.dedup_by(|later, earlier| later.time_ns.abs_diff(earlier.time_ns) <= spacing_ns);
            levels.extend(last);
        }
    }

    /// A copy as a reader would have it.
    pub fn in_hindsight(&self) -> Self {
        let mut job = self.clone();
        job.settle();
        job
    }
}
