//! `report --step`: why one step took as long as it did.

use std::collections::BTreeMap;

use itertools::Itertools as _;
use serde::Serialize;
use systrace_recording::{
    Activity, Column, NodeRecording, Recording,
    ledger::{COLUMNS, StepSummary},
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
/// A step is slow if it takes this many times as long as is usual.
const SLOW: f64 = 1.1;
/// A column is named if it has this share of what the step lost.
const NOTABLE: f64 = 0.2;

#[derive(Serialize)]
pub struct StepReport {
    pub number: u64,
    pub headline: String,
    pub summary: String,
    pub ms: f64,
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
        let all = ranks[job.ranks.clone()].iter().filter_map(|it| Some((it, excess(it)?)));
        let (rank, excess) =
            all.max_by(|(_, one), (_, other)| one.own_ms().total_cmp(&other.own_ms()))?;
        let node = recording.nodes[rank.node].loaded();
        let process = node.processes.get(&rank.process)?;
        let row =
            node.ledger(process.id).iter().find(|it| it.step == Some(number) && !it.partial)?;
        let profile = Profile::of(&node, process, vec![row.clone()])?;
        let breakdown = Breakdown::of(&[profile])?;

        let [length_ms, usual_ms] = excess.length_ms;
        let is_slow = length_ms >= SLOW * usual_ms;
        let paused_ms = pauses(&node, process, row);
        let what = if is_slow {
            excess.in_words(&rank.who(), &paused_ms, breakdown.top_lines.first())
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
            rank: rank.rank.filter(|_| is_slow && excess.is_own()),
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
    fn of(rows: &[StepSummary], number: u64) -> Option<Self> {
        let whole = || rows.iter().filter(|row| row.is_whole_step());
        let own = whole().find(|row| row.step() == Some(number))?;
        let around = whole()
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
        line: Option<&Line>,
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
            .filter(|it| is_notable(&it.ms_per_step))
            .map(|it| format!(", at {}", it.in_words()));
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
