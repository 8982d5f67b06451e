//! The tree of tracks: a group for each process, and in it a few rows for each thread.

use std::{
    io::{self, Write},
    ops::Range,
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
use systrace_analysis::{
    labels::thread_name,
    sink::{Place, ProcessKey, process_key},
};
use systrace_recording::{
    History,
    proto::{Process, process::Part},
};

use super::{
    lanes::{Lanes, Nesting},
    packets::Packets,
    schema::{CounterDescriptor, ProcessDescriptor, ThreadDescriptor, TrackDescriptor},
};

/// Linux's pids are below this, so adding it gives a number that no real process has.
const PID_LIMIT: u32 = 1 << 22;

/// A line of the timeline within one process. Spans that cross take several tracks of one row.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Row {
    /// A named row for the whole process.
    Shared(&'static str),
    /// A thread's own track.
    Calls(u32),
    /// A named row beside a thread's own.
    Beside(u32, &'static str),
    /// What the kernel's tracer saw of a thread.
    Kernel(u32),
    /// What the kernel's tracer saw of other tasks on one CPU.
    Cpu(u64),
    /// What a vendor's trace has of a thread.
    Imported(u32),
    /// A device's work.
    Stream {
        device: Option<u64>,
        stream: Option<u64>,
    },
    Counter {
        name: Arc<str>,
        unit: Arc<str>,
    },
}

pub struct Tracks<W> {
    pub packets: Packets<W>,
    /// The uuid and the pid that Perfetto knows each by.
    processes: HashMap<ProcessKey, (u64, u32)>,
    /// The uuid and the tid that Perfetto knows each by.
    threads: HashMap<(ProcessKey, u32), (u64, u32)>,
    rows: HashMap<(ProcessKey, Row), (Lanes, Vec<u64>)>,
    /// Perfetto would merge processes or threads that have the same number, as they can across
    /// hosts and over time.
    numbers_in_use: HashSet<u32>,
}

impl<W: Write> Tracks<W> {
    pub fn new(packets: Packets<W>) -> Self {
        let (processes, threads, rows, numbers_in_use) = Default::default();
        Self { packets, processes, threads, rows, numbers_in_use }
    }

    /// The uuid of the track for `span`, or for an instant if there is none.
    pub fn track(
        &mut self,
        Place { node, process, .. }: Place<'_>,
        row: Row,
        span: Option<Range<u64>>,
    ) -> io::Result<u64> {
        let key = (process_key(node, process), row);
        let nests =
            matches!(key.1, Row::Calls(_) | Row::Kernel(_) | Row::Cpu(_) | Row::Imported(_));
        let nesting = if nests { Nesting::Nested } else { Nesting::Flat };
        let (lanes, uuids) = self.rows.entry(key.clone()).or_default();
        let lane = span.map_or(0, |span| lanes.place(span, nesting));
        if let Some(&uuid) = uuids.get(lane) {
            return Ok(uuid);
        }

        let (group, _) = self.process(node, process)?;
        let child = |parent_uuid, name: &str| TrackDescriptor {
            parent_uuid,
            name: name.into(),
            ..TrackDescriptor::default()
        };
        let uuid = match &key.1 {
            Row::Shared(name) => self.packets.track(child(group, name))?,
            Row::Cpu(cpu) => self.packets.track(child(group, &format!("CPU {cpu}")))?,
            Row::Stream { device, stream } => {
                let device = device.map(|number| format!(" {number}")).unwrap_or_default();
                let stream = stream.map(|number| format!(" stream {number}")).unwrap_or_default();
                self.packets.track(child(group, &format!("Device{device}{stream}")))?
            }
            Row::Counter { name, unit } => {
                let counter = Some(CounterDescriptor { unit_name: unit.to_string() });
                self.packets.track(TrackDescriptor { counter, ..child(group, name) })?
            }
            &Row::Calls(tid) if lane == 0 => self.thread(node, process, tid)?.0,
            &Row::Calls(tid) | &Row::Beside(tid, _) | &Row::Kernel(tid) | &Row::Imported(tid) => {
                let (thread, _) = self.thread(node, process, tid)?;
                let what = match key.1 {
                    Row::Beside(_, what) => what,
                    Row::Kernel(_) => "kernel",
                    Row::Imported(_) => "imported",
                    _ => "overlapping",
                };
                self.packets
                    .track(child(thread, &format!("{} {what}", thread_name(node, process, tid))))?
            }
        };
        self.rows.entry(key).or_default().1.push(uuid);
        Ok(uuid)
    }

    /// The pid and the tid that Perfetto knows a thread by.
    pub fn numbers(&mut self, place: Place<'_>, tid: u32) -> io::Result<(u32, u32)> {
        let Place { node, process, .. } = place;
        Ok((self.process(node, process)?.1, self.thread(node, process, tid)?.1))
    }

    fn process(&mut self, node: &History, process: &Process) -> io::Result<(u64, u32)> {
        let key = process_key(node, process);
        if let Some(&known) = self.processes.get(&key) {
            return Ok(known);
        }
        let pid = self.unused(process.pid);
        let descriptor =
            Some(ProcessDescriptor { pid, process_name: process_name(node, process, pid) });
        let uuid = self
            .packets
            .track(TrackDescriptor { process: descriptor, ..TrackDescriptor::default() })?;
        Ok(*self.processes.entry(key).or_insert((uuid, pid)))
    }

    fn thread(&mut self, node: &History, process: &Process, tid: u32) -> io::Result<(u64, u32)> {
        let key = (process_key(node, process), tid);
        if let Some(&known) = self.threads.get(&key) {
            return Ok(known);
        }
        let (_, pid) = self.process(node, process)?;
        let thread_name = thread_name(node, process, tid).into();
        let tid = if tid == process.pid { pid } else { self.unused(tid) };
        let thread = Some(ThreadDescriptor { pid, tid, thread_name });
        let uuid = self.packets.track(TrackDescriptor { thread, ..TrackDescriptor::default() })?;
        Ok(*self.threads.entry(key).or_insert((uuid, tid)))
    }

    fn unused(&mut self, number: u32) -> u32 {
        let fresh = PID_LIMIT + self.numbers_in_use.len() as u32;
        let is_free = (1..PID_LIMIT).contains(&number) && !self.numbers_in_use.contains(&number);
        let number = if is_free { number } else { fresh };
        self.numbers_in_use.insert(number);
        number
    }
}

fn process_name(node: &History, process: &Process, shown_pid: u32) -> String {
    let rank = process.rank.as_ref().map(|rank| {
        format!("rank {}{}", rank.number, if rank.guessed { " (guessed)" } else { "" })
    });
    let who = match (process.part(), rank) {
        (Part::Worker, Some(rank)) => format!("{rank} worker: "),
        (Part::Worker, None) => "worker: ".into(),
        (_, Some(rank)) => format!("{rank}: "),
        (_, None) => String::new(),
    };
    let is_renumbered = shown_pid != process.pid && process.pid != 0;
    let true_pid = if is_renumbered { format!(" (pid {})", process.pid) } else { String::new() };
    format!("{who}{} on {}{true_pid}", process.name, node.host)
}
