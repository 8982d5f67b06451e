//! Streaming the events of a recording to whatever consumes them.

use std::io;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use systrace_recording::{
    End, Event, Job, Kind, Recording, Role, Sequences, Stream, Value,
    proto::{Change, LedgerRow, Loss, Process, process::Part},
};

use crate::{filter::Filter, json_name};

/// Where in a recording something happened.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub job: &'a Job,
    pub process: &'a Process,
    pub step: Option<u64>,
}

/// A process is known by the start of its recording and its id there.
pub type ProcessKey = (u64, u32);

pub fn process_key(job: &Job, process: &Process) -> ProcessKey {
    (job.origin.realtime_ns, process.id)
}

pub trait Sink {
    /// A sample may stand for [several](systrace_recording::Sample::count).
    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()>;

    /// Whether it wants the events before `--steps` read too.
    fn takes_other_steps(&self) -> bool {
        false
    }

    /// If it has a use only for what is so recent.
    fn lookback_ns(&self) -> Option<u64> {
        None
    }

    /// An event that only `--steps` leaves out.
    fn other_step(&mut self, _place: Place<'_>, _event: &Event) {}

    /// `process` is `None` for a loss that concerns the whole job.
    fn loss(&mut self, _job: &Job, _process: Option<&Process>, _loss: &Loss) -> io::Result<()> {
        Ok(())
    }

    /// Whether it shows the numbers of collectives, which can take a pass of their own.
    fn numbers_collectives(&self) -> bool {
        false
    }

    /// Whether it wants the samples of a long wait one by one.
    fn takes_single_samples(&self) -> bool {
        false
    }
}

/// Returns the number of events that passed the filter. Adds to the recording's `damage` what
/// only shows on reading them.
pub fn feed(recording: &mut Recording, filter: &Filter, sink: &mut dyn Sink) -> io::Result<u64> {
    let Recording { jobs, damage, .. } = recording;
    // It draws only on a terminal.
    let progress =
        ProgressBar::new(jobs.iter().flat_map(|job| &job.streams).map(Stream::bytes).sum())
            .with_style(
                ProgressStyle::with_template("reading {wide_bar} {percent}%, {eta} left")
                    .map_err(io::Error::other)?,
            )
            .with_finish(ProgressFinish::AndClear);
    let mut count = 0;
    let splits_samples = sink.takes_single_samples() || filter.has_steps();
    let sequences = Sequences::of(if sink.numbers_collectives() { jobs } else { &[] });
    for job in jobs.iter() {
        let job = &*job.loaded();
        let since_ns = since_ns(job, filter, sink);
        // A loss is told whatever the steps, since it may be why one is missing.
        for loss in job.losses.iter().filter(|loss| !loss.is_of_stacks()) {
            let process = job.processes.get(&loss.process);
            if process.is_none_or(|process| filter.has_process(process)) {
                sink.loss(job, process, loss)?;
            }
        }
        let mut offer = |event: &Event| {
            let lined_up = sequences.apply(job, event);
            let event = lined_up.as_ref().unwrap_or(event);
            let undescribed;
            let process = match job.processes.get(&event.process) {
                Some(process) => process,
                None => {
                    undescribed = Process { id: event.process, ..Process::default() };
                    &undescribed
                }
            };
            let step = job.step_at(process, event.origin_ns());
            match (filter.has_process(process), filter.has_step(step)) {
                (true, true) => {
                    count += 1;
                    sink.event(Place { job, process, step }, event)?;
                }
                (true, false) => sink.other_step(Place { job, process, step }, event),
                (false, _) => {}
            }
            io::Result::Ok(())
        };
        for process in job.processes.values().filter(|process| process.part() != Part::Worker) {
            job.ledger(process.id)
                .iter()
                .filter(|row| row.is_whole_step())
                .try_for_each(|row| offer(&step_span(row)))?;
        }
        if let Some(process) = job.ranks().into_iter().find(|process| filter.has_process(process)) {
            job.changes.iter().try_for_each(|change| offer(&change_mark(process, change)))?;
        }
        // A rank's first events can be in its launcher's stream.
        let is_of_another_rank = |stream: &&Stream| {
            let lead = stream.lead().and_then(|id| job.processes.get(&id));
            lead.is_some_and(|lead| lead.part() == Part::Rank && !filter.has_process(lead))
        };
        for stream in job.streams.iter().filter(|stream| !is_of_another_rank(stream)) {
            stream.read_during(job, since_ns..u64::MAX, damage, |events, bytes| {
                progress.inc(bytes);
                events.iter().try_for_each(|event| {
                    if splits_samples {
                        event.each_sample(job.end_ns, &mut offer)
                    } else {
                        offer(event)
                    }
                })
            })?;
        }
    }
    Ok(count)
}

/// The segments that ended before this need not be read.
fn since_ns(job: &Job, filter: &Filter, sink: &dyn Sink) -> u64 {
    if !filter.has_steps() {
        return sink.lookback_ns().map_or(0, |ns| job.end_ns.saturating_sub(ns));
    }
    let wanted = job.ledgers.values().flatten().filter(|row| filter.has_step(row.step));
    let first_ns = wanted.map(|row| row.start_ns).min();
    first_ns.filter(|_| !sink.takes_other_steps()).unwrap_or(0)
}

fn change_mark(process: &Process, change: &Change) -> Event {
    let name = format!("systrace: {} {}", change.collector, json_name(change.mode())).into();
    let mut mark = Event::new(process.id, 0, change.time_ns, name, Kind::Instant { size: None });
    mark.set("by", json_name(change.author()));
    mark.set("detail", &*change.detail);
    mark
}

fn step_span(row: &LedgerRow) -> Event {
    let mut span = Event::open_span(row.process, row.tid, row.start_ns, "step".into(), Role::Step);
    for share in &row.shares {
        span.args.push((
            format!("{}_ms", json_name(share.column())).into(),
            Value::Real(share.ns as f64 / 1e6),
        ));
    }
    row.totals.iter().for_each(|(name, &total)| span.set(name, total));
    if row.after_loss {
        span.args.push(("after_loss".into(), Value::Flag(true)));
    }
    span.ended(End::Returned, Some(row.end_ns))
}
