//! The `counters` window: the CPU's counters and the kernel's, for all threads of each process.

mod events;

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    fs::File,
    io::{self, Read as _},
    os::fd::{AsFd as _, OwnedFd},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use nix::sys::resource::{Resource, getrlimit};
use systrace_recording::{Event, Kind, ledger::total, proto::collector_status::State};

pub use self::events::Counter;
use self::events::{HARDWARE_DEFAULTS, SOFTWARE_DEFAULTS};
use super::{COUNTERS, CollectorSettings, CollectorThread, ThreadContext};
use crate::{
    clock,
    kernel::open_counter,
    messages::{RecorderMessage, status},
    target::Target,
};

/// The kernel runs a group as a whole.
type Group = Arc<[Counter]>;

const PERIOD: Duration = Duration::from_millis(5);
/// With very many threads, it rests this many times as long as it reads.
const SLEEP_PER_READ_TIME: u32 = 10;
const SLOW_PERIOD_NS: u64 = 100_000_000;
const MAX_THREADS: usize = 4096;

/// One group on one thread.
struct OpenGroup {
    group: Group,
    leader: File,
    _members: Vec<OwnedFd>,
    /// The times for which it was wanted and ran, and then its counts.
    last: Vec<u64>,
}

#[derive(Default)]
struct ProcessCounters {
    threads: BTreeMap<u32, Vec<OpenGroup>>,
    /// Since the window opened.
    sums: BTreeMap<&'static str, u64>,
    has_warned: bool,
}

pub fn start(settings: &CollectorSettings, context: ThreadContext) -> Result<CollectorThread> {
    let (pids, asked) = (settings.pids.clone(), &settings.counters);
    let usual: [Group; 2] = [SOFTWARE_DEFAULTS.into(), HARDWARE_DEFAULTS.into()];
    OpenGroup::open(&usual[0], 0).context("the kernel refuses perf events")?;
    let more = asked.iter().filter(|counter| !usual.iter().any(|group| group.contains(counter)));
    let all = usual.iter().cloned().chain(more.map(|&counter| [counter].into()));
    let (groups, refused): (Vec<_>, Vec<_>) = all.partition(|it| OpenGroup::open(it, 0).is_ok());
    let mut running =
        context.spawn(COUNTERS, move |context| count(&groups, pids.as_ref(), &context))?;
    let names = Vec::from_iter(refused.concat().iter().map(|counter| counter.name)).join(", ");
    running.limit = (!refused.is_empty())
        .then(|| format!("this host has no PMU for {names}, so only the other counters run"));
    Ok(running)
}

fn count(groups: &[Group], pids: Option<&BTreeSet<u32>>, context: &ThreadContext) {
    let mut processes: BTreeMap<u32, ProcessCounters> = BTreeMap::new();
    let (mut read_ns, mut listed_ns, mut is_open) = (clock::now_ns(), 0, true);
    // Counters may take a quarter of the daemon's descriptors.
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(limit, _)| limit as usize);
    let most_threads = MAX_THREADS.min(descriptors / 4 / groups.concat().len());
    while is_open {
        is_open = context.is_open();
        let (began, now_ns) = (Instant::now(), clock::now_ns());
        let amounts = processes.iter_mut().flat_map(|(&id, process)| {
            process.read().into_iter().map(move |(name, amount)| (id, name, amount))
        });
        let time_ns = std::mem::replace(&mut read_ns, now_ns).midpoint(now_ns);
        context.send(RecorderMessage::Totals { time_ns, amounts: amounts.collect() });

        if now_ns - listed_ns >= SLOW_PERIOD_NS || !is_open {
            listed_ns = now_ns;
            let readings = processes.iter().flat_map(|(&id, process)| process.readings(id, now_ns));
            context.send(RecorderMessage::Events(readings.collect()));
            let mut before = std::mem::take(&mut processes);
            let mut room = most_threads;
            for (id, target) in context.processes.all() {
                if is_open && pids.is_none_or(|pids| pids.contains(&target.pid)) {
                    let process =
                        processes.entry(id).or_insert(before.remove(&id).unwrap_or_default());
                    if let Err(error) = process.follow(&target, groups, &mut room)
                        && !std::mem::replace(&mut process.has_warned, true)
                    {
                        let outcome = (State::Broken, format!("{error:#}"));
                        let status = status(id, COUNTERS, "the counts of some threads", outcome);
                        context.send(RecorderMessage::Status(status));
                    }
                }
            }
        }
        if is_open {
            thread::sleep(PERIOD.max(SLEEP_PER_READ_TIME * began.elapsed()));
        }
    }
}

impl ProcessCounters {
    /// Counts as many of its threads as it can.
    fn follow(&mut self, target: &Target, groups: &[Group], room: &mut usize) -> Result<()> {
        let tids = target.tids();
        self.threads.retain(|tid, _| tids.contains(tid));
        for tid in tids {
            ensure!(*room > 0, "the job has too many. Name some processes with pid=");
            *room -= 1;
            let Entry::Vacant(entry) = self.threads.entry(tid) else { continue };
            match groups.iter().map(|group| OpenGroup::open(group, tid)).collect() {
                Ok(opened) => drop(entry.insert(opened)),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn read(&mut self) -> BTreeMap<&'static str, u64> {
        let mut amounts = BTreeMap::new();
        for (name, amount) in self.threads.values_mut().flatten().flat_map(OpenGroup::read) {
            *amounts.entry(name).or_default() += amount;
            *self.sums.entry(name).or_default() += amount;
        }
        amounts
    }

    fn readings(&self, id: u32, time_ns: u64) -> impl Iterator<Item = Event> {
        self.sums.iter().map(move |(&name, &sum)| {
            let unit = if name == total::CPU_TIME { "ns" } else { "count" }.into();
            Event::new(id, 0, time_ns, name.into(), Kind::Counter { value: sum as f64, unit })
        })
    }
}

impl OpenGroup {
    /// Thread 0 is the caller.
    fn open(group: &Group, tid: u32) -> io::Result<Self> {
        let leader = File::from(open_counter(group[0].kind, group[0].number, tid, None)?);
        let member = |it: &Counter| open_counter(it.kind, it.number, tid, Some(leader.as_fd()));
        let members = group[1..].iter().map(member).collect::<io::Result<_>>()?;
        let last = vec![0; 2 + group.len()];
        Ok(Self { group: group.clone(), leader, _members: members, last })
    }

    /// What has been added. If the group shared the PMU with others, that is scaled up.
    fn read(&mut self) -> Vec<(&'static str, u64)> {
        let mut words = vec![0_u64; 1 + self.last.len()];
        if self.leader.read_exact(bytemuck::cast_slice_mut(&mut words)).is_err() {
            return Vec::new();
        }
        let pairs = words[1..].iter().zip(&self.last);
        let added: Vec<_> = pairs.map(|(now, last)| now.saturating_sub(*last)).collect();
        let Some(scale) = (added[1] > 0).then(|| added[0] as f64 / added[1] as f64) else {
            return Vec::new();
        };
        self.last = words.split_off(1);
        let scaled = added[2..].iter().map(|&amount| (amount as f64 * scale).round() as u64);
        self.group.iter().map(|counter| counter.name).zip(scaled).collect()
    }
}
