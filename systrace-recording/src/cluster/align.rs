//! Putting the parts of a launch on one clock, with one numbering of their steps.

use std::collections::BTreeMap;

use super::{
    Laps,
    clocks::{Basis, Fit, median},
    launches::{Part, number},
};
use crate::{Job, ledger::Lap, reader};

/// The reference's steps are numbered from here, as other parts may have earlier ones.
const HEADROOM: i64 = 1 << 30;
/// So many parts decide whose clock is the common one.
const JURY: usize = 31;

/// Corrects the `jobs`, and puts the ranks' `laps` into Unix time. Returns a fit for each part.
pub fn align(jobs: &mut [Job], parts: &[Part], laps: &mut [Laps]) -> Vec<Fit> {
    let pacers =
        Vec::from_iter(parts.iter().map(|part| pacer(&jobs[part.job], part, &laps[part.job])));
    let mut order = Vec::from_iter(0..parts.len());
    order.sort_by_key(|&it| (std::cmp::Reverse(pacers[it].len()), number(&parts[it].processes[0])));
    // An earlier restart of the job may have settled some of the clocks.
    let settled = order.iter().copied().find(|&it| jobs[parts[it].job].correction.is_some());
    let first = settled.unwrap_or_else(|| {
        truest(parts, &fit_all(&pacers, order[0], &order[..order.len().min(JURY)]).0)
    });
    let (fits, reference) = fit_all(&pacers, first, &order);

    let mut shifts = BTreeMap::new();
    let mut lowest = i64::MAX;
    for (part, fit) in parts.iter().zip(&fits) {
        let job = &mut jobs[part.job];
        job.correction.get_or_insert(fit.correction);
        for process in &part.processes {
            let Some(laps) = laps[part.job].get_mut(&process.id) else { continue };
            laps.iter_mut().for_each(|lap| lap.start_ns = job.unix_ns(lap.start_ns));
            if fit.basis == Basis::Nothing {
                continue;
            }
            let its = reader::shifts(
                &reference,
                stretches(laps).map(|it| it.iter().copied()),
                fit.shift + HEADROOM,
            );
            let firsts = stretches(laps).map(|it| it.iter().find_map(Lap::step));
            let shifted =
                firsts.zip(&its).filter_map(|(step, it)| Some(it.saturating_add_unsigned(step?)));
            lowest = shifted.fold(lowest, i64::min);
            shifts.insert((part.job, process.id), its);
        }
    }
    for ((job, id), mut its) in shifts {
        its.iter_mut().for_each(|shift| *shift = shift.saturating_sub(lowest));
        let laps = laps[job].get_mut(&id).map_or(&mut [][..], |laps| laps);
        for (stretch, &shift) in laps.chunk_by_mut(|_, next| !next.after_loss).zip(&its) {
            stretch.iter_mut().for_each(|lap| lap.renumber(shift));
        }
        jobs[job].renumber(id, its);
    }
    fits
}

fn stretches(laps: &[Lap]) -> impl Iterator<Item = &[Lap]> {
    laps.chunk_by(|_, next| !next.after_loss)
}

/// The whole steps of the rank that has most, in Unix time. A node's ranks are lined up already.
fn pacer(job: &Job, part: &Part, laps: &Laps) -> Vec<Lap> {
    let whole = |process: &crate::proto::Process| {
        laps.get(&process.id).into_iter().flatten().filter(|lap| lap.is_whole_step())
    };
    let best = part.processes.iter().rev().max_by_key(|process| whole(process).count());
    let mut pacer = Vec::from_iter(best.into_iter().flat_map(whole).copied());
    pacer.iter_mut().for_each(|lap| lap.start_ns = job.unix_ns(lap.start_ns));
    pacer
}

/// With the steps of them all as one run, on the clock of `first`.
fn fit_all(pacers: &[Vec<Lap>], first: usize, order: &[usize]) -> (Vec<Fit>, Vec<Lap>) {
    let mut fits = vec![Fit::unchanged(Basis::Nothing); pacers.len()];
    fits[first] = Fit::unchanged(Basis::Reference);
    let mut reference = pacers[first].clone();
    reference.iter_mut().for_each(|lap| lap.renumber(HEADROOM));
    // A part may overlap only with one that comes later.
    for &index in order.iter().chain(order) {
        let is_open = fits[index].basis == Basis::Nothing;
        let Some(fit) = is_open.then(|| Fit::of(&reference, &pacers[index])).flatten() else {
            continue;
        };
        fits[index] = Fit { shift: fit.shift - HEADROOM, ..fit };
        let (count, known) =
            (reference.len(), reference[0].step()..=reference[reference.len() - 1].step());
        for mut lap in pacers[index].iter().copied() {
            lap.renumber(fit.shift);
            lap.start_ns = fit.correction.apply(lap.start_ns);
            reference.extend((!known.contains(&lap.step())).then_some(lap));
        }
        if reference.len() > count {
            reference.sort_by_key(Lap::step);
        }
    }
    (fits, reference)
}

/// The part whose clock is in the middle. Of two, that with the lower ranks.
fn truest(parts: &[Part], fits: &[Fit]) -> usize {
    let placed = Vec::from_iter((0..fits.len()).filter(|&it| fits[it].basis != Basis::Nothing));
    let lower = placed.iter().copied().min_by_key(|&it| number(&parts[it].processes[0]));
    let middle = median(placed.iter().map(|&it| (fits[it].correction.offset_ns, it)));
    if placed.len() <= 2 { lower } else { middle.map(|(_, index)| index) }.unwrap_or(0)
}
