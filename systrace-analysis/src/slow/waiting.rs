//! What the host cannot see into: time on a device, on the network, or on ranks that are not here.

use systrace_recording::{Column, words::ms};

use super::{
    MIN_SHARE,
    candidate::Against,
    case::{Case, Explanation},
    device,
    episode::{Episode, Loss, Pattern, Search, mean},
    step::{Step, Times},
    table::Table,
    to_finding,
};
use crate::{
    Cause, Finding, Shape,
    job_view::{JobView, names},
};

/// Collectives on CPUs drift with the machine, as compute does.
const MIN_PEER_WAIT_SHARE: f64 = 0.3;
const MIN_DEVICE_WAIT_SHARE: f64 = 0.12;

/// A light stage of a pipeline can be slow at no cost. An error says that this one was.
pub fn allow_for_slack(case: &Case<'_>, found: &mut Explanation) -> Result<(), String> {
    let Case { table, candidate, .. } = case;
    let lost_ms = found.lost_ms.unwrap_or(candidate.episode.lost_ms);
    let behind_ms = mean(case.steps().iter().map(|step| step.behind(step.slowest)));
    if !table.has_roles || behind_ms < lost_ms / 2.0 {
        return Ok(());
    }
    let beyond_ms = mean(case.steps().iter().map(|step| step.beyond_the_heaviest().max(0.0)));
    let held_up_ms = table.growth_ms(&candidate.episode).map_or(beyond_ms, |it| it.max(beyond_ms));
    found.lost_ms = Some(lost_ms.min(held_up_ms));
    (held_up_ms >= lost_ms / 3.0).then_some(()).ok_or_else(|| {
        format!(
            "{}: {} ms more per step go to {} than on the ranks that do the same work, but others \
             have more to do, so that may cost nothing",
            names(&Vec::from_iter(candidate.culprits.iter().map(|&index| table.ranks[index]))),
            ms(lost_ms),
            found.cause.title()
        )
    })
}

/// A host's delay costs nothing while its device has work. An error says why this one did not.
pub fn allow_for_running_ahead(case: &Case<'_>, found: &mut Explanation) -> Result<(), String> {
    if !case.table.runs_ahead {
        return Ok(());
    }
    let (episode, culprits) = (&case.candidate.episode, &case.candidate.culprits);
    let lost_ms = found.lost_ms.unwrap_or(episode.lost_ms);
    let ranks: Vec<_> = culprits.iter().map(|&index| case.table.ranks[index]).collect();
    let growth_ms = case.table.growth_ms(episode);
    if growth_ms.is_some_and(|growth_ms| growth_ms < lost_ms / 3.0) {
        return Err(format!(
            "{}: {} ms more per step go to {}, but steps are no longer, as the device hides it",
            names(&ranks),
            ms(lost_ms),
            found.cause.title()
        ));
    }
    found.lost_ms = Some(growth_ms.map_or(lost_ms, |growth_ms| growth_ms.min(lost_ms)));

    let steps = case.steps();
    let is_last = |step: &&Step<'_>| step.last_beside(step.slowest) == Some(step.slowest);
    let lateness =
        || steps.iter().filter_map(|it| it.later_by(case.suspect_in(it)?, case.model_in(it)));
    let late_ms = mean(lateness());
    let slack_ms = mean(steps.iter().map(|step| step.times(step.slowest).get(Column::DeviceWait)));
    let has_slack = slack_ms >= MIN_SHARE * episode.step_ms;
    // A full queue lets each host go on at the same moment, whatever it did before.
    let is_hidden =
        has_slack && growth_ms.is_none() && lateness().next().is_some() && late_ms < lost_ms / 3.0;
    if case.candidate.against == Against::Peers && is_hidden {
        return Err(format!(
            "{}: {} ms more per step go to {}, but it is not late for the collective, as the device hides it",
            names(&ranks),
            ms(lost_ms),
            found.cause.title()
        ));
    }
    if case.candidate.against == Against::Peers && late_ms < 0.0 {
        return Err(format!(
            "{}: more time goes to {} than on other ranks, but it is not late for the collective, and may \
             be waiting in a launch. Device timing is needed to decide",
            names(&ranks),
            found.cause.title()
        ));
    }
    if case.candidate.shape != Shape::Everyone && late_ms > 0.0 {
        found.evidence.push(format!(
            "it asked for the step's last collective after all others in {} of {} steps, {} ms late",
            steps.iter().filter(is_last).count(),
            steps.len(),
            ms(late_ms)
        ));
    }
    if growth_ms.is_none() && (case.table.hides_waits || has_slack) {
        found.evidence.push(
            "that is the most that it can cost: the device may be busy meanwhile, and device \
             timing is needed to decide"
                .into(),
        );
    }
    Ok(())
}

