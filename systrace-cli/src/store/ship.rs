//! `systrace ship`: keeping a copy of an output folder in a bucket.
//!
//! A segment is only ever appended to, and always goes to the same key. So the bucket's own sizes
//! say what is left to do, and nothing is lost or doubled wherever this is interrupted.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use bytesize::ByteSize;
use futures_util::future::select;
use systrace_control::parse_duration;
use systrace_recording::{Disk, JobFiles, OpenError, PRUNED, SegmentFile, Storage, whole_frames};
use tokio::signal::unix::{SignalKind, signal};

use super::bucket::{Access, Bucket, Failure};
use crate::say;

/// Open segments go up whole each time. Beyond this size, they wait until they have grown by a
/// tenth, or there is a finding, or the copy is old.
const SMALL_BYTES: u64 = 4 << 20;
const MAX_AGE: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Options {
    /// A daemon's --output
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Such as s3://traces/cluster-a. All nodes can share it
    #[arg(value_name = "URL")]
    url: String,
    /// Ship what is there, and exit
    #[arg(long)]
    once: bool,
    /// How often to look for new data
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = period)]
    every: Duration,
    #[command(flatten)]
    access: Access,
}

/// What the bucket has of one recording.
struct RemoteCopy {
    /// The start of its keys.
    key: String,
    /// By key: how long the file was when it was last dealt with.
    lengths: BTreeMap<String, u64>,
    /// When the open segments were last shipped, and how many findings there were then.
    refreshed: Option<(Instant, usize)>,
}

struct Shipper {
    bucket: Bucket,
    copies: BTreeMap<PathBuf, RemoteCopy>,
    /// Segments and bytes.
    shipped: (u64, u64),
}

pub fn run(options: &Options) -> Result<String> {
    let bucket = Bucket::at(&options.url, &options.access)?;
    let listen = |kind| bucket.wait_for(async { signal(kind) });
    let [mut interrupt, mut terminate] =
        [listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?];
    // A mistake in the settings must show at once, also on a node that has recorded nothing yet.
    if let Err(failure @ Failure { is_permanent: true, .. }) = bucket.list(&bucket.key(""), 1) {
        return Err(failure.into());
    }
    let mut shipper = Shipper { bucket: bucket.clone(), copies: BTreeMap::new(), shipped: (0, 0) };
    let (mut is_last, mut last_error) = (options.once, None);
    while !is_last {
        let outcome = shipper.round(&options.folder, false);
        let is_empty =
            |error: &anyhow::Error| matches!(error.downcast_ref(), Some(OpenError::NoRecording(_)));
        let now = outcome.err().filter(|error| !is_empty(error)).map(|error| format!("{error:#}"));
        match (&last_error, &now) {
            (None, Some(why)) => say("warning", &format!("{why}. Shipping goes on when it can")),
            (Some(_), None) => say("note", "the bucket has caught up"),
            _ => {}
        }
        last_error = now;
        let stop_signal = async {
            select(Box::pin(interrupt.recv()), Box::pin(terminate.recv())).await;
        };
        is_last = bucket
            .wait_for(async { tokio::time::timeout(options.every, stop_signal).await })
            .is_ok();
    }
    match shipper.round(&options.folder, true) {
        Err(error) if options.once || !error.is::<OpenError>() => return Err(error),
        _ => {}
    }
    let (count, bytes) = shipper.shipped;
    Ok(format!("shipped {count} segments of {} to {}", ByteSize(bytes), options.url))
}

impl Shipper {
    /// One recording that cannot be read holds up no other.
    fn round(&mut self, folder: &Path, is_last: bool) -> Result<()> {
        let found = JobFiles::find(&(Arc::new(Disk) as Arc<dyn Storage>), folder)?;
        self.copies.retain(|folder, _| found.iter().any(|files| files.folder == *folder));
        let mut outcome = Ok(());
        for files in &found {
            match self.ship(files, is_last) {
                Err(error) if error.is::<Failure>() => {
                    // A store that has crashed may lack what it had confirmed.
                    self.copies.clear();
                    return Err(error);
                }
                shipped => outcome = outcome.and(shipped),
            }
        }
        outcome
    }

