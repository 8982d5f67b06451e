//! Step time over the whole run, with its episodes and pauses, and why the slowest steps were slow.

use std::ops::Range;

use anyhow::Result;
use itertools::Itertools as _;
use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;
use systrace_analysis::report::{Job, Report, StepReport};
use systrace_recording::{Activity, Printable, Recording, words::ms};

use super::time;
use crate::json_name;

const SIZE: (u32, u32) = (1100, 240);
const AXIS_WIDTH: u32 = 64;
/// Beyond this, a point stands for several steps.
const MAX_POINTS: usize = 1000;
/// The scale reaches this many times the step that nine in ten are below, or the longest.
const HEADROOM: f64 = 3.0;
const SLOWEST: usize = 5;
/// A step is listed as slow if it takes this many times the median.
const SLOW: f64 = 1.5;
const MEAN: RGBColor = RGBColor(0x4a, 0x78, 0xb5);
const LONGEST: RGBColor = RGBColor(0xc3, 0xd3, 0xe6);
const EPISODE: RGBColor = RGBColor(0xfc, 0xdf, 0xbb);
/// The same colours as in `page.css`.
const MARKS: [(Activity, RGBColor); 4] = [
    (Activity::Checkpoint, RGBColor(0x16, 0x86, 0x8f)),
    (Activity::Evaluation, RGBColor(0x8a, 0x55, 0xb8)),
    (Activity::Generation, RGBColor(0xbf, 0x4a, 0x93)),
    (Activity::Compile, RGBColor(0xcc, 0x7a, 0x14)),
];

pub fn draw(report: &Report, recording: &Recording, job: &Job) -> Result<Markup> {
    let steps = job.steps().collect_vec();
    let (Some((first, _)), Some((last, _))) = (steps.first(), steps.last()) else {
        return Ok(html! {});
    };
    let numbers = *first..last.max(first).saturating_add(1);
    let by_length = steps.iter().map(|(number, times)| (length_ms(times), *number));
    let by_length = by_length.sorted_by(|one, other| one.0.total_cmp(&other.0)).collect_vec();
    let quantile = |tenths: usize| by_length[(by_length.len() - 1) * tenths / 10].0;
    let top_ms = 1.1 * quantile(10).min(HEADROOM * quantile(9)).max(f64::EPSILON);
    let svg = chart(job, &steps, &numbers, top_ms)?;
    let slowest = by_length.iter().rev().take(SLOWEST).filter(|(ms, _)| *ms >= SLOW * quantile(5));
    let slowest =
        slowest.filter_map(|(_, number)| StepReport::of(recording, job, &report.ranks, *number));
    Ok(html! {
        section.steps {
            h2 { "Step time" }
            p.about {
                "Milliseconds by step"
                @if quantile(10) > top_ms { ", cut off above. The longest took " (ms(quantile(10))) }
                ". Click a step for its ranks. "
                @if steps.len() > MAX_POINTS { span.key { i.running {} "mean" } span.key { i.device_wait {} "longest" } }
                span.key { i.s2 {} "slowdown" }
                @for (activity, _) in MARKS { span.key { i class=(json_name(activity)) {} (json_name(activity)) } }
            }
            div.chart data-first=(numbers.start) data-end=(numbers.end) data-axis=(f64::from(AXIS_WIDTH) / f64::from(SIZE.0)) {
                (PreEscaped(svg))
            }
            @for step in slowest {
                details.slow {
                    summary { (step.headline) }
                    p { (Printable(&step.summary)) }
                    (time::lines(&step.breakdown.top_lines))
                }
            }
        }
    })
}

fn length_ms(times: &Range<u64>) -> f64 {
    (times.end - times.start) as f64 / 1e6
}

/// It holds no text from the job.
fn chart(
    job: &Job,
    steps: &[(u64, Range<u64>)],
    numbers: &Range<u64>,
    top_ms: f64,
) -> Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .margin_top(8)
        .x_label_area_size(22)
        .y_label_area_size(AXIS_WIDTH)
        .build_cartesian_2d(numbers.start as f64..numbers.end as f64, 0.0..top_ms)?;
    let slowdowns = job.verdict.findings.iter().filter(|it| it.lost_ms_per_step > 0.0);
    chart.draw_series(slowdowns.filter_map(|it| {
        let [start, end] =
            [it.since_step?, it.until_step.unwrap_or(numbers.end)].map(|it| it as f64);
        Some(Rectangle::new([(start, 0.0), (end, top_ms)], EPISODE.filled()))
    }))?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.08))
        .y_labels(5)
        .x_label_formatter(&|step| format!("{step:.0}"))
        .label_style(("sans-serif", 15))
        .draw()?;

    let width = steps.len().div_ceil(MAX_POINTS);
    let points = |height: fn(&[f64]) -> f64| {
        steps.chunks(width).map(move |some| {
            let lengths = some.iter().map(|(_, times)| length_ms(times)).collect_vec();
            (some[0].0 as f64 + width as f64 / 2.0, height(&lengths).min(top_ms))
        })
    };
    chart.draw_series(LineSeries::new(
        points(|all| all.iter().copied().fold(0.0, f64::max)),
        LONGEST,
    ))?;
    chart.draw_series(LineSeries::new(
        points(|all| all.iter().sum::<f64>() / all.len() as f64),
        MEAN,
    ))?;

    let marks = job.pauses().filter_map(|(activity, times)| {
        let row = MARKS.iter().position(|(it, _)| *it == activity)?;
        let index = steps.partition_point(|(_, step)| step.end <= times.start);
        steps
            .get(index)
            .filter(|(_, step)| step.start < times.end)
            .map(|_| (row, index / width * width))
    });
    chart.draw_series(marks.unique().map(|(row, index)| {
        let place =
            (steps[index].0 as f64 + width as f64 / 2.0, top_ms * (1.0 - 0.03 * row as f64));
        Circle::new(place, 3, MARKS[row].1.filled())
    }))?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
