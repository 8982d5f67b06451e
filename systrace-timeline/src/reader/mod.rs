//! Opening recordings, whether finished, still being written or damaged.

mod files;
mod hindsight;
mod imports;
mod job;
mod line_up;
mod recent;
mod sequences;
mod stream;

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

pub use imports::Imported;
pub use job::Job;
pub use sequences::{SEQUENCE_NUMBERS, Sequences};
pub use stream::Stream;

/// The recordings under some folders. Opening reads only their ledgers.
#[derive(Debug)]
pub struct Recording {
    /// One for each run of a daemon, oldest first.
    pub jobs: Vec<Job>,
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
    /// Opens each of `paths`: a daemon's output folder, or one job's folder in it.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self, OpenError> {
        let mut recording = Self { jobs: Vec::new(), damage: Vec::new() };
        let mut seen = BTreeSet::new();
        for path in paths {
            let found = files::find_jobs(path.as_ref())?;
            let is_new = |job: &files::JobFiles| seen.insert(job.folder.canonicalize().ok());
            for files in found.into_iter().filter(is_new) {
                recording.jobs.extend(Job::read(files, &mut recording.damage));
            }
        }
        if recording.jobs.is_empty() {
            let first = recording.damage.into_iter().next();
            return Err(OpenError::Unreadable(
                first.unwrap_or_else(|| "no folder was named".into()),
            ));
        }
        recording.jobs = imports::join(recording.jobs);
        recording.jobs.sort_by_key(|job| job.origin.realtime_ns);
        Ok(recording)
    }
}
