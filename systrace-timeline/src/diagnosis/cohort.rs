//! The ranks that train together.

use std::ops::Range;

use super::{Cause, Culprit, Finding, Scope, Verdict, clues::Clues, witness::Witness};
use crate::{
    Job,
    proto::{LedgerRow, Process},
    words,
};

/// A longer list of ranks gets no hosts and pids.
const MAX_INTRODUCED: usize = 2;

#[derive(Clone, Copy)]
pub struct Cohort<'a> {
    pub job: &'a Job,
    pub scope: &'a Scope,
    pub witness: &'a dyn Witness,
    pub ranks: &'a [&'a Process],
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

    fn world_size(&self) -> Option<u32> {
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

    pub fn has_its_end_in_scope(&self) -> bool {
        let last_step = self.rows().filter_map(|row| row.step).max().unwrap_or(0);
        self.scope.steps.as_ref().is_none_or(|steps| last_step < steps.end)
    }

    pub fn rows(&self) -> impl Iterator<Item = &'a LedgerRow> {
        self.ranks.iter().flat_map(|process| self.job.ledger(process.id))
    }

    /// Those that are whole and in scope.
    pub fn steps_of(&self, rank: &Process) -> impl Iterator<Item = &'a LedgerRow> + Clone {
        let rows = self.job.ledger(rank.id).iter();
        rows.filter(|row| row.is_whole_step() && self.scope.has(self.job, row))
    }

    /// The one that steps, or else the main one.
    pub fn thread_of(&self, rank: &Process) -> u32 {
        self.job.ledger(rank.id).last().map_or(rank.pid, |row| row.tid)
    }

    pub fn thread_name(&self, process: u32, tid: u32) -> String {
        let name = self.job.threads.get(&(process, tid));
        format!("thread {tid}{}", name.map(|name| format!(" ({name})")).unwrap_or_default())
    }

    pub fn clues(&self, rank: &Process, times: Range<u64>) -> std::borrow::Cow<'a, Clues> {
        self.witness.clues(rank, times)
    }

    /// With its summary begun: who the `culprits` are, and then `what`.
    pub fn finding(&self, cause: Cause, culprits: &[&Process], what: &str) -> Finding {
        let host = &self.job.host;
        let introduce = |process: &&Process| match number(process) {
            Some(number) => format!("rank {number} ({host}, pid {})", process.pid),
            None => format!("pid {} ({host})", process.pid),
        };
        let who = match culprits.len() {
            0 => "not known".into(),
            1..=MAX_INTRODUCED => culprits.iter().map(introduce).collect::<Vec<_>>().join(" and "),
            _ => format!("{} ({host})", names(culprits)),
        };
        let culprit = |it: &&Process| Culprit { rank: number(it), host: host.clone(), pid: it.pid };
        Finding {
            cause,
            ranks: numbers(culprits),
            culprits: culprits.iter().map(culprit).collect(),
            summary: format!("{who}: {what}"),
            ..Finding::default()
        }
    }

    pub fn clock(&self, time_ns: u64) -> String {
        words::clock(self.job.unix_ns(time_ns))
    }
}

fn number(process: &Process) -> Option<u32> {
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
