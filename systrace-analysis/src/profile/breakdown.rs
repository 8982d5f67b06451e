//! A step's time by stage and by line.

use std::{collections::BTreeMap, ops::Range};

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{Column, Stack, words};

use super::{Moment, Profile, Stage, stack_of};
use crate::{intervals::Intervals, lines::own_line, statistics::mean};

const LINES: usize = 5;
const LEAST_SHARE: f64 = 0.01;

/// Milliseconds per step, as the mean of some ranks.
#[derive(Clone, Debug, Default, JsonSchema, Serialize)]
pub struct Breakdown {
    /// These add up to the step.
    pub stages_ms: BTreeMap<Stage, f64>,
    /// The largest first.
    pub top_lines: Vec<Line>,
}

#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Line {
    pub ms_per_step: f64,
    /// What it mostly waits for, if it mostly waits.
    pub waits_for: Option<&'static str>,
    /// The line, and its callers.
    pub stack: Stack,
}

impl Breakdown {
    pub fn of(profiles: &[Profile]) -> Option<Self> {
        let by_rank = profiles.iter().map(Profile::stages_ms).collect_vec();
        let stage = |stage| (stage, mean(by_rank.iter().map(|it| it[&stage])));
        let least_ms = LEAST_SHARE * mean(profiles.iter().map(Profile::step_ms));
        let weighed = profiles.iter().flat_map(|profile| {
            profile.moments.iter().map(|it| (it, profile.per_step(it.ns) / profiles.len() as f64))
        });
        (!profiles.is_empty()).then(|| Self {
            stages_ms: Stage::ALL.map(stage).into(),
            top_lines: Line::top(weighed)
                .into_iter()
                .filter(|it| it.ms_per_step >= least_ms)
                .collect(),
        })
    }

    /// Such as `data 2.0, forward 11, backward 25, optimizer 3.1, other 0.4`.
    pub fn stages_in_words(&self) -> String {
        let name = |stage: &Stage| serde_variant::to_variant_name(stage).unwrap_or_default();
        Stage::ALL
            .iter()
            .map(|it| format!("{} {}", name(it), words::ms(self.stages_ms[it])))
            .join(", ")
    }
}

impl Line {
    /// Takes moments with the milliseconds that each adds to a step.
    pub fn top<'a>(weighed: impl Iterator<Item = (&'a Moment, f64)>) -> Vec<Self> {
        let located =
            weighed.filter_map(|(it, ms)| Some((own_line(it.stack.as_deref()?)?, (it, ms))));
        let ms = |all: &[(&Moment, f64)]| all.iter().map(|(_, ms)| ms).sum::<f64>();
        let lines = located.into_group_map().into_values();
        let lines = lines.sorted_by(|one, other| {
            ms(other).total_cmp(&ms(one)).then(one[0].0.time_ns.cmp(&other[0].0.time_ns))
        });
        let line = |all: Vec<(&Moment, f64)>| {
            let waits = all.iter().map(|(moment, _)| waits_for(moment)).counts();
            Some(Self {
                ms_per_step: ms(&all),
                waits_for: waits
                    .into_iter()
                    .find(|(_, count)| 2 * count > all.len())
                    .and_then(|it| it.0),
                stack: words::from_own_line(&stack_of(all.iter().map(|it| it.0))?).into(),
            })
        };
        lines.take(LINES).filter_map(line).collect()
    }

    /// Such as `post (train.py:7), waiting for a socket`.
    pub fn in_words(&self) -> String {
        let waiting = self.waits_for.map(|it| format!(", waiting for {it}")).unwrap_or_default();
        self.stack[0].brief() + &waiting
    }
}

fn waits_for(moment: &Moment) -> Option<&'static str> {
    match moment.column {
        Column::PeerWait => Some("other ranks"),
        Column::DeviceWait => Some("the device"),
        Column::Gc => Some("a garbage collection"),
        Column::Gil => Some("the GIL"),
        Column::Lock => Some("a lock"),
        Column::Io | Column::Paging => Some("a file"),
        Column::Data => moment.is_blocked.then_some("a batch"),
        _ => moment.wait().map(|it| it.title()),
    }
}

impl Profile {
    /// The top lines of those of its steps that have these `numbers`.
    pub fn lines_in(&self, numbers: Range<u64>) -> Vec<Line> {
        let [first, end] = [numbers.start, numbers.end]
            .map(|it| self.steps.partition_point(|row| row.step < Some(it)));
        let steps = &self.steps[first..end.max(first)];
        let Some((first, last)) = steps.first().zip(steps.last()) else { return Vec::new() };
        let later = &self.moments[self.moments.partition_point(|it| it.time_ns < first.start_ns)..];
        let moments = later.iter().take_while(|it| it.time_ns < last.end_ns);
        Line::top(moments.map(|it| (it, it.ns as f64 / 1e6 / steps.len() as f64)))
    }

    /// Spans give all stages exactly, except that a plain model's forward pass is in samples alone.
    pub fn stages_ms(&self) -> BTreeMap<Stage, f64> {
        let (mut stages, mut rest) =
            (BTreeMap::from(Stage::ALL.map(|it| (it, 0.0))), self.times.clone());
        for stage in Stage::ALL.into_iter().sorted() {
            let spans = stage.role().map(|role| self.times_of(self.own_spans(role)));
            let own: Intervals = spans.map_or(rest.clone(), |it| it.and(&rest));
            let inside =
                self.moments.iter().filter(|it| stage > Stage::Forward && own.has(it.time_ns));
            let forward_share = mean(inside.map(|it| f64::from(it.stage == Stage::Forward)));
            let ms = self.per_step(own.ns());
            *stages.entry(Stage::Forward).or_default() += ms * forward_share;
            *stages.entry(stage).or_default() += ms * (1.0 - forward_share);
            rest = rest.without(&own);
        }
        stages
    }
}
