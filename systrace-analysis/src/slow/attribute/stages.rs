//! A stage of a pipeline that has more work than the others.

use crate::statistics::mean;

/// No split of layers is even. One is a finding if evening it out would save this share of a step.
const MIN_IMBALANCE: f64 = 0.1;

pub struct HeavyStage {
    /// An index into the stages.
    pub stage: usize,
    pub work_ms: f64,
    /// The mean of the other stages'.
    pub usual_ms: f64,
    /// What each step would gain if all stages had the same work.
    pub cost_ms: f64,
}

impl HeavyStage {
    /// `work_ms` has each stage's work in a step. The heaviest must have the share `min_excess` more
    /// than the others, which chance could give it.
    pub fn find(work_ms: &[f64], step_ms: f64, min_excess: f64) -> Option<Self> {
        let stage =
            (0..work_ms.len()).max_by(|&one, &other| work_ms[one].total_cmp(&work_ms[other]))?;
        let (most_ms, even_ms) = (work_ms[stage], mean(work_ms.iter().copied()));
        let others_ms = work_ms.iter().sum::<f64>() - most_ms;
        let usual_ms = others_ms / (work_ms.len() - 1) as f64;
        (most_ms - even_ms >= MIN_IMBALANCE * step_ms && most_ms >= usual_ms * (1.0 + min_excess))
            .then_some(())?;
        // With m microbatches, a step takes the heaviest stage's work and 1/m of each other's.
        let microbatches = (others_ms / (step_ms - most_ms).max(f64::EPSILON)).max(2.0);
        let cost_ms = (most_ms - even_ms) * (1.0 - 1.0 / microbatches);
        Some(Self { stage, work_ms: most_ms, usual_ms, cost_ms })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cost_is_what_an_even_pipeline_would_gain() {
        // Four microbatches through these take 200 + 300 / 4 ms, and through even ones 125 + 375 / 4.
        let heavy = HeavyStage::find(&[100.0, 100.0, 100.0, 200.0], 275.0, 0.1).unwrap();
        assert_eq!((heavy.stage, heavy.cost_ms), (3, 275.0 - 218.75));
        assert!(HeavyStage::find(&[100.0, 100.0, 100.0, 115.0], 190.0, 0.1).is_none());
    }
}
