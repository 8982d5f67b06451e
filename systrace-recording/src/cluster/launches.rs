//! Which recordings hold ranks of the same run of a job.

use std::collections::{BTreeMap, BTreeSet};

use super::clocks::MAX_SKEW_NS;
use crate::{
    NodeRecording,
    proto::{Process, Rank},
};

/// The ranks of one launch that one recording has.
pub struct Part {
    /// An index into the nodes' recordings.
    pub node: usize,
    /// In the order of their rank numbers.
    pub processes: Vec<Process>,
    /// In Unix time, by its own clock.
    start_ns: u64,
    end_ns: u64,
}

/// What tells a process from the others of its job, whichever daemon saw it.
pub fn identity<'a>(node: &'a NodeRecording, process: &Process) -> (&'a str, u32) {
    (&node.host, process.pid)
}

pub fn number(process: &Process) -> u32 {
    process.rank_number().unwrap_or(0)
}

/// The launches that have parts in several recordings.
pub fn find(nodes: &[NodeRecording]) -> Vec<Vec<Part>> {
    let mut by_name: BTreeMap<_, Vec<Part>> = BTreeMap::new();
    for (index, node) in nodes.iter().enumerate().filter(|(_, node)| node.import.is_none()) {
        let tied = node.ranks().into_iter().filter(|it| !node.goes_at_own_pace(it.id));
        let ranks = Vec::from_iter(tied.cloned());
        // The ranks of a launch that only run a model do not step with those that train.
        let name = |process: &Process| Some((name(process)?, node.inferring.contains(&process.id)));
        let key = |process: &Process| (name(process), restarts(process));
        for processes in ranks.chunk_by(|one, other| key(one) == key(other)) {
            let Some(name) = name(&processes[0]) else { continue };
            let ends = processes.iter().map(|it| it.exit_ns.unwrap_or(node.end_ns));
            let starts = processes.iter().map(|it| it.start_ns.max(node.origin.boottime_ns));
            let [start_ns, end_ns] =
                [starts.min(), ends.max()].map(|it| node.unix_ns(it.unwrap_or(0)));
            let part = Part { node: index, processes: processes.into(), start_ns, end_ns };
            by_name.entry(name).or_default().push(part);
        }
    }
    let runs = by_name
        .into_iter()
        .flat_map(|(((name, size), _), parts)| runs(nodes, parts, !name.is_empty(), size));
    runs.filter(|parts| parts.len() > 1).collect()
}

/// A guessed number means nothing on another node.
fn name(process: &Process) -> Option<(String, Option<u32>)> {
    let Rank { job, world_size, .. } = process.rank.as_ref().filter(|it| !it.guessed)?;
    Some((job.clone(), *world_size))
}

fn restarts(process: &Process) -> Option<u32> {
    process.rank.as_ref().map(|it| it.restarts)
}

#[derive(Default)]
struct Run<'a> {
    parts: Vec<Part>,
    numbers: BTreeSet<u32>,
    processes: BTreeSet<(&'a str, u32)>,
    /// When the first part and the last one end.
    ends_ns: (u64, u64),
}

/// A job that is started again often has the same name, and so do jobs that each have one node.
fn runs(
    nodes: &[NodeRecording],
    mut parts: Vec<Part>,
    is_named: bool,
    size: Option<u32>,
) -> Vec<Vec<Part>> {
    parts.sort_by_key(|part| part.start_ns);
    let is_whole = |count: usize| size.is_some_and(|size| count >= size as usize);
    let mut runs: Vec<Run<'_>> = Vec::new();
    for part in parts {
        let identities = || part.processes.iter().map(|it| identity(&nodes[part.node], it));
        let fits = |run: &Run<'_>| {
            let is_known = identities().any(|it| run.processes.contains(&it));
            let is_missed = part.processes.iter().all(|it| !run.numbers.contains(&number(it)));
            let is_alone = is_whole(part.processes.len());
            // Each node's launcher counts its own restarts, so a new node's count is lower.
            let count = restarts(&part.processes[0]);
            if run.parts.iter().all(|it| restarts(&it.processes[0]) != count) {
                is_missed && part.start_ns < run.ends_ns.0
            } else if is_missed || is_known && !is_alone {
                part.start_ns <= run.ends_ns.1.saturating_add(MAX_SKEW_NS)
            } else if is_known {
                part.start_ns < run.ends_ns.1
            } else {
                // A stray process with a number that is taken.
                is_named && !is_alone && size.is_some() && part.start_ns < run.ends_ns.0
            }
        };
        let position = runs.iter().rposition(fits).unwrap_or_else(|| {
            runs.push(Run { ends_ns: (u64::MAX, 0), ..Run::default() });
            runs.len() - 1
        });
        let run = &mut runs[position];
        run.numbers.extend(part.processes.iter().map(number));
        run.processes.extend(identities());
        run.ends_ns = (run.ends_ns.0.min(part.end_ns), run.ends_ns.1.max(part.end_ns));
        run.parts.push(part);
    }
    runs.into_iter().map(|run| run.parts).collect()
}
