//! The devices of one job's ranks, as tables.

use std::{collections::BTreeMap, fmt};

use bytesize::ByteSize;
use systrace_analysis::report::{
    RankReport,
    device::{Activity, Reading, Telemetry},
    device_time::DeviceUse,
};
use systrace_recording::{Printable, device::Gauge};

use crate::table::Table;

const KERNELS: usize = 5;
const MAX_NAME_CHARS: usize = 100;

/// Writes nothing if nothing is known of the devices.
pub fn write(out: &mut fmt::Formatter<'_>, ranks: &[&RankReport]) -> fmt::Result {
    let active =
        Vec::from_iter(ranks.iter().filter_map(|&it| Some((it, it.device_activity.as_ref()?))));
    if !active.is_empty() {
        activity(out, &active)?;
        kernels(out, &active)?;
        host_while_idle(out, &active)?;
    }
    let read = Vec::from_iter(
        ranks.iter().flat_map(|&rank| rank.devices.iter().map(move |it| (rank, it))),
    );
    if read.is_empty() { Ok(()) } else { telemetry(out, &read) }
}

fn activity(out: &mut fmt::Formatter<'_>, ranks: &[(&RankReport, &Activity)]) -> fmt::Result {
    let mut table = Table::new(ranks);
    table.add("rank", |(rank, _)| rank.number());
    table.add("from", |(_, it)| Printable(&it.source).to_string());
    table.add_ms("span", |(_, it)| Some(it.span_ms));
    table.add_ms("busy", |(_, it)| Some(it.busy_ms));
    table.add_ms("idle", |(_, it)| Some(it.idle_ms));
    table.add("|", |_| "|".into());
    table.add_ms("kernels", |(_, it)| Some(it.kernels.ms));
    table.add_ms("copies", |(_, it)| Some(it.copies.ms));
    table.add_ms("collectives", |(_, it)| Some(it.collectives.ms));
    table.add_ms("exposed", |(_, it)| it.use_ms.get(&DeviceUse::ExposedCommunication).copied());
    let rate = |bytes: f64| format!("{}/s", ByteSize(bytes as u64).display().si());
    table.add("at", |(_, it)| it.collectives.bytes_per_second.map_or("-".into(), rate));
    write!(out, "\nMilliseconds on the device, in the last minute or the last import\n{table}")
}

/// The sums cover only the kernels that are among each rank's own top ones.
fn kernels(out: &mut fmt::Formatter<'_>, ranks: &[(&RankReport, &Activity)]) -> fmt::Result {
    let mut sums: BTreeMap<&str, (f64, u64)> = BTreeMap::new();
    for kernel in ranks.iter().flat_map(|(_, activity)| &activity.top_kernels) {
        let (ms, count) = sums.entry(&kernel.name).or_default();
        (*ms, *count) = (*ms + kernel.ms, *count + kernel.count);
    }
    let mut sums = Vec::from_iter(sums);
    sums.sort_by(|(_, (one, _)), (_, (other, _))| other.total_cmp(one));
    if !sums.is_empty() {
        writeln!(out, "\nTop kernels of those ranks\n{:>10}{:>9}{:>11}", "ms", "runs", "µs a run")?;
    }
    for (name, (ms, count)) in sums.into_iter().take(KERNELS) {
        let short = String::from_iter(name.chars().take(MAX_NAME_CHARS));
        let more = if short.len() < name.len() { "…" } else { "" };
        let each_us = 1e3 * ms / count as f64;
        writeln!(out, "{ms:>10.1}{count:>9}{each_us:>11.1}  {}{more}", Printable(&short))?;
    }
    Ok(())
}

