//! Where each job's time goes: its goodput, its step's parts, and what to change.

use itertools::Itertools as _;
use systrace_recording::{Activity, NodeRecording, Recording, Stack, proto::Process};

use super::{Job, RankReport};
use crate::{
    Goodput, Scope, Status,
    goodput::timeline::Timeline,
    opportunity::{self, Sources},
    profile::{Breakdown, Profile, stack_of},
};

/// This much is read of one rank's events, and of all ranks' of a job together.
const RANK_NS: u64 = 180_000_000_000;
const JOB_NS: u64 = 720_000_000_000;
/// Of a pause, only so much is read for its line.
const PAUSE_NS: u64 = 10_000_000_000;

/// What is gathered of one launch, a rank at a time.
#[derive(Default)]
pub struct Gathered {
    timeline: Timeline,
    profiles: Vec<Profile>,
}

impl Gathered {
    /// `profiled` is the number of the job's ranks whose events are read. It may be 0.
    pub fn add(
        &mut self,
        node: &NodeRecording,
        rank: &mut RankReport,
        scope: &Scope,
        profiled: usize,
    ) {
        let Some(process) = node.processes.get(&rank.process) else { return };
        self.timeline.add(node, process, scope);
        let length_ns = JOB_NS.checked_div(profiled as u64).map(|ns| ns.min(RANK_NS));
        if let Some(profile) = length_ns.and_then(|ns| Profile::of_latest(node, process, scope, ns))
        {
            rank.explain_waits(&profile);
            self.profiles.push(profile);
        }
    }

    pub fn complete(self, job: &mut Job, recording: &Recording, ranks: &[RankReport]) {
        let Self { timeline, profiles } = self;
        let detailed = job.detailed(ranks);
        let stack_in = |activity| {
            let homes =
                detailed.iter().map(|&it| (&recording.nodes[ranks[it].node], ranks[it].process));
            stack_in(
                homes.filter_map(|(node, id)| Some((node, node.processes.get(&id)?))),
                activity,
            )
        };
        let findings = &job.verdict.findings;
        let sources =
            Sources { profiles: &profiles, timeline: &timeline, findings, stack_in: &stack_in };
        job.opportunities =
            if profiles.is_empty() { Vec::new() } else { opportunity::find(&sources) };
        // A profiler's trace has a few steps, and nothing of the time between them.
        let is_recorded =
            detailed.iter().any(|&it| recording.nodes[ranks[it].node].import.is_none());
        job.verdict.goodput = timeline.goodput(job.verdict.is_stalled()).filter(|_| is_recorded);
        (job.breakdown, job.profiles, job.timeline) =
            (Breakdown::of(&profiles), profiles, timeline);
    }
}

/// Where a rank was in the longest of the pauses for `activity`.
fn stack_in<'a>(
    ranks: impl Iterator<Item = (&'a NodeRecording, &'a Process)>,
    activity: Activity,
) -> Option<Stack> {
    let pauses = ranks.flat_map(|(node, rank)| {
        // The events of earlier ones may have been deleted.
        let its = node.pauses_of(rank.id).iter().rev().filter(move |it| it.activity() == activity);
        its.take(3).map(move |pause| (node, rank, pause))
    });
    let (node, rank, pause) = pauses.max_by_key(|(.., it)| it.end_ns - it.start_ns)?;
    let times = pause.start_ns..pause.end_ns.min(pause.start_ns.saturating_add(PAUSE_NS));
    stack_of(Profile::during(node, rank, times)?.moments.iter())
}

/// Gives each launch the goodput of all the launches that it restarts or is restarted by.
pub fn join_restarts(jobs: &mut [Job], ranks: &[RankReport]) {
    let start_ns = |job: &Job| Some(job.timeline.times.as_ref()?.start);
    let mut chains: Vec<Vec<usize>> = Vec::new();
    for index in (0..jobs.len()).sorted_by_key(|&it| start_ns(&jobs[it])) {
        let is_its =
            |chain: &&mut Vec<usize>| restarts(&jobs[index], &jobs[chain[chain.len() - 1]], ranks);
        match chains.iter_mut().filter(is_its).max_by_key(|it| start_ns(&jobs[it[it.len() - 1]])) {
            Some(chain) => chain.push(index),
            None => chains.push(vec![index]),
        }
    }
    for chain in chains.into_iter().filter(|chain| chain.len() > 1) {
        let mut all = Goodput::default();
        for (position, &index) in chain.iter().enumerate() {
            let (job, next) = (&jobs[index], chain.get(position + 1));
            let Some(times) = job.timeline.times.clone() else { continue };
            let seconds = |start_ns: u64, end_ns: u64| end_ns.saturating_sub(start_ns) as f64 / 1e9;
            match &job.verdict.goodput {
                Some(goodput) => all.add_all(goodput),
                None => all.add(Activity::Restart, seconds(times.start, times.end)),
            }
            let next_ns = next.and_then(|&it| start_ns(&jobs[it])).unwrap_or(0);
            all.add(Activity::Restart, seconds(times.end, next_ns));
        }
        let has_steps = chain.iter().any(|&it| jobs[it].verdict.goodput.is_some());
        chain.iter().for_each(|&it| jobs[it].verdict.goodput = has_steps.then(|| all.clone()));
    }
}

/// A launcher counts its restarts. A scheduler does not, but runs the same script again after a failure.
fn restarts(job: &Job, earlier: &Job, ranks: &[RankReport]) -> bool {
    const MAX_GAP_NS: u64 = 3_600_000_000_000;
    let Some((own, before)) = job.timeline.times.as_ref().zip(earlier.timeline.times.as_ref())
    else {
        return false;
    };
    let is_counted = ranks[job.ranks.start].restarts > ranks[earlier.ranks.start].restarts;
    let is_requeued = [Status::Failed, Status::Stopped, Status::Hung]
        .contains(&earlier.verdict.status())
        && job.verdict.world_size == earlier.verdict.world_size;
    job.verdict.name == earlier.verdict.name
        && (before.end..before.end.saturating_add(MAX_GAP_NS)).contains(&own.start)
        && (is_counted || is_requeued)
}
