//! Losses that no column of a host shows, since all hosts only wait: for a device, or for a stage.

use super::Judge;
use crate::{
    Cause, Shape,
    slow::{
        attribute::{cost, devices, stages::HeavyStage},
        detect::{self, Episode},
        explain::{self, Case, device},
        limits::{CPU_SPREAD, DEVICE_SPREAD, MIN_STEPS, significance},
        model::{Metric, PeerGroups},
    },
    statistics::{mean, median},
};

impl Judge<'_> {
    /// Steps that have grown by more than the findings so far explain.
    pub(super) fn find_longer_waits(&mut self) {
        let table = self.table;
        let series = table.waits();
        let is_measured = |step| table.runs_ahead || !table.has_unseen_waits(step);
        for mut episode in detect::job::changes(table, Metric::Waiting, &series, is_measured) {
            if episode.period.is_some() {
                continue;
            }
            let explained_ms = mean(self.explained[episode.steps.clone()].iter().copied());
            // A known delay that a queue partly hides can cost more in some steps than in others.
            let known = self.found.iter().filter(|it| it.episode.overlaps(&episode.steps));
            let explained_ms =
                known.map(|it| it.episode.excess_ms / 2.0).fold(explained_ms, f64::max);
            let Some((growth_ms, _)) = cost::growth(table, &episode, &self.explained) else {
                continue;
            };
            if episode.excess_ms <= 2.0 * explained_ms || growth_ms < episode.excess_ms / 3.0 {
                continue;
            }
            episode.excess_ms = if table.runs_ahead { growth_ms } else { episode.excess_ms };
            let mut late_ms = None;
            if table.is_timed {
                episode.ranks = devices::with_longer_kernels(table, &episode);
            } else if let Some((rank, ms)) = table
                .runs_ahead
                .then(|| devices::fallen_behind(table, &episode, self.job.absent() == 0))
                .flatten()
            {
                (episode.ranks, late_ms) = (vec![rank], Some(ms));
            }
            let shape = match episode.ranks.len() {
                0 => Shape::Everyone,
                1 => Shape::Fixed,
                _ => Shape::Group,
            };
            let case = Case::new(self.job, table, &episode, &episode.ranks, shape);
            let explanation = match late_ms {
                Some(late_ms) => Some(device::late(&case, late_ms)),
                None if episode.ranks.is_empty() => Some(device::longer_waits(&case)),
                None => device::longer_kernels(&case),
            };
            explanation.into_iter().for_each(|it| self.accept(&case, it, episode.excess_ms, None));
        }
    }

    /// A device that was slow before the recording began.
    pub(super) fn find_late_device(&mut self) {
        let table = self.table;
        let should_search = table.runs_ahead && !table.is_timed && self.found.is_empty();
        let late = should_search.then(|| devices::always_late(table, table.judged.clone()));
        let Some((rank, late_ms)) = late.flatten() else { return };
        let episode = Episode::throughout(table, Metric::Waiting, vec![rank], late_ms);
        let case = Case::new(self.job, table, &episode, &episode.ranks, Shape::Fixed);
        self.accept(&case, device::late(&case, late_ms), late_ms, None);
    }

    /// The steps that are in no finding, if there are enough to judge by.
    pub(super) fn calm_steps(&self) -> Option<Vec<usize>> {
        let calm = self.table.judged.clone().filter(|&step| self.explained[step] == 0.0);
        Some(Vec::from_iter(calm)).filter(|calm| calm.len() >= MIN_STEPS)
    }

    pub(super) fn find_heavy_stage(&mut self) {
        let table = self.table;
        let Some(calm) = self.calm_steps().filter(|_| table.has_stages()) else { return };
        let (metric, spread) = match (table.is_timed, table.runs_ahead) {
            (true, _) => (Metric::Kernels, DEVICE_SPREAD),
            (_, false) => (Metric::Busy, CPU_SPREAD),
            _ => {
                return self.remarks.push((
                    Cause::Imbalance,
                    "whether the stages have even work is not known without device timing".into(),
                ));
            }
        };
        let stages = PeerGroups::stages(&table.ranks, table.layout).groups;
        let work = |stage: &Vec<usize>| {
            median(stage.iter().map(|&rank| table.mean(metric, rank, calm.iter().copied())))
        };
        let step_ms = mean(calm.iter().map(|&step| table.lengths[step]));
        let min_excess =
            spread * significance(stages.len(), MIN_STEPS) / (stages[0].len() as f64).sqrt();
        let Some(heavy) =
            HeavyStage::find(&Vec::from_iter(stages.iter().map(work)), step_ms, min_excess)
        else {
            return;
        };
        let episode =
            Episode::throughout(table, metric, stages[heavy.stage].clone(), heavy.cost_ms);
        let (name, is_one_rank) =
            (format!("stage {} of {}", heavy.stage + 1, stages.len()), episode.ranks.len() == 1);
        let case = Case::new(self.job, table, &episode, &episode.ranks, Shape::Group);
        let mut explanation =
            device::heavy_stage(&name, heavy.work_ms, heavy.usual_ms, is_one_rank);
        explain::heavy_stage(&case, &mut explanation);
        self.accept(&case, explanation, heavy.cost_ms, None);
    }
}
