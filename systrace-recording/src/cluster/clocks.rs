//! Telling how far one node's clock is from another's, and which of their steps are the same.
//!
//! Ranks leave a collective together. The time from one step's last collective to the next varies,
//! and all ranks see the same variations, so those pair the steps whatever the clocks say.

use schemars::JsonSchema;
use serde::Serialize;

use crate::ledger::Anchor;

/// Clocks that are further apart are not looked for.
pub const MAX_SKEW_NS: u64 = 900_000_000_000;
/// The number of steps that are compared for each possible pairing.
const COMPARED: usize = 64;
/// The best pairing must also hold for this many steps, if there are as many.
const CONFIRMED: usize = 1024;
/// How many standard deviations from chance a likeness must be. That takes about 16 steps.
const CERTAIN: f64 = 5.0;
/// Periodic steps pair in several ways. Among pairings within this factor, the clocks decide.
const AS_GOOD: f64 = 1.5;
/// NTP corrects no more than this, so a larger drift means that the job has changed.
const MAX_DRIFT: f64 = 500e-6;

/// What a node's times and steps were lined up by.
#[derive(Clone, Copy, Debug, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    /// The other nodes are lined up with this one.
    Reference,
    /// The variations of its collectives.
    Collectives,
    /// The variations of its steps, as no collective was seen to end. That is good to about a step.
    Steps,
    /// Its wall clock was trusted to half a step, as its steps were too few or too regular.
    WallClock,
    /// It has no whole step.
    Nothing,
}

/// What to add to a node's Unix times.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Correction {
    /// The offset at `at_ns`.
    pub offset_ns: i64,
    /// A time on the node's own clock.
    pub at_ns: u64,
    /// How much the offset grows with each nanosecond after `at_ns`.
    pub drift: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Fit {
    pub basis: Basis,
    pub correction: Correction,
    /// What to add to its step numbers.
    pub shift: i64,
    /// How far from the reference's its collectives then end, as a median.
    pub spread_ns: Option<u64>,
}

impl Correction {
    /// The time on the common clock.
    pub fn apply(&self, own_ns: u64) -> u64 {
        let drifted_ns = own_ns.wrapping_sub(self.at_ns).cast_signed() as f64 * self.drift;
        own_ns.wrapping_add_signed(self.offset_ns.wrapping_add(drifted_ns as i64))
    }

    /// The inverse of [`Self::apply`].
    pub fn undo(&self, common_ns: u64) -> u64 {
        let closer =
            |guess_ns: u64| guess_ns.wrapping_add(common_ns.wrapping_sub(self.apply(guess_ns)));
        closer(closer(closer(common_ns)))
    }
}

impl Fit {
    pub fn unchanged(basis: Basis) -> Self {
        Self { basis, correction: Correction::default(), shift: 0, spread_ns: None }
    }

    /// Both arguments are in order.
    pub fn of(reference: &[Anchor], own: &[Anchor]) -> Option<Self> {
        let by_clocks = pair_by_clocks(reference, own);
        let wander = |pair| wander_ns(reference, own, pair);
        // Among thousands of pairings, a fault that comes every few steps can make a wrong one alike.
        let alike = pair_by_variations(reference, own)
            .filter(|&pair| by_clocks.is_none_or(|other| wander(pair) <= AS_GOOD * wander(other)));
        let (theirs, ours) = alike.or(by_clocks)?;
        let shift = reference[theirs].step - own[ours].step;
        let is_coupled = reference[theirs].is_synchronised && own[ours].is_synchronised;

        // Numbers after a loss are estimates.
        let begin = own[..=ours].iter().rposition(|row| row.after_loss).unwrap_or(0);
        let stretch = own[begin..].chunk_by(|_, next| !next.after_loss).next()?;
        let gap = |row: &Anchor| {
            let number = row.step + shift;
            let partner = &reference[reference.binary_search_by_key(&number, |it| it.step).ok()?];
            (partner.is_synchronised == row.is_synchronised)
                .then(|| (row.time_ns, between(row, partner)))
        };
        let gaps = Vec::from_iter(stretch.iter().filter_map(gap));
        let mut correction = through(&gaps)?;
        if !is_coupled {
            // Steps end at different times on different ranks, and that must not be hidden.
            let is_off = correction.offset_ns.unsigned_abs() > own[ours].length_ns as u64;
            correction = Correction {
                offset_ns: correction.offset_ns * i64::from(is_off),
                ..<_>::default()
            };
        }
        let basis = match (alike, is_coupled) {
            (None, _) => Basis::WallClock,
            (_, true) => Basis::Collectives,
            (_, false) => Basis::Steps,
        };
        let spread_ns = is_coupled.then(|| spread(&gaps, correction)).flatten();
        Some(Self { basis, correction, shift, spread_ns })
    }
}

