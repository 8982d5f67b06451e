//! Giving each reading and each fault to the traced processes that it concerns.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io, mem,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::{Duration, Instant},
};

use systrace_recording::{
    Event, Kind, arg,
    device::Gauge,
    proto::{Device, Fault, Resource, collector_status::State},
    words,
};

use super::{
    Member, Message, Source,
    faults::DeviceFaults,
    kernel_log::{DeviceName, Logged},
    reader::{Incident, Reading},
};
use crate::{
    collectors::{ThreadContext, resources::Recorded},
    messages::{RecorderMessage, status},
    target::Usage,
};

/// Lines of the log wait this long for the first readings, which tell whose device each is about.
const FIRST_READINGS_TIMEOUT: Duration = Duration::from_secs(3);
/// A line that repeats is recorded no more often than this, with its count.
const REPEAT_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PENDING_LINES: usize = 64;

pub struct Forwarder {
    collector: &'static str,
    context: ThreadContext,
    /// Whether the kernel's log could be opened. `None` if this collector records no faults.
    log: Option<io::Result<()>>,
    /// By process and device.
    described: BTreeSet<(u32, u32)>,
    /// Why each source is not being read.
    failures: BTreeMap<Source, String>,
    memory: Recorded,
    faults: DeviceFaults,
    /// How many sources have yet to answer for the first time.
    awaited: usize,
    started: Instant,
    job_start_ns: u64,
    /// By name, part, device and pid, the lines that are yet to be recorded.
    pending: BTreeMap<(String, String, Option<DeviceName>, Option<u32>), Logged>,
    lines_recorded: Option<Instant>,
}

impl Forwarder {
    pub fn new(
        collector: &'static str,
        context: ThreadContext,
        log: Option<io::Result<()>>,
        awaited: usize,
    ) -> Self {
        let (described, failures, memory, faults, pending, lines_recorded) = Default::default();
        let started = Instant::now();
        Self {
            collector,
            context,
            log,
            described,
            failures,
            memory,
            faults,
            awaited,
            started,
            job_start_ns: u64::MAX,
            pending,
            lines_recorded,
        }
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        // The log's old lines can be told from the job's only once its processes are known.
        while self.context.is_open() && self.job_start_ns == u64::MAX {
            std::thread::sleep(REPEAT_INTERVAL / 20);
            let processes = self.context.processes.all();
            self.job_start_ns =
                processes.iter().map(|(_, it)| it.start_ns).min().unwrap_or(u64::MAX);
        }
        while self.context.is_open() {
            let timeout = if self.pending.is_empty() { Duration::MAX } else { REPEAT_INTERVAL / 4 };
            match messages.recv_timeout(timeout) {
                Ok(message) => self.handle(message),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.record_lines();
        }
    }

    fn handle(&mut self, message: Message) {
        if matches!(message, Message::Readings(..) | Message::Failure(..) | Message::Absent) {
            self.awaited = self.awaited.saturating_sub(1);
        }
        match message {
            Message::Readings(source, readings) => {
                if let Some(failure) = self.failures.remove(&source) {
                    self.send_status(
                        source.title(),
                        State::Attached,
                        format!("there is a gap, as {failure}"),
                    );
                }
                self.record(&readings);
            }
            Message::Failure(source, failure) if self.failures.get(&source) != Some(&failure) => {
                self.failures.insert(source, failure.clone());
                self.send_status(source.title(), State::Broken, failure);
            }
            Message::Logged(line) if line.fault.time_ns >= self.job_start_ns => {
                let key = (
                    line.fault.name.clone(),
                    line.fault.part.clone(),
                    line.device.clone(),
                    line.pid,
                );
                let is_full = self.pending.len() >= MAX_PENDING_LINES;
                match self.pending.get_mut(&key) {
                    Some(known) => known.fault.count += 1,
                    None => self.pending.extend((!is_full).then_some((key, line))),
                }
            }
            _ => {}
        }
    }

    fn record_lines(&mut self) {
        let is_ready = self.awaited == 0 || self.started.elapsed() >= FIRST_READINGS_TIMEOUT;
        let is_due = self.lines_recorded.is_none_or(|then| then.elapsed() >= REPEAT_INTERVAL);
        if is_ready && is_due && !self.pending.is_empty() {
            let (lines, members) = (mem::take(&mut self.pending).into_values(), self.members());
            self.send_faults(lines.flat_map(|line| self.faults.place(line, &members)));
            self.lines_recorded = Some(Instant::now());
        }
    }

    fn members(&self) -> Vec<Member> {
        let all = self.context.processes.all();
        all.iter().map(|(id, target)| Member { id: *id, pid: target.pid }).collect()
    }

    fn send_faults(&self, faults: impl IntoIterator<Item = Fault>) {
        faults.into_iter().for_each(|it| self.context.send(RecorderMessage::Fault(it)));
    }

    fn send_status(&self, subject: &str, state: State, reason: String) {
        self.context.send(RecorderMessage::Status(status(
            0,
            self.collector,
            subject,
            (state, reason),
        )));
    }

    /// A device is recorded for each process that uses it. Other devices are other jobs'. If none
    /// is known to be this job's, its first process gets them all.
    fn record(&mut self, readings: &[Reading]) {
        if let Some(log) = &self.log {
            if let (Err(error), true) = (log, self.described.is_empty()) {
                let reason = format!("/dev/kmsg cannot be read: {error}");
                self.send_status("errors in the kernel's log", State::Broken, reason);
            }
            let faults = self.faults.see(readings, &self.members(), log.is_ok());
            self.send_faults(faults);
        }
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
                    self.context.send(RecorderMessage::Device(self.describe(reading, process)));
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

    fn describe(&self, reading: &Reading, process: u32) -> Device {
        let cpus = fs::read_to_string(reading.pci_file(&self.context.driver_root, "local_cpulist"));
        let local_cpus =
            cpus.ok().and_then(|it| words::parse_ranges(it.trim())).unwrap_or_default();
        let Reading { number, model, bus_id, memory_bytes, driver, .. } = reading.clone();
        Device { process, number, model, bus_id, memory_bytes, driver, local_cpus }
    }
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
