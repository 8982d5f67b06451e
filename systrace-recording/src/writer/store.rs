//! The segment files of one recording, kept within the disk cap.

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io::{self, Write as _},
};

use super::{
    folder::{Folder, is_deleted},
    merge_loss,
};
use crate::{
    proto::{Chunk, Loss, loss::Cause},
    segment::{self, EVENTS, LEDGER, SEAL},
};

/// Files that hold disk space, so that a recording can say what it lost even when the disk is
/// full: one is given up when that first happens, and the other at the end.
pub const RESERVES: [&str; 2] = ["reserve-1", "reserve-2"];
const RESERVE_BYTES: usize = 8 << 10;
/// It is small, since a reader must fetch a segment from its start to get at the latest events.
const MAX_SEGMENT_BYTES: u64 = 2 << 20;
/// So that one deletion takes only a small part of the recording.
const MIN_SEGMENTS: u64 = 16;
/// Open segments cannot be deleted, so those of many ranks and jobs must be smaller still.
const SHARERS: u64 = 8;

/// A sequence of segments.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Run {
    Ledger,
    Events { lead: u32, pid: u32 },
}

impl Run {
    fn folder_name(self) -> Option<String> {
        match self {
            Self::Ledger => None,
            Self::Events { lead, pid } => Some(segment::folder_name(pid, lead)),
        }
    }

    fn file_name(self, number: u32) -> String {
        segment::file_name(if self == Self::Ledger { LEDGER } else { EVENTS }, number)
    }
}

struct Segment {
    run: Run,
    number: u32,
    /// Includes the seal, whether or not that is written yet.
    bytes: u64,
    /// The losses to record if this segment is deleted.
    contents: Vec<Loss>,
}

pub struct Store {
    pub folder: Folder,
    cap: u64,
    /// The size at which a segment is full.
    pub segment_limit: u64,
    used: u64,
    last_numbers: HashMap<Run, u32>,
    open: HashMap<Run, (File, Segment)>,
    /// Oldest first.
    sealed: VecDeque<Segment>,
    /// Losses by deletion that are not recorded yet.
    pub deleted: Vec<Loss>,
}

impl Store {
    pub fn new(folder: Folder, cap: u64) -> io::Result<Self> {
        let (last_numbers, open, sealed, deleted) = Default::default();
        let used = (RESERVES.len() * RESERVE_BYTES) as u64;
        folder.lock();
        let segment_limit = (cap / MIN_SEGMENTS).min(MAX_SEGMENT_BYTES);
        let mut store =
            Self { folder, cap, segment_limit, used, last_numbers, open, sealed, deleted };
        let reserve = |name: &&str| store.folder.create_file(name)?.write_all(&[0; RESERVE_BYTES]);
        RESERVES.iter().try_for_each(reserve).inspect_err(|_| store.remove_all())?;
        Ok(store)
    }

    /// Deletes those of `reserves` that are left, and returns whether there were any.
    pub fn release(&mut self, reserves: &[&str]) -> bool {
        let released = reserves.iter().filter(|name| self.folder.remove_file(name).is_ok()).count();
        self.used -= (released * RESERVE_BYTES) as u64;
        released > 0
    }

    pub fn remove_all(&mut self) {
        self.release(&RESERVES);
        self.seal_all_but(None);
        for Segment { run, number, .. } in std::mem::take(&mut self.sealed) {
            let _ = self.in_folder_of(run, |folder| folder.remove_file(&run.file_name(number)));
        }
    }

    /// Whether `run` has a segment that can take another chunk.
    pub fn can_continue(&self, run: Run) -> bool {
        self.open.get(&run).is_some_and(|(_, segment)| segment.bytes < self.segment_limit)
    }

    /// Gives up the open segments that someone else has deleted, and returns whether there were any.
    pub fn drop_deleted(&mut self) -> bool {
        let count = self.open.len();
        for (_, (_, segment)) in self.open.extract_if(|_, (file, _)| is_deleted(file)) {
            self.used -= segment.bytes;
        }
        self.open.len() < count
    }

    /// Leaves it to [`Retention`](super::Retention) to share the cap among all recordings.
    pub fn share_the_cap(&mut self) {
        (self.cap, self.segment_limit) =
            (u64::MAX / 2, (self.cap / MIN_SEGMENTS / SHARERS).min(MAX_SEGMENT_BYTES));
    }

    pub fn mark(&self, name: &str) -> io::Result<()> {
        self.folder.create_file(name).map(drop)
    }

