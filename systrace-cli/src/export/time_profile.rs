//! A profile of sampled stacks.

use std::io;

use anyhow::{Result, ensure};
use systrace_analysis::{
    labels,
    sink::{Place, Sink},
};
use systrace_recording::{Event, Recording};

use super::profile::{Drawing, Key, Profile, ProfileOptions, Time};
use crate::{feed::feed, filter::Filter};

pub const BLOCKED: (&str, &str) = ("state", "blocked");

#[derive(Default)]
pub struct TimeProfiler {
    options: ProfileOptions,
    profile: Profile,
}

pub fn of(recording: &Recording, filter: &Filter, options: ProfileOptions) -> Result<Profile> {
    let mut profiler = TimeProfiler { options, profile: Profile::default() };
    profiler.profile.start_ns = u64::MAX;
    feed(recording, filter, &mut profiler)?;
    let remedy = match (filter.is_set(), options.time) {
        (true, _) => "`systrace report` shows which ranks and steps there are",
        (false, Time::Cpu) => "If no thread ran, try --time wall",
        (false, Time::Wall) => "Record with the `stacks` collector on, or add --heap for memory",
    };
    ensure!(!profiler.profile.samples.is_empty(), "there are no such samples. {remedy}");
    Ok(profiler.finish())
}

impl TimeProfiler {
    pub fn finish(self) -> Profile {
        let Self { options, mut profile } = self;
        let (name, title, limit) = match options.time {
            Time::Cpu => ("cpu", "On-CPU time", ""),
            Time::Wall => ("wall", "Wall time", " Waits for a CPU are not in it."),
        };
        let period_ms = profile.period_ns as f64 / 1e6;
        let subtitle =
            format!("Estimated from a sample every {period_ms:.1} ms. Python is green.{limit}");
        (profile.types, profile.shown) = (vec![("samples", "count"), (name, "nanoseconds")], 1);
        profile.drawing = Drawing { title, subtitle, unit: ("ms", 1_000_000) };
        profile
    }
}

impl Sink for TimeProfiler {
    fn event(&mut self, Place { node, process, .. }: Place<'_>, event: &Event) -> io::Result<()> {
        let Self { options, profile } = self;
        let Some(sample) =
            event.as_sample().filter(|sample| options.time == Time::Wall || !sample.is_blocked)
        else {
            return Ok(());
        };
        let (start_ns, ns) =
            (node.unix_ns(event.start_ns), sample.count.saturating_mul(sample.period_ns));
        profile.period_ns = sample.period_ns;
        profile.start_ns = profile.start_ns.min(start_ns);
        profile.end_ns = profile.end_ns.max(start_ns.saturating_add(ns));

        let part = ("thread", labels::thread_kind(node, process, event.tid));
        let state = if sample.is_blocked { BLOCKED.1 } else { "running" };
        let frames =
            profile.number(event.stack.as_deref(), event.arg("stack_cut").map(|_| "(stack cut)"));
        let (process, rank) = options.labels(process);
        let key = Key { process, rank, part, detail: Some((BLOCKED.0, state.into())), frames };
        profile.add(key, &[sample.count, ns]);
        Ok(())
    }
}
