//! The framing of a segment file, and the names of such files.

use std::{
    fs::File,
    io::{self, Read, Take},
    ops::Range,
    os::unix::fs::FileExt as _,
    path::Path,
};

use prost::Message as _;
use zstd::bulk::Decompressor;

use crate::{
    limits::{self, MAX_CHUNK_BYTES},
    proto::Chunk,
};

/// The version of the recording format that this crate writes.
pub const VERSION: u32 = 1;
pub const SEAL: &[u8; 8] = b"\0\0\0\0SEAL";
/// What the segments of the two kinds of run are called.
pub const LEDGER: &str = "ledger";
pub const EVENTS: &str = "events";
/// How the name of a folder of events starts.
pub const STREAM: &str = "pid-";
/// How the empty files that mark findings start.
pub const FINDING: &str = "finding-";
/// The empty file that marks a recording that has lost segments to retention.
pub const PRUNED: &str = "pruned";
/// How the name of an import's folder starts.
pub const IMPORT: &str = "import-";

pub const MAGIC: &[u8; 8] = b"SYSTRACE";
const PREAMBLE_BYTES: usize = 12;
/// Most of a chunk is the low bits of times, on which higher levels gain little.
const COMPRESSION_LEVEL: i32 = 1;

pub fn file_name(run: &str, number: u32) -> String {
    format!("{run}-{number:06}.seg")
}

/// The folder for the events of the process with this `id`, and of those that it leads.
pub fn folder_name(pid: u32, id: u32) -> String {
    format!("{STREAM}{pid}-{id}")
}

/// The inverse of [`file_name`].
pub fn number(run: &str, path: &Path) -> Option<u32> {
    let name = path.file_name()?.to_str()?;
    name.strip_prefix(run)?.strip_prefix('-')?.strip_suffix(".seg")?.parse().ok()
}

/// The bytes that add `chunk` to a segment, or that start one if it has the header.
pub fn frame(chunk: &Chunk) -> io::Result<Vec<u8>> {
    let payload = zstd::bulk::compress(&chunk.encode_to_vec(), COMPRESSION_LEVEL)?;
    let mut bytes = Vec::with_capacity(PREAMBLE_BYTES + 8 + payload.len());
    if chunk.header.is_some() {
        bytes.extend(MAGIC);
        bytes.extend(VERSION.to_le_bytes());
    }
    bytes.extend((payload.len() as u32).to_le_bytes());
    bytes.extend(crc32fast::hash(&payload).to_le_bytes());
    bytes.extend(payload);
    Ok(bytes)
}

pub fn is_sealed(file: &File, length: u64) -> bool {
    let mut tail = [0; SEAL.len()];
    file.read_exact_at(&mut tail, length.saturating_sub(SEAL.len() as u64)).is_ok() && tail == *SEAL
}

/// `bytes` without a last frame that is still being written. They are those of a segment from
/// `offset`, which is 0 or where a frame starts.
pub fn whole_frames(bytes: &[u8], offset: u64) -> &[u8] {
    let (mut whole, first) = (0, if offset == 0 { PREAMBLE_BYTES } else { 0 });
    let frame_at = |start: usize| {
        let length = u32::from_le_bytes(*bytes.get(start..)?.first_chunk()?);
        Some(start + 8 + length as usize).filter(|&end| end <= bytes.len())
    };
    while let Some(end) = frame_at(whole.max(first)) {
        whole = end;
    }
    &bytes[..whole]
}

/// Why a segment has no more chunks to give, other than its seal.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// It stops after a whole chunk, as it does while it is being written.
    #[error("is truncated")]
    Unsealed,
    #[error("is truncated")]
    Torn,
    #[error("is corrupt")]
    Corrupt,
    #[error("holds more than a segment may, so no systrace wrote it")]
    Oversized,
    #[error("is not a systrace segment")]
    Foreign,
    #[error("has format version {0}, and this systrace reads version {VERSION}: upgrade systrace")]
    Version(u32),
    #[error("cannot be read: {0}")]
    Io(#[from] io::Error),
}

