//! The service's recordings, which it opens for those who may see them.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, BufReader, Read, Seek as _, SeekFrom},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, Result, bail};
use systrace_control::{Envelope, RecordedJob, Reply, Request, is_owned_by};
use systrace_recording::{Entry, Extent, JobFiles, Printable, Storage};

use crate::{
    control::{Daemon, UNEXPECTED_REPLY},
    socket::Socket,
};

const NO_SERVICE: &str = "the service is not running here, or has no access for users. Name a recording's folder, or give --socket";

/// The jobs that the caller may see.
pub struct Service {
    /// The oldest first.
    pub jobs: Vec<Job>,
    /// What `--job` has named.
    id: Option<String>,
}

#[derive(Clone)]
pub struct Job {
    pub about: RecordedJob,
    pub storage: Arc<dyn Storage>,
}

#[derive(Debug)]
struct ServiceStorage {
    socket: Socket,
    running: BTreeSet<PathBuf>,
}

impl Service {
    pub fn find(daemon: &Daemon) -> Result<Self> {
        let (sockets, mut jobs, mut has_answer) = (daemon.sockets(), Vec::new(), false);
        for socket in sockets {
            let its = match socket.ask(daemon.job.as_deref(), Request::Jobs {}) {
                Ok(Reply::Jobs(its)) => its,
                Ok(_) => bail!(UNEXPECTED_REPLY),
                Err(error) if matches!(socket, Socket::Path(_)) => return Err(error),
                // It is a daemon for one job.
                Err(_) => continue,
            };
            let running = its.iter().filter(|it| it.is_running).map(|it| (&it.recording).into());
            let storage: Arc<dyn Storage> =
                Arc::new(ServiceStorage { socket, running: running.collect() });
            jobs.extend(its.into_iter().map(|about| Job { about, storage: storage.clone() }));
            has_answer = true;
        }
        jobs.sort_by_key(|job| job.about.start_ns);
        has_answer.then(|| Self { jobs, id: daemon.job.clone() }).context(NO_SERVICE)
    }

    /// All recordings of the job that was named, or else of the caller's latest. For an operator who
    /// has none, that is anybody's latest.
    pub fn latest(&self) -> Result<Vec<Job>> {
        let user = rustix::process::getuid().as_raw();
        let own = self.jobs.iter().rfind(|job| is_owned_by(&job.about.labels, user));
        let latest = own.or(self.jobs.last()).with_context(|| match &self.id {
            Some(id) => {
                format!("you have no job `{}` on this node. See `systrace jobs`", Printable(id))
            }
            None => "the service has recorded no job of yours on this node".into(),
        })?;
        // A job gets a new recording when the service is started again.
        let is_same = |job: &&Job| {
            let is_named = ["slurm_job", "pod"].iter().any(|&it| job.about.labels.contains_key(it));
            self.id.is_some()
                || job.about.recording == latest.about.recording
                || is_named && job.about.labels == latest.about.labels
        };
        Ok(self.jobs.iter().filter(is_same).cloned().collect())
    }
}

pub fn files_of(jobs: &[Job]) -> Result<Vec<JobFiles>> {
    let find = |job: &Job| JobFiles::find(&job.storage, job.about.recording.as_ref());
    Ok(jobs.iter().map(find).collect::<Result<Vec<_>, _>>()?.concat())
}

impl ServiceStorage {
    fn ask(&self, request: Request) -> io::Result<(Reply, Option<File>)> {
        self.socket.exchange(&Envelope { job: None, request }).map_err(io::Error::other)
    }

    fn file(&self, path: &Path) -> io::Result<File> {
        self.ask(Request::Open { path: path.into() })?.1.ok_or(io::ErrorKind::NotFound.into())
    }
}

impl Storage for ServiceStorage {
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>> {
        let (Reply::Entries(all), _) = self.ask(Request::List { path: folder.into() })? else {
            return Err(io::ErrorKind::NotFound.into());
        };
        Ok(all.into_iter().map(|(path, is_folder)| Entry { path, is_folder }).collect())
    }

    fn measure(&self, path: &Path) -> io::Result<Extent> {
        let found = self.file(path)?.metadata()?;
        Ok(Extent { length: found.len(), modified: found.modified()? })
    }

    fn open(&self, path: &Path, bytes: Range<u64>) -> io::Result<Box<dyn Read + Send>> {
        let mut file = self.file(path)?;
        file.seek(SeekFrom::Start(bytes.start))?;
        Ok(Box::new(BufReader::new(file)))
    }

    fn is_being_written(&self, folder: &Path) -> bool {
        self.running.contains(folder)
    }
}
