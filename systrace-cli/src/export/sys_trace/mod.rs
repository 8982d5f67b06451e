//! `--format systrace`: the files of openEuler's sysTrace, for the analysers that read them.

mod calls;
mod drafts;
mod gil;
mod markers;
mod omissions;
mod scheduling;
mod schema;
mod stages;

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use systrace_recording::{
    Event, Job, Kind, Recording, Role, arg,
    proto::{Process, process::Part},
};

use self::{
    drafts::{Drafts, File, Layout},
    omissions::Omissions,
    schema::Message,
    stages::{Outline, Outlines},
};
use crate::{
    feed::{Place, ProcessKey, Sink, feed, process_key},
    filter::{Filter, NO_MATCH},
    output::write_folder,
};

/// Where sysTrace puts its files.
pub const FOLDER_VARIABLE: &str = "SYSTRACE_DUMP_PATH";

#[derive(clap::Args, Clone, Copy, Default, PartialEq)]
#[command(next_help_heading = "With --format systrace")]
pub struct SysTraceOptions {
    /// Write sysTrace's JSON mode in place of protobuf
    #[arg(long)]
    json: bool,
    /// Include the calls whose edges are estimates, although its files cannot mark them
    #[arg(long)]
    with_estimates: bool,
}

/// What all ranks write to.
struct Output {
    drafts: Drafts,
    omissions: Omissions,
    options: SysTraceOptions,
}

/// A rank, as its files are named.
struct Owner {
    host: String,
    number: u32,
    pid: u32,
    script: String,
    outline: Outline,
}

/// What has to wait for later events.
#[derive(Default)]
struct Pending {
    scheduling: scheduling::Threads,
    gil: gil::Handovers,
    markers: markers::Markers,
}

struct Exporter {
    output: Output,
    ranks: BTreeMap<ProcessKey, (Owner, Pending)>,
}

/// Returns the known `gaps`, and a sentence for each other thing that the files lack.
pub fn run(
    recording: &mut Recording,
    folder: &Path,
    filter: &Filter,
    options: SysTraceOptions,
    mut gaps: Vec<String>,
) -> Result<Vec<String>> {
    let mut outlines = Outlines::default();
    feed(recording, filter, &mut outlines)?;
    let mut ranks = BTreeMap::new();
    for job in &recording.jobs {
        for process in job.ranks().into_iter().filter(|process| filter.has_process(process)) {
            let key = process_key(job, process);
            ranks.insert(key, (Owner::of(job, process, outlines.take(key)), Pending::default()));
        }
    }
    write_folder(folder, |draft| {
        let output =
            Output { drafts: Drafts::new(draft), omissions: Omissions::default(), options };
        let mut exporter = Exporter { output, ranks };
        let count = feed(recording, filter, &mut exporter)?;
        ensure!(count > 0 || !filter.is_set(), NO_MATCH);
        Ok(exporter.finish(&recording.jobs, &mut gaps)?)
    })?;
    Ok(gaps)
}

impl Exporter {
    fn finish(self, jobs: &[Job], gaps: &mut Vec<String>) -> io::Result<Vec<PathBuf>> {
        let Self { mut output, ranks } = self;
        let has_stages = ranks.values().all(|(owner, _)| owner.outline.counts_batches());
        for (owner, Pending { scheduling, gil, markers }) in ranks.into_values() {
            scheduling.finish(&owner, &mut output)?;
            gil.finish(&owner, &mut output)?;
            markers.finish(&owner, &mut output)?;
        }
        let Output { mut drafts, omissions, .. } = output;
        gaps.extend(omissions.sentences(jobs, has_stages, |folder| drafts.has(folder)));
        let notes = gaps.iter().flat_map(|it| [it, "\n"]).collect::<String>();
        drafts.append(File::new("", "left-out.txt".into(), Layout::default()), notes.as_bytes())?;
        drafts.finish()
    }
}

impl Sink for Exporter {
    fn event(&mut self, Place { job, process, .. }: Place<'_>, event: &Event) -> io::Result<()> {
        let is_worker = process.part() == Part::Worker;
        let lead = if is_worker { job.processes.get(&process.lead) } else { Some(process) };
        let rank = lead.and_then(|lead| self.ranks.get_mut(&process_key(job, lead)));
        let (Some((owner, pending)), output) = (rank, &mut self.output) else { return Ok(()) };
        match event.role() {
            Some(Role::Io) => calls::file_call(owner, job, event, output),
            Some(Role::OffCpu | Role::RunQueue | Role::Paging) => {
                pending.scheduling.add(owner, job, event, output)
            }
            Some(Role::Api) if calls::is_of_pthread(event) => {
                calls::lock_call(owner, job, event, output)
            }
            // The rest would pass for the rank's own.
            _ if is_worker => Ok(()),
            Some(role) if role == Role::GilWait || event.arg(arg::HOLDS).is_some() => {
                pending.gil.add(job, event, output);
                Ok(())
            }
            Some(Role::Collective) => {
                pending.markers.add(job, event, output);
                Ok(())
            }
            Some(_) => stages::write(owner, job, event, output),
            None if matches!(event.kind, Kind::Sample | Kind::Counter { .. }) => Ok(()),
            None => calls::memory(owner, event, output),
        }
    }

    fn numbers_collectives(&self) -> bool {
        true
    }
}

impl Owner {
    fn of(job: &Job, process: &Process, outline: Outline) -> Self {
        let is_foreign = |letter: char| !letter.is_ascii_alphanumeric() && !".-".contains(letter);
        Self {
            host: job.host.replace(is_foreign, "_"),
            number: process.rank.as_ref().map_or(0, |rank| rank.number),
            pid: process.pid,
            script: process.name.clone(),
            outline,
        }
    }

    /// One of the two traces that are in Chrome's format, whatever the mode.
    fn chrome_trace(&self, plugin: &'static str, head: &'static str, tail: &'static str) -> File {
        let name = format!("{plugin}_{}_rank_{}.json", self.pid, self.number);
        File::new(plugin, name, Layout { head, separator: ",\n", tail })
    }
}

impl Output {
    fn write<M: Message>(&mut self, owner: &Owner, message: &M) -> io::Result<()> {
        let (extension, bytes) = if self.options.json {
            ("json", format!("{}\n", message.as_json()).into_bytes())
        } else {
            // Messages that follow each other read as one, with their lists joined.
            (M::EXTENSION, message.encode_to_vec())
        };
        let name = format!("{}.{extension}", M::stem(owner));
        self.drafts.append(File::new(M::FOLDER, name, Layout::default()), &bytes)
    }

    /// When a span began and ended in Unix nanoseconds, if the files can hold that truthfully.
    fn edges(&mut self, job: &Job, span: &Event) -> Option<(u64, u64)> {
        let Some(end_ns) = span.end_ns() else {
            self.omissions.count(omissions::UNENDED);
            return None;
        };
        // What is estimated of a collective is its number.
        if span.estimated && span.role() != Some(Role::Collective) {
            let is_wanted = self.options.with_estimates;
            self.omissions.count(if is_wanted {
                omissions::UNMARKED
            } else {
                omissions::ESTIMATED
            });
            is_wanted.then_some(())?;
        }
        Some((job.unix_ns(span.start_ns), job.unix_ns(end_ns)))
    }
}

fn microseconds(ns: u64) -> u64 {
    ns / 1000
}

fn thread_name(job: &Job, event: &Event) -> String {
    job.threads.get(&(event.process, event.tid)).cloned().unwrap_or_default()
}
