//! Pricing what the programs have done, and acting on the guard's verdict.

use systrace_common::process::{COUNTERS as NUMBERS, SCHED_COUNTER};
use systrace_recording::proto::{Cost, change::Author};

use super::{CollectorControl, guard::Costs, state::CollectorState};
use crate::messages::{RecorderMessage, Usage};

impl CollectorControl {
    pub(super) fn meter(&mut self, usages: &[(u32, [Usage; NUMBERS])], elapsed_ns: f64) {
        let is_needed = |it: &CollectorState| it.is_asked_for && it.is_on() && it.row.needs_sched();
        let is_sched_needed = self.collectors.iter().any(is_needed);
        let mut all_costs: Vec<(u32, Costs)> = Vec::new();
        for (process, usage) in usages {
            let price = |number: usize| {
                self.collectors.get(number).map_or(0.0, |it| it.price(usage[number], self.trap_ns))
            };
            all_costs.push((*process, std::array::from_fn(price)));
        }
        let paid_ns = all_costs.iter().map(|(_, costs)| costs.iter().sum()).fold(0.0, f64::max);
        let cost = Cost { paid_ns: paid_ns as u64, elapsed_ns: elapsed_ns as u64 };
        let _ = self.channels.recorder.try_send(RecorderMessage::Cost(cost));
        for (number, collector) in self.collectors.iter_mut().enumerate() {
            for (_, usage) in usages {
                collector.events += u64::from(usage[number].hits);
                collector.lost += u64::from(usage[number].lost);
            }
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
        let (budget, expensive) = (100.0 * guard.budget, guard.settle(&all_costs, elapsed_ns));
        let next = |&(number, share): &(usize, f64)| {
            Some((number, share, self.collectors[number].when_shed()?))
        };
        let Some((number, share, mode)) = expensive.iter().find_map(next) else { return };
        let collector = &mut self.collectors[number];
        collector.note =
            format!("it cost {:.1}% of a CPU, and the budget is {budget}%", 100.0 * share);
        log::debug!("{} is now {mode:?}: {}", collector.name, collector.note);
        collector.mode = mode;
        collector.plan_retry();
        self.apply();
        self.announce(number, Author::Guard);
    }
}
