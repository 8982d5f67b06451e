//! Which row stands for each rank in each step.

use std::ops::Range;

use foldhash::HashMap;
use systrace_recording::{
    Activity, Column, Series,
    ledger::{StepSummary, Steps},
    proto::Process,
};

use super::{PeerGroups, metric, routine};
use crate::{goodput::PAUSED_SHARE, intervals::Intervals, job_view::JobView};

/// A step is judged if this share of the ranks have it. Of thousands, some always lack it.
const QUORUM: f64 = 0.75;

/// The ranks' rows side by side. Each step has a slot, which it keeps when others are left out.
pub struct Grid<'a> {
    ranks: Vec<RankRows<'a>>,
    /// By rank and slot, a peer's row where the rank has none.
    stand_ins: HashMap<(usize, usize), StepSummary<'a>>,
    /// By step.
    slots: Vec<usize>,
}

struct RankRows<'a> {
    rows: &'a Steps,
    /// For each slot, the row's position minus the slot, which seldom changes. `None` if the rank lacks that step.
    offsets: Series<Option<i32>>,
}

impl<'a> RankRows<'a> {
    fn new(rows: &'a Steps, positions: impl Iterator<Item = Option<usize>>) -> Self {
        let offset = |(slot, it): (usize, Option<usize>)| Some(it?.wrapping_sub(slot) as i32);
        Self { rows, offsets: positions.enumerate().map(offset).collect() }
    }

    #[inline]
    fn get(&self, slot: usize) -> Option<StepSummary<'a>> {
        Some(self.rows.at(slot.wrapping_add_signed(self.offsets.at(slot)? as isize)))
    }
}

impl<'a> Grid<'a> {
    /// The seconds of a rank that has no steps.
    pub fn of_seconds(job: &JobView<'a>, rank: &Process) -> Self {
        let rows = job.rows_of(rank);
        let seconds =
            rows.iter().enumerate().filter(|&(_, it)| !it.is_partial() && job.is_row_in_scope(it));
        let slots = Vec::from_iter(0..seconds.clone().count());
        let ranks = vec![RankRows::new(rows, seconds.map(|(position, _)| Some(position)))];
        Self { ranks, stand_ins: HashMap::default(), slots }
    }

    /// Also returns how many of its steps are the user's baseline. A rank that lacks a step is taken
    /// to have been like a usual one of its peers. If it has none, the step is left out.
    pub fn of_steps(job: &JobView<'a>, ranks: &[&'a Process], peers: &PeerGroups) -> (Self, usize) {
        let (baseline, judged) = choose_steps(job, ranks);
        let (numbers, mut missing) = ([&*baseline, &*judged].concat(), Vec::new());
        let rows_of = |(rank, process): (usize, &&Process)| {
            let rows = job.rows_of(process);
            let whole = rows.iter().enumerate().filter(|(_, row)| row.is_whole_step());
            let mut own = Vec::from_iter(whole.filter_map(|(at, row)| Some((row.step()?, at))));
            own.sort_unstable();
            let position = |(slot, number): (usize, &u64)| {
                let found = own.binary_search_by_key(number, |it| it.0).ok();
                missing.extend(found.is_none().then_some((rank, slot)));
                found.map(|it| own[it].1)
            };
            RankRows::new(rows, numbers.iter().enumerate().map(position))
        };
        let ranks = Vec::from_iter(ranks.iter().enumerate().map(rows_of));

        let (mut stand_ins, mut is_kept) = (HashMap::default(), vec![true; numbers.len()]);
        for (rank, slot) in missing {
            let present = peers.sample_beside(rank).filter_map(|peer| ranks[peer].get(slot));
            let mut present = Vec::from_iter(present);
            // One that waited more than most peers is no culprit, and is not the luckiest either.
            present.sort_by(|&one, &other| metric::waiting(other).total_cmp(&metric::waiting(one)));
            match present.get(present.len() / 3) {
                Some(&row) => _ = stand_ins.insert((rank, slot), row),
                None => is_kept[slot] = false,
            }
        }
        let mut grid = Self { ranks, stand_ins, slots: Vec::from_iter(0..numbers.len()) };
        grid.retain(&is_kept);
        (grid, is_kept[..baseline.len()].iter().filter(|&&it| it).count())
    }

    pub fn step_count(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn row(&self, rank: usize, step: usize) -> StepSummary<'a> {
        self.in_slot(rank, self.slots[step])
    }

    #[inline]
    fn in_slot(&self, rank: usize, slot: usize) -> StepSummary<'a> {
        self.ranks[rank].get(slot).unwrap_or_else(|| self.stand_ins[&(rank, slot)])
    }

    /// The first of `steps` that `rank` ends after `time_ns`, or else their end.
    pub fn first_ending_after(&self, time_ns: u64, rank: usize, steps: Range<usize>) -> usize {
        let has_ended = |&slot: &usize| self.in_slot(rank, slot).end_ns() <= time_ns;
        steps.start + self.slots[steps].partition_point(has_ended)
    }

    pub fn rows_of(&self, rank: usize) -> impl Iterator<Item = StepSummary<'a>> {
        (0..self.step_count()).map(move |step| self.row(rank, step))
    }

    /// The time in `column`, on all ranks that have any of their own.
    pub fn total_ms(&self, column: Column) -> f64 {
        let ranks = (0..self.ranks.len()).filter(|&rank| !self.ranks[rank].rows.lacks(column));
        ranks.flat_map(|rank| self.rows_of(rank)).map(|row| row.ms(column)).sum()
    }

    /// Leaves out the steps that are not kept.
    pub fn retain(&mut self, is_kept: &[bool]) {
        routine::retain(&mut self.slots, is_kept);
    }
}

/// Of the steps that enough `ranks` have, the numbers of the user's baseline and of those to judge.
fn choose_steps(job: &JobView<'_>, ranks: &[&Process]) -> (Vec<u64>, Vec<u64>) {
    let mut counts: HashMap<_, (usize, StepSummary<'_>)> = HashMap::default();
    for row in ranks.iter().flat_map(|rank| job.rows_of(rank).whole()) {
        counts.entry(row.step()).or_insert((0, row)).0 += 1;
    }
    let has_quorum = |(count, row)| (count as f64 >= QUORUM * ranks.len() as f64).then_some(row);
    let mut common = Vec::from_iter(counts.into_values().filter_map(has_quorum));
    common.sort_by_key(|row| row.step());
    let is_baseline = |step: &u64| job.scope.baseline.as_ref().is_some_and(|it| it.contains(step));
    let baseline = common.iter().filter_map(|row| row.step()).filter(is_baseline).collect();

    let investigated = job.investigated_times();
    // The goodput accounts for these. A pause in most steps is part of a step, unless it compiles.
    let mut paused =
        job.paused_times(&[Activity::Compile, Activity::Evaluation, Activity::Generation]);
    let is_paused = |row: StepSummary<'_>, paused: &Intervals| {
        paused.ns_in(row.start_ns()..row.end_ns()) as f64 > PAUSED_SHARE * 1e6 * row.length_ms()
    };
    if 2 * common.iter().filter(|&&row| is_paused(row, &paused)).count() > common.len() {
        paused = job.paused_times(&[Activity::Compile]);
    }
    let is_judged = |&row: &StepSummary<'_>| {
        job.is_row_in_scope(row)
            && !is_paused(row, &paused)
            && investigated.iter().all(|it| row.end_ns() < it.start || it.end < row.start_ns())
    };
    (baseline, common.into_iter().filter(is_judged).filter_map(StepSummary::step).collect())
}
