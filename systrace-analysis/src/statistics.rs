//! Averages, each of which is 0 for no values, and a test of shares.

/// The median absolute deviation of a normal distribution, times this, is its standard deviation.
const MAD_TO_DEVIATION: f64 = 1.4826;
const TAPERED_VALUES: usize = 8;

pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let add = |(sum, count), value| (sum + value, count + 1.0);
    let (sum, count) = values.into_iter().fold((0.0, 0.0), add);
    if count > 0.0 { sum / count } else { 0.0 }
}

/// Of two in the middle it takes the lower, so that two slow ranks of four do not excuse each other.
pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    let Some(last) = values.len().checked_sub(1) else { return 0.0 };
    *values.select_nth_unstable_by(last / 2, f64::total_cmp).1
}

/// A standard deviation that a few outliers do not change.
pub fn spread(values: &[f64]) -> f64 {
    let middle = median(values.iter().copied());
    MAD_TO_DEVIATION * median(values.iter().map(|value| (value - middle).abs()))
}

/// A mean in which the first and last values count for less. So it hardly depends on where exactly an
/// episode is cut, or on how far a host had run ahead there.
pub fn tapered_mean(values: &[f64]) -> f64 {
    let weight = |index: usize| (index + 1).min(values.len() - index).min(TAPERED_VALUES) as f64;
    let weighted = values.iter().enumerate().map(|(index, value)| weight(index) * value);
    weighted.sum::<f64>() / (0..values.len()).map(weight).sum::<f64>().max(1.0)
}

/// At most `count` of `all`, evenly spaced.
pub fn sample<T: Copy>(all: &[T], count: usize) -> impl Iterator<Item = T> + Clone {
    let count = count.min(all.len());
    (0..count).map(move |index| all[index * all.len() / count])
}

/// How far apart two shares are, by the G-test, which holds for small counts too.
pub fn standard_errors(one: (f64, f64), other: (f64, f64)) -> f64 {
    let pooled = share((one.0 + other.0, one.1 + other.1));
    let term =
        |count: f64, expected: f64| if count > 0.0 { count * (count / expected).ln() } else { 0.0 };
    let terms = |(count, all): (f64, f64)| {
        term(count, pooled * all) + term(all - count, (1.0 - pooled) * all)
    };
    (2.0 * (terms(one) + terms(other))).max(0.0).sqrt()
}

/// Takes a count, and the total that it is part of.
pub fn share((count, all): (f64, f64)) -> f64 {
    count / all.max(1.0)
}
