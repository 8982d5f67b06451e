//! What must hold of the host before anything is loaded.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use aya::util::KernelVersion;
use procfs::process::Process;

const CAP_SYS_PTRACE: u64 = 1 << 19;
const CAP_SYS_ADMIN: u64 = 1 << 21;

/// Returns the kernel's version if it is safe to trace on.
pub fn check_kernel() -> Result<KernelVersion> {
    let version = KernelVersion::current()
        .map_err(|error| anyhow!("cannot tell the kernel's version: {error}"))?;
    check_version(version).map(|()| version)
}

fn check_version(version: KernelVersion) -> Result<()> {
    let v = KernelVersion::new;
    ensure!(version >= v(5, 10, 0), "Linux {version} is too old: systrace needs 5.10 or later");
    if (v(5, 19, 0)..v(6, 1, 36)).contains(&version) || (v(6, 2, 0)..v(6, 3, 10)).contains(&version)
    {
        bail!(
            "on Linux {version}, reading a process's memory from eBPF can freeze the host. \
             Upgrade to 6.1.36, 6.3.10 or a later kernel"
        );
    }
    Ok(())
}

pub fn check_privileges() -> Result<()> {
    let myself =
        Process::myself().ok().filter(|myself| myself.pid().cast_unsigned() == std::process::id());
    let myself = myself.context(
        "/proc is not that of this pid namespace. Mount it with `mount -t proc proc /proc`",
    )?;
    let needed = CAP_SYS_ADMIN | CAP_SYS_PTRACE;
    ensure!(
        myself.status()?.capeff & needed == needed,
        "tracing needs root (CAP_SYS_ADMIN and CAP_SYS_PTRACE). Run this with sudo, or in a privileged container"
    );
    Ok(())
}

/// The number of possible CPUs, including those that are offline.
pub fn cpus() -> std::io::Result<usize> {
    aya::util::nr_cpus().map_err(|(_, error)| error)
}

/// The inode of the daemon's pid namespace, unless that is the host's.
pub fn pid_namespace() -> Option<u64> {
    /// `PROC_PID_INIT_INO`, which is the same on every kernel.
    const INITIAL: u64 = 0xefff_fffc;
    // A kernel without pid namespaces has no such file.
    let inode = std::os::unix::fs::MetadataExt::ino(&std::fs::metadata("/proc/self/ns/pid").ok()?);
    (inode != INITIAL).then_some(inode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_kernels_that_are_too_old_or_can_freeze() {
        let accepts =
            |(major, minor, patch)| check_version(KernelVersion::new(major, minor, patch)).is_ok();
        assert!(
            [(5, 10, 0), (5, 18, 19), (6, 1, 36), (6, 3, 10), (6, 4, 0), (7, 0, 0)]
                .into_iter()
                .all(accepts)
        );
        assert!(
            ![(4, 19, 90), (5, 19, 0), (6, 0, 7), (6, 1, 35), (6, 2, 16), (6, 3, 9)]
                .into_iter()
                .any(accepts)
        );
    }
}
