//! What the time of a rank's devices went to, and what its host did while they were idle.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{Event, NodeRecording, Role, arg, proto::Process};

use crate::intervals::Intervals;

const TOP_RANGES: usize = 5;
/// A range that covers so much of a trace, such as the whole loop, explains nothing.
const ENCLOSING_SHARE: f64 = 0.9;
const STEP_RANGE: &str = "ProfilerStep#";
const NO_RANGE: &str = "(outside any operator)";

/// The columns of a ledger that comes from a trace alone.
#[derive(Clone, Copy, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceUse {
    Compute,
    /// Collectives that no kernel runs beside.
    ExposedCommunication,
    /// The gaps between those, in which a copy may be under way.
    Idle,
}

#[derive(JsonSchema, Serialize)]
pub struct HostWork {
    pub name: String,
    pub ms: f64,
}

/// By device, the times of its work.
#[derive(Default)]
pub struct Work(BTreeMap<Option<u64>, Vec<(Role, Range<u64>)>>);

/// The times of one device, from its first work to its last.
pub struct Timeline {
    pub span: Intervals,
    pub busy: Intervals,
    compute: Intervals,
    communication: Intervals,
}

impl DeviceUse {
    pub const ALL: [Self; 3] = [Self::Compute, Self::ExposedCommunication, Self::Idle];
}

impl Work {
    pub fn add(&mut self, event: &Event) {
        if let Some((role, end_ns)) =
            event.role().zip(event.end_ns()).filter(|_| event.is_on_device())
        {
            let its = self.0.entry(event.number(arg::DEVICE)).or_default();
            its.push((role, event.start_ns..end_ns));
        }
    }

    pub fn timelines(self) -> Vec<Timeline> {
        let timeline = |all: Vec<(Role, Range<u64>)>| {
            let times = || all.iter().map(|(_, times)| times.clone());
            let of = |role| all.iter().filter(|it| it.0 == role).map(|it| it.1.clone()).collect();
            Timeline {
                span: hull(times()),
                busy: times().collect(),
                compute: of(Role::Kernel),
                communication: of(Role::Collective),
            }
        };
        self.0.into_values().map(timeline).collect()
    }
}

impl Timeline {
    pub fn is_in_use(&self) -> bool {
        !(self.compute.is_empty() && self.communication.is_empty())
    }

    pub fn of(&self, device_use: DeviceUse) -> Intervals {
        match device_use {
            DeviceUse::Compute => self.compute.clone(),
            DeviceUse::ExposedCommunication => self.communication.without(&self.compute),
            DeviceUse::Idle => {
                let all = self.compute.iter().chain(self.communication.iter());
                hull(all.cloned()).without(&self.compute).without(&self.communication)
            }
        }
    }
}

/// From the first start to the last end.
fn hull(times: impl Iterator<Item = Range<u64>>) -> Intervals {
    times.reduce(|all, it| all.start.min(it.start)..all.end.max(it.end)).into_iter().collect()
}

/// The outermost operators and annotations of an import, by how long `device` was idle in them.
pub fn host_while_idle(
    node: &NodeRecording,
    rank: &Process,
    times: Range<u64>,
    device: &Timeline,
) -> Vec<HostWork> {
    let (idle, mut ranges) = (device.of(DeviceUse::Idle), Vec::new());
    let mut take = |event: Event| {
        let its = event.start_ns..event.end_ns().unwrap_or(event.start_ns);
        if event.role() == Some(Role::Range)
            && !event.name.starts_with(STEP_RANGE)
            && idle.ns_in(its.clone()) > 0
            && (device.span.ns_in(its.clone()) as f64) < ENCLOSING_SHARE * device.span.ns() as f64
        {
            ranges.push((event.tid, its, event.name));
        }
    };
    for stream in node.streams.iter().filter(|it| it.is_imported() && it.lead() == Some(rank.lead))
    {
        stream.each_event(times.clone(), &mut take);
    }
    ranges.sort_by_key(|(tid, its, _)| (*tid, its.start, u64::MAX - its.end));
    ranges.dedup_by(|inner, outer| inner.0 == outer.0 && inner.1.end <= outer.1.end);
    let covered = Intervals::from_iter(ranges.iter().map(|(_, its, _)| its.clone()));
    let by_name = ranges.into_iter().map(|(_, its, name)| (name, its)).into_group_map();
    let named =
        by_name.into_iter().map(|(name, all)| (idle.and(&Intervals::from_iter(all)).ns(), name));
    let rest = (idle.without(&covered).ns(), Arc::from(NO_RANGE));
    // A trace of the device alone says nothing of the host.
    let all = named.chain((covered.ns() > 0 && rest.0 > 0).then_some(rest)).k_largest(TOP_RANGES);
    all.map(|(ns, name)| HostWork { name: name.to_string(), ms: ns as f64 / 1e6 }).collect()
}
