//! What ranks did besides spending time: their totals, and their files.

use std::{cmp::Reverse, collections::BTreeMap};

use derive_more::From;
use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::Serialize;
use serde_variant::to_variant_name;
use systrace_recording::{
    Column, History, NodeRecording,
    ledger::{COLUMNS, total},
    proto::{FileTotal, LedgerRow, Process},
};

use super::device_time::DeviceUse;
use crate::Wait;

const MAX_FILES: usize = 20;

/// What has a part of a rank's mean step: a column, or a wait that samples have found in
/// `unexplained`.
#[derive(Clone, Copy, Eq, From, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(untagged)]
pub enum Owner {
    Column(Column),
    Wait(Wait),
    Device(DeviceUse),
}

impl Owner {
    /// In the order of their precedence.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        let explained = COLUMNS.into_iter().filter(|it| *it != Column::Unexplained);
        explained
            .map(Self::from)
            .chain(Wait::ALL.map(Self::from))
            .chain(DeviceUse::ALL.map(Self::from))
            .chain([Column::Unexplained.into()])
    }

    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Column(column) => to_variant_name(&column),
            Self::Wait(wait) => to_variant_name(&wait),
            Self::Device(device_use) => to_variant_name(&device_use),
        }
        .unwrap_or_default()
    }
}

/// The calls of a rank and its workers on one file.
#[derive(JsonSchema, Serialize)]
pub struct File {
    pub path: String,
    pub calls: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub ms: f64,
}

/// The milliseconds of each column in `rows`, which make up so many `units`, per unit. A column
/// that has no time is there only if it was measured.
pub fn mean_ms(
    node: &History,
    process: &Process,
    rows: &[&LedgerRow],
    units: f64,
) -> BTreeMap<Column, f64> {
    let mut totals = [0.0; COLUMNS.len()];
    for share in rows.iter().flat_map(|row| &row.shares) {
        totals[share.column() as usize] += share.ns as f64;
    }
    let means = COLUMNS.into_iter().map(|it| (it, totals[it as usize] / (1e6 * units)));
    means.filter(|&(it, ms)| units > 0.0 && (ms > 0.0 || node.measures(process, it))).collect()
}

/// The means of the totals of `rows`, which make up so many `units`. Those of the `counters`
/// window are over the rows that it was open in.
pub fn totals(rows: &[&LedgerRow], units: f64) -> BTreeMap<String, f64> {
    let counted = rows.iter().filter(|row| row.totals.contains_key(total::CPU_TIME)).count();
    let mut means = BTreeMap::new();
    for (name, &amount) in rows.iter().flat_map(|row| &row.totals) {
        let is_always_on = total::ALWAYS_ON.contains(&&**name);
        let share = if is_always_on { 1.0 } else { counted.max(1) as f64 / rows.len() as f64 };
        *means.entry(name.clone()).or_default() += amount as f64 / (units * share);
    }
    means
}

/// The files that a rank and its workers spent most time on.
pub fn files(node: &NodeRecording, rank: &Process) -> Vec<File> {
    let is_its = |id| node.processes.get(&id).is_some_and(|process| process.lead == rank.id);
    let mut sums: BTreeMap<&str, FileTotal> = BTreeMap::new();
    for total in node.files.values().filter(|total| is_its(total.process)) {
        sums.entry(&total.path).or_default().add(total);
    }
    let file = |(path, sum): (&str, FileTotal)| {
        let FileTotal { calls, bytes_read, bytes_written, ns, .. } = sum;
        File { path: path.into(), calls, bytes_read, bytes_written, ms: ns as f64 / 1e6 }
    };
    let files = sums.into_iter().map(file).sorted_by_key(|file| Reverse(file.ms.to_bits()));
    files.take(MAX_FILES).collect()
}
