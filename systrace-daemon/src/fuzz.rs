//! The bodies of the fuzz targets in `fuzz/`, for the parsers of a job's files and memory.
//!
//! No input may make one panic, hang or take much memory. Each returns how many things it could
//! read, so that a test can tell that a seed gets past the headers.

use std::{
    fs::File,
    io::Write as _,
    sync::{Arc, LazyLock},
};

use rustix::fs::{MemfdFlags, memfd_create};
use systrace_common::python::RawFrame;

use crate::{
    binary::{self, CallFrames, Elf, Ends, Libraries, Library, SymbolIndex},
    catalog::{Catalog, Entry},
    python::{self, Build, Code, Modules, Python},
    remote::Remote,
};

/// Bounds the work for one input, so that a timeout points at a parser.
const MAX_FUNCTIONS: usize = 24;
/// In the input of [`python_objects`], a word with this upper half points into the input itself.
const POINTER_TAG: u64 = 0x7a7a_7a7a;

static CATALOG: LazyLock<Catalog> =
    LazyLock::new(|| Catalog::load(Vec::new(), &[]).expect("the built-in catalog is valid"));

fn library(contents: &[u8]) -> Arc<Library> {
    let mut file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).expect("a file"));
    file.write_all(contents).expect("room for the input");
    Libraries::default().open(&file).expect("a regular file")
}

/// Reads a file's symbols, and finds the exits and jump routes of its functions.
pub fn elf(input: &[u8]) -> usize {
    let library = library(input);
    let Ok(elf) = Elf::open(&library.file) else { return 0 };
    elf.has_debug_information();
    Build::of(&library);
    let groups = CATALOG.groups.iter().filter(|group| group.runtime.is_none());
    binary::plan(&library, &Vec::from_iter(groups), &CATALOG);
    let (index, mut frames) = (SymbolIndex::new(&elf), CallFrames::open(library.clone()));
    let mut count = 0;
    for function in elf.functions(|_| true).unwrap_or_default().iter().take(MAX_FUNCTIONS) {
        let extent = function.address..function.address.wrapping_add(function.size);
        if let Some((_, found)) =
            index.as_ref().ok().and_then(|it| it.at(&library.file, extent.start))
        {
            assert!(found.contains(&extent.start));
        }
        let Ok(ends) = Ends::of(&elf, frames.as_mut(), extent) else { continue };
        let offset = elf.code_offset(function.address, function.size).expect("it was decoded");
        elf.load_bias(function.address, offset);
        elf.address_of(offset);
        let code = elf.bytes(offset, function.size).expect("it was decoded");
        // A probe outside the function could land in the middle of another's instruction.
        assert!(binary::exits(&code).iter().flatten().all(|&(at, _)| at < function.size));
        assert!(ends.returns.iter().all(|&at| at < input.len() as u64));
        code.last_chunk().map(|&last| binary::last_call(last));
        count += 1;
    }
    count
}

/// Looks up the unwinding rules of a file's functions.
pub fn eh_frame(input: &[u8]) -> usize {
    let library = library(input);
    let Some(mut frames) = CallFrames::open(library.clone()) else { return 0 };
    let functions = Elf::open(&library.file).and_then(|elf| elf.functions(|_| true));
    let mut count = 0;
    for function in functions.unwrap_or_default().iter().take(MAX_FUNCTIONS) {
        frames.cold_part(function.address);
        for address in [0, function.size / 2].map(|it| function.address.wrapping_add(it)) {
            assert!(frames.extent(address).is_none_or(|extent| extent.contains(&address)));
            let rule = frames.rule(address);
            count +=
                usize::from(rule.is_some_and(|it| it.is_root() || it.return_offset().is_some()));
        }
    }
    count
}

/// Reads a file's USDT notes and their arguments, and plans the catalog's probes on them.
pub fn usdt(input: &[u8]) -> usize {
    let library = library(input);
    let groups = CATALOG.groups.iter().filter(|group| group.runtime.is_none());
    binary::plan(&library, &Vec::from_iter(groups), &CATALOG);
    let markers = Elf::open(&library.file).and_then(|elf| binary::markers(&elf));
    let arguments = markers.iter().flatten().flat_map(|it| (0..4).map(|index| it.argument(index)));
    arguments.flatten().count()
}

