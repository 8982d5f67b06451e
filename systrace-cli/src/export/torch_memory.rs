//! `--format torch-memory`: a snapshot for PyTorch's memory viewer.
//!
//! Each block is written as a segment of its own, since the viewer's main view draws blocks and a
//! runtime's probes see only segments. Each pool of each process is one of the viewer's devices.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    io::{self, Write},
};

use anyhow::{Result, ensure};
use systrace_analysis::heap::{Block, Grouping, Heap, Pool};
use systrace_recording::{Event, Kind, Recording, Space, Stack};

use super::pickle::Pickler;
use crate::{
    feed::{Place, ProcessKey, Sink, feed, process_key},
    filter::Filter,
    heaps::{Heaps, NO_ALLOCATIONS},
    labels,
};

/// For each pool. The viewer runs in a browser, and draws 15,000 unless told otherwise.
const MAX_ENTRIES: usize = 100_000;
const MAX_DEVICE_NUMBER: u32 = 64;
const SMALL_SEGMENT_BYTES: u64 = 2 << 20;

#[derive(Default)]
struct Trace {
    /// With their Unix times.
    entries: VecDeque<(u64, Entry)>,
    is_cut: bool,
}

enum Entry {
    Alloc(Block),
    Free(Block),
    Failure { size: u64, stack: Option<Stack> },
}

pub struct Snapshot<'a> {
    heaps: Heaps<'a>,
    traces: BTreeMap<(ProcessKey, Pool), Trace>,
    /// By the viewer's device number.
    devices: BTreeMap<u32, (ProcessKey, Pool)>,
}

impl Sink for Snapshot<'_> {
    fn takes_other_steps(&self) -> bool {
        true
    }

    fn other_step(&mut self, place: Place<'_>, event: &Event) {
        self.heaps.add_unwanted(place, event);
    }

    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()> {
        let mut add = |pool, entry| {
            let trace =
                self.traces.entry((process_key(place.job, place.process), pool)).or_default();
            trace.entries.push_back((place.job.unix_ns(event.start_ns), entry));
            let is_full = trace.entries.len() > MAX_ENTRIES;
            trace.is_cut |= trace.entries.pop_front_if(|_| is_full).is_some();
        };
        if let (Kind::Instant { size: Some(size) }, Some(pool)) = (&event.kind, Pool::of(event)) {
            self.heaps.of(place.job, place.process);
            add(pool, Entry::Failure { size: *size, stack: event.stack.clone() });
        } else if let Some((heap, change)) = self.heaps.add(place, event) {
            change
                .removed
                .into_iter()
                .for_each(|block| add(heap.usage_of(block).pool, Entry::Free(block)));
            change
                .added
                .into_iter()
                .for_each(|block| add(heap.usage_of(block).pool, Entry::Alloc(block)));
        }
        Ok(())
    }
}

impl<'a> Snapshot<'a> {
    pub fn of(recording: &mut Recording, filter: &'a Filter) -> Result<Self> {
        let (traces, devices) = Default::default();
        let mut snapshot = Self { heaps: Heaps::new(filter, Grouping::Stacks), traces, devices };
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
        let names: HashMap<_, _> = snapshot
            .heaps
            .all(&recording.jobs)
            .map(|(job, process, _)| (process_key(job, process), labels::process(process)))
            .collect();
        for (number, key @ (process, pool)) in &snapshot.devices {
            let cut = if snapshot.traces[key].is_cut {
                format!(", for its last {MAX_ENTRIES} events")
            } else {
                String::new()
            };
            let owner = names.get(process).map_or("a process", String::as_str);
            crate::say(
                "note",
                &format!("the viewer's device {number} is the {pool} of {owner}{cut}"),
            );
        }
        Ok(snapshot)
    }

    pub fn write(&self, output: impl Write) -> io::Result<u64> {
        let mut memos = Memos::default();
        Pickler::dump(output, |pickler| {
            pickler.dictionary(|pickler| {
                pickler.text("segments")?;
                pickler.list(self.segments(), |pickler, (device, process, block)| {
                    Writer {
                        pickler,
                        memos: &mut memos,
                        process,
                        heap: &self.heaps.by_process[&process],
                    }
                    .segment(device, block)
                })?;
                pickler.text("device_traces")?;
                let last = self.devices.keys().next_back().copied().unwrap_or(0);
                pickler.list(0..=last, |pickler, device| {
                    let key = self.devices.get(&device);
                    let entries = key.into_iter().flat_map(|key| {
                        self.traces[key].entries.iter().map(|entry| (key.0, entry))
                    });
                    pickler.list(entries, |pickler, (process, (time_ns, entry))| {
                        Writer {
                            pickler,
                            memos: &mut memos,
                            process,
                            heap: &self.heaps.by_process[&process],
                        }
                        .entry(*time_ns, entry)
                    })
                })
            })
        })?;
        Ok(self.traces.len() as u64)
    }

