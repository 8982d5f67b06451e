//! A job's steps side by side, without those that every healthy job has out of the ordinary.

mod coverage;
mod grid;
mod metric;
mod peers;
mod routine;

use std::ops::Range;

use systrace_recording::{
    Column,
    ledger::{COLUMNS, StepSummary},
    proto::Process,
};

use self::grid::Grid;
pub use self::{
    coverage::Gap,
    metric::{Metric, Moment},
    peers::{PeerGroups, Residuals},
    routine::{LongSteps, period_of},
};
use crate::{
    Layout,
    evidence::Evidence,
    job_view::JobView,
    statistics::{mean, median},
};

/// Ranks that wait for less of their time than this do their waiting somewhere unseen.
const LEAST_WAITING: f64 = 0.01;
/// Ranks whose steps differ by more than this do not wait for each other.
const LOCKSTEP: f64 = 0.05;
/// A rank has a sample in this much time, if it has any.
const SAMPLED_NS: u64 = 2_000_000_000;

/// Ranks and steps are known by their indexes here, and not by their numbers.
pub struct Table<'a> {
    pub ranks: Vec<&'a Process>,
    grid: Grid<'a>,
    /// The steps to judge. Any before them are those that the user has named to compare with.
    pub judged: Range<usize>,
    /// Each step's milliseconds, as the mean of the ranks'.
    pub lengths: Vec<f64>,
    /// The median of those that are judged.
    pub usual_step_ms: f64,
    /// The time between samples, if the waits in launches are estimated from those, or else 0.
    pub sample_period_ms: f64,
    /// In each step, the rank that was busy for longest.
    pub slowest: Vec<usize>,
    pub long_steps: Vec<LongSteps>,
    pub layout: Option<Layout>,
    pub peers: PeerGroups,
    /// By column, its time on all ranks.
    totals_ms: [f64; COLUMNS.len()],
    /// All ranks as one group.
    everyone: PeerGroups,
    /// Nothing shows the ranks waiting, so they may do that in `unexplained`.
    pub hides_waits: bool,
    /// The steps of which that is true, because `collectives` was off in them.
    unseen_waits: Option<Gap>,
    /// Its hosts only put work on their devices' queues.
    pub runs_ahead: bool,
    /// The bridge has timed the kernels of all ranks, in most steps.
    pub is_timed: bool,
    /// The job has no steps, and these are seconds.
    pub is_by_seconds: bool,
}

impl<'a> Table<'a> {
    /// One table for all the ranks, or one for each if they are not in lockstep.
    pub fn all(job: &JobView<'a>, layout: Option<Layout>) -> Vec<Self> {
        let count = |rank: &&'a Process| (*rank, job.steps_of(rank).count());
        let counts = Vec::from_iter(job.ranks.iter().map(count));
        let most = counts.iter().map(|(_, count)| *count).max().unwrap_or(0);
        // A rank with few steps would leave the others none to be compared in.
        let those = |has_many| {
            counts.iter().filter(move |it| (2 * it.1 >= most) == has_many).map(|it| it.0)
        };
        let alone = |rank| Self::of(job, vec![rank], None);
        let is_in_lockstep = || {
            let means =
                those(true).map(|rank| mean(job.steps_of(rank).map(StepSummary::length_ms)));
            let (least, longest) =
                means.fold((f64::MAX, 0.0_f64), |(least, most), ms| (least.min(ms), most.max(ms)));
            longest <= least * (1.0 + LOCKSTEP)
        };
        let mut rows = job.ranks.iter().flat_map(|rank| job.rows_of(rank).iter());
        let is_coupled = rows.any(|row| row.synchronised_ns().or(row.enqueued_ns()).is_some());
        if most > 0 && (is_coupled || is_in_lockstep()) {
            let together = Self::of(job, those(true).collect(), layout);
            return [together].into_iter().chain(those(false).map(alone)).collect();
        }
        job.ranks.iter().copied().map(alone).collect()
    }

