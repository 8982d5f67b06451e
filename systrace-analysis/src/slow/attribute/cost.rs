//! What each step of an episode would gain if the culprits were like their peers.

use std::ops::Range;

use systrace_recording::{Column, Role, words::ms};

use super::Excess;
use crate::slow::{
    detect::{Against, Episode, job::noise_in},
    explain::{Case, Explanation},
    limits::{MIN_COST, MIN_STEPS},
    model::{Metric, Moment, Residuals, Table},
    samples::RankSteps,
};
use crate::{
    lines::own_line,
    statistics::{mean, tapered_mean},
};

/// How many standard errors the growth of steps must reach, once an episode is known.
const GROWTH_SIGNIFICANCE: f64 = 2.0;
/// A host that waits for its device for this share of a step has time to spare.
const MIN_SLACK: f64 = 0.08;
const EXAMINED_PEERS: usize = 3;

pub struct Cost {
    pub ms: f64,
    /// What shows it, or limits what is known of it.
    pub evidence: Vec<String>,
}

/// How much longer the steps of an episode are than before.
#[derive(Clone, Copy)]
enum Growth {
    NoBaseline,
    NotSignificant,
    By(f64),
}

/// Why an episode costs nothing, as far as can be seen.
#[derive(Clone, Copy)]
pub enum Hidden {
    BehindOthers,
    BehindDevice,
    StepsAreNoLonger,
    /// The rank is no later than its peers, so what it has more of may be waiting.
    NotLate,
    /// Something larger began at the same time.
    BehindLarger,
}

/// How much longer the steps of `episode` are than those of its baseline, less what is `explained`
/// of each step, and the standard error of that.
pub fn growth(table: &Table<'_>, episode: &Episode, explained: &[f64]) -> Option<(f64, f64)> {
    let Episode { steps, baseline, .. } = episode;
    (!baseline.is_empty()).then_some(())?;
    let left = Vec::from_iter(table.lengths.iter().zip(explained).map(|(ms, known)| ms - known));
    let before = Vec::from_iter(baseline.iter().map(|&step| left[step]));
    let noise = noise_in(table, Metric::Waiting, &left, baseline);
    Some((
        tapered_mean(&left[steps.clone()]) - tapered_mean(&before),
        noise.error_between(steps.len(), baseline.len()),
    ))
}

/// Whether the steps just before and just after `episode` are shorter by at least half of
/// `growth_ms`. Otherwise the growth is that of a longer slowdown which it happens to lie in.
fn stands_out_nearby(
    table: &Table<'_>,
    episode: &Episode,
    explained: &[f64],
    growth_ms: f64,
) -> bool {
    let Range { start, end } = episode.steps;
    let left = |steps: Range<usize>| {
        tapered_mean(&Vec::from_iter(steps.map(|step| table.lengths[step] - explained[step])))
    };
    let reach = (end - start).max(2 * MIN_STEPS);
    let before = start.saturating_sub(reach).max(table.judged.start)..start;
    let after = end..(end + reach).min(table.judged.end);
    let mut sides = [before, after].into_iter().filter(|steps| steps.len() >= MIN_STEPS);
    sides.all(|steps| left(start..end) - left(steps) >= growth_ms / 2.0)
}

/// The share of the culprits' time at the line to blame during which their peers all waited. No
/// slack hides that part. It counts where ranks meet several times in a step, which a replay misses.
pub fn share_in_peers_waits(case: &Case<'_>, explanation: &Explanation) -> f64 {
    let line = explanation.stack.as_deref().and_then(own_line);
    let (mut held_up_ns, mut all_ns) = (0, 0);
    for culprit in case.slow.iter().filter(|_| line.is_some() && !case.table.runs_ahead) {
        let read = |peer| RankSteps::read(case.job, case.table, peer, culprit.steps.clone());
        let peers = case.table.peers.sample_beside(culprit.index).take(EXAMINED_PEERS);
        let waits = peers.filter_map(read).map(|peer| peer.times_of(|role| role == Role::PeerWait));
        let waits = Vec::from_iter(waits);
        for (sample, ns) in culprit.own().filter(|(it, _)| it.is_sample()) {
            if sample.stack.as_deref().and_then(own_line) == line {
                held_up_ns += waits.iter().map(|it| sample.ns_in(it)).min().unwrap_or(0).min(ns);
                all_ns += ns;
            }
        }
    }
    held_up_ns as f64 / all_ns.max(1) as f64
}

