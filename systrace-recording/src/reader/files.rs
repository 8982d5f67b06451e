//! Finding the segments under a folder.

use std::{
    io::Read as _,
    path::{Path, PathBuf},
    sync::Arc,
};

use itertools::Itertools as _;

use super::{Entry, OpenError, Storage};
use crate::{
    proto::{Chunk, Header},
    segment::{self, Chunks, EVENTS, Fault, IMPORT, LEDGER, PRUNED, SEAL, STREAM},
};

/// A folder may hold the outputs of several nodes, each with its recordings.
pub const MAX_DEPTH: usize = 2;

/// A segment as long as it was when it was found.
#[derive(Clone, Debug)]
pub struct SegmentFile {
    /// The file's path.
    pub path: PathBuf,
    /// Its place in its run, from 1.
    pub number: u32,
    /// The file's size in bytes.
    pub length: u64,
    storage: Arc<dyn Storage>,
}

impl SegmentFile {
    /// `None` if it is not there, as when retention has just deleted it.
    pub(super) fn measure(storage: &Arc<dyn Storage>, number: u32, path: PathBuf) -> Option<Self> {
        let length = storage.measure(&path).ok()?.length;
        Some(Self { path, number, length, storage: storage.clone() })
    }

    pub(super) fn open(&self) -> Result<Chunks, Fault> {
        Chunks::new(self.storage.open(&self.path, 0..self.length)?, 0..self.length)
    }

    /// Whether it is on this host, and ends in a seal.
    pub fn is_sealed(&self) -> bool {
        let (mut tail, bytes) = (*SEAL, self.length.saturating_sub(SEAL.len() as u64)..self.length);
        let mut read = || self.storage.open(&self.path, bytes.clone())?.read_exact(&mut tail);
        !self.is_remote() && read().is_ok() && tail == *SEAL
    }

    /// The last whole chunk, and what is wrong with the segment.
    pub(super) fn skim(&self) -> (Option<Chunk>, Result<(), Fault>) {
        self.open().map_or_else(|fault| (None, Err(fault)), |mut chunks| chunks.skim())
    }

    pub(super) fn is_remote(&self) -> bool {
        self.storage.is_remote()
    }
}

/// The files of one recording.
#[derive(Clone, Debug, Default)]
pub struct JobFiles {
    /// The recording's own folder.
    pub folder: PathBuf,
    /// The ledger's segments, in order.
    pub ledger: Vec<SegmentFile>,
    /// The event segments of each rank and launcher, in order.
    pub streams: Vec<Vec<SegmentFile>>,
    /// The service has deleted some of its segments.
    pub is_pruned: bool,
}

impl JobFiles {
    /// The recordings in or below `path`.
    pub fn find(storage: &Arc<dyn Storage>, path: &Path) -> Result<Vec<Self>, OpenError> {
        let found = search(storage, path, MAX_DEPTH)?;
        if found.is_empty() { Err(OpenError::NoRecording(path.into())) } else { Ok(found) }
    }

    /// The first header that can be read.
    pub fn header(&self) -> Option<Header> {
        self.segments().find_map(|segment| segment.open().ok()?.next().ok()??.header)
    }

    /// Whether a daemon on this host still writes it.
    pub fn is_being_written(&self) -> bool {
        self.segments().next().is_some_and(|it| it.storage.is_being_written(&self.folder))
    }

    pub(super) fn is_remote(&self) -> bool {
        self.segments().any(SegmentFile::is_remote)
    }

    /// The ledger's segments, and then those of events.
    pub fn segments(&self) -> impl Iterator<Item = &SegmentFile> {
        self.ledger.iter().chain(self.streams.iter().flatten())
    }
}

fn search(
    storage: &Arc<dyn Storage>,
    path: &Path,
    depth: usize,
) -> Result<Vec<JobFiles>, OpenError> {
    let (this, folders) = list_recording(storage, path)?;
    if this.segments().next().is_some() {
        let imports = folders.iter().filter(|path| is_named(path, IMPORT));
        let imports = imports.map(|it| Ok(list_recording(storage, it)?.0));
        return [Ok(this)].into_iter().chain(imports).collect();
    }
    let (mut nodes, mut refusal) = (Vec::new(), None);
    // A hidden folder may be an import or an export that is not finished.
    for folder in folders.iter().filter(|it| depth > 0 && !is_named(it, ".")) {
        match search(storage, folder, depth - 1) {
            Ok(found) => nodes.extend(found),
            // It may be `lost+found`, or another user's recording beside ours.
            Err(error) => refusal = Some(error),
        }
    }
    refusal.filter(|_| nodes.is_empty()).map_or(Ok(nodes), Err)
}

pub(super) fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

/// Also returns the folders that hold no events. It measures the events before the ledger, which is
/// written first and so covers them all.
fn list_recording(
    storage: &Arc<dyn Storage>,
    folder: &Path,
) -> Result<(JobFiles, Vec<PathBuf>), OpenError> {
    let folders = entries(storage, folder)?.into_iter().filter(|entry| entry.is_folder);
    let (mut named, others): (Vec<_>, Vec<_>) =
        folders.map(|entry| entry.path).partition(|path| is_named(path, STREAM));
    // A process that turns out to be a rank moves to its own stream from that of an older one.
    named.sort_by_cached_key(|path| lead_of(path));
    let mut streams = Vec::new();
    for stream in named {
        streams.push(segments(storage, &entries(storage, &stream)?, EVENTS));
    }
    streams.retain(|segments| !segments.is_empty());
    let own = entries(storage, folder)?;
    let is_pruned = own.iter().any(|entry| is_named(&entry.path, PRUNED));
    let ledger = segments(storage, &own, LEDGER);
    Ok((JobFiles { folder: folder.into(), streams, ledger, is_pruned }, others))
}

/// The id of the process that a stream's folder is named after.
pub fn lead_of(folder: &Path) -> Option<u32> {
    folder.to_string_lossy().rsplit_once('-')?.1.parse().ok()
}

fn segments(storage: &Arc<dyn Storage>, entries: &[Entry], run: &str) -> Vec<SegmentFile> {
    let measure = |(number, path)| SegmentFile::measure(storage, number, path);
    numbered(entries, run).into_iter().filter_map(measure).collect()
}

/// The segments of `run` that are among `entries`, in order.
pub(super) fn numbered(entries: &[Entry], run: &str) -> Vec<(u32, PathBuf)> {
    let numbered = |it: &Entry| Some((segment::number(run, &it.path)?, it.path.clone()));
    entries.iter().filter(|it| !it.is_folder).filter_map(numbered).sorted().collect()
}

fn entries(storage: &Arc<dyn Storage>, path: &Path) -> Result<Vec<Entry>, OpenError> {
    let mut entries =
        storage.list(path).map_err(|error| OpenError::Folder { path: path.into(), error })?;
    entries.sort();
    Ok(entries)
}
