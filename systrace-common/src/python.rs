//! Reading CPython's threads and frames. The same code runs in eBPF and in the daemon.
//!
//! It hardly branches, since the verifier follows every path through every frame of a walk.

use bytemuck::{Pod, Zeroable};

/// Thread states that are searched for one thread.
pub const MAX_THREADS: usize = 512;
/// Frames that are read of one stack.
pub const MAX_FRAMES: usize = 1024;
/// The words that are read of a frame.
pub const HEAD_WORDS: usize = 16;
/// `pthread_self` is the thread pointer on x86-64, and this close below it on aarch64.
pub const MAX_PTHREAD_BYTES: u64 = 4096;
/// From 3.14, the low bit of a reference in a frame says whether it is counted.
const REFERENCE_TAG: u64 = 1;

/// The memory of a process.
pub trait Memory {
    /// The eight bytes at `address`, or zero if they cannot be read.
    fn word(&self, address: u64) -> u64;

    /// The word at `offset` into `object`.
    #[inline(always)]
    fn field(&self, object: u64, offset: u32) -> u64 {
        self.word(object.wrapping_add(offset.into()))
    }
}

/// A copy of the start of an object, as if that were at address zero. In eBPF a read costs the
/// same for one field as for all.
pub struct Head<'a>(pub &'a [u64; HEAD_WORDS]);

impl Memory for Head<'_> {
    /// No field straddles two words, so what would follow it is left zero.
    #[inline(always)]
    fn word(&self, address: u64) -> u64 {
        self.0[address as usize / 8 % HEAD_WORDS] >> (address % 8 * 8)
    }
}

/// Byte offsets into CPython's structures. Where a version lacks a field, its offset is zero.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize))]
#[repr(C)]
pub struct FrameLayout {
    /// `PyThreadState.next`
    pub thread_next: u32,
    /// `PyThreadState.thread_id`
    pub thread_id: u32,
    /// `PyThreadState.frame`, `cframe` or `current_frame`
    pub thread_frame: u32,
    /// `PyThreadState.datastack_top`, from 3.11
    pub thread_frames_end: u32,
    /// `PyThreadState.curexc_type` or `current_exception`
    pub thread_exception: u32,
    /// 1 where `thread_frame` leads to a `_PyCFrame`: in 3.11 and 3.12
    pub has_cframe: u32,
    /// `_PyCFrame.current_frame`
    pub cframe_frame: u32,
    /// A frame's `f_back` or `previous`
    pub frame_previous: u32,
    /// A frame's `f_code` or `f_executable`
    pub frame_code: u32,
    /// A frame's `f_lasti`, `prev_instr` or `instr_ptr`
    pub frame_instruction: u32,
    /// A frame's `is_entry` in 3.11, and its `owner` later
    pub frame_marker: u32,
    /// `PyCodeObject.co_name`
    pub code_name: u32,
    /// `PyCodeObject.co_filename`
    pub code_file: u32,
    /// `PyCodeObject.co_firstlineno`
    pub code_first_line: u32,
    /// `PyCodeObject.co_lnotab` or `co_linetable`
    pub code_lines: u32,
    /// Keeps the size a multiple of eight.
    #[cfg_attr(feature = "serde", serde(skip))]
    pub _reserved: u32,
    /// `PyCodeObject.co_zombieframe`, up to 3.10
    pub code_spare_frame: u32,
    /// `PyASCIIObject.hash`
    pub string_hash: u32,
}

/// Byte offsets into the objects that make up an exception.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Deserialize))]
#[repr(C)]
pub struct ObjectLayout {
    /// `PyObject.ob_type`
    pub object_type: u32,
    /// `PyVarObject.ob_size`
    pub object_size: u32,
    /// `PyTypeObject.tp_name`
    pub type_name: u32,
    /// `PyTypeObject.tp_flags`
    pub type_flags: u32,
    /// `PyTupleObject.ob_item`
    pub tuple_items: u32,
    /// `PyBytesObject.ob_sval`
    pub bytes_data: u32,
    /// `PyASCIIObject.state`
    pub string_state: u32,
    /// The first bit of a string's kind, in its state
    pub string_kind_bit: u32,
    /// The size of `PyASCIIObject`
    pub string_ascii_data: u32,
    /// `PyCodeObject.co_qualname`, or `co_name` up to 3.10
    pub code_full_name: u32,
    /// `PyThreadState.exc_info`
    pub thread_handled: u32,
    /// `_PyErr_StackItem.exc_value`
    pub handled_value: u32,
    /// `PyBaseExceptionObject.args`
    pub exception_args: u32,
    /// `PyBaseExceptionObject.traceback`
    pub exception_traceback: u32,
    /// `PyTracebackObject.tb_next`
    pub traceback_next: u32,
    /// `PyTracebackObject.tb_frame`
    pub traceback_frame: u32,
    /// `PyTracebackObject.tb_lasti`
    pub traceback_position: u32,
    /// `PyFrameObject.f_frame`, from 3.11
    pub frame_object_frame: u32,
}

