//! How much a process uses of what it can run out of.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use procfs::process::{FDPermissions, FDTarget, Limit, LimitValue, MountInfo};
use rustix::fs::{OFlags, StatVfsMountFlags, fstatvfs};
use systrace_recording::{proto::Resource, words};

use super::{Target, memory::read_number, status_field, tick_ns};

const SHARED_MEMORY: &str = "/dev/shm";
const MAX_MAPS_BYTES: u64 = 64 << 20;
/// A process that leaks descriptors has its own files among the first.
const MAX_SCANNED_DESCRIPTORS: usize = 512;

/// The use of one resource under one limit.
#[derive(Clone, Debug)]
pub struct Usage {
    pub resource: Resource,
    /// What the limit is on.
    pub scope: String,
    pub used: u64,
    pub limit: u64,
}

impl Usage {
    pub fn room(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    /// Of some scopes, each with its use and limit, the one that has the least left.
    pub(super) fn tightest(
        resource: Resource,
        all: impl IntoIterator<Item = (String, u64, u64)>,
    ) -> Option<Self> {
        let all = all.into_iter().map(|(scope, used, limit)| Self { resource, scope, used, limit });
        all.min_by_key(Self::room)
    }
}

/// The innermost of `mounts` that has `path`.
pub fn mount_of<'a>(mounts: &'a [MountInfo], path: &Path) -> Option<&'a MountInfo> {
    let above = mounts.iter().filter(|mount| path.starts_with(&mount.mount_point));
    above.max_by_key(|mount| mount.mount_point.as_os_str().len())
}

fn soft(limit: Limit) -> Option<u64> {
    if let LimitValue::Value(value) = limit.soft_limit { Some(value) } else { None }
}

impl Target {
    pub fn descriptors(&self) -> Option<Usage> {
        let limit = soft(self.process.limits().ok()?.max_open_files)?;
        Usage::tightest(
            Resource::Descriptors,
            [self.own(self.process.fd_count().ok()? as u64, limit)],
        )
    }

    pub fn thread_count(&self) -> Option<u64> {
        self.status_number("Threads:")
    }

    /// The limit on a user's tasks also counts those of other processes, which are not added up.
    pub fn thread_use(&self) -> Option<Usage> {
        let versions = [("pids", "/sys/fs/cgroup/pids"), ("", "/sys/fs/cgroup")];
        let above = versions.into_iter().flat_map(|(name, mount)| self.cgroups_above(name, mount));
        let in_cgroups = above.filter_map(|(scope, folder)| {
            let limit = read_number(&folder.join("pids.max"))?;
            Some((scope, read_number(&folder.join("pids.current"))?, limit))
        });
        let limit = self.process.limits().ok().and_then(|it| soft(it.max_processes));
        let own = self.thread_count().zip(limit).map(|(used, limit)| self.own(used, limit));
        Usage::tightest(Resource::Threads, in_cgroups.chain(own))
    }

    pub fn allowed_cpus(&self) -> Option<Vec<u32>> {
        let status = self.read("status", 16 << 10).ok()?;
        words::parse_ranges(status_field(&status, "Cpus_allowed_list:")?)
    }

    /// Its minor page faults, and its nanoseconds in the kernel.
    pub fn kernel_work(&self) -> Option<[u64; 2]> {
        self.process.stat().ok().map(|stat| [stat.minflt, stat.stime * tick_ns()])
    }

    pub fn mapping_use(&self) -> Option<Usage> {
        let used = memchr::memchr_iter(b'\n', &self.read("maps", MAX_MAPS_BYTES).ok()?).count();
        let limit = procfs::sys::vm::max_map_count().ok()?;
        Usage::tightest(Resource::Mappings, [self.own(used as u64, limit)])
    }

    pub fn shared_memory(&self) -> Option<Usage> {
        let mounts = self.mounts();
        // Any other file system could keep the caller waiting.
        mount_of(&mounts, Path::new(SHARED_MEMORY)).filter(|it| it.fs_type == "tmpfs")?;
        self.file_system(Resource::SharedMemory, Path::new(SHARED_MEMORY))
    }

    /// The shared memory that it has mapped and touched.
    pub fn shared_bytes(&self) -> Option<u64> {
        Some(self.status_number("RssShmem:")? << 10)
    }

    pub fn written_bytes(&self) -> Option<u64> {
        Some(self.process.io().ok()?.write_bytes)
    }

    /// The mounts of its working folder and of the files that it has open for writing.
    pub fn written_mounts(&self) -> BTreeSet<PathBuf> {
        let descriptors = self.process.fd().into_iter().flatten().flatten();
        let written = descriptors.take(MAX_SCANNED_DESCRIPTORS).filter_map(|it| match &it.target {
            FDTarget::Path(path) if it.mode().contains(FDPermissions::WRITE) => Some(path.clone()),
            _ => None,
        });
        let (paths, mounts) = (written.chain(self.process.cwd()), self.mounts());
        let its = paths.filter_map(|path| mount_of(&mounts, &path));
        its.map(|it| it.mount_point.clone()).filter(|it| !it.starts_with("/dev")).collect()
    }

    /// This waits for as long as the file system does.
    pub fn file_system(&self, resource: Resource, mount: &Path) -> Option<Usage> {
        let path = Path::new("root").join(mount.strip_prefix("/").ok()?);
        let folder = self.process.open_relative_flags(path, OFlags::PATH | OFlags::CLOEXEC).ok()?;
        let space = fstatvfs(folder).ok()?;
        (space.f_blocks > 0 && !space.f_flag.contains(StatVfsMountFlags::RDONLY)).then_some(())?;
        let used = space.f_blocks.saturating_sub(space.f_bfree).saturating_mul(space.f_frsize);
        let limit = used.saturating_add(space.f_bavail.saturating_mul(space.f_frsize));
        Usage::tightest(resource, [(mount.display().to_string(), used, limit)])
    }

    pub fn mounts(&self) -> Vec<MountInfo> {
        self.process.mountinfo().map(|it| it.0).unwrap_or_default()
    }

    pub(super) fn status_number(&self, name: &str) -> Option<u64> {
        status_field(&self.read("status", 16 << 10).ok()?, name)?.parse().ok()
    }

    fn own(&self, used: u64, limit: u64) -> (String, u64, u64) {
        (format!("pid {}", self.pid), used, limit)
    }
}
