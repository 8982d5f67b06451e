//! `--format jsonl`.

use std::{
    io::{self, Write},
    sync::Arc,
};

use serde::{Serialize, Serializer, ser::SerializeMap as _};
use systrace_analysis::sink::{Place, Sink};
use systrace_recording::{
    End, Event, Frame, Kind, Memory, NodeRecording, Role, Space, Value,
    proto::{Loss, Process},
};

use crate::json_name;

pub struct Jsonl<W>(pub W);

#[derive(Default, Serialize)]
struct Line<'a> {
    kind: &'static str,
    role: Option<Role>,
    name: &'a str,
    host: &'a str,
    rank: Option<u32>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    rank_guessed: bool,
    pid: Option<u32>,
    tid: Option<u32>,
    step: Option<u64>,
    start_ns: u64,
    end_ns: Option<u64>,
    estimated: bool,
    #[serde(flatten)]
    details: Option<Details<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stack: Option<&'a [Frame]>,
    args: Args<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Details<'a> {
    Counter { value: f64, unit: &'a str },
    Memory { address: Option<u64>, size: Option<u64>, space: Space, device: Option<u32> },
    Failure { size: u64 },
}

#[derive(Default)]
struct Args<'a> {
    end: Option<End>,
    others: &'a [(Arc<str>, Value)],
}

impl Serialize for Args<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        self.end.iter().try_for_each(|end| map.serialize_entry("end", end))?;
        self.others.iter().try_for_each(|(key, value)| map.serialize_entry(key, value))?;
        map.end()
    }
}

impl<'a> Line<'a> {
    fn about(node: &'a NodeRecording, process: Option<&Process>) -> Self {
        let rank = process.and_then(|process| process.rank.as_ref());
        Self {
            host: &node.host,
            rank: rank.map(|rank| rank.number),
            rank_guessed: rank.is_some_and(|rank| rank.guessed),
            pid: process.map(|process| process.pid).filter(|&pid| pid != 0),
            ..Self::default()
        }
    }
}

impl<W: Write> Jsonl<W> {
    fn write(&mut self, line: &Line<'_>) -> io::Result<()> {
        serde_json::to_writer(&mut self.0, line)?;
        self.0.write_all(b"\n")
    }
}

impl<W: Write> Sink for Jsonl<W> {
    const NUMBERS_COLLECTIVES: bool = true;
    const SPLITS_SAMPLES: bool = true;

    fn event(&mut self, Place { node, process, step }: Place<'_>, event: &Event) -> io::Result<()> {
        let of_memory = |memory: &Memory| {
            let Memory { address, size, device, .. } = *memory;
            Some(Details::Memory { address, size, space: memory.space(), device })
        };
        let (kind, details, end) = match &event.kind {
            Kind::Span { end, .. } => ("span", None, Some(*end)),
            Kind::Instant { size } => ("instant", size.map(|size| Details::Failure { size }), None),
            Kind::Counter { value, unit } => {
                ("counter", Some(Details::Counter { value: *value, unit }), None)
            }
            Kind::Sample => ("sample", None, None),
            Kind::Alloc(memory) => ("alloc", of_memory(memory), None),
            Kind::Free(memory) => ("free", of_memory(memory), None),
        };
        self.write(&Line {
            kind,
            role: event.role(),
            name: &event.name,
            tid: Some(event.tid).filter(|&tid| tid != 0),
            step,
            start_ns: node.unix_ns(event.start_ns),
            end_ns: event.end_ns().map(|end_ns| node.unix_ns(end_ns)),
            estimated: event.estimated,
            details,
            stack: event.stack.as_deref(),
            args: Args { end, others: &event.args },
            ..Line::about(node, Some(process))
        })
    }

    fn loss(
        &mut self,
        node: &NodeRecording,
        process: Option<&Process>,
        loss: &Loss,
    ) -> io::Result<()> {
        let others = [
            ("count".into(), Value::Integer(loss.count.cast_signed())),
            ("cause".into(), Value::Text(json_name(loss.cause()).into())),
        ];
        self.write(&Line {
            kind: "loss",
            name: if loss.collector.is_empty() { "all" } else { &loss.collector },
            start_ns: node.unix_ns(loss.start_ns),
            end_ns: Some(node.unix_ns(loss.end_ns)),
            args: Args { end: None, others: &others },
            ..Line::about(node, process)
        })
    }
}
