//! A bucket that is still being shipped to, as folders of files. It is asked anew each time.

use std::{
    collections::BTreeSet,
    io::{self, Read},
    num::NonZeroUsize,
    ops::Range,
    path::Path,
    sync::{Arc, Mutex},
};

use lru::LruCache;
use systrace_recording::{Entry, Extent, Storage};

use super::{
    bucket::Bucket,
    download::{Fetcher, locked},
    pieces::{Pieces, SUFFIX},
};

/// A suspect's latest events are read again for each verdict.
const CACHE_BYTES: i64 = 128 << 20;
/// Of so many segments it is remembered what is there, so that only what is new is listed.
const KNOWN_SEGMENTS: NonZeroUsize = NonZeroUsize::new(1 << 15).expect("it is not zero");

#[derive(Debug)]
pub struct GrowingBucket {
    pub fetcher: Arc<Fetcher>,
    /// By key.
    segments: Mutex<LruCache<String, Pieces>>,
}

impl GrowingBucket {
    pub fn new(bucket: Bucket) -> Self {
        let segments = LruCache::new(KNOWN_SEGMENTS).into();
        Self { fetcher: Fetcher::new(bucket, CACHE_BYTES), segments }
    }

    /// Allows requests again after one has failed. A store that has crashed may have lost pieces.
    pub fn recover(&self) {
        if self.fetcher.take_failure().is_some() {
            locked(&self.segments).clear();
        }
    }

    fn update(&self, key: &str) -> io::Result<Pieces> {
        let mut pieces = locked(&self.segments).get(key).cloned().unwrap_or_default();
        let (start, after) = pieces.listing(key);
        pieces.learn(key, &self.fetcher.request(|bucket| bucket.list(&start, after))?);
        locked(&self.segments).put(key.into(), pieces.clone());
        Ok(pieces)
    }
}

impl Storage for GrowingBucket {
    fn list(&self, folder: &Path) -> io::Result<Vec<Entry>> {
        let bucket = &self.fetcher.bucket;
        let (objects, folders) = self.fetcher.request(|it| it.list_folder(&it.key_at(folder)))?;
        let entry = |key: &str, is_folder| Entry { path: bucket.url(key).into(), is_folder };
        let of_folder = |key: &String| match key.strip_suffix(SUFFIX) {
            Some(segment) => entry(segment, false),
            None => entry(key, true),
        };
        let files = objects.iter().map(|object| entry(&object.key, false));
        Ok(BTreeSet::from_iter(files.chain(folders.iter().map(of_folder))).into_iter().collect())
    }

    fn measure(&self, path: &Path) -> io::Result<Extent> {
        self.update(&self.fetcher.bucket.key_at(path))?.extent()
    }

    fn open(&self, path: &Path, bytes: Range<u64>) -> io::Result<Box<dyn Read + Send>> {
        let key = self.fetcher.bucket.key_at(path);
        let known = locked(&self.segments).get(&key).filter(|it| it.length() >= bytes.end).cloned();
        let pieces = known.map_or_else(|| self.update(&key), Ok)?;
        // A ledger is read on from where it was left, and events from their segment's start.
        let is_cached = bytes.start == 0;
        Ok(self.fetcher.open(pieces.plan(&key, bytes), is_cached))
    }

    fn is_remote(&self) -> bool {
        true
    }
}
