//! Slowdowns: a column of the ledger that is too large on the rank that holds up the step.

mod case;
mod device;
mod kernels;
mod remarks;
mod rules;
mod spell;
mod step;
mod suspicion;
mod table;
mod waiting;

pub use self::device::find_in_imports;
use systrace_recording::{Column, Role, words::ms};

use self::{
    case::{Case, Explanation},
    rules::{RULES, Rule},
    spell::{MIN_STEPS, mean},
    step::{Step, Times},
    suspicion::{Against, Suspicion},
    table::Table,
};
use super::{
    Cause, Finding, Shape, Verdict,
    cohort::{Cohort, names, numbers},
    lines::Tally,
};

/// The least share of a step that is a finding. A job that is 1.1 times as slow loses 9%.
const BAR: f64 = 0.08;

pub fn find(cohort: &Cohort<'_>, verdict: &mut Verdict) {
    let mut findings = Vec::new();
    for table in Table::all(cohort, verdict.layout) {
        if table.steps.len() < MIN_STEPS {
            let (who, count) = (names(&table.ranks), table.steps.len());
            let sentence = format!(
                "{who}: {count} whole steps are too few to judge speed by, as it takes {MIN_STEPS}"
            );
            verdict.unseen.extend((!table.is_by_seconds).then_some(sentence));
            continue;
        }
        let is_measured = |rule: &&Rule| {
            let is_measured =
                |rank: &&_| rule.column == Column::Running || cohort.measures(rank, rule.column);
            (rule.without_steps || !table.is_by_seconds) && table.ranks.iter().any(is_measured)
        };
        let (first, remarks) = (findings.len(), verdict.unseen.len());
        for rule in RULES.iter().filter(is_measured) {
            verdict.checked.push(rule.cause);
            let found = apply(rule, cohort, &table, &mut verdict.unseen);
            let is_new =
                |it: &Finding| !findings[first..].iter().any(|known| has_counted(known, it));
            findings.extend(found.filter(is_new));
        }
        let is_timed = device::is_timed(&table.steps);
        verdict.checked.extend(is_timed.then_some(Cause::Device));
        let by_kernels = is_timed.then(|| device::slow_kernels(cohort, &table)).flatten();
        findings.extend(by_kernels.or_else(|| waiting::slow_device(cohort, &table)));
        let explained_ms = findings[first..].iter().map(|it| it.lost_ms_per_step).sum();
        findings.extend(waiting::longer_waits(cohort, &table, explained_ms));
        if findings.len() == first {
            // A rule that dismissed a suspicion has said why.
            let is_unsaid = verdict.unseen.len() == remarks;
            verdict.unseen.extend(is_unsaid.then(|| remarks::drift(&table)).flatten());
            verdict.unseen.extend(remarks::rare_stalls(&table));
        }
    }
    findings.sort_by(|one, other| other.lost_ms_per_step.total_cmp(&one.lost_ms_per_step));
    let all = findings.clone();
    findings.retain(|finding| !all.iter().any(|worse| overshadows(worse, finding)));
    verdict.checked.sort();
    verdict.checked.dedup();
    verdict.checked.retain(|&it| it != Cause::Unknown && findings.iter().all(|f| f.cause != it));
    verdict.findings.extend(findings);
}

/// A rank that mostly waits for a culprit is now and then the slower by chance.
fn overshadows(worse: &Finding, other: &Finding) -> bool {
    let ends_before = |one: &Finding, other: &Finding| {
        one.until_step.is_some_and(|it| Some(it) <= other.since_step)
    };
    matches!(other.cause, Cause::Compute | Cause::CpuContention)
        && worse.lost_ms_per_step > other.lost_ms_per_step
        && !ends_before(worse, other)
        && !ends_before(other, worse)
        && other.ranks.iter().any(|rank| worse.waiting_ranks.binary_search(rank).is_ok())
}

/// The rule for files counts the CPU time of the function that calls on them.
fn has_counted(known: &Finding, new: &Finding) -> bool {
    let function =
        |it: &Finding| it.stack.first().map(|frame| (frame.file.clone(), frame.function.clone()));
    (known.cause, new.cause) == (Cause::Io, Cause::Compute)
        && known.ranks == new.ranks
        && function(known) == function(new)
}

