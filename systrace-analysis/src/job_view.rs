//! The ranks that train together.

use std::{collections::BTreeMap, ops::Range};

use itertools::Itertools as _;
use systrace_recording::{
    Activity, History,
    cluster::StepSummaries,
    ledger::{StepSummary, Steps},
    proto::{Change, Process, change::Author},
    words,
};

use super::{
    Cause, Culprit, Finding, Scope, Verdict, evidence::EvidenceSet, intervals::Intervals, roles,
    source::EventSource,
};

/// A longer list of ranks gets no hosts and pids.
const MAX_INTRODUCED: usize = 2;
/// Recordings that end together can be this far apart.
const FLUSH_NS: u64 = 1_000_000_000;
const LISTED_HOSTS: usize = 3;

/// One launch of a job as the rules see it, whether on one node, in a cluster or live.
#[derive(Clone, Copy)]
pub struct JobView<'a> {
    pub ranks: &'a [&'a Process],
    /// How many more ranks of its launch are recorded, but have another role or are judged apart.
    pub apart: usize,
    /// The ranks' workers are among these.
    pub processes: &'a BTreeMap<u32, Process>,
    pub rows: &'a StepSummaries,
    /// When the recording began and ended, on the clock of the [source](EventSource::unix_ns).
    pub start_ns: u64,
    pub end_ns: u64,
    pub finished: bool,
    pub scope: &'a Scope,
    pub source: &'a dyn EventSource,
}

impl<'a> JobView<'a> {
    /// Has `judge` give a verdict on each launch of one node that is in `scope`.
    pub fn each_of(
        history: &History,
        scope: &Scope,
        source: &dyn EventSource,
        judge: impl Fn(&JobView<'_>) -> Verdict,
    ) -> Vec<Verdict> {
        let &History { ref processes, origin, end_ns, finished, .. } = history;
        let (ranks, rows, start_ns) = (history.ranks(), &history.summaries(), origin.boottime_ns);
        let view = |own: &[&Process]| {
            let launch =
                ranks.iter().filter(|it| it.rank.is_some() && it.launch() == own[0].launch());
            let apart = launch.count().saturating_sub(own.len());
            let job = JobView {
                ranks: own,
                apart,
                processes,
                rows,
                start_ns,
                end_ns,
                finished,
                scope,
                source,
            };
            job.is_in_scope().then(|| judge(&job))
        };
        let infers = |it: &Process| history.inferring.contains(&it.id);
        let are_together = |it: &&Process, next: &&Process| {
            it.rank.is_some()
                && it.launch() == next.launch()
                && infers(it) == infers(next)
                && !history.goes_at_own_pace(it.id)
                && !history.goes_at_own_pace(next.id)
        };
        roles::join(ranks.chunk_by(are_together).filter_map(view).collect())
    }

    /// Whether its ranks only run a model.
    pub fn is_inference(&self) -> bool {
        let (node, id) = self.home(self.ranks[0].id);
        node.inferring.contains(&id)
    }

    pub fn unix_ns(&self, time_ns: u64) -> u64 {
        self.source.unix_ns(time_ns)
    }

    pub fn is_row_in_scope(&self, row: StepSummary<'_>) -> bool {
        self.scope.has_step(self.unix_ns(row.end_ns()), row.step())
    }

    /// A verdict on this job with no findings yet.
    pub fn verdict(&self) -> Verdict {
        Verdict {
            name: self.ranks[0].name.clone(),
            processes: self.ranks.iter().map(|process| process.id).collect(),
            world_size: self.world_size(),
            is_inference: self.is_inference(),
            ..Verdict::default()
        }
    }

    pub fn world_size(&self) -> Option<u32> {
        self.ranks.iter().filter_map(|process| process.rank.as_ref()?.world_size).max()
    }

    pub fn world_size_of(&self, rank: &Process) -> Option<u64> {
        rank.rank.as_ref()?.world_size.map(u64::from).or(Some(self.ranks.len() as u64))
    }

    /// How many of the job's ranks are not here.
    pub fn absent(&self) -> usize {
        (self.world_size().unwrap_or(0) as usize).saturating_sub(self.ranks.len() + self.apart)
    }

    pub fn is_in_scope(&self) -> bool {
        let ends = self.ranks.iter().map(|process| process.exit_ns.unwrap_or(self.end_ns));
        self.unix_ns(ends.max().unwrap_or(0)) > self.scope.since_ns
    }

    pub fn has_its_end_in_scope(&self) -> bool {
        let last_step = self.last_steps().filter_map(StepSummary::step).max().unwrap_or(0);
        self.scope.steps.as_ref().is_none_or(|steps| last_step < steps.end)
    }

    /// The recording that has a process, and its id there.
    pub fn home(&self, id: u32) -> (&'a History, u32) {
        self.source.home(id)
    }

    pub fn recorded_until(&self, rank: &Process) -> u64 {
        self.source.shared_time(rank, self.home(rank.id).0.end_ns)
    }

    pub fn is_recorded_to_the_end(&self, rank: &Process) -> bool {
        rank.exit_ns.is_some() || self.recorded_until(rank).saturating_add(FLUSH_NS) >= self.end_ns
    }

    pub fn measures(&self, rank: &Process, column: systrace_recording::Column) -> bool {
        let (node, id) = self.home(rank.id);
        node.processes.get(&id).is_some_and(|process| node.measures(process, column))
    }

    /// When the daemons had windows of their own open, which can slow the job.
    pub fn investigated_times(&self) -> Vec<Range<u64>> {
        let nodes = self.ranks.iter().map(|rank| (rank, self.home(rank.id).0));
        let of_node = |(rank, node): (&'a &'a Process, &'a History)| {
            let opened = node.changes.iter().filter(|it| it.author() == Author::Diagnosis);
            opened.map(move |open| {
                let is_end =
                    |it: &&Change| it.collector == open.collector && it.time_ns > open.time_ns;
                let end_ns = node.changes.iter().find(is_end).map_or(node.end_ns, |it| it.time_ns);
                // The probes take a moment to come off.
                let [start, end] =
                    [open.time_ns, end_ns + FLUSH_NS].map(|it| self.source.shared_time(rank, it));
                start..end
            })
        };
        nodes.dedup_by(|one, next| std::ptr::eq(one.1, next.1)).flat_map(of_node).collect()
    }

    /// When any rank was at one of these `activities`.
    pub fn paused_times(&self, activities: &[Activity]) -> Intervals {
        let of_rank = |rank: &&'a Process| {
            let ((node, id), rank) = (self.home(rank.id), *rank);
            let its = node.pauses_of(id).iter().filter(|it| activities.contains(&it.activity()));
            its.map(move |it| {
                self.source.shared_time(rank, it.start_ns)..self.source.shared_time(rank, it.end_ns)
            })
        };
        self.ranks.iter().flat_map(of_rank).collect()
    }

