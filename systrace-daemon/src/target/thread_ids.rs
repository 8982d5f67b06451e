//! Translating the thread ids that a process in a container uses into the daemon's.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::Target;

/// An unknown id has the threads read again, but no more often than this.
const READ_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct ThreadIds {
    /// By inner id.
    outer: BTreeMap<u32, u32>,
    read: Option<Instant>,
}

impl ThreadIds {
    /// `None` for a thread in a container that has ended before it could be looked up.
    pub fn outer(&mut self, target: &Target, inner: u32) -> Option<u32> {
        if self.outer.get(&target.pid) == Some(&target.pid) {
            return Some(inner);
        }
        let is_due = self.read.is_none_or(|then| then.elapsed() >= READ_INTERVAL);
        if is_due && !self.outer.contains_key(&inner) {
            let tasks = target.process.tasks().into_iter().flatten().flatten();
            self.outer.extend(tasks.filter_map(|task| {
                let ids = task.status().ok()?.nspid.unwrap_or_else(|| vec![task.tid]);
                Some((ids.last()?.cast_unsigned(), task.tid.cast_unsigned()))
            }));
            self.read = Some(Instant::now());
        }
        self.outer.get(&inner).copied()
    }
}
