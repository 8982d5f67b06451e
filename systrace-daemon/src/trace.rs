//! Setting up a recording, and the threads that make it.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use systrace_timeline::{
    Owner, Writer,
    proto::{CollectorStatus, Header, collector_status::State},
};
use tokio::sync::oneshot;

use crate::{
    binary::Libraries,
    catalog::{Catalog, Function, GC, PYTHON, SCHED, STACKS},
    clock, collectors,
    kernel::{Kernel, Layout, host},
    options::Options,
    recorder::{Outbox, Processes, Recorder, Shared},
    stacks::{Familiar, Sampler, Stacks},
    target::{Target, tree},
    tracker::{Prober, Pythons, Tracker, Wanted, status},
};

const NO_PYTHON: &str = "no process ran a Python that systrace can read";

const NO_RUNTIME: &str = "no ACL, HIP, HSA or CUDA library that was loaded has one of that name";

/// All that can fail, done before any process is touched or started.
pub struct Prepared {
    catalog: Arc<Catalog>,
    disabled: BTreeSet<String>,
    functions: Vec<Function>,
    sample_period: Duration,
    kernel: Kernel,
    writer: Writer,
}

/// A recording in progress.
pub struct Tracing {
    pub folder: PathBuf,
    /// Set this to end it.
    pub stop: Arc<AtomicBool>,
    /// Fires once the recording is sealed.
    pub finished: oneshot::Receiver<Result<()>>,
}

pub fn prepare(options: &Options, owner: Option<Owner>) -> Result<Prepared> {
    let mut catalog = Catalog::load(&options.catalog)?;
    catalog.select(&options.api)?;
    let catalog = Arc::new(catalog);
    let disabled = options.disabled(&catalog)?;
    let functions = options.functions(&catalog, &disabled)?;
    host::check_privileges()?;
    host::check_kernel()?;
    let (_, most_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors)?;
    let kernel = Kernel::load(Layout::read(&options.btf)?, options.kernel_settings(&disabled))?;
    let mut writer = create_writer(&options.output, options.max_disk, owner)?;

    writer.facts().statuses = host_statuses(&catalog, &disabled, &kernel);
    Ok(Prepared {
        catalog,
        disabled,
        functions,
        sample_period: options.sample_period(),
        kernel,
        writer,
    })
}

/// What holds for all processes.
fn host_statuses(
    catalog: &Catalog,
    disabled: &BTreeSet<String>,
    kernel: &Kernel,
) -> Vec<CollectorStatus> {
    let host_wide = [
        (
            SCHED,
            "running, off-CPU and run-queue time",
            kernel.sched.as_ref().and_then(|sched| sched.as_ref().err()),
        ),
        (STACKS, "samples of stacks", kernel.tasks.as_ref().and_then(|tasks| tasks.as_ref().err())),
    ];
    let mut statuses = Vec::new();
    for (collector, subject, error) in host_wide {
        let outcome = match error {
            _ if disabled.contains(collector) => (State::Disabled, String::new()),
            None => (State::Attached, String::new()),
            Some(error) => {
                log::warn!("the {collector} collector is off: {error:#}");
                (State::Broken, format!("{error:#}"))
            }
        };
        statuses.push(status(0, collector, subject, outcome));
    }
    let groups = catalog.groups.iter().filter_map(|group| {
        let collector = group.collector.as_deref()?;
        Some((
            collector,
            &**catalog.descriptions.get(collector).map_or(&group.sees, |all| &all.sees),
        ))
    });
    let turned_off: BTreeSet<_> = groups
        .chain([(PYTHON, "Python functions")])
        .filter(|(collector, _)| disabled.contains(*collector) && !catalog.is_window(collector))
        .collect();
    statuses.extend(turned_off.into_iter().map(|(collector, subject)| {
        status(0, collector, subject, (State::Disabled, String::new()))
    }));
    statuses
}

