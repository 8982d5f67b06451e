//! The tracker looks into processes: who they are, and which probes they need.
//!
//! Reading a process's files and memory can be slow, or block with the job. So it has a thread
//! of its own, and the recorder never waits for it.

mod probes;
mod ranks;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

pub use probes::Prober;
pub use ranks::{Activity, Identity};
use systrace_timeline::proto::{CollectorStatus, process::Part};

use self::{
    probes::Probed,
    ranks::{Evidence, Family},
};
use crate::{
    binary::{Libraries, LibraryId},
    catalog::{Catalog, Pattern},
    target::{LiveEnvironment, Mapping, Target},
};

/// The kernel has no cheap event for a loaded library or a set variable, so they are polled:
/// often just after a change, when more tend to follow, and less and less after that.
const FASTEST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(200);
/// Catches what leaves the size of the code as it was, such as a library that is loaded anew.
const FULL_LOOK_INTERVAL: Duration = Duration::from_secs(10);
const MAX_REMEMBERED_FILES: usize = 4096;

/// From the recorder. Processes go by their ids.
pub enum Notice {
    /// The handle is missing if the process was gone too soon.
    Appeared {
        id: u32,
        parent: Option<u32>,
        target: Option<Arc<Target>>,
    },
    Execed(u32),
    Active(u32, Activity),
    Exited(u32),
}

/// To the recorder.
pub enum Finding {
    Identity {
        id: u32,
        name: String,
        identity: Identity,
    },
    Status(CollectorStatus),
    /// `/proc` shows that it has exited.
    Gone(u32),
}

struct Tracked {
    target: Arc<Target>,
    parent: Option<u32>,
    name: String,
    evidence: Evidence,
    environment: LiveEnvironment,
    probed: Probed,
    /// As last sent.
    identity: Option<(String, Identity)>,
    code_size: Option<u64>,
    needs_probing: bool,
    changed: Instant,
    looked_fully: Instant,
    due: Instant,
}

pub struct Tracker {
    catalog: Arc<Catalog>,
    libraries: Arc<Libraries>,
    prober: Prober,
    findings: Sender<Finding>,
    processes: BTreeMap<u32, Tracked>,
    family: Family,
    family_changed: bool,
    environ_symbols: HashMap<LibraryId, Option<u64>>,
}

impl Tracker {
    pub fn new(
        catalog: Arc<Catalog>,
        libraries: Arc<Libraries>,
        prober: Prober,
        findings: Sender<Finding>,
    ) -> Self {
        let (processes, family, environ_symbols) = Default::default();
        Self {
            catalog,
            libraries,
            prober,
            findings,
            processes,
            family,
            family_changed: false,
            environ_symbols,
        }
    }

