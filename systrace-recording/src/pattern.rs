//! Names with wildcards, and frames that are described by them.

use std::{fmt, str::FromStr, sync::Arc};

use serde::Deserialize;

use crate::Frame;

/// A name, in which each `*` stands for any text.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd)]
pub struct Pattern(String);

impl Pattern {
    /// Any text is a pattern.
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    /// This runs for each of a million symbols, so it gives up at the first byte if it can.
    pub fn matches(&self, name: &[u8]) -> bool {
        let pattern = self.0.as_bytes();
        let same = pattern.iter().zip(name).take_while(|&(a, b)| a == b && *a != b'*').count();
        let (pattern, mut rest) = (&pattern[same..], &name[same..]);
        let Some(pattern) = pattern.strip_prefix(b"*") else {
            return pattern.is_empty() && rest.is_empty();
        };
        let mut parts = pattern.split(|&byte| byte == b'*');
        let last = parts.next_back().unwrap_or_default();
        for part in parts.filter(|part| !part.is_empty()) {
            let Some(at) = memchr::memmem::find(rest, part) else { return false };
            rest = &rest[at + part.len()..];
        }
        rest.ends_with(last)
    }

    /// Whether one of `patterns` matches.
    pub fn any(patterns: &[Self], name: &[u8]) -> bool {
        patterns.iter().any(|pattern| pattern.matches(name))
    }
}

/// A field that is left out matches anything.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FramePattern {
    function: Option<Pattern>,
    file: Option<Pattern>,
    module: Option<Pattern>,
    /// The module of the frame that called it.
    caller_module: Option<Pattern>,
}

impl FramePattern {
    /// Whether it describes `frame`, whatever called that.
    pub fn matches(&self, frame: &Frame) -> bool {
        fits(&self.function, frame.function.as_ref())
            && fits(&self.file, frame.file.as_ref())
            && fits(&self.module, frame.module.as_ref())
    }

    /// Whether it allows a call from `module`.
    pub fn allows_caller(&self, module: Option<&Arc<str>>) -> bool {
        fits(&self.caller_module, module)
    }
}

fn fits(pattern: &Option<Pattern>, text: Option<&Arc<str>>) -> bool {
    pattern.as_ref().is_none_or(|pattern| text.is_some_and(|text| pattern.matches(text.as_bytes())))
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "_*".contains(letter);
        Some(text.trim())
            .filter(|text| !text.is_empty() && text.chars().all(is_allowed))
            .map(|text| Self(text.into()))
            .ok_or("write a function's name, with * for any text, such as hipEvent*")
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn by_definition(pattern: &[u8], name: &[u8]) -> bool {
        match pattern.split_first() {
            None => name.is_empty(),
            Some((b'*', rest)) => (0..=name.len()).any(|skip| by_definition(rest, &name[skip..])),
            Some((letter, rest)) => name.first() == Some(letter) && by_definition(rest, &name[1..]),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4096, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_star_stands_for_any_text(pattern in "[ab*]{0,6}", name in "[ab*]{0,6}") {
            let expected = by_definition(pattern.as_bytes(), name.as_bytes());
            prop_assert_eq!(Pattern(pattern).matches(name.as_bytes()), expected);
        }
    }
}
