//! Looking up symbols without holding their tables in memory: libtorch_cpu's take 90 MB.

use std::{fs::File, ops::Range, os::unix::fs::FileExt as _};

use anyhow::{Context as _, Result, ensure};
use object::{
    LittleEndian as LE, Pod,
    elf::{self, FileHeader64, ProgramHeader64, Rela64, SectionHeader64, Sym64},
    read::elf::{FileHeader as _, Sym as _},
};

#[cfg(target_arch = "x86_64")]
const MACHINE: u16 = elf::EM_X86_64;
#[cfg(target_arch = "aarch64")]
const MACHINE: u16 = elf::EM_AARCH64;

const RELATIVE_RELOCATION: u32 =
    if cfg!(target_arch = "aarch64") { elf::R_AARCH64_RELATIVE } else { elf::R_X86_64_RELATIVE };
const TLS_RELOCATION: u32 =
    if cfg!(target_arch = "aarch64") { elf::R_AARCH64_TLSDESC } else { elf::R_X86_64_DTPMOD64 };

/// The most that is read of a file's segments, or of its relocations.
const MAX_CONTENT_BYTES: u64 = 128 << 20;
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_TABLE_BYTES: u64 = 1 << 30;
const MAX_SYMBOLS: u64 = 4 << 20;
const ENTRIES_PER_READ: u64 = 16 << 10;
const STRING_WINDOW_BYTES: u64 = 1 << 20;
/// Longer names are cut to this, which still serves a pattern that names a prefix.
pub const MAX_NAME_BYTES: u64 = 4096;
/// libtorch_cuda has a variable for each of its 24,000 kernels.
const MAX_MATCHED_BYTES: usize = 32 << 20;
const MAX_NOTE_SECTIONS: usize = 16;
const MAX_NOTE_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Symbol {
    pub address: u64,
    pub size: u64,
    pub name: Vec<u8>,
}

/// A symbol whose name has not been read.
pub struct Entry {
    pub address: u64,
    pub size: u32,
    /// The offset of its name in the string table.
    pub name: u32,
}

pub struct Elf<'a> {
    file: &'a File,
    entry: u64,
    /// The section that holds the names of the sections.
    section_names: usize,
    segments: Vec<ProgramHeader64<LE>>,
    sections: Vec<SectionHeader64<LE>>,
}

impl<'a> Elf<'a> {
    pub fn open(file: &'a File) -> Result<Self> {
        let header: FileHeader64<LE> = read_array(file, 0, 1)?[0];
        ensure!(
            header.is_supported() && header.is_little_endian() && header.e_machine(LE) == MACHINE,
            "it is not a 64-bit ELF file for this architecture"
        );
        Ok(Self {
            file,
            entry: header.e_entry(LE),
            section_names: header.e_shstrndx(LE).into(),
            segments: read_array(file, header.e_phoff(LE), header.e_phnum(LE).into())?,
            sections: read_array(file, header.e_shoff(LE), header.e_shnum(LE).into())?,
        })
    }

    pub fn is_stripped(&self) -> bool {
        self.table(elf::SHT_SYMTAB).is_none()
    }

    /// Whether it has debug information, or names a file that does.
    pub fn has_debug_information(&self) -> bool {
        let names = self.sections.get(self.section_names).and_then(|it| {
            self.bytes(it.sh_offset.get(LE), it.sh_size.get(LE).min(STRING_WINDOW_BYTES)).ok()
        });
        self.sections.iter().any(|section| {
            let name = names.as_ref().and_then(|it| it.get(section.sh_name.get(LE) as usize..));
            matches!(
                name.map(until_nul),
                Some(b".debug_info" | b".zdebug_info" | b".gnu_debuglink")
            )
        })
    }

