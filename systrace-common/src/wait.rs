//! Why a thread leaves its CPU, as far as its registers and its memory tell.

use bytemuck::{Pod, Zeroable};

use crate::{event::Header, python::Memory};

/// System calls with higher numbers are not looked at.
pub const MAX_SYSCALLS: u32 = 512;
/// No further part of a path is begun past this many bytes.
pub const MAX_PATH: usize = 511;
/// The longest part of a path, with its NUL.
pub const MAX_NAME: usize = 257;

const FUTEX_COMMAND: u64 = 0x7f;
const FUTEX_WAIT: u64 = 0;
const FUTEX_WAKE: u64 = 1;
const FUTEX_WAKE_OP: u64 = 5;
const FUTEX_LOCK_PI: u64 = 6;
const FUTEX_UNLOCK_PI: u64 = 7;
const FUTEX_WAIT_BITSET: u64 = 9;
const FUTEX_LOCK_PI2: u64 = 13;
const FUTEX_WAITERS: u32 = 1 << 31;
const PID_LIMIT: u32 = 1 << 22;

/// What a system call is about.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Subject(u32);

impl Subject {
    /// Nothing of interest.
    pub const NONE: Self = Self(0);
    /// It is `futex`.
    pub const FUTEX: Self = Self(1);
    /// Its first argument is a descriptor.
    pub const DESCRIPTOR: Self = Self(2);
    /// Its first argument is a path.
    pub const PATH: Self = Self(3);
    /// Its second argument is a path.
    pub const PATH_AT: Self = Self(4);
    /// Files that its arguments do not name.
    pub const FILES: Self = Self(5);
    /// It is `close`, which has let go of its descriptor by the time that it blocks.
    pub const CLOSE: Self = Self(6);
}

/// A thread's system call.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Syscall {
    /// The first three arguments.
    pub arguments: [u64; 3],
    /// Negative if the thread is in none.
    pub number: i64,
}

/// What a [`Stall`] is.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Cause(u32);

impl Cause {
    /// It blocks for the GIL. The address is the GIL's count of switches.
    pub const GIL: Self = Self(0);
    /// It blocks for a mutex.
    pub const MUTEX: Self = Self(1);
    /// It blocks for a reader-writer lock.
    pub const RWLOCK: Self = Self(2);
    /// It blocks on a semaphore, as Python's locks do.
    pub const SEMAPHORE: Self = Self(3);
    /// It blocks in a page fault.
    pub const FAULT: Self = Self(4);
    /// A fault at the address is over, and has read its page in.
    pub const MAJOR_FAULT: Self = Self(5);
    /// It starts to reclaim memory.
    pub const RECLAIM: Self = Self(6);
    /// It starts to compact memory.
    pub const COMPACTION: Self = Self(7);
    /// It has finished reclaiming or compacting.
    pub const HOUSEKEEPING_END: Self = Self(8);
}

/// A thread is held up.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Stall {
    /// Names the thread.
    pub header: Header,
    /// The address of the lock or the page.
    pub address: u64,
    /// What holds it up.
    pub cause: Cause,
    /// The thread that a lock names as its owner, in the process's own numbering, or zero.
    pub owner: u32,
}

/// The thread that another waits for. The event's stack is the holder's.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Holder {
    /// Names the thread that waits.
    pub header: Header,
    /// The holder's process.
    pub pid: u32,
    /// The holder.
    pub tid: u32,
}

/// A system call on a file.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FileCall {
    /// Names the thread.
    pub header: Header,
    /// The call and its arguments.
    pub syscall: Syscall,
    /// The reads and writes that the thread has finished, which tell this one from the next. Zero
    /// if the kernel does not count them.
    pub finished: u64,
    /// How much of `path` is filled.
    pub length: u32,
    /// 1 if a descriptor's path reaches the root.
    pub is_whole: u32,
    /// A path as it was passed, or the parts of a descriptor's from the last on. Each ends in NUL.
    pub path: [u8; MAX_PATH + MAX_NAME],
}

/// The return of a system call that may have been a [`FileCall`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FileReturn {
    /// Names the thread.
    pub header: Header,
    /// Negative for an error.
    pub value: i64,
}

impl Syscall {
    /// For a `futex` call that waits for one of glibc's locks, its kind and [`Stall::owner`].
    ///
    /// Each kind expects its own values in the futex. Condition variables fit none, so threads
    /// that are parked on those cost nothing more.
    #[inline(always)]
    pub fn lock(&self, memory: &impl Memory) -> Option<(Cause, u32)> {
        let [address, operation, expected] = self.arguments;
        let next = || memory.word(address.wrapping_add(8)) as u32;
        match (operation & FUTEX_COMMAND, expected as u32) {
            (FUTEX_LOCK_PI | FUTEX_LOCK_PI2, _) => Some((Cause::MUTEX, next())),
            (FUTEX_WAIT, 2) => Some((Cause::MUTEX, next())),
            (FUTEX_WAIT_BITSET, 2) => {
                let owner = next();
                Some((if owner == 0 { Cause::RWLOCK } else { Cause::MUTEX }, owner))
            }
            (FUTEX_WAIT_BITSET, 3) => Some((Cause::RWLOCK, 0)),
            // A semaphore has its count of waiters there, and then whether it is shared.
            (FUTEX_WAIT_BITSET, 0) if address % 8 == 0 => {
                let waiters = memory.word(address) >> 32;
                ((1..1 << 16).contains(&waiters) && next() & !128 == 0)
                    .then_some((Cause::SEMAPHORE, 0))
            }
            // A robust mutex holds its owner.
            (FUTEX_WAIT | FUTEX_WAIT_BITSET, value) => {
                let owner = value ^ FUTEX_WAITERS;
                (2..PID_LIMIT).contains(&owner).then_some((Cause::MUTEX, owner))
            }
            _ => None,
        }
    }

    /// For a `futex` call, whether it wakes others.
    #[inline(always)]
    pub fn wakes(&self) -> bool {
        matches!(self.arguments[1] & FUTEX_COMMAND, FUTEX_WAKE | FUTEX_WAKE_OP | FUTEX_UNLOCK_PI)
    }
}
