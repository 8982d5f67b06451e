//! Putting the parts of a launch on one clock, with one numbering of their steps.

use std::collections::BTreeMap;

use super::{
    StepSummaries,
    clocks::{Basis, Fit, median},
    launches::{Part, number},
};
use crate::{
    NodeRecording,
    ledger::{Anchor, StepSummary, Steps},
    reader,
};

/// At most this many parts vote on whose clock is the common one.
const MAX_CLOCK_VOTERS: usize = 31;

/// Corrects the clocks of `nodes`, and puts `rows` into Unix time. Returns a fit for each part.
pub fn align(nodes: &mut [NodeRecording], parts: &[Part], rows: &mut [StepSummaries]) -> Vec<Fit> {
    let parts_steps =
        Vec::from_iter(parts.iter().map(|part| anchors(&nodes[part.node], part, &rows[part.node])));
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
            rows.convert_times(|time_ns| node.unix_ns(time_ns));
            if fit.basis == Basis::Nothing {
                continue;
            }
            let its = reader::shifts(
                &reference,
                rows.stretches().map(|it| it.filter_map(StepSummary::anchor)),
                fit.shift,
            );
            let firsts = rows.stretches().map(|mut it| it.find_map(StepSummary::step));
            let shifted =
                firsts.zip(&its).filter_map(|(step, it)| Some(it.saturating_add_unsigned(step?)));
            lowest = shifted.fold(lowest, i64::min);
            shifts.insert((part.node, process.id), its);
        }
    }
    for ((node, id), mut its) in shifts {
        its.iter_mut().for_each(|shift| *shift = shift.saturating_sub(lowest));
        rows[node].entry(id).and_modify(|rows| rows.renumber(&its));
        nodes[node].renumber(id, its);
    }
    fits
}

/// The anchors of the part's rank with the most whole steps, in Unix time. A node's ranks are lined up already.
fn anchors(node: &NodeRecording, part: &Part, rows: &StepSummaries) -> Vec<Anchor> {
    let ranks = part.processes.iter().filter_map(|process| rows.get(&process.id));
    let best = ranks.rev().max_by_key(|rows| rows.whole().count()).unwrap_or(Steps::none());
    let in_unix_time = |it: Anchor| Anchor { time_ns: node.unix_ns(it.time_ns), ..it };
    best.iter().filter_map(StepSummary::anchor).map(in_unix_time).collect()
}

/// Fits each part to the clock of `first`. Also returns the steps of all parts as one sequence.
fn fit_all(parts_steps: &[Vec<Anchor>], first: usize, order: &[usize]) -> (Vec<Fit>, Vec<Anchor>) {
    let mut fits = vec![Fit::unchanged(Basis::Nothing); parts_steps.len()];
    fits[first] = Fit::unchanged(Basis::Reference);
    let mut reference = parts_steps[first].clone();
    // A part may overlap only with one that comes later.
    for &index in order.iter().chain(order) {
        let is_open = fits[index].basis == Basis::Nothing;
        let Some(fit) = is_open.then(|| Fit::of(&reference, &parts_steps[index])).flatten() else {
            continue;
        };
        fits[index] = fit;
        let (count, known) =
            (reference.len(), reference[0].step..=reference[reference.len() - 1].step);
        for mut row in parts_steps[index].iter().copied() {
            (row.step, row.time_ns) = (row.step + fit.shift, fit.correction.apply(row.time_ns));
            reference.extend((!known.contains(&row.step)).then_some(row));
        }
        if reference.len() > count {
            reference.sort_by_key(|it| it.step);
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
