//! The odd steps of a healthy job: warm-up, evaluations, checkpoints, and draining a device's queue.

use std::ops::Range;

use itertools::Itertools as _;
use systrace_recording::{Column, ledger::COLUMNS};

use super::{Metric, Table};
use crate::{
    slow::limits::{MIN_PERIOD, MIN_STEPS, recurs},
    statistics::{mean, median},
};

/// The first steps are left out while they take this many times as long as those after them.
const WARM_UP: f64 = 1.3;
/// A long step takes this many times as long as is usual, and a short one this share.
const LONG: f64 = 2.0;
const SHORT: f64 = 0.98;
/// What is usual for a step is the median of those within this many of it.
const NEIGHBOURS: usize = 15;
/// Hosts that run ahead meet one stall in different steps, but within this many.
const MAX_STEPS_PER_STALL: usize = 3;
/// Work is periodic if this share of its intervals are this near a multiple of the period.
const REGULAR_SHARE: f64 = 0.7;
const PERIOD_TOLERANCE: f64 = 0.15;

/// Some steps, and the milliseconds that they lost.
type Stall = (Range<usize>, f64);

/// The long steps that have one cause.
pub struct LongSteps {
    /// The column that grew. `None` if the ranks only waited.
    pub column: Option<Column>,
    /// The rank in which it grew, if only one.
    pub rank: Option<usize>,
    /// Each one's number, and the milliseconds that it took beyond the usual.
    pub steps: Vec<(u64, f64)>,
    pub period: Option<u64>,
}

/// The period of something that happens at these `steps`, if it is rare and regular.
pub fn period_of(steps: impl Iterator<Item = u64>) -> Option<u64> {
    let intervals =
        Vec::from_iter(steps.tuple_windows().map(|(it, next)| it.abs_diff(next) as f64));
    let period = median(intervals.iter().copied());
    let is_regular = |interval: &&f64| {
        let periods = *interval / period;
        periods > 0.5 && (periods - periods.round()).abs() <= PERIOD_TOLERANCE
    };
    let regular = intervals.iter().filter(is_regular).count();
    (period >= MIN_PERIOD
        && regular > 1
        && regular as f64 >= REGULAR_SHARE * intervals.len() as f64)
        .then_some(period as u64)
}

/// Takes the odd steps out of `table`, and gives it the lengths of the rest.
pub fn set_aside(table: &mut Table<'_>) {
    let mut lengths = vec![0.0; table.judged.end];
    for rank in 0..table.ranks.len() {
        for (sum, row) in lengths.iter_mut().zip(table.grid.rows_of(rank)) {
            *sum += row.length_ms() / table.ranks.len() as f64;
        }
    }
    let mut is_kept = vec![true; table.judged.end];
    // Steps that the user has compared with earlier ones are no warm-up.
    if table.judged.start == 0 {
        is_kept[..warm_up(&lengths, table.runs_ahead)].fill(false);
    }

    let mut stalls = stalls(&lengths, table.runs_ahead);
    stalls.retain(|(steps, _)| is_kept[steps.start]);
    // Where hosts run ahead, the others meet one rank's stall only when their queues are full.
    let lead = if table.runs_ahead { MAX_STEPS_PER_STALL - 1 } else { 0 };
    let with_lead = |steps: &Range<usize>| steps.start.saturating_sub(lead)..steps.end;
    let by_place =
        stalls.into_iter().into_group_map_by(|(steps, ms)| cause(table, &with_lead(steps), *ms));
    let numbered = |stalls: &[Stall]| {
        let number = |(steps, ms): &Stall| Some((table.row(0, steps.start).step()?, *ms));
        Vec::from_iter(stalls.iter().filter_map(number).sorted_by_key(|it| it.0))
    };
    let period = |column: Option<Column>, stalls: &[Stall]| {
        let is_never_routine = column.is_some_and(|it| Metric::Column(it).is_never_routine());
        period_of(numbered(stalls).iter().map(|it| it.0)).filter(|_| !is_never_routine)
    };
    // Stalls that are not periodic on one rank count together, since they may move between ranks.
    let by_cause = by_place.into_iter().into_group_map_by(|((column, rank), stalls)| {
        (*column, period(*column, stalls).map(|_| *rank))
    });
    let mut long_steps = Vec::new();
    for ((column, _), places) in by_cause.into_iter().sorted_by_key(|it| it.0) {
        let rank = places.iter().map(|((_, rank), _)| *rank).exactly_one().ok().flatten();
        let stalls = Vec::from_iter(places.into_iter().flat_map(|it| it.1));
        let (steps, period) = (numbered(&stalls), period(column, &stalls));
        let span = steps.first().zip(steps.last()).map_or(0, |(first, last)| last.0 - first.0);
        let is_routine = period.is_some() || !recurs(stalls.len() as f64, span as usize);
        for (steps, _) in stalls.iter().filter(|_| is_routine) {
            is_kept[with_lead(steps)].fill(false);
            let usual_ms = usual_around(&lengths, steps.start);
            lengths[steps.clone()].fill(usual_ms);
        }
        long_steps.extend((!steps.is_empty()).then_some(LongSteps { column, rank, steps, period }));
    }
    table.long_steps = long_steps;

    let kept = |end| is_kept[..end].iter().filter(|&&it| it).count();
    table.judged = kept(table.judged.start)..kept(table.judged.end);
    table.grid.retain(&is_kept);
    if table.runs_ahead {
        even_out_drains(&mut lengths);
    }
    retain(&mut lengths, &is_kept);
    table.lengths = lengths;
}

