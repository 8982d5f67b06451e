//! `--discover`: finds jobs as they start, and keeps a recorder on each.
//!
//! A recorder is a process of its own. One that fails or stalls takes no other job's recording
//! with it, and its memory and its eBPF programs go when its job does.

mod aggregate;
mod jobs;
mod labels;
mod proc_reader;
mod recorder;
mod recordings;
mod retention;
mod rules;
mod scanner;
mod users;

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::unistd::Group;
pub use rules::Rules;
use sd_notify::NotifyState;
use systrace_recording::{Owner, Printable, Retention, Writer};
use tokio::{
    select,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::{interval, sleep, timeout},
};

use self::{
    aggregate::Aggregator,
    jobs::Jobs,
    proc_reader::ProcReader,
    scanner::{Criteria, Scan, Scanner},
    users::UserLimits,
};
use crate::{
    kernel::{Layout, host},
    logging::log_line,
    options::Options,
    server::{Backend as _, Server},
    trace::unwritable,
};

/// The members of this group may read the recordings, and ask for the status.
const GROUP: &str = "systrace";
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(5);
/// Old kernels detach probes slowly, and a recorder can finish that without the service.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

/// Runs until a signal or `--duration` ends it. On SIGHUP, `load` gives the new options.
pub async fn run(
    mut options: Options,
    caller: Option<Owner>,
    load: fn() -> Result<Options>,
) -> Result<ExitCode> {
    host::check_privileges()?;
    host::check_kernel()?;
    Layout::read(&options.recording.btf)?;
    let group = || Some(Owner { uid: 0, gid: Group::from_name(GROUP).ok()??.gid.as_raw() });
    let (owner, output) = (caller.or_else(group), &options.recording.output);
    Writer::prepare_output(output, owner).map_err(|error| unwritable(output, &error))?;

    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let aggregator = Aggregator::new();
    let _server = Server::start(&options, owner, aggregator.clone())?;
    let (send, mut events) = mpsc::unbounded_channel();
    let mut jobs = Jobs::new(owner, aggregator.clone(), send);
    let reader = ProcReader::default();
    let mut scans = configure(&options, &jobs, &aggregator, &reader)?;
    let (retention, mut applied) = (retention::start(output.clone())?, None);
    notify(NotifyState::Ready);

    let mut watchdog = interval(WATCHDOG_INTERVAL);
    let mut time_is_up = std::pin::pin!(sleep(options.duration.unwrap_or(Duration::MAX)));
    loop {
        let limits = Retention { bytes: options.recording.max_disk, age: options.service.max_age };
        let wanted = (limits, !jobs.is_empty());
        if applied.replace(wanted) != Some(wanted) {
            let _ = retention.send(wanted);
        }
        select! {
            Some(event) = events.recv() => jobs.handle(event),
            Some(Scan { candidates, excluded }) = scans.recv() => {
                aggregator.state().last_scan = Some(Instant::now());
                jobs.stop(|root| excluded.contains(&root));
                jobs.assign(candidates, &options).await;
            }
            _ = watchdog.tick() => if aggregator.is_healthy() { notify(NotifyState::Watchdog) },
            _ = hangup.recv() => {
                let reloaded = load().and_then(|new| {
                    check_reloadable(&options, &new)?;
                    scans = configure(&new, &jobs, &aggregator, &reader)?;
                    let has_new_access = new.service.no_user_access != options.service.no_user_access;
                    jobs.stop(|_| new.recording != options.recording || has_new_access);
                    options = new;
                    Ok(())
                });
                match reloaded {
                    Ok(()) => log_line(format_args!("reloaded the settings")),
                    Err(error) => log::error!("{}. The old settings stay", Printable(&format!("{error:#}"))),
                }
            }
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            () = &mut time_is_up => break,
        }
    }
    notify(NotifyState::Stopping);
    jobs.stop(|_| true);
    let all_exited = async {
        while !jobs.is_empty()
            && let Some(event) = events.recv().await
        {
            jobs.handle(event);
        }
    };
    if timeout(STOP_TIMEOUT, all_exited).await.is_err() {
        log::warn!("some recorders are still writing or detaching, and will end by themselves");
    }
    Ok(ExitCode::SUCCESS)
}

/// Does nothing unless systemd listens.
fn notify(state: NotifyState<'_>) {
    let _ = sd_notify::notify(false, &[state]);
}

/// Starts a scanner with the rules in `options`, which also checks the present `jobs` against them.
fn configure(
    options: &Options,
    jobs: &Jobs,
    aggregator: &Aggregator,
    reader: &ProcReader,
) -> Result<mpsc::Receiver<Scan>> {
    let (catalog, rules) = (options.recording.load_catalog()?, Rules::of(&options.service)?);
    let user_limits = UserLimits::of(options, &catalog)?;
    let mut state = aggregator.state();
    state.user_limits = user_limits;
    state.folder = options.recording.output.to_string_lossy().into();
    state.budget_percent = options.recording.budget.0.map(|share| (1e6 * share).round() / 1e4);
    Ok(Scanner::start(Criteria { catalog, rules }, reader.clone(), jobs.roots().collect()))
}

fn check_reloadable(old: &Options, new: &Options) -> Result<()> {
    ensure!(
        (&new.recording.output, &new.socket, &new.compat_socket, &new.metrics)
            == (&old.recording.output, &old.socket, &old.compat_socket, &old.metrics)
            && new.service.scripts_in_metrics == old.service.scripts_in_metrics,
        "output, sockets and metrics change only with a restart"
    );
    Ok(())
}
