//! Giving the same collective the same group and number on every rank, where the daemon could not.
//!
//! A rank numbers the calls of a communicator from the first that it saw. Two such runs belong
//! together if, at the shift that their steps suggest, they agree in operation and size. Two
//! recordings have no steps in common, so there the shift is the one that their clocks suggest.

use std::{cmp::Reverse, collections::BTreeMap, hash::BuildHasher as _, sync::Arc};

use foldhash::{HashMap, fast::FixedState};
use itertools::Itertools as _;

use super::NodeRecording;
use crate::{Event, Role, arg, proto::loss::Cause};

/// The subject of the status that says that a process's collectives need lining up.
pub const SEQUENCE_NUMBERS: &str = "sequence numbers of collectives";

/// This many calls of a run are kept from its start, and again after each loss.
const WINDOW: usize = 4096;
const MAX_WINDOWS: usize = 32;
/// Losses this close are one burst.
const BURST_NS: u64 = 10_000_000;
/// Ranks that hang often disagree at the end, and that is when their numbers matter most.
const MIN_AGREEMENT: f64 = 0.8;
const MAX_SHIFTS_TRIED: usize = 4;

/// The start of a recording, and a process's id there.
type Owner = (u64, u32);

/// Calls that one process numbered without a gap. Collectives sort before sends and receives.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
struct Run {
    /// The peer, and the operation.
    lane: Option<(u64, Arc<str>)>,
    gaps: u64,
    process: Owner,
    group: Arc<str>,
}

#[derive(Clone, Copy, Debug)]
struct Call {
    /// A hash of the operation, size and type.
    digest: u64,
    step: Option<u64>,
    /// In Unix time, as are all times here.
    start_ns: u64,
}

#[derive(Debug, Default)]
struct Seen {
    /// The calls by the numbers that their process gave them.
    calls: BTreeMap<i64, Call>,
    is_exact: bool,
    /// What its launcher calls the training job.
    launch: String,
    window: (usize, usize),
}

/// Runs that are of one communicator.
struct Class {
    name: Arc<str>,
    /// Each run with the shift of its numbers. The first is the reference for the others.
    members: Vec<(Run, i64)>,
}

/// What is to change in the collectives of some recordings.
#[derive(Debug, Default)]
pub struct Sequences {
    changes: HashMap<Run, (Arc<str>, i64)>,
}

impl Sequences {
    /// Reads all events if any collective needs lining up, and otherwise none.
    pub fn of(nodes: &[NodeRecording]) -> Self {
        let mut statuses = nodes.iter().flat_map(|node| node.statuses.values());
        if statuses.all(|status| status.subject != SEQUENCE_NUMBERS) {
            return Self::default();
        }
        let mut survey = Survey { gaps: gaps(nodes), ..Survey::default() };
        for node in nodes {
            let node = &*node.loaded();
            for stream in &node.streams {
                stream.each_event(0..u64::MAX, |event| survey.add(node, &event));
            }
        }
        survey.line_up()
    }

    /// The event with the group and number that other ranks give it, if those differ from its own.
    pub fn apply(&self, node: &NodeRecording, event: &Event) -> Option<Event> {
        (event.estimated && !self.changes.is_empty()).then_some(())?;
        let (run, number) = Run::of(node, event)?;
        let (name, shift) = self.changes.get(&run)?;
        let mut event = event.clone();
        event.set(arg::GROUP, name.clone());
        event.set(arg::SEQ, number.saturating_add(*shift));
        Some(event)
    }
}

/// The ends of the last bursts of lost events.
fn gaps(nodes: &[NodeRecording]) -> Vec<u64> {
    let ends = nodes.iter().flat_map(|node| {
        let dropped = node.losses.iter().filter(|loss| loss.cause() == Cause::RingFull);
        dropped.map(|loss| node.unix_ns(loss.end_ns))
    });
    let mut ends = ends.sorted().collect_vec();
    ends.dedup_by(|later, earlier| *later - *earlier < BURST_NS);
    ends.split_off(ends.len().saturating_sub(MAX_WINDOWS))
}

impl Run {
    fn of(node: &NodeRecording, event: &Event) -> Option<(Self, i64)> {
        (event.role() == Some(Role::Collective)).then_some(())?;
        let run = Self {
            lane: event.number(arg::PEER).map(|peer| (peer, event.name.clone())),
            gaps: event.number(arg::GAPS).unwrap_or(0),
            process: (node.origin.realtime_ns, event.process),
            group: event.text(arg::GROUP)?.clone(),
        };
        Some((run, u32::try_from(event.number(arg::SEQ)?).ok()?.into()))
    }

    fn is_local(&self) -> bool {
        self.group.starts_with(arg::LOCAL_GROUP)
    }
}

#[derive(Default)]
struct Survey {
    gaps: Vec<u64>,
    runs: BTreeMap<Run, Seen>,
    /// By process, when the first wait for the device ended after each call that is kept.
    waits: HashMap<Owner, Vec<u64>>,
    awaits: foldhash::HashSet<Owner>,
}

