//! Telling the user, once, what the collectors cannot see.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use systrace_recording::{
    Printable,
    proto::{CollectorStatus, collector_status::State},
};

/// A library that is still being loaded has jumps that lead nowhere yet, so a limit is logged only
/// once it has lasted this long.
const SETTLING_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Warnings {
    logged: BTreeSet<String>,
    /// By process and subject.
    pending: BTreeMap<(u32, String), (Instant, String)>,
}

impl Warnings {
    pub fn see(&mut self, status: &CollectorStatus) {
        let (subject, reason) = (&status.subject, Printable(&status.reason));
        let key = (status.process, subject.clone());
        self.pending.remove(&key);
        match status.state() {
            State::Attached if status.reason.is_empty() => {}
            State::Attached if status.late => {
                self.pending.insert(key, (Instant::now(), format!("{subject}: {reason}")));
            }
            State::Attached => self.log(format!("{subject}: {reason}")),
            _ => self.log(format!("cannot see {subject}: {reason}")),
        }
    }

    pub fn log_settled(&mut self) {
        let settled = self.pending.extract_if(.., |_, (since, _)| since.elapsed() >= SETTLING_TIME);
        Vec::from_iter(settled).into_iter().for_each(|(_, (_, warning))| self.log(warning));
    }

    fn log(&mut self, warning: String) {
        if self.logged.insert(warning.clone()) {
            log::warn!("{warning}");
        }
    }
}
