//! NVIDIA's devices, through NVML.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use bytemuck::Zeroable;
use libloading::Library;
use systrace_recording::device::Gauge;

use super::reader::{Driver, Reading, ask, call, load, text};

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
struct User {
    pid: u32,
    bytes: u64,
    _instances: [u32; 2],
}

/// `nvmlEventData_t`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Alarm {
    device: Handle,
    _kind: u64,
    xid: u64,
    _instances: [u32; 2],
}

struct Nvml {
    library: Library,
    /// `None` for one that has fallen off the bus.
    devices: Vec<Option<Handle>>,
    alarms: Option<Handle>,
}

pub fn open(root: &Path) -> Result<Option<Box<dyn Driver>>> {
    let Some(library) = load(root, &FOLDERS, "libnvidia-ml.so.1")? else { return Ok(None) };
    let status = call!(library, nvmlInit_v2()).context("NVML has no nvmlInit_v2")?;
    ensure!(status != DRIVER_NOT_LOADED, "NVML is installed, but its driver is not loaded");
    ensure!(status == 0, "nvmlInit_v2 failed with status {status}");
    let count = ask!(library, nvmlDeviceGetCount_v2() -> u32).context("NVML lists no devices")?;
    let handle = |number| ask!(library, nvmlDeviceGetHandleByIndex_v2(number => u32) -> Handle);
    let devices: Vec<_> = (0..count).map(handle).collect();
    let alarms = ask!(library, nvmlEventSetCreate() -> Handle);
    for (&device, set) in devices.iter().flatten().filter_map(|device| Some((device, alarms?))) {
        call!(library, nvmlDeviceRegisterEvents(device => Handle, XID_EVENTS => u64, set => Handle));
    }
    Ok(Some(Box::new(Nvml { library, devices, alarms })))
}

impl Nvml {
    fn read_device(&self, number: u32, device: Handle) -> Reading {
        let (library, mut reading) = (&self.library, Reading::new(number));
        let (mut model, mut driver) = ([0_u8; 96], [0_u8; 96]);
        call!(library, nvmlDeviceGetName(device => Handle, &raw mut model => *mut [u8; 96], 96 => u32));
        call!(library, nvmlSystemGetDriverVersion(&raw mut driver => *mut [u8; 96], 96 => u32));
        (reading.model, reading.driver) = (text(&model), text(&driver));
        if let Some(pci) = ask!(library, nvmlDeviceGetPciInfo_v3(device => Handle) -> Pci) {
            reading.bus_id = format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
        }

        let memory = ask!(library, nvmlDeviceGetMemoryInfo(device => Handle) -> Memory);
        reading.memory_bytes = memory.map_or(0, |memory| memory.total);
        reading.set(Gauge::MemoryUsed, memory.map(|memory| memory.used), 1.0);
        let busy = ask!(library, nvmlDeviceGetUtilizationRates(device => Handle) -> [u32; 2]);
        reading.set(Gauge::Utilisation, busy.map(|[compute, _]| compute), 1.0);
        reading.set(
            Gauge::Power,
            ask!(library, nvmlDeviceGetPowerUsage(device => Handle) -> u32),
            1e-3,
        );
        let heat = ask!(library, nvmlDeviceGetTemperature(device => Handle, TEMPERATURE_GPU => u32) -> u32);
        reading.set(Gauge::Temperature, heat, 1.0);
        for (gauge, clock) in [(Gauge::Clock, CLOCK_SM), (Gauge::MemoryClock, CLOCK_MEMORY)] {
            let speed =
                ask!(library, nvmlDeviceGetClockInfo(device => Handle, clock => u32) -> u32);
            reading.set(gauge, speed, 1.0);
        }
        let errors = ask!(
            library,
            nvmlDeviceGetTotalEccErrors(device => Handle, UNCORRECTED => u32, VOLATILE => u32) -> u64
        );
        reading.set(Gauge::Errors, errors, 1.0);
        let reasons = ask!(library, nvmlDeviceGetCurrentClocksEventReasons(device => Handle) -> u64)
            .or_else(|| ask!(library, nvmlDeviceGetCurrentClocksThrottleReasons(device => Handle) -> u64));
        reading.throttles = reasons.map(|bits| {
            let set = THROTTLES.iter().filter(|(bit, _)| bits & bit != 0);
            let mut reasons: Vec<_> = set.map(|(_, reason)| reason.to_string()).collect();
            reasons.dedup();
            reasons
        });

        let (mut users, mut count) = (vec![User::zeroed(); MAX_PROCESSES], MAX_PROCESSES as u32);
        let status = call!(
            library,
            nvmlDeviceGetComputeRunningProcesses_v3(
                device => Handle, &raw mut count => *mut u32, users.as_mut_ptr() => *mut User
            )
        );
        let users = users.iter().take(if status == Some(0) { count as usize } else { 0 });
        reading.processes =
            users.map(|it| (it.pid, Some(it.bytes).filter(|&it| it != NOT_AVAILABLE))).collect();
        reading
    }

    fn next_alarm(&self) -> Option<Alarm> {
        let mut alarm = Alarm::zeroed();
        let set = self.alarms?;
        let status = call!(self.library, nvmlEventSetWait_v2(set => Handle, &raw mut alarm => *mut Alarm, 0 => u32));
        (status == Some(0)).then_some(alarm)
    }
}

impl Driver for Nvml {
    fn read(&mut self) -> Result<Vec<Reading>> {
        let alarms: Vec<_> = std::iter::from_fn(|| self.next_alarm()).take(MAX_EVENTS).collect();
        let read = |(number, device): (u32, &Option<Handle>)| {
            let mut reading = self.read_device(number, (*device)?);
            let its = alarms.iter().filter(|alarm| Some(alarm.device) == *device);
            its.for_each(|alarm| reading.report(format!("Xid {}", alarm.xid)));
            Some(reading)
        };
        Ok((0..).zip(&self.devices).filter_map(read).collect())
    }
}
