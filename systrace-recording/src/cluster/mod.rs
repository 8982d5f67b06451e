//! The recordings of many nodes as one job: on one clock, with one numbering of their steps.

mod align;
mod clocks;
mod launches;

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;

pub use self::clocks::{Basis, Correction};
use self::{
    clocks::{Fit, median},
    launches::{Part, identity, number},
};
use crate::{
    NodeRecording,
    ledger::{StepSummary, Steps},
    proto::Process,
};

/// The rows of each rank, by process id.
pub type StepSummaries = BTreeMap<u32, Steps>;

/// A recording that ends longer before the others has stopped. It is not just behind.
const MAX_LAG_NS: u64 = 60_000_000_000;
/// A rank is late if it missed this share of the steps that most have.
const LATE: f64 = 0.1;

/// One run of a job that several recordings have ranks of.
#[derive(Debug, Default)]
pub struct Cluster {
    /// In the order of their ranks.
    pub members: Vec<Member>,
    /// The ranks that no recording has.
    pub missing: BTreeSet<u32>,
    /// The ranks whose recording begins well after most.
    pub late: BTreeSet<u32>,
    /// The ranks that have no step in common with the rest, and are judged on their own.
    pub apart: BTreeSet<u32>,
    /// The ranks that several recordings have.
    pub duplicates: BTreeSet<u32>,
    /// The processes of all nodes, with ids of the cluster's own and in Unix time.
    pub processes: BTreeMap<u32, Process>,
    /// The Unix time from which all nodes were recorded.
    pub start_ns: u64,
    /// The Unix time until which all nodes that have not stopped were recorded.
    pub end_ns: u64,
    /// Whether the recordings of all nodes are finished.
    pub finished: bool,
    /// For each rank number, its process ids in all the recordings that have it.
    pub ranks: BTreeMap<u32, Vec<u32>>,
    /// The steps of each rank.
    pub rows: StepSummaries,
}

/// One of the recordings of a job that has several.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Member {
    /// An index into the recordings, which a report calls `jobs`.
    #[serde(rename = "job")]
    pub node: usize,
    /// What it was lined up by.
    pub basis: Basis,
    /// How far its wall clock is ahead of the common one, as it ends.
    pub clock_offset_ms: f64,
    /// How fast its wall clock gains on the common one.
    pub clock_drift_ppm: f64,
    /// How far apart collectives still end, as a median.
    pub spread_ms: Option<f64>,
    /// What is added to the ids of its processes.
    #[serde(skip)]
    first_id: u32,
}

impl Cluster {
    /// Corrects the clocks and steps of the `nodes` that belong together.
    pub(crate) fn find(nodes: &mut [NodeRecording], mut rows: Vec<StepSummaries>) -> Vec<Self> {
        let launches = launches::find(nodes);
        let join = |mut parts: Vec<Part>| {
            parts.sort_by_key(|part| number(&part.processes[0]));
            // Each needs a range of ids. Only a forged recording has so many that those run out.
            let mut ids = 0;
            parts.retain(|part| {
                ids += nodes[part.node]
                    .processes
                    .keys()
                    .next_back()
                    .map_or(0, |&it| u64::from(it) + 1);
                ids <= u32::MAX.into()
            });
            (parts.len() > 1).then_some(())?;
            let fits = align::align(nodes, &parts, &mut rows);
            // Steps that line up with no others are worth more on their own.
            let is_apart = |(part, fit): &(&Part, Fit)| {
                let mut its = part.processes.iter().filter_map(|it| rows[part.node].get(&it.id));
                fit.basis == Basis::Nothing && its.any(|rows| rows.whole().next().is_some())
            };
            let (apart, together): (Vec<_>, Vec<_>) = parts.iter().zip(fits).partition(is_apart);
            (together.len() > 1).then_some(())?;
            let mut cluster = Self::default();
            cluster.apart.extend(apart.iter().flat_map(|(part, _)| &part.processes).map(number));
            for (part, fit) in together {
                nodes[part.node].joined.extend(part.processes.iter().map(|process| process.id));
                cluster.add(&nodes[part.node], part, fit, &mut rows[part.node]);
            }
            cluster.settle(nodes);
            Some(cluster)
        };
        launches.into_iter().filter_map(join).collect()
    }

    /// The index of the node that has the process with this id of the cluster's, and its id there.
    pub fn home(&self, id: u32) -> (usize, u32) {
        let after = self.members.partition_point(|member| member.first_id <= id);
        let member = &self.members[after.saturating_sub(1)];
        (member.node, id - member.first_id)
    }

    /// The [homes](Self::home) of its ranks, in the order of their numbers. One that several
    /// recordings have is there for each.
    pub fn rank_homes(&self) -> impl Iterator<Item = (usize, u32)> {
        self.ranks.values().flatten().map(|&id| self.home(id))
    }

    /// The steps of the rank with that number, in Unix time.
    pub fn rows_of(&self, rank: u32) -> &Steps {
        self.ranks.get(&rank).and_then(|ids| self.rows.get(&ids[0])).unwrap_or(Steps::none())
    }

    /// The process of each rank, in the order of their numbers.
    pub fn rank_processes(&self) -> impl Iterator<Item = &Process> {
        self.ranks.values().filter_map(|ids| self.processes.get(&ids[0]))
    }

