//! One process's part in the choice between a full and a brief recording.

use std::mem;

use systrace_recording::proto::{LedgerRow, process::Part};

use super::{Shared, Traced};
use crate::{clock, collectors::Update, detail::Focus};

/// A step is overdue once it takes this many times as long as is usual, and at least this long.
const OVERDUE_STEPS: u64 = 3;
const MIN_OVERDUE_NS: u64 = 2_000_000_000;

impl Traced {
    pub(super) fn note_step(&mut self, row: &LedgerRow, shared: &Shared) {
        // It grows slowly, so that a hang just after a checkpoint is not taken for a step.
        let most_ns = self.usual_step_ns.saturating_add(self.usual_step_ns / 4);
        self.usual_step_ns = most_ns.min(row.end_ns - row.start_ns);
        let allowed_ns = (OVERDUE_STEPS * self.usual_step_ns).max(MIN_OVERDUE_NS);
        self.step_deadline_ns = Some(row.end_ns + allowed_ns);
        // A job that keeps stepping on new threads would never have the next one in focus.
        if mem::replace(&mut self.stepping_tid, row.tid) != row.tid {
            shared.detail.look_closely(row.end_ns);
        }
    }

    pub fn step_ns(&self) -> Option<u64> {
        self.step_deadline_ns.map(|_| self.usual_step_ns)
    }

    pub fn threads_to_follow(&self) -> Focus {
        let has_ledger = self.process.part() == Part::Rank || self.step_deadline_ns.is_some();
        Focus(self.ledger.threads().filter(|_| has_ledger).collect())
    }

    /// Returns whether its focus has changed.
    pub fn refocus(&mut self, shared: &mut Shared) -> bool {
        let focus = shared.detail.is_brief().then(|| self.threads_to_follow());
        if focus == self.focus {
            return false;
        }
        match (mem::replace(&mut self.focus, focus.clone()), focus) {
            (_, None) => self.adopt_threads(shared),
            (None, Some(focus)) => self.update(&Update::Focused(&focus), shared),
            // A thread was not followed when it began to matter, and more such may come.
            (Some(before), Some(focus)) if focus.0.iter().any(|&tid| !before.has(tid)) => {
                shared.detail.look_closely(clock::now_ns())
            }
            (Some(_), Some(_)) => {}
        }
        true
    }
}
