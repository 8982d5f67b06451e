//! Which device the others wait for, when all hosts only wait for their own.

use std::ops::Range;

use itertools::Itertools as _;
use systrace_recording::Column;

use crate::{
    slow::{
        detect::{Episode, Noise},
        limits::{DEVICE_SPREAD, MIN_STEPS, significance},
        model::{Metric, Moment, Residuals, Table},
    },
    statistics::{mean, median, sample, spread},
};

const SAMPLED_RANKS: usize = 32;
/// With fewer ranks, their spread says nothing of the noise.
const MIN_RANKS: usize = 6;
/// A rank must fall behind by this share of the growth of steps.
const MIN_LEAD: f64 = 0.0025;
/// Moments that are closer than this, in milliseconds, are not told apart.
const RESOLUTION_MS: f64 = 0.005;

/// The ranks whose kernels have grown beyond their peers' in an episode of longer steps.
pub fn with_longer_kernels(table: &Table<'_>, episode: &Episode) -> Vec<usize> {
    let Some((changes, limit_ms)) = changes(table, episode, Metric::Kernels) else {
        return Vec::new();
    };
    let most_ms = changes.iter().copied().fold(0.0, f64::max);
    let least_ms = limit_ms.max(most_ms / 2.0).max(episode.excess_ms / 2.0);
    (0..changes.len()).filter(|&rank| changes[rank] >= least_ms).collect()
}

/// The one rank whose host has fallen behind all others in an episode of longer steps, and by how
/// many milliseconds.
///
/// A host goes on when its device has made room in the queue, or has finished. A slow device gets to
/// that later than those that wait for it in the next collective. In a pipeline all later stages
/// fall behind too, so only the end of its work counts there, after the replicas have met.
pub fn fallen_behind(
    table: &Table<'_>,
    episode: &Episode,
    has_all_ranks: bool,
) -> Option<(usize, f64)> {
    // A rank can be a little late because it waits for one that is not recorded.
    let least_ms = episode.excess_ms * if has_all_ranks { MIN_LEAD } else { 0.5 };
    let all = [Moment::Synchronised, Moment::LastEnqueue, Moment::MeanEnqueue, Moment::End];
    let stands_out = |&moment: &Moment| {
        let (changes, limit_ms) = changes(table, episode, Metric::Moment(moment))?;
        let mut latest = (0..changes.len())
            .k_largest_by(3, |&one, &other| changes[one].total_cmp(&changes[other]));
        let rank = latest.next()?;
        let [second, third] =
            [(); 2].map(|()| latest.next().map_or(0.0, |it| changes[it].max(0.0)));
        // A slow network can delay each rank of a ring a little more than the one before.
        let limit_ms = limit_ms.max(2.0 * (second - third)).max(least_ms);
        let lead_ms = changes[rank] - second;
        (lead_ms >= limit_ms).then_some((rank, changes[rank], lead_ms / limit_ms))
    };
    // A host that waits in each step launches at its own pace, which says nothing of its device.
    let only_waits_count = table.has_stages()
        || table.synchronises(0, episode.steps.clone())
            && !waits_before_collectives(table, episode);
    let found = all[..if only_waits_count { 1 } else { all.len() }].iter().filter_map(stands_out);
    let (rank, late_ms, _) = found.max_by(|one, other| one.2.total_cmp(&other.2))?;
    let busier_ms = table.mean(Metric::Busy, rank, episode.steps.clone())
        - table.mean(Metric::Busy, rank, episode.baseline.iter().copied());
    let is_the_host = late_ms >= episode.excess_ms / 2.0 && busier_ms >= late_ms / 2.0;
    (!is_the_host).then_some((rank, late_ms))
}

/// Whether all the growth of steps shows in when some rank asks for its last collective.
fn waits_before_collectives(table: &Table<'_>, episode: &Episode) -> bool {
    always_late(table, episode.steps.clone()).is_some_and(|(_, ms)| ms >= episode.excess_ms / 2.0)
}

/// The one rank that comes late to its collectives throughout `steps`, because it was still waiting
/// for its own device, and by how many milliseconds.
pub fn always_late(table: &Table<'_>, steps: Range<usize>) -> Option<(usize, f64)> {
    let [enqueues, busy] =
        [Metric::Moment(Moment::LastEnqueue), Metric::Busy].map(|it| Residuals::of(table, it));
    let late_ms = |rank: usize| {
        let in_step = |step| {
            let late_ms = enqueues.at(rank, step) - busy.at(rank, step).abs();
            late_ms.min(table.value(Metric::Column(Column::DeviceWait), rank, step))
        };
        let measured = steps.clone().filter(|&step| !enqueues.at(rank, step).is_nan());
        (rank, median(measured.map(in_step)))
    };
    let limit_ms =
        significance(table.ranks.len(), steps.len()) * DEVICE_SPREAD * table.step_ms(steps.clone());
    // Only waits for the device show how the clocks of different nodes compare.
    (!table.has_stages() && table.synchronises(0, steps.clone())).then_some(())?;
    let mut late = (0..table.ranks.len()).map(late_ms).filter(|it| it.1 >= limit_ms);
    late.next().filter(|_| late.next().is_none())
}

/// How much further each rank is above its peers than it was before an episode, and how much of
/// that is significant.
fn changes(table: &Table<'_>, episode: &Episode, metric: Metric) -> Option<(Vec<f64>, f64)> {
    let residuals = Residuals::of(table, metric);
    let both = |rank| {
        [
            residuals.measured(rank, episode.steps.clone()),
            residuals.measured(rank, episode.baseline.iter().copied()),
        ]
    };
    let change = |rank| {
        let [inside, before] = both(rank);
        // Medians, since a few steps in which the queue was not full would outweigh the rest.
        let is_measured = !inside.is_empty() && !before.is_empty();
        if is_measured { middle(inside) - middle(before) } else { 0.0 }
    };
    let ranks = Vec::from_iter(0..table.ranks.len());
    let changes = Vec::from_iter(ranks.iter().copied().map(change));
    let over_time = |rank| {
        let [inside, before] = both(rank).map(winsorised);
        let error = |steps: &[f64]| Noise::of(steps).error(steps.len());
        (inside.len().min(before.len()) >= MIN_STEPS).then(|| error(&inside).hypot(error(&before)))
    };
    let over_time = Vec::from_iter(sample(&ranks, SAMPLED_RANKS).filter_map(over_time));
    let across_ranks = (ranks.len() >= MIN_RANKS).then(|| spread(&changes));
    // With few steps the errors over time are not known, and with few ranks those across them.
    let error_ms = match (over_time.is_empty(), across_ranks) {
        // Kernels, unlike moments, do not shift with those of the ranks that they wait for.
        (false, Some(spread_ms)) if metric == Metric::Kernels => mean(over_time).max(spread_ms),
        (false, _) => mean(over_time),
        (true, spread_ms) => 2.0 * spread_ms?,
    };
    let limit = significance(ranks.len(), MIN_STEPS);
    Some((changes, limit * error_ms.max(RESOLUTION_MS)))
}

/// With the highest and the lowest fifth moved to the edges of the rest.
fn winsorised(mut values: Vec<f64>) -> Vec<f64> {
    let mut sorted = values.clone();
    sorted.sort_by(f64::total_cmp);
    let cut = sorted.len() / 5;
    values.iter_mut().for_each(|it| *it = it.clamp(sorted[cut], sorted[sorted.len() - 1 - cut]));
    values
}

fn middle(values: Vec<f64>) -> f64 {
    mean(winsorised(values))
}
