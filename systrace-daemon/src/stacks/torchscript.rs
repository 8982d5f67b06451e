//! The lines of TorchScript's frames, from PyTorch's own structures.
//!
//! A frame's code has the graph's node for each instruction, and a node has its place in the source
//! and the calls that it was inlined through. The offsets are those of PyTorch's headers under
//! libstdc++. They differ between builds, which say nothing of it, so each reading is checked.
//!
//! Only a thread's innermost interpreter is read, so the outer of two nested ones has no frames.

use std::sync::Arc;

use itertools::iproduct;
use systrace_common::{
    python::Memory as _,
    torchscript::{CODE_INSTRUCTIONS, ScriptFrame, fingerprint},
};
use systrace_recording::{Frame, Language};

use crate::remote::Remote;

/// `CodeImpl::instructions_source_`, in earlier and later releases.
const CODE_NODES: [u32; 2] = [32, 64];
/// `CodeImpl::graph_` lies within this, just after the function's name.
const CODE_BYTES: u32 = 512;
const NODE_GRAPH: u32 = 88;
const NODE_RANGE: u64 = 104;
/// In a `SourceRange`, after the pointer to its `Source`.
const RANGE_START: u32 = 16;
/// In a `Source`: the running sizes of its pieces of text, and its optional file name.
const SOURCE_SIZES: u32 = 24;
const SOURCE_FILE: u64 = 72;

const MAX_INLINED: usize = 64;
const MAX_TEXT_BYTES: u64 = 4096;
const MAX_ITEMS: u64 = 1 << 20;

/// One way in which PyTorch can have been built.
#[derive(Clone, Copy)]
struct BuildLayout<'a> {
    memory: &'a Remote,
    /// 8 for the strings of libstdc++'s old ABI, which wheels had up to 2.6, or else 32.
    string_bytes: u64,
    /// `c10::optional`, up to 2.1, has its flag before its value.
    is_flag_first: bool,
    /// The size of a `SourceRange`.
    range_bytes: u64,
    /// The size of an `intrusive_ptr_target`.
    refcount_header_bytes: u64,
}

/// Whether TorchScript's frames stand just inside this native one.
pub fn is_interpreter(frame: &Frame) -> bool {
    let method = frame.function.as_deref().and_then(|it| it.split_once("::InterpreterStateImpl::"));
    method.is_some_and(|(_, name)| name.starts_with("runImpl") || name.starts_with("runTemplate"))
}

/// The calls that `frames` stand for, innermost first. There are none if any reading is unsound.
pub fn describe(memory: &Remote, frames: &[ScriptFrame]) -> Vec<Frame> {
    let builds = iproduct!([32, 8], [false, true], [72, 64], [16, 24]);
    let mut layouts =
        builds.map(|(string_bytes, is_flag_first, range_bytes, refcount_header_bytes)| {
            BuildLayout { memory, string_bytes, is_flag_first, range_bytes, refcount_header_bytes }
        });
    let read = |layout: BuildLayout<'_>| {
        let calls = frames.iter().enumerate().map(|(depth, frame)| layout.calls(frame, depth > 0));
        calls.collect::<Option<Vec<_>>>()
    };
    // Code without a file is PyTorch's own, such as an operator's derivative.
    layouts.find_map(read).into_iter().flatten().flatten().filter(|it| it.file.is_some()).collect()
}

