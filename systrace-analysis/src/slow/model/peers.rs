//! Which ranks do the same work, and how each differs from the others that do.

use std::{collections::BTreeMap, ops::Range};

use systrace_recording::{Column, proto::Process};

use super::{Metric, Table};
use crate::{
    Layout,
    statistics::{mean, median, sample},
};

/// What is usual in a group is taken from this many of its ranks.
const SAMPLED_PEERS: usize = 31;

pub struct PeerGroups {
    pub groups: Vec<Vec<usize>>,
    /// The index of each rank's group.
    group_of: Vec<usize>,
}

/// How much more of a metric each rank has than its peers have in the same step.
pub struct Residuals<'a> {
    table: &'a Table<'a>,
    pub metric: Metric,
    pub peers: &'a PeerGroups,
    /// By group and step.
    medians: Vec<Vec<f64>>,
}

impl PeerGroups {
    /// Ranks are held against their data-parallel group, or else against their stage.
    pub fn of(ranks: &[&Process], layout: Option<Layout>) -> Self {
        let by_role = Self::by(ranks, layout, Layout::role);
        if 2 * by_role.groups.len() <= ranks.len() { by_role } else { Self::stages(ranks, layout) }
    }

    pub fn stages(ranks: &[&Process], layout: Option<Layout>) -> Self {
        Self::by(ranks, layout, Layout::stage)
    }

    fn by(ranks: &[&Process], layout: Option<Layout>, key: fn(&Layout, u32) -> u32) -> Self {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, rank) in ranks.iter().enumerate() {
            let key = layout.zip(rank.rank_number()).map(|(layout, rank)| key(&layout, rank));
            groups.entry(key).or_default().push(index);
        }
        let (groups, mut group_of) = (Vec::from_iter(groups.into_values()), vec![0; ranks.len()]);
        for (group, members) in groups.iter().enumerate() {
            members.iter().for_each(|&rank| group_of[rank] = group);
        }
        Self { groups, group_of }
    }

    /// It includes `rank`.
    pub fn group(&self, rank: usize) -> &[usize] {
        &self.groups[self.group_of[rank]]
    }

    /// Some of the peers of `rank`, from all over its group.
    pub fn sample_beside(&self, rank: usize) -> impl Iterator<Item = usize> + Clone {
        sample(self.group(rank), SAMPLED_PEERS).filter(move |&peer| peer != rank)
    }
}

impl<'a> Residuals<'a> {
    pub fn of(table: &'a Table<'a>, metric: Metric) -> Self {
        // A stage that has no replica can still be held against the others in what is no part of
        // any stage's work.
        let is_waste = matches!(
            metric,
            Metric::Column(
                Column::Gc | Column::Gil | Column::Lock | Column::Paging | Column::RunQueue
            )
        );
        let lacks_peers = table.peers.groups.len() == table.ranks.len();
        let peers = if is_waste && lacks_peers { &table.everyone } else { &table.peers };
        let medians = |group: &Vec<usize>| {
            let in_step = |step| {
                let values =
                    sample(group, SAMPLED_PEERS).map(|rank| table.value(metric, rank, step));
                median(values.filter(|value| !value.is_nan()))
            };
            (0..table.judged.end).map(in_step).collect()
        };
        Self { table, metric, peers, medians: peers.groups.iter().map(medians).collect() }
    }

    /// What the peers of `rank` have. One of two ranks is held against the other.
    pub fn usual(&self, rank: usize, step: usize) -> f64 {
        match *self.peers.group(rank) {
            [one, other] => self.table.value(self.metric, one + other - rank, step),
            _ => self.medians[self.peers.group_of[rank]][step],
        }
    }

    /// NaN if it was not measured.
    pub fn at(&self, rank: usize, step: usize) -> f64 {
        self.table.value(self.metric, rank, step) - self.usual(rank, step)
    }

    /// With 0 for the steps in which it was not measured.
    pub fn series(&self, rank: usize, steps: Range<usize>) -> Vec<f64> {
        steps.map(|step| self.at(rank, step)).map(|ms| if ms.is_nan() { 0.0 } else { ms }).collect()
    }

    /// Only those of `steps` in which it was measured.
    pub fn measured(&self, rank: usize, steps: impl IntoIterator<Item = usize>) -> Vec<f64> {
        steps.into_iter().map(|step| self.at(rank, step)).filter(|ms| !ms.is_nan()).collect()
    }

    pub fn mean(&self, rank: usize, steps: Range<usize>) -> f64 {
        mean(self.measured(rank, steps))
    }
}
