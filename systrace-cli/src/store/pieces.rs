//! How a segment that is still growing is kept in a bucket, where nothing can be appended to.
//!
//! What it has gained goes to a key of its own, `NAME.seg.pieces/END-START`. The key `NAME.seg` has
//! the bytes from its start. Pieces may overlap, and agree where they do.

use std::{collections::BTreeMap, io, ops::Range, time::SystemTime};

use systrace_recording::Extent;

use super::bucket::Object;

pub const SUFFIX: &str = ".pieces";
/// Where a block of this size has come in more pieces, its last piece repeats the others. A reader
/// would otherwise need a request for every second of a job.
const BLOCK_BYTES: u64 = 64 << 10;
const MAX_PIECES_PER_BLOCK: usize = 8;

/// What a bucket has of one segment.
#[derive(Clone, Debug, Default)]
pub struct Pieces {
    /// By start, with their ends. None lies inside another, and there is no gap before any.
    ranges: BTreeMap<u64, u64>,
    /// The size of the object under the segment's own key.
    plain_bytes: u64,
    modified: Option<SystemTime>,
}

/// Sorts a listing by the keys of the segments.
pub fn by_segment(objects: Vec<Object>) -> BTreeMap<String, Pieces> {
    let mut sorted: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for object in objects {
        sorted.entry(parse(&object).0.to_owned()).or_default().push(object);
    }
    let gather = |(segment, objects): (String, Vec<Object>)| {
        let mut pieces = Pieces::default();
        pieces.learn(&segment, &objects);
        (segment, pieces)
    };
    sorted.into_iter().map(gather).collect()
}

/// The key of the segment that `object` is of, and the bytes of it that it has.
fn parse(object: &Object) -> (&str, Range<u64>) {
    let piece = || {
        let (folder, name) = object.key.rsplit_once('/')?;
        let (end, start) = name.split_once('-')?;
        let (start, end): (u64, u64) = (start.parse().ok()?, end.parse().ok()?);
        // One of another size is not ours, or has been damaged.
        let bytes = if end.checked_sub(start) == Some(object.size) { start..end } else { 0..0 };
        Some((folder.strip_suffix(SUFFIX)?, bytes))
    };
    piece().unwrap_or((&object.key, 0..object.size))
}

impl Pieces {
    /// How much of the segment can be read, from its start.
    pub fn length(&self) -> u64 {
        self.ranges.last_key_value().map_or(0, |(_, &end)| end)
    }

    pub fn extent(&self) -> io::Result<Extent> {
        Ok(Extent {
            length: self.length(),
            modified: self.modified.ok_or(io::ErrorKind::NotFound)?,
        })
    }

    /// What to list to find more of `segment`: the start of the keys, and one that they come after.
    pub fn listing(&self, segment: &str) -> (String, Option<String>) {
        match self.length() {
            length if length == self.plain_bytes => (segment.into(), None),
            length => {
                let folder = format!("{segment}{SUFFIX}/");
                let after = format!("{folder}{length:010}~");
                (folder, Some(after))
            }
        }
    }

    /// Takes in a listing. What follows a gap is left out, until that is filled.
    pub fn learn(&mut self, segment: &str, objects: &[Object]) {
        let mut found = Vec::new();
        for object in objects.iter().filter(|it| parse(it).0 == segment) {
            self.modified = self.modified.max(Some(object.modified));
            self.plain_bytes = if object.key == segment { object.size } else { self.plain_bytes };
            found.push(parse(object).1);
        }
        found.sort_by_key(|bytes| bytes.start);
        found.into_iter().for_each(|bytes| self.add(bytes));
    }

    pub fn add(&mut self, bytes: Range<u64>) {
        if bytes.start <= self.length() && bytes.end > self.length() {
            self.ranges.split_off(&bytes.start);
            self.ranges.insert(bytes.start, bytes.end);
        }
    }

    /// The keys that have these `bytes` of `segment`, and where in each they are.
    pub fn plan(&self, segment: &str, bytes: Range<u64>) -> Vec<(String, Range<u64>)> {
        let first = self.ranges.range(..=bytes.start).next_back().map_or(0, |(&start, _)| start);
        let (mut parts, mut position) = (Vec::new(), bytes.start);
        for (&start, &end) in self.ranges.range(first..) {
            let until = end.min(bytes.end);
            if position < until {
                let is_plain = start == 0 && end == self.plain_bytes;
                let key = if is_plain { segment.into() } else { key(segment, start..end) };
                parts.push((key, position - start..until - start));
                position = until;
            }
        }
        parts
    }

