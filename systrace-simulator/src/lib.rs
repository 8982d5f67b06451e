//! Simulates a training job from what each rank waits for, and records it as daemons would.
//!
//! Each rank runs a program of host work, kernels and communication. Its device takes those from
//! one bounded queue, so communication never overlaps with compute. The same seed gives the same
//! noise with and without a [`Fault`], so the cost of a fault is the difference between two runs.

#![forbid(unsafe_code)]

mod engine;
mod fault;
mod hang;
mod layout;
mod noise;
mod program;
mod record;
mod scenario;

use std::{io, path::Path};

pub use fault::{Fault, FaultKind};
pub use hang::{Attach, Hang, HangKind};
pub use layout::Layout;
pub use noise::Noise;
pub use scenario::Family;

use self::{engine::Engine, record::Recorder};

/// A job to simulate.
#[derive(Clone, Debug)]
pub struct Job {
    /// How its ranks share the work.
    pub layout: Layout,
    /// What a rank does in a step.
    pub work: Work,
    /// `None` if the hosts compute by themselves, as with gloo.
    pub accelerator: Option<Accelerator>,
    /// The slow steps that a healthy job has.
    pub routine: Routine,
    /// The noise of the hosts' work.
    pub noise: Noise,
    /// How many steps it runs.
    pub steps: u32,
    /// What is wrong with it.
    pub faults: Vec<Fault>,
    /// It decides all of the noise.
    pub seed: u64,
}

/// One rank's work in one step, without noise. Times are in milliseconds.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// The layers of each stage.
    pub layers: u32,
    /// The batches that go through the pipeline in a step.
    pub microbatches: u32,
    /// Forward and backward together.
    pub compute_ms: f64,
    /// The optimizer's update.
    pub optimizer_ms: f64,
    /// Fetching a batch, on the first stage.
    pub data_ms: f64,
    /// Each collective, once all its ranks have come.
    pub collective_ms: f64,
    /// How many times as much the last stage of a pipeline computes.
    pub last_stage: f64,
}

/// A device that the host runs ahead of.
#[derive(Clone, Copy, Debug)]
pub struct Accelerator {
    /// How many steps' worth of work its queue holds.
    pub queue_steps: f64,
    /// The host's time to launch one step's work, in milliseconds.
    pub launch_ms: f64,
    /// The host waits for the device once in this many steps, as it does to log a loss.
    pub sync_every: u32,
    /// The noise of its kernels.
    pub noise: Noise,
    /// Whether the recording has the kernels' times, as it does with the bridge.
    pub is_timed: bool,
}

/// The slow steps that a healthy job has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Routine {
    /// This many first steps take several times as long.
    pub warm_up_steps: u32,
    /// On all ranks.
    pub evaluation: Option<Periodic>,
    /// Rank 0 writes it while the others wait.
    pub checkpoint: Option<Periodic>,
}

/// Work that comes back at a fixed interval.
#[derive(Clone, Copy, Debug)]
pub struct Periodic {
    /// The interval, in steps.
    pub every: u32,
    /// How long it takes, in milliseconds.
    pub ms: f64,
}

impl Job {
    /// Writes a recording for each node of eight ranks into `output`.
    pub fn record(&self, output: &Path) -> io::Result<()> {
        let (mut engine, mut recorder) = (Engine::new(self), Recorder::create(self, output)?);
        for step in 0..self.steps {
            engine.run_step(step);
            recorder.add_step(step, &engine)?;
        }
        recorder.finish()
    }

    /// The mean length of each step over all ranks, in milliseconds.
    pub fn step_ms(&self) -> Vec<f64> {
        let mut engine = Engine::new(self);
        let length = |step| {
            engine.run_step(step);
            let lengths =
                engine.ranks.iter().map(|rank| (rank.host_ns - rank.step_start_ns) as f64);
            lengths.sum::<f64>() / engine.ranks.len() as f64 / 1e6
        };
        (0..self.steps).map(length).collect()
    }

    /// What each step of a fault would gain without that fault, in milliseconds.
    pub fn cost_ms(&self, fault: usize) -> f64 {
        let mut cured = self.clone();
        let steps = cured.faults.remove(fault).steps;
        let [with, without] = [self, &cured].map(|job| job.step_ms().iter().sum::<f64>());
        (with - without) / f64::from(steps.end.min(self.steps) - steps.start)
    }
}
