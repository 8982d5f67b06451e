//! The steps in which a column was not measured, because its collector had been turned off.

use std::{collections::BTreeSet, ops::Range};

use systrace_recording::{Column, proto::change::Mode};

use super::{case::Explanation, table::Table};
use crate::{Cause, job_view::JobView};

/// A collector is turned off in the middle of a step, which may then look healthy or not.
const SLACK_STEPS: usize = 2;

pub struct Gap {
    collector: &'static str,
    /// The indexes of the steps that it was off in, on any node.
    steps: BTreeSet<usize>,
    pub first_step: usize,
    all_steps: usize,
}

impl Gap {
    /// `None` if `column` was measured throughout.
    pub fn of(job: &JobView<'_>, table: &Table<'_>, column: Column) -> Option<Self> {
        // Without `sched`, the rule on compute goes by the unexplained time.
        let own = column.collector().filter(|_| column != Column::Running)?;
        let needs_sched =
            matches!(column, Column::Gil | Column::Lock | Column::Io | Column::Paging);
        let (mut steps, mut collector) = (BTreeSet::new(), own);
        for (index, rank) in table.ranks.iter().enumerate() {
            let step_at = |time_ns| {
                let time_ns = job.source.shared_time(rank, time_ns);
                table.steps.partition_point(|step| step.rows[index].end_ns() <= time_ns)
            };
            let history = job.home(rank.id).0;
            for name in [own].into_iter().chain(needs_sched.then_some("sched")) {
                let mut off_since = history.enabled_late.contains(name).then_some(0);
                let known = steps.len();
                for change in history.changes.iter().filter(|it| it.collector == name) {
                    if change.mode() == Mode::Off {
                        off_since.get_or_insert(step_at(change.time_ns));
                    } else if let Some(since) = off_since.take() {
                        steps.extend(since..step_at(change.time_ns));
                    }
                }
                steps.extend(off_since.into_iter().flat_map(|since| since..table.steps.len()));
                collector = if steps.len() > known { name } else { collector };
            }
        }
        Some(Self { collector, first_step: *steps.first()?, steps, all_steps: table.steps.len() })
    }

    pub fn describe(&self, cause: Cause) -> String {
        let Self { collector, steps, all_steps, .. } = self;
        format!(
            "{} could not be checked in {} of {all_steps} steps. Keep it measured with --enable {collector}",
            cause.title(),
            steps.len()
        )
    }

    /// Keeps a finding that ends where the measuring does from reading as over.
    pub fn qualify(&self, steps: &Range<usize>, explanation: &mut Explanation) {
        let end = steps.end.saturating_sub(1)..steps.end + SLACK_STEPS;
        if self.steps.range(end.clone()).next().is_some() {
            explanation
                .evidence
                .push(format!("`{}` was then turned off, so it may have gone on", self.collector));
            explanation.is_cut_off = (end.end..self.all_steps).all(|it| self.steps.contains(&it));
        }
    }
}
