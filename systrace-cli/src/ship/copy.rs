//! What the bucket has of one recording, and sending what it lacks.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt as _,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use systrace_recording::{Disk, JobFiles, PRUNED, SegmentFile, Storage, Tail, whole_frames};

use super::pace::{Due, Pace};
use crate::store::{
    Bucket,
    pieces::{self, Pieces},
};

/// A verdict on what has just happened needs so many of each rank's latest segments.
const LATEST_SEGMENTS: usize = 2;
/// So much is read and sent together.
const BATCH_BYTES: u64 = 16 << 20;
/// A store that has crashed may lack what it had confirmed within this time.
const RECHECK_WITHIN: Duration = Duration::from_secs(300);

pub struct RemoteCopy {
    pub files: JobFiles,
    bucket: Bucket,
    /// The start of its keys.
    key: String,
    /// By key.
    segments: BTreeMap<String, Shipped>,
    tail: Option<Tail>,
    pace: Pace,
    /// How many objects and bytes have been sent.
    pub sent: (u64, u64),
}

#[derive(Default)]
struct Shipped {
    pieces: Pieces,
    /// How long the file was when it was last dealt with. It may end in a frame that is not whole.
    seen_bytes: u64,
    sent: Option<Instant>,
    needs_recheck: bool,
}

impl RemoteCopy {
    /// `None` until it has a header.
    pub fn of(files: &JobFiles, bucket: &Bucket) -> Result<Option<Self>> {
        let Some(header) = files.header() else {
            let open = |it: &SegmentFile| {
                File::open(&it.path).map(drop).with_context(|| cannot_read(&it.path))
            };
            return files.segments().try_for_each(open).map(|()| None);
        };
        // Two daemons can give their folders the same name.
        let origin = crc32fast::hash(
            format!("{} {:?}", header.host, header.origin.map(|it| it.realtime_ns)).as_bytes(),
        );
        let folder = fs::canonicalize(&files.folder)?;
        let key = bucket
            .key(&format!("{}-{origin:08x}/", folder.file_name().unwrap_or_default().display()));
        let shipped =
            |pieces: Pieces| Shipped { seen_bytes: pieces.length(), pieces, ..<_>::default() };
        let segments = pieces::by_segment(bucket.list(&key, None)?);
        let mut tail = Tail::of(&(Arc::new(Disk) as Arc<dyn Storage>), &files.folder)?;
        tail.iter_mut().for_each(|tail| tail.skip_to_last(1));
        Ok(Some(Self {
            files: files.clone(),
            bucket: bucket.clone(),
            segments: segments.into_iter().map(|(key, it)| (key, shipped(it))).collect(),
            key,
            tail,
            pace: Pace::default(),
            sent: (0, 0),
        }))
    }

    /// Whether the bucket lacks any of it, or may.
    pub fn is_behind(&self) -> bool {
        self.files.segments().any(|segment| self.lacks(segment))
    }

    /// Has the bucket asked again what it has of all that was sent lately.
    pub fn recheck_recent(&mut self) {
        for shipped in self.segments.values_mut() {
            shipped.needs_recheck |= shipped.sent.is_some_and(|it| it.elapsed() < RECHECK_WITHIN);
        }
    }

    /// Sends the ledger and the latest events, if they are due or `is_last`.
    pub fn ship_latest(&mut self, is_last: bool) -> Result<()> {
        if !self.is_behind() {
            return Ok(());
        }
        let (now, is_live) = (Instant::now(), self.files.is_being_written());
        if let Some(tail) = self.tail.as_mut().filter(|_| is_live) {
            let see = |chunk, _| {
                self.pace.see(&chunk);
                true
            };
            tail.read(see).with_context(|| cannot_read(&self.files.folder))?;
        }
        let due = if is_last || !is_live { Due::Everything } else { self.pace.due(now) };
        // Events go first. A rank whose ledger has stalled would be blamed for having none.
        if due == Due::Everything {
            let latest =
                self.files.streams.iter().flat_map(|it| it.iter().rev().take(LATEST_SEGMENTS));
            self.send(latest.cloned().collect())?;
        }
        if due != Due::Nothing {
            for segment in self.files.ledger.clone() {
                self.send(vec![segment])?;
            }
        }
        self.pace.note(due, now);
        Ok(())
    }