/// The main interpreter of a process.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Interpreter {
    /// Where it keeps the head of its list of thread states.
    pub threads: u64,
    /// Its collector's `collecting` flag, or zero.
    pub collecting: u64,
    /// Its lock.
    pub gil: Gil,
    /// Its version's offsets.
    pub layout: FrameLayout,
    /// More of those.
    pub objects: ObjectLayout,
}

/// The addresses of a GIL. All are zero if it was not found.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Gil {
    /// The start of its mutexes and condition variables.
    pub start: u64,
    /// The end of its mutexes and condition variables.
    pub end: u64,
    /// The address of `last_holder`, a thread state.
    pub holder: u64,
    /// The address of `switch_number`.
    pub switches: u64,
}

/// A frame as it was at one moment. Its names are read later.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct RawFrame {
    /// Where it is.
    pub address: u64,
    /// Its code object, or zero if the frame was unreadable.
    pub code: u64,
    /// A pointer into the bytecode from 3.11; before, an index in the low half.
    pub instruction: u64,
    /// Tells the code object from others that have had its address. Zero if it was unreadable.
    pub fingerprint: u32,
    /// The byte at [`FrameLayout::frame_marker`].
    pub marker: u32,
}

impl RawFrame {
    /// Whether it can be a frame of the code with that `fingerprint`.
    pub fn has_fingerprint(&self, fingerprint: u32) -> bool {
        self.fingerprint == fingerprint || self.fingerprint == 0
    }
}

impl Interpreter {
    /// The state of the thread whose thread pointer is given, or zero if it runs no frame or is not
    /// among the `newest` states.
    ///
    /// Searching the list needs no knowledge of libc's thread-local storage.
    #[inline(always)]
    pub fn thread(&self, memory: &impl Memory, thread_pointer: u64, newest: usize) -> u64 {
        let mut thread = memory.word(self.threads);
        for _ in 0..newest {
            if thread == 0 || self.layout.is_running_on(memory, thread, thread_pointer) {
                return thread;
            }
            thread = memory.field(thread, self.layout.thread_next);
        }
        0
    }
}

impl FrameLayout {
    /// Whether `thread` is the state of the thread whose thread pointer is given.
    #[inline(always)]
    pub fn is_of(&self, memory: &impl Memory, thread: u64, thread_pointer: u64) -> bool {
        thread_pointer.wrapping_sub(memory.field(thread, self.thread_id)) < MAX_PTHREAD_BYTES
    }

    /// Whether `thread` is that thread's state and has a frame. A new thread's state has the id
    /// of the thread that made it until it starts.
    #[inline(always)]
    pub fn is_running_on(&self, memory: &impl Memory, thread: u64, thread_pointer: u64) -> bool {
        self.is_of(memory, thread, thread_pointer) && self.innermost(memory, thread) != 0
    }

    /// The frame that `thread` is running, or zero.
    #[inline(always)]
    pub fn innermost(&self, memory: &impl Memory, thread: u64) -> u64 {
        let frame = memory.field(thread, self.thread_frame);
        if self.has_cframe == 0 { frame } else { memory.field(frame, self.cframe_frame) }
    }

    /// The caller of `frame`, or zero.
    #[inline(always)]
    pub fn previous(&self, memory: &impl Memory, frame: u64) -> u64 {
        memory.field(frame, self.frame_previous)
    }

    /// Reads a frame, all but its fingerprint.
    #[inline(always)]
    pub fn frame(&self, memory: &impl Memory, address: u64) -> RawFrame {
        RawFrame {
            address,
            code: memory.field(address, self.frame_code) & !REFERENCE_TAG,
            instruction: memory.field(address, self.frame_instruction),
            fingerprint: 0,
            marker: (memory.field(address, self.frame_marker) as u8).into(),
        }
    }

    /// See [`RawFrame::fingerprint`]. A name is interned, so its hash is set.
    #[inline(always)]
    pub fn fingerprint(&self, memory: &impl Memory, code: u64) -> u32 {
        let name = memory.field(memory.field(code, self.code_name), self.string_hash);
        let parts = memory.field(code, self.code_file) ^ memory.field(code, self.code_lines) << 12;
        let line = memory.field(code, self.code_first_line) as u32;
        let mixed = name as u32 ^ (parts >> 4) as u32 ^ line.wrapping_mul(0x9e37_79b9);
        // All ones, unless the name is zero.
        let mask = ((name | name.wrapping_neg()).cast_signed() >> 63) as u32;
        mixed & mask
    }

    /// The bytes of a frame that hold its fields.
    #[inline(always)]
    pub fn frame_head(&self) -> u32 {
        self.frame_previous
            .max(self.frame_code)
            .max(self.frame_instruction)
            .max(self.frame_marker)
            .saturating_add(8)
    }

    /// Whether frames lie on a stack of the thread's, as from 3.11, and are not objects.
    #[inline(always)]
    pub fn has_frame_stack(&self) -> bool {
        self.thread_frames_end != 0
    }
}
