//! How the time of the same work varies between ranks and steps.

use rand::{RngExt as _, SeedableRng as _, rngs::SmallRng};
use rand_distr::{StandardNormal, StudentT};
use serde::Serialize;

/// The steps over which [`Noise::fit`] tells drift from jitter.
const WINDOW: usize = 9;
/// For Student's t with these degrees of freedom: the 75th and 99th percentile of its magnitude.
const TAILS: [(f64, f64, f64); 6] = [
    (1.5, 1.86, 17.8),
    (2.0, 1.604, 9.925),
    (3.0, 1.423, 5.841),
    (5.0, 1.301, 4.032),
    (10.0, 1.221, 3.169),
    (30.0, 1.173, 2.75),
];
/// The mean length of a neighbour's stay on a CPU, in steps.
const NEIGHBOUR_STEPS: f64 = 2.0;

/// Work takes `exp(bias + drift + jitter)` times its nominal time. Sizes are those of logarithms.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Noise {
    /// The standard deviation of a rank's lasting difference from the others.
    pub bias: f64,
    /// The standard deviation of a rank's slow changes.
    pub drift: f64,
    /// How much of the drift is left after one step.
    pub persistence: f64,
    /// The scale of what differs in each step, which follows Student's t.
    pub jitter: f64,
    /// The degrees of freedom of that. Fewer give heavier tails.
    pub tail: f64,
    /// The share of steps in which another task keeps a rank off its CPU for a while.
    pub neighbours: f64,
}

/// The noise of one rank.
pub struct Process {
    noise: Noise,
    random: SmallRng,
    bias: f64,
    drift: f64,
    has_neighbour: bool,
}

impl Noise {
    /// Fitted to healthy two-rank jobs on a shared virtual machine. The neighbours are assumed.
    pub const SHARED_CPU: Self = Self {
        bias: 0.03,
        drift: 0.1,
        persistence: 0.95,
        jitter: 0.04,
        tail: 3.0,
        neighbours: 0.05,
    };
    /// Fitted to the backward passes of eight GPUs in a trace of ByteDance's StragglerAnalysis. Its
    /// steps are not consecutive, so the persistence is assumed.
    pub const GPU: Self = Self {
        bias: 0.005,
        drift: 0.01,
        persistence: 0.9,
        jitter: 0.007,
        tail: 5.0,
        neighbours: 0.0,
    };

    /// Estimates all but `neighbours` from the times that the same work took on each of some ranks.
    /// Each needs a few dozen times.
    pub fn fit(times: &[Vec<f64>]) -> Self {
        let (mut levels, mut drifts, mut products, mut jitters) = (vec![], vec![], vec![], vec![]);
        for series in times {
            let logs = Vec::from_iter(series.iter().map(|time| time.ln()));
            let level = quantile(&logs, 0.5);
            let smooth = Vec::from_iter(logs.windows(WINDOW).map(|it| quantile(it, 0.5) - level));
            for window in logs.windows(WINDOW) {
                let others = [&window[..WINDOW / 2], &window[WINDOW / 2 + 1..]].concat();
                jitters.push((window[WINDOW / 2] - quantile(&others, 0.5)).abs());
            }
            levels.push(level);
            products.extend(smooth.iter().zip(smooth.iter().skip(WINDOW)).map(|(a, b)| a * b));
            drifts.extend(smooth.iter().map(|it| it * it));
        }
        let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        let squares = levels.iter().map(|level| (level - mean(&levels)).powi(2));
        let (usual, rare) = (quantile(&jitters, 0.75), quantile(&jitters, 0.99));
        let misfit = |(_, q75, q99): &(f64, f64, f64)| (q99 / q75 / (rare / usual)).ln().abs();
        let (tail, q75, _) =
            TAILS.into_iter().min_by(|a, b| misfit(a).total_cmp(&misfit(b))).unwrap_or_default();
        Self {
            bias: (squares.sum::<f64>() / (levels.len() as f64 - 1.0).max(1.0)).sqrt(),
            drift: mean(&drifts).sqrt(),
            persistence: (mean(&products) / mean(&drifts))
                .clamp(0.0, 1.0)
                .powf(1.0 / WINDOW as f64),
            jitter: usual / q75,
            tail,
            neighbours: 0.0,
        }
    }

    pub(crate) fn start(self, seed: u64) -> Process {
        let mut random = SmallRng::seed_from_u64(seed);
        let [bias, drift] =
            [self.bias, self.drift].map(|it| it * random.sample::<f64, _>(StandardNormal));
        Process { noise: self, random, bias, drift, has_neighbour: false }
    }
}

impl Process {
    /// The next step's factor, and the share of its work for which it waits for a CPU besides.
    pub fn next_step(&mut self) -> (f64, f64) {
        let Noise { drift, persistence, jitter, tail, neighbours, .. } = self.noise;
        let shock = drift
            * (1.0 - persistence.powi(2)).sqrt()
            * self.random.sample::<f64, _>(StandardNormal);
        self.drift = persistence * self.drift + shock;
        // Work can be held up for long, but can hardly get much faster.
        let jitter = StudentT::new(tail)
            .map_or(0.0, |it| jitter * self.random.sample(it).max(-3.0))
            .min(1.0);
        let leaves = 1.0 / NEIGHBOUR_STEPS;
        let arrives = leaves * neighbours / (1.0 - neighbours);
        self.has_neighbour ^=
            self.random.random_bool(if self.has_neighbour { leaves } else { arrives });
        let queued = self.random.random_range(0.05..0.3) * f64::from(self.has_neighbour);
        ((self.bias + self.drift + jitter).exp(), queued)
    }
}

fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = share * (sorted.len() - 1) as f64;
    sorted[position.floor() as usize].midpoint(sorted[position.ceil() as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fit_finds_the_noise_that_made_the_times() {
        let truth = Noise {
            bias: 0.1,
            drift: 0.05,
            persistence: 0.98,
            jitter: 0.02,
            tail: 3.0,
            neighbours: 0.0,
        };
        let series = |seed| {
            let mut process = truth.start(seed);
            Vec::from_iter((0..1000).map(|_| 50.0 * process.next_step().0))
        };
        let fit = Noise::fit(&Vec::from_iter((0..16).map(series)));
        for (found, true_value) in
            [(fit.bias, 0.1), (fit.drift, 0.05), (fit.jitter, 0.02), (1.0 - fit.persistence, 0.02)]
        {
            assert!((0.6..1.6).contains(&(found / true_value)), "{fit:?}");
        }
        assert!((3.0..=5.0).contains(&fit.tail), "{fit:?}");
    }
}
