//! `--discover`: finds jobs as they start, and keeps a recorder on each.
//!
//! A recorder is a process of its own. One that fails or stalls takes no other job's recording
//! with it, and its memory and its eBPF programs go when its job does.

mod chores;
mod directory;
mod jobs;
mod labels;
mod recorder;
mod rules;
mod scanner;

use std::{
    process::ExitCode,
    sync::{Arc, mpsc::Sender},
    time::Duration,
};

use anyhow::Result;
pub use directory::Directory;
use nix::unistd::Group;
pub use rules::Rules;
use sd_notify::NotifyState;
use systrace_recording::{Owner, Printable, Retention, Writer};
use tokio::{
    select,
    signal::unix::{SignalKind, signal},
    sync::mpsc::{self, UnboundedReceiver},
    time::{interval, sleep, timeout},
};

use self::{
    jobs::Jobs,
    recorder::Ending,
    scanner::{Candidate, Scanner},
};
use crate::collectors;
use crate::config;
use crate::kernel::Layout;
use crate::kernel::host;
use crate::logging::log_line;
use crate::options::Options;
use crate::server::Backend;
use crate::server::Server;
use crate::target::Target;
use crate::trace::unwritable;

/// Its members may read the recordings, and ask for the status.
const GROUP: &str = "systrace";
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(5);
/// Old kernels detach probes slowly, and go on with that by themselves.
const PATIENCE_AT_THE_END: Duration = Duration::from_secs(20);

pub enum Event {
    /// By the scanner with that number.
    Found(u32, Vec<Candidate>),
    /// These two are from the recorder with that pid.
    Said(u32, String),
    Ended(u32, Ending),
}

struct Service {
    options: Options,
    jobs: Jobs,
    directory: Directory,
    scanners: Sender<(u32, Scanner)>,
    scanner_number: u32,
    sweeper: Sender<(Retention, bool)>,
}

pub async fn run(options: Options, caller: Option<Owner>) -> Result<ExitCode> {
    host::check_privileges()?;
    host::check_kernel()?;
    Layout::read(&options.btf)?;
    let group = || Some(Owner { uid: 0, gid: Group::from_name(GROUP).ok()??.gid.as_raw() });
    let owner = caller.or_else(group);
    Writer::prepare_output(&options.output, owner)
        .map_err(|it| unwritable(&options.output, &it))?;

    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let directory = Directory::new();
    let mut server = Server::start(owner, Backend::Service(directory.clone()), None)?;
    server.listen_as_asked(&options)?;
    let (send, mut events) = mpsc::unbounded_channel();
    let mut service = Service {
        jobs: Jobs::new(owner, directory.clone(), send.clone()),
        directory,
        scanners: chores::scan(send)?,
        scanner_number: 0,
        sweeper: chores::sweep(options.output.clone())?,
        options,
    };
    service.configure()?;
    notify(NotifyState::Ready);

    let mut watchdog = interval(WATCHDOG_INTERVAL);
    let mut time_is_up = std::pin::pin!(sleep(service.options.duration.unwrap_or(Duration::MAX)));
    loop {
        select! {
            Some(event) = events.recv() => service.handle(event).await,
            _ = watchdog.tick() => if service.directory.is_healthy() { notify(NotifyState::Watchdog) },
            _ = hangup.recv() => match service.reload() {
                Ok(()) => log_line(format_args!("reloaded the settings")),
                Err(error) => log::error!("{}. The old settings stay", Printable(&format!("{error:#}"))),
            },
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            () = &mut time_is_up => break,
        }
    }
    notify(NotifyState::Stopping);
    if timeout(PATIENCE_AT_THE_END, service.finish(&mut events)).await.is_err() {
        log::warn!("some recorders are still writing or detaching, and will end by themselves");
    }
    Ok(ExitCode::SUCCESS)
}

/// Does nothing unless systemd listens.
fn notify(state: NotifyState<'_>) {
    let _ = sd_notify::notify(false, &[state]);
}

impl Service {
    async fn handle(&mut self, event: Event) {
        let was_idle = self.jobs.is_empty();
        match event {
            Event::Found(number, candidates) if number == self.scanner_number => {
                self.directory.entries().scanned = std::time::Instant::now();
                self.jobs.take_in(candidates, &self.options).await;
            }
            Event::Found(..) => {}
            Event::Said(pid, line) => self.jobs.said(pid, line),
            Event::Ended(pid, ending) => self.jobs.ended(pid, ending),
        }
        if was_idle != self.jobs.is_empty() {
            self.order_sweeps();
        }
    }

    fn configure(&mut self) -> Result<()> {
        let (catalog, rules) =
            (collectors::load_catalog(&self.options.catalog)?, Rules::of(&self.options.service)?);
        let is_admitted = |root: &Candidate| {
            Target::open_exactly(root.pid, root.start_ns).is_none_or(|it| rules.admit(&it))
        };
        self.jobs.stop(|root| !is_admitted(root));
        self.scanner_number += 1;
        let _ = self.scanners.send((self.scanner_number, Scanner::new(Arc::new(catalog), rules)));
        self.order_sweeps();
        let mut entries = self.directory.entries();
        entries.folder = self.options.output.to_string_lossy().into();
        entries.budget_percent = self.options.budget.0.map(|share| (1e6 * share).round() / 1e4);
        Ok(())
    }

    fn order_sweeps(&self) {
        let limits = Retention { bytes: self.options.max_disk, age: self.options.service.max_age };
        let _ = self.sweeper.send((limits, !self.jobs.is_empty()));
    }

    fn reload(&mut self) -> Result<()> {
        let (new, old) = (config::load()?, &self.options);
        anyhow::ensure!(
            (&new.output, &new.socket, &new.compat_socket, &new.metrics)
                == (&old.output, &old.socket, &old.compat_socket, &old.metrics),
            "output, sockets and metrics change only with a restart"
        );
        if new.forwarded != old.forwarded {
            self.jobs.stop(|_| true);
        }
        self.options = new;
        self.configure()
    }

    async fn finish(&mut self, events: &mut UnboundedReceiver<Event>) {
        self.jobs.stop(|_| true);
        self.scanner_number += 1;
        while !self.jobs.is_empty()
            && let Some(event) = events.recv().await
        {
            self.handle(event).await;
        }
    }
}
