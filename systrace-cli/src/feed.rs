//! Streaming the events of a recording to whatever consumes them.

use std::{borrow::Cow, io};

use systrace_analysis::sink::{Place, Sink};
use systrace_recording::{
    End, Event, Kind, NodeRecording, Recording, Role, Sequences, Stream, Value,
    proto::{Change, LedgerRow, Process, process::Part},
};

use crate::{
    filter::{Filter, NO_MATCH},
    json_name, progress,
};

/// Returns the number of events that passed the filter.
pub fn feed<S: Sink>(recording: &Recording, filter: &Filter, sink: &mut S) -> io::Result<u64> {
    let nodes = &recording.nodes;
    let bytes = nodes.iter().flat_map(|node| &node.streams).map(Stream::bytes).sum();
    let progress = progress::bar("reading", bytes);
    let mut count = 0;
    let splits_samples = S::SPLITS_SAMPLES || filter.has_steps();
    let sequences = Sequences::of(if S::NUMBERS_COLLECTIVES { nodes } else { &[] });
    for node in nodes.iter() {
        let node = &*node.loaded();
        let since_ns = since_ns(node, filter, sink);
        // A loss is told whatever the steps, since it may be why one is missing.
        for loss in node.losses.iter().filter(|loss| !loss.is_of_stacks()) {
            let process = node.processes.get(&loss.process);
            if process.is_none_or(|process| filter.has_process(process)) {
                sink.loss(node, process, loss)?;
            }
        }
        let mut offer = |event: &Event| {
            let lined_up = sequences.apply(node, event);
            let event = lined_up.as_ref().unwrap_or(event);
            let undescribed = || Process { id: event.process, ..Process::default() };
            let known = node.processes.get(&event.process);
            let process = &*known.map_or_else(|| Cow::Owned(undescribed()), Cow::Borrowed);
            let step = node.step_at(process, event.origin_ns());
            let place = Place { node, process, step };
            match (filter.has_process(process), filter.has_step(step)) {
                (true, true) => {
                    count += 1;
                    sink.event(place, event)?;
                }
                (true, false) => {
                    sink.heaps().into_iter().for_each(|it| it.add_unwanted(place, event))
                }
                (false, _) => {}
            }
            io::Result::Ok(())
        };
        for process in node.processes.values().filter(|process| process.part() != Part::Worker) {
            let mut steps = node.ledger(process.id).iter().filter(|row| row.is_whole_step());
            steps.try_for_each(|row| offer(&step_span(row)))?;
        }
        if let Some(process) = node.ranks().into_iter().find(|process| filter.has_process(process))
        {
            node.changes.iter().try_for_each(|change| offer(&change_mark(process, change)))?;
        }
        // A rank's first events can be in its launcher's stream.
        let is_of_another_rank = |stream: &&Stream| {
            let lead = stream.lead().and_then(|id| node.processes.get(&id));
            lead.is_some_and(|lead| lead.part() == Part::Rank && !filter.has_process(lead))
        };
        for stream in node.streams.iter().filter(|stream| !is_of_another_rank(stream)) {
            stream.read(since_ns..u64::MAX, |events, bytes| {
                progress.inc(bytes);
                events.iter().try_for_each(|event| {
                    if splits_samples {
                        event.each_sample(node.end_ns, &mut offer)
                    } else {
                        offer(event)
                    }
                })
            })?;
        }
    }
    Ok(count)
}

/// Like [`feed`], but fails if the filter leaves nothing.
pub fn feed_some(
    recording: &Recording,
    filter: &Filter,
    sink: &mut impl Sink,
) -> anyhow::Result<()> {
    anyhow::ensure!(feed(recording, filter, sink)? > 0 || !filter.is_set(), NO_MATCH);
    Ok(())
}

/// The segments that ended before this need not be read.
fn since_ns<S: Sink>(node: &NodeRecording, filter: &Filter, sink: &mut S) -> u64 {
    if !filter.has_steps() {
        return node.end_ns.saturating_sub(S::LOOKBACK_NS);
    }
    let wanted = node.ledgers.values().flatten().filter(|row| filter.has_step(row.step));
    let first_ns = wanted.map(|row| row.start_ns).min();
    first_ns.filter(|_| sink.heaps().is_none()).unwrap_or(0)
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
        let name = format!("{}_ms", json_name(share.column()));
        span.set(&name, Value::Real(share.ns as f64 / 1e6));
    }
    row.totals.iter().for_each(|(name, &total)| span.set(name, total));
    if row.after_loss {
        span.set("after_loss", true);
    }
    span.ended(End::Returned, Some(row.end_ns))
}
