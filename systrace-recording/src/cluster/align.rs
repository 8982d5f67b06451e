//! Putting the parts of a launch on one clock, with one numbering of their steps.

use std::collections::BTreeMap;

use super::{
    StepSummaries,
    clocks::{Basis, Fit, median},
    launches::{Part, number},
};
use crate::{NodeRecording, ledger::StepSummary, reader};

/// The reference's steps are numbered from here, as other parts may have earlier ones.
const FIRST_STEP_OFFSET: i64 = 1 << 30;
/// At most this many parts vote on whose clock is the common one.
const MAX_CLOCK_VOTERS: usize = 31;

/// Corrects the clocks of `nodes`, and puts `rows` into Unix time. Returns a fit for each part.
pub fn align(nodes: &mut [NodeRecording], parts: &[Part], rows: &mut [StepSummaries]) -> Vec<Fit> {
    let parts_steps = Vec::from_iter(
        parts.iter().map(|part| whole_steps(&nodes[part.node], part, &rows[part.node])),
    );
    let mut order = Vec::from_iter(0..parts.len());
    order.sort_by_key(|&it| {
        (std::cmp::Reverse(parts_steps[it].len()), number(&parts[it].processes[0]))
    });
    // An earlier restart of the job may have settled some of the clocks.
    let settled = order.iter().copied().find(|&it| nodes[parts[it].node].correction.is_some());
    let first = settled.unwrap_or_else(|| {
        median_clock(
            parts,
            &fit_all(&parts_steps, order[0], &order[..order.len().min(MAX_CLOCK_VOTERS)]).0,
        )
    });
    let (fits, reference) = fit_all(&parts_steps, first, &order);

    let mut shifts = BTreeMap::new();
    let mut lowest = i64::MAX;
    for (part, fit) in parts.iter().zip(&fits) {
        let node = &mut nodes[part.node];
        node.correction.get_or_insert(fit.correction);
        for process in &part.processes {
            let Some(rows) = rows[part.node].get_mut(&process.id) else { continue };
            rows.iter_mut().for_each(|row| row.start_ns = node.unix_ns(row.start_ns));
            if fit.basis == Basis::Nothing {
                continue;
            }
            let its = reader::shifts(
                &reference,
                stretches(rows).map(|it| it.iter().copied()),
                fit.shift + FIRST_STEP_OFFSET,
            );
            let firsts = stretches(rows).map(|it| it.iter().find_map(StepSummary::step));
            let shifted =
                firsts.zip(&its).filter_map(|(step, it)| Some(it.saturating_add_unsigned(step?)));
            lowest = shifted.fold(lowest, i64::min);
            shifts.insert((part.node, process.id), its);
        }
    }
    for ((node, id), mut its) in shifts {
        its.iter_mut().for_each(|shift| *shift = shift.saturating_sub(lowest));
        let rows = rows[node].get_mut(&id).map_or(&mut [][..], |rows| rows);
        for (stretch, &shift) in rows.chunk_by_mut(|_, next| !next.after_loss).zip(&its) {
            stretch.iter_mut().for_each(|row| row.renumber(shift));
        }
        nodes[node].renumber(id, its);
    }
    fits
}

fn stretches(rows: &[StepSummary]) -> impl Iterator<Item = &[StepSummary]> {
    rows.chunk_by(|_, next| !next.after_loss)
}

/// The whole steps of the rank that has most, in Unix time. A node's ranks are lined up already.
fn whole_steps(node: &NodeRecording, part: &Part, rows: &StepSummaries) -> Vec<StepSummary> {
    let whole = |process: &crate::proto::Process| {
        rows.get(&process.id).into_iter().flatten().filter(|row| row.is_whole_step())
    };
    let best = part.processes.iter().rev().max_by_key(|process| whole(process).count());
    let mut whole_steps = Vec::from_iter(best.into_iter().flat_map(whole).copied());
    whole_steps.iter_mut().for_each(|row| row.start_ns = node.unix_ns(row.start_ns));
    whole_steps
}

/// Fits each part to the clock of `first`. Also returns the steps of all parts as one sequence.
fn fit_all(
    parts_steps: &[Vec<StepSummary>],
    first: usize,
    order: &[usize],
) -> (Vec<Fit>, Vec<StepSummary>) {
    let mut fits = vec![Fit::unchanged(Basis::Nothing); parts_steps.len()];
    fits[first] = Fit::unchanged(Basis::Reference);
    let mut reference = parts_steps[first].clone();
    reference.iter_mut().for_each(|row| row.renumber(FIRST_STEP_OFFSET));
    // A part may overlap only with one that comes later.
    for &index in order.iter().chain(order) {
        let is_open = fits[index].basis == Basis::Nothing;
        let Some(fit) = is_open.then(|| Fit::of(&reference, &parts_steps[index])).flatten() else {
            continue;
        };
        fits[index] = Fit { shift: fit.shift - FIRST_STEP_OFFSET, ..fit };
        let (count, known) =
            (reference.len(), reference[0].step()..=reference[reference.len() - 1].step());
        for mut row in parts_steps[index].iter().copied() {
            row.renumber(fit.shift);
            row.start_ns = fit.correction.apply(row.start_ns);
            reference.extend((!known.contains(&row.step())).then_some(row));
        }
        if reference.len() > count {
            reference.sort_by_key(StepSummary::step);
        }
    }
    (fits, reference)
}

/// The part with the median clock. Of only two parts, it is the one with the lower ranks.
fn median_clock(parts: &[Part], fits: &[Fit]) -> usize {
    let placed = Vec::from_iter((0..fits.len()).filter(|&it| fits[it].basis != Basis::Nothing));
    let lower = placed.iter().copied().min_by_key(|&it| number(&parts[it].processes[0]));
    let middle = median(placed.iter().map(|&it| (fits[it].correction.offset_ns, it)));
    if placed.len() <= 2 { lower } else { middle.map(|(_, index)| index) }.unwrap_or(0)
}
