//! `--format torch-memory`: a snapshot for PyTorch's memory viewer.
//!
//! Each block is written as a segment of its own, since the viewer's main view draws blocks and a
//! runtime's probes see only segments. Each pool of each process is one of the viewer's devices.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    io::{self, Write},
};

use anyhow::{Result, ensure};
use itertools::Itertools as _;
use systrace_analysis::{
    heap::{Block, Grouping, Heap, Heaps, Pool},
    labels,
    sink::{Place, ProcessKey, Sink, process_key},
};
use systrace_recording::{Event, Frame, Kind, Recording, Space, Stack};

use super::{
    heap_profile::NO_ALLOCATIONS,
    pickle::{
        self,
        Value::{self, Dict, Number, Text},
        list,
    },
};
use crate::{feed::feed, filter::Filter};

/// The limit for each pool. The viewer runs in a browser, and draws 15,000 by default.
const MAX_ENTRIES: usize = 100_000;
const MAX_DEVICE_NUMBER: u32 = 64;
const SMALL_SEGMENT_BYTES: u64 = 2 << 20;

#[derive(Default)]
struct Trace {
    /// The entries with their Unix times.
    entries: VecDeque<(u64, Entry)>,
    is_cut: bool,
}

enum Entry {
    Alloc(Block),
    Free(Block),
    Failure { size: u64, stack: Option<Stack> },
}

pub struct Snapshot {
    heaps: Heaps,
    traces: BTreeMap<(ProcessKey, Pool), Trace>,
    /// By the viewer's device number.
    devices: BTreeMap<u32, (ProcessKey, Pool)>,
}

impl Sink for Snapshot {
    fn heaps(&mut self) -> Option<&mut Heaps> {
        Some(&mut self.heaps)
    }

    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()> {
        let mut add = |pool, entry| {
            let trace =
                self.traces.entry((process_key(place.node, place.process), pool)).or_default();
            trace.entries.push_back((place.node.unix_ns(event.start_ns), entry));
            let is_full = trace.entries.len() > MAX_ENTRIES;
            trace.is_cut |= trace.entries.pop_front_if(|_| is_full).is_some();
        };
        if let (Kind::Instant { size: Some(size) }, Some(pool)) = (&event.kind, Pool::of(event)) {
            self.heaps.of(place.node, place.process);
            add(pool, Entry::Failure { size: *size, stack: event.stack.clone() });
        } else if let Some((heap, change)) = self.heaps.add(place, event) {
            let pool = |block| heap.usage_of(block).pool;
            change.removed.into_iter().for_each(|it| add(pool(it), Entry::Free(it)));
            change.added.into_iter().for_each(|it| add(pool(it), Entry::Alloc(it)));
        }
        Ok(())
    }
}

impl Snapshot {
    pub fn of(recording: &Recording, filter: &Filter) -> Result<Self> {
        let (traces, devices) = Default::default();
        let mut snapshot =
            Self { heaps: Heaps::new(filter.steps.clone(), Grouping::Stacks), traces, devices };
        feed(recording, filter, &mut snapshot)?;
        // A pool that is idle in the wanted steps still has its blocks.
        for (&process, heap) in &snapshot.heaps.by_process {
            for usage in &heap.pools {
                snapshot.traces.entry((process, usage.pool)).or_default();
            }
        }
        ensure!(!snapshot.traces.is_empty(), NO_ALLOCATIONS);

        // Device tensors get their devices' own numbers if they can, as in PyTorch's snapshots.
        let mut pools: Vec<_> = snapshot.traces.keys().copied().collect();
        pools.sort_by_key(|(_, pool)| {
            (pool.space != Space::Device, !pool.is_tensors, pool.device.is_none())
        });
        for (process, pool) in pools {
            let own = pool.device.filter(|&device| device < MAX_DEVICE_NUMBER);
            let number =
                own.into_iter().chain(0..).find(|number| !snapshot.devices.contains_key(number));
            snapshot.devices.extend(number.map(|number| (number, (process, pool))));
        }
        let all = snapshot.heaps.all(&recording.nodes);
        let names: HashMap<_, _> =
            all.map(|(node, it, _)| (process_key(node, it), labels::process(it))).collect();
        for (number, key @ (process, pool)) in &snapshot.devices {
            let cut = if snapshot.traces[key].is_cut {
                format!(", for its last {MAX_ENTRIES} events")
            } else {
                String::new()
            };
            let owner = names.get(process).map_or("a process", String::as_str);
            let note = format!("the viewer's device {number} is the {pool} of {owner}{cut}");
            crate::say("note", &note);
        }
        Ok(snapshot)
    }

