//! What the host cannot see into: time on a device, on the network, or on ranks that are not here.

use systrace_recording::words::ms;

use super::{
    Case, Explanation,
    kernels::{compare, device_faults, evidence_and_advice, extra_kernel},
};
use crate::{
    Cause, Shape,
    slow::{detect::Episode, model::Metric},
    statistics::{mean, sample},
    usage::Usage,
};

/// Only the end of an episode is examined, as a device can run 50,000 kernels a second.
const MAX_EXAMINED_NS: u64 = 10_000_000_000;
const QUEUED_STEPS: usize = 4;
const MAX_EXAMINED_PEERS: usize = 3;

/// The mean milliseconds and number of the kernels in some ranks' steps.
fn load(
    case: &Case<'_>,
    ranks: &[usize],
    steps: impl Iterator<Item = usize> + Clone,
) -> (f64, f64) {
    let of_rank = |rank| steps.clone().filter_map(move |step| case.table.row(rank, step).kernels());
    let all = || sample(ranks, MAX_EXAMINED_PEERS).flat_map(of_rank);
    (mean(all().map(|(ms, _)| ms)), mean(all().map(|(_, count)| count)))
}

/// What the device of a rank did at the end of a case's episode.
fn usage(case: &Case<'_>, rank: usize) -> Usage {
    usage_in(case, rank, case.episode.steps.clone())
}

/// The same of the steps before the episode, but for the last, whose work may have run in it.
fn usage_before(case: &Case<'_>, rank: usize) -> Usage {
    let Episode { baseline, steps, .. } = case.episode;
    usage_in(case, rank, baseline.iter().copied().filter(|it| it + QUEUED_STEPS < steps.start))
}

fn usage_in(case: &Case<'_>, rank: usize, steps: impl Iterator<Item = usize> + Clone) -> Usage {
    let rows = steps.map(|step| case.table.row(rank, step));
    let end_ns = rows.clone().map(|row| row.end_ns()).max().unwrap_or(0);
    let latest = rows.filter(|row| row.end_ns().saturating_add(MAX_EXAMINED_NS) >= end_ns);
    let start_ns = latest.map(|row| row.start_ns()).min().unwrap_or(end_ns);
    case.job.source.usage(case.table.ranks[rank], start_ns..end_ns)
}

/// Whether two ranks have the same device. Each one's kernels then last through the other's turns.
fn share_a_device(case: &Case<'_>, ranks: [usize; 2], usages: [&Usage; 2]) -> bool {
    let [one, other] = ranks.map(|it| &case.job.home(case.table.ranks[it].id).0.host);
    one == other
        && usages[0].main_device().is_some()
        && usages[0].main_device() == usages[1].main_device()
}

/// The innocent peers of the first culprit, and what some of their devices did.
fn peers(case: &Case<'_>) -> (Vec<usize>, Vec<Usage>) {
    let others = case.table.peers.sample_beside(case.culprits[0]);
    let peers = Vec::from_iter(others.filter(|it| case.culprits.binary_search(it).is_err()));
    let usages = sample(&peers, MAX_EXAMINED_PEERS).map(|peer| usage(case, peer)).collect();
    (peers, usages)
}

/// Tells a slow device from one that has more to do.
pub fn longer_kernels(case: &Case<'_>) -> Option<Explanation> {
    let (episode, rank) = (case.episode, case.culprits[0]);
    let uneven = |evidence| {
        Explanation {
        cause: Cause::Imbalance,
        evidence: vec![evidence],
        advice: "even out the work that the ranks give their devices, for example by packing sequences or sorting them by length".into(),
        ..Explanation::default()
    }
    };
    if case.shape == Shape::Moving {
        return Some(uneven(format!(
            "in each step the kernels of some rank take {} ms longer than its peers', and a slow device would stay the same one",
            ms(episode.excess_ms)
        )));
    }
    let (peers, theirs) = peers(case);
    let [(own_ms, own_count), (usual_ms, usual_count)] =
        [&[rank], &*peers].map(|it| load(case, it, episode.steps.clone()));
    let counted = format!(
        "it runs {own_count:.0} kernels in {} ms a step, and its peers {usual_count:.0} in {} ms",
        ms(own_ms),
        ms(usual_ms)
    );
    let (own, theirs) = (usage(case, rank), Vec::from_iter(&theirs));
    if let Some((name, share)) =
        extra_kernel(&own, &theirs).filter(|it| it.1 * own_ms >= (own_ms - usual_ms) / 2.0)
    {
        let mut explanation = uneven(counted);
        explanation.evidence.push(format!(
            "{name} takes {} ms a step, and its peers do not run that",
            ms(share * own_ms)
        ));
        return Some(explanation);
    }
    let mut sampled = sample(&peers, MAX_EXAMINED_PEERS).zip(&theirs);
    if sampled.any(|(peer, its)| share_a_device(case, [rank, peer], [&own, its])) {
        return None;
    }
    let (slowness, extra) = (compare(&own, &theirs), own_ms / usual_ms - 1.0);
    let explained =
        slowness.as_ref().map_or(extra - (own_count / usual_count - 1.0), |it| it.ratio - 1.0);
    if explained < extra / 2.0 {
        return Some(uneven(counted));
    }
    let (mut evidence, advice) = evidence_and_advice(&own, &theirs);
    evidence.insert(0, slowness.map_or(counted, |it| it.describe()));
    Some(Explanation { cause: Cause::Device, evidence, advice, ..Explanation::default() })
}

