//! How small a slowdown of one rank a recording would have shown.

use std::f64::consts::SQRT_2;

use super::{
    detect::{code, job::noise_in, ranks},
    limits::{CPU_SPREAD, MIN_COST, MIN_COST_MS, MIN_LOST_STEPS, MIN_SHARED_COST, significance},
    model::{Metric, Table},
};
use crate::Sensitivity;

/// What is just at a limit is found half the time. This many times as much is nearly always found.
const MARGIN: f64 = 1.5;
/// Among many ranks, one must be about this share of significant to have its samples searched.
const SUSPECTED: f64 = 0.5;

/// Takes the steps that have no finding, the searches of the hosts' running time and code, and
/// that of the kernels if they are timed.
pub fn of(
    table: &Table<'_>,
    calm: &[usize],
    running: Option<(&ranks::Search<'_>, &code::Search<'_>)>,
    kernels: Option<&ranks::Search<'_>>,
) -> Sensitivity {
    let (step_ms, steps) = (table.usual_step_ms, table.judged.len());
    let floor_ms = MIN_COST_MS.max(step_ms * MIN_COST.max(MIN_LOST_STEPS / steps as f64));
    let share = |ms: f64| MARGIN * ms.max(floor_ms) / step_ms;
    if table.runs_ahead {
        // A host's delay counts only as far as steps grow, which shows best from halfway on.
        let noise = noise_in(table, Metric::Waiting, &table.waits(), calm);
        let growth_ms = significance(1, steps) * noise.error_between(steps / 2, steps / 2);
        let device_ms = kernels.map_or(MIN_SHARED_COST * step_ms, ranks::Search::least_visible_ms);
        return Sensitivity {
            extra_work: share(growth_ms),
            uniform: share(growth_ms.max(device_ms)),
        };
    }
    let Some((running, code)) = running else { return Sensitivity::from(1.0) };
    // A rank that has no peers can be compared only with its own past.
    let (has_peers, uniform_ms) =
        (table.peers.groups.len() < table.ranks.len(), running.least_visible_ms());
    if !has_peers {
        let code_ms = code
            .least_visible_ms()
            .map_or(uniform_ms, |ms| 2.0 * ms)
            .max(MIN_SHARED_COST * step_ms);
        let past_ms = SQRT_2 * significance(1, steps) * CPU_SPREAD * step_ms;
        return Sensitivity { extra_work: share(code_ms.min(past_ms)), uniform: share(past_ms) };
    }
    let suspected_ms =
        if table.ranks.len() > code::MAX_SUSPECTS { SUSPECTED * uniform_ms } else { 0.0 };
    let code_ms =
        code.least_visible_ms().map_or(uniform_ms, |ms| ms.max(suspected_ms).min(uniform_ms));
    Sensitivity { extra_work: share(code_ms), uniform: share(uniform_ms) }
}
