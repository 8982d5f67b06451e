//! Files, lines and inlined functions from DWARF. Only the symbol server runs this.

use std::{
    ffi::OsStr,
    fs::File,
    io::Read as _,
    os::unix::ffi::OsStrExt as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail};
use gimli::{Dwarf, EndianSlice, LittleEndian};
use memmap2::Mmap;
use object::{CompressionFormat, Object as _, ObjectSection as _};

use super::{
    names::{demangle, shorten},
    symbol_protocol::Symbol,
};

const DEBUG_FOLDER: &str = "/usr/lib/debug";
const MAX_INLINED: usize = 64;

type Reader = EndianSlice<'static, LittleEndian>;
type Object = object::read::elf::ElfFile64<'static>;

pub struct DebugInfo(addr2line::Context<Reader>);

/// The file behind a stripped library's debug link, which also has its symbol table.
pub fn separate_file(
    library: &File,
    folder: &Path,
    open: impl FnMut(PathBuf) -> Option<File>,
) -> Result<Option<File>> {
    let object = map(library)?;
    let link = object.gnu_debuglink()?.filter(|_| !object.has_debug_symbols());
    let Some((name, checksum)) = link else { return Ok(None) };
    let build_id = object.build_id()?;
    let mut files = debug_paths(folder, name, build_id).filter_map(open).peekable();
    if files.peek().is_none() {
        return Ok(None);
    }
    let is_match = |debug: Object| {
        build_id.is_some() && debug.build_id() == Ok(build_id)
            || crc32fast::hash(debug.data()) == checksum
    };
    let found = files.find(|file| map(file).is_ok_and(is_match));
    found.map(Some).context("its debug file is of another build")
}

impl DebugInfo {
    /// Returns `None` if `file` has none. What this maps or inflates stays until the process ends.
    pub fn load(
        file: &File,
        folder: &Path,
        open: impl FnMut(PathBuf) -> Option<File>,
    ) -> Result<Option<Self>> {
        let object = map(file)?;
        if !object.has_debug_symbols() {
            return Ok(None);
        }
        let mut dwarf = sections(&object)?;
        // dwz moves what several libraries have in common to a supplementary file.
        if let Some((name, build_id)) = object.gnu_debugaltlink()? {
            let files = debug_paths(folder, name, Some(build_id)).filter_map(open);
            let mut objects = files.filter_map(|file| map(&file).ok());
            if let Some(shared) = objects.find(|it| it.build_id() == Ok(Some(build_id))) {
                dwarf.set_sup(sections(&shared)?);
            }
        }
        Ok(Some(Self(addr2line::Context::from_dwarf(dwarf)?)))
    }

    /// The functions at `address`, innermost first.
    pub fn symbols(&self, address: u64) -> Result<Vec<Symbol>> {
        let mut frames = self.0.find_frames(address).skip_all_loads()?;
        let mut symbols = Vec::new();
        while let Some(addr2line::Frame { function, location, .. }) = frames.next()? {
            symbols.push(Symbol {
                function: function.map(|function| demangle(&function.name)),
                file: location.as_ref().and_then(|location| location.file).map(shorten),
                line: location.and_then(|location| location.line),
            });
        }
        Ok(symbols.split_off(symbols.len().saturating_sub(MAX_INLINED + 1)))
    }
}

/// Where GDB looks for the debug file `name` of a library in `folder`.
fn debug_paths(
    folder: &Path,
    name: &[u8],
    build_id: Option<&[u8]>,
) -> impl Iterator<Item = PathBuf> {
    let (root, name) = (Path::new(DEBUG_FOLDER), OsStr::from_bytes(name));
    let by_id = build_id.and_then(<[u8]>::split_first).map(|(first, rest)| {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        root.join(format!(".build-id/{first:02x}/{rest}.debug"))
    });
    let mirrored = root.join(folder.strip_prefix("/").unwrap_or(folder));
    let folders = [folder.into(), folder.join(".debug"), mirrored, root.into()];
    by_id.into_iter().chain(folders.map(|folder| folder.join(name)))
}

#[expect(unsafe_code, reason = "debug information is too large to be read whole")]
fn map(file: &File) -> Result<Object> {
    // SAFETY: the job may change or truncate the file. That can crash this process or make it give
    // wrong names, and the daemon trusts it with nothing more.
    let bytes = unsafe { Mmap::map(file)? };
    Ok(Object::parse(&Box::leak(Box::new(bytes))[..])?)
}

fn sections(object: &Object) -> Result<Dwarf<Reader>> {
    Dwarf::load(|id| {
        // Only variables need these, and they are among the largest.
        let is_needed =
            !id.name().starts_with(".debug_loc") && !id.name().starts_with(".debug_mac");
        let section = object.section_by_name(id.name());
        let section = section.or_else(|| object.section_by_name(&id.name().replace('.', ".z")));
        let Some(section) = section.filter(|_| is_needed) else { return Ok(Reader::default()) };
        let stored = section.compressed_data()?;
        let bytes = match stored.format {
            CompressionFormat::None => stored.data,
            CompressionFormat::Zlib => {
                let mut inflated = Vec::new();
                flate2::bufread::ZlibDecoder::new(stored.data).read_to_end(&mut inflated)?;
                inflated.shrink_to_fit();
                inflated.leak()
            }
            _ => bail!("it is compressed, but not with zlib"),
        };
        Ok(Reader::new(bytes, LittleEndian))
    })
}
