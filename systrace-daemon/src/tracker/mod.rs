//! The tracker inspects processes: which rank each is, and which probes it needs.
//!
//! Reading a process's files and memory can be slow, or block with the job. So it has a thread
//! of its own, and the recorder never waits for it.

mod links;
mod placing;
mod probes;
mod python;
mod ranks;
mod readings;
mod torchscript;
mod updating;

use std::{
    collections::{BTreeMap, VecDeque},
    num::NonZeroUsize,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

pub use links::LinkCount;
pub use probes::Prober;
pub use python::Pythons;
use systrace_recording::proto::process::Part;
pub use torchscript::TorchScripts;

use self::{
    probes::ProbeState,
    python::PythonState,
    ranks::{ProcessTree, RankEvidence},
};
use crate::{
    binary::Libraries,
    catalog::{Catalog, Pattern},
    detail::Detail,
    messages::{Functions, Identity, OutcomeCallback, TrackerMessage, TrackerUpdate},
    target::{LiveEnvironment, Mapping, Target},
};

/// The kernel has no cheap event for a loaded library or a set variable, so they are polled:
/// often just after a change, when more tend to follow, and less and less after that.
const FASTEST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(200);
/// While the recording is brief, a process that has long been the same is polled this often.
const POLL_WHILE_BRIEF: Duration = Duration::from_secs(1);
/// A rescan catches changes that leave the size of the code the same, such as a reloaded library.
const RESCAN_INTERVAL: Duration = Duration::from_secs(10);
const RESCAN_INTERVAL_WHILE_BRIEF: Duration = Duration::from_secs(60);
const COUNTER_INTERVAL: Duration = Duration::from_millis(500);
/// How long after its code last changed a process is searched for a rank passed as an argument.
const SPAWN_INDEX_TIMEOUT: Duration = Duration::from_secs(60);
/// Setting a probe holds up every fork on the host. So when this many workers have just ended before
/// they were `SETTLING_TIME` old, new ones get no probes until they are.
const CROWD: usize = 32;
const SETTLING_TIME: Duration = Duration::from_secs(10);
/// Meanwhile their names and counters are read once, at this age.
const FIRST_LOOK_AT_A_CROWD: Duration = Duration::from_millis(500);
/// The number of entries in each cache of facts about files.
const CACHE_SIZE: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

struct TrackedProcess {
    target: Arc<Target>,
    parent: Option<u32>,
    name: String,
    evidence: RankEvidence,
    environment: LiveEnvironment,
    probed: ProbeState,
    python: PythonState,
    /// The name and identity that were last sent to the recorder.
    identity: Option<(String, Identity)>,
    code_size: Option<u64>,
    needs_probing: bool,
    /// Set if its Python state is due for an update, and true if that is to be a rescan.
    needs_python_update: Option<bool>,
    changed: Instant,
    rescanned: Instant,
    counters_read: Option<Instant>,
    /// The resident memory that was last reported.
    resident_bytes: u64,
    due: Instant,
    /// It is one of a crowd of new workers, and gets no probes before this time.
    settles: Option<Instant>,
    appeared: Instant,
    can_spare_ranges: bool,
    /// Python functions have been asked to take the place of its ranges, whether or not they could.
    was_asked_to_shed_ranges: bool,
}

pub struct Tracker {
    catalog: Arc<Catalog>,
    libraries: Arc<Libraries>,
    prober: Prober,
    pythons: Pythons,
    torchscripts: TorchScripts,
    updates: Sender<TrackerUpdate>,
    detail: Detail,
    processes: BTreeMap<u32, TrackedProcess>,
    tree: ProcessTree,
    tree_changed: bool,
    /// When the latest workers ended that had not settled, the last first.
    early_ends: VecDeque<Instant>,
    outcome_requests: Vec<(usize, OutcomeCallback)>,
}

impl Tracker {
    pub fn new(
        catalog: Arc<Catalog>,
        libraries: Arc<Libraries>,
        prober: Prober,
        pythons: Pythons,
        torchscripts: TorchScripts,
        updates: Sender<TrackerUpdate>,
        detail: Detail,
    ) -> Self {
        let (processes, tree, tree_changed, early_ends, outcome_requests) = Default::default();
        Self {
            catalog,
            libraries,
            prober,
            pythons,
            torchscripts,
            updates,
            detail,
            processes,
            tree,
            tree_changed,
            early_ends,
            outcome_requests,
        }
    }

    /// Runs until the recorder disconnects, and calls `attached` after the first round of probes.
    pub fn run(mut self, messages: &Receiver<TrackerMessage>, attached: impl FnOnce()) {
        let mut attached = Some(attached);
        loop {
            // Messages are handled first, so that no work is spent on a process that is gone.
            messages.try_iter().for_each(|message| self.handle(message));
            self.poll(attached.is_none());
            for (collector, answer) in self.outcome_requests.drain(..) {
                let all = self.processes.values();
                answer(all.flat_map(|it| it.probed.outcomes(collector, &self.catalog)).collect());
            }
            if let Some(attached) = attached.take() {
                attached();
            }
            let due = self.processes.values().map(|process| process.due).min();
            let timeout =
                due.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
            match messages.recv_timeout(timeout) {
                Ok(message) => self.handle(message),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn handle(&mut self, message: TrackerMessage) {
        self.tree_changed |=
            !matches!(message, TrackerMessage::ThreadStarted(_) | TrackerMessage::CodeFreed(..));
        match message {
            TrackerMessage::Selected(selection) if selection == self.prober.selection => {}
            TrackerMessage::Selected(selection) => {
                self.prober.selection = selection;
                for process in self.processes.values_mut() {
                    (process.needs_probing, process.needs_python_update) = (true, Some(false));
                }
            }
            TrackerMessage::ReportOutcomes(collector, answer) => {
                self.outcome_requests.push((collector, answer))
            }
            TrackerMessage::Appeared { id, parent, target } => {
                self.tree.add(id, parent);
                let forker = parent.and_then(|parent| self.processes.get(&parent));
                let state = forker.map(|parent| parent.python.forked()).unwrap_or_default();
                let is_a_ranks = forker.is_some_and(|parent| parent.part() == Part::Rank);
                let Some(mut process) = target.map(|it| TrackedProcess::new(it, parent, state))
                else {
                    return;
                };
                if is_a_ranks && self.are_workers_short_lived() {
                    process.settles = Some(process.due + SETTLING_TIME);
                    process.due += FIRST_LOOK_AT_A_CROWD;
                }
                self.processes.insert(id, process);
            }
            TrackerMessage::Execed(id) => {
                let Some(process) = self.processes.get_mut(&id) else { return };
                (process.environment, process.code_size, process.evidence.spawn_index) =
                    Default::default();
                self.pythons.release(&process.target, &mut process.python);
                self.torchscripts.release(&process.target);
                (process.probed.python, process.settles) = (None, None);
                let _ = self.updates.send(TrackerUpdate::Functions(id, Functions::default()));
                (process.changed, process.due) = (Instant::now(), Instant::now());
            }
            TrackerMessage::Active(id, activity, membership) => {
                let Some(process) = self.processes.get_mut(&id) else { return };
                process.evidence.membership = membership;
                (process.evidence.activity, process.due) = (activity, Instant::now());
                self.tree.update(id, process.evidence.clone());
            }
            TrackerMessage::Model(id, model) => {
                let Some(process) = self.processes.get_mut(&id) else { return };
                process.python.watch_model(&process.target, model);
                process.needs_python_update.get_or_insert(false);
            }
            TrackerMessage::CanSpareRanges(id, can) => {
                self.processes.entry(id).and_modify(|process| process.can_spare_ranges = can);
            }
            TrackerMessage::ThreadStarted(id) => {
                let Some(process) = self.processes.get_mut(&id) else { return };
                if self.pythons.thread_started(&mut process.python) {
                    process.needs_python_update.get_or_insert(false);
                }
            }
            TrackerMessage::CodeFreed(id, address) => {
                let Some(process) = self.processes.get_mut(&id) else { return };
                self.pythons.code_freed(&process.target, &mut process.python, address);
                process.needs_python_update.get_or_insert(false);
            }
            TrackerMessage::Exited(id) => {
                let process = self.processes.remove(&id);
                self.tree.exited(id, process.as_ref().is_some_and(|it| it.part() == Part::Rank));
                if let Some(mut process) = process {
                    let is_a_worker = process.settles.is_some() || process.is_worker();
                    if is_a_worker && process.appeared.elapsed() < SETTLING_TIME {
                        self.early_ends.push_front(Instant::now());
                        self.early_ends.truncate(CROWD);
                    }
                    self.pythons.release(&process.target, &mut process.python);
                    self.torchscripts.release(&process.target);
                    self.prober.release(process.target.pid, process.probed);
                }
            }
        }
    }

    fn are_workers_short_lived(&self) -> bool {
        self.early_ends.get(CROWD - 1).is_some_and(|then| then.elapsed() < SETTLING_TIME)
    }

    fn slowest_poll(&self) -> Duration {
        if self.detail.is_brief() { POLL_WHILE_BRIEF } else { SLOWEST_POLL }
    }

    /// `late` is false for the processes that were there when tracing began.
    fn poll(&mut self, late: bool) {
        let now = Instant::now();
        // Processes that are due soon are polled too, so that many processes share one wake-up.
        let slowest = self.slowest_poll();
        let is_due = |(&id, it): (_, &TrackedProcess)| {
            (it.due <= now + it.interval(now, slowest).min(slowest) / 2).then_some(id)
        };
        for id in Vec::from_iter(self.processes.iter().filter_map(is_due)) {
            self.inspect(id, now);
        }

        if std::mem::take(&mut self.tree_changed) {
            for (id, identity) in self.tree.identities() {
                let Some(process) = self.processes.get_mut(&id) else { continue };
                let described = Some((process.name.clone(), identity.clone()));
                if process.identity != described {
                    (process.identity, process.needs_probing) = (described, true);
                    let name = process.name.clone();
                    let _ = self.updates.send(TrackerUpdate::Identity { id, name, identity });
                }
            }
        }
        self.update_all(late);
    }

    fn inspect(&mut self, id: u32, now: Instant) {
        let slowest = self.slowest_poll();
        let parent =
            self.processes.get(&id).and_then(|process| self.processes.get(&process.parent?));
        let parents_code = parent.map(|parent| parent.target.code());
        let Some(process) = self.processes.get_mut(&id) else { return };
        let Some(code_size) = process.target.code_size() else {
            process.due = now + SLOWEST_POLL;
            return drop(self.updates.send(TrackerUpdate::Gone(id)));
        };
        let mut evidence = process.evidence.clone();
        if process.counters_read.is_none_or(|then| now - then >= COUNTER_INTERVAL) {
            process.counters_read = Some(now);
            let TrackedProcess { target, resident_bytes, .. } = process;
            let level = readings::level(id, target, &self.prober.selection, resident_bytes);
            let counters = readings::counters(id, target, &self.prober.selection);
            for update in
                counters.map(TrackerUpdate::Counter).chain(level.map(TrackerUpdate::Level))
            {
                let _ = self.updates.send(update);
            }
        }

        process.settles.take_if(|then| *then <= now);
        let is_settled = process.settles.is_none();
        let code_changed = is_settled && process.code_size.replace(code_size) != Some(code_size);
        let interval =
            if self.detail.is_brief() { RESCAN_INTERVAL_WHILE_BRIEF } else { RESCAN_INTERVAL };
        let is_overdue = is_settled && now - process.rescanned >= interval;
        process.needs_python_update = Some(is_overdue);
        if code_changed || is_overdue {
            let code = process.target.refresh_code();
            // Opened now, they can still be unwound and named after the process has exited.
            code.iter().for_each(|mapping| drop(process.target.library(mapping, &self.libraries)));
            self.pythons.locate(&process.target, &code, &mut process.python);
            self.torchscripts.locate(&process.target, &code, &self.libraries);
            process.environment.locate(&process.target, &code, &self.libraries);
            evidence.has_framework =
                self.catalog.has_framework(code.iter().map(Mapping::file_name));
            // Addresses are random, so only a fork has its parent's.
            let last = |code: &[Mapping]| code.last().map(|mapping| mapping.addresses.clone());
            evidence.is_forked = parents_code.is_some_and(|parents| last(&parents) == last(&code));
            (process.rescanned, process.needs_probing) = (now, true);
        }
        process.needs_probing |= process.probed.jump_targets.have_changed(&process.target);
        let launchers = &self.catalog.launchers;
        if let Some(environment) = process.environment.poll(&process.target, launchers) {
            (evidence.claims, evidence.node) =
                (launchers.claims(&environment), launchers.node(&environment));
            let names = launchers.debug_variables(&environment);
            let _ = self.updates.send(TrackerUpdate::DebugVariables(id, names));
        }
        if let Some(title) = process.target.title() {
            evidence.is_spawned |= title.is_spawned;
            evidence.is_named_worker =
                Pattern::any(&self.catalog.worker_processes, title.thread_name.as_bytes());
            self.tree_changed |= std::mem::replace(&mut process.name, title.name) != process.name;
        }

        let may_be_numbered =
            (evidence.is_spawned || evidence.is_forked) && !evidence.is_named_worker;
        if let Some(python) = process.python.interpreter()
            && may_be_numbered
            && evidence.spawn_index.is_none()
            && now - process.changed < SPAWN_INDEX_TIMEOUT
        {
            let found = python.spawn_index(&process.target.memory(), &self.catalog.spawners);
            evidence.spawn_index = found.map(|(index, name)| (index, name.into()));
        }

        if code_changed {
            process.changed = now;
        }
        process.due = now + process.interval(now, slowest);
        if evidence != process.evidence {
            process.evidence = evidence.clone();
            self.tree.update(id, evidence);
            self.tree_changed = true;
        }
    }
}

impl TrackedProcess {
    fn new(target: Arc<Target>, parent: Option<u32>, python: PythonState) -> Self {
        let now = Instant::now();
        Self {
            target,
            parent,
            name: String::new(),
            evidence: RankEvidence::default(),
            environment: LiveEnvironment::default(),
            probed: ProbeState::default(),
            python,
            identity: None,
            code_size: None,
            needs_probing: true,
            needs_python_update: None,
            changed: now,
            rescanned: now,
            counters_read: None,
            resident_bytes: 0,
            due: now,
            settles: None,
            appeared: now,
            can_spare_ranges: false,
            was_asked_to_shed_ranges: false,
        }
    }

    /// A child that runs a program of its own may be a job in its own right.
    fn is_worker(&self) -> bool {
        self.part() == Part::Worker && self.evidence.is_forked || self.evidence.is_named_worker
    }

    fn part(&self) -> Part {
        self.identity.as_ref().map_or(Part::Other, |(_, identity)| identity.part)
    }

    fn interval(&self, now: Instant, slowest: Duration) -> Duration {
        let usual = ((now - self.changed) / 2).clamp(FASTEST_POLL, slowest);
        self.settles.map_or(usual, |then| then - now)
    }
}
