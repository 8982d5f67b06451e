//! Lining up the ranks' collectives by their steps.
//!
//! Ranks whose first step here has the same calls have the same role, whatever their communicators
//! are called. They are compared with each other, and in a tie with their own earlier steps.

use std::{ops::Range, sync::Arc};

use foldhash::HashMap;
use itertools::Itertools as _;
use systrace_recording::{
    End, Role, arg,
    proto::{Process, change::Mode},
};

use super::{Blame, Call, minority, side_by_side, sides, undecided};
use crate::{
    FailureKind,
    evidence::{Evidence, EvidenceKind, EvidenceSet},
    explanation::Explanation,
    job_view::JobView,
    lines::line,
};

/// This many of the last steps are compared.
const STEPS: usize = 16;
/// The rest of a recording can take this long to be written after its last row.
const CUT_SLACK_NS: u64 = 1_000_000_000;

/// A call, and what else tells it from others. Ranks have most of these in common.
#[derive(Clone, Eq, Hash, PartialEq)]
struct Shape {
    call: Call,
    /// Its rank's own name for its group.
    group: Option<Arc<str>>,
    /// The name that all members know that group by. `None` for a send or a receive.
    communicator: Option<Arc<str>>,
    is_transfer: bool,
    is_in_backward: bool,
}

#[derive(Clone, Copy)]
struct Issued {
    shape: u32,
    /// The place of its group among those of its rank's first step, or after them.
    group_index: u32,
    start_ns: u64,
}

/// The calls of one rank.
#[derive(Default)]
struct Calls {
    /// The number of the first step that is known whole.
    first_step: u64,
    /// By step from that one on. The last step has not ended.
    steps: Vec<Vec<Issued>>,
    /// When it last fetched a batch, if no pass has followed that.
    last_fetch_ns: Option<u64>,
}

/// The ranks' latest calls. [`Self::add`] must be given each rank in turn.
#[derive(Default)]
pub struct Sequences {
    shapes: Vec<Shape>,
    numbers: HashMap<Shape, u32>,
    /// `None` for a rank whose calls were not all seen.
    ranks: Vec<Option<Calls>>,
}

/// Some ranks that have one role, and the step and the index at which they first differ.
struct Difference<'a> {
    sides: &'a [Vec<usize>],
    step: usize,
    index: usize,
}

impl Sequences {
    /// The time from which the events of `rank` are needed.
    pub fn since_ns(job: &JobView<'_>, rank: &Process) -> Option<u64> {
        Some(job.rows_of(rank).whole().rev().take(STEPS).last()?.start_ns())
    }

    pub fn add(&mut self, job: &JobView<'_>, rank: &Process, events: &EvidenceSet, end_ns: u64) {
        let calls = self.read(job, rank, events, end_ns);
        self.ranks.push(calls);
    }

    fn read(
        &mut self,
        job: &JobView<'_>,
        rank: &Process,
        events: &EvidenceSet,
        end_ns: u64,
    ) -> Option<Calls> {
        let own = |role| {
            events
                .iter()
                .filter(move |it| it.process == rank.id && it.is(role) && it.times.start < end_ns)
        };
        let collectives = own(Role::Collective).sorted_by_key(|it| it.times.start).collect_vec();
        let whole_since_ns = whole_since_ns(job, rank, &collectives, end_ns)?;
        let rows = job.rows_of(rank).whole().filter(|row| row.start_ns() >= whole_since_ns);
        let rows = rows.collect_vec();
        let mut calls = Calls { first_step: rows.first()?.step()?, ..Calls::default() };
        calls.steps.resize(rows.len() + 1, Vec::new());

        let backwards: Vec<&Range<u64>> = own(Role::Backward).map(|it| &it.times).collect();
        let groups = collectives.iter().filter_map(|it| it.collective.as_ref()?.group.as_ref());
        let has_one_group = groups.dedup().count() == 1;
        for event in collectives.iter().filter(|it| it.times.start >= rows[0].start_ns()) {
            let (Some(args), start_ns) = (&event.collective, event.times.start) else { continue };
            let is_world = match args.group_size {
                Some(size) => Some(size) == job.world_size_of(rank),
                None => has_one_group,
            };
            let named = args.group.clone().filter(|name| !name.starts_with(arg::LOCAL_GROUP));
            let (operation, dtype, stack) =
                (event.name.clone(), args.dtype.clone(), event.stack.clone());
            let shape = Shape {
                call: Call { operation, count: args.count, dtype, stack },
                group: args.group.clone(),
                communicator: named.or(is_world.then(Arc::default)).filter(|_| !args.is_transfer),
                is_transfer: args.is_transfer,
                is_in_backward: backwards.iter().any(|times| times.contains(&start_ns)),
            };
            let shape = *self.numbers.entry(shape).or_insert_with_key(|shape| {
                self.shapes.push(shape.clone());
                self.shapes.len() as u32 - 1
            });
            let step = rows.partition_point(|row| row.end_ns() <= start_ns);
            calls.steps[step].push(Issued { shape, group_index: 0, start_ns });
        }
        let latest = |role| own(role).map(|it| it.times.start).max();
        calls.last_fetch_ns = latest(Role::Data)
            .filter(|&ns| Some(ns) > latest(Role::Forward).max(latest(Role::Backward)));
        Some(calls)
    }

