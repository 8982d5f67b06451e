//! Signals and Python's exceptions. Their process may be gone before the daemon can read anything
//! of it, so they bring their names along.

use bytemuck::{Pod, Zeroable};

use crate::event::{Header, Neighbour};

/// The innermost frames of a stack or traceback whose code is copied.
pub const MAX_COPIED_FRAMES: usize = 32;

/// A bit for each signal that ends or stops a process by default, and is no part of ordinary work:
/// 1 to 12, `SIGTERM`, the four that stop, `SIGXCPU`, `SIGXFSZ` and `SIGSYS`.
pub const NOTABLE_SIGNALS: u32 = 0x1ffe | 1 << 15 | 0xf << 19 | 3 << 24 | 1 << 31;

/// A signal is sent to a followed process.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Signal {
    /// Names the thread that receives it, or the one of the same process that sends it.
    pub header: Header,
    /// Which signal it is.
    pub number: u32,
    /// 1 if no process has asked for it. The sender is then only whoever was running.
    pub is_from_kernel: u32,
    /// Who sends it.
    pub sender: Neighbour,
}

/// A thread prints an exception, or exits.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Exception {
    /// Names the thread.
    pub header: Header,
    /// The catalog's number for the probe.
    pub probe: u32,
    /// Its first argument if that is an integer, as an `OSError`'s is, or else zero.
    pub number: u32,
    /// The name of its type, which ends in NUL. Empty if there is no exception.
    pub name: [u8; 128],
    /// Its first argument if that is ASCII text and the user has asked for it.
    pub message: [u8; 256],
}

/// A piece of a stack: what it takes to name a frame of one code object.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CodeCopy {
    /// Names the event.
    pub header: Header,
    /// The code object.
    pub code: u64,
    /// See [`RawFrame::fingerprint`](crate::python::RawFrame::fingerprint).
    pub fingerprint: u32,
    /// For an entry of a traceback, how many bytes into the bytecode it is. Otherwise -1.
    pub position: i32,
    /// `co_firstlineno`
    pub first_line: u32,
    /// The length of the bytecode in instructions, from 3.11.
    pub instructions: u32,
    /// How much of `lines` is filled.
    pub line_bytes: u64,
    /// This and the file end in NUL, and are empty unless they are ASCII.
    pub name: [u8; 128],
    /// `co_filename`
    pub file: [u8; 256],
    /// The start of its table of lines.
    pub lines: [u8; 4096],
}
