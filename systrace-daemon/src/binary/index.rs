//! Finding the symbol at an address. Names stay in the file until they are asked for.

use std::{cmp::Reverse, fs::File, ops::Range, os::unix::fs::FileExt as _};

use anyhow::Result;
use object::elf;

use super::elf::{Elf, Entry, MAX_NAME_BYTES, until_nul};

/// The functions and variables of a file. A symbol takes 16 bytes.
pub struct SymbolIndex {
    tables: Vec<Table>,
}

struct Table {
    /// Sorted by address, and without overlaps.
    entries: Vec<Entry>,
    names: Range<u64>,
}

impl SymbolIndex {
    pub fn new(elf: &Elf<'_>) -> Result<Self> {
        let table = |kind| {
            let kinds = [elf::STT_FUNC, elf::STT_GNU_IFUNC, elf::STT_OBJECT];
            let (mut entries, names) = elf.entries(kind, &kinds)?;
            entries.sort_by_key(|entry| (entry.address, Reverse(entry.size)));
            entries.dedup_by_key(|entry| entry.address);
            // Assembly often gives no size. Such a symbol lasts until the next one, unless the
            // table has only the exported symbols.
            let unknown_size = if kind == elf::SHT_SYMTAB { u32::MAX } else { 1 };
            let mut next = None;
            for entry in entries.iter_mut().rev() {
                let room = next.replace(entry.address).map(|next| next - entry.address);
                entry.size = match (entry.size, room.and_then(|room| room.try_into().ok())) {
                    (0, room) => unknown_size.min(room.unwrap_or(1)),
                    (size, room) => size.min(room.unwrap_or(size)),
                };
            }
            entries.shrink_to_fit();
            Ok(Table { entries, names })
        };
        let tables = [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter().map(table);
        Ok(Self { tables: tables.collect::<Result<_>>()? })
    }

    /// The name of what is at `address` of `file`, and all of its addresses.
    pub fn at(&self, file: &File, address: u64) -> Option<(Vec<u8>, Range<u64>)> {
        self.tables.iter().find_map(|Table { entries, names }| {
            let entry = entries[..entries.partition_point(|it| it.address <= address)].last()?;
            let addresses = entry.address..entry.address.saturating_add(entry.size.into());
            addresses.contains(&address).then_some(())?;
            let start = names.start.checked_add(entry.name.into())?;
            let mut name = vec![0; names.end.checked_sub(start)?.min(MAX_NAME_BYTES) as usize];
            file.read_exact_at(&mut name, start).ok()?;
            Some((until_nul(&name).into(), addresses))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_function_is_found_from_its_first_byte_to_its_last() {
        let file = File::open("/proc/self/exe").unwrap();
        let elf = Elf::open(&file).unwrap();
        let index = SymbolIndex::new(&elf).unwrap();
        let functions = elf.functions(|name| name.windows(8).any(|it| it == b"systrace")).unwrap();
        assert!(functions.len() > 100);
        for function in &functions {
            let addresses = function.address..function.address + function.size;
            for address in [addresses.start, addresses.end - 1] {
                assert_eq!(index.at(&file, address).unwrap().1, addresses);
            }
        }
        let own = b"every_function_is_found";
        let own = functions.iter().find(|it| it.name.windows(own.len()).any(|it| it == own));
        assert_eq!(index.at(&file, own.unwrap().address).unwrap().0, own.unwrap().name);
        assert_eq!([0, u64::MAX].map(|address| index.at(&file, address)), [None, None]);
    }
}
