//! Keeping only the latest part of a job that is still being recorded.

use std::collections::BTreeSet;

use itertools::Itertools as _;
use systrace_recording::{
    History,
    proto::{Process, ResourceUse, process::Part},
};

use crate::death::has_crashed;

/// The first rows are kept to align the ranks' steps, and as a baseline when all later ones are slow.
const FIRST_ROWS: usize = 64;
pub const LATEST_ROWS: usize = 600;
/// Where many ranks are held, each keeps fewer of its latest rows.
const ROWS_OF_ALL_RANKS: usize = 1 << 20;
const MIN_LATEST_ROWS: usize = 100;
const MAX_LEVELS: usize = 256;
const MAX_THREADS: usize = 4096;
/// As with rows, the first changes are kept, and the latest of each collector.
const FIRST_CHANGES: usize = 16;
const LATEST_CHANGES: usize = 64;
const MAX_FAULTS: usize = 4096;
/// How long a process is remembered after its exit.
const RANK_RETENTION_NS: u64 = 600_000_000_000;
const OTHER_RETENTION_NS: u64 = 15_000_000_000;

/// How much of each process's past is kept.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct HistoryLimit {
    rows: usize,
    levels: usize,
}

impl HistoryLimit {
    pub(crate) const FULL: Self = Self { rows: LATEST_ROWS, levels: MAX_LEVELS };

    /// What there is room for if so many ranks are held at once.
    pub fn among(ranks: usize) -> Self {
        let rows = (ROWS_OF_ALL_RANKS / ranks.max(1)).clamp(MIN_LATEST_ROWS, LATEST_ROWS);
        Self { rows, levels: MAX_LEVELS * rows / LATEST_ROWS }
    }

    /// Drops old rows and long-dead processes, so that memory stays bounded.
    pub fn trim(self, history: &mut History) {
        forget_the_dead(history);
        self.shorten(history);
    }

    fn shorten(self, history: &mut History) {
        for pauses in history.pauses.values_mut() {
            pauses.drain(..pauses.len().saturating_sub(4 * self.rows));
        }
        history.faults.drain(..history.faults.len().saturating_sub(MAX_FAULTS));
        let mut later = history.changes.iter().map(|it| it.collector.clone()).counts();
        let mut index = 0..;
        history.changes.retain(|change| {
            let later = later.entry(change.collector.clone()).or_default();
            *later -= 1;
            index.next() < Some(FIRST_CHANGES) || *later < LATEST_CHANGES
        });
        for rows in history.ledgers.values_mut() {
            if let Some(is_inference) =
                rows.last().filter(|row| row.step.is_some()).map(|it| it.inference)
            {
                rows.retain(|row| row.step.is_some() && row.inference == is_inference);
            }
            let middle = FIRST_ROWS..rows.len().saturating_sub(self.rows);
            if !middle.is_empty() && rows.drain(middle).any(|row| row.after_loss) {
                rows[FIRST_ROWS].after_loss = true;
            }
            rows.shrink_to(FIRST_ROWS + self.rows + self.rows / 4);
        }
        for levels in history.levels.values_mut() {
            self.thin_out(levels, history.end_ns, |it| it.time_ns, |_, _| {});
        }
        let merge = |kept: &mut ResourceUse, dropped: &ResourceUse| {
            for (id, amount) in &dropped.taken {
                let sum = kept.taken.entry(*id).or_default();
                *sum = sum.saturating_add(*amount);
            }
        };
        for uses in history.resources.values_mut() {
            self.thin_out(uses, history.end_ns, |it| it.time_ns, merge);
        }
    }

    /// Levels are thinned out, not dropped, so that they still reach back to the start.
    fn thin_out<T>(
        self,
        levels: &mut Vec<T>,
        end_ns: u64,
        time_ns: fn(&T) -> u64,
        merge: fn(&mut T, &T),
    ) {
        if levels.len() <= self.levels {
            return;
        }
        let spacing_ns = end_ns.saturating_sub(time_ns(&levels[0])) / (self.levels as u64 / 2);
        let last = levels.pop();
        levels.dedup_by(|later, earlier| {
            let is_near = time_ns(later).abs_diff(time_ns(earlier)) <= spacing_ns;
            if is_near {
                merge(earlier, later);
            }
            is_near
        });
        levels.extend(last);
        levels.shrink_to(self.levels + self.levels / 4);
    }
}

fn forget_the_dead(history: &mut History) {
    // A job's ranks are forgotten together, or the last one left would seem the first to die.
    let is_recent = |process: &Process, ns| {
        process.exit_ns.is_none_or(|exit_ns| exit_ns.saturating_add(ns) > history.end_ns)
    };
    let launch_of =
        |process: &Process| process.rank.as_ref().map(|it| (it.job.clone(), it.restarts));
    let ranks = history.processes.values().filter(|process| process.part() == Part::Rank);
    let launches: BTreeSet<_> =
        ranks.filter(|it| is_recent(it, RANK_RETENTION_NS)).filter_map(launch_of).collect();
    history.processes.retain(|_, process| match (process.part(), launch_of(process)) {
        (Part::Rank, Some(launch)) => launches.contains(&launch),
        (Part::Rank, None) => is_recent(process, RANK_RETENTION_NS),
        // Its death may be what a rank then hangs or dies of.
        _ if has_crashed(process) && process.exit.is_some_and(|it| it.signal.is_some()) => {
            is_recent(process, RANK_RETENTION_NS)
        }
        _ => is_recent(process, OTHER_RETENTION_NS),
    });
    // A job may start a thread for each step. Names are only used to word a finding.
    while history.threads.len() > MAX_THREADS {
        history.threads.pop_last();
    }
    let is_known = |id: &u32| *id == 0 || history.processes.contains_key(id);
    history.threads.retain(|(id, _), _| is_known(id));
    history.statuses.retain(|(id, ..), _| is_known(id));
    history.ledgers.retain(|id, _| is_known(id));
    history.devices.retain(|(id, _), _| is_known(id));
    history.groups.retain(|(id, _), _| is_known(id));
    history.affinities.retain(|id, _| is_known(id));
    history.pauses.retain(|id, _| is_known(id));
    history.levels.retain(|(id, _), _| is_known(id));
    history.resources.retain(|(_, scope), uses| {
        !scope.starts_with("pid ") || uses.last().is_some_and(|it| is_known(&it.process))
    });
    let uses = history.resources.values_mut().flatten();
    uses.for_each(|it| it.taken.retain(|id, _| is_known(id)));
}
