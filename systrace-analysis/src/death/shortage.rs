//! What a process had run out of when it failed, and who had that.

use bytesize::ByteSize;
use itertools::Itertools as _;
use systrace_recording::{
    Kind, RESIDENT_MEMORY, arg, incident,
    proto::{Process, Resource, ResourceUse, process::Part},
    words,
};

use super::{SIGABRT, SIGBUS, ending::Ending};
use crate::{
    FailureKind,
    explanation::Explanation,
    job_view::JobView,
    warning::{Takers, how_full, remedy, room, title},
};

/// A use that is read this soon after a failure is still the one that it met.
const SLACK_NS: u64 = 1_000_000_000;
/// Whoever has taken most in this time has used memory up.
const GROWTH_NS: u64 = 300_000_000_000;
const LISTED_HOLDERS: usize = 3;
/// Exceptions that a failed call into the system leads to.
const SYSTEM_ERRORS: [&str; 4] = ["OSError", "BlockingIOError", "RuntimeError", "MemoryError"];
/// Parts of the names of PyTorch's functions that put a tensor into shared memory.
const SHARING: [&str; 3] = ["_share_f", "_new_shared", "share_memory"];
/// The same of functions that write files.
const WRITING: [&str; 4] = ["save", "write", "dump", "_open_zipfile"];
const ENFILE: u64 = 23;
const EMFILE: u64 = 24;
const ENOSPC: u64 = 28;
const EDQUOT: u64 = 122;

/// For a process that the OOM killer chose.
pub fn of_memory(job: &JobView<'_>, ending: &Ending<'_>) -> Explanation {
    let memory = tightest(job, ending, Resource::Memory);
    let place = memory
        .as_ref()
        .map(|it| format!(", as {} was out of memory", it.scope))
        .unwrap_or_default();
    let advice = "give the job more memory, or keep less. `systrace memory` shows what it held";
    Explanation::new(
        FailureKind::OutOfMemory,
        format!("was killed by the OOM killer{place}"),
        advice,
    )
    .with(memory.map(|it| format!("at the last reading, {}", how_full(&it))))
    .with(holders(job, ending, |pool| pool == RESIDENT_MEMORY))
}

/// The OOM killer takes the largest process, which need not be the one that grew.
pub fn memory_taker<'a>(job: &JobView<'a>, ending: &Ending<'_>) -> Option<&'a Process> {
    ending.process.exit?.oom_killed.then_some(())?;
    let (node, last) = (job.home(ending.process.id).0, tightest(job, ending, Resource::Memory)?);
    let uses = node.resources.get(&(Resource::Memory, last.scope.clone()))?;
    let recent = uses
        .iter()
        .filter(|it| it.time_ns <= last.time_ns && it.time_ns + GROWTH_NS >= last.time_ns);
    let lead = Takers::of(recent).main_lead(&node.processes, last.limit / 10)?;
    job.ranks.iter().copied().find(
        |rank| matches!(job.home(rank.id), (its, id) if id == lead && std::ptr::eq(its, node)),
    )
}

/// Adds to `explanation` the shortage that was behind the ending, if there was one.
pub fn add_cause(job: &JobView<'_>, ending: &Ending<'_>, explanation: Explanation) -> Explanation {
    let is_of_system = ending.exception().is_some_and(|it| SYSTEM_ERRORS.contains(&it))
        || ending.signal().is_some_and(|it| [SIGABRT, SIGBUS].contains(&it));
    let on_device = ending.allocation.as_ref().filter(|it| {
        it.arg(arg::DEVICE).is_some() || it.text(arg::SPACE).is_some_and(|it| &**it == "device")
    });
    if ending.exception() == Some("OutOfMemoryError")
        || on_device.is_some() && (is_of_system || ending.exception().is_none())
    {
        let failed = on_device.and_then(|call| match call.kind {
            Kind::Instant { size } => {
                Some(format!("{} of {} failed just before", call.name, ByteSize(size?)))
            }
            _ => None,
        });
        let advice = "use a smaller batch or recompute activations, and see whether another process has that device".into();
        let what = format!("ran out of device memory, and {}", explanation.what);
        return Explanation { kind: FailureKind::DeviceOutOfMemory, what, advice, ..explanation }
            .with(failed)
            .with(tightest(job, ending, Resource::DeviceMemory).map(|it| how_full(&it)))
            .with(holders(job, ending, |pool| pool.starts_with("device")));
    }
    let resources = if is_of_system { exhausted(job, ending) } else { Vec::new() };
    if resources.is_empty() {
        return explanation;
    }
    let what = format!(
        "ran out of {}, and {}",
        resources.iter().map(|&it| title(it)).join(" or "),
        explanation.what
    );
    let advice = resources.iter().map(|&it| remedy(it)).join(". Or ");
    let levels =
        resources.iter().filter_map(|&it| tightest(job, ending, it)).map(|it| how_full(&it));
    Explanation { kind: FailureKind::Exhausted, what, advice, ..explanation }.with(levels)
}

