//! Opening recordings, whether finished, still being written or damaged.

mod damage;
mod expected;
mod files;
mod followed;
mod helpers;
mod history;
mod imports;
mod line_up;
mod node;
mod sequences;
mod storage;
mod stream;
mod tail;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

pub use damage::Damage;
pub use files::{JobFiles, SegmentFile};
pub use followed::Followed;
pub use history::{Contact, History};
pub use imports::Imported;
pub(crate) use line_up::shifts;
pub use node::NodeRecording;
use rayon::prelude::*;
pub use sequences::{SEQUENCE_NUMBERS, Sequences};
pub use storage::{Disk, Entry, Extent, Storage};
pub use stream::Stream;
pub use tail::{Found, Tail};

use crate::cluster::{Cluster, StepSummaries};

/// Most of a remote read is waiting.
const REMOTE_THREADS_PER_CPU: usize = 4;
const MAX_THREADS: usize = 32;
/// Opening verifies the checksums of the newest event files, up to this many bytes in all.
const VERIFIED_BYTES: u64 = 1 << 30;

/// The recordings under some folders. Opening decodes only their ledgers.
#[derive(Debug)]
pub struct Recording {
    /// One for each run of a daemon, oldest first.
    pub nodes: Vec<NodeRecording>,
    /// The training jobs that span several nodes.
    pub clusters: Vec<Cluster>,
    /// It grows as events are read.
    pub damage: Damage,
}

/// Nothing at all could be read.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the names say it")]
pub enum OpenError {
    /// A folder could not be listed.
    #[error("cannot read {}: {error}. {}", path.display(), remedy(error))]
    Folder { path: PathBuf, error: io::Error },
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

    /// If the ledger files take more than `held_bytes`, they must be
    /// [loaded](NodeRecording::loaded) node by node.
    pub fn of(mut found: Vec<JobFiles>, held_bytes: u64) -> Result<Self, OpenError> {
        let mut seen = BTreeSet::new();
        found.retain(|it| seen.insert(it.folder.canonicalize().unwrap_or(it.folder.clone())));
        let bytes: u64 = found.iter().flat_map(|it| &it.ledger).map(|it| it.length).sum();
        let is_remote = found.iter().any(JobFiles::is_remote);
        let damage = Damage::default();
        let read = in_parallel(&found, is_remote, |_, files| {
            let mut node =
                NodeRecording::read(files, VERIFIED_BYTES / found.len() as u64, &damage)?;
            let may_join = found.len() > 1 && node.import.is_none();
            let rows = if may_join { node.summaries() } else { StepSummaries::new() };
            if may_join && bytes > held_bytes {
                node.unload(files.clone());
            }
            Some(((node.folder.clone(), rows), node))
        });
        let (mut rows, nodes): (BTreeMap<_, _>, Vec<_>) = read.into_iter().flatten().unzip();
        if nodes.is_empty() {
            let first = damage.sentences().into_iter().next();
            return Err(OpenError::Unreadable(first.unwrap_or("no folder was named".into())));
        }
        let mut nodes = imports::join(nodes);
        nodes.sort_by_key(|node| node.origin.realtime_ns);
        let rows = nodes.iter().map(|node| rows.remove(&node.folder).unwrap_or_default()).collect();
        Ok(Self { clusters: Cluster::find(&mut nodes, rows), nodes, damage })
    }

    /// What `work` makes of each node, [loaded](NodeRecording::loaded), and its index.
    pub fn map_nodes<R: Send>(&self, work: impl Fn(usize, &NodeRecording) -> R + Sync) -> Vec<R> {
        let is_remote = self.nodes.iter().any(NodeRecording::is_remote);
        in_parallel(&self.nodes, is_remote, |index, node| work(index, &node.loaded()))
    }

    /// Keeps the nodes that are wanted, and those that are in a cluster with one.
    pub fn retain(&mut self, is_wanted: impl Fn(&NodeRecording) -> bool) {
        let mut kept: BTreeSet<_> =
            (0..self.nodes.len()).filter(|&it| is_wanted(&self.nodes[it])).collect();
        self.clusters
            .retain(|cluster| cluster.members.iter().any(|member| kept.contains(&member.node)));
        kept.extend(
            self.clusters.iter().flat_map(|cluster| &cluster.members).map(|member| member.node),
        );
        let kept = Vec::from_iter(kept);
        for member in self.clusters.iter_mut().flat_map(|cluster| &mut cluster.members) {
            member.node = kept.partition_point(|&index| index < member.node);
        }
        let mut indexes = 0..;
        self.nodes.retain(|_| indexes.next().is_some_and(|it| kept.binary_search(&it).is_ok()));
    }
}

/// What `work` makes of each of `items` and its index, in their order.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    is_remote: bool,
    work: impl Fn(usize, &T) -> R + Sync,
) -> Vec<R> {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = (cpus * if is_remote { REMOTE_THREADS_PER_CPU } else { 1 }).min(MAX_THREADS);
    let work = |(index, item)| work(index, item);
    match rayon::ThreadPoolBuilder::new().num_threads(threads.min(items.len().max(1))).build() {
        Ok(pool) => pool.install(|| items.par_iter().enumerate().map(work).collect()),
        Err(_) => items.iter().enumerate().map(work).collect(),
    }
}
