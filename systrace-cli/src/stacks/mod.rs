//! `systrace stacks`: where each thread was last seen.

pub mod text;

use std::{collections::BTreeMap, io};

use anyhow::{Result, ensure};
use serde::Serialize;
use systrace_analysis::{
    labels,
    sink::{Place, Sink},
};
use systrace_recording::{Event, Recording, Stack, proto::process::Part};

use crate::{feed::feed, filter::Filter};

/// A live thread is sampled many times a second, unless it never gets a CPU.
const GONE_AFTER_NS: u64 = 1_000_000_000;
/// A brief recording is this far behind with some threads, until it is finished.
const GONE_FROM_BRIEF_AFTER_NS: u64 = 7_000_000_000;

#[derive(Serialize)]
pub struct Stacks {
    groups: Vec<Group>,
    unseen: Vec<String>,
}

/// Threads whose stacks print alike.
#[derive(Serialize)]
struct Group {
    threads: Vec<Thread>,
    #[serde(skip)]
    key: GroupKey,
}

/// What the threads of a group have in common. It also orders the groups.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
struct GroupKey {
    /// Ranks, then their workers, then the rest.
    tier: (bool, bool),
    is_helper: bool,
    has_ended: bool,
    thread: String,
    is_blocked: bool,
    lines: Vec<String>,
}

#[derive(Serialize)]
struct Thread {
    host: String,
    rank: Option<u32>,
    part: Part,
    pid: u32,
    tid: u32,
    process: String,
    name: String,
    state: &'static str,
    /// Unix times of the first and the last in a row of samples with this stack.
    since_ns: u64,
    seen_ns: u64,
    /// From then to the end of its recording.
    age_ns: u64,
    stack: Stack,
    stack_cut: bool,
    stack_guessed: bool,
    #[serde(skip)]
    kind: String,
    #[serde(skip)]
    gone_after_ns: u64,
}

/// The last sample of each thread, by the start of its recording, its process and its tid.
#[derive(Default)]
struct Latest(BTreeMap<(u64, u32, u32), Thread>);

impl Sink for Latest {
    const LOOKBACK_NS: u64 = 60_000_000_000;

    fn event(&mut self, Place { node, process, .. }: Place<'_>, event: &Event) -> io::Result<()> {
        let (Some(sample), Some(stack)) = (event.as_sample(), &event.stack) else { return Ok(()) };
        let length_ns = sample.count.saturating_sub(1).saturating_mul(sample.period_ns);
        let last_ns = event.start_ns.saturating_add(length_ns);
        let (key, seen_ns) =
            ((node.origin.realtime_ns, process.id, event.tid), node.unix_ns(last_ns));
        let before = self.0.get(&key);
        if before.is_some_and(|before| before.seen_ns > seen_ns) {
            return Ok(());
        }
        let is_behind = !node.finished && process.exit_ns.is_none() && node.was_brief();
        let thread = Thread {
            host: node.host.clone(),
            rank: process.rank_number(),
            part: process.part(),
            pid: process.pid,
            tid: event.tid,
            process: process.name.clone(),
            name: labels::thread_name(node, process, event.tid).into(),
            state: if sample.is_blocked { BLOCKED } else { "running" },
            since_ns: before
                .filter(|before| before.stack == *stack)
                .map_or(node.unix_ns(event.start_ns), |before| before.since_ns),
            seen_ns,
            age_ns: node.end_ns.saturating_sub(last_ns),
            stack: stack.clone(),
            stack_cut: event.arg("stack_cut").is_some(),
            stack_guessed: event.arg("stack_guessed").is_some(),
            kind: labels::thread_kind(node, process, event.tid),
            gone_after_ns: if is_behind { GONE_FROM_BRIEF_AFTER_NS } else { GONE_AFTER_NS },
        };
        self.0.insert(key, thread);
        Ok(())
    }
}

const BLOCKED: &str = "blocked";

impl Stacks {
    /// The heading and the lines of each group of ranks' main threads.
    pub fn of_ranks(&self) -> impl Iterator<Item = (String, &[String])> {
        let groups =
            self.groups.iter().filter(|it| it.threads[0].part != Part::Worker && !it.key.is_helper);
        let has_ranks = self.groups.iter().any(|it| it.threads[0].part == Part::Rank);
        let groups = groups.filter(move |it| !has_ranks || it.threads[0].part == Part::Rank);
        groups.map(|group| (group.heading(), &*group.key.lines))
    }

    pub fn of(recording: &Recording, filter: &Filter, is_full: bool) -> Result<Self> {
        let mut latest = Latest::default();
        feed(recording, filter, &mut latest)?;
        let remedy = if filter.is_set() {
            "`systrace report` shows which ranks and steps there are"
        } else {
            "Record with the `stacks` collector on"
        };
        ensure!(!latest.0.is_empty(), "there are no such stacks. {remedy}");

        let mut unseen = systrace_analysis::report::unseen::of_stacks(recording);
        for node in &recording.nodes {
            let start_ns = node.origin.realtime_ns;
            let has_stack =
                |id| latest.0.range((start_ns, id, 0)..=(start_ns, id, u32::MAX)).next().is_some();
            let ranks = node.ranks().into_iter();
            let missing = ranks.filter(|it| filter.has_process(it) && !has_stack(it.id));
            unseen
                .extend(missing.map(|it| format!("pid {} on {} has no stack", it.pid, node.host)));
        }

        let mut groups: BTreeMap<GroupKey, Vec<Thread>> = BTreeMap::new();
        for thread in latest.0.into_values() {
            let key = GroupKey {
                tier: (thread.part != Part::Rank, thread.part != Part::Worker),
                is_helper: thread.tid != thread.pid,
                has_ended: thread.age_ns > thread.gone_after_ns && !filter.has_steps(),
                thread: thread.kind.clone(),
                is_blocked: thread.state == BLOCKED,
                lines: text::lines(&thread, is_full),
            };
            groups.entry(key).or_default().push(thread);
        }
        let mut groups: Vec<_> =
            groups.into_iter().map(|(key, threads)| Group { threads, key }).collect();
        // The odd one out is the likeliest culprit of a hang.
        groups.sort_by_key(|Group { key, threads }| {
            (key.tier, key.is_helper, threads.len(), threads[0].rank)
        });
        Ok(Self { groups, unseen })
    }
}
