//! Waits for a CPU, and who had it.

use systrace_recording::{Role, proto::process::Part};

use super::{Case, Explanation, case::stack_of};
use crate::{
    Cause, Shape,
    evidence::Evidence,
    lines::{Tally, place},
    slow::detect::Against,
};

/// Ranks that share CPUs take turns at being late, and the scheduler can be unfair for a while.
const MIN_OWN_THREADS_SHARE: f64 = 0.25;
const DAEMON: &str = "systrace-daemon";

#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Competitor<'a> {
    Quota,
    /// The job's own ranks, or the daemon.
    Ranks,
    /// A process that the job started, or another, with its pid and name.
    Child(u32, &'a str),
    Foreign(u32, &'a str),
}

pub fn explain(case: &Case<'_>) -> Option<Explanation> {
    let competitors =
        case.spans(Role::RunQueue).filter_map(|(it, ns)| Some((competitor(case, it)?, ns)));
    let competitors = competitors.collect::<Tally<_>>().ranked();
    let (against, shape) = (case.episode.against, case.shape);
    // Many other processes can each take a little.
    let is_outside = |(competitor, _): &&(Competitor<'_>, f64)| *competitor != Competitor::Ranks;
    let outside: f64 = competitors.iter().filter(is_outside).map(|(_, share)| share).sum();
    let worst = competitors.iter().find(is_outside).filter(|_| outside >= 0.5);

    let (evidence, advice) = match worst.copied() {
        Some((Competitor::Quota, share)) => (
            format!("its cgroup had used up its CPU quota for {:.0}% of that time", 100.0 * share),
            "raise the CPU limit, or use fewer threads and workers".into(),
        ),
        Some((Competitor::Child(..), _))
            if against == Against::Nothing || shape == Shape::Moving =>
        {
            return None;
        }
        Some((Competitor::Child(pid, name) | Competitor::Foreign(pid, name), share)) => (
            format!("{name} (pid {pid}) had the CPU for {:.0}% of that time", 100.0 * share),
            format!("move {name} (pid {pid}) to other CPUs, or give the rank CPUs of its own"),
        ),
        _ => {
            let is_lopsided = against == Against::Peers && shape != Shape::Moving;
            (is_lopsided && case.share() >= MIN_OWN_THREADS_SHARE).then_some(())?;
            let evidence = "the job's own threads had the CPU for most of that time";
            (evidence.into(), "check how the ranks are pinned, and OMP_NUM_THREADS".into())
        }
    };
    let holder = case.spans(Role::RunQueue).filter_map(|(wait, ns)| Some((wait.holder_tid?, ns)));
    let holder = holder.collect::<Tally<_>>().top();
    let meanwhile = case.during(Role::RunQueue).into_iter().map(|(_, event, ns)| (event, ns));
    let stack =
        stack_of(meanwhile.filter(|(event, _)| Some(event.tid) == holder && event.is_sample()));
    let mut evidence = vec![evidence];
    evidence.extend(stack.as_ref().map(|stack| format!("that was at {}", place(Some(stack)))));
    let cause = Cause::CpuContention;
    Some(Explanation { cause, evidence, advice, stack, ..Explanation::default() })
}

fn competitor<'a>(case: &Case<'_>, wait: &'a Evidence) -> Option<Competitor<'a>> {
    if wait.is_throttled {
        return Some(Competitor::Quota);
    }
    let (pid, name) = (wait.neighbour_pid.unwrap_or(0), wait.detail.as_deref()?);
    let followed =
        case.job.home(wait.process).0.processes.values().rfind(|process| process.pid == pid);
    Some(match followed.map(|process| process.part()) {
        Some(Part::Rank) => Competitor::Ranks,
        Some(_) => Competitor::Child(pid, name),
        None if name == DAEMON => Competitor::Ranks,
        None => Competitor::Foreign(pid, name),
    })
}