    /// Appends `chunk`, to a new segment if it has a header. `loss` is what its
    /// deletion would lose. After an error the run has no open segment.
    pub fn append(&mut self, run: Run, chunk: &Chunk, loss: Loss) -> io::Result<()> {
        if chunk.header.is_some() {
            self.seal(run);
        }
        let result = segment::frame(chunk).and_then(|bytes| self.write(run, &bytes));
        let contents = match result {
            Ok(segment) => &mut segment.contents,
            Err(error) => {
                self.seal(run);
                return Err(error);
            }
        };
        merge_loss(contents, Loss { cause: Cause::DiskCap.into(), ..loss });
        if run == Run::Ledger {
            let losses = chunk.facts.iter().flat_map(|facts| &facts.losses);
            losses.for_each(|loss| merge_loss(contents, loss.clone()));
        }
        Ok(())
    }

    pub fn seal(&mut self, run: Run) {
        let Some((mut file, segment)) = self.open.remove(&run) else { return };
        // Readers report a missing seal, and there is nothing else to do about one.
        let _ = file.write_all(SEAL);
        self.sealed.push_back(segment);
    }

    pub fn seal_all_but(&mut self, spared: Option<Run>) {
        let runs: Vec<_> = self.open.keys().copied().filter(|&run| Some(run) != spared).collect();
        runs.into_iter().for_each(|run| self.seal(run));
    }

    fn write(&mut self, run: Run, bytes: &[u8]) -> io::Result<&mut Segment> {
        let length = bytes.len() as u64;
        self.make_room(run, length + SEAL.len() as u64)?;
        if !self.open.contains_key(&run) {
            self.start(run, bytes)?;
        } else if let Some((file, segment)) = self.open.get_mut(&run)
            && let Err(error) = file.write_all(bytes)
        {
            file.set_len(segment.bytes - SEAL.len() as u64)?;
            return Err(error);
        }
        let (_, segment) = self.open.get_mut(&run).ok_or(io::ErrorKind::NotFound)?;
        segment.bytes += length;
        self.used += length;
        Ok(segment)
    }

    fn start(&mut self, run: Run, bytes: &[u8]) -> io::Result<()> {
        let number = self.last_numbers.get(&run).map_or(1, |last| last + 1);
        let name = run.file_name(number);
        let file = self.in_folder_of(run, |folder| {
            let mut file = folder.create_file(&name)?;
            file.write_all(bytes).map(|()| file).inspect_err(|_| drop(folder.remove_file(&name)))
        })?;
        self.last_numbers.insert(run, number);
        self.used += SEAL.len() as u64;
        self.open.insert(
            run,
            (file, Segment { run, number, bytes: SEAL.len() as u64, contents: Vec::new() }),
        );
        Ok(())
    }

    fn make_room(&mut self, run: Run, bytes: u64) -> io::Result<()> {
        let too_small =
            || io::Error::new(io::ErrorKind::QuotaExceeded, "the disk cap is too small");
        if bytes > self.cap / 2 {
            return Err(too_small());
        }
        while self.used + bytes > self.cap {
            if self.sealed.is_empty() {
                self.seal_all_but(Some(run));
            }
            let victim =
                self.victim().and_then(|index| self.sealed.remove(index)).ok_or_else(too_small)?;
            let name = victim.run.file_name(victim.number);
            match self.in_folder_of(victim.run, |folder| folder.remove_file(&name)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    self.sealed.push_front(victim);
                    return Err(error);
                }
                _ => self.used -= victim.bytes,
            }
            victim.contents.into_iter().for_each(|loss| merge_loss(&mut self.deleted, loss));
        }
        Ok(())
    }

    /// The oldest events go first. The ledger is small and worth more, until it fills half the cap.
    fn victim(&self) -> Option<usize> {
        let is_ledger = |segment: &&Segment| segment.run == Run::Ledger;
        let ledger_bytes: u64 =
            self.sealed.iter().filter(is_ledger).map(|segment| segment.bytes).sum();
        let take_ledger = ledger_bytes > self.cap / 2;
        let preferred = self.sealed.iter().position(|segment| is_ledger(&segment) == take_ledger);
        preferred.or((!self.sealed.is_empty()).then_some(0))
    }

    fn in_folder_of<T>(
        &self,
        run: Run,
        act: impl FnOnce(&Folder) -> io::Result<T>,
    ) -> io::Result<T> {
        let Some(name) = run.folder_name() else { return act(&self.folder) };
        match self.folder.folder(&name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                act(&self.folder.create_folder(&name)?)
            }
            opened => act(&opened?),
        }
    }
}