fn between(earlier: &Anchor, later: &Anchor) -> i64 {
    later.time_ns.wrapping_sub(earlier.time_ns).cast_signed()
}

/// How far the gap between paired steps strays from its median, on average. With the right pairing,
/// a long step moves both sides alike.
fn wander_ns(reference: &[Anchor], own: &[Anchor], (theirs, ours): (usize, usize)) -> f64 {
    let before = theirs.min(ours).min(CONFIRMED / 2);
    let pairs = own[ours - before..].iter().zip(&reference[theirs - before..]).take(CONFIRMED);
    let gaps = Vec::from_iter(pairs.map(|(row, partner)| between(row, partner)));
    let usual_ns = median(gaps.iter().copied()).unwrap_or(0);
    gaps.iter().map(|ns| ns.abs_diff(usual_ns) as f64).sum::<f64>() / gaps.len() as f64
}

/// The positions of one step in both.
fn pair_by_variations(reference: &[Anchor], own: &[Anchor]) -> Option<(usize, usize)> {
    let intervals =
        |rows: &[Anchor]| Vec::from_iter(rows.windows(2).map(|it| between(&it[0], &it[1]) as f32));
    let (theirs, ours) = (intervals(reference), intervals(own));
    let starts = (0..theirs.len()).map(|it| (it, 0)).chain((1..ours.len()).map(|it| (0, it)));
    let likeness = |(their_start, our_start): (usize, usize)| {
        let overlap = (theirs.len() - their_start).min(ours.len() - our_start);
        let (count, skipped) = (overlap.min(COMPARED), overlap.saturating_sub(COMPARED) / 2);
        let middle = (their_start + skipped + count / 2, our_start + skipped + count / 2);
        let skew_ns = between(own.get(middle.1)?, reference.get(middle.0)?).unsigned_abs();
        (skew_ns <= MAX_SKEW_NS).then_some(())?;
        let (theirs, ours) =
            (&theirs[their_start + skipped..][..count], &ours[our_start + skipped..][..count]);
        Some((mismatch(theirs, ours)?, skew_ns, middle))
    };
    // A fault that comes every few steps makes a short run alike in many pairings.
    let holds_widely = |&(.., (their_middle, our_middle)): &(f64, u64, (usize, usize))| {
        let before = their_middle.min(our_middle).min(CONFIRMED / 2);
        let (theirs, ours) = (&theirs[their_middle - before..], &ours[our_middle - before..]);
        let count = theirs.len().min(ours.len()).min(CONFIRMED);
        mismatch(&theirs[..count], &ours[..count]).is_some()
    };
    let likely = Vec::from_iter(starts.filter_map(likeness));
    let least = likely.iter().map(|(mismatch, ..)| *mismatch).min_by(f64::total_cmp)?;
    let best = likely.into_iter().filter(|(mismatch, ..)| *mismatch <= AS_GOOD * least);
    best.min_by_key(|(_, skew_ns, _)| *skew_ns).filter(holds_widely).map(|(.., middle)| middle)
}

/// How unlike two runs of intervals are. `None` unless ours are nearer to their partners than to
/// those partners' neighbours, which by chance is so one time in three.
fn mismatch(theirs: &[f32], ours: &[f32]) -> Option<f64> {
    let (partners, afters, ours) = (theirs.get(1..)?, theirs.get(2..)?, ours.get(1..)?);
    let fours = || theirs.iter().zip(partners).zip(afters).zip(ours);
    // This avoids branches, as there are thousands of pairings for each node.
    let wins: u32 = fours()
        .map(|(((before, partner), after), own)| {
            let distance = (partner - own).abs();
            u32::from((distance < (before - own).abs()) & (distance < (after - own).abs()))
        })
        .sum();
    let count = fours().len() as f64;
    (count > 0.0 && f64::from(wins) - count / 3.0 >= CERTAIN * (count * 2.0 / 9.0).sqrt())
        .then_some(())?;
    median(fours().map(|(((_, partner), _), own)| (partner - own).abs() as i64)).map(|ns| ns as f64)
}

fn pair_by_clocks(reference: &[Anchor], own: &[Anchor]) -> Option<(usize, usize)> {
    let pairs = Vec::from_iter((0..own.len()).filter_map(|ours| {
        let theirs = own[ours].partner(reference)?;
        let shift = reference[theirs].step - own[ours].step;
        Some((shift, theirs, ours))
    }));
    let usual = median(pairs.iter().map(|(shift, ..)| *shift))?;
    pairs.into_iter().find(|(shift, ..)| *shift == usual).map(|(_, theirs, ours)| (theirs, ours))
}

