//! Whether a process could spare its ranges, if Python functions took their place.

use systrace_recording::Role;

/// With fewer, the watchpoints for those functions would cost about as much.
const MANY_PER_OPTIMIZER_STEP: u64 = 50;

#[derive(Default)]
pub struct RangeCounts {
    /// Its ranges without a role.
    plain: u64,
    optimizer_steps: u64,
    has_many: bool,
    /// Its backward passes since its optimizer last stepped, and those before that step.
    passes: u64,
    usual_passes: u64,
}

impl RangeCounts {
    pub fn count(&mut self, role: Role) {
        match role {
            Role::Range => self.plain += 1,
            Role::Backward => self.passes += 1,
            Role::Optimizer => {
                self.optimizer_steps += 1;
                self.has_many |= self.optimizer_steps > 1
                    && self.plain > MANY_PER_OPTIMIZER_STEP * self.optimizer_steps;
                if self.passes > 0 {
                    self.usual_passes = std::mem::take(&mut self.passes);
                }
            }
            _ => {}
        }
    }

    /// An optimizer that gets compiled runs no Python function any more. The steps then need the
    /// range that resets the gradients.
    pub fn can_be_spared(&self) -> bool {
        self.has_many && self.passes <= 2 * self.usual_passes + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_ranges_can_be_spared_for_as_long_as_the_optimizer_is_seen() {
        let mut counts = RangeCounts::default();
        let mut step = |ranges: usize, is_eager: bool| {
            let roles = [vec![Role::Range; ranges], vec![Role::Backward; 2]].concat();
            roles
                .into_iter()
                .chain(is_eager.then_some(Role::Optimizer))
                .for_each(|it| counts.count(it));
            counts.can_be_spared()
        };
        assert_eq!([step(10, true), step(10, true), step(200, true)], [false, false, true]);
        assert_eq!(
            [step(0, true), step(0, false), step(0, false), step(0, false)],
            [true, true, true, false]
        );
    }
}
