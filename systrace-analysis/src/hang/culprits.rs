//! Which ranks of a hung job are to blame. The surest evidence comes first.

use std::collections::BTreeMap;

use systrace_recording::{Inside, Role};

use super::{
    causes,
    stall::Stall,
    state::{Activity, State},
};
use crate::{
    FailureKind, Layout,
    collectives::{Blame, Comparison, steps::out_of_data},
    explanation::Explanation,
    job_view::JobView,
    lines::{Tally, line, own_line, place},
};

struct Suspects<'a> {
    job: &'a JobView<'a>,
    stall: &'a Stall,
    states: &'a [State<'a>],
    calls: &'a Comparison,
    /// For each rank, the most collectives that one of its pipeline stage has entered.
    most_entered: Vec<usize>,
    has_stages: bool,
}

/// `departure` is the first place where the ranks' calls differ, if there is one.
pub fn find(
    job: &JobView<'_>,
    stall: &Stall,
    states: &[State<'_>],
    calls: &Comparison,
    departure: Option<Blame>,
    layout: Option<Layout>,
) -> Blame {
    let stage = |state: &State<'_>| Some(layout?.stage(state.rank.rank_number()?));
    let mut counts = BTreeMap::new();
    for state in states {
        let most = counts.entry(stage(state)).or_insert(0);
        *most = state.entered.0.max(*most);
    }
    let most_entered = states.iter().map(|state| counts[&stage(state)]).collect();
    let suspects =
        Suspects { job, stall, states, calls, most_entered, has_stages: counts.len() > 1 };
    let is_none_stuck = states.iter().all(|it| it.is_waiting() || it.activity == Activity::Unseen);
    (suspects.stopped())
        .or_else(|| departure.filter(|_| is_none_stuck))
        .or_else(|| suspects.not_waiting())
        .or_else(|| suspects.by_counters())
        .or_else(|| suspects.left_behind())
        .or_else(|| suspects.elsewhere())
        .unwrap_or_else(|| suspects.all_alike())
}

impl Suspects<'_> {
    /// `None` unless they are some of the ranks, and not all.
    fn those(&self, is_it: impl Fn(usize, &State<'_>) -> bool) -> Option<Vec<usize>> {
        let found =
            Vec::from_iter((0..self.states.len()).filter(|&it| is_it(it, &self.states[it])));
        Some(found).filter(|found| !found.is_empty() && found.len() < self.states.len())
    }

    fn is_behind(&self, index: usize) -> bool {
        self.states[index].entered.0 < self.most_entered[index]
    }

    /// `why` is what singles them out.
    fn stuck(&self, culprits: Vec<usize>, why: &str) -> Blame {
        let mut explanation = causes::explain(self.job, &self.states[culprits[0]], self.stall);
        explanation.what = format!("{why}, and {}", explanation.what);
        Blame::likely(culprits, explanation)
    }

    fn stopped(&self) -> Option<Blame> {
        Some(
            self.stuck(
                self.those(|_, state| state.inside == Some(Inside::Stopped))?,
                "does not run",
            ),
        )
    }

    fn not_waiting(&self) -> Option<Blame> {
        let mut found = self.those(|_, state| !state.is_waiting())?;
        let awaited =
            self.calls.numbered.holdup(self.job).map(|it| it.culprits).unwrap_or_default();
        let narrowings: [&dyn Fn(usize) -> bool; 3] = [
            &|it| awaited.contains(&it),
            // A rank can also wait unseen, in a launch that finds the device's queue full.
            &|it| self.is_behind(it),
            &|it| self.states[it].activity != Activity::Unseen,
        ];
        for is_likelier in narrowings {
            if found.iter().any(|&it| is_likelier(it)) {
                found.retain(|&it| is_likelier(it));
            }
        }
        let is_suspect = |it: usize| narrowings.iter().any(|is_likelier| is_likelier(it));
        is_suspect(found[0]).then_some(())?;
        let has_not_entered =
            |&it: &usize| self.is_behind(it) || self.most_entered[it] == 0 && awaited.contains(&it);
        let why = match found.iter().any(has_not_entered) {
            true => "never entered the collective",
            false => "is not waiting with the others",
        };
        Some(self.stuck(found, why))
    }

    fn by_counters(&self) -> Option<Blame> {
        let mut blame = self.calls.numbered.holdup(self.job)?;
        let Some(state) = blame.culprits.first().map(|&first| &self.states[first]) else {
            return Some(blame);
        };
        if blame.explanation.kind == FailureKind::Stuck
            && state.activity == Activity::Waiting(Role::DeviceWait)
        {
            blame.explanation = stuck_device(state).with(blame.explanation.evidence);
        }
        blame.explanation.stack = blame.explanation.stack.or(state.stack.clone());
        Some(blame)
    }

    /// A rank whose device has not got through what another's has. Where a host is says little
    /// by itself: it stops wherever its queue fills, or where it alone reads a result.
    fn left_behind(&self) -> Option<Blame> {
        let is_passed = |index: usize, state: &State<'_>| {
            let has_passed =
                |peer: &State<'_>| peer.completed.is_some_and(|count| count >= state.entered.0);
            state.is_in_sync && self.is_behind(index) && self.states.iter().any(has_passed)
        };
        let found = self.those(is_passed).filter(|it| it.len() == 1 && self.job.absent() == 0)?;
        let explanation = stuck_device(&self.states[found[0]]);
        Some(Blame::likely(found, explanation))
    }

    /// With no calls to compare, a rank that waits for its peers at another line than most.
    fn elsewhere(&self) -> Option<Blame> {
        let is_on_host = |state: &State<'_>| state.activity == Activity::Waiting(Role::PeerWait);
        (self.states.iter().all(is_on_host) && !self.has_stages).then_some(())?;
        let line_of = |state: &State<'_>| state.stack.as_deref().and_then(own_line).cloned();
        let lines: Tally<_> = self.states.iter().map(|state| (line_of(state), 1)).collect();
        let usual = lines.top().filter(|line| lines.share(line) > 0.5);
        let is_shared = |state: &State<'_>| {
            self.states.iter().any(|other| !other.has_strayed && line_of(other) == line_of(state))
        };
        let strays = self.those(|_, state| state.has_strayed);
        let strays = strays
            .filter(|it| 2 * it.len() <= self.states.len() && !is_shared(&self.states[it[0]]));
        let (found, why) = match strays {
            Some(found) => (found, "has left the path that its steps take"),
            // They may wait in different groups, for one that is not recorded or for the network.
            None if self.calls.sequences.has_calls() || self.job.absent() > 0 => return None,
            None => (
                usual.and_then(|usual| self.those(|_, state| line_of(state) != usual))?,
                "is not where the others are",
            ),
        };
        let (state, stack) = (&self.states[found[0]], self.states[found[0]].stack.as_ref());
        let explanation = match self.calls.sequences.is_out_of_data(found[0]) {
            true => out_of_data(&format!("and is {} at {}", state.how(), place(stack))),
            false => {
                let what = format!("{why}, and is {} at {}", state.how(), place(stack));
                Explanation::new(
                    FailureKind::Mismatch,
                    what,
                    format!("make every rank reach {}, or none", line(stack.map(|it| &**it))),
                )
            }
        };
        Some(Blame::likely(found, explanation.at(stack)))
    }

    fn all_alike(&self) -> Blame {
        if !self.states.iter().any(State::is_waiting) {
            return self.stuck((0..self.states.len()).collect(), "has stopped stepping");
        }
        let (what, advice) = match (self.job.absent(), self.calls.sequences.has_calls()) {
            (absent @ 1.., _) => ("every rank here is waiting", format!("record the {absent} ranks that are not in this recording")),
            (0, true) => ("every rank is waiting, and their collectives agree", "look at the devices and the network".into()),
            (0, false) => (
                "every rank is waiting, and too few of their collectives were seen to compare them",
                "check that all call the same collective. If so, look at the devices and the network".into(),
            ),
        };
        Blame::likely(Vec::new(), Explanation::new(FailureKind::AllWaiting, what, advice))
    }
}

fn stuck_device(state: &State<'_>) -> Explanation {
    let what = "its device does not finish its work, although that waits for no other rank";
    let advice =
        "look for an error of that device in the kernel's log, or for a kernel that does not end";
    Explanation::new(FailureKind::Device, what, advice).at(state.stack.as_ref())
}
