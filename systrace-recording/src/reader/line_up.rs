//! Giving the same iteration the same step number on every rank.
//!
//! Each rank counts from the first boundary that was seen in it, and those differ when the attach
//! falls between them. Ranks leave a collective together, so that moment pairs their steps.

use std::collections::BTreeMap;

use crate::{ledger::Anchor, proto::LedgerRow};

/// Only the first steps vote, so that numbers do not change as a recording grows.
const VOTERS: usize = 16;
/// Ranks that show no collectives may not be in lockstep at all, so they are moved no further
/// than the attach could explain.
const MAX_UNCOUPLED_SHIFT: u64 = 2;

/// Renumbers the steps of one job's ranks to agree with the one that lost least, and then so that
/// the earliest is 0.
pub fn line_up(mut ranks: Vec<&mut [LedgerRow]>) {
    let first_step =
        |rows: &[LedgerRow]| rows.iter().find_map(|row| Some((row.start_ns, row.step?)));
    ranks.retain(|rows| first_step(rows).is_some());
    ranks.sort_by_cached_key(|rows| {
        (rows.iter().filter(|row| row.after_loss).count(), first_step(rows))
    });
    let Some(reference) = ranks.first() else { return };
    let reference = Vec::from_iter(reference.iter().filter_map(Anchor::of));

    let (mut all, mut lowest) = (Vec::new(), 0);
    for rows in &ranks {
        let stretches = rows.chunk_by(is_unbroken).map(|it| it.iter().filter_map(Anchor::of));
        let its = shifts(&reference, stretches, 0);
        let firsts = rows.chunk_by(is_unbroken).map(first_step).zip(&its);
        let shifted =
            firsts.filter_map(|(first, shift)| Some(shift.saturating_add_unsigned(first?.1)));
        lowest = shifted.fold(lowest, i64::min);
        all.push(its);
    }
    for (rows, mut its) in ranks.into_iter().zip(all) {
        its.iter_mut().for_each(|shift| *shift = shift.saturating_sub(lowest));
        renumber(rows, &its);
    }
}

fn is_unbroken(_: &LedgerRow, next: &LedgerRow) -> bool {
    !next.after_loss
}

/// Adds one of `shifts` to each stretch between losses.
pub fn renumber(rows: &mut [LedgerRow], shifts: &[i64]) {
    for (stretch, &shift) in rows.chunk_by_mut(is_unbroken).zip(shifts) {
        let steps = stretch.iter_mut().filter_map(|row| row.step.as_mut());
        steps.for_each(|step| *step = step.saturating_add_signed(shift));
    }
}

/// For each stretch between losses, what gives its steps the numbers of the `reference`'s.
pub fn shifts(
    reference: &[Anchor],
    stretches: impl Iterator<Item = impl Iterator<Item = Anchor>>,
    mut likely: i64,
) -> Vec<i64> {
    Vec::from_iter(stretches.map(|stretch| {
        likely = vote(reference, stretch, likely).unwrap_or(likely);
        likely
    }))
}

fn vote(reference: &[Anchor], stretch: impl Iterator<Item = Anchor>, current: i64) -> Option<i64> {
    let pairs = stretch.filter_map(|own| Some((own, reference[own.partner(reference)?])));
    let mut votes: BTreeMap<i64, usize> = BTreeMap::new();
    let mut coupled = false;
    for (own, partner) in pairs.take(VOTERS) {
        coupled |= own.is_synchronised && partner.is_synchronised;
        *votes.entry(partner.step - own.step).or_default() += 1;
    }
    let (&shift, _) = votes.iter().max_by_key(|&(_, count)| count)?;
    (coupled || (votes.len() == 1 && shift.abs_diff(current) <= MAX_UNCOUPLED_SHIFT))
        .then_some(shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Iterations of 100 ns, ending `lag_ns` after their collective, numbered from `first`.
    fn rows(
        iterations: std::ops::Range<u64>,
        first: u64,
        lag_ns: u64,
        coupled: bool,
    ) -> Vec<LedgerRow> {
        let row = |(iteration, step)| LedgerRow {
            start_ns: iteration * 100 + lag_ns,
            end_ns: iteration * 100 + 100 + lag_ns,
            step: Some(step),
            synchronised_ns: coupled.then_some(iteration * 100 + 100),
            ..LedgerRow::default()
        };
        iterations.zip(first..).map(row).collect()
    }

    fn steps(rows: &[LedgerRow]) -> Vec<u64> {
        rows.iter().filter_map(|row| row.step).collect()
    }

    #[test]
    fn a_rank_that_missed_a_boundary_is_moved_although_the_other_lags_most_of_a_step() {
        let (mut late, mut slow) = (rows(6..9, 0, 5, true), rows(5..9, 0, 80, true));
        line_up(vec![&mut late, &mut slow]);
        assert_eq!((steps(&late), steps(&slow)), (vec![1, 2, 3], vec![0, 1, 2, 3]));
    }

    #[test]
    fn each_stretch_after_a_loss_is_lined_up_anew() {
        let mut whole = rows(1..9, 0, 2, true);
        let mut lossy = [rows(0..3, 0, 1, true), rows(7..9, 4, 1, true)].concat();
        lossy[3].after_loss = true;
        line_up(vec![&mut lossy, &mut whole]);
        assert_eq!((steps(&lossy), steps(&whole)), (vec![0, 1, 2, 7, 8], (1..9).collect()));
    }

    #[test]
    fn without_collectives_only_a_small_shift_is_believed() {
        let (mut first, mut near, mut far) =
            (rows(0..30, 0, 1, false), rows(1..3, 0, 2, false), rows(20..22, 0, 2, false));
        line_up(vec![&mut first, &mut near, &mut far]);
        assert_eq!((steps(&near), steps(&far)), (vec![1, 2], vec![0, 1]));
    }
}