    pub fn rows_of(&self, rank: &Process) -> &'a Steps {
        self.rows.get(&rank.id).unwrap_or(Steps::none())
    }

    /// The last step of each rank, whole or not.
    pub fn last_steps(&self) -> impl Iterator<Item = StepSummary<'a>> {
        let last = |rank: &&Process| self.rows_of(rank).iter().rfind(|it| it.step().is_some());
        self.ranks.iter().filter_map(last)
    }

    /// The steps of `rank` that are whole and in scope.
    pub fn steps_of(&self, rank: &Process) -> impl Iterator<Item = StepSummary<'a>> + Clone {
        self.rows_of(rank).whole().filter(|&row| self.is_row_in_scope(row))
    }

    /// The thread that steps, or else the main thread.
    pub fn thread_of(&self, rank: &Process) -> u32 {
        let (node, id) = self.home(rank.id);
        node.ledger(id).last().map_or(rank.pid, |row| row.tid)
    }

    pub fn thread_name(&self, process: u32, tid: u32) -> String {
        let (node, id) = self.home(process);
        let name = node.threads.get(&(id, tid));
        format!("thread {tid}{}", name.map(|name| format!(" ({name})")).unwrap_or_default())
    }

    pub fn evidence(&self, rank: &Process, times: Range<u64>) -> std::borrow::Cow<'a, EvidenceSet> {
        self.source.evidence(rank, times)
    }

    /// A finding whose summary names the `culprits` and then says `what`.
    pub fn finding(&self, cause: Cause, culprits: &[&Process], what: &str) -> Finding {
        let culprit = |it: &&Process| Culprit {
            rank: it.rank_number(),
            host: self.host(it).into(),
            pid: it.pid,
        };
        Finding {
            cause,
            action: cause.action(),
            ranks: numbers(culprits),
            culprits: culprits.iter().map(culprit).collect(),
            nodes: self.nodes_of(culprits).into_iter().map(Into::into).collect(),
            summary: format!("{}: {what}", self.introduce(culprits)),
            ..Finding::default()
        }
    }

    /// Such as `rank 1 (node7, pid 4121)` or `node node7 (ranks 8-15)`.
    pub fn introduce(&self, ranks: &[&Process]) -> String {
        let one = |process: &&Process| match process.rank_number() {
            Some(number) => format!("rank {number} ({}, pid {})", self.host(process), process.pid),
            None => format!("pid {} ({})", process.pid, self.host(process)),
        };
        let hosts = Vec::from_iter(self.count_by_host(ranks).into_keys());
        let (listed, plural) =
            (words::some_of(&hosts, LISTED_HOSTS), if hosts.len() > 1 { "s" } else { "" });
        match ranks.len() {
            0 => "not known".into(),
            // A Flight Recorder's dumps have neither.
            _ if ranks.iter().all(|it| it.pid == 0 && it.rank.is_some()) => names(ranks),
            _ if !self.nodes_of(ranks).is_empty() => {
                format!("node{plural} {listed} ({})", names(ranks))
            }
            1..=MAX_INTRODUCED => Vec::from_iter(ranks.iter().map(one)).join(" and "),
            _ => format!("{} ({listed})", names(ranks)),
        }
    }

    /// The hosts of `ranks`, if they are most of the ranks on each and other hosts have none.
    fn nodes_of(&self, ranks: &[&Process]) -> Vec<&'a str> {
        let (some, all) = (self.count_by_host(ranks), self.count_by_host(self.ranks));
        let is_shared =
            |(host, &count): (&&str, &usize)| count > 1 && all.get(host) < Some(&(2 * count));
        let are_nodes = some.len() < all.len() && some.iter().all(is_shared);
        some.into_keys().filter(|_| are_nodes).collect()
    }

    fn count_by_host(&self, ranks: &[&Process]) -> BTreeMap<&'a str, usize> {
        let mut counts = BTreeMap::new();
        ranks.iter().for_each(|rank| *counts.entry(self.host(rank)).or_default() += 1);
        counts
    }

    fn host(&self, process: &Process) -> &'a str {
        &self.home(process.id).0.host
    }

    pub fn clock(&self, time_ns: u64) -> String {
        words::clock(self.unix_ns(time_ns))
    }
}

pub fn numbers(processes: &[&Process]) -> Vec<u32> {
    processes.iter().filter_map(|process| process.rank_number()).collect()
}

/// Such as `ranks 0-3`.
pub fn names(processes: &[&Process]) -> String {
    match processes {
        [process] if process.rank.is_none() => format!("pid {}", process.pid),
        _ => words::ranks(numbers(processes)),
    }
}
