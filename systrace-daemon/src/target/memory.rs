//! How much memory a process holds for itself, and how much more it can get.

use std::{fs, path::Path};

use procfs::{Current as _, Meminfo};

use super::Target;

/// For each version of cgroups: the controller's name, its mount, the file of the limit, and the
/// statistics of what cannot be reclaimed.
const VERSIONS: [(&str, &str, &str, [&str; 2]); 2] = [
    ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", ["total_rss", "total_shmem"]),
    ("", "/sys/fs/cgroup", "memory.max", ["anon", "shmem"]),
];

impl Target {
    /// Resident memory without pages of files, which grow for as long as a mapped dataset is read.
    pub fn anonymous_bytes(&self) -> Option<u64> {
        let pages = self.process.statm().ok().filter(|pages| pages.resident > 0)?;
        Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
    }

    /// The least memory that the host, or any cgroup above the process, has left.
    pub fn room_bytes(&self) -> Option<u64> {
        let lines = self.cgroups();
        let in_cgroups = VERSIONS.iter().filter_map(|&(controller, mount, limit, used)| {
            let path = cgroup_path(&lines, controller).filter(|path| !path.contains("/.."))?;
            let folder = Path::new(mount).join(path.trim_start_matches('/'));
            let above = folder.ancestors().take_while(|folder| folder.starts_with(mount));
            above.filter_map(|folder| room_in(folder, limit, used)).min()
        });
        in_cgroups.chain(Meminfo::current().ok().and_then(|host| host.mem_available)).min()
    }
}

fn room_in(cgroup: &Path, limit: &str, used: [&str; 2]) -> Option<u64> {
    let limit: u64 = fs::read_to_string(cgroup.join(limit)).ok()?.trim().parse().ok()?;
    let statistics = fs::read_to_string(cgroup.join("memory.stat")).ok()?;
    let counted = statistics.lines().filter_map(|line| {
        line.split_once(' ').filter(|(name, _)| used.contains(name))?.1.parse().ok()
    });
    Some(counted.fold(limit, u64::saturating_sub))
}

/// `lines` are `ID:CONTROLLERS:PATH`, and the unified hierarchy's has no controllers.
pub fn cgroup_path<'a>(lines: &'a str, controller: &str) -> Option<&'a str> {
    lines.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|it| it == controller).then_some(path)
    })
}
