//! A job's steps side by side, each with the rank that held it up.

use std::ops::Range;

use super::spell::{mean, median};
use crate::{
    Column,
    diagnosis::cohort::Cohort,
    ledger::COLUMNS,
    proto::{LedgerRow, Process},
};

/// Ranks that wait for less of their time than this do their waiting somewhere unseen.
const LEAST_WAITING: f64 = 0.01;
/// Ranks whose steps differ by more than this do not wait for each other.
const LOCKSTEP: f64 = 0.05;

/// The first steps are left out while they take this many times as long as those after them.
const WARM_UP: f64 = 1.3;

/// Milliseconds by column.
#[derive(Clone, Copy, Default)]
pub struct Times([f32; COLUMNS.len()]);

pub struct Step<'a> {
    /// One for each of the table's ranks.
    pub rows: Vec<&'a LedgerRow>,
    times: Vec<Times>,
    /// The mean of the ranks', whose boundaries differ a little.
    length: f64,
    /// The rank that the others waited for.
    pub slowest: usize,
    /// A rank that did not hold it up. With many, it is not the very fastest, which is luck.
    pub fast: usize,
}

pub struct Table<'a> {
    pub ranks: Vec<&'a Process>,
    pub steps: Vec<Step<'a>>,
    /// The steps that the user has named to compare with.
    pub baseline: Vec<Step<'a>>,
    /// Nothing shows the ranks waiting, so they may do that in `unexplained` or `running`.
    pub hides_waits: bool,
    /// Its collectives only put work on a device's queue.
    pub runs_ahead: bool,
    /// The job has no steps, and these are seconds.
    pub is_by_seconds: bool,
}

/// Without that, running is not told from being blocked, and all such time counts as running here.
pub fn has_sched(row: &LedgerRow) -> bool {
    row.shares.iter().any(|share| share.column() == Column::Running)
}

impl Times {
    pub fn of(row: &LedgerRow) -> Self {
        let mut times = Self::default();
        row.shares.iter().for_each(|it| times.0[it.column() as usize] += it.ns as f32 / 1e6);
        if !has_sched(row) {
            times.0.swap(Column::Running as usize, Column::Unexplained as usize);
        }
        times
    }

    pub fn get(&self, column: Column) -> f64 {
        self.0[column as usize].into()
    }

    pub fn total(&self) -> f64 {
        self.0.iter().sum::<f32>().into()
    }

    pub fn waiting(&self) -> f64 {
        self.get(Column::PeerWait) + self.get(Column::DeviceWait)
    }
}

impl Step<'_> {
    pub fn times(&self, rank: usize) -> Times {
        self.times[rank]
    }

    /// The rank to compare `rank` with.
    pub fn model_for(&self, rank: usize) -> usize {
        if rank == self.fast { self.slowest } else { self.fast }
    }

    pub fn length(&self) -> f64 {
        self.length
    }

    /// How long after `other` the rank `one` asked for the step's last collective.
    pub fn later_by(&self, one: usize, other: usize) -> Option<f64> {
        let enqueued = |rank: usize| self.rows[rank].enqueued_ns;
        Some(enqueued(one)?.wrapping_sub(enqueued(other)?).cast_signed() as f64 / 1e6)
    }

    pub fn last_to_arrive(&self) -> Option<usize> {
        self.rows.iter().all(|row| row.enqueued_ns.is_some()).then_some(())?;
        (0..self.rows.len()).max_by_key(|&rank| self.rows[rank].enqueued_ns)
    }
}

impl<'a> Table<'a> {
    /// One for all the ranks, or one for each if they do not keep step.
    pub fn all(cohort: &Cohort<'a>) -> Vec<Self> {
        let count = |rank: &Process| cohort.steps_of(rank).count();
        let most = cohort.ranks.iter().map(|rank| count(rank)).max().unwrap_or(0);
        // One that has few would leave the others nothing to be compared in.
        let (ranks, rest): (Vec<_>, Vec<_>) =
            cohort.ranks.iter().partition(|it| 2 * count(it) >= most);
        let alone = |rank| Self::of(cohort, vec![rank]);
        let mean_ns = |rank: &&Process| {
            let lengths = cohort.steps_of(rank).map(|row| (row.end_ns - row.start_ns) as f64);
            lengths.sum::<f64>() / count(rank) as f64
        };
        let (least, longest) = ranks
            .iter()
            .map(mean_ns)
            .fold((f64::MAX, 0.0_f64), |(least, most), ns| (least.min(ns), most.max(ns)));
        let is_coupled = cohort.rows().any(|row| row.synchronised_ns.or(row.enqueued_ns).is_some());
        if most > 0 && (is_coupled || longest <= least * (1.0 + LOCKSTEP)) {
            return [Self::of(cohort, ranks)]
                .into_iter()
                .chain(rest.into_iter().map(alone))
                .collect();
        }
        cohort.ranks.iter().copied().map(alone).collect()
    }

