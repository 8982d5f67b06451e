//! Ranks by steps, coloured by the time that a rank did not spend waiting for others.

use maud::{Markup, html};
use systrace_timeline::{
    Column, Job,
    diagnosis::{Scope, Verdict},
    proto::LedgerRow,
    words::ms,
};

use super::{RankReport, is_culprit};
use crate::json_name;

/// Beyond these, a cell has several steps, and a row the worst of several ranks.
const MAX_COLUMNS: u64 = 200;
const MAX_ROWS: usize = 64;
const SHADES: f64 = 8.0;
/// The scale reaches at least this far above the usual, so that noise stays pale.
const LEAST_RANGE: f64 = 0.5;
const TICKS: u64 = 8;

#[derive(Clone, Default)]
struct Cell {
    steps: f64,
    /// By column.
    ms: std::collections::BTreeMap<Column, f64>,
}

impl Cell {
    fn add(&mut self, row: &LedgerRow) {
        self.steps += 1.0;
        let own = row
            .shares
            .iter()
            .filter(|it| ![Column::PeerWait, Column::DeviceWait].contains(&it.column()));
        own.for_each(|share| *self.ms.entry(share.column()).or_default() += share.ns as f64 / 1e6);
    }

    fn busy_ms(&self) -> f64 {
        self.ms.values().sum::<f64>() / self.steps.max(1.0)
    }

    fn in_words(&self) -> String {
        let means = self.ms.iter().map(|(column, total)| (column, total / self.steps));
        let notable = means.filter(|(_, mean)| *mean >= 0.05 * self.busy_ms());
        let parts: Vec<_> =
            notable.map(|(it, mean)| format!("{} {}", json_name(it), ms(mean))).collect();
        format!("{} ms ({})", ms(self.busy_ms()), parts.join(", "))
    }
}

pub fn draw(job: &Job, scope: &Scope, verdict: &Verdict, ranks: &[&RankReport]) -> Markup {
    let steps_of = |rank: &RankReport| {
        rank.rows(job, scope).filter(|row| !row.partial).filter_map(|row| Some((row.step?, row)))
    };
    let numbers = || ranks.iter().flat_map(|rank| steps_of(rank)).map(|(step, _)| step);
    let Some((first, last)) = numbers().min().zip(numbers().max()) else { return html! {} };
    let width = (last - first) / MAX_COLUMNS + 1;
    let columns = (last - first) / width + 1;

    let row = |group: &[&RankReport]| {
        let mut worst = vec![Cell::default(); columns as usize];
        for rank in group {
            let mut cells = vec![Cell::default(); columns as usize];
            steps_of(rank)
                .for_each(|(step, row)| cells[((step - first) / width) as usize].add(row));
            let pairs = worst.iter_mut().zip(cells);
            pairs
                .filter(|(worst, cell)| cell.busy_ms() >= worst.busy_ms())
                .for_each(|(it, cell)| *it = cell);
        }
        let label = match group {
            [first, .., last] => format!("{} to {}", first.who(), last.rank.unwrap_or(last.pid)),
            _ => group[0].who(),
        };
        (label, group.iter().any(|rank| is_culprit(verdict, rank)), worst)
    };
    let rows: Vec<_> = ranks.chunks(ranks.len().div_ceil(MAX_ROWS)).map(row).collect();

    let filled = rows.iter().flat_map(|(.., cells)| cells).filter(|cell| cell.steps > 0.0);
    let mut values: Vec<_> = filled.map(Cell::busy_ms).collect();
    values.sort_by(f64::total_cmp);
    let low = values[values.len() / 4];
    let high = values[values.len() * 99 / 100].max(low * (1.0 + LEAST_RANGE)).max(f64::EPSILON);
    let shade =
        |cell: &Cell| (SHADES * (cell.busy_ms() - low) / (high - low)).clamp(0.0, SHADES).round();
    let tick = (columns / TICKS).max(1).next_multiple_of(if columns > 4 * TICKS { 5 } else { 1 });
    html! {
        section.heat {
            h2 { "Who holds up each step" }
            p.about {
                "Milliseconds not spent waiting for peers or the device. "
                @if width > 1 { "A cell is the mean of " (width) " steps. " }
                @if ranks.len() > MAX_ROWS { "A row shows the slowest of its ranks. " }
                span.scale { (ms(low)) @for shade in 0..=SHADES as u8 { i class={ "s" (shade) } {} } (ms(high)) }
            }
            div.rows.many[rows.len() > 16] {
                @for (label, is_culprit, cells) in &rows {
                    span.label.culprit[*is_culprit] { (label) }
                    div.cells {
                        @for (step, cell) in (0..).map(|column| first + column * width).zip(cells) {
                            @if cell.steps > 0.0 {
                                i class={ "s" (shade(cell)) } title={ (label) ", step " (step) ": " (cell.in_words()) } {}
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
        }
    }
}
