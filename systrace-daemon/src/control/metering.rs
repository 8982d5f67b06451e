//! Pricing what the programs have done, and acting on the guard's verdict.

use systrace_common::process::SCHED_COUNTER;
use systrace_recording::proto::{
    Cost,
    change::{Author, Mode},
};

use super::{
    CollectorControl,
    guard::{Costs, Storm},
    state::CollectorState,
};
use crate::{
    collectors::STAGES,
    messages::{Metering, RecorderMessage},
};

impl CollectorControl {
    pub(super) fn meter(&mut self, metering: &Metering) {
        let (usages, elapsed_ns) = (&metering.usages, metering.elapsed_ns as f64);
        let is_needed = |it: &CollectorState| it.is_asked_for && it.is_on() && it.row.needs_sched();
        let is_sched_needed = self.collectors.iter().any(is_needed);
        let mut all_costs: Vec<(u32, Costs)> = Vec::new();
        for (process, usage) in usages {
            let price = |number: usize| {
                self.collectors
                    .get(number)
                    .map_or(0.0, |it| it.price(usage[number], self.trap_costs))
            };
            all_costs.push((*process, std::array::from_fn(price)));
        }
        let paid = |(process, costs): &(u32, Costs)| {
            costs.iter().sum::<f64>() + *metering.displaced_ns.get(process).unwrap_or(&0) as f64
        };
        let paid_ns = all_costs.iter().map(paid).fold(0.0, f64::max);
        let cost = Cost { paid_ns: paid_ns as u64, elapsed_ns: elapsed_ns as u64 };
        let _ = self.channels.recorder.try_send(RecorderMessage::Cost(cost));
        for (number, collector) in self.collectors.iter_mut().enumerate() {
            for usage in usages.values() {
                collector.events += u64::from(usage[number].hits);
                collector.lost += u64::from(usage[number].lost);
            }
            collector.wait_share =
                usages.values().map(|it| it[number].wait_share).fold(0.0, f64::max);
            collector.meter(
                all_costs.iter().map(|(_, costs)| costs[number]).fold(0.0, f64::max),
                elapsed_ns,
            );
            let is_needed = is_sched_needed && number == usize::from(SCHED_COUNTER);
            if collector.is_asked_for || is_needed || !collector.is_on() {
                all_costs.iter_mut().for_each(|(_, costs)| costs[number] = 0.0);
            }
        }
        let Some(guard) = &mut self.guard else { return };
        let mut expensive = Vec::new();
        // The events of a collector with programs of its own may be the very fault to be explained.
        for (number, collector) in
            self.collectors.iter_mut().enumerate().filter(|(_, it)| it.row.counter.is_none())
        {
            let share =
                all_costs.iter().map(|(_, costs)| costs[number]).fold(0.0, f64::max) / elapsed_ns;
            let is_storm = collector.storm.update(share, guard.budget, elapsed_ns);
            expensive.extend(is_storm.then_some((number, share)));
        }
        expensive.extend(guard.settle(&all_costs, elapsed_ns));
        let sched = &self.collectors[usize::from(SCHED_COUNTER)];
        let keeps_sched = self.collectors.iter().any(|it| it.explains_steps(sched));
        let next = |&(number, share): &(usize, f64)| {
            let collector = &self.collectors[number];
            let has_ranges = collector.name == STAGES && !collector.has_shed_ranges;
            let is_kept = collector.explains_steps(sched)
                || keeps_sched && number == usize::from(SCHED_COUNTER);
            let mode = match collector.when_shed() {
                _ if has_ranges && metering.has_many_ranges => Mode::WithoutRanges,
                Some(Mode::Off) if is_kept => Mode::OverBudget,
                mode => mode?,
            };
            Some((number, share, mode))
        };
        let budget = 100.0 * guard.budget;
        let Some((number, share, mode)) = expensive.iter().find_map(next) else { return };
        let collector = &mut self.collectors[number];
        collector.note =
            format!("it cost {:.1}% of a CPU, and the budget is {budget}%", 100.0 * share);
        log::debug!("{} is now {mode:?}: {}", collector.name, collector.note);
        collector.mode = mode;
        if mode == Mode::WithoutRanges {
            (collector.has_shed_ranges, collector.storm) = (true, Storm::default());
        }
        // A job goes on opening as many ranges, and each try would cost it a step's record.
        if collector.has_shed_ranges {
            collector.retry = None;
        } else {
            collector.plan_retry();
        }
        self.apply();
        self.announce(number, Author::Guard);
    }
}