/// There are two if it is not known which file system was full.
fn exhausted(job: &JobView<'_>, ending: &Ending<'_>) -> Vec<Resource> {
    let is_full = |resource: &Resource| {
        tightest(job, ending, *resource).is_some_and(|it| match resource {
            Resource::Disk | Resource::SharedMemory => room(&it) <= (it.limit / 20).min(16 << 20),
            // Unwinding gives a few back.
            _ => room(&it) <= (it.limit / 100).max(4),
        })
    };
    let counted = [Resource::Descriptors, Resource::Threads, Resource::Mappings];
    let note = ending.note.as_ref();
    let functions = note
        .iter()
        .flat_map(|it| it.lines.iter().flat_map(|it| it.iter()))
        .filter_map(|it| it.function.as_deref());
    let is_in =
        |parts: &[&str]| functions.clone().any(|it| parts.iter().any(|part| it.contains(part)));
    let is_sharing = is_in(&SHARING);
    // A file system that is always full has no part in an error that has nothing to do with files.
    let is_in_use = |resource: &Resource| match resource {
        Resource::Disk => is_in(&WRITING),
        _ => is_sharing || ending.signal() == Some(SIGBUS),
    };
    let (sized, errno) =
        ([Resource::SharedMemory, Resource::Disk], note.and_then(|it| it.number(incident::ERRNO)));
    let sharing = is_sharing.then_some(Resource::SharedMemory);
    Vec::from_iter(match errno {
        Some(EMFILE | ENFILE) => Some(Resource::Descriptors),
        Some(EDQUOT) => Some(Resource::Disk),
        Some(ENOSPC) => match sized.into_iter().find(is_full).or(sharing) {
            None => return sized.into(),
            found => found,
        },
        Some(_) => counted.into_iter().find(is_full),
        None => {
            counted.into_iter().chain(sized.into_iter().filter(is_in_use)).find(is_full).or(sharing)
        }
    })
}

/// The use of `resource` at the ending, under the limit that had the least left.
fn tightest(job: &JobView<'_>, ending: &Ending<'_>, resource: Resource) -> Option<ResourceUse> {
    let (process, node) = (ending.process, job.home(ending.process.id).0);
    let own_scope = format!("pid {}", process.pid);
    let is_its = |scope: &str| *scope == own_scope || !scope.starts_with("pid ");
    let scopes =
        node.resources.iter().filter(|((its, scope), _)| *its == resource && is_its(scope));
    let polled = scopes.filter_map(|(_, uses)| {
        let count = uses
            .partition_point(|it| job.source.shared_time(process, it.time_ns) <= ending.time_ns);
        let next = uses.get(count).filter(|it| {
            job.source.shared_time(process, it.time_ns) <= ending.time_ns.saturating_add(SLACK_NS)
        });
        uses[..count].last().into_iter().chain(next).max_by_key(|it| it.used)
    });
    let polled = polled.min_by_key(|it| room(it)).cloned();
    let [used, limit] = resource.keys().map(|key| ending.note.as_ref()?.number(&key));
    let noted = used.zip(limit).map(|(used, limit)| {
        let scope = polled.as_ref().map_or(own_scope.clone(), |it| it.scope.clone());
        ResourceUse { resource: resource.into(), scope, used, limit, ..ResourceUse::default() }
    });
    polled.into_iter().chain(noted).min_by_key(room)
}

/// Such as `rank 1's worker (pid 7) had 2.1 GiB, and rank 0 had 0.4 GiB`.
fn holders(
    job: &JobView<'_>,
    ending: &Ending<'_>,
    is_pool: impl Fn(&str) -> bool,
) -> Option<String> {
    let node = job.home(ending.process.id).0;
    let shared_time = |time_ns| job.source.shared_time(ending.process, time_ns);
    let held = node.levels.iter().filter(|((_, pool), _)| is_pool(pool)).filter_map(
        |((id, _), levels)| {
            // The OOM killer can take the holder first, and another process before that is gone.
            let was_there = |ns| shared_time(ns).saturating_add(SLACK_NS) >= ending.time_ns;
            let process = node.processes.get(id).filter(|it| it.exit_ns.is_none_or(was_there))?;
            Some((
                levels.iter().rfind(|it| shared_time(it.time_ns) <= ending.time_ns)?.bytes,
                process,
            ))
        },
    );
    let largest = held
        .filter(|(bytes, _)| *bytes > 0)
        .sorted_by_key(|(bytes, _)| std::cmp::Reverse(*bytes))
        .unique_by(|(_, it)| it.id);
    let sentence = |(bytes, process): (u64, &Process)| {
        let who = match (process.part(), words::ranks(process.rank_number())) {
            (Part::Rank, rank) if process.rank.is_some() => rank,
            (Part::Worker, rank) if process.rank.is_some() => {
                format!("a worker of {rank} (pid {})", process.pid)
            }
            _ => format!("{} (pid {})", process.name, process.pid),
        };
        format!("{who} with {}", ByteSize(bytes))
    };
    Some(largest.take(LISTED_HOLDERS).map(sentence).join(", "))
        .filter(|it| !it.is_empty())
        .map(|it| format!("the largest holders that were seen: {it}"))
}
