//! What no one rank has more of than its peers: changes over time, and what is too much outright.
//!
//! Each series here has a value for each step of the table, of the rank that held that step up.

use super::{
    Against, Episode, Noise, Stretch, baseline, is_outside,
    ranks::{assumed_spread, sampling_variance},
    stretches,
};
use crate::{
    slow::{
        limits::{CPU_SPREAD, DEVICE_SPREAD, MIN_COST, MIN_STEPS, significance},
        model::{Metric, Table},
    },
    statistics::{mean, tapered_mean},
};

/// The past is cut into so many blocks, of which the calmest is the first guess at health.
const BLOCKS: usize = 10;
/// One device changes much less over time than devices differ from each other.
const DEVICE_DRIFT: f64 = DEVICE_SPREAD / 8.0;

/// The noise of `series` in some healthy steps.
pub fn noise_in(table: &Table<'_>, metric: Metric, series: &[f64], steps: &[usize]) -> Noise {
    let values = Vec::from_iter(steps.iter().map(|&step| series[step]));
    let (usual_ms, step_ms) =
        (mean(values.iter().copied()), mean(steps.iter().map(|&it| table.lengths[it])));
    let mut noise = Noise::of(&values).at_least(sampling_variance(table, metric, usual_ms));
    noise.floor_ms = match metric {
        Metric::Waiting if table.runs_ahead => DEVICE_DRIFT * step_ms,
        // Collectives on CPUs drift with the machine, and take turns on them with the ranks' work.
        Metric::Waiting => CPU_SPREAD * step_ms / 2.0,
        _ => assumed_spread(table, metric, usual_ms),
    };
    noise
}

/// The episodes in which `series` is significantly higher than before.
pub fn changes(
    table: &Table<'_>,
    metric: Metric,
    series: &[f64],
    is_measured: impl Fn(usize) -> bool,
) -> Vec<Episode> {
    let judged = &series[table.judged.clone()];
    let blocks = judged.chunks_exact(MIN_STEPS.max(judged.len() / BLOCKS));
    let calmest = blocks.map(|it| mean(it.iter().copied())).fold(f64::MAX, f64::min);
    let users = &series[..table.judged.start];
    let guess_ms = if users.len() < MIN_STEPS { calmest } else { mean(users.iter().copied()) };
    let above = Vec::from_iter(judged.iter().map(|ms| ms - guess_ms));
    let found = stretches(table, metric, &above, &table.judged);

    let limit = significance(1, judged.len());
    let confirm = |Stretch { steps, mean_ms: ms, period }: &Stretch| {
        let baseline =
            baseline(table, steps, |step| is_measured(step) && is_outside(&found, *ms, step));
        // What is slow only at first is warm-up.
        (*baseline.first()? < steps.start).then_some(())?;
        let usual_ms = tapered_mean(&Vec::from_iter(baseline.iter().map(|&step| series[step])));
        let excess_ms = ms + guess_ms - usual_ms;
        let error_ms =
            noise_in(table, metric, series, &baseline).error_between(steps.len(), baseline.len());
        (excess_ms >= (limit * error_ms).max(MIN_COST * table.step_ms(steps.clone()))).then(|| {
            Episode {
                baseline,
                period: *period,
                ..Episode::new(table, metric, Against::Past(usual_ms), steps.clone(), excess_ms)
            }
        })
    };
    found.iter().filter_map(confirm).collect()
}

/// The episodes in which `series` takes at least `share` of each step.
pub fn outright(
    table: &Table<'_>,
    metric: Metric,
    against: Against,
    series: &[f64],
    share: f64,
) -> Vec<Episode> {
    let mut found = stretches(table, metric, &series[table.judged.clone()], &table.judged);
    found.retain(|Stretch { steps, mean_ms: ms, .. }| {
        let is_warm_up = steps.start == table.judged.start && 2 * steps.len() < table.judged.len();
        *ms >= share * table.step_ms(steps.clone()) && !is_warm_up
    });
    let episode = |Stretch { steps, mean_ms: ms, period }: &Stretch| Episode {
        baseline: baseline(table, steps, |step| is_outside(&found, *ms, step)),
        period: *period,
        ..Episode::new(table, metric, against, steps.clone(), *ms)
    };
    found.iter().map(episode).collect()
}
