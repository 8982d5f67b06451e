//! What the kernel counts of a process: its dropped events, and what its probes cost.

use systrace_common::process::Followed;
use systrace_recording::{
    End,
    ledger::COLUMNS,
    proto::{LedgerRow, Loss, loss::Cause},
};

use super::{Shared, Traced};
use crate::{catalog::Catalog, collectors::ACTIVITY};

/// The share of each sort of wait is averaged over about this long.
const SMOOTHING_NS: f64 = 2e9;

impl Traced {
    /// Notes how much `counters` have grown since the last call.
    pub fn meter(&mut self, counters: &Followed, shared: &mut Shared) {
        let usages = shared.metering.usages.entry(self.process.id).or_default();
        let before = std::mem::replace(&mut self.metered, *counters);
        for (number, usage) in usages.iter_mut().enumerate() {
            let add = |sum: &mut u32, now: &[u32], then: &[u32]| {
                *sum = sum.saturating_add(now[number].wrapping_sub(then[number]));
            };
            add(&mut usage.hits, &counters.hits, &before.hits);
            add(&mut usage.spent_ns, &counters.spent_ns, &before.spent_ns);
            add(&mut usage.lost, &counters.lost, &before.lost);
            usage.wait_share = self.wait_shares[number];
        }
    }

    /// Notes the waits of a step, for the collectors that have seen them.
    pub(super) fn meter_waits(&mut self, row: &LedgerRow, catalog: &Catalog) {
        let length_ns = (row.end_ns - row.start_ns).max(1) as f64;
        for column in COLUMNS.into_iter().filter(|it| it.role().is_some()) {
            let Some(Ok(number)) = column.collector().map(|it| catalog.number_of(it)) else {
                continue;
            };
            let (share, known) = (row.ns(column) as f64 / length_ns, &mut self.wait_shares[number]);
            *known += (length_ns / SMOOTHING_NS).min(1.0) * (share - *known);
        }
    }

    /// Records the new losses in `counters`. All events from before they were read must be handled.
    pub fn count_losses(&mut self, counters: &Followed, read_ns: u64, shared: &mut Shared) {
        self.count_lost_activity(counters, read_ns, shared);
        self.notice_drops(counters.drops as u32, read_ns, shared);
        let Some(blind) = self.blind.clone().filter(|_| counters.drops > self.counted.drops) else {
            return;
        };
        let counts = counters
            .lost
            .iter()
            .zip(self.counted.lost)
            .map(|(now, before)| u64::from(now.wrapping_sub(before)));
        let mut lost: Vec<_> = shared
            .catalog
            .collectors
            .iter()
            .cloned()
            .zip(counts)
            .filter(|&(_, count)| count > 0)
            .collect();
        if lost.is_empty() {
            lost.push((String::new(), 0));
        }
        for (collector, count) in lost {
            let (process, cause) = (self.process.id, Cause::RingFull.into());
            shared.lost += count;
            shared.batch.facts.losses.push(Loss {
                process,
                collector,
                cause,
                count,
                start_ns: blind.start,
                end_ns: blind.end,
            });
        }
        self.counted = *counters;
        if self.drops_seen == counters.drops as u32 {
            self.blind = None;
            // A thread that is stuck would send no event to show it again.
            if !self.has_exited() {
                self.adopt_threads(shared);
            }
        }
    }

    /// The bridge's records are dropped before any others, so their loss leaves other spans whole.
    fn count_lost_activity(&mut self, counters: &Followed, read_ns: u64, shared: &mut Shared) {
        let Ok(number) = shared.catalog.number_of(ACTIVITY) else { return };
        let before = std::mem::replace(&mut self.counted.lost[number], counters.lost[number]);
        let count = u64::from(counters.lost[number].wrapping_sub(before));
        if count > 0 {
            shared.lost += count;
            shared.stack_queue.loss(Loss {
                process: self.process.id,
                collector: ACTIVITY.into(),
                cause: Cause::DeviceDropped.into(),
                count,
                start_ns: self.seen_until_ns.min(read_ns),
                end_ns: read_ns,
            });
        }
    }

    /// Any span in flight may have ended among dropped events, and its handle be in use again.
    pub(super) fn notice_drops(&mut self, drops: u32, time_ns: u64, shared: &mut Shared) {
        // Another thread's event can bring an older count.
        if drops.wrapping_sub(self.drops_seen).cast_signed() > 0 {
            let gap = self.seen_until_ns..time_ns.max(self.seen_until_ns);
            self.drops_seen = drops;
            self.blind = Some(self.blind.as_ref().map_or(gap.start, |blind| blind.start)..gap.end);
            if !self.has_exited() {
                self.interrupt_ledger(gap, shared);
                self.end_all(End::Lost, None, shared);
            }
        }
        self.seen_until_ns = self.seen_until_ns.max(time_ns);
    }
}
