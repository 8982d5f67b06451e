//! The hardware counters of NVIDIA's devices from Hopper on, through NVML's GPM.

use std::path::Path;

use anyhow::{Result, ensure};
use bytemuck::Zeroable;
use systrace_recording::device::Gauge;

use super::{
    amd::KFD,
    nvml::{Handle, Nvml},
    reader::{Driver, Reading, call, query},
};

const VERSION: u32 = 1;
const MIB: f64 = 1_048_576.0;
/// Each one's `nvmlGpmMetricId_t`, and what gives the gauge's unit.
const METRICS: [(u32, Gauge, f64); 8] = [
    (2, Gauge::SmActivity, 1.0),
    (3, Gauge::SmOccupancy, 1.0),
    (5, Gauge::TensorActivity, 1.0),
    (10, Gauge::MemoryBandwidth, 1.0),
    (20, Gauge::PcieSent, MIB),
    (21, Gauge::PcieReceived, MIB),
    (60, Gauge::NvlinkReceived, MIB),
    (61, Gauge::NvlinkSent, MIB),
];

/// `nvmlGpmMetric_t`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Metric {
    id: u32,
    status: i32,
    value: f64,
    _names: [usize; 3],
}

/// `nvmlGpmMetricsGet_t`, whose array has grown with each release.
#[derive(Zeroable)]
#[repr(C)]
struct Request {
    version: u32,
    count: u32,
    samples: [Handle; 2],
    metrics: [Metric; 1024],
}

struct Gpm {
    nvml: Nvml,
    /// Each one's number, handle, and its samples, of which the second is the later.
    devices: Vec<(u32, Handle, [Handle; 2])>,
}

pub fn open(root: &Path) -> Result<Option<Box<dyn Driver>>> {
    let Some(nvml) = Nvml::open(root)? else {
        // The bridge reads AMD's counters.
        ensure!(root.join(KFD).exists(), "this host has no driver of NVIDIA's or AMD's");
        return Ok(None);
    };
    let library = &nvml.library;
    let start = |(number, device): (u32, &Result<Handle, i32>)| {
        let (device, sample) = (device.ok()?, || query!(library, nvmlGpmSampleAlloc() -> Handle));
        let samples = [sample()?, sample()?];
        let status = call!(library, nvmlGpmSampleGet(device => Handle, samples[1] => Handle));
        (status == Some(0)).then_some((number, device, samples))
    };
    let devices = Vec::from_iter((0..).zip(&nvml.devices).filter_map(start));
    ensure!(!devices.is_empty(), "no device has GPM, which takes Hopper or a later generation");
    Ok(Some(Box::new(Gpm { nvml, devices })))
}

impl Driver for Gpm {
    fn read(&mut self) -> Result<Vec<Reading>> {
        let Self { nvml, devices } = self;
        let read = |(number, device, samples): &mut (u32, Handle, [Handle; 2])| {
            samples.reverse();
            let status =
                call!(nvml.library, nvmlGpmSampleGet(*device => Handle, samples[1] => Handle));
            let count = METRICS.len() as u32;
            let mut request =
                Request { version: VERSION, count, samples: *samples, ..Request::zeroed() };
            request.metrics.iter_mut().zip(METRICS).for_each(|(metric, (id, ..))| metric.id = id);
            let statuses =
                [status, call!(nvml.library, nvmlGpmMetricsGet(&raw mut request => *mut Request))];
            (statuses == [Some(0); 2]).then_some(())?;
            let mut reading = nvml.identify(*number, *device);
            // `telemetry` records the memory.
            reading.processes.values_mut().for_each(|bytes| *bytes = None);
            let metrics = request.metrics.iter().zip(METRICS);
            let valid =
                metrics.filter(|(metric, _)| metric.status == 0 && metric.value.is_finite());
            reading
                .gauges
                .extend(valid.map(|(metric, (_, gauge, scale))| (gauge, metric.value * scale)));
            Some(reading)
        };
        Ok(devices.iter_mut().filter_map(read).collect())
    }
}
