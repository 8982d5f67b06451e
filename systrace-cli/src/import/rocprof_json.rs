//! The JSON of rocprofv3. Its records give numbers for names and devices, which tables explain.

use std::{borrow::Cow, collections::BTreeMap};

use anyhow::{Result, ensure};
use foldhash::HashMap;
use serde::Deserialize;

use super::{
    About,
    json::Json,
    number::{Lenient, Whole},
    spool::{Item, Sort, Spool, UNKNOWN},
};

pub const KEY: &str = "rocprofiler-sdk-tool";
pub const TOOL: &str = "rocprofv3";
const DEVICE_TO_HOST: u64 = 3;
const MAX_AGENTS: usize = 1 << 16;

#[derive(Clone, Copy, Deserialize)]
struct Handle {
    handle: Whole,
}

#[derive(Clone, Copy, Deserialize)]
struct Correlation {
    internal: Whole,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    pid: Lenient,
    node: Option<Node>,
}

#[derive(Deserialize)]
struct Node {
    hostname: Option<String>,
}

#[derive(Deserialize)]
struct Agent {
    id: Handle,
    #[serde(default)]
    logical_node_type_id: Lenient,
    #[serde(default)]
    gpu_index: Lenient,
}

#[derive(Deserialize)]
struct Symbol<'a> {
    kernel_id: Whole,
    #[serde(borrow, default)]
    formatted_kernel_name: Cow<'a, str>,
    #[serde(borrow, default)]
    kernel_name: Cow<'a, str>,
}

#[derive(Deserialize)]
struct Counter {
    id: Handle,
    name: String,
}

#[derive(Deserialize)]
struct Operations {
    operations: Vec<String>,
}

#[derive(Deserialize)]
struct Dispatch {
    correlation_id: Correlation,
    start_timestamp: Option<Whole>,
    end_timestamp: Option<Whole>,
    dispatch_info: DispatchInfo,
}

#[derive(Deserialize)]
struct DispatchInfo {
    agent_id: Handle,
    queue_id: Handle,
    kernel_id: Whole,
}

/// A call or a copy.
#[derive(Deserialize)]
struct Operation {
    kind: Whole,
    operation: Whole,
    correlation_id: Correlation,
    start_timestamp: Whole,
    end_timestamp: Whole,
    #[serde(default)]
    thread_id: Lenient,
    dst_agent_id: Option<Handle>,
    src_agent_id: Option<Handle>,
    #[serde(default)]
    bytes: Lenient,
}

#[derive(Deserialize)]
struct Collection {
    dispatch_data: Dispatch,
    records: Vec<Count>,
}

#[derive(Deserialize)]
struct Count {
    counter_id: Handle,
    value: f64,
}

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Named {
    Kernel(Whole),
    Counter(Whole),
    Operation(Whole, Whole),
}

struct Trace<'a> {
    spool: &'a mut Spool,
    about: About,
    names: HashMap<Named, u32>,
    devices: HashMap<u64, u64>,
}

pub fn read(json: &mut Json, spool: &mut Spool) -> Result<About> {
    let about = About { tool: TOOL, ..About::default() };
    let mut trace = Trace { spool, about, names: HashMap::default(), devices: HashMap::default() };
    let mut processes = 0;
    json.each_element(|json| {
        processes += 1;
        ensure!(processes == 1, "it holds several processes. Have rocprofv3 write a file for each, with %pid% in its name");
        json.each_member(|json, key| trace.read_member(json, key))
    })?;
    trace.spool.contents().devices = Some(trace.devices);
    Ok(trace.about)
}

