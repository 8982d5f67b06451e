//! Each rank's ledger as a bar.

use itertools::Itertools as _;
use maud::{Markup, html};
use systrace_analysis::report::Owner;
use systrace_recording::words::ms;

use super::{Job, RankReport};

/// A narrower part has no room for its figure.
const LABELLED: f64 = 0.04;

pub fn draw(job: &Job, shown: &[&RankReport]) -> Markup {
    let ranks: Vec<_> = shown.iter().filter(|rank| !rank.ledger_ms.is_empty()).collect();
    let bars: Vec<_> = (ranks.iter())
        .flat_map(|rank| {
            let before =
                rank.baseline.as_deref().map(|it| (format!("{}, before", rank.who()), it, false));
            before.into_iter().chain([(rank.who(), **rank, job.blames(rank))])
        })
        .collect();
    let Some((_, first, _)) = bars.first() else { return html! {} };
    let longest =
        bars.iter().map(|(_, it, _)| it.ledger_ms.values().sum()).fold(f64::EPSILON, f64::max);
    let is_shown =
        |column: &_| bars.iter().any(|(_, it, _)| it.ledger_ms.get(column) >= Some(&0.05));
    // What all ranks do alike comes first, so that what differs starts from one edge.
    let is_waiting = |column: &Owner| column.name().ends_with("_wait");
    let columns = Owner::all().rev().filter(is_shown).sorted_by_key(is_waiting).collect_vec();
    html! {
        section.bars {
            h2 { "Where the time goes" }
            p.about {
                "Mean milliseconds per " (first.ledger_per) ". "
                @if shown.len() < job.ranks.len() { "These are " (shown.len()) " of the ranks, with the culprits. " }
                @for column in &columns { span.key { i class=(column.name()) {} (column.name()) } }
            }
            div.rows {
                @for (label, rank, is_culprit) in &bars {
                    span.label.culprit[*is_culprit] { (label) }
                    div.bar {
                        @for column in &columns {
                            @let (name, value) = (column.name(), rank.ledger_ms.get(column).copied().unwrap_or(0.0));
                            i class=(name) style=(format!("width:{:.2}%", 100.0 * value / longest)) title={ (name) " " (ms(value)) " ms" } {
                                @if value >= LABELLED * longest { (ms(value)) }
                            }
                        }
                    }
                }
            }
        }
    }
}
