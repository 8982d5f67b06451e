//! The difference between the culprits' samples and those that they are held against.

use std::{cmp::Reverse, sync::Arc};

use systrace_recording::{Column, Frame, Stack, words::ms};

use super::{Case, Explanation};
use crate::{
    lines::{Tally, heaviest},
    slow::{
        detect::Against,
        model::Metric,
        samples::{CODES, Code, MIN_RATIO, RankSteps},
    },
};

/// Code stands out only by this many standard deviations of the count of its samples.
const SIGNIFICANCE: f64 = 3.0;
const LISTED: usize = 3;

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
    pub fn of(case: &'a Case<'a>, usual: &'a [RankSteps<'a>], column: Column) -> Self {
        let is_blocked = case.has_sched().then_some(column != Column::Running);
        let [slow, usual] = [&*case.slow, usual].map(|examined| {
            Profile::of(examined, is_blocked, case.mean(Metric::Column(column), examined))
        });
        let [by_line, by_function] = CODES.map(|code| slow.differences(&usual, code));
        if standing_out_ms(&by_function) > 1.5 * standing_out_ms(&by_line) {
            return Self { slow, code: CODES[1], differences: by_function };
        }
        Self { slow, code: CODES[0], differences: by_line }
    }

    /// The standard error of [`Self::standing_out_ms`], which comes of counting samples.
    pub fn error_ms(&self) -> f64 {
        let samples = self.slow.samples.iter().map(|it| it.2).sum::<u64>().max(1);
        (self.standing_out_ms() * self.slow.ms_per_step / samples as f64).sqrt()
    }

    pub fn standing_out_ms(&self) -> f64 {
        standing_out_ms(&self.differences)
    }

    /// With the code that differs as evidence.
    pub fn explain(&self, case: &Case<'_>) -> Explanation {
        let others = if matches!(case.episode.against, Against::Past(_)) {
            "before"
        } else {
            "on its peers"
        };
        let is_notable = |(index, it): &(usize, &Difference)| {
            let is_beside_the_point =
                self.differences[0].standing_out_ms > 0.0 && it.standing_out_ms == 0.0;
            *index == 0
                || !is_beside_the_point && it.slow_ms - it.usual_ms >= case.episode.excess_ms / 8.0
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
        Some(case.culprits.iter().copied().filter(|index| !is_cleared(index)).collect())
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
    fn of(examined: &'a [RankSteps<'_>], is_blocked: Option<bool>, ms_per_step: f64) -> Self {
        let of_rank = |it: &'a RankSteps<'_>| {
            it.samples(is_blocked).map(|(_, stack, count)| (it.rank.id, stack, count))
        };
        let mut samples = Vec::from_iter(examined.iter().flat_map(of_rank));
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
        let is_known = usual_tally.total() > 0 || usual.ms_per_step < self.ms_per_step / MIN_RATIO;

        let difference = |(code, share): (Option<Frame>, f64)| {
            let usual_share = usual_tally.share(&code);
            let (count, expected) = (share * slow_count, typical * usual_share * slow_count);
            let deviation = (count.midpoint(expected) * (1.0 + weight)).sqrt();
            let stands_out = is_known
                && count >= MIN_RATIO * expected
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
