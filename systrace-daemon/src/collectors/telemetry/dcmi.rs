//! Ascend's devices, through DCMI.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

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
const MAX_DEVICES: usize = 64;
/// The call is not told the size of its array. Its driver has room for 64.
const MAX_PROCESSES: usize = 1024;
const MAX_ERRORS: usize = 128;
/// The status of a call for a device that does not answer, and the health of one that is gone.
const NOT_READY: i32 = -8012;
const NOT_LISTED: u32 = u32::MAX;
/// A device that is starting is not ready for a moment either.
const MAX_SILENCES: u32 = 5;
const AI_CORE_USE: i32 = 2;
const HBM: u32 = 2;
const CLOCK_NOW: u32 = 7;
const CLOCK_RATED: u32 = 9;
const MIB: u64 = 1 << 20;
/// DCMI does not say whether a device is throttled. An idle one lowers its clock by itself.
const BUSY_PERCENT: u32 = 50;
const THROTTLED_CLOCK_SHARE: f64 = 0.95;

/// `dcmi_chip_info_v2`, of which `dcmi_chip_info` is the start.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct Chip {
    family: [u8; 32],
    name: [u8; 32],
    _version: [u8; 32],
    _cores: u32,
    _product: [u8; 32],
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

/// How DCMI names a device. Ascend 950 has only the second interface, and earlier ones the first.
#[derive(Clone, Copy)]
enum Address {
    OnCard { card: i32, place: i32 },
    Numbered(i32),
}

/// Calls a function about one device, in whichever interface that has. The two differ only in how
/// they name it.
macro_rules! ask {
    ($how:ident, $library:expr, $address:expr, $first:ident | $second:ident($($value:expr => $type:ty),*) $(-> $answer:ty)?) => {
        match $address {
            Address::OnCard { card, place } => {
                $how!($library, $first(card => i32, place => i32 $(, $value => $type)*) $(-> $answer)?)
            }
            Address::Numbered(id) => $how!($library, $second(id => i32 $(, $value => $type)*) $(-> $answer)?),
        }
    };
}

struct Dcmi {
    library: Library,
    devices: Vec<Device>,
}

struct Device {
    address: Address,
    /// Those that it last had. What it has at the first reading, such as a port without a cable,
    /// has no known time.
    error_codes: Option<BTreeSet<u32>>,
    /// How many readings in a row it has not answered.
    silences: u32,
}

pub fn open(root: &Path) -> Result<Option<Box<dyn Driver>>> {
    let Some(library) = load(root, &DRIVER_FOLDERS, "libdcmi.so")? else { return Ok(None) };
    let status = call!(library, dcmi_init()).context("DCMI has no dcmi_init")?;
    let (mut count, mut ids, room) = (0, [0; MAX_DEVICES], MAX_DEVICES as i32);
    let addresses = if status == 0 {
        let status = call!(
            library,
            dcmi_get_card_list(&raw mut count => *mut i32, ids.as_mut_ptr() => *mut i32, room => i32)
        );
        ensure!(status == Some(0), "DCMI lists no cards");
        let on_card = |&card: &i32| {
            let count = query!(library, dcmi_get_device_num_in_card(card => i32) -> i32);
            (0..count.unwrap_or(0)).map(move |place| Address::OnCard { card, place })
        };
        Vec::from_iter(ids.iter().take(count as usize).flat_map(on_card))
    } else {
        let second = call!(library, dcmiv2_init());
        let second = second.with_context(|| format!("dcmi_init failed with status {status}"))?;
        ensure!(
            second == 0,
            "dcmi_init failed with status {status}, and dcmiv2_init with {second}"
        );
        let status = call!(
            library,
            dcmiv2_get_device_list(ids.as_mut_ptr() => *mut i32, &raw mut count => *mut i32, room => i32)
        );
        ensure!(status == Some(0), "DCMI lists no devices");
        ids.into_iter().take(count as usize).map(Address::Numbered).collect()
    };
    let devices = addresses
        .into_iter()
        .map(|address| Device { address, error_codes: None, silences: 0 })
        .collect();
    Ok(Some(Box::new(Dcmi { library, devices })))
}

/// A reading with all that names the device. `index` is its place in DCMI's list.
fn identify(library: &Library, index: u32, address: Address) -> Reading {
    let (mut reading, mut driver) = (Reading::new(index), [0_u8; 256]);
    match address {
        Address::OnCard { card, place } => {
            call!(library, dcmi_get_device_logic_id(&raw mut reading.number => *mut u32, card => i32, place => i32));
            call!(library, dcmi_get_driver_version(driver.as_mut_ptr() => *mut u8, 256 => u32));
            reading.physical_id =
                query!(library, dcmi_get_device_phyid_from_logicid(reading.number => u32) -> u32);
        }
        Address::Numbered(id) => {
            reading.number = id.cast_unsigned();
            call!(library, dcmiv2_get_driver_version(driver.as_mut_ptr() => *mut u8, 256 => u32));
            reading.physical_id =
                query!(library, dcmiv2_get_chip_phy_id_by_dev_id(id => i32) -> u32);
        }
    }
    reading.driver = text(&driver);
    let chip = ask!(query, library, address, dcmi_get_device_chip_info | dcmiv2_get_device_chip_info() -> Chip);
    if let Some(Chip { family, name, .. }) = chip {
        reading.model = format!("{} {}", text(&family), text(&name));
    }
    let pci = ask!(query, library, address, dcmi_get_device_pcie_info_v2 | dcmiv2_get_device_pcie_info() -> Pci);
    if let Some(Pci { domain, bus, device, function, .. }) = pci {
        reading.bus_id = format!("{domain:04x}:{bus:02x}:{device:02x}.{function}");
    }
    reading
}

