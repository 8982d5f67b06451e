//! Sets of times.

use std::ops::Range;

use derive_more::{Deref, IntoIterator};

/// Ranges that are in order, and do not overlap.
#[derive(Clone, Debug, Default, Deref, IntoIterator, PartialEq)]
pub struct Intervals(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Intervals {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut all = Vec::from_iter(ranges.into_iter().filter(|it| !it.is_empty()));
        all.sort_unstable_by_key(|range| range.start);
        all.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            earlier.end = if touches { earlier.end.max(later.end) } else { earlier.end };
            touches
        });
        Self(all)
    }
}

impl Intervals {
    pub fn has(&self, time_ns: u64) -> bool {
        self.within(time_ns..time_ns.saturating_add(1)).next().is_some()
    }

    pub fn ns(&self) -> u64 {
        self.ns_in(0..u64::MAX)
    }

    pub fn ns_in(&self, times: Range<u64>) -> u64 {
        self.within(times).map(|it| it.end - it.start).sum()
    }

    /// Its parts that lie in `times`.
    pub fn within(&self, times: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let later = &self[self.partition_point(|range| range.end <= times.start)..];
        let cut = later.iter().map(move |it| it.start.max(times.start)..it.end.min(times.end));
        cut.take_while(|it| !it.is_empty())
    }

    pub fn and(&self, other: &Self) -> Self {
        self.iter().flat_map(|times| other.within(times.clone())).collect()
    }

    pub fn without(&self, other: &Self) -> Self {
        let starts = [0].into_iter().chain(other.iter().map(|it| it.end));
        let ends = other.iter().map(|it| it.start).chain([u64::MAX]);
        self.and(&starts.zip(ends).map(|(start, end)| start..end).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn they_behave_as_sets_of_moments(both in [vec((0..30_u64, 0..30_u64), 0..6), vec((0..30_u64, 0..30_u64), 0..6)]) {
            let has = |side: usize, ns| both[side].iter().any(|&(start, end)| (start..end).contains(&ns));
            let [one, other] = both.each_ref().map(|it| Intervals::from_iter(it.iter().map(|&(start, end)| start..end)));
            for ns in 0..31 {
                prop_assert_eq!(one.and(&other).has(ns), has(0, ns) && has(1, ns));
                prop_assert_eq!(one.without(&other).has(ns), has(0, ns) && !has(1, ns));
            }
            prop_assert_eq!(one.ns(), (0..31).filter(|&ns| has(0, ns)).count() as u64);
        }
    }
}
