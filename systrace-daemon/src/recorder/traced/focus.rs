//! One process's part in the choice between a full and a brief recording.

use systrace_recording::proto::{LedgerRow, process::Part};

use super::{Shared, Traced};
use crate::{collectors::Update, detail::Focus};

/// A step is overdue once it takes this many times as long as the last, and at least this long.
const OVERDUE_STEPS: u64 = 3;
const MIN_OVERDUE_NS: u64 = 2_000_000_000;

impl Traced {
    pub(super) fn note_step(&mut self, row: &LedgerRow, shared: &Shared) {
        let allowed_ns = (OVERDUE_STEPS * (row.end_ns - row.start_ns)).max(MIN_OVERDUE_NS);
        self.overdue_ns = Some(row.end_ns + allowed_ns);
        // A job that keeps stepping on new threads would never have the next one in focus.
        if std::mem::replace(&mut self.stepping_tid, row.tid) != row.tid {
            shared.detail.look_closely(row.end_ns);
        }
    }

    pub fn threads_to_follow(&self) -> Focus {
        let has_ledger = self.process.part() == Part::Rank || self.overdue_ns.is_some();
        Focus(self.ledger.threads().filter(|_| has_ledger).collect())
    }

    /// Returns whether its focus has changed.
    pub fn refocus(&mut self, is_brief: bool, shared: &mut Shared) -> bool {
        let focus = is_brief.then(|| self.threads_to_follow());
        if focus == self.focus {
            return false;
        }
        match &focus {
            Some(focus) => self.update(&Update::Focused(focus), shared),
            None => self.adopt_threads(shared),
        }
        self.focus = focus;
        true
    }
}