/// For a culprit that is `late_ms` behind its peers, and whose kernels are not timed.
pub fn late(case: &Case<'_>, late_ms: f64) -> Explanation {
    let (own, (_, theirs)) = (usage(case, case.culprits[0]), peers(case));
    let (faults, advice) = evidence_and_advice(&own, &Vec::from_iter(&theirs));
    let mut evidence = vec![
        format!(
            "its device gets through its work {} ms after the others, which then wait for it in a collective",
            ms(late_ms)
        ),
        "device timing is needed to tell slower kernels from more of them, or from a slow link"
            .into(),
    ];
    evidence.extend(faults);
    Explanation { cause: Cause::Device, evidence, advice, ..Explanation::default() }
}

/// For steps that are longer although no rank holds up the others.
pub fn longer_waits(case: &Case<'_>) -> Explanation {
    let Case { job, table, episode, .. } = case;
    let mut evidence = vec![
        "every rank here waits longer than before, and none is seen to hold up the others".into(),
    ];
    let mut advice = Vec::new();
    if job.absent() > 0 {
        evidence.push(format!("{} of the job's ranks are not in this recording", job.absent()));
        advice.push("record the other nodes");
    }
    if table.is_timed {
        if let Some(explanation) = all_kernels_longer(case) {
            return explanation;
        }
        evidence
            .push("their kernels take no longer, so the time goes to collectives or copies".into());
    } else if table.runs_ahead && job.ranks.len() + job.absent() == 1 {
        return lone_device(case);
    } else if table.runs_ahead && table.mean(Metric::Waiting, 0, episode.steps.clone()) > 0.0 {
        evidence.push("the devices set the pace. Device timing is needed to tell a slow device from a slow network".into());
        advice.push("take a device profile of a few steps");
    }
    if job.ranks.len() + job.absent() > 1 {
        advice.push("check the network");
    }
    let advice = if advice.is_empty() {
        "check the copies to and from the device".into()
    } else {
        advice.join(", or ")
    };
    Explanation { evidence, advice, ..Explanation::default() }
}

/// A job of one rank has no peer and no network to wait for.
fn lone_device(case: &Case<'_>) -> Explanation {
    let mut evidence = vec![
        "the host only waits for its device. Device timing is needed to tell slower kernels from more of them".into(),
    ];
    evidence.extend(device_faults(&usage(case, 0), &[&usage_before(case, 0)]));
    let advice =
        "see whether its inputs have grown, or take a device profile of a few steps".into();
    Explanation {
        cause: Cause::Device,
        evidence,
        advice,
        culprits: Some(vec![0]),
        ..Explanation::default()
    }
}

fn all_kernels_longer(case: &Case<'_>) -> Option<Explanation> {
    let (episode, everyone) = (case.episode, Vec::from_iter(0..case.table.ranks.len()));
    let (old_ms, old) = load(case, &everyone, episode.baseline.iter().copied());
    let (new_ms, new) = load(case, &everyone, episode.steps.clone());
    (old_ms > 0.0 && new_ms - old_ms >= episode.excess_ms / 2.0).then_some(())?;
    let mut evidence = vec![format!(
        "{new:.0} kernels take {} ms a step, where {old:.0} took {} ms",
        ms(new_ms),
        ms(old_ms)
    )];
    let (now, before) = (usage(case, 0), usage_before(case, 0));
    let extra =
        extra_kernel(&now, &[&before]).filter(|it| it.1 * new_ms >= (new_ms - old_ms) / 2.0);
    match &extra {
        Some((name, share)) => {
            evidence.push(format!("{name} is new, and takes {} ms a step", ms(share * new_ms)))
        }
        None => evidence.extend(device_faults(&now, &[&before])),
    }
    let (cause, advice) = if extra.is_some() || new / old - 1.0 >= (new_ms / old_ms - 1.0) / 2.0 {
        (Cause::Compute, "find what gives the devices more work than before")
    } else {
        (
            Cause::Device,
            "check the devices' cooling and power limits, and whether inputs have grown",
        )
    };
    Some(Explanation {
        cause,
        evidence,
        advice: advice.into(),
        culprits: Some(everyone),
        ..Explanation::default()
    })
}

/// For the `stage` of a pipeline that has `work_ms` to do in a step, where the others have `usual_ms`.
pub fn heavy_stage(stage: &str, work_ms: f64, usual_ms: f64, is_one_rank: bool) -> Explanation {
    let mut evidence = vec![format!(
        "{stage} has {} ms of work in a step and the others {} ms, so they wait for it",
        ms(work_ms),
        ms(usual_ms)
    )];
    evidence.push(match is_one_rank {
        true => {
            "it has no replica to be compared with, so slow hardware would look the same".into()
        }
        false => "all its ranks are alike in that, so no one device is at fault".into(),
    });
    let advice = "move layers from that stage to the others".into();
    Explanation { cause: Cause::Imbalance, evidence, advice, ..Explanation::default() }
}
