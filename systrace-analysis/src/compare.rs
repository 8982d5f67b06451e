//! Whether one run of a job is slower than another, and where.
//!
//! Two runs can differ in everything by a few percent, as their machines' speeds do. That leaves
//! each line's share of the samples as it is, so shares show a far smaller change than times do.

#![expect(missing_docs, reason = "a field has a comment where its name does not say it all")]

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{Column, Frame, Stack, ledger::COLUMNS, words};

use crate::{
    lines::{Tally, own_line},
    profile::{Moment, Profile, Stage, stack_of},
    report::Job,
    statistics::{mean, median, spread, standard_errors},
};

pub const MIN_STEPS: usize = 20;
/// A run's noise is how much the means of this many parts of it differ.
const BLOCKS: usize = 10;
/// How much the speeds of two like runs differ besides, as a standard deviation.
const CPU_DRIFT: f64 = 0.04;
const DEVICE_DRIFT: f64 = 0.005;
/// A change in the step must reach this many standard deviations.
const STEP_SIGNIFICANCE: f64 = 2.5;
/// A line must change by this many standard errors, by this factor, and by this share of a step.
const LINE_SIGNIFICANCE: f64 = 4.0;
const LINE_RATIO: f64 = 1.4;
const LINE_SHARE: f64 = 0.01;
const LINES: usize = 5;

#[derive(Clone, Copy, Debug, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Slower,
    Faster,
    Same,
}

/// Milliseconds per step.
#[derive(Clone, Copy, Debug, JsonSchema, Serialize)]
pub struct Change {
    pub before: f64,
    pub after: f64,
}

#[derive(JsonSchema, Serialize)]
pub struct LineChange {
    /// With the machines' speeds made equal.
    pub change_ms: f64,
    pub stack: Stack,
}

/// What `systrace compare --json` prints.
#[derive(JsonSchema, Serialize)]
pub struct Comparison {
    pub outcome: Outcome,
    /// How much longer a step has become, as a fraction.
    pub change: f64,
    /// The least change of all code alike that would have counted, as a fraction.
    pub noise: f64,
    /// The step's time is within the noise, and `change` is that of the lines.
    pub by_lines: bool,
    pub step_ms: Change,
    pub stages_ms: BTreeMap<Stage, Change>,
    pub ledger_ms: BTreeMap<Column, Change>,
    /// Those whose share has changed beyond chance, the largest change first.
    pub lines: Vec<LineChange>,
    /// What could make the comparison wrong.
    pub unseen: Vec<String>,
}

/// A piece of code, whatever line it has moved to: the user's file and function, and what it calls.
type Code<'a> = (&'a str, &'a Option<Arc<str>>, Option<&'a str>);

impl Comparison {
    /// Both jobs must have profiles.
    pub fn of(before: &Job, after: &Job) -> Self {
        let runs = [&*before.profiles, &*after.profiles];
        let change = |figure: &dyn Fn(&Profile) -> f64| {
            let [before, after] = runs.map(|run| mean(run.iter().map(figure)));
            Change { before, after }
        };
        let [(before_ms, one), (after_ms, other)] = runs.map(pace);
        // A step follows the host's speed as far as the device has to wait for the host.
        let on_host = runs.iter().flat_map(|run| *run).map(|it| match it.runs_ahead() {
            true => it.per_step(it.idle_times().ns()) / it.step_ms(),
            false => 1.0,
        });
        let drift = DEVICE_DRIFT.max(CPU_DRIFT * mean(on_host));
        let noise = STEP_SIGNIFICANCE * one.hypot(other).hypot(drift);
        let lines = lines(runs, before_ms);
        let (measured, of_lines) = (
            after_ms / before_ms - 1.0,
            lines.iter().map(|it| it.change_ms).sum::<f64>() / before_ms,
        );
        // Work that has only moved to another line adds up to nothing.
        let by_lines = measured.abs() < noise
            && of_lines.abs() >= LINE_SHARE
            && (measured - of_lines).abs() < noise;
        let overall = if by_lines { of_lines } else { measured };
        let [ranks_before, ranks_after] =
            [before, after].map(|it| it.verdict.world_size.unwrap_or(1));
        let is_sampled = runs.iter().all(|run| run.iter().any(|it| !it.moments.is_empty()));
        let [paused_before, paused_after] = [before, after].map(paused_ms);
        let unseen = [
            ((paused_after - paused_before).abs() > noise * before_ms).then(|| {
                let [before, after] = [paused_before, paused_after].map(words::ms);
                format!("evaluation, checkpoints and compiling are not judged, but went from {before} to {after} ms per step")
            }),
            (ranks_before != ranks_after).then(|| format!("the runs have {ranks_before} and {ranks_after} ranks, so a step may not be the same work")),
            (!is_sampled).then(|| "a run has no samples, so lines are not compared".into()),
        ];
        Self {
            outcome: match overall {
                _ if !by_lines && measured.abs() < noise => Outcome::Same,
                0.0.. => Outcome::Slower,
                _ => Outcome::Faster,
            },
            change: overall,
            noise,
            by_lines,
            step_ms: Change { before: before_ms, after: after_ms },
            stages_ms: Stage::ALL.map(|stage| (stage, change(&|it| it.stages_ms()[&stage]))).into(),
            ledger_ms: COLUMNS.map(|column| (column, change(&|it| it.column_ms(column)))).into(),
            lines: lines.into_iter().take(LINES).collect(),
            unseen: unseen.into_iter().flatten().collect(),
        }
    }
}

