//! Keeping the names of other users' processes out of a recording that a job's owner may read.

use std::collections::BTreeSet;

use systrace_recording::{Batch, Event, arg, incident};

use crate::target::Target;

const HIDDEN: &str = "another user's process";

pub struct Privacy {
    user: u32,
    /// The pids of the job's processes.
    job: BTreeSet<u32>,
}

impl Privacy {
    pub fn new(user: u32) -> Self {
        Self { user, job: BTreeSet::new() }
    }

    pub fn apply(&mut self, batch: &mut Batch) {
        let processes = &batch.facts.processes;
        self.job.extend(processes.iter().map(|it| it.pid));
        let mut known = foldhash::HashMap::default();
        let mut may_name = |pid| *known.entry(pid).or_insert_with(|| self.may_name(pid));
        for event in batch.events.iter_mut().chain(&mut batch.in_flight) {
            hide(event, &mut may_name);
        }
        for exited in processes.iter().filter(|it| it.exit_ns.is_some()) {
            self.job.remove(&exited.pid);
        }
    }

    /// One that has exited, or is in another pid namespace, could have been anybody's.
    fn may_name(&self, pid: u32) -> bool {
        let is_recorder = pid == std::process::id() || pid == std::os::unix::process::parent_id();
        let is_users = || Target::open(pid).is_ok_and(|it| it.uid() == Some(self.user));
        let is_kernels = || Target::stat(pid).is_some_and(|it| it.is_kernel_thread);
        pid != 0 && (is_recorder || self.job.contains(&pid) || is_kernels() || is_users())
    }
}

fn hide(event: &mut Event, mut may_name: impl FnMut(u32) -> bool) {
    let mut is_foreign = |event: &Event, key| !may_name(event.number(key).unwrap_or(0) as u32);
    let thread = event.text(arg::NEIGHBOUR_THREAD);
    let is_idle = event.arg(arg::NEIGHBOUR_PID).is_none()
        && thread.is_some_and(|it| it.starts_with("swapper/"));
    if thread.is_some() && !is_idle && is_foreign(event, arg::NEIGHBOUR_PID) {
        let names = [arg::NEIGHBOUR_PROCESS, arg::NEIGHBOUR_CGROUP];
        event.args.retain(|(key, _)| !names.contains(&&**key));
        event.set(arg::NEIGHBOUR_THREAD, HIDDEN);
    }
    // Only root and the user can send the job a signal, and who has ended it is the job's business.
    if event.arg(incident::OTHER_NAME).is_some()
        && &*event.name != incident::SIGNAL
        && is_foreign(event, incident::OTHER_PID)
    {
        event.set(incident::OTHER_NAME, HIDDEN);
    }
}

#[cfg(test)]
mod tests {
    use systrace_recording::{Kind, Value};

    use super::*;

    #[test]
    fn only_the_users_own_processes_and_the_senders_of_signals_keep_their_names() {
        let keeps_name = |name: &str, [pid_key, name_key]: [&str; 2], pid: u64| {
            let mut event = Event::new(1, 1, 0, name.into(), Kind::Instant { size: None });
            event.set(pid_key, pid);
            event.set(name_key, "secret");
            hide(&mut event, |pid| pid == 7);
            event.arg(name_key) == Some(&Value::from("secret"))
        };
        let neighbour = [arg::NEIGHBOUR_PID, arg::NEIGHBOUR_THREAD];
        let other = [incident::OTHER_PID, incident::OTHER_NAME];
        assert_eq!(
            [7, 8, 0].map(|pid| keeps_name("run queue", neighbour, pid)),
            [true, false, false]
        );
        assert_eq!([7, 8].map(|pid| keeps_name(incident::LONG_WAIT, other, pid)), [true, false]);
        assert!(keeps_name(incident::SIGNAL, other, 8));
    }
}
