//! A thread's stack on its way to the daemon.
//!
//! It goes in pieces, straight into the ring, just before the event that it belongs to. Each
//! piece has that event's thread and time.

use bytemuck::{Pod, Zeroable};

use crate::{
    event::Header,
    python::{HEAD_WORDS, RawFrame},
};

/// A piece of native stack lies within one page of this size, so it is mapped in or not as a whole.
pub const PAGE_BYTES: usize = 4096;
/// Pages that are copied of one stack.
pub const MAX_PAGES: usize = 128;
/// Python frames in a piece.
pub const FRAMES_PER_PIECE: usize = 16;
/// Return probes that a stack can be unwound through.
pub const MAX_DIVERSIONS: usize = 6;
/// Tasks in a [`TaskList`].
pub const TASKS_PER_LIST: usize = 32;
/// On x86-64, a function may use this much below the stack pointer.
const RED_ZONE_BYTES: u64 = 128;
/// A thread further than this from the top of its stack is on some other, such as a coroutine's.
const MAX_DEPTH_BYTES: u64 = 64 << 20;
const UNKNOWN_DEPTH_BYTES: u64 = 64 << 10;

/// What a thread was doing in user space.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct UserState {
    /// The start of the kernel's `pt_regs`. See [`Registers`](crate::probe::Registers).
    pub registers: [u64; 33],
    /// The base of its thread-local storage.
    pub thread_pointer: u64,
    /// The top of the main thread's stack.
    pub main_stack: u64,
    /// Innermost first. The first without a stack pointer ends them.
    pub diversions: [Diversion; MAX_DIVERSIONS],
}

/// A call that will return into the kernel, because some tracer has a return probe on it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Diversion {
    /// The stack pointer at the function's entry.
    pub stack_pointer: u64,
    /// Where it was meant to return.
    pub return_address: u64,
}

/// The addresses to copy of a stack. libc puts a thread's own storage just above it.
#[inline(always)]
pub fn extent(stack_pointer: u64, thread_pointer: u64, main_stack: u64) -> core::ops::Range<u64> {
    let depth =
        thread_pointer.wrapping_sub(stack_pointer).min(main_stack.wrapping_sub(stack_pointer));
    let depth = if depth > MAX_DEPTH_BYTES { UNKNOWN_DEPTH_BYTES } else { depth };
    stack_pointer.wrapping_sub(RED_ZONE_BYTES)..stack_pointer.wrapping_add(depth)
}

/// Where the piece of native stack that begins at `address` ends, unless the stack does before.
#[inline(always)]
pub fn end_of_page(address: u64) -> u64 {
    (address | (PAGE_BYTES as u64 - 1)).wrapping_add(1)
}

/// The piece that native frames start from.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct StackStart {
    /// Names the event.
    pub header: Header,
    /// The thread's registers.
    pub user: UserState,
}

/// A piece of native stack.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct StackPage {
    /// Names the event.
    pub header: Header,
    /// Where it was.
    pub address: u64,
    /// 1, or 0 if it was not mapped in, which eBPF cannot change.
    pub is_read: u64,
    /// What it held. Only as much is written as the piece is long.
    pub bytes: [u8; PAGE_BYTES],
}

/// A piece of Python stack.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PythonFrames {
    /// Names the event.
    pub header: Header,
    /// The frame that follows these, or zero if they reach the outermost.
    pub next: u64,
    /// Innermost first. The first without an address ends them.
    pub frames: [RawFrame; FRAMES_PER_PIECE],
    /// Scratch space, as Linux 5.10 cannot index a program's own stack.
    pub head: [u64; HEAD_WORDS],
}

/// A task of the kernel's, as the daemon sees it from outside.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct TaskState {
    /// The address of its `task_struct`, which is only ever passed back to the programs.
    pub task: u64,
    /// How often it has left a CPU.
    pub switches: u64,
    /// The thread, as numbered in the daemon's pid namespace.
    pub tid: u32,
    /// Whether it has a CPU.
    pub is_on_cpu: u16,
    /// Whether it sleeps or is stopped.
    pub is_blocked: u16,
}

/// Some of a process's threads, or of the host's processes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TaskList {
    /// Where to go on, or zero at the end of a process's threads.
    pub next: u64,
    /// The first without an address ends them.
    pub tasks: [TaskState; TASKS_PER_LIST],
}

/// One thread in full.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Inspection {
    /// Read after `user`, so an unchanged count of switches shows that `user` is valid.
    pub state: TaskState,
    /// Meaningful only while the thread is off its CPU.
    pub user: UserState,
}
