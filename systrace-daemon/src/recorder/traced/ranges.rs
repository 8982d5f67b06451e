//! Whether a process would be better off with Python functions in place of its ranges.

use systrace_recording::Role;

/// With fewer, the watchpoints for those functions would cost about as much.
const MANY_PER_OPTIMIZER_STEP: u64 = 50;

#[derive(Default)]
pub struct RangeCounts {
    plain: u64,
    optimizer_steps: u64,
    gradient_resets: u64,
}

impl RangeCounts {
    pub fn count(&mut self, role: Role) {
        match role {
            Role::Range => self.plain += 1,
            Role::Optimizer => self.optimizer_steps += 1,
            Role::GradientReset => self.gradient_resets += 1,
            _ => {}
        }
    }

    /// A compiled optimizer runs no Python function, so its steps need the range that resets its
    /// gradients.
    pub fn are_many(&self) -> bool {
        let Self { plain, optimizer_steps, gradient_resets } = *self;
        let is_eager = optimizer_steps > 1 && 3 * optimizer_steps > gradient_resets;
        is_eager && plain > MANY_PER_OPTIMIZER_STEP * optimizer_steps
    }
}
