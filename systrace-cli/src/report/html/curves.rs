//! Memory over time: a chart for each pool, and in it a curve for each rank.

use std::{collections::BTreeMap, fmt::Write as _, ops::Range};

use bytesize::ByteSize;
use maud::{Markup, html};
use systrace_analysis::Scope;
use systrace_recording::{History, Printable, proto::Level, words::period};

use super::RankReport;

/// The curves that grew most are shown, each in a colour of its own.
const MAX_CURVES: usize = 8;
/// A worker gets a curve only if it grew by more than this.
const NOTABLE_GROWTH: u64 = 4 << 20;
const MAX_POINTS: usize = 400;
const SIZE: (f64, f64) = (1000.0, 160.0);
/// The scale spans at least this share of the largest value, so that noise stays flat.
const LEAST_RANGE: f64 = 0.1;

type Curve<'a> = (String, &'a [Level]);

pub fn draw(node: &History, scope: &Scope, ranks: &[&RankReport]) -> Markup {
    let rows = ranks.iter().flat_map(|rank| rank.rows(node, scope));
    let Some(Range { start, end }) = super::extent(rows) else { return html! {} };
    let mut pools: BTreeMap<&str, Vec<Curve<'_>>> = BTreeMap::new();
    for rank in ranks {
        let family = node.processes.values().filter(|process| process.lead == rank.process);
        for (process, levels) in
            family.flat_map(|it| node.levels_of(it.id).map(move |all| (it, all)))
        {
            let standing = levels.partition_point(|level| level.time_ns <= start).saturating_sub(1);
            let levels =
                &levels[standing..levels.partition_point(|it| it.time_ns <= end).max(standing)];
            let is_rank = process.id == rank.process;
            if growth(levels) > NOTABLE_GROWTH || is_rank && !levels.is_empty() {
                let worker =
                    if is_rank { String::new() } else { format!(", worker {}", process.pid) };
                pools.entry(&levels[0].pool).or_default().push((rank.who() + &worker, levels));
            }
        }
    }
    html! {
        @if !pools.is_empty() {
            section.memory {
                h2 { "Memory" }
                @for (pool, curves) in pools { (chart(pool, curves, start..end)) }
            }
        }
    }
}

fn growth(levels: &[Level]) -> u64 {
    let ends = levels.first().zip(levels.last());
    ends.map_or(0, |(first, last)| last.bytes.saturating_sub(first.bytes))
}

fn chart(pool: &str, mut curves: Vec<Curve<'_>>, times: Range<u64>) -> Markup {
    if curves.len() > MAX_CURVES {
        curves.sort_by_key(|(_, levels)| std::cmp::Reverse(growth(levels)));
        curves.truncate(MAX_CURVES);
    }
    let bytes = || curves.iter().flat_map(|(_, levels)| *levels).map(|level| level.bytes);
    let high = bytes().max().unwrap_or(0);
    let low = bytes().min().unwrap_or(0).min((high as f64 * (1.0 - LEAST_RANGE)) as u64);
    let span_ns = (times.end - times.start).max(1) as f64;
    let path = |levels: &[Level]| {
        let x = |level: &Level| SIZE.0 * level.time_ns.saturating_sub(times.start) as f64 / span_ns;
        let y = |level: &Level| SIZE.1 * (high - level.bytes) as f64 / (high - low).max(1) as f64;
        let mut path = format!("M{:.1} {:.1}", x(&levels[0]), y(&levels[0]));
        for level in levels.iter().step_by(levels.len().div_ceil(MAX_POINTS)).chain(levels.last()) {
            let _ = write!(path, "H{:.1}V{:.1}", x(level), y(level));
        }
        path + &format!("H{}", SIZE.0)
    };
    html! {
        p.about {
            b { (Printable(pool)) } " "
            @for (index, (name, _)) in curves.iter().enumerate() { span.key { i class={ "c" (index) } {} (name) } }
        }
        div.rows {
            div.axis { span { (ByteSize(high)) } span { (ByteSize(low)) } }
            svg viewBox={ "0 0 " (SIZE.0) " " (SIZE.1) } preserveAspectRatio="none" role="img" aria-label=(Printable(pool)) {
                @for (index, (name, levels)) in curves.iter().enumerate() {
                    path class={ "c" (index) } d=(path(levels)) { title { (name) } }
                }
            }
            span {}
            div.ends { span { "0 s" } span { (period(span_ns / 1e9)) } }
        }
    }
}
