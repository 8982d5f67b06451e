//! Slowdowns: a column of the ledger that is too large on the rank that holds up the step.

mod candidate;
mod case;
mod coverage;
mod device;
mod episode;
mod kernels;
mod remarks;
mod rules;
mod step;
mod table;
mod waiting;

pub use self::device::find_in_imports;
use std::{collections::VecDeque, ops::Range};

use systrace_recording::{Column, Role, words::ms};

use self::{
    candidate::{Against, Candidate},
    case::{Case, Explanation},
    coverage::Gap,
    episode::{MIN_STEPS, Search, mean},
    rules::{RULES, Rule},
    step::{Step, Times},
    table::Table,
};
use super::{
    Cause, Finding, Shape, Verdict,
    job_view::{JobView, names, numbers},
    lines::Tally,
};

/// The least share of a step that is a finding. A job that is 1.1 times as slow loses 9%.
const MIN_SHARE: f64 = 0.08;

/// The most episodes that are reported for one cause.
const MAX_EPISODES: usize = 4;

pub fn find(job: &JobView<'_>, verdict: &mut Verdict) {
    let mut findings = Vec::new();
    for table in Table::all(job, verdict.layout) {
        if table.steps.len() < MIN_STEPS {
            let (who, count) = (names(&table.ranks), table.steps.len());
            let sentence = format!(
                "{who}: {count} whole steps are too few to judge speed by, as it takes {MIN_STEPS}"
            );
            verdict.unseen.extend((!table.is_by_seconds).then_some(sentence));
            continue;
        }
        verdict.has_steps |= !table.is_by_seconds;
        let is_measured = |rule: &&Rule| {
            let is_measured =
                |rank: &&_| rule.column == Column::Running || job.measures(rank, rule.column);
            (rule.without_steps || !table.is_by_seconds) && table.ranks.iter().any(is_measured)
        };
        let (first, remarks) = (findings.len(), verdict.unseen.len());
        for rule in RULES.iter().filter(is_measured) {
            let gap = Gap::of(job, &table, rule.column);
            let mut found = episodes(rule, job, &table, gap.as_ref(), &mut verdict.unseen);
            match gap {
                Some(gap) if found.is_empty() => verdict.unseen.push(gap.describe(rule.cause)),
                Some(_) => {}
                None => verdict.checked.push(rule.cause),
            }
            found.retain(|it| !findings[first..].iter().any(|known| has_counted(known, it)));
            findings.extend(found);
        }
        let is_timed = device::is_timed(&table.steps);
        verdict.checked.extend(is_timed.then_some(Cause::Device));
        let by_kernels = is_timed.then(|| device::slow_kernels(job, &table)).flatten();
        findings.extend(by_kernels.or_else(|| waiting::slow_device(job, &table)));
        let explained_ms = findings[first..].iter().map(|it| it.lost_ms_per_step).sum();
        findings.extend(waiting::longer_waits(job, &table, explained_ms));
        if findings.len() == first {
            // A rule that dismissed a candidate has said why.
            let has_no_remark = verdict.unseen.len() == remarks;
            verdict.unseen.extend(has_no_remark.then(|| remarks::drift(&table)).flatten());
            verdict.unseen.extend(remarks::rare_stalls(&table));
        }
    }
    if job.last_steps().next().is_none() && verdict.findings.is_empty() {
        verdict.unseen.push("no step was seen. If the job has steps and no PyTorch optimizer, give the daemon --py-step".into());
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

/// The findings of one rule: the worst episode, and then those before and after it.
fn episodes(
    rule: &Rule,
    job: &JobView<'_>,
    table: &Table<'_>,
    gap: Option<&Gap>,
    unseen: &mut Vec<String>,
) -> Vec<Finding> {
    let whole = Search::new(rule.min_share, rule.pattern);
    // A fault that lasted until its collector was turned off is judged as one that goes on.
    let mut fallback = gap.map(|gap| Search { measured: gap.first_step, ..whole.clone() });
    let (mut searches, mut findings) = (VecDeque::from([whole]), Vec::new());
    while let Some(search) =
        searches.pop_front().or_else(|| fallback.take()).filter(|_| findings.len() < MAX_EPISODES)
    {
        let Some((steps, finding)) = apply(rule, &search, job, table, gap, unseen) else {
            continue;
        };
        findings.push(finding);
        fallback = None;
        let rest =
            [search.within.start..steps.start, steps.end..search.within.end.min(table.steps.len())];
        searches.extend(
            rest.into_iter()
                .filter(|it| it.len() >= MIN_STEPS)
                .map(|within| Search { within, ..search.clone() }),
        );
    }
    findings
}

/// The worst finding that `search` admits, with its steps.
fn apply(
    rule: &Rule,
    search: &Search,
    job: &JobView<'_>,
    table: &Table<'_>,
    gap: Option<&Gap>,
    unseen: &mut Vec<String>,
) -> Option<(Range<usize>, Finding)> {
    let part = |times: &Times| times.get(rule.column);
    if table.hides_waits && rule.column == Column::Unexplained {
        return None;
    }
    let mut candidates = table.against_peers(&part, search);
    candidates.extend(table.against_past(&part, search));
    candidates.extend(rule.absolute_share.and_then(|min_share| {
        table.suspect(&part, Against::Nothing, &Search { min_share, ..search.clone() })
    }));
    // Peers share the machine's noise, so they are the better measure unless they are slow too.
    let first = candidates.first()?.clone();
    let says_more = |other: &Candidate| {
        let more_ms = other.episode.lost_ms - first.episode.lost_ms;
        let min_share =
            rule.absolute_share.filter(|_| other.against == Against::Nothing).unwrap_or(MIN_SHARE);
        let is_of_more_ranks = other.culprits != first.culprits;
        more_ms
            >= (min_share * other.episode.step_ms)
                .max(first.episode.lost_ms / if is_of_more_ranks { 1.0 } else { 4.0 })
    };
    if rule.column != Column::Running {
        candidates.sort_by_key(|candidate| !says_more(candidate));
    }
    candidates.iter().find_map(|candidate| {
        let case = Case::new(job, table, candidate);
        let mut explanation = (rule.explain)(&case)?;
        let lost_ms = explanation.lost_ms.unwrap_or(candidate.episode.lost_ms);
        (lost_ms >= MIN_SHARE * candidate.episode.step_ms).then_some(())?;
        waiting::allow_for_slack(&case, &mut explanation)
            .and_then(|()| waiting::allow_for_running_ahead(&case, &mut explanation))
            .inspect_err(|why_not| {
                unseen.extend((!unseen.contains(why_not)).then(|| why_not.clone()))
            })
            .ok()?;
        gap.iter().for_each(|gap| gap.qualify(&candidate.episode.steps, &mut explanation));
        Some((candidate.episode.steps.clone(), to_finding(&case, explanation)))
    })
}

fn to_finding(case: &Case<'_>, explanation: Explanation) -> Finding {
    let Case { job, table, candidate: Candidate { episode, culprits, shape, .. }, .. } = case;
    let Explanation { cause, evidence, advice, stack, lost_ms, culprits: confirmed, is_cut_off } =
        explanation;
    let shape =
        if confirmed.as_ref().is_some_and(|it| it.len() == 1) { Shape::Fixed } else { *shape };
    let culprits = confirmed.as_ref().unwrap_or(culprits);
    let lost_ms = lost_ms.unwrap_or(episode.lost_ms);
    let unit = if table.is_by_seconds { "second" } else { "step" };
    let growth_ms = table.growth_ms(episode).filter(|&growth_ms| growth_ms >= lost_ms / 2.0);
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
    let mut finding = job.finding(cause, &blamed, &format!("{}{how}, {amount}", cause.title()));
    finding.point_at(stack.as_deref().unwrap_or_default());

    let (first, after) =
        (case.steps()[0].rows[0], table.steps.get(episode.steps.end).filter(|_| !is_cut_off));
    let (since_step, until_step) = (first.step(), after.and_then(|step| step.rows[0].step()));
    let clock = job.clock(first.start_ns);
    let when = match (since_step, until_step) {
        (Some(since), Some(until)) => format!("in steps {since}:{until} (from {clock})"),
        (Some(since), None) if episode.steps.start > 0 => format!("since step {since} ({clock})"),
        _ => format!("since {clock} or earlier"),
    };
    let was = growth_ms.map(|it| format!("{} -> ", ms(episode.step_ms - it))).unwrap_or_default();
    let length = format!(": mean step {was}{} ms", ms(episode.step_ms));

    let waits = |index: &usize| {
        let extra = |it: &Step<'_>| it.times(*index).waiting() - it.times(it.slowest).waiting();
        culprits.binary_search(index).is_err()
            && mean(case.steps().iter().map(extra)) >= lost_ms / 4.0
    };
    let waiting: Vec<_> = (0..table.ranks.len()).filter(waits).map(|it| table.ranks[it]).collect();
    let waiting_in = waiting.first().and_then(|rank| {
        let last = &case.steps()[case.steps().len().saturating_sub(MIN_STEPS)..];
        let events =
            job.evidence(rank, last[0].rows[0].start_ns..last[last.len() - 1].rows[0].end_ns());
        let spans = events.iter().filter(|event| event.is(Role::Collective) && !event.is_open());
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
        since_ns: job.unix_ns(first.start_ns),
        share: lost_ms / episode.step_ms,
        ..finding
    }
}
