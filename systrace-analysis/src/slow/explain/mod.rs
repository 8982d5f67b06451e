//! The cause of an episode, with its evidence and its line. Each metric has a rule for that.

mod case;
mod compute;
mod cpu;
mod data;
pub mod device;
mod files;
mod gc;
mod holders;
pub mod kernels;
mod profile;

use systrace_recording::{Column, words::ms};

pub use self::{
    case::{Case, Explanation},
    compute::heavy_stage,
};
use super::model::Metric;
use crate::{Cause, evidence::Evidence};

pub struct Rule {
    pub metric: Metric,
    pub cause: Cause,
    /// The share of a step that is a fault even if all ranks have always had it. For work, which all
    /// ranks must do, it is the share by which each step's slowest rank is above its peers.
    pub outright_share: Option<f64>,
    /// Returns `None` if the events clear the episode.
    pub explain: fn(&Case<'_>) -> Option<Explanation>,
}

pub const RULES: [Rule; 10] = [
    rule(Column::Gc, Cause::Gc, Some(0.15), gc::explain),
    rule(Column::Gil, Cause::Gil, Some(0.15), holders::gil),
    rule(Column::Lock, Cause::Lock, Some(0.15), holders::lock),
    rule(Column::Data, Cause::Data, Some(0.3), data::explain),
    rule(Column::Io, Cause::Io, Some(0.15), files::io),
    rule(Column::Paging, Cause::Paging, Some(0.15), files::paging),
    rule(Column::RunQueue, Cause::CpuContention, Some(0.25), cpu::explain),
    rule(Column::Running, Cause::Compute, Some(0.1), compute::explain),
    rule(Column::Unexplained, Cause::Unknown, None, compute::blocked),
    Rule {
        metric: Metric::Kernels,
        cause: Cause::Device,
        outright_share: Some(0.1),
        explain: device::longer_kernels,
    },
];

const fn rule(
    column: Column,
    cause: Cause,
    outright_share: Option<f64>,
    explain: fn(&Case<'_>) -> Option<Explanation>,
) -> Rule {
    Rule { metric: Metric::Column(column), cause, outright_share, explain }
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
