//! Finding the stretches of steps in which a series is above zero.

use std::{collections::VecDeque, ops::Range};

use super::noise::running_sums;
use crate::{slow::limits::MIN_STEPS, statistics::mean};

/// This many of the largest values are clipped, so that no single stall decides anything.
const OUTLIERS: usize = 2;
/// A calm ends an episode if it has this many steps, and this many times those between its bursts.
const MIN_CALM_STEPS: f64 = 30.0;
const MIN_CALM_INTERVALS: f64 = 10.0;
/// Bounds the work on a long and noisy series.
const MAX_SEARCHES: usize = 96;

/// The stretches whose sums reach `min_sum`, in order. Whether they are more than chance is left open.
pub fn find(series: &[f64], min_sum: f64) -> Vec<Range<usize>> {
    let (mut searches, mut found) = (VecDeque::new(), Vec::new());
    searches.push_back(0..series.len());
    for _ in 0..MAX_SEARCHES {
        let Some(within) = searches.pop_front() else { break };
        let Some(steps) = strongest(&clipped(&series[within.clone()]), min_sum) else { continue };
        let steps = within.start + steps.start..within.start + steps.end;
        searches.extend([within.start..steps.start, steps.end..within.end]);
        found.extend((steps.len() > OUTLIERS).then_some(steps));
    }
    found.sort_by_key(|steps| steps.start);
    // A stall or a stronger burst may have cut an episode in two.
    found.dedup_by(|later, earlier| {
        let [one, other] = [&*earlier, &*later].map(|steps| clipped(&series[steps.clone()]));
        let ratio = mean(one.iter().copied()) / mean(other.iter().copied());
        let is_near =
            ((later.start - earlier.end) as f64) < calm_steps(&one).min(calm_steps(&other));
        let is_one = is_near && (0.5..=2.0).contains(&ratio);
        earlier.end = if is_one { later.end } else { earlier.end };
        is_one
    });
    found
}

/// The window with the greatest `score`, of those of 8, 16, 32… steps and the whole. `score` takes
/// the sum of a window and its length.
pub fn best_window(
    series: &[f64],
    score: impl Fn(f64, usize) -> f64,
) -> Option<(f64, Range<usize>)> {
    let (sums, count) = (running_sums(series), series.len());
    let lengths = (0..).map(|power| MIN_STEPS << power).take_while(|&length| length < count);
    let best_of = |length: usize| {
        let sum = |end: usize| sums[end] - sums[end - length];
        // Counting from the end always includes the latest steps.
        let ends = (length..=count).rev().step_by(length.div_ceil(4));
        let end = ends.max_by(|&one, &other| sum(one).total_cmp(&sum(other)))?;
        Some((score(sum(end), length), end - length..end))
    };
    let all = lengths.chain((count > 0).then_some(count)).filter_map(best_of);
    all.max_by(|one, other| one.0.total_cmp(&other.0))
}

/// With its outliers cut down to the largest of the rest.
pub fn clipped(series: &[f64]) -> Vec<f64> {
    let mut sorted = series.to_vec();
    let Some(position) = sorted.len().checked_sub(OUTLIERS + 1) else { return sorted };
    let cap = *sorted.select_nth_unstable_by(position, f64::total_cmp).1;
    series.iter().map(|value| value.min(cap)).collect()
}

/// How many equal bursts would make up the part of `series` that is above zero.
pub fn recurrences(series: &[f64]) -> f64 {
    let above = || series.iter().map(|value| value.max(0.0));
    above().sum::<f64>().powi(2) / above().map(|it| it * it).sum::<f64>().max(f64::MIN_POSITIVE)
}

/// The positions of the values that are at least half as large as a usual burst, and that size.
pub fn bursts(series: &[f64]) -> (impl Iterator<Item = usize>, f64) {
    let size =
        series.iter().map(|value| value.max(0.0)).sum::<f64>() / recurrences(series).max(1.0);
    ((0..series.len()).filter(move |&step| series[step] >= size / 2.0), size)
}

/// The mean number of steps from one burst to the next. It is 1 for a steady loss.
fn interval(series: &[f64]) -> f64 {
    series.len() as f64 / recurrences(series).max(1.0)
}

