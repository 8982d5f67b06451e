//! The `resources` collector: how much is in use of what a job can run out of, and who takes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use systrace_recording::{
    PRIVATE_MEMORY,
    ledger::total,
    proto::{Affinity, Level, Resource, ResourceUse},
};

use super::{
    CollectorSettings, CollectorThread, ThreadContext,
    thread::{Processes, paced},
};
use crate::{
    clock,
    messages::RecorderMessage,
    target::{Target, Usage},
};

pub const NAME: &str = "resources";

/// A use is recorded again once it has changed by this fraction of what is left.
const RESOLUTION: u64 = 1024;
const INTERVAL_WHILE_BRIEF: Duration = Duration::from_secs(4);
const MAX_MOUNTS: usize = 16;
/// Private memory grows only by page faults, and is read again after this many.
const MIN_FAULTS: u64 = 256;
/// When more processes than this are young, most will be gone soon, and their memory is not walked.
const MAX_YOUNG: usize = 16;
const YOUTH_NS: u64 = 10_000_000_000;

/// The uses that have been recorded, by resource and scope.
#[derive(Default)]
pub struct Recorded(BTreeMap<(Resource, String), (u64, BTreeMap<u32, u64>)>);

impl Recorded {
    /// Returns a record if `usage` has changed. `holdings` is what each process under its limit has.
    pub fn update(
        &mut self,
        usage: Usage,
        holdings: BTreeMap<u32, u64>,
    ) -> Option<RecorderMessage> {
        let (key, least) = ((usage.resource, usage.scope.clone()), usage.room() / RESOLUTION);
        let before = self.0.get(&key);
        before.is_none_or(|(used, _)| used.abs_diff(usage.used) > least).then_some(())?;
        let change =
            |(id, now): (&u32, &u64)| Some((*id, now.checked_signed_diff(*before?.1.get(id)?)?));
        let taken = holdings.iter().filter_map(change).filter(|(_, amount)| *amount != 0).collect();
        let process = *holdings.keys().next()?;
        let Usage { resource, scope, used, limit } = usage;
        self.0.insert(key, (used, holdings));
        let (time_ns, resource) = (clock::now_ns(), resource.into());
        Some(RecorderMessage::Resource(ResourceUse {
            process,
            time_ns,
            resource,
            scope,
            used,
            limit,
            taken,
        }))
    }

    /// Takes each process's uses, with how much of each it holds itself.
    fn update_all(&mut self, all: Vec<(u32, Option<Usage>, Option<u64>)>) -> Vec<RecorderMessage> {
        let mut scopes = BTreeMap::<_, (Usage, BTreeMap<_, _>)>::new();
        for (id, usage, held) in all {
            let Some(usage) = usage else { continue };
            let key = (usage.resource, usage.scope.clone());
            scopes.entry(key).or_insert((usage, BTreeMap::new())).1.insert(id, held.unwrap_or(0));
        }
        self.0.retain(|key, _| scopes.contains_key(key));
        scopes.into_values().filter_map(|(usage, holdings)| self.update(usage, holdings)).collect()
    }
}

pub fn start(_: &CollectorSettings, context: ThreadContext) -> Result<CollectorThread> {
    let polls = [paced(counts()), paced(file_systems()), paced(address_spaces()), paced(cpus())];
    let polls = polls.map(|poll| context.slower_while_brief(poll, INTERVAL_WHILE_BRIEF));
    Ok(context.poll(NAME, polls.into())?)
}

/// What is quick to read.
fn counts() -> impl FnMut(&Processes) -> Vec<RecorderMessage> {
    let mut recorded = Recorded::default();
    move |processes| {
        let (mut all, mut memory_of_cgroups) = (Vec::new(), BTreeMap::new());
        for (id, target) in processes {
            let memory =
                memory_of_cgroups.entry(target.cgroups()).or_insert_with(|| target.memory_use());
            let descriptors = target.descriptors();
            let open = descriptors.as_ref().map(|it| it.used);
            all.extend([
                (*id, memory.clone(), target.anonymous_bytes()),
                (*id, descriptors, open),
                (*id, target.thread_use(), target.thread_count()),
            ]);
        }
        recorded.update_all(all)
    }
}