impl Survey {
    fn add(&mut self, node: &NodeRecording, event: &Event) {
        let owner = (node.origin.realtime_ns, event.process);
        if event.role() == Some(Role::DeviceWait) && self.awaits.remove(&owner) {
            self.waits.entry(owner).or_default().extend(event.end_ns().map(|ns| node.unix_ns(ns)));
        }
        let Some((run, number)) = Run::of(node, event) else { return };
        let operation = run.lane.is_none().then_some(&event.name);
        let process = node.processes.get(&event.process);
        let seen = self.runs.entry(run).or_insert_with(|| {
            let launch = process.and_then(|process| Some(process.rank.as_ref()?.job.clone()));
            Seen { launch: launch.unwrap_or_default(), ..Seen::default() }
        });
        let start_ns = node.unix_ns(event.start_ns);
        let window = self.gaps.partition_point(|&end_ns| end_ns <= start_ns);
        seen.window = (window, if seen.window.0 == window { seen.window.1 + 1 } else { 1 });
        seen.is_exact = !event.estimated;
        if seen.window.1 <= WINDOW {
            let shape = (operation, event.number(arg::BYTES), event.text("dtype"));
            let digest = FixedState::default().hash_one(shape);
            let step = process.and_then(|process| node.step_at(process, event.origin_ns()));
            seen.calls.insert(number, Call { digest, step, start_ns });
            self.awaits.insert(owner);
        }
    }

    fn line_up(mut self) -> Sequences {
        self.waits.values_mut().for_each(|ends| ends.sort_unstable());
        let order = self.runs.iter().sorted_by_key(|(run, seen)| {
            (run.lane.is_some(), !seen.is_exact, run.gaps, seen.first_ns())
        });
        let mut classes: Vec<Class> = Vec::new();
        // What a communicator is called, once one of its runs is placed.
        let mut names: HashMap<(Owner, Arc<str>), Arc<str>> = HashMap::default();
        for (run, seen) in order {
            let known = names.get(&(run.process, run.group.clone())).cloned();
            let known = known.or_else(|| (!run.is_local()).then(|| run.group.clone()));
            let fits = |class: &&mut Class| {
                !seen.is_exact
                    && known.as_ref().is_none_or(|name| *name == class.name)
                    && class.has_room_for(run)
            };
            let found = classes.iter_mut().filter(fits).find_map(|class| {
                let mut others =
                    class.members.iter().filter(|(other, _)| other.process != run.process);
                let shift =
                    others.find_map(|(other, base)| Some(base + self.shift(other, run)?))?;
                Some((class, shift))
            });
            let name = if let Some((class, shift)) = found {
                class.members.push((run.clone(), shift));
                class.name.clone()
            } else {
                let name = known.unwrap_or_else(|| format!("estimated-{}", classes.len()).into());
                classes.push(Class { name: name.clone(), members: vec![(run.clone(), 0)] });
                name
            };
            names.insert((run.process, run.group.clone()), name);
        }

        let mut changes = HashMap::default();
        for Class { name, members } in classes {
            let first =
                |(run, shift): &(Run, i64)| self.runs[run].calls.keys().next().map(|n| n + shift);
            let lowest = members.iter().filter_map(first).min().unwrap_or(0).min(0);
            let lowest = if self.runs[&members[0].0].is_exact { 0 } else { lowest };
            changes.extend(
                members.into_iter().map(|(run, shift)| (run, (name.clone(), shift - lowest))),
            );
        }
        Sequences { changes }
    }

    /// What to add to the numbers of `run` to get those of `reference`.
    fn shift(&self, reference: &Run, run: &Run) -> Option<i64> {
        let (theirs, ours) = (&self.runs[reference], &self.runs[run]);
        let share_steps = reference.process.0 == run.process.0;
        (theirs.launch == ours.launch && (share_steps || ours.overlaps(theirs))).then_some(())?;
        let step_starts: HashMap<_, _> = theirs.step_starts().filter(|_| share_steps).collect();
        let by_step = |(step, number)| Some(step_starts.get(&step)? - number);
        let mut votes = ours.step_starts().filter_map(by_step).counts();
        if votes.is_empty() {
            let moments = self.moments(reference);
            let by_time = |(time_ns, number): (u64, i64)| {
                let after = moments.partition_point(|&(other_ns, _)| other_ns < time_ns);
                let near = moments.iter().skip(after.saturating_sub(1)).take(2);
                Some(near.min_by_key(|(other_ns, _)| other_ns.abs_diff(time_ns))?.1 - number)
            };
            votes = self.moments(run).into_iter().filter_map(by_time).counts();
        }
        let shifts = votes.into_iter().sorted_by_key(|&(shift, count)| (Reverse(count), shift));
        let mut likeliest = shifts.take(MAX_SHIFTS_TRIED).map(|(shift, _)| shift);
        likeliest.find(|&shift| ours.agrees_with(theirs, shift))
    }

