//! Setting up a recording, and the threads that make it.

use std::{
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
use systrace_timeline::{
    Owner, Writer,
    proto::{CollectorStatus, Header, collector_status::State},
};
use tokio::sync::oneshot;

use crate::{
    binary::Libraries,
    catalog::{Catalog, SCHED},
    clock,
    kernel::{Kernel, Layout, host},
    options::Options,
    recorder::{Processes, Recorder, Shared},
    symbolize::Symbolizer,
    target::{Target, tree},
    tracker::{Prober, Tracker},
};

/// All that can fail, done before any process is touched or started.
pub struct Prepared {
    catalog: Arc<Catalog>,
    disabled: std::collections::BTreeSet<String>,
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
    let catalog = Arc::new(Catalog::load(&options.catalog)?);
    let disabled = options.disabled(&catalog)?;
    host::check_privileges()?;
    host::check_kernel()?;
    let (_, most_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_descriptors, most_descriptors)?;
    let kernel = Kernel::load(
        Layout::read(&options.btf)?,
        options.kernel_settings(!disabled.contains(SCHED)),
    )?;
    let mut writer = create_writer(&options.output, options.max_disk, owner)?;

    let status = |collector: &str, subject: &str, state: State, reason: String| {
        let (collector, subject, since_ns) = (collector.into(), subject.into(), clock::now_ns());
        CollectorStatus {
            process: 0,
            collector,
            subject,
            state: state.into(),
            reason,
            since_ns,
            late: false,
        }
    };
    let (state, reason) = match &kernel.sched {
        None => (State::Disabled, String::new()),
        Some(Ok(())) => (State::Attached, String::new()),
        Some(Err(error)) => {
            log::warn!("the sched collector is off: {error:#}");
            (State::Broken, format!("{error:#}"))
        }
    };
    writer.facts().statuses.push(status(
        SCHED,
        "running, off-CPU and run-queue time",
        state,
        reason,
    ));
    for group in &catalog.groups {
        let collector = group.collector.as_ref().filter(|&name| disabled.contains(name));
        writer.facts().statuses.extend(
            collector.map(|name| status(name, &group.sees, State::Disabled, String::new())),
        );
    }
    Ok(Prepared { catalog, disabled, kernel, writer })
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
        let Self { catalog, disabled, kernel: Kernel { ring, mut table, uprobes, sched }, writer } =
            self;
        let folder = writer.path().to_owned();
        let libraries = Arc::new(Libraries::default());
        let (notices, noticed) = mpsc::channel();
        let (findings, found) = mpsc::channel();
        let (finish, finished) = oneshot::channel();
        let (stop, attached) = <(Arc<AtomicBool>, Arc<AtomicBool>)>::default();
        let followed = tree::follow(roots, &mut table)?;
        let since_ns = clock::now_ns();

        let prober = Prober::new(uprobes, catalog.clone(), libraries.clone(), disabled);
        let tracker = Tracker::new(catalog.clone(), libraries.clone(), prober, findings);
        let (is_stopped, path) = (stop.clone(), folder.clone());
        // The symboliser cannot move between threads, so the recorder is built on its own.
        let record = move || {
            let shared =
                Shared { catalog, symbolizer: Symbolizer::new(libraries), writer, lost: 0 };
            let mut processes =
                Processes::new(table, notices, matches!(sched, Some(Ok(()))), shared);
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
