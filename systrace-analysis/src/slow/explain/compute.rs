//! Time that only samples can explain: running, or blocked in something that no collector sees.
//!
//! CPUs of one machine can differ in speed by half, from second to second. That slows all code
//! alike. New work shows in a profile, and a larger batch leaves the optimizer as it was.

use systrace_recording::{Column, Role, ledger::has_column};

use super::{Case, Explanation, case::stack_of, profile::Comparison};
use crate::{
    Cause, Shape,
    evidence::Evidence,
    lines::{Tally, line, place},
    slow::{
        detect::Against,
        limits::{CPU_SPREAD, MAX_HEALTHY_DIP_MS, MAX_HEALTHY_SLOWDOWN, MIN_STEPS, significance},
        model::Metric,
        samples::RankSteps,
    },
    statistics::median,
};

/// How healthy ranks differ in their work, by the yardstick of their optimizer's step.
const WORK_SPREAD: f64 = 0.6 * CPU_SPREAD;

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
        found.advice = "`sudo systrace enable sched` records that, whatever the budget".into();
    }
    Some(found)
}

fn running(case: &Case<'_>) -> Option<Explanation> {
    let (usual, episode) = (case.usual(), case.episode);
    let comparison = Comparison::of(case, &usual, Column::Running);
    let mut found = Explanation { cause: Cause::Compute, ..comparison.explain(case) };
    let [slow_ms, usual_ms] =
        [&case.slow, &usual].map(|examined| case.mean(Metric::RUNNING, examined));
    let sampled_ms = comparison.standing_out_ms();
    if sampled_ms >= episode.excess_ms / 2.0 {
        let line = line(found.stack.as_deref());
        found.advice = match case.culprits.len() < case.table.ranks.len() {
            true => format!("do less at {line}, or share that work out among the ranks"),
            false => format!("do less at {line}"),
        };
        // The ledger has the machine's drift in it, and the samples are few.
        let [of_ledger, of_samples] =
            [CPU_SPREAD * usual_ms, comparison.error_ms()].map(|it| it * it);
        let weight = of_ledger / (of_ledger + of_samples);
        found.excess_ms = Some(weight * sampled_ms + (1.0 - weight) * (slow_ms - usual_ms));
        found.culprits = comparison.confirmed(case);
        return Some(found);
    }

    let slowdown = Some(slow_ms / usual_ms).filter(|it| it.is_finite())?;
    let lasted_ms = case.table.step_ms(episode.steps.clone()) * episode.steps.len() as f64;
    (lasted_ms >= MAX_HEALTHY_DIP_MS || slowdown >= MAX_HEALTHY_SLOWDOWN).then_some(())?;
    let optimizers = optimizer_ms(&case.slow).zip(optimizer_ms(&usual));
    let work = optimizers.map(|(slow, usual)| slowdown.min(slowdown * usual / slow));
    let is_moving = case.shape == Shape::Moving;
    // Some rank is the slowest of each step by chance, so a moving culprit needs more.
    let spread = if is_moving { CPU_SPREAD } else { WORK_SPREAD };
    let has_more_work = |work: f64| {
        let least = if episode.is_significant {
            slowdown.sqrt()
        } else {
            1.0 + spread * significance(1, MIN_STEPS)
        };
        work >= least && (episode.is_significant || episode.against == Against::Peers)
    };
    let (cause, evidence, advice) = match (work.is_some_and(has_more_work), is_moving) {
        (true, true) => (
            Cause::Imbalance,
            "while its optimizer is no slower",
            "even out the batches' sizes or lengths",
        ),
        (true, false) => {
            (Cause::Compute, "while its optimizer is no slower", "check the size of its batches")
        }
        (false, _) if episode.is_significant => (
            Cause::Compute,
            "and no function stands out",
            "check the size of its batches, its CPU's clock, and what shares its core and caches",
        ),
        _ => return None,
    };
    found.evidence.insert(0, format!("it runs {slowdown:.2} times as long, {evidence}"));
    Some(Explanation { cause, advice: advice.into(), ..found })
}

pub fn blocked(case: &Case<'_>) -> Option<Explanation> {
    let usual = case.usual();
    let mut found = Comparison::of(case, &usual, Column::Unexplained).explain(case);
    let samples = case.slow.iter().flat_map(RankSteps::own);
    let there = samples.filter(|(it, _)| it.is_blocked() && it.stack == found.stack);
    let what = there.map(|(it, ns)| (it.wait, ns)).collect::<Tally<_>>().top().flatten();
    found.evidence.insert(
        0,
        match what {
            Some(wait) => format!("it waits for {}", wait.title()),
            None => {
                "it is blocked in what no collector explains, such as a queue or a condition".into()
            }
        },
    );
    found.advice = format!("see what it waits for at {}", line(found.stack.as_deref()));
    Some(found)
}

/// Adds where the hosts of a heavy stage spend their time, if they have been examined.
pub fn heavy_stage(case: &Case<'_>, found: &mut Explanation) {
    let samples = case.slow.iter().flat_map(RankSteps::own);
    found.stack = stack_of(samples.filter(|(event, _)| event.is_sample() && !event.is_blocked()));
    found
        .evidence
        .extend(found.stack.as_ref().map(|it| format!("it runs mostly at {}", place(Some(it)))));
}

/// The usual running time of an optimizer's step, whose work is the same whatever the batch.
fn optimizer_ms(examined: &[RankSteps<'_>]) -> Option<f64> {
    let mut longest = Vec::new();
    for rank in examined {
        let (interruptions, mut by_step) = (rank.times_of(has_column), vec![0; rank.steps.len()]);
        for (span, ns) in rank.own().filter(|(event, _)| event.is(Role::Optimizer)) {
            let known = &mut by_step[rank.position_of(span)];
            *known = ns.saturating_sub(span.ns_in(&interruptions)).max(*known);
        }
        longest.extend(by_step.into_iter().filter(|&ns| ns > 0));
    }
    (longest.len() >= MIN_STEPS).then(|| median(longest.into_iter().map(|ns| ns as f64 / 1e6)))
}
