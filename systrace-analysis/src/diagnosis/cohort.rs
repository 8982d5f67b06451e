//! The ranks that train together.

use std::{collections::BTreeMap, ops::Range};

use systrace_recording::{Job, cluster::Laps, ledger::Lap, proto::Process, words};

use super::{Cause, Culprit, Finding, Scope, Verdict, clues::Clues, witness::Witness};

/// A longer list of ranks gets no hosts and pids.
const MAX_INTRODUCED: usize = 2;
/// Recordings that end together can be this far apart.
const FLUSH_NS: u64 = 1_000_000_000;
const LISTED_HOSTS: usize = 3;

#[derive(Clone, Copy)]
pub struct Cohort<'a> {
    /// For a cluster it has only the processes and the clock. The rest is at their [homes](Self::home).
    pub job: &'a Job,
    pub scope: &'a Scope,
    pub witness: &'a dyn Witness,
    pub ranks: &'a [&'a Process],
    pub laps: &'a Laps,
}

impl<'a> Cohort<'a> {
    /// Splits the [ranks](Job::ranks) of a recording.
    pub fn split<'b>(ranks: &'b [&'b Process]) -> impl Iterator<Item = &'b [&'b Process]> {
        let launch = |process: &'b Process| process.rank.as_ref().map(|it| (&it.job, it.restarts));
        ranks.chunk_by(move |one, other| launch(one).is_some() && launch(one) == launch(other))
    }

    /// With no findings yet.
    pub fn verdict(&self) -> Verdict {
        Verdict {
            name: self.ranks[0].name.clone(),
            processes: self.ranks.iter().map(|process| process.id).collect(),
            world_size: self.world_size(),
            ..Verdict::default()
        }
    }

    pub fn world_size(&self) -> Option<u32> {
        self.ranks.iter().filter_map(|process| process.rank.as_ref()?.world_size).max()
    }

    /// How many of the job's ranks are not here.
    pub fn absent(&self) -> usize {
        (self.world_size().unwrap_or(0) as usize).saturating_sub(self.ranks.len())
    }

    /// When the last rank exited, or else the recording ended.
    pub fn end_ns(&self) -> u64 {
        let ends = self.ranks.iter().map(|process| process.exit_ns.unwrap_or(self.job.end_ns));
        ends.max().unwrap_or(0)
    }

    pub fn is_in_scope(&self) -> bool {
        self.job.unix_ns(self.end_ns()) > self.scope.since_ns
    }

    pub fn has_its_end_in_scope(&self) -> bool {
        let last_step = self.last_steps().filter_map(Lap::step).max().unwrap_or(0);
        self.scope.steps.as_ref().is_none_or(|steps| last_step < steps.end)
    }

    /// The recording that has a process, and its id there.
    pub fn home(&self, id: u32) -> (&'a Job, u32) {
        self.witness.home(id).unwrap_or((self.job, id))
    }

    /// Converts a time of the recording that has `rank`.
    pub fn shared_time(&self, rank: &Process, time_ns: u64) -> u64 {
        self.witness.home(rank.id).map_or(time_ns, |(job, _)| job.unix_ns(time_ns))
    }

    pub fn heard_until(&self, rank: &Process) -> u64 {
        self.shared_time(rank, self.home(rank.id).0.end_ns)
    }

    pub fn is_heard_to_the_end(&self, rank: &Process) -> bool {
        rank.exit_ns.is_some() || self.heard_until(rank).saturating_add(FLUSH_NS) >= self.job.end_ns
    }

    pub fn measures(&self, rank: &Process, column: systrace_recording::Column) -> bool {
        let (job, id) = self.home(rank.id);
        job.processes.get(&id).is_some_and(|process| job.measures(process, column))
    }

    pub fn laps_of(&self, rank: &Process) -> &'a [Lap] {
        self.laps.get(&rank.id).map_or(&[], Vec::as_slice)
    }

    /// That of each rank, whole or not.
    pub fn last_steps(&self) -> impl Iterator<Item = &'a Lap> {
        self.ranks
            .iter()
            .filter_map(|rank| self.laps_of(rank).iter().rfind(|it| it.step().is_some()))
    }

    /// Those that are whole and in scope.
    pub fn steps_of(&self, rank: &Process) -> impl Iterator<Item = &'a Lap> + Clone {
        let laps = self.laps_of(rank).iter();
        laps.filter(|lap| lap.is_whole_step() && self.scope.has_lap(self.job, lap))
    }

    /// The one that steps, or else the main one.
    pub fn thread_of(&self, rank: &Process) -> u32 {
        let (job, id) = self.home(rank.id);
        job.ledger(id).last().map_or(rank.pid, |row| row.tid)
    }

    pub fn thread_name(&self, process: u32, tid: u32) -> String {
        let (job, id) = self.home(process);
        let name = job.threads.get(&(id, tid));
        format!("thread {tid}{}", name.map(|name| format!(" ({name})")).unwrap_or_default())
    }

    pub fn clues(&self, rank: &Process, times: Range<u64>) -> std::borrow::Cow<'a, Clues> {
        self.witness.clues(rank, times)
    }

    /// With its summary begun: who the `culprits` are, and then `what`.
    pub fn finding(&self, cause: Cause, culprits: &[&Process], what: &str) -> Finding {
        let culprit =
            |it: &&Process| Culprit { rank: number(it), host: self.host(it).into(), pid: it.pid };
        Finding {
            cause,
            ranks: numbers(culprits),
            culprits: culprits.iter().map(culprit).collect(),
            nodes: self.nodes_of(culprits).into_iter().map(Into::into).collect(),
            summary: format!("{}: {what}", self.introduce(culprits)),
            ..Finding::default()
        }
    }

    /// Such as `rank 1 (node7, pid 4121)` or `node node7 (ranks 8-15)`.
    pub fn introduce(&self, ranks: &[&Process]) -> String {
        let one = |process: &&Process| match number(process) {
            Some(number) => format!("rank {number} ({}, pid {})", self.host(process), process.pid),
            None => format!("pid {} ({})", process.pid, self.host(process)),
        };
        let hosts = Vec::from_iter(self.count_by_host(ranks).into_keys());
        let (listed, plural) =
            (words::some_of(&hosts, LISTED_HOSTS), if hosts.len() > 1 { "s" } else { "" });
        match ranks.len() {
            0 => "not known".into(),
            _ if !self.nodes_of(ranks).is_empty() => {
                format!("node{plural} {listed} ({})", names(ranks))
            }
            1..=MAX_INTRODUCED => Vec::from_iter(ranks.iter().map(one)).join(" and "),
            _ => format!("{} ({listed})", names(ranks)),
        }
    }

    /// The hosts of `ranks`, if those are several and most of each's, and other hosts have none.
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
        words::clock(self.job.unix_ns(time_ns))
    }
}

pub fn number(process: &Process) -> Option<u32> {
    Some(process.rank.as_ref()?.number)
}

pub fn numbers(processes: &[&Process]) -> Vec<u32> {
    processes.iter().filter_map(|process| number(process)).collect()
}

/// Such as `ranks 0-3`.
pub fn names(processes: &[&Process]) -> String {
    match processes {
        [process] if process.rank.is_none() => format!("pid {}", process.pid),
        _ => words::ranks(numbers(processes)),
    }
}
