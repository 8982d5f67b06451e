//! `--format perfetto`: Perfetto's own protobuf, as track events.

mod interned;
mod lanes;
mod packets;
mod schema;
mod tracks;

use std::{
    hash::BuildHasher as _,
    io::{self, Write},
    ops::Range,
};

use foldhash::{HashMap, quality::FixedState};
use systrace_analysis::{
    heap::{Grouping, Heaps, Pool},
    labels::thread_name,
    sink::{Place, ProcessKey, Sink, process_key},
};
use systrace_recording::{
    End, Event, Imported, Kind, NodeRecording, Role, Stack, Value, arg,
    proto::{Loss, Process},
};

use self::{
    packets::{Label, Packets},
    schema::{AnnotationValue, COUNTER, INSTANT, SLICE_BEGIN, SLICE_END, TrackEvent},
    tracks::{Row, Tracks},
};
use crate::{filter::Filter, json_name};

/// The end of a slice that Perfetto shows as not ended.
const OPEN: u64 = u64::MAX;

pub struct Perfetto<W> {
    tracks: Tracks<W>,
    heaps: Heaps,
    /// When each pool's counter was last set.
    counted_ns: HashMap<(ProcessKey, Pool), u64>,
    /// The end of the whole trace.
    last_unix_ns: u64,
}

impl<W: Write> Perfetto<W> {
    pub fn new(output: W, nodes: &[NodeRecording], filter: &Filter) -> io::Result<Self> {
        let last_unix_ns = nodes.iter().map(|node| node.unix_ns(node.end_ns)).max().unwrap_or(0);
        Ok(Self {
            tracks: Tracks::new(Packets::new(output)?),
            heaps: Heaps::new(filter.steps.clone(), Grouping::Lines),
            counted_ns: HashMap::default(),
            last_unix_ns,
        })
    }

    fn slice(
        &mut self,
        place: Place<'_>,
        row: Row,
        span: Range<u64>,
        label: Label<'_>,
        flow_id: Option<u64>,
    ) -> io::Result<()> {
        let track_uuid = self.tracks.track(place, row, Some(span.clone()))?;
        let edge = |r#type| TrackEvent { r#type, track_uuid, ..TrackEvent::default() };
        let begin = TrackEvent { flow_id, ..edge(SLICE_BEGIN) };
        self.tracks.packets.event(place.node.unix_ns(span.start), begin, Some(label))?;
        if span.end != OPEN {
            self.tracks.packets.event(place.node.unix_ns(span.end), edge(SLICE_END), None)?;
        }
        Ok(())
    }

    fn counter(&mut self, place: Place<'_>, row: Row, time_ns: u64, value: f64) -> io::Result<()> {
        let double_counter_value = Some(value);
        let reading = TrackEvent { r#type: COUNTER, double_counter_value, ..TrackEvent::default() };
        self.point(place, row, time_ns, reading, None)
    }

    fn count_live_bytes(&mut self, place: Place<'_>, event: &Event) -> io::Result<()> {
        let Some((heap, change)) = self.heaps.add(place, event) else { return Ok(()) };
        let usages = change.removed.into_iter().chain(change.added).map(|it| heap.usage_of(it));
        for (pool, bytes) in Vec::from_iter(usages.map(|usage| (usage.pool, usage.live.bytes))) {
            // Threads' events are not quite in order, and the last reading must stay the last.
            let time_ns =
                self.counted_ns.entry((process_key(place.node, place.process), pool)).or_default();
            *time_ns = event.start_ns.max(*time_ns + 1);
            let (row, time_ns) =
                (Row::Counter { name: pool.to_string().into(), unit: "bytes".into() }, *time_ns);
            self.counter(place, row, time_ns, bytes as f64)?;
        }
        Ok(())
    }

    fn point(
        &mut self,
        place: Place<'_>,
        row: Row,
        time_ns: u64,
        event: TrackEvent,
        label: Option<Label<'_>>,
    ) -> io::Result<()> {
        let track_uuid = self.tracks.track(place, row, None)?;
        self.tracks.packets.event(
            place.node.unix_ns(time_ns),
            TrackEvent { track_uuid, ..event },
            label,
        )
    }
}

impl<W: Write> Sink for Perfetto<W> {
    const NUMBERS_COLLECTIVES: bool = true;

