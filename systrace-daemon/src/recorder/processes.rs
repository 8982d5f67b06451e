//! The recorder's view of which processes there are.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    os::unix::process::ExitStatusExt as _,
    process::ExitStatus,
    sync::{Arc, mpsc::Sender},
};

use foldhash::HashMap;
use systrace_common::{
    event::{self, CountChange, Fork, Kind},
    process::Followed,
};
use systrace_recording::{
    End, Event, Printable,
    proto::{
        Change, CollectorStatus, Exit, Process, change::Mode, collector_status::State,
        process::Part,
    },
};

use super::{
    traced::{Shared, Traced},
    warnings::Warnings,
};
use crate::{
    collectors::{INCIDENTS, PYTHON, SCHED, Setup},
    detail::Focus,
    kernel::{InFocus, KernelEvent},
    messages::{Identity, Metering, TrackerMessage, TrackerUpdate},
    stacks::{Sampler, Subject, Tick},
    target::{ProcessList, Target, tick_of},
};

pub struct Processes {
    tracker: Sender<TrackerMessage>,
    sampler: Option<Sampler>,
    list: ProcessList,
    /// They wait for the events from before them.
    ticks: VecDeque<Tick>,
    by_pid: HashMap<u32, Traced>,
    last_id: u32,
    /// The ids of the processes that the user named.
    roots: BTreeSet<u32>,
    warnings: Warnings,
    /// The user's entries that no process has matched, and why not.
    pub unmatched: BTreeMap<String, String>,
    pub shared: Shared,
}

impl Processes {
    pub fn new(
        tracker: Sender<TrackerMessage>,
        sampler: Option<Sampler>,
        list: ProcessList,
        unmatched: BTreeMap<String, String>,
        shared: Shared,
    ) -> Self {
        let (ticks, by_pid, roots, warnings) = Default::default();
        Self {
            tracker,
            sampler,
            list,
            ticks,
            by_pid,
            last_id: 0,
            roots,
            warnings,
            unmatched,
            shared,
        }
    }

    /// Takes in a process that was already running.
    pub fn adopt(&mut self, target: Target, parent: u32, now_ns: u64) {
        let pid = target.pid;
        self.add(pid, target.start_ns, parent, Some(target), now_ns);
        if let Some(traced) = self.by_pid.get_mut(&pid) {
            traced.adopt_threads(&mut self.shared);
            self.roots
                .extend((traced.process.lead == traced.process.id).then_some(traced.process.id));
        }
    }

    /// Whether the named processes are gone, and all ranks. A helper that lingers does not count.
    pub fn are_gone(&self) -> bool {
        let matters = |traced: &&Traced| {
            self.roots.contains(&traced.process.id) || traced.process.part() == Part::Rank
        };
        self.by_pid.values().filter(matters).all(Traced::has_exited)
    }

    pub fn knows(&self, target: &Target) -> bool {
        self.by_pid.get(&target.pid).is_some_and(|it| it.process.start_ns == target.start_ns)
    }

    pub fn ranks(&self) -> usize {
        self.by_pid.values().filter(|traced| traced.process.part() == Part::Rank).count()
    }

    pub fn len(&self) -> usize {
        self.by_pid.len()
    }

    /// Fetches the sampler's ticks, for [`Self::handle`] to take in among the events.
    pub fn fetch_ticks(&mut self) {
        self.ticks.extend(self.sampler.iter().flat_map(|sampler| sampler.ticks.try_iter()));
    }

    pub fn handle_ticks(&mut self, until_ns: u64) {
        while let Some(tick) = self.ticks.pop_front_if(|tick| tick.read_ns <= until_ns) {
            let is_its =
                |traced: &&mut Traced| traced.process.id == tick.process && !traced.has_exited();
            if let Some(traced) = self.by_pid.get_mut(&tick.pid).filter(is_its) {
                traced.tick(&tick, &mut self.shared);
            }
        }
    }

