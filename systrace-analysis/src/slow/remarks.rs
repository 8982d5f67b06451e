//! What is no finding, but must not look overlooked.

use systrace_recording::{Column, words::ms};

use super::{
    MIN_SHARE,
    episode::{Pattern, Search, median},
    step::{Step, Times},
    table::Table,
};
use crate::job_view::names;

/// Ranks that compute longer than others in most steps, though too little for the rule on compute.
pub fn drift(table: &Table<'_>) -> Option<String> {
    let running = |times: &Times| times.get(Column::Running);
    let candidates = table.against_peers(&running, &Search::new(MIN_SHARE, Pattern::Steady));
    let lasting = candidates.iter().find(|it| 2 * it.episode.steps.len() >= table.steps.len())?;
    let who = match lasting.culprits[..] {
        [rank] => names(&[table.ranks[rank]]),
        _ => "one rank after another".into(),
    };
    let extra_ms = |step: &Step<'_>| {
        running(&step.times(step.slowest)) - running(&step.times(step.fast_beside(step.slowest)))
    };
    let usual_ms = median(table.steps[lasting.episode.steps.clone()].iter().map(extra_ms))?;
    (usual_ms >= MIN_SHARE * usual_length(table)?).then(|| {
        format!(
            "{who} runs {} ms a step longer than a fast rank: no finding, as healthy CPUs can differ so",
            ms(usual_ms)
        )
    })
}

pub fn rare_stalls(table: &Table<'_>) -> Option<String> {
    let usual = usual_length(table)?;
    let count = table.steps.iter().filter(|step| step.length() > 3.0 * usual).count();
    let worst = table.steps.iter().max_by(|one, other| one.length().total_cmp(&other.length()))?;
    (count > 0).then_some(())?;
    Some(format!(
        "steps of over 3 times the usual length are too rare to be a finding: {count} of {}, and \
         step {} took {} ms",
        table.steps.len(),
        worst.rows[0].step()?,
        ms(worst.length())
    ))
}

fn usual_length(table: &Table<'_>) -> Option<f64> {
    median(table.steps.iter().map(Step::length))
}
