//! The child process that gives addresses their names.
//!
//! A job's files can be anything, so they are parsed in a process that has no privilege and is
//! easily replaced. It cannot open a file, and gets descriptors from the daemon.

use std::{
    cell::OnceCell,
    collections::HashMap,
    fs::File,
    io::{self, Stdin},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use nix::unistd::alarm;
use systrace_recording::Pattern;

use super::{
    dwarf::{self, DebugInfo},
    names::demangle,
    sandbox,
    symbol_protocol::{
        Channel, FoundSymbols, REQUEST_TIMEOUT, ServerMessage, Symbol, SymbolRequest,
    },
};
use crate::binary::{Elf, SymbolIndex};

/// The hidden option that starts it.
pub const OPTION: &str = "symbol-server";

/// The socket to the daemon.
struct Daemon(Channel<Stdin>);

struct Library {
    /// The library's own, and then that of its separate debug file.
    tables: Vec<SymbolTable>,
    debug_info: Option<DebugInfo>,
    has_warned: bool,
}

struct SymbolTable {
    file: File,
    index: OnceCell<Option<SymbolIndex>>,
}

/// Serves requests until the daemon closes the socket.
pub fn serve() -> Result<()> {
    let mut daemon = Daemon(Channel::new(io::stdin()));
    if let Some(warning) =
        sandbox::enter().inspect_err(|error| daemon.warn(format!("{error:#}")))?
    {
        daemon.warn(warning);
    }
    let mut libraries = HashMap::new();
    loop {
        let (request, file): (SymbolRequest, _) = daemon.0.receive()?;
        // Without CAP_KILL the daemon cannot end another user's process, so a hang must end itself.
        alarm::set(REQUEST_TIMEOUT.as_secs() as u32);
        let file = file.context("a request came without its file")?;
        let library = libraries
            .entry(request.library.clone())
            .or_insert_with(|| Library::open(file, &request, &mut daemon));
        let found = library.find(&request, &daemon).unwrap_or_default();
        alarm::cancel();
        daemon.0.send(&ServerMessage::Found(found), None)?;
    }
}

/// The lines of the C library and of CPython say little about a job, and their DWARF would take
/// a third of the daemon's memory.
fn is_libc_or_python(library: &Path) -> bool {
    let name = library.file_name().unwrap_or_default().as_encoded_bytes();
    let patterns = ["libc.so*", "libc-*", "libm.so*", "libm-*", "libpython3*", "python3*"];
    Pattern::any(&patterns.map(Pattern::new), name)
}

impl Daemon {
    fn warn(&self, warning: String) {
        let _ = self.0.send(&ServerMessage::Warning(warning), None);
    }

    fn warn_of_debug_info(&self, request: &SymbolRequest, error: &anyhow::Error) {
        let path = request.path.display();
        self.warn(format!(
            "frames in {path} lack file and line, as its DWARF is unusable: {error}"
        ));
    }

    fn open_debug_file(&mut self, path: PathBuf) -> Option<File> {
        self.0.send(&ServerMessage::OpenDebugFile(path), None).ok()?;
        self.0.receive::<()>().ok()?.1
    }
}

impl Library {
    fn open(file: File, request: &SymbolRequest, daemon: &mut Daemon) -> Self {
        let (mut separate, mut debug_info) = (None, None);
        let mut load = || {
            let folder = request.path.parent().unwrap_or(&request.path);
            let mut open = |path| daemon.open_debug_file(path);
            separate = dwarf::separate_file(&file, folder, &mut open)?;
            if !is_libc_or_python(&request.path) {
                debug_info = DebugInfo::load(separate.as_ref().unwrap_or(&file), folder, open)?;
            }
            Ok(())
        };
        if request.with_debug_info
            && Elf::open(&file).is_ok_and(|it| it.has_debug_information())
            && let Err(error) = load()
        {
            daemon.warn_of_debug_info(request, &error);
        }
        let files = [file].into_iter().chain(separate);
        let tables = files.map(|file| SymbolTable { file, index: OnceCell::new() }).collect();
        Self { tables, debug_info, has_warned: false }
    }

    fn find(&mut self, request: &SymbolRequest, daemon: &Daemon) -> Option<FoundSymbols> {
        let address = Elf::open(&self.tables[0].file).ok()?.address_of(request.offset)?;
        let in_tables = || self.tables.iter().find_map(|table| table.symbol_at(address));
        let Some(debug_info) = &self.debug_info else {
            let (symbol, Range { start, end }) = in_tables()?;
            let offsets = request.offset.saturating_sub(address - start)
                ..request.offset.saturating_add(end - address);
            return Some(FoundSymbols { symbols: vec![symbol], offsets });
        };
        let mut symbols = debug_info.symbols(address).unwrap_or_else(|error| {
            if !std::mem::replace(&mut self.has_warned, true) {
                daemon.warn_of_debug_info(request, &error);
            }
            Vec::new()
        });
        // DWARF describes no variables here, and gives assembly lines but no functions.
        if symbols.last().is_none_or(|outermost| outermost.function.is_none())
            && let Some((Symbol { function, .. }, _)) = in_tables()
        {
            let outermost = symbols.pop().unwrap_or_default();
            symbols.push(Symbol { function, ..outermost });
        }
        Some(FoundSymbols { symbols, offsets: 0..0 })
    }
}

impl SymbolTable {
    /// Returns the symbol with all of its addresses.
    fn symbol_at(&self, address: u64) -> Option<(Symbol, Range<u64>)> {
        let index = self.index.get_or_init(|| SymbolIndex::new(&Elf::open(&self.file).ok()?).ok());
        let (name, addresses) = index.as_ref()?.at(&self.file, address)?;
        let function = (!name.is_empty()).then(|| demangle(&name));
        Some((Symbol { function, ..Symbol::default() }, addresses))
    }
}
