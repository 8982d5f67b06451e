//! A job's steps side by side.

use std::{collections::BTreeMap, ops::Range, rc::Rc};

use systrace_recording::{ledger::StepSummary, proto::Process};

use super::{
    episode::{mean, median},
    step::{PeerGroups, Step, Times},
};
use crate::{Layout, job_view::JobView};

/// Ranks that wait for less of their time than this do their waiting somewhere unseen.
const LEAST_WAITING: f64 = 0.01;
/// Ranks whose steps differ by more than this do not wait for each other.
const LOCKSTEP: f64 = 0.05;
/// A step is judged if this share of the ranks have it. Of thousands, some always lack it.
const QUORUM: f64 = 0.75;

/// The first steps are left out while they take this many times as long as those after them.
const WARM_UP: f64 = 1.3;

pub struct Table<'a> {
    pub ranks: Vec<&'a Process>,
    pub steps: Vec<Step<'a>>,
    /// The steps that the user has named to compare with.
    pub baseline: Vec<Step<'a>>,
    /// See [`PeerGroups`].
    pub hides_waits: bool,
    /// Its ranks do not all do the same work.
    pub has_roles: bool,
    /// Its collectives only put work on a device's queue.
    pub runs_ahead: bool,
    /// The job has no steps, and these are seconds.
    pub is_by_seconds: bool,
}

impl<'a> Table<'a> {
    /// One table for all the ranks, or one for each if they are not in lockstep.
    pub fn all(job: &JobView<'a>, layout: Option<Layout>) -> Vec<Self> {
        let count = |rank: &&'a Process| (*rank, job.steps_of(rank).count());
        let counts = Vec::from_iter(job.ranks.iter().map(count));
        let most = counts.iter().map(|(_, count)| *count).max().unwrap_or(0);
        // A rank with few steps would leave the others none to be compared in.
        let those = |has_many| {
            counts.iter().filter(move |it| (2 * it.1 >= most) == has_many).map(|it| it.0)
        };
        let alone = |rank| Self::of(job, vec![rank], None);
        let is_in_lockstep = || {
            let means =
                those(true).map(|rank| mean(job.steps_of(rank).map(StepSummary::length_ms)));
            let (least, longest) =
                means.fold((f64::MAX, 0.0_f64), |(least, most), ms| (least.min(ms), most.max(ms)));
            longest <= least * (1.0 + LOCKSTEP)
        };
        let mut rows = job.ranks.iter().flat_map(|rank| job.rows_of(rank));
        let is_coupled = rows.any(|row| row.synchronised_ns().or(row.enqueued_ns()).is_some());
        if most > 0 && (is_coupled || is_in_lockstep()) {
            let together = Self::of(job, those(true).collect(), layout);
            return [together].into_iter().chain(those(false).map(alone)).collect();
        }
        job.ranks.iter().copied().map(alone).collect()
    }

    fn of(job: &JobView<'a>, ranks: Vec<&'a Process>, layout: Option<Layout>) -> Self {
        let mut by_step: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let (mut waiting_ms, mut all_ms, mut runs_ahead) = (0.0, 0.0, false);
        for (index, rank) in ranks.iter().enumerate() {
            for row in job.rows_of(rank).iter().filter(|row| row.is_whole_step()) {
                by_step.entry(row.step()).or_insert_with(|| vec![None; ranks.len()])[index] =
                    Some(row);
                (waiting_ms, all_ms) =
                    (waiting_ms + Times::of(row).waiting(), all_ms + row.length_ms());
                runs_ahead |= row.enqueued_ns().is_some();
            }
        }
        let hides_waits = ranks.len() > 1 && waiting_ms < LEAST_WAITING * all_ms;
        let peer_groups = Rc::new(peer_groups(&ranks, layout, hides_waits));
        let first = job.rows_of(ranks[0]);
        let is_by_seconds = first.iter().all(|row| row.step().is_none());
        let (steps, baseline, has_roles) = (Vec::new(), Vec::new(), peer_groups.groups.len() > 1);
        let mut table =
            Self { ranks, steps, baseline, hides_waits, has_roles, runs_ahead, is_by_seconds };

        let has_quorum = |rows: &Vec<Option<_>>| {
            rows.iter().flatten().count() as f64 >= QUORUM * rows.len() as f64
        };
        let seconds = first.iter().filter(|row| is_by_seconds && !row.partial);
        for rows in by_step.into_values().filter(has_quorum).chain(seconds.map(|it| vec![Some(it)]))
        {
            let Some(any) = rows.iter().find_map(|row| *row) else { continue };
            let has_it = |steps: &Range<u64>| any.step().is_some_and(|it| steps.contains(&it));
            if job.scope.baseline.as_ref().is_some_and(has_it) {
                table.baseline.extend(Step::of(&rows, peer_groups.clone()));
            }
            if job.is_row_in_scope(any) {
                table.steps.extend(Step::of(&rows, peer_groups.clone()));
            }
        }
        table.skip_warm_up();
        table
    }

    /// Warm-up would outweigh a later fault, or pass for the job's usual speed.
    fn skip_warm_up(&mut self) {
        let quarter = self.steps.len() / 4;
        let Some(usual) = median(self.steps[quarter..2 * quarter].iter().map(Step::length)) else {
            return;
        };
        let slow = self.steps[..quarter].iter().take_while(|step| step.length() > WARM_UP * usual);
        self.steps.drain(..slow.count());
    }
}

/// Ranks are held against their data-parallel group, or else against their stage.
fn peer_groups(ranks: &[&Process], layout: Option<Layout>, hides_waits: bool) -> PeerGroups {
    let grouped = |key: fn(&Layout, u32) -> u32| {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, rank) in ranks.iter().enumerate() {
            let key = layout.zip(rank.rank_number()).map(|(layout, rank)| key(&layout, rank));
            groups.entry(key).or_default().push(index);
        }
        Vec::from_iter(groups.into_values())
    };
    let by_role = Some(grouped(Layout::role)).filter(|groups| 2 * groups.len() <= ranks.len());
    let groups = by_role.unwrap_or_else(|| grouped(Layout::stage));
    let mut group_of = vec![0; ranks.len()];
    for (group, members) in groups.iter().enumerate() {
        members.iter().for_each(|&rank| group_of[rank] = group);
    }
    PeerGroups { groups, group_of, hides_waits }
}