fn calm_steps(series: &[f64]) -> f64 {
    MIN_CALM_STEPS.max(MIN_CALM_INTERVALS * interval(series))
}

fn strongest(series: &[f64], min_sum: f64) -> Option<Range<usize>> {
    let (_, mut steps) = best_window(series, |sum, length| sum / (length as f64).sqrt())?;
    let level = |steps: &Range<usize>| mean(series[steps.clone()].iter().copied());
    // The edges are sharpest halfway between health and the fault.
    for _ in 0..2 {
        let half = level(&steps).max(0.0) / 2.0;
        steps = max_sum_range(series.iter().map(|value| value - half))?;
    }
    // Two episodes that are further apart than that stay apart.
    loop {
        let (inside, level) = (&series[steps.clone()], level(&steps));
        let calm =
            max_sum_range(inside.iter().map(|value| level / 4.0 - value)).unwrap_or_default();
        if (calm.len() as f64) < calm_steps(inside) {
            break;
        }
        let sides = [steps.start..steps.start + calm.start, steps.start + calm.end..steps.end];
        let sum = |side: &Range<usize>| series[side.clone()].iter().sum::<f64>();
        steps = sides.into_iter().max_by(|one, other| sum(one).total_cmp(&sum(other)))?;
    }
    (level(&steps) * steps.len() as f64 >= min_sum).then(|| widened(series, steps))
}

/// An episode of bursts includes half an interval around its first and its last. It extends to an
/// end of the series that is too near to show that it is over.
fn widened(series: &[f64], steps: Range<usize>) -> Range<usize> {
    let calm = (interval(&series[steps.clone()]) - 1.0).max(0.0);
    let (margin, reach) = ((calm / 2.0).round() as usize, (3.0 * calm) as usize + OUTLIERS);
    let start = if steps.start <= reach { 0 } else { steps.start - margin };
    start..if series.len() - steps.end <= reach { series.len() } else { steps.end + margin }
}

/// The range with the largest sum, if that is above zero.
fn max_sum_range(scores: impl Iterator<Item = f64>) -> Option<Range<usize>> {
    let (mut best, mut best_sum, mut start, mut sum) = (None, 0.0, 0, 0.0);
    for (index, score) in scores.enumerate() {
        if sum <= 0.0 {
            (start, sum) = (index, 0.0);
        }
        sum += score;
        if sum > best_sum {
            (best, best_sum) = (Some(start..index + 1), sum);
        }
    }
    best
}

#[cfg(test)]
#[expect(clippy::single_range_in_vec_init, reason = "these are lists of episodes")]
mod tests {
    use super::*;

    fn episodes(steps: usize, lost: impl Fn(usize) -> f64) -> Vec<Range<usize>> {
        find(&Vec::from_iter((0..steps).map(lost)), 100.0)
    }

    fn when(is_so: bool, ms: f64) -> f64 {
        if is_so { ms } else { 0.0 }
    }

    #[test]
    fn finds_where_each_episode_begins_and_ends() {
        assert_eq!(episodes(100, |step| when(step >= 92, 50.0)), [92..100]);
        let twice = |step| when((30..80).contains(&step) || (115..170).contains(&step), 20.0);
        assert_eq!(episodes(200, twice), [30..80, 115..170]);
        let an_hour = |step| when((40_000..41_800).contains(&step), 1000.0);
        assert_eq!(episodes(84_600, an_hour), [40_000..41_800]);
    }

    #[test]
    fn bursts_are_one_episode() {
        assert_eq!(episodes(200, |step| when(step % 20 == 10, 400.0)), [0..200]);
    }

    #[test]
    fn a_stall_is_no_episode_and_splits_none() {
        assert_eq!(episodes(100, |step| when(step % 40 == 30, 9000.0)).len(), 0);
        let amid = |step| when(step >= 20, 8.0) + when(step == 60, 9000.0);
        assert_eq!(episodes(100, amid), [20..100]);
    }

    #[test]
    fn a_blip_hides_no_episode() {
        let lost = |step| when((20..26).contains(&step), 450.0) + when(step >= 78, 8.0);
        assert_eq!(episodes(100, lost), [20..26, 78..100]);
    }
}