pub fn retain<T>(all: &mut Vec<T>, is_kept: &[bool]) {
    let mut is_kept = is_kept.iter();
    all.retain(|_| is_kept.next() == Some(&true));
}

/// How many of the first steps are slow, or are short because a queue is filling.
fn warm_up(lengths: &[f64], runs_ahead: bool) -> usize {
    let quarter = lengths.len() / 4;
    let usual = median(lengths[quarter..2 * quarter].iter().copied());
    let is_slow = |&ms: &f64| ms > WARM_UP * usual;
    // A queue can hide a slow step or two.
    let next_slow = |&end: &usize| {
        Some(end + 1 + lengths[end..quarter].iter().take(MAX_STEPS_PER_STALL).position(is_slow)?)
    };
    let slow = std::iter::successors(Some(0), next_slow).last().unwrap_or(0);
    let usual = usual_around(lengths, slow);
    let filling = lengths[slow..quarter].iter().take(MIN_STEPS / 2);
    slow + filling.take_while(|&&ms| runs_ahead && ms < SHORT * usual).count()
}

fn usual_around(lengths: &[f64], step: usize) -> f64 {
    let around = step.saturating_sub(NEIGHBOURS)..lengths.len().min(step + NEIGHBOURS + 1);
    median(lengths[around].iter().copied())
}

/// How many steps from `start` on are short, as they are while a host fills its queue again.
fn refill(lengths: &[f64], start: usize, usual: f64) -> usize {
    lengths[start..].iter().take(MIN_STEPS).take_while(|&&ms| ms < SHORT * usual).count()
}

/// Each long step amid usual ones, with the short ones after it, and the time that they lost.
fn stalls(lengths: &[f64], runs_ahead: bool) -> Vec<Stall> {
    let (mut stalls, mut start) = (Vec::new(), 0);
    while start < lengths.len() {
        let usual = usual_around(lengths, start);
        let long = lengths[start..].iter().take_while(|&&ms| ms > LONG * usual).count();
        if (1..=MAX_STEPS_PER_STALL).contains(&long) {
            let short = if runs_ahead { refill(lengths, start + long, usual) } else { 0 };
            let steps = start..start + long + short;
            let lost_ms: f64 = lengths[steps.clone()].iter().map(|ms| ms - usual).sum();
            let beside = [start.wrapping_sub(1), steps.end].map(|step| lengths.get(step));
            // Amid steps that are nearly as long, it is part of an episode.
            let stands_out = beside.iter().flatten().all(|&&ms| lost_ms >= LONG * (ms - usual));
            let is_stall = stands_out && lost_ms >= (LONG - 1.0) * usual;
            stalls.extend(is_stall.then_some((steps, lost_ms)));
        }
        start += long.max(1);
    }
    stalls
}

/// The column that took up a stall, and the rank that it did so in, if only one.
fn cause(table: &Table<'_>, steps: &Range<usize>, lost_ms: f64) -> (Option<Column>, Option<usize>) {
    let around = steps.start.saturating_sub(MIN_STEPS)..table.judged.end.min(steps.end + MIN_STEPS);
    let growth = |metric, rank| {
        let usual_ms = median(around.clone().map(|step| table.value(metric, rank, step)));
        steps.clone().map(|step| table.value(metric, rank, step) - usual_ms).sum::<f64>()
    };
    let held_up =
        (0..table.ranks.len()).filter(|&rank| growth(Metric::Busy, rank) >= lost_ms / 2.0);
    let ranks = Vec::from_iter(held_up.take(2));
    let column = ranks.first().and_then(|&rank| {
        let own =
            COLUMNS.into_iter().filter(|it| !matches!(it, Column::PeerWait | Column::DeviceWait));
        own.max_by(|&one, &other| {
            growth(Metric::Column(one), rank).total_cmp(&growth(Metric::Column(other), rank))
        })
    });
    (column, ranks.into_iter().exactly_one().ok().filter(|_| table.ranks.len() > 1))
}

/// A wait for the device makes one step long and the next ones short, while the device's own pace
/// stays the same. This gives all of them their mean.
fn even_out_drains(lengths: &mut [f64]) {
    let mut start = 0;
    while start < lengths.len() {
        let usual = usual_around(lengths, start);
        let short = if lengths[start] > usual { refill(lengths, start + 1, usual) } else { 0 };
        let steps = &mut lengths[start..=start + short];
        steps.fill(mean(steps.iter().copied()));
        start += short + 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_rare_and_regular_has_a_period() {
        let period = |steps: &[u64]| period_of(steps.iter().copied());
        assert_eq!(period(&[50, 100, 150, 250, 300]), Some(50));
        assert_eq!(period(&[4, 8, 12, 16, 20]), None);
        assert_eq!(period(&[11, 37, 48, 90, 104, 166]), None);
        assert_eq!(period(&[50, 100]), None);
    }

    #[test]
    fn without_a_queue_short_steps_do_not_join_two_stalls() {
        let mut lengths = vec![10.0; 60];
        lengths[30..34].copy_from_slice(&[40.0, 9.0, 9.0, 40.0]);
        assert_eq!(stalls(&lengths, false), [(30..31, 30.0), (33..34, 30.0)]);
    }

    #[test]
    fn a_drained_queue_is_no_stall_but_a_checkpoint_is() {
        let mut lengths = vec![10.0; 60];
        lengths[10..13].copy_from_slice(&[25.0, 2.0, 3.0]);
        lengths[40..42].copy_from_slice(&[98.0, 2.0]);
        assert_eq!(stalls(&lengths, true), [(40..42, 80.0)]);
        even_out_drains(&mut lengths);
        assert_eq!(lengths[..40], [10.0; 40]);
    }
}
