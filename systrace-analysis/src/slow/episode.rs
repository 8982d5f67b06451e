//! Finding the stretch of steps in which a loss persists and matters.

use std::ops::Range;

/// This many of the slowest steps are clipped, since they are checkpoints or warm-up.
pub const MAX_OUTLIERS: usize = 2;
/// A steady loss forgives that many in every run of this many steps.
const OUTLIER_WINDOW: usize = 30;
pub const MIN_STEPS: usize = 8;
/// This many healthy steps in a row end an episode.
const MIN_CALM_STEPS: usize = 30;
/// How often a search goes on beside a stretch that is too short.
const MAX_SPLITS: u32 = 2;
const MIN_LOSS_MS: f64 = 1.0;
/// An episode must last this share of the steps, or this long, or take this share of each step.
const LONG_SHARE: f64 = 0.2;
const LONG_MS: f64 = 20_000.0;
const SEVERE_SHARE: f64 = 0.45;
/// A finished episode is reported if it cost at least this fraction of the run, or this long.
const MIN_PAST_SHARE: f64 = 0.04;
const MIN_PAST_MS: f64 = 5000.0;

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

/// What to look for in a series of losses, and where.
#[derive(Clone)]
pub struct Search {
    /// The least share of the time that must be lost.
    pub min_share: f64,
    pub pattern: Pattern,
    /// Episodes that are known already lie outside these steps.
    pub within: Range<usize>,
    /// The steps from here on were not measured.
    pub measured: usize,
}

