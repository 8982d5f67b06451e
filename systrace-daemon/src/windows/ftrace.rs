//! The `ftrace` window: the kernel's tracepoints and functions, in a tracefs instance of its own.

use std::{
    collections::BTreeSet,
    fs::{self, File, OpenOptions},
    io::{self, BufRead as _, BufReader, Write as _},
    os::{
        fd::{AsRawFd as _, OwnedFd},
        unix::fs::OpenOptionsExt as _,
    },
    path::PathBuf,
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow, ensure};
use foldhash::HashMap;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use systrace_timeline::{
    End, Event, Kind, Role, arg,
    proto::{Loss, loss::Cause},
};

use super::{
    Outlet, Running,
    trace_line::{self, Line, Record},
};
use crate::{
    catalog::{FTRACE, Pattern},
    clock,
    kernel::host,
    recorder::News,
};

const PREFIX: &str = "systrace-";
const OPTIONS: &str = "event-fork function-fork context-info nolatency-format norecord-tgid noraw nohex \
    nobin nosym-offset nosym-addr nostacktrace nouserstacktrace";
const REST: Duration = Duration::from_millis(20);
const BATCH: usize = 2048;
const MAX_THREADS: usize = 1 << 16;
const MAX_BUFFERS_KB: u64 = 2 << 20;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub events: Vec<String>,
    pub functions: Vec<String>,
    pub tracer: Option<Tracer>,
    /// All, if it is empty.
    pub cpus: BTreeSet<u16>,
    pub scope: Scope,
    pub buffer_kb: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tracer {
    Function,
    Graph,
}

#[derive(Clone, Debug, Default)]
pub enum Scope {
    #[default]
    Job,
    Processes(BTreeSet<u32>),
    Host,
}

/// A mount that is attached nowhere, so the host's own stay as they are.
struct Tracefs(OwnedFd);

/// It is removed when this is dropped.
struct Instance {
    path: PathBuf,
    /// While this is open, the kernel lets no one remove the instance.
    pipe: Option<BufReader<File>>,
    _mount: Tracefs,
}

impl Tracefs {
    fn mount() -> io::Result<Self> {
        let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        Ok(Self(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?))
    }

    fn instances(&self) -> PathBuf {
        format!("/proc/self/fd/{}/instances", self.0.as_raw_fd()).into()
    }
}

