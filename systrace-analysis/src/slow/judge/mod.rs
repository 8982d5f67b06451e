//! Taking one table through the stages. The most specific explanation of a loss comes first, and
//! each later one may only account for what is left.

mod network;
mod waits;

use systrace_recording::{Column, ledger::StepSummary};

use super::{
    attribute::{
        Excess,
        cost::{self, Cost},
    },
    detect::{self, Against, Episode, code, ranks},
    explain::{Case, Explanation, RULES, Rule},
    limits::{
        CPU_SPREAD, MIN_COST, MIN_COST_MS, MIN_LOST_STEPS, MIN_PAST_COST, MIN_PAST_COST_MS,
        MIN_SHARED_COST,
    },
    model::{Gap, LongSteps, Metric, Table},
    sensitivity, wording,
};
use crate::{Cause, Finding, Verdict, job_view::JobView};

/// A rank that runs this many standard errors longer than its peers is checked for larger batches.
const SUSPICIOUS: f64 = 2.0;

/// A rule that applies to a table, with what it searches.
struct Check<'a> {
    rule: &'static Rule,
    search: ranks::Search<'a>,
    gap: Option<Gap>,
}

/// A finding, with what it was made of.
struct Found {
    finding: Finding,
    episode: Episode,
    culprits: Vec<usize>,
}

pub struct Judge<'a> {
    job: &'a JobView<'a>,
    table: &'a Table<'a>,
    found: Vec<Found>,
    /// The milliseconds of each step that those account for.
    explained: Vec<f64>,
    /// What is no finding but must not look overlooked, with the cause that each is about.
    remarks: Vec<(Cause, String)>,
}

impl<'a> Judge<'a> {
    pub fn new(job: &'a JobView<'a>, table: &'a Table<'a>) -> Self {
        let explained = vec![0.0; table.judged.end];
        Self { job, table, found: Vec::new(), explained, remarks: Vec::new() }
    }

    /// Returns the findings, and tells `verdict` the rest.
    pub fn run(mut self, verdict: &mut Verdict) -> Vec<Finding> {
        let table = self.table;
        let checks = Vec::from_iter(RULES.iter().filter_map(|rule| self.check(rule)));
        let of = |metric| checks.iter().find(|it| it.rule.metric == metric);
        let running = of(Metric::RUNNING)
            .map(|it| (it, code::Search::new(self.job, table, &it.search.suspects)));

        self.consider_largest_first(checks.iter().map(|it| (it, it.search.episodes())).collect());
        if let Some((check, code)) = &running {
            code.against_peers().into_iter().for_each(|it| self.consider(check, it));
        }
        self.consider_largest_first(
            checks.iter().map(|it| (it, self.shared_episodes(it))).collect(),
        );
        if let Some((check, code)) = &running {
            code.against_past().into_iter().for_each(|it| self.consider(check, it));
            let likeliest = check.search.episodes_of(check.search.suspects[0], SUSPICIOUS);
            // A larger batch gives a device more to do, and not its host.
            for episode in likeliest.into_iter().filter(|_| !table.runs_ahead) {
                self.consider(check, Episode { is_significant: false, ..episode });
            }
        }
        if !table.is_by_seconds {
            self.find_lost_packets();
            self.find_longer_waits();
            self.find_late_device();
            self.find_heavy_stage();
            let searches = running.as_ref().map(|(check, code)| (&check.search, code));
            let calm = self.calm_steps().unwrap_or_else(|| table.judged.clone().collect());
            let found =
                sensitivity::of(table, &calm, searches, of(Metric::Kernels).map(|it| &it.search));
            verdict.sensitivity =
                Some(verdict.sensitivity.map_or(found, |known| known.worse(found)));
            verdict.is_conclusive = true;
        }

        for Check { rule, gap, .. } in &checks {
            let is_found = self.found.iter().any(|it| it.episode.metric == rule.metric);
            match gap {
                Some(gap) if !is_found => verdict.unseen.push(gap.describe(rule.cause)),
                Some(_) => {}
                None => verdict
                    .checked
                    .extend(self.measures_everywhere(rule.metric).then_some(rule.cause)),
            }
        }
        if let Some((check, _)) = running.filter(|_| self.found.is_empty() && !table.runs_ahead) {
            let rank = check.search.suspects[0];
            let excess_ms = check.search.residuals.mean(rank, table.judged.clone());
            let is_notable = excess_ms >= CPU_SPREAD * table.usual_step_ms;
            self.remarks.extend(
                is_notable.then(|| (Cause::Compute, wording::within_noise(table, rank, excess_ms))),
            );
        }
        let is_unreported = |it: &&LongSteps| {
            let metric = it.column.map_or(Metric::Waiting, Metric::Column);
            self.found.iter().all(|known| known.episode.metric != metric) || it.period.is_some()
        };
        verdict.unseen.extend(self.remarks.drain(..).map(|it| it.1));
        verdict.unseen.extend(
            table.long_steps.iter().filter(is_unreported).map(|it| wording::long_steps(table, it)),
        );
        self.found.into_iter().map(|it| it.finding).collect()
    }

