//! A process's native code, as unwinding and naming need it. What is learned of a file serves
//! every process that maps it, and outlives them.

use std::{os::unix::fs::FileExt as _, rc::Rc, sync::Arc};

use systrace_recording::Frame;

use super::{
    Cache,
    symbol_protocol::Symbol,
    symbols::{MappedLibrary, Symbols},
    unwind::{Code, NativeFrame},
};
use crate::{
    binary::{CallFrames, Callee, Elf, Libraries, Library, LibraryId, Rule, last_call},
    target::{Mapping, Target, mapping_at},
};

const MAX_FILES: usize = 256;
const MAX_BYTES: usize = 96 << 20;
const MAX_ADDRESSES: usize = 100_000;

/// The functions at one address, innermost first: those that were inlined, and then the real one.
pub type Functions = Rc<[Frame]>;

pub struct Files {
    libraries: Arc<Libraries>,
    symbols: Symbols,
    call_frames: Cache<LibraryId, Option<CallFrames>, MAX_BYTES>,
    /// The remaining caches are keyed by offset in the file.
    rules: Cache<(LibraryId, u64), Option<Rc<Rule>>, MAX_ADDRESSES>,
    calls: Cache<(LibraryId, u64), Option<Callee>, MAX_ADDRESSES>,
    functions: Cache<(LibraryId, u64, bool), Functions, MAX_ADDRESSES>,
}

pub struct Process<'a> {
    pub files: &'a mut Files,
    pub target: &'a Target,
    pub code: Arc<[Mapping]>,
}

impl Files {
    pub fn new(libraries: Arc<Libraries>) -> Self {
        let (symbols, call_frames, rules, calls, functions) = Default::default();
        Self { libraries, symbols, call_frames, rules, calls, functions }
    }
}

impl Process<'_> {
    /// A library can run before the tracker has noticed it. Returns whether the code has changed.
    pub fn refresh(&mut self) -> bool {
        let code = self.target.current_code();
        !Arc::ptr_eq(&std::mem::replace(&mut self.code, code), &self.code)
    }

    pub fn library_of(&self, frame: &NativeFrame) -> Option<LibraryId> {
        Some(self.locate(frame.address?)?.1.id)
    }

    /// What cannot be found out is left empty.
    pub fn name(&mut self, frame: &NativeFrame) -> Functions {
        let located = frame.address.and_then(|at| Some((at, mapping_at(&self.code, at)?)));
        let Some((address, mapping)) = located else { return [Frame::default()].into() };
        let offset = mapping.offset_of(address);
        let module = Some(mapping.path.clone());
        let place = || Frame { module: module.clone(), offset: Some(offset), ..Frame::default() };
        let Ok(library) = self.target.library(mapping, &self.files.libraries) else {
            return [place()].into();
        };
        let Files { functions, symbols, .. } = &mut *self.files;
        let mapped = MappedLibrary { library: &library, pid: self.target.pid, path: &mapping.path };
        let look_up = || {
            // One byte back is inside the call, which may be its line's last instruction.
            let found = symbols.look_up(mapped, offset.saturating_sub(frame.is_return.into()));
            let frame = |Symbol { function, file, line }| Frame { function, file, line, ..place() };
            if found.is_empty() { [place()].into() } else { found.into_iter().map(frame).collect() }
        };
        functions.get_or_insert((library.id, offset, frame.is_return), look_up).clone()
    }

    /// The function or variable at `address`. A file's data follows its code.
    pub fn symbol_at(&mut self, address: u64) -> Option<Arc<str>> {
        let mapping = self.code.iter().rfind(|mapping| mapping.addresses.start <= address)?;
        let library = self.target.library(mapping, &self.files.libraries).ok()?;
        let in_file = address.wrapping_sub(mapping.bias(&library)?);
        let offset = Elf::open(&library.file).ok()?.rest_of_segment(in_file)?.start;
        let mapped = MappedLibrary { library: &library, pid: self.target.pid, path: &mapping.path };
        self.files.symbols.look_up(mapped, offset).pop()?.function
    }

    pub fn locate(&self, address: u64) -> Option<(&Mapping, Arc<Library>)> {
        let mapping = mapping_at(&self.code, address)?;
        Some((mapping, self.target.library(mapping, &self.files.libraries).ok()?))
    }
}

impl Code for Process<'_> {
    fn contains(&self, address: u64) -> bool {
        mapping_at(&self.code, address).is_some()
    }

    fn rule(&mut self, address: u64) -> Option<Rc<Rule>> {
        let (mapping, library) = self.locate(address)?;
        let (key, bias) = ((library.id, mapping.offset_of(address)), mapping.bias(&library));
        if let Some(known) = self.files.rules.get(&key) {
            return known.clone();
        }
        // A file's weight grows with what has been read of it.
        let known = self.files.call_frames.remove(&key.0);
        let mut frames = known.unwrap_or_else(|| CallFrames::open(library));
        let rule = frames.as_mut().and_then(|frames| frames.rule(address.wrapping_sub(bias?)));
        let bytes = frames.as_ref().map_or(0, |frames| frames.bytes_read);
        self.files.call_frames.insert(key.0, frames, bytes.max(MAX_BYTES / MAX_FILES));
        self.files.rules.get_or_insert(key, || rule.map(Rc::new)).clone()
    }

    fn call_before(&mut self, address: u64) -> Option<Callee> {
        let (mapping, library) = self.locate(address)?;
        let offset = mapping.offset_of(address);
        *self.files.calls.get_or_insert((library.id, offset), || {
            let mut before = [0; 8];
            library.file.read_exact_at(&mut before, offset.wrapping_sub(8)).ok()?;
            last_call(before)
        })
    }
}
