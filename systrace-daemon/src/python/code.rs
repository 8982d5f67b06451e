//! A code object's names, and the line that a frame of it is at.

use std::sync::Arc;

use systrace_common::{
    incident::CodeCopy,
    python::{Memory as _, RawFrame},
};
use systrace_recording::{Frame, Language};

use super::{Python, lines};
use crate::{binary::until_nul, remote::Remote};

/// In a free-threaded 3.14, each thread may run its own copy of the bytecode.
const MAX_BYTECODE_COPIES: u64 = 1024;

#[derive(Debug)]
pub struct Code {
    name: Arc<str>,
    file: Arc<str>,
    first_line: i32,
    line_table: Vec<u8>,
    bytecode_bytes: u64,
    /// The interpreter's own glue, which no traceback shows.
    pub is_hidden: bool,
}

impl Code {
    /// `None` if the frame's code object is no longer there.
    pub fn read(python: &Python, memory: &Remote, frame: &RawFrame) -> Option<Self> {
        let (layout, objects, code) = (&python.layout, python.objects(memory), frame.code);
        // In place of the count, a freed object has its allocator's link, or the end of that list.
        let is_freed = !python.is_free_threaded
            && matches!(memory.word(code), 0 | 0x1_0000_0000..0x1_0000_0000_0000);
        (!is_freed
            && objects.is_a(code, "code")
            && frame.has_fingerprint(python.fingerprint(memory, code)))
        .then_some(())?;
        let instructions = memory.field(code, layout.objects.object_size) as u32;
        Some(Self {
            name: objects.string(memory.field(code, layout.objects.code_full_name))?.into(),
            file: objects.string(memory.field(code, layout.frames.code_file))?.into(),
            first_line: objects.int(code, layout.frames.code_first_line).cast_signed(),
            line_table: objects
                .bytes(memory.field(code, layout.frames.code_lines))
                .unwrap_or_default(),
            bytecode_bytes: 2 * u64::from(instructions),
            is_hidden: python.minor >= 11
                && objects.int(code, layout.code_first_traceable) >= instructions,
        })
    }

    /// From what eBPF has copied of a process that may be gone by now.
    pub fn copied(copy: &CodeCopy) -> Option<Self> {
        let [name, file] =
            [&copy.name[..], &copy.file].map(|it| String::from_utf8_lossy(until_nul(it)));
        (!name.is_empty()).then(|| Self {
            name: name.into(),
            file: file.into(),
            first_line: copy.first_line.cast_signed(),
            line_table: copy.lines.get(..copy.line_bytes as usize).unwrap_or_default().into(),
            bytecode_bytes: 2 * u64::from(copy.instructions),
            is_hidden: false,
        })
    }

    /// Roughly, the memory that this takes.
    pub fn bytes(&self) -> usize {
        2 * size_of::<Self>() + self.name.len() + self.file.len() + self.line_table.len()
    }

    pub fn describe(&self, python: &Python, memory: &Remote, frame: &RawFrame) -> Frame {
        let line = self.position(python, memory, frame).and_then(|position| {
            match u64::try_from(position) {
                Ok(position) => {
                    lines::line(python.minor, &self.line_table, self.first_line, position)
                }
                // It has not begun.
                Err(_) => Some(self.first_line),
            }
        });
        Frame {
            function: Some(self.name.clone()),
            file: Some(self.file.clone()),
            line: line.and_then(|line| line.try_into().ok()),
            lang: Language::Python,
            ..Frame::default()
        }
    }

    /// How many bytes into the bytecode the frame is.
    fn position(&self, python: &Python, memory: &Remote, frame: &RawFrame) -> Option<i64> {
        let (layout, index) = (&python.layout, i64::from(frame.instruction as i32));
        let within = |bytecode: u64| {
            let position = frame.instruction.wrapping_sub(bytecode).cast_signed();
            (-2..self.bytecode_bytes.cast_signed()).contains(&position).then_some(position)
        };
        match python.minor {
            ..=9 => Some(index),
            10 => Some(2 * index),
            _ => within(frame.code.wrapping_add(layout.code_bytecode.into())).or_else(|| {
                (layout.code_thread_bytecodes != 0).then_some(())?;
                // A count, and then that many pointers.
                let copies = memory.field(frame.code, layout.code_thread_bytecodes);
                let count = memory.word(copies).min(MAX_BYTECODE_COPIES) as u32;
                (1..=count).find_map(|index| within(memory.field(copies, 8 * index)))
            }),
        }
    }
}

impl Python {
    /// The frame that `copy` stands for, if it is an entry of a traceback.
    pub fn traceback_frame(&self, copy: &CodeCopy) -> Option<RawFrame> {
        let position = u64::try_from(copy.position).ok()?;
        let instruction = match self.minor {
            ..=9 => position,
            10 => position / 2,
            _ => copy.code.wrapping_add(self.layout.code_bytecode.into()).wrapping_add(position),
        };
        let CodeCopy { code, fingerprint, .. } = *copy;
        (code != 0).then_some(RawFrame { address: 0, code, instruction, fingerprint, marker: 0 })
    }
}
