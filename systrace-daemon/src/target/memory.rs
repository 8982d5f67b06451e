//! How much memory a process holds for itself, and how much more it can get.

use std::{
    fs,
    path::{Path, PathBuf},
};

use procfs::{Current as _, Meminfo};

use systrace_recording::proto::Resource;

use super::{Target, Usage, status_field};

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

    /// What it shares with no other process. The kernel walks its page tables for this.
    pub fn private_bytes(&self) -> Option<u64> {
        let totals = self.read("smaps_rollup", 16 << 10).ok()?;
        Some(status_field(&totals, "Private_Dirty:")?.parse::<u64>().ok()? << 10)
    }

    /// The memory of the host, or of the cgroup above the process, that has the least left.
    pub fn memory_use(&self) -> Option<Usage> {
        let in_cgroups = VERSIONS.iter().flat_map(|&(controller, mount, limit, used)| {
            let above = self.cgroups_above(controller, mount).into_iter();
            above.filter_map(move |(scope, folder)| {
                let limit = read_number(&folder.join(limit))?;
                let statistics = fs::read_to_string(folder.join("memory.stat")).ok()?;
                let counted = statistics.lines().filter_map(|line| {
                    line.split_once(' ')
                        .filter(|(name, _)| used.contains(name))?
                        .1
                        .parse::<u64>()
                        .ok()
                });
                Some((scope, counted.sum(), limit))
            })
        });
        let host = Meminfo::current().ok().and_then(|host| {
            Some((
                "the host".into(),
                host.mem_total.checked_sub(host.mem_available?)?,
                host.mem_total,
            ))
        });
        Usage::tightest(Resource::Memory, in_cgroups.chain(host))
    }

    /// The name and the folder of its cgroup for a controller, and of each above that.
    pub(super) fn cgroups_above(&self, controller: &str, mount: &str) -> Vec<(String, PathBuf)> {
        let lines = self.cgroups();
        let path = cgroup_path(&lines, controller).filter(|path| !path.contains("/.."));
        let above = path.into_iter().flat_map(|path| Path::new(path).ancestors());
        let folder = |path: &Path| Path::new(mount).join(path.strip_prefix("/").unwrap_or(path));
        above.map(|path| (format!("cgroup {}", path.display()), folder(path))).collect()
    }
}

pub fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// `lines` are `ID:CONTROLLERS:PATH`, and the unified hierarchy's has no controllers.
pub fn cgroup_path<'a>(lines: &'a str, controller: &str) -> Option<&'a str> {
    lines.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|it| it == controller).then_some(path)
    })
}
