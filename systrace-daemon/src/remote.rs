//! Reading another process's memory.
//!
//! `process_vm_readv` refuses a device's mappings, so a wild pointer cannot touch hardware.

use std::{cell::RefCell, io::IoSliceMut, num::NonZeroUsize};

use lru::LruCache;
use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use systrace_common::python::Memory;

/// Fields of one object lie close together, so one system call fetches them all.
const LINE_WORDS: usize = 64;
const LINE_BYTES: u64 = 8 * LINE_WORDS as u64;
const MAX_LINES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// A process's memory. Words are cached, so one of these serves only one short piece of work.
pub struct Remote {
    pid: Pid,
    lines: RefCell<LruCache<u64, [u64; LINE_WORDS]>>,
}

impl Remote {
    pub fn new(pid: u32) -> Self {
        Self { pid: Pid::from_raw(pid.cast_signed()), lines: LruCache::sparse(MAX_LINES).into() }
    }

    /// Fills `into` as far as the memory can be read, and returns how far that is.
    pub fn read(&self, address: u64, into: &mut [u8]) -> usize {
        let remote = RemoteIoVec { base: address as usize, len: into.len() };
        process_vm_readv(self.pid, &mut [IoSliceMut::new(into)], &[remote]).unwrap_or(0)
    }

    pub fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        (self.read(address, &mut bytes) == length).then_some(bytes)
    }

    fn aligned_word(&self, address: u64) -> u64 {
        let start = address - address % LINE_BYTES;
        let read = || {
            let mut line = [0; LINE_WORDS];
            self.read(start, bytemuck::bytes_of_mut(&mut line));
            line
        };
        self.lines.borrow_mut().get_or_insert(start, read)[(address - start) as usize / 8]
    }
}

impl Memory for Remote {
    fn word(&self, address: u64) -> u64 {
        let (low, shift) = (self.aligned_word(address), address % 8 * 8);
        if shift == 0 {
            return low;
        }
        low >> shift | self.aligned_word(address.wrapping_add(8)) << (64 - shift)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_words_at_any_alignment_and_zero_where_there_is_no_memory() {
        let bytes: Vec<u8> = (0..=255).cycle().take(1200).collect();
        let memory = Remote::new(std::process::id());
        for (address, expected) in (bytes.as_ptr() as u64..).zip(bytes.windows(8)) {
            assert_eq!(memory.word(address).to_le_bytes(), expected);
        }
        assert_eq!([memory.word(0), memory.word(u64::MAX - 3)], [0, 0]);
        assert_eq!(memory.bytes(8, 1), None);
    }
}