/// Removes the instances of daemons that have crashed. Those in use refuse.
pub fn remove_leftovers() {
    let Ok(mount) = Tracefs::mount() else { return };
    for entry in mount.instances().read_dir().into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

pub fn open(settings: &Settings, outlet: Outlet) -> Result<Running> {
    ensure!(
        host::pid_namespace().is_none(),
        "ftrace numbers tasks as the host does. Run the daemon in the host's pid namespace"
    );
    let mut instance = Instance::create().context("no tracefs instance can be made")?;
    instance.configure(settings)?;
    let (scope, switch) = (settings.scope.clone(), instance.path.join("tracing_on"));
    let mut running = outlet.spawn(FTRACE, move |outlet| {
        if let Err(error) = instance.record(&scope, &outlet) {
            log::warn!("ftrace has stopped: {error:#}");
        }
    })?;
    running.switch_off = Some(Box::new(|| drop(append(switch, "0"))));
    Ok(running)
}

fn append(path: PathBuf, text: &str) -> io::Result<()> {
    OpenOptions::new().append(true).open(path)?.write_all(text.as_bytes())
}

impl Instance {
    fn create() -> io::Result<Self> {
        let mount = Tracefs::mount()?;
        let path =
            mount.instances().join(format!("{PREFIX}{}-{}", std::process::id(), clock::now_ns()));
        fs::create_dir(&path)?;
        let mut instance = Self { path, pipe: None, _mount: mount };
        instance.open_pipe()?;
        Ok(instance)
    }

    fn open_pipe(&mut self) -> io::Result<()> {
        let mut options = OpenOptions::new();
        let pipe =
            options.read(true).custom_flags(libc::O_NONBLOCK).open(self.path.join("trace_pipe"))?;
        self.pipe = Some(BufReader::with_capacity(1 << 16, pipe));
        Ok(())
    }

    fn write(&self, file: &str, text: &str) -> io::Result<()> {
        append(self.path.join(file), text)
    }

    fn configure(&mut self, settings: &Settings) -> Result<()> {
        self.write("tracing_on", "0")?;
        self.write("trace_clock", "boot")?;
        // An instance starts with the host's options.
        for option in OPTIONS.split(' ') {
            let _ = self.write("trace_options", option);
        }
        let cpus = host::cpus()?;
        if let Some(kilobytes) = settings.buffer_kb {
            ensure!(
                u64::from(kilobytes) * cpus as u64 <= MAX_BUFFERS_KB,
                "buffer_size_kb is for each of {cpus} CPUs, and all together may have {MAX_BUFFERS_KB}"
            );
            self.write("buffer_size_kb", &kilobytes.to_string())?;
        }
        if !settings.cpus.is_empty() {
            self.write("tracing_cpumask", &mask(&settings.cpus))?;
        }
        self.choose_events(&settings.events)?;
        let Some(tracer) = settings.tracer else { return Ok(()) };
        let name = if tracer == Tracer::Graph { "function_graph" } else { "function" };
        let offered = fs::read_to_string(self.path.join("available_tracers"))?;
        ensure!(
            offered.split_whitespace().any(|it| it == name),
            "this kernel has no {name} tracer for a private instance. A graph needs Linux 6.10"
        );
        for function in &settings.functions {
            self.write("set_ftrace_filter", &format!("{function}\n")).map_err(|error| {
                if error.kind() == io::ErrorKind::InvalidInput {
                    anyhow!("the kernel has no function {function} that can be traced")
                } else {
                    anyhow!("the kernel refuses to trace functions: {error}. Use events= instead")
                }
            })?;
        }
        // The tracer cannot change while it is read.
        self.pipe = None;
        self.write("current_tracer", name)?;
        if tracer == Tracer::Graph {
            for option in ["abstime", "cpu", "proc", "duration", "tail"] {
                self.write("trace_options", &format!("funcgraph-{option}"))?;
            }
        }
        Ok(self.open_pipe()?)
    }

    /// A pattern without a colon is held against both the event's name and its system's.
    fn choose_events(&self, patterns: &[String]) -> Result<()> {
        let available = fs::read_to_string(self.path.join("../../available_events"))?;
        for text in patterns {
            let pattern = Pattern::new(text);
            let is_wanted = |event: &&str| {
                event.split(':').chain([*event]).any(|name| pattern.matches(name.as_bytes()))
            };
            let mut chosen = available.lines().filter(is_wanted).peekable();
            ensure!(
                chosen.peek().is_some(),
                "the kernel has no event {text}. See available_events in tracefs"
            );
            for event in chosen {
                self.write("set_event", &format!("{event}\n"))
                    .with_context(|| format!("the event {event} cannot be traced"))?;
            }
        }
        Ok(())
    }

    fn record(mut self, scope: &Scope, outlet: &Outlet) -> Result<()> {
        // An empty filter would let the whole host through.
        while outlet.roster.all().is_empty() && outlet.is_open() {
            thread::sleep(REST);
        }
        if !matches!(scope, Scope::Host) {
            let is_wanted = |pid| !matches!(scope, Scope::Processes(pids) if !pids.contains(&pid));
            let all = outlet.roster.all();
            let tids = all.iter().filter(|(_, it)| is_wanted(it.pid)).flat_map(|(_, it)| it.tids());
            let tids: String = tids.map(|tid| format!("{tid} ")).collect();
            ensure!(!tids.is_empty(), "its processes are gone");
            self.write("set_event_pid", &tids)?;
            // A kernel without function tracers has no such file.
            let _ = self.write("set_ftrace_pid", &tids);
        }
        self.write("tracing_on", "1")?;
        let mut owners = HashMap::default();
        while outlet.is_open() {
            if !self.read(&mut owners, outlet) {
                thread::sleep(REST);
            }
        }
        self.write("tracing_on", "0")?;
        while self.read(&mut owners, outlet) {}
        Ok(())
    }

    /// Returns whether there may be more.
    fn read(&mut self, owners: &mut HashMap<u32, Option<u32>>, outlet: &Outlet) -> bool {
        let (all, mut events, mut bytes) = (outlet.roster.all(), Vec::new(), Vec::new());
        let Some(pipe) = &mut self.pipe else { return false };
        let (mut lines, began_ns) = (0, clock::now_ns());
        while lines < BATCH && pipe.read_until(b'\n', &mut bytes).is_ok_and(|count| count > 0) {
            match trace_line::parse(String::from_utf8_lossy(&bytes).trim_end()) {
                Some(Line::Record(record)) => {
                    if owners.len() >= MAX_THREADS {
                        owners.clear();
                    }
                    let find =
                        || all.iter().find(|(_, it)| it.has_thread(record.tid)).map(|&(id, _)| id);
                    let owner = *owners.entry(record.tid).or_insert_with(find);
                    events.push(event(&record, owner, all.first().map_or(1, |&(id, _)| id)));
                }
                Some(Line::Lost(count)) => outlet.send(News::Lost(Loss {
                    collector: FTRACE.into(),
                    cause: Cause::FtraceFull.into(),
                    count,
                    start_ns: events.last().map_or(began_ns, |event| event.start_ns).min(began_ns),
                    end_ns: began_ns,
                    process: 0,
                })),
                None => {}
            }
            bytes.clear();
            lines += 1;
        }
        if !events.is_empty() {
            outlet.send(News::Events(events));
        }
        lines == BATCH
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.pipe = None;
        if let Err(error) = fs::remove_dir(&self.path) {
            log::warn!("a tracefs instance is left until the next daemon starts: {error}");
        }
    }
}

/// One of a task that is not the job's goes on the `first` process, and on no thread.
fn event(record: &Record<'_>, owner: Option<u32>, first: u32) -> Event {
    let (process, tid) = owner.map_or((first, 0), |process| (process, record.tid));
    let (name, start_ns) = (record.name.into(), record.time_ns);
    let mut event = match record.duration_ns {
        Some(duration_ns) => Event::open_span(process, tid, start_ns, name, Role::Api)
            .ended(End::Returned, Some(start_ns.saturating_add(duration_ns))),
        None => Event::new(process, tid, start_ns, name, Kind::Instant { size: None }),
    };
    event.set(arg::CPU, u64::from(record.cpu));
    if !record.detail.is_empty() {
        event.set("detail", record.detail);
    }
    if owner.is_none() {
        event.set("task", record.task);
        event.set("task_tid", u64::from(record.tid));
    }
    event
}

/// Words of 32 bits in hexadecimal, the highest first.
fn mask(cpus: &BTreeSet<u16>) -> String {
    let word = |index: u16| {
        let its = cpus.iter().filter(|&cpu| cpu / 32 == index);
        format!("{:x}", its.fold(0_u32, |word, cpu| word | 1 << (cpu % 32)))
    };
    let words = cpus.last().map_or(0, |last| last / 32);
    Vec::from_iter((0..=words).rev().map(word)).join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_has_a_word_for_each_32_cpus() {
        assert_eq!(super::mask(&[0, 5, 65].into()), "2,0,21");
    }
}
