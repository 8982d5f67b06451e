//! One rank's step times and ledger.
//!
//! A rank that is known only from an import has its devices' time as its ledger. That can add up to
//! more than a step, if the device lags behind the host.

use std::collections::BTreeMap;

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use systrace_recording::{
    Column, History, NodeRecording,
    proto::{Exit, LedgerRow, Process},
};

use super::{Owner, amounts, device};
use crate::{Scope, goodput::ordinary_steps, profile::Profile};

#[derive(JsonSchema, Serialize)]
pub struct RankReport {
    /// Null if it is not known.
    pub rank: Option<u32>,
    pub rank_guessed: bool,
    pub host: String,
    pub pid: u32,
    /// Its script or program.
    pub name: String,
    /// `training`, or `inference` for a process that only runs a model.
    pub role: &'static str,
    /// An index into the report's `jobs`.
    #[serde(rename = "job")]
    pub node: usize,
    /// How often its launcher had restarted the job.
    pub restarts: u32,
    pub steps: usize,
    /// Those of them that are in none of the figures, as they have an evaluation or another pause.
    pub paused_steps: usize,
    /// This and the next three are null without steps.
    pub step_ms_mean: Option<f64>,
    pub step_ms_median: Option<f64>,
    pub step_ms_p99: Option<f64>,
    pub step_ms_max: Option<f64>,
    /// `step`, or `second` for a rank that had no steps.
    pub ledger_per: &'static str,
    /// The mean time of each column. One that was not measured is left out, as a zero would say
    /// that it was looked for.
    pub ledger_ms: BTreeMap<Owner, f64>,
    /// Per step or second, like the ledger. They include `io_calls`, `io_bytes` and `io_ns` of the
    /// rank and its workers, `interrupt_ns`, `soft_faults` for page faults that need no disk,
    /// `system_ns` for time in the kernel, `launch_wait_ns`, the bridge's kernels, and performance
    /// counters.
    pub totals: BTreeMap<String, f64>,
    /// The 20 that took longest in `io-calls` windows.
    pub files: Vec<amounts::File>,
    /// Null if it was not seen to end.
    pub exit: Option<Exit>,
    /// Of its last import, or else of its last minute. With `--steps`, that is the last of those
    /// steps.
    pub device_activity: Option<device::Activity>,
    /// The telemetry of its devices.
    pub devices: Vec<device::Telemetry>,
    /// With `--compare`, the same for the first range.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Box<Self>>,
    #[serde(skip)]
    pub process: u32,
}

impl RankReport {
    pub fn of(index: usize, node: &NodeRecording, process: &Process, scope: &Scope) -> Self {
        let length_ms = |row: &&LedgerRow| (row.end_ns - row.start_ns) as f64 / 1e6;
        let in_scope = || node.ledger(process.id).iter().filter(|row| scope.has(node, row));
        let (steps, paused_steps) = ordinary_steps(node, process, scope);
        let lengths_ms = steps.iter().map(length_ms).sorted_by(f64::total_cmp).collect_vec();
        let quantile = |share: f64| {
            let count = (lengths_ms.len() as f64 * share).ceil() as usize;
            lengths_ms.get(count.checked_sub(1)?).copied()
        };
        let (rows, units, ledger_per) = if steps.is_empty() {
            let rows: Vec<_> = in_scope().collect();
            let seconds = rows.iter().map(length_ms).sum::<f64>() / 1e3;
            (rows, seconds, "second")
        } else {
            (steps, lengths_ms.len() as f64, "step")
        };
        let baseline = scope.baseline.clone().map(|steps| {
            let scope = Scope { steps: Some(steps), ..Scope::default() };
            Box::new(Self::of(index, node, process, &scope))
        });
        Self {
            role: if node.inferring.contains(&process.id) { "inference" } else { "training" },
            device_activity: None,
            devices: Vec::new(),
            rank: process.rank_number(),
            rank_guessed: process.rank.as_ref().is_some_and(|rank| rank.guessed),
            host: node.host.clone(),
            pid: process.pid,
            name: process.name.clone(),
            node: index,
            restarts: process.rank.as_ref().map_or(0, |rank| rank.restarts),
            steps: lengths_ms.len() + paused_steps,
            paused_steps,
            step_ms_mean: (!lengths_ms.is_empty())
                .then(|| lengths_ms.iter().sum::<f64>() / lengths_ms.len() as f64),
            step_ms_median: quantile(0.5),
            step_ms_p99: quantile(0.99),
            step_ms_max: quantile(1.0),
            ledger_per,
            ledger_ms: amounts::mean_ms(node, process, &rows, units)
                .into_iter()
                .map(|(it, ms)| (it.into(), ms))
                .collect(),
            totals: amounts::totals(&rows, units),
            files: amounts::files(node, process),
            exit: process.exit,
            baseline,
            process: process.id,
        }
    }

    /// Adds the figures of the rank's devices, which takes reading its events.
    pub fn add_devices(&mut self, node: &NodeRecording, scope: &Scope) {
        let Some(process) = node.processes.get(&self.process) else { return };
        (self.device_activity, self.devices) = device::of(node, process, scope);
        if let Some(activity) =
            self.device_activity.as_ref().filter(|it| node.import.is_some() && it.devices > 0)
        {
            let used_ms: f64 = activity.use_ms.values().sum();
            let (units, length_ms) = match self.step_ms_mean {
                Some(ms) => ((self.steps * activity.devices) as f64, ms),
                None => (used_ms / 1e3, 1e3),
            };
            let shares = activity.use_ms.iter().map(|(&it, ms)| (it.into(), ms / units));
            // A trace does not show what the device did before its first work.
            let rest = (Column::Unexplained.into(), length_ms - used_ms / units);
            self.ledger_ms = shares.chain(Some(rest).filter(|it| it.1 > 1e-6)).collect();
        }
        if let Some(baseline) = &mut self.baseline {
            baseline
                .add_devices(node, &Scope { steps: scope.baseline.clone(), ..Scope::default() });
        }
    }

    /// Divides the unexplained time as it is divided in `profile`.
    pub fn explain_waits(&mut self, profile: &Profile) {
        let Some(unexplained_ms) = self.ledger_ms.get_mut(&Column::Unexplained.into()) else {
            return;
        };
        // A baseline has no profile, and must have the same columns.
        let waits = if self.baseline.is_some() { BTreeMap::new() } else { profile.waits_ms() };
        let scale = *unexplained_ms / profile.column_ms(Column::Unexplained);
        let waits = waits.into_iter().map(|(wait, ms)| (wait.into(), scale * ms)).collect_vec();
        *unexplained_ms = waits.iter().fold(*unexplained_ms, |rest, (_, ms)| rest - ms).max(0.0);
        self.ledger_ms.extend(waits);
    }

    /// The rows that the rank's figures come from.
    pub fn rows<'a>(
        &self,
        node: &'a History,
        scope: &'a Scope,
    ) -> impl Iterator<Item = &'a LedgerRow> + use<'a> {
        let has_steps = self.steps > 0;
        let rows = node.ledger(self.process).iter();
        rows.filter(move |row| row.is_whole_step() == has_steps && scope.has(node, row))
    }

    /// The rank's number for a table, with a mark if it is a guess.
    pub fn number(&self) -> String {
        let mark = if self.rank_guessed { "?" } else { "" };
        self.rank.map_or("-".into(), |number| format!("{number}{mark}"))
    }

    pub fn who(&self) -> String {
        crate::labels::who(self.rank, self.pid)
    }
}