fn host_while_idle(
    out: &mut fmt::Formatter<'_>,
    ranks: &[(&RankReport, &Activity)],
) -> fmt::Result {
    let known = ranks.iter().filter(|(_, it)| !it.host_while_idle.is_empty());
    let Some((rank, idlest)) = known.max_by(|one, other| one.1.idle_ms.total_cmp(&other.1.idle_ms))
    else {
        return Ok(());
    };
    writeln!(out, "\nWhat the host of {} did while its device was idle\n{:>10}", rank.who(), "ms")?;
    for work in &idlest.host_while_idle {
        let short = String::from_iter(work.name.chars().take(MAX_NAME_CHARS));
        writeln!(out, "{:>10.1}  {}", work.ms, Printable(&short))?;
    }
    Ok(())
}

fn telemetry(out: &mut fmt::Formatter<'_>, devices: &[(&RankReport, &Telemetry)]) -> fmt::Result {
    let mut table = Table::new(devices);
    table.add("rank", |(rank, _)| rank.number());
    table.add("device", |(_, it)| it.device.to_string());
    let mut add = |title, gauge, show: fn(&Reading) -> String| {
        table.add(title, |(_, it)| it.gauges.get(&gauge).map_or("-".into(), show));
    };
    add("used", Gauge::Utilisation, |it| format!("{:.0}%", it.mean));
    add("memory", Gauge::MemoryUsed, |it| ByteSize(it.max as u64).to_string());
    add("its own", Gauge::ProcessMemory, |it| ByteSize(it.max as u64).to_string());
    add("watts", Gauge::Power, |it| format!("{:.0}", it.mean));
    add("celsius", Gauge::Temperature, |it| format!("{:.0}", it.max));
    add("MHz", Gauge::Clock, |it| format!("{:.0}", it.mean));
    add("throttled", Gauge::Throttled, |it| format!("{:.0}%", 100.0 * it.mean));
    add("errors", Gauge::Errors, |it| format!("{:.0}", it.max));
    write!(out, "\nDevices in the last minute: means, and peaks of memory and heat\n{table}")?;
    if devices.iter().any(|(_, it)| it.gauges.contains_key(&Gauge::SmActivity)) {
        counters(out, devices)?;
    }

    let unique: BTreeMap<_, _> =
        devices.iter().map(|(_, it)| ((it.device, &it.bus_id), it)).collect();
    for Telemetry {
        device, model, bus_id, memory_bytes, driver, throttled_by, incidents, ..
    } in unique.into_values()
    {
        let (memory, driver) = (ByteSize(*memory_bytes).to_string(), format!("driver {driver}"));
        let mut parts = vec![model.clone(), memory, bus_id.clone(), driver];
        parts.extend(
            (!throttled_by.is_empty()).then(|| format!("throttled ({})", throttled_by.join(", "))),
        );
        parts.extend(incidents.iter().map(|(name, count)| format!("{count} × {name}")));
        parts.retain(|part| !part.is_empty());
        writeln!(out, "device {device}: {}", Printable(&parts.join(", ")))?;
    }
    Ok(())
}

fn counters(out: &mut fmt::Formatter<'_>, devices: &[(&RankReport, &Telemetry)]) -> fmt::Result {
    let mut table = Table::new(devices);
    table.add("rank", |(rank, _)| rank.number());
    table.add("device", |(_, it)| it.device.to_string());
    let percent: fn(&Reading) -> String = |it| format!("{:.0}%", it.mean);
    let rate: fn(&Reading) -> String =
        |it| format!("{}/s", ByteSize(it.mean as u64).display().si());
    for (title, gauge, show) in [
        ("SMs", Gauge::SmActivity, percent),
        ("occupancy", Gauge::SmOccupancy, percent),
        ("tensor", Gauge::TensorActivity, percent),
        ("bandwidth", Gauge::MemoryBandwidth, percent),
        ("PCIe out", Gauge::PcieSent, rate),
        ("PCIe in", Gauge::PcieReceived, rate),
        ("NVLink out", Gauge::NvlinkSent, rate),
        ("NVLink in", Gauge::NvlinkReceived, rate),
    ] {
        table.add(title, |(_, it)| it.gauges.get(&gauge).map_or("-".into(), show));
    }
    write!(out, "\nMeans of their hardware counters\n{table}")
}
