//! Putting slowdowns into sentences.

use systrace_recording::{Role, words::ms};

use super::{
    attribute::waiting_ranks,
    explain::{Case, Explanation, RULES},
    limits::MIN_STEPS,
    model::{LongSteps, Metric, Table},
};
use crate::{
    Cause, Finding, Shape,
    job_view::{names, numbers},
    lines::Tally,
    statistics::{mean, median},
};

/// `growth_ms` is how much longer its steps are than before, if that is known.
pub fn finding(
    case: &Case<'_>,
    explanation: Explanation,
    cost_ms: f64,
    growth_ms: Option<f64>,
    is_over: bool,
) -> Finding {
    let Case { job, table, episode, .. } = case;
    let Explanation { cause, evidence, advice, stack, culprits, .. } = explanation;
    let culprits = culprits.as_deref().unwrap_or(case.culprits);
    let shape = if culprits.len() == 1 { Shape::Fixed } else { case.shape };
    let unit = if table.is_by_seconds { "second" } else { "step" };
    let growth_ms = growth_ms.filter(|&growth_ms| growth_ms >= cost_ms / 2.0);
    let amount =
        Finding { lost_ms_per_step: cost_ms, growth_ms, ..Finding::default() }.loss_in_words(unit);
    let how = match shape {
        Shape::Moving => ", on one rank after another",
        Shape::Everyone if culprits.len() > 1 => ", on all alike",
        _ => "",
    };
    let what = format!("{}{how}, {amount}", cause.title());
    let mut finding = job.finding(cause, &table.processes(culprits), &what);
    finding.point_at(stack.as_deref().unwrap_or_default());

    let steps = &episode.steps;
    let first = table.row(0, steps.start);
    let (since_step, until_step) =
        (first.step(), is_over.then(|| table.row(0, steps.end).step()).flatten());
    // The live verdict keeps only a job's first steps and its latest.
    let follows_a_gap =
        steps.start.checked_sub(1).and_then(|it| since_step?.checked_sub(table.row(0, it).step()?));

    let waiting = waiting_ranks(table, episode, culprits, cost_ms);
    let waiting_in = waiting.first().and_then(|&rank| {
        let start_ns =
            table.row(rank, steps.end.saturating_sub(MIN_STEPS).max(steps.start)).start_ns();
        let events =
            job.evidence(table.ranks[rank], start_ns..table.row(rank, steps.end - 1).end_ns());
        let spans = events.iter().filter(|event| event.is(Role::Collective) && !event.is_open());
        let by_name: Tally<_> =
            spans.map(|it| (&it.name, (it.times.end - it.times.start).max(1))).collect();
        by_name.top().map(ToString::to_string)
    });
    let finding = Finding {
        lost_ms_per_step: cost_ms,
        evidence,
        advice,
        waiting_ranks: numbers(&table.processes(&waiting)),
        waiting_in,
        shape: Some(shape),
        since_step,
        until_step,
        since_ns: job.unix_ns(first.start_ns()),
        until_ns: job.unix_ns(table.row(0, steps.end - 1).end_ns()),
        step_ms: table.step_ms(steps.clone()),
        lost_ms: cost_ms * steps.len() as f64,
        growth_ms,
        began_unseen: episode.began_unseen || follows_a_gap > Some(2 * MIN_STEPS as u64),
        ..finding
    };
    Finding { headline: finding.slow_headline(), ..finding }
}

/// For ranks that spend more time on something than their peers, at no cost that can be seen.
pub fn hidden(case: &Case<'_>, cause: Cause, why: &str) -> String {
    let who = names(&case.table.processes(case.culprits));
    format!(
        "{who}: {} ms more per step go to {}, but {why}",
        ms(case.episode.excess_ms),
        cause.title()
    )
}

/// For a rank that runs longer than its peers throughout, by less than healthy CPUs can differ.
pub fn within_noise(table: &Table<'_>, rank: usize, excess_ms: f64) -> String {
    let who = names(&[table.ranks[rank]]);
    format!(
        "{who} runs {} ms a step longer than its peers: no finding, as healthy CPUs can differ so",
        ms(excess_ms)
    )
}

pub fn long_steps(table: &Table<'_>, long: &LongSteps) -> String {
    let LongSteps { column, rank, steps, period } = long;
    let rule = RULES.iter().find(|rule| Some(rule.metric) == column.map(Metric::Column));
    let what = rule.map_or("waiting", |rule| rule.cause.title());
    let place = on(table, rank.as_slice());
    let lost = || steps.iter().map(|it| it.1);
    match (period, &steps[..]) {
        (Some(period), _) => periodic(table, *period, median(lost()), what, rank.as_slice()),
        (_, [(step, lost_ms)]) => format!(
            "one long step is no finding: step {step} lost {} ms to {what}{place}",
            ms(*lost_ms)
        ),
        _ => format!(
            "{} long steps are no finding: from step {} on, each lost about {} ms to {what}{place}",
            steps.len(),
            steps[0].0,
            ms(mean(lost()))
        ),
    }
}

/// For work that takes `lost_ms` once in each `period`, on `ranks` if not on all.
pub fn periodic(
    table: &Table<'_>,
    period: u64,
    lost_ms: f64,
    what: &str,
    ranks: &[usize],
) -> String {
    format!(
        "periodic work, such as a checkpoint or an evaluation, is not judged: every {period} steps, {} ms of {what}{}",
        ms(lost_ms),
        on(table, ranks)
    )
}

fn on(table: &Table<'_>, ranks: &[usize]) -> String {
    if ranks.is_empty() { String::new() } else { format!(" on {}", names(&table.processes(ranks))) }
}