/// A rank that comes late to the collective, because it was still waiting for its own device.
pub fn slow_device(job: &JobView<'_>, table: &Table<'_>) -> Option<Finding> {
    let late_ms = |step: &Step<'_>, rank: usize| {
        let first = step.first_beside(rank)?;
        // The ranks that wait for a slow host are late too.
        let busier_ms = (step.behind(step.slowest) - step.behind(first)).max(0.0);
        Some(
            (step.later_by(rank, first)? - busier_ms).min(step.times(rank).get(Column::DeviceWait)),
        )
    };
    let lost_ms =
        |step: &Step<'_>| step.last_to_arrive().and_then(|it| late_ms(step, it)).unwrap_or(0.0);
    let loss = |step: &Step<'_>| Loss { ms: lost_ms(step), step_ms: step.length() };
    let losses: Vec<_> = table.steps.iter().map(loss).collect();
    let episode = Episode::find(&losses, &Search::new(MIN_SHARE, Pattern::Steady))?;
    let has_part = |step: &Step<'_>, rank, lost_ms: f64| late_ms(step, rank) >= Some(lost_ms / 2.0);
    let candidate = table.blame(Against::Peers, episode, lost_ms, has_part, has_part);
    let mut explanation = Explanation {
        cause: Cause::Device,
        evidence: vec![
            "it is the last to ask for the collective, and spends the difference waiting for its \
             own device"
                .into(),
        ],
        advice: "compare that device's clocks, temperature and batch sizes with the others'".into(),
        ..Explanation::default()
    };
    let case = Case { job, table, candidate: &candidate, slow: Vec::new() };
    device::explain_lateness(&case, &mut explanation);
    explanation.evidence.extend((table.has_roles && candidate.culprits.len() > 1).then(|| {
        "ranks of one tensor-parallel group or pipeline wait for each other on their devices, so \
         one of these may hold up the rest"
            .into()
    }));
    Some(to_finding(&case, explanation))
}

/// Even the slowest rank waits longer than it did, by more than what is `explained_ms` can cause.
pub fn longer_waits(job: &JobView<'_>, table: &Table<'_>, explained_ms: f64) -> Option<Finding> {
    let hidden =
        |times: &Times| if table.hides_waits { times.get(Column::Unexplained) } else { 0.0 };
    let waited = |times: &Times| times.waiting() + hidden(times);
    let on_device = table.steps.iter().any(|step| step.times(0).get(Column::DeviceWait) > 0.0);
    let min_share = if on_device { MIN_DEVICE_WAIT_SHARE } else { MIN_PEER_WAIT_SHARE };
    let mut candidate = table.against_past(&waited, &Search::new(min_share, Pattern::Steady))?;
    (candidate.episode.lost_ms > 2.0 * explained_ms).then_some(())?;
    (candidate.culprits, candidate.shape) = (Vec::new(), Shape::Everyone);
    let case = Case { job, table, candidate: &candidate, slow: Vec::new() };
    let cleared = match device::explain_longer_waits(&case) {
        Some(Ok(explanation)) => return Some(to_finding(&case, explanation)),
        other => other.and_then(Result::err),
    };

    let mut evidence =
        vec!["every rank here waits longer than before, and none for another".into()];
    let mut advice = Vec::new();
    if job.absent() > 0 {
        evidence.push(format!("{} of the job's ranks are not in this recording", job.absent()));
        advice.push("record the other nodes");
    }
    if let Some(sentence) = cleared {
        evidence.push(sentence);
    } else if on_device {
        evidence.push("the devices set the pace. Device timing is needed to tell a slow device from a slow network".into());
        advice.push("take a device profile of a few steps");
    }
    advice.push("check the network");
    let explanation = Explanation { evidence, advice: advice.join(", or "), ..Default::default() };
    Some(to_finding(&case, explanation))
}
