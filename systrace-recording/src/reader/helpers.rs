//! Correcting the daemon where it took a helper process for a rank.
//!
//! The daemon judges a process while it lives. A short-lived helper can be gone before the
//! process that really trains has shown itself.

use std::collections::BTreeMap;

use itertools::Itertools as _;

use crate::proto::{Process, process::Part};

/// Takes the rank from processes that never stepped, if it was a guess in a job that has real
/// ranks, or if another process has the better right to the same number.
pub fn demote_helpers(processes: &mut BTreeMap<u32, Process>, has_steps: impl Fn(u32) -> bool) {
    let ranks = || processes.values().filter(|process| process.part() == Part::Rank);
    let is_guess = |process: &Process| process.rank.as_ref().is_some_and(|rank| rank.guessed);
    let has_real_ranks = ranks().any(|process| !is_guess(process) && has_steps(process.id));
    let lifetime = |it: &Process| it.exit_ns.map_or(u64::MAX, |ns| ns.saturating_sub(it.start_ns));
    let score = |process: &Process| (has_steps(process.id), lifetime(process));
    let identity =
        |it: &Process| it.rank.as_ref().map(|it| (it.job.clone(), it.restarts, it.number));
    let best = ranks().filter_map(|it| Some((identity(it)?, score(it)))).into_grouping_map().max();
    let is_helper = |process: &&Process| {
        let is_outdone = identity(process).is_some_and(|identity| best[&identity] > score(process));
        process.exit_ns.is_some()
            && !has_steps(process.id)
            && (is_outdone || (has_real_ranks && is_guess(process)))
    };
    let helpers: Vec<u32> = ranks().filter(is_helper).map(|process| process.id).collect();
    for process in
        processes.values_mut().filter(|process| helpers.binary_search(&process.lead).is_ok())
    {
        (process.part, process.rank) = (Part::Other.into(), None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Rank;

    #[test]
    fn helpers_lose_their_rank_and_a_rank_that_died_early_keeps_it() {
        // Number, whether it is a guess, and lifetime. Only the second process steps.
        let described = [(0, false, 5), (0, false, 90), (1, false, 5), (2, true, 5)];
        let process = |(id, (number, guessed, exit_ns))| {
            let rank = Some(Rank { number, guessed, ..Rank::default() });
            let (part, exit_ns) = (Part::Rank.into(), Some(exit_ns));
            (id, Process { id, lead: id, part, rank, exit_ns, ..Process::default() })
        };
        let mut processes = (1..).zip(described).map(process).collect();
        demote_helpers(&mut processes, |id| id == 2);
        let parts: Vec<_> = processes.values().map(Process::part).collect();
        assert_eq!(parts, [Part::Other, Part::Rank, Part::Rank, Part::Other]);
    }
}
