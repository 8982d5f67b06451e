//! A folder or a bucket that is watched: finding its recordings, and letting go of the old ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context as _, Result, anyhow, ensure};
use rayon::prelude::*;
use systrace_analysis::HistoryLimit;
use systrace_recording::{Disk, Found, Storage, Tail};

use super::node::Node;
use crate::{
    say,
    store::{self, Access, Bucket, GrowingBucket},
};

/// New recordings are looked for this often, or less if that takes more than a tenth of the time.
const SEARCH_INTERVAL: Duration = Duration::from_secs(4);
/// For so long a finished job is still in the metrics.
const KEEP_FINISHED: Duration = Duration::from_secs(600);
/// The nodes of a job finish within this time, and are let go together.
const FINISH_TOGETHER: Duration = Duration::from_secs(60);
/// For so long a recording that has stopped growing is waited for.
const KEEP_SILENT: Duration = Duration::from_secs(3600);
/// One that is not followed is looked at again after this long, or after a quarter of its age.
const MIN_REST: Duration = Duration::from_secs(60);
/// How many ranks a node is taken to have until it has been read.
const USUAL_RANKS: usize = 8;

pub struct Source {
    pub name: String,
    root: PathBuf,
    /// How the names in the `root` must start.
    start: String,
    storage: Arc<dyn Storage>,
    bucket: Option<Arc<GrowingBucket>>,
    nodes: BTreeMap<PathBuf, Node>,
    /// The other recordings: when to look at each again, and the time that it must have grown after.
    resting: BTreeMap<PathBuf, Option<(Instant, SystemTime)>>,
    next_search: Instant,
    unreadable: BTreeSet<PathBuf>,
    error: Option<String>,
}

