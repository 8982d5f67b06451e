//! Slow devices, by the times of their kernels: from the bridge step by step, or from imports.

use std::ops::Range;

use systrace_recording::{proto::Process, words::ms};

use super::{
    MIN_SHARE,
    candidate::Against,
    case::{Case, Explanation},
    episode::{Episode, Loss, Pattern, Search, mean},
    kernels::{ADVICE, Comparison, compare, device_faults},
    step::Step,
    table::Table,
    to_finding,
};
use crate::{
    Cause, Finding, Shape, Verdict,
    job_view::{JobView, names, numbers},
    usage::Usage,
};

/// Only the end of an episode is examined, as a device can run 50,000 kernels a second.
const MAX_EXAMINED_NS: u64 = 10_000_000_000;
const MAX_EXAMINED_PEERS: usize = 3;
/// A rank with this many times its peers' kernels has more work, not a slower device.
const MORE_KERNELS: f64 = 1.1;

fn kernel_ms(step: &Step<'_>, rank: usize) -> Option<f64> {
    Some(step.rows[rank].kernels()?.0)
}

/// Whether the bridge has timed the kernels of all ranks, in most of `steps`.
pub fn is_timed(steps: &[Step<'_>]) -> bool {
    let has_all = |step: &&Step<'_>| (0..step.rows.len()).all(|it| kernel_ms(step, it).is_some());
    2 * steps.iter().filter(has_all).count() > steps.len()
}

/// The mean milliseconds and number of the kernels of the rank that `pick` takes in each step.
fn load(steps: &[Step<'_>], pick: impl Fn(&Step<'_>) -> usize) -> (f64, f64) {
    let all = || steps.iter().filter_map(|step| step.rows[pick(step)].kernels());
    (mean(all().map(|(ms, _)| ms)), mean(all().map(|(_, count)| count)))
}

/// What the devices of some ranks did at the end of a case's episode.
fn usages(case: &Case<'_>, ranks: impl Iterator<Item = usize>) -> Vec<Usage> {
    let steps = case.steps();
    let end_ns = steps[steps.len() - 1].rows[0].end_ns();
    let recent = steps.partition_point(|step| step.rows[0].end_ns() + MAX_EXAMINED_NS < end_ns);
    let usage = |rank: usize| {
        let times = steps[recent].rows[rank].start_ns..steps[steps.len() - 1].rows[rank].end_ns();
        case.job.source.usage(case.table.ranks[rank], times)
    };
    ranks.map(usage).collect()
}

fn usages_of_peers(case: &Case<'_>) -> Vec<Usage> {
    let (culprits, step) = (&case.candidate.culprits, &case.steps()[0]);
    let is_peer = |it: &usize| !culprits.contains(it) && step.are_peers(*it, culprits[0]);
    let others = (0..case.table.ranks.len()).filter(is_peer);
    usages(case, others.take(MAX_EXAMINED_PEERS))
}

/// A rank whose kernels take longer than its peers', and are the same ones.
pub fn slow_kernels(job: &JobView<'_>, table: &Table<'_>) -> Option<Finding> {
    let lost_ms = |step: &Step<'_>| {
        (0..step.rows.len()).filter_map(|rank| step.extra_kernel_ms(rank)).fold(0.0, f64::max)
    };
    let loss = |step: &Step<'_>| Loss { ms: lost_ms(step), step_ms: step.length() };
    let episode = Episode::find(
        &Vec::from_iter(table.steps.iter().map(loss)),
        &Search::new(MIN_SHARE, Pattern::Steady),
    )?;
    let has_part =
        |step: &Step<'_>, rank, lost_ms: f64| step.extra_kernel_ms(rank) >= Some(lost_ms / 2.0);
    let candidate = table.blame(Against::Peers, episode, lost_ms, has_part, has_part);
    let case = Case { job, table, candidate: &candidate, slow: Vec::new() };

    let peers = usages_of_peers(&case);
    let peers = Vec::from_iter(&peers);
    let (mut culprits, mut evidence) = (Vec::new(), Vec::new());
    for (&rank, own) in
        candidate.culprits.iter().zip(usages(&case, candidate.culprits.iter().copied()))
    {
        if let Comparison::Slower(slowness) = compare(&own, &peers) {
            if culprits.is_empty() {
                evidence = slowness.evidence(&own, &peers);
            }
            culprits.push(rank);
        }
    }
    // A device with time to spare can be slow without delaying the step.
    let Episode { lost_ms, step_ms, .. } = candidate.episode;
    let lost_ms =
        table.growth_ms(&candidate.episode).map_or(lost_ms, |growth_ms| growth_ms.min(lost_ms));
    (!culprits.is_empty() && lost_ms >= MIN_SHARE * step_ms).then_some(())?;

    let others = (0..table.ranks.len()).filter(|it| !candidate.culprits.contains(it));
    let waiting = Vec::from_iter(others.filter(|_| table.runs_ahead).map(|it| table.ranks[it]));
    let (advice, lost_ms, culprits) = (ADVICE.into(), Some(lost_ms), Some(culprits));
    let explanation = Explanation {
        cause: Cause::Device,
        evidence,
        advice,
        lost_ms,
        culprits,
        ..Explanation::default()
    };
    Some(Finding { waiting_ranks: numbers(&waiting), ..to_finding(&case, explanation) })
}

