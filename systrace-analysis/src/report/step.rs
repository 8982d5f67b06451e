//! `report --step`: why one step took as long as it did.

use std::collections::BTreeMap;

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{
    Activity, Column, NodeRecording, Recording,
    ledger::{COLUMNS, Steps},
    proto::{LedgerRow, Process},
    words::{self, ms},
};

use super::{Job, RankReport};
use crate::{
    intervals::Intervals,
    profile::{Breakdown, Line, Profile},
    statistics::median,
};

/// What is usual is the median of the steps within this many of it.
const NEIGHBOURS: u64 = 50;
/// Its lines are compared with those of the steps within this many.
const READ_NEIGHBOURS: u64 = 8;
/// A step is slow if it takes this many times as long as is usual.
const SLOW: f64 = 1.1;
/// A column is named if it has this share of what the step lost.
const NOTABLE: f64 = 0.2;

/// Why one step took as long as it did.
#[derive(JsonSchema, Serialize)]
pub struct StepReport {
    pub number: u64,
    pub headline: String,
    pub summary: String,
    pub ms: f64,
    /// The median of the 100 steps around it.
    pub usual_ms: f64,
    /// The rank that the others waited for: the one that was busy for longest beyond its usual.
    pub rank: Option<u32>,
    /// What that rank's ledger has more than usual.
    pub excess_ms: BTreeMap<Column, f64>,
    pub paused_ms: BTreeMap<Activity, f64>,
    /// That rank's stages and lines.
    #[serde(flatten)]
    pub breakdown: Breakdown,
}

/// One rank's step, beside its usual one.
struct Excess {
    length_ms: [f64; 2],
    columns: [f64; COLUMNS.len()],
}

impl StepReport {
    /// `None` if no rank of the job has the whole step.
    pub fn of(recording: &Recording, job: &Job, ranks: &[RankReport], number: u64) -> Option<Self> {
        let excess = |rank: &RankReport| Excess::of(&job.rows_of(recording, rank), number);
        let all =
            ranks[job.ranks.clone()].iter().filter_map(|it| Some((it, excess(it)?))).collect_vec();
        let (rank, excess) =
            all.iter().max_by(|(_, one), (_, other)| one.own_ms().total_cmp(&other.own_ms()))?;
        let stands_out = all.len() == 1
            || excess.own_ms() - median(all.iter().map(|(_, it)| it.own_ms()))
                >= excess.lost_ms() / 2.0;
        let node = recording.nodes[rank.node].loaded();
        let process = node.processes.get(&rank.process)?;
        let whole = || node.ledger(process.id).iter().filter(|row| row.is_whole_step());
        let row = whole().find(|row| row.step == Some(number))?;
        let breakdown_of = |rows| Breakdown::of(&[Profile::of(&node, process, rows)?]);
        let breakdown = breakdown_of(vec![row.clone()]).unwrap_or_default();
        let is_beside = |row: &&LedgerRow| {
            row.step.is_some_and(|it| (1..=READ_NEIGHBOURS).contains(&it.abs_diff(number)))
        };
        let usual = breakdown_of(whole().filter(is_beside).cloned().collect()).unwrap_or_default();
        let grown = breakdown.top_lines.iter().map(|line| {
            let same = usual.top_lines.iter().find(|it| it.stack[0] == line.stack[0]);
            (line, line.ms_per_step - same.map_or(0.0, |it| it.ms_per_step))
        });
        let grown = grown.max_by(|one, other| one.1.total_cmp(&other.1));

        let [length_ms, usual_ms] = excess.length_ms;
        let is_slow = length_ms >= SLOW * usual_ms;
        let paused_ms = pauses(&node, process, row);
        let what = if is_slow {
            let who =
                if stands_out || !excess.is_own() { rank.who() } else { "most ranks alike".into() };
            excess.in_words(&who, &paused_ms, grown)
        } else {
            format!("no rank lost time in it. {} was the busiest", rank.who())
        };
        let (pace, clock) =
            (if is_slow { "SLOW" } else { "NOT SLOW" }, words::clock(node.unix_ns(row.start_ns)));
        Some(Self {
            number,
            headline: format!(
                "{pace} in step {number} ({clock}): {} ms, where {} ms is usual",
                ms(length_ms),
                ms(usual_ms)
            ),
            summary: what,
            ms: length_ms,
            usual_ms,
            rank: rank.rank.filter(|_| is_slow && stands_out && excess.is_own()),
            excess_ms: COLUMNS
                .into_iter()
                .zip(excess.columns)
                .filter(|(_, ms)| *ms != 0.0)
                .collect(),
            paused_ms,
            breakdown,
        })
    }
}

impl Excess {
    fn of(rows: &Steps, number: u64) -> Option<Self> {
        let own = rows.whole().find(|row| row.step() == Some(number))?;
        let around = rows
            .whole()
            .filter(|row| row.step().is_some_and(|it| it.abs_diff(number) <= NEIGHBOURS))
            .collect_vec();
        Some(Self {
            length_ms: [own.length_ms(), median(around.iter().map(|row| row.length_ms()))],
            columns: COLUMNS.map(|it| own.ms(it) - median(around.iter().map(|row| row.ms(it)))),
        })
    }

    fn lost_ms(&self) -> f64 {
        self.length_ms[0] - self.length_ms[1]
    }

    /// Without its waits for other ranks and for the device.
    fn own_ms(&self) -> f64 {
        let own = COLUMNS
            .iter()
            .zip(self.columns)
            .filter(|(it, _)| !matches!(it, Column::PeerWait | Column::DeviceWait));
        own.map(|(_, ms)| ms).sum()
    }

    fn is_own(&self) -> bool {
        self.own_ms() >= self.lost_ms() / 2.0
    }

    fn in_words(
        &self,
        who: &str,
        paused_ms: &BTreeMap<Activity, f64>,
        line: Option<(&Line, f64)>,
    ) -> String {
        let is_notable = |ms: &f64| *ms >= NOTABLE * self.lost_ms();
        let columns = COLUMNS.into_iter().zip(self.columns).filter(|(_, ms)| is_notable(ms));
        let columns = columns.sorted_by(|one, other| other.1.total_cmp(&one.1));
        let columns = columns
            .map(|(it, more)| format!("{} ms more in {}", ms(more), name(&it)))
            .join(" and ");
        if !self.is_own() {
            return format!(
                "not known: every recorded rank only waited longer, such as {who} with {columns}"
            );
        }
        let pause = paused_ms
            .iter()
            .filter(|(_, ms)| is_notable(ms))
            .map(|(it, _)| format!(", for {}", name(it)))
            .join("");
        let line = line
            .filter(|(_, more_ms)| is_notable(more_ms))
            .map(|(it, _)| format!(", at {}", it.in_words()));
        format!("{who}: {columns}{pause}{}", line.unwrap_or_default())
    }
}

fn name(value: &impl Serialize) -> &'static str {
    serde_variant::to_variant_name(value).unwrap_or_default()
}

fn pauses(node: &NodeRecording, rank: &Process, row: &LedgerRow) -> BTreeMap<Activity, f64> {
    let by_activity =
        node.pauses_of(rank.id).iter().map(|it| (it.activity(), it.start_ns..it.end_ns));
    let in_row = |all| Intervals::from_iter(all).ns_in(row.start_ns..row.end_ns) as f64 / 1e6;
    let times = by_activity.into_group_map().into_iter().map(|(it, all)| (it, in_row(all)));
    times.filter(|(_, ms)| *ms > 0.0).collect()
}
