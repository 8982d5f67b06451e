//! `systrace import`: a vendor's trace becomes a recording, which readers join to the daemon's.
//!
//! A trace says what its times and numbers mean only further on, or in other files. So it is
//! first read into a [`Spool`] on disk, and written from that.

mod chrome;
mod draft;
mod flight_recorder;
mod folder;
mod input;
mod json;
mod links;
mod number;
mod pickle;
mod rocprof_csv;
mod rocprof_json;
mod spool;
mod write;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use systrace_recording::{Recording, proto::Process};

use self::{draft::Draft, input::explain, json::Json, spool::Spool};

const EDITED_REMEDY: &str = "Give the file as the profiler wrote it";
const NOT_A_TRACE: &str = "it is not a trace that can be imported. Give the JSON of torch.profiler, \
    the JSON or CSV of rocprofv3, msprof's trace_view.json, or a Flight Recorder's dump";

#[derive(clap::Args)]
pub struct Options {
    /// The JSON of torch.profiler, the JSON or a CSV file of rocprofv3, or msprof's
    /// trace_view.json, gzipped or not. Or a dump of PyTorch's Flight Recorder. Or folders of those
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The daemon's --output to add it to, or a new folder
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// The rank that a single file is of [default: what the trace says]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
}

/// What a trace says of itself.
#[derive(Default)]
struct TraceInfo {
    tool: &'static str,
    /// What is to be added to its times to get Unix time. `None` if they count from the boot.
    base_ns: Option<u64>,
    host: Option<String>,
    pid: Option<u32>,
    rank: Option<u32>,
    world_size: Option<u32>,
    notes: Vec<String>,
}

/// Returns what to tell the user.
pub fn run(Options { paths, output, rank }: &Options) -> Result<Vec<String>> {
    let unwritable = || {
        format!(
            "cannot write to {}. Give --output a writable folder with free space",
            output.display()
        )
    };
    let (traces, dumps) = find(paths)?;
    ensure!(
        rank.is_none() || traces.len() + dumps.len() == 1,
        "--rank is for one file, and there are {}. Leave it out",
        traces.len() + dumps.len()
    );
    let draft = Draft::create(output).with_context(unwritable)?;
    let dumps = flight_recorder::read(&dumps, *rank)?;
    let mut all = Vec::new();
    for file in &traces {
        let mut spool = Spool::new(output).with_context(unwritable)?;
        let mut info = read(file, &mut spool).with_context(|| cannot_import(file))?;
        spool.flush().with_context(unwritable)?;
        ensure!(
            !spool.is_empty(),
            "{}: it holds no kernel, copy, collective or range. Profile again, with the device's activity on",
            cannot_import(file)
        );
        let beside = || (info.tool == chrome::MSPROF).then(|| folder::rank_beside(file)).flatten();
        info.rank = rank.or(info.rank).or_else(beside);
        let written =
            crate::progress::during("writing", || write::write(spool, &info, file, &draft));
        all.push((written.with_context(unwritable)?, info));
    }

    let mut sentences = Vec::new();
    if !dumps.is_empty() {
        sentences.push(flight_recorder::write(&dumps, output, &draft).with_context(unwritable)?);
    }
    for (written, _) in &mut all {
        if draft.publish(&written.path, &written.folder).with_context(unwritable)? {
            written.notes.insert(0, "it replaces an earlier import of the same trace".into());
        }
    }
    drop(draft);
    let recording = Recording::open(&[output]).ok();
    for (written, info) in all {
        let folder = output.join(&written.folder);
        sentences.push(format!("imported {} into {}", written.counts, folder.display()));
        let join = recording.as_ref().and_then(|it| describe_join(it, &written.folder, &info));
        sentences.extend(info.notes.into_iter().chain(written.notes).chain(join));
    }
    Ok(sentences)
}

/// Returns the profilers' traces, and the Flight Recorder's dumps.
fn find(paths: &[PathBuf]) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let (mut traces, mut dumps) = (Vec::new(), Vec::new());
    for path in paths {
        if flight_recorder::is_dump(path) {
            dumps.push(path.clone());
        } else if !path.is_dir() {
            traces.push(path.clone());
        } else {
            let its_traces = folder::traces(path).with_context(|| cannot_import(path))?;
            let its_dumps = flight_recorder::dumps(path, !its_traces.is_empty())
                .with_context(|| cannot_import(path))?;
            ensure!(
                its_traces.len() + its_dumps.len() > 0,
                "{}: it is a folder with no profiler's trace and no dump of a Flight Recorder. \
                 Give the one that the profiler wrote to, or name the file",
                cannot_import(path)
            );
            traces.extend(its_traces);
            dumps.extend(its_dumps);
        }
    }
    Ok((traces, dumps))
}

fn cannot_import(path: &Path) -> String {
    format!("cannot import {}", path.display())
}

fn read(path: &Path, spool: &mut Spool) -> Result<TraceInfo> {
    let mut input = input::open(path)?;
    let start = loop {
        let bytes = input.fill_buf().map_err(explain)?;
        let length = bytes.len();
        ensure!(length > 0, "it is empty. Wait for the profiler to finish, or copy it again");
        match bytes.trim_ascii_start().first() {
            Some(&first) => break first,
            None => input.consume(length),
        }
    };
    if !matches!(start, b'{' | b'[') {
        return rocprof_csv::read(path, input, spool);
    }
    let (mut json, mut trace, mut rocprof) = (Json::new(input), chrome::Trace::default(), None);
    if start == b'[' {
        trace.read_events(&mut json, spool)?;
    } else {
        json.each_member(|json, key| match key {
            rocprof_json::KEY => rocprof_json::read(json, spool).map(|info| rocprof = Some(info)),
            _ => trace.read_member(json, key, spool),
        })?;
    }
    json.expect_the_end()?;
    match rocprof {
        Some(info) => Ok(info),
        None if trace.is_known() => trace.info(spool),
        None => bail!(NOT_A_TRACE),
    }
}

/// Which recording readers will join it to.
fn describe_join(recording: &Recording, folder: &str, info: &TraceInfo) -> Option<String> {
    let (job, import) = recording
        .nodes
        .iter()
        .find_map(|job| Some((job, job.imports.iter().find(|it| it.folder == folder)?)))?;
    if job.import.is_none() {
        let Process { pid, rank, .. } = job.processes.get(&import.process)?;
        let who = rank.as_ref().map(|rank| format!("rank {}, ", rank.number)).unwrap_or_default();
        return Some(format!("it joins {who}pid {pid} of {}", job.folder.display()));
    }
    let remedy =
        if info.rank.is_some() { "" } else { ". If its pid is a container's, give --rank" };
    let has_recordings = recording.nodes.iter().any(|job| job.import.is_none());
    has_recordings.then(|| {
        format!("it stands alone, as no recording there has its process at its time{remedy}")
    })
}