    /// `None` if what `rule` is about was not measured.
    fn check(&self, rule: &'static Rule) -> Option<Check<'a>> {
        let Self { job, table, .. } = *self;
        let (is_measured, gap) = match rule.metric {
            // These are faults even in a process that is not known to be training.
            Metric::Column(column)
                if table.is_by_seconds && !matches!(column, Column::Gc | Column::Gil) =>
            {
                (false, None)
            }
            Metric::Column(Column::Unexplained) if table.hides_waits => (false, None),
            Metric::Column(Column::Unexplained) if table.ranks.len() > 1 => {
                (true, Gap::of(job, table, Column::PeerWait))
            }
            Metric::Column(Column::Running) => (true, None),
            Metric::Column(column) => {
                (table.ranks.iter().any(|it| job.measures(it, column)), Gap::of(job, table, column))
            }
            _ => (table.is_timed && !table.is_by_seconds, None),
        };
        is_measured.then(|| Check { rule, search: ranks::Search::new(table, rule.metric), gap })
    }

    fn measures_everywhere(&self, metric: Metric) -> bool {
        match metric {
            Metric::Column(column) if column != Column::Running => {
                self.table.ranks.iter().all(|it| self.job.measures(it, column))
            }
            _ => true,
        }
    }

    /// The episodes that all ranks have, or one rank after another.
    fn shared_episodes(&self, Check { rule, search, gap }: &Check<'_>) -> Vec<Episode> {
        let (table, metric, steps) = (self.table, rule.metric, 0..self.table.judged.end);
        let is_blamed = |rank: usize, step: usize| {
            self.found.iter().any(|Found { episode, culprits, .. }| {
                episode.metric == metric
                    && episode.steps.contains(&step)
                    && culprits.binary_search(&rank).is_ok()
            })
        };
        let residual = |rank, step| {
            if is_blamed(rank, step) { 0.0 } else { search.residuals.at(rank, step).max(0.0) }
        };
        let own = |(step, &rank): (usize, &usize)| match is_blamed(rank, step) {
            true => search.residuals.usual(rank, step),
            false => table.value(metric, rank, step),
        };
        let series = Vec::from_iter(table.slowest.iter().enumerate().map(own));
        let mut episodes = match metric {
            Metric::Column(_) => detect::job::changes(table, metric, &series, |step| {
                gap.as_ref().is_none_or(|it| !it.contains(step))
            }),
            // Kernels that grow on all ranks are found by the longer waits.
            _ => Vec::new(),
        };
        let Some(share) = rule.outright_share else { return episodes };
        let outright =
            |against, series: &[f64]| detect::job::outright(table, metric, against, series, share);
        episodes.extend(match metric {
            Metric::RUNNING => {
                let above = Vec::from_iter(steps.map(|step| residual(table.slowest[step], step)));
                outright(Against::Peers, &above)
                    .into_iter()
                    .map(|it| Episode { is_significant: false, ..it })
                    .collect()
            }
            Metric::Column(_) => outright(Against::Nothing, &series),
            _ => outright(
                Against::Peers,
                &Vec::from_iter(table.greatest(steps, residual).iter().map(|it| it.0)),
            ),
        });
        episodes
    }

    fn consider_largest_first(&mut self, all: Vec<(&Check<'_>, Vec<Episode>)>) {
        let mut all = Vec::from_iter(
            all.into_iter().flat_map(|(check, its)| its.into_iter().map(move |it| (check, it))),
        );
        // An outright level counts at half its size, so that a change with a known start comes first.
        let size = |it: &Episode| match it.against {
            _ if !it.is_significant => 0.0,
            Against::Nothing => it.excess_ms / 2.0,
            _ => it.excess_ms,
        };
        all.sort_by(|one, other| size(&other.1).total_cmp(&size(&one.1)));
        all.into_iter().for_each(|(check, episode)| self.consider(check, episode));
    }

    /// Makes a finding of `episode`, if it is new, costs enough and has a cause.
    fn consider(&mut self, Check { rule, gap, search }: &Check<'_>, episode: Episode) {
        let is_known = |Found { episode: known, culprits, .. }: &Found| {
            let has_its_ranks =
                episode.ranks.iter().all(|rank| culprits.binary_search(rank).is_ok());
            let touches =
                known.steps.start < episode.steps.end && episode.steps.start < known.steps.end;
            let is_repeated = match (episode.ranks.is_empty(), episode.is_significant) {
                // The ledger was searched without what single ranks are blamed for, but not the samples.
                (true, true) => known.ranks.is_empty() && known.overlaps(&episode.steps),
                (true, false) => touches,
                (false, _) => has_its_ranks && known.overlaps(&episode.steps),
            };
            known.metric == episode.metric && is_repeated
        };
        // A rule can find as much again in the events as the ledger shows.
        let may_matter = self.matters(&episode, 2.0 * episode.excess_ms, gap.as_ref());
        if !may_matter || self.found.iter().any(is_known) {
            return;
        }
        if let Some(period) = episode.period {
            let is_new = episode.is_significant && self.remarks.iter().all(|it| it.0 != rule.cause);
            let lost_ms = episode.excess_ms * period as f64;
            let sentence = || {
                wording::periodic(self.table, period, lost_ms, rule.cause.title(), &episode.ranks)
            };
            return self.remarks.extend(is_new.then(|| (rule.cause, sentence())));
        }
        let excess = Excess { table: self.table, episode: &episode, residuals: &search.residuals };
        let (culprits, shape) = excess.culprits();
        let cost = cost::of(&excess, &culprits, &self.explained);
        let case = || Case::new(self.job, self.table, &episode, &culprits, shape);
        let Cost { ms, evidence } = match cost {
            Ok(cost) => cost,
            Err(hidden) => {
                let is_notable = episode.is_significant
                    && episode.excess_ms
                        >= MIN_SHARED_COST * self.table.step_ms(episode.steps.clone());
                let is_new = self.remarks.iter().all(|it| it.0 != rule.cause)
                    && self
                        .found
                        .iter()
                        .all(|it| it.episode.metric != episode.metric || it.culprits != culprits);
                let why = hidden.describe().filter(|_| is_notable && is_new);
                let remark = why.map(|why| (why, case())).and_then(|(why, case)| {
                    Some(wording::hidden(&case, (rule.explain)(&case)?.cause, why))
                });
                return self.remarks.extend(remark.map(|it| (rule.cause, it)));
            }
        };
        let case = case();
        let Some(mut explanation) = (rule.explain)(&case) else { return };
        explanation.evidence.extend(evidence);
        let cost_ms = match explanation.excess_ms {
            // The growth of steps that a device paces is more exact than any part of them.
            Some(_) if self.table.runs_ahead && ms < episode.excess_ms => ms,
            Some(excess_ms) if excess_ms > episode.excess_ms => ms + excess_ms - episode.excess_ms,
            Some(excess_ms) => ms.min(excess_ms),
            None => ms,
        };
        let excess_ms = explanation.excess_ms.unwrap_or(episode.excess_ms);
        let held_up = cost::share_in_peers_waits(&case, &explanation);
        let cost_ms = cost_ms.max(held_up * excess_ms);
        self.accept(&case, explanation, cost_ms, gap.as_ref());
    }

    /// Whether `episode` is a finding if each of its steps costs `cost_ms`.
    fn matters(&self, episode: &Episode, cost_ms: f64, gap: Option<&Gap>) -> bool {
        let table = self.table;
        let (step_ms, total_ms) =
            (table.step_ms(episode.steps.clone()), cost_ms * episode.steps.len() as f64);
        let least = if episode.ranks.is_empty() { MIN_SHARED_COST } else { MIN_COST };
        let run_ms = table.step_ms(table.judged.clone()) * table.judged.len() as f64;
        cost_ms >= MIN_COST_MS.max(least * step_ms)
            && total_ms >= MIN_LOST_STEPS * (step_ms - cost_ms)
            && (!self.is_over(episode, gap)
                || total_ms >= MIN_PAST_COST_MS.min(MIN_PAST_COST * run_ms))
    }

    /// Whether steps were measured after `episode` that show it to have ended.
    fn is_over(&self, episode: &Episode, gap: Option<&Gap>) -> bool {
        let (table, steps) = (self.table, &episode.steps);
        let is_still_recorded = |&rank: &usize| {
            let last = self.job.steps_of(table.ranks[rank]).last().and_then(StepSummary::step);
            last > table.row(0, steps.end).step()
        };
        steps.end < table.judged.end
            && !gap.is_some_and(|gap| gap.has_all_after(steps))
            && episode.ranks.first().is_none_or(is_still_recorded)
    }

    /// Makes a finding of `case`, if it costs enough.
    fn accept(
        &mut self,
        case: &Case<'_>,
        mut explanation: Explanation,
        cost_ms: f64,
        gap: Option<&Gap>,
    ) {
        let (table, episode) = (self.table, case.episode);
        if !self.matters(episode, cost_ms, gap) {
            return;
        }
        let ends_unmeasured = gap.filter(|gap| gap.follows(&episode.steps));
        explanation.evidence.extend(
            ends_unmeasured.map(|it| {
                format!("`{}` was then turned off, so it may have gone on", it.collector)
            }),
        );
        let culprits = explanation.culprits.clone().unwrap_or_else(|| case.culprits.to_vec());
        let mut elsewhere = self.explained.clone();
        elsewhere[episode.steps.clone()].fill(0.0);
        let growth_ms = cost::growth(table, episode, &elsewhere).map(|it| it.0);
        let finding =
            wording::finding(case, explanation, cost_ms, growth_ms, self.is_over(episode, gap));
        // The rule for files counts the CPU time of the function that calls on them.
        let function = |it: &Finding| {
            it.stack.first().map(|frame| (frame.file.clone(), frame.function.clone()))
        };
        let has_counted = |Found { finding: known, episode: its, .. }: &Found| {
            (known.cause, finding.cause) == (Cause::Io, Cause::Compute)
                && its.overlaps(&episode.steps)
                && (&known.ranks, function(known)) == (&finding.ranks, function(&finding))
        };
        if !self.found.iter().any(has_counted) {
            self.explained[episode.steps.clone()].iter_mut().for_each(|ms| *ms += cost_ms);
            self.remarks.retain(|it| it.0 != finding.cause);
            self.found.push(Found { finding, episode: episode.clone(), culprits });
        }
    }
}
