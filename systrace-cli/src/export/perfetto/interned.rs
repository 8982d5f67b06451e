//! What a sequence of packets has spelled out once, and then refers to by number.

use foldhash::HashMap;
use systrace_analysis::labels;
use systrace_recording::{Frame, Language, Stack};

use super::schema::{self, Callstack, InternedData, InternedName, Mapping};
use crate::export::number;

/// Names that never repeat, such as those of steps, must not grow without bound.
const MAX_ENTRIES: usize = 1 << 16;

#[derive(Default)]
pub struct Names(HashMap<String, u64>);

impl Names {
    pub fn intern(&mut self, name: &str, new: &mut Vec<InternedName>) -> u64 {
        self.0.get(name).copied().unwrap_or_else(|| {
            number(&mut self.0, name.into(), |iid| {
                new.push(InternedName { iid, name: name.into() })
            })
        })
    }
}

#[derive(Default)]
pub struct Interned {
    pub names: Names,
    pub categories: Names,
    pub annotations: Names,
    /// Stacks go by these numbers of their frames.
    frame_keys: HashMap<Frame, u64>,
    stack_texts: HashMap<Vec<u64>, u64>,
    functions: Names,
    paths: Names,
    mappings: HashMap<u64, u64>,
    frames: HashMap<(u64, u64), u64>,
    callstacks: HashMap<Vec<u64>, u64>,
}

impl Interned {
    pub fn is_full(&self) -> bool {
        self.names.0.len().max(self.stack_texts.len()).max(self.callstacks.len()) >= MAX_ENTRIES
    }

    /// A stack as an annotation, a frame to a line.
    pub fn stack_text(&mut self, stack: &Stack, new: &mut InternedData) -> u64 {
        let key =
            stack.iter().map(|frame| number(&mut self.frame_keys, frame.clone(), drop)).collect();
        number(&mut self.stack_texts, key, |iid| {
            let name = stack.iter().map(Frame::located).collect::<Vec<_>>().join("\n");
            new.debug_annotation_string_values.push(InternedName { iid, name });
        })
    }

    pub fn callstack(&mut self, stack: &Stack, new: &mut InternedData) -> u64 {
        let frame_ids: Vec<_> = stack.iter().rev().map(|frame| self.frame(frame, new)).collect();
        number(&mut self.callstacks, frame_ids.clone(), |iid| {
            new.callstacks.push(Callstack { iid, frame_ids })
        })
    }

    fn frame(&mut self, frame: &Frame, new: &mut InternedData) -> u64 {
        let module = match frame.lang {
            Language::Python => "python",
            Language::Kernel => "kernel",
            Language::Native => {
                frame.module.as_deref().map_or("unknown", systrace_recording::words::file_name)
            }
        };
        let path = self.paths.intern(module, &mut new.mapping_paths);
        let mapping_id = number(&mut self.mappings, path, |iid| {
            new.mappings.push(Mapping { iid, path_string_ids: vec![path] })
        });
        let function_name_id =
            self.functions.intern(&labels::summed(frame), &mut new.function_names);
        number(&mut self.frames, (function_name_id, mapping_id), |iid| {
            new.frames.push(schema::Frame { iid, function_name_id, mapping_id });
        })
    }
}
