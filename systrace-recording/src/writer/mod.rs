//! Writing a recording.

mod current_facts;
mod folder;
mod output;
mod retention;
mod store;
mod stream;

use std::{
    collections::{BTreeMap, HashMap},
    io, mem,
    path::{Path, PathBuf},
};

pub use folder::Owner;
use nix::unistd::{AccessFlags, access};
pub use output::OutputFolder;
use prost::Message as _;
pub use retention::Retention;

use self::{
    current_facts::CurrentFacts,
    folder::Folder,
    store::{RESERVES, Run, Store},
    stream::Stream,
};
use crate::{
    Event,
    proto::{Chunk, Facts, Header, Loss, loss::Cause},
    segment::FINDING,
};

/// The smallest disk cap that leaves room for a useful recording.
pub const MIN_DISK_CAP: u64 = 64 << 10;
/// This bounds memory and the size of a chunk.
const MAX_BATCH_EVENTS: usize = 20_000;
const MIN_BATCH_EVENTS: usize = 128;
/// A generous estimate of an event's size on disk. It keeps a chunk smaller than a small segment.
const TYPICAL_EVENT_BYTES: usize = 32;
/// How much of the ledger may wait in memory for a disk that takes no writes.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

/// What one write appends to a recording.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The moment up to which it reaches.
    pub time_ns: u64,
    /// A process must be described by the time its events are written. They then go to the
    /// folder of its lead.
    pub facts: Facts,
    /// What has happened since the last batch.
    pub events: Vec<Event>,
    /// The spans that are still open at `time_ns`.
    pub in_flight: Vec<Event>,
    /// The threads that later segments need not name, as process id and tid.
    pub ended_threads: Vec<(u32, u32)>,
    /// The recording is sealed after this batch.
    pub is_last: bool,
}

/// Appends batches to a recording. It can also gather them itself, between flushes.
///
/// A failed write loses nothing silently: it becomes a [`Loss`], and the next write tries again.
pub struct Writer {
    path: PathBuf,
    header: Header,
    store: Store,
    current: CurrentFacts,
    streams: HashMap<Run, Stream>,
    pending: Batch,
    /// Facts that are not in the ledger yet.
    backlog: Facts,
    flushed_ns: u64,
    unwritten: u64,
}

/// The part of a batch that belongs to one lead process.
#[derive(Default)]
struct Share<'a> {
    events: Vec<&'a Event>,
    in_flight: Vec<&'a Event>,
}

