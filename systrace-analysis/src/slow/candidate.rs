//! Comparing the slowest rank of each step with its peers, its past, or zero.
//!
//! Only a rank that held a step up is ever looked at, so one that waits is never blamed.

use super::{
    episode::{Episode, Loss, MIN_STEPS, Pattern, Search, clipped_mean, mean},
    step::{Step, Times},
    table::Table,
};
use crate::Shape;

/// A rank is a culprit if it had a part in this much of what the worst one had.
const MIN_CULPRIT_SHARE: f64 = 0.2;
/// Culprits are slow together if each has a part in this much of the loss.
const TOGETHER: f64 = 0.7;
/// One rank alone is to blame if it is this often the slowest, with this much of the loss.
const MOSTLY: f64 = 0.72;
const ONE_RANKS_SHARE: f64 = 0.4;
/// The past is cut into so many blocks, of which the calmest is the first guess at health.
const BLOCKS: usize = 10;

/// Some of a step's time.
pub type Part<'a> = &'a dyn Fn(&Times) -> f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Against {
    Peers,
    /// The job's past, with the milliseconds that the same part took then.
    Past(f64),
    Nothing,
}

#[derive(Clone)]
pub struct Candidate {
    pub against: Against,
    pub episode: Episode,
    /// Indexes into the table's ranks, in order.
    pub culprits: Vec<usize>,
    pub shape: Shape,
}

impl<'a> Table<'a> {
    /// First the candidate of one fixed rank, if that is likely, and then that of each step's
    /// slowest.
    pub fn against_peers(&self, part: Part<'_>, search: &Search) -> Vec<Candidate> {
        let Some(any) = self.suspect(part, Against::Peers, search) else {
            return Vec::new();
        };
        // Ranks may just spend the same time in different ways.
        let is_behind = |candidate: &Candidate| {
            let ahead = |step: &Step<'_>| step.behind(step.slowest);
            mean(self.steps[candidate.episode.steps.clone()].iter().map(ahead))
                >= candidate.episode.lost_ms / 2.0
        };
        let is_noisy = search.pattern == Pattern::Steady && any.shape != Shape::Group;
        let one = is_noisy.then(|| self.one_rank(part, search, &any)).flatten();
        one.into_iter().chain([any]).filter(is_behind).collect()
    }

    /// Some rank is always slowest, if only by chance. For one rank, chance averages out.
    fn one_rank(&self, part: Part<'_>, search: &Search, any: &Candidate) -> Option<Candidate> {
        let losses = |rank: usize| {
            self.steps.iter().map(move |step| Loss {
                ms: part(&step.times(rank)) - part(&step.times(step.model_for(rank))),
                step_ms: step.length(),
            })
        };
        let total = |rank: &usize| losses(*rank).map(|loss| loss.ms / loss.step_ms).sum::<f64>();
        let totals = any.culprits.iter().map(|rank| (*rank, total(rank)));
        let (rank, _) = totals.max_by(|one, other| one.1.total_cmp(&other.1))?;
        let episode = Episode::find(&losses(rank).collect::<Vec<_>>(), search)?;
        let steps = &self.steps[episode.steps.clone()];
        let often =
            steps.iter().filter(|step| step.slowest == rank).count() as f64 / steps.len() as f64;
        (often >= MOSTLY && episode.total_ms() >= ONE_RANKS_SHARE * any.episode.total_ms()).then(
            || Candidate {
                against: Against::Peers,
                episode,
                culprits: vec![rank],
                shape: Shape::Fixed,
            },
        )
    }

