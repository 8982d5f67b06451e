//! The child process in which blazesym runs.
//!
//! blazesym maps a file, trusts its sizes, and opens whatever its debug links name. A job's files
//! can be anything, so here they can crash or hang only a process that is easily replaced.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Write as _},
    os::unix::fs::MetadataExt as _,
    path::PathBuf,
    sync::Arc,
};

use anyhow::Result;
use blazesym::symbolize::{
    CodeInfo, Input, Symbolized, Symbolizer,
    source::{Elf, Source},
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

use crate::binary::path_of;

/// The hidden option that starts it.
pub const OPTION: &str = "symbol-server";
const MAX_HEAP_BYTES: u64 = 1 << 30;
/// A template's name can take pages.
const MAX_NAME_CHARS: usize = 512;
const MAX_INLINED: usize = 64;
const NOBODY: u32 = 65534;

/// One line of input. The answer is a line with a list of [`Symbol`]s, innermost first.
#[derive(Deserialize, Serialize)]
pub struct Question {
    /// Leads to the same file for as long as this process lives.
    pub path: PathBuf,
    pub offset: u64,
    pub with_debug_information: bool,
}

#[derive(Deserialize, Serialize)]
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
        let file =
            files.entry(question.path.clone()).or_insert_with_key(|path| File::open(path).ok());
        let symbols = file.as_ref().and_then(|file| answer(&symbolizer, file, &question));
        writeln!(io::stdout(), "{}", serde_json::to_string(&symbols.unwrap_or_default())?)?;
    }
    Ok(())
}

fn answer(symbolizer: &Symbolizer, file: &File, question: &Question) -> Option<Vec<Symbol>> {
    let look_up = |debug_syms| {
        let source = Source::Elf(Elf { debug_syms, ..Elf::new(path_of(file)) });
        symbolizer.symbolize_single(&source, Input::FileOffset(question.offset)).ok()
    };
    let with_debug_information = || as_its_owner(file, || look_up(true));
    let found = question.with_debug_information.then(with_debug_information).flatten();
    let Symbolized::Sym(symbol) = found.or_else(|| look_up(false))? else { return None };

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

pub fn shorten(text: &str) -> Arc<str> {
    match text.char_indices().nth(MAX_NAME_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}
