//! Reading the events of one rank, a chunk at a time.

use std::{collections::BTreeMap, mem, ops::Range, sync::mpsc, thread};

use super::{
    Job,
    files::{SegmentFile, lead_of},
};
use crate::{
    End, Event, Kind,
    codec::{Decoder, Malformed},
    proto::{Chunk, loss::Cause},
    segment::Fault,
};

/// The events of one rank and its workers, or of a launcher and its helpers.
#[derive(Clone, Debug)]
pub struct Stream {
    segments: Vec<SegmentFile>,
    graft: Option<Graft>,
}

/// Where the events of an import belong in the job that it has joined.
#[derive(Clone, Copy, Debug)]
struct Graft {
    process: u32,
    lead: u32,
    shift_ns: u64,
}

/// What the chunks of one segment leave in flight.
#[derive(Default)]
struct InFlight {
    spans: BTreeMap<u64, Event>,
    as_of_ns: u64,
    is_final: bool,
}

impl Stream {
    /// Checks the two ends of each segment where that is cheap, and adds what is wrong to `damage`.
    pub(super) fn new(
        segments: Vec<SegmentFile>,
        finished: bool,
        damage: &mut Vec<String>,
    ) -> Self {
        for (index, segment) in segments.iter().enumerate().filter(|(_, it)| !it.is_remote()) {
            let may_be_growing = !finished && index + 1 == segments.len();
            match segment.open() {
                Ok(_) if segment.is_sealed() || may_be_growing => {}
                Err(Fault::Unsealed) if may_be_growing => {}
                Ok(_) => damage.push(segment.describe(&Fault::Torn)),
                Err(fault) => damage.push(segment.describe(&fault)),
            }
        }
        Self { segments, graft: None }
    }

    pub(super) fn grafted(self, process: u32, lead: u32, shift_ns: u64) -> Self {
        Self { graft: Some(Graft { process, lead, shift_ns }), ..self }
    }

    pub(super) fn is_remote(&self) -> bool {
        self.segments.iter().any(SegmentFile::is_remote)
    }

    /// Whether it is a vendor's trace.
    pub fn is_imported(&self) -> bool {
        self.graft.is_some()
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.length).sum()
    }

    /// Gives `visit` each chunk's events and the bytes that they took on disk, and at last the
    /// spans still in flight. What cannot be read is skipped, and told in `damage`.
    pub fn read<E>(
        &self,
        job: &Job,
        damage: &mut Vec<String>,
        visit: impl FnMut(Vec<Event>, u64) -> Result<(), E>,
    ) -> Result<(), E> {
        self.read_during(job, 0..u64::MAX, damage, visit)
    }

    /// The id of the process whose folder it is in.
    pub fn lead(&self) -> Option<u32> {
        let own = || lead_of(self.segments.first()?.path.parent()?);
        self.graft.map(|graft| graft.lead).or_else(own)
    }

    /// Like [`Self::read`], but only the segments that were being written during `times`.
    pub fn read_during<E>(
        &self,
        job: &Job,
        times: Range<u64>,
        damage: &mut Vec<String>,
        mut visit: impl FnMut(Vec<Event>, u64) -> Result<(), E>,
    ) -> Result<(), E> {
        let times = if self.is_imported() { 0..u64::MAX } else { times };
        let mut visit = |mut events: Vec<Event>, bytes| {
            self.graft.iter().for_each(|graft| events.iter_mut().for_each(|it| graft.apply(it)));
            visit(events, bytes)
        };
        let begun_before = |time_ns: u64| {
            self.segments.partition_point(|segment| {
                let first = segment.open().and_then(|mut chunks| chunks.next());
                first.ok().flatten().is_none_or(|chunk| chunk.time_ns < time_ns)
            })
        };
        let first = if times.start == 0 { 0 } else { begun_before(times.start).saturating_sub(1) };
        let last =
            if times.end == u64::MAX { self.segments.len() } else { begun_before(times.end) };
        let mut in_flight = InFlight::default();
        let mut is_intact = true;
        for segment in self.segments.iter().take(last.max(first + 1)).skip(first) {
            let fault = read_segment(segment, &mut in_flight, &mut visit)?.err();
            is_intact = matches!(fault, None | Some(Fault::Unsealed));
            let named = format!("{} ", segment.path.display());
            if let Some(fault) = fault.filter(|_| !is_intact)
                && !damage.iter().any(|sentence| sentence.starts_with(&named))
            {
                damage.push(segment.describe(&fault));
            }
        }

        // `open` is evidence of a hang, so it is given only if no end can have gone missing.
        let InFlight { spans, as_of_ns, is_final } = in_flight;
        let unwritten = job
            .losses
            .iter()
            .any(|loss| loss.cause() == Cause::WriteFailed && loss.end_ns > as_of_ns);
        let end = if is_final || (is_intact && !job.finished && !unwritten) {
            End::Open
        } else {
            End::Lost
        };
        visit(spans.into_values().map(|span| span.ended(end, None)).collect(), 0)
    }
}

