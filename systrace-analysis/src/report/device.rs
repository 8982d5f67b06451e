//! What a rank's devices did: their work, and their gauges.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range};

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{
    NodeRecording, Role,
    device::Gauge,
    proto::{Device, Process},
};

use super::device_time::{DeviceUse, HostWork, Timeline, Work, host_while_idle};
use crate::{
    Scope,
    source::each_device_event,
    usage::{Readings, Total, Usage},
};

/// The figures take a pass over events, of which a device can have 100,000 a second.
const EXAMINED_NS: u64 = 60_000_000_000;
const TOP_KERNELS: usize = 10;

/// What a rank's devices have run.
#[derive(JsonSchema, Serialize)]
#[schemars(rename = "DeviceActivity")]
pub struct Activity {
    /// `bridge`, or the tool of an import.
    pub source: String,
    /// From the start of the first work to the end of the last, summed over its devices.
    pub span_ms: f64,
    pub busy_ms: f64,
    pub idle_ms: f64,
    /// What the time from the first kernel or collective to the last went to.
    pub use_ms: BTreeMap<DeviceUse, f64>,
    /// The outermost operators and annotations that the host was in while its busiest device was
    /// `idle`. Only an import has them.
    pub host_while_idle: Vec<HostWork>,
    pub kernels: Sum,
    pub copies: Sum,
    pub collectives: Sum,
    pub top_kernels: Vec<Kernel>,
    /// Those that compute or communicate.
    #[serde(skip)]
    pub devices: usize,
}

#[derive(JsonSchema, Serialize)]
pub struct Sum {
    pub count: u64,
    /// For collectives this includes the wait for other ranks.
    pub ms: f64,
    /// The bytes of the work whose size is known.
    pub bytes: Option<u64>,
    /// The bytes that the rank passed over that time, with no factor for a collective's algorithm.
    /// The highest rate of all ranks is nearest to the network's.
    pub bytes_per_second: Option<f64>,
}

#[derive(JsonSchema, Serialize)]
pub struct Kernel {
    pub name: String,
    pub count: u64,
    pub ms: f64,
}

#[derive(JsonSchema, Serialize)]
pub struct Telemetry {
    pub device: u32,
    pub model: String,
    pub bus_id: String,
    pub memory_bytes: u64,
    pub driver: String,
    pub gauges: BTreeMap<Gauge, Reading>,
    pub throttled_by: Vec<String>,
    pub incidents: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, JsonSchema, Serialize)]
pub struct Reading {
    pub mean: f64,
    pub max: f64,
}

/// The figures are those of the last import in `scope`, or else of the scope's last minute.
pub fn of(
    node: &NodeRecording,
    rank: &Process,
    scope: &Scope,
) -> (Option<Activity>, Vec<Telemetry>) {
    let wanted = times_in(node, rank, scope);
    let end_ns = wanted.end.min(rank.exit_ns.unwrap_or(node.end_ns));
    let lately = wanted.start.max(end_ns.saturating_sub(EXAMINED_NS))..wanted.end;
    let gather = |times| {
        let (mut usage, mut work) = (Usage::default(), Work::default());
        each_device_event(node, rank, times, |event| {
            usage.add(event);
            work.add(event);
        });
        (usage, work.timelines())
    };
    let has_telemetry = node.devices_of(rank.id).next().is_some();
    let imports = node.imports.iter().rev().filter(|import| import.process == rank.id);
    let mut imports =
        imports.map(|it| (it, it.times.start.max(wanted.start)..it.times.end.min(wanted.end)));
    let import = imports.find(|(_, times)| !times.is_empty());
    let is_needed = has_telemetry || import.is_none() && node.times_kernels(rank.id);
    let (usage, timelines) = if is_needed { gather(lately) } else { Default::default() };
    let telemetry = node.devices_of(rank.id).map(|device| Telemetry::of(device, &usage)).collect();
    let activity = match import {
        Some((import, times)) => {
            let (usage, timelines) = gather(times);
            let busiest = timelines.iter().max_by_key(|it| it.busy.ns());
            let host_while_idle = busiest
                .map(|it| host_while_idle(node, rank, import.times.clone(), it))
                .unwrap_or_default();
            Activity { host_while_idle, ..Activity::of(&import.source.tool, &usage, &timelines) }
        }
        None => Activity::of("bridge", &usage, &timelines),
    };
    (
        (activity.kernels.count + activity.copies.count + activity.collectives.count > 0)
            .then_some(activity),
        telemetry,
    )
}

