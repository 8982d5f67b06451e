//! A candidate with the events that bear on it, for a rule to explain.

use std::{borrow::Cow, ops::Range};

use systrace_recording::{Role, Stack, proto::Process};

use super::{
    MIN_SHARE,
    candidate::{Against, Candidate},
    episode::{MAX_OUTLIERS, median},
    step::{Step, has_sched},
    table::Table,
};
use crate::{
    Cause,
    evidence::{Evidence, EvidenceKind, EvidenceSet},
    job_view::JobView,
    lines::{Tally, heaviest},
};

/// Only the end of a long episode is examined, and only a few of many ranks.
const MAX_EXAMINED_NS: u64 = 120_000_000_000;
const MIN_EXAMINED_STEPS: usize = 50;
const MAX_EXAMINED_RANKS: usize = 4;

/// What a rule has to say.
#[derive(Default)]
pub struct Explanation {
    pub cause: Cause,
    pub evidence: Vec<String>,
    pub advice: String,
    pub stack: Option<Stack>,
    /// The loss, if the rule knows it better than the ledger does.
    pub lost_ms: Option<f64>,
    /// The remaining suspects, if the rule can clear some.
    pub culprits: Option<Vec<usize>>,
    /// Nothing was measured after the episode, so it is not known to be over.
    pub is_cut_off: bool,
}

/// Some steps of one rank.
pub struct RankSteps<'a> {
    pub rank: &'a Process,
    pub tid: u32,
    pub times: Vec<Range<u64>>,
    pub events: Cow<'a, EvidenceSet>,
    /// The positions of [`Self::own`].
    own: Vec<(usize, u64)>,
}

pub struct Case<'a> {
    pub job: &'a JobView<'a>,
    pub table: &'a Table<'a>,
    pub candidate: &'a Candidate,
    /// The culprits, in the steps that they held up.
    pub slow: Vec<RankSteps<'a>>,
}

impl<'a> Case<'a> {
    pub fn new(job: &'a JobView<'a>, table: &'a Table<'a>, candidate: &'a Candidate) -> Self {
        let mut case = Self { job, table, candidate, slow: Vec::new() };
        case.slow = case.examine(case.steps(), |step| case.suspect_in(step));
        case
    }

