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
use systrace_control::Overview;
use systrace_recording::{Owner, Writer, proto::Header};
use tokio::sync::{oneshot, watch};

use crate::{
    binary::Libraries,
    catalog::{Catalog, Function},
    clock, collectors,
    control::{Backend, Order, Server, Switchboard, Wiring},
    kernel::{Kernel, Layout, calibrate, host},
    options::Options,
    recorder::{self, Outbox, Processes, Recorder, Sentry, Shared},
    stacks::{Familiar, Sampler, Stacks},
    target::{Target, tree},
    tracker::{Notice, Prober, Pythons, Tracker},
    windows::{Roster, ftrace},
};

const NO_PYTHON: &str = "no process ran a Python that systrace can read";

const NO_RUNTIME: &str = "no ACL, HIP, HSA or CUDA library that was loaded has one of that name";

/// What a probe is taken to cost where that cannot be measured.
const TYPICAL_TRAP_NS: u64 = 4000;

/// All that can fail, done before any process is touched or started.
pub struct Prepared {
    recorder: Recorder,
    tracker: (Tracker, mpsc::Receiver<Notice>),
    switchboard: (Switchboard, mpsc::Receiver<Order>),
    server: Server,
}

/// A recording in progress.
pub struct Tracing {
    pub folder: PathBuf,
    /// Set this to end it.
    pub stop: Arc<AtomicBool>,
    /// Fires once the recording is sealed.
    pub finished: oneshot::Receiver<Result<()>>,
    pub server: Server,
    /// Takes further processes to trace.
    pub more: mpsc::Sender<Target>,
    pub overview: watch::Receiver<Overview>,
}

pub fn prepare(options: &Options, owner: Option<Owner>) -> Result<Prepared> {
    let mut catalog = Catalog::load(&options.catalog)?;
    catalog.select(&options.api)?;
    let catalog = Arc::new(catalog);
    let disabled = options.disabled(&catalog)?;
    let functions = options.functions(&catalog, &disabled)?;
    let asked_for = options.asked_for(&catalog, &functions)?;
    host::check_privileges()?;
    host::check_kernel()?;
    let (_, most_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors)?;
    let Kernel { ring, table, uprobes, hooks, interpreters, tasks, watchpoints } =
        Kernel::load(Layout::read(&options.btf)?, options.kernel_settings())?;
    let trap_ns = calibrate::trap_ns(&uprobes).unwrap_or(TYPICAL_TRAP_NS);
    log::debug!("a probe takes {trap_ns} ns");
    ftrace::remove_leftovers();

    let (notices, noticed) = mpsc::channel();
    let (findings, found) = mpsc::channel();
    let (orders, ordered) = mpsc::channel();
    let (news, heard) = mpsc::sync_channel(recorder::NEWS);
    let (roster, is_sampling) = <(Roster, Arc<AtomicBool>)>::default();
    let wiring = Wiring {
        orders: orders.clone(),
        notices: notices.clone(),
        news,
        roster: roster.clone(),
        is_sampling: is_sampling.clone(),
        driver_root: options.driver_root.clone(),
    };
    let mut switchboard =
        Switchboard::new(catalog.clone(), hooks, options.budget.0, trap_ns, wiring);
    let statuses = switchboard.set_up(|name| disabled.contains(name), asked_for)?;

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
    let (selection, tallies) = (switchboard.selection(), switchboard.tallies());
    let prober = Prober::new(uprobes, catalog.clone(), libraries.clone(), selection, tallies);
    let tracker = Tracker::new(catalog.clone(), libraries, prober, pythons, findings);

    let overview = watch::Sender::default();
    let backend = Backend::Recorder { orders: orders.clone(), overview: overview.subscribe() };
    let mut server = Server::start(owner, backend, options.supervised.as_deref())?;
    let mut writer = create_writer(options, owner)?;
    if options.supervised.is_some() {
        writer.share_the_cap();
    } else if let Err(error) = server.listen_as_asked(options) {
        writer.discard();
        return Err(error);
    }
    writer.facts().statuses = statuses;
    switchboard.folder = writer.path().to_string_lossy().into();

    let sentry = Sentry::new(&writer, overview);
    let shared = Shared {
        outbox: Outbox::new(catalog.clone()),
        catalog,
        settings: collectors::Settings {
            with_sched: switchboard.has_sched(),
            sample_period_ns: sample_period.as_nanos() as u64,
        },
        stacks,
        familiar: Familiar::default(),
        writer,
        shortest_ns: [0; _],
        totals: Vec::new(),
        lost: 0,
    };
    let processes = Processes::new(table, notices, sampler, roster, unmatched, shared);
    let recorder = Recorder::new(ring, found, heard, orders, processes, sentry);
    Ok(Prepared {
        recorder,
        tracker: (tracker, noticed),
        switchboard: (switchboard, ordered),
        server,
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

fn create_writer(options: &Options, owner: Option<Owner>) -> Result<Writer> {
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
    let header = Header { host, writer, origin: Some(clock::snapshot()), labels, import: None };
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
    /// Leaves no empty recording behind when there is nothing to record after all.
    pub fn discard(self) {
        self.recorder.processes.shared.writer.discard();
    }

    /// Starts recording `roots` and their descendants.
    pub fn start(self, roots: Vec<Target>) -> Result<Tracing> {
        let Self { mut recorder, tracker: (tracker, noticed), switchboard, server } = self;
        let folder = recorder.processes.shared.writer.path().to_owned();
        let (finish, finished) = oneshot::channel();
        let (stop, attached) = <(Arc<AtomicBool>, Arc<AtomicBool>)>::default();
        let followed = tree::follow(roots, recorder.processes.table())?;
        let since_ns = clock::now_ns();

        let ((more, newcomers), overview) = (mpsc::channel(), recorder.overview());
        let (is_stopped, path) = (stop.clone(), folder.clone());
        let record = move || {
            for (target, parent) in followed {
                recorder.processes.adopt(target, parent, since_ns);
            }
            let is_attached = attached.clone();
            let track = move || tracker.run(&noticed, || attached.store(true, Ordering::Release));
            thread::Builder::new().name("track".into()).spawn(track)?;
            let switch = move || switchboard.0.run(&switchboard.1);
            let _hooks = thread::Builder::new().name("switch".into()).spawn(switch)?;
            recorder.run(&is_stopped, &is_attached, &newcomers, |ranks, processes| {
                let plural = |count, ending| if count == 1 { "" } else { ending };
                let (s, es) = (plural(ranks, "s"), plural(processes, "es"));
                crate::say(format_args!(
                    "tracing {processes} process{es} ({ranks} rank{s} so far) into {}",
                    path.display()
                ));
            })
        };
        thread::Builder::new().name("record".into()).spawn(move || finish.send(record()))?;
        Ok(Tracing { folder, stop, finished, server, more, overview })
    }
}
