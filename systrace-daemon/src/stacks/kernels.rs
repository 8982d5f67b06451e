//! Finding the name of a device kernel from what its launch shows.

use std::{ffi::CStr, sync::Arc};

use systrace_common::{event::MAX_TEXT, python::Memory as _};
use systrace_recording::{Value, arg};

use super::{
    Cache,
    names::{demangle, shorten},
    native::Process,
};
use crate::{
    binary::{Elf, Library, LibraryId},
    remote::Remote,
};

const MAX_NAME_BYTES: usize = 8192;
const MAX_FILES: usize = 16;
const STUB: &str = "__device_stub__";
const SLOT: &[u8] = b"__handle";

/// What a launch shows of its kernel.
#[derive(Debug, PartialEq)]
pub enum KernelRef {
    /// The name's address, and as much of it as was there at the call. The rest may have gone.
    Text { start: Vec<u8>, address: u64 },
    /// What was launched, and the launch's return address.
    Handle { handle: u64, caller: u64 },
}

#[derive(Default)]
pub struct KernelNames {
    /// From CUDA 13, the stub of each kernel keeps the handle that it launches in a variable.
    /// For each file, these are the variables' addresses with their kernels' mangled names.
    slots: Cache<LibraryId, Vec<(u64, Vec<u8>)>, MAX_FILES>,
}

impl KernelNames {
    /// Returns an argument for the launch: the name, or else where the launch came from.
    pub fn look_up(
        &mut self,
        mut process: Process<'_>,
        kernel: KernelRef,
    ) -> (&'static str, Value) {
        let memory = process.target.memory();
        let (name, caller) = match kernel {
            KernelRef::Text { start, address } => (text(start, address, &memory), 0),
            KernelRef::Handle { handle, caller } => {
                let name = process.symbol_at(handle).map(|name| name.replacen(STUB, "", 1).into());
                (name.or_else(|| self.in_a_slot(&mut process, handle, caller, &memory)), caller)
            }
        };
        match (name, process.locate(caller)) {
            (Some(name), _) => (arg::KERNEL, name.into()),
            (None, Some((mapping, _))) => ("launched_from", mapping.file_name().into()),
            (None, None) => ("kernel_unknown", true.into()),
        }
    }

    fn in_a_slot(
        &mut self,
        process: &mut Process<'_>,
        handle: u64,
        caller: u64,
        memory: &Remote,
    ) -> Option<Arc<str>> {
        let (mapping, library) = process.locate(caller).filter(|_| handle != 0)?;
        let bias = mapping.bias(&library)?;
        let slots = self.slots.get_or_insert(library.id, || slots_of(&library));
        let (_, name) =
            slots.iter().find(|(slot, _)| memory.word(slot.wrapping_add(bias)) == handle)?;
        Some(demangle(name))
    }
}

fn text(start: Vec<u8>, address: u64, memory: &Remote) -> Option<Arc<str>> {
    if (1..MAX_TEXT - 1).contains(&start.len()) {
        return Some(demangle(&start));
    }
    let mut bytes = vec![0; MAX_NAME_BYTES + 1];
    memory.read(address, &mut bytes[..MAX_NAME_BYTES]);
    let whole = CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes();
    match (whole.starts_with(&start) && !whole.is_empty(), start.is_empty()) {
        (true, _) => Some(demangle(whole)),
        (false, false) => Some(shorten(&format!("{}…", String::from_utf8_lossy(&start)))),
        (false, true) => None,
    }
}

fn slots_of(library: &Library) -> Vec<(u64, Vec<u8>)> {
    let is_slot = |name: &[u8]| name.ends_with(SLOT) && kernel_of(name).is_some();
    let symbols = Elf::open(&library.file).and_then(|elf| elf.symbols(is_slot)).unwrap_or_default();
    symbols.iter().filter_map(|slot| Some((slot.address, kernel_of(&slot.name)?))).collect()
}

/// A stub is called `__device_stub_` and the kernel's mangled name, after the length of all that.
fn kernel_of(slot: &[u8]) -> Option<Vec<u8>> {
    let slot = str::from_utf8(slot).ok()?;
    let at = slot.find(STUB)?;
    let digits = slot[..at].trim_end_matches(|letter: char| letter.is_ascii_digit()).len();
    let stub = slot[at..].get(..slot[digits..at].parse().ok()?)?;
    Some(stub.get(STUB.len() - 1..)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_named_after_its_kernel() {
        let kernel = kernel_of(b"_ZZL29__device_stub__ZN2at4fillEPfiPfiE8__handle").unwrap();
        assert_eq!(&*demangle(&kernel), "at::fill(float*, int)");
        assert_eq!([&b"__device_stub__x"[..], b"99__device_stub__x"].map(kernel_of), [None, None]);
    }
}