fn times_in(node: &NodeRecording, rank: &Process, scope: &Scope) -> Range<u64> {
    if scope.since_ns == 0 && scope.steps.is_none() {
        return 0..u64::MAX;
    }
    let mut rows = node.ledger(rank.id).iter().filter(|row| scope.has(node, row));
    let first = rows.next();
    first.zip(rows.next_back().or(first)).map_or(0..0, |(first, last)| first.start_ns..last.end_ns)
}

fn ms(ns: u64) -> f64 {
    ns as f64 / 1e6
}

impl Activity {
    fn of(source: &str, usage: &Usage, timelines: &[Timeline]) -> Self {
        let sum =
            |ns: &dyn Fn(&Timeline) -> u64| timelines.iter().map(ns).fold(0, u64::saturating_add);
        let (span_ns, busy_ns) = (sum(&|it| it.span.ns()), sum(&|it| it.busy.ns()));
        let kernels = usage.work.iter().filter(|((role, _), _)| *role == Role::Kernel);
        let kernels = kernels.sorted_by_key(|((_, name), total)| (Reverse(total.ns), name));
        let kernels = kernels.map(|((_, name), it)| Kernel {
            name: name.to_string(),
            count: it.count,
            ms: ms(it.ns),
        });
        let mut collectives = usage.total(Role::Collective);
        // NCCL's kernels do not tell their size, but the calls that launch them do.
        if collectives.bytes == 0 {
            (collectives.bytes, collectives.sized_ns) = (usage.enqueued_bytes, collectives.ns);
        }
        Self {
            source: source.into(),
            span_ms: ms(span_ns),
            busy_ms: ms(busy_ns),
            idle_ms: ms(span_ns - busy_ns),
            use_ms: DeviceUse::ALL.map(|each| (each, ms(sum(&|it| it.of(each).ns())))).into(),
            host_while_idle: Vec::new(),
            devices: timelines.iter().filter(|it| it.is_in_use()).count(),
            kernels: usage.total(Role::Kernel).into(),
            copies: usage.total(Role::Copy).into(),
            collectives: collectives.into(),
            top_kernels: kernels.take(TOP_KERNELS).collect(),
        }
    }
}

impl From<Total> for Sum {
    fn from(total: Total) -> Self {
        let bytes = Some(total.bytes).filter(|&bytes| bytes > 0 && total.sized_ns > 0);
        let bytes_per_second = bytes.map(|bytes| 1e9 * bytes as f64 / total.sized_ns as f64);
        Self { count: total.count, ms: ms(total.ns), bytes, bytes_per_second }
    }
}

impl Telemetry {
    fn of(device: &Device, usage: &Usage) -> Self {
        let Device { number, model, bus_id, memory_bytes, driver, .. } = device.clone();
        let own = u64::from(number);
        let gauges = usage.gauges.iter().filter(|((its, _), _)| *its == own);
        let reasons = usage.throttles.get(&own).into_iter().flatten();
        let incidents = usage.incidents.iter().filter(|((its, _), _)| *its == own);
        let reading = |it: &Readings| Reading { mean: it.mean(), max: it.most };
        let gauges = gauges.map(|(&(_, gauge), it)| (gauge, reading(it))).collect();
        let throttled_by = reasons.map(ToString::to_string).collect();
        let incidents = incidents.map(|((_, name), &count)| (name.to_string(), count)).collect();
        Self {
            device: number,
            model,
            bus_id,
            memory_bytes,
            driver,
            gauges,
            throttled_by,
            incidents,
        }
    }
}
