//! Writing what was read of a trace as a recording, in the draft.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use systrace_recording::{
    Column, End, Event, IMPORT_PREFIX, Kind, Role, Value, Writer, arg,
    device::{self, Work},
    proto::{ClockSnapshot, Header, Import, LedgerRow, Process, Rank, Share, process::Part},
};

use super::{
    TraceInfo,
    draft::Draft,
    links::{Links, MAX_LINKS},
    spool::{Item, ItemKind, Spool, UNKNOWN},
};

pub const PROCESS: u32 = 1;
const NO_CAP: u64 = u64::MAX / 2;

pub struct Written {
    /// Where it is in the draft.
    pub path: PathBuf,
    /// Its name in the output folder.
    pub folder: String,
    pub counts: Counts,
    pub notes: Vec<String>,
}

#[derive(Default)]
pub struct Counts {
    kernels: u64,
    copies: u64,
    collectives: u64,
    linked: u64,
    counters: u64,
    timeless_counters: u64,
    ranges: u64,
    nameless: u64,
    launches_seen: u32,
}

struct Converter<'a> {
    spool: &'a Spool,
    links: Links,
    /// By the number of a name, the role that a kernel of that name has.
    roles: Vec<Role>,
    mark: (Arc<str>, Value),
    counts: Counts,
}

/// Begins a recording in the draft, of the one process that `file` is of.
pub fn start_recording(
    info: &TraceInfo,
    file: &Path,
    start_ns: u64,
    draft: &Draft,
) -> io::Result<Writer> {
    let name: String = file.file_name().unwrap_or_default().to_string_lossy().into();
    let (realtime_ns, since_boot) = (info.base_ns.unwrap_or(0) + start_ns, info.base_ns.is_none());
    let header = Header {
        host: info.host.clone().unwrap_or_else(|| "unknown".into()),
        writer: concat!("systrace ", env!("CARGO_PKG_VERSION")).into(),
        origin: Some(ClockSnapshot { boottime_ns: start_ns, realtime_ns, ..Default::default() }),
        import: Some(Import { tool: info.tool.into(), file: name.clone(), since_boot }),
        ..Header::default()
    };
    let folder = format!("new-{}", info.rank.unwrap_or(0));
    let mut writer =
        draft.with_folder(|draft| Writer::create(draft, &folder, header, NO_CAP, None))?;
    writer.facts().processes.push(process(info, name, start_ns));
    Ok(writer)
}

pub fn write(spool: Spool, info: &TraceInfo, file: &Path, draft: &Draft) -> io::Result<Written> {
    let times = spool.times.clone().unwrap_or_default();
    let realtime_ns = info.base_ns.unwrap_or(0) + times.start;
    let mut writer = start_recording(info, file, times.start, draft)?;

    let mut converter = Converter {
        links: Links::of(&spool)?,
        roles: spool.names.iter().map(|name| device::role_of_kernel(name)).collect(),
        mark: (arg::IMPORTED.into(), info.tool.into()),
        counts: Counts::default(),
        spool: &spool,
    };
    spool.each(|item| {
        match converter.convert(item) {
            Some(event) => writer.event(event),
            None => writer.facts().rows.extend((item.kind == ItemKind::Step).then(|| row(item))),
        }
        if writer.is_full() { writer.flush(times.end, Vec::new()) } else { Ok(()) }
    })?;
    let path = writer.path().to_owned();
    writer.finish(times.end, Vec::new())?;

    // The same trace takes the place of its earlier import, or all would count twice.
    let mut checksum = spool.checksum.clone();
    checksum.update(&realtime_ns.to_le_bytes());
    let folder = format!("{IMPORT_PREFIX}{}-{:08x}", info.tool, checksum.finalize());

    let Converter { counts, links, .. } = converter;
    let Counts { nameless, timeless_counters: timeless, .. } = counts;
    let notes = [
        (links.is_full, format!("only the first {MAX_LINKS} launches are linked and kept")),
        (nameless > 0, format!("{nameless} events have no name, as there are too many names")),
        (timeless > 0, format!("{timeless} counters are left out, as their kernels have no times")),
    ];
    let notes = notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note).collect();
    Ok(Written { path, folder, counts, notes })
}

