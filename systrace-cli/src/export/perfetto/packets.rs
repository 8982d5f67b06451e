//! One sequence of Perfetto packets, with its interned names.

use std::{
    collections::HashMap,
    io::{self, Write},
};

use super::schema::{
    AnnotationValue, CLOCK_REALTIME, Clock, ClockSnapshot, DebugAnnotation, InternedData,
    InternedName, SEQ_INCREMENTAL_STATE_CLEARED, SEQ_NEEDS_INCREMENTAL_STATE, TRACE_PACKET_FIELD,
    TracePacket, TracePacketDefaults, TrackDescriptor, TrackEvent,
};

const SEQUENCE: u32 = 1;
/// Names that never repeat, such as those of steps, must not grow without bound.
const MAX_INTERNED: usize = 1 << 16;

/// What a slice or an instant says.
pub struct Label<'a> {
    pub name: &'a str,
    pub category: &'a str,
    pub annotations: Vec<(&'a str, AnnotationValue)>,
}

#[derive(Default)]
struct Names(HashMap<String, u64>);

impl Names {
    fn intern(&mut self, name: &str, new: &mut Vec<InternedName>) -> u64 {
        self.0.get(name).copied().unwrap_or_else(|| {
            let iid = self.0.len() as u64 + 1;
            self.0.insert(name.into(), iid);
            new.push(InternedName { iid, name: name.into() });
            iid
        })
    }
}

pub struct Packets<W> {
    output: W,
    buffer: Vec<u8>,
    names: Names,
    categories: Names,
    annotations: Names,
    last_uuid: u64,
}

impl<W: Write> Packets<W> {
    /// Starts a trace whose times are Unix nanoseconds.
    pub fn new(output: W) -> io::Result<Self> {
        let (buffer, names, categories, annotations) = Default::default();
        let mut packets = Self { output, buffer, names, categories, annotations, last_uuid: 0 };
        let clocks = vec![Clock { clock_id: CLOCK_REALTIME, timestamp: 0 }];
        let clock_snapshot = Some(ClockSnapshot { clocks, primary_trace_clock: CLOCK_REALTIME });
        packets.write(TracePacket { clock_snapshot, ..TracePacket::default() })?;
        packets.clear_names()?;
        Ok(packets)
    }

    /// Returns the uuid that it gives the track.
    pub fn track(&mut self, descriptor: TrackDescriptor) -> io::Result<u64> {
        self.last_uuid += 1;
        let track_descriptor = Some(TrackDescriptor { uuid: self.last_uuid, ..descriptor });
        self.write(TracePacket { track_descriptor, ..TracePacket::default() })?;
        Ok(self.last_uuid)
    }

    pub fn event(
        &mut self,
        time_ns: u64,
        mut event: TrackEvent,
        label: Option<Label<'_>>,
    ) -> io::Result<()> {
        if self.names.0.len() >= MAX_INTERNED {
            self.clear_names()?;
        }
        let mut new = InternedData::default();
        if let Some(Label { name, category, annotations }) = label {
            event.name_iid = Some(self.names.intern(name, &mut new.event_names));
            event.category_iid = Some(self.categories.intern(category, &mut new.event_categories));
            for (name, value) in annotations {
                let name_iid = self.annotations.intern(name, &mut new.debug_annotation_names);
                event.debug_annotations.push(DebugAnnotation { name_iid, value: Some(value) });
            }
        }
        let has_new =
            new.event_names.len() + new.event_categories.len() + new.debug_annotation_names.len()
                > 0;
        self.write(TracePacket {
            timestamp: Some(time_ns),
            track_event: Some(event),
            interned_data: has_new.then_some(new),
            sequence_flags: SEQ_NEEDS_INCREMENTAL_STATE,
            ..TracePacket::default()
        })
    }

    fn clear_names(&mut self) -> io::Result<()> {
        (self.names, self.categories, self.annotations) = Default::default();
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