fn read_gauges(library: &Library, address: Address, reading: &mut Reading) {
    let memory = ask!(query, library, address, dcmi_get_device_hbm_info | dcmiv2_get_device_hbm_info() -> Memory);
    reading.memory_bytes = memory.map_or(0, |memory| memory.total_mib.saturating_mul(MIB));
    reading.set(Gauge::MemoryUsed, memory.map(|memory| memory.used_mib), MIB as f64);
    reading.set(Gauge::MemoryClock, memory.map(|memory| memory.clock), 1.0);
    let busy = ask!(
        query, library, address,
        dcmi_get_device_utilization_rate | dcmiv2_get_device_utilization_rate(AI_CORE_USE => i32) -> u32
    );
    reading.set(Gauge::Utilisation, busy, 1.0);
    let power = ask!(query, library, address, dcmi_get_device_power_info | dcmiv2_get_device_power_info() -> i32);
    reading.set(Gauge::Power, power, 0.1);
    let heat = ask!(query, library, address, dcmi_get_device_temperature | dcmiv2_get_device_temperature() -> i32);
    reading.set(Gauge::Temperature, heat, 1.0);
    let ecc = ask!(query, library, address, dcmi_get_device_ecc_info | dcmiv2_get_device_ecc_info(HBM => u32) -> Ecc);
    reading.set(Gauge::Errors, ecc.map(|ecc| ecc.uncorrected), 1.0);
    let [clock, rated] = [CLOCK_NOW, CLOCK_RATED].map(|which| {
        ask!(query, library, address, dcmi_get_device_frequency | dcmiv2_get_device_frequency(which => u32) -> u32)
    });
    reading.set(Gauge::Clock, clock, 1.0);
    reading.throttles = clock.zip(rated).zip(busy).map(|((clock, rated), busy)| {
        let is_throttled =
            busy >= BUSY_PERCENT && f64::from(clock) < THROTTLED_CLOCK_SHARE * f64::from(rated);
        Vec::from_iter(is_throttled.then(|| "inferred: busy below its rated clock".into()))
    });
}

fn processes(library: &Library, address: Address) -> BTreeMap<u32, Option<u64>> {
    let (mut all, mut count) = (vec![ProcessInfo::zeroed(); MAX_PROCESSES], 0);
    let status = ask!(
        call, library, address,
        dcmi_get_device_resource_info | dcmiv2_get_device_proc_mem_info(
            all.as_mut_ptr() => *mut ProcessInfo, &raw mut count => *mut i32
        )
    );
    let listed = all.iter().take(if status == Some(0) { count as usize } else { 0 });
    listed.filter(|user| user.pid != 0).map(|user| (user.pid, Some(user.bytes))).collect()
}

/// The call's status, and its answer.
fn health(library: &Library, address: Address) -> (Option<i32>, u32) {
    let mut health = 0;
    let status = ask!(
        call, library, address, dcmi_get_device_health | dcmiv2_get_device_health(&raw mut health => *mut u32)
    );
    (status, health)
}

fn error_codes(library: &Library, address: Address) -> Option<BTreeSet<u32>> {
    let (mut codes, mut count) = ([0; MAX_ERRORS], 0);
    let status = ask!(
        call, library, address,
        dcmi_get_device_errorcode_v2 | dcmiv2_get_device_error_code_list(
            &raw mut count => *mut i32, codes.as_mut_ptr() => *mut u32, MAX_ERRORS as u32 => u32
        )
    );
    (status == Some(0)).then(|| codes.into_iter().take(count as usize).collect())
}

impl Device {
    fn read(&mut self, library: &Library, index: u32) -> Reading {
        let mut reading = identify(library, index, self.address);
        read_gauges(library, self.address, &mut reading);
        reading.processes = processes(library, self.address);

        let health = health(library, self.address);
        reading.is_lost = health == (Some(0), NOT_LISTED);
        self.silences =
            if health.0 == Some(NOT_READY) { self.silences.saturating_add(1) } else { 0 };
        if self.silences == MAX_SILENCES {
            reading.report("not ready".into());
        }
        if let Some(codes) = error_codes(library, self.address) {
            let new = self.error_codes.iter().flat_map(|before| codes.difference(before));
            new.for_each(|code| reading.report(format!("error {code:#x}")));
            self.error_codes = Some(codes);
        }
        reading
    }
}

impl Driver for Dcmi {
    fn read(&mut self) -> Result<Vec<Reading>> {
        Ok((0..).zip(&mut self.devices).map(|(index, it)| it.read(&self.library, index)).collect())
    }
}
