//! Ranks that have more of a metric than their peers have in the same steps.

use itertools::Itertools as _;
use systrace_recording::Column;

use super::{
    Against, Episode, Noise, Stretch, baseline, episodes, is_outside, min_total_ms, stretches,
};
use crate::{
    slow::{
        limits::{CPU_SPREAD, DEVICE_SPREAD, MIN_COST, RUN_QUEUE_SPREAD, significance},
        model::{Metric, Residuals, Table},
    },
    statistics::{mean, median, sample, spread},
};

/// The noise is estimated from this many ranks.
const SAMPLED_RANKS: usize = 128;
/// In a smaller group, one faulty rank would show in the residuals of all.
const MIN_GROUP: usize = 4;
/// The assumed spread of healthy ranks weighs as much as this many ranks of the recording.
const ASSUMED_RANKS: f64 = 8.0;
/// A rank is part of another's episode if it has this share of that one's excess.
const MIN_PART: f64 = 0.2;

/// The search for one metric.
pub struct Search<'a> {
    table: &'a Table<'a>,
    pub residuals: Residuals<'a>,
    pub noise: Noise,
    /// The mean residual of a usual rank.
    centre_ms: f64,
    /// For each rank, the most standard errors that it is above its peers in any window.
    scores: Vec<f64>,
    /// All ranks, those that are furthest above their peers first.
    pub suspects: Vec<usize>,
}

/// The standard deviation that healthy ranks are assumed to have in a metric that is `usual_ms`.
pub fn assumed_spread(table: &Table<'_>, metric: Metric, usual_ms: f64) -> f64 {
    match metric {
        Metric::Kernels => DEVICE_SPREAD * usual_ms,
        Metric::Column(Column::RunQueue) if !table.runs_ahead => {
            (CPU_SPREAD * usual_ms).hypot(RUN_QUEUE_SPREAD * table.usual_step_ms)
        }
        _ => CPU_SPREAD * usual_ms,
    }
}

/// The variance that one step of a metric has just because it is estimated from samples.
pub fn sampling_variance(table: &Table<'_>, metric: Metric, usual_ms: f64) -> f64 {
    let is_estimated = matches!(metric, Metric::Column(Column::Running | Column::Unexplained));
    if is_estimated {
        table.sample_period_ms * usual_ms.min(table.sample_period_ms) / 2.0
    } else {
        0.0
    }
}

impl<'a> Search<'a> {
    pub fn new(table: &'a Table<'a>, metric: Metric) -> Self {
        let (residuals, steps) = (Residuals::of(table, metric), &table.judged);
        let all = Vec::from_iter(0..table.ranks.len());
        let sampled = sample(&all, SAMPLED_RANKS);
        let has_many_peers = |rank: &usize| residuals.peers.group(*rank).len() >= MIN_GROUP;
        let noise_of = |rank: usize| {
            if has_many_peers(&rank) {
                return Noise::of(&residuals.series(rank, steps.clone()));
            }
            let own = steps.clone().map(|step| table.value(metric, rank, step));
            Noise::of(&Vec::from_iter(own.filter(|ms| !ms.is_nan()))).of_difference()
        };
        let usual_ms = median(sampled.clone().map(|rank| table.mean(metric, rank, steps.clone())));
        let noise = Noise::typical(&Vec::from_iter(sampled.clone().map(noise_of)));
        let mut noise = noise.at_least(sampling_variance(table, metric, usual_ms));

        let levels = sampled.filter(has_many_peers).map(|rank| residuals.mean(rank, steps.clone()));
        let levels = Vec::from_iter(levels);
        let seen = levels.len().saturating_sub(2) as f64;
        let assumed = ASSUMED_RANKS * assumed_spread(table, metric, usual_ms).powi(2);
        noise.floor_ms =
            ((assumed + seen * spread(&levels).powi(2)) / (ASSUMED_RANKS + seen)).sqrt();

        let centre_ms = median(levels).max(0.0);
        let (scores, suspects) = Default::default();
        let mut search = Self { table, residuals, noise, centre_ms, scores, suspects };
        let min_ms = min_total_ms(table);
        let score = |&rank: &usize| {
            (!table.lacks(metric)).then_some(())?;
            let series = search.residuals.series(rank, steps.clone());
            (series.iter().map(|ms| ms.max(0.0)).sum::<f64>() >= min_ms).then_some(())?;
            let score = |sum, steps| search.standard_errors(sum / steps as f64, steps);
            Some(episodes::best_window(&series, score)?.0)
        };
        search.scores = all.iter().map(|rank| score(rank).unwrap_or(0.0)).collect();
        let by_score =
            |&one: &usize, &other: &usize| search.scores[other].total_cmp(&search.scores[one]);
        search.suspects = all.into_iter().sorted_by(by_score).collect();
        search
    }