/// Which CPUs each process may use, and what it makes the kernel do on them.
fn cpus() -> impl FnMut(&Processes) -> Vec<RecorderMessage> {
    let mut known = BTreeMap::<u32, (Vec<u32>, [u64; 2])>::new();
    move |processes| {
        let (mut before, mut messages, mut amounts) = (mem::take(&mut known), vec![], vec![]);
        for (id, target) in processes {
            let Some((cpus, work)) = target.allowed_cpus().zip(target.kernel_work()) else {
                continue;
            };
            let before = before.remove(id);
            if before.as_ref().is_none_or(|(then, _)| *then != cpus) {
                let host_cpus = aya::util::online_cpus().map_or(0, |all| all.len() as u32);
                let affinity = Affinity { process: *id, cpus: cpus.clone(), host_cpus };
                messages.push(RecorderMessage::Affinity(affinity));
            }
            let then = before.map_or(work, |(_, then)| then);
            let names = [total::SOFT_FAULTS, total::SYSTEM_TIME].into_iter().enumerate();
            amounts.extend(names.map(|(it, name)| (*id, name, work[it].saturating_sub(then[it]))));
            known.insert(*id, (cpus, work));
        }
        messages.push(RecorderMessage::Totals { time_ns: clock::now_ns(), amounts });
        messages
    }
}

/// What a file system that does not answer can hold up.
fn file_systems() -> impl FnMut(&Processes) -> Vec<RecorderMessage> {
    const SEARCH_INTERVAL: Duration = Duration::from_secs(10);
    let (mut recorded, mut mounts) = (Recorded::default(), BTreeSet::<PathBuf>::new());
    let mut searched: Option<Instant> = None;
    move |processes| {
        if searched.is_none_or(|then| then.elapsed() >= SEARCH_INTERVAL) {
            let found = processes.iter().flat_map(|(_, target)| target.written_mounts());
            found.for_each(|mount| _ = mounts.len() < MAX_MOUNTS && mounts.insert(mount));
            searched = Some(Instant::now());
        }
        // The processes of a job have the same mounts, and the last is likelier a rank than a launcher.
        let latest = || processes.iter().rev().map(|(_, target)| target);
        let shared = latest().find_map(|target| target.shared_memory());
        let disk = |mount: &PathBuf| latest().find_map(|it| it.file_system(Resource::Disk, mount));
        let disks = Vec::from_iter(mounts.iter().map(disk));
        let mut all = Vec::new();
        for (id, target) in processes {
            let written = target.written_bytes();
            all.push((*id, shared.clone(), target.shared_bytes()));
            all.extend(disks.iter().map(|disk| (*id, disk.clone(), written)));
        }
        recorded.update_all(all)
    }
}

/// What takes the kernel a walk through a process's memory.
fn address_spaces() -> impl FnMut(&Processes) -> Vec<RecorderMessage> {
    // By process, its page faults at the last walk, and its mappings.
    let (mut recorded, mut walked) =
        (Recorded::default(), BTreeMap::<u32, (u64, Option<Usage>)>::new());
    move |processes| {
        let (mut before, mut levels) = (mem::take(&mut walked), Vec::new());
        let is_old = |target: &Target| target.start_ns + YOUTH_NS < clock::now_ns();
        let young = processes.iter().filter(|(_, target)| !is_old(target)).count();
        for (id, target) in processes.iter().filter(|(_, it)| young <= MAX_YOUNG || is_old(it)) {
            let faults = target.faults().map_or(0, |[minor, _]| minor);
            let known = before.remove(id).filter(|(then, _)| faults < then + MIN_FAULTS);
            let walk = || {
                levels.extend(private_memory(*id, target));
                (faults, target.mapping_use())
            };
            walked.insert(*id, known.unwrap_or_else(walk));
        }
        let mappings =
            walked.iter().map(|(&id, (_, it))| (id, it.clone(), it.as_ref().map(|it| it.used)));
        levels.into_iter().chain(recorded.update_all(mappings.collect())).collect()
    }
}

/// Only a fork's private memory can grow while its resident memory does not.
fn private_memory(process: u32, target: &Target) -> Option<RecorderMessage> {
    let bytes = target.is_fork().then(|| target.private_bytes())??;
    let (time_ns, room_bytes) = (clock::now_ns(), target.memory_use().map(|it| it.room()));
    let pool = PRIVATE_MEMORY.into();
    Some(RecorderMessage::Level(Level {
        process,
        time_ns,
        pool,
        bytes,
        room_bytes,
        tensors: false,
    }))
}
