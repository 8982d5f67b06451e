//! The JSON of rocprofv3. Its records give numbers for names and devices, which tables explain.

use std::{borrow::Cow, collections::BTreeMap};

use anyhow::{Result, ensure};
use foldhash::HashMap;
use serde::Deserialize;

use super::{
    TraceInfo,
    json::Json,
    number::{Integer, MaybeInteger},
    spool::{Item, ItemKind, Spool, UNKNOWN},
};

pub const KEY: &str = "rocprofiler-sdk-tool";
pub const TOOL: &str = "rocprofv3";
const DEVICE_TO_HOST: u64 = 3;
const MAX_AGENTS: usize = 1 << 16;

#[derive(Clone, Copy, Deserialize)]
struct Handle {
    handle: Integer,
}

#[derive(Clone, Copy, Deserialize)]
struct Correlation {
    internal: Integer,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    pid: MaybeInteger,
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
    logical_node_type_id: MaybeInteger,
    #[serde(default)]
    gpu_index: MaybeInteger,
}

#[derive(Deserialize)]
struct Symbol<'a> {
    kernel_id: Integer,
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
    start_timestamp: Option<Integer>,
    end_timestamp: Option<Integer>,
    dispatch_info: DispatchInfo,
}

#[derive(Deserialize)]
struct DispatchInfo {
    agent_id: Handle,
    queue_id: Handle,
    kernel_id: Integer,
}

/// A call or a copy.
#[derive(Deserialize)]
struct Operation {
    kind: Integer,
    operation: Integer,
    correlation_id: Correlation,
    start_timestamp: Integer,
    end_timestamp: Integer,
    #[serde(default)]
    thread_id: MaybeInteger,
    dst_agent_id: Option<Handle>,
    src_agent_id: Option<Handle>,
    #[serde(default)]
    bytes: MaybeInteger,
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
enum NameKey {
    Kernel(Integer),
    Counter(Integer),
    Operation(Integer, Integer),
}

struct Trace<'a> {
    spool: &'a mut Spool,
    info: TraceInfo,
    names: HashMap<NameKey, u32>,
    devices: HashMap<u64, u64>,
}

pub fn read(json: &mut Json, spool: &mut Spool) -> Result<TraceInfo> {
    let info = TraceInfo { tool: TOOL, ..TraceInfo::default() };
    let mut trace = Trace { spool, info, names: HashMap::default(), devices: HashMap::default() };
    let mut processes = 0;
    json.each_element(|json| {
        processes += 1;
        ensure!(processes == 1, "it holds several processes. Have rocprofv3 write a file for each, with %pid% in its name");
        json.each_member(|json, key| trace.read_member(json, key))
    })?;
    trace.spool.devices = Some(trace.devices);
    Ok(trace.info)
}

impl Trace<'_> {
    fn read_member(&mut self, json: &mut Json, key: &str) -> Result<()> {
        match key {
            "metadata" => json.value().map(|Metadata { pid, node }| {
                self.info.pid = pid.small();
                self.info.host = node.and_then(|node| node.hostname);
            }),
            "agents" => json.each_element(|json| {
                let Agent { id, gpu_index, logical_node_type_id } = json.value()?;
                let number = gpu_index.0.or(logical_node_type_id.0);
                let number = number.filter(|_| self.devices.len() < MAX_AGENTS);
                self.devices.extend(number.map(|number| (id.handle.0, number)));
                Ok(())
            }),
            "counters" => json.each_element(|json| {
                json.value()
                    .map(|Counter { id, name }| self.define(NameKey::Counter(id.handle), &name))
            }),
            "kernel_symbols" => json.each_element(|json| {
                let Symbol { kernel_id, formatted_kernel_name, kernel_name } = json.value()?;
                let name = Some(formatted_kernel_name).filter(|name| !name.is_empty());
                self.define(NameKey::Kernel(kernel_id), &name.unwrap_or(kernel_name));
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
                "memory_copy" => json.each_element(|json| self.add(ItemKind::Copy, &json.value()?)),
                "hip_api" => json.each_element(|json| self.add(ItemKind::Launch, &json.value()?)),
                "counter_collection" => json.each_element(|json| self.count(&json.value()?)),
                _ => json.skip(),
            }),
            _ => json.skip(),
        }
    }

    fn read_operations(&mut self, json: &mut Json) -> Result<()> {
        let mut kinds = (0..).map(Integer);
        json.each_element(|json| {
            let (kind, Operations { operations }) =
                (kinds.next().unwrap_or_default(), json.value()?);
            for (operation, name) in (0..).map(Integer).zip(operations) {
                self.define(NameKey::Operation(kind, operation), &name);
            }
            Ok(())
        })
    }

    fn name(&mut self, named: NameKey) -> u32 {
        let number = self.names.get(&named).copied().unwrap_or_else(|| self.spool.reserve_name());
        self.names.extend((number != 0).then_some((named, number)));
        number
    }

    fn define(&mut self, named: NameKey, text: &str) {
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
            ..Item::new(ItemKind::Kernel, self.name(NameKey::Kernel(kernel_id)), times)
        }
    }

    fn add(&mut self, kind: ItemKind, record: &Operation) -> Result<()> {
        let name = self.name(NameKey::Operation(record.kind, record.operation));
        let is_download = record.operation.0 == DEVICE_TO_HOST;
        let agent = if is_download { record.src_agent_id } else { record.dst_agent_id };
        let place =
            if kind == ItemKind::Copy { agent.map(|it| it.handle.0) } else { record.thread_id.0 };
        self.spool.push(Item {
            correlation: record.correlation_id.internal.0,
            place: place.unwrap_or(UNKNOWN),
            bytes: record.bytes.0.unwrap_or(UNKNOWN),
            ..Item::new(kind, name, record.start_timestamp.0..record.end_timestamp.0)
        })
    }

    /// A counter has a value for each unit of the device that counts it.
    fn count(&mut self, collection: &Collection) -> Result<()> {
        let kernel = self.kernel(&collection.dispatch_data);
        let mut sums: BTreeMap<u32, f64> = BTreeMap::new();
        for count in &collection.records {
            *sums.entry(self.name(NameKey::Counter(count.counter_id.handle))).or_default() +=
                count.value;
        }
        self.spool.push_counted(kernel, sums)
    }
}
