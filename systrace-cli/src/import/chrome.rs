//! Traces in Chrome's format: Kineto's, which torch.profiler writes, and msprof's.

use std::borrow::Cow;

use anyhow::{Context as _, Result, bail, ensure};
use serde::Deserialize;

use super::{
    About, FOREIGN,
    json::Json,
    number::{Lenient, Micros, Whole},
    spool::{Item, Sort, Spool, UNKNOWN},
};

const KINETO: &str = "kineto";
const MSPROF: &str = "msprof";
/// In 2001. Earlier times count from some base.
const EARLIEST_UNIX_NS: u64 = 1_000_000_000_000_000_000;
/// These tasks only make a stream wait or signal.
const IDLE_TASKS: [&str; 3] = ["EVENT_", "NOTIFY_", "PROFILING_"];
const COPY_TASKS: [&str; 3] = ["MEMCPY", "SDMA", "PCIE_DMA"];
/// PyTorch's names for types, and HCCL's, by their sizes.
const ELEMENTS: [(u64, &[&str]); 4] = [
    (1, &["Byte", "Char", "Bool", "Float8_e4m3fn", "Float8_e5m2", "INT8", "UINT8"]),
    (2, &["Half", "BFloat16", "Short", "FP16", "BFP16", "INT16", "UINT16"]),
    (4, &["Float", "Int", "FP32", "INT32", "UINT32"]),
    (8, &["Double", "Long", "FP64", "INT64", "UINT64"]),
];

#[derive(Deserialize)]
#[serde(expecting = "an event of torch.profiler or msprof")]
struct Event<'a> {
    #[serde(borrow, default)]
    ph: Cow<'a, str>,
    #[serde(borrow, default)]
    cat: Cow<'a, str>,
    #[serde(borrow, default)]
    name: Cow<'a, str>,
    #[serde(default)]
    pid: Lenient,
    #[serde(default)]
    tid: Lenient,
    #[serde(default)]
    id: Lenient,
    ts: Option<Micros>,
    dur: Option<Micros>,
    #[serde(borrow)]
    args: Option<Args<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args<'a> {
    device: Lenient,
    #[serde(alias = "Stream Id")]
    stream: Lenient,
    #[serde(alias = "connection_id")]
    correlation: Lenient,
    bytes: Lenient,
    #[serde(rename = "In msg nelems", alias = "count")]
    elements: Lenient,
    #[serde(borrow, alias = "data_type")]
    dtype: Option<&'a serde_json::value::RawValue>,
    #[serde(borrow, rename = "Task Type")]
    task: Cow<'a, str>,
}

#[derive(Deserialize)]
struct Distributed {
    #[serde(default)]
    rank: Lenient,
    #[serde(default)]
    world_size: Lenient,
}

