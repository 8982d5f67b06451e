//! NVIDIA's devices, through NVML.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use bytemuck::Zeroable;
use libloading::Library;
use systrace_recording::device::{Gauge, POWER_LIMIT};

use super::reader::{Driver, Link, Reading, call, load, query, text};

const FOLDERS: [&str; 3] =
    ["run/nvidia/driver/usr/lib64", "usr/local/nvidia/lib64", "home/kubernetes/bin/nvidia/lib64"];
const DRIVER_NOT_LOADED: i32 = 9;
const GPU_IS_LOST: i32 = 15;
const CLOCK_SM: u32 = 1;
const CLOCK_MEMORY: u32 = 2;
const TEMPERATURE_GPU: u32 = 0;
const UNCORRECTED: u32 = 1;
const VOLATILE: u32 = 0;
const XID_EVENTS: u64 = 8;
const NOT_AVAILABLE: u64 = u64::MAX;
const MAX_PROCESSES: usize = 512;
const MAX_EVENTS: usize = 64;
/// An idle device, and clocks that the user has set, are left out.
const THROTTLES: [(u64, &str); 5] = [
    (0x4, POWER_LIMIT),
    (0x8, "hardware slowdown"),
    (0x20, "temperature"),
    (0x40, "temperature"),
    (0x80, "power brake"),
];

pub type Handle = usize;

/// `nvmlPciInfo_t`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Pci {
    _short_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    _ids: [u32; 2],
    _bus_id: [u8; 32],
}

/// `nvmlMemory_t`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Memory {
    total: u64,
    _free: u64,
    used: u64,
}

/// `nvmlProcessInfo_t`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct ProcessInfo {
    pid: u32,
    bytes: u64,
    _instances: [u32; 2],
}

/// `nvmlEventData_t`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct XidEvent {
    device: Handle,
    _kind: u64,
    xid: u64,
    _instances: [u32; 2],
}

pub struct Nvml {
    pub library: Library,
    /// `Err` has the status of one that cannot be opened.
    pub devices: Vec<Result<Handle, i32>>,
    xid_events: Option<Handle>,
}

pub fn open(root: &Path) -> Result<Option<Box<dyn Driver>>> {
    let Some(mut nvml) = Nvml::open(root)? else { return Ok(None) };
    nvml.xid_events = query!(nvml.library, nvmlEventSetCreate() -> Handle);
    for (&device, set) in
        nvml.devices.iter().flatten().filter_map(|it| Some((it, nvml.xid_events?)))
    {
        call!(nvml.library, nvmlDeviceRegisterEvents(device => Handle, XID_EVENTS => u64, set => Handle));
    }
    Ok(Some(Box::new(nvml)))
}

impl Nvml {
    /// `None` on a host without NVIDIA's driver.
    pub fn open(root: &Path) -> Result<Option<Self>> {
        let Some(library) = load(root, &FOLDERS, "libnvidia-ml.so.1")? else {
            ensure!(
                !root.join("sys/module/nvidia").exists(),
                "the driver is loaded, but libnvidia-ml.so.1 is not found. Add its folder to the daemon's LD_LIBRARY_PATH"
            );
            return Ok(None);
        };
        let status = call!(library, nvmlInit_v2()).context("NVML has no nvmlInit_v2")?;
        ensure!(status != DRIVER_NOT_LOADED, "NVML is installed, but its driver is not loaded");
        ensure!(status == 0, "nvmlInit_v2 failed with status {status}");
        let count =
            query!(library, nvmlDeviceGetCount_v2() -> u32).context("NVML lists no devices")?;
        let handle = |number| {
            let mut handle = 0;
            match call!(library, nvmlDeviceGetHandleByIndex_v2(number => u32, &raw mut handle => *mut Handle))
            {
                Some(0) => Ok(handle),
                status => Err(status.unwrap_or(-1)),
            }
        };
        Ok(Some(Self { devices: (0..count).map(handle).collect(), library, xid_events: None }))
    }

    /// A reading that has only what the device is, and who uses it.
    pub fn identify(&self, number: u32, device: Handle) -> Reading {
        let (library, mut reading) = (&self.library, Reading::new(number));
        let (mut model, mut driver) = ([0_u8; 96], [0_u8; 96]);
        call!(library, nvmlDeviceGetName(device => Handle, &raw mut model => *mut [u8; 96], 96 => u32));
        call!(library, nvmlSystemGetDriverVersion(&raw mut driver => *mut [u8; 96], 96 => u32));
        (reading.model, reading.driver) = (text(&model), text(&driver));
        if let Some(pci) = query!(library, nvmlDeviceGetPciInfo_v3(device => Handle) -> Pci) {
            reading.bus_id = format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
        }
        let memory = query!(library, nvmlDeviceGetMemoryInfo(device => Handle) -> Memory);
        reading.memory_bytes = memory.map_or(0, |memory| memory.total);
        let (mut processes, mut count) =
            (vec![ProcessInfo::zeroed(); MAX_PROCESSES], MAX_PROCESSES as u32);
        let status = call!(
            library,
            nvmlDeviceGetComputeRunningProcesses_v3(
                device => Handle, &raw mut count => *mut u32, processes.as_mut_ptr() => *mut ProcessInfo
            )
        );
        let processes = processes.iter().take(if status == Some(0) { count as usize } else { 0 });
        reading.is_lost = status == Some(GPU_IS_LOST);
        reading.processes = processes
            .map(|it| (it.pid, Some(it.bytes).filter(|&it| it != NOT_AVAILABLE)))
            .collect();
        reading
    }