    /// The functions whose names are `wanted`, exported or not.
    pub fn functions(&self, wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<Symbol>> {
        self.search_both(&[elf::STT_FUNC], &wanted)
    }

    /// The functions and variables whose names are `wanted`.
    pub fn symbols(&self, wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<Symbol>> {
        self.search_both(&[elf::STT_FUNC, elf::STT_OBJECT], &wanted)
    }

    fn search_both(&self, kinds: &[u8], wanted: &impl Fn(&[u8]) -> bool) -> Result<Vec<Symbol>> {
        let mut found = self.search(elf::SHT_DYNSYM, kinds, wanted)?;
        found.extend(self.search(elf::SHT_SYMTAB, kinds, wanted)?);
        found.sort();
        found.dedup();
        Ok(found)
    }

    /// The variables whose names are `wanted`, exported or not.
    pub fn variables(&self, wanted: impl Fn(&[u8]) -> bool) -> Result<Vec<Symbol>> {
        self.search_both(&[elf::STT_OBJECT], &wanted)
    }

    /// The address and the bytes of each loaded segment that is or is not writable.
    pub fn contents(&self, is_writable: bool) -> Result<Vec<(u64, Vec<u8>)>> {
        let segments = self
            .segments(elf::PT_LOAD)
            .filter(|segment| (segment.p_flags.get(LE) & elf::PF_W != 0) == is_writable);
        let mut total = 0_u64;
        let read = |segment: &ProgramHeader64<LE>| {
            total = total.saturating_add(segment.p_filesz.get(LE));
            ensure!(total <= MAX_CONTENT_BYTES, "it is too large to be searched");
            Ok((
                segment.p_vaddr.get(LE),
                self.bytes(segment.p_offset.get(LE), segment.p_filesz.get(LE))?,
            ))
        };
        segments.map(read).collect()
    }

    /// The places in which the loader writes an address within the file, each with that address.
    pub fn relative_relocations(&self) -> Result<Vec<(u64, u64)>> {
        let (section, mut found) = (self.table(elf::SHT_RELA), Vec::new());
        for relocations in section.into_iter().flat_map(|section| self.relocations(section)) {
            let is_relative = |it: &Rela64<LE>| it.r_type(LE, false) == RELATIVE_RELOCATION;
            let relative = relocations?.into_iter().filter(is_relative);
            found.extend(
                relative.map(|it| (it.r_offset.get(LE), it.r_addend.get(LE).cast_unsigned())),
            );
        }
        Ok(found)
    }

    /// A place in which the loader writes what leads to the file's own thread-local storage.
    pub fn tls_relocation(&self) -> Option<u64> {
        let is_own =
            |it: &Rela64<LE>| it.r_type(LE, false) == TLS_RELOCATION && it.r_sym(LE, false) == 0;
        let sections = self.sections.iter().filter(|it| it.sh_type.get(LE) == elf::SHT_RELA);
        let all = sections.take(2).flat_map(|section| self.relocations(section));
        Some(all.map_while(Result::ok).flatten().find(is_own)?.r_offset.get(LE))
    }

    fn relocations(
        &self,
        section: &SectionHeader64<LE>,
    ) -> impl Iterator<Item = Result<Vec<Rela64<LE>>>> {
        const BYTES: u64 = size_of::<Rela64<LE>>() as u64;
        let (offset, count) = (section.sh_offset.get(LE), section.sh_size.get(LE) / BYTES);
        (0..count).step_by(ENTRIES_PER_READ as usize).map(move |first| {
            ensure!(count * BYTES <= MAX_CONTENT_BYTES, "it has too many relocations");
            let start = offset.saturating_add(first * BYTES);
            read_array(self.file, start, ENTRIES_PER_READ.min(count - first))
        })
    }

    /// The offset of a thread-local variable in the file's storage, exported or not.
    pub fn thread_local(&self, wanted: impl Fn(&[u8]) -> bool) -> Option<u64> {
        Some(self.search_both(&[elf::STT_TLS], &wanted).ok()?.first()?.address)
    }

    /// The address of an exported variable.
    pub fn variable(&self, wanted: impl Fn(&[u8]) -> bool) -> Option<u64> {
        Some(self.search(elf::SHT_DYNSYM, &[elf::STT_OBJECT], &wanted).ok()?.first()?.address)
    }

    /// Where `size` bytes of code at `address` are in the file.
    pub fn code_offset(&self, address: u64, size: u64) -> Option<u64> {
        self.code_segments().find_map(|segment| {
            let inside = address.checked_sub(segment.p_vaddr.get(LE))?;
            (inside.checked_add(size)? <= segment.p_filesz.get(LE)).then_some(())?;
            segment.p_offset.get(LE).checked_add(inside)
        })
    }

    /// A function's offset in the file, and its machine code.
    pub fn function_code(&self, address: u64, size: u64) -> Result<(u64, Vec<u8>)> {
        ensure!((1..=MAX_FUNCTION_BYTES).contains(&size), "its size is given as {size}");
        let offset = self.code_offset(address, size).context("it lies outside the file's code")?;
        Ok((offset, self.bytes(offset, size)?))
    }

    /// The address of the file's byte at `offset`.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.segments(elf::PT_LOAD).find_map(|segment| {
            let inside = offset.checked_sub(segment.p_offset.get(LE))?;
            (inside < segment.p_filesz.get(LE)).then_some(())?;
            segment.p_vaddr.get(LE).checked_add(inside)
        })
    }

    /// What was added to the file's addresses, given that its code from `offset` is at `start`.
    pub fn load_bias(&self, start: u64, offset: u64) -> Option<u64> {
        let ends_after = |segment: &&ProgramHeader64<LE>| {
            segment.p_offset.get(LE).saturating_add(segment.p_filesz.get(LE)) > offset
        };
        let segment = self.code_segments().find(ends_after)?;
        let address =
            segment.p_vaddr.get(LE).wrapping_add(offset).wrapping_sub(segment.p_offset.get(LE));
        Some(start.wrapping_sub(address))
    }

    pub fn bytes(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        read_array(self.file, offset, length)
    }

    /// The contents of its note sections.
    pub fn notes(&self) -> Result<Vec<Vec<u8>>> {
        let notes = self.sections.iter().filter(|section| section.sh_type.get(LE) == elf::SHT_NOTE);
        let read = |section: &SectionHeader64<LE>| {
            self.bytes(section.sh_offset.get(LE), section.sh_size.get(LE).min(MAX_NOTE_BYTES))
        };
        notes.take(MAX_NOTE_SECTIONS).map(read).collect()
    }

    /// The entry point, if this is a dynamically linked program.
    pub fn entry(&self) -> Option<u64> {
        self.segments(elf::PT_INTERP).next().map(|_| self.entry)
    }

    /// The address of `.eh_frame_hdr`, and its range in the file.
    pub fn frame_index(&self) -> Option<(u64, Range<u64>)> {
        let segment = self.segments(elf::PT_GNU_EH_FRAME).next()?;
        let start = segment.p_offset.get(LE);
        Some((segment.p_vaddr.get(LE), start..start.checked_add(segment.p_filesz.get(LE))?))
    }

    /// The file's bytes from `address` to the end of its segment.
    pub fn rest_of_segment(&self, address: u64) -> Option<Range<u64>> {
        self.segments(elf::PT_LOAD).find_map(|segment| {
            let (start, length) = (segment.p_offset.get(LE), segment.p_filesz.get(LE));
            let inside = address.checked_sub(segment.p_vaddr.get(LE)).filter(|&n| n < length)?;
            Some(start.checked_add(inside)?..start.checked_add(length)?)
        })
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = &ProgramHeader64<LE>> {
        self.segments.iter().filter(move |segment| segment.p_type.get(LE) == kind)
    }

    fn code_segments(&self) -> impl Iterator<Item = &ProgramHeader64<LE>> {
        self.segments(elf::PT_LOAD).filter(|segment| segment.p_flags.get(LE) & elf::PF_X != 0)
    }

    fn table(&self, kind: u32) -> Option<&SectionHeader64<LE>> {
        self.sections.iter().find(|section| section.sh_type.get(LE) == kind)
    }

    /// The symbols of those `kinds` that `table` defines, and where in the file their names are.
    pub(super) fn entries(&self, table: u32, kinds: &[u8]) -> Result<(Vec<Entry>, Range<u64>)> {
        let Some(table) = self.table(table) else { return Ok(Default::default()) };
        let names = self.sections.get(table.sh_link.get(LE) as usize);
        let names = names.context("its symbols have no names")?;
        let (names_offset, names_length) = (names.sh_offset.get(LE), names.sh_size.get(LE));
        let count = table.sh_size.get(LE) / size_of::<Sym64<LE>>() as u64;
        let fits = count <= MAX_SYMBOLS && names_length <= MAX_TABLE_BYTES;
        ensure!(fits, "its symbol table is too large");

        let mut entries = Vec::new();
        for first in (0..count).step_by(ENTRIES_PER_READ as usize) {
            let offset =
                table.sh_offset.get(LE).saturating_add(first * size_of::<Sym64<LE>>() as u64);
            let symbols: Vec<Sym64<LE>> =
                read_array(self.file, offset, ENTRIES_PER_READ.min(count - first))?;
            let defined = symbols
                .iter()
                .filter(|symbol| kinds.contains(&symbol.st_type()) && !symbol.is_undefined(LE));
            entries.extend(defined.map(|symbol| Entry {
                address: symbol.st_value(LE),
                size: symbol.st_size(LE).try_into().unwrap_or(u32::MAX),
                name: symbol.st_name(LE),
            }));
        }
        Ok((entries, names_offset..names_offset.saturating_add(names_length)))
    }

    fn search(
        &self,
        table: u32,
        kinds: &[u8],
        wanted: &impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<Symbol>> {
        let (mut candidates, names) = self.entries(table, kinds)?;
        let (strings_offset, strings_length) = (names.start, names.end - names.start);
        // In the order of their names, one pass over the strings reads them all.
        candidates.sort_unstable_by_key(|entry| entry.name);

        let (mut found, mut matched_bytes) = (Vec::new(), 0);
        let (mut window, mut window_start) = (Vec::new(), 0);
        for Entry { address, size, name } in candidates {
            let start = u64::from(name).min(strings_length);
            let end = (start + MAX_NAME_BYTES).min(strings_length);
            if end > window_start + window.len() as u64 {
                let length = STRING_WINDOW_BYTES.min(strings_length - start);
                (window, window_start) =
                    (self.bytes(strings_offset.saturating_add(start), length)?, start);
            }
            let name = &window[(start - window_start) as usize..(end - window_start) as usize];
            let name = until_nul(name);
            if wanted(name) {
                matched_bytes += size_of::<Symbol>() + name.len();
                ensure!(matched_bytes <= MAX_MATCHED_BYTES, "too many of its symbols match");
                found.push(Symbol { address, size: size.into(), name: name.into() });
            }
        }
        Ok(found)
    }
}

/// The text of a NUL-padded field.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    std::ffi::CStr::from_bytes_until_nul(bytes).map_or(bytes, |text| text.to_bytes())
}

