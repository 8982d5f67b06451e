//! Between [`Event`]s and their protobuf form, which refers to the tables of one segment.

use std::sync::{Arc, Weak};

use foldhash::{HashMap, fast::RandomState};
use weak_table::PtrWeakKeyHashMap;

use crate::{
    Event, Frame, Kind, Stack, Value,
    limits::{MAX_CHUNK_FRAMES, MAX_TABLE_BYTES, MAX_TABLE_ENTRIES},
    proto::{self, Chunk, arg, event},
};

const FRAMES_PER_ENTRY: usize = 16;
/// What a reader keeps spelled out from one chunk to the next.
const MAX_SPELLED_FRAMES: usize = 1 << 18;

/// The tables of a segment that is being written.
#[derive(Default)]
pub struct Encoder {
    strings: HashMap<Arc<str>, u32>,
    frames: HashMap<Frame, u32>,
    /// By their frames' references, which take a twentieth of the frames' memory.
    stacks: HashMap<Vec<u32>, u32>,
    stacked_frames: usize,
    /// Events often share the very same stack, which spares hashing its frames.
    seen: PtrWeakKeyHashMap<Weak<[Frame]>, u32, RandomState>,
}

impl Encoder {
    /// Entries in all tables. A long stack counts as several.
    pub fn entries(&self) -> usize {
        self.strings.len()
            + self.frames.len()
            + self.stacks.len()
            + self.stacked_frames / FRAMES_PER_ENTRY
    }

    /// Encodes one list of events, adding the table entries that are new to `chunk`.
    pub fn events<'a>(
        &mut self,
        events: impl IntoIterator<Item = &'a Event>,
        chunk: &mut Chunk,
    ) -> Vec<proto::Event> {
        let mut previous_ns = 0;
        let encode = |event: &Event| {
            let start_delta_ns = event.start_ns.wrapping_sub(previous_ns).cast_signed();
            previous_ns = event.start_ns;
            proto::Event {
                process: event.process,
                tid: event.tid,
                start_delta_ns,
                name: self.string(&event.name, chunk),
                estimated: event.estimated,
                stack: event.stack.as_ref().map_or(0, |stack| self.stack(stack, chunk)),
                args: event.args.iter().map(|(key, value)| self.arg(key, value, chunk)).collect(),
                kind: Some(self.kind(event, chunk)),
            }
        };
        events.into_iter().map(encode).collect()
    }

    fn kind(&mut self, event: &Event, chunk: &mut Chunk) -> event::Kind {
        match event.kind {
            Kind::Span { role, end_ns, end } => event::Kind::Span(proto::Span {
                role: role.into(),
                duration_ns: end_ns.map(|end_ns| end_ns.saturating_sub(event.start_ns)),
                end: end.into(),
            }),
            Kind::Instant { size } => event::Kind::Instant(proto::Instant { size }),
            Kind::Counter { value, ref unit } => {
                event::Kind::Counter(proto::Counter { value, unit: self.string(unit, chunk) })
            }
            Kind::Sample => event::Kind::Sample(proto::Sample {}),
            Kind::Alloc(memory) => event::Kind::Alloc(memory),
            Kind::Free(memory) => event::Kind::Free(memory),
        }
    }

    fn arg(&mut self, key: &Arc<str>, value: &Value, chunk: &mut Chunk) -> proto::Arg {
        let value = match *value {
            Value::Integer(integer) => arg::Value::Integer(integer),
            Value::Real(real) => arg::Value::Real(real),
            Value::Text(ref text) => arg::Value::Text(self.string(text, chunk)),
            Value::Flag(flag) => arg::Value::Flag(flag),
            Value::Stack(ref stack) => arg::Value::Stack(self.stack(stack, chunk)),
        };
        proto::Arg { key: self.string(key, chunk), value: Some(value) }
    }

    fn string(&mut self, text: &Arc<str>, chunk: &mut Chunk) -> u32 {
        if let Some(&known) = self.strings.get(text) {
            return known;
        }
        chunk.strings.push(text.to_string());
        append(&mut self.strings, text.clone())
    }

    fn stack(&mut self, stack: &Stack, chunk: &mut Chunk) -> u32 {
        if let Some(&known) = self.seen.get(stack) {
            return known;
        }
        let frames: Vec<_> = stack.iter().map(|frame| self.frame(frame, chunk)).collect();
        let reference = self.stacks.get(&frames).copied().unwrap_or_else(|| {
            self.stacked_frames += frames.len();
            chunk.stacks.push(proto::Stack { frames: frames.clone() });
            append(&mut self.stacks, frames)
        });
        *self.seen.entry(stack.clone()).or_insert(reference)
    }

    fn frame(&mut self, frame: &Frame, chunk: &mut Chunk) -> u32 {
        if let Some(&known) = self.frames.get(frame) {
            return known;
        }
        let [function, file, module] = [&frame.function, &frame.file, &frame.module]
            .map(|text| text.as_ref().map_or(0, |text| self.string(text, chunk)));
        let Frame { line, offset, lang, .. } = *frame;
        chunk.frames.push(proto::Frame {
            language: lang.into(),
            function,
            file,
            module,
            line,
            offset,
        });
        append(&mut self.frames, frame.clone())
    }
}

