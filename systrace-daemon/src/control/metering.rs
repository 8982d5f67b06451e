//! Pricing what the programs have done, and asking the guard whether that is too much.

use std::time::Duration;

use systrace_common::process::SCHED_COUNTER;
use systrace_recording::proto::Cost;

use super::{CollectorControl, guard::Bill, state::CollectorState};
use crate::messages::{Metering, RecorderMessage};

impl CollectorControl {
    pub(super) fn meter(&mut self, metering: &Metering) {
        let (mut bills, elapsed_ns) = (self.bills(metering), metering.elapsed_ns as f64);
        let paid_ns = bills.iter().map(Bill::total_ns).fold(0.0, f64::max);
        let cost = Cost { paid_ns: paid_ns as u64, elapsed_ns: metering.elapsed_ns };
        let _ = self.channels.recorder.try_send(RecorderMessage::Cost(cost));
        let most_ns = |bills: &[Bill], number: usize| {
            bills.iter().map(|it| it.collectors[number]).fold(0.0, f64::max)
        };
        for (number, collector) in self.collectors.iter_mut().enumerate() {
            collector.wait_share = 0.0;
            for usage in metering.usages.values().map(|it| it[number]) {
                collector.events += u64::from(usage.hits);
                collector.lost += u64::from(usage.lost);
                collector.wait_share = collector.wait_share.max(usage.wait_share);
            }
            collector.meter(most_ns(&bills, number), elapsed_ns);
        }

        let is_brief = self.channels.detail.is_brief();
        self.step = Duration::from_nanos(metering.step_ns);
        if self.channels.detail.take_wish_for_all_collectors() {
            self.restore_all();
        }
        for bill in &mut bills {
            let exempt = (0..self.collectors.len()).filter(|&number| !self.is_guarded(number));
            exempt.for_each(|number| bill.collectors[number] = 0.0);
            // A close look is mostly the naming of new frames, which no shedding would save.
            bill.displaced_ns *= f64::from(is_brief);
        }
        let Some(guard) = &mut self.guard else { return };
        let mut expensive = Vec::new();
        // The events of a collector with programs of its own may be the very fault to be explained.
        for (number, collector) in
            self.collectors.iter_mut().enumerate().filter(|(_, it)| it.row.counter.is_none())
        {
            let share = most_ns(&bills, number) / elapsed_ns;
            let is_storm = collector.storm.update(share, guard.budget, elapsed_ns);
            expensive.extend(is_storm.then_some((number, share)));
        }
        expensive.extend(guard.settle(&bills, elapsed_ns, is_brief));
        self.shed_one_of(&expensive, metering.has_many_ranges);
    }

    /// Whether what a collector costs counts against the budget just now.
    pub(super) fn is_guarded(&self, number: usize) -> bool {
        let needs_sched =
            |it: &CollectorState| it.is_asked_for && it.is_on() && it.row.needs_sched();
        let is_needed =
            number == usize::from(SCHED_COUNTER) && self.collectors.iter().any(needs_sched);
        let collector = &self.collectors[number];
        collector.is_on() && !(collector.is_asked_for || is_needed || collector.is_taking_turn())
    }

    fn bills(&self, Metering { usages, displaced_ns, .. }: &Metering) -> Vec<Bill> {
        let mut bills = Vec::new();
        for (&process, usage) in usages {
            let price = |number: usize| {
                self.collectors
                    .get(number)
                    .map_or(0.0, |it| it.price(usage[number], self.trap_costs))
            };
            let displaced_ns = *displaced_ns.get(&process).unwrap_or(&0) as f64;
            bills.push(Bill { process, collectors: std::array::from_fn(price), displaced_ns });
        }
        bills
    }
}
