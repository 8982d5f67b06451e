//! `systrace compare`: whether a change has made a job slower.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use systrace_analysis::{
    Scope,
    compare::{Change, Comparison, MIN_STEPS, Outcome},
    report::{Job, Report},
};
use systrace_recording::{Printable, words::ms};

use crate::{
    export::flamegraph,
    json_name,
    output::write_whole,
    sources::{HELD_BYTES, Sources},
    store::Access,
};

/// A part that has changed by less than this share of a step is not printed.
const NOTABLE_SHARE: f64 = 0.01;

#[derive(clap::Args)]
pub struct Options {
    /// The recording of the run without the change: a folder or s3://BUCKET/PREFIX
    before: PathBuf,
    /// The recording of the run with it
    after: PathBuf,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Exit with status 1 if AFTER is slower beyond noise
    #[arg(long)]
    pub check: bool,
    /// Also write a flame graph of AFTER as SVG, in which red has grown and blue has shrunk
    #[arg(long, value_name = "FILE")]
    flamegraph: Option<PathBuf>,
    #[command(flatten)]
    access: Access,
}

pub fn run(options: &Options) -> Result<Comparison> {
    let (before, mut gaps) = job_in(&options.before, options)?;
    let (after, more_gaps) = job_in(&options.after, options)?;
    if let Some(path) = &options.flamegraph {
        let runs = [&*before.profiles, &*after.profiles];
        ensure!(
            runs.iter().all(|run| run.iter().any(|it| !it.moments.is_empty())),
            "a flame graph needs samples of both runs. Record with the `stacks` collector on"
        );
        write_whole(path, "--flamegraph", |file| Ok(flamegraph::write_difference(runs, file)?))?;
    }
    let mut comparison = Comparison::of(&before, &after);
    gaps.extend(more_gaps);
    comparison.unseen.extend(gaps);
    Ok(comparison)
}

/// The launch that has most steps, and what is wrong with its recording.
fn job_in(folder: &Path, options: &Options) -> Result<(Job, Vec<String>)> {
    let (recording, stores) = Sources::one(folder, &options.access).open(HELD_BYTES)?;
    let jobs = Report::of(&recording, Scope::default()).jobs;
    stores.check()?;
    let steps = |job: &Job| job.profiles.iter().map(|it| it.steps.len()).max().unwrap_or(0);
    let mut gaps = recording.damage.sentences();
    let count = jobs.iter().filter(|it| steps(it) > 0).count();
    let job =
        jobs.into_iter().filter(|it| steps(it) >= MIN_STEPS).max_by_key(|it| it.steps().count());
    let job = job.with_context(|| {
        format!(
            "{} has no run of {MIN_STEPS} whole steps to compare. Record for longer",
            folder.display()
        )
    })?;
    gaps.extend((count > 1).then(|| {
        format!("{} has {count} runs, and the one with most steps is compared", folder.display())
    }));
    Ok((job, gaps))
}

pub fn write(out: &mut fmt::Formatter<'_>, comparison: &Comparison) -> fmt::Result {
    let Comparison { outcome, change, noise, step_ms: Change { before, after }, .. } = comparison;
    let (percent, noise) = (100.0 * change.abs(), 100.0 * noise);
    match outcome {
        Outcome::Slower => write!(out, "SLOWER by {percent:.1}%"),
        Outcome::Faster => write!(out, "FASTER by {percent:.1}%"),
        Outcome::Same => write!(out, "NO CHANGE beyond noise"),
    }?;
    let how = if comparison.by_lines { ", by its lines' shares" } else { "" };
    writeln!(out, "{how}: step {before:.1} -> {after:.1} ms, where noise is {noise:.1}%")?;

    let mut section = |label: &str, lines: Vec<String>| {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        labels
            .zip(lines)
            .try_for_each(|(label, line)| writeln!(out, "{label:9}{}", Printable(&line)))
    };
    let part = |(name, it): (&str, &Change)| {
        let is_notable = (it.after - it.before).abs() >= NOTABLE_SHARE * before;
        is_notable.then(|| {
            format!(
                "{:>+6.1} ms  {name}, {} -> {}",
                it.after - it.before,
                ms(it.before),
                ms(it.after)
            )
        })
    };
    let lines = comparison
        .lines
        .iter()
        .map(|it| format!("{:>+6.1} ms  {}", it.change_ms, it.stack[0].brief()));
    section("LINES", lines.collect())?;
    section(
        "STAGES",
        comparison.stages_ms.iter().map(|(it, ms)| (json_name(it), ms)).filter_map(part).collect(),
    )?;
    section(
        "LEDGER",
        comparison.ledger_ms.iter().map(|(it, ms)| (json_name(it), ms)).filter_map(part).collect(),
    )?;
    section("UNSEEN", comparison.unseen.clone())
}