impl Writer {
    /// Starts a recording in a new folder inside `output`, called `name` if that is free.
    /// It will take at most `disk_cap` bytes, by deleting its oldest segments.
    pub fn create(
        output: &Path,
        name: &str,
        mut header: Header,
        disk_cap: u64,
        owner: Option<Owner>,
    ) -> io::Result<Self> {
        header.redact();
        let parent = Folder::open_or_create(output, owner)?;
        let mut unique = name.to_owned();
        let mut attempt = 1;
        let folder = loop {
            match parent.create_folder(&unique) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
                created => break created?,
            }
            unique = format!("{name}-{attempt}");
        };
        let store =
            Store::new(folder, disk_cap).inspect_err(|_| drop(parent.remove_folder(&unique)))?;
        let flushed_ns = header.origin.unwrap_or_default().boottime_ns;
        let (current, streams, pending, backlog) = Default::default();
        let path = output.join(unique);
        let mut writer = Self {
            path,
            header,
            store,
            current,
            streams,
            pending,
            backlog,
            flushed_ns,
            unwritten: 0,
        };
        writer.write_ledger(flushed_ns, false)?;
        Ok(writer)
    }

    /// Makes `output` if it is not there, and fails if it cannot be written.
    pub fn prepare_output(output: &Path, owner: Option<Owner>) -> io::Result<()> {
        Folder::open_or_create(output, owner)?.names()?;
        Ok(access(output, AccessFlags::W_OK)?)
    }

    /// From now on it deletes nothing, as a [`Retention`] with its cap does that.
    pub fn share_the_cap(&mut self) {
        self.store.share_the_cap();
    }

    /// Has a [`Retention`] keep the events around now longer.
    pub fn mark_finding(&self) {
        // Without it, they are only kept as long as any.
        let _ = self.store.mark(&format!("{FINDING}{}", self.flushed_ns));
    }

    /// How many events the disk has refused.
    pub fn unwritten(&self) -> u64 {
        self.unwritten
    }

    /// The recording's own folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the recording's folder has been deleted, so that nothing more can be written.
    pub fn is_deleted(&self) -> bool {
        self.store.folder.is_deleted()
    }

    /// Like [`Self::path`], unless the folder has been moved.
    pub fn current_path(&self) -> PathBuf {
        let is_elsewhere = |path: &PathBuf| self.path.canonicalize().ok().as_ref() != Some(path);
        self.store
            .folder
            .current_path()
            .ok()
            .filter(is_elsewhere)
            .unwrap_or_else(|| self.path.clone())
    }

    /// What each segment begins with.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// How many events a batch should hold at most.
    pub fn batch_capacity(&self) -> usize {
        (self.store.segment_limit as usize / TYPICAL_EVENT_BYTES)
            .clamp(MIN_BATCH_EVENTS, MAX_BATCH_EVENTS)
    }

    /// What the next flush will write.
    pub fn pending(&mut self) -> &mut Batch {
        &mut self.pending
    }

    /// The facts for the next flush.
    pub fn facts(&mut self) -> &mut Facts {
        &mut self.pending.facts
    }

    /// Adds an event to the next flush.
    pub fn event(&mut self, event: Event) {
        self.pending.events.push(event);
    }

    /// Whether so much has gathered that a flush should not wait.
    pub fn is_full(&self) -> bool {
        self.pending.events.len() >= self.batch_capacity()
    }

    /// Writes what has gathered, and which spans are `in_flight` at `time_ns`.
    pub fn flush(&mut self, time_ns: u64, in_flight: Vec<Event>) -> io::Result<()> {
        let mut batch = Batch { time_ns, in_flight, ..mem::take(&mut self.pending) };
        self.write(&mut batch)
    }

    /// Flushes for the last time and seals the recording.
    pub fn finish(mut self, time_ns: u64, in_flight: Vec<Event>) -> io::Result<()> {
        self.pending.is_last = true;
        self.flush(time_ns, in_flight)
    }

    /// [Redacts](Batch::redact) `batch`, and appends it to the recording.
    pub fn write(&mut self, batch: &mut Batch) -> io::Result<()> {
        batch.redact();
        // Their runs go on in new segments, and readers report the gaps.
        let deleted = self.store.drop_deleted().then(|| {
            io::Error::new(
                io::ErrorKind::NotFound,
                "some of its files were deleted while it was being written",
            )
        });
        let result = self.write_chunks(batch).and(deleted.map_or(Ok(()), Err));
        if batch.is_last {
            return result.and(self.seal(batch.time_ns));
        }
        if result.as_ref().is_err_and(|it| it.kind() != io::ErrorKind::NotFound)
            && self.store.release(&RESERVES[..1])
        {
            // If this fails too, the loss stays in the backlog.
            let _ = self.write_ledger(batch.time_ns, false);
        }
        result
    }

    /// Removes a recording that has never been flushed.
    pub fn discard(mut self) {
        self.store.remove_all();
        let _ = std::fs::remove_dir(self.path);
    }

    fn seal(&mut self, now_ns: u64) -> io::Result<()> {
        self.store.seal_all_but(Some(Run::Ledger));
        self.store.release(&RESERVES);
        let mut result = self.write_last_ledger(now_ns);
        if result.is_err() {
            self.shed_backlog(now_ns);
            result = self.write_last_ledger(now_ns);
        }
        self.store.seal_all_but(None);
        result
    }

    fn write_chunks(&mut self, batch: &Batch) -> io::Result<()> {
        self.current.learn(&batch.facts);
        append(&mut self.backlog, batch.facts.clone());
        // The ledger goes first, so that a reader who sees an event also sees its process and step.
        let mut result = self.write_ledger(batch.time_ns, false);

        let mut shares: BTreeMap<u32, Share<'_>> = BTreeMap::new();
        let lead_of =
            |event: &Event| self.current.process(event.process).map_or(0, |process| process.lead);
        for event in &batch.events {
            shares.entry(lead_of(event)).or_default().events.push(event);
        }
        for span in &batch.in_flight {
            shares.entry(lead_of(span)).or_default().in_flight.push(span);
        }
        for run in self.streams.keys() {
            if let Run::Events { lead, .. } = run {
                shares.entry(*lead).or_default();
            }
        }
        for (lead, share) in shares {
            result = result.and(self.write_events(lead, &share, batch));
        }

        for &(process, tid) in &batch.ended_threads {
            self.current.forget_thread(process, tid);
        }
        self.current.forget_exited();
        self.streams.retain(|&run, _| {
            let alive =
                matches!(run, Run::Events { lead, .. } if self.current.process(lead).is_some());
            if !alive {
                self.store.seal(run);
            }
            alive
        });
        self.flushed_ns = batch.time_ns;
        result
    }

    fn write_events(&mut self, lead: u32, share: &Share<'_>, batch: &Batch) -> io::Result<()> {
        let &Batch { time_ns: now_ns, facts: ref new_facts, is_last: finished, .. } = batch;
        let run =
            Run::Events { lead, pid: self.current.process(lead).map_or(0, |process| process.pid) };
        let mut facts = self.current.of_lead(lead, new_facts);
        let stream = self.streams.entry(run).or_default();
        let is_quiet = share.events.is_empty() && facts.encoded_len() == 0;
        if is_quiet && stream.is_up_to_date(&share.in_flight) && !finished {
            return Ok(());
        }

        let mut chunk = Chunk { time_ns: now_ns, finished, ..Chunk::default() };
        if !self.store.can_continue(run) || stream.tables_are_full() {
            *stream = Stream::default();
            chunk.header = Some(self.header.clone());
            facts = self.current.of_lead(lead, &self.current.followed_by(new_facts));
        }
        chunk.facts = Some(facts);
        stream.encode(&share.events, &share.in_flight, &mut chunk);

        let contents = self.loss(lead, share.events.len(), now_ns);
        self.store.append(run, &chunk, contents.clone()).inspect_err(|_| {
            self.streams.insert(run, Stream::default());
            self.unwritten += contents.count;
            merge_loss(&mut self.backlog.losses, contents);
        })
    }

    fn write_ledger(&mut self, now_ns: u64, finished: bool) -> io::Result<()> {
        for loss in self.store.deleted.drain(..) {
            merge_loss(&mut self.backlog.losses, loss);
        }
        let mut chunk = Chunk { time_ns: now_ns, finished, ..Chunk::default() };
        if !self.store.can_continue(Run::Ledger) {
            chunk.header = Some(self.header.clone());
            chunk.facts = Some(self.current.followed_by(&self.backlog));
        } else if finished || self.backlog.encoded_len() > 0 {
            chunk.facts = Some(self.backlog.clone());
        } else {
            return Ok(());
        }
        let result =
            self.store.append(Run::Ledger, &chunk, self.loss(0, self.backlog.rows.len(), now_ns));
        if result.is_ok() {
            self.backlog = Facts::default();
        } else if self.backlog.encoded_len() > MAX_BACKLOG_BYTES {
            self.shed_backlog(now_ns);
        }
        result
    }

    /// Making room for the last chunk can delete a segment, and that must be recorded too.
    fn write_last_ledger(&mut self, now_ns: u64) -> io::Result<()> {
        self.write_ledger(now_ns, true)?;
        if self.store.deleted.is_empty() { Ok(()) } else { self.write_ledger(now_ns, true) }
    }

    /// Gives up the rows that wait for the disk, keeping the count of all that was lost.
    fn shed_backlog(&mut self, now_ns: u64) {
        let Facts { rows, losses, changes, .. } = mem::take(&mut self.backlog);
        self.backlog.changes = changes;
        let start_ns = rows.first().map_or(now_ns, |row| row.start_ns);
        for loss in
            losses.into_iter().chain([Loss { start_ns, ..self.loss(0, rows.len(), now_ns) }])
        {
            merge_loss(&mut self.backlog.losses, loss);
        }
    }

    fn loss(&self, process: u32, count: usize, now_ns: u64) -> Loss {
        Loss {
            process,
            collector: String::new(),
            cause: Cause::WriteFailed.into(),
            count: count as u64,
            start_ns: self.flushed_ns,
            end_ns: now_ns,
        }
    }
}

