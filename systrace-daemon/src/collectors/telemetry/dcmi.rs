//! Ascend's devices, through DCMI.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context as _, Result, ensure};
use bytemuck::Zeroable;
use libloading::Library;
use systrace_recording::device::Gauge;

use super::reader::{Driver, Reading, call, load, query, text};

pub const DRIVER_FOLDERS: [&str; 3] = [
    "usr/local/dcmi",
    "usr/local/Ascend/driver/lib64/driver",
    "usr/local/Ascend/driver/lib64/common",
];
const MAX_CARDS: usize = 64;
/// The call is not told the size of its array. Its driver has room for 32.
const MAX_PROCESSES: usize = 1024;
const MAX_ERRORS: usize = 128;
const AI_CORE_USE: i32 = 2;
const HBM: u32 = 2;
const CLOCK_NOW: u32 = 7;
const CLOCK_RATED: u32 = 9;
const MIB: u64 = 1 << 20;
/// DCMI does not say whether a device is throttled. An idle one lowers its clock by itself.
const BUSY_PERCENT: u32 = 50;
const THROTTLED_CLOCK_SHARE: f64 = 0.95;

/// `dcmi_chip_info`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Chip {
    family: [u8; 32],
    name: [u8; 32],
    _version: [u8; 32],
    _cores: u32,
}

/// `dcmi_pcie_info_all`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Pci {
    _ids: [u32; 4],
    domain: u32,
    bus: u32,
    device: u32,
    function: u32,
    _reserved: [u8; 32],
}

/// `dcmi_hbm_info`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Memory {
    total_mib: u64,
    clock: u32,
    used_mib: u64,
    _rest: [u32; 2],
}

/// `dcmi_ecc_info`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Ecc {
    _corrected: [u32; 2],
    uncorrected: u32,
    _rest: [u32; 4],
}

/// `dcmi_proc_mem_info`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct ProcessInfo {
    pid: u32,
    bytes: u64,
}

struct Dcmi {
    library: Library,
    /// Each one's card, its place on that, and the error codes that it last had.
    devices: Vec<(i32, i32, BTreeSet<u32>)>,
}

pub fn open(root: &Path) -> Result<Option<Box<dyn Driver>>> {
    let Some(library) = load(root, &DRIVER_FOLDERS, "libdcmi.so")? else { return Ok(None) };
    let status = call!(library, dcmi_init()).context("DCMI has no dcmi_init")?;
    ensure!(status == 0, "dcmi_init failed with status {status}");
    let (mut count, mut cards) = (0, [0; MAX_CARDS]);
    let status = call!(
        library,
        dcmi_get_card_list(&raw mut count => *mut u32, cards.as_mut_ptr() => *mut i32, MAX_CARDS as i32 => i32)
    );
    ensure!(status == Some(0), "DCMI lists no cards");
    let on_card = |&card: &i32| {
        let count = query!(library, dcmi_get_device_num_in_card(card => i32) -> i32);
        (0..count.unwrap_or(0)).map(move |place| (card, place, BTreeSet::new()))
    };
    let devices = cards.iter().take(count as usize).flat_map(on_card).collect();
    Ok(Some(Box::new(Dcmi { library, devices })))
}

fn read_device(library: &Library, index: u32, card: i32, place: i32) -> Reading {
    let mut number = index;
    call!(library, dcmi_get_device_logic_id(&raw mut number => *mut u32, card => i32, place => i32));
    let (mut reading, mut driver) = (Reading::new(number), [0_u8; 256]);
    call!(library, dcmi_get_driver_version(driver.as_mut_ptr() => *mut u8, 256 => u32));
    reading.driver = text(&driver);
    if let Some(chip) =
        query!(library, dcmi_get_device_chip_info(card => i32, place => i32) -> Chip)
    {
        reading.model = format!("{} {}", text(&chip.family), text(&chip.name));
    }
    if let Some(pci) =
        query!(library, dcmi_get_device_pcie_info_v2(card => i32, place => i32) -> Pci)
    {
        let Pci { domain, bus, device, function, .. } = pci;
        reading.bus_id = format!("{domain:04x}:{bus:02x}:{device:02x}.{function}");
    }

    let memory = query!(library, dcmi_get_device_hbm_info(card => i32, place => i32) -> Memory);
    reading.memory_bytes = memory.map_or(0, |memory| memory.total_mib.saturating_mul(MIB));
    reading.set(Gauge::MemoryUsed, memory.map(|memory| memory.used_mib), MIB as f64);
    reading.set(Gauge::MemoryClock, memory.map(|memory| memory.clock), 1.0);
    let busy = query!(library, dcmi_get_device_utilization_rate(card => i32, place => i32, AI_CORE_USE => i32) -> u32);
    reading.set(Gauge::Utilisation, busy, 1.0);
    let power = query!(library, dcmi_get_device_power_info(card => i32, place => i32) -> i32);
    reading.set(Gauge::Power, power, 0.1);
    let temperature =
        query!(library, dcmi_get_device_temperature(card => i32, place => i32) -> i32);
    reading.set(Gauge::Temperature, temperature, 1.0);
    let ecc =
        query!(library, dcmi_get_device_ecc_info(card => i32, place => i32, HBM => u32) -> Ecc);
    reading.set(Gauge::Errors, ecc.map(|ecc| ecc.uncorrected), 1.0);
    let [clock, rated] = [CLOCK_NOW, CLOCK_RATED]
        .map(|which| query!(library, dcmi_get_device_frequency(card => i32, place => i32, which => u32) -> u32));
    reading.set(Gauge::Clock, clock, 1.0);
    reading.throttles = clock.zip(rated).zip(busy).map(|((clock, rated), busy)| {
        let is_throttled =
            busy >= BUSY_PERCENT && f64::from(clock) < THROTTLED_CLOCK_SHARE * f64::from(rated);
        Vec::from_iter(is_throttled.then(|| "inferred: busy below its rated clock".into()))
    });

    let (mut processes, mut count) = (vec![ProcessInfo::zeroed(); MAX_PROCESSES], 0);
    let status = call!(
        library,
        dcmi_get_device_resource_info(
            card => i32, place => i32, processes.as_mut_ptr() => *mut ProcessInfo, &raw mut count => *mut u32
        )
    );
    let processes = processes.iter().take(if status == Some(0) { count as usize } else { 0 });
    let processes = processes.filter(|user| user.pid != 0);
    reading.processes = processes.map(|user| (user.pid, Some(user.bytes))).collect();
    reading
}

fn error_codes(library: &Library, card: i32, place: i32) -> BTreeSet<u32> {
    let (mut codes, mut count) = ([0; MAX_ERRORS], 0);
    call!(
        library,
        dcmi_get_device_errorcode_v2(
            card => i32,
            place => i32,
            &raw mut count => *mut u32,
            codes.as_mut_ptr() => *mut u32,
            MAX_ERRORS as u32 => u32
        )
    );
    codes.into_iter().take(count as usize).collect()
}

impl Driver for Dcmi {
    fn read(&mut self) -> Result<Vec<Reading>> {
        let read = |(index, (card, place, known)): (u32, &mut (i32, i32, BTreeSet<u32>))| {
            let mut reading = read_device(&self.library, index, *card, *place);
            let before = std::mem::replace(known, error_codes(&self.library, *card, *place));
            known.difference(&before).for_each(|code| reading.report(format!("error {code:#x}")));
            reading
        };
        Ok((0..).zip(&mut self.devices).map(read).collect())
    }
}
