//! The recordings of many nodes as one job: on one clock, with one numbering of their steps.

mod align;
mod clocks;
mod launches;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

pub use self::clocks::{Basis, Correction};
use self::{
    clocks::{Fit, median},
    launches::{Part, identity, number},
};
use crate::{
    Job,
    ledger::Lap,
    proto::{ClockSnapshot, Process},
};

/// By process id.
pub type Laps = BTreeMap<u32, Vec<Lap>>;

/// A recording that ends longer before the others has stopped. It is not just behind.
const MAX_LAG_NS: u64 = 60_000_000_000;
/// A rank is late if it missed this share of the steps that most have.
const LATE: f64 = 0.1;

/// One run of a job that several recordings have ranks of.
#[derive(Debug)]
pub struct Cluster {
    /// In the order of their ranks.
    pub nodes: Vec<Node>,
    /// The ranks that no recording has.
    pub missing: BTreeSet<u32>,
    /// Those whose recording begins well after most.
    pub late: BTreeSet<u32>,
    /// Those of recordings that have no step in common with these, and are judged on their own.
    pub apart: BTreeSet<u32>,
    /// Those that several recordings have.
    pub duplicates: BTreeSet<u32>,
    /// The processes of all nodes, with ids of the cluster's own and in Unix time.
    pub job: Job,
    /// In the order of their numbers, each with its ids in all recordings that have it.
    pub ranks: BTreeMap<u32, Vec<u32>>,
    /// The steps of each rank.
    pub laps: Laps,
}

/// One recording in a [`Cluster`].
#[derive(Clone, Debug, Serialize)]
pub struct Node {
    /// An index into the jobs.
    pub job: usize,
    /// What it was lined up by.
    pub basis: Basis,
    /// How far its wall clock is ahead of the common one, as it ends.
    pub clock_offset_ms: f64,
    /// How much it gains on that.
    pub clock_drift_ppm: f64,
    /// How far apart collectives still end, as a median.
    pub spread_ms: Option<f64>,
    /// What is added to the ids of its processes.
    #[serde(skip)]
    first_id: u32,
}

impl Cluster {
    /// Corrects the clocks and steps of those `jobs` that belong together.
    pub(crate) fn find(jobs: &mut [Job], mut laps: Vec<Laps>) -> Vec<Self> {
        let launches = launches::find(jobs);
        let join = |mut parts: Vec<Part>| {
            parts.sort_by_key(|part| number(&part.processes[0]));
            // Each needs a range of ids. Only a forged recording has so many that those run out.
            let mut ids = 0;
            parts.retain(|part| {
                ids +=
                    jobs[part.job].processes.keys().next_back().map_or(0, |&it| u64::from(it) + 1);
                ids <= u32::MAX.into()
            });
            (parts.len() > 1).then_some(())?;
            let fits = align::align(jobs, &parts, &mut laps);
            // Steps that line up with no others are worth more on their own.
            let is_apart = |(part, fit): &(&Part, Fit)| {
                let its = part.processes.iter().filter_map(|it| laps[part.job].get(&it.id));
                fit.basis == Basis::Nothing && its.flatten().any(Lap::is_whole_step)
            };
            let (apart, together): (Vec<_>, Vec<_>) = parts.iter().zip(fits).partition(is_apart);
            (together.len() > 1).then_some(())?;
            let mut cluster = Self::empty();
            cluster.apart.extend(apart.iter().flat_map(|(part, _)| &part.processes).map(number));
            for (part, fit) in together {
                jobs[part.job].joined.extend(part.processes.iter().map(|process| process.id));
                cluster.add(&jobs[part.job], part, fit, &mut laps[part.job]);
            }
            cluster.settle(jobs);
            Some(cluster)
        };
        launches.into_iter().filter_map(join).collect()
    }

    /// The index of the job that has the process with this id of the cluster's, and its id there.
    pub fn home(&self, id: u32) -> (usize, u32) {
        let after = self.nodes.partition_point(|node| node.first_id <= id);
        let node = &self.nodes[after.saturating_sub(1)];
        (node.job, id - node.first_id)
    }

    /// The [homes](Self::home) of its ranks, in the order of their numbers. One that several
    /// recordings have is there for each.
    pub fn members(&self) -> impl Iterator<Item = (usize, u32)> {
        self.ranks.values().flatten().map(|&id| self.home(id))
    }

    /// The steps of the rank with that number, in Unix time.
    pub fn laps_of(&self, rank: u32) -> &[Lap] {
        self.ranks.get(&rank).and_then(|ids| self.laps.get(&ids[0])).map_or(&[], Vec::as_slice)
    }

