//! One rule for each column of the ledger that a rank can be blamed for.

mod compute;
mod cpu;
mod data;
mod files;
mod gc;
mod holders;
mod profile;

use systrace_recording::{Column, words::ms};

use super::{
    MIN_SHARE,
    case::{Case, Explanation},
    episode::Pattern::{self, Bursty, Steady},
};
use crate::{Cause, evidence::Evidence};

pub struct Rule {
    pub column: Column,
    pub cause: Cause,
    pub pattern: Pattern,
    /// The share of a step from which the column is looked into.
    pub min_share: f64,
    /// The share of a step that is a fault even if all ranks have always had it.
    pub absolute_share: Option<f64>,
    /// It is a fault even in a process that is not known to be training.
    pub without_steps: bool,
    /// Returns `None` if the events clear the candidate.
    pub explain: fn(&Case<'_>) -> Option<Explanation>,
}

pub const RULES: [Rule; 9] = [
    rule(Column::Gc, Cause::Gc, Bursty, Some(0.15), gc::explain),
    rule(Column::Gil, Cause::Gil, Bursty, Some(0.15), holders::gil),
    rule(Column::Lock, Cause::Lock, Bursty, Some(0.15), holders::lock),
    rule(Column::Data, Cause::Data, Bursty, Some(0.3), data::explain),
    rule(Column::Io, Cause::Io, Steady, Some(0.15), files::io),
    rule(Column::Paging, Cause::Paging, Steady, Some(0.15), files::paging),
    rule(Column::RunQueue, Cause::CpuContention, Steady, Some(0.25), cpu::explain),
    rule(Column::Running, Cause::Compute, Steady, None, compute::explain),
    rule(Column::Unexplained, Cause::Unknown, Steady, None, compute::blocked),
];

const fn rule(
    column: Column,
    cause: Cause,
    pattern: Pattern,
    absolute_share: Option<f64>,
    explain: fn(&Case<'_>) -> Option<Explanation>,
) -> Rule {
    // The rules for these two columns can find more loss in the events than the ledger shows.
    let min_share =
        MIN_SHARE / if matches!(column, Column::Io | Column::Running) { 2.0 } else { 1.0 };
    let without_steps = matches!(column, Column::Gc | Column::Gil);
    Rule { column, cause, pattern, min_share, absolute_share, without_steps, explain }
}

/// Such as `11 waits of 178-232 ms`.
fn count<'a>(spans: impl Iterator<Item = &'a Evidence>, what: &str) -> String {
    let ended = spans.filter(|span| !span.is_open());
    let mut lengths: Vec<_> =
        ended.map(|it| (it.times.end - it.times.start) as f64 / 1e6).collect();
    lengths.sort_by(f64::total_cmp);
    let (Some(&shortest), Some(&longest)) = (lengths.first(), lengths.last()) else {
        return what.into();
    };
    let (shortest, longest) = (ms(shortest), ms(longest));
    let range = if shortest == longest { longest } else { format!("{shortest}-{longest}") };
    format!("{} {what} of {range} ms", lengths.len())
}
