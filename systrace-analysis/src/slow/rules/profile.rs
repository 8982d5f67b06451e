//! The difference between the culprits' samples and those that they are held against.

use std::{cmp::Reverse, sync::Arc};

use systrace_recording::{Column, Frame, Inside, Stack, ledger::has_column, words::ms};

use super::{Case, Explanation};
use crate::{
    evidence::{Evidence, EvidenceKind},
    lines::{Tally, heaviest, own_line},
    slow::{candidate::Against, case::RankSteps, episode::clipped_mean},
};

/// Code has changed if it takes this many times as long as the rest of the code suggests.
const STANDING_OUT: f64 = 2.5;
/// And if that is this many standard deviations of the count of its samples.
const SIGNIFICANCE: f64 = 2.5;
const LISTED: usize = 3;

/// What a stack counts for.
type Code = fn(&[Frame]) -> Option<Frame>;

const LINE: Code = |stack| own_line(stack).cloned();
/// This finds what is slower inside a library, under a line that does much else.
const FUNCTION: Code = |stack| stack.first().map(|frame| Frame { line: None, ..frame.clone() });

/// The samples of stepping threads in one column of the ledger.
struct Profile<'a> {
    /// Each with its rank's process, and how many it stands for.
    samples: Vec<(u32, &'a Stack, u64)>,
    /// What the column holds.
    ms_per_step: f64,
}

/// Milliseconds per step of one piece of code.
pub struct Difference {
    pub code: Option<Frame>,
    slow_ms: f64,
    usual_ms: f64,
    /// What a slower CPU or a larger batch would not explain, or else 0.
    pub standing_out_ms: f64,
}

pub struct Comparison<'a> {
    slow: Profile<'a>,
    code: Code,
    /// The largest growth first.
    pub differences: Vec<Difference>,
}

impl<'a> Comparison<'a> {
    pub fn of(case: &'a Case<'_>, usual: &'a [RankSteps<'_>], column: Column) -> Self {
        let slow =
            case.steps().iter().filter_map(|it| Some(it.times(case.suspect_in(it)?).get(column)));
        let usual_ms = match case.table.before(&case.candidate.episode) {
            Some(before) if case.candidate.against != Against::Peers => {
                clipped_mean(before.iter().map(|step| step.times(step.slowest).get(column)))
            }
            _ => {
                clipped_mean(case.steps().iter().map(|it| it.times(case.model_in(it)).get(column)))
            }
        };
        let is_blocked = case.has_sched().then_some(column != Column::Running);
        let slow = Profile::of(&case.slow, is_blocked, clipped_mean(slow));
        let usual = Profile::of(usual, is_blocked, usual_ms);
        let [by_line, by_function] = [LINE, FUNCTION].map(|code| slow.differences(&usual, code));
        if standing_out_ms(&by_function) > 1.5 * standing_out_ms(&by_line) {
            return Self { slow, code: FUNCTION, differences: by_function };
        }
        Self { slow, code: LINE, differences: by_line }
    }

    pub fn standing_out_ms(&self) -> f64 {
        standing_out_ms(&self.differences)
    }

    /// With the code that differs as evidence.
    pub fn explain(&self, case: &Case<'_>) -> Explanation {
        let others =
            if case.candidate.against == Against::Peers { "on a fast rank" } else { "before" };
        let is_notable = |(index, it): &(usize, &Difference)| {
            let is_beside_the_point =
                self.differences[0].standing_out_ms > 0.0 && it.standing_out_ms == 0.0;
            *index == 0
                || !is_beside_the_point
                    && it.slow_ms - it.usual_ms >= case.candidate.episode.lost_ms / 8.0
        };
        let notable = self.differences.iter().take(LISTED).enumerate().filter(is_notable);
        let mut evidence: Vec<_> = notable
            .filter_map(|(_, Difference { code, slow_ms, usual_ms, .. })| {
                let (code, slow, usual) = (code.as_ref()?.brief(), ms(*slow_ms), ms(*usual_ms));
                Some(format!("{code} takes about {slow} ms per step, against {usual} {others}"))
            })
            .collect();
        if evidence.is_empty() {
            evidence.push("there are no samples to show where".into());
        }
        let stack = heaviest(self.worst().map(|(_, stack, count)| (Some(stack), count)));
        Explanation { evidence, stack, ..Explanation::default() }
    }

    /// The suspects that do run the worst code. Another may just have been slowest now and then.
    pub fn confirmed(&self, case: &Case<'_>) -> Option<Vec<usize>> {
        let by_rank: Tally<_> = self.worst().map(|(process, _, count)| (process, count)).collect();
        let (_, most) = by_rank.ranked().into_iter().next()?;
        let is_cleared = |&index: &usize| {
            let process = case.table.ranks[index].id;
            case.slow.iter().any(|examined| examined.rank.id == process)
                && by_rank.share(process) < most / 6.0
        };
        Some(case.candidate.culprits.iter().copied().filter(|index| !is_cleared(index)).collect())
    }

    fn worst(&self) -> impl Iterator<Item = (u32, &'a Stack, u64)> {
        let samples = self.slow.samples.iter().copied();
        samples.filter(|(_, stack, _)| (self.code)(stack) == self.differences[0].code)
    }
}