impl Trace<'_> {
    fn read_member(&mut self, json: &mut Json, key: &str) -> Result<()> {
        match key {
            "metadata" => json.value().map(|Metadata { pid, node }| {
                self.about.pid = pid.0.and_then(|pid| pid.try_into().ok());
                self.about.host = node.and_then(|node| node.hostname);
            }),
            "agents" => json.each_element(|json| {
                let Agent { id, gpu_index, logical_node_type_id } = json.value()?;
                let number = gpu_index
                    .0
                    .or(logical_node_type_id.0)
                    .filter(|_| self.devices.len() < MAX_AGENTS);
                self.devices.extend(number.map(|number| (id.handle.0, number)));
                Ok(())
            }),
            "counters" => json.each_element(|json| {
                json.value()
                    .map(|Counter { id, name }| self.define(Named::Counter(id.handle), &name))
            }),
            "kernel_symbols" => json.each_element(|json| {
                let Symbol { kernel_id, formatted_kernel_name: plain, kernel_name } =
                    json.value()?;
                self.define(
                    Named::Kernel(kernel_id),
                    if plain.is_empty() { &kernel_name } else { &plain },
                );
                Ok(())
            }),
            "strings" => json.each_member(|json, key| match key {
                "buffer_records" => self.read_operations(json),
                _ => json.skip(),
            }),
            "buffer_records" | "callback_records" => json.each_member(|json, key| match key {
                "kernel_dispatch" => json.each_element(|json| {
                    let kernel = self.kernel(&json.value()?);
                    ensure!(
                        kernel.start_ns != UNKNOWN,
                        "a dispatch lacks its timestamps. Give the file as rocprofv3 wrote it"
                    );
                    self.spool.push(kernel)
                }),
                "memory_copy" => json.each_element(|json| self.add(Sort::Copy, &json.value()?)),
                "hip_api" => json.each_element(|json| self.add(Sort::Launch, &json.value()?)),
                "counter_collection" => json.each_element(|json| self.count(&json.value()?)),
                _ => json.skip(),
            }),
            _ => json.skip(),
        }
    }

    fn read_operations(&mut self, json: &mut Json) -> Result<()> {
        let mut kinds = (0..).map(Whole);
        json.each_element(|json| {
            let (kind, Operations { operations }) =
                (kinds.next().unwrap_or_default(), json.value()?);
            for (operation, name) in (0..).map(Whole).zip(operations) {
                self.define(Named::Operation(kind, operation), &name);
            }
            Ok(())
        })
    }

    fn name(&mut self, named: Named) -> u32 {
        let number = self.names.get(&named).copied().unwrap_or_else(|| self.spool.reserve_name());
        self.names.extend((number != 0).then_some((named, number)));
        number
    }

    fn define(&mut self, named: Named, text: &str) {
        let number = self.name(named);
        self.spool.rename(number, text);
    }

    fn kernel(&mut self, dispatch: &Dispatch) -> Item {
        let DispatchInfo { agent_id, queue_id, kernel_id } = dispatch.dispatch_info;
        let times =
            dispatch.start_timestamp.zip(dispatch.end_timestamp).filter(|(start, _)| start.0 > 0);
        let times = times.map_or(UNKNOWN..UNKNOWN, |(start, end)| start.0..end.0);
        Item {
            correlation: dispatch.correlation_id.internal.0,
            place: agent_id.handle.0,
            stream: queue_id.handle.0,
            ..Item::new(Sort::Kernel, self.name(Named::Kernel(kernel_id)), times)
        }
    }

    fn add(&mut self, sort: Sort, record: &Operation) -> Result<()> {
        let name = self.name(Named::Operation(record.kind, record.operation));
        let agent = if record.operation.0 == DEVICE_TO_HOST {
            record.src_agent_id
        } else {
            record.dst_agent_id
        };
        let place =
            if sort == Sort::Copy { agent.map(|it| it.handle.0) } else { record.thread_id.0 };
        self.spool.push(Item {
            correlation: record.correlation_id.internal.0,
            place: place.unwrap_or(UNKNOWN),
            bytes: record.bytes.0.unwrap_or(UNKNOWN),
            ..Item::new(sort, name, record.start_timestamp.0..record.end_timestamp.0)
        })
    }

    /// A counter has a value for each unit of the device that counts it.
    fn count(&mut self, collection: &Collection) -> Result<()> {
        let kernel = self.kernel(&collection.dispatch_data);
        let mut sums: BTreeMap<u32, f64> = BTreeMap::new();
        for count in &collection.records {
            *sums.entry(self.name(Named::Counter(count.counter_id.handle))).or_default() +=
                count.value;
        }
        self.spool.push_counted(kernel, sums)
    }
}
