//! A rank's ledger by field, so that a hundred million rows fit in memory.

use std::{array, ops::Range};

use itertools::Itertools as _;

use super::{Anchor, COLUMNS, total};
use crate::{Column, Series, proto::LedgerRow};

const WHOLE: f32 = u16::MAX as f32;
/// In place of a moment that a row does not have.
const NEVER: f32 = f32::INFINITY;

/// What lining up and diagnosis need of a rank's [`LedgerRow`]s, in about 25 bytes each. A row's
/// ends are true to a ten-millionth of its length, and its columns and enqueues to a sixty-thousandth.
#[derive(Clone, Debug)]
pub struct Steps {
    starts_ns: Vec<u64>,
    lengths_ns: Vec<f32>,
    /// Each step's number minus its position, so that consecutive steps form one run.
    numberings: Series<Numbering>,
    synchronised_ns: Series<f32>,
    enqueued: Series<[u16; 2]>,
    kernels: Series<Kernels>,
    shares: [Series<u16>; COLUMNS.len()],
}

/// One row of some [`Steps`].
#[derive(Clone, Copy, Debug)]
pub struct StepSummary<'a> {
    steps: &'a Steps,
    position: usize,
}

/// A row on its way into a [`Steps`].
struct Cells {
    start_ns: u64,
    length_ns: f32,
    numbering: Numbering,
    /// It counts from `start_ns`.
    synchronised_ns: f32,
    /// The last and the mean moment of enqueueing a collective, as parts of the row. 0 is none.
    enqueued: [u16; 2],
    kernels: Kernels,
    shares: [u16; COLUMNS.len()],
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Numbering {
    step: Option<u32>,
    partial: bool,
    after_loss: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Kernels {
    ns: f32,
    count: f32,
}

impl Steps {
    /// Those of a rank that has no rows.
    pub fn none() -> &'static Self {
        static NONE: Steps = Steps {
            starts_ns: Vec::new(),
            lengths_ns: Vec::new(),
            numberings: Series::EMPTY,
            synchronised_ns: Series::EMPTY,
            enqueued: Series::EMPTY,
            kernels: Series::EMPTY,
            shares: [Series::EMPTY; COLUMNS.len()],
        };
        &NONE
    }

    /// No row may end before it starts.
    pub fn of(rows: &[LedgerRow]) -> Self {
        Self::of_cells(&Vec::from_iter(rows.iter().map(Cells::of)))
    }

    fn of_cells(rows: &[Cells]) -> Self {
        Self {
            starts_ns: rows.iter().map(|row| row.start_ns).collect(),
            lengths_ns: rows.iter().map(|row| row.length_ns).collect(),
            numberings: less_positions(rows.iter().map(|row| row.numbering)),
            synchronised_ns: rows.iter().map(|row| row.synchronised_ns).collect(),
            enqueued: rows.iter().map(|row| row.enqueued).collect(),
            kernels: rows.iter().map(|row| row.kernels).collect(),
            shares: array::from_fn(|column| rows.iter().map(|row| row.shares[column]).collect()),
        }
    }

    /// Leaves `row` only the totals that go into its summary, as the others take much memory.
    pub fn drop_other_totals(row: &mut LedgerRow) {
        let kept = [
            total::KERNELS,
            total::KERNEL_TIME,
            total::RUNNING_IN_LAUNCH,
            total::BLOCKED_IN_LAUNCH,
        ];
        row.totals = row.totals.extract_if(.., |name, _| kept.contains(&&**name)).collect();
    }

    /// The row at `position`.
    #[inline]
    pub fn at(&self, position: usize) -> StepSummary<'_> {
        StepSummary { steps: self, position }
    }

