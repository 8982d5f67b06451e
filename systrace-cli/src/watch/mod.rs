//! `systrace watch`: the report's verdict on each job, kept up to date as its nodes' recordings arrive.
//!
//! All that it knows comes from the recordings. Its notes only keep it from saying anything twice.

mod findings;
mod jobs;
mod metrics;
mod node;
mod notes;
mod program;
mod source;

use std::{
    path::PathBuf,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use rayon::ThreadPoolBuilder;
use systrace_analysis::HistoryLimit;

use self::{
    findings::Announcer,
    jobs::Jobs,
    metrics::{Metrics, Snapshot},
    node::{Node, Traffic},
    notes::Notes,
    program::Program,
    source::Source,
};
use crate::{period, say, stop::StopSignal, store::Access};

/// Most of a round over a bucket or a network file system is waiting.
const READING_THREADS: usize = 64;
/// How often it is checked whether the program has ended.
const PROGRAM_POLL: Duration = Duration::from_millis(50);
/// A recording that arrives later than this is history, and nothing should act on it.
const MAX_DELAY: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
pub struct Options {
    /// A folder that holds the outputs of all nodes, one node's --output, or s3://BUCKET/PREFIX
    #[arg(value_name = "DIR", required = true)]
    sources: Vec<PathBuf>,
    /// Where to serve /metrics for Prometheus and /healthz, such as 127.0.0.1:9465
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// Run this for each finding and warning, which it gets as JSON on standard input. No shell is used
    #[arg(long, value_name = "PROGRAM")]
    on_finding: Option<PathBuf>,
    /// Where to note what has been said, so that a restart repeats nothing [default: $XDG_STATE_HOME/systrace]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// How far to look back at the start, unless the notes say that it has been away for longer
    #[arg(long, value_name = "TIME", default_value = "10min", value_parser = period)]
    since: Duration,
    /// How often to look for new data
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = period)]
    every: Duration,
    /// Judge what is there, and exit
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    access: Access,
}

struct Watcher {
    sources: Vec<Source>,
    /// What has ended before this time is left alone.
    horizon: SystemTime,
    traffic: Traffic,
    jobs: Jobs,
    announcer: Announcer,
    notes: Notes,
}

pub fn run(options: &Options) -> Result<()> {
    let mut program = options.on_finding.as_deref().map(Program::find).transpose()?;
    let open = |path: &PathBuf| Source::open(path, &options.access);
    let sources = options.sources.iter().map(open).collect::<Result<Vec<_>>>()?;
    let metrics = options.metrics.as_deref().map(Metrics::serve).transpose()?;
    let (stop, pool) =
        (StopSignal::listen()?, ThreadPoolBuilder::new().num_threads(READING_THREADS).build()?);
    let notes = Notes::open(options, &sources)?;
    let looked_back = SystemTime::now().checked_sub(options.since).unwrap_or(UNIX_EPOCH);
    let mut watcher = Watcher {
        sources,
        horizon: notes.watched_until().map_or(looked_back, |it| it.min(looked_back)),
        traffic: Traffic::default(),
        jobs: Jobs::default(),
        announcer: Announcer::new(options.once, program.is_some()),
        notes,
    };
    let (started, mut is_first) = (Instant::now(), true);
    loop {
        let began = Instant::now();
        if started.elapsed() > MAX_DELAY {
            watcher.horizon = SystemTime::now() - MAX_DELAY;
        }
        pool.install(|| watcher.read());
        if std::mem::take(&mut is_first) {
            let count = watcher.nodes().count();
            say("note", &format!("watching recordings as they arrive ({count} so far)"));
        }
        watcher.judge(options.once);
        if let Some(metrics) = &metrics {
            metrics.publish(watcher.snapshot(began.elapsed()));
        }
        loop {
            let is_busy = program.as_mut().is_some_and(|it| it.advance(&mut watcher.notes));
            let left = options.every.saturating_sub(began.elapsed());
            if options.once && !is_busy {
                return watcher.sources.iter().try_for_each(Source::check);
            }
            if stop.comes_within(if is_busy { PROGRAM_POLL } else { left }) {
                program.iter_mut().for_each(|it| it.finish(&mut watcher.notes));
                return Ok(());
            }
            if !options.once && began.elapsed() >= options.every {
                break;
            }
        }
    }
}

impl Watcher {
    fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.sources.iter().flat_map(Source::nodes)
    }

    fn read(&mut self) {
        let limit = HistoryLimit::among(self.nodes().map(Node::ranks).sum());
        self.sources.iter_mut().for_each(|source| source.read(self.horizon, limit));
        let readable = self.sources.iter_mut().filter(|source| source.is_up());
        self.traffic.update(readable.flat_map(Source::nodes_mut).collect());
    }

    fn judge(&mut self, is_once: bool) {
        self.jobs.update(&self.sources, is_once);
        self.announcer.consider(self.jobs.verdicts(), unix_ns(self.horizon), &mut self.notes);
        if self.sources.iter().all(Source::is_up) {
            self.notes.mark_watched();
        }
    }

    fn snapshot(&self, round: Duration) -> Snapshot {
        Snapshot {
            verdicts: self.jobs.verdicts().cloned().collect(),
            confirmed: self.announcer.confirmed.clone(),
            sources: self.sources.iter().map(|it| (it.name.clone(), it.is_up())).collect(),
            recordings: self.nodes().count(),
            undelivered: self.notes.undelivered.len(),
            round,
        }
    }
}

fn unix_ns(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |it| it.as_nanos() as u64)
}
