//! Methods of the generated messages.

use crate::proto::{FileTotal, Loss, Process, loss::Cause, process::Part};

impl Process {
    /// The number of the rank that it is, or works for.
    pub fn rank_number(&self) -> Option<u32> {
        Some(self.rank.as_ref()?.number)
    }

    /// The job's name and its count of restarts, which the ranks that train together share.
    pub fn launch(&self) -> Option<(&str, u32)> {
        self.rank.as_ref().map(|rank| (&*rank.job, rank.restarts))
    }

    /// The id of the process whose steps it is timed by: for a worker, its rank's.
    pub fn stepping_id(&self) -> u32 {
        if self.part() == Part::Worker { self.lead } else { self.id }
    }
}

impl Loss {
    /// Such a loss is of no record that is known to have been due.
    pub fn is_of_stacks(&self) -> bool {
        matches!(self.cause(), Cause::StackShed | Cause::SamplerLate | Cause::WaitUnjudged)
    }

    /// Whether its count is one of events.
    pub fn is_of_events(&self) -> bool {
        self.cause() != Cause::TooManyProcesses && !self.is_of_stacks()
    }
}

impl FileTotal {
    /// Adds the numbers of `more`.
    pub fn add(&mut self, more: &Self) {
        self.calls = self.calls.saturating_add(more.calls);
        self.bytes_read = self.bytes_read.saturating_add(more.bytes_read);
        self.bytes_written = self.bytes_written.saturating_add(more.bytes_written);
        self.ns = self.ns.saturating_add(more.ns);
    }
}
