//! Finding the processes that have loaded a framework, from `/proc` alone.
//!
//! With no job running, no eBPF is loaded, so the host pays for nothing but this.

use std::{
    collections::BTreeMap,
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use systrace_recording::proto::Rank;
use tokio::sync::mpsc;

use super::{
    labels::{self, Labels},
    proc_reader::ProcReader,
    rules::Rules,
};
use crate::{
    catalog::{Catalog, Pattern},
    clock,
    protocol::ProcessId,
    target::{LiveEnvironment, Mapping, Target},
};

const TICK: Duration = Duration::from_millis(400);
/// A process this young, or one that runs Python, is looked at on every tick.
const YOUNG_PROCESS_NS: u64 = 30_000_000_000;
/// Any other process is checked rarely, as it could still call exec, or be moved into a cgroup.
const TICKS_PER_IDLE_CHECK: u32 = 50;
const LISTING_INTERVAL: Duration = Duration::from_secs(60);
/// Trying more pids than this costs more than listing them all.
const MAX_NEW_PIDS: u32 = 200;

/// A process that has loaded a framework, and is below no other such.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub id: ProcessId,
    /// Its parent comes first.
    pub ancestors: Vec<u32>,
    /// A key that all ranks of a job share, and this one's rank. `None` if no launcher says.
    pub membership: Option<(String, Rank)>,
    /// A key that all workers of one pool share, such as those of a node of Ray.
    pub pool: Option<String>,
    pub labels: Labels,
}

impl Candidate {
    /// Whether it is of the same job as `roots`. Two jobs can have the same address, but no job has
    /// a rank twice.
    pub fn belongs_with(&self, roots: &[Self]) -> bool {
        let members = || roots.iter().filter_map(|root| root.membership.as_ref());
        let shares_a_job = self.membership.as_ref().is_some_and(|(job, rank)| {
            members().any(|(other, _)| other == job)
                && members().all(|(_, other)| {
                    (other.number, other.restarts) != (rank.number, rank.restarts)
                })
        });
        let is_related = |root: &Self| {
            root.ancestors.contains(&self.id.pid) || root.pool.is_some() && root.pool == self.pool
        };
        // A recording is its user's to read, so another's process never joins it.
        let is_same_user = roots.iter().all(|it| it.labels.get("uid") == self.labels.get("uid"));
        is_same_user && (shares_a_job || roots.iter().any(is_related))
    }
}

#[derive(Default)]
struct ProcessState {
    start_ns: u64,
    parent: u32,
    /// The size of its address space when its libraries were last listed.
    size: u64,
    has_python: bool,
    is_kernel_thread: bool,
    /// It is below a candidate, and so is followed with that.
    is_covered: bool,
    /// The last read of it was given up, so it is tried again at the next tick.
    is_unread: bool,
    candidate: Option<Candidate>,
}

pub struct Scan {
    /// All the candidates that there are now, the oldest first.
    pub candidates: Vec<Candidate>,
    /// Processes that are being traced, but that the rules no longer admit.
    pub excluded: Vec<ProcessId>,
}

/// What a process is judged by.
pub struct Criteria {
    pub catalog: Catalog,
    pub rules: Rules,
}

pub struct Scanner {
    criteria: Arc<Criteria>,
    reader: ProcReader,
    /// Processes that were admitted by earlier rules, and have yet to be checked against these.
    unchecked: Vec<ProcessId>,
    known: BTreeMap<u32, ProcessState>,
    last_pid: Option<u32>,
    listed: Instant,
    ticks: u32,
}

impl Scanner {
    /// Sends a scan at each tick, until the receiver is dropped.
    pub fn start(
        criteria: Criteria,
        reader: ProcReader,
        unchecked: Vec<ProcessId>,
    ) -> mpsc::Receiver<Scan> {
        let (criteria, known, listed) = (Arc::new(criteria), BTreeMap::new(), Instant::now());
        let mut scanner =
            Self { criteria, reader, unchecked, known, last_pid: None, listed, ticks: 0 };
        let (send, scans) = mpsc::channel(1);
        tokio::spawn(async move {
            loop {
                let (excluded, candidates) = (scanner.excluded().await, scanner.candidates().await);
                let Ok(()) = send.send(Scan { candidates, excluded }).await else { break };
                tokio::time::sleep(TICK).await;
            }
        });
        scans
    }

    async fn excluded(&mut self) -> Vec<ProcessId> {
        let mut excluded = Vec::new();
        for id in std::mem::take(&mut self.unchecked) {
            let criteria = self.criteria.clone();
            let is_excluded = move || {
                Target::open_exactly(id.pid, id.start_ns)
                    .is_some_and(|it| !criteria.rules.admit(&it))
            };
            match self.reader.read(id.pid, is_excluded).await {
                Some(is_excluded) => excluded.extend(is_excluded.then_some(id)),
                None => self.unchecked.push(id),
            }
        }
        excluded
    }