    /// The significant episodes. Ranks that have one at the same time share it.
    pub fn episodes(&self) -> Vec<Episode> {
        let limit = significance(self.table.ranks.len(), self.table.judged.len());
        // An episode can be twice as clear as the best of the windows.
        let suspects = (0..self.scores.len()).filter(|&rank| self.scores[rank] >= limit / 2.0);
        let mut all = Vec::from_iter(suspects.flat_map(|rank| self.episodes_of(rank, limit)));
        all.sort_by(|one, other| other.total_ms().total_cmp(&one.total_ms()));
        let mut shared: Vec<Episode> = Vec::new();
        for episode in all {
            let is_like = |it: &&mut Episode| {
                let lengths = [it.steps.len(), episode.steps.len()];
                it.overlaps(&episode.steps)
                    && 2 * lengths[0].min(lengths[1]) >= lengths[0].max(lengths[1])
                    && episode.total_ms() >= MIN_PART * it.total_ms()
                    && episode.period == it.period
            };
            match shared.iter_mut().find(is_like) {
                Some(known) => known.ranks.extend(episode.ranks),
                None => shared.push(episode),
            }
        }
        for Episode { ranks, steps, excess_ms, .. } in
            shared.iter_mut().filter(|it| it.ranks.len() > 1)
        {
            ranks.sort_unstable();
            ranks.dedup();
            let most =
                |step| ranks.iter().map(|&it| self.residuals.at(it, step)).fold(0.0, f64::max);
            *excess_ms = mean(episodes::clipped(&Vec::from_iter(steps.clone().map(most))));
        }
        shared
    }

    /// The episodes of one rank that reach `limit` standard errors.
    pub fn episodes_of(&self, rank: usize, limit: f64) -> Vec<Episode> {
        let (table, metric) = (self.table, self.residuals.metric);
        let mut series = self.residuals.series(rank, table.judged.clone());
        series.iter_mut().for_each(|ms| *ms -= self.centre_ms);
        let mut found = stretches(table, metric, &series, &table.judged);
        found.retain(|Stretch { steps, mean_ms: ms, .. }| {
            *ms >= MIN_COST * table.step_ms(steps.clone())
                && self.standard_errors(ms + self.centre_ms, steps.len()) >= limit
        });
        let episode = |Stretch { steps, mean_ms: ms, period }: &Stretch| Episode {
            ranks: vec![rank],
            baseline: baseline(table, steps, |step| is_outside(&found, *ms, step)),
            period: *period,
            ..Episode::new(table, metric, Against::Peers, steps.clone(), *ms)
        };
        found.iter().map(episode).collect()
    }

    /// The least excess that would be significant if it lasted throughout.
    pub fn least_visible_ms(&self) -> f64 {
        let steps = self.table.judged.len();
        significance(self.table.ranks.len(), steps) * self.noise.error(steps)
    }

    fn standard_errors(&self, mean_ms: f64, steps: usize) -> f64 {
        (mean_ms - self.centre_ms) / self.noise.error(steps).max(f64::EPSILON)
    }
}
