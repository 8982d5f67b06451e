//! Episodes in which a metric is higher than chance explains. Causes and costs come later.

pub mod code;
mod episodes;
pub mod job;
mod noise;
pub mod ranks;

use std::ops::Range;

pub use self::noise::Noise;
use super::{
    limits::{MIN_LOST_STEPS, MIN_STEPS, recurs},
    model::{Metric, Table, period_of},
};
use crate::statistics::mean;

/// An episode is compared with at most this many steps before it.
const MAX_BASELINE_STEPS: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Against {
    Peers,
    /// The job's past, with the milliseconds that the metric had then.
    Past(f64),
    Nothing,
}

#[derive(Clone, Debug)]
pub struct Episode {
    pub metric: Metric,
    pub against: Against,
    pub steps: Range<usize>,
    /// How much higher the metric is in each of those steps, on average.
    pub excess_ms: f64,
    /// The ranks that have it, in order. Empty if it is the slowest rank of each step that does.
    pub ranks: Vec<usize>,
    /// Healthy steps to compare with. Empty if there are too few.
    pub baseline: Vec<usize>,
    /// The ledger alone shows that it is more than chance. Otherwise events must confirm it.
    pub is_significant: bool,
    /// It may have begun before its first step.
    pub began_unseen: bool,
    /// If it is periodic work and no fault, the steps from one time to the next.
    pub period: Option<u64>,
}

/// Some steps in which a series is above zero.
struct Stretch {
    steps: Range<usize>,
    mean_ms: f64,
    period: Option<u64>,
}

impl Episode {
    /// A significant one, with no baseline and no ranks.
    fn new(
        table: &Table<'_>,
        metric: Metric,
        against: Against,
        steps: Range<usize>,
        excess_ms: f64,
    ) -> Self {
        let began_unseen = steps.start == table.judged.start;
        let (ranks, baseline, period) = Default::default();
        Self {
            metric,
            against,
            steps,
            excess_ms,
            ranks,
            baseline,
            is_significant: true,
            began_unseen,
            period,
        }
    }

    /// One that some ranks have in all steps.
    pub fn throughout(
        table: &Table<'_>,
        metric: Metric,
        ranks: Vec<usize>,
        excess_ms: f64,
    ) -> Self {
        Self { ranks, ..Self::new(table, metric, Against::Peers, table.judged.clone(), excess_ms) }
    }

    pub fn total_ms(&self) -> f64 {
        self.excess_ms * self.steps.len() as f64
    }

    /// Whether most of the shorter one is in the other.
    pub fn overlaps(&self, steps: &Range<usize>) -> bool {
        let shared = self.steps.start.max(steps.start)..self.steps.end.min(steps.end);
        2 * shared.len() >= self.steps.len().min(steps.len())
    }
}

/// The stretches of `series`, which covers `within`, that could matter.
fn stretches(
    table: &Table<'_>,
    metric: Metric,
    series: &[f64],
    within: &Range<usize>,
) -> Vec<Stretch> {
    let judge = |steps: Range<usize>| {
        let inside = episodes::clipped(&series[steps.clone()]);
        let steps = within.start + steps.start..within.start + steps.end;
        let (bursts, size_ms) = episodes::bursts(&inside);
        let numbers = bursts.filter_map(|burst| table.row(0, steps.start + burst).step());
        let period = period_of(numbers)
            .filter(|_| !metric.is_never_routine() && size_ms >= code::MIN_BURST_MS);
        recurs(episodes::recurrences(&inside), steps.len()).then(|| Stretch {
            steps,
            mean_ms: mean(inside.iter().copied()),
            period,
        })
    };
    episodes::find(series, min_total_ms(table)).into_iter().filter_map(judge).collect()
}

/// A stretch that sums to less cannot be a finding. It leaves room for the steps to have grown.
fn min_total_ms(table: &Table<'_>) -> f64 {
    MIN_LOST_STEPS * table.usual_step_ms / 4.0
}

/// The user's baseline, or else the `is_healthy` steps before `steps`, or else those after them.
fn baseline(
    table: &Table<'_>,
    steps: &Range<usize>,
    is_healthy: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let before = (table.judged.start..steps.start).rev().filter(|&it| is_healthy(it));
    let mut before = Vec::from_iter(before.take(MAX_BASELINE_STEPS));
    before.reverse();
    let after = (steps.end..table.judged.end).filter(|&it| is_healthy(it));
    let choices =
        [(0..table.judged.start).collect(), before, after.take(MAX_BASELINE_STEPS).collect()];
    choices.into_iter().find(|steps: &Vec<usize>| steps.len() >= MIN_STEPS).unwrap_or_default()
}

/// Whether `step` is in none of `stretches` that is at least half as high as `level_ms`.
fn is_outside(stretches: &[Stretch], level_ms: f64, step: usize) -> bool {
    stretches.iter().all(|it| it.mean_ms < level_ms / 2.0 || !it.steps.contains(&step))
}