    fn add(&mut self, node: &NodeRecording, part: &Part, fit: Fit, rows: &mut StepSummaries) {
        let first_id = self.processes.keys().next_back().map_or(0, |last| last.saturating_add(1));
        let is_ours =
            |it: &&Process| part.processes.iter().any(|rank| [it.id, it.lead].contains(&rank.id));
        for process in node.processes.values().filter(is_ours) {
            let [id, lead] = [process.id, process.lead].map(|it| it.saturating_add(first_id));
            let (start_ns, exit_ns) =
                (node.unix_ns(process.start_ns), process.exit_ns.map(|it| node.unix_ns(it)));
            self.processes.insert(id, Process { id, lead, start_ns, exit_ns, ..process.clone() });
        }
        for process in &part.processes {
            let id = process.id.saturating_add(first_id);
            self.ranks.entry(number(process)).or_default().push(id);
            let mut its = rows.remove(&process.id).unwrap_or_else(|| Steps::of(&[]));
            // Step numbers that were not lined up would be mistaken for the common ones.
            if fit.basis == Basis::Nothing {
                its = its.iter().filter(|row| row.step().is_none()).collect();
            }
            self.rows.insert(id, its);
        }
        let (correction, end_ns) = (node.correction.unwrap_or_default(), node.unix_ns(node.end_ns));
        self.members.push(Member {
            node: part.node,
            basis: fit.basis,
            clock_offset_ms: correction.undo(end_ns).wrapping_sub(end_ns).cast_signed() as f64
                / 1e6,
            clock_drift_ppm: 0.0 - correction.drift * 1e6,
            spread_ms: fit.spread_ns.map(|ns| ns as f64 / 1e6),
            first_id,
        });
    }

    fn settle(&mut self, nodes: &[NodeRecording]) {
        self.duplicates
            .extend(self.ranks.iter().filter(|(_, ids)| ids.len() > 1).map(|(it, _)| it));
        self.duplicates.clone().into_iter().for_each(|rank| self.choose(nodes, rank));
        let size = self.rank_processes().filter_map(|it| it.rank.as_ref()?.world_size).max();
        // A job may claim any size.
        let numbers = 0..size.unwrap_or(0).min(1 << 20);
        self.missing
            .extend(numbers.filter(|it| !self.ranks.contains_key(it) && !self.apart.contains(it)));

        let span = |&rank: &u32| {
            let mut steps = self.rows_of(rank).iter().filter_map(StepSummary::step);
            steps.next().map(|first| (first, steps.next_back().unwrap_or(first)))
        };
        let spans = Vec::from_iter(self.ranks.keys().map(span));
        let first = median(spans.iter().flatten().map(|(first, _)| *first)).unwrap_or(0);
        let last = spans.iter().flatten().map(|(_, last)| *last).max().unwrap_or(0);
        let grace = (LATE * (last - first) as f64).max(2.0) as u64;
        let begun = self.ranks.keys().zip(spans).filter_map(|(rank, it)| Some((*rank, it?.0)));
        self.late = begun.filter(|(_, its)| *its > first + grace).map(|(rank, _)| rank).collect();

        // Recordings that are being shipped end at different times. What all of them have is judged.
        let members = || self.members.iter().map(|member| &nodes[member.node]);
        let ends = || members().map(|node| node.unix_ns(node.end_ns));
        let latest_ns = ends().max().unwrap_or(0);
        let stepped = self.rows.values().filter_map(|rows| rows.whole().next_back());
        let quiet_ns =
            latest_ns.saturating_sub(stepped.map(StepSummary::end_ns).max().unwrap_or(0));
        let is_current = |end_ns: &u64| latest_ns - end_ns <= MAX_LAG_NS.min(quiet_ns / 2);
        self.end_ns = ends().filter(is_current).min().unwrap_or(latest_ns);
        self.start_ns = members().map(|it| it.unix_ns(it.origin.boottime_ns)).max().unwrap_or(0);
        self.finished = members().all(|node| node.finished);
    }

    /// Of the processes with one number, the one that stepped last counts. If other recordings
    /// have that very process, their earlier steps are its too.
    fn choose(&mut self, nodes: &[NodeRecording], rank: u32) {
        let mut ids = self.ranks.remove(&rank).unwrap_or_default();
        let original = |id: &u32| {
            let (node, own) = self.home(*id);
            (&nodes[node], &nodes[node].processes[&own])
        };
        ids.sort_by_cached_key(|id| {
            let (node, _) = original(id);
            std::cmp::Reverse((
                self.rows[id].iter().rev().find_map(StepSummary::step),
                node.unix_ns(node.end_ns),
            ))
        });
        let who = |id: &u32| identity(original(id).0, original(id).1);
        let (ids, _): (Vec<u32>, Vec<u32>) = ids.iter().partition(|id| who(id) == who(&ids[0]));
        let recorded = Vec::from_iter(ids.iter().filter_map(|id| self.rows.remove(id)));
        let mut all = Vec::from_iter(recorded[0].iter());
        for earlier in &recorded[1..] {
            let first = all.iter().filter(|row| row.is_whole_step()).find_map(|row| row.step());
            all.splice(..0, earlier.whole().filter(|row| row.step() < first));
        }
        all.sort_by_key(|row| row.start_ns());
        self.rows.insert(ids[0], all.into_iter().collect());
        self.ranks.insert(rank, ids);
    }
}