    /// Times that ranks share, with the number of the last call before each: where a wait for the
    /// device ended, or failing that, the calls themselves.
    fn moments(&self, run: &Run) -> Vec<(u64, i64)> {
        let waits = self.waits.get(&run.process).map_or(&[][..], Vec::as_slice);
        let calls = || self.runs[run].calls.iter();
        let awaited: BTreeMap<u64, i64> = calls()
            .filter_map(|(&number, call)| {
                Some((*waits.get(waits.partition_point(|&end_ns| end_ns < call.start_ns))?, number))
            })
            .collect();
        if awaited.is_empty() {
            return calls().map(|(&number, call)| (call.start_ns, number)).collect();
        }
        awaited.into_iter().collect()
    }
}

impl Class {
    /// A process is in a communicator once, and a send has one receiver.
    fn has_room_for(&self, run: &Run) -> bool {
        let (first, _) = &self.members[0];
        let side = |run: &'_ Run| run.lane.as_ref().map(|(_, operation)| operation.clone());
        let is_alike = first.lane.is_some() == run.lane.is_some();
        let is_rival = |(member, _): &(Run, i64)| {
            let has_its_place =
                member.process == run.process || run.lane.is_some() && side(member) == side(run);
            has_its_place && *member != Run { gaps: member.gaps, ..run.clone() }
        };
        is_alike && !self.members.iter().any(is_rival)
    }
}

impl Seen {
    fn first_ns(&self) -> Option<u64> {
        self.calls.values().next().map(|call| call.start_ns)
    }

    fn overlaps(&self, other: &Self) -> bool {
        let last_ns = |seen: &Self| seen.calls.values().next_back().map(|call| call.start_ns);
        self.first_ns() <= last_ns(other) && other.first_ns() <= last_ns(self)
    }

    /// The number of the first call of each step whose beginning was seen.
    fn step_starts(&self) -> impl Iterator<Item = (u64, i64)> {
        let pairs = self.calls.iter().zip(self.calls.iter().skip(1));
        pairs.filter_map(|((before, last), (&number, call))| {
            (number == before + 1 && last.step != call.step).then_some((call.step?, number))
        })
    }

    fn agrees_with(&self, other: &Self, shift: i64) -> bool {
        let is_alike = |(number, call): (&i64, &Call)| {
            Some(other.calls.get(&(number + shift))?.digest == call.digest)
        };
        let compared = Vec::from_iter(self.calls.iter().filter_map(is_alike));
        let (both, alike) = (compared.len(), compared.iter().filter(|&&is| is).count());
        both > 0 && alike as f64 >= MIN_AGREEMENT * both as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{LedgerRow, Process};

    const CALLS_PER_STEP: u64 = 3;

    /// What `process` records of a communicator's calls from number `first` on.
    fn calls(process: u32, group: &str, first: u64, scale: u64) -> Vec<(u64, Event)> {
        let call = |number: u64| {
            let name = "all_reduce".into();
            let mut event = Event::open_span(process, 1, 10 * number, name, Role::Collective);
            event.set(arg::GROUP, group);
            event.set(arg::SEQ, number - first);
            event.set(arg::BYTES, scale * (1 + number % CALLS_PER_STEP));
            event.estimated = group.starts_with(arg::LOCAL_GROUP);
            (number, event)
        };
        (first..20).map(call).collect()
    }

    /// Each run's group, and how far its new numbers are from the true ones.
    fn line_up(runs: &[Vec<(u64, Event)>]) -> Vec<(String, i64)> {
        let (mut node, step_ns) = (NodeRecording::default(), 10 * CALLS_PER_STEP);
        let row = |step| LedgerRow {
            step: Some(step),
            start_ns: step * step_ns,
            end_ns: (step + 1) * step_ns,
            ..LedgerRow::default()
        };
        for id in [1, 2] {
            node.processes.insert(id, Process { id, ..Process::default() });
            node.ledgers.insert(id, (0..9).map(row).collect());
        }
        let mut survey = Survey::default();
        runs.iter().flatten().for_each(|(_, event)| survey.add(&node, event));
        let sequences = survey.line_up();
        let outcome = |run: &Vec<(u64, Event)>| {
            let (number, event) = &run[0];
            let event = sequences.apply(&node, event).unwrap_or_else(|| event.clone());
            let error = event.number(arg::SEQ).unwrap() as i64 - *number as i64;
            (event.text(arg::GROUP).unwrap().to_string(), error)
        };
        runs.iter().map(outcome).collect()
    }

    #[test]
    fn a_late_rank_takes_the_name_and_numbers_of_one_that_saw_it_all() {
        let runs = [calls(1, "local-1", 7, 8), calls(2, "abc", 0, 8)];
        assert_eq!(line_up(&runs), [("abc".into(), 0), ("abc".into(), 0)]);
    }

    #[test]
    fn communicators_are_told_apart_by_their_sizes_whatever_each_rank_calls_them() {
        let (small, large) = (8, 1000);
        let [a, b, c, d] = &line_up(&[
            calls(1, "local-1", 4, small),
            calls(1, "local-2", 5, large),
            calls(2, "local-1", 2, large),
            calls(2, "local-2", 7, small),
        ])[..] else {
            unreachable!()
        };
        assert_eq!((a, b), (d, c));
        assert_ne!(a.0, b.0);
    }
}
