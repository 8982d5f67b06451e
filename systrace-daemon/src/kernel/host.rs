//! What must hold of the host before anything is loaded.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use aya::{
    maps::MapType,
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported, is_map_supported},
    util::KernelVersion,
};
use procfs::process::Process;

const CAP_SYS_PTRACE: u64 = 1 << 19;
const CAP_SYS_ADMIN: u64 = 1 << 21;

/// Returns the kernel's version if it is safe to trace on.
pub fn check_kernel() -> Result<KernelVersion> {
    let version = KernelVersion::current()
        .map_err(|error| anyhow!("cannot tell the kernel's version: {error}"))?;
    check_version(version).map(|()| version)
}

/// This fault cannot be tried out, so it goes by the number.
fn check_version(version: KernelVersion) -> Result<()> {
    let v = KernelVersion::new;
    if (v(5, 19, 0)..v(6, 1, 36)).contains(&version) || (v(6, 2, 0)..v(6, 3, 10)).contains(&version)
    {
        bail!(
            "on Linux {version}, reading a process's memory from eBPF can freeze the host. \
             Upgrade to 6.1.36, 6.3.10 or a later kernel"
        );
    }
    Ok(())
}

/// Tries what eBPF got last of all that the programs need. The kernel's number does not tell, as
/// distributions backport those. A trial that cannot be made is left for loading to explain.
pub fn check_features() -> Result<()> {
    let has_helper = |helper| is_helper_supported(ProgramType::KProbe, helper).ok();
    let trials = [
        ("ring buffers", is_map_supported(MapType::RingBuf).ok()),
        ("bpf_ktime_get_boot_ns", has_helper(BpfHelper::BPF_FUNC_ktime_get_boot_ns)),
        ("bpf_probe_read_user", has_helper(BpfHelper::BPF_FUNC_probe_read_user)),
    ];
    let missing = trials.iter().filter(|(_, is_there)| *is_there == Some(false));
    let missing = Vec::from_iter(missing.map(|(feature, _)| *feature)).join(", ");
    ensure!(
        missing.is_empty(),
        "this kernel's eBPF has no {missing}. Use Linux 5.10 or later, or a kernel with those backported"
    );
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
    fn refuses_by_their_numbers_only_kernels_that_can_freeze() {
        let accepts =
            |(major, minor, patch)| check_version(KernelVersion::new(major, minor, patch)).is_ok();
        assert!(
            [(4, 18, 0), (5, 18, 19), (6, 1, 36), (6, 3, 10), (6, 4, 0), (7, 0, 0)]
                .into_iter()
                .all(accepts)
        );
        assert!(
            ![(5, 19, 0), (6, 0, 7), (6, 1, 35), (6, 2, 16), (6, 3, 9)].into_iter().any(accepts)
        );
    }
}
