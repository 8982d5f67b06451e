//! Batches that are slow to come, whether the rank makes them or its workers do.

use systrace_recording::Role;

use super::{Case, Explanation, case::stack_of, count};
use crate::{
    Cause,
    evidence::Evidence,
    lines::{Tally, line, place, waits_on_queue},
    slow::statistics::median,
};

/// A file is named if calls on files take this share of the time.
const NOTABLE_IO: f64 = 0.3;

pub fn explain(case: &Case<'_>) -> Option<Explanation> {
    (!is_of_evaluations(case)).then_some(())?;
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
