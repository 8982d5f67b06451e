//! A process's environment as it is now.
//!
//! `/proc/PID/environ` shows only the memory that held it at exec: it lacks what was set since,
//! and a rewritten process title overwrites it. libc's `environ` points to the truth.

use std::{collections::HashMap, ffi::CStr, fs::File, os::unix::fs::FileExt as _};

use super::{Mapping, Target};
use crate::{
    binary::{Elf, Libraries, LibraryId},
    catalog::{Environment, Launchers},
};

const MAX_VARIABLES: usize = 16 << 10;
/// Enough for any listed variable. Longer ones are cut.
const MAX_ENTRY_BYTES: usize = 256;
const MAX_INITIAL_BYTES: u64 = 4 << 20;
const POINTERS_PER_READ: usize = 256;

/// Watches the environment of one program image.
#[derive(Default)]
pub struct LiveEnvironment {
    /// The process's memory, and the address of `environ` in it.
    source: Option<(File, u64)>,
    /// Setting a variable changes one of these, so the strings are read only then.
    pointers: Option<Vec<u64>>,
}

impl LiveEnvironment {
    /// Looks for `environ` in `code`. `symbols` remembers where each file has it.
    pub fn locate(
        &mut self,
        target: &Target,
        code: &[Mapping],
        libraries: &Libraries,
        symbols: &mut HashMap<LibraryId, Option<u64>>,
    ) {
        if self.source.is_some() {
            return;
        }
        let in_file = |mapping: &Mapping| {
            let library = target.library(mapping, libraries).ok()?;
            let is_environ = |name: &[u8]| matches!(name, b"environ" | b"__environ");
            let symbol = (*symbols
                .entry(library.id)
                .or_insert_with(|| Elf::open(&library.file).ok()?.variable(is_environ).ok()?))?;
            Some(mapping.bias(&library)?.wrapping_add(symbol))
        };
        // A program that refers to the variable has its own copy, and libc then uses that one.
        let is_program = target.is_program();
        let is_libc = |mapping: &&Mapping| {
            ["libc.so", "libc-2.", "ld-musl"]
                .iter()
                .any(|name| mapping.file_name().starts_with(name))
        };
        let address = code
            .iter()
            .find(|mapping| is_program(mapping))
            .into_iter()
            .chain(code.iter().find(is_libc))
            .find_map(in_file);
        self.source = address.and_then(|address| Some((target.process.mem().ok()?, address)));
    }

    /// The listed variables, if they may have changed since the last call.
    pub fn poll(&mut self, target: &Target, launchers: &Launchers) -> Option<Environment> {
        // An image that is gone reads as empty, which shows an exec whose event was dropped.
        if self
            .source
            .as_ref()
            .is_some_and(|(memory, address)| matches!(memory.read_at(&mut [0], *address), Ok(0)))
        {
            *self = Self::default();
        }
        let live = self
            .source
            .as_ref()
            .and_then(|(memory, address)| Some((memory, read_pointers(memory, *address)?)));
        match live {
            Some((_, pointers)) if self.pointers.as_ref() == Some(&pointers) => None,
            Some((memory, pointers)) => {
                let entries: Vec<_> = pointers
                    .iter()
                    .map(|&pointer| read_entry(memory, pointer))
                    .collect::<Option<_>>()?;
                self.pointers = Some(pointers);
                Some(launchers.select(entries))
            }
            None if self.pointers.is_some() => None,
            // A static program, or one whose libc is not set up yet.
            None => {
                let initial = target
                    .read("environ", MAX_INITIAL_BYTES)
                    .ok()
                    .filter(|bytes| !bytes.is_empty())?;
                self.pointers = Some(Vec::new());
                let entries = initial.split(|&byte| byte == 0);
                Some(
                    launchers
                        .select(entries.map(|entry| &entry[..entry.len().min(MAX_ENTRY_BYTES)])),
                )
            }
        }
    }
}

fn read_pointers(memory: &File, environ: u64) -> Option<Vec<u64>> {
    let mut array = [0; 8];
    memory.read_exact_at(&mut array, environ).ok()?;
    let array = u64::from_ne_bytes(array);
    let mut pointers = Vec::new();
    while pointers.len() < MAX_VARIABLES {
        let mut bytes = [0; 8 * POINTERS_PER_READ];
        let length = memory
            .read_at(&mut bytes, array.checked_add(8 * pointers.len() as u64)?)
            .ok()
            .filter(|&n| n >= 8)?;
        for &word in bytes[..length].as_chunks().0 {
            match u64::from_ne_bytes(word) {
                0 => return Some(pointers),
                pointer => pointers.push(pointer),
            }
        }
    }
    None
}

fn read_entry(memory: &File, pointer: u64) -> Option<Vec<u8>> {
    let mut bytes = [0; MAX_ENTRY_BYTES];
    let length = memory.read_at(&mut bytes, pointer).ok().filter(|&length| length > 0)?;
    Some(CStr::from_bytes_until_nul(&bytes[..length]).map_or(&bytes[..], CStr::to_bytes).to_vec())
}
