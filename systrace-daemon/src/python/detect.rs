//! Finding CPython in a process, and its version. Even stripped builds export all that this needs.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context as _, Result, bail, ensure};
use systrace_common::python::{Gil, Memory as _};

use super::{Python, layout::Layout, objects::Objects};
use crate::{
    binary::{CallFrames, Elf, Library, LibraryId},
    remote::Remote,
};

/// Every CPython has this function.
const EVAL_CODE: &str = "PyEval_EvalCode";
const EVAL_LOOP: &str = "_PyEval_EvalFrameDefault";
const RUNTIME: &str = "_PyRuntime";
const CODE_TYPE: &str = "PyCode_Type";
/// This symbol exists from 3.11.
const VERSION: &str = "Py_Version";
/// Before 3.11, the newest of these functions that a build has gives its version.
const FIRST_FUNCTIONS: [(&str, u8); 4] = [
    ("PyAIter_Check", 10),
    ("PyFrame_GetBack", 9),
    ("PyCode_NewWithPosOnlyArgs", 8),
    ("PyContext_New", 7),
];
/// Layouts are frozen from the first release candidate.
const RELEASE_CANDIDATE: u8 = 0xc0;
/// From 3.13, `_PyRuntime` starts with a cookie, the version and this flag.
const FREE_THREADED_OFFSET: u32 = 16;

/// A file that holds CPython.
#[derive(Debug)]
pub struct Build {
    id: LibraryId,
    symbols: HashMap<&'static str, u64>,
    /// The starts of the eval loop and of its split-off part.
    eval_loop: Vec<u64>,
}

/// A build that is loaded in a process.
#[derive(Clone, Debug)]
pub struct Runtime {
    pub build: Arc<Build>,
    pub load_bias: u64,
}

impl Build {
    pub fn of(library: &Arc<Library>) -> Option<Self> {
        let names = [EVAL_CODE, EVAL_LOOP, RUNTIME, CODE_TYPE, VERSION];
        let all_names = || names.into_iter().chain(FIRST_FUNCTIONS.map(|(name, _)| name));
        let known = |name: &[u8]| all_names().find(|it| it.as_bytes() == name);
        let found = Elf::open(&library.file).ok()?.symbols(|name| known(name).is_some()).ok()?;
        let symbols: HashMap<_, _> =
            found.iter().filter_map(|it| Some((known(&it.name)?, it.address))).collect();
        symbols.get(EVAL_CODE)?;
        let hot = symbols.get(EVAL_LOOP).copied();
        let cold = hot.and_then(|hot| CallFrames::open(library.clone())?.cold_part(hot));
        Some(Self { id: library.id, symbols, eval_loop: hot.into_iter().chain(cold).collect() })
    }
}

impl Runtime {
    /// The main interpreter, or `None` until it has started.
    pub fn python(&self, memory: &Remote) -> Result<Option<Python>> {
        let Some(minor) = self.minor_version(memory)? else { return Ok(None) };
        let runtime = self.address(RUNTIME);
        let published = |offset| runtime.map_or(0, |runtime| memory.field(runtime, offset));
        let is_free_threaded = minor >= 13 && published(FREE_THREADED_OFFSET) != 0;
        let version = format!("3.{minor}{}", if is_free_threaded { "t" } else { "" });
        let unusual = || format!("this build of Python {version} is not laid out as usual");
        let layout = Layout::of(&version, published)
            .with_context(|| unsupported(&version))?
            .with_context(unusual)?;
        let runtime =
            runtime.with_context(|| format!("this Python {version} hides its symbol {RUNTIME}"))?;

        let objects = Objects { minor, layout: &layout, memory };
        let Some(address) = main_interpreter(memory, runtime, &layout) else { return Ok(None) };
        let Some(thread) = objects.pointer(address, layout.interpreter_threads) else {
            return Ok(None);
        };
        ensure!(
            memory.field(thread, layout.thread_interpreter) == address
                && self.address(CODE_TYPE).is_none_or(|code| objects.is_named(code, "code")),
            unusual()
        );
        let eval_loop = (self.build.id, self.build.eval_loop.clone());
        let collecting = collecting_flag(memory, runtime, address, &layout);
        Ok(Some(Python {
            minor,
            is_free_threaded,
            address,
            collecting,
            gil: gil(memory, runtime, address, &layout),
            layout,
            runtime,
            eval_loop,
        }))
    }

