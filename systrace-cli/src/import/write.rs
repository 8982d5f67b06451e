//! Writing what was read of a trace as a recording, whole or not at all.

use std::{fmt, io, path::Path, sync::Arc};

use systrace_recording::{
    Column, End, Event, IMPORT_PREFIX, Kind, Role, Value, Writer, arg,
    device::{self, Work},
    proto::{ClockSnapshot, Header, Import, LedgerRow, Process, Rank, Share, process::Part},
};

use super::{
    About,
    draft::Draft,
    links::{Links, MAX_LINKS},
    spool::{Item, Sort, Spooled, UNKNOWN},
};

const PROCESS: u32 = 1;
const NO_CAP: u64 = u64::MAX / 2;

pub struct Written {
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
    spool: &'a Spooled,
    links: Links,
    /// By name, that of a kernel.
    roles: Vec<Role>,
    mark: (Arc<str>, Value),
    counts: Counts,
}

pub fn write(spool: Spooled, about: &About, file: &Path, draft: Draft) -> io::Result<Written> {
    let times = spool.contents.times.clone().unwrap_or_default();
    let name: String = file.file_name().unwrap_or_default().to_string_lossy().into();
    let realtime_ns = about.base_ns.unwrap_or(0) + times.start;
    let header = Header {
        host: about.host.clone().unwrap_or_else(|| "unknown".into()),
        writer: concat!("systrace ", env!("CARGO_PKG_VERSION")).into(),
        origin: Some(ClockSnapshot { boottime_ns: times.start, realtime_ns, ..Default::default() }),
        import: Some(Import {
            tool: about.tool.into(),
            file: name.clone(),
            since_boot: about.base_ns.is_none(),
        }),
        ..Header::default()
    };
    let mut writer =
        draft.with_folder(|draft| Writer::create(draft, "new", header, NO_CAP, None))?;
    writer.facts().processes.push(process(about, name, times.start));

    let mut converter = Converter {
        links: Links::of(&spool)?,
        roles: spool.contents.names.iter().map(|name| device::role_of_kernel(name)).collect(),
        mark: (arg::IMPORTED.into(), about.tool.into()),
        counts: Counts::default(),
        spool: &spool,
    };
    spool.each(|item| {
        match converter.convert(item) {
            Some(event) => writer.event(event),
            None => writer.facts().rows.extend((item.sort() == Sort::Step).then(|| row(item))),
        }
        if writer.is_full() { writer.flush(times.end, Vec::new()) } else { Ok(()) }
    })?;
    let written = writer.path().to_owned();
    writer.finish(times.end, Vec::new())?;

    // The same trace takes the place of its earlier import, or all would count twice.
    let mut checksum = spool.contents.checksum.clone();
    checksum.update(&realtime_ns.to_le_bytes());
    let folder = format!("{IMPORT_PREFIX}{}-{:08x}", about.tool, checksum.finalize());
    let is_repeated = draft.publish(&written, &folder)?;

    let Converter { counts, links, .. } = converter;
    let notes = [
        (is_repeated, "it replaces an earlier import of the same trace".into()),
        (links.is_full, format!("only the first {MAX_LINKS} launches are linked and kept")),
        (
            counts.nameless > 0,
            format!("{} events have no name, as there are too many names", counts.nameless),
        ),
        (
            counts.timeless_counters > 0,
            format!(
                "{} counters are left out, as nothing tells when their kernels ran",
                counts.timeless_counters
            ),
        ),
    ];
    let notes = notes.into_iter().filter(|(holds, _)| *holds).map(|(_, note)| note).collect();
    Ok(Written { folder, counts, notes })
}

fn process(about: &About, name: String, start_ns: u64) -> Process {
    let rank = about.rank.map(|number| Rank {
        number,
        source: about.tool.into(),
        world_size: about.world_size,
        ..Rank::default()
    });
    let (pid, part) = (about.pid.unwrap_or(0), Part::Rank.into());
    Process { id: PROCESS, lead: PROCESS, pid, start_ns, name, part, rank, ..Process::default() }
}

/// A trace does not say who owned a step's time.
fn row(step: &Item) -> LedgerRow {
    let Item { start_ns, end_ns, correlation, .. } = *step;
    let shares = vec![Share { column: Column::Unexplained.into(), ns: end_ns - start_ns }];
    LedgerRow {
        process: PROCESS,
        tid: thread(step),
        start_ns,
        end_ns,
        step: Some(correlation),
        shares,
        ..LedgerRow::default()
    }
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
        let (counts, contents) = (&mut self.counts, &self.spool.contents);
        let (name, times) =
            (contents.names[item.name as usize].clone(), item.start_ns..item.end_ns);
        let device = || match &contents.devices {
            Some(numbers) => numbers.get(&item.place).copied(),
            None => known(item.place),
        };
        let mut event = match item.sort() {
            Sort::Step => return None,
            Sort::Launch => {
                let index = counts.launches_seen;
                counts.launches_seen = index.saturating_add(1);
                self.links.is_wanted(item, index).then_some(())?;
                device::launch(PROCESS, thread(item), name, times, item.correlation)
            }
            Sort::Range => {
                counts.ranges += 1;
                Event::open_span(PROCESS, thread(item), times.start, name, Role::Range)
                    .ended(End::Returned, Some(times.end))
            }
            Sort::Counter => {
                let time_ns = self.links.time_of_counter(item);
                *if time_ns.is_some() {
                    &mut counts.counters
                } else {
                    &mut counts.timeless_counters
                } += 1;
                let kind =
                    Kind::Counter { value: f64::from_bits(item.bytes), unit: "count".into() };
                let mut counter = Event::new(PROCESS, 0, time_ns?, name, kind);
                counter.set(arg::CORRELATION, item.correlation);
                device().into_iter().for_each(|device| counter.set(arg::DEVICE, device));
                counter
            }
            sort => {
                let (role, count) = match (sort, self.roles[item.name as usize]) {
                    (Sort::Copy, _) => (Role::Copy, &mut counts.copies),
                    (Sort::Kernel, Role::Kernel) => (Role::Kernel, &mut counts.kernels),
                    _ => (Role::Collective, &mut counts.collectives),
                };
                *count += 1;
                let launched_ns = self.links.launched_ns(item);
                counts.linked += u64::from(launched_ns.is_some());
                let operators = || self.links.bytes_of(item).filter(|_| role == Role::Collective);
                let (stream, correlation) = (known(item.stream), known(item.correlation));
                let bytes = known(item.bytes).or_else(operators);
                Work {
                    role,
                    name,
                    times,
                    device: device(),
                    stream,
                    correlation,
                    bytes,
                    launched_ns,
                }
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
