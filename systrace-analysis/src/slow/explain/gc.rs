//! Python's garbage collector.

use systrace_recording::Role;

use super::{Case, Explanation, case::stack_of, count};
use crate::{
    Cause,
    evidence::Evidence,
    lines::{Tally, line, place},
};

const OLDEST: u8 = 2;

pub fn explain(case: &Case<'_>) -> Option<Explanation> {
    Some(of(&case.spans(Role::Gc).collect::<Vec<_>>()))
}

pub fn of(collections: &[(&Evidence, u64)]) -> Explanation {
    let by_generation: Tally<_> = collections.iter().map(|(it, ns)| (it.generation, *ns)).collect();
    let generation = by_generation.top().flatten();
    let worst = collections.iter().copied().filter(|(event, _)| event.generation == generation);
    let stack = stack_of(worst.clone());
    let what = if generation == Some(OLDEST) { "full collections" } else { "collections" };
    let counted = count(worst.map(|(event, _)| event), what);
    Explanation {
        cause: Cause::Gc,
        evidence: vec![format!("{counted}, set off at {}", place(stack.as_ref()))],
        advice: format!(
            "gc.freeze() after set-up, or allocate or collect less at {}",
            line(stack.as_deref())
        ),
        stack,
        ..Explanation::default()
    }
}
