//! When a collector that the guard has shed records all the same.
//!
//! Periods and turns are powers of two in seconds, and start at their multiples on the wall clock.
//! So the turns of daemons that never speak to each other overlap.

use std::time::Duration;

/// The period starts here and may double each time, so that a passing storm leaves no long gap.
const MIN_PERIOD_S: u64 = 16;
const MAX_PERIOD_S: u64 = 1024;
const STEPS_PER_TURN: f64 = 12.0;

#[derive(Debug, PartialEq)]
pub struct Schedule {
    pub period_s: u64,
    pub turn_s: u64,
}

impl Schedule {
    /// For a collector that costs `overshoot` times what it may, and has been shed `times` before.
    pub fn new(overshoot: f64, step: Duration, times: u32) -> Self {
        let round_up = |number: f64| (number.ceil() as u64).min(MAX_PERIOD_S).next_power_of_two();
        let one_in = round_up(overshoot).max(2);
        let longest_s = MAX_PERIOD_S.min(MIN_PERIOD_S << times.min(MAX_PERIOD_S.ilog2()));
        let wanted_s = one_in * round_up(STEPS_PER_TURN * step.as_secs_f64());
        let period_s = wanted_s.clamp(MIN_PERIOD_S, longest_s);
        Self { period_s, turn_s: (period_s / one_in).max(1) }
    }

    /// The time from `now`, which is since 1970, to the first turn that is not too close.
    pub fn until_next_turn(&self, now: Duration) -> Duration {
        let earliest_s = now.as_secs() + 1 + self.period_s / 4;
        Duration::from_secs(earliest_s.next_multiple_of(self.period_s)) - now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_is_the_share_that_fits_and_comes_to_hold_a_dozen_steps() {
        let plan = |overshoot, step_ms, times| {
            let it = Schedule::new(overshoot, Duration::from_millis(step_ms), times);
            (it.turn_s, it.period_s)
        };
        assert_eq!([plan(1.1, 50, 0), plan(7.0, 50, 9)], [(8, 16), (2, 16)]);
        assert_eq!([0, 1, 9].map(|times| plan(50.0, 50, times)), [(1, 16), (1, 32), (1, 64)]);
        assert_eq!([0, 99].map(|times| plan(7.0, 5000, times)), [(2, 16), (64, 512)]);
        assert_eq!(plan(f64::INFINITY, 0, 99), (1, 1024));
    }

    #[test]
    fn nodes_that_shed_at_different_times_and_rates_take_their_turns_together() {
        let opens = |period_s, now_ms| {
            let now = Duration::from_millis(now_ms);
            now + Schedule { period_s, turn_s: 1 }.until_next_turn(now)
        };
        let all = [opens(16, 1_009_300), opens(16, 1_018_900), opens(64, 970_000)];
        assert_eq!(all, [Duration::from_secs(1024); 3]);
    }
}