    /// All rows, oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = StepSummary<'_>> + Clone {
        self.between(0..self.starts_ns.len())
    }

    /// The steps that were seen from end to end.
    pub fn whole(&self) -> impl DoubleEndedIterator<Item = StepSummary<'_>> + Clone {
        self.iter().filter(|row| row.is_whole_step())
    }

    /// Whether no row has any time in `column`.
    pub fn lacks(&self, column: Column) -> bool {
        self.shares[column as usize].is_all(0)
    }

    /// Moves each row to the time that `convert` makes of its start.
    pub fn convert_times(&mut self, convert: impl Fn(u64) -> u64) {
        self.starts_ns.iter_mut().for_each(|start_ns| *start_ns = convert(*start_ns));
    }

    /// The stretches of rows between losses.
    pub(crate) fn stretches(&self) -> impl Iterator<Item = impl Iterator<Item = StepSummary<'_>>> {
        let count = self.starts_ns.len();
        let is_edge =
            move |&it: &usize| it == 0 || it == count || self.numberings.at(it).after_loss;
        (0..=count).filter(is_edge).tuple_windows().map(|(start, end)| self.between(start..end))
    }

    /// Adds one of `shifts` to the numbers of each [stretch](Self::stretches).
    pub(crate) fn renumber(&mut self, shifts: &[i64]) {
        let shifted = self.stretches().zip_eq(shifts).flat_map(|(stretch, &shift)| {
            stretch.map(move |row| {
                let step = row.step().map(|step| step.saturating_add_signed(shift));
                Numbering { step: step.and_then(|it| it.try_into().ok()), ..row.numbering() }
            })
        });
        self.numberings = less_positions(shifted);
    }

    fn between(
        &self,
        positions: Range<usize>,
    ) -> impl DoubleEndedIterator<Item = StepSummary<'_>> + Clone {
        positions.map(|position| self.at(position))
    }
}

impl<'a> FromIterator<StepSummary<'a>> for Steps {
    fn from_iter<I: IntoIterator<Item = StepSummary<'a>>>(rows: I) -> Self {
        Self::of_cells(&Vec::from_iter(rows.into_iter().map(StepSummary::cells)))
    }
}

fn less_positions(numberings: impl Iterator<Item = Numbering>) -> Series<Numbering> {
    let less = |(position, it): (u32, Numbering)| Numbering {
        step: it.step.map(|step| step.wrapping_sub(position)),
        ..it
    };
    (0..).zip(numberings).map(less).collect()
}

impl Cells {
    fn of(row: &LedgerRow) -> Self {
        let after_start = |time_ns: u64| time_ns.wrapping_sub(row.start_ns).cast_signed() as f32;
        let length_ns = after_start(row.end_ns);
        let mut shares = [0; COLUMNS.len()];
        let part = |ns: f32| ((WHOLE * ns / length_ns + 0.5) as u16).max(1);
        for share in row.shares.iter().filter(|share| share.ns > 0) {
            shares[share.column() as usize] = part(share.ns as f32);
        }
        let enqueued = |lead_ns: u64| {
            row.enqueued_ns.map_or(0, |it| part(after_start(it.saturating_sub(lead_ns))))
        };
        let total = |name| row.totals.get(name).map_or(0.0, |&amount| amount as f32);
        let step = row.step.and_then(|step| step.try_into().ok());
        Self {
            start_ns: row.start_ns,
            length_ns,
            numbering: Numbering { step, partial: row.partial, after_loss: row.after_loss },
            synchronised_ns: row.synchronised_ns.map_or(NEVER, after_start),
            enqueued: [0, row.mean_enqueue_lead_ns].map(enqueued),
            kernels: Kernels { ns: total(total::KERNEL_TIME), count: total(total::KERNELS) },
            shares,
        }
    }
}

