//! The files that a process has mapped as code.

use std::{
    io,
    ops::Range,
    sync::{Arc, OnceLock},
};

use procfs::ProcError;
use rustix::fs::OFlags;
use systrace_recording::words;

use super::Target;
use crate::binary::{Elf, Libraries, Library};

const MAX_MAPS_BYTES: u64 = 64 << 20;
const MAX_MAPPINGS: usize = 4096;
const VDSO: &str = "[vdso]";

#[derive(Clone, Debug)]
pub struct Mapping {
    pub addresses: Range<u64>,
    /// The offset of its first byte in the file.
    pub offset: u64,
    /// The path in the process's mount namespace, so it is only a label.
    pub path: Arc<str>,
    inode: u64,
    library: OnceLock<Arc<Library>>,
    bias: OnceLock<Option<u64>>,
}

/// One line of `/proc/PID/maps`.
struct Line<'a> {
    addresses: Range<u64>,
    is_code: bool,
    offset: u64,
    inode: u64,
    path: &'a str,
}

impl<'a> Line<'a> {
    /// procfs's parser gives up on a whole file if one path in it is not UTF-8.
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = fields.next()?.split_once('-')?;
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            is_code: fields.next()?.contains('x'),
            offset: hex(fields.next()?)?,
            inode: fields.nth(1)?.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_start(),
        })
    }
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let Line { addresses, is_code, offset, inode, path } = Line::parse(line)?;
        let path = path.trim_end_matches(" (deleted)");
        (is_code && (inode != 0 && path.starts_with('/') || path == VDSO)).then_some(())?;
        let (library, bias) = Default::default();
        Some(Self { addresses, offset, path: path.into(), inode, library, bias })
    }

    pub fn file_name(&self) -> &str {
        words::file_name(&self.path)
    }

    /// The address of the byte at `offset` in the file, if it is mapped here.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let address = self.addresses.start.checked_add(offset.checked_sub(self.offset)?)?;
        self.addresses.contains(&address).then_some(address)
    }

    /// Where in the file the byte at `address` is.
    pub fn offset_of(&self, address: u64) -> u64 {
        (address - self.addresses.start).wrapping_add(self.offset)
    }

    /// The load bias of `library`, which must be the mapped file.
    pub fn bias(&self, library: &Library) -> Option<u64> {
        let read = || Elf::open(&library.file).ok()?.load_bias(self.addresses.start, self.offset);
        *self.bias.get_or_init(read)
    }

    fn is_same(&self, other: &Self) -> bool {
        (&self.addresses, self.offset, self.inode) == (&other.addresses, other.offset, other.inode)
    }
}

/// The mapping that holds `address`. `code` must be sorted.
pub fn mapping_at(code: &[Mapping], address: u64) -> Option<&Mapping> {
    let index = code.partition_point(|mapping| mapping.addresses.end <= address);
    code.get(index).filter(|mapping| mapping.addresses.contains(&address))
}

impl Target {
    /// Returns a test of whether a mapping is of the program itself.
    pub fn is_program(&self) -> impl Fn(&Mapping) -> bool {
        let program = self.process.exe().unwrap_or_default().to_string_lossy().into_owned();
        move |mapping| *mapping.path == *program.trim_end_matches(" (deleted)")
    }

    /// The code mappings, read anew only if their size has changed.
    pub fn current_code(&self) -> Arc<[Mapping]> {
        let (size, known) = (self.code_size(), self.image().clone());
        if size == known.code_size { known.code } else { self.refresh_code() }
    }

    /// Reads the code mappings anew. Those of a process that has exited stay as they were.
    pub fn refresh_code(&self) -> Arc<[Mapping]> {
        let code_size = self.code_size();
        let maps = self.read("maps", MAX_MAPS_BYTES).unwrap_or_default();
        let known = self.code();
        if maps.is_empty() {
            return known;
        }
        let keep_open_file = |mapping: Mapping| {
            let index = known.partition_point(|old| old.addresses.start < mapping.addresses.start);
            known.get(index).filter(|old| old.is_same(&mapping)).cloned().unwrap_or(mapping)
        };
        let maps = String::from_utf8_lossy(&maps);
        let mappings = maps.lines().filter_map(Mapping::parse).take(MAX_MAPPINGS);
        let code: Arc<[_]> = mappings.map(keep_open_file).collect();
        let mut image = self.image();
        (image.code, image.code_size) = (code.clone(), code_size);
        code
    }

    /// All its mappings in order, each with its file if it has one.
    pub fn mappings(&self) -> Vec<(Range<u64>, Option<Arc<str>>)> {
        let maps = self.read("maps", MAX_MAPS_BYTES).unwrap_or_default();
        let with_file = |Line { addresses, path, .. }: Line<'_>| {
            (addresses, path.starts_with('/').then(|| path.into()))
        };
        String::from_utf8_lossy(&maps).lines().filter_map(Line::parse).map(with_file).collect()
    }

    /// Opens the very file behind `mapping`, even if it is deleted, replaced or in a container.
    pub fn library(&self, mapping: &Mapping, libraries: &Libraries) -> io::Result<Arc<Library>> {
        if let Some(library) = mapping.library.get() {
            return Ok(library.clone());
        }
        if &*mapping.path == VDSO {
            return libraries.vdso();
        }
        let Range { start, end } = mapping.addresses;
        // O_PATH comes first, because drivers map their devices too, and opening one has effects.
        let name = format!("map_files/{start:x}-{end:x}");
        let link = self.process.open_relative_flags(name, OFlags::PATH | OFlags::CLOEXEC);
        let link = link.map_err(|error| match error {
            ProcError::NotFound(_) => io::ErrorKind::NotFound.into(),
            other => io::Error::other(other),
        })?;
        let library = libraries.open(&link)?;
        Ok(mapping.library.get_or_init(|| library).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_only_code_in_files() {
        let mapping =
            Mapping::parse("7000-9000 r-xp 00001000 fe:00 42     /my libs/libx.so (deleted)")
                .unwrap();
        assert_eq!((mapping.file_name(), mapping.address_of(0x1010)), ("libx.so", Some(0x7010)));
        assert_eq!([mapping.address_of(0xfff), mapping.address_of(0x3000)], [None, None]);
        for line in [
            "7000-9000 rw-p 00001000 fe:00 42     /lib/libx.so",
            "7000-8000 --xp 00000000 00:00 0      [uprobes]",
            "7000-9000 rwxp 00000000 00:00 0 ",
        ] {
            assert!(Mapping::parse(line).is_none(), "{line}");
        }
    }
}
