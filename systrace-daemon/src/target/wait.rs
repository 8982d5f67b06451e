//! What a blocked thread waits for, from its system call and its process's descriptors.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use procfs::process::{FDPermissions, FDTarget, Process, StatFlags, all_processes};
use rustix::fs::getxattr;
use systrace_common::{python::Memory as _, wait::Syscall};
use systrace_recording::{Value, arg, incident};

use super::{Target, mount_of};
use crate::binary::until_nul;

/// How long the host's processes are searched for the other end of a pipe.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(300);
const FUTEX_PRIVATE_FLAG: u64 = 128;
const MAX_PATH_BYTES: usize = 4096;

const READS: &[i64] = &[
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_pread64,
    libc::SYS_preadv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_flock,
    libc::SYS_fcntl,
    libc::SYS_getdents64,
    libc::SYS_fstat,
];
const WRITES: &[i64] = &[
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_pwrite64,
    libc::SYS_pwritev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
];
/// Their second argument is a path.
const ON_PATHS: &[i64] = &[
    libc::SYS_openat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_faccessat,
    libc::SYS_mkdirat,
    libc::SYS_unlinkat,
    libc::SYS_renameat2,
];
#[cfg(target_arch = "x86_64")]
const POLLS: &[i64] = &[libc::SYS_poll, libc::SYS_ppoll];
#[cfg(target_arch = "aarch64")]
const POLLS: &[i64] = &[libc::SYS_ppoll];
/// Their first argument is a path.
#[cfg(target_arch = "x86_64")]
const OLD_ON_PATHS: &[i64] = &[
    libc::SYS_stat,
    libc::SYS_lstat,
    libc::SYS_access,
    libc::SYS_mkdir,
    libc::SYS_unlink,
    libc::SYS_rename,
];
#[cfg(target_arch = "aarch64")]
const OLD_ON_PATHS: &[i64] = &[];

