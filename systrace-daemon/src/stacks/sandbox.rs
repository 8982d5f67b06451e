//! Taking all privilege from the symbol server.

use std::{env, fs, io};

use anyhow::{Context as _, Result};
use caps::CapSet;
use nix::{
    sys::{
        prctl,
        resource::{Resource, setrlimit},
        signal::Signal,
    },
    unistd::{Gid, Uid, geteuid, setgroups, setresgid, setresuid},
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

const MAX_HEAP_BYTES: u64 = 1 << 30;
const NOBODY: u32 = 65534;
/// Enough to read the descriptors that it is given. Nothing here opens a file or reaches a process.
const ALLOWED_SYSCALLS: &[libc::c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_alarm,
    libc::SYS_brk,
    libc::SYS_close,
    libc::SYS_exit_group,
    libc::SYS_fstat,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_madvise,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_newfstatat,
    libc::SYS_pread64,
    libc::SYS_recvmsg,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigreturn,
    libc::SYS_sendmsg,
    libc::SYS_setitimer,
    libc::SYS_statx,
];

/// Confines this process, which must have one thread. Returns a warning if it has to keep root's
/// user id, and fails if a seccomp filter cannot make up for that.
pub fn enter() -> Result<Option<String>> {
    close_inherited_descriptors()?;
    env::set_current_dir("/")?;
    setrlimit(Resource::RLIMIT_DATA, MAX_HEAP_BYTES, MAX_HEAP_BYTES)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;

    // This needs CAP_SETPCAP. With no_new_privs, the bounding set cannot give anything back anyway.
    let _ = caps::clear(None, CapSet::Bounding);
    let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
    let groups = setgroups(&[]).and(setresgid(gid, gid, gid));
    let refusal = setresuid(uid, uid, uid).and(groups).err();
    for set in [CapSet::Ambient, CapSet::Inheritable, CapSet::Effective, CapSet::Permitted] {
        caps::clear(None, set)?;
    }
    prctl::set_no_new_privs()?;
    // Other processes of the same user must not reach the job's files through this one.
    prctl::set_dumpable(false)?;
    // A change of user clears this signal, so it is set last.
    prctl::set_pdeathsig(Signal::SIGKILL)?;

    let is_root = geteuid().is_root();
    let filtered = filter_syscalls();
    let Some(refusal) = refusal else {
        return Ok(filtered
            .err()
            .map(|it| format!("the symbol server has no seccomp filter: {it}")));
    };
    let cause = format!(
        "the symbol server cannot become the user nobody ({refusal}). Give the daemon CAP_SETUID \
         and CAP_SETGID"
    );
    if is_root {
        filtered.context(cause.clone())?;
    }
    Ok(Some(format!("{cause}. It runs without capabilities all the same")))
}

/// What this process opened itself is closed on exec, so any other descriptor is inherited.
#[expect(unsafe_code, reason = "inherited descriptors have no owner that could close them")]
fn close_inherited_descriptors() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Ok(descriptor @ 3..) = entry?.file_name().to_string_lossy().parse() {
            // SAFETY: nothing in this process uses a descriptor that it has inherited.
            unsafe {
                if libc::fcntl(descriptor, libc::F_GETFD) == 0 {
                    libc::close(descriptor);
                }
            }
        }
    }
    Ok(())
}

fn filter_syscalls() -> Result<()> {
    let allowed = ALLOWED_SYSCALLS.iter().map(|&number| (number, Vec::new())).collect();
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let filter =
        SeccompFilter::new(allowed, refuse, SeccompAction::Allow, env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