    fn ship(&mut self, files: &JobFiles, is_last: bool) -> Result<()> {
        let copy = match self.copies.entry(files.folder.clone()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) if let Some(copy) = RemoteCopy::of(files, &self.bucket)? => {
                entry.insert(copy)
            }
            Entry::Vacant(_) => return Ok(()),
        };
        // The ledger goes last, so that it never covers a time that the events do not.
        let segments = files.streams.iter().flatten().chain(&files.ledger);
        let grown = Vec::from_iter(segments.filter(|it| it.length > copy.length(files, it)));
        let open = || grown.iter().filter(|segment| !segment.is_sealed());
        let (bytes, new_bytes) = open().fold((0, 0), |(bytes, new_bytes), it| {
            (bytes + it.length, new_bytes + it.length - copy.length(files, it))
        });
        let is_fresh =
            |(when, findings): (Instant, _)| when.elapsed() < MAX_AGE && findings == files.findings;
        let is_due = is_last
            || bytes <= SMALL_BYTES.max(10 * new_bytes)
            || !copy.refreshed.is_some_and(is_fresh);

        for segment in grown.iter().filter(|segment| is_due || segment.is_sealed()) {
            let mut bytes = match fs::read(&segment.path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                read => read.with_context(|| cannot_read(&segment.path))?,
            };
            bytes.truncate(segment.length as usize);
            bytes.truncate(whole_frames(&bytes).len());
            let length = bytes.len() as u64;
            if length > copy.length(files, segment) || length == segment.length {
                self.bucket.put(&copy.key_of(files, segment), bytes)?;
                self.shipped = (self.shipped.0 + 1, self.shipped.1 + length);
            }
            copy.lengths.insert(copy.key_of(files, segment), segment.length);
        }
        if is_due {
            copy.refreshed = Some((Instant::now(), files.findings));
        }
        let marker = format!("{}{PRUNED}", copy.key);
        if files.is_pruned && !copy.lengths.contains_key(&marker) && copy.has_gaps(files) {
            self.bucket.put(&marker, Vec::new())?;
            copy.lengths.insert(marker, 0);
        }
        Ok(())
    }
}

impl RemoteCopy {
    /// `None` until it has a header.
    fn of(files: &JobFiles, bucket: &Bucket) -> Result<Option<Self>> {
        let Some(header) = files.header() else {
            let open = |it: &SegmentFile| {
                fs::File::open(&it.path).map(drop).with_context(|| cannot_read(&it.path))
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
        let lengths = bucket.list(&key, usize::MAX)?.into_iter().collect();
        Ok(Some(Self { key, lengths, refreshed: None }))
    }

    fn key_of(&self, files: &JobFiles, segment: &SegmentFile) -> String {
        let path = segment.path.strip_prefix(&files.folder).unwrap_or(&segment.path);
        format!("{}{}", self.key, path.display())
    }

    fn length(&self, files: &JobFiles, segment: &SegmentFile) -> u64 {
        self.lengths.get(&self.key_of(files, segment)).copied().unwrap_or(0)
    }

    /// Whether retention has deleted a segment that was never shipped.
    fn has_gaps(&self, files: &JobFiles) -> bool {
        let lacks_some = |last: &SegmentFile| {
            let key = self.key_of(files, last);
            let run = key.rsplit_once('-').map_or(&*key, |(run, _)| run);
            self.lengths.keys().filter(|it| it.starts_with(run)).count() < last.number as usize
        };
        files.streams.iter().chain([&files.ledger]).filter_map(|run| run.last()).any(lacks_some)
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}. Run this as its owner, or in the group systrace", path.display())
}

fn period(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text).filter(|it| !it.is_zero()).ok_or("write a time above zero, such as 10s")
}