    /// Works until the recorder hangs up, and calls `attached` once the first processes are probed.
    pub fn run(mut self, notices: &Receiver<Notice>, attached: impl FnOnce()) {
        let mut attached = Some(attached);
        loop {
            // All notices first, so that no work is spent on a process that is already gone.
            notices.try_iter().for_each(|notice| self.note(notice));
            self.look(attached.is_none());
            if let Some(attached) = attached.take() {
                attached();
            }
            let due = self.processes.values().map(|process| process.due).min();
            match notices.recv_timeout(
                due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now())),
            ) {
                Ok(notice) => self.note(notice),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn note(&mut self, notice: Notice) {
        self.family_changed = true;
        match notice {
            Notice::Appeared { id, parent, target } => {
                self.family.add(id, parent);
                self.processes.extend(target.map(|target| (id, Tracked::new(target, parent))));
            }
            Notice::Execed(id) => {
                let Some(process) = self.processes.get_mut(&id) else { return };
                (process.environment, process.code_size) = Default::default();
                (process.changed, process.due) = (Instant::now(), Instant::now());
            }
            Notice::Active(id, activity) => {
                let Some(process) = self.processes.get_mut(&id) else { return };
                (process.evidence.activity, process.due) = (activity, Instant::now());
                self.family.update(id, process.evidence.clone());
            }
            Notice::Exited(id) => {
                let process = self.processes.remove(&id);
                self.family.exited(
                    id,
                    process.as_ref().is_some_and(|process| process.part() == Part::Rank),
                );
                if let Some(process) = process {
                    self.prober.release(process.target.pid, process.probed);
                }
            }
        }
    }

    /// `late` is false for the processes that were there when tracing began.
    fn look(&mut self, late: bool) {
        let now = Instant::now();
        // Those due soon are taken along, so that many processes share one wake-up.
        let is_due = |process: &Tracked| process.due <= now + process.interval(now) / 2;
        let due: Vec<u32> = self
            .processes
            .iter()
            .filter(|(_, process)| is_due(process))
            .map(|(&id, _)| id)
            .collect();
        due.into_iter().for_each(|id| self.inspect(id, now));

        if std::mem::take(&mut self.family_changed) {
            for (id, identity) in self.family.identities() {
                let Some(process) = self.processes.get_mut(&id) else { continue };
                let described = Some((process.name.clone(), identity.clone()));
                if process.identity != described {
                    (process.identity, process.needs_probing) = (described, true);
                    let _ = self.findings.send(Finding::Identity {
                        id,
                        name: process.name.clone(),
                        identity,
                    });
                }
            }
        }
        for (&id, process) in self.processes.iter_mut().filter(|(_, process)| process.needs_probing)
        {
            process.needs_probing = false;
            // A child that runs a program of its own may be a job in its own right.
            let is_worker = process.part() == Part::Worker && process.evidence.is_forked
                || process.evidence.says_worker;
            for status in self.prober.update(id, &process.target, is_worker, &mut process.probed) {
                let _ = self.findings.send(Finding::Status(CollectorStatus { late, ..status }));
            }
        }
    }

    fn inspect(&mut self, id: u32, now: Instant) {
        let parent =
            self.processes.get(&id).and_then(|process| self.processes.get(&process.parent?));
        let parents_code = parent.map(|parent| parent.target.code());
        let Some(process) = self.processes.get_mut(&id) else { return };
        let Some(code_size) = process.target.code_size() else {
            process.due = now + SLOWEST_POLL;
            return drop(self.findings.send(Finding::Gone(id)));
        };
        let mut evidence = process.evidence.clone();

        let code_changed = process.code_size.replace(code_size) != Some(code_size);
        if code_changed || now - process.looked_fully >= FULL_LOOK_INTERVAL {
            let code = process.target.refresh_code();
            if self.environ_symbols.len() >= MAX_REMEMBERED_FILES {
                self.environ_symbols.clear();
            }
            process.environment.locate(
                &process.target,
                &code,
                &self.libraries,
                &mut self.environ_symbols,
            );
            let mut frameworks =
                self.catalog.groups.iter().filter(|group| group.collector.is_some());
            evidence.has_framework = frameworks.any(|group| {
                code.iter()
                    .any(|mapping| Pattern::any(&group.libraries, mapping.file_name().as_bytes()))
            });
            // Addresses are random, so only a fork has its parent's.
            let last = |code: &[Mapping]| code.last().map(|mapping| mapping.addresses.clone());
            evidence.is_forked = parents_code.is_some_and(|parents| last(&parents) == last(&code));
            (process.looked_fully, process.needs_probing) = (now, true);
        }
        if let Some(environment) =
            process.environment.poll(&process.target, &self.catalog.launchers)
        {
            evidence.claims = self.catalog.launchers.claims(&environment);
        }
        if let Some(title) = process.target.title() {
            evidence.is_spawned |= title.is_spawned;
            evidence.says_worker =
                Pattern::any(&self.catalog.worker_processes, title.thread_name.as_bytes());
            self.family_changed |= std::mem::replace(&mut process.name, title.name) != process.name;
        }

        if code_changed {
            process.changed = now;
        }
        process.due = now + process.interval(now);
        if evidence != process.evidence {
            process.evidence = evidence.clone();
            self.family.update(id, evidence);
            self.family_changed = true;
        }
    }
}

impl Tracked {
    fn new(target: Arc<Target>, parent: Option<u32>) -> Self {
        let now = Instant::now();
        Self {
            target,
            parent,
            name: String::new(),
            evidence: Evidence::default(),
            environment: LiveEnvironment::default(),
            probed: Probed::default(),
            identity: None,
            code_size: None,
            needs_probing: true,
            changed: now,
            looked_fully: now,
            due: now,
        }
    }

    fn part(&self) -> Part {
        self.identity.as_ref().map_or(Part::Other, |(_, identity)| identity.part)
    }

    fn interval(&self, now: Instant) -> Duration {
        ((now - self.changed) / 2).clamp(FASTEST_POLL, SLOWEST_POLL)
    }
}
