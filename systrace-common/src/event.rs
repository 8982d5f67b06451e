//! Events in the ring buffer. Each starts with a [`Header`], whose kind tells what follows.

use bytemuck::{Pod, Zeroable};

use crate::{
    probe::MAX_VALUES,
    watch::{GENERATIONS, GenerationStats, Reference},
};

/// Bytes of text that a call can carry, including the terminating NUL.
pub const MAX_TEXT: usize = 256;

/// What happened.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Kind(u32);

impl Kind {
    /// A followed process forked this one: a [`Fork`].
    pub const FORK: Self = Self(1);
    /// The process replaced its image.
    pub const EXEC: Self = Self(2);
    /// A thread ended, and others remain.
    pub const THREAD_EXIT: Self = Self(3);
    /// The last thread ended: an [`Exit`].
    pub const PROCESS_EXIT: Self = Self(4);
    /// The thread left the CPU to wait: a [`SwitchOut`].
    pub const BLOCKED: Self = Self(5);
    /// The thread left the CPU while it could still run: a [`SwitchOut`].
    pub const PREEMPTED: Self = Self(6);
    /// The thread joined a run queue: a [`Wakeup`].
    pub const WOKEN: Self = Self(7);
    /// The thread got a CPU: a [`SwitchIn`].
    pub const SCHEDULED: Self = Self(8);
    /// The thread entered a probed function: a [`Call`] or a [`CallWithText`].
    pub const ENTER: Self = Self(9);
    /// The thread left a probed function: a [`Call`].
    pub const RETURN: Self = Self(10);
    /// A [`StackStart`](crate::stack::StackStart).
    pub const STACK_START: Self = Self(11);
    /// A [`StackPage`](crate::stack::StackPage).
    pub const STACK_PAGE: Self = Self(12);
    /// A [`PythonFrames`](crate::stack::PythonFrames).
    pub const PYTHON_FRAMES: Self = Self(13);
    /// The sampling timer found the thread on a CPU.
    pub const SAMPLE: Self = Self(14);
    /// The count of a watched code object rose: a [`CountChange`].
    pub const CODE_TAKEN: Self = Self(15);
    /// The count fell: a [`CountChange`].
    pub const CODE_DROPPED: Self = Self(16);
    /// The count jumped, so a write went unseen: a [`CountChange`] without a reference.
    pub const CODE_JUMPED: Self = Self(17);
    /// The count fell to zero, and the watch is over: a [`CountChange`] without a reference.
    pub const CODE_FREED: Self = Self(18);
    /// The garbage collector started: a [`Collection`].
    pub const GC_BEGIN: Self = Self(19);
    /// The garbage collector stopped: a [`Collection`].
    pub const GC_END: Self = Self(20);
    /// A thread started another. The header names the new one.
    pub const THREAD_START: Self = Self(21);
    /// A [`Stall`](crate::wait::Stall).
    pub const STALL: Self = Self(22);
    /// A [`Holder`](crate::wait::Holder).
    pub const HOLDER: Self = Self(23);
    /// The thread blocks in a [`FileCall`](crate::wait::FileCall).
    pub const FILE_STALL: Self = Self(24);
    /// The thread enters a [`FileCall`](crate::wait::FileCall).
    pub const FILE_CALL: Self = Self(25);
    /// A [`FileReturn`](crate::wait::FileReturn).
    pub const FILE_RETURN: Self = Self(26);
    /// The bridge's [`Activity`](crate::activity::Activity).
    pub const ACTIVITY: Self = Self(27);
    /// A [`Signal`](crate::incident::Signal).
    pub const SIGNAL: Self = Self(28);
    /// An [`Exception`](crate::incident::Exception).
    pub const EXCEPTION: Self = Self(29);
    /// A [`CodeCopy`](crate::incident::CodeCopy).
    pub const CODE_COPY: Self = Self(30);
    /// [`ScriptFrames`](crate::torchscript::ScriptFrames).
    pub const SCRIPT_FRAMES: Self = Self(31);
    /// A [`TcpReset`].
    pub const TCP_RESET: Self = Self(32);
}