/// Adds what is known of the device of a rank that waits for that longer than its peers do.
pub fn explain_lateness(case: &Case<'_>, explanation: &mut Explanation) {
    let rank = case.candidate.culprits[0];
    if is_timed(case.steps()) {
        let (own_ms, own) = load(case.steps(), |_| rank);
        let (usual_ms, usual) = load(case.steps(), |step| step.model_for(rank));
        explanation.evidence.push(format!(
            "it runs {own:.0} kernels in {} ms a step, and its peers {usual:.0} in {} ms",
            ms(own_ms),
            ms(usual_ms)
        ));
        if own >= MORE_KERNELS * usual {
            explanation.cause = Cause::Compute;
            explanation.advice = "even out the work that the ranks give their devices".into();
        }
    } else {
        explanation
            .evidence
            .push("device timing is needed to tell slower kernels from more of them".into());
    }
    let (own, peers) = (usages(case, [rank].into_iter()), usages_of_peers(case));
    explanation.evidence.extend(device_faults(&own[0], &Vec::from_iter(&peers)));
}

/// Why all ranks wait longer than they did, if their kernels were timed then and now.
pub fn explain_longer_waits(case: &Case<'_>) -> Option<Result<Explanation, String>> {
    let before = case.table.before(&case.candidate.episode)?;
    (is_timed(before) && is_timed(case.steps())).then_some(())?;
    let [(old_ms, old), (new_ms, new)] =
        [before, case.steps()].map(|it| load(it, |step| step.slowest));
    if new_ms - old_ms < case.candidate.episode.lost_ms / 2.0 {
        return Some(Err(
            "their kernels take no longer, so the time goes to collectives or copies".into(),
        ));
    }
    let mut evidence = vec![format!(
        "{new:.0} kernels take {} ms a step, where {old:.0} took {} ms",
        ms(new_ms),
        ms(old_ms)
    )];
    evidence.extend(device_faults(&usages(case, [0].into_iter())[0], &[]));
    let (cause, advice) = if new >= MORE_KERNELS * old {
        (Cause::Compute, "find what gives the devices more work than before")
    } else {
        (
            Cause::Device,
            "check the devices' cooling and power limits, and whether inputs have grown",
        )
    };
    let culprits = Some(Vec::from_iter(0..case.table.ranks.len()));
    Some(Ok(Explanation { cause, evidence, advice: advice.into(), culprits, ..Default::default() }))
}

/// A trace is short, but its times are exact, so it is judged as a whole.
pub fn find_in_imports(job: &JobView<'_>, verdict: &mut Verdict) {
    let traced = |rank: &Process| {
        let Range { start, end } = job.source.imported_times(rank)?;
        let times = job.source.shared_time(rank, start)..job.source.shared_time(rank, end);
        let is_in_scope = job.unix_ns(times.end) > job.scope.since_ns
            && (job.scope.steps.is_none() || step_ms(job, rank, &times).is_some());
        is_in_scope.then_some(times)
    };
    let traces: Vec<_> = job.ranks.iter().filter_map(|rank| Some((*rank, traced(rank)?))).collect();
    if traces.len() < 2 {
        return;
    }
    let usages: Vec<_> =
        traces.iter().map(|(rank, times)| job.source.usage(rank, times.clone())).collect();
    let (mut slow, mut unlike) = (Vec::new(), Vec::new());
    for (index, (rank, times)) in traces.iter().enumerate() {
        let peers = Vec::from_iter(usages[..index].iter().chain(&usages[index + 1..]));
        match compare(&usages[index], &peers) {
            Comparison::Slower(it)
                if it.extra_ns >= MIN_SHARE * (times.end - times.start) as f64 =>
            {
                slow.push((*rank, times, it.extra_ns, it.evidence(&usages[index], &peers)));
            }
            Comparison::Unlike => unlike.push(*rank),
            _ => {}
        }
    }
    if !unlike.is_empty() {
        verdict.unseen.push(format!(
            "{}: no other trace has the same kernels to compare with",
            names(&unlike)
        ));
    }
    let culprits: Vec<_> = slow.iter().map(|(rank, ..)| *rank).collect();
    let Some((rank, times, extra_ns, evidence)) =
        slow.into_iter().max_by(|one, other| one.2.total_cmp(&other.2))
    else {
        let is_new = unlike.len() < traces.len()
            && verdict.findings.iter().all(|it| it.cause != Cause::Device);
        return verdict.checked.extend(
            (is_new && !verdict.checked.contains(&Cause::Device)).then_some(Cause::Device),
        );
    };
    let share = extra_ns / (times.end - times.start) as f64;
    let (unit, unit_ms) = step_ms(job, rank, times).map_or(("second", 1e3), |ms| ("step", ms));
    let what = format!("{}, {} ms lost per {unit}", Cause::Device.title(), ms(share * unit_ms));
    // What the host's waits only suggested is now measured.
    verdict.findings.retain(|it| it.cause != Cause::Device);
    verdict.checked.retain(|&cause| cause != Cause::Device);
    verdict.findings.push(Finding {
        lost_ms_per_step: share * unit_ms,
        headline: format!("SLOW in the traces from {}", job.clock(times.start)),
        evidence,
        advice: ADVICE.into(),
        shape: Some(if culprits.len() == 1 { Shape::Fixed } else { Shape::Group }),
        since_ns: job.unix_ns(times.start),
        share,
        ..job.finding(Cause::Device, &culprits, &what)
    });
    verdict.findings.sort_by(|one, other| {
        other
            .status()
            .cmp(&one.status())
            .then(other.lost_ms_per_step.total_cmp(&one.lost_ms_per_step))
    });
}

/// The mean of the steps that touch `times`.
fn step_ms(job: &JobView<'_>, rank: &Process, times: &Range<u64>) -> Option<f64> {
    let rows =
        job.steps_of(rank).filter(|row| row.start_ns < times.end && row.end_ns() > times.start);
    Some(mean(rows.map(|row| row.length_ms()))).filter(|&ms| ms > 0.0)
}