impl Search {
    pub fn new(min_share: f64, pattern: Pattern) -> Self {
        Self { min_share, pattern, within: 0..usize::MAX, measured: usize::MAX }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Episode {
    pub steps: Range<usize>,
    /// The steps from here until it begins are in no known episode.
    pub calm_from: usize,
    /// The means over those steps.
    pub lost_ms: f64,
    pub step_ms: f64,
}

impl Episode {
    /// The worst episode that `search` admits.
    pub fn find(all: &[Loss], search: &Search) -> Option<Self> {
        let all = &all[..search.measured.min(all.len())];
        Self::find_in(all, search, search.within.clone(), MAX_SPLITS)
    }

    fn find_in(all: &[Loss], search: &Search, within: Range<usize>, splits: u32) -> Option<Self> {
        let &Search { min_share, pattern, .. } = search;
        let losses = all.get(within.start..within.end.min(all.len()))?;
        let clipped = clip_outliers(losses, pattern);
        let share = |losses: &[Loss]| match pattern {
            Pattern::Steady => mean(losses.iter().map(|loss| loss.ms / loss.step_ms)),
            Pattern::Bursty => mean(losses.iter().map(|it| it.ms)) / mean_step(losses),
        };
        let scores = |threshold: f64| {
            Vec::from_iter(clipped.iter().map(|loss| match pattern {
                Pattern::Steady => loss.ms / loss.step_ms - threshold,
                Pattern::Bursty => loss.ms - threshold * loss.step_ms,
            }))
        };
        let worst = |threshold| without_calm(&scores(threshold), pattern);
        // The edges are sharpest at a threshold that is well between health and the fault.
        let rough = worst(min_share / 2.0)?;
        let steps = widen(&clipped, worst((share(&clipped[rough]) / 3.0).max(min_share / 2.0))?);

        let inside = &losses[steps.clone()];
        let clipped_inside = clip_outliers(inside, pattern);
        let counted = if pattern == Pattern::Steady { &clipped_inside } else { inside };
        let episode = Self {
            steps: within.start + steps.start..within.start + steps.end,
            calm_from: search.within.start,
            lost_ms: mean(counted.iter().map(|loss| loss.ms)),
            step_ms: mean_step(counted),
        };
        let matters = share(&clipped_inside) >= min_share && episode.lost_ms >= MIN_LOSS_MS;
        if matters && episode.persists(all, share(&clipped_inside)) {
            return Some(episode);
        }
        // A blip or the warm-up must not hide a milder episode that lasts.
        let splits = splits.checked_sub(1).filter(|_| matters)?;
        let sides = [within.start..episode.steps.start, episode.steps.end..within.end];
        let found = sides.into_iter().filter_map(|side| Self::find_in(all, search, side, splits));
        found.max_by(|one, other| one.total_ms().total_cmp(&other.total_ms()))
    }

    pub fn share(&self) -> f64 {
        self.lost_ms / self.step_ms
    }

    pub fn total_ms(&self) -> f64 {
        self.lost_ms * self.steps.len() as f64
    }

    /// `share` is what it takes of each step, without outliers.
    fn persists(&self, losses: &[Loss], share: f64) -> bool {
        let (count, all) = (self.steps.len() as f64, losses.len() as f64);
        let is_long =
            count >= LONG_SHARE * all || count * self.step_ms >= LONG_MS || share >= SEVERE_SHARE;
        let is_over = self.steps.end < losses.len();
        let is_warm_up = self.steps.start == 0 && count < all / 2.0;
        let has_harmed =
            self.total_ms() >= MIN_PAST_MS.min(MIN_PAST_SHARE * all * mean_step(losses));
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
    mean(clip_outliers(&losses, Pattern::Steady).iter().map(|loss| loss.ms))
}

fn mean_step(losses: &[Loss]) -> f64 {
    mean(losses.iter().map(|loss| loss.step_ms))
}

fn clip_outliers(losses: &[Loss], pattern: Pattern) -> Vec<Loss> {
    let mut sorted: Vec<_> = losses.iter().map(|loss| loss.ms).collect();
    let cap = match sorted.len().checked_sub(MAX_OUTLIERS + 1) {
        Some(index) => *sorted.select_nth_unstable_by(index, f64::total_cmp).1,
        None => f64::MAX,
    };
    let cut = |(index, loss): (usize, &Loss)| {
        let local_cap =
            (pattern == Pattern::Steady).then(|| cap_for_spike(losses, index)).flatten();
        let ms = loss.ms.min(cap).min(local_cap.unwrap_or(cap));
        Loss { ms, step_ms: (loss.step_ms - (loss.ms - ms)).max(ms).max(f64::EPSILON) }
    };
    losses.iter().enumerate().map(cut).collect()
}

/// If the loss at `index` is far above nearly all around it, the largest of those.
fn cap_for_spike(losses: &[Loss], index: usize) -> Option<f64> {
    let start =
        index.saturating_sub(OUTLIER_WINDOW / 2).min(losses.len().checked_sub(OUTLIER_WINDOW)?);
    let window = losses[start..start + OUTLIER_WINDOW].iter().map(|loss| loss.ms);
    let is_large = |ms: &f64| *ms >= losses[index].ms / 2.0;
    let is_spike =
        losses[index].ms > 0.0 && window.clone().filter(is_large).nth(MAX_OUTLIERS).is_none();
    is_spike.then(|| window.filter(|ms| !is_large(ms)).fold(0.0, f64::max))
}

/// The [`heaviest`] range, or its heavier side if a long calm divides it into two episodes.
fn without_calm(scores: &[f64], pattern: Pattern) -> Option<Range<usize>> {
    let mut range = heaviest(scores.iter().copied())?;
    loop {
        let runs = scores[range.clone()].chunk_by(|one, next| (*one < 0.0) == (*next < 0.0));
        let mut end = range.start;
        let ranges = runs.map(|run| {
            end += run.len();
            end - run.len()..end
        });
        let mut calms = Vec::from_iter(ranges.filter(|run| scores[run.start] < 0.0));
        calms.sort_by_key(Range::len);
        let longest = calms.pop().unwrap_or_default();
        // Bursts have calms between them, so one must stand out from those.
        let usual = calms.last().filter(|_| pattern == Pattern::Bursty).map_or(0, Range::len);
        if longest.len() < MIN_CALM_STEPS.max(4 * usual)
            || pattern == Pattern::Bursty && range.len() - longest.len() < 2 * MIN_STEPS
        {
            return Some(range);
        }
        let sum = |side: &Range<usize>| scores[side.clone()].iter().sum::<f64>();
        let (before, after) = (range.start..longest.start, longest.end..range.end);
        range = if sum(&before) > sum(&after) { before } else { after };
    }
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
        Episode::find(&losses, &Search::new(0.1, pattern))
            .map(|episode| (episode.steps, episode.lost_ms.round()))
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
            assert_eq!(find(pattern, |step| when(step >= 90, 20.0)), None);
            assert_eq!(find(pattern, |_| 3.0), None);
        }
    }

    #[test]
    fn steps_that_have_just_doubled_are_an_episode() {
        for pattern in [Pattern::Steady, Pattern::Bursty] {
            assert_eq!(find(pattern, |step| when(step >= 92, 50.0)), Some((92..100, 50.0)));
        }
    }

    #[test]
    fn a_blip_hides_no_episode() {
        let lost = |step| when((20..26).contains(&step), 450.0) + when(step >= 78, 8.0);
        assert_eq!(find(Pattern::Steady, lost), Some((78..100, 8.0)));
    }

    #[test]
    fn an_hour_at_half_speed_in_a_day_is_an_episode() {
        let lost = |step| when((40_000..41_800).contains(&step), 1000.0);
        let losses =
            Vec::from_iter((0..84_600).map(lost).map(|ms| Loss { ms, step_ms: 1000.0 + ms }));
        let episode = Episode::find(&losses, &Search::new(0.1, Pattern::Steady)).unwrap();
        assert_eq!((episode.steps, episode.lost_ms), (40_000..41_800, 1000.0));
    }

    #[test]
    fn checkpoints_do_not_swell_a_steady_loss() {
        let lost = |step| 10.0 + when(step % 20 == 10, 9000.0);
        assert_eq!(find(Pattern::Steady, lost), Some((0..100, 10.0)));
    }
}
