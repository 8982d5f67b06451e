//! Whether an amount keeps growing, as a leak does and a warm-up does not.

use std::ops::Range;

use itertools::Itertools as _;

/// Growth must have lasted a quarter of the recording, or this long.
pub const LONG_NS: u64 = 600_000_000_000;
pub const MIN_SPAN_NS: u64 = 2_000_000_000;
/// The time is cut into this many blocks, and the minimum of each must exceed the one before.
const BLOCKS: u64 = 4;

/// A time, and the amount from then on.
pub type Point = (u64, u64);

/// Steady growth up to the end of some times.
#[derive(Clone, Copy)]
pub struct Trend {
    pub since_ns: u64,
    pub span_ns: u64,
    /// How much it has grown in all, and how fast.
    pub growth: f64,
    pub per_second: f64,
}

impl Trend {
    /// The longest trend of `points` in `times` that lasts at least `shortest_ns` and `is_enough`.
    pub fn of(
        points: &[Point],
        times: Range<u64>,
        shortest_ns: u64,
        is_enough: impl Fn(&Self) -> bool,
    ) -> Option<Self> {
        let points = &points[..points.partition_point(|point| point.0 <= times.end)];
        let whole_ns = times.end.checked_sub(times.start).filter(|_| !points.is_empty())?;
        // The first quarter is warm-up, and growth may have begun at any time after that.
        let spans = std::iter::successors(Some(whole_ns / 4 * 3), |ns| Some(ns / 3 * 2));
        let shortest_ns = (whole_ns / 4).clamp(MIN_SPAN_NS, LONG_NS).max(shortest_ns);
        let spans = spans.take_while(|&ns| ns >= shortest_ns);
        spans.filter_map(|ns| Self::throughout(points, times.end - ns..times.end)).find(is_enough)
    }

    fn throughout(points: &[Point], times: Range<u64>) -> Option<Self> {
        let span_ns = times.end - times.start;
        let standing_at = |ns: u64| points.partition_point(|it| it.0 <= ns).saturating_sub(1);
        let edge = |block: u64| standing_at(times.start + span_ns / BLOCKS * block);
        let low = |block| points[edge(block)..=edge(block + 1)].iter().min_by_key(|it| it.1);
        let lows: Vec<_> = (0..BLOCKS).map(low).collect::<Option<_>>()?;
        let rise = |from: &Point, to: &Point| to.1 as f64 - from.1 as f64;
        let slope = |from: &Point, to: &Point| {
            rise(from, to) / (to.0.saturating_sub(from.0).max(1) as f64 / 1e9)
        };
        let (first, latest, inside) = (lows[0], lows[lows.len() - 1], &points[edge(0)..]);
        let (floor, last) = (rise(first, latest), inside.last()?);
        let falls = inside.windows(2).map(|pair| pair[0].1.saturating_sub(pair[1].1));
        let is_even = lows.windows(2).all(|it| slope(it[0], it[1]) >= slope(first, latest) / 2.0);
        let goes_on = rise(latest, last) >= floor / (4 * BLOCKS) as f64;
        let is_clear = floor > 0.0 && floor >= 3.0 * falls.max().unwrap_or(0) as f64;
        let (growth, per_second) = (rise(first, last), slope(lows[1], latest));
        (is_even && goes_on && is_clear && !has_settled(inside, growth, &times)).then_some(Self {
            since_ns: times.start,
            span_ns,
            growth,
            per_second,
        })
    }
}

/// Whether the last sixteenth of the `growth` has taken far longer than its share of the `times`.
fn has_settled(points: &[Point], growth: f64, times: &Range<u64>) -> bool {
    let nearly_all = points[points.len() - 1].1 as f64 - growth / 16.0;
    let reached = points.iter().rev().take_while(|point| point.1 as f64 >= nearly_all).last();
    let gaps = points.windows(2).map(|pair| pair[1].0 - pair[0].0).sorted().collect_vec();
    let patience_ns = (times.end - times.start) / 8 + 2 * gaps.get(gaps.len() / 2).unwrap_or(&0);
    reached.is_some_and(|point| times.end - point.0 > patience_ns)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// The rate of an amount that is read twice a second for 100 s.
    fn rate(amount: impl Fn(u64) -> u64) -> Option<f64> {
        let points = Vec::from_iter((0..200).map(|half| (half * SECOND / 2, amount(half))));
        Trend::of(&points, 0..100 * SECOND, 0, |_| true).map(|it| it.per_second.round())
    }

    #[test]
    fn growth_that_has_just_settled_is_no_trend() {
        assert_eq!(rate(|half| 500 * half), Some(1000.0));
        assert_eq!(rate(|half| 500 * half.min(180)), None);
        assert_eq!(rate(|_| 500), None);
    }
}
