//! What telemetry reads of a device.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Event, Kind, arg};

/// A gauge is recorded as a counter with a name such as `device 0 power`.
#[derive(
    Clone, Copy, Debug, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize,
)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the names say it")]
pub enum Gauge {
    /// The share of the time in which it had work.
    Utilisation,
    /// The memory that all processes use.
    MemoryUsed,
    /// The memory that the traced process uses.
    ProcessMemory,
    Power,
    Temperature,
    /// The clock of the compute units.
    Clock,
    MemoryClock,
    /// 1 while something holds its clock down.
    Throttled,
    /// Errors in its memory that could not be corrected, since the driver started.
    Errors,
    /// The share of its multiprocessors that had work. From here on, they are hardware counters.
    SmActivity,
    /// The share of the threads that its multiprocessors have room for.
    SmOccupancy,
    TensorActivity,
    MemoryBandwidth,
    PcieSent,
    PcieReceived,
    NvlinkSent,
    NvlinkReceived,
}

const ALL: [(Gauge, &str, &str); 17] = [
    (Gauge::Utilisation, "utilisation", "%"),
    (Gauge::MemoryUsed, "memory used", "bytes"),
    (Gauge::ProcessMemory, "process memory", "bytes"),
    (Gauge::Power, "power", "W"),
    (Gauge::Temperature, "temperature", "°C"),
    (Gauge::Clock, "clock", "MHz"),
    (Gauge::MemoryClock, "memory clock", "MHz"),
    (Gauge::Throttled, "throttled", "flag"),
    (Gauge::Errors, "errors", "count"),
    (Gauge::SmActivity, "SM activity", "%"),
    (Gauge::SmOccupancy, "SM occupancy", "%"),
    (Gauge::TensorActivity, "tensor activity", "%"),
    (Gauge::MemoryBandwidth, "memory bandwidth", "%"),
    (Gauge::PcieSent, "PCIe sent", "bytes/s"),
    (Gauge::PcieReceived, "PCIe received", "bytes/s"),
    (Gauge::NvlinkSent, "NVLink sent", "bytes/s"),
    (Gauge::NvlinkReceived, "NVLink received", "bytes/s"),
];

impl Gauge {
    /// The counter event for one reading.
    pub fn reading(self, process: u32, device: u32, time_ns: u64, value: f64) -> Event {
        let (_, name, unit) = ALL[self as usize];
        let (name, kind) =
            (format!("device {device} {name}"), Kind::Counter { value, unit: unit.into() });
        let mut event = Event::new(process, 0, time_ns, name.into(), kind);
        event.set(arg::DEVICE, u64::from(device));
        event
    }

    /// The gauge in percent that has this name, such as `SM activity`.
    pub fn percent_named(name: &str) -> Option<Self> {
        ALL.iter().find(|&&(_, its, unit)| (its, unit) == (name, "%")).map(|&(gauge, ..)| gauge)
    }

    /// The gauge that a counter of that name reads.
    pub fn named(counter: &str) -> Option<Self> {
        let (_, name) = counter.strip_prefix("device ")?.split_once(' ')?;
        ALL.iter().find(|(_, its, _)| *its == name).map(|&(gauge, ..)| gauge)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_is_known_by_its_counters_name() {
        for (gauge, ..) in ALL {
            assert_eq!(Gauge::named(&gauge.reading(1, 12, 0, 0.0).name), Some(gauge));
        }
    }
}
