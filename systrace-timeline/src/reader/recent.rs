//! Keeping only the latest part of a job that is still being recorded.

use super::Job;
use crate::proto::{Process, process::Part};

/// The first rows line the ranks up, and are their past when a fault has filled the rest.
const FIRST_ROWS: usize = 64;
const LATEST_ROWS: usize = 600;
const MAX_LEVELS: usize = 256;
const MAX_CHANGES: usize = 64;
/// How long a rank is remembered after its exit, and any other process.
const MOURNING_NS: (u64, u64) = (600_000_000_000, 5_000_000_000);

impl Job {
    pub(crate) fn forget_the_past(&mut self) {
        let is_of_interest = |process: &Process| {
            let ns = if process.part() == Part::Rank { MOURNING_NS.0 } else { MOURNING_NS.1 };
            process.exit_ns.is_none_or(|exit_ns| exit_ns.saturating_add(ns) > self.end_ns)
        };
        self.processes.retain(|_, process| is_of_interest(process));
        let is_known = |id: &u32| *id == 0 || self.processes.contains_key(id);
        self.threads.retain(|(id, _), _| is_known(id));
        self.statuses.retain(|(id, ..), _| is_known(id));
        self.ledgers.retain(|id, _| is_known(id));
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
    pub(crate) fn in_hindsight(&self) -> Self {
        let mut job = self.clone();
        job.settle();
        job
    }
}
