//! File calls, and pages that must be read or freed.

use systrace_recording::{Column, Frame, Role, words::ms};

use super::{Case, Explanation, case::stack_of, count, profile::Comparison};
use crate::{
    Cause,
    lines::{Tally, line, own_line, place},
    slow::model::Metric,
};

pub fn io(case: &Case<'_>) -> Option<Explanation> {
    let (mut found, call) = explain(case, Role::Io, Cause::Io);
    let running_ms = running_ms(case, &found);
    if running_ms > 0.0 {
        found.evidence.push(format!(
            "that includes {} ms of CPU time in and around the calls",
            ms(running_ms)
        ));
        found.excess_ms = Some(case.episode.excess_ms + running_ms);
    }
    let line = line(found.stack.as_deref());
    let advice = if call.contains("sync") {
        format!("sync less often at {line}, or on another thread")
    } else {
        format!("move the file access at {line} out of the step, or to a faster disk")
    };
    Some(Explanation { advice, ..found })
}

/// The ledger has only the time that calls were blocked. They also copy data, wait for a CPU in
/// between, and come with work in the function that makes them.
fn running_ms(case: &Case<'_>, found: &Explanation) -> f64 {
    let steps = case.slow.iter().map(|examined| examined.times.len()).sum::<usize>().max(1);
    let spans_ms = case.spans(Role::Io).map(|(_, ns)| ns as f64 / 1e6).sum::<f64>() / steps as f64;
    let blocked_ms = case.mean(Metric::Column(Column::Io), &case.slow).max(f64::EPSILON);
    let in_calls_ms = case.episode.excess_ms * (spans_ms / blocked_ms - 1.0).clamp(0.0, 1.0);

    let caller = found.stack.as_deref().and_then(own_line);
    let is_callers = |frame: &Frame| {
        caller.is_some_and(|it| (&it.file, &it.function) == (&frame.file, &frame.function))
    };
    let usual = case.usual();
    let differences = Comparison::of(case, &usual, Column::Running).differences;
    let callers = differences.iter().filter(|it| it.code.as_ref().is_some_and(is_callers));
    in_calls_ms + callers.map(|it| it.standing_out_ms).sum::<f64>()
}

pub fn paging(case: &Case<'_>) -> Option<Explanation> {
    let (found, _) = explain(case, Role::Paging, Cause::Paging);
    let line = line(found.stack.as_deref());
    let advice = format!("give the job more memory, or read ahead what {line} touches");
    Some(Explanation { advice, ..found })
}

/// Also returns the name of the spans that took longest.
fn explain(case: &Case<'_>, role: Role, cause: Cause) -> (Explanation, String) {
    let name = case.spans(role).map(|(event, ns)| (&*event.name, ns)).collect::<Tally<_>>().top();
    let worst = || case.spans(role).filter(|(event, _)| Some(&*event.name) == name);
    let path = worst().map(|(event, ns)| (event.detail.as_deref(), ns)).collect::<Tally<_>>().top();
    let (name, stack) = (name.unwrap_or("file"), stack_of(worst()));
    let evidence = format!(
        "{}{}, at {}",
        count(worst().map(|(event, _)| event), &format!("{name} waits")),
        path.flatten().map(|path| format!(" on {path}")).unwrap_or_default(),
        place(stack.as_ref())
    );
    (Explanation { cause, evidence: vec![evidence], stack, ..Default::default() }, name.into())
}
