//! An episode with the events that bear on it, for a rule to explain.

use systrace_recording::{Role, Stack};

use crate::{
    Cause, Shape,
    evidence::Evidence,
    job_view::JobView,
    lines::{Tally, heaviest},
    slow::{
        detect::{Against, Episode},
        model::{Metric, Table},
        samples::RankSteps,
    },
    statistics::{mean, sample},
};

/// The events of only this many ranks are read.
const MAX_EXAMINED_RANKS: usize = 4;

/// What a rule has to say.
#[derive(Default)]
pub struct Explanation {
    pub cause: Cause,
    pub evidence: Vec<String>,
    pub advice: String,
    pub stack: Option<Stack>,
    /// The excess, if the rule knows it better than the ledger does.
    pub excess_ms: Option<f64>,
    /// The remaining suspects, if the rule can clear some.
    pub culprits: Option<Vec<usize>>,
}

pub struct Case<'a> {
    pub job: &'a JobView<'a>,
    pub table: &'a Table<'a>,
    pub episode: &'a Episode,
    /// Indexes into the table's ranks, in order.
    pub culprits: &'a [usize],
    pub shape: Shape,
    /// Some culprits, in the steps that they were slow in.
    pub slow: Vec<RankSteps<'a>>,
}

impl<'a> Case<'a> {
    /// It has the culprits' events only if the episode is of a column.
    pub fn new(
        job: &'a JobView<'a>,
        table: &'a Table<'a>,
        episode: &'a Episode,
        culprits: &'a [usize],
        shape: Shape,
    ) -> Self {
        let mut case = Self { job, table, episode, culprits, shape, slow: Vec::new() };
        if matches!(episode.metric, Metric::Column(_) | Metric::Busy) {
            case.slow = case.examine(&Vec::from_iter(episode.steps.clone()));
        }
        case
    }

    /// The share of a step that the excess is.
    pub fn share(&self) -> f64 {
        self.episode.excess_ms / self.table.step_ms(self.episode.steps.clone())
    }

    /// Whether `sched` was on for nearly all of the episode.
    pub fn has_sched(&self) -> bool {
        let steps = &self.episode.steps;
        10 * steps.clone().filter(|&it| !self.table.has_sched(self.culprits[0], it)).count()
            <= steps.len()
    }

    /// The steps that the culprits' steps are compared with.
    pub fn usual(&self) -> Vec<RankSteps<'a>> {
        if let Against::Past(_) = self.episode.against {
            return self.examine(&self.episode.baseline);
        }
        let Some(first) = self.slow.first() else { return Vec::new() };
        let is_moving = self.shape == Shape::Moving;
        let peers = self.table.peers.group(first.index).iter().copied();
        let peers = Vec::from_iter(
            peers.filter(|it| is_moving || self.culprits.binary_search(it).is_err()),
        );
        let steps_of = |peer: usize| {
            let was_faster = |&step: &usize| !is_moving || self.table.slowest[step] != peer;
            RankSteps::read(
                self.job,
                self.table,
                peer,
                self.episode.steps.clone().filter(was_faster).collect(),
            )
        };
        sample(&peers, MAX_EXAMINED_RANKS).filter_map(steps_of).collect()
    }

    /// The mean of a metric in some ranks' steps.
    pub fn mean(&self, metric: Metric, examined: &[RankSteps<'_>]) -> f64 {
        let values = |it: &RankSteps<'_>| {
            Vec::from_iter(it.steps.iter().map(|&step| self.table.value(metric, it.index, step)))
        };
        mean(examined.iter().flat_map(values))
    }

    fn examine(&self, steps: &[usize]) -> Vec<RankSteps<'a>> {
        let read = |rank, steps| RankSteps::read(self.job, self.table, rank, steps);
        if self.shape != Shape::Moving {
            let ranks = sample(self.culprits, MAX_EXAMINED_RANKS);
            return ranks.filter_map(|rank| read(rank, steps.to_vec())).collect();
        }
        let slowest = |step: &usize| self.table.slowest[*step];
        let often: Tally<_> = steps.iter().map(|step| (slowest(step), 1)).collect();
        let ranks = often
            .ranked()
            .into_iter()
            .map(|it| it.0)
            .filter(|it| self.culprits.binary_search(it).is_ok());
        let held_up = |rank| steps.iter().copied().filter(|step| slowest(step) == rank).collect();
        ranks.take(MAX_EXAMINED_RANKS).filter_map(|rank| read(rank, held_up(rank))).collect()
    }

    /// The culprits' own spans of a role, with their nanoseconds.
    pub fn spans(&self, role: Role) -> impl Iterator<Item = (&Evidence, u64)> + Clone {
        self.slow
            .iter()
            .flat_map(move |examined| examined.own().filter(move |(event, _)| event.is(role)))
    }

    /// Whatever any of the culprits' threads or workers did during those spans.
    pub fn during(&self, role: Role) -> Vec<(&RankSteps<'a>, &Evidence, u64)> {
        let mut found = Vec::new();
        for examined in &self.slow {
            let times = examined.times_of(|its| its == role);
            let weighed =
                examined.events.iter().map(|event| (examined, event, event.ns_in(&times)));
            found.extend(weighed.filter(|(.., ns)| *ns > 0));
        }
        found
    }
}

/// The [`heaviest`] of the stacks of some events.
pub fn stack_of<'a>(weighed: impl Iterator<Item = (&'a Evidence, u64)>) -> Option<Stack> {
    heaviest(weighed.map(|(event, ns)| (event.stack.as_ref(), ns)))
}
