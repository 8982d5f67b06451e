//! Which ranks work together.

/// The sizes of a job's parallel groups. Ranks are numbered with the first field innermost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    /// The ranks that split each layer.
    pub tensor: u32,
    /// The ranks that shard the parameters, as in FSDP.
    pub shards: u32,
    /// The copies of the parameters, as in DDP. With `shards` above 1, this is HSDP.
    pub replicas: u32,
    /// The stages of the pipeline.
    pub stages: u32,
    /// The data-parallel ranks that exchange tokens. It must divide `shards * replicas`.
    pub experts: u32,
}

/// A kind of group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axis {
    Tensor,
    Shards,
    Replicas,
    Stages,
    Experts,
}

impl Axis {
    pub const ALL: [Self; 5] =
        [Self::Tensor, Self::Shards, Self::Replicas, Self::Stages, Self::Experts];
}

impl Layout {
    /// Plain data parallelism.
    pub fn replicated(ranks: u32) -> Self {
        Self { tensor: 1, shards: 1, replicas: ranks, stages: 1, experts: 1 }
    }

    /// The size of the job.
    pub fn ranks(&self) -> u32 {
        self.tensor * self.shards * self.replicas * self.stages
    }

    pub(crate) fn size(&self, axis: Axis) -> u32 {
        match axis {
            Axis::Tensor => self.tensor,
            Axis::Shards => self.shards,
            Axis::Replicas => self.replicas,
            Axis::Stages => self.stages,
            Axis::Experts => self.experts,
        }
    }

    /// The distance between neighbours in a group.
    pub(crate) fn stride(&self, axis: Axis) -> u32 {
        match axis {
            Axis::Tensor => 1,
            Axis::Shards | Axis::Experts => self.tensor,
            Axis::Replicas => self.tensor * self.shards,
            Axis::Stages => self.tensor * self.shards * self.replicas,
        }
    }

    /// The number of `rank` within its group.
    pub(crate) fn place(&self, axis: Axis, rank: u32) -> u32 {
        rank / self.stride(axis) % self.size(axis)
    }

    /// The lowest rank of the group that `rank` is in, which names that group.
    pub(crate) fn leader(&self, axis: Axis, rank: u32) -> u32 {
        rank - self.place(axis, rank) * self.stride(axis)
    }
}