    /// Makes all ranks begin with the same step, and numbers their groups by that one.
    pub fn line_up(&mut self) {
        let first = self.ranks.iter().flatten().map(|it| it.first_step).max().unwrap_or(0);
        for slot in &mut self.ranks {
            slot.take_if(|it| it.first_step + it.steps.len() as u64 <= first + 1);
            let Some(Calls { first_step, steps, .. }) = slot else { continue };
            steps.drain(..(first - std::mem::replace(first_step, first)) as usize);
            let group = |it: &Issued| &self.shapes[it.shape as usize].group;
            let (usual, count) = (steps[0].iter().map(group).unique().collect_vec(), steps.len());
            for (index, step) in steps.iter_mut().enumerate() {
                for issued in &mut *step {
                    issued.group_index =
                        usual.iter().position(|it| *it == group(issued)).unwrap_or(usual.len())
                            as u32;
                }
                // Some ranks may well have used a group of their own, in a step that the job got past.
                step.retain(|it| index + 2 >= count || it.group_index < usual.len() as u32);
            }
        }
    }

    pub fn departure(&self, job: &JobView<'_>) -> Option<Blame> {
        let roles = self.roles();
        let found = roles.iter().filter_map(|ranks| self.first_difference(job, ranks));
        let best = found.min_by_key(|it| (it.culprits.is_empty(), !it.is_certain));
        best.or_else(|| self.lone_departure(job, &roles))
    }

    /// Whether `rank` has fetched a batch and done nothing with it, while another has gone on.
    pub fn is_out_of_data(&self, rank: usize) -> bool {
        let has_gone_on = |other: &Calls| other.last_fetch_ns.is_none();
        self.ranks[rank].as_ref().is_some_and(|it| it.last_fetch_ns.is_some())
            && self.ranks.iter().flatten().any(has_gone_on)
    }

    /// Whether every rank's calls are known.
    pub fn has_calls(&self) -> bool {
        self.ranks.iter().all(Option::is_some)
    }

    fn roles(&self) -> Vec<Vec<usize>> {
        let first_step = |(rank, calls): (usize, &Option<Calls>)| {
            Some((calls.as_ref()?.steps[0].iter().map(|it| self.key(it)).collect_vec(), rank))
        };
        sides(self.ranks.iter().enumerate().filter_map(first_step))
    }

    fn steps(&self, rank: usize) -> &[Vec<Issued>] {
        self.ranks[rank].as_ref().map_or(&[], |it| &it.steps)
    }

    fn shape(&self, issued: &Issued) -> &Shape {
        &self.shapes[issued.shape as usize]
    }

    fn key(&self, issued: &Issued) -> (&str, u32) {
        (&self.shape(issued).call.operation, issued.group_index)
    }

    /// Whether two are the same call from the same line.
    fn is_same(&self, one: &Issued, other: &Issued) -> bool {
        self.key(one) == self.key(other)
            && self.shape(one).call.stack == self.shape(other).call.stack
    }

    /// `None` if `rank` has not got so far, and `Some(None)` if it has ended that step without.
    fn at(&self, rank: usize, step: usize, index: usize) -> Option<Option<&Issued>> {
        let (steps, issued) = (self.steps(rank), self.steps(rank).get(step)?.get(index));
        (issued.is_some() || step + 1 < steps.len()).then_some(issued)
    }

