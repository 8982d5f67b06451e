//! Fetching no more of a segment than is read.

use std::{
    collections::VecDeque,
    io::{self, Cursor, Read},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use lru::LruCache;

use super::bucket::{Bucket, Failure};

/// Many reads want only a segment's first chunk. Each further fetch is so many times larger.
const FIRST_BYTES: u64 = 128 << 10;
const GROWTH: usize = 8;

/// A key, and some of its bytes.
type Part = (String, Range<u64>);

/// Makes the requests of one reader, and remembers if any has failed.
#[derive(Debug)]
pub struct Fetcher {
    pub bucket: Bucket,
    failure: Mutex<Option<Failure>>,
    cache: Mutex<Cache>,
}

#[derive(Debug)]
struct Cache {
    parts: LruCache<Part, Vec<u8>>,
    /// How many more bytes it may hold.
    room: i64,
}

struct Download {
    fetcher: Arc<Fetcher>,
    rest: VecDeque<Part>,
    is_cached: bool,
    /// How many parts the next fetch may have, and how many times the first bytes.
    scale: usize,
    fetched: Cursor<Vec<u8>>,
}

impl Fetcher {
    pub fn new(bucket: Bucket, cache_bytes: i64) -> Arc<Self> {
        let cache = Cache { parts: LruCache::unbounded(), room: cache_bytes }.into();
        Self { bucket, failure: Mutex::default(), cache }.into()
    }

    /// Makes a request, unless one has failed. Each further try would take as long to fail.
    pub fn request<T>(&self, make: impl FnOnce(&Bucket) -> Result<T, Failure>) -> io::Result<T> {
        let outcome = self.failure().map_or_else(|| make(&self.bucket), Err);
        outcome.map_err(|it| io::Error::other(locked(&self.failure).get_or_insert(it).clone()))
    }

    pub fn failure(&self) -> Option<Failure> {
        locked(&self.failure).clone()
    }

    pub fn take_failure(&self) -> Option<Failure> {
        locked(&self.failure).take()
    }

    /// Reads `parts` one after another.
    pub fn open(self: &Arc<Self>, parts: Vec<Part>, is_cached: bool) -> Box<dyn Read + Send> {
        let (fetcher, fetched) = (self.clone(), Cursor::default());
        Box::new(Download { fetcher, rest: parts.into(), is_cached, scale: 1, fetched })
    }

    fn get_cached(&self, parts: &[Part]) -> io::Result<Vec<Vec<u8>>> {
        let held =
            Vec::from_iter(parts.iter().map(|it| locked(&self.cache).parts.get(it).cloned()));
        let missing = parts.iter().zip(&held).filter(|(_, held)| held.is_none());
        let missing = Vec::from_iter(missing.map(|(part, _)| part.clone()));
        let fetched = self.request(|bucket| bucket.get(&missing))?;
        let mut cache = locked(&self.cache);
        for (part, bytes) in missing.into_iter().zip(&fetched) {
            let replaced = cache.parts.put(part, bytes.clone()).unwrap_or_default();
            cache.room += replaced.len() as i64 - bytes.len() as i64;
        }
        while cache.room < 0
            && let Some((_, bytes)) = cache.parts.pop_lru()
        {
            cache.room += bytes.len() as i64;
        }
        let mut fetched = fetched.into_iter();
        Ok(held.into_iter().filter_map(|held| held.or_else(|| fetched.next())).collect())
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fetched.read(buffer)?;
        if count > 0 || self.rest.is_empty() {
            return Ok(count);
        }
        let (mut parts, mut room) = (Vec::new(), FIRST_BYTES.saturating_mul(self.scale as u64));
        while parts.len() < self.scale
            && room > 0
            && let Some((key, bytes)) = self.rest.pop_front()
        {
            let end = bytes.end.min(bytes.start.saturating_add(room));
            if end < bytes.end {
                self.rest.push_front((key.clone(), end..bytes.end));
            }
            room -= end - bytes.start;
            parts.push((key, bytes.start..end));
        }
        self.scale = self.scale.saturating_mul(GROWTH);
        let fetched = match self.is_cached {
            true => self.fetcher.get_cached(&parts)?,
            false => self.fetcher.request(|bucket| bucket.get(&parts))?,
        };
        self.fetched = Cursor::new(fetched.concat());
        self.fetched.read(buffer)
    }
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
