//! `--ranks` and `--steps`.

use std::ops::{Range, RangeInclusive};

use systrace_recording::proto::Process;

pub const NO_MATCH: &str =
    "nothing matches --ranks and --steps. `systrace report` shows what there is";

#[derive(clap::Args, Debug, Default)]
pub struct Filter {
    /// Only these ranks and their workers, such as 0-3,8
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = ranks)]
    ranks: Vec<RangeInclusive<u32>>,
    /// Only these steps: 20:40 is 20 to 39. You can also write 20:, :40 or 20
    #[arg(long, value_name = "FROM:TO", value_parser = steps)]
    pub steps: Option<Range<u64>>,
}

impl Filter {
    pub fn is_set(&self) -> bool {
        !self.ranks.is_empty() || self.steps.is_some()
    }

    pub fn has_steps(&self) -> bool {
        self.steps.is_some()
    }

    pub fn has_process(&self, process: &Process) -> bool {
        let is_listed = |number| self.ranks.iter().any(|ranks| ranks.contains(&number));
        self.ranks.is_empty() || process.rank.as_ref().is_some_and(|rank| is_listed(rank.number))
    }

    pub fn has_step(&self, step: Option<u64>) -> bool {
        systrace_analysis::is_among(step, &self.steps)
    }

    pub fn with_all_steps(&self) -> Self {
        Self { ranks: self.ranks.clone(), steps: None }
    }
}

fn ranks(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse().and_then(|first| Ok(first..=last.trim().parse()?));
    range
        .ok()
        .filter(|range| !range.is_empty())
        .ok_or("write ranks like 3, 0-3 or 0-3,8, the lower first")
}

pub fn steps(text: &str) -> Result<Range<u64>, &'static str> {
    let bound = |text: &str, if_empty| {
        if text.trim().is_empty() { Some(if_empty) } else { text.trim().parse().ok() }
    };
    let range = match text.split_once(':') {
        Some((from, to)) => bound(from, 0).zip(bound(to, u64::MAX)).map(|(from, to)| from..to),
        None => text.trim().parse().ok().map(|step: u64| step..step.saturating_add(1)),
    };
    range
        .filter(|range| !range.is_empty())
        .ok_or("write steps like 20:40, which is 20 to 39, or 20:, :40 or 20")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_ranges_and_refuses_empty_ones() {
        assert_eq!([ranks("3"), ranks(" 0 - 3 ")], [Ok(3..=3), Ok(0..=3)]);
        assert_eq!(
            ["20:40", "20:", ":40", " 20"].map(steps),
            [20..40, 20..u64::MAX, 0..40, 20..21].map(Ok)
        );
        assert!(["", "3-1", "-1", "a"].into_iter().all(|text| ranks(text).is_err()));
        assert!(["", "5:5", "20-40", "1:2:3"].into_iter().all(|text| steps(text).is_err()));
    }
}