impl Graft {
    fn apply(&self, event: &mut Event) {
        // A trace can begin before the boot only if its clock is wrong.
        let shifted = |time_ns: u64| time_ns.saturating_add_signed(self.shift_ns.cast_signed());
        (event.process, event.start_ns) = (self.process, shifted(event.start_ns));
        if let Kind::Span { end_ns: Some(end_ns), .. } = &mut event.kind {
            *end_ns = shifted(*end_ns);
        }
    }
}

/// The outer error is the visitor's, and the inner one the segment's.
fn read_segment<E>(
    segment: &SegmentFile,
    in_flight: &mut InFlight,
    visit: &mut impl FnMut(Vec<Event>, u64) -> Result<(), E>,
) -> Result<Result<(), Fault>, E> {
    let mut chunks = match segment.open() {
        Ok(chunks) => chunks,
        Err(fault) => return Ok(Err(fault)),
    };
    // Inflating and parsing are a third of the work, and get a thread of their own.
    let (send, parsed) = mpsc::sync_channel(1);
    let (give_back, used) = mpsc::channel::<Chunk>();
    thread::scope(|scope| {
        let parser = scope.spawn(move || {
            let mut position = chunks.position();
            while let Some(chunk) = chunks.next()? {
                let bytes = chunks.position() - mem::replace(&mut position, chunks.position());
                if send.send((chunk, bytes)).is_err() {
                    break;
                }
                // Memory is freed fastest by the thread that allocated it.
                used.try_iter().for_each(drop);
            }
            Ok(())
        });
        let decoded = decode(parsed, in_flight, visit, |chunk| drop(give_back.send(chunk)))?;
        Ok(decoded.and(parser.join().unwrap_or(Err(Fault::Corrupt))))
    })
}

fn decode<E>(
    chunks: impl IntoIterator<Item = (Chunk, u64)>,
    in_flight: &mut InFlight,
    visit: &mut impl FnMut(Vec<Event>, u64) -> Result<(), E>,
    discard: impl Fn(Chunk),
) -> Result<Result<(), Fault>, E> {
    let mut decoder = Decoder::default();
    let mut numbers = 0..;
    for (chunk, bytes) in chunks {
        let decoded = decoder
            .learn(&chunk)
            .and_then(|()| Ok((decoder.events(&chunk.events)?, decoder.events(&chunk.opened)?)));
        let (events, opened) = match decoded {
            Ok(lists) => lists,
            Err(Malformed) => return Ok(Err(Fault::Corrupt)),
        };
        if chunk.header.is_some() {
            in_flight.spans.clear();
        }
        for number in &chunk.closed {
            in_flight.spans.remove(number);
        }
        in_flight
            .spans
            .extend(opened.into_iter().zip(&mut numbers).map(|(span, number)| (number, span)));
        (in_flight.as_of_ns, in_flight.is_final) = (chunk.time_ns, chunk.finished);
        discard(chunk);
        visit(events, bytes)?;
    }
    Ok(Ok(()))
}