    async fn candidates(&mut self) -> Vec<Candidate> {
        self.ticks = self.ticks.wrapping_add(1);
        let young_ns = clock::now_ns().saturating_sub(YOUNG_PROCESS_NS);
        let is_due = |(pid, known): &(&u32, &ProcessState)| {
            let is_active = known.candidate.is_some()
                || known.is_unread
                || !known.is_covered && (known.has_python || known.start_ns > young_ns);
            !known.is_kernel_thread
                && (is_active || pid.wrapping_add(self.ticks).is_multiple_of(TICKS_PER_IDLE_CHECK))
        };
        let mut due: Vec<_> = self.known.iter().filter(is_due).map(|(&pid, _)| pid).collect();
        due.extend(self.new_pids());
        let mut found = Vec::new();
        for pid in due {
            match self.reader.read(pid, move || Target::stat(pid)).await {
                Some(Some(stat)) => found.push((pid, stat)),
                Some(None) => drop(self.known.remove(&pid)),
                None => self.known.entry(pid).or_default().is_unread = true,
            }
        }
        found.sort_by_key(|(pid, stat)| (stat.start_ns, *pid));
        for (pid, stat) in found {
            let before = self.known.remove(&pid).filter(|known| known.start_ns == stat.start_ns);
            let mut known = ProcessState {
                start_ns: stat.start_ns,
                parent: stat.parent,
                is_kernel_thread: stat.is_kernel_thread,
                is_unread: false,
                ..before.unwrap_or_default()
            };
            known.is_covered =
                self.ancestors(known.parent).any(|(_, above)| above.candidate.is_some());
            if !known.is_kernel_thread
                && !known.is_covered
                && known.candidate.is_none()
                && known.size != stat.size
            {
                let (criteria, id) =
                    (self.criteria.clone(), ProcessId { pid, start_ns: known.start_ns });
                let ancestors = self.ancestors(known.parent).map(|(pid, _)| pid).collect();
                let inspect = move || criteria.inspect(id, stat.parent, ancestors);
                match self.reader.read(pid, inspect).await {
                    Some(Some(Inspection { has_python, candidate })) => {
                        known = ProcessState { size: stat.size, has_python, candidate, ..known };
                    }
                    Some(None) => {}
                    None => known.is_unread = true,
                }
            }
            self.known.insert(pid, known);
        }
        let mut candidates: Vec<_> =
            self.known.values().filter_map(|it| it.candidate.clone()).collect();
        candidates.sort_by_key(|candidate| candidate.id.start_ns);
        candidates
    }

    fn new_pids(&mut self) -> Vec<u32> {
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let last: Option<u32> = load.split_whitespace().nth(4).and_then(|pid| pid.parse().ok());
        let fresh = std::mem::replace(&mut self.last_pid, last).zip(last);
        let fresh = fresh.filter(|&(before, last)| last.wrapping_sub(before) <= MAX_NEW_PIDS);
        if let Some((before, last)) = fresh.filter(|_| self.listed.elapsed() < LISTING_INTERVAL) {
            // The last pid of the previous tick may have been in mid-fork.
            return (before..=last)
                .filter(|pid| {
                    before < last && self.known.get(pid).is_none_or(|it| it.is_kernel_thread)
                })
                .collect();
        }
        self.listed = Instant::now();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let mut pids: Vec<u32> =
            entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
        pids.sort_unstable();
        self.known.retain(|pid, _| pids.binary_search(pid).is_ok());
        pids.retain(|pid| !self.known.contains_key(pid));
        pids
    }

    fn ancestors(&self, parent: u32) -> impl Iterator<Item = (u32, &ProcessState)> {
        let entry = |pid: u32| Some((pid, self.known.get(&pid)?));
        std::iter::successors(entry(parent), move |(_, known)| entry(known.parent))
            .take(self.known.len())
    }
}

struct Inspection {
    has_python: bool,
    candidate: Option<Candidate>,
}

impl Criteria {
    /// Returns `None` if the rules do not admit the process, and then reads no more than they need.
    fn inspect(&self, id: ProcessId, parent: u32, ancestors: Vec<u32>) -> Option<Inspection> {
        let target = Target::open_exactly(id.pid, id.start_ns).filter(|it| self.rules.admit(it))?;
        let code = target.refresh_code();
        let has_python = code.iter().any(|mapping| mapping.file_name().contains("python"));
        let is_worker = || {
            let names = &self.catalog.worker_processes;
            target.title().is_some_and(|title| Pattern::any(names, title.thread_name.as_bytes()))
        };
        if !self.catalog.has_framework(code.iter().map(Mapping::file_name)) || is_worker() {
            return Some(Inspection { has_python, candidate: None });
        }
        let launchers = &self.catalog.launchers;
        let environment = LiveEnvironment::default().poll(&target, launchers).unwrap_or_default();
        let mut labels = labels::of(&target);
        // Any process can claim a job's address, and must not get that job's labels by it.
        let tenant = ["uid", "namespace", "slurm_job"].map(|name| labels.get(name).cloned());
        if !labels.contains_key("slurm_job") {
            labels.extend(labels::slurm_job(&target, &ancestors).map(|id| ("slurm_job", id)));
        }
        let membership = launchers.claims(&environment).into_iter().next().map(|rank| {
            let scope = match &*rank.job {
                "" => format!("below {parent}"),
                job if job.contains("127.0.0.1") || job.contains("localhost") => {
                    target.network_namespace()
                }
                _ => String::new(),
            };
            (format!("{tenant:?} {} {scope}", rank.job), rank)
        });
        let pool =
            launchers.pool(&environment).map(|pool| format!("{tenant:?} {pool} below {parent}"));
        let candidate = Candidate { id, ancestors, membership, pool, labels };
        Some(Inspection { has_python, candidate: Some(candidate) })
    }
}
