//! The process that reads one vendor's devices, and writes a line of JSON each second.

use std::{
    collections::BTreeMap,
    io::{self, Write as _},
    path::{Path, PathBuf},
    process::ExitCode,
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result};
use libloading::Library;
use nix::sys::{prctl, signal::Signal};
use serde::{Deserialize, Serialize};
use systrace_recording::device::Gauge;

use super::{amd, dcmi, gpm, nvml};
use crate::clock;

pub const OPTION: &str = "telemetry-reader";
/// A vendor's library may print too.
pub const PREFIX: &str = "systrace-telemetry ";
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, clap::ValueEnum)]
pub enum Source {
    Amd,
    Ascend,
    Nvidia,
    NvidiaCounters,
}

/// One reading of one device. What the driver does not report is empty or absent.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Reading {
    pub number: u32,
    pub time_ns: u64,
    pub model: String,
    pub bus_id: String,
    /// What Ascend's driver calls it in the kernel's log.
    pub physical_id: Option<u32>,
    pub memory_bytes: u64,
    pub driver: String,
    pub gauges: BTreeMap<Gauge, f64>,
    /// The reasons why its clock is throttled.
    pub throttles: Option<Vec<String>>,
    /// By pid on the host, the memory of those that use it.
    pub processes: BTreeMap<u32, Option<u64>>,
    /// Since the last reading.
    pub incidents: Vec<Incident>,
    pub link: Option<Link>,
    /// The best link that the device and its slot allow.
    pub best_link: Option<Link>,
    /// What keeps it from retiring memory that has failed.
    pub bad_memory: Option<String>,
    pub is_lost: bool,
}

/// A device's PCIe link. Its generation is 0 if that is not known.
#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
pub struct Link {
    pub lanes: u32,
    pub generation: u32,
}

/// Something that a driver reports.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Incident {
    pub time_ns: u64,
    pub name: String,
    /// Absent if it concerns all that use the device.
    pub pid: Option<u32>,
}

pub type Line = Result<Vec<Reading>, String>;

pub trait Driver {
    fn read(&mut self) -> Result<Vec<Reading>>;
}

impl Source {
    pub fn title(self) -> &'static str {
        match self {
            Self::Amd => "AMD telemetry",
            Self::Ascend => "Ascend telemetry",
            Self::Nvidia => "NVIDIA telemetry",
            Self::NvidiaCounters => "NVIDIA's hardware counters",
        }
    }

    /// The folders with the dependencies of the vendor's library.
    pub fn library_path(self, root: &Path) -> Vec<PathBuf> {
        let folders = if self == Self::Ascend { &dcmi::DRIVER_FOLDERS[..] } else { &[] };
        folders.iter().map(|folder| root.join(folder)).collect()
    }
}

impl Link {
    pub fn best(self, other: Self) -> Self {
        Self {
            lanes: self.lanes.max(other.lanes),
            generation: self.generation.max(other.generation),
        }
    }
}

impl std::fmt::Display for Link {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self { generation: 0, lanes } => write!(out, "PCIe x{lanes}"),
            Self { generation, lanes } => write!(out, "PCIe {generation} x{lanes}"),
        }
    }
}

impl Reading {
    pub fn pci_file(&self, root: &Path, name: &str) -> PathBuf {
        root.join("sys/bus/pci/devices").join(&self.bus_id).join(name)
    }

    /// Asks the kernel for the width of its link, if its driver does not tell.
    fn with_link(self, root: &Path) -> Self {
        let read = || std::fs::read_to_string(self.pci_file(root, "current_link_width")).ok();
        let lanes = || read()?.trim().parse().ok().filter(|lanes| (1..=32).contains(lanes));
        let link = self.link.or_else(|| Some(Link { lanes: lanes()?, generation: 0 }));
        Self { link, ..self }
    }

    pub fn new(number: u32) -> Self {
        Self { number, time_ns: clock::now_ns(), ..Self::default() }
    }

    /// `scale` gives the gauge's unit.
    pub fn set(&mut self, gauge: Gauge, value: Option<impl Into<i128>>, scale: f64) {
        self.gauges.extend(value.map(|value| (gauge, value.into() as f64 * scale)));
    }

    pub fn report(&mut self, name: String) {
        self.incidents.push(Incident { time_ns: self.time_ns, name, pid: None });
    }
}

/// It exits at once with success on a host without that vendor's devices.
pub fn read(source: Source, root: &Path) -> ExitCode {
    // A call that hangs must not outlast the daemon.
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    let run = || -> Result<()> {
        let driver = match source {
            Source::Amd => amd::open(root),
            Source::Ascend => dcmi::open(root)?,
            Source::Nvidia => nvml::open(root)?,
            Source::NvidiaCounters => gpm::open(root)?,
        };
        let Some(mut driver) = driver else { return Ok(()) };
        loop {
            write(&Ok(driver.read()?.into_iter().map(|it| it.with_link(root)).collect()))?;
            thread::sleep(PERIOD);
        }
    };
    let Err(error) = run() else { return ExitCode::SUCCESS };
    let _ = write(&Err(format!("{error:#}")));
    ExitCode::FAILURE
}

fn write(line: &Line) -> Result<()> {
    Ok(writeln!(io::stdout(), "\n{PREFIX}{}", serde_json::to_string(line)?)?)
}

/// From where the loader finds it, or else the usual places below `root`. `None` if it is nowhere.
#[expect(unsafe_code, reason = "loading a library runs its code")]
pub fn load(root: &Path, folders: &[&str], name: &str) -> Result<Option<Library>> {
    let debians = format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    // The GPU Operator mounts the root of its driver's container there.
    let operators = format!("run/nvidia/driver/{debians}");
    let folders = folders.iter().copied().chain([&operators, &debians, "usr/lib64", "usr/lib"]);
    let found = folders.map(|folder| root.join(folder).join(name)).find(|path| path.exists());
    // SAFETY: the library's initialisers can harm only the reader's process.
    let open = |path: &Path| unsafe { Library::new(path) };
    let by_name = (root == Path::new("/")).then(|| open(Path::new(name)).ok()).flatten();
    match (by_name, found) {
        (None, Some(path)) => {
            open(&path).map(Some).with_context(|| format!("{name} cannot be loaded"))
        }
        (library, _) => Ok(library),
    }
}

/// Calls a function of a vendor's library, and gives its status, or `None` if there is no such
/// function. Each argument is followed by its type in the vendor's header.
macro_rules! call {
    ($library:expr, $name:ident($($value:expr => $type:ty),*)) => {{
        #[expect(unsafe_code, reason = "it is a C library")]
        // SAFETY: the types are the header's, and a fault ends only the reader's process.
        let function = unsafe {
            $library.get::<extern "C" fn($($type),*) -> i32>(stringify!($name).as_bytes())
        };
        function.ok().map(|function| function($($value),*))
    }};
}

/// Calls a function whose last argument is an output, and gives that output if the call succeeds.
macro_rules! query {
    ($library:expr, $name:ident($($value:expr => $type:ty),*) -> $answer:ty) => {{
        let mut answer = <$answer as bytemuck::Zeroable>::zeroed();
        let status = call!($library, $name($($value => $type,)* &raw mut answer => *mut $answer));
        (status == Some(0)).then_some(answer)
    }};
}

pub(super) use {call, query};

/// A C string that may fill its array.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).trim().into()
}
