//! `systrace jobs`: the service's recordings that the caller may read.

use std::{collections::BTreeMap, fmt, time::UNIX_EPOCH};

use anyhow::Result;
use serde::Serialize;
use systrace_recording::{History, Printable, Tail, proto::process::Part, words};

use crate::{
    control::Daemon,
    service::{Job, Service},
    table::Table,
};

/// A job's script is looked for in so many of its ledger's first chunks, which is about a minute.
const SEARCHED_CHUNKS: usize = 150;

#[derive(Serialize)]
pub struct Jobs {
    /// The oldest first.
    jobs: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    /// What `--job` takes.
    id: String,
    name: String,
    started: String,
    seconds: f64,
    running: bool,
    recording: String,
    labels: BTreeMap<String, String>,
}

impl Jobs {
    pub fn of(daemon: &Daemon) -> Result<Self> {
        Ok(Self { jobs: Service::find(daemon)?.jobs.into_iter().filter_map(Listed::of).collect() })
    }
}

impl Listed {
    /// `None` if it has just been deleted.
    fn of(Job { about, storage }: Job) -> Option<Self> {
        let mut tail = Tail::of(&storage, about.recording.as_ref()).ok()??;
        let (mut history, mut chunks) = (History::default(), 0..SEARCHED_CHUNKS);
        let read = tail.read(|chunk, _| {
            history.absorb(chunk);
            chunks.next().is_some() && history.processes.values().all(|it| it.part() != Part::Rank)
        });
        let end = read.and(tail.modified()).ok()?.duration_since(UNIX_EPOCH).ok()?;
        let id = ["slurm_job", "pod"].into_iter().find_map(|name| about.labels.get(name));
        Some(Self {
            id: id.unwrap_or(&about.recording).clone(),
            name: history.ranks().first().map(|it| it.name.clone()).unwrap_or_default(),
            started: words::date(about.start_ns),
            seconds: (end.as_secs_f64() - about.start_ns as f64 / 1e9).max(0.0),
            running: about.is_running,
            recording: about.recording,
            labels: about.labels,
        })
    }
}

pub fn write(out: &mut fmt::Formatter<'_>, Jobs { jobs }: &Jobs) -> fmt::Result {
    if jobs.is_empty() {
        return writeln!(out, "the service has recorded no job of yours on this node");
    }
    let mut table = Table::new(jobs);
    table.add("job", |job| Printable(&job.id).to_string());
    table.add("uid", |job| Printable(job.labels.get("uid").map_or("", |it| it)).to_string());
    table.add("started", |job| job.started.clone());
    table.add("length", |job| words::period(job.seconds));
    table.add("state", |job| if job.running { "running" } else { "ended" }.into());
    table.add("script", |job| Printable(&job.name).to_string());
    write!(out, "{table}")
}