/// The milliseconds per step that a job's pauses take.
fn paused_ms(job: &Job) -> f64 {
    let start_ns = job.steps().next().map_or(0, |(_, times)| times.start);
    let pauses = job.pauses().filter(|(_, times)| times.start >= start_ns);
    pauses.map(|(_, times)| (times.end - times.start) as f64 / 1e6).sum::<f64>()
        / job.steps().count() as f64
}

/// The usual milliseconds of a step, and their relative standard error. A stall or a slow start
/// moves one block alone, while what recurs moves all.
fn pace(run: &[Profile]) -> (f64, f64) {
    let steps = run.iter().map(|it| &*it.steps).max_by_key(|it| it.len()).unwrap_or_default();
    let blocks = steps.chunks(steps.len().div_ceil(BLOCKS).max(1));
    let means = blocks
        .map(|it| mean(it.iter().map(|row| (row.end_ns - row.start_ns) as f64 / 1e6)))
        .collect_vec();
    let usual_ms = median(means.iter().copied()).max(f64::MIN_POSITIVE);
    // Neighbouring blocks drift together, so they count as fewer.
    (usual_ms, spread(&means) / usual_ms / 2.0)
}

/// The lines whose share of the job's own work has changed.
fn lines<'a>(runs: [&'a [Profile]; 2], step_ms: f64) -> Vec<LineChange> {
    let is_work = |it: &&Moment| !it.is_waiting() && !it.is_hidden;
    let work = runs.map(|run| run.iter().flat_map(|it| &it.moments).filter(is_work).collect_vec());
    let by_code = work
        .each_ref()
        .map(|all| all.iter().filter_map(|it| Some((code(it)?, *it))).into_group_map());
    let counts = |code: &Code<'a>| {
        by_code.each_ref().map(|run| run.get(code).map_or(0.0, |it| it.len() as f64))
    };
    let totals = work.each_ref().map(|all| all.len() as f64);
    // A millisecond in each step of each rank makes so many samples.
    let samples_per_ms = [0, 1].map(|run| {
        totals[run] / mean(runs[run].iter().map(|it| it.ms_of(it.moments.iter().filter(is_work))))
    });
    let ms = |code: &Code<'a>, run: usize| counts(code)[run] / samples_per_ms[run];
    let codes = by_code.iter().flat_map(|run| run.keys()).unique().sorted();
    // One that has grown lowers the shares of all others, so it is taken out before those are tested.
    // What is left is the yardstick of each machine's speed.
    let (mut changed, mut rest) = (Vec::new(), totals);
    let distance = |code| (ms(code, 1) - ms(code, 0)).abs();
    for code in codes.sorted_by(|one, other| distance(other).total_cmp(&distance(one))) {
        let [before, after] = [0, 1]
            .map(|run| (by_code[run].get(code).map_or(0.0, |it| steady_count(it)), rest[run]));
        let [one, other] = [before, after].map(|(count, all)| count / (all - count));
        if standard_errors(before, after) >= LINE_SIGNIFICANCE
            && one.max(other) >= LINE_RATIO * one.min(other)
        {
            rest = [0, 1].map(|run| rest[run] - counts(code)[run]);
            changed.push(code);
        }
    }
    let line = |code: &&Code<'a>| {
        let [before, after] = counts(code);
        let change_ms = (after * rest[0] / rest[1] - before) / samples_per_ms[0];
        let (more, less) = if change_ms > 0.0 { (1, 0) } else { (0, 1) };
        let stack =
            grown_stack(by_code[more].get(*code)?, by_code[less].get(*code).map_or(&[], |it| it))?;
        (change_ms.is_finite() && change_ms.abs() >= LINE_SHARE * step_ms)
            .then(|| LineChange { change_ms, stack: words::from_own_line(&stack).into() })
    };
    let lines = changed.iter().filter_map(line);
    lines.sorted_by(|one, other| other.change_ms.abs().total_cmp(&one.change_ms.abs())).collect()
}

/// The number of `moments`, if no block of the run had more than the third fullest. One stall gives
/// many samples, but they are all in one or two blocks.
fn steady_count(moments: &[&Moment]) -> f64 {
    let mut counts = [0; BLOCKS];
    moments.iter().for_each(|it| counts[(it.progress * BLOCKS as f32) as usize % BLOCKS] += 1);
    counts.sort_unstable();
    counts.iter().map(|count| f64::from(counts[BLOCKS - 3].min(*count))).sum()
}

fn code(moment: &Moment) -> Option<Code<'_>> {
    let stack = moment.stack.as_deref()?;
    let own = words::from_own_line(stack);
    let callee = stack[..stack.len() - own.len()].last().and_then(|it| it.function.as_deref());
    let Frame { file, function, .. } = own.first()?;
    let callee = callee.or(moment.is_blocked.then_some("a wait"));
    Some((words::file_name(file.as_deref()?), function, callee))
}

/// The stack of the line that has most in `more` beyond what it has in `less`.
fn grown_stack(more: &[&Moment], less: &[&Moment]) -> Option<Stack> {
    let number = |it: &Moment| own_line(it.stack.as_deref()?)?.line;
    let before = less.iter().map(|it| number(it)).counts();
    let growth = more.iter().map(|it| number(it)).counts().into_iter().sorted();
    let growth = growth.map(|(line, count)| {
        (line, count.saturating_sub(before.get(&line).copied().unwrap_or(0)) as u64)
    });
    let line = growth.collect::<Tally<_>>().top();
    stack_of(more.iter().copied().filter(|it| line.is_none_or(|line| number(it) == line)))
}
