//! A bucket as it was when it was listed, as folders of files.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use systrace_recording::{Entry, Extent, Storage};

use super::{
    bucket::Bucket,
    download::Fetcher,
    pieces::{self, Pieces},
};

#[derive(Debug)]
pub struct Listing {
    pub fetcher: Arc<Fetcher>,
    pub root: PathBuf,
    folders: BTreeMap<PathBuf, BTreeSet<Entry>>,
    /// By key.
    files: BTreeMap<String, Pieces>,
}

impl Listing {
    /// A prefix that ends in `*` takes the folders whose names start like that.
    pub fn of(bucket: Bucket) -> Result<Self> {
        let start = bucket.prefix.strip_suffix('*').map_or_else(|| bucket.key(""), Into::into);
        let files = pieces::by_segment(bucket.list(&start, None)?);
        ensure!(
            !files.is_empty(),
            "there is nothing at {}. Name the place that was given to `systrace ship`",
            bucket.url(&bucket.prefix)
        );
        let root = bucket.url(start.rsplit_once('/').map_or("", |(folder, _)| folder)).into();
        let mut folders: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for file in files.keys().map(|key| PathBuf::from(bucket.url(key))) {
            for (path, folder) in file.ancestors().zip(file.ancestors().skip(1)) {
                let entry = Entry { path: path.into(), is_folder: path != file };
                folders.entry(folder.into()).or_default().insert(entry);
            }
        }
        Ok(Self { fetcher: Fetcher::new(bucket, 0), root, folders, files })
    }

    fn pieces(&self, path: &Path) -> io::Result<(&String, &Pieces)> {
        let found = self.files.get_key_value(&self.fetcher.bucket.key_at(path));
        found.ok_or(io::ErrorKind::NotFound.into())
    }
}

impl Storage for Listing {
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>> {
        Ok(self.folders.get(folder).into_iter().flatten().cloned().collect())
    }

    fn measure(&self, path: &Path) -> io::Result<Extent> {
        self.pieces(path)?.1.extent()
    }

    fn open(&self, path: &Path, bytes: Range<u64>) -> io::Result<Box<dyn Read + Send>> {
        let (key, pieces) = self.pieces(path)?;
        Ok(self.fetcher.open(pieces.plan(key, bytes), false))
    }

    fn is_remote(&self) -> bool {
        true
    }
}
