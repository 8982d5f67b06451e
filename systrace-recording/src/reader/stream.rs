//! Reading the events of one rank, a chunk at a time.

use std::{collections::BTreeMap, convert::Infallible, mem, ops::Range, sync::mpsc, thread};

use super::{
    Damage, NodeRecording,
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
    placement: Option<Placement>,
    damage: Damage,
    /// A span that is in flight before this time may have ended unseen.
    complete_from_ns: u64,
    /// The last chunk must reach this time, or be the last of the recording.
    expected_end_ns: u64,
    /// The last segment may have no seal yet.
    is_unfinished: bool,
    /// A daemon is writing, so the last frame may be incomplete and old segments may vanish.
    is_live: bool,
}

/// Where the events of an import belong in the job that it has joined.
#[derive(Clone, Copy, Debug)]
struct Placement {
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
    pub(super) fn new(
        segments: &[SegmentFile],
        node: &NodeRecording,
        expected_end_ns: u64,
        is_live: bool,
        damage: &Damage,
    ) -> Self {
        let unwritten = node.losses.iter().filter(|loss| loss.cause() == Cause::WriteFailed);
        let unwritten_until_ns = unwritten.map(|loss| loss.end_ns).max().unwrap_or(0);
        Self {
            segments: segments.into(),
            placement: None,
            damage: damage.clone(),
            complete_from_ns: if node.finished { u64::MAX } else { unwritten_until_ns },
            expected_end_ns,
            is_unfinished: !node.finished,
            is_live,
        }
    }

    /// Verifies the checksums of the newest segments that fit in `bytes`, and the two ends of the
    /// others. Of a remote segment, only the length is known without a request.
    pub(super) fn verify(&self, bytes: u64) {
        let (mut remaining, mut tail) = (self.bytes(), None);
        for (index, segment) in self.segments.iter().enumerate() {
            let outcome = if segment.is_remote() {
                if segment.length == 0 { Err(Fault::Unsealed) } else { Ok(()) }
            } else if remaining <= bytes {
                let (last, outcome) = segment.skim();
                tail = last
                    .map(|it| (it.time_ns, it.finished))
                    .or(tail)
                    .or((index == 0).then_some((0, false)));
                outcome
            } else {
                segment
                    .open()
                    .and_then(|_| segment.is_sealed().then_some(()).ok_or(Fault::Unsealed))
            };
            remaining -= segment.length;
            self.check_segment(index, outcome);
        }
        tail.into_iter().for_each(|(time_ns, is_final)| self.check_end(time_ns, is_final));
    }

    /// Notes a segment's fault unless it is to be expected, and returns whether none was noted.
    fn check_segment(&self, index: usize, outcome: Result<(), Fault>) -> bool {
        let is_last = index + 1 == self.segments.len();
        match outcome {
            Ok(()) => {}
            Err(Fault::Unsealed) if is_last && self.is_unfinished => {}
            Err(Fault::Unsealed | Fault::Torn) if is_last && self.is_live => {}
            Err(fault) if fault.is_deleted() && self.is_live => {}
            Err(fault) => {
                self.damage.note(&self.segments[index].path, fault);
                return false;
            }
        }
        true
    }

    /// Takes the time of the stream's last chunk, and whether that ends the recording.
    fn check_end(&self, time_ns: u64, is_final: bool) {
        if let Some(last) = self
            .segments
            .last()
            .filter(|_| !is_final && !self.is_live && time_ns < self.expected_end_ns)
        {
            self.damage
                .infer(&last.path, "ends early: it is truncated, or later segments are missing");
        }
    }

    pub(super) fn placed(self, process: u32, lead: u32, shift_ns: u64) -> Self {
        Self { placement: Some(Placement { process, lead, shift_ns }), ..self }
    }

    pub(super) fn is_remote(&self) -> bool {
        self.segments.iter().any(SegmentFile::is_remote)
    }

    /// Whether it is a vendor's trace.
    pub fn is_imported(&self) -> bool {
        self.placement.is_some()
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.length).sum()
    }

    /// Like [`Self::read`], for a visitor that takes single events and cannot fail.
    pub fn each_event(&self, times: Range<u64>, mut visit: impl FnMut(Event)) {
        let Ok(()) = self.read::<Infallible>(times, |events, _| {
            events.into_iter().for_each(&mut visit);
            Ok(())
        });
    }

    /// The id of the process whose folder it is in.
    pub fn lead(&self) -> Option<u32> {
        let own = || lead_of(self.segments.first()?.path.parent()?);
        self.placement.map(|placement| placement.lead).or_else(own)
    }

    /// Reads the segments that were being written during `times`. `visit` gets each chunk's events
    /// and size on disk, and at last the spans still in flight. Damage is skipped and noted.
    pub fn read<E>(
        &self,
        times: Range<u64>,
        mut visit: impl FnMut(Vec<Event>, u64) -> Result<(), E>,
    ) -> Result<(), E> {
        let times = if self.is_imported() { 0..u64::MAX } else { times };
        let mut visit = |mut events: Vec<Event>, bytes| {
            self.placement
                .iter()
                .for_each(|placement| events.iter_mut().for_each(|it| placement.apply(it)));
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
        let end = last.max(first + 1);
        for (index, segment) in self.segments.iter().enumerate().take(end).skip(first) {
            is_intact =
                self.check_segment(index, read_segment(segment, &mut in_flight, &mut visit)?);
        }
        if end >= self.segments.len() && (first == 0 || in_flight.as_of_ns > 0) {
            self.check_end(in_flight.as_of_ns, in_flight.is_final);
            is_intact &= self.is_live || in_flight.as_of_ns >= self.expected_end_ns;
        }
        // `open` is evidence of a hang, so it is given only if no end can have gone missing.
        let InFlight { spans, as_of_ns, is_final } = in_flight;
        let is_open = is_final || (is_intact && as_of_ns >= self.complete_from_ns);
        let end = if is_open { End::Open } else { End::Lost };
        visit(spans.into_values().map(|span| span.ended(end, None)).collect(), 0)
    }
}

impl Placement {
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
        let mut decode = || {
            decoder.learn(&chunk)?;
            Ok::<_, Malformed>((decoder.events(&chunk.events)?, decoder.events(&chunk.opened)?))
        };
        let Ok((events, opened)) = decode() else { return Ok(Err(Fault::Corrupt)) };
        if chunk.header.is_some() {
            in_flight.spans.clear();
        }
        for number in &chunk.closed {
            in_flight.spans.remove(number);
        }
        in_flight.spans.extend(opened.into_iter().zip(&mut numbers).map(|(it, n)| (n, it)));
        (in_flight.as_of_ns, in_flight.is_final) = (chunk.time_ns, chunk.finished);
        discard(chunk);
        visit(events, bytes)?;
    }
    Ok(Ok(()))
}
