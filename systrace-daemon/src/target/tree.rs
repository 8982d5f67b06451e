//! The processes that are there when tracing begins.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result, ensure};
use procfs::process::{Process, StatFlags, all_processes};

use super::Target;

/// Opens a process that the user named, or says why it cannot be traced.
pub fn open_named(pid: u32) -> Result<Target> {
    let target = Target::open(pid).ok().with_context(|| {
        format!(
            "no process has pid {pid}. Find the job's launcher or a rank with `pgrep -af python`"
        )
    })?;
    let remedy = "Name the job's launcher or a rank";
    ensure!(pid != std::process::id(), "pid {pid} is this daemon. {remedy}");
    ensure!(target.is_alive(), "process {pid} has already exited. Name a running process");
    let is_kernel =
        target.process.stat().is_ok_and(|stat| stat.flags & StatFlags::PF_KTHREAD.bits() != 0);
    ensure!(!is_kernel, "pid {pid} is a kernel thread. {remedy}");
    let leader = target.process.status().map_or(pid, |status| status.tgid.cast_unsigned());
    ensure!(leader == pid, "{pid} is a thread of process {leader}. Use --pid {leader}");
    Ok(target)
}

/// Puts `roots` and all their descendants in the kernel's table, and returns them with their
/// parents' pids, parents first.
///
/// Once a process is in the table the kernel adds its new children, so its children are listed
/// after that, and none falls between.
pub fn follow(
    roots: Vec<Target>,
    mut add_to_table: impl FnMut(&Target, u32) -> Result<()>,
) -> Result<Vec<(Target, u32)>> {
    let mut followed = Vec::new();
    let mut seen = BTreeSet::new();
    let parent_of = |process: &Process| Some(process.stat().ok()?.ppid.cast_unsigned());
    let mut generation: Vec<_> =
        roots.into_iter().map(|root| (parent_of(&root.process).unwrap_or(0), root)).collect();
    while !generation.is_empty() {
        for (parent, target) in generation.drain(..).filter(|(_, target)| seen.insert(target.pid)) {
            add_to_table(&target, parent)?;
            followed.push((target, parent));
        }
        let parents: BTreeMap<u32, u32> = all_processes()?
            .flatten()
            .filter_map(|process| Some((process.pid.cast_unsigned(), parent_of(&process)?)))
            .collect();
        let is_new_child = |&(pid, parent): &(u32, u32)| {
            !seen.contains(&pid) && seen.contains(&parent) && pid != std::process::id()
        };
        let children = parents.into_iter().filter(is_new_child);
        generation
            .extend(children.filter_map(|(pid, parent)| Some((parent, Target::open(pid).ok()?))));
    }
    followed.sort_by_key(|(target, _)| (target.start_ns, target.pid));
    Ok(followed)
}
