//! What has been read of a trace, as records of one size in a file that has no name.

use std::{
    fs::File,
    io::{self, BufRead as _, BufReader, BufWriter, Read as _, Seek as _, Write as _},
    ops::Range,
    path::Path,
    sync::Arc,
};

use anyhow::{Context as _, Result, ensure};
use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;

/// In a field of an [`Item`].
pub const UNKNOWN: u64 = u64::MAX;
/// Names beyond these are left out.
const MAX_TEXT_BYTES: usize = 24 << 20;
const BYTES_PER_NAME: usize = 80;
const MAX_NAME_BYTES: usize = 4096;
/// The job or the daemon may write to the same disk, so a large import stops before that is full.
const MIN_FREE_BYTES: u64 = 256 << 20;
const ITEMS_PER_SPACE_CHECK: u64 = 1 << 16;
const NO_SPACE: &str = "Give --output a folder with more free space";
pub const NAMELESS: &str = "(name left out)";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Sort {
    Kernel,
    Copy,
    Collective,
    Launch,
    /// A hardware counter of one kernel.
    Counter,
    /// An operator or annotation on the host.
    Range,
    /// Its number is its correlation.
    Step,
}

pub const SORTS: [Sort; 7] = [
    Sort::Kernel,
    Sort::Copy,
    Sort::Collective,
    Sort::Launch,
    Sort::Counter,
    Sort::Range,
    Sort::Step,
];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    pub start_ns: u64,
    pub end_ns: u64,
    pub correlation: u64,
    /// Of a counter, the bits of its value. Of a range, those of the collective that it launches.
    pub bytes: u64,
    /// The device or the thread.
    pub place: u64,
    pub stream: u64,
    pub name: u32,
    pub sort: u16,
    /// It counts only where the trace has no better record of the same thing.
    pub is_makeshift: u16,
}

pub struct Spool {
    file: BufWriter<File>,
    length: u64,
    numbers: HashMap<Arc<str>, u32>,
    text_bytes: usize,
    contents: Contents,
}

#[derive(Default)]
pub struct Contents {
    pub names: Vec<Arc<str>>,
    /// By sort: how many are proper, and how many makeshift.
    counts: [[u64; 2]; SORTS.len()],
    pub times: Option<Range<u64>>,
    /// The numbers of devices, by what items have in their place.
    pub devices: Option<HashMap<u64, u64>>,
    pub checksum: crc32fast::Hasher,
}

pub struct Spooled {
    file: File,
    pub contents: Contents,
}

impl Item {
    pub fn new(sort: Sort, name: u32, Range { start, end }: Range<u64>) -> Self {
        let [correlation, bytes, place, stream] = [UNKNOWN; 4];
        Self {
            start_ns: start,
            end_ns: end.max(start),
            correlation,
            bytes,
            place,
            stream,
            name,
            sort: sort as u16,
            is_makeshift: 0,
        }
    }

    pub fn makeshift(self) -> Self {
        Self { is_makeshift: 1, ..self }
    }

    pub fn is_makeshift(&self) -> bool {
        self.is_makeshift != 0
    }

    pub fn sort(&self) -> Sort {
        SORTS[usize::from(self.sort)]
    }
}

impl Spool {
    /// A temporary folder may be in memory, so the caller names one.
    pub fn new(folder: &Path) -> io::Result<Self> {
        let file = BufWriter::with_capacity(1 << 18, tempfile::tempfile_in(folder)?);
        let contents = Contents { names: vec![NAMELESS.into()], ..Contents::default() };
        Ok(Self { file, length: 0, numbers: HashMap::default(), text_bytes: 0, contents })
    }

    pub fn name(&mut self, text: &str) -> u32 {
        let text = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
        if let Some(&known) = self.numbers.get(text) {
            return known;
        }
        let number = self.reserve_name();
        if self.rename(number, text) {
            self.numbers.insert(self.contents.names[number as usize].clone(), number);
        }
        number
    }

