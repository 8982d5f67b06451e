//! NVIDIA's devices, through NVML.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use bytemuck::Zeroable;
use libloading::Library;
use systrace_recording::device::Gauge;

use super::reader::{Driver, Reading, call, load, query, text};

const FOLDERS: [&str; 2] = ["run/nvidia/driver/usr/lib64", "usr/local/nvidia/lib64"];
const DRIVER_NOT_LOADED: i32 = 9;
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
    (0x4, "power limit"),
    (0x8, "hardware slowdown"),
    (0x20, "temperature"),
    (0x40, "temperature"),
    (0x80, "power brake"),
];

type Handle = usize;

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

struct Nvml {
    library: Library,
    /// `None` for one that has fallen off the bus.
    devices: Vec<Option<Handle>>,
    xid_events: Option<Handle>,
}

pub fn open(root: &Path) -> Result<Option<Box<dyn Driver>>> {
    let Some(library) = load(root, &FOLDERS, "libnvidia-ml.so.1")? else { return Ok(None) };
    let status = call!(library, nvmlInit_v2()).context("NVML has no nvmlInit_v2")?;
    ensure!(status != DRIVER_NOT_LOADED, "NVML is installed, but its driver is not loaded");
    ensure!(status == 0, "nvmlInit_v2 failed with status {status}");
    let count = query!(library, nvmlDeviceGetCount_v2() -> u32).context("NVML lists no devices")?;
    let handle = |number| query!(library, nvmlDeviceGetHandleByIndex_v2(number => u32) -> Handle);
    let devices: Vec<_> = (0..count).map(handle).collect();
    let xid_events = query!(library, nvmlEventSetCreate() -> Handle);
    for (&device, set) in devices.iter().flatten().filter_map(|device| Some((device, xid_events?)))
    {
        call!(library, nvmlDeviceRegisterEvents(device => Handle, XID_EVENTS => u64, set => Handle));
    }
    Ok(Some(Box::new(Nvml { library, devices, xid_events })))
}

impl Nvml {
    fn read_device(&self, number: u32, device: Handle) -> Reading {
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

        let (mut processes, mut count) =
            (vec![ProcessInfo::zeroed(); MAX_PROCESSES], MAX_PROCESSES as u32);
        let status = call!(
            library,
            nvmlDeviceGetComputeRunningProcesses_v3(
                device => Handle, &raw mut count => *mut u32, processes.as_mut_ptr() => *mut ProcessInfo
            )
        );
        let processes = processes.iter().take(if status == Some(0) { count as usize } else { 0 });
        reading.processes = processes
            .map(|it| (it.pid, Some(it.bytes).filter(|&it| it != NOT_AVAILABLE)))
            .collect();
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
        let read = |(number, device): (u32, &Option<Handle>)| {
            let mut reading = self.read_device(number, (*device)?);
            let its = xid_events.iter().filter(|xid_event| Some(xid_event.device) == *device);
            its.for_each(|xid_event| reading.report(format!("Xid {}", xid_event.xid)));
            Some(reading)
        };
        Ok((0..).zip(&self.devices).filter_map(read).collect())
    }
}