impl Source {
    pub fn open(path: &Path, access: &Access) -> Result<Self> {
        let (storage, bucket, root, start): (Arc<dyn Storage>, _, PathBuf, _) =
            match store::url(path) {
                Some(url) => {
                    let bucket = Bucket::at(url, access)?;
                    bucket.check_settings()?;
                    let (folder, start) = match bucket.prefix.strip_suffix('*') {
                        Some(start) => start.rsplit_once('/').unwrap_or(("", start)),
                        None => (&*bucket.prefix, ""),
                    };
                    let (root, start) = (bucket.url(folder).into(), start.to_owned());
                    let bucket = Arc::new(GrowingBucket::new(bucket));
                    (bucket.clone(), Some(bucket), root, start)
                }
                None => {
                    let root = path.canonicalize().and_then(|it| it.read_dir().map(|_| it));
                    let root = root.with_context(|| {
                        format!(
                            "cannot read {}. Name a folder that the daemons write to",
                            path.display()
                        )
                    })?;
                    (Arc::new(Disk), None, root, String::new())
                }
            };
        let (nodes, resting, unreadable) = Default::default();
        let (name, next_search) = (root.join(&start).display().to_string(), Instant::now());
        let name = name.trim_end_matches('/').into();
        Ok(Self {
            name,
            root,
            start,
            storage,
            bucket,
            nodes,
            resting,
            next_search,
            unreadable,
            error: None,
        })
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn nodes_mut(&mut self) -> impl Iterator<Item = &mut Node> {
        self.nodes.values_mut()
    }

    /// Whether all that was asked of it in this round has been answered.
    pub fn is_up(&self) -> bool {
        self.problem().is_none()
    }

    pub fn check(&self) -> Result<()> {
        self.problem().map_or(Ok(()), |problem| Err(anyhow!(problem)))
    }

    fn problem(&self) -> Option<String> {
        let failure = self.bucket.as_ref().and_then(|it| it.fetcher.failure());
        failure.map(|it| it.to_string()).or_else(|| self.error.clone())
    }

    /// Takes up the recordings that have grown since the `horizon`, and reads what is new in all.
    pub fn read(&mut self, horizon: SystemTime, limit: HistoryLimit) {
        let had_error = self.error.take().is_some();
        // This one has come up while a job was judged.
        if let Some(why) = self.problem().filter(|_| !had_error) {
            say("warning", &format!("{why}. A job is judged later"));
        }
        self.bucket.iter().for_each(|it| it.recover());
        let (began, before) = (Instant::now(), self.nodes.len());
        let mut outcome = Ok(());
        if had_error || began >= self.next_search {
            outcome = self.search(horizon);
            self.next_search = began + SEARCH_INTERVAL.max(10 * began.elapsed());
        }
        // New ones are not counted in `limit` yet.
        let limit =
            limit.min(HistoryLimit::among(USUAL_RANKS * self.nodes.len().saturating_sub(before)));
        self.nodes.par_iter_mut().for_each(|(_, node)| node.catch_up(limit));
        self.error = self.problem().or(outcome.err().map(|it| format!("{it:#}")));
        match &self.error {
            Some(why) if !had_error => {
                say("warning", &format!("{why}. Its jobs are not judged meanwhile"))
            }
            None if had_error => say("note", &format!("{} can be read again", self.name)),
            _ => {}
        }
        if self.error.is_none() {
            self.let_go();
        }
    }

    fn search(&mut self, horizon: SystemTime) -> Result<()> {
        let (mut folders, mut seen) = (vec![self.root.clone()], BTreeSet::new());
        for depth in 0.. {
            seen.extend(folders.iter().cloned());
            let is_due = |path: &PathBuf| {
                let rest = self.resting.get(path);
                !self.nodes.contains_key(path)
                    && rest.is_none_or(|it| it.is_some_and(|(due, _)| due <= Instant::now()))
            };
            folders.retain(is_due);
            if folders.is_empty() {
                break;
            }
            let found: Vec<_> = folders.par_iter().map(|it| self.inspect(it, depth)).collect();
            for (path, found) in std::mem::take(&mut folders).into_iter().zip(found) {
                match found {
                    Ok((Found::Ledger(tail), modified)) => self.take_up(tail, modified, horizon),
                    Ok((Found::Folders(more), _)) => folders.extend(more),
                    Err(error) => self.skip_unreadable(&path, &error, depth)?,
                }
            }
            let name = |path: &PathBuf| path.file_name().unwrap_or_default().display().to_string();
            folders.retain(|path| depth > 0 || name(path).starts_with(&self.start));
        }
        self.resting.retain(|path, _| seen.contains(path));
        self.unreadable.retain(|path| seen.contains(path));
        Ok(())
    }

    /// For a ledger, also says when it has last grown.
    fn inspect(&self, path: &Path, depth: usize) -> io::Result<(Found, SystemTime)> {
        let found = Tail::search(&self.storage, path, depth)?;
        let modified = if let Found::Ledger(tail) = &found { tail.modified()? } else { UNIX_EPOCH };
        Ok((found, modified))
    }

    fn take_up(&mut self, tail: Tail, modified: SystemTime, horizon: SystemTime) {
        let path = tail.folder().to_owned();
        let since = self.resting.remove(&path).flatten().map_or(horizon, |(_, since)| since);
        if modified > since {
            self.nodes.insert(path, Node::new(tail));
        } else {
            let rest = MIN_REST.max(modified.elapsed().unwrap_or_default() / 4);
            self.resting.insert(path, Some((Instant::now() + rest, since)));
        }
    }

    /// One folder that cannot be read, as `lost+found`, does not keep the others from being watched.
    fn skip_unreadable(&mut self, path: &Path, error: &io::Error, depth: usize) -> Result<()> {
        let why = format!("cannot read {}: {error}", path.display());
        ensure!(depth > 0 && self.is_up(), why);
        if error.kind() != io::ErrorKind::NotFound && self.unreadable.insert(path.into()) {
            say("warning", &format!("{why}. What is recorded there is not watched"));
        }
        Ok(())
    }

    fn let_go(&mut self) {
        let is_finished_for =
            |node: &Node, time| node.followed.history.finished && node.grown.elapsed() > time;
        let is_sweep_due =
            self.nodes().any(|node| is_finished_for(node, KEEP_FINISHED + FINISH_TOGETHER));
        let is_over = |_: &PathBuf, node: &mut Node| {
            is_sweep_due && is_finished_for(node, KEEP_FINISHED)
                || node.grown.elapsed() > KEEP_SILENT
                || node.error.as_ref().is_some_and(|it| it.kind() == io::ErrorKind::NotFound)
        };
        for (path, node) in self.nodes.extract_if(.., is_over) {
            let next_look = (Instant::now() + MIN_REST, SystemTime::now() - KEEP_SILENT / 2);
            self.resting.insert(path, (!node.followed.history.finished).then_some(next_look));
        }
        for (path, node) in &self.nodes {
            if let Some(error) = &node.error
                && self.unreadable.insert(path.clone())
            {
                say(
                    "warning",
                    &format!("cannot read {}: {error}. It is tried again", path.display()),
                );
            }
        }
    }
}