impl Fault {
    /// Whether the file has gone since it was listed.
    pub fn is_deleted(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == io::ErrorKind::NotFound)
    }
}

/// The chunks of one segment.
pub struct Chunks {
    input: Take<Box<dyn Read + Send>>,
    length: u64,
    /// It is reused, since making one takes longer than inflating a small chunk.
    inflater: Decompressor<'static>,
}

impl Chunks {
    /// `input` has these `bytes` of a segment, from its start or from that of a frame. No more is
    /// read, so a file that grows meanwhile gives a steady view.
    pub fn new(input: Box<dyn Read + Send>, bytes: Range<u64>) -> Result<Self, Fault> {
        let input = input.take(bytes.end - bytes.start);
        let mut chunks = Self { input, length: bytes.end, inflater: Decompressor::new()? };
        if bytes.start > 0 {
            return Ok(chunks);
        }
        let preamble = chunks.up_to(PREAMBLE_BYTES as u64)?;
        let (magic, version) = preamble.split_at(preamble.len().min(MAGIC.len()));
        if !MAGIC.starts_with(magic) {
            return Err(Fault::Foreign);
        }
        match version.try_into().map(u32::from_le_bytes) {
            Ok(VERSION) => Ok(chunks),
            Ok(other) => Err(Fault::Version(other)),
            Err(_) if preamble.is_empty() => Err(Fault::Unsealed),
            Err(_) => Err(Fault::Torn),
        }
    }

    /// The next chunk, or `None` at the seal.
    pub fn next(&mut self) -> Result<Option<Chunk>, Fault> {
        self.next_payload()?.map(|payload| self.decode(&payload)).transpose()
    }

    /// Verifies the checksums of all remaining chunks, and decodes only the last that is whole.
    pub fn skim(&mut self) -> (Option<Chunk>, Result<(), Fault>) {
        let mut last = None;
        let outcome = loop {
            match self.next_payload() {
                Ok(Some(payload)) => last = Some(payload),
                end => break end.map(drop),
            }
        };
        match last.map(|payload| self.decode(&payload)).transpose() {
            Ok(last) => (last, outcome),
            Err(fault) => (None, Err(fault)),
        }
    }

    fn next_payload(&mut self) -> Result<Option<Vec<u8>>, Fault> {
        let head = self.up_to(8)?;
        let [length, checksum] = match head.as_chunks::<4>().0 {
            _ if head == SEAL => return Ok(None),
            _ if head.is_empty() => return Err(Fault::Unsealed),
            &[length, checksum] => [length, checksum].map(u32::from_le_bytes),
            _ => return Err(Fault::Torn),
        };
        if length == 0 || u64::from(length) > MAX_CHUNK_BYTES {
            return Err(Fault::Corrupt);
        }
        let payload = self.up_to(length.into())?;
        if payload.len() < length as usize {
            return Err(Fault::Torn);
        }
        if crc32fast::hash(&payload) != checksum {
            return Err(Fault::Corrupt);
        }
        Ok(Some(payload))
    }

    fn decode(&mut self, payload: &[u8]) -> Result<Chunk, Fault> {
        let inflated = match zstd::zstd_safe::get_frame_content_size(payload) {
            Ok(Some(size @ ..=MAX_CHUNK_BYTES)) => self.inflater.decompress(payload, size as usize),
            Ok(Some(_)) => return Err(Fault::Oversized),
            _ => return Err(Fault::Corrupt),
        };
        let inflated = inflated.map_err(|_| Fault::Corrupt)?;
        limits::has_few_items(&inflated).then_some(()).ok_or(Fault::Oversized)?;
        let mut chunk = Chunk::decode(&*inflated).map_err(|_| Fault::Corrupt)?;
        // Earlier releases did not redact what they wrote.
        chunk.redact();
        limits::has_few_facts(&chunk, payload.len()).then_some(chunk).ok_or(Fault::Oversized)
    }

    /// The offset in the segment of the next byte to be read.
    pub fn position(&self) -> u64 {
        self.length - self.input.limit()
    }

    fn up_to(&mut self, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length.min(self.input.limit()) as usize);
        (&mut self.input).take(length).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