type Args = Vec<(&'static str, Value)>;

impl Target {
    /// It is a fork that runs its parent's program.
    pub fn is_fork(&self) -> bool {
        self.process.stat().is_ok_and(|it| it.flags & StatFlags::PF_FORKNOEXEC.bits() != 0)
    }

    /// The arguments for a [long wait](incident::LONG_WAIT). There are none if it is not understood.
    pub fn wait_of(&self, tid: u32) -> Args {
        let task = self.process.task_from_tid(tid.cast_signed());
        let state = task.and_then(|task| task.stat()).map_or('R', |stat| stat.state);
        let debugger = self.status_number("TracerPid:").filter(|&pid| pid != 0 && state == 't');
        if let Some(pid) = debugger {
            let debugger = Process::new(pid as i32).ok().into_iter().flat_map(|it| other(&it));
            return waits_for(incident::DEBUGGER).into_iter().chain(debugger).collect();
        }
        let in_call =
            self.call_of(tid).and_then(|(number, arguments)| self.subject(tid, number, arguments));
        in_call.or_else(|| (state == 'D').then(|| waits_for(incident::FILE))).unwrap_or_default()
    }

    /// The inode of the TCP socket that a thread waits on, if it does.
    pub fn awaited_socket(&self, tid: u32) -> Option<u64> {
        let (number, arguments) = self.call_of(tid)?;
        let (descriptor, _) = self.awaited_descriptor(number, arguments)?;
        let FDTarget::Socket(inode) = self.process.fd_from_fd(descriptor).ok()?.target else {
            return None;
        };
        self.is_tcp(descriptor).then_some(inode)
    }

    /// Asking this first spares the kernel a walk over all of a network's connections.
    fn is_tcp(&self, descriptor: i32) -> bool {
        let (path, mut name) = (format!("/proc/{}/fd/{descriptor}", self.pid), [0; 32]);
        getxattr(path, "system.sockprotoname", &mut name).is_ok() && name.starts_with(b"TCP")
    }

    /// The descriptor of a system call, and whether that writes.
    fn awaited_descriptor(&self, number: i64, [first, second, _]: [u64; 3]) -> Option<(i32, bool)> {
        match number {
            _ if READS.contains(&number) => Some((first as i32, false)),
            _ if WRITES.contains(&number) => Some((first as i32, true)),
            // Python polls a socket that has a timeout.
            _ if POLLS.contains(&number) && second == 1 => {
                let request = self.memory().word(first);
                Some((request as i32, (request >> 32) as i16 & libc::POLLOUT != 0))
            }
            _ => None,
        }
    }

    /// The number and the first three arguments of a thread's system call.
    fn call_of(&self, tid: u32) -> Option<(i64, [u64; 3])> {
        let line = self.read(&format!("task/{tid}/syscall"), 256).ok()?;
        let mut words = str::from_utf8(&line).ok()?.split_whitespace();
        let number = words.next()?.parse().ok()?;
        let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        Some((number, [argument()?, argument()?, argument()?]))
    }

    fn subject(&self, tid: u32, number: i64, arguments: [u64; 3]) -> Option<Args> {
        let [first, second, _] = arguments;
        match number {
            libc::SYS_futex => {
                let is_in_fork = second & FUTEX_PRIVATE_FLAG != 0 && self.is_fork();
                let mut args = if is_in_fork { waits_for(incident::FUTEX_IN_FORK) } else { vec![] };
                let owner = Syscall { arguments, number }.lock(&self.memory()).map(|it| it.1);
                // In a container it is another namespace's number.
                let owner = owner.filter(|&owner| owner != tid && self.has_thread(owner));
                args.extend(owner.map(|owner| (arg::HOLDER_TID, u64::from(owner).into())));
                Some(args)
            }
            _ if let Some((descriptor, writes)) = self.awaited_descriptor(number, arguments) => {
                self.descriptor(tid, descriptor, writes)
            }
            _ if ON_PATHS.contains(&number) => Some(self.file(&self.path_at(second)?)),
            _ if OLD_ON_PATHS.contains(&number) => Some(self.file(&self.path_at(first)?)),
            _ => None,
        }
    }

    fn descriptor(&self, tid: u32, descriptor: i32, writes: bool) -> Option<Args> {
        let mut args = match self.process.fd_from_fd(descriptor).ok()?.target {
            FDTarget::Pipe(inode) => {
                // Idle workers and helper threads read pipes all the time.
                let is_odd = writes || tid == self.pid && !self.is_fork();
                let end = is_odd.then(|| other_end(inode, writes, self.pid)).flatten();
                [waits_for(incident::PIPE), end.unwrap_or_default()].concat()
            }
            FDTarget::Socket(inode) => {
                let peer = self.is_tcp(descriptor).then(|| self.peer_of(inode)).flatten();
                let peer = peer.map(|it| (incident::ADDRESS, Value::from(&*it)));
                waits_for(incident::SOCKET).into_iter().chain(peer).collect()
            }
            FDTarget::Path(path) => self.file(&path),
            _ => return None,
        };
        args.push((incident::DESCRIPTOR, i64::from(descriptor).into()));
        args.extend(writes.then_some((incident::WRITES, true.into())));
        Some(args)
    }

    fn file(&self, path: &Path) -> Args {
        let mounts = self.mounts();
        let mount = mount_of(&mounts, path).map(|mount| {
            let source = mount.mount_source.as_deref().unwrap_or("nowhere");
            format!("{} ({} from {source})", mount.mount_point.display(), mount.fs_type)
        });
        let mut args = waits_for(incident::FILE);
        args.push((arg::PATH, Value::from(&*path.to_string_lossy())));
        args.extend(mount.map(|mount| (incident::MOUNT, Value::from(&*mount))));
        args
    }

    fn path_at(&self, address: u64) -> Option<PathBuf> {
        let mut bytes = [0; MAX_PATH_BYTES];
        self.memory().read(address, &mut bytes);
        Some(self.process.cwd().ok()?.join(&*String::from_utf8_lossy(until_nul(&bytes))))
    }

    pub fn peer_of(&self, inode: u64) -> Option<String> {
        let tables = [Process::tcp, Process::tcp6].into_iter().flat_map(|read| read(&self.process));
        Some(tables.flatten().find(|socket| socket.inode == inode)?.remote_address.to_string())
    }
}

fn waits_for(what: &str) -> Args {
    vec![(incident::WAITS_FOR, what.into())]
}

fn other(process: &Process) -> Args {
    let name = process.stat().ok().map(|stat| (incident::OTHER_NAME, Value::from(&*stat.comm)));
    [(incident::OTHER_PID, i64::from(process.pid).into())].into_iter().chain(name).collect()
}

/// A process that has the other end of a pipe open. The one with `pid` comes last.
fn other_end(inode: u64, writes: bool, pid: u32) -> Option<Args> {
    let (began, wanted) =
        (Instant::now(), if writes { FDPermissions::READ } else { FDPermissions::WRITE });
    let has_it = |process: &Process| {
        let descriptors = process.fd().into_iter().flatten().flatten();
        let mut descriptors = descriptors.take_while(|_| began.elapsed() < SEARCH_TIMEOUT);
        descriptors.any(|it| it.target == FDTarget::Pipe(inode) && it.mode().contains(wanted))
    };
    // It is most often an ancestor.
    let parent = |process: &Process| Process::new(process.stat().ok()?.ppid).ok();
    let own = || Process::new(pid.cast_signed()).ok();
    let ancestors = std::iter::successors(parent(&own()?), parent);
    let others =
        all_processes().into_iter().flatten().flatten().filter(|it| it.pid != pid.cast_signed());
    ancestors.chain(others).chain(own()).find(has_it).map(|it| other(&it))
}
