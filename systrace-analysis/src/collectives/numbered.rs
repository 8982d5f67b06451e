//! Comparing collectives by the numbers that they have on their communicators.
//!
//! A host that runs ahead stops wherever its queue has filled. Only these numbers, and what has
//! completed, tell whom the devices wait for.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools as _;
use systrace_recording::{flight_recorder::Entry, proto::Process, words};

use super::{Blame, Call, minority, side_by_side, sides, undecided};
use crate::{FailureKind, evidence::EvidenceSet, explanation::Explanation, job_view::JobView};

/// Without a Flight Recorder, this many of a rank's last calls are compared.
const MAX_CALLS: usize = 256;
/// One rank can finish these although another has not begun.
const ONE_SIDED: [&str; 4] = ["broadcast", "scatter", "gather", "reduce"];
const LISTED_WAITS: usize = 3;

/// A group's name and its lowest rank. Groups that were split off together can have one name.
type Group = (Arc<str>, Option<u32>);

/// What the ranks have numbered. [`Self::add`] must be given each rank in turn.
#[derive(Default)]
pub struct Numbered {
    /// By rank, what its Flight Recorder holds, if that was read.
    snapshots: Vec<Option<Vec<Entry>>>,
    /// The ranks that have made each call.
    calls: BTreeMap<(Group, u64), Vec<(Call, usize)>>,
    /// The ranks of each group that has an entry, as the job numbers them.
    members: BTreeMap<Group, BTreeSet<u32>>,
}

/// Some ranks whose first pending collective is the same one.
struct Wait<'a> {
    entry: &'a Entry,
    ranks: Vec<usize>,
    /// The members that have not got to it, as the job numbers them.
    awaited: BTreeSet<u32>,
}

fn group_of(entry: &Entry) -> Group {
    (entry.group.clone(), entry.members.first().copied())
}

fn call_of(entry: &Entry) -> Call {
    let Entry { operation, count, dtype, stack, .. } = entry.clone();
    Call { operation, count, dtype, stack }
}

fn number(job: &JobView<'_>, rank: usize) -> u32 {
    job.ranks[rank].rank_number().unwrap_or(0)
}

impl Numbered {
    /// A snapshot from before `since_ns`, or before the rank's last collective, is out of date.
    pub fn add(&mut self, rank: &Process, events: &EvidenceSet, since_ns: u64) {
        let index = self.snapshots.len();
        let own = events.iter().filter(|it| it.process == rank.id && it.collective.is_some());
        let called_ns = own.clone().map(|it| it.times.start).max().unwrap_or(0);
        let snapshot = events.snapshot(rank.id).filter(|(ns, _)| *ns >= since_ns.max(called_ns));
        let mut entries = snapshot.map(|(_, entries)| entries);
        for entry in entries.iter_mut().flatten() {
            let members = self.members.entry(group_of(entry));
            members
                .or_insert_with(|| entry.members.iter().copied().collect())
                .extend(rank.rank_number());
            if let Some(seq) = entry.seq {
                // The parts of a batch have one number, and the last stands for it.
                let calls = self.calls.entry((group_of(entry), seq)).or_default();
                calls.pop_if(|(_, rank)| *rank == index);
                calls.push((call_of(entry), index));
            }
            // Ten thousand copies of ten thousand members would not fit.
            entry.members = entry.members.first().copied().into_iter().collect();
        }
        self.snapshots.push(entries);

        let own = own.collect_vec();
        for event in &own[own.len().saturating_sub(MAX_CALLS)..] {
            let args = event.collective.as_ref().filter(|args| !args.is_transfer);
            let Some((args, (group, seq))) =
                args.and_then(|it| Some((it, it.group.clone().zip(it.seq)?)))
            else {
                continue;
            };
            let (operation, dtype, stack) =
                (event.name.clone(), args.dtype.clone(), event.stack.clone());
            let call = Call { operation, count: args.count, dtype, stack };
            self.calls.entry(((group, None), seq)).or_default().push((call, index));
        }
    }

