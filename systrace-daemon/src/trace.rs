//! Setting up a recording, and the threads that make it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::SystemTime,
};

use anyhow::{Result, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use systrace_control::{Overview, Reply, Request};
use systrace_recording::{Owner, Writer, proto::Header};
use tokio::sync::{oneshot, watch};

use crate::{
    binary::Libraries,
    catalog::{Catalog, Function},
    clock,
    collectors::{INCIDENTS, Setup},
    control::{Channels, CollectorControl},
    detail::Detail,
    kernel::{DispatcherSlot, Kernel, Layout, Settings, TrapCosts, host, tracefs},
    live::{Diagnosis, Investigator, LiveAnalysis},
    messages::{ControlCommand, TrackerMessage},
    options::RecordingOptions,
    recorder::{self, Inputs, Processes, Recorder, Shared, WriterThread},
    server::{Backend, NOT_THE_SERVICE},
    stacks::{Sampler, Stacks},
    target::{ProcessList, Target, tree},
    tracker::{Prober, Pythons, TorchScripts, Tracker},
};

const NO_PYTHON: &str = "no process ran a Python that systrace can read";
const NO_RUNTIME: &str = "no ACL, HIP, HSA or CUDA library that was loaded has one of that name";
const NO_VERDICT: &str = "the live verdict has failed; see the daemon's log. Recording goes on, so use `systrace report`";

/// A recording that is set up as far as it can be before any process is touched or started.
pub struct Prepared {
    inputs: Inputs,
    processes: Processes,
    pub writer: Writer,
    overview: watch::Sender<Option<Overview>>,
    tracker: (Tracker, mpsc::Receiver<TrackerMessage>),
    control: (CollectorControl, mpsc::Receiver<ControlCommand>),
    pub backend: LocalBackend,
    investigator: Investigator,
}

/// A recording in progress.
pub struct Tracing {
    /// Set this to end it.
    pub stop: Arc<AtomicBool>,
    /// Gives the recording's folder once that is sealed.
    pub finished: oneshot::Receiver<Result<PathBuf>>,
    /// Takes further processes to trace.
    pub new_roots: mpsc::Sender<Target>,
}

/// Answers requests from this process's own threads.
#[derive(Clone)]
pub struct LocalBackend {
    commands: mpsc::Sender<ControlCommand>,
    pub overview: watch::Receiver<Option<Overview>>,
}

impl Backend for LocalBackend {
    async fn answer(&self, request: Request) -> Reply {
        let (reply, replied) = oneshot::channel();
        let _ = self.commands.send(match request {
            Request::Top {} => {
                return self
                    .overview
                    .borrow()
                    .clone()
                    .map_or(Reply::Error(NO_VERDICT.into()), Reply::Top);
            }
            Request::Status {} => ControlCommand::Status(reply),
            Request::Enable { collector, settings } => {
                ControlCommand::Enable(collector, settings, reply)
            }
            Request::Disable { collector } => ControlCommand::Disable(collector, reply),
            Request::Jobs {} | Request::List { .. } | Request::Open { .. } => {
                return Reply::Error(NOT_THE_SERVICE.into());
            }
        });
        replied.await.unwrap_or_else(|_| Reply::Error("the recording has ended".into()))
    }

    fn is_healthy(&self) -> bool {
        self.overview.has_changed().is_ok()
    }
}

/// `user` is one whom the service lets read the recording, besides its `owner`.
pub fn prepare(
    options: &RecordingOptions,
    owner: Option<Owner>,
    user: Option<u32>,
    slot: Option<DispatcherSlot>,
) -> Result<Prepared> {
    let catalog = Arc::new(options.load_catalog()?);
    let disabled = options.disabled(&catalog)?;
    let functions = options.functions(&catalog, &disabled)?;
    let asked_for = options.asked_for(&catalog, &functions)?;
    host::check_privileges()?;
    host::check_kernel()?;
    let (_, most_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors)?;
    let Kernel {
        ring,
        table,
        focus,
        uprobes,
        hooks,
        interpreters,
        torchscripts,
        tasks,
        watchpoints,
    } = Kernel::load(Layout::read(&options.btf)?, Settings { slot, ..options.kernel_settings() })?;
    let trap_costs = TrapCosts::measure(&uprobes).unwrap_or(TrapCosts::TYPICAL);
    log::debug!("{trap_costs:?}");
    tracefs::remove_leftovers();

    let (to_tracker, tracker_messages) = mpsc::channel();
    let (from_tracker, updates) = mpsc::channel();
    let (to_control, commands) = mpsc::channel();
    let (to_recorder, messages) = mpsc::sync_channel(recorder::MAX_QUEUED_MESSAGES);
    let (list, is_sampling, detail) = <(ProcessList, Arc<AtomicBool>, Detail)>::default();
    let channels = Channels {
        control: to_control.clone(),
        tracker: to_tracker.clone(),
        recorder: to_recorder,
        processes: list.clone(),
        is_sampling: is_sampling.clone(),
        detail: detail.clone(),
        driver_root: options.driver_root.clone(),
    };
    let mut control =
        CollectorControl::new(catalog.clone(), hooks, options.budget.0, trap_costs, channels);
    let statuses = control.set_up(|name| disabled.contains(name), asked_for)?;

    let (libraries, sample_period) = (Arc::new(Libraries::default()), options.sample_period());
    let stacks = Stacks::start(libraries.clone())?;
    let sampler =
        tasks.map(|tasks| Sampler::start(tasks, stacks.clone(), sample_period, is_sampling));
    let sampler = sampler.transpose()?;
    let unmatched = unmatched(&catalog, &functions);
    let watchpoints = watchpoints
        .unwrap_or_else(|| Err(anyhow!("watchpoints are turned off")))
        .map_err(|error| format!("{error:#}"));
    let pythons = Pythons::new(interpreters, watchpoints, functions, libraries.clone());
    let (selection, link_counts) = (control.selection(), control.link_counts());
    let prober = Prober::new(
        uprobes,
        catalog.clone(),
        libraries.clone(),
        selection,
        link_counts,
        trap_costs,
    );
    let torchscripts = TorchScripts::new(torchscripts);
    let tracker = Tracker::new(
        catalog.clone(),
        libraries,
        prober,
        pythons,
        torchscripts,
        from_tracker,
        detail.clone(),
    );

    let overview = watch::Sender::new(Some(Overview::default()));
    let backend = LocalBackend { commands: to_control.clone(), overview: overview.subscribe() };
    let writer = create_writer(options, owner, user)?;
    control.folder = writer.path().to_string_lossy().into();

    let (with_sched, sample_period_ns) = (control.has_sched(), sample_period.as_nanos() as u64);
    let with_incidents = control.selection().is_on(INCIDENTS);
    let setup = Setup { process: 0, pid: 0, with_sched, with_incidents, sample_period_ns };
    let (forbidden, opened) = (options.forbidden(&catalog)?, Default::default());
    let mut shared = Shared::new(catalog, setup, stacks, detail.clone());
    shared.batch.facts.statuses = statuses;
    Ok(Prepared {
        investigator: Investigator { control: to_control.clone(), forbidden, detail, opened },
        inputs: Inputs { ring, table, focus, updates, messages, control: to_control },
        processes: Processes::new(to_tracker, sampler, list, unmatched, shared),
        writer,
        overview,
        tracker: (tracker, tracker_messages),
        control: (control, commands),
        backend,
    })
}

/// What the user has named, with the reason to give if it is never found.
fn unmatched(catalog: &Catalog, functions: &[Function]) -> BTreeMap<String, String> {
    let asked_for = functions.iter().filter(|function| function.is_asked_for);
    let patterns = catalog.symbols.selected.iter().map(|it| (it.to_string(), NO_RUNTIME.into()));
    asked_for
        .map(|function| (function.entry.to_string(), NO_PYTHON.into()))
        .chain(patterns)
        .collect()
}

fn create_writer(
    options: &RecordingOptions,
    owner: Option<Owner>,
    user: Option<u32>,
) -> Result<Writer> {
    let (output, labels) = (&options.output, options.label.iter().cloned().collect());
    let own_name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    let host = options.host.clone().unwrap_or(own_name);
    let time =
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    let name = format!(
        "{time}-{}",
        host.replace(|letter: char| !letter.is_alphanumeric() && letter != '.', "-")
    );
    let writer = concat!(env!("CARGO_PKG_NAME"), " ", env!("CARGO_PKG_VERSION")).into();
    let header =
        Header { host, writer, origin: Some(clock::snapshot()), labels, import: None, user };
    Writer::create(output, &name, header, options.max_disk, owner)
        .map_err(|error| unwritable(output, &error))
}

pub fn unwritable(output: &Path, error: &std::io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write to {}: {error}. Give --output a writable folder with free space",
        output.display()
    )
}

