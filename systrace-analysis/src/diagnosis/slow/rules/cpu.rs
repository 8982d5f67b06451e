//! Waits for a CPU, and who had it.

use systrace_recording::{Role, proto::process::Part};

use super::{Case, Explanation};
use crate::diagnosis::{
    Cause, Shape,
    clues::Clue,
    lines::{Tally, place},
    slow::{case::stack_of, suspicion::Against},
};

/// Ranks that share CPUs take turns at being late, and the scheduler can be unfair for a while.
const OWN_CROWD_BAR: f64 = 0.25;
const DAEMON: &str = "systrace-daemon";

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Rival<'a> {
    Quota,
    /// Or the daemon.
    Ranks,
    /// A process that the job started, or another, with its pid and name.
    Child(u32, &'a str),
    Stranger(u32, &'a str),
}

pub fn explain(case: &Case<'_>) -> Option<Explanation> {
    let rivals = case.spans(Role::RunQueue).filter_map(|(it, ns)| Some((rival(case, it)?, ns)));
    let rivals = rivals.collect::<Tally<_>>().ranked();
    let (against, shape) = (case.suspicion.against, case.suspicion.shape);
    // Many strangers can each have a little.
    let is_outside = |(rival, _): &&(Rival<'_>, f64)| *rival != Rival::Ranks;
    let outside: f64 = rivals.iter().filter(is_outside).map(|(_, share)| share).sum();
    let worst = rivals.iter().find(is_outside).filter(|_| outside >= 0.5);

    let (evidence, advice) = match worst.copied() {
        Some((Rival::Quota, share)) => (
            format!("its cgroup had used up its CPU quota for {:.0}% of that time", 100.0 * share),
            "raise the CPU limit, or use fewer threads and workers".into(),
        ),
        Some((Rival::Child(..), _)) if against == Against::Nothing || shape == Shape::Moving => {
            return None;
        }
        Some((Rival::Child(pid, name) | Rival::Stranger(pid, name), share)) => (
            format!("{name} (pid {pid}) had the CPU for {:.0}% of that time", 100.0 * share),
            format!("move {name} (pid {pid}) to other CPUs, or give the rank CPUs of its own"),
        ),
        _ => {
            let is_lopsided = against == Against::Peers && shape != Shape::Moving;
            (is_lopsided && case.suspicion.spell.share() >= OWN_CROWD_BAR).then_some(())?;
            let evidence = "the job's own threads had the CPU for most of that time";
            (evidence.into(), "check how the ranks are pinned, and OMP_NUM_THREADS".into())
        }
    };
    let hog = case.spans(Role::RunQueue).filter_map(|(wait, ns)| Some((wait.holder_tid?, ns)));
    let hog = hog.collect::<Tally<_>>().top();
    let meanwhile = case.during(Role::RunQueue).into_iter().map(|(_, clue, ns)| (clue, ns));
    let stack = stack_of(meanwhile.filter(|(clue, _)| Some(clue.tid) == hog && clue.is_sample()));
    let mut evidence = vec![evidence];
    evidence.extend(stack.as_ref().map(|stack| format!("that was at {}", place(Some(stack)))));
    Some(Explanation {
        cause: Cause::CpuContention,
        evidence,
        advice,
        stack,
        ..Explanation::default()
    })
}

fn rival<'a>(case: &Case<'_>, wait: &'a Clue) -> Option<Rival<'a>> {
    if wait.is_throttled {
        return Some(Rival::Quota);
    }
    let (pid, name) = (wait.neighbour_pid.unwrap_or(0), wait.detail.as_deref()?);
    let followed =
        case.cohort.home(wait.process).0.processes.values().rfind(|process| process.pid == pid);
    Some(match followed.map(|process| process.part()) {
        Some(Part::Rank) => Rival::Ranks,
        Some(_) => Rival::Child(pid, name),
        None if name == DAEMON => Rival::Ranks,
        None => Rival::Stranger(pid, name),
    })
}