    pub fn steps(&self) -> &'a [Step<'a>] {
        &self.table.steps[self.candidate.episode.steps.clone()]
    }

    /// The suspect to look at in a step.
    pub fn suspect_in(&self, step: &Step<'_>) -> Option<usize> {
        match self.candidate.culprits[..] {
            [only] => Some(only),
            ref many => many.binary_search(&step.slowest).ok().map(|_| step.slowest),
        }
    }

    /// Whether `sched` was on for nearly all of the episode.
    pub fn has_sched(&self) -> bool {
        let without = self.steps().iter().filter(|step| !has_sched(step.rows[step.slowest]));
        10 * without.count() <= self.steps().len()
    }

    /// The rank to compare a step's suspect with.
    pub fn model_in(&self, step: &Step<'_>) -> usize {
        step.model_for(self.suspect_in(step).unwrap_or(step.slowest))
    }

    /// The steps that the culprits' steps are compared with.
    pub fn usual(&self) -> Vec<RankSteps<'a>> {
        match (self.candidate.against, self.table.before(&self.candidate.episode)) {
            (Against::Past(_), Some(before)) => self.examine(before, |step| Some(step.slowest)),
            _ => self.examine(self.steps(), |step| Some(self.model_in(step))),
        }
    }

    fn examine(
        &self,
        steps: &[Step<'a>],
        pick: impl Fn(&Step<'a>) -> Option<usize>,
    ) -> Vec<RankSteps<'a>> {
        let end_ns = steps.last().map_or(0, |step| step.rows[0].end_ns());
        let recent = steps.partition_point(|it| it.rows[0].end_ns() + MAX_EXAMINED_NS < end_ns);
        let steps = &steps[recent.min(steps.len().saturating_sub(MIN_EXAMINED_STEPS))..];
        let often: Tally<_> = steps.iter().filter_map(|step| Some((pick(step)?, 1))).collect();
        let examined = |(index, _): (usize, f64)| {
            let rows = steps.iter().filter(|it| pick(it) == Some(index)).map(|it| it.rows[index]);
            let times: Vec<_> = rows.map(|row| row.start_ns..row.end_ns()).collect();
            let rank = self.table.ranks[index];
            let events = self.job.evidence(rank, times.first()?.start..times.last()?.end);
            let tid = self.job.thread_of(rank);
            let own =
                events.iter().enumerate().filter(|(_, it)| (it.process, it.tid) == (rank.id, tid));
            let own = own
                .map(|(position, event)| (position, event.ns_in(&times)))
                .filter(|it| it.1 > 0)
                .collect();
            Some(RankSteps { rank, tid, times, events, own })
        };
        often.ranked().into_iter().take(MAX_EXAMINED_RANKS).filter_map(examined).collect()
    }

    /// The culprits' own spans of a role, with their nanoseconds.
    pub fn spans(&self, role: Role) -> impl Iterator<Item = (&Evidence, u64)> + Clone {
        self.slow
            .iter()
            .flat_map(move |examined| examined.own().filter(move |(event, _)| event.is(role)))
    }

    /// Whatever any of the culprits' threads or workers did during those spans.
    pub fn during(&self, role: Role) -> Vec<(&RankSteps<'a>, &Evidence, u64)> {
        let mut found = Vec::new();
        for examined in &self.slow {
            let times = examined.times_of(|its| its == role);
            let weighed =
                examined.events.iter().map(|event| (examined, event, event.ns_in(&times)));
            found.extend(weighed.filter(|(.., ns)| *ns > 0));
        }
        found
    }
}

impl RankSteps<'_> {
    pub fn is_own(&self, event: &Evidence) -> bool {
        (event.process, event.tid) == (self.rank.id, self.tid)
    }

    /// When the thread that steps was in spans with such a role, in order.
    pub fn times_of(&self, is_wanted: impl Fn(Role) -> bool) -> Vec<Range<u64>> {
        let spans = self
            .own()
            .filter(|(it, _)| matches!(it.kind, EvidenceKind::Span(role, _) if is_wanted(role)));
        let mut times: Vec<_> = spans.map(|(event, _)| event.times.clone()).collect();
        times.sort_by_key(|range| range.start);
        times.dedup_by(|later, earlier| {
            let overlaps = later.start < earlier.end;
            earlier.end = if overlaps { earlier.end.max(later.end) } else { earlier.end };
            overlaps
        });
        times
    }

    /// Steps of twice the usual length, if they are too rare to be a steady loss.
    pub fn rare_stalls(&self) -> Vec<Range<u64>> {
        let length = |step: &Range<u64>| (step.end - step.start) as f64;
        let usual = median(self.times.iter().map(length)).unwrap_or_default();
        let long: Vec<_> =
            self.times.iter().filter(|step| length(step) > 2.0 * usual).cloned().collect();
        let is_rare =
            long.len() <= MAX_OUTLIERS.max((MIN_SHARE * self.times.len() as f64) as usize);
        if is_rare { long } else { Vec::new() }
    }

    /// The events of the thread that steps, with their nanoseconds in these steps.
    pub fn own(&self) -> impl Iterator<Item = (&Evidence, u64)> + Clone {
        self.own.iter().filter_map(|&(position, ns)| Some((self.events.get(position)?, ns)))
    }
}

/// The [`heaviest`] of the stacks of some events.
pub fn stack_of<'a>(weighed: impl Iterator<Item = (&'a Evidence, u64)>) -> Option<Stack> {
    heaviest(weighed.map(|(event, ns)| (event.stack.as_ref(), ns)))
}
