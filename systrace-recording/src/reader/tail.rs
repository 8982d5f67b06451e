//! Reading a ledger as it grows, each byte once.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use super::{
    Storage,
    files::{MAX_DEPTH, is_named, numbered},
};
use crate::{
    proto::{Chunk, Header},
    segment::{self, Chunks, Fault, IMPORT, LEDGER, STREAM},
};

/// After so many reads that found nothing, the folder is searched for a later segment.
const IDLE_READS_PER_SEARCH: u32 = 5;

/// A place in a ledger.
#[derive(Clone, Debug)]
pub struct Tail {
    pub(super) storage: Arc<dyn Storage>,
    folder: PathBuf,
    /// The numbers of the segments that there were at first.
    segments: Vec<u32>,
    number: u32,
    position: u64,
    idle_reads: u32,
    follows_a_gap: bool,
    is_finished: bool,
}

/// What is in a folder.
#[derive(Debug)]
pub enum Found {
    /// It is a recording.
    Ledger(Tail),
    /// It is none, but these may be or may hold some.
    Folders(Vec<PathBuf>),
}

impl Tail {
    /// At the start of the ledger in `folder`, if there is one.
    pub fn of(storage: &Arc<dyn Storage>, folder: &Path) -> io::Result<Option<Self>> {
        let found = Self::search(storage, folder, MAX_DEPTH)?;
        Ok(if let Found::Ledger(tail) = found { Some(tail) } else { None })
    }

    /// Looks in a `folder` that is `depth` levels below one that the user has named.
    pub fn search(storage: &Arc<dyn Storage>, folder: &Path, depth: usize) -> io::Result<Found> {
        let entries = storage.list(folder)?;
        let segments = Vec::from_iter(numbered(&entries, LEDGER).into_iter().map(|it| it.0));
        let Some(&number) = segments.first() else {
            let folders = entries.into_iter().filter(|it| it.is_folder && depth < MAX_DEPTH);
            let is_other =
                |path: &PathBuf| ![".", STREAM, IMPORT].iter().any(|it| is_named(path, it));
            return Ok(Found::Folders(folders.map(|it| it.path).filter(is_other).collect()));
        };
        Ok(Found::Ledger(Self {
            storage: storage.clone(),
            folder: folder.into(),
            segments,
            number,
            position: 0,
            idle_reads: 0,
            follows_a_gap: false,
            is_finished: false,
        }))
    }

    /// The recording's own folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// When the segment that was the last one at first has last grown.
    pub fn modified(&self) -> io::Result<SystemTime> {
        let last = self.segments.last().unwrap_or(&self.number);
        Ok(self.storage.measure(&self.path(*last))?.modified)
    }

    /// The first that can be read.
    pub fn header(&self) -> Option<Header> {
        self.segments.iter().find_map(|&number| self.chunks(number, 0).ok()??.next().ok()??.header)
    }

    /// Whether there are more than `count` segments from here on.
    pub fn has_more_than(&self, count: usize) -> bool {
        self.segments.iter().filter(|&&it| it >= self.number).count() > count
    }

    /// Passes over all but the last `count` segments.
    pub fn skip_to_last(&mut self, count: usize) {
        if self.has_more_than(count) {
            self.skip_to(self.segments[self.segments.len() - count]);
        }
    }

    /// Visits the chunks that have not been read, until `visit` returns false. It is also told
    /// whether some before a chunk were left out. Returns whether there were any.
    pub fn read(&mut self, mut visit: impl FnMut(Chunk, bool) -> bool) -> io::Result<bool> {
        let before = (self.number, self.position);
        while !self.is_finished {
            match self.read_segment(&mut visit) {
                Ok(true) => (self.number, self.position) = (self.number.saturating_add(1), 0),
                Err(Fault::Io(error)) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(error);
                }
                // On a network file system, what looks corrupt may only be half written.
                _ => break,
            }
        }
        let has_grown = (self.number, self.position) != before;
        self.idle_reads = if has_grown || self.is_finished { 0 } else { self.idle_reads + 1 };
        if self.idle_reads >= IDLE_READS_PER_SEARCH {
            let segments = numbered(&self.storage.list(&self.folder)?, LEDGER);
            // It takes two searches, since the segment may have been sealed since it was read.
            match segments.into_iter().find(|it| it.0 > self.number) {
                Some((next, _)) if self.idle_reads > IDLE_READS_PER_SEARCH => self.skip_to(next),
                Some(_) => {}
                None => self.idle_reads = 0,
            }
        }
        Ok(has_grown)
    }

    /// Returns whether it has come to the seal.
    fn read_segment(&mut self, visit: &mut impl FnMut(Chunk, bool) -> bool) -> Result<bool, Fault> {
        let Some(mut chunks) = self.chunks(self.number, self.position)? else { return Ok(false) };
        while let Some(chunk) = chunks.next()? {
            (self.position, self.is_finished) = (chunks.position(), chunk.finished);
            if !visit(chunk, std::mem::take(&mut self.follows_a_gap)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn chunks(&self, number: u32, position: u64) -> Result<Option<Chunks>, Fault> {
        let path = self.path(number);
        let bytes = position..self.storage.measure(&path)?.length;
        let open = || Chunks::new(self.storage.open(&path, bytes.clone())?, bytes.clone());
        (!bytes.is_empty()).then(open).transpose()
    }

    fn skip_to(&mut self, number: u32) {
        (self.number, self.position, self.idle_reads, self.follows_a_gap) = (number, 0, 0, true);
    }

    fn path(&self, number: u32) -> PathBuf {
        self.folder.join(segment::file_name(LEDGER, number))
    }
}