fn append<K: Eq + std::hash::Hash>(table: &mut HashMap<K, u32>, key: K) -> u32 {
    let reference = table.len() as u32 + 1;
    table.insert(key, reference);
    reference
}

/// A chunk whose checksum is right but whose contents make no sense.
#[derive(Debug)]
pub struct Malformed;

/// The tables of a segment that is being read.
#[derive(Default)]
pub struct Decoder {
    strings: Vec<Arc<str>>,
    frames: Vec<Frame>,
    /// As frame references. Only those that recent chunks use are spelled out.
    stacks: Vec<Vec<u32>>,
    spelled_out: HashMap<u32, Stack>,
    spelled_frames: usize,
    table_bytes: usize,
}

impl Decoder {
    /// Takes in the table entries that `chunk` adds.
    pub fn learn(&mut self, chunk: &Chunk) -> Result<(), Malformed> {
        self.table_bytes += chunk.strings.iter().map(String::len).sum::<usize>()
            + chunk.stacks.iter().map(|stack| size_of_val(&*stack.frames)).sum::<usize>();
        let entries = self.strings.len() + self.frames.len() + self.stacks.len();
        if entries > MAX_TABLE_ENTRIES || self.table_bytes > MAX_TABLE_BYTES {
            return Err(Malformed);
        }
        self.strings.extend(chunk.strings.iter().map(|text| text.as_str().into()));
        for frame in &chunk.frames {
            self.frames.push(Frame {
                function: optional(&self.strings, frame.function)?,
                file: optional(&self.strings, frame.file)?,
                line: frame.line,
                lang: frame.language(),
                module: optional(&self.strings, frame.module)?,
                offset: frame.offset,
            });
        }
        self.stacks.extend(chunk.stacks.iter().map(|stack| stack.frames.clone()));
        Ok(())
    }

    /// Decodes one list of events.
    pub fn events(&mut self, events: &[proto::Event]) -> Result<Vec<Event>, Malformed> {
        let mut start_ns = 0_u64;
        if self.spelled_frames > MAX_SPELLED_FRAMES {
            (self.spelled_out, self.spelled_frames) = Default::default();
        }
        let decode = |event: &proto::Event| {
            start_ns = start_ns.wrapping_add_signed(event.start_delta_ns);
            Ok(Event {
                process: event.process,
                tid: event.tid,
                start_ns,
                name: required(&self.strings, event.name)?,
                estimated: event.estimated,
                stack: self.stack(event.stack)?,
                args: event.args.iter().map(|arg| self.arg(arg)).collect::<Result<_, _>>()?,
                kind: self.kind(event.kind.ok_or(Malformed)?, start_ns)?,
            })
        };
        events.iter().map(decode).collect()
    }

    fn stack(&mut self, reference: u32) -> Result<Option<Stack>, Malformed> {
        if let Some(known) = self.spelled_out.get(&reference) {
            return Ok(Some(known.clone()));
        }
        let Some(frames) = optional(&self.stacks, reference)? else { return Ok(None) };
        self.spelled_frames += frames.len();
        if self.spelled_frames > MAX_SPELLED_FRAMES + MAX_CHUNK_FRAMES {
            return Err(Malformed);
        }
        let stack: Stack =
            frames.iter().map(|&frame| required(&self.frames, frame)).collect::<Result<_, _>>()?;
        Ok(Some(self.spelled_out.entry(reference).or_insert(stack).clone()))
    }

    fn kind(&self, kind: event::Kind, start_ns: u64) -> Result<Kind, Malformed> {
        Ok(match kind {
            event::Kind::Span(span) => Kind::Span {
                role: span.role(),
                end_ns: span.duration_ns.map(|duration| start_ns.saturating_add(duration)),
                end: span.end(),
            },
            event::Kind::Instant(proto::Instant { size }) => Kind::Instant { size },
            event::Kind::Counter(proto::Counter { value, unit }) => {
                Kind::Counter { value, unit: required(&self.strings, unit)? }
            }
            event::Kind::Sample(_) => Kind::Sample,
            event::Kind::Alloc(memory) => Kind::Alloc(memory),
            event::Kind::Free(memory) => Kind::Free(memory),
        })
    }

    fn arg(&mut self, arg: &proto::Arg) -> Result<(Arc<str>, Value), Malformed> {
        let value = match arg.value.ok_or(Malformed)? {
            arg::Value::Integer(integer) => Value::Integer(integer),
            arg::Value::Real(real) => Value::Real(real),
            arg::Value::Text(text) => Value::Text(required(&self.strings, text)?),
            arg::Value::Flag(flag) => Value::Flag(flag),
            arg::Value::Stack(stack) => Value::Stack(self.stack(stack)?.ok_or(Malformed)?),
        };
        Ok((required(&self.strings, arg.key)?, value))
    }
}

fn optional<T: Clone>(table: &[T], reference: u32) -> Result<Option<T>, Malformed> {
    let Some(index) = reference.checked_sub(1) else { return Ok(None) };
    table.get(index as usize).cloned().map(Some).ok_or(Malformed)
}

fn required<T: Clone>(table: &[T], reference: u32) -> Result<T, Malformed> {
    optional(table, reference)?.ok_or(Malformed)
}
