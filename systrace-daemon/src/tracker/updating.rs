//! Bringing each process's probes and watchpoints in line with what is known of it.

use systrace_recording::proto::process::Part;

use super::{Prober, TrackedProcess, Tracker, python::UpdateContext};
use crate::{
    clock,
    messages::{Activity, TrackerUpdate},
};

impl Tracker {
    /// `late` marks the statuses that this sends.
    pub(super) fn update_all(&mut self, late: bool) {
        let send = |mut update| {
            if let TrackerUpdate::Status(status) = &mut update {
                status.late = late;
            }
            let _ = self.updates.send(update);
        };
        for (&id, process) in &mut self.processes {
            // A child that runs a program of its own may be a job in its own right.
            let is_worker = process.part() == Part::Worker && process.evidence.is_forked
                || process.evidence.is_named_worker;
            if process.settles.is_some() {
                continue;
            }
            let probe = |prober: &mut Prober, process: &mut TrackedProcess| {
                let statuses = prober.update(id, &process.target, is_worker, &mut process.probed);
                statuses.into_iter().map(TrackerUpdate::Status).for_each(send);
            };
            let mut update_python = |prober: &Prober, process: &mut TrackedProcess, is_rescan| {
                let (native_roles, selection) =
                    (&process.probed.roles(&self.catalog), &prober.selection);
                let context = UpdateContext { id, is_worker, is_rescan, native_roles, selection };
                self.pythons.update(&process.target, &mut process.python, &context, send);
            };
            let is_asked = self.prober.selection.is_without_ranges
                && process.evidence.activity == Activity::Steps;
            if std::mem::replace(&mut process.was_asked_to_shed_ranges, is_asked) != is_asked {
                // The functions are watched before the ranges go, and those stay if that fails.
                process.probed.is_without_ranges = is_asked;
                if is_asked {
                    update_python(&self.prober, process, false);
                    process.probed.is_without_ranges = process.python.watches_optimizer();
                }
                probe(&mut self.prober, process);
                if process.probed.is_without_ranges {
                    send(TrackerUpdate::RangesEnded(id, clock::now_ns()));
                }
                process.needs_python_update.get_or_insert(false);
            }
            if std::mem::take(&mut process.needs_probing) {
                probe(&mut self.prober, process);
            }
            if let Some(is_rescan) = process.needs_python_update.take() {
                update_python(&self.prober, process, is_rescan);
                let to_probe = process.python.to_probe();
                // Something else may have taken the optimizer's watchpoint.
                let needs_ranges = !process.python.watches_optimizer()
                    && std::mem::take(&mut process.probed.is_without_ranges);
                if std::mem::replace(&mut process.probed.python, to_probe) != to_probe
                    || needs_ranges
                {
                    probe(&mut self.prober, process);
                }
            }
        }
    }
}
