//! How far the mean of some steps strays by chance.

use crate::statistics::{mean, median};
use itertools::Itertools as _;

/// A series must be this many times as long as a window to show how such windows differ.
const MIN_WINDOWS: usize = 4;

#[derive(Clone, Debug, Default)]
pub struct Noise {
    /// For windows of 1, 2, 4… steps: the variance of their means, times their length. It is the
    /// same for all if steps are independent, and grows if they drift.
    variances: Vec<f64>,
    /// The standard deviation of what no number of steps averages out.
    pub floor_ms: f64,
}

impl Noise {
    /// It compares neighbouring windows, as the Allan variance does, so one shift hardly counts.
    pub fn of(series: &[f64]) -> Self {
        let sums = running_sums(series);
        let lengths =
            (0..).map(|power| 1 << power).take_while(|it| it * MIN_WINDOWS <= series.len());
        let variance = |length: usize| {
            let starts = (0..=series.len() - 2 * length).step_by(length.div_ceil(4));
            let difference = |it| sums[it + 2 * length] - 2.0 * sums[it + length] + sums[it];
            mean(starts.map(|start| difference(start).powi(2))) / (2 * length) as f64
        };
        Self { variances: lengths.map(variance).collect(), floor_ms: 0.0 }
    }

    /// The noise of a usual one of `all`, which a faulty few do not change.
    pub fn typical(all: &[Self]) -> Self {
        let scales = all.iter().map(|it| it.variances.len()).min().unwrap_or(0);
        let variance = |scale| median(all.iter().map(|it| it.variances[scale]));
        Self { variances: (0..scales).map(variance).collect(), floor_ms: 0.0 }
    }

    /// The noise of the difference between two series that each have this one.
    pub fn of_difference(self) -> Self {
        Self { variances: self.variances.iter().map(|it| 2.0 * it).collect(), ..self }
    }

    /// Adds independent noise of this variance to each step, unless there is more already.
    pub fn at_least(mut self, variance: f64) -> Self {
        self.variances.iter_mut().for_each(|it| *it = it.max(variance));
        self
    }

    /// The standard error of the mean of this many steps.
    pub fn error(&self, steps: usize) -> f64 {
        let steps = steps.max(1);
        let within = self.variances.iter().take(steps.ilog2() as usize + 1);
        (within.fold(0.0, |most, &it| it.max(most)) / steps as f64).sqrt().hypot(self.floor_ms)
    }

    /// The standard error of the difference between the means of two stretches.
    pub fn error_between(&self, steps: usize, other_steps: usize) -> f64 {
        self.error(steps).hypot(self.error(other_steps))
    }
}

/// The sum of the values before each position, and of all.
pub fn running_sums(values: &[f64]) -> Vec<f64> {
    let sums = values.iter().scan(0.0, |sum, value| {
        *sum += value;
        Some(*sum)
    });
    [0.0].into_iter().chain(sums).collect_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Independent values with a standard deviation of 1.
    fn white(count: u64) -> impl Iterator<Item = f64> {
        let mix = |it: u64| (it ^ it >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (1..=count).map(move |it| {
            if mix(mix(it.wrapping_mul(0x9e37_79b9_7f4a_7c15))) >> 63 == 0 { 1.0 } else { -1.0 }
        })
    }

    #[test]
    fn drift_averages_out_more_slowly_than_independent_steps() {
        let independent = Noise::of(&white(20_000).collect_vec());
        assert!((0.09..0.125).contains(&independent.error(100)), "{independent:?}");
        let held = white(200).flat_map(|value| [value; 100]).collect_vec();
        assert!(Noise::of(&held).error(128) > 0.5);
    }
}
