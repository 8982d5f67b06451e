//! One sequence of Perfetto packets, with its interned names.

use std::io::{self, Write};

use prost::Message as _;
use systrace_recording::Stack;

use super::{
    interned::Interned,
    schema::{
        AnnotationValue, CLOCK_REALTIME, Clock, ClockSnapshot, DebugAnnotation, InternedData,
        PerfSample, SEQ_INCREMENTAL_STATE_CLEARED, SEQ_NEEDS_INCREMENTAL_STATE, TRACE_PACKET_FIELD,
        TracePacket, TracePacketDefaults, TrackDescriptor, TrackEvent,
    },
};

const SEQUENCE: u32 = 1;

/// What a slice or an instant says.
pub struct Label<'a> {
    pub name: &'a str,
    pub category: &'a str,
    pub annotations: Vec<(&'a str, AnnotationValue)>,
    pub stacks: Vec<(&'a str, &'a Stack)>,
}

pub struct Packets<W> {
    output: W,
    buffer: Vec<u8>,
    interned: Interned,
    /// What the next packet interns.
    new: InternedData,
    last_uuid: u64,
}

impl<W: Write> Packets<W> {
    /// Starts a trace whose times are Unix nanoseconds.
    pub fn new(output: W) -> io::Result<Self> {
        let (buffer, interned, new) = Default::default();
        let mut packets = Self { output, buffer, interned, new, last_uuid: 0 };
        let clocks = vec![Clock { clock_id: CLOCK_REALTIME, timestamp: 0 }];
        let clock_snapshot =
            Some(ClockSnapshot { clocks, primary_trace_clock: CLOCK_REALTIME }.into());
        packets.write(TracePacket { clock_snapshot, ..TracePacket::default() })?;
        packets.clear_names()?;
        Ok(packets)
    }

    /// Returns the uuid that it gives the track.
    pub fn track(&mut self, descriptor: TrackDescriptor) -> io::Result<u64> {
        self.last_uuid += 1;
        let track_descriptor = Some(TrackDescriptor { uuid: self.last_uuid, ..descriptor }.into());
        self.write(TracePacket { track_descriptor, ..TracePacket::default() })?;
        Ok(self.last_uuid)
    }

    pub fn event(
        &mut self,
        time_ns: u64,
        mut event: TrackEvent,
        label: Option<Label<'_>>,
    ) -> io::Result<()> {
        let mut interned_data = None;
        if let Some(Label { name, category, mut annotations, stacks }) = label {
            self.make_room()?;
            let Self { interned, new, .. } = self;
            event.name_iid = Some(interned.names.intern(name, &mut new.event_names));
            event.category_iid =
                Some(interned.categories.intern(category, &mut new.event_categories));
            for (name, stack) in stacks {
                let text = interned.stack_text(stack, new);
                annotations.push((name, AnnotationValue::InternedString(text)));
            }
            for (name, value) in annotations {
                let name_iid = interned.annotations.intern(name, &mut new.debug_annotation_names);
                event.debug_annotations.push(DebugAnnotation { name_iid, value: Some(value) });
            }
            interned_data = self.take_new();
        }
        self.write(TracePacket { track_event: Some(event), interned_data, ..timed(time_ns) })
    }

    pub fn sample(
        &mut self,
        time_ns: u64,
        (pid, tid): (u32, u32),
        stack: &Stack,
    ) -> io::Result<()> {
        self.make_room()?;
        let callstack_iid = self.interned.callstack(stack, &mut self.new);
        let perf_sample = Some(PerfSample { pid, tid, callstack_iid });
        let interned_data = self.take_new();
        self.write(TracePacket { perf_sample, interned_data, ..timed(time_ns) })
    }

    fn make_room(&mut self) -> io::Result<()> {
        if self.interned.is_full() { self.clear_names() } else { Ok(()) }
    }

    fn take_new(&mut self) -> Option<Box<InternedData>> {
        (self.new.encoded_len() > 0).then(|| std::mem::take(&mut self.new).into())
    }

    fn clear_names(&mut self) -> io::Result<()> {
        self.interned = Interned::default();
        self.write(TracePacket {
            sequence_flags: SEQ_INCREMENTAL_STATE_CLEARED,
            trace_packet_defaults: Some(TracePacketDefaults { timestamp_clock_id: CLOCK_REALTIME }),
            ..TracePacket::default()
        })
    }

    fn write(&mut self, mut packet: TracePacket) -> io::Result<()> {
        packet.trusted_packet_sequence_id = SEQUENCE;
        self.buffer.clear();
        prost::encoding::message::encode(TRACE_PACKET_FIELD, &packet, &mut self.buffer);
        self.output.write_all(&self.buffer)
    }
}

fn timed(time_ns: u64) -> TracePacket {
    let sequence_flags = SEQ_NEEDS_INCREMENTAL_STATE;
    TracePacket { timestamp: Some(time_ns), sequence_flags, ..TracePacket::default() }
}