impl StepSummary<'_> {
    /// The step's number.
    #[inline]
    pub fn step(self) -> Option<u64> {
        self.numbering().step.map(u64::from)
    }

    /// Whether the row was cut short.
    #[inline]
    pub fn is_partial(self) -> bool {
        self.numbering().partial
    }

    /// Whether it is a step that was seen from end to end.
    #[inline]
    pub fn is_whole_step(self) -> bool {
        matches!(self.numbering(), Numbering { step: Some(_), partial: false, .. })
    }

    /// When the row began.
    #[inline]
    pub fn start_ns(self) -> u64 {
        self.steps.starts_ns[self.position]
    }

    /// When the row ended.
    #[inline]
    pub fn end_ns(self) -> u64 {
        self.after(self.length_ns())
    }

    /// The row's length.
    #[inline]
    pub fn length_ms(self) -> f64 {
        f64::from(self.length_ns()) / 1e6
    }

    /// The milliseconds that a column has of the row.
    #[inline]
    pub fn ms(self, column: Column) -> f64 {
        let share = self.steps.shares[column as usize].at(self.position);
        self.length_ms() * f64::from(share) / f64::from(WHOLE)
    }

    /// When its last collective ended.
    #[inline]
    pub fn synchronised_ns(self) -> Option<u64> {
        let ns = self.steps.synchronised_ns.at(self.position);
        (ns != NEVER).then(|| self.after(ns))
    }

    /// When its last collective was put on a device's queue.
    #[inline]
    pub fn enqueued_ns(self) -> Option<u64> {
        self.after_part(self.steps.enqueued.at(self.position)[0])
    }

    /// When its collectives were put on a device's queue, on average.
    #[inline]
    pub fn mean_enqueued_ns(self) -> Option<u64> {
        self.after_part(self.steps.enqueued.at(self.position)[1])
    }

    /// The milliseconds and the number of its kernels, if they were timed.
    #[inline]
    pub fn kernels(self) -> Option<(f64, f64)> {
        let Kernels { ns, count } = self.steps.kernels.at(self.position);
        (ns > 0.0).then(|| (f64::from(ns) / 1e6, count.into()))
    }

    /// `None` unless it is a whole step.
    pub(crate) fn anchor(self) -> Option<Anchor> {
        let (numbering, synchronised_ns) = (self.numbering(), self.synchronised_ns());
        Some(Anchor {
            step: numbering.step.filter(|_| !numbering.partial)?.into(),
            time_ns: synchronised_ns.unwrap_or(self.end_ns()),
            length_ns: self.length_ns(),
            is_synchronised: synchronised_ns.is_some(),
            after_loss: numbering.after_loss,
        })
    }

    #[inline]
    fn numbering(self) -> Numbering {
        let stored = self.steps.numberings.at(self.position);
        Numbering { step: stored.step.map(|it| it.wrapping_add(self.position as u32)), ..stored }
    }

    #[inline]
    fn length_ns(self) -> f32 {
        self.steps.lengths_ns[self.position]
    }

    #[inline]
    fn after_part(self, part: u16) -> Option<u64> {
        (part > 0).then(|| self.after(self.length_ns() * f32::from(part) / WHOLE))
    }

    #[inline]
    fn after(self, ns: f32) -> u64 {
        self.start_ns().saturating_add_signed(ns as i64)
    }

    fn cells(self) -> Cells {
        let Self { steps, position } = self;
        Cells {
            start_ns: self.start_ns(),
            length_ns: self.length_ns(),
            numbering: self.numbering(),
            synchronised_ns: steps.synchronised_ns.at(position),
            enqueued: steps.enqueued.at(position),
            kernels: steps.kernels.at(position),
            shares: steps.shares.each_ref().map(|shares| shares.at(position)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Share;

    const STEP_NS: u64 = 1_000_000;

    /// Steps from 5 on, of which the 40th collects garbage and the 60th follows a loss.
    fn rows() -> Vec<LedgerRow> {
        let row = |position: u64| LedgerRow {
            start_ns: position * STEP_NS,
            end_ns: (position + 1) * STEP_NS,
            step: (position > 0).then_some(position + 4),
            partial: position == 99,
            after_loss: position == 60,
            synchronised_ns: (position != 7).then_some(position * STEP_NS + position),
            shares: Vec::from_iter(
                (position == 40).then_some(Share { column: Column::Gc.into(), ns: STEP_NS }),
            ),
            ..LedgerRow::default()
        };
        (0..100).map(row).collect()
    }

    #[test]
    fn rows_read_back_also_when_some_are_picked() {
        let (rows, steps) = (rows(), Steps::of(&rows()));
        let picked = Steps::from_iter(steps.iter().step_by(2));
        let pairs = rows.iter().zip_eq(steps.iter());
        for (row, it) in pairs.chain(rows.iter().step_by(2).zip_eq(picked.iter())) {
            assert_eq!((it.start_ns(), it.end_ns()), (row.start_ns, row.end_ns));
            assert_eq!((it.step(), it.is_partial()), (row.step, row.partial));
            assert_eq!((it.synchronised_ns(), it.enqueued_ns()), (row.synchronised_ns, None));
            assert_eq!(it.ms(Column::Gc), row.shares.len() as f64);
        }
        assert_eq!([Column::Gc, Column::Io].map(|it| steps.lacks(it)), [false, true]);
    }

    #[test]
    fn each_stretch_is_renumbered_by_its_own_shift() {
        let mut steps = Steps::of(&rows());
        steps.renumber(&[-5, 10]);
        let numbers = [0, 1, 59, 60, 99].map(|position| steps.at(position).step());
        assert_eq!(numbers, [None, Some(0), Some(58), Some(74), Some(113)]);
    }
}
