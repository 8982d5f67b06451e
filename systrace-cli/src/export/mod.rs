//! Streaming a recording into another format.

mod flamegraph;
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
    fs::{File, Permissions},
    hash::Hash,
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt as _,
    path::Path,
};

use anyhow::{Context as _, Result, ensure};
use systrace_timeline::Recording;

pub use self::profile::ProfileOptions;
use crate::{
    feed::feed,
    filter::{Filter, NO_MATCH},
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
    let cannot_write = || {
        format!("cannot write {}. Give --output a writable place with free space", output.display())
    };
    let mut write_to = |file: &mut dyn Write| {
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
        let count =
            exported.and_then(|count| buffer.flush().map(|()| count)).with_context(cannot_write)?;
        ensure!(count > 0 || !filter.is_set(), NO_MATCH);
        Ok(())
    };

    if output == Path::new("-") {
        return write_to(&mut io::stdout().lock());
    }
    if output.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        return write_to(&mut File::create(output).with_context(cannot_write)?);
    }
    // An export that fails leaves no half file, and an earlier one as it was.
    let folder =
        output.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    let mut draft =
        draft.map_err(|error| io::Error::from(error.kind())).with_context(cannot_write)?;
    write_to(draft.as_file_mut())?;
    draft.persist(output).map(drop).with_context(cannot_write)
}

/// The number of `key`, counting from 1. Calls `announce` if it is new.
fn number<K: Eq + Hash>(table: &mut HashMap<K, u64>, key: K, announce: impl FnOnce(u64)) -> u64 {
    let next = table.len() as u64 + 1;
    *table.entry(key).or_insert_with(|| {
        announce(next);
        next
    })
}
