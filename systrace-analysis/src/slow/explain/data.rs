//! Batches that are slow to come, whether the rank makes them or its workers do.

use systrace_recording::Role;

use super::{Case, Explanation, case::stack_of, count};
use crate::{
    Cause,
    catalog::mistakes,
    evidence::Evidence,
    lines::{Tally, line, place, waits_on_queue},
    opportunity::Measure,
    statistics::median,
};

/// A file is named if calls on files take this share of the time.
const NOTABLE_IO: f64 = 0.3;
/// A worker is started within this time before its first batch is asked for.
const WORKER_START_NS: u64 = 100_000_000;

pub fn explain(case: &Case<'_>) -> Option<Explanation> {
    (!is_of_evaluations(case)).then_some(())?;
    if let Some(found) = starting_workers(case) {
        return Some(found);
    }
    let meanwhile = case.during(Role::Data);
    let of = |is_own: bool| {
        let those =
            meanwhile.iter().filter(move |(examined, event, _)| examined.is_own(event) == is_own);
        those.map(|&(_, event, ns)| (event, ns))
    };
    let is_sample = |(event, _): &(&Evidence, u64)| event.is_sample();
    let own = stack_of(of(true).filter(is_sample));
    let is_worker = |(event, _): &(&Evidence, u64)| {
        let process = case.job.processes.get(&event.process);
        process.is_some_and(|process| process.lead != process.id && process.pid == event.tid)
    };
    let workers = || of(false).filter(is_sample).filter(is_worker);
    let is_busy =
        |(event, _): &(&Evidence, u64)| event.stack.as_ref().is_some_and(|it| !waits_on_queue(it));
    let theirs = own.as_ref().filter(|own| waits_on_queue(own));
    let theirs = theirs.and_then(|_| stack_of(workers().filter(is_busy)));

    let has_workers = theirs.is_some();
    let stack = theirs.or(own);
    let (who, remedy) = if has_workers {
        ("its DataLoader workers were", "raise num_workers")
    } else {
        ("it was", "load in worker processes (num_workers)")
    };
    let waits = count(case.spans(Role::Data).map(|(event, _)| event), "batches");
    let mut evidence = vec![format!("{waits}, during which {who} at {}", place(stack.as_ref()))];

    let files = of(!has_workers).filter(|(event, _)| event.is(Role::Io) || event.is(Role::Paging));
    let files: Tally<_> = files.map(|(event, ns)| (&event.detail, ns)).collect();
    let waited_ns: u64 = case.spans(Role::Data).map(|(_, ns)| ns).sum();
    let notable = files.top().filter(|_| files.total() as f64 >= NOTABLE_IO * waited_ns as f64);
    evidence.extend(
        notable.and_then(Option::as_ref).map(|it| format!("it waits for files, such as {it}")),
    );
    let advice = format!("make {} cheaper, or {remedy}", line(stack.as_deref()));
    Some(Explanation { cause: Cause::Data, evidence, advice, stack, ..Explanation::default() })
}

/// If most of the waiting is for the first batch of workers that have just been started.
fn starting_workers(case: &Case<'_>) -> Option<Explanation> {
    let is_first = |batch: &Evidence| {
        let (node, id) = case.job.home(batch.process);
        let rank = case.job.processes.get(&batch.process);
        let workers = node.processes.values().filter(|it| it.lead == id && it.id != id);
        let shared = |ns| rank.map_or(ns, |rank| case.job.source.shared_time(rank, ns));
        let around = batch.times.start.saturating_sub(WORKER_START_NS)..batch.times.end;
        // A command that the dataset runs is over before the batch is.
        let mut lasting = workers.filter(|it| it.exit_ns.is_none_or(|ns| shared(ns) > around.end));
        lasting.any(|it| around.contains(&shared(it.start_ns)))
    };
    let long = case.spans(Role::Data).filter(|(_, ns)| *ns >= WORKER_START_NS);
    let firsts = Vec::from_iter(long.filter(|(batch, _)| is_first(batch)));
    let all_ns: u64 = case.spans(Role::Data).map(|(_, ns)| ns).sum();
    (2 * firsts.iter().map(|(_, ns)| ns).sum::<u64>() > all_ns).then_some(())?;
    let own = case
        .during(Role::Data)
        .into_iter()
        .filter(|(rank, it, _)| rank.is_own(it) && it.is_sample());
    let stack = stack_of(own.map(|(_, event, ns)| (event, ns)));
    let mistake = mistakes().iter().find(|it| it.measure == Measure::WorkerStarts)?;
    let waits = count(firsts.iter().map(|(batch, _)| *batch), "waits");
    Some(Explanation {
        cause: Cause::Data,
        evidence: vec![format!("{waits} at {} are for {}", line(stack.as_deref()), mistake.what)],
        advice: mistake.advice.clone(),
        stack,
        ..Explanation::default()
    })
}

/// Whether most of the time is in steps that load far more batches than a step does.
fn is_of_evaluations(case: &Case<'_>) -> bool {
    let mut steps: Vec<(f64, u64)> = Vec::new();
    for examined in &case.slow {
        let mut its = vec![(0.0, 0); examined.times.len()];
        for (batch, ns) in examined.own().filter(|(event, _)| event.is(Role::Data)) {
            let (batches, total_ns) = &mut its[examined.position_of(batch)];
            (*batches, *total_ns) = (*batches + 1.0, *total_ns + ns);
        }
        steps.extend(its);
    }
    let usual = median(steps.iter().map(|(batches, _)| *batches));
    let time: Tally<_> =
        steps.iter().map(|&(batches, ns)| (batches > 2.0 * usual + 2.0, ns)).collect();
    time.top() == Some(true)
}