/// Reads the input as a Python's memory, and looks up `m@C@method` and `m@function@inner` in it.
///
/// Its first words are the minor version, the interpreter's address, a thread's address, and an
/// offset into the bytecode of whatever is found.
pub fn python_objects(input: &[u8]) -> usize {
    let mut words: Vec<u64> = input.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
    let base = words.as_ptr() as u64;
    for word in words.iter_mut().filter(|word| **word >> 32 == POINTER_TAG) {
        *word = base + u64::from(*word as u32);
    }
    let [version, interpreter, thread, position, ..] = *std::hint::black_box(&*words) else {
        return 0;
    };
    let is_free_threaded = version & 0x100 != 0;
    let Some(python) = Python::at(interpreter, version as u8, is_free_threaded) else { return 0 };
    let memory = Remote::new(std::process::id());
    python.spawn_index(&memory, &CATALOG.spawners);
    let mut frames = python.frames(&memory, thread).frames;
    frames.truncate(MAX_FUNCTIONS);

    let mut modules = Modules::default();
    modules.refresh(&python, &memory, true);
    for entry in ["m@C@method", "m@function@inner"] {
        let entry: Entry = entry.parse().expect("a valid entry");
        let Ok(found) = modules.find(&python, &memory, &entry) else { continue };
        let instruction = found.code.wrapping_add(position);
        frames.push(RawFrame { code: found.code, instruction, ..RawFrame::default() });
    }
    let describe = |it| Some(Code::read(&python, &memory, it)?.describe(&python, &memory, it));
    frames.iter().filter_map(describe).count()
}

/// Reads the input as a first line and a line table, in each of CPython's formats.
pub fn python_lines(input: &[u8]) -> usize {
    let Some((&first_line, table)) = input.split_first_chunk() else { return 0 };
    let line = |minor, at| python::line(minor, table, i32::from_le_bytes(first_line), at);
    let positions = [0, 2, table.len() as u64, u64::MAX];
    (9..=11).flat_map(|minor| positions.map(|at| line(minor, at))).flatten().count()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// glibc has functions and unwinding rules on every distribution.
    fn libc() -> Vec<u8> {
        let code = crate::target::Target::open(std::process::id()).unwrap().refresh_code();
        let mapping = code.iter().find(|it| it.file_name().starts_with("libc.so")).unwrap();
        std::fs::read(&*mapping.path).unwrap()
    }

    #[test]
    fn a_real_library_gets_past_the_headers() {
        let libc = libc();
        assert!(elf(&libc) > 10 && eh_frame(&libc) > 10);
        assert_eq!([elf, eh_frame, usdt].map(|target| target(&libc[..100])), [0; 3]);
    }

    #[test]
    fn a_note_gives_its_arguments() {
        let mut file = std::fs::read("/bin/true").unwrap();
        let text = b"a\0b\x008@%rdi 8@x0\0";
        let header = [8, 24 + text.len() as u32, 3].map(u32::to_le_bytes).concat();
        let note = [&header[..], b"stapsdt\0", &[0; 24], text].concat();
        // The first section header is unused, so it can describe the note.
        let sections = usize::from_le_bytes(*file[0x28..].first_chunk().unwrap());
        let section = [7 << 32, 0, 0, file.len(), note.len()].map(usize::to_le_bytes).concat();
        file[sections..][..section.len()].copy_from_slice(&section);
        assert_eq!(usdt(&[file, note].concat()), 1);
    }

    #[test]
    fn a_frame_of_python_3_11_is_described() {
        let (interpreter, thread, frame, code, r#type, text) = (8, 10, 20, 30, 60, 90);
        let at = |index: usize| POINTER_TAG << 32 | (8 * index as u64);
        let mut words = [0; 100];
        words[..3].copy_from_slice(&[11, at(interpreter), at(thread)]);
        // The thread leads to its frame by way of a `cframe`.
        (words[thread + 7], words[thread + 1], words[frame + 4]) =
            (at(thread), at(frame), at(code));
        (words[code], words[code + 1]) = (1, at(r#type));
        (words[code + 14], words[code + 16]) = (at(text), at(text));
        // One type serves as `code` by its name, and as `str` by its flags.
        (words[r#type], words[r#type + 3]) = (u64::from_le_bytes(*b"code\0\0\0\0"), at(r#type));
        (words[r#type + 21], words[text + 1], words[text + 4]) = (1 << 28, at(r#type), 0b110_0100);
        assert_eq!(python_objects(bytemuck::cast_slice(&words)), 1);
        assert_eq!(python_lines(&[7, 0, 0, 0, 0x80, 0]), 8);
    }
}
