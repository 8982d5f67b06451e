//! `systrace`: reports on recordings and exports them. It needs no privilege.

mod compare;
mod control;
mod daemon;
mod dump;
mod export;
mod feed;
mod filter;
mod import;
mod jobs;
mod memory;
mod output;
mod progress;
mod record;
mod report;
mod service;
mod ship;
mod socket;
mod sources;
mod stacks;
mod stop;
mod store;
mod table;
mod top;
mod watch;

use std::{
    fmt,
    io::{self, IsTerminal as _, Write as _},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::{CommandFactory as _, Parser};
use systrace_analysis::{
    Source, Status,
    compare::Outcome,
    memory::{MemoryReport, MemorySink},
    report::Report,
};
use systrace_control::{Request, parse_duration, parse_setting};
use systrace_recording::{Printable, Recording};

use crate::{
    control::Daemon,
    filter::Filter,
    report::ScopeOptions,
    sources::{HELD_BYTES, Sources, Stores},
    stacks::Stacks,
};

/// Reading is mostly small allocations on several threads.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Reads the recordings that systrace-daemon makes, also while they are being written, and
/// controls a running daemon.
#[derive(Parser)]
#[command(name = "systrace", version)]
enum Command {
    /// Trace a job, and print the verdict at the end. This asks for sudo
    Record(record::Options),
    #[command(flatten)]
    Read(Reading),
    /// Say whether a change has made a job slower, by how much, and at which lines
    Compare(compare::Options),
    /// Print where every rank of a running job is now, and if it is stuck, why
    Dump {
        /// The job's launcher, or a rank. Its descendants are included. Repeatable. Without the service this asks for sudo [default: your latest job]
        #[arg(long, short, conflicts_with = "job", value_delimiter = ',')]
        pid: Vec<u32>,
        /// Print every native and kernel frame, not only the innermost
        #[arg(long)]
        full: bool,
        /// Print JSON: a report, with the stacks in it
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// List your jobs that the service has recorded on this node
    Jobs {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Add a vendor's trace to a recording, or make one of it or of a Flight Recorder's dumps
    Import(import::Options),
    /// Copy recordings to S3-compatible storage as they grow
    Ship(ship::Options),
    /// Follow the recordings of all nodes, and say at once what goes wrong in any job
    Watch(watch::Options),
    /// Show a running daemon's ranks, where their time goes, and which is the culprit
    Top {
        /// Print once and exit, as is done where there is no terminal
        #[arg(long)]
        once: bool,
        /// Print JSON, once
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Print what each collector of a running daemon does, and what it costs
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Turn a collector of a running daemon on. This needs root, except for a window on your own job under the service
    Enable {
        /// The collector, as `systrace status` lists it
        #[arg(value_name = "NAME")]
        collector: String,
        /// The collector's settings, and duration=TIME. That is 10s for a window unless given, and 0 means no limit
        #[arg(value_name = "KEY=VALUE", value_parser = parse_setting)]
        settings: Vec<(String, String)>,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Turn a collector of a running daemon off. This needs root, except for a window on your own job under the service
    Disable {
        /// The collector, as `systrace status` lists it
        #[arg(value_name = "NAME")]
        collector: String,
        #[command(flatten)]
        daemon: Daemon,
    },
}

#[derive(clap::Subcommand)]
enum Reading {
    /// Say which rank is slow, stuck, dead or leaking, why, and at which line
    Report {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Also write a page with charts and flame graphs, which works offline
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
        /// Exit with status 1 if there is no verdict, or a finding other than that the job was told to stop
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        scope: ScopeOptions,
        #[command(flatten)]
        sources: Sources,
    },
    /// Print each thread's last known stack, with alike ranks together
    Stacks {
        /// Print every native and kernel frame, not only the innermost
        #[arg(long)]
        full: bool,
        /// Print JSON, with every frame
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        sources: Sources,
    },
    /// Print who holds memory, who held the peak, and what keeps growing
    Memory {
        /// How many stacks to list for each figure
        #[arg(long, value_name = "N", default_value_t = 5)]
        top: usize,
        /// Print JSON, with every frame
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        sources: Sources,
    },
    /// Write a timeline or a profile for another tool
    Export {
        #[command(flatten)]
        options: export::Options,
        #[command(flatten)]
        sources: Sources,
    },
}

fn main() -> ExitCode {
    systrace_manual::write_if_asked(Command::command);
    output::restrict_umask();
    run(Command::parse()).unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        say("error", &format!("{error:#}"));
        ExitCode::from(2)
    })
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Record(options) => return record::run(&options),
        Command::Read(reading) => return read(reading),
        Command::Compare(options) => {
            let comparison = compare::run(&options)?;
            print_verdict(&comparison, options.json, compare::write)?;
            return Ok(u8::from(options.check && comparison.outcome == Outcome::Slower).into());
        }
        Command::Dump { pid, full, json, daemon } => {
            print(&dump::Dump::of(&pid, &daemon, full)?, json, dump::write)
        }
        Command::Jobs { json, daemon } => print(&jobs::Jobs::of(&daemon)?, json, jobs::write),
        Command::Watch(options) => watch::run(&options),
        Command::Import(options) => {
            let sentences = import::run(&options)?;
            Ok(sentences.iter().try_for_each(|it| writeln!(io::stdout(), "{}", Printable(it)))?)
        }
        Command::Ship(options) => {
            Ok(writeln!(io::stdout(), "{}", Printable(&ship::run(&options)?))?)
        }
        Command::Top { once, json, daemon } if once || json || !io::stdout().is_terminal() => {
            print(&daemon.overview()?, json, top::write)
        }
        Command::Top { daemon, .. } => top::watch(&daemon),
        Command::Status { json, daemon } => print(&daemon.status()?, json, control::write_status),
        Command::Enable { collector, settings, daemon } => {
            daemon.change(Request::Enable { collector, settings: settings.into_iter().collect() })
        }
        Command::Disable { collector, daemon } => daemon.change(Request::Disable { collector }),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn read(command: Reading) -> Result<ExitCode> {
    let (Reading::Report { sources, .. }
    | Reading::Stacks { sources, .. }
    | Reading::Memory { sources, .. }
    | Reading::Export { sources, .. }) = &command;
    let held_bytes = if let Reading::Memory { .. } = command { u64::MAX } else { HELD_BYTES };
    let (mut recording, stores) = progress::during("opening", || sources.open(held_bytes))?;
    stores.check()?;
    let outcome = render(command, &mut recording, &stores);
    stores.check()?;
    // Damage may also be why the command found nothing.
    if let [first, others @ ..] = &*recording.damage.sentences() {
        let others = match others.len() {
            0 => String::new(),
            count => format!(" (and {count} more; `systrace report` lists them)"),
        };
        let remedy = "The rest was read; if this is a copy, copy it again";
        say("warning", &format!("{first}{others}. {remedy}"));
    }
    outcome
}

fn render(command: Reading, recording: &mut Recording, stores: &Stores) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    match command {
        Reading::Report { json, html, check, scope, .. } => {
            let scope = scope.apply(recording)?;
            let report = progress::during("judging", || Report::of(recording, scope));
            let mut layouts = report.jobs.iter().filter_map(|it| it.verdict.layout);
            ensure!(
                report.scope.parallelism.is_none() || layouts.any(|it| it.source == Source::Given),
                "the sizes in --parallel do not fit the job's ranks. Check them against its world size"
            );
            stores.check()?;
            if check && ![Status::Healthy, Status::Stopped].contains(&report.status) {
                status = ExitCode::FAILURE;
            }
            if let Some(path) = &html {
                report::html::write(&report, recording, path)?;
            }
            if html.is_none_or(|path| path.as_os_str() != "-") {
                print_verdict(&report, json, report::write)?;
            }
        }
        Reading::Stacks { full, json, filter, .. } => {
            print(&Stacks::of(recording, &filter, full)?, json, stacks::text::write)?
        }
        Reading::Memory { top, json, filter, .. } => {
            let mut sink = MemorySink::new(filter.steps.clone(), top);
            feed::feed_some(recording, &filter, &mut sink)?;
            print(&MemoryReport::of(recording, sink), json, memory::write)?
        }
        Reading::Export { options, .. } => {
            export::run(recording, options)?.iter().for_each(|gap| say("warning", gap))
        }
    }
    Ok(status)
}

fn print<T: serde::Serialize>(
    what: &T,
    as_json: bool,
    write: fn(&mut fmt::Formatter<'_>, &T) -> fmt::Result,
) -> Result<()> {
    let plain = fmt::from_fn(|out| write(out, what));
    let text = if as_json { serde_json::to_string_pretty(what)? + "\n" } else { plain.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// A reader that has seen enough must not turn a finding into a pass.
fn print_verdict<T: serde::Serialize>(
    what: &T,
    as_json: bool,
    write: fn(&mut fmt::Formatter<'_>, &T) -> fmt::Result,
) -> Result<()> {
    print(what, as_json, write).or_else(|it| if is_closed_pipe(&it) { Ok(()) } else { Err(it) })
}

fn say(level: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{level}: {}", Printable(message));
}

fn period(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text).filter(|it| !it.is_zero()).ok_or("write a time above zero, such as 10s")
}

/// The name that an enumeration of the schema has in JSON, such as `peer_wait`.
fn json_name(value: impl serde::Serialize) -> &'static str {
    serde_variant::to_variant_name(&value).unwrap_or_default()
}

#[test]
fn the_reference_is_current() {
    let page = systrace_manual::reference(Command::command());
    expect_test::expect_file!["../../docs/reference/systrace.md"].assert_eq(&page);
}
