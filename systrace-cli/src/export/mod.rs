//! Streaming a recording into another format.

mod jsonl;
mod perfetto;

use std::{
    fs::{File, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt as _,
    path::Path,
};

use anyhow::{Context as _, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use systrace_timeline::{
    End, Event, Job, Recording, Role, Stream, Value,
    proto::{LedgerRow, Loss, Process, process::Part},
};

use crate::{filter::Filter, json_name};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    /// For ui.perfetto.dev
    Perfetto,
    /// One JSON object a line
    Jsonl,
}

impl Format {
    pub fn for_file(path: &Path) -> Self {
        if path.extension().is_some_and(|extension| extension == "jsonl") {
            Self::Jsonl
        } else {
            Self::Perfetto
        }
    }
}

/// Where in a recording something happened.
#[derive(Clone, Copy)]
struct Place<'a> {
    job: &'a Job,
    process: &'a Process,
    step: Option<u64>,
}

/// An export format.
trait Sink {
    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()>;
    /// `process` is `None` for a loss that concerns the whole job.
    fn loss(&mut self, job: &Job, process: Option<&Process>, loss: &Loss) -> io::Result<()>;
}

/// Adds to the recording's `damage` what only shows on reading the events.
pub fn run(
    recording: &mut Recording,
    format: Format,
    output: &Path,
    filter: &Filter,
) -> Result<()> {
    let cannot_write = || {
        format!("cannot write {}. Give --output a writable place with free space", output.display())
    };
    let mut write_to = |file: &mut dyn Write| {
        let mut buffer = BufWriter::with_capacity(1 << 20, file);
        let exported = match format {
            Format::Perfetto => perfetto::Perfetto::new(&mut buffer, &recording.jobs)
                .and_then(|mut sink| feed(recording, filter, &mut sink)),
            Format::Jsonl => feed(recording, filter, &mut jsonl::Jsonl::new(&mut buffer)),
        };
        let count =
            exported.and_then(|count| buffer.flush().map(|()| count)).with_context(cannot_write)?;
        ensure!(
            count > 0 || !filter.is_set(),
            "nothing matches --ranks and --steps. `systrace report` shows what there is"
        );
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

/// Returns the number of events that passed the filter.
fn feed(recording: &mut Recording, filter: &Filter, sink: &mut dyn Sink) -> io::Result<u64> {
    let Recording { jobs, damage } = recording;
    // It draws only on a terminal.
    let progress =
        ProgressBar::new(jobs.iter().flat_map(|job| &job.streams).map(Stream::bytes).sum())
            .with_style(
                ProgressStyle::with_template("exporting {wide_bar} {percent}%, {eta} left")
                    .map_err(io::Error::other)?,
            )
            .with_finish(ProgressFinish::AndClear);
    let mut count = 0;
    for job in jobs.iter() {
        // A loss is told whatever the steps, since it may be why one is missing.
        for loss in &job.losses {
            let process = job.processes.get(&loss.process);
            if process.is_none_or(|process| filter.has_process(process)) {
                sink.loss(job, process, loss)?;
            }
        }
        let mut offer = |event: &Event| {
            let undescribed;
            let process = match job.processes.get(&event.process) {
                Some(process) => process,
                None => {
                    undescribed = Process { id: event.process, ..Process::default() };
                    &undescribed
                }
            };
            let step = job.step_at(process, event.start_ns);
            if filter.has_process(process) && filter.has_step(step) {
                count += 1;
                sink.event(Place { job, process, step }, event)?;
            }
            io::Result::Ok(())
        };
        for process in job.processes.values().filter(|process| process.part() != Part::Worker) {
            job.ledger(process.id)
                .iter()
                .filter(|row| row.is_whole_step())
                .try_for_each(|row| offer(&step_span(row)))?;
        }
        for stream in &job.streams {
            stream.read(job, damage, |events, bytes| {
                progress.inc(bytes);
                events.iter().try_for_each(&mut offer)
            })?;
        }
    }
    Ok(count)
}

fn step_span(row: &LedgerRow) -> Event {
    let mut span = Event::open_span(row.process, row.tid, row.start_ns, "step".into(), Role::Step);
    for share in &row.shares {
        span.args.push((
            format!("{}_ms", json_name(share.column())).into(),
            Value::Real(share.ns as f64 / 1e6),
        ));
    }
    if row.after_loss {
        span.args.push(("after_loss".into(), Value::Flag(true)));
    }
    span.ended(End::Returned, Some(row.end_ns))
}