    pub fn is_waiting(&self, rank: usize) -> bool {
        self.head(rank).is_some()
    }

    /// Whether Flight Recorders were read, and none has the repeating calls of a training loop.
    pub fn is_before_any_repeat(&self) -> bool {
        let mut heads = (0..self.snapshots.len()).filter_map(|rank| self.head(rank)).peekable();
        heads.peek().is_some() && heads.all(|entry| entry.is_usual.is_none())
    }

    /// The Unix time at which the first collective that is pending was called.
    pub fn pending_since_ns(&self) -> Option<u64> {
        let heads = (0..self.snapshots.len()).filter_map(|rank| self.head(rank));
        heads.map(|entry| entry.created_unix_ns).min()
    }

    /// The first collective of a communicator that its members have called differently.
    pub fn mismatch(&self, job: &JobView<'_>) -> Option<Blame> {
        let differing = self.calls.iter().filter_map(|(((group, _), seq), calls)| {
            let is_sized = calls.iter().all(|(call, _)| call.size().is_some());
            let keyed = calls
                .iter()
                .map(|(it, rank)| ((&it.operation, it.size().filter(|_| is_sized)), *rank));
            (!keyed.clone().map(|(key, _)| key).all_equal())
                .then(|| (group, seq, calls, sides(keyed)))
        });
        let firsts = differing.dedup_by(|one, next| one.0 == next.0);
        let (group, seq, calls, sides) =
            firsts.min_by_key(|(.., sides)| minority(sides).is_none())?;
        let call = |rank: usize| &calls[calls.partition_point(|(_, its)| *its < rank)].0;
        let culprits =
            minority(&sides).or_else(|| self.only_unusual(sides.concat())).unwrap_or_default();
        let reference = sides.iter().flatten().find(|rank| !culprits.contains(rank));
        let explanation =
            culprits.first().zip(reference).map_or_else(undecided, |(&culprit, &reference)| {
                let (own, usual) = (call(culprit), call(reference));
                own.size_mismatch(usual).unwrap_or_else(|| {
                    let what = format!(
                        "called {}, where the others call {}",
                        own.located(),
                        usual.located()
                    );
                    Explanation { what, ..undecided() }.at(own.stack.as_ref())
                })
            });
        let place = format!("the ranks first differ at collective {seq} of group {group}:");
        let listed = side_by_side(&sides, |it| number(job, it), |it| call(it).located());
        Some(Blame {
            culprits,
            explanation: explanation.with([place]).with(listed),
            is_certain: true,
        })
    }

