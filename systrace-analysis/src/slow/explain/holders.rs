//! The GIL and locks, where the line to change is another thread's.

use systrace_recording::{Role, Stack};

use super::{Case, Explanation, case::stack_of, count, gc};
use crate::{
    Cause,
    lines::{Tally, heaviest, line, place},
};

pub fn gil(case: &Case<'_>) -> Option<Explanation> {
    let waited_ns: u64 = case.spans(Role::GilWait).map(|(_, ns)| ns).sum();
    let meanwhile = case.during(Role::GilWait).into_iter();
    let collections =
        meanwhile.filter(|(it, event, _)| event.is(Role::Gc) && event.process == it.rank.id);
    let collections: Vec<_> = collections.map(|(_, event, ns)| (event, ns)).collect();
    if 2 * collections.iter().map(|(_, ns)| ns).sum::<u64>() > waited_ns {
        let mut explanation = gc::of(&collections);
        explanation.evidence.push("they run on another thread, which holds the GIL".into());
        return Some(explanation);
    }

    let (holder, sampled) = holder(case, Role::GilWait);
    let stack = holder_stack(case, Role::GilWait).or(sampled);
    let waits = count(case.spans(Role::GilWait).map(|(event, _)| event), "waits");
    Some(Explanation {
        cause: Cause::Gil,
        evidence: vec![format!("{waits}, while {holder} held it at {}", place(stack.as_ref()))],
        advice: format!(
            "move the work at {} to another process, or into code that lets go of the GIL",
            line(stack.as_deref())
        ),
        stack,
        ..Explanation::default()
    })
}

pub fn lock(case: &Case<'_>) -> Option<Explanation> {
    // A wait knows only where the holder let go, and samples what it did until then.
    let (holder, sampled) = holder(case, Role::LockWait);
    let stack = sampled.or_else(|| holder_stack(case, Role::LockWait));
    let waits = count(case.spans(Role::LockWait).map(|(event, _)| event), "waits");
    Some(Explanation {
        cause: Cause::Lock,
        evidence: vec![
            format!("{waits} at {}", place(stack_of(case.spans(Role::LockWait)).as_ref())),
            format!("{holder} held the lock meanwhile, at {}", place(stack.as_ref())),
        ],
        advice: format!("do the work at {} outside the lock", line(stack.as_deref())),
        stack,
        ..Explanation::default()
    })
}

fn holder_stack(case: &Case<'_>, role: Role) -> Option<Stack> {
    heaviest(case.spans(role).map(|(wait, ns)| (wait.holder_stack.as_ref(), ns)))
}

/// The thread that was waited for most, and where it was sampled meanwhile.
fn holder(case: &Case<'_>, role: Role) -> (String, Option<Stack>) {
    let holders = case.spans(role).filter_map(|(it, ns)| Some(((it.process, it.holder_tid?), ns)));
    let Some((process, tid)) = holders.collect::<Tally<_>>().top() else {
        return ("another thread".into(), None);
    };
    let meanwhile = case.during(role).into_iter().map(|(_, event, ns)| (event, ns));
    let stack = stack_of(meanwhile.filter(|(event, _)| event.tid == tid && event.is_sample()));
    (case.job.thread_name(process, tid), stack)
}
