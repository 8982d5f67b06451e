//! `systrace ship`: keeping a copy of an output folder in a bucket.
//!
//! A segment is only ever appended to, and a key says which of its bytes it has. So the bucket itself
//! says what is left to do, and nothing is lost or doubled wherever this is interrupted.

mod copy;
mod pace;

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use bytesize::ByteSize;
use systrace_recording::{Disk, JobFiles, OpenError, Storage};

use self::copy::RemoteCopy;
use crate::{
    period, say,
    stop::StopSignal,
    store::{Access, Bucket, Failure},
};

/// How often all recordings are looked at. Those that are being written are in each round.
const SEARCH_INTERVAL: Duration = Duration::from_secs(10);
/// For so long a round works on a backlog, before the running jobs have their turn again.
const BACKLOG_TIME: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// A daemon's --output
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The bucket and prefix, such as s3://traces/cluster-a. All nodes can share it
    #[arg(value_name = "URL")]
    url: String,
    /// Ship what is there, and exit
    #[arg(long)]
    once: bool,
    /// How often to look for new data
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = period)]
    every: Duration,
    #[command(flatten)]
    access: Access,
}

struct Shipper<'a> {
    folder: &'a Path,
    bucket: Bucket,
    /// When all recordings were last looked for, and when the folder had changed by then.
    searched: Option<(Instant, Option<SystemTime>)>,
    /// By folder, with whether it was being written.
    recordings: BTreeMap<PathBuf, (bool, Recording)>,
    /// The objects and bytes that were sent of recordings which have since been deleted.
    sent: (u64, u64),
}

enum Recording {
    /// The bucket has not been asked about it yet.
    Found(JobFiles),
    Copied(Box<RemoteCopy>),
}

pub fn run(options: &Options) -> Result<String> {
    let (bucket, stop) = (Bucket::at(&options.url, &options.access)?, StopSignal::listen()?);
    // A mistake must show at once, also on a node that has recorded nothing yet.
    bucket.check_settings()?;
    let (folder, recordings) = (&*options.folder, BTreeMap::new());
    let mut shipper = Shipper { folder, bucket, searched: None, recordings, sent: (0, 0) };
    let (mut is_last, mut has_failed) = (options.once, false);
    while !is_last {
        let began = Instant::now();
        let mut pause = options.every;
        match shipper.round(false) {
            Ok(false) => pause = Duration::ZERO,
            Ok(true) if std::mem::take(&mut has_failed) => say("note", "the bucket has caught up"),
            Ok(true) => {}
            Err(error) if matches!(error.downcast_ref(), Some(OpenError::NoRecording(_))) => {}
            Err(_) if has_failed => {}
            Err(error) => {
                say("warning", &format!("{error:#}. Shipping goes on when it can"));
                has_failed = true;
            }
        }
        is_last = stop.comes_within(pause.saturating_sub(began.elapsed()));
    }
    match shipper.round(true) {
        Err(error) if options.once || !error.is::<OpenError>() => return Err(error),
        _ => {}
    }
    let (count, bytes) = shipper.recordings.values().fold(shipper.sent, |sum, it| it.1.add_to(sum));
    Ok(format!("shipped {count} objects of {} to {}", ByteSize(bytes), options.url))
}

