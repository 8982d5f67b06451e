//! Finding the stretch of steps in which a loss persists and matters.

use std::ops::Range;

/// This many of the slowest steps are clipped, since they are checkpoints or warm-up.
pub const MAX_OUTLIERS: usize = 2;
pub const MIN_STEPS: usize = 8;
const MIN_LOSS_MS: f64 = 1.0;
/// An episode must last this share of the steps, or this long.
const LONG_SHARE: f64 = 0.2;
const LONG_MS: f64 = 20_000.0;
/// A finished episode is reported if it cost at least this fraction of the run.
const MIN_PAST_COST: f64 = 0.04;

/// What one step lost, and how long it was, in milliseconds.
#[derive(Clone, Copy)]
pub struct Loss {
    pub ms: f64,
    pub step_ms: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pattern {
    /// It counts only if it is in most steps. Otherwise it is a checkpoint or an evaluation.
    Steady,
    /// It may come in rare, long bursts.
    Bursty,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    pub steps: Range<usize>,
    /// The means over those steps.
    pub lost_ms: f64,
    pub step_ms: f64,
}

impl Episode {
    /// The worst episode in which at least `min_share` of the time is lost.
    pub fn find(losses: &[Loss], min_share: f64, pattern: Pattern) -> Option<Self> {
        let clipped = clip_outliers(losses);
        let share = |losses: &[Loss]| match pattern {
            Pattern::Steady => mean(losses.iter().map(|loss| loss.ms / loss.step_ms)),
            Pattern::Bursty => mean(losses.iter().map(|it| it.ms)) / mean_step(losses),
        };
        let best = |threshold: f64| {
            heaviest(clipped.iter().map(|loss| match pattern {
                Pattern::Steady => loss.ms / loss.step_ms - threshold,
                Pattern::Bursty => loss.ms - threshold * loss.step_ms,
            }))
        };
        // The edges are sharpest at a threshold that is well between health and the fault.
        let rough = best(min_share / 2.0)?;
        let steps = widen(&clipped, best((share(&clipped[rough]) / 3.0).max(min_share / 2.0))?);

        let inside = &losses[steps.clone()];
        let clipped_inside = clip_outliers(inside);
        let counted = if pattern == Pattern::Steady { &clipped_inside } else { inside };
        let episode = Self {
            steps,
            lost_ms: mean(counted.iter().map(|loss| loss.ms)),
            step_ms: mean_step(counted),
        };
        let matters = share(&clipped_inside) >= min_share && episode.lost_ms >= MIN_LOSS_MS;
        (matters && episode.persists(losses)).then_some(episode)
    }

    pub fn share(&self) -> f64 {
        self.lost_ms / self.step_ms
    }

    pub fn total_ms(&self) -> f64 {
        self.lost_ms * self.steps.len() as f64
    }

    fn persists(&self, losses: &[Loss]) -> bool {
        let (count, all) = (self.steps.len() as f64, losses.len() as f64);
        let is_long = count >= LONG_SHARE * all || count * self.step_ms >= LONG_MS;
        let is_over = self.steps.end < losses.len();
        let is_warm_up = self.steps.start == 0 && count < all / 2.0;
        let has_harmed = self.total_ms() >= MIN_PAST_COST * all * mean_step(losses);
        self.steps.len() >= MIN_STEPS && is_long && (!is_over || has_harmed && !is_warm_up)
    }
}

pub fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    if count > 0.0 { sum / count } else { 0.0 }
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// The mean, with the outliers clipped to the largest of the rest.
pub fn clipped_mean(values: impl Iterator<Item = f64>) -> f64 {
    let losses: Vec<_> = values.map(|ms| Loss { ms, step_ms: ms }).collect();
    mean(clip_outliers(&losses).iter().map(|loss| loss.ms))
}

fn mean_step(losses: &[Loss]) -> f64 {
    mean(losses.iter().map(|loss| loss.step_ms))
}

fn clip_outliers(losses: &[Loss]) -> Vec<Loss> {
    let mut sorted: Vec<_> = losses.iter().map(|loss| loss.ms).collect();
    let cap = match sorted.len().checked_sub(MAX_OUTLIERS + 1) {
        Some(index) => *sorted.select_nth_unstable_by(index, f64::total_cmp).1,
        None => f64::MAX,
    };
    let cut = |loss: &Loss| {
        let ms = loss.ms.min(cap);
        Loss { ms, step_ms: (loss.step_ms - (loss.ms - ms)).max(ms).max(f64::EPSILON) }
    };
    losses.iter().map(cut).collect()
}

/// The range with the largest sum, if that is above zero.
fn heaviest(scores: impl Iterator<Item = f64>) -> Option<Range<usize>> {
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

/// An episode of bursts includes the calm around its first and last. It extends to an end of the
/// recording that is no further off than its bursts are from each other.
fn widen(losses: &[Loss], steps: Range<usize>) -> Range<usize> {
    let mean_ms = mean(losses[steps.clone()].iter().map(|loss| loss.ms));
    let bursts: Vec<_> = steps.clone().filter(|&index| losses[index].ms > mean_ms / 2.0).collect();
    let gaps = || bursts.windows(2).map(|pair| pair[1] - pair[0] - 1);
    let (margin, reach) =
        (mean(gaps().map(|gap| gap as f64)) as usize / 2, gaps().max().unwrap_or(0) + MAX_OUTLIERS);
    let start = if steps.start <= reach { 0 } else { steps.start - margin };
    start..if losses.len() - steps.end <= reach { losses.len() } else { steps.end + margin }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(pattern: Pattern, lost: impl Fn(usize) -> f64) -> Option<(Range<usize>, f64)> {
        let losses: Vec<_> = (0..100).map(lost).map(|ms| Loss { ms, step_ms: 50.0 + ms }).collect();
        Episode::find(&losses, 0.1, pattern).map(|episode| (episode.steps, episode.lost_ms.round()))
    }

    fn when(is_so: bool, ms: f64) -> f64 {
        if is_so { ms } else { 0.0 }
    }

    #[test]
    fn finds_the_onset_and_the_mean() {
        assert_eq!(find(Pattern::Steady, |step| when(step >= 30, 10.0)), Some((30..100, 10.0)));
        let passing = |step| when((30..70).contains(&step), 20.0);
        assert_eq!(find(Pattern::Steady, passing), Some((30..70, 20.0)));
    }

    #[test]
    fn rare_bursts_count_only_where_they_may() {
        let bursts = |step| when(step % 20 == 10, 400.0);
        assert_eq!(find(Pattern::Bursty, bursts), Some((0..100, 20.0)));
        assert_eq!(find(Pattern::Steady, bursts), None);
    }

    #[test]
    fn warm_up_outliers_and_blips_are_no_episode() {
        for pattern in [Pattern::Steady, Pattern::Bursty] {
            assert_eq!(find(pattern, |step| when(step < 25, 100.0)), None);
            assert_eq!(find(pattern, |step| when(step % 40 == 30, 9000.0)), None);
            assert_eq!(find(pattern, |step| when(step >= 90, 50.0)), None);
            assert_eq!(find(pattern, |_| 3.0), None);
        }
    }

    #[test]
    fn a_checkpoint_does_not_swell_a_steady_loss() {
        let lost = |step| 10.0 + when(step == 50, 9000.0);
        assert_eq!(find(Pattern::Steady, lost), Some((0..100, 10.0)));
    }
}