    /// Where the piece that takes the segment to `end` is to start.
    pub fn start_of_next(&self, end: u64) -> u64 {
        let block = self.length() - self.length() % BLOCK_BYTES;
        let is_scattered = self.ranges.range(block..).count() >= MAX_PIECES_PER_BLOCK;
        let first = self.ranges.range(block..).next().map(|(&start, _)| start);
        first.filter(|_| is_scattered && end >= block + BLOCK_BYTES).unwrap_or(self.length())
    }

    /// Where those `bytes` go. Only a segment that comes all at once gets its own key, since a
    /// reader that has seen a piece lists nothing but pieces.
    pub fn key_of_next(&self, segment: &str, bytes: Range<u64>, is_last: bool) -> String {
        if is_last && self.length() == 0 { segment.into() } else { key(segment, bytes) }
    }
}

/// Keys sort by their ends, so that one listing gives only the new ones.
fn key(segment: &str, bytes: Range<u64>) -> String {
    format!("{segment}{SUFFIX}/{:010}-{:010}", bytes.end, bytes.start)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const SEGMENT: &str = "a/ledger-000001.seg";

    fn object(key: String, bytes: &Range<u64>) -> Object {
        Object { key, size: bytes.end - bytes.start, modified: SystemTime::UNIX_EPOCH }
    }

    /// The bucket after a segment has grown by each of `sizes`, from a plain copy of `plain` bytes.
    fn ship(plain: u64, sizes: &[u64]) -> BTreeMap<String, Range<u64>> {
        let mut bucket = BTreeMap::from_iter((plain > 0).then(|| (SEGMENT.into(), 0..plain)));
        let mut pieces = Pieces::default();
        pieces.add(0..plain);
        for size in sizes {
            let end = pieces.length() + size;
            let bytes = pieces.start_of_next(end)..end;
            bucket.insert(key(SEGMENT, bytes.clone()), bytes.clone());
            pieces.add(bytes);
        }
        bucket
    }

    fn listed(bucket: &BTreeMap<String, Range<u64>>) -> Pieces {
        let objects = bucket.iter().map(|(key, bytes)| object(key.clone(), bytes));
        by_segment(objects.collect()).remove(SEGMENT).unwrap_or_default()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_plan_has_each_byte_once_whatever_piece_is_lost(
            plain in 0..2_u64,
            sizes in prop::collection::vec(prop_oneof![1..4000_u64, 1..4000_u64, 1..90_000_u64], 1..200),
            lost: Option<prop::sample::Index>,
            from: prop::sample::Index,
        ) {
            let mut bucket = ship(5000 * plain, &sizes);
            if let Some(lost) = lost {
                bucket.remove(&bucket.keys().nth(lost.index(bucket.len())).unwrap().clone());
            }
            let pieces = listed(&bucket);
            prop_assert!(bucket.values().all(|it| !it.contains(&pieces.length())));
            let mut position = from.index(pieces.length() as usize + 1) as u64;
            for (key, bytes) in pieces.plan(SEGMENT, position..pieces.length()) {
                prop_assert_eq!(bucket[&key].start + bytes.start, position);
                position += bytes.end - bytes.start;
                prop_assert!(position <= bucket[&key].end);
            }
            prop_assert_eq!(position, pieces.length());
        }
    }

    #[test]
    fn a_reader_finds_a_last_piece_that_repeats_all_the_others() {
        let pieces = listed(&ship(0, &[1000; 65]));
        let bytes = pieces.start_of_next(66_000)..66_000;
        assert_eq!(bytes.start, 0);
        let (key, (start, after)) =
            (pieces.key_of_next(SEGMENT, bytes.clone(), true), pieces.listing(SEGMENT));
        assert!(key.starts_with(&start) && Some(key) > after);
        assert_eq!(Pieces::default().key_of_next(SEGMENT, bytes, true), SEGMENT);
    }

    #[test]
    fn only_small_pieces_are_sent_twice_and_a_reader_needs_few_of_them() {
        let cost = |size: u64| {
            let bucket = ship(0, &vec![size; (2 << 20) / size as usize]);
            let sent: u64 = bucket.values().map(|it| it.end - it.start).sum();
            (sent.div_ceil(2 << 20), listed(&bucket).plan(SEGMENT, 0..u64::MAX).len())
        };
        assert_eq!([cost(512), cost(16 << 10)], [(2, 32), (1, 128)]);
    }
}