/// `explained` is what earlier findings account for in each step.
pub fn of(excess: &Excess<'_>, culprits: &[usize], explained: &[f64]) -> Result<Cost, Hidden> {
    let &Excess { table, episode, .. } = excess;
    let least_ms = MIN_COST * table.step_ms(episode.steps.clone());
    let growth = growth(table, episode, explained);
    // Otherwise the time has only moved from another column.
    let has_grown = growth.is_some_and(|(ms, _)| ms >= episode.excess_ms / 2.0);
    if matches!(episode.against, Against::Past(_)) && !table.runs_ahead && !has_grown {
        return Err(Hidden::StepsAreNoLonger);
    }
    let measured = match growth {
        None => Growth::NoBaseline,
        Some((ms, error_ms))
            if ms >= least_ms.max(GROWTH_SIGNIFICANCE * error_ms)
                && stands_out_nearby(table, episode, explained, ms) =>
        {
            Growth::By(ms)
        }
        Some(_) => Growth::NotSignificant,
    };
    let is_flat =
        growth.is_some_and(|(ms, error_ms)| ms + GROWTH_SIGNIFICANCE * error_ms < least_ms);
    let (ms, evidence) = match (episode.metric, measured) {
        (Metric::Kernels, Growth::By(growth_ms)) => (growth_ms, Vec::new()),
        (Metric::Kernels, _) if is_flat => return Err(Hidden::StepsAreNoLonger),
        (Metric::Column(_), _) if table.runs_ahead => {
            behind_a_queue(table, episode, culprits, measured)?
        }
        _ => match (replay(excess), measured) {
            (gain_ms, _) if gain_ms >= least_ms => {
                (gain_ms + waits_added(table, episode).max(0.0), Vec::new())
            }
            // A pipeline waits for a light stage too, while it fills and drains.
            (_, Growth::By(growth_ms)) if table.has_stages() => (growth_ms, Vec::new()),
            _ => return Err(Hidden::BehindOthers),
        },
    };
    Ok(Cost { ms: ms.min(episode.excess_ms), evidence })
}

/// What steps would gain without the excess, if each lasts as long as its busiest rank needs.
fn replay(excess: &Excess<'_>) -> f64 {
    let longest = |cured: f64| {
        let work = |rank, step| excess.work(rank, step) - cured * excess.at(rank, step);
        let longest = excess.table.greatest(excess.episode.steps.clone(), work);
        mean(longest.iter().map(|it| it.0).filter(|&ms| ms > f64::MIN))
    };
    longest(0.0) - longest(1.0)
}

/// How much longer than before even the busiest rank waits. Where ranks meet several times in a
/// step, a culprit holds up one meeting although another rank is slower before the next.
fn waits_added(table: &Table<'_>, episode: &Episode) -> f64 {
    if episode.baseline.is_empty() || table.runs_ahead {
        return 0.0;
    }
    let waits = table.waits();
    mean(episode.steps.clone().map(|it| waits[it]))
        - mean(episode.baseline.iter().map(|&it| waits[it]))
}

/// A host's delay costs nothing while its device has work.
fn behind_a_queue(
    table: &Table<'_>,
    episode: &Episode,
    culprits: &[usize],
    growth: Growth,
) -> Result<(f64, Vec<String>), Hidden> {
    let (steps, rank) = (|| episode.steps.clone(), culprits[0]);
    let has_peers = episode.against == Against::Peers && !episode.ranks.is_empty();
    let [last_ms, mean_ms] = [Moment::LastEnqueue, Moment::MeanEnqueue].map(|moment| {
        let residuals = has_peers.then(|| Residuals::of(table, Metric::Moment(moment)))?;
        Some(residuals.measured(rank, steps())).filter(|it| !it.is_empty()).map(mean)
    });
    let late_ms = last_ms.zip(mean_ms).map(|(last, mean)| last.max(mean));
    let is_late = |share: f64| late_ms.is_none_or(|ms| ms >= share * episode.excess_ms);
    let mut evidence = Vec::from_iter(late_ms.map(|late_ms| {
        format!("it asks for its collectives {} ms later than its peers", ms(late_ms))
    }));
    match growth {
        Growth::NotSignificant => Err(Hidden::BehindDevice),
        Growth::By(growth_ms) if growth_ms > 2.0 * episode.excess_ms => Err(Hidden::BehindLarger),
        _ if !is_late(0.0) => Err(Hidden::NotLate),
        Growth::By(growth_ms) => Ok((growth_ms, evidence)),
        Growth::NoBaseline => {
            let slack_ms = table.mean(Metric::Column(Column::DeviceWait), rank, steps());
            let has_slack = slack_ms >= MIN_SLACK * table.step_ms(steps());
            // A full queue lets each host go on at the same moment, whatever it did before.
            let has_caught_up = last_ms.is_none_or(|ms| ms < episode.excess_ms / 3.0);
            let can_hide = !table.synchronises(rank, steps())
                && table.row(rank, episode.steps.start).enqueued_ns().is_some();
            if has_slack && (can_hide && has_caught_up || !is_late(0.05)) {
                return Err(Hidden::BehindDevice);
            }
            evidence.push(
                "that is the most that it can cost: the device may be busy meanwhile, and device timing is needed to decide".into(),
            );
            Ok((episode.excess_ms, evidence))
        }
    }
}

impl Hidden {
    /// How a sentence about the excess goes on. `None` if something else is reported in its place.
    pub fn describe(self) -> Option<&'static str> {
        Some(match self {
            Self::BehindOthers => "others have more to do, so that may cost nothing",
            Self::BehindDevice => "its device has work meanwhile, so that may cost nothing",
            Self::NotLate => "it is not late for its collectives, and may be waiting in a launch",
            Self::StepsAreNoLonger | Self::BehindLarger => return None,
        })
    }
}
