//! Finding out how each process's threads lead to TorchScript's interpreter.

use lru::LruCache;
use systrace_common::{python::Memory as _, torchscript::Locator};

use super::CACHE_SIZE;
use crate::{
    binary::{Elf, Libraries, Library, LibraryId},
    kernel::Interpreters,
    target::{Mapping, Target},
};

const LIBRARY: &str = "libtorch_cpu.so";
/// Later releases make it `static`, which changes its name.
const CURRENT_STATE: [&[u8]; 2] =
    [b"_ZN5torch3jit18tls_int_state_ptr_E", b"_ZN5torch3jitL18tls_int_state_ptr_E"];
/// In `InterpreterStateImpl`: a counted object's head, a mutex, and 152 bytes of other members.
const FRAMES: u32 = 16 + size_of::<libc::pthread_mutex_t>() as u32 + 152;

const IS_X86: bool = cfg!(target_arch = "x86_64");
/// In glibc's `tcbhead_t`, and the size of its `dtv_t`.
const TLS_TABLE: u32 = if IS_X86 { 8 } else { 0 };
const TLS_ENTRY_BYTES: u32 = 16;
const MAX_MODULES: u64 = 1 << 16;

/// What one build of the library says of itself.
#[derive(Clone, Copy)]
struct Build {
    variable: u32,
    relocation: u64,
}

pub struct TorchScripts {
    table: Interpreters<Locator>,
    builds: LruCache<LibraryId, Option<Build>>,
}

impl Build {
    fn of(library: &Library) -> Option<Self> {
        let elf = Elf::open(&library.file).ok()?;
        let variable = elf.thread_local(|name| CURRENT_STATE.contains(&name))?.try_into().ok()?;
        Some(Self { variable, relocation: elf.tls_relocation()? })
    }
}

impl TorchScripts {
    pub fn new(table: Interpreters<Locator>) -> Self {
        Self { table, builds: LruCache::sparse(CACHE_SIZE) }
    }

    /// Enters the process in the eBPF programs' table, once the loader has relocated PyTorch.
    pub fn locate(&mut self, target: &Target, code: &[Mapping], libraries: &Libraries) {
        if let Some(locator) = self.locator(target, code, libraries)
            && self.table.insert(target.pid, locator).is_ok()
        {
            target.image().torchscript = Some(locator);
        }
    }

    /// Forgets a process that has exited, or runs another program.
    pub fn release(&mut self, target: &Target) {
        if target.image().torchscript.take().is_some() {
            self.table.remove(target.pid);
        }
    }

    fn locator(&mut self, target: &Target, code: &[Mapping], all: &Libraries) -> Option<Locator> {
        let mapping = code.iter().find(|mapping| mapping.file_name() == LIBRARY)?;
        let library = target.library(mapping, all).ok()?;
        let Build { variable, relocation } =
            (*self.builds.get_or_insert(library.id, || Build::of(&library)))?;
        let (memory, slot) = (target.memory(), relocation.wrapping_add(mapping.bias(&library)?));
        // On aarch64 the slot is a descriptor, whose argument starts with the module's number.
        let module = memory.word(if IS_X86 { slot } else { memory.field(slot, 8) });
        let entry = (1..MAX_MODULES).contains(&module).then_some(module as u32)?;
        let entry = entry * TLS_ENTRY_BYTES;
        Some(Locator {
            tls_table: TLS_TABLE,
            tls_entry: entry,
            tls_offset: variable,
            frames: FRAMES,
        })
    }
}