fn create_writer(output: &Path, disk_cap: u64, owner: Option<Owner>) -> Result<Writer> {
    let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    let time =
        humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace(['-', ':'], "");
    let name = format!(
        "{time}-{}",
        host.replace(|letter: char| !letter.is_alphanumeric() && letter != '.', "-")
    );
    let writer = concat!(env!("CARGO_PKG_NAME"), " ", env!("CARGO_PKG_VERSION")).into();
    let header = Header { host, writer, origin: Some(clock::snapshot()) };
    Writer::create(output, &name, header, disk_cap, owner)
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
        self.writer.discard();
    }

    /// Starts recording `roots` and their descendants.
    pub fn start(self, roots: Vec<Target>) -> Result<Tracing> {
        let Self { catalog, disabled, functions, sample_period, kernel, writer } = self;
        let Kernel { ring, mut table, uprobes, sched, interpreters, tasks, watchpoints } = kernel;
        let folder = writer.path().to_owned();
        let libraries = Arc::new(Libraries::default());
        let (notices, noticed) = mpsc::channel();
        let (findings, found) = mpsc::channel();
        let (finish, finished) = oneshot::channel();
        let (stop, attached) = <(Arc<AtomicBool>, Arc<AtomicBool>)>::default();
        let followed = tree::follow(roots, &mut table)?;
        let since_ns = clock::now_ns();

        let stacks = Stacks::start(libraries.clone())?;
        let sampler = tasks
            .and_then(Result::ok)
            .map(|tasks| Sampler::start(tasks, stacks.clone(), sample_period))
            .transpose()?;
        let asked_for = functions.iter().filter(|function| function.is_asked_for);
        let patterns =
            catalog.symbols.selected.iter().map(|pattern| (pattern.to_string(), NO_RUNTIME.into()));
        let unmatched = asked_for
            .map(|function| (function.entry.to_string(), NO_PYTHON.into()))
            .chain(patterns)
            .collect();
        let wanted =
            Wanted { functions, with_gc: !disabled.contains(GC), with_samples: sampler.is_some() };
        let watchpoints = watchpoints
            .unwrap_or_else(|| Err(anyhow!("watchpoints are turned off")))
            .map_err(|error| format!("{error:#}"));
        let pythons = Pythons::new(interpreters, watchpoints, wanted, libraries.clone());
        let prober = Prober::new(uprobes, catalog.clone(), libraries.clone(), disabled);
        let tracker = Tracker::new(catalog.clone(), libraries, prober, pythons, findings);

        let settings = collectors::Settings {
            with_sched: matches!(sched, Some(Ok(()))),
            sample_period_ns: sample_period.as_nanos() as u64,
        };
        let shared = Shared {
            catalog,
            settings,
            stacks,
            familiar: Familiar::default(),
            outbox: Outbox::default(),
            writer,
            lost: 0,
        };
        let mut processes = Processes::new(table, notices, sampler, unmatched, shared);
        let (is_stopped, path) = (stop.clone(), folder.clone());
        let record = move || {
            for (target, parent) in followed {
                processes.adopt(target, parent, since_ns);
            }
            let is_attached = attached.clone();
            let track = move || tracker.run(&noticed, || attached.store(true, Ordering::Release));
            thread::Builder::new().name("track".into()).spawn(track)?;
            Recorder::new(ring, found, processes).run(
                &is_stopped,
                &is_attached,
                |ranks, processes| {
                    let plural = |count, ending| if count == 1 { "" } else { ending };
                    let (s, es) = (plural(ranks, "s"), plural(processes, "es"));
                    crate::say(format_args!(
                        "tracing {processes} process{es} ({ranks} rank{s} so far) into {}",
                        path.display()
                    ));
                },
            )
        };
        thread::Builder::new().name("record".into()).spawn(move || finish.send(record()))?;
        Ok(Tracing { folder, stop, finished })
    }
}