    /// Follows the waiting back to the ranks that wait for nobody. `None` if nothing is pending.
    pub fn holdup(&self, job: &JobView<'_>) -> Option<Blame> {
        let waits = self.waits(job);
        let awaited = BTreeSet::from_iter(waits.iter().flat_map(|wait| &wait.awaited).copied());
        let is_idle = |&rank: &usize| {
            self.snapshots[rank].is_some()
                && self.head(rank).is_none()
                && awaited.contains(&number(job, rank))
        };
        let idle = (0..job.ranks.len()).filter(is_idle).collect_vec();
        let unfinished = waits.iter().filter(|wait| self.is_complete_elsewhere(wait));
        let unfinished =
            unfinished.flat_map(|wait| wait.ranks.iter().copied()).sorted().collect_vec();
        let known = (0..job.ranks.len()).filter(|&rank| self.snapshots[rank].is_some());
        let unknown = &awaited - &known.map(|rank| number(job, rank)).collect();

        let (kind, culprits, what, advice) = if !idle.is_empty() {
            let what =
                "has nothing pending, and never called the collective that the others wait in";
            (
                FailureKind::Stuck,
                idle,
                what.into(),
                "see where its host is, with `systrace dump` or in its log".into(),
            )
        } else if !unfinished.is_empty() {
            let what = "its device has not finished a collective that other members have";
            let advice = "look for an error of that device or its link, in the kernel's log too";
            (FailureKind::Device, unfinished, what.into(), advice.into())
        } else if !unknown.is_empty() {
            let who = words::ranks(unknown);
            let advice = format!("see what became of {who}");
            (
                FailureKind::AllWaiting,
                Vec::new(),
                format!("the others wait for {who}, of which nothing is known"),
                advice,
            )
        } else if !awaited.is_empty() {
            return Some(self.deadlock(job, &waits));
        } else {
            (!waits.is_empty()).then_some(())?;
            let what =
                "every collective that is pending was called by all its members, in the same way";
            (
                FailureKind::AllWaiting,
                Vec::new(),
                what.into(),
                "look at the devices and the network".into(),
            )
        };
        let is_nearest = |wait: &&Wait<'_>| {
            culprits.is_empty()
                || culprits
                    .iter()
                    .any(|&it| wait.awaited.contains(&number(job, it)) || wait.ranks.contains(&it))
        };
        let evidence =
            waits.iter().filter(is_nearest).take(LISTED_WAITS).map(|it| it.describe(job));
        let stack = culprits.first().and_then(|&rank| self.head(rank)?.stack.as_ref());
        let explanation =
            Explanation::new(kind, what, advice).with(evidence.collect_vec()).at(stack);
        Some(Blame { culprits, explanation, is_certain: false })
    }

    /// Each rank waits for another that waits. The one that most of a group waits for is to blame.
    fn deadlock(&self, job: &JobView<'_>, waits: &[Wait<'_>]) -> Blame {
        let mut cycle = waits.iter().filter(|wait| !wait.awaited.is_empty()).collect_vec();
        loop {
            let awaited = BTreeSet::from_iter(cycle.iter().flat_map(|wait| &wait.awaited));
            let before = cycle.len();
            cycle.retain(|wait| wait.ranks.iter().any(|&it| awaited.contains(&number(job, it))));
            if cycle.len() == before {
                break;
            }
        }
        // One that waits for no more ranks than wait with it may be the one that was left waiting.
        let is_outnumbered = |rank: &usize| {
            cycle.iter().any(|it| it.ranks.contains(rank) && it.awaited.len() > it.ranks.len())
        };
        let few = cycle.iter().filter(|wait| wait.awaited.len() < wait.ranks.len());
        let lone = few.map(|wait| &wait.awaited).all_equal_value().ok();
        let is_awaited = |&rank: &usize| lone.is_some_and(|it| it.contains(&number(job, rank)));
        let culprits = (self
            .only_unusual(cycle.iter().flat_map(|wait| wait.ranks.iter().copied()).collect()))
        .unwrap_or_else(|| {
            (0..job.ranks.len()).filter(is_awaited).filter(is_outnumbered).collect()
        });
        let explanation = match culprits.first().and_then(|&rank| self.head(rank)) {
            Some(entry) => {
                let what = format!(
                    "called {} on group {}, while the others wait for it on another",
                    call_of(entry).located(),
                    entry.group
                );
                Explanation { what, ..undecided() }.at(entry.stack.as_ref())
            }
            None if cycle.is_empty() => {
                let what = "the waiting ends in collectives that all their members have called in the same way";
                Explanation::new(
                    FailureKind::AllWaiting,
                    what,
                    "look at those ranks' devices and their network",
                )
            }
            // A small send can complete before its receive begins, which a stuck device never does.
            None if cycle.iter().any(|wait| wait.entry.peer.is_some()) => {
                let advice =
                    "check the order of those sends and receives, and then those ranks' devices";
                Explanation::new(FailureKind::AllWaiting, "some ranks wait for each other", advice)
            }
            None => Explanation {
                what: "some ranks wait for each other, in different groups".into(),
                ..undecided()
            },
        };
        let shown = if cycle.is_empty() {
            waits.iter().filter(|it| it.awaited.is_empty()).collect()
        } else {
            cycle
        };
        let evidence = shown.into_iter().take(LISTED_WAITS).map(|it| it.describe(job));
        Blame { culprits, explanation: explanation.with(evidence), is_certain: false }
    }

    /// Of `ranks`, the one that has left the way of its earlier steps, if the others have not.
    fn only_unusual(&self, ranks: Vec<usize>) -> Option<Vec<usize>> {
        let is_usual = |rank: usize| self.head(rank)?.is_usual;
        let rank = ranks.into_iter().filter(|&it| is_usual(it) != Some(true)).exactly_one().ok()?;
        is_usual(rank).map(|_| vec![rank])
    }

    fn head(&self, rank: usize) -> Option<&Entry> {
        self.snapshots[rank].as_ref()?.iter().find(|entry| !entry.is_complete)
    }

    /// The largest first.
    fn waits(&self, job: &JobView<'_>) -> Vec<Wait<'_>> {
        let heads = (0..job.ranks.len()).filter_map(|rank| Some((self.head(rank)?, rank)));
        let keyed = heads
            .map(|(it, rank)| ((group_of(it), it.seq, it.seq.is_none().then_some(rank)), rank));
        let indexes =
            BTreeMap::from_iter((0..job.ranks.len()).map(|rank| (number(job, rank), rank)));
        let is_answered = |entry: &Entry, rank, peer| {
            let answer = indexes.get(&peer).and_then(|&peer| self.head(peer));
            answer.is_some_and(|it| {
                it.peer == Some(number(job, rank)) && it.operation != entry.operation
            })
        };
        let wait = |ranks: Vec<usize>| {
            let entry = self.head(ranks[0])?;
            let there = BTreeSet::from_iter(ranks.iter().map(|&rank| number(job, rank)));
            let awaited = match entry.seq {
                Some(_) => self.members.get(&group_of(entry))? - &there,
                None => entry
                    .peer
                    .filter(|&peer| !is_answered(entry, ranks[0], peer))
                    .into_iter()
                    .collect(),
            };
            Some(Wait { entry, ranks, awaited })
        };
        let mut waits = sides(keyed).into_iter().filter_map(wait).collect_vec();
        for wait in &mut waits {
            let done = self.ranks_past(wait.entry).map(|rank| number(job, rank)).collect();
            wait.awaited = &wait.awaited - &done;
        }
        waits
    }

    /// The ranks that have completed the collective of `entry`.
    fn ranks_past(&self, entry: &Entry) -> impl Iterator<Item = usize> {
        let group = group_of(entry);
        let later = entry.seq.into_iter().flat_map(move |seq| {
            self.calls.range((group.clone(), seq)..=(group.clone(), u64::MAX))
        });
        let members = later.flat_map(|(_, calls)| calls).map(|(_, rank)| *rank).unique();
        members.filter(move |&rank| {
            let mut its = self.snapshots[rank]
                .iter()
                .flatten()
                .filter(|it| it.group == entry.group && it.seq.is_some());
            its.clone().next().is_some() && its.all(|it| it.is_complete || it.seq > entry.seq)
        })
    }

    fn is_complete_elsewhere(&self, wait: &Wait<'_>) -> bool {
        // gloo has no device, and marks a collective that has timed out as it does one that is done.
        !wait.entry.group.starts_with("gloo:")
            && !ONE_SIDED.contains(&&*wait.entry.operation)
            && self.ranks_past(wait.entry).next().is_some()
    }
}

impl Wait<'_> {
    fn describe(&self, job: &JobView<'_>) -> String {
        let (who, Entry { group, seq, .. }) =
            (words::ranks(self.ranks.iter().map(|&it| number(job, it))), self.entry);
        let seq = seq.map(|seq| format!(", number {seq}")).unwrap_or_default();
        let awaited = (!self.awaited.is_empty())
            .then(|| format!(", for {}", words::ranks(self.awaited.iter().copied())));
        format!(
            "{who}: waiting in {}{seq} of group {group}{}",
            call_of(self.entry).located(),
            awaited.unwrap_or_default()
        )
    }
}