    /// An address inside CPython's code.
    pub fn code_address(&self) -> Option<u64> {
        self.address(EVAL_CODE)
    }

    /// `None` while the file is only partly mapped.
    fn minor_version(&self, memory: &Remote) -> Result<Option<u8>> {
        let Some(version) = self.address(VERSION) else {
            let newest = FIRST_FUNCTIONS.iter().find(|(name, _)| self.address(name).is_some());
            return newest
                .map(|&(_, minor)| Some(minor))
                .with_context(|| unsupported("3.6 or older"));
        };
        match (memory.word(version) as u32).to_be_bytes() {
            [0, ..] => Ok(None),
            [3, minor, _, RELEASE_CANDIDATE..=u8::MAX] => Ok(Some(minor)),
            [3, minor, ..] => bail!(unsupported(&format!("3.{minor} alpha or beta"))),
            [major, minor, ..] => bail!(unsupported(&format!("{major}.{minor}"))),
        }
    }

    fn address(&self, symbol: &str) -> Option<u64> {
        Some(self.build.symbols.get(symbol)?.wrapping_add(self.load_bias))
    }
}

impl Python {
    /// False once the process has shut it down.
    pub fn is_running(&self, memory: &Remote) -> bool {
        main_interpreter(memory, self.runtime, &self.layout) == Some(self.address)
    }
}

/// In `_PyRuntime`, the pointer to the main interpreter follows the head of the list.
fn main_interpreter(memory: &Remote, runtime: u64, layout: &Layout) -> Option<u64> {
    Some(memory.field(runtime, layout.runtime_interpreters + 8)).filter(|&address| address != 0)
}

fn collecting_flag(
    memory: &Remote,
    runtime: u64,
    interpreter: u64,
    layout: &Layout,
) -> Option<u64> {
    let (owner, offset) = if layout.runtime_gc == 0 {
        (interpreter, layout.interpreter_gc)
    } else {
        (runtime, layout.runtime_gc)
    };
    let at = |field: u32| owner.wrapping_add(u64::from(offset) + u64::from(field));
    // Where the build does not publish the place, a pointer into itself confirms it.
    let is_there = layout.gc_youngest_pointer == 0
        || memory.word(at(layout.gc_youngest_pointer)) == at(layout.gc_youngest);
    is_there.then(|| at(layout.gc_collecting))
}

/// `None` unless the memory at the expected place looks like a GIL.
fn gil(memory: &Remote, runtime: u64, interpreter: u64, layout: &Layout) -> Option<Gil> {
    let address = match layout.runtime_gil {
        0 => memory.field(interpreter, layout.interpreter_gil_pointer),
        offset => runtime.wrapping_add(offset.into()),
    };
    let at = |field: u32| address.wrapping_add(field.into());
    let is_sound = (1..1 << 40).contains(&memory.word(at(layout.gil_interval)))
        && (-1..=1).contains(&(memory.word(at(layout.gil_locked)) as i32));
    let start = at(layout.gil_futexes);
    let bytes = 2 * (size_of::<libc::pthread_cond_t>() + size_of::<libc::pthread_mutex_t>());
    let end = start.wrapping_add(bytes as u64);
    let (holder, switches) = (at(layout.gil_holder), at(layout.gil_switches));
    is_sound.then_some(Gil { start, end, holder, switches })
}

fn unsupported(version: &str) -> String {
    let known = Layout::known_versions();
    format!("Python {version} is not supported. systrace reads CPython {known}")
}
