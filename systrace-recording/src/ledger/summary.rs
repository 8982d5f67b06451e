//! A ledger's row in 56 bytes, so that ten million of them fit in memory.

use super::{COLUMNS, total};
use crate::{Column, proto::LedgerRow};

const WHOLE: f32 = u16::MAX as f32;
const NO_STEP: u32 = u32::MAX;

/// What lining up and diagnosis need of a [`LedgerRow`]. Its ends are true to a ten-millionth of
/// its length, and its columns and enqueues to a sixty-thousandth.
#[derive(Clone, Copy, Debug)]
pub struct StepSummary {
    /// When the row began.
    pub start_ns: u64,
    length_ns: f32,
    /// It counts from `start_ns`. NaN stands for none.
    synchronised_ns: f32,
    /// The last and the mean moment of enqueueing a collective, as parts of the row. 0 is none.
    enqueued: [u16; 2],
    kernel_ns: f32,
    kernels: f32,
    step: u32,
    shares: [u16; COLUMNS.len()],
    /// The row was cut short.
    pub partial: bool,
    /// Its number is an estimate.
    pub after_loss: bool,
}

impl StepSummary {
    /// `row` must not end before it starts.
    pub fn of(row: &LedgerRow) -> Self {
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
        Self {
            start_ns: row.start_ns,
            length_ns,
            synchronised_ns: row.synchronised_ns.map_or(f32::NAN, after_start),
            enqueued: [0, row.mean_enqueue_lead_ns].map(enqueued),
            kernel_ns: total(total::KERNEL_TIME),
            kernels: total(total::KERNELS),
            step: row.step.and_then(|step| step.try_into().ok()).unwrap_or(NO_STEP),
            shares,
            partial: row.partial,
            after_loss: row.after_loss,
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

    /// The step's number.
    pub fn step(&self) -> Option<u64> {
        (self.step != NO_STEP).then_some(self.step.into())
    }

    pub(crate) fn renumber(&mut self, shift: i64) {
        let step = self.step().map(|step| step.saturating_add_signed(shift));
        self.step = step.and_then(|step| step.try_into().ok()).unwrap_or(NO_STEP);
    }

    /// Whether it is a step that was seen from end to end.
    pub fn is_whole_step(&self) -> bool {
        self.step != NO_STEP && !self.partial
    }

    /// When the row ended.
    pub fn end_ns(&self) -> u64 {
        self.at(self.length_ns).unwrap_or(self.start_ns)
    }

    /// The row's length.
    pub fn length_ms(&self) -> f64 {
        f64::from(self.length_ns) / 1e6
    }

    /// The milliseconds that a column has of the row.
    pub fn ms(&self, column: Column) -> f64 {
        self.length_ms() * f64::from(self.shares[column as usize]) / f64::from(WHOLE)
    }

    /// When its last collective ended.
    pub fn synchronised_ns(&self) -> Option<u64> {
        self.at(self.synchronised_ns)
    }

    /// When its last collective was put on a device's queue.
    pub fn enqueued_ns(&self) -> Option<u64> {
        self.at_part(self.enqueued[0])
    }

    /// When its collectives were put on a device's queue, on average.
    pub fn mean_enqueued_ns(&self) -> Option<u64> {
        self.at_part(self.enqueued[1])
    }

    /// The moment in it that is most nearly the same on all ranks.
    pub(crate) fn anchor_ns(&self) -> u64 {
        self.synchronised_ns().unwrap_or(self.end_ns())
    }

    /// The milliseconds and the number of its kernels, if they were timed.
    pub fn kernels(&self) -> Option<(f64, f64)> {
        (self.kernel_ns > 0.0).then(|| (f64::from(self.kernel_ns) / 1e6, self.kernels.into()))
    }

    fn at_part(&self, part: u16) -> Option<u64> {
        self.at(self.length_ns * f32::from(part) / WHOLE).filter(|_| part > 0)
    }

    fn at(&self, ns: f32) -> Option<u64> {
        (!ns.is_nan()).then(|| self.start_ns.saturating_add_signed(ns as i64))
    }
}