    /// In order.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.ranks.values().filter_map(|ids| self.job.processes.get(&ids[0]))
    }

    fn empty() -> Self {
        let (nodes, missing, late, apart, duplicates, job, ranks, laps) = Default::default();
        Self { nodes, missing, late, apart, duplicates, job, ranks, laps }
    }

    fn add(&mut self, job: &Job, part: &Part, fit: Fit, laps: &mut Laps) {
        let first_id =
            self.job.processes.keys().next_back().map_or(0, |last| last.saturating_add(1));
        let is_ours =
            |it: &&Process| part.processes.iter().any(|rank| [it.id, it.lead].contains(&rank.id));
        for process in job.processes.values().filter(is_ours) {
            let [id, lead] = [process.id, process.lead].map(|it| it.saturating_add(first_id));
            let (start_ns, exit_ns) =
                (job.unix_ns(process.start_ns), process.exit_ns.map(|it| job.unix_ns(it)));
            self.job
                .processes
                .insert(id, Process { id, lead, start_ns, exit_ns, ..process.clone() });
        }
        for process in &part.processes {
            let id = process.id.saturating_add(first_id);
            self.ranks.entry(number(process)).or_default().push(id);
            let mut its = laps.remove(&process.id).unwrap_or_default();
            // Their numbers would pass for the others'.
            its.retain(|lap| fit.basis != Basis::Nothing || lap.step().is_none());
            self.laps.insert(id, its);
        }
        let (correction, end_ns) = (job.correction.unwrap_or_default(), job.unix_ns(job.end_ns));
        self.nodes.push(Node {
            job: part.job,
            basis: fit.basis,
            clock_offset_ms: correction.undo(end_ns).wrapping_sub(end_ns).cast_signed() as f64
                / 1e6,
            clock_drift_ppm: 0.0 - correction.drift * 1e6,
            spread_ms: fit.spread_ns.map(|ns| ns as f64 / 1e6),
            first_id,
        });
    }

    fn settle(&mut self, jobs: &[Job]) {
        self.duplicates
            .extend(self.ranks.iter().filter(|(_, ids)| ids.len() > 1).map(|(it, _)| it));
        self.duplicates.clone().into_iter().for_each(|rank| self.choose(jobs, rank));
        let size = self.processes().filter_map(|it| it.rank.as_ref()?.world_size).max();
        // A job may claim any size.
        let numbers = 0..size.unwrap_or(0).min(1 << 20);
        self.missing
            .extend(numbers.filter(|it| !self.ranks.contains_key(it) && !self.apart.contains(it)));

        let span = |&rank: &u32| {
            let mut steps = self.laps_of(rank).iter().filter_map(Lap::step);
            steps.next().map(|first| (first, steps.next_back().unwrap_or(first)))
        };
        let spans = Vec::from_iter(self.ranks.keys().map(span));
        let first = median(spans.iter().flatten().map(|(first, _)| *first)).unwrap_or(0);
        let last = spans.iter().flatten().map(|(_, last)| *last).max().unwrap_or(0);
        let grace = (LATE * (last - first) as f64).max(2.0) as u64;
        let begun = self.ranks.keys().zip(spans).filter_map(|(rank, it)| Some((*rank, it?.0)));
        self.late = begun.filter(|(_, its)| *its > first + grace).map(|(rank, _)| rank).collect();

        // Recordings that are being shipped end at different times. What all of them have is judged.
        let nodes = || self.nodes.iter().map(|node| &jobs[node.job]);
        let ends = || nodes().map(|job| job.unix_ns(job.end_ns));
        let latest_ns = ends().max().unwrap_or(0);
        let stepped =
            self.laps.values().filter_map(|laps| laps.iter().rfind(|it| it.is_whole_step()));
        let quiet_ns = latest_ns.saturating_sub(stepped.map(Lap::end_ns).max().unwrap_or(0));
        let is_current = |end_ns: &u64| latest_ns - end_ns <= MAX_LAG_NS.min(quiet_ns / 2);
        self.job.end_ns = ends().filter(is_current).min().unwrap_or(latest_ns);
        let start_ns = nodes().map(|job| job.unix_ns(job.origin.boottime_ns)).max().unwrap_or(0);
        self.job.origin =
            ClockSnapshot { boottime_ns: start_ns, realtime_ns: start_ns, ..<_>::default() };
        self.job.finished = nodes().all(|job| job.finished);
    }

    /// Of the processes with one number, the one that stepped last counts. If other recordings
    /// have that very process, their earlier steps are its too.
    fn choose(&mut self, jobs: &[Job], rank: u32) {
        let mut ids = self.ranks.remove(&rank).unwrap_or_default();
        let original = |id: &u32| {
            let (job, own) = self.home(*id);
            (&jobs[job], &jobs[job].processes[&own])
        };
        ids.sort_by_cached_key(|id| {
            let (job, _) = original(id);
            std::cmp::Reverse((
                self.laps[id].iter().rev().find_map(Lap::step),
                job.unix_ns(job.end_ns),
            ))
        });
        let who = |id: &u32| identity(original(id).0, original(id).1);
        let (ids, _): (Vec<u32>, Vec<u32>) = ids.iter().partition(|id| who(id) == who(&ids[0]));
        let mut all = self.laps.remove(&ids[0]).unwrap_or_default();
        for id in &ids[1..] {
            let first = all.iter().filter(|lap| lap.is_whole_step()).find_map(Lap::step);
            let earlier = self.laps.remove(id).into_iter().flatten();
            all.splice(..0, earlier.filter(|lap| lap.is_whole_step() && lap.step() < first));
        }
        all.sort_by_key(|lap| lap.start_ns);
        self.laps.insert(ids[0], all);
        self.ranks.insert(rank, ids);
    }
}
