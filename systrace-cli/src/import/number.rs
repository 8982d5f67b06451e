//! Numbers as traces have them: bare or in quotes, and with more digits than an `f64` holds.

use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::value::RawValue;

/// A whole number.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct Integer(pub u64);

/// Nanoseconds, from a number of microseconds.
#[derive(Clone, Copy, Debug)]
pub struct Micros(pub u64);

/// What is a whole number in some events, and anything else in others.
#[derive(Clone, Copy, Debug, Default)]
pub struct MaybeInteger(pub Option<u64>);

impl MaybeInteger {
    pub fn small(self) -> Option<u32> {
        self.0?.try_into().ok()
    }
}

/// A decimal number times ten to the power of `scale`, to the nearest whole one.
pub fn scaled(text: &str, scale: i32) -> Option<u64> {
    // Most are plain, and what follows is several times slower.
    if let (0, Some(b'0'..=b'9'), Ok(plain)) = (scale, text.bytes().next(), text.parse()) {
        return Some(plain);
    }
    let text = text.trim();
    let (digits, exponent) = match text.split_once(['e', 'E']) {
        Some((digits, exponent)) => (digits, exponent.parse::<i16>().ok()?),
        None => (text, 0),
    };
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    // Further digits cannot matter, and would not fit.
    let kept = fraction.get(..fraction.len().min(18))?;
    (!whole.is_empty() && fraction.bytes().all(|byte| byte.is_ascii_digit())).then_some(())?;
    let append = |sum: u128, byte: u8| {
        sum.checked_mul(10)?.checked_add(char::from(byte).to_digit(10)?.into())
    };
    let number = whole.bytes().chain(kept.bytes()).try_fold(0, append)?;
    let power = scale + i32::from(exponent) - kept.len() as i32;
    let result = match (10_u128.checked_pow(power.unsigned_abs()), power < 0) {
        (None, true) => 0,
        (factor, true) => number.checked_add(factor? / 2)? / factor?,
        (factor, false) => number.checked_mul(factor?)?,
    };
    result.try_into().ok()
}

fn raw<'de, D: Deserializer<'de>>(input: D) -> Result<&'de str, D::Error> {
    Ok(<&RawValue>::deserialize(input)?.get().trim_matches('"'))
}

fn strict<'de, D: Deserializer<'de>>(input: D, scale: i32) -> Result<u64, D::Error> {
    let text = raw(input)?;
    let shown = || String::from_iter(text.chars().take(40));
    scaled(text, scale).ok_or_else(|| {
        D::Error::custom(format!("`{}` is not a number, or is out of range", shown()))
    })
}

impl<'de> Deserialize<'de> for Integer {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        strict(input, 0).map(Self)
    }
}

impl<'de> Deserialize<'de> for Micros {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        strict(input, 3).map(Self)
    }
}

impl<'de> Deserialize<'de> for MaybeInteger {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Self(scaled(raw(input)?, 0)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn rounds_to_the_nanosecond_and_refuses_what_is_no_time() {
        let good =
            ["1704161511420306.491", "188.14802169799805", "0.0005", "1.5e3", " 7\t", "1e-99"];
        assert_eq!(
            good.map(|it| scaled(it, 3)),
            [1704161511420306491, 188148, 1, 1500000, 7000, 0].map(Some)
        );
        assert_eq!(
            ["", "-1", "fast", "1e99", "NaN", ".5", "1.é", "1e"].map(|it| scaled(it, 3)),
            [None; 8]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_nanoseconds_survive(ns: u64) {
            prop_assert_eq!(scaled(&format!("{}.{:03}", ns / 1000, ns % 1000), 3), Some(ns));
        }
    }
}
