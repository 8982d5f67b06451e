//! What the guard takes from a job that is over the budget, and when it gives that back.

use std::time::Instant;

use systrace_common::process::SCHED_COUNTER;
use systrace_recording::proto::change::{Author, Mode};

use super::{
    CollectorControl,
    guard::{MIN_SHARE_TO_SHED, Storm},
    sampling::Schedule,
    state::Shed,
};
use crate::collectors::STAGES;

/// A collector that costs less than this share of the budget saves too little by missing steps.
const MIN_SHARE_TO_SAMPLE: f64 = 0.5;
/// The same for `sched`, which most causes need.
const MIN_SHARE_TO_SAMPLE_SCHED: f64 = 1.0;

impl CollectorControl {
    /// Takes collectors with their shares of a CPU, and sheds the first that has something to give up.
    pub(super) fn shed_one_of(&mut self, expensive: &[(usize, f64)], has_many_ranges: bool) {
        let next = |&(number, share): &(usize, f64)| {
            Some((number, share, self.lesser_mode(number, share, has_many_ranges)?))
        };
        if let Some((number, share, mode)) = expensive.iter().find_map(next) {
            self.shed(number, share, mode);
        }
    }

    pub(super) fn toggle_sampling(&mut self, number: usize) {
        let collector = &mut self.collectors[number];
        let (is_taking_turn, (paid_ns, elapsed_ns)) =
            (collector.is_taking_turn(), collector.spent_ns);
        let Some(shed @ Shed { mode, turn, .. }) = collector.shed else { return };
        if !is_taking_turn {
            let due = Instant::now() + turn;
            return self.restore(number, Some(Shed { due, ..shed }));
        }
        let share = paid_ns / elapsed_ns.max(1.0);
        if share > self.room_for(number) && !(mode == Mode::Off && self.explains_steps(number)) {
            self.shed(number, share, mode);
        } else {
            self.collectors[number].shed = None;
        }
    }

    /// Something has happened that a verdict may need all collectors for.
    pub(super) fn restore_all(&mut self) {
        for number in 0..self.collectors.len() {
            let collector = &mut self.collectors[number];
            if collector.shed.take().is_some() && collector.mode != Mode::On {
                self.restore(number, None);
            }
        }
    }

    fn restore(&mut self, number: usize, shed: Option<Shed>) {
        let is_on = self.start(number).is_ok();
        let collector = &mut self.collectors[number];
        (collector.shed, collector.storm) = (shed.filter(|_| is_on), Storm::default());
        if is_on {
            self.apply();
            self.announce(number, Author::Guard);
        }
    }

    fn lesser_mode(&self, number: usize, share: f64, has_many_ranges: bool) -> Option<Mode> {
        let collector = &self.collectors[number];
        let is_sched = number == usize::from(SCHED_COUNTER);
        let least = if is_sched { MIN_SHARE_TO_SAMPLE_SCHED } else { MIN_SHARE_TO_SAMPLE };
        match collector.when_shed() {
            _ if has_many_ranges && collector.name == STAGES && !collector.has_shed_ranges => {
                Some(Mode::WithoutRanges)
            }
            Some(Mode::Off) if share < least * self.budget() => None,
            Some(Mode::Off) if self.explains_steps(number) => Some(Mode::OverBudget),
            mode => mode,
        }
    }

    fn explains_steps(&self, number: usize) -> bool {
        let sched = &self.collectors[usize::from(SCHED_COUNTER)];
        match number == usize::from(SCHED_COUNTER) {
            true => {
                self.collectors.iter().any(|it| it.row.needs_sched() && it.explains_steps(sched))
            }
            false => self.collectors[number].explains_steps(sched),
        }
    }

    fn shed(&mut self, number: usize, share: f64, mode: Mode) {
        let (overshoot, budget) = (share / self.room_for(number), 100.0 * self.budget());
        let collector = &mut self.collectors[number];
        collector.note = format!(
            "it cost {:.1}% of a CPU, and the budget is {budget}% for all collectors together",
            100.0 * share
        );
        let Schedule { turn_s, period_s } = collector.shed_to(mode, overshoot, self.step);
        if mode == Mode::Off {
            collector.note += &format!(", so it records for {turn_s} s in every {period_s}");
        } else if mode == Mode::OverBudget && collector.has_stacks_to_lose() {
            collector.note += ", so it records no stacks";
        } else if mode == Mode::WithoutRanges {
            (collector.has_shed_ranges, collector.storm) = (true, Storm::default());
        }
        // A job goes on opening as many ranges, and each turn would cost it a step's record.
        collector.shed.take_if(|_| collector.has_shed_ranges);
        log::debug!("{} is now {mode:?}: {}", collector.name, collector.note);
        self.apply();
        self.announce(number, Author::Guard);
    }

    /// The share of a CPU that the other collectors leave of the budget.
    fn room_for(&self, number: usize) -> f64 {
        let others = (0..self.collectors.len()).filter(|&it| it != number && self.is_guarded(it));
        let taken: f64 = others.map(|it| self.collectors[it].cost).sum();
        (self.budget() - taken).max(MIN_SHARE_TO_SHED * self.budget())
    }

    fn budget(&self) -> f64 {
        self.guard.as_ref().map_or(f64::INFINITY, |it| it.budget)
    }
}