    fn first_difference(&self, job: &JobView<'_>, ranks: &[usize]) -> Option<Blame> {
        let count = ranks.iter().map(|&rank| self.steps(rank).len()).max()?;
        let mut steps = 1..count;
        while let Some(step) = steps.next() {
            let longest =
                ranks.iter().filter_map(|&it| self.steps(it).get(step)).map(Vec::len).max()?;
            let Some((index, sides)) =
                (0..longest).find_map(|it| Some((it, self.sides_at(ranks, step, it)?)))
            else {
                continue;
            };
            if self.is_only_shifted(ranks, step) {
                steps.next();
            } else if step + 2 >= count || !self.differ_only_in_transfers(ranks, step) {
                return Some(self.judge(job, &Difference { sides: &sides, step, index }));
            }
        }
        None
    }

    /// How `ranks` divide at one place, if they do. Sizes must agree only within a communicator.
    fn sides_at(&self, ranks: &[usize], step: usize, index: usize) -> Option<Vec<Vec<usize>>> {
        let there = || ranks.iter().filter_map(|&rank| Some((self.at(rank, step, index)?, rank)));
        let keys = || there().map(|(issued, rank)| (issued.map(|it| self.key(it)), rank));
        if !keys().map(|(key, _)| key).all_equal() {
            return Some(sides(keys()));
        }
        let sized = || {
            there().filter_map(|(issued, rank)| {
                let Shape { call, communicator, .. } = self.shape(issued?);
                Some((communicator.as_ref()?, (call.size()?, rank)))
            })
        };
        let by_size = |step: usize| {
            let size = |rank| Some(self.shape(self.steps(rank).get(step)?.get(index)?).call.size());
            sides(ranks.iter().map(|&rank| (size(rank), rank)))
        };
        if sized().next().is_none() {
            // The members are not known. But a size that has never varied, and that only one rank
            // has, cannot be that of a whole group.
            let sides = Some(by_size(step))
                .filter(|it| it.len() == 2 && it[0].len() > 1 && it[1].len() == 1)?;
            let is_known = there().count() == ranks.len()
                && (0..step).all(|earlier| by_size(earlier).len() == 1);
            return is_known.then_some(sides);
        }
        (!sized().map(|(_, (size, _))| size).all_equal()).then_some(())?;
        let members = sized().into_group_map().into_values().sorted_by_key(|it| it[0].1);
        members.map(|it| sides(it.into_iter())).find(|sides| sides.len() > 1)
    }

    /// Whether a call has only moved across the end of `step`, as all have the same in that and the next.
    fn is_only_shifted(&self, ranks: &[usize], step: usize) -> bool {
        let both = |&rank: &usize| {
            let whole = self.steps(rank).split_last()?.1.get(step..step + 2)?;
            Some(whole.iter().flatten().map(|it| self.key(it)).collect_vec())
        };
        let has_one_length =
            ranks.iter().filter_map(|&it| self.steps(it).get(step)).map(Vec::len).all_equal();
        !has_one_length && matches!(ranks.iter().map(both).all_equal_value(), Ok(Some(_)))
    }

    /// Two ranks may well exchange something that the others have no part in.
    fn differ_only_in_transfers(&self, ranks: &[usize], step: usize) -> bool {
        let collectives = |calls: &Vec<Issued>| {
            let its = calls.iter().filter(|it| !self.shape(it).is_transfer);
            its.map(|it| (self.key(it), self.shape(it).call.size())).collect_vec()
        };
        ranks.iter().filter_map(|&rank| self.steps(rank).get(step)).map(collectives).all_equal()
    }

    /// Whether no earlier step of `rank` began as `step` does up to `index`.
    fn is_unusual(&self, rank: usize, step: usize, index: usize, with_size: bool) -> bool {
        let steps = self.steps(rank);
        let start = |calls: &[Issued]| {
            let size = calls.get(index).filter(|_| with_size).map(|it| self.shape(it).call.size());
            (calls.iter().take(index + 1).map(|it| self.key(it)).collect_vec(), size)
        };
        steps[..step].iter().all(|earlier| start(earlier) != start(&steps[step]))
    }

