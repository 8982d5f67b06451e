//! Random jobs of the kinds that users run, and random faults for them.

use rand::{RngExt as _, SeedableRng as _, rngs::SmallRng};
use serde::Deserialize;

use crate::{Accelerator, Fault, FaultKind, Job, Layout, Noise, Periodic, Routine, Work};

/// The size of a fault is searched for until its cost is this near, or for this many rounds.
const TOLERANCE: f64 = 0.05;
const MAX_SECANTS: usize = 8;

/// How a job is parallelised.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    /// DDP on CPUs. All others run on accelerators.
    Gloo,
    /// Replicas that reduce their gradients.
    Ddp,
    /// Parameters sharded over all ranks.
    Fsdp,
    /// Parameters sharded within each replica.
    Hsdp,
    /// Tensor parallelism within replicas.
    Tensor,
    /// A pipeline, with tensor and data parallelism where there are ranks enough.
    Pipeline,
    /// A mixture of experts.
    Experts,
}

impl Family {
    /// Every variant.
    pub const ALL: [Self; 7] = [
        Self::Gloo,
        Self::Ddp,
        Self::Fsdp,
        Self::Hsdp,
        Self::Tensor,
        Self::Pipeline,
        Self::Experts,
    ];

    /// `ranks` must be even.
    fn layout(self, ranks: u32) -> Layout {
        // The largest power of two up to `most` that leaves at least two such groups.
        let part = |ranks: u32, most: u32| most.min(1 << (ranks / 2).max(1).trailing_zeros());
        let mut layout = Layout::replicated(1);
        match self {
            Self::Gloo | Self::Ddp => {}
            Self::Fsdp => layout.shards = ranks,
            Self::Hsdp => layout.shards = part(ranks, 8),
            Self::Tensor => layout.tensor = part(ranks, 8),
            Self::Pipeline => {
                layout.stages = part(ranks, 4);
                layout.tensor = part(ranks / layout.stages, 4);
            }
            Self::Experts => layout.experts = part(ranks, 8),
        }
        Layout { replicas: ranks / layout.ranks(), ..layout }
    }
}

impl Job {
    /// A healthy job, whose other properties the `seed` decides.
    pub fn random(family: Family, ranks: u32, steps: u32, seed: u64) -> Self {
        let random = &mut SmallRng::seed_from_u64(seed);
        let (layout, compute_ms) = (family.layout(ranks), random.random_range(40.0..200.0));
        let (layers, microbatches) =
            if layout.stages > 1 { (1, 2 * layout.stages) } else { (4, 1) };
        let mut share =
            |range| compute_ms * random.random_range::<f64, std::ops::Range<f64>>(range);
        let work = Work {
            layers,
            microbatches,
            compute_ms,
            optimizer_ms: share(0.05..0.15),
            data_ms: share(0.005..0.05),
            collective_ms: share(0.002..0.01),
            last_stage: 1.0 + share(0.0..0.15) / compute_ms,
        };
        let [launch_ms, evaluation_ms, checkpoint_ms] = [0.2..0.6, 3.0..20.0, 5.0..40.0].map(share);
        let accelerator = Accelerator {
            queue_steps: random.random_range(0.2..1.5),
            launch_ms,
            sync_every: [1, 10, 100][random.random_range(0..3)],
            noise: Noise::GPU,
            is_timed: random.random(),
        };
        let mut periodic = |ms| {
            random.random_bool(0.5).then(|| Periodic { every: random.random_range(40..200), ms })
        };
        let (evaluation, checkpoint) = (periodic(evaluation_ms), periodic(checkpoint_ms));
        Self {
            layout,
            work,
            accelerator: (family != Family::Gloo).then_some(accelerator),
            routine: Routine { warm_up_steps: random.random_range(0..6), evaluation, checkpoint },
            noise: Noise::SHARED_CPU,
            steps,
            faults: Vec::new(),
            seed,
        }
    }

    /// A fault of one rank that costs about the share `cost` of a step. It begins in the first half
    /// of the job, and one in four is over before the end.
    pub fn random_fault(&self, kind: FaultKind, cost: f64) -> Fault {
        let random = &mut SmallRng::seed_from_u64(!self.seed);
        let start = random.random_range(self.steps / 5..self.steps / 2);
        let end = if random.random_bool(0.25) { start + self.steps / 3 } else { self.steps };
        let rank = random.random_range(0..self.layout.ranks());
        let fault = |ms| Fault { kind, rank, steps: start..end, ms };

        // Queues, slack and the noise of other ranks hide some of a fault, so its size is searched for.
        let (step_ms, healthy_ms) = (self.usual_step_ms(), self.step_ms().iter().sum::<f64>());
        let shortfall_ms = |ms: f64| {
            let faulty = Self { faults: vec![fault(ms)], ..self.clone() };
            cost * step_ms
                - (faulty.step_ms().iter().sum::<f64>() - healthy_ms) / f64::from(end - start)
        };
        // The cost is convex in the size, so secants from above close in on it.
        let mut tries = [3.0, 2.0].map(|it| it * step_ms).map(|ms| (ms, shortfall_ms(ms)));
        for _ in 0..MAX_SECANTS {
            let [(old_ms, old), (ms, shortfall)] = tries;
            if shortfall.abs() < TOLERANCE * cost * step_ms || shortfall == old {
                break;
            }
            let next_ms =
                (ms - shortfall * (ms - old_ms) / (shortfall - old)).max(cost * step_ms / 2.0);
            tries = [tries[1], (next_ms, shortfall_ms(next_ms))];
        }
        fault(tries[1].0)
    }

    /// The median length of its steps, in milliseconds.
    pub fn usual_step_ms(&self) -> f64 {
        let mut lengths = self.step_ms();
        lengths.sort_by(f64::total_cmp);
        lengths[lengths.len() / 2]
    }
}
