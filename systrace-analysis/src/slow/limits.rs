//! The parameters that decide what is a finding. `docs/diagnosis.md` gives the method.

/// How often chance alone may give a finding in a recording, over all its ranks, metrics and steps.
const FALSE_ALARM_RATE: f64 = 1e-3;
/// How many metrics of each rank are searched.
const METRICS: f64 = 10.0;

/// The least share of a step that a rank must cost, and the least time.
pub const MIN_COST: f64 = 0.015;
pub const MIN_COST_MS: f64 = 0.5;
/// The least share of a step that a slowdown must cost if no one rank has it.
pub const MIN_SHARED_COST: f64 = 0.04;
/// An episode must lose as much time in all as this many healthy steps take.
pub const MIN_LOST_STEPS: f64 = 4.0;
/// One that is over must also have cost this share of the run, or this long.
pub const MIN_PAST_COST: f64 = 0.005;
pub const MIN_PAST_COST_MS: f64 = 5000.0;

/// The fewest steps to judge, or to compare with.
pub const MIN_STEPS: usize = 8;
/// A loss must come this often, or half as often in quick succession. Fewer are single stalls.
const MIN_RECURRENCES: f64 = 6.0;
/// Work that comes back within fewer steps than this is part of the steps, and is not periodic.
pub const MIN_PERIOD: f64 = 10.0;

/// The standard deviation of the speeds of healthy CPUs and devices. It counts where a recording has
/// too few ranks, or too little time, to show it.
pub const CPU_SPREAD: f64 = 0.1;
pub const DEVICE_SPREAD: f64 = 0.012;
/// The same of how long ranks that compute on CPUs wait for one, as a share of a step.
pub const RUN_QUEUE_SPREAD: f64 = 0.015;
/// A healthy CPU can be nearly this many times as slow for up to this long, as when its core is shared.
pub const MAX_HEALTHY_SLOWDOWN: f64 = 1.9;
pub const MAX_HEALTHY_DIP_MS: f64 = 3000.0;

/// How many standard errors a difference must reach, if `ranks` are searched over `steps`.
pub fn significance(ranks: usize, steps: usize) -> f64 {
    let windows = (2 * steps / MIN_STEPS).max(1);
    (2.0 * (METRICS * (ranks * windows) as f64 / FALSE_ALARM_RATE).ln()).sqrt()
}

/// Whether a loss that comes `count` times over so many `steps` is more than single stalls.
pub fn recurs(count: f64, steps: usize) -> bool {
    let is_dense = steps >= MIN_STEPS && (steps as f64) < MIN_PERIOD * count / 2.0;
    count.round() >= if is_dense { MIN_RECURRENCES / 2.0 } else { MIN_RECURRENCES }
}