impl Prepared {
    /// Starts recording `roots` and their descendants. Once their probes are attached, `on_ready`
    /// gets a summary for the log.
    pub fn start(
        self,
        roots: Vec<Target>,
        on_ready: impl FnOnce(String) + Send + 'static,
    ) -> Result<Tracing> {
        let Self {
            mut inputs,
            mut processes,
            writer,
            overview,
            tracker,
            control,
            investigator,
            ..
        } = self;
        let folder = writer.path().to_owned();
        let followed =
            tree::follow(roots, |it, parent| inputs.table.follow(it.pid, it.start_ns, parent))?;
        let since_ns = clock::now_ns();
        let analysis = LiveAnalysis::start(Diagnosis::new(&writer, investigator), overview)?;
        let writer = WriterThread::start(writer, analysis)?;

        let ((finish, finished), (new_roots, roots_to_follow)) =
            (oneshot::channel(), mpsc::channel());
        let (stop, attached) = <(Arc<AtomicBool>, Arc<AtomicBool>)>::default();
        let is_stopped = stop.clone();
        let record = move || {
            for (target, parent) in followed {
                processes.adopt(target, parent, since_ns);
            }
            let is_attached = attached.clone();
            let track =
                move || tracker.0.run(&tracker.1, || attached.store(true, Ordering::Release));
            thread::Builder::new().name("track".into()).spawn(track)?;
            let switch = move || control.0.run(&control.1);
            let _hooks = thread::Builder::new().name("control".into()).spawn(switch)?;
            let recorder = Recorder::new(inputs, processes, writer);
            recorder.run(&is_stopped, &is_attached, &roots_to_follow, |ranks, processes| {
                let plural = |count, ending| if count == 1 { "" } else { ending };
                let (s, es) = (plural(ranks, "s"), plural(processes, "es"));
                on_ready(format!(
                    "tracing {processes} process{es} ({ranks} rank{s} so far) into {}",
                    folder.display()
                ));
            })
        };
        thread::Builder::new().name("record".into()).spawn(move || finish.send(record()))?;
        Ok(Tracing { stop, finished, new_roots })
    }
}
