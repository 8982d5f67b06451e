//! Time that only samples can explain: running, or blocked in something that no collector sees.
//!
//! CPUs of one machine can differ in speed by half, from second to second. That slows all code
//! alike. New work shows in a profile, and a larger batch leaves the optimizer as it was.

use systrace_recording::{
    Column, Role,
    ledger::{StepSummary, has_column},
};

use super::{Case, Explanation, profile::Comparison};
use crate::{
    Cause, Shape,
    evidence::Evidence,
    lines::{Tally, line},
    slow::{MIN_SHARE, candidate::Against, case::RankSteps, episode::median, step::Step},
};

/// How many times as much work is a finding.
const MORE_WORK: f64 = 1.45;
/// Less is enough in an episode of this many steps that is most of the recording. Healthy ranks
/// with the same work can differ by a fifth, for as long as they live.
const LASTING_STEPS: usize = 60;
const LASTING_WORK: f64 = 1.25;
/// A moving culprit needs more, since some rank is slowest in each step by chance.
const MOVING_WORK: f64 = 1.35;
/// How many times as slow a CPU is a finding, against peers and against the past.
const SLOWER_THAN_PEERS: f64 = 1.6;
const SLOWER_THAN_BEFORE: f64 = 2.2;

pub fn explain(case: &Case<'_>) -> Option<Explanation> {
    let mut found = running(case)?;
    if case.has_sched() {
        return Some(found);
    }
    let is_there = |(event, _): &(&Evidence, u64)| event.is_sample() && event.stack == found.stack;
    let there = case.slow.iter().flat_map(RankSteps::own).filter(is_there);
    let runs: Tally<_> = there.map(|(event, ns)| (!event.is_blocked(), ns)).collect();
    if runs.top() != Some(true) {
        found.cause = Cause::Unknown;
        found
            .evidence
            .insert(0, "`sched` was off, so what it may have waited for is not known".into());
        found.advice = "`sudo systrace enable sched`, which the guard then spares".into();
    }
    Some(found)
}

fn running(case: &Case<'_>) -> Option<Explanation> {
    let (usual, episode) = (case.usual(), &case.candidate.episode);
    let comparison = Comparison::of(case, &usual, Column::Running);
    let mut found = Explanation { cause: Cause::Compute, ..comparison.explain(case) };
    let (standing_out_ms, against_peers) =
        (comparison.standing_out_ms(), case.candidate.against == Against::Peers);
    if standing_out_ms >= (MIN_SHARE * episode.step_ms).max(episode.lost_ms / 3.0) {
        let line = line(found.stack.as_deref());
        found.advice = format!("do less at {line}, or share that work out among the ranks");
        // Where the ledger says far more or less than the samples, it has the machine's drift in it.
        let has_drifted = !against_peers || (episode.lost_ms / standing_out_ms - 1.0).abs() > 0.3;
        found.lost_ms = has_drifted.then_some(standing_out_ms);
        found.culprits = comparison.confirmed(case);
        return Some(found);
    }

    (episode.share() >= MIN_SHARE).then_some(())?;
    let (slowdown, work) = ratios(case, &usual)?;
    let slower_cpu = if against_peers { SLOWER_THAN_PEERS } else { SLOWER_THAN_BEFORE };
    let is_moving = case.candidate.shape == Shape::Moving;
    let is_lasting = against_peers
        && episode.steps.len()
            >= LASTING_STEPS.max(case.table.steps.len() / 2).min(10 * LASTING_STEPS);
    let more_work = match (is_lasting, is_moving) {
        (true, false) => LASTING_WORK,
        (true, true) => MOVING_WORK,
        (false, _) => MORE_WORK,
    };
    let (evidence, advice) = match work {
        // An optimizer that happens to be faster is no sign of more work.
        Some(work) if work.min(slowdown) >= more_work && work * work >= slowdown => (
            "while its optimizer is no slower",
            if is_moving { "even out the batches' sizes" } else { "check the size of its batches" },
        ),
        _ if slowdown >= slower_cpu && !(is_moving && work.is_some()) => (
            "and no function stands out",
            "check the size of its batches, its CPU's clock, and what shares its core and caches",
        ),
        _ => return None,
    };
    found.evidence.insert(0, format!("it runs {slowdown:.2} times as long, {evidence}"));
    Some(Explanation { advice: advice.into(), ..found })
}

pub fn blocked(case: &Case<'_>) -> Option<Explanation> {
    let usual = case.usual();
    let mut found = Comparison::of(case, &usual, Column::Unexplained).explain(case);
    let what = "it is blocked in what no collector explains: a sleep, a socket, a pipe or a queue";
    found.evidence.insert(0, what.into());
    found.advice = format!("see what it waits for at {}", line(found.stack.as_deref()));
    Some(found)
}

/// How many times as long a culprit runs, and what is left of that if its optimizer shows the
/// speed of its CPU.
fn ratios(case: &Case<'_>, usual: &[RankSteps<'_>]) -> Option<(f64, Option<f64>)> {
    let (slow_optimizers, usual_optimizers) = (Optimizers::of(&case.slow), Optimizers::of(usual));
    let measure = |step: &Step<'_>, rank: usize, optimizers: &Optimizers| {
        let optimizer_ns = optimizers.ns_in(case.table.ranks[rank].id, step.rows[rank]);
        (step.times(rank).get(Column::Running), optimizer_ns)
    };
    let before = case.table.before(&case.candidate.episode);
    let before = before.filter(|_| case.candidate.against != Against::Peers);
    let past = before.map(|steps| {
        let all: Vec<_> =
            steps.iter().map(|it| measure(it, it.slowest, &usual_optimizers)).collect();
        (median(all.iter().map(|it| it.0)).unwrap_or(0.0), median(all.iter().filter_map(|it| it.1)))
    });
    let ratios = |step: &Step<'_>| {
        let slow = measure(step, case.suspect_in(step)?, &slow_optimizers);
        let usual = past.unwrap_or_else(|| measure(step, case.model_in(step), &usual_optimizers));
        let slowdown = Some(slow.0 / usual.0).filter(|ratio| ratio.is_finite())?;
        Some((slowdown, slow.1.zip(usual.1).map(|(slow, usual)| slowdown * usual / slow)))
    };
    let all: Vec<_> = case.steps().iter().filter_map(ratios).collect();
    Some((median(all.iter().map(|it| it.0))?, median(all.iter().filter_map(|it| it.1))))
}

/// The process, start and running time of each optimizer step, in order.
struct Optimizers(Vec<(u32, u64, u64)>);

impl Optimizers {
    fn of(examine: &[RankSteps<'_>]) -> Self {
        let mut all = Vec::new();
        for examined in examine {
            let interruptions = examined.times_of(has_column);
            let spans = examined.own().filter(|(event, _)| event.is(Role::Optimizer));
            all.extend(spans.map(|(it, ns)| {
                (it.process, it.times.start, ns.saturating_sub(it.ns_in(&interruptions)).max(1))
            }));
        }
        all.sort_unstable();
        Self(all)
    }

    fn ns_in(&self, process: u32, row: &StepSummary) -> Option<f64> {
        let position = |time_ns| self.0.partition_point(|&it| it < (process, time_ns, 0));
        let inside = &self.0[position(row.start_ns)..position(row.end_ns())];
        inside.iter().map(|&(.., ns)| ns as f64).reduce(f64::max)
    }
}