    pub fn against_past(&self, part: Part<'_>, search: &Search) -> Option<Candidate> {
        let usual = |steps: &[Step<'_>]| {
            let values = steps.iter().map(|step| part(&step.times(step.slowest)));
            if search.pattern == Pattern::Steady { clipped_mean(values) } else { mean(values) }
        };
        let past_ms = if self.baseline.is_empty() {
            let blocks = self.steps.chunks_exact(MIN_STEPS.max(self.steps.len() / BLOCKS));
            let calmest = blocks.map(usual).min_by(f64::total_cmp)?;
            let guess = self.suspect(part, Against::Past(calmest), search)?;
            usual(self.before(&guess.episode)?)
        } else {
            usual(&self.baseline)
        };
        let found = self.suspect(part, Against::Past(past_ms), search)?;
        (self.growth_ms(&found.episode)? >= found.episode.lost_ms / 2.0).then_some(found)
    }

    pub fn suspect(&self, part: Part<'_>, against: Against, search: &Search) -> Option<Candidate> {
        let excess = |step: &Step<'_>, rank: usize| {
            part(&step.times(rank))
                - match against {
                    Against::Peers => part(&step.times(step.fast_beside(rank))),
                    Against::Past(ms) => ms,
                    Against::Nothing => 0.0,
                }
        };
        let loss =
            |step: &Step<'_>| Loss { ms: excess(step, step.slowest), step_ms: step.length() };
        let episode = Episode::find(&self.steps.iter().map(loss).collect::<Vec<_>>(), search)?;
        let has_part =
            |step: &Step<'_>, rank: usize, lost_ms: f64| excess(step, rank) >= lost_ms / 2.0;
        let is_behind = |step: &Step<'_>, rank: usize, lost_ms: f64| {
            step.behind(step.slowest) - step.behind(rank) <= lost_ms / 2.0
        };
        Some(self.blame(against, episode, |step| loss(step).ms, has_part, is_behind))
    }

    /// A culprit `has_part` in a step's loss, and `is_behind` far enough to hold that step up.
    pub fn blame(
        &self,
        against: Against,
        episode: Episode,
        lost_ms: impl Fn(&Step<'a>) -> f64,
        has_part: impl Fn(&Step<'a>, usize, f64) -> bool,
        is_behind: impl Fn(&Step<'a>, usize, f64) -> bool,
    ) -> Candidate {
        let (mut affected, mut held_up) =
            (vec![0.0; self.ranks.len()], vec![0.0; self.ranks.len()]);
        let mut total = 0.0;
        for step in &self.steps[episode.steps.clone()] {
            let lost_ms = lost_ms(step).max(0.0);
            // One outlier must not make a culprit.
            let weight = lost_ms.min(episode.step_ms.max(4.0 * episode.lost_ms));
            total += weight;
            for rank in (0..self.ranks.len()).filter(|&rank| has_part(step, rank, lost_ms)) {
                affected[rank] += weight;
                held_up[rank] += if is_behind(step, rank, lost_ms) { weight } else { 0.0 };
            }
        }
        let worst = held_up.iter().copied().fold(0.0, f64::max);
        let culprits: Vec<_> =
            (0..self.ranks.len()).filter(|&it| held_up[it] >= MIN_CULPRIT_SHARE * worst).collect();
        let shape = match culprits.len() {
            1 => Shape::Fixed,
            _ if mean(culprits.iter().map(|&it| affected[it])) < TOGETHER * total => Shape::Moving,
            count if count == self.ranks.len() => Shape::Everyone,
            _ => Shape::Group,
        };
        Candidate { against, episode, culprits, shape }
    }

    /// The steps to compare an episode with, if there are enough.
    pub fn before(&self, episode: &Episode) -> Option<&[Step<'a>]> {
        if !self.baseline.is_empty() {
            return Some(&self.baseline);
        }
        Some(&self.steps[episode.calm_from..episode.steps.start])
            .filter(|steps| steps.len() >= MIN_STEPS)
    }

    /// How much longer steps are in an episode than they were before.
    pub fn growth_ms(&self, episode: &Episode) -> Option<f64> {
        Some(episode.step_ms - clipped_mean(self.before(episode)?.iter().map(Step::length)))
    }
}
