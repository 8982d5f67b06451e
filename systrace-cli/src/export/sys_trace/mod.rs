//! `--format systrace`: the files of openEuler's sysTrace, for the analysers that read them.

mod calls;
mod files;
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

use anyhow::Result;
use systrace_analysis::sink::{Place, ProcessKey, Sink, process_key};
use systrace_recording::{
    Event, History, Kind, Recording, Role, arg,
    proto::{Process, process::Part},
};

use self::{
    files::{BufferedFiles, File, Layout},
    omissions::Omissions,
    schema::Message,
    stages::{AllStageTimes, StageTimes},
};
use crate::{
    feed::{feed, feed_some},
    filter::Filter,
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
    files: BufferedFiles,
    omissions: Omissions,
    options: SysTraceOptions,
}

/// A rank, as its files are named.
struct Owner {
    host: String,
    number: u32,
    pid: u32,
    script: String,
    stages: StageTimes,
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
    recording: &Recording,
    folder: &Path,
    filter: &Filter,
    options: SysTraceOptions,
    mut gaps: Vec<String>,
) -> Result<Vec<String>> {
    let mut all_stages = AllStageTimes::default();
    // This pass takes all steps, so that `--steps` changes no number.
    feed(recording, &filter.with_all_steps(), &mut all_stages)?;
    let mut ranks = BTreeMap::new();
    for node in &recording.nodes {
        for process in node.ranks().into_iter().filter(|process| filter.has_process(process)) {
            let key = process_key(node, process);
            ranks.insert(key, (Owner::of(node, process, all_stages.take(key)), Pending::default()));
        }
    }
    write_folder(folder, |draft| {
        let output =
            Output { files: BufferedFiles::new(draft), omissions: Omissions::default(), options };
        let mut exporter = Exporter { output, ranks };
        feed_some(recording, filter, &mut exporter)?;
        Ok(exporter.finish(recording, &mut gaps)?)
    })?;
    Ok(gaps)
}

impl Exporter {
    fn finish(self, recording: &Recording, gaps: &mut Vec<String>) -> io::Result<Vec<PathBuf>> {
        let Self { mut output, ranks } = self;
        let has_stages = ranks.values().all(|(owner, _)| owner.stages.counts_batches());
        for (owner, Pending { scheduling, gil, markers }) in ranks.into_values() {
            scheduling.finish(&owner, &mut output)?;
            gil.finish(&owner, &mut output)?;
            markers.finish(&owner, &mut output)?;
        }
        let Output { mut files, omissions, .. } = output;
        gaps.extend(omissions.sentences(&recording.nodes, has_stages, |folder| files.has(folder)));
        let damage = recording.damage.sentences();
        let notes = damage.iter().chain(&*gaps).flat_map(|it| [it, "\n"]).collect::<String>();
        files.append(File::new("", "left-out.txt".into(), Layout::default()), notes.as_bytes())?;
        files.finish()
    }
}

impl Sink for Exporter {
    const NUMBERS_COLLECTIVES: bool = true;

    fn event(&mut self, Place { node, process, .. }: Place<'_>, event: &Event) -> io::Result<()> {
        let is_worker = process.part() == Part::Worker;
        let rank = self.ranks.get_mut(&(node.origin.realtime_ns, process.stepping_id()));
        let (Some((owner, pending)), output) = (rank, &mut self.output) else { return Ok(()) };
        match event.role() {
            Some(Role::Io) => calls::file_call(owner, node, event, output),
            Some(Role::OffCpu | Role::RunQueue | Role::Paging) => {
                pending.scheduling.add(owner, node, event, output)
            }
            Some(Role::Api) if calls::is_of_pthread(event) => {
                calls::lock_call(owner, node, event, output)
            }
            // The rest would pass for the rank's own.
            _ if is_worker => Ok(()),
            Some(role) if role == Role::GilWait || event.arg(arg::HOLDS).is_some() => {
                pending.gil.add(node, event, output);
                Ok(())
            }
            Some(Role::Collective) => {
                pending.markers.add(node, event, output);
                Ok(())
            }
            Some(_) => stages::write(owner, node, event, output),
            None if matches!(event.kind, Kind::Sample | Kind::Counter { .. }) => Ok(()),
            None => calls::memory(owner, event, output),
        }
    }
}

impl Owner {
    fn of(node: &History, process: &Process, stages: StageTimes) -> Self {
        let is_foreign = |letter: char| !letter.is_ascii_alphanumeric() && !".-".contains(letter);
        Self {
            host: node.host.replace(is_foreign, "_"),
            number: process.rank.as_ref().map_or(0, |rank| rank.number),
            pid: process.pid,
            script: process.name.clone(),
            stages,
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
        self.files.append(File::new(M::FOLDER, name, Layout::default()), &bytes)
    }

    /// When a span began and ended in Unix nanoseconds, if the files can hold that truthfully.
    fn edges(&mut self, node: &History, span: &Event) -> Option<(u64, u64)> {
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
        Some((node.unix_ns(span.start_ns), node.unix_ns(end_ns)))
    }
}

fn microseconds(ns: u64) -> u64 {
    ns / 1000
}

fn thread_name(node: &History, event: &Event) -> String {
    node.threads.get(&(event.process, event.tid)).cloned().unwrap_or_default()
}