    fn of(job: &JobView<'a>, ranks: Vec<&'a Process>, layout: Option<Layout>) -> Self {
        let peers = PeerGroups::of(&ranks, layout);
        let is_by_seconds = job.rows_of(ranks[0]).iter().all(|row| row.step().is_none());
        let (grid, baseline) = if is_by_seconds {
            (Grid::of_seconds(job, ranks[0]), 0)
        } else {
            Grid::of_steps(job, &ranks, &peers)
        };
        let mut totals_ms = [0.0; COLUMNS.len()];
        COLUMNS.into_iter().for_each(|it| totals_ms[it as usize] = grid.total_ms(it));
        let (device_ms, all_ms) =
            (totals_ms[Column::DeviceWait as usize], totals_ms.iter().sum::<f64>());
        let waiting_ms = device_ms + totals_ms[Column::PeerWait as usize];
        let enqueues = |rank| grid.rows_of(rank).any(|row| row.enqueued_ns().is_some());
        let has_kernels = |rank| {
            2 * grid.rows_of(rank).filter_map(StepSummary::kernels).count() > grid.step_count()
        };
        let mut table = Self {
            everyone: PeerGroups::of(&ranks, None),
            hides_waits: ranks.len() > 1 && waiting_ms < LEAST_WAITING * all_ms,
            unseen_waits: None,
            runs_ahead: device_ms > LEAST_WAITING * all_ms || (0..ranks.len()).any(enqueues),
            is_timed: (0..ranks.len()).all(has_kernels),
            judged: baseline..grid.step_count(),
            lengths: Vec::new(),
            usual_step_ms: 0.0,
            sample_period_ms: 0.0,
            slowest: Vec::new(),
            long_steps: Vec::new(),
            totals_ms,
            ranks,
            grid,
            layout,
            peers,
            is_by_seconds,
        };
        routine::set_aside(&mut table);
        table.unseen_waits =
            Gap::of(job, &table, Column::PeerWait).filter(|_| table.ranks.len() > 1);
        table.usual_step_ms = median(table.lengths[table.judged.clone()].iter().copied());
        if let Some(last) = table.grid.rows_of(0).last().filter(|_| table.runs_ahead) {
            let times = last.start_ns().saturating_sub(SAMPLED_NS)..last.end_ns();
            let period_ns =
                job.evidence(table.ranks[0], times).iter().find_map(Evidence::period_ns);
            table.sample_period_ms = period_ns.unwrap_or(0) as f64 / 1e6;
        }
        table.slowest = table
            .greatest(0..table.judged.end, |rank, step| table.busy(rank, step))
            .into_iter()
            .map(|it| it.1)
            .collect();
        table
    }

    #[inline]
    pub fn row(&self, rank: usize, step: usize) -> StepSummary<'a> {
        self.grid.row(rank, step)
    }

    pub fn processes(&self, ranks: &[usize]) -> Vec<&'a Process> {
        ranks.iter().map(|&rank| self.ranks[rank]).collect()
    }

    /// In each of `steps`, the greatest `value` of a rank and step, and the rank that has it.
    pub fn greatest(
        &self,
        steps: Range<usize>,
        value: impl Fn(usize, usize) -> f64,
    ) -> Vec<(f64, usize)> {
        let mut greatest = vec![(f64::MIN, 0); steps.len()];
        for rank in 0..self.ranks.len() {
            for (step, known) in steps.clone().zip(&mut greatest) {
                let value = value(rank, step);
                if value > known.0 {
                    *known = (value, rank);
                }
            }
        }
        greatest
    }

    pub fn step_ms(&self, steps: Range<usize>) -> f64 {
        mean(self.lengths[steps].iter().copied())
    }

    /// What no rank's own work explains of each step. Behind a queue, that is all of it.
    pub fn waits(&self) -> Vec<f64> {
        let own_ms =
            |step: usize| if self.runs_ahead { 0.0 } else { self.busy(self.slowest[step], step) };
        (0..self.judged.end).map(|step| self.lengths[step] - own_ms(step)).collect()
    }

    pub fn has_stages(&self) -> bool {
        self.layout.is_some_and(|layout| layout.pipeline.size > 1)
    }

    /// Whether the hosts wait for their devices to finish in most of `steps`.
    pub fn synchronises(&self, rank: usize, steps: Range<usize>) -> bool {
        let synchronised = steps.clone().filter_map(|step| self.row(rank, step).synchronised_ns());
        2 * synchronised.count() > steps.len()
    }
}
