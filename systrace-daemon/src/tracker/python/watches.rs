//! The watchpoints of one process.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use systrace_common::{python::Memory as _, watch::Watch};

use crate::{
    kernel::{WATCHPOINTS, WatchEvent, Watchpoints},
    target::Target,
};

const MAX_ATTEMPTS: usize = 3;

/// By address, whether it is watched, or else why not.
pub type Attached = BTreeMap<u64, Result<(), String>>;

#[derive(Default)]
pub struct ProcessWatchpoints {
    by_address: BTreeMap<u64, Watchpoint>,
    /// These addresses are not tried again until the next rescan.
    failures: BTreeMap<u64, String>,
    /// A thread has started that did not inherit the watchpoints.
    pub threads_changed: bool,
}

struct Watchpoint {
    /// By thread.
    events: BTreeMap<u32, WatchEvent>,
    /// The settings to arm it with, or `None` once it is armed.
    watch: Option<Watch>,
}

impl ProcessWatchpoints {
    /// Makes all threads trap on as many of `settings` as there are registers for, from the first.
    pub fn attach(
        &mut self,
        watchpoints: &mut Watchpoints,
        target: &Target,
        settings: &[(u64, Watch)],
        retry: bool,
    ) -> Attached {
        if retry {
            self.failures.clear();
        }
        let mut seen = BTreeSet::new();
        let distinct = settings
            .iter()
            .filter(|(address, _)| seen.insert(*address) && !self.failures.contains_key(address));
        let chosen: Vec<_> = distinct.take(WATCHPOINTS).collect();
        self.release(watchpoints, target.pid, |it| chosen.iter().all(|chosen| chosen.0 != it));

        let threads_changed = std::mem::take(&mut self.threads_changed);
        for &(address, watch) in chosen {
            if self.by_address.contains_key(&address) && !threads_changed {
                continue;
            }
            let new = Watchpoint { events: BTreeMap::new(), watch: Some(watch) };
            let point = self.by_address.entry(address).or_insert(new);
            if let Err(error) = point.cover(watchpoints, target, address) {
                self.release(watchpoints, target.pid, |it| it == address);
                let reason = match error.raw_os_error() {
                    Some(libc::ENOSPC) => "another tool holds the debug registers".into(),
                    _ => format!("a watchpoint could not be set: {error}"),
                };
                self.failures.insert(address, reason);
            }
        }

        let outcome = |&(address, _): &(u64, Watch)| {
            let all_taken = || format!("all {WATCHPOINTS} watchpoints are taken");
            let reason = || self.failures.get(&address).cloned().unwrap_or_else(all_taken);
            (address, self.by_address.contains_key(&address).then_some(()).ok_or_else(reason))
        };
        settings.iter().map(outcome).collect()
    }

    /// Makes the new watchpoints record events.
    pub fn arm(&mut self, watchpoints: &mut Watchpoints, target: &Target) {
        for (&address, point) in &mut self.by_address {
            // The count is read late, since the first write is compared with it.
            let current = |watch| Watch { value: target.memory().word(address) as u32, ..watch };
            point.watch.take_if(|it| watchpoints.arm(target.pid, address, current(*it)).is_ok());
        }
    }

    pub fn release(
        &mut self,
        watchpoints: &mut Watchpoints,
        pid: u32,
        is_it: impl Fn(u64) -> bool,
    ) {
        for (address, _point) in self.by_address.extract_if(.., |&address, _| is_it(address)) {
            watchpoints.disarm(pid, address);
        }
    }
}

impl Watchpoint {
    /// Attaches to every thread, as a reference count can be followed only if all writes are seen.
    fn cover(
        &mut self,
        watchpoints: &Watchpoints,
        target: &Target,
        address: u64,
    ) -> io::Result<()> {
        for attempt in 1..=MAX_ATTEMPTS {
            let tids = target.tids();
            self.events.retain(|tid, _| tids.contains(tid));
            for &tid in &tids {
                if self.events.contains_key(&tid) {
                    continue;
                }
                match watchpoints.attach(tid, address) {
                    // The tid may have gone to another process meanwhile.
                    Ok(event) => self.events.extend(target.has_thread(tid).then_some((tid, event))),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) => return Err(error),
                }
            }
            // A thread that started meanwhile may or may not have inherited the watchpoint.
            if attempt == MAX_ATTEMPTS
                || !watchpoints.are_inherited
                || target.tids().is_subset(&tids)
            {
                break;
            }
            self.events.clear();
        }
        Ok(())
    }
}
