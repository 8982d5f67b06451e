//! What can be measured of one rank in one step.

use systrace_recording::{Column, ledger::StepSummary};

use super::Table;

/// Each is in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Column(Column),
    /// All but the waits for peers and devices.
    Busy,
    /// The waits for peers and devices.
    Waiting,
    /// The time that its kernels ran.
    Kernels,
    /// Only its differences between ranks have a meaning.
    Moment(Moment),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// When it put the step's last collective on its device's queue.
    LastEnqueue,
    /// When it did so with all the step's collectives, on average.
    MeanEnqueue,
    /// When a wait for its device ended.
    Synchronised,
    End,
}

impl Metric {
    pub const RUNNING: Self = Self::Column(Column::Running);

    /// Whether it is a fault however regularly it comes, as it is never the work of a checkpoint.
    pub fn is_never_routine(self) -> bool {
        matches!(self, Self::Column(Column::Gc | Column::Gil | Column::Lock | Column::Data))
    }
}

impl Table<'_> {
    /// NaN if it was not measured.
    pub fn value(&self, metric: Metric, rank: usize, step: usize) -> f64 {
        let row = self.row(rank, step);
        match metric {
            Metric::Column(Column::Unexplained) if self.has_unseen_waits(step) => 0.0,
            Metric::Column(column) => in_column(row, column),
            Metric::Busy => self.busy(rank, step),
            Metric::Waiting => row.length_ms() - self.busy(rank, step),
            Metric::Kernels => row.kernels().map_or(f64::NAN, |(ms, _)| ms),
            Metric::Moment(moment) => {
                let time_ns = match moment {
                    Moment::LastEnqueue => row.enqueued_ns(),
                    Moment::MeanEnqueue => row.mean_enqueued_ns(),
                    Moment::Synchronised => row.synchronised_ns(),
                    Moment::End => Some(row.end_ns()),
                };
                let origin_ns = self.row(0, step).start_ns();
                time_ns.map_or(f64::NAN, |it| it.wrapping_sub(origin_ns).cast_signed() as f64 / 1e6)
            }
        }
    }

    /// The mean over those of `steps` in which it was measured.
    pub fn mean(&self, metric: Metric, rank: usize, steps: impl IntoIterator<Item = usize>) -> f64 {
        let values = steps.into_iter().map(|step| self.value(metric, rank, step));
        super::mean(values.filter(|value| !value.is_nan()))
    }

    /// Whether no rank has any of it, which is true of most columns.
    pub fn lacks(&self, metric: Metric) -> bool {
        matches!(metric, Metric::Column(it) if it != Column::Running && self.totals_ms[it as usize] == 0.0)
    }

    pub fn busy(&self, rank: usize, step: usize) -> f64 {
        let row = self.row(rank, step);
        let hides_waits = self.hides_waits || self.has_unseen_waits(step);
        let hidden = if hides_waits { in_column(row, Column::Unexplained) } else { 0.0 };
        row.length_ms() - waiting(row) - hidden
    }

    /// Whether `collectives` was off in `step`, so that waits for peers look like sleeps.
    pub fn has_unseen_waits(&self, step: usize) -> bool {
        self.unseen_waits.as_ref().is_some_and(|gap| gap.contains(step))
    }

    /// Without `sched`, running is not told from being blocked, and all such time counts as running.
    pub fn has_sched(&self, rank: usize, step: usize) -> bool {
        self.row(rank, step).ms(Column::Running) > 0.0
    }
}

pub fn waiting(row: StepSummary<'_>) -> f64 {
    row.ms(Column::PeerWait) + row.ms(Column::DeviceWait)
}

fn in_column(row: StepSummary<'_>, column: Column) -> f64 {
    match column {
        Column::Running if row.ms(Column::Running) == 0.0 => row.ms(Column::Unexplained),
        Column::Unexplained if row.ms(Column::Running) == 0.0 => 0.0,
        _ => row.ms(column),
    }
}
