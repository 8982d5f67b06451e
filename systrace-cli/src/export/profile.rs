//! Samples added up by stack, for the profile formats.

use std::{collections::HashMap, io};

use anyhow::{Result, ensure};
use systrace_timeline::{
    Event, Frame, Recording,
    proto::{Process, process::Part},
};

use super::number;
use crate::{
    feed::{Place, Sink, feed},
    filter::Filter,
    labels,
};

#[derive(Clone, Copy, Default, PartialEq, clap::Args)]
pub struct ProfileOptions {
    /// For pprof and flamegraph: which time to add up
    #[arg(long, value_enum, default_value_t)]
    pub time: Time,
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

#[derive(Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Key {
    /// Such as `rank 3`, or `ranks` if they are merged.
    pub process: String,
    pub rank: Option<u32>,
    pub thread: String,
    pub is_blocked: bool,
    /// Indexes into the profile's frames, counting from 1, innermost first.
    pub frames: Vec<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Total {
    pub count: u64,
    pub ns: u64,
}

#[derive(Default)]
pub struct Profile {
    pub time: Time,
    pub frames: Vec<Frame>,
    pub samples: Vec<(Key, Total)>,
    pub period_ns: u64,
    /// Unix time.
    pub start_ns: u64,
    pub end_ns: u64,
}

struct Adder {
    merge_ranks: bool,
    profile: Profile,
    frames: HashMap<Frame, u64>,
    totals: HashMap<Key, Total>,
}

impl Profile {
    pub fn of(recording: &mut Recording, filter: &Filter, options: ProfileOptions) -> Result<Self> {
        let profile = Self { time: options.time, start_ns: u64::MAX, ..Self::default() };
        let mut adder = Adder {
            merge_ranks: options.merge_ranks,
            profile,
            frames: HashMap::new(),
            totals: HashMap::new(),
        };
        feed(recording, filter, &mut adder)?;
        let remedy = match (filter.is_set(), options.time) {
            (true, _) => "`systrace report` shows which ranks and steps there are",
            (false, Time::Cpu) => "If no thread ran, try --time wall",
            (false, Time::Wall) => "Record with the `stacks` collector on",
        };
        ensure!(!adder.totals.is_empty(), "there are no such samples. {remedy}");
        let mut samples: Vec<_> = adder.totals.into_iter().collect();
        samples.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(Self { samples, ..adder.profile })
    }
}

impl Sink for Adder {
    fn event(&mut self, Place { job, process, .. }: Place<'_>, event: &Event) -> io::Result<()> {
        let profile = &mut self.profile;
        let Some(sample) =
            event.as_sample().filter(|sample| profile.time == Time::Wall || !sample.is_blocked)
        else {
            return Ok(());
        };
        let (start_ns, ns) =
            (job.unix_ns(event.start_ns), sample.count.saturating_mul(sample.period_ns));
        profile.period_ns = sample.period_ns;
        profile.start_ns = profile.start_ns.min(start_ns);
        profile.end_ns = profile.end_ns.max(start_ns.saturating_add(ns));

        // What is missing takes a frame, so that it shows.
        let gap = match &event.stack {
            None => Some("(no stack)"),
            Some(_) => event.arg("stack_cut").map(|_| "(stack cut)"),
        };
        let gap = gap.map(|name| Frame { function: Some(name.into()), ..Frame::default() });
        let frames = event.stack.as_deref().unwrap_or_default().iter().chain(&gap);
        let key = Key {
            process: process_label(process, self.merge_ranks),
            rank: process.rank.as_ref().filter(|_| !self.merge_ranks).map(|rank| rank.number),
            thread: labels::thread_kind(job, process, event.tid),
            is_blocked: sample.is_blocked,
            frames: frames
                .map(|frame| {
                    number(&mut self.frames, frame.clone(), |_| profile.frames.push(frame.clone()))
                })
                .collect(),
        };
        let total = self.totals.entry(key).or_default();
        *total = Total {
            count: total.count.saturating_add(sample.count),
            ns: total.ns.saturating_add(ns),
        };
        Ok(())
    }
}

fn process_label(process: &Process, merge_ranks: bool) -> String {
    match (process.part(), &process.rank, merge_ranks) {
        (Part::Rank, _, true) => "ranks".into(),
        (Part::Worker, _, true) => "workers".into(),
        (Part::Other, _, true) => format!("process {}", process.name),
        (Part::Worker, Some(rank), false) => format!("workers of rank {}", rank.number),
        (_, Some(rank), false) => format!("rank {}", rank.number),
        (_, None, false) => format!("process {} (pid {})", process.name, process.pid),
    }
}
