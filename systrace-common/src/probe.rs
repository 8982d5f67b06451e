//! Instructions for the generic call probe, compiled by the daemon from its catalog.

use bytemuck::{Pod, Zeroable};

/// Values that one entry can fetch.
pub const MAX_VALUES: usize = 6;
/// Pointers that one fetch can follow.
pub const MAX_LOADS: usize = 4;

/// Where a probe fired. Linux 5.10 has no attach cookies, so this is how it finds its [`Site`].
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct SiteKey {
    /// The instruction's address in the process.
    pub address: u64,
    /// The process.
    pub pid: u64,
}

/// What to do at one probed instruction.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Site {
    /// The catalog's number for the probe.
    pub probe: u32,
    /// The catalog's number for the function's name.
    pub symbol: u32,
    /// Where in its function the instruction is.
    pub edge: Edge,
    /// What to send.
    pub report: Report,
    /// The [`lost`](crate::process::Followed::lost) counter to raise if the ring is full, or
    /// [`UNCOUNTED`](crate::process::UNCOUNTED).
    pub counter: u16,
    /// The collector that is charged with its hits.
    pub payer: u16,
    /// How much more a hit costs than one on an instruction that the kernel emulates.
    pub surcharge_ns: u16,
    /// Numbers to send at the entry.
    pub values: [Fetch; MAX_VALUES],
    /// The address of a string to send at the entry.
    pub text: Fetch,
    /// An address, taken at the entry, whose contents are sent at the return.
    pub output: Fetch,
}

/// A way into or out of a function.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Edge(u8);

impl Edge {
    /// Its first instruction.
    pub const ENTRY: Self = Self(0);
    /// A return instruction.
    pub const RETURN: Self = Self(1);
    /// A jump to another function, which will return for it. There is no result yet.
    pub const TAIL_CALL: Self = Self(2);
}

/// What a [`Site`] sends.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Report(u8);

impl Report {
    /// A [`Call`](crate::event::Call).
    pub const CALL: Self = Self(0);
    /// A call, and the thread's stack.
    pub const CALL_AND_STACK: Self = Self(1);
    /// A [`Collection`](crate::event::Collection).
    pub const COLLECTION: Self = Self(2);
    /// A call, and the thread's Python stack, or its native one if it runs no Python.
    pub const CALL_AND_LINES: Self = Self(3);
    /// A call, and the thread's stack unless it is inside another such call. One allocation
    /// passes through several layers of a runtime, and one stack serves them all.
    pub const LAYER: Self = Self(4);
    /// An [`Activity`](crate::activity::Activity). The site's values are its address and its count.
    pub const ACTIVITY: Self = Self(5);
    /// An [`Exception`](crate::incident::Exception): the site's first value, or without one the
    /// exception that the thread is handling.
    pub const EXCEPTION: Self = Self(6);
}

/// A register, followed through up to [`MAX_LOADS`] pointers.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Fetch {
    /// Zero if there is nothing to fetch.
    pub wanted: u8,
    /// Index of a word in the kernel's `pt_regs`.
    pub register: u8,
    /// How many of `offsets` apply.
    pub loads: u8,
    /// How many of the highest bits to clear.
    pub unused_bits: u8,
    /// Each is added to the value so far, and the word at that address becomes the value.
    pub offsets: [i16; MAX_LOADS],
    /// This is added last.
    pub addend: i32,
}

/// Indexes of the words of `pt_regs` that make up a C calling convention.
#[derive(Debug)]
pub struct Registers {
    /// Integer arguments, in order.
    pub arguments: &'static [u8],
    /// The return value.
    pub returned: u8,
    /// The stack pointer.
    pub stack: u8,
    /// The instruction pointer.
    pub instruction: u8,
    /// The return address. Where there is no such register, the call pushes it on the stack.
    pub link: Option<u8>,
    /// Where to build a returned C++ object. Where there is no such register, that address is
    /// a hidden first argument.
    pub result: Option<u8>,
    /// The number of the system call that a thread is in, in the low half.
    pub syscall: u8,
    /// All general registers, in the order of their numbers in DWARF.
    pub dwarf: &'static [u8],
}

/// System V on x86-64.
pub const X86_64: Registers = Registers {
    arguments: &[14, 13, 12, 11, 9, 8],
    returned: 10,
    stack: 19,
    instruction: 16,
    link: None,
    result: None,
    syscall: 15,
    dwarf: &[10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0],
};

/// AAPCS64.
pub const AARCH64: Registers = Registers {
    arguments: &[0, 1, 2, 3, 4, 5, 6, 7],
    returned: 0,
    stack: 31,
    instruction: 32,
    link: Some(30),
    result: Some(8),
    syscall: 35,
    dwarf: &[
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24,
        25, 26, 27, 28, 29, 30, 31,
    ],
};

/// The registers of the architecture that this is built for.
#[cfg(target_arch = "x86_64")]
pub const REGISTERS: &Registers = &X86_64;
/// The registers of the architecture that this is built for.
#[cfg(target_arch = "aarch64")]
pub const REGISTERS: &Registers = &AARCH64;