fn apply(
    rule: &Rule,
    cohort: &Cohort<'_>,
    table: &Table<'_>,
    unseen: &mut Vec<String>,
) -> Option<Finding> {
    let part = |times: &Times| times.get(rule.column);
    if table.hides_waits && rule.column == Column::Unexplained {
        return None;
    }
    let mut suspicions = table.against_peers(&part, rule.bar, rule.rhythm);
    suspicions.extend(table.against_past(&part, rule.bar, rule.rhythm));
    suspicions.extend(
        rule.outright.and_then(|it| table.suspect(&part, Against::Nothing, it, rule.rhythm)),
    );
    // Peers share the machine's moods, so they are the better measure unless they ail too.
    let first = suspicions.first()?.clone();
    let says_more = |other: &Suspicion| {
        let more_ms = other.spell.lost_ms - first.spell.lost_ms;
        let bar = rule.outright.filter(|_| other.against == Against::Nothing).unwrap_or(BAR);
        let is_of_more_ranks = other.culprits != first.culprits;
        more_ms
            >= (bar * other.spell.step_ms)
                .max(first.spell.lost_ms / if is_of_more_ranks { 1.0 } else { 4.0 })
    };
    if rule.column != Column::Running {
        suspicions.sort_by_key(|suspicion| !says_more(suspicion));
    }
    suspicions.iter().find_map(|suspicion| {
        let case = Case::new(cohort, table, suspicion);
        let mut explanation = (rule.explain)(&case)?;
        let lost_ms = explanation.lost_ms.unwrap_or(suspicion.spell.lost_ms);
        (lost_ms >= BAR * suspicion.spell.step_ms).then_some(())?;
        waiting::allow_for_slack(&case, &mut explanation)
            .and_then(|()| waiting::allow_for_running_ahead(&case, &mut explanation))
            .inspect_err(|why_not| {
                unseen.extend((!unseen.contains(why_not)).then(|| why_not.clone()))
            })
            .ok()?;
        Some(word(&case, explanation))
    })
}

fn word(case: &Case<'_>, explanation: Explanation) -> Finding {
    let Case { cohort, table, suspicion: Suspicion { spell, culprits, shape, .. }, .. } = case;
    let Explanation { cause, evidence, advice, stack, lost_ms, culprits: guilty } = explanation;
    let shape = if guilty.as_ref().is_some_and(|it| it.len() == 1) { Shape::Fixed } else { *shape };
    let culprits = guilty.as_ref().unwrap_or(culprits);
    let lost_ms = lost_ms.unwrap_or(spell.lost_ms);
    let unit = if table.is_by_seconds { "second" } else { "step" };
    let growth_ms = table.growth_ms(spell).filter(|&growth_ms| growth_ms >= lost_ms / 2.0);
    let covers = |&growth_ms: &f64| growth_ms >= lost_ms || ms(growth_ms) == ms(lost_ms);
    let amount = match growth_ms.filter(covers) {
        Some(growth_ms) => format!("{} of the {} ms lost per {unit}", ms(lost_ms), ms(growth_ms)),
        None => format!("{} ms lost per {unit}", ms(lost_ms)),
    };
    let how = match shape {
        Shape::Moving => ", on one rank after another",
        Shape::Everyone if !culprits.is_empty() => ", on all alike",
        _ => "",
    };
    let blamed: Vec<_> = culprits.iter().map(|&index| table.ranks[index]).collect();
    let mut finding = cohort.finding(cause, &blamed, &format!("{}{how}, {amount}", cause.title()));
    finding.point_at(stack.as_deref().unwrap_or_default());

    let (first, after) = (case.steps()[0].rows[0], table.steps.get(spell.steps.end));
    let (since_step, until_step) = (first.step(), after.and_then(|step| step.rows[0].step()));
    let clock = cohort.clock(first.start_ns);
    let when = match (since_step, until_step) {
        (Some(since), Some(until)) => format!("in steps {since}:{until} (from {clock})"),
        (Some(since), None) if spell.steps.start > 0 => format!("since step {since} ({clock})"),
        _ => format!("since {clock} or earlier"),
    };
    let was = growth_ms.map(|it| format!("{} -> ", ms(spell.step_ms - it))).unwrap_or_default();
    let length = format!(": mean step {was}{} ms", ms(spell.step_ms));

    let waits = |index: &usize| {
        let extra = |it: &Step<'_>| it.times(*index).waiting() - it.times(it.slowest).waiting();
        culprits.binary_search(index).is_err()
            && mean(case.steps().iter().map(extra)) >= lost_ms / 4.0
    };
    let waiting: Vec<_> = (0..table.ranks.len()).filter(waits).map(|it| table.ranks[it]).collect();
    let waiting_in = waiting.first().and_then(|rank| {
        let last = &case.steps()[case.steps().len().saturating_sub(MIN_STEPS)..];
        let clues =
            cohort.clues(rank, last[0].rows[0].start_ns..last[last.len() - 1].rows[0].end_ns());
        let spans = clues.iter().filter(|clue| clue.is(Role::Collective) && !clue.is_open());
        let by_name: Tally<_> =
            spans.map(|it| (&it.name, (it.times.end - it.times.start).max(1))).collect();
        by_name.top().map(ToString::to_string)
    });
    Finding {
        lost_ms_per_step: lost_ms,
        headline: format!("SLOW {when}{}", if table.is_by_seconds { "" } else { &length }),
        evidence,
        advice,
        waiting_ranks: numbers(&waiting),
        waiting_in,
        shape: Some(shape),
        since_step,
        until_step,
        since_ns: cohort.job.unix_ns(first.start_ns),
        share: lost_ms / spell.step_ms,
        ..finding
    }
}
