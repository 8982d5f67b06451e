//! Bringing each process's probes and watchpoints in line with what is known of it.

use std::mem;

use super::{Prober, TrackedProcess, Tracker, python::UpdateContext};
use crate::{clock, messages::TrackerUpdate};

impl Tracker {
    /// `late` marks the statuses that this sends.
    pub(super) fn update_all(&mut self, late: bool) {
        let send = |mut update| {
            if let TrackerUpdate::Status(status) = &mut update {
                status.late = late;
            }
            let _ = self.updates.send(update);
        };
        for (&id, process) in self.processes.iter_mut().filter(|(_, it)| it.settles.is_none()) {
            let is_worker = process.is_worker();
            let probe = |prober: &mut Prober, process: &mut TrackedProcess| {
                let statuses = prober.update(id, &process.target, is_worker, &mut process.probed);
                statuses.into_iter().map(TrackerUpdate::Status).for_each(send);
            };
            let mut watch = |prober: &mut Prober, process: &mut TrackedProcess, is_rescan| {
                let context = UpdateContext {
                    id,
                    is_worker,
                    is_rescan,
                    native_roles: &process.probed.roles(&self.catalog),
                    is_without_ranges: process.probed.is_without_ranges,
                    selection: &prober.selection,
                };
                self.pythons.update(&process.target, &mut process.python, &context, send);
                let to_probe = process.python.to_probe();
                if mem::replace(&mut process.probed.python, to_probe) != to_probe {
                    probe(prober, process);
                }
                process.probed.is_without_ranges
                    && self.pythons.stand_in_for_ranges(&process.python)
            };

            let was_without_ranges = process.probed.is_without_ranges;
            let is_asked = self.prober.selection.is_without_ranges && process.can_spare_ranges;
            if mem::replace(&mut process.was_asked_to_shed_ranges, is_asked) != is_asked {
                process.probed.is_without_ranges = is_asked;
                process.needs_python_update.get_or_insert(false);
            } else if mem::take(&mut process.needs_probing) {
                probe(&mut self.prober, process);
            }
            // The functions are watched before the ranges go, and those are back if that ever fails.
            if let Some(is_rescan) = process.needs_python_update.take()
                && !watch(&mut self.prober, process, is_rescan)
                && mem::take(&mut process.probed.is_without_ranges)
            {
                watch(&mut self.prober, process, false);
            }
            let has_changed = process.probed.is_without_ranges != was_without_ranges;
            if mem::take(&mut process.needs_probing) || has_changed {
                probe(&mut self.prober, process);
            }
            if has_changed {
                send(TrackerUpdate::StagesHandedOver(id, clock::now_ns()));
            }
        }
    }
}
