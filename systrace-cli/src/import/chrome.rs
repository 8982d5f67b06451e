//! Traces in Chrome's format: Kineto's, which torch.profiler writes, and msprof's.

use std::borrow::Cow;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;

use super::{
    EDITED_REMEDY, NOT_A_TRACE, TraceInfo,
    json::Json,
    number::{Integer, MaybeInteger, Micros},
    spool::{Item, ItemKind, Spool, UNKNOWN},
};

const KINETO: &str = "kineto";
pub const MSPROF: &str = "msprof";
/// This is in 2001. An earlier time is not Unix time, and counts from some base.
const EARLIEST_UNIX_NS: u64 = 1_000_000_000_000_000_000;
/// These tasks only make a stream wait or signal.
const IDLE_TASKS: [&str; 6] =
    ["EVENT_", "NOTIFY_", "PROFILING_", "PLACE_HOLDER", "WRITE_VALUE", "MODEL_EXECUTE"];
/// As subtasks, these move the data of a collective.
const TRANSFER_TASKS: [&str; 2] = ["SDMA", "RDMA"];
const COPY_TASKS: [&str; 3] = ["MEMCPY", "SDMA", "PCIE_DMA"];
/// PyTorch's names for types, and HCCL's, by their sizes.
const ELEMENTS: [(u64, &[&str]); 4] = [
    (1, &["Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2", "INT8", "UINT8"]),
    (2, &["Half", "BFloat16", "Short", "FP16", "BFP16", "INT16", "UINT16"]),
    (4, &["Float", "Int", "FP32", "INT32", "UINT32"]),
    (8, &["Double", "Long", "FP64", "INT64", "UINT64"]),
];

#[derive(Default, Deserialize)]
#[serde(default, expecting = "an event of torch.profiler or msprof")]
struct Event<'a> {
    #[serde(borrow)]
    ph: Cow<'a, str>,
    #[serde(borrow)]
    cat: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    pid: MaybeInteger,
    tid: MaybeInteger,
    id: MaybeInteger,
    ts: Option<Micros>,
    dur: Option<Micros>,
    #[serde(borrow)]
    args: Option<Args<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args<'a> {
    device: MaybeInteger,
    #[serde(alias = "Stream Id")]
    stream: MaybeInteger,
    #[serde(alias = "connection_id")]
    correlation: MaybeInteger,
    bytes: MaybeInteger,
    #[serde(rename = "In msg nelems", alias = "count")]
    elements: MaybeInteger,
    #[serde(borrow, alias = "data_type")]
    dtype: Option<&'a serde_json::value::RawValue>,
    #[serde(borrow, rename = "Task Type")]
    task: Cow<'a, str>,
    #[serde(rename = "Subtask Id")]
    subtask: MaybeInteger,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Distributed {
    rank: MaybeInteger,
    world_size: MaybeInteger,
}

#[derive(Default)]
pub struct Trace {
    info: TraceInfo,
    has_events: bool,
    idle_tasks: u64,
}

impl Args<'_> {
    fn bytes(&self) -> Option<u64> {
        let of_elements = || {
            let dtype = self.dtype?.get().trim_matches('"');
            let (size, _) = ELEMENTS.iter().find(|(_, names)| names.contains(&dtype))?;
            self.elements.0?.checked_mul(*size)
        };
        self.bytes.0.or_else(of_elements)
    }
}

impl Trace {
    pub fn read_member(&mut self, json: &mut Json, key: &str, spool: &mut Spool) -> Result<()> {
        match key {
            "traceEvents" => return self.read_events(json, spool),
            "baseTimeNanoseconds" => self.info.base_ns = Some(json.value::<Integer>()?.0),
            "host_name" => self.info.host = json.value()?,
            "distributedInfo" => {
                let Distributed { rank, world_size } = json.value()?;
                (self.info.rank, self.info.world_size) = (rank.small(), world_size.small());
            }
            "deviceProperties" => {
                self.info.tool = KINETO;
                json.skip()?;
            }
            _ => json.skip()?,
        }
        Ok(())
    }

    pub fn read_events(&mut self, json: &mut Json, spool: &mut Spool) -> Result<()> {
        self.has_events = true;
        json.each_element(|json| {
            let is_object = json.peek()?.is_none_or(|byte| byte == b'{');
            ensure!(is_object || !self.info.tool.is_empty(), NOT_A_TRACE);
            self.add(json.value()?, spool)
        })
    }

    pub fn is_known(&self) -> bool {
        self.has_events && !self.info.tool.is_empty()
    }

