//! Streaming a recording into another format.

pub mod flamegraph;
mod heap_profile;
mod jsonl;
mod parquet;
mod perfetto;
mod pickle;
mod pprof;
mod profile;
mod sys_trace;
mod time_profile;
mod torch_memory;

use std::{
    hash::Hash,
    io::{BufWriter, Write as _},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use foldhash::HashMap;
use systrace_recording::Recording;

use self::sys_trace::SysTraceOptions;
pub use self::{profile::ProfileOptions, time_profile::TimeProfiler};
use crate::feed::feed_some;
use crate::filter::Filter;
use crate::output::write_whole;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// For ui.perfetto.dev
    Perfetto,
    /// One JSON object a line
    Jsonl,
    /// Sampled stacks or memory, for `pprof` and similar tools
    Pprof,
    /// Sampled stacks or memory, as an interactive SVG
    Flamegraph,
    /// Allocations, for PyTorch's memory viewer
    TorchMemory,
    /// A folder of tables, for DuckDB, Spark and similar tools
    Parquet,
    /// A folder of openEuler sysTrace's files, for its analysers
    Systrace,
}

#[derive(clap::Args)]
pub struct Options {
    /// What to write [default: perfetto, unless the output's name ends in .jsonl, .pprof, .svg or .pickle]
    #[arg(long, short, ignore_case = true)]
    format: Option<Format>,
    /// The file or folder to write, or - for standard output. sysTrace's files go to
    /// $SYSTRACE_DUMP_PATH without it
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    profile: ProfileOptions,
    #[command(flatten)]
    sys_trace: SysTraceOptions,
}

impl Format {
    fn for_file(path: &Path) -> Self {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("jsonl") => Self::Jsonl,
            Some("pprof") => Self::Pprof,
            Some("svg") => Self::Flamegraph,
            Some("pickle") => Self::TorchMemory,
            _ => Self::Perfetto,
        }
    }
}

/// Returns a sentence for each thing that the export lacks.
pub fn run(recording: &Recording, options: Options) -> Result<Vec<String>> {
    let Options { format, output, filter, profile, sys_trace } = options;
    let is_sys_trace = format == Some(Format::Systrace);
    let theirs = || std::env::var_os(sys_trace::FOLDER_VARIABLE).filter(|it| !it.is_empty());
    let output = output.or_else(|| theirs().filter(|_| is_sys_trace).map(Into::into));
    let output = output.context("say where to write, with --output")?;
    let format = format.unwrap_or_else(|| Format::for_file(&output));
    ensure!(
        matches!(format, Format::Pprof | Format::Flamegraph)
            || profile == ProfileOptions::default(),
        "--time, --heap and --merge-ranks are for profiles. Add --format pprof or --format flamegraph"
    );
    ensure!(
        is_sys_trace || sys_trace == SysTraceOptions::default(),
        "--json and --with-estimates are for sysTrace's files. Add --format systrace"
    );
    let mut gaps = Vec::from_iter(loss_in_words(recording));
    if format != Format::TorchMemory && recording.nodes.iter().any(|node| node.was_brief()) {
        gaps.push(BRIEF.into());
    }
    match format {
        Format::Systrace => gaps = sys_trace::run(recording, &output, &filter, sys_trace, gaps)?,
        Format::Parquet => parquet::run(recording, &output, &filter)?,
        _ => write_file(recording, format, &output, &filter, profile)?,
    }
    Ok(gaps)
}

const BRIEF: &str = "while the job was steady, short waits and most native frames were not recorded. `systrace enable sched` keeps them";

fn loss_in_words(recording: &Recording) -> Option<String> {
    let lost = systrace_analysis::report::lost_events(&recording.nodes);
    (lost > 0)
        .then(|| format!("{lost} events are not in the recording. `systrace report` says why"))
}

fn write_file(
    recording: &Recording,
    format: Format,
    output: &Path,
    filter: &Filter,
    options: ProfileOptions,
) -> Result<()> {
    let profile = || match options.heap {
        Some(which) => heap_profile::of(recording, filter, options, which),
        None => time_profile::of(recording, filter, options),
    };
    write_whole(output, "--output", |file| {
        let mut buffer = BufWriter::with_capacity(1 << 20, file);
        match format {
            Format::Perfetto => {
                let mut sink = perfetto::Perfetto::new(&mut buffer, &recording.nodes, filter)?;
                feed_some(recording, filter, &mut sink)?
            }
            Format::Jsonl => feed_some(recording, filter, &mut jsonl::Jsonl(&mut buffer))?,
            Format::TorchMemory => {
                torch_memory::Snapshot::of(recording, filter)?.write(&mut buffer)?
            }
            Format::Pprof => pprof::write(&profile()?, &mut buffer)?,
            _ => {
                let profile = profile()?;
                ensure!(
                    profile.samples.values().any(|values| values[profile.shown] > 0),
                    "no memory was live at the end. Try --heap peak or --heap allocated"
                );
                flamegraph::write(&profile, &mut buffer)?
            }
        }
        Ok(buffer.flush()?)
    })
}

/// The number of `key`, counting from 1. Calls `announce` if it is new.
fn number<K: Eq + Hash>(table: &mut HashMap<K, u64>, key: K, announce: impl FnOnce(u64)) -> u64 {
    let next = table.len() as u64 + 1;
    *table.entry(key).or_insert_with(|| {
        announce(next);
        next
    })
}
