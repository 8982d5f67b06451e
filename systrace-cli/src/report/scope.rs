//! `--since`, `--steps` and `--compare`: the part of a recording that a report is about.

use std::{
    ops::Range,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Result, ensure};
use systrace_analysis::{Parallelism, Scope};
use systrace_control::parse_duration;
use systrace_recording::{NodeRecording, Recording};

use crate::filter;

#[derive(Clone, Copy)]
enum Since {
    BeforeTheEnd(Duration),
    Unix(Duration),
}

#[derive(clap::Args)]
pub struct ScopeOptions {
    /// Only the last so long of the recording, such as 10m, or from a UTC time such as
    /// 2026-01-31T03:00:00
    #[arg(long, value_name = "WHEN", value_parser = since)]
    since: Option<Since>,
    /// Only these steps: 20:40 is 20 to 39. You can also write 20:, :40 or 20
    #[arg(long, value_name = "FROM:TO", value_parser = filter::steps)]
    steps: Option<Range<u64>>,
    /// Say why this step took as long as it did, and at which lines
    #[arg(long, value_name = "N", conflicts_with_all = ["since", "steps", "compare", "check"])]
    step: Option<u32>,
    /// Judge the second range of steps against the first, such as 0:30 30:70
    #[arg(long, num_args = 2, value_names = ["BEFORE", "AFTER"], value_parser = filter::steps)]
    #[arg(conflicts_with_all = ["since", "steps"], action = clap::ArgAction::Set)]
    compare: Vec<Range<u64>>,
    /// The job's parallel groups, such as tp=8,pp=4. For another order than tp, dp, pp, give all three, the innermost first
    #[arg(long, value_name = "SIZES")]
    parallel: Option<Parallelism>,
}

impl ScopeOptions {
    /// Also drops the recordings that ended before `--since`.
    pub fn apply(self, recording: &mut Recording) -> Result<Scope> {
        let end_ns = |node: &NodeRecording| node.unix_ns(node.end_ns);
        let ns = |duration: Duration| u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX);
        let since_ns = match self.since {
            None => 0,
            Some(Since::Unix(time)) => ns(time),
            Some(Since::BeforeTheEnd(length)) => {
                recording.nodes.iter().map(end_ns).max().unwrap_or(0).saturating_sub(ns(length))
            }
        };
        recording.retain(|node| self.since.is_none() || end_ns(node) > since_ns);
        ensure!(
            !recording.nodes.is_empty(),
            "nothing was recorded after --since. Give an earlier time, in UTC"
        );

        let single = self.step.map(|step| step.into()..u64::from(step) + 1);
        let mut compared = self.compare.into_iter();
        let (baseline, steps) = (compared.next(), compared.next().or(self.steps).or(single));
        for range in [&baseline, &steps].into_iter().flatten() {
            let has_one = |node: &NodeRecording| {
                let node = node.loaded();
                let mut whole = node.ledgers.values().flatten().filter(|row| row.is_whole_step());
                whole.any(|row| row.step.is_some_and(|step| range.contains(&step)))
            };
            ensure!(
                recording.nodes.iter().any(has_one),
                "there is no whole step in {}. `systrace report` alone shows how many there are",
                written(range)
            );
        }
        Ok(Scope { is_dump: false, since_ns, steps, baseline, parallelism: self.parallel })
    }
}

/// As `--steps` takes it.
pub fn written(steps: &Range<u64>) -> String {
    let end = if steps.end == u64::MAX { String::new() } else { steps.end.to_string() };
    format!("{}:{end}", steps.start)
}

fn since(text: &str) -> Result<Since, &'static str> {
    let time = humantime::parse_rfc3339_weak(&text.trim().to_uppercase()).ok();
    let time = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).map(Since::Unix);
    time.or_else(|| parse_duration(text).map(Since::BeforeTheEnd))
        .ok_or("write a length like 10m or 2h, or a UTC time like 2026-01-31T03:00:00")
}