    pub fn info(mut self, spool: &mut Spool) -> Result<TraceInfo> {
        let times = spool.times.clone().unwrap_or(EARLIEST_UNIX_NS..EARLIEST_UNIX_NS);
        let base_ns = *self.info.base_ns.get_or_insert(0);
        let fits = base_ns.checked_add(times.end).is_some_and(|end_ns| end_ns <= i64::MAX as u64);
        if fits && base_ns + times.start < EARLIEST_UNIX_NS {
            bail!(
                "its clock base is missing: its times are not Unix times, and no baseTimeNanoseconds \
                 makes them so. {EDITED_REMEDY}"
            );
        }
        ensure!(
            fits || spool.times.is_none(),
            "its times lie after the year 2262. {EDITED_REMEDY}"
        );
        if self.idle_tasks > 0 {
            let note = format!("{} tasks that only wait or signal are left out", self.idle_tasks);
            self.info.notes.push(note);
        }
        Ok(self.info)
    }

    fn add(&mut self, event: Event<'_>, spool: &mut Spool) -> Result<()> {
        let Event { ph, cat, name, pid, tid, id, ts, dur, args } = event;
        let args = args.unwrap_or_default();
        let place = tid.0.unwrap_or(UNKNOWN);
        if let ("s", "HostToDevice", Some(Micros(time_ns)), Some(id)) = (&*ph, &*cat, ts, id.0) {
            // Some versions of msprof have only the arrow from a launch.
            let launch = Item::new(ItemKind::Launch, spool.name("launch"), time_ns..time_ns);
            spool.push(Item { correlation: id >> 32, place, is_fallback: true, ..launch })?;
        }
        let Some((kind, tool)) = (ph == "X").then(|| self.kind_of(&cat, &name, &args)).flatten()
        else {
            return Ok(());
        };
        if self.info.tool != MSPROF {
            self.info.tool = tool;
        }
        let (Micros(start_ns), Micros(length_ns)) = ts.zip(dur).with_context(|| {
            format!("an event `{name:.60}` lacks `ts` or `dur`. {EDITED_REMEDY}")
        })?;
        let times = start_ns..start_ns.saturating_add(length_ns);
        let mut item = Item::new(kind, spool.name(&name), times.clone());
        item.bytes = args.bytes().unwrap_or(UNKNOWN);
        item.correlation = args.correlation.0.unwrap_or(UNKNOWN);
        item.place = match kind {
            ItemKind::Range | ItemKind::Launch => place,
            _ => args.device.0.unwrap_or(UNKNOWN),
        };
        item.stream = args.stream.0.unwrap_or(UNKNOWN);
        if kind == ItemKind::Range {
            self.info.pid = self.info.pid.or(pid.small());
            if let Some(step) = name.strip_prefix("ProfilerStep#").and_then(|it| it.parse().ok()) {
                spool.push(Item {
                    correlation: step,
                    place,
                    ..Item::new(ItemKind::Step, 0, times)
                })?;
            }
        }
        // HCCL's own lane has whole collectives, of which its tasks are only parts.
        item.is_fallback = kind == ItemKind::Collective && !args.task.is_empty();
        spool.push(item)
    }

    /// Returns the kind of an event, and the tool that writes such events.
    fn kind_of(
        &mut self,
        category: &str,
        name: &str,
        args: &Args<'_>,
    ) -> Option<(ItemKind, &'static str)> {
        // Versions differ in how they write a type, and some have it only as the task's name.
        let task = if args.task == "Other" { name } else { &args.task };
        let task = task.to_uppercase().replace(' ', "_");
        let is_a = |starts: &[&str]| starts.iter().any(|start| task.starts_with(start));
        let is_subtask = args.subtask.0.is_some_and(|it| it < u32::MAX.into());
        Some(match category {
            "kernel" | "Kernel" => (ItemKind::Kernel, KINETO),
            "gpu_memcpy" | "gpu_memset" | "Memcpy" | "Memset" => (ItemKind::Copy, KINETO),
            "cuda_runtime" | "cuda_driver" | "Runtime" => (ItemKind::Launch, KINETO),
            "cpu_op" | "user_annotation" => (ItemKind::Range, KINETO),
            _ if is_a(&IDLE_TASKS) => {
                self.idle_tasks += 1;
                return None;
            }
            _ if is_subtask && is_a(&TRANSFER_TASKS) => return None,
            _ if is_a(&COPY_TASKS) => (ItemKind::Copy, MSPROF),
            _ if name.starts_with("hcom_") && args.correlation.0.is_some() => {
                (ItemKind::Collective, MSPROF)
            }
            _ if !args.task.is_empty() => (ItemKind::Kernel, MSPROF),
            _ if name.contains('@') && args.correlation.0.is_some() => (ItemKind::Launch, MSPROF),
            _ => return None,
        })
    }
}
