//! Streaming a recording into another format.

pub mod flamegraph;
mod heap_profile;
mod jsonl;
mod perfetto;
mod pickle;
mod pprof;
mod profile;
mod time_profile;
mod torch_memory;

use std::{
    collections::HashMap,
    hash::Hash,
    io::{BufWriter, Write as _},
    path::Path,
};

use anyhow::{Result, ensure};
use systrace_timeline::Recording;

pub use self::{profile::ProfileOptions, time_profile::Adder};
use crate::{
    feed::feed,
    filter::{Filter, NO_MATCH},
    output::write_whole,
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    /// For ui.perfetto.dev
    Perfetto,
    /// One JSON object a line
    Jsonl,
    /// Sampled stacks or memory, for `pprof` and its kin
    Pprof,
    /// Sampled stacks or memory, as an interactive SVG
    Flamegraph,
    /// Allocations, for PyTorch's memory viewer
    TorchMemory,
}

impl Format {
    pub fn for_file(path: &Path) -> Self {
        match path.extension().and_then(|extension| extension.to_str()) {
            Some("jsonl") => Self::Jsonl,
            Some("pprof") => Self::Pprof,
            Some("svg") => Self::Flamegraph,
            Some("pickle") => Self::TorchMemory,
            _ => Self::Perfetto,
        }
    }
}

pub fn run(
    recording: &mut Recording,
    format: Format,
    output: &Path,
    filter: &Filter,
    options: ProfileOptions,
) -> Result<()> {
    ensure!(
        matches!(format, Format::Pprof | Format::Flamegraph)
            || options == ProfileOptions::default(),
        "--time, --heap and --merge-ranks are for profiles. Add --format pprof or --format flamegraph"
    );
    write_whole(output, "--output", |file| {
        let mut buffer = BufWriter::with_capacity(1 << 20, file);
        let exported = match format {
            Format::Perfetto => perfetto::Perfetto::new(&mut buffer, &recording.jobs, filter)
                .and_then(|mut sink| feed(recording, filter, &mut sink)),
            Format::Jsonl => feed(recording, filter, &mut jsonl::Jsonl::new(&mut buffer)),
            Format::TorchMemory => {
                torch_memory::Snapshot::of(recording, filter)?.write(&mut buffer)
            }
            Format::Pprof | Format::Flamegraph => {
                let profile = match options.heap {
                    Some(which) => heap_profile::of(recording, filter, options, which)?,
                    None => time_profile::of(recording, filter, options)?,
                };
                ensure!(
                    matches!(format, Format::Pprof)
                        || profile.samples.values().any(|values| values[profile.shown] > 0),
                    "no memory was live at the end. Try --heap peak or --heap allocated"
                );
                let write =
                    if let Format::Pprof = format { pprof::write } else { flamegraph::write };
                write(&profile, &mut buffer).map(|()| profile.samples.len() as u64)
            }
        };
        let count = exported?;
        buffer.flush()?;
        ensure!(count > 0 || !filter.is_set(), NO_MATCH);
        Ok(())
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