    fn heaps(&mut self) -> Option<&mut Heaps> {
        Some(&mut self.heaps)
    }

    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()> {
        self.count_live_bytes(place, event)?;
        let Place { node, process, step } = place;

        let row = match event.role() {
            _ if event.is_on_device() => {
                Row::Stream { device: event.number(arg::DEVICE), stream: event.number(arg::STREAM) }
            }
            _ if event.tid != 0 && event.arg(arg::IMPORTED).is_some() => Row::Imported(event.tid),
            Some(Role::Step) => Row::Beside(event.tid, "steps"),
            Some(Role::Collective) => Row::Beside(event.tid, "collectives"),
            Some(Role::OffCpu | Role::RunQueue) => Row::Beside(event.tid, "waits"),
            Some(Role::GilWait | Role::LockWait | Role::Io | Role::Paging) => {
                Row::Beside(event.tid, "stalls")
            }
            Some(_) if event.arg(arg::HOLDS).is_some() => Row::Shared("GIL"),
            _ if let Some(cpu) = event.number(arg::CPU).filter(|_| event.tid == 0) => Row::Cpu(cpu),
            _ if event.arg(arg::CPU).is_some() => Row::Kernel(event.tid),
            // Their edges are rough, and would cross those of exact spans.
            Some(_) if event.estimated && event.arg("call").is_some() => {
                Row::Beside(event.tid, "estimated calls")
            }
            None if event.kind == Kind::Sample => Row::Beside(event.tid, "samples"),
            _ if event.tid == 0 => Row::Shared("Process"),
            _ => Row::Calls(event.tid),
        };
        let numbered =
            step.filter(|_| event.role() == Some(Role::Step)).map(|step| format!("step {step}"));
        let holder = event
            .arg(arg::HOLDS)
            .map(|_| format!("{} {}", thread_name(node, process, event.tid), event.tid));
        let name = numbered.as_deref().or(holder.as_deref()).unwrap_or(&event.name);
        let stack = event.stack.as_ref();
        let label = |category| Label {
            name,
            category,
            annotations: annotations(event, step),
            stacks: stacks(event),
        };

        let category = match event.kind {
            Kind::Span { role, end_ns, end } => {
                let category = json_name(role);
                // Perfetto draws an open slice to the end of the trace, which may be another job's.
                let ends_last = node.unix_ns(node.end_ns) == self.last_unix_ns;
                let open_until_ns = if ends_last { OPEN } else { node.end_ns.max(event.start_ns) };
                match end_ns.or((end == End::Open).then_some(open_until_ns)) {
                    Some(end_ns) => {
                        let (span, flow_id) = (event.start_ns..end_ns, flow_id(place, event));
                        return self.slice(place, row, span, label(category), flow_id);
                    }
                    // Any length would be invented, and none at all would look like a hang.
                    None => category,
                }
            }
            Kind::Counter { value, ref unit } => {
                let row = Row::Counter { name: event.name.clone(), unit: unit.clone() };
                return self.counter(place, row, event.start_ns, value);
            }
            Kind::Instant { .. } => "instant",
            Kind::Sample => {
                // These give the flame graph of a selected area. It counts each as one.
                if let Some(stack) =
                    stack.filter(|_| event.as_sample().is_some_and(|sample| !sample.is_blocked))
                {
                    let thread = self.tracks.numbers(place, event.tid)?;
                    self.tracks.packets.sample(node.unix_ns(event.start_ns), thread, stack)?;
                }
                "sample"
            }
            Kind::Alloc(_) => "alloc",
            Kind::Free(_) => "free",
        };
        let instant = TrackEvent { r#type: INSTANT, ..TrackEvent::default() };
        self.point(place, row, event.start_ns, instant, Some(label(category)))
    }

    fn loss(
        &mut self,
        node: &NodeRecording,
        process: Option<&Process>,
        loss: &Loss,
    ) -> io::Result<()> {
        let daemon = Process { name: "systrace-daemon".into(), ..Process::default() };
        let annotations = vec![
            ("count", AnnotationValue::Int(loss.count.cast_signed())),
            ("cause", AnnotationValue::String(json_name(loss.cause()).into())),
            ("collector", AnnotationValue::String(loss.collector.clone())),
        ];
        let label =
            Label { name: "events lost", category: "loss", annotations, stacks: Vec::new() };
        let span = loss.start_ns..loss.end_ns.max(loss.start_ns);
        let place = Place { node, process: process.unwrap_or(&daemon), step: None };
        self.slice(place, Row::Shared("Lost events"), span, label, None)
    }
}

/// Perfetto draws an arrow from each slice to the next that has the same.
fn flow_id(Place { node, process, .. }: Place<'_>, event: &Event) -> Option<u64> {
    let correlation = event.number(arg::CORRELATION)?;
    // Each run of a profiler may count anew.
    let is_its = |it: &Imported| it.process == process.id && it.times.contains(&event.start_ns);
    let import = event.arg(arg::IMPORTED).and_then(|_| node.imports.iter().position(is_its));
    Some(FixedState::default().hash_one((process_key(node, process), import, correlation)))
}

fn stacks(event: &Event) -> Vec<(&str, &Stack)> {
    let others = event.args.iter().filter_map(|(name, value)| match value {
        Value::Stack(stack) => Some((&**name, stack)),
        _ => None,
    });
    event.stack.iter().map(|stack| ("stack", stack)).chain(others).collect()
}

fn annotations(event: &Event, step: Option<u64>) -> Vec<(&str, AnnotationValue)> {
    let integer = |number: u64| AnnotationValue::Int(number.cast_signed());
    let mut all = Vec::new();
    all.extend(step.map(|step| ("step", integer(step))));
    all.extend(event.estimated.then_some(("estimated", AnnotationValue::Bool(true))));
    match event.kind {
        Kind::Span { end, .. } if end != End::Returned => {
            all.push(("end", AnnotationValue::String(json_name(end).into())))
        }
        Kind::Instant { size } => all.extend(size.map(|size| ("size", integer(size)))),
        Kind::Alloc(memory) | Kind::Free(memory) => {
            all.extend(
                memory.address.map(|address| ("address", AnnotationValue::Pointer(address))),
            );
            all.extend(memory.size.map(|size| ("size", integer(size))));
            all.extend(memory.device.map(|device| ("device", integer(device.into()))));
            all.push(("space", AnnotationValue::String(memory.space().name().into())));
        }
        _ => {}
    }
    all.extend(event.args.iter().filter_map(|(key, value)| {
        let value = match value {
            Value::Integer(integer) => AnnotationValue::Int(*integer),
            Value::Real(real) => AnnotationValue::Double(*real),
            Value::Text(text) => AnnotationValue::String(text.to_string()),
            Value::Flag(flag) => AnnotationValue::Bool(*flag),
            Value::Stack(_) => return None,
        };
        Some((&**key, value))
    }));
    all
}
