//! The `telemetry` collector: devices' gauges, with nothing in the job.
//!
//! A driver or its library can hang or crash, so each vendor is read by a process of its own.

mod amd;
mod dcmi;
mod kfd;
mod nvml;
mod reader;
mod supervisor;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::mpsc,
    thread,
};

use anyhow::Result;
use clap::ValueEnum as _;
pub use reader::{OPTION, Vendor, read};
use systrace_recording::{
    Event, Kind, arg,
    device::{Gauge, TELEMETRY},
    proto::{Device, Resource, collector_status::State},
};

use self::reader::{Incident, Reading};
use super::{CollectorSettings, CollectorThread, ThreadContext, resources::Recorded};
use crate::{
    messages::{RecorderMessage, status},
    target::Usage,
};

enum Message {
    Readings(Vendor, Vec<Reading>),
    Failure(Vendor, String),
    Stop,
}

pub fn start(_: &CollectorSettings, context: ThreadContext) -> Result<CollectorThread> {
    let (send, messages) = mpsc::sync_channel(16);
    for &vendor in Vendor::value_variants() {
        let (root, send) = (context.driver_root.clone(), send.clone());
        // Supervisors are never joined, as one may wait for a process that a driver holds for ever.
        let supervise = move || supervisor::run(vendor, &root, &send);
        thread::Builder::new().name(TELEMETRY.into()).spawn(supervise)?;
    }
    let mut running = context.spawn(TELEMETRY, move |context| {
        let (described, failures, memory) = Default::default();
        Forwarder { context, described, failures, memory }.run(&messages);
    })?;
    running.switch_off = Some(Box::new(move || drop(send.try_send(Message::Stop))));
    Ok(running)
}

struct Forwarder {
    context: ThreadContext,
    /// By process and device.
    described: BTreeSet<(u32, u32)>,
    /// Why each vendor is not being read.
    failures: BTreeMap<Vendor, String>,
    memory: Recorded,
}

impl Forwarder {
    fn run(mut self, messages: &mpsc::Receiver<Message>) {
        while let Some(message) = messages.recv().ok().filter(|_| self.context.is_open()) {
            match message {
                Message::Readings(vendor, readings) => {
                    if let Some(failure) = self.failures.remove(&vendor) {
                        self.send_status(
                            vendor,
                            State::Attached,
                            format!("there is a gap, as {failure}"),
                        );
                    }
                    self.record(&readings);
                }
                Message::Failure(vendor, failure)
                    if self.failures.get(&vendor) != Some(&failure) =>
                {
                    self.failures.insert(vendor, failure.clone());
                    self.send_status(vendor, State::Broken, failure);
                }
                Message::Failure(..) | Message::Stop => {}
            }
        }
    }

    fn send_status(&self, vendor: Vendor, state: State, reason: String) {
        let subject = format!("{} telemetry", vendor.title());
        self.context.send(RecorderMessage::Status(status(0, TELEMETRY, &subject, (state, reason))));
    }

    /// A device is recorded for each process that uses it. Other devices are other jobs'. If none
    /// is known to be this job's, its first process gets them all.
    fn record(&mut self, readings: &[Reading]) {
        let followed = self.context.processes.all();
        let alive = followed.iter().filter(|(_, target)| target.is_alive());
        let members: Vec<_> = alive.map(|(id, target)| (*id, target.pid)).collect();
        self.described.retain(|(id, _)| members.iter().any(|(its, _)| its == id));
        let uses = |pid, reading: &Reading| reading.processes.contains_key(&pid);
        let is_claimed = members.iter().any(|&(_, pid)| readings.iter().any(|it| uses(pid, it)));
        let mut events = Vec::new();
        for (index, &(process, pid)) in members.iter().enumerate() {
            for reading in readings.iter().filter(|it| uses(pid, it) || !is_claimed && index == 0) {
                if self.described.insert((process, reading.number)) {
                    self.context.send(RecorderMessage::Device(describe(reading, process)));
                }
                let bytes = reading.processes.get(&pid).copied().flatten();
                events.extend(gauges(reading, process, bytes));
                let its = reading.incidents.iter().filter(|it| it.pid.is_none_or(|its| its == pid));
                events.extend(its.map(|incident| mark(incident, process, reading.number)));
            }
        }
        self.context.send(RecorderMessage::Events(events));
        for reading in readings.iter().filter(|it| it.memory_bytes > 0) {
            let Some(&used) = reading.gauges.get(&Gauge::MemoryUsed) else { continue };
            let (resource, scope) = (Resource::DeviceMemory, format!("device {}", reading.number));
            let usage = Usage { resource, scope, used: used as u64, limit: reading.memory_bytes };
            let held =
                |(id, pid): &(u32, u32)| Some((*id, reading.processes.get(pid)?.unwrap_or(0)));
            let record = self.memory.update(usage, members.iter().filter_map(held).collect());
            record.into_iter().for_each(|record| self.context.send(record));
        }
    }
}

fn describe(reading: &Reading, process: u32) -> Device {
    let Reading { number, model, bus_id, memory_bytes, driver, .. } = reading.clone();
    Device { process, number, model, bus_id, memory_bytes, driver }
}

fn gauges(reading: &Reading, process: u32, bytes: Option<u64>) -> impl Iterator<Item = Event> {
    let own = bytes.map(|bytes| (Gauge::ProcessMemory, bytes as f64));
    let throttled =
        reading.throttles.as_ref().map(|it| (Gauge::Throttled, f64::from(!it.is_empty())));
    let all =
        reading.gauges.iter().map(|(&gauge, &value)| (gauge, value)).chain(own).chain(throttled);
    all.map(move |(gauge, value)| {
        let mut event = gauge.reading(process, reading.number, reading.time_ns, value);
        if gauge == Gauge::Throttled && value > 0.0 {
            event.set(arg::REASONS, &*reading.throttles.as_deref().unwrap_or_default().join(", "));
        }
        event
    })
}

fn mark(incident: &Incident, process: u32, device: u32) -> Event {
    let kind = Kind::Instant { size: None };
    let mut event = Event::new(process, 0, incident.time_ns, incident.name.as_str().into(), kind);
    event.set(arg::DEVICE, u64::from(device));
    event
}
