//! The steps in which a column was not measured, because its collector had been turned off.

use std::{collections::BTreeSet, ops::Range};

use itertools::Itertools as _;
use systrace_recording::{
    Column,
    proto::{Process, change::Mode},
};

use super::Table;
use crate::{Cause, job_view::JobView};

/// A collector is turned off in the middle of a step, which may then look healthy or not.
const SLACK_STEPS: usize = 2;

pub struct Gap {
    pub collector: &'static str,
    /// The indexes of the steps that it was off in, on any node.
    steps: BTreeSet<usize>,
    judged: Range<usize>,
}

impl Gap {
    /// `None` if `column` was measured throughout.
    pub fn of(job: &JobView<'_>, table: &Table<'_>, column: Column) -> Option<Self> {
        // Without `sched`, the rule on compute goes by the unexplained time.
        let own = column.collector().filter(|_| column != Column::Running)?;
        let needs_sched =
            matches!(column, Column::Gil | Column::Lock | Column::Io | Column::Paging);
        let (mut steps, mut collector) = (BTreeSet::new(), own);
        // Collectors are switched for all ranks of a node at once.
        let node = |(_, rank): &(usize, &&Process)| std::ptr::from_ref(job.home(rank.id).0);
        for (index, rank) in table.ranks.iter().enumerate().unique_by(node) {
            let step_at = |time_ns| {
                let time_ns = job.source.shared_time(rank, time_ns);
                table.grid.first_ending_after(time_ns, index, table.judged.clone())
            };
            let history = job.home(rank.id).0;
            for name in [own].into_iter().chain(needs_sched.then_some("sched")) {
                let mut off_since =
                    history.enabled_late.contains(name).then_some(table.judged.start);
                let known = steps.len();
                for change in history.changes.iter().filter(|it| it.collector == name) {
                    if change.mode() == Mode::Off {
                        off_since.get_or_insert(step_at(change.time_ns));
                    } else if let Some(since) = off_since.take() {
                        steps.extend(since..step_at(change.time_ns));
                    }
                }
                steps.extend(off_since.into_iter().flat_map(|since| since..table.judged.end));
                collector = if steps.len() > known { name } else { collector };
            }
        }
        (!steps.is_empty()).then(|| Self { collector, steps, judged: table.judged.clone() })
    }

    pub fn describe(&self, cause: Cause) -> String {
        let (Self { collector, steps, .. }, all_steps) = (self, self.judged.len());
        format!(
            "{} could not be checked in {} of {all_steps} steps. Keep it measured with --enable {collector}",
            cause.title(),
            steps.len()
        )
    }

    pub fn contains(&self, step: usize) -> bool {
        self.steps.contains(&step)
    }

    /// Whether the measuring stopped where `steps` end, so that a fault may have gone on.
    pub fn follows(&self, steps: &Range<usize>) -> bool {
        self.steps.range(steps.end.saturating_sub(1)..steps.end + SLACK_STEPS).next().is_some()
    }

    /// Whether nothing was measured after `steps`.
    pub fn has_all_after(&self, steps: &Range<usize>) -> bool {
        self.follows(steps)
            && (steps.end + SLACK_STEPS..self.judged.end).all(|it| self.contains(it))
    }
}
