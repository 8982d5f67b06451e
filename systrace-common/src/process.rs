//! The kernel-side table of followed processes.
//!
//! Events can be dropped but this table cannot, so the daemon checks its view against it.

use bytemuck::{Pod, Zeroable};

/// Processes that can be followed at once.
pub const MAX_PROCESSES: u32 = 4096;
/// Each collector has a number below this, for its counters and its [`Switches`].
pub const COUNTERS: usize = 30;
/// The number of the `sched` collector.
pub const SCHED_COUNTER: u16 = 0;
/// The number of the `stacks` collector.
pub const STACKS_COUNTER: u16 = 1;
/// The number of the `python` collector.
pub const PYTHON_COUNTER: u16 = 2;
/// The number of the `gc` collector.
pub const GC_COUNTER: u16 = 3;
/// The number of the `gil` collector.
pub const GIL_COUNTER: u16 = 4;
/// The number of the `locks` collector.
pub const LOCKS_COUNTER: u16 = 5;
/// The number of the `io` collector.
pub const IO_COUNTER: u16 = 6;
/// The number of the `paging` collector.
pub const PAGING_COUNTER: u16 = 7;
/// The number of the `io-calls` collector.
pub const IO_CALLS_COUNTER: u16 = 8;
/// The number of the `incidents` collector.
pub const INCIDENTS_COUNTER: u16 = 9;
/// Stands for no counter. Only an event that begins a record is counted, so that recorded plus
/// lost equals produced.
pub const UNCOUNTED: u16 = u16::MAX;

/// Marks a thread of which a brief recording has all switches.
pub const IN_FOCUS: u8 = 1;
/// Marks a thread that has just started or is in a recorded wait, whose switches are sent for now.
pub const UNTIL_NEXT_SWITCH: u8 = 2;

/// A followed process.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Followed {
    /// When it started, on `CLOCK_BOOTTIME`.
    pub start_ns: u64,
    /// The followed process that forked it, or zero.
    pub parent: u32,
    /// Set by the kernel side, so that a later owner of the pid is not traced. The daemon removes
    /// the entry once it has read the counters.
    pub exited: u32,
    /// Events of any kind that did not fit in the ring.
    pub drops: u64,
    /// Records that were never begun because of that, by collector. This and the next two wrap.
    pub lost: [u32; COUNTERS],
    /// How often each collector's programs have run for it.
    pub hits: [u32; COUNTERS],
    /// The time that each collector's programs have taken.
    pub spent_ns: [u32; COUNTERS],
}

/// A bit for each collector.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Switches {
    /// The collectors that begin no record.
    pub off: u32,
    /// The collectors that take no stack.
    pub stackless: u32,
}