impl Shipper<'_> {
    /// Returns whether no backlog is left.
    fn round(&mut self, is_last: bool) -> Result<bool> {
        self.update(is_last)?;
        let outcome = self.ship(is_last);
        if outcome.as_ref().is_err_and(|error| error.is::<Failure>()) {
            self.copies().for_each(RemoteCopy::recheck_recent);
        }
        outcome
    }

    fn update(&mut self, is_last: bool) -> Result<()> {
        let disk: Arc<dyn Storage> = Arc::new(Disk);
        let modified = self.folder.metadata().and_then(|it| it.modified()).ok();
        let is_fresh =
            |(when, then): (Instant, _)| when.elapsed() < SEARCH_INTERVAL && then == modified;
        let mut found = Vec::new();
        if !is_last && self.searched.is_some_and(is_fresh) {
            let live = self.recordings.iter().filter(|(_, (is_live, _))| *is_live);
            found.extend(live.flat_map(|(folder, _)| JobFiles::find(&disk, folder)).flatten());
        } else {
            found = JobFiles::find(&disk, self.folder)?;
            // A folder is made a moment before its first segment.
            let is_settled =
                modified.and_then(|it| it.elapsed().ok()).is_none_or(|it| it.as_secs() > 0);
            self.searched = is_settled.then(|| (Instant::now(), modified));
            let is_gone = |folder: &PathBuf, _: &mut _| found.iter().all(|it| it.folder != *folder);
            let gone = self.recordings.extract_if(.., is_gone);
            self.sent = gone.fold(self.sent, |sum, (_, (_, it))| it.add_to(sum));
        }
        for files in found {
            // One that has ended since it was listed must be listed once more.
            let has_grown =
                self.recordings.get(&files.folder).is_none_or(|(_, it)| it.has_grown_to(&files));
            let is_open = !files.ledger.last().is_some_and(|it| it.is_sealed());
            let is_live = files.is_being_written() || is_open && has_grown;
            match self.recordings.get_mut(&files.folder) {
                Some((was_live, Recording::Copied(copy))) => {
                    (*was_live, copy.files) = (is_live, files)
                }
                _ => drop(
                    self.recordings
                        .insert(files.folder.clone(), (is_live, Recording::Found(files))),
                ),
            }
        }
        Ok(())
    }

    /// Running jobs come first, and then the newest. One that cannot be read holds up no other.
    fn ship(&mut self, is_last: bool) -> Result<bool> {
        let mut order = Vec::from_iter(self.recordings.values_mut().rev());
        order.sort_by_key(|(is_live, _)| Reverse(*is_live));
        let deadline = (!is_last).then(|| Instant::now() + BACKLOG_TIME);
        let (mut is_complete, mut unread) = (true, None);
        let mut check = |outcome: Result<bool>| {
            match outcome {
                Err(error) if error.is::<Failure>() => return Err(error),
                Err(error) => unread = unread.take().or(Some(error)),
                Ok(is_done) => is_complete &= is_done,
            }
            Ok(())
        };
        for (is_live, recording) in &mut order {
            let is_late = !*is_live && deadline.is_some_and(|it| Instant::now() > it);
            check(match is_late {
                true => Ok(matches!(recording, Recording::Copied(copy) if !copy.is_behind())),
                false => recording.ship_latest(&self.bucket, is_last).map(|()| true),
            })?;
        }
        for (_, recording) in order {
            if let Recording::Copied(copy) = recording {
                check(copy.ship_older(deadline))?;
            }
        }
        unread.map_or(Ok(is_complete), Err)
    }

    fn copies(&mut self) -> impl Iterator<Item = &mut RemoteCopy> {
        self.recordings.values_mut().filter_map(|(_, recording)| match recording {
            Recording::Found(_) => None,
            Recording::Copied(copy) => Some(&mut **copy),
        })
    }
}

impl Recording {
    fn ship_latest(&mut self, bucket: &Bucket, is_last: bool) -> Result<()> {
        if let Self::Found(files) = self
            && let Some(copy) = RemoteCopy::of(files, bucket)?
        {
            *self = Self::Copied(copy.into());
        }
        if let Self::Copied(copy) = self { copy.ship_latest(is_last) } else { Ok(()) }
    }

    /// Whether `files` have more than it had.
    fn has_grown_to(&self, files: &JobFiles) -> bool {
        let end = |files: &JobFiles| files.ledger.last().map(|it| (it.number, it.length));
        end(match self {
            Self::Found(before) => before,
            Self::Copied(copy) => &copy.files,
        }) < end(files)
    }

    fn add_to(&self, (count, bytes): (u64, u64)) -> (u64, u64) {
        match self {
            Self::Found(_) => (count, bytes),
            Self::Copied(copy) => (count + copy.sent.0, bytes + copy.sent.1),
        }
    }
}