fn read_array<T: Pod>(file: &File, offset: u64, count: u64) -> Result<Vec<T>> {
    let mut bytes = vec![0; count as usize * size_of::<T>()];
    file.read_exact_at(&mut bytes, offset).ok().context("it is shorter than its headers say")?;
    object::pod::slice_from_all_bytes(&bytes).map(<[T]>::to_vec).ok().context("it is malformed")
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[inline(never)]
    fn needle_in_this_program() -> usize {
        std::hint::black_box(0x5eed)
    }

    fn is_needle(name: &[u8]) -> bool {
        String::from_utf8_lossy(name).contains("needle_in_this_program")
    }

    #[test]
    fn finds_a_local_function_where_the_loader_put_it() {
        let file = File::open("/proc/self/exe").unwrap();
        let elf = Elf::open(&file).unwrap();
        let [symbol] = &elf.functions(is_needle).unwrap()[..] else { panic!("not exactly one") };
        let loaded_at = needle_in_this_program as *const () as u64;
        let maps = procfs::process::Process::myself().unwrap().maps().unwrap();
        let map =
            maps.iter().find(|map| (map.address.0..map.address.1).contains(&loaded_at)).unwrap();
        assert_eq!(
            elf.code_offset(symbol.address, symbol.size),
            Some(loaded_at - map.address.0 + map.offset)
        );
        assert_eq!(elf.load_bias(map.address.0, map.offset), Some(loaded_at - symbol.address));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn damaged_headers_never_panic(damage in prop::collection::vec((any::<bool>(), 0..2048_usize, any::<u8>()), 1..40)) {
            let mut bytes = std::fs::read("/bin/true").unwrap();
            for (at_the_end, offset, byte) in damage {
                let offset = if at_the_end { bytes.len() - 1 - offset } else { offset };
                bytes[offset] = byte;
            }
            let file = tempfile::tempfile().unwrap();
            file.write_all_at(&bytes, 0).unwrap();
            let found = Elf::open(&file).and_then(|elf| elf.functions(is_needle));
            prop_assert!(found.unwrap_or_default().is_empty());
            if let Ok(elf) = Elf::open(&file) {
                elf.has_debug_information();
                let index = crate::binary::SymbolIndex::new(&elf).ok();
                prop_assert_eq!(index.and_then(|index| index.at(&file, u64::MAX)), None);
            }
        }
    }
}
