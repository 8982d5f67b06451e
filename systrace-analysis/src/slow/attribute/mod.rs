//! Who began an episode, who only waits, and what it costs.

pub mod cost;
pub mod devices;
pub mod stages;

use super::{
    detect::{Against, Episode},
    model::{Metric, Residuals, Table},
};
use crate::{Shape, statistics::mean};

/// A rank is a culprit if it held up this share of the time that the worst one did.
const MIN_CULPRIT_SHARE: f64 = 0.2;
/// Culprits are slow together if each has a part in this much of the loss.
const TOGETHER: f64 = 0.7;

/// What each rank has too much of, in the steps of one episode.
pub struct Excess<'a> {
    pub table: &'a Table<'a>,
    pub episode: &'a Episode,
    /// Those of the episode's metric.
    pub residuals: &'a Residuals<'a>,
}

impl Excess<'_> {
    pub fn at(&self, rank: usize, step: usize) -> f64 {
        let Episode { ranks, metric, against, .. } = self.episode;
        if !ranks.is_empty() && ranks.binary_search(&rank).is_err() {
            return 0.0;
        }
        let value = self.table.value(*metric, rank, step);
        let excess = match against {
            // Where ranks take turns, being like the peers means being no slower than they are.
            Against::Peers if ranks.is_empty() => self.residuals.at(rank, step).max(0.0),
            Against::Peers => self.residuals.at(rank, step),
            Against::Past(usual_ms) => value - usual_ms,
            Against::Nothing => value,
        };
        if excess.is_nan() { 0.0 } else { excess }
    }

    /// What sets the pace of a rank in this episode: its device's work, or its own.
    fn work(&self, rank: usize, step: usize) -> f64 {
        let metric =
            if self.episode.metric == Metric::Kernels { Metric::Kernels } else { Metric::Busy };
        self.table.value(metric, rank, step)
    }

    /// The ranks to blame, and how the episode is spread over them. Where no rank was singled out,
    /// only one that held steps up is blamed, so one that waits never is.
    pub fn culprits(&self) -> (Vec<usize>, Shape) {
        let Self { table, episode, .. } = self;
        if let [rank] = episode.ranks[..] {
            return (vec![rank], Shape::Fixed);
        }
        let slowest = table.greatest(episode.steps.clone(), |rank, step| self.work(rank, step));
        let steps = || episode.steps.clone().zip(&slowest);
        let lost_ms = Vec::from_iter(steps().map(|(step, &(_, rank))| match episode.ranks[..] {
            [] => self.at(rank, step).max(0.0),
            ref ranks => ranks.iter().map(|&rank| self.at(rank, step)).fold(0.0, f64::max),
        }));
        // One stall must not make a culprit.
        let cap_ms = table.step_ms(episode.steps.clone()).max(4.0 * episode.excess_ms);
        let parts = |rank: usize| {
            let (mut affected, mut held_up) = (0.0, 0.0);
            for ((step, &(most_ms, _)), &lost_ms) in steps().zip(&lost_ms) {
                let weight =
                    if self.at(rank, step) >= lost_ms / 2.0 { lost_ms.min(cap_ms) } else { 0.0 };
                affected += weight;
                held_up +=
                    if most_ms - self.work(rank, step) <= lost_ms / 2.0 { weight } else { 0.0 };
            }
            (affected, held_up)
        };
        let parts = Vec::from_iter((0..table.ranks.len()).map(parts));
        let total: f64 = lost_ms.iter().map(|ms| ms.min(cap_ms)).sum();
        let worst = parts.iter().map(|it| it.1).fold(0.0, f64::max);
        let is_culprit = |&rank: &usize| match episode.ranks[..] {
            [] => parts[rank].1 >= MIN_CULPRIT_SHARE * worst || parts[rank].0 >= TOGETHER * total,
            ref ranks => ranks.binary_search(&rank).is_ok(),
        };
        let culprits = Vec::from_iter((0..table.ranks.len()).filter(is_culprit));
        let shape = match culprits.len() {
            1 => Shape::Fixed,
            _ if mean(culprits.iter().map(|&rank| parts[rank].0)) < TOGETHER * total => {
                Shape::Moving
            }
            count if count == table.ranks.len() => Shape::Everyone,
            _ => Shape::Group,
        };
        (culprits, shape)
    }
}

/// The ranks that wait for `culprits` in the steps of an episode that costs `cost_ms`.
pub fn waiting_ranks(
    table: &Table<'_>,
    episode: &Episode,
    culprits: &[usize],
    cost_ms: f64,
) -> Vec<usize> {
    let waiting_ms = |rank| table.mean(Metric::Waiting, rank, episode.steps.clone());
    let Some(least_ms) = culprits.iter().map(|&rank| waiting_ms(rank)).min_by(f64::total_cmp)
    else {
        return Vec::new();
    };
    // The wait for a slow device is on the other devices, where no host sees it.
    let is_on_devices =
        !matches!(episode.metric, Metric::Column(_) | Metric::Busy) && table.runs_ahead;
    let waits = |&rank: &usize| {
        culprits.binary_search(&rank).is_err()
            && (is_on_devices || waiting_ms(rank) - least_ms >= cost_ms / 4.0)
    };
    (0..table.ranks.len()).filter(waits).collect()
}
