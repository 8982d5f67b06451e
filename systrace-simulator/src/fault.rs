//! What can be wrong with a job.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Something that slows one rank down for some steps.
#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    /// What it is.
    pub kind: FaultKind,
    /// Where it is.
    pub rank: u32,
    /// When it is.
    pub steps: Range<u32>,
    /// How much time it takes on that rank in each step, on average. The job may lose less.
    pub ms: f64,
}

/// They are serialised as the causes that a report should give.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    /// A long garbage collection in every fifth step.
    Gc,
    /// A slow loader.
    Data,
    /// A file that is synced in each step.
    Io,
    /// A function that the other ranks do not run.
    Compute,
    /// Another process on the rank's CPU.
    CpuContention,
    /// Kernels that take longer.
    Device,
}

impl FaultKind {
    /// Every variant.
    pub const ALL: [Self; 6] =
        [Self::Gc, Self::Data, Self::Io, Self::Compute, Self::CpuContention, Self::Device];
}

impl Fault {
    /// The milliseconds that it takes on `rank` in `step`.
    pub(crate) fn ms_in(&self, rank: u32, step: u32) -> f64 {
        const GC_INTERVAL: u32 = 5;
        match self.kind {
            _ if rank != self.rank || !self.steps.contains(&step) => 0.0,
            FaultKind::Gc if (step - self.steps.start).is_multiple_of(GC_INTERVAL) => {
                self.ms * f64::from(GC_INTERVAL)
            }
            FaultKind::Gc => 0.0,
            _ => self.ms,
        }
    }
}
