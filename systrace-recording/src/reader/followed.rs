//! A recording that is followed as it grows, and of which only the latest part is held.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
    sync::Arc,
};

use super::{
    Damage, History, NodeRecording, Recording, SegmentFile, Storage, Stream, Tail, files::numbered,
};
use crate::{
    DETAIL,
    cluster::Cluster,
    ledger::Steps,
    proto::Chunk,
    segment::{EVENTS, folder_name},
};

/// Of a long recording, the first steps are read so that all steps get the numbers that a report gives.
const FIRST_STEPS: usize = 64;
const LATEST_LEDGER_SEGMENTS: usize = 2;
const LATEST_EVENT_SEGMENTS: usize = 4;
/// A backlog is trimmed each time that it has brought so many rows.
const ROWS_PER_TRIM: usize = 4096;

/// One node's recording, as far as it has been read.
#[derive(Debug)]
pub struct Followed {
    tail: Tail,
    /// Its steps are not lined up yet.
    pub history: History,
    is_import: bool,
    is_at_start: bool,
    /// The processes whose next row follows some that were not read.
    interrupted: BTreeSet<u32>,
}

impl Followed {
    /// Nothing is read yet.
    pub fn new(tail: Tail) -> Self {
        let (history, interrupted) = Default::default();
        Self { tail, history, is_import: false, is_at_start: true, interrupted }
    }

    /// The recording's own folder.
    pub fn folder(&self) -> &Path {
        self.tail.folder()
    }

    /// Reads what is new, and returns whether there was any. `trim` must keep the history bounded.
    pub fn catch_up(&mut self, trim: impl Fn(&mut History)) -> io::Result<bool> {
        let (mut tail, mut has_grown) = (self.tail.clone(), false);
        let mut read = |tail: &mut Tail, this: &mut Self, enough: usize| {
            let mut untrimmed = 0;
            let outcome = tail.read(|chunk, follows_a_gap| {
                untrimmed += this.absorb(chunk, follows_a_gap);
                if untrimmed >= ROWS_PER_TRIM {
                    trim(&mut this.history);
                    untrimmed = 0;
                }
                !this.is_import && this.history.ledgers.values().all(|rows| rows.len() <= enough)
            });
            this.tail = tail.clone();
            outcome.map(|grew| has_grown |= grew)
        };
        if self.is_at_start && tail.has_more_than(1 + LATEST_LEDGER_SEGMENTS) {
            read(&mut tail, self, FIRST_STEPS)?;
            tail.skip_to_last(LATEST_LEDGER_SEGMENTS);
        }
        self.is_at_start = false;
        if !self.is_import {
            read(&mut tail, self, usize::MAX)?;
        }
        if has_grown {
            trim(&mut self.history);
        }
        Ok(has_grown)
    }

    /// Returns how many rows `chunk` has.
    fn absorb(&mut self, mut chunk: Chunk, follows_a_gap: bool) -> usize {
        self.is_import |= chunk.header.as_ref().is_some_and(|it| it.import.is_some());
        let facts = chunk.facts.get_or_insert_default();
        if follows_a_gap {
            // A segment starts with all processes that still live.
            let lives = |id: &u32| facts.processes.iter().any(|it| it.id == *id);
            self.history.processes.retain(|id, it| lives(id) || it.exit_ns.is_some());
            self.interrupted.extend(self.history.ledgers.keys());
        }
        facts.changes.retain(|change| change.collector != DETAIL);
        for row in &mut facts.rows {
            row.after_loss |= self.interrupted.remove(&row.process);
            Steps::drop_other_totals(row);
        }
        let count = facts.rows.len();
        if !self.is_import {
            self.history.absorb(chunk);
        }
        count
    }

    /// A copy of it whose events are looked for only when they are wanted.
    pub fn snapshot(&self) -> NodeRecording {
        let mut node = NodeRecording::default();
        *node = self.history.clone();
        (node.folder, node.followed_in) = (self.folder().into(), Some(self.tail.storage.clone()));
        node.settle();
        node
    }
}

impl Recording {
    /// Joins what has been read of `followed`. Each node is shown to `visit` with all its rows, and
    /// then keeps only the last.
    pub fn of_followed(followed: &[&Followed], mut visit: impl FnMut(&NodeRecording)) -> Self {
        let take = |it: &&Followed| {
            let mut node = it.snapshot();
            visit(&node);
            let rows = node.summaries();
            node.keep_only_latest();
            (node, rows)
        };
        let (mut nodes, rows): (Vec<_>, Vec<BTreeMap<_, _>>) = followed.iter().map(take).unzip();
        Self { clusters: Cluster::find(&mut nodes, rows), nodes, damage: Damage::default() }
    }
}

/// The latest events of `lead`, as they are in `storage` now.
pub(super) fn latest_stream(
    storage: &Arc<dyn Storage>,
    node: &NodeRecording,
    lead: u32,
) -> Option<Stream> {
    let folder = node.folder.join(folder_name(node.processes.get(&lead)?.pid, lead));
    let all = numbered(&storage.list(&folder).ok()?, EVENTS);
    let latest = all[all.len().saturating_sub(LATEST_EVENT_SEGMENTS)..].iter().cloned();
    let measure = |(number, path)| SegmentFile::measure(storage, number, path);
    let segments = Vec::from_iter(latest.filter_map(measure));
    (!segments.is_empty()).then(|| Stream::new(&segments, node, 0, true, &Damage::default()))
}
