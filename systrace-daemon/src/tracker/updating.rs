//! Bringing each process's probes and watchpoints in line with what is known of it.

use std::mem;

use super::{Prober, Pythons, TrackedProcess, Tracker, python::UpdateContext};
use crate::{catalog::Catalog, clock, collectors::GC, messages::TrackerUpdate};

struct Updater<'a, Send> {
    catalog: &'a Catalog,
    prober: &'a mut Prober,
    pythons: &'a mut Pythons,
    send: Send,
}

impl Tracker {
    /// `late` marks the statuses that this sends.
    pub(super) fn update_all(&mut self, late: bool) {
        let Self { catalog, prober, pythons, updates, processes, .. } = self;
        let send = |mut update| {
            if let TrackerUpdate::Status(status) = &mut update {
                status.late = late;
            }
            let _ = updates.send(update);
        };
        let mut updater = Updater { catalog, prober, pythons, send };
        for (&id, process) in processes.iter_mut().filter(|(_, it)| it.settles.is_none()) {
            updater.update(id, process);
        }
    }
}

impl<Send: Fn(TrackerUpdate)> Updater<'_, Send> {
    fn update(&mut self, id: u32, process: &mut TrackedProcess) {
        let python = process.python.code_address();
        process.needs_probing |= mem::replace(&mut process.probed.python, python) != python;
        if mem::take(&mut process.needs_probing) {
            self.probe(id, process);
        }

        let was_without_ranges = process.probed.is_without_ranges;
        let is_asked = self.prober.selection.is_without_ranges && process.can_spare_ranges;
        if mem::replace(&mut process.was_asked_to_shed_ranges, is_asked) != is_asked {
            process.probed.is_without_ranges = is_asked;
            process.needs_python_update.get_or_insert(false);
        }
        // The functions are watched before the ranges go, and those are back if that ever fails.
        if let Some(is_rescan) = process.needs_python_update.take() {
            self.watch(id, process, is_rescan);
            if process.probed.is_without_ranges
                && !self.pythons.stand_in_for_ranges(&process.python)
            {
                process.probed.is_without_ranges = false;
                self.watch(id, process, false);
            }
        }
        if process.probed.is_without_ranges != was_without_ranges {
            self.probe(id, process);
            (self.send)(TrackerUpdate::StagesHandedOver(id, clock::now_ns()));
        }
    }

    fn probe(&mut self, id: u32, process: &mut TrackedProcess) {
        let is_worker = process.is_worker();
        let statuses = self.prober.update(id, &process.target, is_worker, &mut process.probed);
        statuses.into_iter().map(TrackerUpdate::Status).for_each(&self.send);
    }

    fn watch(&mut self, id: u32, process: &mut TrackedProcess, is_rescan: bool) {
        let gc = self.catalog.number_of(GC).ok();
        let context = UpdateContext {
            id,
            is_worker: process.is_worker(),
            is_rescan,
            native_roles: &process.probed.roles(self.catalog),
            is_without_ranges: process.probed.is_without_ranges,
            gc_probes: gc.and_then(|it| process.probed.outcomes(it, self.catalog).next()),
            selection: &self.prober.selection,
        };
        self.pythons.update(&process.target, &mut process.python, &context, &self.send);
    }
}
