//! Ranks by steps, coloured by the time that a rank did not spend waiting for others.

use std::{borrow::Cow, ops::Range};

use itertools::Itertools as _;
use maud::{Markup, html};
use systrace_analysis::{Scope, profile::Line};
use systrace_recording::{
    Column, Printable, Recording,
    ledger::{COLUMNS, StepSummary, Steps},
    words::ms,
};

use super::{Job, RankReport};
use crate::json_name;

/// Beyond these, a cell has several steps, and a row the worst of several ranks.
const MAX_COLUMNS: u64 = 200;
const MAX_ROWS: usize = 64;
/// Where rows are merged, this many culprits also get rows of their own.
const MAX_CULPRITS: usize = 8;
const SHADES: f64 = 8.0;
/// The scale reaches at least this far above the usual, so that noise stays pale.
const LEAST_RANGE: f64 = 0.5;
const LINES: usize = 3;
const TICKS: u64 = 8;

#[derive(Clone, Copy, Default)]
struct Cell {
    steps: f64,
    /// In the order of [`COLUMNS`].
    ms: [f64; COLUMNS.len()],
    /// An index into the job's ranks.
    rank: usize,
}

impl Cell {
    fn add(&mut self, row: StepSummary<'_>) {
        self.steps += 1.0;
        self.ms.iter_mut().zip(COLUMNS).for_each(|(ms, column)| *ms += row.ms(column));
    }

    fn busy_ms(&self) -> f64 {
        let columns = COLUMNS.into_iter().zip(self.ms);
        let own = columns.filter(|(it, _)| !matches!(it, Column::PeerWait | Column::DeviceWait));
        own.map(|(_, ms)| ms).sum::<f64>() / self.steps.max(1.0)
    }

    fn in_words(&self) -> String {
        let means = COLUMNS.into_iter().zip(self.ms.map(|total| total / self.steps));
        let notable = means.filter(|(_, mean)| *mean >= 0.05 * self.busy_ms());
        let parts: Vec<_> =
            notable.map(|(it, mean)| format!("{} {}", json_name(it), ms(mean))).collect();
        format!("busy for {} ms ({})", ms(self.busy_ms()), parts.join(", "))
    }
}

