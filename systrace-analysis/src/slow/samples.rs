//! The events of one rank in some of its steps.

use std::{borrow::Cow, ops::Range};

use systrace_recording::{Frame, Inside, Role, Stack, ledger::has_column, proto::Process};

use super::model::Table;
use crate::{
    evidence::{Evidence, EvidenceKind, EvidenceSet},
    intervals::Intervals,
    job_view::JobView,
    lines::own_line,
};

/// Of many steps only the last are read: this long, or else this many.
const MAX_EXAMINED_NS: u64 = 180_000_000_000;
const MIN_EXAMINED_STEPS: usize = 50;
/// Code stands out if it takes this many times as long as the rest of the code suggests.
pub const MIN_RATIO: f64 = 2.5;

/// What a stack counts for.
pub type Code = fn(&[Frame]) -> Option<Frame>;

/// The user's line, and the innermost function, which finds what is slower inside a library under a
/// line that does much else.
pub const CODES: [Code; 2] = [
    |stack| own_line(stack).cloned(),
    |stack| stack.first().map(|frame| Frame { line: None, ..frame.clone() }),
];

pub struct RankSteps<'a> {
    pub rank: &'a Process,
    /// The rank's index in the table, and those of the steps.
    pub index: usize,
    pub steps: Vec<usize>,
    pub tid: u32,
    /// When each of the steps was.
    pub times: Vec<Range<u64>>,
    pub events: Cow<'a, EvidenceSet>,
    /// The positions of [`Self::own`].
    own: Vec<(usize, u64)>,
}

impl<'a> RankSteps<'a> {
    /// Those of a rank's `steps` that are read.
    pub fn latest(table: &Table<'_>, index: usize, mut steps: Vec<usize>) -> Vec<usize> {
        let end_ns = |step: &usize| table.row(index, *step).end_ns();
        let oldest_ns = steps.last().map_or(0, end_ns).saturating_sub(MAX_EXAMINED_NS);
        let old = steps.partition_point(|step| end_ns(step) < oldest_ns);
        steps.split_off(old.min(steps.len().saturating_sub(MIN_EXAMINED_STEPS)))
    }

    /// `None` if there are no `steps`.
    pub fn read(
        job: &JobView<'a>,
        table: &Table<'a>,
        index: usize,
        steps: Vec<usize>,
    ) -> Option<Self> {
        let steps = Self::latest(table, index, steps);
        let end_ns = table.row(index, *steps.last()?).end_ns();
        let rows = steps.iter().map(|&step| table.row(index, step));
        let times = Vec::from_iter(rows.map(|row| row.start_ns()..row.end_ns()));
        let rank = table.ranks[index];
        let (events, tid) = (job.evidence(rank, times[0].start..end_ns), job.thread_of(rank));
        let own =
            events.iter().enumerate().filter(|(_, it)| (it.process, it.tid) == (rank.id, tid));
        let own = own.map(|(position, event)| (position, event.ns_in(&times)));
        let own = own.filter(|it| it.1 > 0).collect();
        Some(Self { rank, index, steps, tid, times, events, own })
    }

    pub fn is_own(&self, event: &Evidence) -> bool {
        (event.process, event.tid) == (self.rank.id, self.tid)
    }

    /// The events of the thread that steps, with their nanoseconds in these steps.
    pub fn own(&self) -> impl Iterator<Item = (&Evidence, u64)> + Clone {
        self.own.iter().filter_map(|&(position, ns)| Some((self.events.get(position)?, ns)))
    }

    /// The position among these steps of the one that `event` begins in, or else of the next.
    pub fn position_of(&self, event: &Evidence) -> usize {
        let position = self.times.partition_point(|times| times.end <= event.times.start);
        position.min(self.times.len() - 1)
    }

    /// When the thread that steps was in spans with such a role, in order.
    pub fn times_of(&self, is_wanted: impl Fn(Role) -> bool) -> Intervals {
        let spans = self
            .own()
            .filter(|(it, _)| matches!(it.kind, EvidenceKind::Span(role, _) if is_wanted(role)));
        spans.map(|(event, _)| event.times.clone()).collect()
    }

    /// The step, stack and count of each sample that no column of waits owns. With `is_blocked`, only
    /// those that are or are not.
    pub fn samples(&self, is_blocked: Option<bool>) -> impl Iterator<Item = (usize, &Stack, u64)> {
        let owned = self.times_of(has_column);
        self.own().filter_map(move |(event, ns)| {
            let EvidenceKind::Sample { is_blocked: it, period_ns, inside } = event.kind else {
                return None;
            };
            let is_waiting = matches!(inside, Some(Inside::Launch | Inside::DeviceWait));
            (is_blocked.is_none_or(|wanted| it == wanted) && !is_waiting).then_some(())?;
            let count = ns.saturating_sub(event.ns_in(&owned)).checked_div(period_ns)?;
            Some((self.steps[self.position_of(event)], event.stack.as_ref()?, count))
                .filter(|_| count > 0)
        })
    }
}