    fn judge(&self, job: &JobView<'_>, difference: &Difference<'_>) -> Blame {
        let &Difference { sides, step, index } = difference;
        let issued = |rank: usize| self.at(rank, step, index).flatten();
        let is_by_size = sides.iter().map(|it| issued(it[0]).map(|it| self.key(it))).all_equal();
        let by_own_past = || {
            let (unusual, usual): (Vec<_>, Vec<_>) = sides
                .concat()
                .into_iter()
                .partition(|&it| self.is_unusual(it, step, index, is_by_size));
            (!usual.is_empty() && !unusual.is_empty()).then_some(unusual)
        };
        let culprits = minority(sides).or_else(by_own_past).unwrap_or_default();
        let reference = sides.iter().flatten().find(|rank| !culprits.contains(rank));
        let explanation = match culprits.first().zip(reference) {
            Some((&culprit, &reference)) => {
                self.explain(culprit, &self.steps(reference)[step], step, index)
            }
            None => undecided(),
        };
        let describe = |rank| {
            issued(rank).map_or("the end of the step".into(), |it| self.shape(it).call.located())
        };
        let number = |rank: usize| job.ranks[rank].rank_number().unwrap_or(0);
        let first_step = self.ranks[sides[0][0]].as_ref().map_or(0, |it| it.first_step);
        let place = format!(
            "the ranks first differ at collective {} of step {}:",
            index + 1,
            first_step + step as u64
        );
        let evidence = [place].into_iter().chain(side_by_side(sides, number, describe));

        let communicators = sides.iter().flat_map(|side| {
            let names = side.iter().filter_map(|&it| self.shape(issued(it)?).communicator.as_ref());
            names.unique()
        });
        let is_certain = communicators.duplicates().next().is_some();
        Blame { culprits, explanation: explanation.with(evidence), is_certain }
    }

    /// A rank that has no peer with its role departs if it alone has left the way of its earlier steps.
    fn lone_departure(&self, job: &JobView<'_>, roles: &[Vec<usize>]) -> Option<Blame> {
        let departs = |ranks: &Vec<usize>| {
            let (rank, steps) = (ranks[0], self.steps(ranks[0]));
            let last_two = steps.len().saturating_sub(2).max(1)..steps.len();
            let mut places =
                last_two.flat_map(|step| (0..=steps[step].len()).map(move |it| (step, it)));
            let is_it = |&(step, index): &_| {
                self.at(rank, step, index).is_some() && self.is_unusual(rank, step, index, false)
            };
            Some((ranks.len(), rank, places.find(is_it)?))
        };
        let (1, rank, (step, index)) = roles.iter().filter_map(departs).exactly_one().ok()? else {
            return None;
        };
        (job.ranks.len() > 1).then_some(())?;
        let explanation = self.explain(rank, &self.steps(rank)[step - 1], step, index);
        let evidence =
            "no other rank has its role, so it is compared with its own earlier steps".into();
        Some(Blame {
            culprits: vec![rank],
            explanation: explanation.with([evidence]),
            is_certain: false,
        })
    }

