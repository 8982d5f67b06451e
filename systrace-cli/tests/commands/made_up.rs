//! A recording of two ranks, of which rank 1 collects garbage in every step from step 20 on.

use std::{
    fs,
    path::{Path, PathBuf},
};

use systrace_recording::{
    Column, End, Event, Frame, Kind, Language, Memory, Role, Sample, Writer,
    ledger::COLUMNS,
    proto::{
        ClockSnapshot, CollectorStatus, Header, LedgerRow, Process, Rank, Share, Thread,
        collector_status::State, process::Part,
    },
};

pub const STEPS: u64 = 60;
pub const NO_CAP: u64 = 1 << 30;
const MS: u64 = 1_000_000;
const START_NS: u64 = 1000 * MS;

/// Writes all steps, and returns the writer and the time.
/// Process 3 is a launcher, and has no events.
pub fn start(output: &Path, disk_cap: u64) -> (Writer, u64) {
    let origin = ClockSnapshot {
        boottime_ns: START_NS,
        realtime_ns: 1_800_000_000_000 * MS,
        ..ClockSnapshot::default()
    };
    let header = Header { host: "node".into(), origin: Some(origin), ..Header::default() };
    let mut writer = Writer::create(output, "run", header, disk_cap, None).unwrap();
    for id in 1..=3 {
        let rank =
            (id < 3).then(|| Rank { number: id - 1, world_size: Some(2), ..Rank::default() });
        let part = if id < 3 { Part::Rank } else { Part::Other }.into();
        let name = "train.py".into();
        writer.facts().processes.push(Process {
            id,
            pid: 100 + id,
            lead: id,
            name,
            part,
            rank,
            ..Process::default()
        });
    }
    for collector in COLUMNS.into_iter().filter_map(Column::collector) {
        let (collector, state) = (collector.into(), State::Attached.into());
        writer.facts().statuses.push(CollectorStatus {
            collector,
            state,
            ..CollectorStatus::default()
        });
    }
    let mut now_ns = START_NS;
    for step in 0..STEPS {
        let gc_ns = if step >= 20 { 50 * MS } else { 0 };
        add_step(&mut writer, 1, step, now_ns, (Column::PeerWait, gc_ns));
        add_step(&mut writer, 2, step, now_ns, (Column::Gc, gc_ns));
        writer.facts().threads.push(Thread { process: 3, tid: 103, name: noise(step) });
        now_ns += 100 * MS + gc_ns;
        writer.flush(now_ns, Vec::new()).unwrap();
    }
    (writer, now_ns)
}

/// Returns the folder of a finished recording.
pub fn record(output: &Path, disk_cap: u64) -> PathBuf {
    let (writer, end_ns) = start(output, disk_cap);
    writer.finish(end_ns, Vec::new()).unwrap();
    output.join("run")
}

/// The segments in a folder, in order.
pub fn segments(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|it| it == "seg"));
    paths.sort();
    paths
}

fn add_step(writer: &mut Writer, process: u32, step: u64, start_ns: u64, extra: (Column, u64)) {
    let (tid, end_ns) = (100 + process, start_ns + 100 * MS + extra.1);
    let shares = [(Column::Running, 95 * MS), (Column::Data, 5 * MS), extra]
        .into_iter()
        .filter(|it| it.1 > 0);
    writer.facts().rows.push(LedgerRow {
        process,
        tid,
        start_ns,
        end_ns,
        step: Some(step),
        shares: shares.map(|(column, ns)| Share { column: column.into(), ns }).collect(),
        synchronised_ns: Some(end_ns),
        ..LedgerRow::default()
    });
    let span = |name: &str, role, ns| {
        Event::open_span(process, tid, start_ns, name.into(), role)
            .ended(End::Returned, Some(start_ns + ns))
    };
    writer.event(span(&noise(step), Role::Data, 5 * MS));
    if let (Column::Gc, ns @ 1..) = extra {
        writer.event(at("collate", 7, span("gc", Role::Gc, ns)));
    }
    let sample = Sample { is_blocked: false, period_ns: 20 * MS, count: 1 };
    writer.event(at("forward", 12, Event::sample(process, tid, start_ns, sample)));
    let block =
        Memory { address: Some(4096 * (step + 1)), size: Some(1000), space: 0, device: Some(0) };
    writer.event(at(
        "keep",
        30,
        Event::new(process, tid, start_ns, "hipMalloc".into(), Kind::Alloc(block)),
    ));
}

fn at(function: &str, line: u32, event: Event) -> Event {
    let (function, file) = (Some(function.into()), Some("/job/train.py".into()));
    let frame =
        Frame { function, file, line: Some(line), lang: Language::Python, ..Frame::default() };
    Event { stack: Some([frame].into()), ..event }
}

/// A name that does not compress, so that it fills segments.
fn noise(step: u64) -> String {
    let word = |it: u64| format!("{:x}", (40 * step + it).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (1..=40).map(word).collect()
}
