//! The child process that gives addresses their names.
//!
//! To read debug information, blazesym maps a file, trusts its sizes, and opens whatever its debug
//! links name. A job's files can be anything, so here they can crash or hang only a process that is
//! easily replaced.

use std::{
    cell::OnceCell,
    collections::HashMap,
    fs::File,
    io::{self, Write as _},
    ops::Range,
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use blazesym::symbolize::{
    CodeInfo, Input, Symbolized, Symbolizer,
    source::{self, Source},
};
use nix::{
    sys::{
        prctl::set_pdeathsig,
        resource::{Resource, setrlimit},
        signal::Signal,
    },
    unistd::{Gid, Uid, setfsgid, setfsuid, setgroups},
};
use serde::{Deserialize, Serialize};

use super::names::{demangle, shorten};
use crate::binary::{Elf, SymbolIndex, path_of};

/// The hidden option that starts it.
pub const OPTION: &str = "symbol-server";
const MAX_HEAP_BYTES: u64 = 1 << 30;
const MAX_INLINED: usize = 64;
const NOBODY: u32 = 65534;

/// One line of input.
#[derive(Deserialize, Serialize)]
pub struct Question {
    /// Leads to the same file for as long as this process lives.
    pub path: PathBuf,
    pub offset: u64,
    pub with_debug_information: bool,
}

/// One line of output.
#[derive(Default, Deserialize, Serialize)]
pub struct Answer {
    /// Innermost first.
    pub symbols: Vec<Symbol>,
    /// The offsets that are known to have the same answer.
    pub offsets: Range<u64>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Symbol {
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
}

pub fn serve() -> Result<()> {
    set_pdeathsig(Signal::SIGKILL)?;
    setrlimit(Resource::RLIMIT_DATA, MAX_HEAP_BYTES, MAX_HEAP_BYTES)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // A user namespace may forbid this.
    let _ = setgroups(&[]);
    let symbolizer = Symbolizer::builder().enable_auto_reload(false).build();
    let mut files = HashMap::new();
    for line in io::stdin().lines() {
        let question: Question = serde_json::from_str(&line?)?;
        let file = files.entry(question.path.clone()).or_insert_with_key(|path| Known::open(path));
        let answer = file.as_ref().and_then(|file| file.answer(&symbolizer, &question));
        writeln!(io::stdout(), "{}", serde_json::to_string(&answer.unwrap_or_default())?)?;
    }
    Ok(())
}

struct Known {
    file: File,
    has_debug_information: bool,
    index: OnceCell<Option<SymbolIndex>>,
}

impl Known {
    fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let has_debug_information = Elf::open(&file).ok()?.has_debug_information();
        Some(Self { file, has_debug_information, index: OnceCell::new() })
    }

    fn answer(&self, symbolizer: &Symbolizer, question: &Question) -> Option<Answer> {
        let Self { file, has_debug_information, index } = self;
        if *has_debug_information
            && question.with_debug_information
            && let Some(symbols) = as_its_owner(file, || lines(symbolizer, file, question.offset))
        {
            return Some(Answer { symbols, offsets: 0..0 });
        }
        // blazesym would map the table and its names, which in libtorch_cpu take 90 MB.
        let elf = Elf::open(file).ok()?;
        let address = elf.address_of(question.offset)?;
        let index = index.get_or_init(|| SymbolIndex::new(&elf).ok()).as_ref()?;
        let (name, Range { start, end }) = index.at(file, address)?;
        let function = (!name.is_empty()).then(|| demangle(&name));
        Some(Answer {
            symbols: vec![Symbol { function, file: None, line: None }],
            offsets: question.offset.saturating_sub(address - start)
                ..question.offset.saturating_add(end - address),
        })
    }
}

fn lines(symbolizer: &Symbolizer, file: &File, offset: u64) -> Option<Vec<Symbol>> {
    let source = Source::Elf(source::Elf::new(path_of(file)));
    let found = symbolizer.symbolize_single(&source, Input::FileOffset(offset)).ok()?;
    let Symbolized::Sym(symbol) = found else { return Some(Vec::new()) };
    let describe = |name: &str, code: Option<&CodeInfo<'_>>| Symbol {
        function: (!name.is_empty()).then(|| shorten(name)),
        file: code.map(|code| shorten(&code.to_path().to_string_lossy())),
        line: code.and_then(|code| code.line),
    };
    let inlined = symbol.inlined.iter().take(MAX_INLINED).rev();
    let inlined = inlined.map(|inlined| describe(&inlined.name, inlined.code_info.as_ref()));
    Some(inlined.chain([describe(&symbol.name, symbol.code_info.as_deref())]).collect())
}

/// A debug link must not get root to open what it names, which could be a device.
fn as_its_owner<T>(file: &File, work: impl FnOnce() -> Option<T>) -> Option<T> {
    let owner = file.metadata().ok()?.uid();
    let user = Uid::from_raw(if owner == 0 { NOBODY } else { owner });
    let before = (setfsgid(Gid::from_raw(NOBODY)), setfsuid(user));
    // These calls report no failure, but each returns what was in force.
    let is_switched = setfsuid(user) == user;
    // Each switch clears the signal.
    let result = (is_switched && set_pdeathsig(Signal::SIGKILL).is_ok()).then(work).flatten();
    setfsuid(before.1);
    setfsgid(before.0);
    set_pdeathsig(Signal::SIGKILL).ok().and(result)
}
