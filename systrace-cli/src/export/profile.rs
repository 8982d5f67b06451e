//! Figures added up by stack, for the profile formats.

use std::collections::BTreeMap;

use foldhash::HashMap;
use systrace_analysis::labels;
use systrace_recording::{
    Frame,
    proto::{Process, process::Part},
};

use super::number;

#[derive(Clone, Copy, Default, PartialEq, clap::Args)]
pub struct ProfileOptions {
    /// For pprof and flamegraph: which time to add up
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub time: Time,
    /// For pprof and flamegraph: add up memory, in place of time
    #[arg(long, value_enum, value_name = "WHICH", conflicts_with = "time")]
    #[arg(num_args = 0..=1, default_missing_value = "live", ignore_case = true)]
    pub heap: Option<Bytes>,
    /// For pprof and flamegraph: add all ranks together
    #[arg(long)]
    merge_ranks: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Time {
    /// Running and blocked
    #[default]
    Wall,
    /// Running only
    Cpu,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Bytes {
    /// Those that were held at the end
    Live,
    /// Those that were held at each pool's peak
    Peak,
    /// All that were allocated
    Allocated,
}

#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub struct Key {
    /// Such as `rank 3`, or `ranks` if they are merged.
    pub process: String,
    pub rank: Option<u32>,
    /// What the process is divided by, such as `thread`, and which one this is.
    pub part: (&'static str, String),
    /// One more label, such as the `state`.
    pub detail: Option<(&'static str, String)>,
    /// Indexes into the profile's frames, counting from 1, innermost first.
    pub frames: Vec<u64>,
}

/// How a flame graph shows one of the values.
#[derive(Default)]
pub struct Drawing {
    pub title: &'static str,
    pub subtitle: String,
    /// What it counts in, and how many of the value's own unit that is.
    pub unit: (&'static str, u64),
}

#[derive(Default)]
pub struct Profile {
    /// The name and unit of each of a sample's values.
    pub types: Vec<(&'static str, &'static str)>,
    /// The index of the value to show first.
    pub shown: usize,
    pub drawing: Drawing,
    pub frames: Vec<Frame>,
    pub samples: BTreeMap<Key, Vec<u64>>,
    /// The time between two samples, or 0 for a profile of memory.
    pub period_ns: u64,
    /// Unix time.
    pub start_ns: u64,
    pub end_ns: u64,
    numbers: HashMap<Frame, u64>,
}

impl Profile {
    /// `gap` names what is missing of the stack. It takes a frame, so that it shows.
    pub fn number(&mut self, stack: Option<&[Frame]>, gap: Option<&str>) -> Vec<u64> {
        let gap = stack.map_or(Some("(no stack)"), |_| gap);
        let gap = gap.map(|name| Frame { function: Some(name.into()), ..Frame::default() });
        let frames = stack.unwrap_or_default().iter().chain(&gap);
        let Self { numbers, frames: known, .. } = self;
        frames.map(|it| number(numbers, it.clone(), |_| known.push(it.clone()))).collect()
    }

    pub fn add(&mut self, key: Key, values: &[u64]) {
        let totals = self.samples.entry(key).or_insert_with(|| vec![0; values.len()]);
        totals.iter_mut().zip(values).for_each(|(sum, &it)| *sum = sum.saturating_add(it));
    }
}

impl ProfileOptions {
    /// The [`Key::process`] and [`Key::rank`] of `process`.
    pub fn labels(&self, process: &Process) -> (String, Option<u32>) {
        match process.part() {
            _ if !self.merge_ranks => (labels::process(process), process.rank_number()),
            Part::Rank => ("ranks".into(), None),
            Part::Worker => ("workers".into(), None),
            Part::Other => (format!("process {}", process.name), None),
        }
    }
}