    /// Sends older events, the newest first, until the `deadline`. Returns whether all are there.
    pub fn ship_older(&mut self, deadline: Option<Instant>) -> Result<bool> {
        let older = self.files.streams.iter().flat_map(|it| it.iter().rev().skip(LATEST_SEGMENTS));
        for segment in Vec::from_iter(older.filter(|it| self.lacks(it)).cloned()) {
            if deadline.is_some_and(|it| Instant::now() > it) {
                return Ok(false);
            }
            self.send(vec![segment])?;
        }
        let marker = format!("{}{PRUNED}", self.key);
        if self.files.is_pruned && !self.segments.contains_key(&marker) && self.has_gaps() {
            self.bucket.put(vec![(marker.clone(), Vec::new())])?;
            self.segments.insert(marker, Shipped::default());
        }
        Ok(true)
    }

    fn lacks(&self, segment: &SegmentFile) -> bool {
        let shipped = self.segments.get(&self.key_of(segment));
        shipped.is_none_or(|it| it.needs_recheck || it.seen_bytes < segment.length)
    }

    fn send(&mut self, mut segments: Vec<SegmentFile>) -> Result<()> {
        segments.retain(|segment| self.lacks(segment));
        while !segments.is_empty() {
            let (mut objects, mut done, mut size) = (Vec::new(), Vec::new(), 0);
            while size < BATCH_BYTES
                && let Some(segment) = segments.pop()
            {
                let key = self.key_of(&segment);
                let shipped = self.segments.entry(key.clone()).or_default();
                if shipped.needs_recheck {
                    *shipped =
                        Shipped { sent: shipped.sent, needs_recheck: true, ..<_>::default() };
                    shipped.pieces.learn(&key, &self.bucket.list(&key, None)?);
                }
                let (start, bytes) = match read_more(&segment, &shipped.pieces) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => (0, Vec::new()),
                    read => read.with_context(|| cannot_read(&segment.path))?,
                };
                let piece = start..start + bytes.len() as u64;
                size += bytes.len() as u64;
                if !bytes.is_empty() {
                    let is_last = piece.end == segment.length && segment.is_sealed();
                    objects.push((shipped.pieces.key_of_next(&key, piece.clone(), is_last), bytes));
                    shipped.sent = Some(Instant::now());
                }
                done.push((key, piece, segment.length));
            }
            let count = objects.len() as u64;
            self.bucket.put(objects)?;
            self.sent = (self.sent.0 + count, self.sent.1 + size);
            for (key, piece, length) in done {
                let shipped = self.segments.entry(key).or_default();
                shipped.pieces.add(piece);
                (shipped.seen_bytes, shipped.needs_recheck) = (length, false);
            }
        }
        Ok(())
    }

    fn key_of(&self, segment: &SegmentFile) -> String {
        let path = segment.path.strip_prefix(&self.files.folder).unwrap_or(&segment.path);
        format!("{}{}", self.key, path.display())
    }

    /// Whether retention has deleted a segment that was never shipped.
    fn has_gaps(&self) -> bool {
        let lacks_some = |last: &SegmentFile| {
            let key = self.key_of(last);
            let run = key.rsplit_once('-').map_or(&*key, |(run, _)| run);
            let its = self.segments.iter().filter(|(it, _)| it.starts_with(run) && **it != key);
            its.filter(|(_, it)| it.pieces.length() > 0).count() + 1 < last.number as usize
        };
        let JobFiles { streams, ledger, .. } = &self.files;
        streams.iter().chain([ledger]).filter_map(|run| run.last()).any(lacks_some)
    }
}

/// The next piece of `segment`, and where that starts. It is empty if no frame has become whole.
fn read_more(segment: &SegmentFile, shipped: &Pieces) -> io::Result<(u64, Vec<u8>)> {
    let (file, length) = (File::open(&segment.path)?, shipped.length());
    let read = |start: u64, end: u64| {
        let mut bytes = vec![0; end.saturating_sub(start) as usize];
        file.read_exact_at(&mut bytes, start).map(|()| bytes)
    };
    let mut new = read(length, segment.length)?;
    new.truncate(whole_frames(&new, length).len());
    let start = shipped.start_of_next(length + new.len() as u64);
    Ok((start, if start < length { [read(start, length)?, new].concat() } else { new }))
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}. Run this as its owner, or in the group systrace", path.display())
}