impl BuildLayout<'_> {
    /// The frame's function and those that were inlined into it there, innermost first.
    fn calls(&self, frame: &ScriptFrame, is_caller: bool) -> Option<Vec<Frame>> {
        let node = self.node(frame, frame.position.checked_sub(is_caller.into())?)?;
        let range = self.optional(node.wrapping_add(NODE_RANGE), self.range_bytes)??;
        let scope = node.wrapping_add(NODE_RANGE + self.range_bytes + 8);
        self.pointer(scope)?;

        let mut function = self.function_name(frame.code, node)?;
        let mut calls = Vec::new();
        let mut inlined = self.optional(scope.wrapping_add(8), 8)?;
        while let Some(link) = inlined {
            (calls.len() < MAX_INLINED).then_some(())?;
            // An `InlinedCallStack` has its optional callee, its function, that one's name, and
            // the place of the call.
            let callee = self.pointer(link)?.wrapping_add(self.refcount_header_bytes);
            let name = callee.wrapping_add(24);
            calls.push(self.frame(function, name.wrapping_add(self.string_bytes))?);
            (function, inlined) = (self.text(name)?, self.optional(callee, 8)?);
        }
        calls.push(self.frame(function, range)?);
        calls.reverse();
        Some(calls)
    }

    fn node(&self, frame: &ScriptFrame, position: u32) -> Option<u64> {
        (fingerprint(self.memory, frame.code) == frame.fingerprint).then_some(())?;
        let vector = |offset: u32| self.words(frame.code.wrapping_add(offset.into()));
        let (_, instructions) = vector(CODE_INSTRUCTIONS)?;
        let mut vectors = CODE_NODES.into_iter().filter_map(vector);
        let (nodes, count) = vectors.find(|&(_, count)| count == instructions)?;
        (u64::from(position) < count).then_some(())?;
        self.pointer(nodes.wrapping_add(8 * u64::from(position)))
    }

    /// This also shows that `node` is one of that code's.
    fn function_name(&self, code: u64, node: u64) -> Option<Arc<str>> {
        let graph = self.pointer(node.wrapping_add(NODE_GRAPH.into()))?;
        let offset = (0..CODE_BYTES).step_by(8).find(|&it| self.memory.field(code, it) == graph)?;
        self.text(code.wrapping_add(offset.into()).wrapping_sub(self.string_bytes))
    }

    fn frame(&self, function: Arc<str>, range: u64) -> Option<Frame> {
        let unplaced =
            Frame { function: Some(function), lang: Language::Python, ..Frame::default() };
        if self.memory.word(range) == 0 {
            return Some(unplaced);
        }
        let (source, start) = (self.pointer(range)?, self.memory.field(range, RANGE_START));
        let (sizes, pieces) = self.words(source.wrapping_add(SOURCE_SIZES.into()))?;
        let size = self.memory.word(sizes.wrapping_add(8 * pieces.checked_sub(1)?));

        let file = source.wrapping_add(SOURCE_FILE);
        let first_line = file.wrapping_add(self.string_bytes + 8);
        let (starts, count) = self.words(first_line.wrapping_add(8))?;
        let start_of = |line: u64| self.memory.word(starts.wrapping_add(8 * line));
        // What cannot be read is zero, as only the start of the first line may be.
        let last = start_of(count.checked_sub(1)?);
        (start <= size && start_of(0) == 0 && (count - 1..=size).contains(&last)).then_some(())?;
        let Some(file) = self.optional(file, self.string_bytes)? else { return Some(unplaced) };
        let (mut above, mut below) = (0, count);
        while below - above > 1 {
            let middle = above.midpoint(below);
            *(if start_of(middle) <= start { &mut above } else { &mut below }) = middle;
        }
        let line = self.memory.word(first_line).checked_add(above)?.try_into().ok()?;
        Some(Frame { file: Some(self.text(file)?), line: Some(line), ..unplaced })
    }

    /// The address of the value of an optional, if it has one. `None` if this is no optional.
    fn optional(&self, address: u64, value_bytes: u64) -> Option<Option<u64>> {
        let (flag, value) = if self.is_flag_first { (0, 8) } else { (value_bytes, 0) };
        match self.memory.word(address.wrapping_add(flag)) as u8 {
            0 => Some(None),
            1 => Some(Some(address.wrapping_add(value))),
            _ => None,
        }
    }

    fn pointer(&self, address: u64) -> Option<u64> {
        Some(self.memory.word(address)).filter(|&it| it != 0 && it.is_multiple_of(8))
    }

    /// The start and the length of a vector of words.
    fn words(&self, address: u64) -> Option<(u64, u64)> {
        let [start, end, room] = [0, 8, 16].map(|offset| self.memory.field(address, offset));
        let count = end.checked_sub(start)? / 8;
        (end <= room && count <= MAX_ITEMS).then_some((start, count))
    }

    fn text(&self, address: u64) -> Option<Arc<str>> {
        let start = self.pointer(address)?;
        // The old ABI keeps the length before the characters.
        let length =
            if self.string_bytes == 8 { start.wrapping_sub(24) } else { address.wrapping_add(8) };
        let length = Some(self.memory.word(length)).filter(|&it| it <= MAX_TEXT_BYTES)?;
        let bytes = self.memory.bytes(start, length as usize + 1)?;
        Some(std::ffi::CStr::from_bytes_with_nul(&bytes).ok()?.to_str().ok()?.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn memory_that_points_into_itself_at_random_gives_no_frame(
            targets in prop::collection::vec(0..300_u64, 256), position in 0..4_u32,
        ) {
            let mut words = vec![0_u64; targets.len()];
            let code = words.as_ptr() as u64;
            for (word, target) in words.iter_mut().zip(targets) {
                *word = if target < 256 { code + 8 * target } else { target % 3 };
            }
            let memory = Remote::new(std::process::id());
            let frame = ScriptFrame { code, position, fingerprint: fingerprint(&memory, code) };
            prop_assert_eq!(describe(&memory, &[frame]), []);
            std::hint::black_box(words);
        }
    }
}
