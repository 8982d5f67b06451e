//! The system calls that the programs look at.

use anyhow::{Context as _, Result};
use aya::{Ebpf, maps::Array};
use systrace_common::wait::{Subject, Syscall};

/// The direction in which a file call moves data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Neither,
    In,
    Out,
}

#[derive(Debug)]
pub struct Known {
    number: libc::c_long,
    constant: &'static str,
    pub subject: Subject,
    pub flow: Flow,
}

macro_rules! known {
    ($($subject:ident $flow:ident: $($constant:ident)*;)*) => {&[$($(Known {
        number: libc::$constant,
        constant: stringify!($constant),
        subject: Subject::$subject,
        flow: Flow::$flow,
    },)*)*]};
}

const COMMON: &[Known] = known! {
    FUTEX Neither: SYS_futex;
    DESCRIPTOR In: SYS_read SYS_pread64 SYS_readv SYS_preadv SYS_preadv2 SYS_copy_file_range;
    DESCRIPTOR Out: SYS_write SYS_pwrite64 SYS_writev SYS_pwritev SYS_pwritev2;
    DESCRIPTOR Neither: SYS_fsync SYS_fdatasync SYS_syncfs SYS_fstat SYS_fstatfs SYS_getdents64
        SYS_ftruncate SYS_fallocate SYS_flock SYS_fcntl SYS_lseek SYS_readahead
        SYS_fchmod SYS_fchown SYS_fgetxattr;
    CLOSE Neither: SYS_close;
    PATH Neither: SYS_statfs SYS_truncate SYS_chdir SYS_getxattr SYS_lgetxattr;
    PATH_AT Neither: SYS_openat SYS_openat2 SYS_newfstatat SYS_statx SYS_faccessat SYS_faccessat2
        SYS_readlinkat SYS_mkdirat SYS_unlinkat SYS_renameat2 SYS_linkat SYS_fchmodat SYS_fchownat
        SYS_utimensat;
    FILES Neither: SYS_sync SYS_msync SYS_symlinkat;
};

#[cfg(target_arch = "x86_64")]
const OWN: &[Known] = known! {
    DESCRIPTOR Out: SYS_sendfile;
    DESCRIPTOR Neither: SYS_sync_file_range SYS_fadvise64;
    PATH Neither: SYS_open SYS_creat SYS_stat SYS_lstat SYS_access SYS_readlink SYS_mkdir SYS_rmdir
        SYS_unlink SYS_rename SYS_link SYS_chmod SYS_chown;
    PATH_AT Neither: SYS_renameat SYS_symlink;
};

/// The libc crate lacks these.
#[cfg(target_arch = "aarch64")]
const OWN: &[Known] = &[
    Known { number: 38, constant: "renameat", subject: Subject::PATH_AT, flow: Flow::Neither },
    Known { number: 71, constant: "sendfile", subject: Subject::DESCRIPTOR, flow: Flow::Out },
];

impl Known {
    pub fn of(syscall: &Syscall) -> Option<&'static Self> {
        COMMON.iter().chain(OWN).find(|known| known.number == syscall.number)
    }

    pub fn name(&self) -> &'static str {
        self.constant.trim_start_matches("SYS_")
    }

    /// The bytes that a read or write asks for. A vectored call has no such argument.
    pub fn bytes(&self, syscall: &Syscall) -> Option<u64> {
        let plain = [libc::SYS_read, libc::SYS_pread64, libc::SYS_write, libc::SYS_pwrite64];
        plain.contains(&self.number).then_some(syscall.arguments[2])
    }
}

pub(super) fn fill_table(ebpf: &mut Ebpf) -> Result<()> {
    let mut table: Array<_, u32> =
        ebpf.map_mut("SYSCALLS").context("a map is missing")?.try_into()?;
    let mut known = COMMON.iter().chain(OWN);
    Ok(known
        .try_for_each(|it| table.set(it.number as u32, bytemuck::cast::<_, u32>(it.subject), 0))?)
}
