//! What all of a job's wall time has gone to.

pub mod pauses;
pub mod timeline;

use std::{collections::BTreeMap, fmt};

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use serde_variant::to_variant_name;
use systrace_recording::{
    Activity, History,
    proto::{LedgerRow, Process},
    words::period,
};

use self::timeline::Timeline;
use crate::{Scope, Verdict, intervals::Intervals, recent::LATEST_ROWS};

const ACTIVITIES: [Activity; 10] = [
    Activity::Training,
    Activity::Startup,
    Activity::Compile,
    Activity::Evaluation,
    Activity::Generation,
    Activity::Checkpoint,
    Activity::Data,
    Activity::Stalled,
    Activity::Restart,
    Activity::Other,
];
/// A step of which pauses take this share says little about the usual one.
pub const PAUSED_SHARE: f64 = 0.25;

/// The wall time of a job, over all its restarts.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Goodput {
    /// All of it.
    pub seconds: f64,
    /// These add up to `seconds`.
    pub by_activity: BTreeMap<Activity, f64>,
}

impl Default for Goodput {
    fn default() -> Self {
        Self { seconds: 0.0, by_activity: ACTIVITIES.map(|it| (it, 0.0)).into() }
    }
}

impl Goodput {
    /// Over the steps that a running daemon remembers, and the time since.
    pub fn of_latest(history: &History, verdict: &Verdict) -> Option<Self> {
        let ranks = verdict.processes.iter().filter_map(|id| history.processes.get(id));
        let oldest = history.ledger(ranks.clone().next()?.id).iter().rev().nth(LATEST_ROWS - 1);
        let since_ns = oldest.map_or(0, |row| history.unix_ns(row.start_ns));
        let (scope, mut timeline) = (Scope { since_ns, ..Scope::default() }, Timeline::default());
        ranks.for_each(|rank| timeline.add(history, rank, &scope));
        timeline.goodput(verdict.is_stalled())
    }

    /// Each activity's part of the time.
    pub fn shares(&self) -> impl Iterator<Item = (Activity, f64)> + Clone {
        self.by_activity.iter().map(|(&activity, seconds)| (activity, seconds / self.seconds))
    }

    pub(crate) fn add(&mut self, activity: Activity, seconds: f64) {
        self.seconds += seconds;
        *self.by_activity.entry(activity).or_default() += seconds;
    }

    pub(crate) fn add_all(&mut self, other: &Self) {
        other.by_activity.iter().for_each(|(&activity, &seconds)| self.add(activity, seconds));
    }
}

/// Such as `52% of 40 min is training; evaluation 45%, checkpoint 3%`.
impl fmt::Display for Goodput {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_inference = self.by_activity.contains_key(&Activity::Inference);
        let work = if is_inference { Activity::Inference } else { Activity::Training };
        let (percent, name) =
            (100.0 * self.by_activity[&work] / self.seconds, to_variant_name(&work));
        write!(out, "{percent:.0}% of {} is {}", period(self.seconds), name.unwrap_or_default())?;
        let rest = self.shares().filter(|&(activity, share)| activity != work && share >= 0.005);
        for (index, (it, share)) in
            rest.sorted_by(|one, other| other.1.total_cmp(&one.1)).enumerate()
        {
            let name = to_variant_name(&it).unwrap_or_default();
            write!(out, "{} {name} {:.0}%", if index == 0 { ";" } else { "," }, 100.0 * share)?;
        }
        Ok(())
    }
}

/// The whole steps of `rank` in `scope`, and how many are left out for a pause of any rank on the
/// node. None is left out if most have a pause.
pub fn ordinary_steps<'a>(
    node: &'a History,
    rank: &Process,
    scope: &Scope,
) -> (Vec<&'a LedgerRow>, usize) {
    let is_peer = |id: &u32| {
        *id == rank.id
            || rank.rank.is_some()
                && node.processes.get(id).is_some_and(|it| it.launch() == rank.launch())
    };
    let pauses = node.pauses.iter().filter(|(id, _)| is_peer(id)).flat_map(|(_, all)| all);
    let paused = Intervals::from_iter(pauses.map(|it| it.start_ns..it.end_ns));
    let is_ordinary = |row: &&LedgerRow| {
        paused.ns_in(row.start_ns..row.end_ns) as f64
            <= PAUSED_SHARE * (row.end_ns - row.start_ns) as f64
    };
    let all = node.ledger(rank.id).iter().filter(|row| row.is_whole_step() && scope.has(node, row));
    let (ordinary, count) = (all.clone().filter(is_ordinary).collect_vec(), all.clone().count());
    match count - ordinary.len() {
        left_out if left_out < ordinary.len() => (ordinary, left_out),
        _ => (all.collect(), 0),
    }
}
