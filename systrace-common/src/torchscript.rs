//! Reading where TorchScript's interpreter is on a thread. The same code runs in eBPF and in the
//! daemon.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::{event::Header, python::Memory};

/// Frames that are read of one interpreter. It inlines most calls, so there are seldom two.
pub const MAX_SCRIPT_FRAMES: usize = 8;
/// The size of `torch::jit::interpreter::Frame`.
const FRAME_BYTES: u64 = 104;
const FRAME_POSITION: u32 = 16;
const MAX_DEPTH: u64 = 1 << 16;
/// The vector of instructions in a `CodeImpl`.
pub const CODE_INSTRUCTIONS: u32 = 8;
/// glibc's mark for a library's storage that the thread has not used yet.
const UNALLOCATED: u64 = u64::MAX;

/// How to get from a thread to the state of its innermost interpreter, in one process.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Locator {
    /// From the thread pointer to glibc's table of each library's thread-local storage.
    pub tls_table: u32,
    /// PyTorch's entry in that table.
    pub tls_entry: u32,
    /// `tls_int_state_ptr_` in PyTorch's storage.
    pub tls_offset: u32,
    /// `InterpreterStateImpl::frames`. Up to PyTorch 2.2 it lies a word further.
    pub frames: u32,
}

/// A call of a scripted function.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ScriptFrame {
    /// The address of its `CodeImpl`.
    pub code: u64,
    /// The index of its current instruction. In a caller, that is the one after the call.
    pub position: u32,
    /// Tells the code from other code that later takes its address.
    pub fingerprint: u32,
}

/// The piece of a stack that TorchScript has.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ScriptFrames {
    /// Names the event.
    pub header: Header,
    /// Innermost first. The first without code ends them.
    pub frames: [ScriptFrame; MAX_SCRIPT_FRAMES],
}

impl Locator {
    /// The addresses of the thread's frames, if it is in the interpreter.
    #[inline(always)]
    pub fn frames(&self, memory: &impl Memory, thread_pointer: u64) -> Option<Range<u64>> {
        // A read that faults costs microseconds.
        let pointer = |address, offset| {
            Some(memory.field(address, offset)).filter(|&it| it != 0 && it != UNALLOCATED)
        };
        let storage = pointer(pointer(thread_pointer, self.tls_table)?, self.tls_entry)?;
        let vector = pointer(storage, self.tls_offset)?.wrapping_add(self.frames.into());
        let frames_at = |vector: u64| {
            let (start, end) = (memory.word(vector), memory.field(vector, 8));
            let bytes = end.wrapping_sub(start);
            let is_sound =
                bytes != 0 && bytes % FRAME_BYTES == 0 && bytes / FRAME_BYTES < MAX_DEPTH;
            is_sound.then_some(start..end)
        };
        frames_at(vector).or_else(|| frames_at(vector.wrapping_add(8)))
    }
}

/// Fills `into` with the innermost of `frames`.
#[inline(always)]
pub fn read(memory: &impl Memory, frames: Range<u64>, into: &mut [ScriptFrame; MAX_SCRIPT_FRAMES]) {
    let mut address = frames.end;
    for slot in into {
        if address <= frames.start {
            slot.code = 0;
            break;
        }
        address = address.wrapping_sub(FRAME_BYTES);
        slot.code = memory.word(address);
        slot.position = memory.field(address, FRAME_POSITION) as u32;
        slot.fingerprint = fingerprint(memory, slot.code);
    }
}

/// It is made of where the code's instructions start and end.
#[inline(always)]
pub fn fingerprint(memory: &impl Memory, code: u64) -> u32 {
    let start = memory.field(code, CODE_INSTRUCTIONS) as u32;
    start ^ (memory.field(code, CODE_INSTRUCTIONS + 8) as u32).rotate_left(16)
}