    fn of(cohort: &Cohort<'a>, ranks: Vec<&'a Process>) -> Self {
        let ledgers: Vec<_> = ranks.iter().map(|rank| cohort.job.ledger(rank.id)).collect();
        let whole = |rows: &&'a [LedgerRow]| {
            let mut rows: Vec<_> = rows.iter().filter(|row| row.is_whole_step()).collect();
            rows.sort_by_key(|row| row.step);
            rows
        };
        let whole: Vec<_> = ledgers.iter().map(whole).collect();
        let is_by_seconds = ledgers[0].iter().all(|row| row.step.is_none());
        let all = || whole.iter().flatten();
        let sum = |part: fn(&Times) -> f64| all().map(|row| part(&Times::of(row))).sum::<f64>();
        let mut table = Self {
            hides_waits: ranks.len() > 1 && sum(Times::waiting) < LEAST_WAITING * sum(Times::total),
            runs_ahead: all().any(|row| row.enqueued_ns.is_some()),
            steps: Vec::new(),
            baseline: Vec::new(),
            is_by_seconds,
            ranks,
        };
        let beside = |first: &&'a LedgerRow| {
            let same = |rows: &Vec<&'a LedgerRow>| {
                Some(rows[rows.binary_search_by_key(&first.step, |row| row.step).ok()?])
            };
            whole.iter().map(same).collect::<Option<Vec<_>>>()
        };
        let seconds = ledgers[0].iter().filter(|row| is_by_seconds && !row.partial);
        for rows in whole[0].iter().filter_map(beside).chain(seconds.map(|row| vec![row])) {
            let has_it = |steps: &Range<u64>| rows[0].step.is_some_and(|it| steps.contains(&it));
            if cohort.scope.baseline.as_ref().is_some_and(has_it) {
                table.baseline.push(table.step(rows.clone()));
            }
            if cohort.scope.has(cohort.job, rows[0]) {
                table.steps.push(table.step(rows));
            }
        }
        table.skip_warm_up();
        table
    }

    /// It would outweigh a later fault, or pass for part of the job's past.
    fn skip_warm_up(&mut self) {
        let quarter = self.steps.len() / 4;
        let Some(usual) = median(self.steps[quarter..2 * quarter].iter().map(Step::length)) else {
            return;
        };
        let slow = self.steps[..quarter].iter().take_while(|step| step.length() > WARM_UP * usual);
        self.steps.drain(..slow.count());
    }

    fn step(&self, rows: Vec<&'a LedgerRow>) -> Step<'a> {
        let times: Vec<_> = rows.iter().map(|row| Times::of(row)).collect();
        let length = mean(times.iter().map(Times::total));
        let mut step = Step { rows, times, length, slowest: 0, fast: 0 };
        let mut order: Vec<_> = (0..self.ranks.len()).map(|it| (self.lag(&step, it), it)).collect();
        order.sort_by(|one, other| one.0.total_cmp(&other.0));
        (step.slowest, step.fast) = (order[order.len() - 1].1, order[(order.len() - 1) / 4].1);
        step
    }

    /// How far behind a rank is in a step. Only the differences between ranks have a meaning.
    pub fn lag(&self, step: &Step<'_>, rank: usize) -> f64 {
        let times = step.times(rank);
        let busy = times.total() - times.waiting();
        if !self.hides_waits {
            return busy;
        }
        let arrival = step.last_to_arrive().and_then(|last| step.later_by(rank, last));
        arrival.unwrap_or(busy - times.get(Column::Unexplained))
    }
}
