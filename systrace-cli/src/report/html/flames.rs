//! Flame graphs of a few ranks: the culprits, and one to compare them with.

use std::ops::Range;

use anyhow::Result;
use maud::{Markup, html};
use systrace_analysis::{
    Cause, Verdict,
    sink::{Place, Sink as _},
};
use systrace_recording::{
    Event, Frame, Language, NodeRecording, Recording, proto::Process, words::period,
};

use super::{Job, RankReport, Report};
use crate::export::{TimeProfiler, flamegraph};

const MAX_CULPRITS: usize = 3;
/// The end of a long recording, or of a finding that is over, stands for all of it.
const MAX_SHOWN_NS: u64 = 300_000_000_000;
/// A frame in a page may not have an address of its own, which is where inferno keeps its zoom.
const PROLOGUE: &str = "<!DOCTYPE html><script>history.replaceState = () => {}</script>\
    <style>body { margin: 0 } body > svg { display: block; width: 100%; height: auto }</style>";
const WIDTH: usize = 1100;

pub fn draw(report: &Report, recording: &Recording) -> Result<Markup> {
    let Some(job @ Job { verdict, .. }) = report.jobs.first() else {
        return Ok(html! {});
    };
    let ranks = report.ranks[job.ranks.clone()].iter();
    let (culprits, others): (Vec<_>, Vec<_>) = ranks.partition(|rank| job.blames(rank));
    let role =
        |rank: &RankReport| verdict.layout.zip(rank.rank).map(|(layout, it)| layout.role(it));
    let peer =
        others.into_iter().find(|rank| culprits.first().is_none_or(|it| role(it) == role(rank)));
    let has_workers = verdict.findings.iter().any(|finding| finding.cause == Cause::Data);
    let mut graphs = Vec::new();
    for rank in culprits.into_iter().take(MAX_CULPRITS).chain(peer) {
        let node = &*recording.nodes[rank.node].loaded();
        let times = times(node, report, verdict, rank);
        let seconds = period(times.end.saturating_sub(times.start) as f64 / 1e9);
        graphs.extend(graph(node, rank, has_workers, times)?.map(|svg| (rank, seconds, svg)));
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
                        summary { span.culprit[job.blames(rank)] { (rank.who()) } ", over " (seconds) }
                        iframe sandbox="allow-scripts allow-modals" title={ "Flame graph of " (rank.who()) }
                            style={ "aspect-ratio:" (WIDTH) "/" (height(svg)) } srcdoc={ (PROLOGUE) (svg) } {}
                    }
                }
            }
        }
    })
}

/// The times of the first finding, within the report's scope.
fn times(
    node: &NodeRecording,
    report: &Report,
    verdict: &Verdict,
    rank: &RankReport,
) -> Range<u64> {
    // A death has no length.
    let finding = verdict.findings.first().filter(|finding| finding.cause != Cause::RankExit);
    let until = finding.and_then(|finding| finding.until_step).unwrap_or(u64::MAX);
    let rows = rank.rows(node, &report.scope).filter(|row| row.step < Some(until));
    let mut times = super::extent(rows).unwrap_or(node.origin.boottime_ns..node.end_ns);
    if let Some(finding) = finding {
        times.start = node.own_times(finding.since_ns..u64::MAX).start;
        times.end = if finding.cause == Cause::Hang { node.end_ns } else { times.end };
    }
    times.start.max(times.end.saturating_sub(MAX_SHOWN_NS))..times.end
}

fn graph(
    node: &NodeRecording,
    rank: &RankReport,
    has_workers: bool,
    times: Range<u64>,
) -> Result<Option<String>> {
    let (mut profiler, was_brief) = (TimeProfiler::default(), node.was_brief());
    // Idle threads would take most of the width.
    let is_shown = |process: &Process, event: &Event| {
        let mut frames = event.stack.iter().flat_map(|stack| stack.iter());
        (process.id == rank.process || has_workers)
            && (event.tid == process.pid || frames.any(Frame::is_users))
    };
    for stream in node.streams.iter().filter(|stream| stream.lead() == Some(rank.process)) {
        stream.each_event(times.clone(), |mut event| {
            let Some(process) = node.processes.get(&event.process) else { return };
            let Some(stack) = &event.stack else { return };
            let python = stack.iter().filter(|frame| frame.lang == Language::Python);
            let inner = stack.iter().take_while(|frame| frame.lang != Language::Python);
            let native =
                inner.filter(|it| it.lang == Language::Native).find(|it| it.function.is_some());
            // Where few running samples have a native function, it would seem to take little time.
            let is_blocked = event.as_sample().is_some_and(|it| it.is_blocked);
            let native = native.filter(|_| is_blocked || !was_brief || python.clone().count() == 0);
            if times.contains(&event.start_ns) && is_shown(process, &event) {
                event.stack = Some(native.into_iter().chain(python).cloned().collect());
                let _ = profiler.event(Place { node, process, step: None }, &event);
            }
        });
    }
    let profile = profiler.finish();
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