    fn read_device(&self, number: u32, device: Handle) -> Reading {
        let (library, mut reading) = (&self.library, self.identify(number, device));
        let memory = query!(library, nvmlDeviceGetMemoryInfo(device => Handle) -> Memory);
        reading.set(Gauge::MemoryUsed, memory.map(|memory| memory.used), 1.0);
        let busy = query!(library, nvmlDeviceGetUtilizationRates(device => Handle) -> [u32; 2]);
        reading.set(Gauge::Utilisation, busy.map(|[compute, _]| compute), 1.0);
        let power = query!(library, nvmlDeviceGetPowerUsage(device => Handle) -> u32);
        reading.set(Gauge::Power, power, 1e-3);
        let temperature = query!(library, nvmlDeviceGetTemperature(device => Handle, TEMPERATURE_GPU => u32) -> u32);
        reading.set(Gauge::Temperature, temperature, 1.0);
        for (gauge, clock) in [(Gauge::Clock, CLOCK_SM), (Gauge::MemoryClock, CLOCK_MEMORY)] {
            let speed =
                query!(library, nvmlDeviceGetClockInfo(device => Handle, clock => u32) -> u32);
            reading.set(gauge, speed, 1.0);
        }
        let errors = query!(
            library,
            nvmlDeviceGetTotalEccErrors(device => Handle, UNCORRECTED => u32, VOLATILE => u32) -> u64
        );
        reading.set(Gauge::Errors, errors, 1.0);
        let reasons = query!(library, nvmlDeviceGetCurrentClocksEventReasons(device => Handle) -> u64)
            .or_else(|| query!(library, nvmlDeviceGetCurrentClocksThrottleReasons(device => Handle) -> u64));
        reading.throttles = reasons.map(|bits| {
            let set = THROTTLES.iter().filter(|(bit, _)| bits & bit != 0);
            let mut reasons: Vec<_> = set.map(|(_, reason)| reason.to_string()).collect();
            reasons.dedup();
            reasons
        });

        let lanes = query!(library, nvmlDeviceGetCurrPcieLinkWidth(device => Handle) -> u32);
        let generation =
            query!(library, nvmlDeviceGetCurrPcieLinkGeneration(device => Handle) -> u32);
        reading.link = lanes.zip(generation).map(|(lanes, generation)| Link { lanes, generation });
        let lanes = query!(library, nvmlDeviceGetMaxPcieLinkWidth(device => Handle) -> u32);
        let generation =
            query!(library, nvmlDeviceGetMaxPcieLinkGeneration(device => Handle) -> u32);
        reading.best_link =
            lanes.zip(generation).map(|(lanes, generation)| Link { lanes, generation });
        let [mut corrected, mut uncorrected, mut is_pending, mut has_failed] = [0_u32; 4];
        call!(
            library,
            nvmlDeviceGetRemappedRows(
                device => Handle, &raw mut corrected => *mut u32, &raw mut uncorrected => *mut u32,
                &raw mut is_pending => *mut u32, &raw mut has_failed => *mut u32
            )
        );
        reading.bad_memory = match (has_failed, is_pending) {
            (1.., _) => Some("remapping a row has failed".into()),
            (_, 1..) => Some("a row waits for a reset to be remapped".into()),
            _ => None,
        };
        reading
    }

    fn next_xid_event(&self) -> Option<XidEvent> {
        let mut xid_event = XidEvent::zeroed();
        let set = self.xid_events?;
        let status = call!(self.library, nvmlEventSetWait_v2(set => Handle, &raw mut xid_event => *mut XidEvent, 0 => u32));
        (status == Some(0)).then_some(xid_event)
    }
}

impl Driver for Nvml {
    fn read(&mut self) -> Result<Vec<Reading>> {
        let xid_events: Vec<_> =
            std::iter::from_fn(|| self.next_xid_event()).take(MAX_EVENTS).collect();
        let read = |(number, device): (u32, &Result<Handle, i32>)| {
            let mut reading = match *device {
                Ok(device) => self.read_device(number, device),
                Err(GPU_IS_LOST) => Reading { is_lost: true, ..Reading::new(number) },
                Err(_) => return None,
            };
            let its = xid_events.iter().filter(|xid_event| Ok(xid_event.device) == *device);
            its.for_each(|xid_event| reading.report(format!("Xid {}", xid_event.xid)));
            Some(reading)
        };
        Ok((0..).zip(&self.devices).filter_map(read).collect())
    }
}
