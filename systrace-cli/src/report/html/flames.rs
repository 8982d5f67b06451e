//! Flame graphs of a few ranks: the culprits, and one to compare them with.

use std::{convert::Infallible, ops::Range};

use anyhow::Result;
use maud::{Markup, html};
use systrace_analysis::diagnosis::{Cause, Verdict};
use systrace_recording::{Event, Frame, Job, Language, Recording, proto::Process, words::period};

use super::{RankReport, Report, Training};
use crate::{
    export::{Adder, flamegraph},
    feed::{Place, Sink as _},
};

const MAX_CULPRITS: usize = 3;
/// The end of a long recording, or of a finding that is over, stands for all of it.
const MAX_SHOWN_NS: u64 = 300_000_000_000;
/// A frame in a page may not have an address of its own, which is where inferno keeps its zoom.
const PROLOGUE: &str = "<!DOCTYPE html><script>history.replaceState = () => {}</script>\
    <style>body { margin: 0 } body > svg { display: block; width: 100%; height: auto }</style>";
const WIDTH: usize = 1100;

pub fn draw(report: &Report, recording: &mut Recording) -> Result<Markup> {
    let Some(training @ Training { verdict, .. }) = report.trainings.first() else {
        return Ok(html! {});
    };
    let ranks = report.ranks[training.ranks.clone()].iter();
    let (culprits, others): (Vec<_>, Vec<_>) = ranks.partition(|rank| training.blames(rank));
    let role =
        |rank: &RankReport| verdict.layout.zip(rank.rank).map(|(layout, it)| layout.role(it));
    let peer =
        others.into_iter().find(|rank| culprits.first().is_none_or(|it| role(it) == role(rank)));
    let has_workers = verdict.findings.iter().any(|finding| finding.cause == Cause::Data);
    let mut graphs = Vec::new();
    for rank in culprits.into_iter().take(MAX_CULPRITS).chain(peer) {
        let job = &*recording.jobs[rank.job].loaded();
        let times = times(job, report, verdict, rank);
        let seconds = period(times.end.saturating_sub(times.start) as f64 / 1e9);
        graphs.extend(
            graph(job, rank, has_workers, times, &mut recording.damage)?
                .map(|svg| (rank, seconds, svg)),
        );
    }
    Ok(html! {
        @if !graphs.is_empty() {
            section.flames {
                h2 { "Flame graphs" }
                p.about {
                    "Samples of the threads that run your code. That is orange, libraries are blue, and the "
                    "innermost native function is grey. Click to zoom. "
                    code { "systrace export --output job.svg" } " has every frame."
                }
                @for (rank, seconds, svg) in &graphs {
                    details open {
                        summary { span.culprit[training.blames(rank)] { (rank.who()) } ", over " (seconds) }
                        iframe sandbox="allow-scripts allow-modals" title={ "Flame graph of " (rank.who()) }
                            style={ "aspect-ratio:" (WIDTH) "/" (height(svg)) } srcdoc={ (PROLOGUE) (svg) } {}
                    }
                }
            }
        }
    })
}

/// Those of the first finding, within the report's scope.
fn times(job: &Job, report: &Report, verdict: &Verdict, rank: &RankReport) -> Range<u64> {
    // A death has no length.
    let finding = verdict.findings.first().filter(|finding| finding.cause != Cause::RankExit);
    let until = finding.and_then(|finding| finding.until_step).unwrap_or(u64::MAX);
    let rows = rank.rows(job, &report.scope).filter(|row| row.step < Some(until));
    let mut times = super::extent(rows).unwrap_or(job.origin.boottime_ns..job.end_ns);
    if let Some(finding) = finding {
        times.start = job.own_times(finding.since_ns..u64::MAX).start;
        times.end = if finding.cause == Cause::Hang { job.end_ns } else { times.end };
    }
    times.start.max(times.end.saturating_sub(MAX_SHOWN_NS))..times.end
}

fn graph(
    job: &Job,
    rank: &RankReport,
    has_workers: bool,
    times: Range<u64>,
    damage: &mut Vec<String>,
) -> Result<Option<String>> {
    let mut adder = Adder::default();
    // Idle threads would take most of the width.
    let is_shown = |process: &Process, event: &Event| {
        let mut frames = event.stack.iter().flat_map(|stack| stack.iter());
        (process.id == rank.process || has_workers)
            && (event.tid == process.pid || frames.any(Frame::is_users))
    };
    for stream in job.streams.iter().filter(|stream| stream.lead() == Some(rank.process)) {
        let Ok(()) = stream.read_during::<Infallible>(job, times.clone(), damage, |events, _| {
            for mut event in events.into_iter().filter(|event| times.contains(&event.start_ns)) {
                let (Some(process), Some(stack)) =
                    (job.processes.get(&event.process), &event.stack)
                else {
                    continue;
                };
                let of = |lang| stack.iter().filter(move |frame| frame.lang == lang);
                let inner = stack.iter().take_while(|frame| frame.lang != Language::Python);
                let native =
                    inner.filter(|it| it.lang == Language::Native).find(|it| it.function.is_some());
                if is_shown(process, &event) {
                    event.stack =
                        Some(native.into_iter().chain(of(Language::Python)).cloned().collect());
                    let _ = adder.event(Place { job, process, step: None }, &event);
                }
            }
            Ok(())
        });
    }
    let profile = adder.finish();
    if profile.samples.is_empty() {
        return Ok(None);
    }
    let mut svg = Vec::new();
    flamegraph::write_for_page(&profile, WIDTH, &mut svg)?;
    let svg = String::from_utf8_lossy(&svg);
    Ok(svg.find("<svg").map(|start| svg[start..].into()))
}

fn height(svg: &str) -> u32 {
    let height =
        svg.split_once(" height=\"").and_then(|(_, rest)| rest.split('"').next()?.parse().ok());
    height.unwrap_or(600) + 8
}