    /// What `rank` did wrong in `step`, whose calls differ from the `expected` ones at `index`.
    fn explain(&self, rank: usize, expected: &[Issued], step: usize, index: usize) -> Explanation {
        let (own, usual) = (&self.steps(rank)[step], &self.steps(rank)[step - 1]);
        let call = |issued: &Issued| &self.shape(issued).call;
        let pair = |index: usize| own.get(index).zip(expected.get(index));
        // From a line that is neither the others' nor its usual one, it is another call altogether.
        let is_in_place = |one, other| {
            self.is_same(one, other) || usual.get(index).is_some_and(|it| self.is_same(one, it))
        };
        let alike = pair(index)
            .filter(|(one, other)| self.key(one) == self.key(other) && is_in_place(one, other));
        if let Some(found) = alike.and_then(|(one, other)| call(one).size_mismatch(call(other))) {
            return found;
        }
        // Calls that match by chance can come between the departure and the mismatch.
        let has_strayed = |&it: &usize| {
            pair(it).is_some_and(|(one, other)| !self.is_same(one, other))
                && usual.get(it).is_none_or(|before| !self.is_same(&own[it], before))
        };
        let first = (0..index).find(has_strayed).unwrap_or(index);
        let (mine, theirs) = (own.get(first), expected.get(first));
        let stack = mine.or(theirs).and_then(|it| call(it).stack.as_ref());
        let instead =
            mine.map_or("ended its step".into(), |it| format!("called {}", call(it).located()));

        let fetched_ns = self.ranks[rank].as_ref().and_then(|it| it.last_fetch_ns);
        if mine.zip(fetched_ns).is_some_and(|(it, ns)| it.start_ns > ns)
            && self.is_out_of_data(rank)
        {
            return out_of_data(&format!("and {instead}")).at(stack);
        }
        let is_in_backward = |calls: &[Issued], it: usize| {
            calls.get(it).is_some_and(|it| self.shape(it).is_in_backward)
        };
        let begins_backward =
            is_in_backward(expected, index) && !is_in_backward(expected, index.wrapping_sub(1));
        if begins_backward && !is_in_backward(own, index) && !is_in_backward(own, index + 1) {
            let what = format!("skipped a backward pass, and {instead}");
            let advice = "skip a batch on all ranks or on none: agree on it with an all-reduce, or multiply the loss by zero";
            return Explanation::new(FailureKind::SkippedBackward, what, advice).at(stack);
        }

        let has_later = |calls: &[Issued], it: &Issued| {
            calls.iter().skip(first + 1).any(|other| self.is_same(other, it))
        };
        let everywhere = |stack| format!("make every rank reach {}, or none", line(stack));
        match (mine, theirs) {
            (Some(mine), Some(theirs))
                if mine.group_index != theirs.group_index && call(mine) == call(theirs) =>
            {
                let what = format!("{instead} on another group than the others");
                Explanation::new(FailureKind::WrongGroup, what, "pass the same group on all ranks")
                    .at(stack)
            }
            (Some(mine), Some(theirs))
                if own.get(first + 1).is_some_and(|next| self.is_same(next, theirs))
                    && expected
                        .get(first + 1)
                        .or(usual.get(first + 1))
                        .is_some_and(|it| self.is_same(it, mine))
                    && own.len() > index + 1 =>
            {
                let what =
                    format!("{instead} before {}, and the others after it", call(theirs).located());
                let advice = "call them in the same order on all ranks: the order of a set or of threads differs";
                Explanation::new(FailureKind::WrongOrder, what, advice).at(stack)
            }
            (_, Some(theirs))
                if mine.is_none_or(|it| has_later(expected, it) || has_later(usual, it)) =>
            {
                let (what, stack) = (
                    format!("left out {}, and {instead}", call(theirs).located()),
                    call(theirs).stack.as_ref(),
                );
                Explanation::new(
                    FailureKind::MissingCollective,
                    what,
                    everywhere(stack.map(|it| &**it)),
                )
                .at(stack)
            }
            _ => {
                let others =
                    theirs.map_or("do not".into(), |it| format!("call {}", call(it).located()));
                let what = format!("{instead}, where the others {others}");
                Explanation::new(
                    FailureKind::ExtraCollective,
                    what,
                    everywhere(stack.map(|it| &**it)),
                )
                .at(stack)
            }
        }
    }
}

/// `then` says what the rank did after that.
pub fn out_of_data(then: &str) -> Explanation {
    let advice =
        "give every rank the same number of batches, or use DistributedDataParallel.join()";
    Explanation::new(
        FailureKind::OutOfData,
        format!("ran out of data before the others, {then}"),
        advice,
    )
}

/// The time from which no collective of `rank` can have gone unseen. `None` if some of its last may have.
fn whole_since_ns(
    job: &JobView<'_>,
    rank: &Process,
    collectives: &[&Evidence],
    end_ns: u64,
) -> Option<u64> {
    let node = job.home(rank.id).0;
    let switches = node.changes.iter().filter(|it| it.collector == "collectives");
    // The guard first takes only their stacks, and giving those back is no gap.
    let is_off = |it: &&systrace_recording::proto::Change| it.mode() == Mode::Off;
    let mut since_off = switches
        .clone()
        .skip(switches.clone().positions(|it| is_off(&it)).last().unwrap_or(usize::MAX));
    let resumed_ns = match since_off.next() {
        Some(_) => job.source.shared_time(rank, since_off.next()?.time_ns),
        None => 0,
    };
    let end_ns = end_ns.min(rank.exit_ns.unwrap_or(u64::MAX));
    let cuts = job
        .rows_of(rank)
        .iter()
        .filter(|row| row.is_partial() && row.end_ns() + CUT_SLACK_NS < end_ns);
    let is_lost = |it: &&&Evidence| it.kind == EvidenceKind::Span(Role::Collective, End::Lost);
    let times = [
        Sequences::since_ns(job, rank),
        cuts.map(|row| row.end_ns()).next_back(),
        collectives.iter().rfind(is_lost).map(|it| it.times.start),
        // The daemon's memory may begin in the middle of a step.
        Some(collectives.first()?.times.start),
    ];
    times.into_iter().flatten().chain([resumed_ns]).max()
}
