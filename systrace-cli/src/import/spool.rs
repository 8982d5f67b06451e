//! What has been read of a trace, as records of one size in a file that has no name.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Read as _, Seek as _, Write as _},
    ops::Range,
    path::Path,
    sync::Arc,
};

use anyhow::{Context as _, Result, ensure};
use bytemuck::{CheckedBitPattern, NoUninit};
use foldhash::HashMap;

/// Marks a field of an [`Item`] as absent.
pub const UNKNOWN: u64 = u64::MAX;
/// Names beyond these are left out.
const MAX_TEXT_BYTES: usize = 24 << 20;
const BYTES_PER_NAME: usize = 80;
const MAX_NAME_BYTES: usize = 4096;
/// The job or the daemon may write to the same disk, so a large import stops before that is full.
const MIN_FREE_BYTES: u64 = 256 << 20;
const ITEMS_PER_SPACE_CHECK: u64 = 1 << 16;
const NO_SPACE: &str = "Give --output a folder with more free space";
pub const UNNAMED: &str = "(name left out)";

#[derive(CheckedBitPattern, Clone, Copy, Debug, Eq, Hash, NoUninit, PartialEq)]
#[repr(u16)]
pub enum ItemKind {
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

/// Its bytes go into the checksum that names an import, so changing them would double re-imports.
#[derive(CheckedBitPattern, Clone, Copy, NoUninit)]
#[repr(C)]
pub struct Item {
    pub start_ns: u64,
    pub end_ns: u64,
    pub correlation: u64,
    /// A counter keeps the bits of its value here, and a range the bytes of the collective it launches.
    pub bytes: u64,
    /// The device or the thread.
    pub place: u64,
    pub stream: u64,
    pub name: u32,
    pub kind: ItemKind,
    /// It counts only where the trace has no better record of the same thing.
    pub is_fallback: bool,
    pub padding: u8,
}

pub struct Spool {
    file: BufWriter<File>,
    length: u64,
    numbers: HashMap<Arc<str>, u32>,
    text_bytes: usize,
    pub names: Vec<Arc<str>>,
    /// By kind, and by whether they are fallbacks.
    counts: HashMap<(ItemKind, bool), u64>,
    pub times: Option<Range<u64>>,
    /// Maps the `place` of items to device numbers.
    pub devices: Option<HashMap<u64, u64>>,
    pub checksum: crc32fast::Hasher,
}

impl Item {
    pub fn new(kind: ItemKind, name: u32, times: Range<u64>) -> Self {
        Self {
            start_ns: times.start,
            end_ns: times.end.max(times.start),
            correlation: UNKNOWN,
            bytes: UNKNOWN,
            place: UNKNOWN,
            stream: UNKNOWN,
            name,
            kind,
            is_fallback: false,
            padding: 0,
        }
    }
}

impl Spool {
    /// A temporary folder may be in memory, so the caller names one.
    pub fn new(folder: &Path) -> io::Result<Self> {
        let file = BufWriter::with_capacity(1 << 18, tempfile::tempfile_in(folder)?);
        let (numbers, counts, times, devices, checksum) = Default::default();
        let names = vec![UNNAMED.into()];
        Ok(Self {
            file,
            length: 0,
            numbers,
            text_bytes: 0,
            names,
            counts,
            times,
            devices,
            checksum,
        })
    }

    pub fn name(&mut self, text: &str) -> u32 {
        let text = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
        if let Some(&known) = self.numbers.get(text) {
            return known;
        }
        let number = self.reserve_name();
        if self.rename(number, text) {
            self.numbers.insert(self.names[number as usize].clone(), number);
        }
        number
    }

    /// A number for a name that the trace may define later.
    pub fn reserve_name(&mut self) -> u32 {
        if self.text_bytes >= MAX_TEXT_BYTES {
            return 0;
        }
        self.text_bytes += BYTES_PER_NAME;
        self.names.push(self.names[0].clone());
        self.names.len() as u32 - 1
    }

    /// Returns whether there was room.
    pub fn rename(&mut self, number: u32, text: &str) -> bool {
        let text = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
        if number != 0 {
            self.text_bytes += text.len();
            self.checksum.update(text.as_bytes());
            self.names[number as usize] = text.into();
        }
        number != 0
    }

    pub fn push(&mut self, item: Item) -> Result<()> {
        *self.counts.entry((item.kind, item.is_fallback)).or_default() += 1;
        if item.start_ns != UNKNOWN {
            let times = self.times.get_or_insert(item.start_ns..item.end_ns);
            *times = times.start.min(item.start_ns)..times.end.max(item.end_ns);
        }
        self.checksum.update(bytemuck::bytes_of(&item));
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
            self.push(Item { is_fallback: true, ..kernel })?;
        }
        for (name, value) in counters {
            self.push(Item { name, bytes: value.to_bits(), kind: ItemKind::Counter, ..kernel })?;
        }
        Ok(())
    }

    /// Must come between the last `push` and `each`.
    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }

    pub fn count(&self, kind: ItemKind) -> u64 {
        [false, true].iter().filter_map(|&flag| self.counts.get(&(kind, flag))).sum()
    }

    /// Launches alone are of no use.
    pub fn is_empty(&self) -> bool {
        [ItemKind::Kernel, ItemKind::Copy, ItemKind::Collective, ItemKind::Range]
            .map(|it| self.count(it))
            == [0; 4]
    }

    /// Leaves out the fallbacks that are not needed. Those of launches are chosen one by one later.
    pub fn each(&self, mut visit: impl FnMut(&Item) -> io::Result<()>) -> io::Result<()> {
        let mut input = BufReader::with_capacity(1 << 18, self.file.get_ref());
        input.rewind()?;
        let mut bytes = [0; size_of::<Item>()];
        for _ in 0..self.length {
            input.read_exact(&mut bytes)?;
            let item: Item = bytemuck::checked::pod_read_unaligned(&bytes);
            let has_better =
                || item.kind != ItemKind::Launch && self.counts.contains_key(&(item.kind, false));
            if !(item.is_fallback && has_better()) {
                visit(&item)?;
            }
        }
        Ok(())
    }
}