#[derive(Default)]
pub struct Trace {
    about: About,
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
        let small = |number: Lenient| number.0.and_then(|number| number.try_into().ok());
        match key {
            "traceEvents" => return self.read_events(json, spool),
            "baseTimeNanoseconds" => self.about.base_ns = Some(json.value::<Whole>()?.0),
            "host_name" => self.about.host = json.value()?,
            "distributedInfo" => {
                let Distributed { rank, world_size } = json.value()?;
                (self.about.rank, self.about.world_size) = (small(rank), small(world_size));
            }
            "deviceProperties" => {
                self.about.tool = KINETO;
                json.skip()?;
            }
            _ => json.skip()?,
        }
        Ok(())
    }

    pub fn read_events(&mut self, json: &mut Json, spool: &mut Spool) -> Result<()> {
        self.has_events = true;
        json.each_element(|json| {
            ensure!(
                json.peek()?.is_none_or(|byte| byte == b'{') || !self.about.tool.is_empty(),
                FOREIGN
            );
            self.add(json.value()?, spool)
        })
    }

    pub fn is_known(&self) -> bool {
        self.has_events && !self.about.tool.is_empty()
    }

    pub fn about(mut self, spool: &mut Spool) -> Result<About> {
        let times = spool.contents().times.clone().unwrap_or(EARLIEST_UNIX_NS..EARLIEST_UNIX_NS);
        let base_ns = *self.about.base_ns.get_or_insert(0);
        let fits = base_ns.checked_add(times.end).is_some_and(|end_ns| end_ns <= i64::MAX as u64);
        if fits && base_ns + times.start < EARLIEST_UNIX_NS {
            bail!(
                "its clock base is missing: its times are not Unix times, and no baseTimeNanoseconds \
                 makes them so. Give the file as the profiler wrote it"
            );
        }
        ensure!(
            fits || spool.contents().times.is_none(),
            "its times lie after the year 2262. Give the file as the profiler wrote it"
        );
        if self.idle_tasks > 0 {
            self.about
                .notes
                .push(format!("{} tasks that only wait or signal are left out", self.idle_tasks));
        }
        Ok(self.about)
    }

    fn add(&mut self, event: Event<'_>, spool: &mut Spool) -> Result<()> {
        let Event { ph, cat, name, pid, tid, id, ts, dur, args } = event;
        let args = args.unwrap_or_default();
        let place = tid.0.unwrap_or(UNKNOWN);
        if let ("s", "HostToDevice", Some(Micros(time_ns)), Some(id)) = (&*ph, &*cat, ts, id.0) {
            // Some versions of msprof have only the arrow from a launch.
            let launch =
                Item::new(Sort::Launch, spool.name("launch"), time_ns..time_ns).makeshift();
            spool.push(Item { correlation: id >> 32, place, ..launch })?;
        }
        let Some((sort, tool)) = (ph == "X").then(|| self.sort_of(&cat, &name, &args)).flatten()
        else {
            return Ok(());
        };
        if self.about.tool != MSPROF {
            self.about.tool = tool;
        }
        let (Micros(start_ns), Micros(length_ns)) = ts.zip(dur).with_context(|| {
            format!(
                "an event `{name:.60}` lacks `ts` or `dur`. Give the file as the profiler wrote it"
            )
        })?;
        let times = start_ns..start_ns.saturating_add(length_ns);
        let mut item = Item::new(sort, spool.name(&name), times.clone());
        item.bytes = args.bytes().unwrap_or(UNKNOWN);
        item.correlation = args.correlation.0.unwrap_or(UNKNOWN);
        item.place = match sort {
            Sort::Range | Sort::Launch => place,
            _ => args.device.0.unwrap_or(UNKNOWN),
        };
        item.stream = args.stream.0.unwrap_or(UNKNOWN);
        if sort == Sort::Range {
            self.about.pid = self.about.pid.or(pid.0.and_then(|pid| pid.try_into().ok()));
            if let Some(step) = name.strip_prefix("ProfilerStep#").and_then(|it| it.parse().ok()) {
                spool.push(Item { correlation: step, place, ..Item::new(Sort::Step, 0, times) })?;
            }
        }
        // HCCL's own lane has the whole of what its tasks are parts of.
        spool.push(if sort == Sort::Collective && !args.task.is_empty() {
            item.makeshift()
        } else {
            item
        })
    }

    /// With the tool that writes such events.
    fn sort_of(
        &mut self,
        category: &str,
        name: &str,
        args: &Args<'_>,
    ) -> Option<(Sort, &'static str)> {
        let is_a = |starts: &[&str]| starts.iter().any(|start| args.task.starts_with(start));
        Some(match category {
            "kernel" | "Kernel" => (Sort::Kernel, KINETO),
            "gpu_memcpy" | "gpu_memset" | "Memcpy" | "Memset" => (Sort::Copy, KINETO),
            "cuda_runtime" | "cuda_driver" | "Runtime" => (Sort::Launch, KINETO),
            "cpu_op" | "user_annotation" => (Sort::Range, KINETO),
            _ if is_a(&IDLE_TASKS) => {
                self.idle_tasks += 1;
                return None;
            }
            _ if is_a(&COPY_TASKS) => (Sort::Copy, MSPROF),
            _ if name.starts_with("hcom_") && args.correlation.0.is_some() => {
                (Sort::Collective, MSPROF)
            }
            _ if !args.task.is_empty() => (Sort::Kernel, MSPROF),
            _ if name.contains('@') && args.correlation.0.is_some() => (Sort::Launch, MSPROF),
            _ => return None,
        })
    }
}