    /// A number for a name that the trace may tell later.
    pub fn reserve_name(&mut self) -> u32 {
        if self.text_bytes >= MAX_TEXT_BYTES {
            return 0;
        }
        self.text_bytes += BYTES_PER_NAME;
        self.contents.names.push(self.contents.names[0].clone());
        self.contents.names.len() as u32 - 1
    }

    /// Returns whether there was room.
    pub fn rename(&mut self, number: u32, text: &str) -> bool {
        let text = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
        if number != 0 {
            self.text_bytes += text.len();
            self.contents.checksum.update(text.as_bytes());
            self.contents.names[number as usize] = text.into();
        }
        number != 0
    }

    pub fn contents(&mut self) -> &mut Contents {
        &mut self.contents
    }

    pub fn push(&mut self, item: Item) -> Result<()> {
        let Contents { counts, times, checksum, .. } = &mut self.contents;
        counts[item.sort() as usize][usize::from(item.is_makeshift())] += 1;
        if item.start_ns != UNKNOWN {
            let known = times.clone().unwrap_or(item.start_ns..item.end_ns);
            *times = Some(known.start.min(item.start_ns)..known.end.max(item.end_ns));
        }
        checksum.update(bytemuck::bytes_of(&item));
        self.length += 1;
        if self.length.is_multiple_of(ITEMS_PER_SPACE_CHECK) {
            self.check_free_space()?;
        }
        let written = self.file.write_all(bytemuck::bytes_of(&item));
        written.with_context(|| format!("its scratch file cannot be written. {NO_SPACE}"))
    }

    fn check_free_space(&self) -> Result<()> {
        // Some file systems report no size.
        let disk = rustix::fs::fstatvfs(self.file.get_ref()).ok().filter(|disk| disk.f_blocks > 0);
        ensure!(
            disk.is_none_or(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) >= MIN_FREE_BYTES),
            "its scratch file would leave less than {} MiB on the disk. {NO_SPACE}",
            MIN_FREE_BYTES >> 20
        );
        Ok(())
    }

    /// Adds the counters of a kernel by their names, and the kernel in case nothing else has it.
    pub fn push_counted(
        &mut self,
        kernel: Item,
        counters: impl IntoIterator<Item = (u32, f64)>,
    ) -> Result<()> {
        if kernel.start_ns != UNKNOWN {
            self.push(kernel.makeshift())?;
        }
        for (name, value) in counters {
            self.push(Item { name, bytes: value.to_bits(), sort: Sort::Counter as u16, ..kernel })?;
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<Spooled> {
        Ok(Spooled { file: self.file.into_inner()?, contents: self.contents })
    }
}

impl Contents {
    pub fn count(&self, sort: Sort) -> u64 {
        self.counts[sort as usize].iter().sum()
    }

    /// Makeshift launches are chosen one by one.
    fn is_wanted(&self, item: &Item) -> bool {
        !item.is_makeshift()
            || item.sort() == Sort::Launch
            || self.counts[item.sort() as usize][0] == 0
    }
}

impl Spooled {
    /// Launches alone are of no use.
    pub fn is_empty(&self) -> bool {
        let counted = [Sort::Kernel, Sort::Copy, Sort::Collective, Sort::Range];
        counted.into_iter().all(|sort| self.contents.count(sort) == 0)
    }

    pub fn each(&self, mut visit: impl FnMut(&Item) -> io::Result<()>) -> io::Result<()> {
        let mut input = BufReader::with_capacity(1 << 18, &self.file);
        input.rewind()?;
        let mut item = Item::zeroed();
        while !input.fill_buf()?.is_empty() {
            input.read_exact(bytemuck::bytes_of_mut(&mut item))?;
            if self.contents.is_wanted(&item) {
                visit(&item)?;
            }
        }
        Ok(())
    }
}
