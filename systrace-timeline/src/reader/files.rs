//! Finding the segments under a folder.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::OpenError;
use crate::segment::{self, Chunks, EVENTS, Fault, IMPORT, LEDGER};

/// A segment as long as it was when it was found.
#[derive(Clone, Debug)]
pub struct SegmentFile {
    pub path: PathBuf,
    pub number: u32,
    pub length: u64,
}

impl SegmentFile {
    pub fn open(&self) -> Result<Chunks, Fault> {
        Chunks::open(&self.path, self.length)
    }

    pub fn describe(&self, fault: &Fault) -> String {
        format!("{} {fault}", self.path.display())
    }
}

pub struct JobFiles {
    pub folder: PathBuf,
    pub ledger: Vec<SegmentFile>,
    pub streams: Vec<Vec<SegmentFile>>,
}

pub fn find_jobs(path: &Path) -> Result<Vec<JobFiles>, OpenError> {
    let this = list_job(path)?;
    if !this.is_empty() {
        return with_imports(this);
    }
    let (mut jobs, mut refusal) = (Vec::new(), None);
    for folder in folders(path)? {
        match list_job(&folder) {
            Ok(job) if job.is_empty() => {}
            Ok(job) => jobs.extend(with_imports(job)?),
            // It may be `lost+found`, or another user's recording beside ours.
            Err(error) => refusal = Some(error),
        }
    }
    if jobs.is_empty() {
        Err(refusal.unwrap_or_else(|| OpenError::NoRecording(path.into())))
    } else {
        Ok(jobs)
    }
}

fn with_imports(job: JobFiles) -> Result<Vec<JobFiles>, OpenError> {
    let imports = folders(&job.folder)?.into_iter().filter(|path| is_named(path, IMPORT));
    [Ok(job)].into_iter().chain(imports.map(|folder| list_job(&folder))).collect()
}

fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

impl JobFiles {
    fn is_empty(&self) -> bool {
        self.ledger.is_empty() && self.streams.is_empty()
    }
}

/// Measures the events before the ledger, which is written first and so covers them all.
fn list_job(folder: &Path) -> Result<JobFiles, OpenError> {
    let is_stream = |path: &PathBuf| is_named(path, "pid-");
    let mut named: Vec<_> = folders(folder)?.into_iter().filter(is_stream).collect();
    // A process that turns out to be a rank moves to its own stream from that of an older one.
    named.sort_by_cached_key(|path| lead_of(path));
    let mut streams = Vec::new();
    for stream in named {
        streams.push(segments(&stream, EVENTS)?);
    }
    streams.retain(|segments| !segments.is_empty());
    Ok(JobFiles { folder: folder.into(), streams, ledger: segments(folder, LEDGER)? })
}

/// The id of the process that a stream's folder is named after.
pub fn lead_of(folder: &Path) -> Option<u32> {
    folder.to_string_lossy().rsplit_once('-')?.1.parse().ok()
}

fn segments(folder: &Path, run: &str) -> Result<Vec<SegmentFile>, OpenError> {
    let measure = |path: PathBuf| {
        let number = segment::number(run, &path)?;
        let length = path.metadata().ok().filter(fs::Metadata::is_file)?.len();
        Some(SegmentFile { path, number, length })
    };
    let mut segments: Vec<_> = entries(folder)?.into_iter().filter_map(measure).collect();
    segments.sort_by_key(|segment| segment.number);
    Ok(segments)
}

fn folders(path: &Path) -> Result<Vec<PathBuf>, OpenError> {
    Ok(entries(path)?.into_iter().filter(|entry| entry.is_dir()).collect())
}

fn entries(path: &Path) -> Result<Vec<PathBuf>, OpenError> {
    let listed =
        fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<_> =
        listed.map_err(|error| OpenError::Folder { path: path.into(), error })?;
    entries.sort();
    Ok(entries)
}