    /// `look_up` gives a pid's entry in the kernel's table.
    pub fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        look_up: impl FnOnce(u32) -> Option<Followed>,
    ) {
        let event::Header { kind, pid, time_ns, .. } = event.header;
        self.handle_ticks(time_ns);
        if kind == Kind::FORK
            && let Some(&Fork { start_ns, parent, .. }) = event.read()
        {
            self.ensure(pid, start_ns, parent, time_ns);
        } else if self.by_pid.get(&pid).is_none_or(Traced::has_exited)
            && let Some(entry) = look_up(pid).filter(|entry| entry.start_ns <= time_ns)
        {
            // Its fork was dropped.
            self.ensure(pid, entry.start_ns, entry.parent, time_ns);
        }
        let Some(traced) = self.by_pid.get_mut(&pid).filter(|traced| !traced.has_exited()) else {
            return;
        };

        let known = (traced.activity, traced.membership);
        traced.handle(event, &mut self.shared);
        let id = traced.process.id;
        let message = match kind {
            Kind::EXEC => TrackerMessage::Execed(id),
            Kind::THREAD_START => TrackerMessage::ThreadStarted(id),
            Kind::CODE_FREED if let Some(change) = event.read::<CountChange>() => {
                TrackerMessage::CodeFreed(id, change.code)
            }
            Kind::PROCESS_EXIT if let Some(exit) = event.read::<event::Exit>() => {
                let status = ExitStatus::from_raw(exit.status.cast_signed());
                traced.process.exit = Some(Exit {
                    status: status.code().map(i32::cast_unsigned),
                    signal: status.signal().map(i32::cast_unsigned),
                    oom_killed: exit.is_oom_kill != 0,
                });
                traced.exit(time_ns, End::Exited, &mut self.shared);
                TrackerMessage::Exited(id)
            }
            _ if (traced.activity, traced.membership) != known => {
                TrackerMessage::Active(id, traced.activity, traced.membership)
            }
            _ => return,
        };
        let _ = self.tracker.send(message);
    }

    pub fn apply(&mut self, update: TrackerUpdate) {
        match update {
            TrackerUpdate::Identity { id, name, identity: Identity { part, lead, rank } } => {
                let Some(Traced { process, .. }) = self.by_id(id) else { return };
                (process.name, process.part, process.lead, process.rank) =
                    (name, part.into(), lead, rank);
                let process = process.clone();
                self.tell_sampler(process.pid);
                self.shared.stack_queue.process(process, &mut self.shared.batch);
            }
            TrackerUpdate::DebugVariables(id, names) => {
                let process = self.by_id(id).map(|traced| &mut traced.process);
                let Some(process) = process.filter(|it| it.debug_variables != names) else {
                    return;
                };
                process.debug_variables = names;
                let process = process.clone();
                self.shared.stack_queue.process(process, &mut self.shared.batch);
            }
            TrackerUpdate::Status(status) => {
                self.tell_user(&status);
                if status.process == 0 || self.by_id(status.process).is_some() {
                    self.shared.batch.facts.statuses.push(status);
                }
            }
            TrackerUpdate::Functions(id, functions) => {
                let is_its = |traced: &&mut Traced| traced.process.id == id;
                if let Some(traced) = self.by_pid.values_mut().find(is_its) {
                    traced.define(&functions, &mut self.shared);
                }
            }
            TrackerUpdate::StagesHandedOver(id, time_ns) => {
                let is_its = |it: &&mut Traced| it.process.id == id && !it.has_exited();
                if let Some(traced) = self.by_pid.values_mut().find(is_its) {
                    traced.hand_over_stages(time_ns, &mut self.shared);
                }
            }
            TrackerUpdate::Counter(reading) => {
                if self.by_id(reading.process).is_some_and(|traced| !traced.has_exited()) {
                    self.shared.batch.events.push(reading);
                }
            }
            TrackerUpdate::Level(level) => self.shared.batch.facts.levels.push(level),
            TrackerUpdate::Gone(id) => {
                self.by_id(id).into_iter().for_each(|traced| traced.is_gone = true)
            }
        }
    }

    /// Catches up with the kernel's `entries`, which know of forks, exits and losses that events
    /// may not have told. All events from before they were read must be handled.
    /// `forget` removes the entry with a pid and start time.
    pub fn reconcile(
        &mut self,
        mut entries: Vec<(u32, Followed)>,
        read_ns: u64,
        mut forget: impl FnMut(u32, u64),
    ) {
        entries.sort_by_key(|(_, entry)| entry.start_ns);
        for (pid, entry) in entries {
            self.ensure(pid, entry.start_ns, entry.parent, read_ns);
            let is_same = |traced: &&mut Traced| traced.process.start_ns == tick_of(entry.start_ns);
            let Some(traced) = self.by_pid.get_mut(&pid).filter(is_same) else { continue };
            traced.meter(&entry, &mut self.shared);
            traced.count_losses(&entry, read_ns, &mut self.shared);
            // An exit that is newer than the entry waits a round, for its last counts.
            if entry.exited != 0
                || (traced.is_gone
                    && traced.process.exit_ns.is_none_or(|exit_ns| exit_ns < read_ns))
            {
                self.retire(pid, read_ns, End::Exited);
                forget(pid, entry.start_ns);
            }
        }
    }

    pub fn take_metering(&mut self, elapsed_ns: u64) -> Metering {
        let has_many_ranges = self.by_pid.values().any(|traced| traced.can_spare_ranges);
        let step_ns = self.by_pid.values().filter_map(Traced::step_ns).max().unwrap_or(0);
        Metering { elapsed_ns, has_many_ranges, step_ns, ..mem::take(&mut self.shared.metering) }
    }

    pub fn switch(&mut self, change: Change) {
        let is_on = change.mode() != Mode::Off;
        match &*change.collector {
            SCHED => self.shared.setup.with_sched = is_on,
            INCIDENTS => self.shared.setup.with_incidents = is_on,
            _ => {}
        }
        for traced in self.by_pid.values_mut().filter(|traced| !traced.has_exited()) {
            traced.switch(&change.collector, is_on, change.time_ns, &mut self.shared);
        }
        self.shared.batch.facts.changes.push(change);
    }

    /// Makes the recording brief if all ranks step steadily, and otherwise full.
    pub fn choose_detail(&mut self, now_ns: u64, tell_programs: impl FnOnce(Option<InFocus>)) {
        let live = || self.by_pid.values().filter(|it| !it.has_exited());
        let is_steady =
            live().filter_map(|it| it.step_deadline_ns).min().is_some_and(|ns| now_ns < ns);
        let Shared { detail, batch, .. } = &mut self.shared;
        batch.facts.changes.extend(detail.update(now_ns, is_steady));
        tell_programs(detail.is_brief().then(|| InFocus {
            tids: live().flat_map(|it| it.threads_to_follow().0).collect(),
            device_users: live().filter(|it| it.uses_device).map(|it| it.process.pid).collect(),
        }));
    }

    /// Has the collectors and the sampler follow [`Self::choose_detail`].
    pub fn refocus(&mut self) {
        let refocus = |(&pid, it): (_, &mut Traced)| {
            (!it.has_exited() && it.refocus(&mut self.shared)).then_some(pid)
        };
        let refocused = Vec::from_iter(self.by_pid.iter_mut().filter_map(refocus));
        refocused.into_iter().for_each(|pid| self.tell_sampler(pid));
    }

    /// Calls `each` on every process, and gathers the spans that it returns.
    pub fn gather(
        &mut self,
        mut each: impl FnMut(&mut Traced, &mut Shared) -> Vec<Event>,
    ) -> Vec<Event> {
        self.warnings.log_settled();
        for traced in self.by_pid.values_mut().filter(|traced| !traced.has_exited()) {
            let messages = [traced.choose_model(&mut self.shared), traced.weigh_ranges()];
            messages.into_iter().flatten().for_each(|message| drop(self.tracker.send(message)));
        }
        let mut totals = mem::take(&mut self.shared.totals);
        totals.sort_unstable_by_key(|&(id, ..)| id);
        for its in totals.chunk_by(|one, other| one.0 == other.0) {
            let Some(traced) = self.by_id(its[0].0) else { continue };
            its.iter()
                .for_each(|&(_, name, amount, time_ns)| traced.ledger.add(name, amount, time_ns));
        }
        for (process, tid) in mem::take(&mut self.shared.stack_queue.backward_threads) {
            self.by_id(process).into_iter().for_each(|it| it.ledger.add_helper(tid));
        }
        for process in mem::take(&mut self.shared.stack_queue.device_users) {
            self.by_id(process).into_iter().for_each(|it| it.uses_device = true);
        }
        for sample in mem::take(&mut self.shared.stack_queue.in_launches) {
            self.by_id(sample.process)
                .into_iter()
                .for_each(|it| it.ledger.sampled_in_launch(&sample));
        }
        self.by_pid.values_mut().flat_map(|traced| each(traced, &mut self.shared)).collect()
    }

    fn tell_user(&mut self, status: &CollectorStatus) {
        // The job may yet import it, or it may be meant for another process.
        if status.state() == State::Absent && status.collector == PYTHON {
            let why = self.unmatched.get_mut(&status.subject);
            why.into_iter().for_each(|why| *why = Printable(&status.reason).to_string());
        } else {
            self.unmatched.remove(&status.subject);
            self.warnings.see(status);
        }
    }

    /// Makes `pid` mean the process that started at `start_ns`, unless a later one has it.
    fn ensure(&mut self, pid: u32, start_ns: u64, parent: u32, now_ns: u64) {
        if self.by_pid.get(&pid).is_none_or(|known| known.process.start_ns < tick_of(start_ns)) {
            self.retire(pid, now_ns, End::Lost);
            self.add(
                pid,
                start_ns,
                parent,
                Target::open_exactly(pid, start_ns),
                start_ns.min(now_ns),
            );
        }
    }

    /// Until the tracker has looked, a rank's child is a worker, and any other is like its parent.
    fn add(&mut self, pid: u32, start_ns: u64, parent: u32, target: Option<Target>, since_ns: u64) {
        self.last_id += 1;
        let id = self.last_id;
        let target = target.map(Arc::new);
        let parent = self.by_pid.get(&parent);
        if let Some(target) = &target {
            // Until it calls exec it runs its parent's program, whose files are open already.
            if let Some(parent) = parent.and_then(|parent| parent.target.as_ref()) {
                let image = parent.image().clone();
                *target.image() = image;
            }
            self.list.add(id, target);
        }
        let parent = parent.map(|parent| &parent.process);
        let mut process =
            parent.cloned().unwrap_or_else(|| Process { lead: id, ..Process::default() });
        (process.id, process.pid, process.start_ns, process.exit_ns, process.exit) =
            (id, pid, tick_of(start_ns), None, None);
        if process.part() == Part::Rank {
            process.set_part(Part::Worker);
        }
        let _ = self.tracker.send(TrackerMessage::Appeared {
            id,
            parent: parent.map(|parent| parent.id),
            target: target.clone(),
        });
        self.shared.batch.facts.processes.push(process.clone());
        let setup = Setup { process: id, pid, ..self.shared.setup };
        let mut traced = Traced::new(process, target, since_ns, setup);
        traced.focus = self.shared.detail.is_brief().then(Focus::default);
        self.by_pid.insert(pid, traced);
        self.tell_sampler(pid);
    }

    fn tell_sampler(&self, pid: u32) {
        if let Some(sampler) = &self.sampler
            && let Some(Traced { process, target: Some(target), focus, .. }) = self.by_pid.get(&pid)
        {
            let (target, is_worker) = (Arc::downgrade(target), process.part() == Part::Worker);
            let (id, focus) = (process.id, focus.clone());
            let _ = sampler.processes.send(Subject { id, target, is_worker, focus });
        }
    }

    /// Forgets a process, ending it first if its exit was not seen.
    fn retire(&mut self, pid: u32, time_ns: u64, how: End) {
        if let Some(mut traced) = self.by_pid.remove(&pid).filter(|traced| !traced.has_exited()) {
            traced.exit(time_ns, how, &mut self.shared);
            let _ = self.tracker.send(TrackerMessage::Exited(traced.process.id));
        }
    }

    fn by_id(&mut self, id: u32) -> Option<&mut Traced> {
        self.by_pid.values_mut().find(|traced| traced.process.id == id)
    }
}