/// A line through `gaps`, each of which is a time and what to add to it. It slopes only if the
/// medians of their thirds do so evenly, and by more than the noise.
fn through(gaps: &[(u64, i64)]) -> Option<Correction> {
    let centre = |gaps: &[(u64, i64)]| {
        let offset_ns = median(gaps.iter().map(|(_, gap_ns)| *gap_ns))?;
        Some(Correction { at_ns: gaps[gaps.len() / 2].0, offset_ns, drift: 0.0 })
    };
    let sloping = || {
        let third = gaps.len() / 3;
        let (first, last) = (centre(&gaps[..third])?, centre(&gaps[gaps.len() - third..])?);
        let (middle, rise_ns) =
            (centre(&gaps[third..2 * third])?, last.offset_ns - first.offset_ns);
        let line = Correction {
            drift: rise_ns as f64 / last.at_ns.checked_sub(first.at_ns)? as f64,
            ..first
        };
        let bend_ns = line.apply(middle.at_ns).abs_diff(middle.apply(middle.at_ns));
        let noise_ns = bend_ns.max(spread(gaps, line)?);
        (line.drift.abs() <= MAX_DRIFT && rise_ns.unsigned_abs() > 4 * noise_ns).then_some(line)
    };
    sloping().or_else(|| centre(gaps))
}

fn spread(gaps: &[(u64, i64)], correction: Correction) -> Option<u64> {
    median(
        gaps.iter()
            .map(|&(ns, gap_ns)| correction.apply(ns).abs_diff(ns.wrapping_add_signed(gap_ns))),
    )
}

pub fn median<T: Copy + Ord>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut values = Vec::from_iter(values);
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::proto::LedgerRow;

    const EPOCH_NS: i64 = 1_800_000_000_000_000_000;

    /// The steps from `first` on, as a node with that clock has them.
    fn rows(lengths_ns: &[i64], first: usize, clock: impl Fn(i64) -> i64) -> Vec<Anchor> {
        let mut now_ns = 0;
        let mut row = |(index, length_ns): (usize, &i64)| {
            now_ns += length_ns;
            let [start_ns, end_ns] =
                [now_ns - length_ns, now_ns].map(|it| (EPOCH_NS + clock(it)) as u64);
            let (step, synchronised_ns) = (Some(index.checked_sub(first)? as u64), Some(end_ns));
            Anchor::of(&LedgerRow { start_ns, end_ns, step, synchronised_ns, ..<_>::default() })
        };
        lengths_ns.iter().enumerate().filter_map(&mut row).collect()
    }

    #[test]
    fn steps_that_never_vary_are_paired_by_the_clocks_and_said_to_be() {
        let lengths_ns = [50_000_000; 100];
        let fit =
            Fit::of(&rows(&lengths_ns, 0, |it| it), &rows(&lengths_ns, 7, |it| it + 3_000_000));
        let Fit { basis, shift, correction, .. } = fit.unwrap();
        assert_eq!((basis, shift, correction.offset_ns), (Basis::WallClock, 7, -3_000_000));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn any_offset_and_drift_is_found(
            lengths_ns in prop::collection::vec(950_000_000..1_050_000_000_i64, 150..300),
            first in 0..60_usize,
            skew_ns in -600_000_000_000..600_000_000_000_i64,
            ppm in -200..200_i64,
        ) {
            let jitter_ns = |ns: i64| ns % 100_003;
            let reference = rows(&lengths_ns, 0, |it| it);
            let own = rows(&lengths_ns, first, |it| it + skew_ns + it / 1_000_000 * ppm + jitter_ns(it));
            let fit = Fit::of(&reference, &own).unwrap();
            prop_assert_eq!((fit.basis, fit.shift), (Basis::Collectives, first as i64));
            for (theirs, ours) in reference[first..].iter().zip(&own) {
                let common_ns = fit.correction.apply(ours.time_ns);
                prop_assert!(common_ns.abs_diff(theirs.time_ns) < 300_000);
                prop_assert!(fit.correction.undo(common_ns).abs_diff(ours.time_ns) < 10);
            }
        }

        #[test]
        fn steps_of_another_time_are_not_paired(
            lengths_ns in prop::collection::vec(45_000_000..55_000_000_i64, 400),
        ) {
            let (earlier, later) = (rows(&lengths_ns[..200], 0, |it| it), rows(&lengths_ns, 210, |it| it));
            prop_assert!(Fit::of(&earlier, &later).is_none());
        }
    }
}