    pub fn write(&self, output: impl Write) -> io::Result<()> {
        let segments = self.devices.iter().flat_map(|(&device, &(process, pool))| {
            let heap = &self.heaps.by_process[&process];
            let blocks = heap.blocks().filter(|&block| heap.usage_of(block).pool == pool);
            blocks.sorted_by_key(|it| it.address).map(move |block| segment(heap, device, block))
        });
        let trace = |device| {
            list(self.devices.get(&device).into_iter().flat_map(|key| {
                let (heap, entries) = (&self.heaps.by_process[&key.0], &self.traces[key].entries);
                entries.iter().flat_map(|(time_ns, entry)| actions(heap, *time_ns, entry))
            }))
        };
        let traces = (0..=self.devices.keys().next_back().copied().unwrap_or(0)).map(trace);
        let snapshot = vec![("segments", list(segments)), ("device_traces", list(traces))];
        pickle::dump(output, Dict(snapshot))
    }
}

fn segment(heap: &Heap, device: u32, Block { address, size, site }: Block) -> Value<'_> {
    let block = Dict(vec![
        ("address", Number(address)),
        ("size", Number(size)),
        ("requested_size", Number(size)),
        ("state", Text("active_allocated")),
        ("frames", frames(&heap.sites[site].stack)),
    ]);
    Dict(vec![
        ("device", Number(device.into())),
        ("address", Number(address)),
        ("total_size", Number(size)),
        ("allocated_size", Number(size)),
        ("active_size", Number(size)),
        ("requested_size", Number(size)),
        ("stream", Number(0)),
        ("segment_type", Text(if size > SMALL_SEGMENT_BYTES { "large" } else { "small" })),
        ("segment_pool_id", Value::Pair(0, 0)),
        ("frames", frames(&heap.sites[site].stack)),
        ("blocks", list([block])),
    ])
}

fn actions<'a>(heap: &'a Heap, time_ns: u64, entry: &'a Entry) -> impl Iterator<Item = Value<'a>> {
    let names: &[_] = match entry {
        Entry::Alloc(_) => &["segment_alloc", "alloc"],
        Entry::Free(_) => &["free_requested", "free_completed", "segment_free"],
        Entry::Failure { .. } => &["oom"],
    };
    names.iter().map(move |name| {
        let mut fields = match entry {
            Entry::Alloc(block) | Entry::Free(block) => vec![
                ("addr", Number(block.address)),
                ("size", Number(block.size)),
                ("frames", frames(&heap.sites[block.site].stack)),
            ],
            Entry::Failure { size, stack } => vec![
                ("size", Number(*size)),
                ("device_free", Number(0)),
                ("user_metadata", Text("how much was free on the device is not known")),
                ("frames", frames(stack)),
            ],
        };
        let time_us = Number(time_ns / 1000);
        fields.extend([("action", Text(name)), ("stream", Number(0)), ("time_us", time_us)]);
        Dict(fields)
    })
}

fn frames(stack: &Option<Stack>) -> Value<'_> {
    let stack = stack.as_deref().unwrap_or_default();
    Value::Shared(stack.as_ptr().addr(), list(stack.iter().map(frame)).into())
}

/// `??` is what PyTorch has for a frame without a source.
fn frame(frame: &Frame) -> Value<'_> {
    let [file, name] = [&frame.file, &frame.function].map(|it| Text(it.as_deref().unwrap_or("??")));
    Dict(vec![("filename", file), ("name", name), ("line", Number(frame.line.unwrap_or(0).into()))])
}
