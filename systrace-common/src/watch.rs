//! Hardware watchpoints on an interpreter's memory, and what a write to one shows.
//!
//! A frame holds a reference to its code object, so the count rises as a call begins and falls
//! as it ends. Much else takes such references too. [`Reference::observe`] gathers what tells
//! them apart, while that is still there to read.

use bytemuck::{Pod, Zeroable};

use crate::python::{FrameLayout, Memory, RawFrame};

/// The generations that CPython's collector keeps statistics for.
pub const GENERATIONS: usize = 3;

/// A watched word.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Watch {
    /// What it is.
    pub subject: Subject,
    /// Its low half, as of the last write.
    pub value: u32,
    /// When a write to it was last sent with a native stack.
    pub native_stack_ns: u64,
    /// For a code object from 3.11: the address of its first instruction.
    pub bytecode: u64,
    /// For such a code object: the size of its bytecode.
    pub bytecode_bytes: u32,
    /// For such a code object: the size of one of its frames.
    pub frame_bytes: u32,
}

/// What a [`Watch`] is on.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Subject(u32);

impl Subject {
    /// Nothing that makes events. Only the value is kept.
    pub const NONE: Self = Self(0);
    /// A code object's reference count.
    pub const CODE: Self = Self(1);
    /// The collector's `collecting` flag.
    pub const COLLECTING: Self = Self(2);
}

/// CPython's `gc_generation_stats`. They lie just before the `collecting` flag.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct GenerationStats {
    /// Collections so far.
    pub collections: u64,
    /// Objects that they freed.
    pub collected: u64,
    /// Objects that they could not free.
    pub uncollectable: u64,
}

/// A reference to a code object that was just taken or dropped.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Reference {
    /// The frame that the thread is running. The callee's is not linked in at either end.
    pub current: RawFrame,
    /// The same at both ends of a call: from 3.11 its frame's address, and before, its caller's.
    pub slot: u64,
    /// Any of the constants below.
    pub signs: u64,
}

impl Reference {
    /// The thread's state is as it is when a call begins or ends.
    pub const MAY_BE_CALL: u64 = 1;
    /// The slot holds a frame of this code that has run. One that `torch.compile` has replaced
    /// never does.
    pub const HAS_RUN: u64 = 2;
    /// An exception is on its way up.
    pub const RAISING: u64 = 4;

    /// Looks at `thread`, which has just written the count of `code`, and its `registers`.
    #[inline(always)]
    pub fn observe(
        layout: &FrameLayout,
        memory: &impl Memory,
        thread: u64,
        code: u64,
        watch: &Watch,
        is_taken: bool,
        mut registers: impl Iterator<Item = u64>,
    ) -> Self {
        let current = layout.frame(memory, layout.innermost(memory, thread));
        let (slot, may_be_call, has_run) = if layout.has_frame_stack() {
            // The frame of a call is the last on the thread's stack of frames.
            let end = memory.field(thread, layout.thread_frames_end);
            let frame = end.wrapping_sub(watch.frame_bytes.into());
            let is_unlinked = !(frame..end).contains(&current.address);
            // Up to 3.12 a new frame points to just before its first instruction.
            let progress = memory
                .field(frame, layout.frame_instruction)
                .wrapping_sub(watch.bytecode)
                .wrapping_add(2);
            let has_run = (3..u64::from(watch.bytecode_bytes) + 2).contains(&progress)
                && layout.previous(memory, frame) == current.address;
            (frame, is_unlinked && (is_taken || has_run || progress <= 2), has_run)
        } else {
            // A call takes the code's spare frame, and leaves its own as the next one. Where the
            // compiler has put that store after the write, the dead frame is in a register.
            let has_spare = memory.field(code, layout.code_spare_frame) != 0;
            let is_dead_frame =
                |frame| (memory.field(frame, layout.frame_code) ^ code) | memory.word(frame) == 0;
            let may_be_call =
                if is_taken { !has_spare } else { has_spare || registers.any(is_dead_frame) };
            (current.address, may_be_call, true)
        };
        let is_raising = memory.field(thread, layout.thread_exception) != 0;
        let signs = (u64::from(may_be_call) * Self::MAY_BE_CALL)
            | (u64::from(has_run) * Self::HAS_RUN)
            | (u64::from(is_raising) * Self::RAISING);
        Self { current, slot, signs }
    }

    /// Whether it shows `sign`.
    #[inline(always)]
    pub fn has(&self, sign: u64) -> bool {
        self.signs & sign != 0
    }
}
