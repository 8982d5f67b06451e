//! Totals that come to light only after their rows were given out.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    ops::Range,
};

use crate::proto::Addendum;

/// A vendor's library can hold its records back for seconds.
const REMEMBERED_ROWS: usize = 1024;

#[derive(Debug, Default)]
pub struct Late {
    rows: VecDeque<Range<u64>>,
    /// By the start of their row.
    amounts: BTreeMap<(u64, &'static str), u64>,
}

impl Late {
    pub fn closed(&mut self, row: Range<u64>) {
        self.rows.drain(..(self.rows.len() + 1).saturating_sub(REMEMBERED_ROWS));
        self.rows.push_back(row);
    }

    /// The amount is dropped unless a remembered row holds `time_ns`.
    pub fn add(&mut self, name: &'static str, amount: u64, time_ns: u64) {
        let row = self.rows.get(self.rows.partition_point(|row| row.end <= time_ns));
        if let Some(row) = row.filter(|row| row.contains(&time_ns)) {
            let sum = self.amounts.entry((row.start, name)).or_default();
            *sum = sum.saturating_add(amount);
        }
    }

    pub fn take(&mut self, process: u32) -> impl Iterator<Item = Addendum> + use<> {
        mem::take(&mut self.amounts).into_iter().map(move |((row_start_ns, total), amount)| {
            Addendum { process, row_start_ns, total: total.into(), amount }
        })
    }
}