fn process(info: &TraceInfo, name: String, start_ns: u64) -> Process {
    let rank = info.rank.map(|number| Rank {
        number,
        source: info.tool.into(),
        world_size: info.world_size,
        ..Rank::default()
    });
    let (pid, part) = (info.pid.unwrap_or(0), Part::Rank.into());
    Process { id: PROCESS, lead: PROCESS, pid, start_ns, name, part, rank, ..Process::default() }
}

/// A trace does not say who owned a step's time.
fn row(item: &Item) -> LedgerRow {
    let Item { start_ns, end_ns, correlation, .. } = *item;
    let shares = vec![Share { column: Column::Unexplained.into(), ns: end_ns - start_ns }];
    let (tid, step) = (thread(item), Some(correlation));
    LedgerRow { process: PROCESS, tid, start_ns, end_ns, step, shares, ..LedgerRow::default() }
}

/// Some versions of Kineto write what is no thread's id.
fn thread(item: &Item) -> u32 {
    item.place.try_into().unwrap_or(0)
}

fn known(number: u64) -> Option<u64> {
    Some(number).filter(|&number| number != UNKNOWN)
}

impl Converter<'_> {
    fn convert(&mut self, item: &Item) -> Option<Event> {
        let (counts, spool) = (&mut self.counts, self.spool);
        let (name, times) = (spool.names[item.name as usize].clone(), item.start_ns..item.end_ns);
        let device = || match &spool.devices {
            Some(numbers) => numbers.get(&item.place).copied(),
            None => known(item.place),
        };
        let mut event = match item.kind {
            ItemKind::Step => return None,
            ItemKind::Launch => {
                let index = counts.launches_seen;
                counts.launches_seen = index.saturating_add(1);
                self.links.is_wanted(item, index).then_some(())?;
                device::launch(PROCESS, thread(item), name, times, item.correlation)
            }
            ItemKind::Range => {
                counts.ranges += 1;
                Event::open_span(PROCESS, thread(item), times.start, name, Role::Range)
                    .ended(End::Returned, Some(times.end))
            }
            ItemKind::Counter => {
                let time_ns = self.links.time_of_counter(item);
                counts.counters += u64::from(time_ns.is_some());
                counts.timeless_counters += u64::from(time_ns.is_none());
                let kind =
                    Kind::Counter { value: f64::from_bits(item.bytes), unit: "count".into() };
                let mut counter = Event::new(PROCESS, 0, time_ns?, name, kind);
                counter.set(arg::CORRELATION, item.correlation);
                device().into_iter().for_each(|device| counter.set(arg::DEVICE, device));
                counter
            }
            kind => {
                let (role, count) = match (kind, self.roles[item.name as usize]) {
                    (ItemKind::Copy, _) => (Role::Copy, &mut counts.copies),
                    (ItemKind::Kernel, Role::Kernel) => (Role::Kernel, &mut counts.kernels),
                    _ => (Role::Collective, &mut counts.collectives),
                };
                *count += 1;
                let launched_ns = self.links.launched_ns(item);
                counts.linked += u64::from(launched_ns.is_some());
                let operators = || self.links.bytes_of(item).filter(|_| role == Role::Collective);
                let (stream, correlation) = (known(item.stream), known(item.correlation));
                let bytes = known(item.bytes).or_else(operators);
                let device = device();
                Work { role, name, times, device, stream, correlation, bytes, launched_ns }
                    .into_event(PROCESS)
            }
        };
        counts.nameless += u64::from(item.name == 0);
        event.args.push(self.mark.clone());
        Some(event)
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernels, copies, collectives, linked, counters, ranges, .. } = self;
        write!(
            out,
            "{kernels} kernels, {copies} copies and {collectives} collectives ({linked} with their launches)"
        )?;
        let others = [(counters, "counter values"), (ranges, "ranges")];
        others
            .iter()
            .filter(|(count, _)| **count > 0)
            .try_for_each(|(count, what)| write!(out, ", {count} {what}"))
    }
}
