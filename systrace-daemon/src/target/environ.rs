//! A process's environment as it is now.
//!
//! `/proc/PID/environ` shows only the memory that held it at exec: it lacks what was set since,
//! and a rewritten process title overwrites it. libc's `environ` points to the current variables.

use std::{fs::File, os::unix::fs::FileExt as _};

use super::{Mapping, Target};
use crate::{
    binary::{Libraries, until_nul},
    catalog::{Environment, Launchers},
};

const LIBC_PREFIXES: [&str; 3] = ["libc.so", "libc-2.", "ld-musl"];
const MAX_VARIABLES: usize = 16 << 10;
/// This is enough for any variable that the catalog lists. Longer entries are cut.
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
    /// Looks for `environ` in `code`.
    pub fn locate(&mut self, target: &Target, code: &[Mapping], libraries: &Libraries) {
        if self.source.is_some() {
            return;
        }
        let in_file = |mapping: &Mapping| {
            let library = target.library(mapping, libraries).ok()?;
            Some(library.environ()?.wrapping_add(mapping.bias(&library)?))
        };
        // A program that refers to the variable has its own copy, and libc then uses that one.
        let is_program = target.is_program();
        let is_libc =
            |it: &&Mapping| LIBC_PREFIXES.iter().any(|name| it.file_name().starts_with(name));
        let files = [code.iter().find(|it| is_program(it)), code.iter().find(is_libc)];
        let address = files.into_iter().flatten().find_map(in_file);
        self.source = address.and_then(|address| Some((target.process.mem().ok()?, address)));
    }

    /// The listed variables, if they may have changed since the last call.
    pub fn poll(&mut self, target: &Target, launchers: &Launchers) -> Option<Environment> {
        // After an exec whose event was dropped, the old memory reads as empty.
        if let Some((memory, address)) = &self.source
            && matches!(memory.read_at(&mut [0], *address), Ok(0))
        {
            *self = Self::default();
        }
        if let Some((memory, address)) = &self.source
            && let Some(pointers) = read_pointers(memory, *address)
        {
            (self.pointers.as_ref() != Some(&pointers)).then_some(())?;
            let entries: Option<Vec<_>> =
                pointers.iter().map(|&it| read_entry(memory, it)).collect();
            let environment = launchers.select(entries?);
            self.pointers = Some(pointers);
            return Some(environment);
        }
        // A static program, or one whose libc is not set up yet, is read once from `/proc`.
        self.pointers.is_none().then_some(())?;
        let initial = target.read("environ", MAX_INITIAL_BYTES).ok().filter(|it| !it.is_empty())?;
        self.pointers = Some(Vec::new());
        let entries = initial.split(|&byte| byte == 0);
        Some(launchers.select(entries.map(|entry| &entry[..entry.len().min(MAX_ENTRY_BYTES)])))
    }
}

fn read_pointers(memory: &File, environ: u64) -> Option<Vec<u64>> {
    let mut array = [0; 8];
    memory.read_exact_at(&mut array, environ).ok()?;
    let array = u64::from_ne_bytes(array);
    let mut pointers = Vec::new();
    while pointers.len() < MAX_VARIABLES {
        let mut bytes = [0; 8 * POINTERS_PER_READ];
        let address = array.checked_add(8 * pointers.len() as u64)?;
        let length = memory.read_at(&mut bytes, address).ok().filter(|&length| length >= 8)?;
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
    Some(until_nul(&bytes[..length]).to_vec())
}
