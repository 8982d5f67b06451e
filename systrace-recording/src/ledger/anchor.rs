//! What steps are paired by, among the ranks of a node and among nodes.

use crate::proto::LedgerRow;

/// The moment in a whole step that is most nearly the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Anchor {
    /// It can be negative in another rank's numbering.
    pub step: i64,
    /// When the step's last collective ended, or else the step.
    pub time_ns: u64,
    pub length_ns: f32,
    /// The time is that of a collective.
    pub is_synchronised: bool,
    /// The step's number is an estimate.
    pub after_loss: bool,
}

impl Anchor {
    /// `None` unless `row` is a whole step.
    pub fn of(row: &LedgerRow) -> Option<Self> {
        Some(Self {
            step: u32::try_from(row.step.filter(|_| !row.partial)?).ok()?.into(),
            time_ns: row.synchronised_ns.unwrap_or(row.end_ns),
            length_ns: row.end_ns.saturating_sub(row.start_ns) as f32,
            is_synchronised: row.synchronised_ns.is_some(),
            after_loss: row.after_loss,
        })
    }

    /// The position in `reference` of the step that reached the same point at nearly the same time.
    pub fn partner(&self, reference: &[Self]) -> Option<usize> {
        let after = reference.partition_point(|other| other.time_ns < self.time_ns);
        let distance = |position: &usize| reference[*position].time_ns.abs_diff(self.time_ns);
        let nearest = (after.saturating_sub(1)..reference.len()).take(2).min_by_key(distance)?;
        let shorter_ns = reference[nearest].length_ns.min(self.length_ns);
        ((distance(&nearest) as f32) < shorter_ns / 2.0).then_some(nearest)
    }
}
