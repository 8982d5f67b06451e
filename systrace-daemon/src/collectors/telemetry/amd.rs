//! AMD's devices, through the files of amdgpu and KFD in `/sys`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use systrace_recording::device::Gauge;

use super::{
    kfd::{Events, THERMAL},
    reader::{Driver, Reading},
};

pub const KFD: &str = "sys/class/kfd/kfd";
/// The driver does not say when it throttles for power.
const POWER_CAP_SHARE: f64 = 0.98;

struct Gpu {
    /// KFD's id for it.
    id: u64,
    /// The folder of its PCI device.
    folder: PathBuf,
    events: Option<Events>,
}

struct Amd {
    root: PathBuf,
    /// In the order in which ROCm numbers them.
    gpus: Vec<Gpu>,
}

pub fn open(root: &Path) -> Option<Box<dyn Driver>> {
    let mut nodes = entries(&root.join(KFD).join("topology/nodes"));
    nodes.sort_by_key(|node| name_as_number(node));
    let gpu = |node: &PathBuf| {
        // A CPU node has the id 0.
        let id = number(&node.join("gpu_id")).filter(|&id| id != 0)?;
        let minor = field(&node.join("properties"), "drm_render_minor")?;
        let folder = root.join(format!("sys/class/drm/renderD{minor}/device"));
        Some(Gpu { id, folder, events: Events::open(&root.join("dev/kfd"), id as u32).ok() })
    };
    let gpus: Vec<_> = nodes.iter().filter_map(gpu).collect();
    (!gpus.is_empty()).then(|| Box::new(Amd { root: root.into(), gpus }) as _)
}

impl Driver for Amd {
    fn read(&mut self) -> Result<Vec<Reading>> {
        let driver = text(&self.root.join("sys/module/amdgpu/version"));
        let driver = driver
            .or_else(|| Some(format!("Linux {}", text(Path::new("/proc/sys/kernel/osrelease"))?)));
        let processes = entries(&self.root.join(KFD).join("proc"));
        let read = |(index, gpu): (u32, &mut Gpu)| Reading {
            driver: driver.clone().unwrap_or_default(),
            ..gpu.read(index, &processes)
        };
        Ok((0..).zip(&mut self.gpus).map(read).collect())
    }
}

impl Gpu {
    fn read(&mut self, index: u32, processes: &[PathBuf]) -> Reading {
        let mut reading = Reading::new(index);
        let file = |name: &str| self.folder.join(name);
        let model = text(&file("product_name"));
        reading.model =
            model.or_else(|| Some(format!("AMD {}", text(&file("device"))?))).unwrap_or_default();
        reading.bus_id = value_of(&file("uevent"), "PCI_SLOT_NAME=").unwrap_or_default();
        reading.memory_bytes = number(&file("mem_info_vram_total")).unwrap_or(0);
        reading.set(Gauge::MemoryUsed, number(&file("mem_info_vram_used")), 1.0);
        reading.set(Gauge::Utilisation, number(&file("gpu_busy_percent")), 1.0);
        let is_count = |path: &PathBuf| path.to_string_lossy().ends_with("_err_count");
        let counts = entries(&file("ras")).into_iter().filter(is_count);
        let errors = counts.filter_map(|it| field(&it, "ue:")).reduce(u64::saturating_add);
        reading.set(Gauge::Errors, errors, 1.0);

        let sensors = entries(&file("hwmon")).pop().unwrap_or_else(|| file("hwmon"));
        let first = |names: &[&str]| names.iter().find_map(|name| number(&sensors.join(name)));
        let power = first(&["power1_average", "power1_input"]);
        reading.set(Gauge::Power, power, 1e-6);
        // The hottest spot, or else the edge.
        reading.set(Gauge::Temperature, first(&["temp2_input", "temp1_input"]), 1e-3);
        reading.set(Gauge::Clock, first(&["freq1_input"]), 1e-6);
        reading.set(Gauge::MemoryClock, first(&["freq2_input"]), 1e-6);

        let limit = first(&["power1_cap"]).filter(|&limit| limit > 0);
        let is_capped =
            power.zip(limit).map(|(power, limit)| power as f64 >= POWER_CAP_SHARE * limit as f64);
        reading.incidents =
            self.events.as_mut().map(|it| it.read(reading.time_ns)).unwrap_or_default();
        let is_hot =
            reading.incidents.extract_if(.., |incident| incident.name == THERMAL).count() > 0;
        let capped = (is_capped == Some(true)).then_some("inferred: at its power limit");
        let reasons = is_hot.then_some("temperature").into_iter().chain(capped).map(String::from);
        let is_known = self.events.is_some() || is_capped.is_some();
        reading.throttles = is_known.then(|| reasons.collect());

        // Each process has a file for every device.
        let held = |folder: &PathBuf| {
            let bytes =
                number(&folder.join(format!("vram_{}", self.id))).filter(|&bytes| bytes > 0)?;
            Some((name_as_number(folder)?, Some(bytes)))
        };
        reading.processes = processes.iter().filter_map(held).collect();
        reading
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn name_as_number(path: &Path) -> Option<u32> {
    path.file_name()?.to_str()?.parse().ok()
}

fn text(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

fn number(path: &Path) -> Option<u64> {
    text(path)?.parse().ok()
}

/// The rest of the line that starts with `key`.
fn value_of(path: &Path, key: &str) -> Option<String> {
    text(path)?.lines().find_map(|line| Some(line.strip_prefix(key)?.trim().into()))
}

fn field(path: &Path, key: &str) -> Option<u64> {
    value_of(path, key)?.parse().ok()
}