fn append(facts: &mut Facts, more: Facts) {
    let Facts {
        clocks,
        processes,
        threads,
        statuses,
        losses,
        rows,
        changes,
        files,
        levels,
        costs,
        devices,
        addenda,
        groups,
        resources,
        pauses,
        affinities,
        faults,
    } = more;
    facts.faults.extend(faults);
    facts.pauses.extend(pauses);
    facts.affinities.extend(affinities);
    facts.resources.extend(resources);
    facts.groups.extend(groups);
    facts.clocks.extend(clocks);
    facts.processes.extend(processes);
    facts.threads.extend(threads);
    facts.statuses.extend(statuses);
    facts.losses.extend(losses);
    facts.rows.extend(rows);
    facts.changes.extend(changes);
    facts.files.extend(files);
    facts.levels.extend(levels);
    facts.costs.extend(costs);
    facts.devices.extend(devices);
    facts.addenda.extend(addenda);
}

/// Adds `loss` to the one of its sort, so that a lasting fault takes no growing memory.
fn merge_loss(losses: &mut Vec<Loss>, loss: Loss) {
    let alike = |other: &&mut Loss| {
        (other.process, other.cause, &other.collector)
            == (loss.process, loss.cause, &loss.collector)
    };
    match losses.iter_mut().find(alike) {
        Some(merged) => {
            merged.count += loss.count;
            merged.start_ns = merged.start_ns.min(loss.start_ns);
            merged.end_ns = merged.end_ns.max(loss.end_ns);
        }
        None => losses.push(loss),
    }
}
