//! What devices do: their work and their gauges as events.

mod gauge;

use std::{
    ops::Range,
    sync::{Arc, LazyLock},
};

pub use gauge::Gauge;

use crate::{End, Event, Kind, Role, arg};

/// The collector of a device's work.
pub const ACTIVITY: &str = "device";
/// The collector of a device's gauges.
pub const TELEMETRY: &str = "telemetry";
/// The reason for throttling that a healthy device has whenever it works flat out.
pub const POWER_LIMIT: &str = "power limit";

/// How the kernels are named that wait for other ranks.
const COLLECTIVE_KERNELS: [&str; 15] = [
    // NCCL, RCCL and HCCL.
    "ncclDevKernel",
    "ncclKernel",
    "ncclSymk",
    "ncclSymDevKernel",
    "rcclGenericKernel",
    "mscclKernel",
    "hcom_",
    // PyTorch's symmetric memory.
    "multimem_",
    "_shot_all_reduce_kernel",
    "symmetric_memory::",
    "nvshmem",
    // DeepEP, and vLLM's own all-reduce.
    "deep_ep::intranode",
    "deep_ep::internode",
    "cross_device_reduce",
    "allreduce_fusion_kernel",
];

/// There are tens of thousands of events a second, so they share their keys.
static KEYS: LazyLock<[Arc<str>; 5]> = LazyLock::new(|| {
    [arg::DEVICE, arg::STREAM, arg::CORRELATION, arg::BYTES, arg::QUEUED].map(Arc::from)
});

/// A kernel, copy or collective as a device ran it.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Work {
    pub role: Role,
    /// The demangled name.
    pub name: Arc<str>,
    pub times: Range<u64>,
    /// The device, as the process numbers them.
    pub device: Option<u64>,
    /// The vendor's number for the stream or queue.
    pub stream: Option<u64>,
    /// The id that pairs the work with its launch.
    pub correlation: Option<u64>,
    pub bytes: Option<u64>,
    pub launched_ns: Option<u64>,
}

impl Work {
    /// The span that stands for it.
    pub fn into_event(self, process: u32) -> Event {
        let Self { role, name, times, device, stream, correlation, bytes, launched_ns } = self;
        let queued_ns = launched_ns.map(|launched_ns| times.start.saturating_sub(launched_ns));
        let values = KEYS.iter().zip([device, stream, correlation, bytes, queued_ns]);
        let mut span = span(process, 0, name, role, times);
        span.args.extend(values.filter_map(|(key, value)| Some((key.clone(), value?.into()))));
        span
    }
}

/// The host's call that asked for the work with that `correlation`.
pub fn launch(
    process: u32,
    tid: u32,
    name: Arc<str>,
    times: Range<u64>,
    correlation: u64,
) -> Event {
    let mut span = span(process, tid, name, Role::Api, times);
    span.args.push((KEYS[2].clone(), correlation.into()));
    span
}

fn span(process: u32, tid: u32, name: Arc<str>, role: Role, times: Range<u64>) -> Event {
    let kind = Kind::Span { role, end_ns: Some(times.end.max(times.start)), end: End::Returned };
    Event::new(process, tid, times.start, name, kind)
}

/// A collective's kernel spends most of its time waiting for other ranks.
pub fn role_of_kernel(name: &str) -> Role {
    let function = crate::words::plain_name(name);
    let is_collective = COLLECTIVE_KERNELS.iter().any(|sign| function.contains(sign));
    if is_collective { Role::Collective } else { Role::Kernel }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_a_collective_by_its_own_name_only() {
        let names =
            ["void ncclKernel_AllReduce<float>(int)", "hcom_allReduce_", "f(ncclKernelArgs)"];
        assert_eq!(names.map(role_of_kernel), [Role::Collective, Role::Collective, Role::Kernel]);
        let symmetric =
            "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<float>(T**)";
        assert_eq!(role_of_kernel(symmetric), Role::Collective);
    }
}