    fn segments(&self) -> impl Iterator<Item = (u32, ProcessKey, Block)> {
        self.devices.iter().flat_map(|(&device, &(process, pool))| {
            let heap = &self.heaps.by_process[&process];
            let mut blocks: Vec<_> =
                heap.blocks().filter(|&block| heap.usage_of(block).pool == pool).collect();
            blocks.sort_by_key(|block| block.address);
            blocks.into_iter().map(move |block| (device, process, block))
        })
    }
}

#[derive(Default)]
struct Memos {
    words: HashMap<&'static str, Option<u32>>,
    /// By process and site.
    stacks: HashMap<(ProcessKey, usize), Option<u32>>,
}

struct Writer<'a, W> {
    pickler: &'a mut Pickler<W>,
    memos: &'a mut Memos,
    process: ProcessKey,
    heap: &'a Heap,
}

/// The value of a key in one of the snapshot's dictionaries.
#[derive(Clone, Copy)]
enum Field<'a> {
    Number(u64),
    Word(&'static str),
    FramesOf(Block),
    Frames(&'a Option<Stack>),
    Only(Block),
    DefaultPool,
}

impl<W: Write> Writer<'_, W> {
    fn segment(&mut self, device: u32, block: Block) -> io::Result<()> {
        let size = Field::Number(block.size);
        self.record(&[
            ("device", Field::Number(device.into())),
            ("address", Field::Number(block.address)),
            ("total_size", size),
            ("allocated_size", size),
            ("active_size", size),
            ("requested_size", size),
            ("stream", Field::Number(0)),
            (
                "segment_type",
                Field::Word(if block.size > SMALL_SEGMENT_BYTES { "large" } else { "small" }),
            ),
            ("segment_pool_id", Field::DefaultPool),
            ("frames", Field::FramesOf(block)),
            ("blocks", Field::Only(block)),
        ])
    }

    fn entry(&mut self, time_ns: u64, entry: &Entry) -> io::Result<()> {
        let common = [("stream", Field::Number(0)), ("time_us", Field::Number(time_ns / 1000))];
        let (actions, block): (&[_], _) = match entry {
            Entry::Alloc(block) => (&["segment_alloc", "alloc"], *block),
            Entry::Free(block) => (&["free_requested", "free_completed", "segment_free"], *block),
            Entry::Failure { size, stack } => {
                let failure = [
                    ("action", Field::Word("oom")),
                    ("size", Field::Number(*size)),
                    ("device_free", Field::Number(0)),
                    ("user_metadata", Field::Word("how much was free on the device is not known")),
                    ("frames", Field::Frames(stack)),
                ];
                return self.record(&[&failure[..], &common].concat());
            }
        };
        actions.iter().try_for_each(|action| {
            let change = [
                ("action", Field::Word(action)),
                ("addr", Field::Number(block.address)),
                ("size", Field::Number(block.size)),
                ("frames", Field::FramesOf(block)),
            ];
            self.record(&[&change[..], &common].concat())
        })
    }

    fn record(&mut self, fields: &[(&'static str, Field<'_>)]) -> io::Result<()> {
        let Self { pickler, memos, process, heap } = self;
        pickler.dictionary(|pickler| {
            let mut writer = Writer { pickler, memos, process: *process, heap };
            fields.iter().try_for_each(|&(key, field)| {
                writer.field(Field::Word(key)).and_then(|()| writer.field(field))
            })
        })
    }

    fn field(&mut self, field: Field<'_>) -> io::Result<()> {
        let Self { pickler, memos, process, heap } = self;
        match field {
            Field::Number(number) => pickler.number(number),
            Field::Word(word) => {
                pickler.once(memos.words.entry(word).or_default(), |pickler| pickler.text(word))
            }
            Field::Frames(stack) => frames(pickler, stack),
            Field::FramesOf(block) => {
                let memo = memos.stacks.entry((*process, block.site)).or_default();
                pickler.once(memo, |pickler| frames(pickler, &heap.sites[block.site].stack))
            }
            Field::DefaultPool => {
                pickler.number(0).and_then(|()| pickler.number(0)).and_then(|()| pickler.pair())
            }
            Field::Only(block) => pickler.list([block], |pickler, block| {
                Writer { pickler, memos, process: *process, heap }.record(&[
                    ("address", Field::Number(block.address)),
                    ("size", Field::Number(block.size)),
                    ("requested_size", Field::Number(block.size)),
                    ("state", Field::Word("active_allocated")),
                    ("frames", Field::FramesOf(block)),
                ])
            }),
        }
    }
}

/// `??` is what PyTorch has for a frame without a source.
fn frames<W: Write>(pickler: &mut Pickler<W>, stack: &Option<Stack>) -> io::Result<()> {
    pickler.list(stack.as_deref().unwrap_or_default(), |pickler, frame| {
        pickler.dictionary(|pickler| {
            let texts = [
                "filename",
                frame.file.as_deref().unwrap_or("??"),
                "name",
                frame.function.as_deref().unwrap_or("??"),
                "line",
            ];
            texts.into_iter().try_for_each(|text| pickler.text(text))?;
            pickler.number(frame.line.unwrap_or(0).into())
        })
    })
}
