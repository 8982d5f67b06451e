//! A bucket as folders of files, of which only the bytes that are read are fetched.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Cursor, Read},
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use anyhow::{Result, ensure};
use systrace_recording::{Entry, Storage};

use super::bucket::{Bucket, Failure};

/// Many reads want only a segment's first chunk. Each further request is so many times larger.
const FIRST_BYTES: u64 = 128 << 10;
const GROWTH: u64 = 8;

#[derive(Debug)]
pub struct Listing {
    bucket: Bucket,
    root: String,
    folders: BTreeMap<PathBuf, BTreeSet<Entry>>,
    failure: Arc<OnceLock<Failure>>,
}

struct Download {
    bucket: Bucket,
    key: String,
    rest: Range<u64>,
    fetched: Cursor<Vec<u8>>,
    failure: Arc<OnceLock<Failure>>,
}

impl Listing {
    /// A prefix that ends in `*` takes the folders whose names start like that.
    pub fn of(bucket: Bucket) -> Result<Self> {
        let start = bucket.prefix.strip_suffix('*').map_or_else(|| bucket.key(""), Into::into);
        let objects = bucket.list(&start, usize::MAX)?;
        ensure!(
            !objects.is_empty(),
            "there is nothing at {}. Name the place that was given to `systrace ship`",
            bucket.url(&bucket.prefix)
        );
        let root = bucket.url(start.rsplit_once('/').map_or("", |(folder, _)| folder));
        let mut folders: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (key, size) in objects {
            let path = PathBuf::from(bucket.url(&key));
            let mut length = Some(size);
            for (path, folder) in path.ancestors().zip(path.ancestors().skip(1)) {
                let entry = Entry { path: path.into(), length: length.take() };
                folders.entry(folder.into()).or_default().insert(entry);
            }
        }
        Ok(Self { bucket, root, folders, failure: Arc::default() })
    }

    pub fn root(&self) -> PathBuf {
        (&self.root).into()
    }

    /// Fails if any read has failed.
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone().into()))
    }
}

impl Storage for Listing {
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>> {
        Ok(self.folders.get(folder).into_iter().flatten().cloned().collect())
    }

    fn open(&self, path: &Path, length: u64) -> io::Result<Box<dyn Read + Send>> {
        let key = path.strip_prefix(self.bucket.url("")).map_err(io::Error::other)?;
        Ok(Box::new(Download {
            bucket: self.bucket.clone(),
            key: key.to_string_lossy().into(),
            rest: 0..length,
            fetched: Cursor::default(),
            failure: self.failure.clone(),
        }))
    }

    fn is_remote(&self) -> bool {
        true
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fetched.read(buffer)?;
        if count > 0 || self.rest.is_empty() {
            return Ok(count);
        }
        // Each further try would take as long to fail.
        if let Some(failure) = self.failure.get() {
            return Err(io::Error::other(failure.clone()));
        }
        let Range { start, end } = self.rest;
        self.rest.start = end.min(start.saturating_mul(GROWTH).max(FIRST_BYTES));
        let fetched = self.bucket.get(&self.key, start..self.rest.start);
        let kept = |failure| io::Error::other(self.failure.get_or_init(|| failure).clone());
        self.fetched = Cursor::new(fetched.map_err(kept)?);
        self.fetched.read(buffer)
    }
}
