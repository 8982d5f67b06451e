//! A sequence that takes next to no memory while its values repeat.

/// Values by position, which are stored as runs if that is much smaller.
#[derive(Clone, Debug)]
pub struct Series<T>(Stored<T>);

#[derive(Clone, Debug)]
enum Stored<T> {
    Each(Vec<T>),
    /// Each value, with the position after the last one that has it.
    Runs(Vec<(usize, T)>),
}

/// Finding a position among runs takes a search, which is worth it only if they are this long.
const MIN_MEAN_RUN: usize = 16;

impl<T: Copy + PartialEq> Series<T> {
    /// One without values.
    pub const EMPTY: Self = Self(Stored::Each(Vec::new()));

    /// The value at `position`. Panics past the end.
    #[inline]
    pub fn at(&self, position: usize) -> T {
        match &self.0 {
            Stored::Each(values) => values[position],
            Stored::Runs(runs) => runs[runs.partition_point(|&(end, _)| end <= position)].1,
        }
    }

    /// Whether all its values are `value`.
    pub fn is_all(&self, value: T) -> bool {
        match &self.0 {
            Stored::Each(values) => values.iter().all(|&it| it == value),
            Stored::Runs(runs) => runs.iter().all(|&(_, it)| it == value),
        }
    }
}

impl<T: Copy + PartialEq> FromIterator<T> for Series<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let values = Vec::from_iter(values);
        let count = values.chunk_by(T::eq).count();
        if count * MIN_MEAN_RUN > values.len() {
            return Self(Stored::Each(values));
        }
        let (mut runs, mut end) = (Vec::with_capacity(count), 0);
        for run in values.chunk_by(T::eq) {
            end += run.len();
            runs.push((end, run[0]));
        }
        Self(Stored::Runs(runs))
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat_n;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_values_read_back(runs in prop::collection::vec((0..3_u8, 1..30_usize), 0..12)) {
            let values = Vec::from_iter(runs.into_iter().flat_map(|(it, count)| repeat_n(it, count)));
            let series = Series::from_iter(values.iter().copied());
            prop_assert_eq!(&Vec::from_iter((0..values.len()).map(|it| series.at(it))), &values);
            prop_assert_eq!(series.is_all(0), values.iter().all(|&it| it == 0));
        }
    }

    #[test]
    fn a_rare_value_takes_only_its_own_room() {
        let series = Series::from_iter((0..1000).map(|position| position == 400));
        assert!(
            matches!(series.0, Stored::Runs(runs) if runs == [(400, false), (401, true), (1000, false)])
        );
    }
}
