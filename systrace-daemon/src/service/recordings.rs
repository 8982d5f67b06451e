//! Handing out the recordings that a client may read. Their files stay closed to users.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use systrace_control::RecordedJob;
use systrace_recording::{OutputFolder, Storage, Tail};

use super::users::Identity;
use crate::server::View;

pub struct Recordings {
    output: Arc<OutputFolder>,
    view: View,
}

impl Recordings {
    pub fn open(output: &Path, view: View) -> io::Result<Self> {
        Ok(Self { output: OutputFolder::open(output)?.into(), view })
    }

    pub fn jobs(&self) -> io::Result<Vec<RecordedJob>> {
        let folders = self.output.list("".as_ref())?.into_iter().filter(|it| it.is_folder);
        let mut jobs = Vec::from_iter(folders.filter_map(|it| self.job_of(&it.path)));
        jobs.sort_by_key(|job| job.start_ns);
        Ok(jobs)
    }

    pub fn list(&self, path: &Path) -> Option<Vec<(PathBuf, bool)>> {
        self.job_of(path)?;
        Some(self.output.list(path).ok()?.into_iter().map(|it| (it.path, it.is_folder)).collect())
    }

    pub fn segment(&self, path: &Path) -> Option<File> {
        self.job_of(path)?;
        self.output.segment(path).ok()
    }

    /// The one that `path` is in, if the client may see it.
    fn job_of(&self, path: &Path) -> Option<RecordedJob> {
        let recording = path.iter().next()?.to_str()?;
        let storage: Arc<dyn Storage> = self.output.clone();
        let header = Tail::of(&storage, recording.as_ref()).ok()??.header()?;
        let job =
            Identity { recording: recording.into(), labels: header.labels, user: header.user };
        job.is_in(&self.view).then(|| RecordedJob {
            is_running: storage.is_being_written(recording.as_ref()),
            start_ns: header.origin.unwrap_or_default().realtime_ns,
            recording: job.recording,
            labels: job.labels,
        })
    }
}