pub fn draw(recording: &Recording, scope: &Scope, job: &Job, ranks: &[RankReport]) -> Markup {
    let all = ranks;
    let mut ranks = Vec::from_iter(
        all.iter().enumerate().map(|(index, it)| (index, job.rows_of(recording, it))),
    );
    ranks.dedup_by(|(one, _), (other, _)| {
        job.cluster.is_some() && all[*one].rank == all[*other].rank
    });
    let step_of = |row: StepSummary<'_>| {
        row.step().filter(|_| !row.is_partial() && scope.has_step(row.end_ns(), row.step()))
    };
    let numbers = || ranks.iter().flat_map(|(_, rows)| rows.iter().filter_map(step_of));
    let Some((first, last)) = numbers().min().zip(numbers().max()) else { return html! {} };
    let width = (last - first) / MAX_COLUMNS + 1;
    let columns = (last - first) / width + 1;

    let row = |group: &[(usize, Cow<'_, Steps>)]| {
        let mut worst = vec![Cell::default(); columns as usize];
        for &(rank, ref rows) in group {
            let mut cells = vec![Cell { rank, ..Cell::default() }; columns as usize];
            for (step, row) in rows.iter().filter_map(|row| Some((step_of(row)?, row))) {
                cells[((step - first) / width) as usize].add(row);
            }
            let pairs = worst.iter_mut().zip(cells);
            pairs
                .filter(|(worst, cell)| cell.busy_ms() >= worst.busy_ms())
                .for_each(|(it, cell)| *it = cell);
        }
        let label = match group {
            [(first, _), .., (last, _)] => {
                format!("{} to {}", all[*first].who(), all[*last].rank.unwrap_or(all[*last].pid))
            }
            _ => all[group[0].0].who(),
        };
        (label, group.iter().any(|(rank, _)| job.blames(&all[*rank])), worst)
    };
    let groups = ranks.chunks(ranks.len().div_ceil(MAX_ROWS));
    let culprits = ranks.chunks(1).filter(|it| ranks.len() > MAX_ROWS && job.blames(&all[it[0].0]));
    let rows: Vec<_> = culprits.take(MAX_CULPRITS).chain(groups).map(row).collect();

    let filled = rows.iter().flat_map(|(.., cells)| cells).filter(|cell| cell.steps > 0.0);
    let mut values: Vec<_> = filled.map(Cell::busy_ms).collect();
    values.sort_by(f64::total_cmp);
    let low = values[values.len() / 4];
    // With many ranks, the 99th percentile would clip a culprit's whole row.
    let percentile = if ranks.len() > MAX_ROWS { 999 } else { 990 };
    let high =
        values[values.len() * percentile / 1000].max(low * (1.0 + LEAST_RANGE)).max(f64::EPSILON);
    let shade =
        |cell: &Cell| (SHADES * (cell.busy_ms() - low) / (high - low)).clamp(0.0, SHADES).round();
    let tick = (columns / TICKS).max(1).next_multiple_of(if columns > 4 * TICKS { 5 } else { 1 });
    html! {
        section.heat {
            h2 { "Who holds up each step" }
            p.about {
                "Milliseconds not spent waiting for peers or the device. "
                @if width > 1 { "A cell is the mean of " (width) " steps. " }
                @if ranks.len() > MAX_ROWS { "A row shows the slowest of its ranks, and the first culprits come on top. " }
                span.scale { (ms(low)) @for shade in 0..=SHADES as u8 { i class={ "s" (shade) } {} } (ms(high)) }
            }
            div.rows.many[rows.len() > 16] {
                @for (label, is_culprit, cells) in &rows {
                    @let rank = &all[cells.iter().max_by(|one, other| one.busy_ms().total_cmp(&other.busy_ms())).map_or(0, |it| it.rank)];
                    span.label.culprit[*is_culprit] title=(ledger(rank)) data-lines=(lines(job, rank, first..last + 1)) { (label) }
                    div.cells {
                        @for (step, cell) in (0..).map(|column| first + column * width).zip(cells) {
                            @if cell.steps > 0.0 {
                                i class={ "s" (shade(cell)) } title={ (all[cell.rank].who()) ", step " (step) ": " (cell.in_words()) }
                                    data-step=(step) data-ms=(ms(cell.busy_ms())) data-lines=(lines(job, &all[cell.rank], step..step + width)) {}
                            } @else {
                                i.missing title={ (label) ", step " (step) ": not recorded" } {}
                            }
                        }
                    }
                }
                span.label { "step" }
                div.ticks {
                    @for column in (0..columns).step_by(tick as usize) {
                        span style={ "flex:" (tick.min(columns - column)) } { (first + column * width) }
                    }
                }
            }
            pre.panel { "Click a cell or a rank for its ledger and its lines." }
        }
    }
}

fn ledger(rank: &RankReport) -> String {
    let parts = rank.ledger_ms.iter().filter(|(_, ms)| **ms >= 0.05);
    let parts = parts.map(|(owner, value)| format!("{} {}", owner.name(), ms(*value))).join(", ");
    format!("{}: {parts} ms per step", rank.who())
}

/// The top lines of `rank` in `steps`, each with its caller, as far as its events have been read.
fn lines(job: &Job, rank: &RankReport, steps: Range<u64>) -> String {
    let profile = job.profiles.iter().find(|it| (it.rank.pid, &it.host) == (rank.pid, &rank.host));
    let lines = profile.map(|it| it.lines_in(steps.clone())).unwrap_or_default();
    let line = |it: &Line| {
        let caller = it.stack.get(1).map(|it| format!(" < {}", it.brief())).unwrap_or_default();
        format!("  {} ms {}", ms(it.ms_per_step), Printable(&(it.in_words() + &caller)))
    };
    match &*lines {
        [] if profile
            .is_some_and(|it| it.steps.iter().any(|row| row.step == Some(steps.start))) =>
        {
            "  No sample fell into it".into()
        }
        [] => format!("  For its lines: systrace report --step {}", steps.start),
        _ => lines.iter().take(LINES).map(line).join("\n"),
    }
}
