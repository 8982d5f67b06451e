//! Opening recordings, whether finished, still being written or damaged.

mod events;
mod files;
mod hindsight;
mod imports;
mod job;
mod line_up;
mod recent;
mod sequences;
mod shelf;
mod storage;
mod stream;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use files::{JobFiles, SegmentFile};
pub use imports::Imported;
pub use job::Job;
pub(crate) use line_up::{partner, shifts};
pub use sequences::{SEQUENCE_NUMBERS, Sequences};
pub use storage::{Disk, Entry, Storage};
pub use stream::Stream;

use self::shelf::in_parallel;
use crate::{
    cluster::{Cluster, Laps},
    ledger::Lap,
};

/// The recordings under some folders. Opening reads only their ledgers.
#[derive(Debug)]
pub struct Recording {
    /// One for each run of a daemon, oldest first.
    pub jobs: Vec<Job>,
    /// The training jobs that several of those have ranks of.
    pub clusters: Vec<Cluster>,
    /// A sentence for each file that is missing or could not be read in full.
    pub damage: Vec<String>,
}

/// Nothing at all could be read.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// A folder could not be listed.
    #[error("cannot read {}: {error}. {}", path.display(), remedy(error))]
    Folder {
        /// The folder.
        path: PathBuf,
        /// Why not.
        error: io::Error,
    },
    /// A folder has no segments.
    #[error("{} holds no systrace recording. {WHICH_FOLDER}", .0.display())]
    NoRecording(PathBuf),
    /// No segment has a readable chunk; the sentence says why.
    #[error("{0}. Nothing else there can be read either")]
    Unreadable(String),
}

const WHICH_FOLDER: &str = "Name the folder that was given to systrace-daemon as --output";

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "Run this as the user who started the daemon, or with sudo"
        }
        _ => WHICH_FOLDER,
    }
}

impl Recording {
    /// Opens each of `paths`: a daemon's output folder, one job's folder in it, or a folder of outputs.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self, OpenError> {
        let disk: Arc<dyn Storage> = Arc::new(Disk);
        let found = paths.iter().map(|path| JobFiles::find(&disk, path.as_ref()));
        Self::of(found.collect::<Result<Vec<_>, _>>()?.concat(), u64::MAX)
    }

    /// If their ledgers take more than `held_bytes` as files, each job's have to be [loaded](Job::loaded).
    pub fn of(mut found: Vec<JobFiles>, held_bytes: u64) -> Result<Self, OpenError> {
        let mut seen = BTreeSet::new();
        found.retain(|it| seen.insert(it.folder.canonicalize().unwrap_or(it.folder.clone())));
        let bytes: u64 = found.iter().flat_map(|it| &it.ledger).map(|it| it.length).sum();
        let is_remote = found.iter().flat_map(JobFiles::segments).any(SegmentFile::is_remote);
        let read = in_parallel(&found, is_remote, |_, files| {
            let mut damage = Vec::new();
            let job = Job::read(files, &mut damage).map(|mut job| {
                let may_join = found.len() > 1 && job.import.is_none();
                let laps = if may_join { job.laps() } else { Laps::new() };
                if may_join && bytes > held_bytes {
                    job.shelve(files.clone());
                }
                ((job.folder.clone(), laps), job)
            });
            (job, damage)
        });
        let (read, damage): (Vec<_>, Vec<_>) = read.into_iter().unzip();
        let (mut laps, jobs): (BTreeMap<_, _>, Vec<_>) = read.into_iter().flatten().unzip();
        let damage = damage.concat();
        if jobs.is_empty() {
            let first = damage.into_iter().next();
            return Err(OpenError::Unreadable(
                first.unwrap_or_else(|| "no folder was named".into()),
            ));
        }
        let mut jobs = imports::join(jobs);
        jobs.sort_by_key(|job| job.origin.realtime_ns);
        let laps = jobs.iter().map(|job| laps.remove(&job.folder).unwrap_or_default()).collect();
        Ok(Self { clusters: Cluster::find(&mut jobs, laps), jobs, damage })
    }

    /// What `work` makes of each job, [loaded](Job::loaded), and its index.
    pub fn map_jobs<R: Send>(&self, work: impl Fn(usize, &Job) -> R + Sync) -> Vec<R> {
        let is_remote = self.jobs.iter().flat_map(|job| &job.streams).any(Stream::is_remote);
        in_parallel(&self.jobs, is_remote, |index, job| work(index, &job.loaded()))
    }

    /// Keeps the jobs that are wanted, and those that are in a cluster with one.
    pub fn retain(&mut self, is_wanted: impl Fn(&Job) -> bool) {
        let mut kept: BTreeSet<_> =
            (0..self.jobs.len()).filter(|&it| is_wanted(&self.jobs[it])).collect();
        self.clusters.retain(|cluster| cluster.nodes.iter().any(|node| kept.contains(&node.job)));
        kept.extend(self.clusters.iter().flat_map(|cluster| &cluster.nodes).map(|node| node.job));
        let kept = Vec::from_iter(kept);
        for node in self.clusters.iter_mut().flat_map(|cluster| &mut cluster.nodes) {
            node.job = kept.partition_point(|&index| index < node.job);
        }
        let mut indexes = 0..;
        self.jobs.retain(|_| indexes.next().is_some_and(|it| kept.binary_search(&it).is_ok()));
    }
}

impl Job {
    /// Those of its ranks.
    pub fn laps(&self) -> Laps {
        let of = |id| (id, self.ledger(id).iter().map(Lap::of).collect());
        self.ranks().into_iter().map(|process| of(process.id)).collect()
    }
}
