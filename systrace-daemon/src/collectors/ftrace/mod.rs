//! The `ftrace` window: the kernel's tracepoints and functions, in a tracefs instance of its own.

mod instance;
mod line;

use std::{collections::BTreeSet, io::BufRead as _, thread, time::Duration};

use anyhow::{Context as _, Result, ensure};

use systrace_recording::{
    End, Event, Kind, Role, arg,
    proto::{Loss, loss::Cause},
};

use self::{
    instance::Instance,
    line::{Line, Record},
};
use super::{CollectorSettings, CollectorThread, FTRACE, ThreadContext};
use crate::{
    clock,
    kernel::{host, tracefs::append},
    messages::RecorderMessage,
    stacks::Cache,
};

const POLL_PERIOD: Duration = Duration::from_millis(20);
const BATCH_LINES: usize = 2048;
const MAX_THREADS: usize = 1 << 16;

/// By tid, the traced process that the thread belongs to.
type Owners = Cache<u32, Option<u32>, MAX_THREADS>;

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

pub fn start(
    CollectorSettings { ftrace: settings, .. }: &CollectorSettings,
    context: ThreadContext,
) -> Result<CollectorThread> {
    ensure!(
        host::pid_namespace().is_none(),
        "ftrace numbers tasks as the host does. Run the daemon in the host's pid namespace"
    );
    let mut instance = Instance::create().context("no tracefs instance can be made")?;
    instance.configure(settings)?;
    let (scope, switch) = (settings.scope.clone(), instance.path.join("tracing_on"));
    let mut running = context.spawn(FTRACE, move |context| {
        if let Err(error) = instance.record(&scope, &context) {
            log::warn!("ftrace has stopped: {error:#}");
        }
    })?;
    running.switch_off = Some(Box::new(|| drop(append(switch, "0"))));
    Ok(running)
}

impl Instance {
    fn record(mut self, scope: &Scope, context: &ThreadContext) -> Result<()> {
        // An empty filter would let the whole host through.
        while context.processes.all().is_empty() && context.is_open() {
            thread::sleep(POLL_PERIOD);
        }
        if !matches!(scope, Scope::Host) {
            let is_wanted = |pid| !matches!(scope, Scope::Processes(pids) if !pids.contains(&pid));
            let all = context.processes.all();
            let tids = all.iter().filter(|(_, it)| is_wanted(it.pid)).flat_map(|(_, it)| it.tids());
            let tids: String = tids.map(|tid| format!("{tid} ")).collect();
            ensure!(!tids.is_empty(), "its processes are gone");
            self.write("set_event_pid", &tids)?;
            // A kernel without function tracers has no such file.
            let _ = self.write("set_ftrace_pid", &tids);
        }
        self.write("tracing_on", "1")?;
        let mut owners = Cache::default();
        while context.is_open() {
            if !self.read(&mut owners, context) {
                thread::sleep(POLL_PERIOD);
            }
        }
        self.write("tracing_on", "0")?;
        while self.read(&mut owners, context) {}
        Ok(())
    }

    /// Returns whether there may be more.
    fn read(&mut self, owners: &mut Owners, context: &ThreadContext) -> bool {
        let (all, mut events, mut bytes) = (context.processes.all(), Vec::new(), Vec::new());
        let Some(pipe) = &mut self.pipe else { return false };
        let (mut lines, began_ns) = (0, clock::now_ns());
        while lines < BATCH_LINES && pipe.read_until(b'\n', &mut bytes).is_ok_and(|count| count > 0)
        {
            match line::parse(String::from_utf8_lossy(&bytes).trim_end()) {
                Some(Line::Record(record)) => {
                    let find =
                        || all.iter().find(|(_, it)| it.has_thread(record.tid)).map(|&(id, _)| id);
                    let owner = *owners.get_or_insert(record.tid, find);
                    events.push(event(&record, owner, all.first().map_or(1, |&(id, _)| id)));
                }
                Some(Line::Lost(count)) => context.send(RecorderMessage::Lost(Loss {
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
            context.send(RecorderMessage::Events(events));
        }
        lines == BATCH_LINES
    }
}

/// An event of a task that is not the job's goes on the `first` process, and on no thread.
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
