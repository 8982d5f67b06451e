//! Whether memory keeps growing, as a leak does and a warm-up or a varying batch does not.

use std::ops::Range;

use systrace_recording::{
    History,
    proto::{LedgerRow, Process},
};

/// The time of a process without steps is cut into this many slices.
const SLICES: u64 = 32;
const MIN_RISES: u64 = 3;

/// The whole steps of a process, or if it has none, all the time that it was recorded. If
/// `tensors` was turned on, only those of its last window.
#[derive(Clone, Debug, Default)]
pub struct Window {
    /// From the start of the first to the end of the last.
    pub times: Range<u64>,
    /// How many steps that is, counting any that were lost between.
    pub steps: Option<u64>,
    /// A step's start, so that each half is of whole steps.
    middle_ns: u64,
    /// The start of the first step that is wanted, whole or not.
    first_ns: Option<u64>,
}

/// How one site's live bytes changed in a [`Window`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Growth {
    halves: [i64; 2],
    rises: u64,
    falls: u64,
    /// The step or slice that is being added up, and its sum.
    current: (u64, i64),
}

impl Window {
    /// Takes only the steps that are `wanted`.
    pub fn of(node: &History, process: &Process, wanted: impl Fn(Option<u64>) -> bool) -> Self {
        let rows = node.ledger(process.stepping_id());
        let first_ns = rows.iter().find(|row| wanted(row.step)).map(|row| row.start_ns);
        let open = node.last_window("tensors").unwrap_or(0..u64::MAX);
        let is_inside = |row: &&LedgerRow| open.start <= row.start_ns && row.end_ns <= open.end;
        let whole = rows.iter().filter(|row| row.is_whole_step() && wanted(row.step));
        let steps: Vec<_> = whole.filter(is_inside).collect();
        if let (Some(first), Some(last)) = (steps.first(), steps.last()) {
            let count = |(last, first): (u64, u64)| last.saturating_sub(first).saturating_add(1);
            let (times, middle_ns) = (first.start_ns..last.end_ns, steps[steps.len() / 2].start_ns);
            return Self {
                times,
                steps: last.step.zip(first.step).map(count),
                middle_ns,
                first_ns,
            };
        }
        let start_ns = process.start_ns.max(node.origin.boottime_ns).max(open.start);
        let end_ns = process.exit_ns.unwrap_or(node.end_ns).min(open.end).max(start_ns);
        let middle_ns = start_ns.midpoint(end_ns);
        Self { times: start_ns..end_ns, steps: None, middle_ns, first_ns }
    }

    /// For a heap that is followed as it changes.
    pub(crate) fn endless(start_ns: u64) -> Self {
        Self { times: start_ns..u64::MAX, steps: Some(1), middle_ns: start_ns, first_ns: None }
    }

    /// Its length in steps, or else in seconds.
    pub fn length(&self) -> f64 {
        let seconds = self.times.end.saturating_sub(self.times.start).max(1) as f64 / 1e9;
        self.steps.map_or(seconds, |steps| steps as f64)
    }

    pub(super) fn comes_after(&self, time_ns: u64) -> bool {
        self.first_ns.is_none_or(|first_ns| time_ns < first_ns)
    }

    pub(super) fn is_late(&self, time_ns: u64) -> bool {
        (self.middle_ns..self.times.end).contains(&time_ns)
    }
}

impl Growth {
    pub(super) fn add(&mut self, bytes: i64, time_ns: u64, step: Option<u64>, window: &Window) {
        let Range { start, end } = window.times;
        if !window.times.contains(&time_ns) {
            return;
        }
        let half = &mut self.halves[usize::from(window.is_late(time_ns))];
        *half = half.saturating_add(bytes);
        let slice = || (time_ns - start) / (end - start).div_ceil(SLICES);
        let unit = window.steps.map_or_else(|| Some(slice()), |_| step).unwrap_or(self.current.0);
        // Another thread's event can be a little late.
        if unit > self.current.0 {
            (self.rises, self.falls) = self.rises_and_falls();
            self.current = (unit, 0);
        }
        self.current.1 = self.current.1.saturating_add(bytes);
    }

    /// The bytes that were allocated, less those that were freed.
    pub fn bytes(&self) -> i64 {
        self.halves[0].saturating_add(self.halves[1])
    }

    /// The steps that left it larger.
    pub fn rises(&self) -> u64 {
        self.rises_and_falls().0
    }

    /// It rose again and again, seldom fell, and had not stopped by the second half.
    pub fn is_steady(&self) -> bool {
        let (rises, falls) = self.rises_and_falls();
        rises >= MIN_RISES && rises > 2 * falls && self.halves[1] > 0 && self.bytes() > 0
    }

    fn rises_and_falls(&self) -> (u64, u64) {
        let (_, sum) = self.current;
        (self.rises + u64::from(sum > 0), self.falls + u64::from(sum < 0))
    }
}
