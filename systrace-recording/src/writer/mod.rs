//! Writing a recording.

mod folder;
mod retention;
mod roster;
mod store;
mod stream;

use std::{
    collections::{BTreeMap, HashMap},
    io, mem,
    path::{Path, PathBuf},
};

pub use folder::Owner;
use nix::unistd::{AccessFlags, access};
use prost::Message as _;
pub use retention::Retention;

use self::{
    folder::Folder,
    roster::Roster,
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
/// Events to gather at most before a flush, which bounds memory and the size of a chunk.
const MAX_PENDING_EVENTS: usize = 20_000;
const MIN_PENDING_EVENTS: usize = 128;
/// On disk, and generously. Under a small cap, it keeps a chunk smaller than a segment.
const TYPICAL_EVENT_BYTES: usize = 32;
/// How much of the ledger may wait in memory for a disk that takes no writes.
const MAX_BACKLOG_BYTES: usize = 1 << 20;

/// Gathers facts and events in memory, and appends them to a recording at each flush.
///
/// A failed write loses nothing silently: it becomes a [`Loss`], and the next flush tries again.
pub struct Writer {
    path: PathBuf,
    header: Header,
    store: Store,
    roster: Roster,
    streams: HashMap<Run, Stream>,
    facts: Facts,
    events: Vec<Event>,
    ended_threads: Vec<(u32, u32)>,
    /// Facts that are not in the ledger yet.
    backlog: Facts,
    flushed_ns: u64,
    unwritten: u64,
}

#[derive(Default)]
struct Batch<'a> {
    events: Vec<&'a Event>,
    in_flight: Vec<&'a Event>,
}

impl Writer {
    /// Starts a recording in a new folder inside `output`, called `name` if that is free.
    /// It will take at most `disk_cap` bytes, by deleting its oldest segments.
    pub fn create(
        output: &Path,
        name: &str,
        header: Header,
        disk_cap: u64,
        owner: Option<Owner>,
    ) -> io::Result<Self> {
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
        let (roster, streams, facts, events, ended_threads, backlog) = Default::default();
        let path = output.join(unique);
        let mut writer = Self {
            path,
            header,
            store,
            roster,
            streams,
            facts,
            events,
            ended_threads,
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

    /// The facts for the next flush. A process must be described here by the time its events
    /// are flushed, and they then go to the folder of its lead.
    pub fn facts(&mut self) -> &mut Facts {
        &mut self.facts
    }

    /// What the next flush will write.
    pub fn pending(&mut self) -> (&mut Facts, &[Event]) {
        (&mut self.facts, &self.events)
    }

    /// What each segment begins with.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Adds an event to the next flush.
    pub fn event(&mut self, event: Event) {
        self.events.push(event);
    }

    /// Notes that later segments need not name this thread.
    pub fn thread_ended(&mut self, process: u32, tid: u32) {
        self.ended_threads.push((process, tid));
    }

    /// Whether so much has gathered that a flush should not wait.
    pub fn is_full(&self) -> bool {
        self.events.len()
            >= MAX_PENDING_EVENTS.min(
                (self.store.segment_limit as usize / TYPICAL_EVENT_BYTES).max(MIN_PENDING_EVENTS),
            )
    }

    /// Writes what has gathered, and which spans are `in_flight` at `now_ns`.
    pub fn flush(&mut self, now_ns: u64, in_flight: Vec<Event>) -> io::Result<()> {
        let result = self.write(now_ns, &in_flight, false);
        if result.is_err() && self.store.release(&RESERVES[..1]) {
            // If this fails too, the loss stays in the backlog.
            let _ = self.write_ledger(now_ns, false);
        }
        result
    }

    /// Flushes for the last time and seals the recording.
    pub fn finish(mut self, now_ns: u64, in_flight: Vec<Event>) -> io::Result<()> {
        let flushed = self.write(now_ns, &in_flight, true);
        self.store.seal_all_but(Some(Run::Ledger));
        self.store.release(&RESERVES);
        let mut finished = self.write_last_ledger(now_ns);
        if finished.is_err() {
            self.shed_backlog(now_ns);
            finished = self.write_last_ledger(now_ns);
        }
        self.store.seal_all_but(None);
        flushed.and(finished)
    }

    /// Removes a recording that has never been flushed.
    pub fn discard(mut self) {
        self.store.remove_all();
        let _ = std::fs::remove_dir(self.path);
    }

    fn write(&mut self, now_ns: u64, in_flight: &[Event], finished: bool) -> io::Result<()> {
        let facts = mem::take(&mut self.facts);
        self.roster.learn(&facts);
        append(&mut self.backlog, facts.clone());
        // The ledger goes first, so that a reader who sees an event also sees its process and step.
        let mut result = self.write_ledger(now_ns, false);

        let mut batches: BTreeMap<u32, Batch<'_>> = BTreeMap::new();
        let mut events = mem::take(&mut self.events);
        let lead_of =
            |event: &Event| self.roster.process(event.process).map_or(0, |process| process.lead);
        for event in &events {
            batches.entry(lead_of(event)).or_default().events.push(event);
        }
        for span in in_flight {
            batches.entry(lead_of(span)).or_default().in_flight.push(span);
        }
        for run in self.streams.keys() {
            if let Run::Events { lead, .. } = run {
                batches.entry(*lead).or_default();
            }
        }
        for (lead, batch) in batches {
            result = result.and(self.write_events(lead, &batch, &facts, now_ns, finished));
        }
        // Its memory serves the next flush.
        events.clear();
        self.events = events;

        for (process, tid) in self.ended_threads.drain(..) {
            self.roster.forget_thread(process, tid);
        }
        self.roster.forget_exited();
        self.streams.retain(|&run, _| {
            let alive =
                matches!(run, Run::Events { lead, .. } if self.roster.process(lead).is_some());
            if !alive {
                self.store.seal(run);
            }
            alive
        });
        self.flushed_ns = now_ns;
        result
    }

    fn write_events(
        &mut self,
        lead: u32,
        batch: &Batch<'_>,
        news: &Facts,
        now_ns: u64,
        finished: bool,
    ) -> io::Result<()> {
        let run =
            Run::Events { lead, pid: self.roster.process(lead).map_or(0, |process| process.pid) };
        let mut facts = self.roster.under(lead, news);
        let stream = self.streams.entry(run).or_default();
        let is_quiet = batch.events.is_empty() && facts.encoded_len() == 0;
        if is_quiet && stream.is_up_to_date(&batch.in_flight) && !finished {
            return Ok(());
        }

        let mut chunk = Chunk { time_ns: now_ns, finished, ..Chunk::default() };
        if !self.store.can_continue(run) || stream.tables_are_full() {
            *stream = Stream::default();
            chunk.header = Some(self.header.clone());
            facts = self.roster.under(lead, &self.roster.before(news));
        }
        chunk.facts = Some(facts);
        stream.encode(&batch.events, &batch.in_flight, &mut chunk);

        let contents = self.loss(lead, batch.events.len(), now_ns);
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
            chunk.facts = Some(self.roster.before(&self.backlog));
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
    } = more;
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