fn standing_out_ms(differences: &[Difference]) -> f64 {
    differences.iter().map(|difference| difference.standing_out_ms).sum()
}

impl<'a> Profile<'a> {
    /// Leaves out the samples that fall in spans which another column owns, and those of rare
    /// stalls: a checkpoint's would pass for the cause of whatever small loss the other steps have.
    fn of(examine: &'a [RankSteps<'_>], is_blocked: Option<bool>, ms_per_step: f64) -> Self {
        let mut samples = Vec::new();
        for examined in examine {
            let (owned, stalls) = (examined.times_of(has_column), examined.rare_stalls());
            let sample = |(event, ns): (&'a Evidence, u64)| match event.kind {
                EvidenceKind::Sample { is_blocked: it, period_ns, .. }
                    if is_blocked.is_none_or(|wanted| it == wanted)
                        && event.inside() != Some(Inside::Launch) =>
                {
                    let left_out_ns = event.ns_in(&owned).saturating_add(event.ns_in(&stalls));
                    let count = ns.saturating_sub(left_out_ns).checked_div(period_ns)?;
                    Some((event.process, event.stack.as_ref()?, count)).filter(|_| count > 0)
                }
                _ => None,
            };
            samples.extend(examined.own().filter_map(sample));
        }
        // Stacks are shared, and adding them up by address spares hashing all their text.
        samples.sort_by_key(|&(process, stack, _)| (process, stack.as_ptr()));
        samples.dedup_by(|later, earlier| {
            let is_same = later.0 == earlier.0 && Arc::ptr_eq(later.1, earlier.1);
            earlier.2 += if is_same { later.2 } else { 0 };
            is_same
        });
        samples.sort_by_key(|&(process, stack, count)| (Reverse(count), process, stack[0].line));
        Self { samples, ms_per_step }
    }

    fn differences(&self, usual: &Self, code: Code) -> Vec<Difference> {
        let [slow_tally, usual_tally]: [Tally<_>; 2] = [self, usual].map(|profile| {
            profile.samples.iter().map(|&(_, it, count)| (code(it), count)).collect()
        });
        let mut ratios: Vec<_> = (usual_tally.ranked().into_iter())
            .map(|(code, share)| (slow_tally.share(code) / share, share))
            .collect();
        ratios.sort_by(|one, other| one.0.total_cmp(&other.0));
        // What has become of the share of most code is what should have become of any.
        let mut covered = 0.0;
        let typical = ratios.iter().find(|(_, share)| {
            covered += share;
            covered >= 0.5
        });
        // With few samples to go by, the ledger says more.
        let by_ledger = (usual.ms_per_step / self.ms_per_step).min(1.0);
        let typical = typical.map_or(by_ledger, |(ratio, _)| ratio.max(by_ledger / 2.0));

        let [slow_count, usual_count] =
            [&slow_tally, &usual_tally].map(|it| it.total().max(1) as f64);
        // How many samples of the usual profile one of the slow profile is worth.
        let weight = if usual_tally.total() > 0 { typical * slow_count / usual_count } else { 0.0 };
        // If its samples are gone, any code would look new.
        let is_known =
            usual_tally.total() > 0 || usual.ms_per_step < self.ms_per_step / STANDING_OUT;

        let difference = |(code, share): (Option<Frame>, f64)| {
            let usual_share = usual_tally.share(&code);
            let (count, expected) = (share * slow_count, typical * usual_share * slow_count);
            let deviation = (count.midpoint(expected) * (1.0 + weight)).sqrt();
            let stands_out = is_known
                && count >= STANDING_OUT * expected
                && count - expected >= SIGNIFICANCE * deviation;
            let excess_ms = (count - expected) / slow_count * self.ms_per_step;
            Difference {
                code,
                slow_ms: share * self.ms_per_step,
                usual_ms: usual_share * usual.ms_per_step,
                standing_out_ms: if stands_out { excess_ms } else { 0.0 },
            }
        };
        let mut all: Vec<_> = slow_tally.ranked().into_iter().map(difference).collect();
        all.sort_by(|one, other| {
            let growth = |it: &Difference| it.slow_ms - it.usual_ms;
            let by_standing = other.standing_out_ms.total_cmp(&one.standing_out_ms);
            by_standing.then(growth(other).total_cmp(&growth(one)))
        });
        all
    }
}