/// A thread has closed a TCP connection that its peer had reset.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TcpReset {
    /// Names the thread.
    pub header: Header,
    /// When the reset came.
    pub reset_ns: u64,
    /// An IPv6 address, or an IPv4 one that is mapped to that.
    pub peer: [u8; 16],
}

/// The start of every event.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// `CLOCK_BOOTTIME`.
    pub time_ns: u64,
    /// The process, as numbered in the daemon's pid namespace.
    pub pid: u32,
    /// The thread, in the same numbering.
    pub tid: u32,
    /// What happened.
    pub kind: Kind,
    /// The process's [`drops`](crate::process::Followed::drops) so far. A rise places a gap
    /// exactly between two events, which the ring itself cannot do.
    pub drops: u32,
}

/// A new process.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Fork {
    /// Names the child.
    pub header: Header,
    /// The child's start time, which tells it from others that have had its pid.
    pub start_ns: u64,
    /// The process that forked.
    pub parent: u32,
    /// Padding.
    pub _reserved: u32,
}

/// A thread leaving its CPU.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SwitchOut {
    /// Names the thread.
    pub header: Header,
    /// All the CPU time that it has had, by the scheduler's own account.
    pub cpu_ns: u64,
    /// Its current name, padded with NULs.
    pub name: [u8; 16],
    /// What interrupts took of its time on the CPU.
    pub interrupt_ns: u64,
    /// If it was preempted, 1 if its cgroup has used up its CPU time.
    pub is_throttled: u64,
    /// If it was preempted, who gets the CPU.
    pub next: Neighbour,
}

/// A thread getting a CPU.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SwitchIn {
    /// Names the thread.
    pub header: Header,
    /// Who had the CPU.
    pub previous: Neighbour,
}

/// A thread joining a run queue.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Wakeup {
    /// Names the thread.
    pub header: Header,
    /// As in [`SwitchOut`].
    pub is_throttled: u64,
}

/// Any thread of the host. All zeros if the CPU is idle.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Neighbour {
    /// Zero outside the daemon's pid namespace.
    pub pid: u32,
    /// The thread, in the same numbering.
    pub tid: u32,
    /// Padded with NULs.
    pub name: [u8; 16],
}

/// The end of a process.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Exit {
    /// Names its last thread.
    pub header: Header,
    /// As `wait` gives it.
    pub status: u32,
    /// 1 if the kernel killed it for want of memory.
    pub is_oom_kill: u32,
}

/// The entry to, or a return from, a probed function.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    /// Names the thread.
    pub header: Header,
    /// The same at the entry and at the return, so it pairs them.
    pub stack_pointer: u64,
    /// At an entry, the function's address.
    pub function: u64,
    /// At an entry, what the site fetches. At a return, [`Self::RETURNED`] and [`Self::OUTPUT`].
    pub values: [u64; MAX_VALUES],
    /// At an entry, the catalog's number for the probe.
    pub probe: u32,
    /// And for the function's name.
    pub symbol: u32,
    /// Bit `n` is set if `values[n]` was read.
    pub valid: u64,
}

impl Call {
    /// Index of the return register.
    pub const RETURNED: usize = 0;
    /// Index of the word that the function stored through its output pointer.
    pub const OUTPUT: usize = 1;

    /// The value at `index`, unless it was unreadable or not asked for.
    pub fn value(&self, index: usize) -> Option<u64> {
        self.values.get(index).copied().filter(|_| self.valid & (1 << index) != 0)
    }
}

/// An entry whose site also fetches a string.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CallWithText {
    /// The entry.
    pub call: Call,
    /// Where the text is.
    pub address: u64,
    /// NUL-terminated; empty if it was unreadable.
    pub text: [u8; MAX_TEXT],
}

/// A write to the reference count of a watched code object.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CountChange {
    /// Names the thread.
    pub header: Header,
    /// When the thread went on, after its stack was taken.
    pub resumed_ns: u64,
    /// The code object.
    pub code: u64,
    /// The native instruction that wrote.
    pub writer: u64,
    /// What the thread was doing.
    pub reference: Reference,
}

/// Either end of a garbage collection.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Collection {
    /// Names the thread.
    pub header: Header,
    /// The collector's totals, whose change tells what it did.
    pub stats: [GenerationStats; GENERATIONS],
}
