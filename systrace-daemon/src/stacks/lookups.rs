//! What an event needs looked up in `/proc` or in the job, which the recorder cannot wait for.
//!
//! A page fault's file is looked up a moment later. A mapping that is gone by then gives no file,
//! and one that has been replaced gives its successor's.

use std::{fs, ops::Range, sync::Arc};

use systrace_recording::{Value, arg, incident};

use super::{Cache, KernelRef, kernels::KernelNames, native::Process};
use crate::{
    clock,
    target::{Target, Usage, cgroup_path},
};

const MAX_PROCESSES: usize = 64;
/// The kernel takes milliseconds to list a network's sockets.
const SOCKETS_INTERVAL_NS: u64 = 10_000_000_000;

#[derive(Debug, PartialEq)]
pub enum Lookup {
    Kernel(KernelRef),
    /// The name and the cgroup of any process.
    Neighbour {
        pid: u32,
    },
    /// The file that a page fault read from.
    Page {
        address: u64,
        time_ns: u64,
    },
    /// What a blocked thread waits for.
    Wait {
        tid: u32,
    },
    /// The peer of the socket that a thread waits on, if it does.
    Peer {
        tid: u32,
    },
    /// How much the process has left of what a call can fail for want of.
    Resources,
}

/// A process's mappings, with their files.
struct Mappings {
    read_ns: u64,
    all: Vec<(Range<u64>, Option<Arc<str>>)>,
}

#[derive(Default)]
pub struct Lookups {
    kernels: KernelNames,
    /// By pid.
    mappings: Cache<u32, Mappings, MAX_PROCESSES>,
    sockets_read_ns: u64,
}

impl Lookups {
    /// Returns arguments for the event.
    pub fn look_up(&mut self, process: Process<'_>, lookup: Lookup) -> Vec<(Arc<str>, Value)> {
        let args = match lookup {
            Lookup::Kernel(kernel) => vec![self.kernels.look_up(process, kernel)],
            Lookup::Neighbour { pid } => neighbour(pid),
            Lookup::Wait { tid } => process.target.wait_of(tid),
            Lookup::Peer { tid } => Vec::from_iter(self.peer(process.target, tid)),
            Lookup::Resources => return resources(process.target),
            Lookup::Page { address, time_ns } => {
                let read = || Mappings { read_ns: clock::now_ns(), all: process.target.mappings() };
                let mappings = self.mappings.get_or_insert(process.target.pid, read);
                if mappings.read_ns < time_ns {
                    *mappings = read();
                }
                Vec::from_iter(mappings.page(address))
            }
        };
        args.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    fn peer(&mut self, target: &Target, tid: u32) -> Option<(&'static str, Value)> {
        (clock::now_ns() >= self.sockets_read_ns + SOCKETS_INTERVAL_NS).then_some(())?;
        let inode = target.awaited_socket(tid)?;
        self.sockets_read_ns = clock::now_ns();
        Some((incident::ADDRESS, Value::from(&*target.peer_of(inode)?)))
    }
}

impl Mappings {
    fn page(&self, address: u64) -> Option<(&'static str, Value)> {
        let all = &self.all;
        let index = all.partition_point(|(addresses, _)| addresses.end <= address);
        let (_, file) = all.get(index).filter(|(addresses, _)| addresses.contains(&address))?;
        Some(file.clone().map_or(("swap_in", true.into()), |path| (arg::PATH, path.into())))
    }
}

fn resources(target: &Target) -> Vec<(Arc<str>, Value)> {
    let all =
        [target.descriptors(), target.thread_use(), target.mapping_use(), target.shared_memory()];
    let args = |it: Usage| it.resource.keys().into_iter().zip([it.used, it.limit]);
    all.into_iter().flatten().flat_map(args).map(|(key, it)| (key.into(), it.into())).collect()
}

fn neighbour(pid: u32) -> Vec<(&'static str, Value)> {
    let read = |name| {
        let bytes = fs::read(format!("/proc/{pid}/{name}")).ok()?;
        Some(String::from_utf8_lossy(&bytes).trim_end_matches('\n').to_owned())
    };
    let (name, cgroups) = (read("comm"), read("cgroup"));
    let found = [
        (arg::NEIGHBOUR_PROCESS, name.as_deref()),
        (arg::NEIGHBOUR_CGROUP, cgroups.as_deref().and_then(cpu_cgroup)),
    ];
    found.into_iter().filter_map(|(name, text)| Some((name, text?.into()))).collect()
}

fn cpu_cgroup(lines: &str) -> Option<&str> {
    cgroup_path(lines, "cpu").or_else(|| cgroup_path(lines, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cgroup_is_the_one_that_shares_out_the_cpu() {
        assert_eq!(cpu_cgroup("3:cpuset:/a\n2:cpu,cpuacct:/b:c\n0::/d"), Some("/b:c"));
        assert_eq!([cpu_cgroup("0::/d"), cpu_cgroup("")], [Some("/d"), None]);
    }
}
