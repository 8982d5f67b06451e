//! What a rank asks of its device in one step.

use crate::{Job, layout::Axis};

/// What a host's thread is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Load,
    Forward,
    Backward,
    Update,
    Evaluate,
    Save,
    Collect,
    SyncFile,
    ExtraWork,
    Preempted,
    /// In a collective on the CPU.
    WaitForPeers,
    /// In a launch, because the device's queue is full.
    WaitInLaunch,
    Synchronize,
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Kernel {
        part_of: Activity,
        ms: f64,
    },
    Collective(Axis),
    /// To the next stage, or backward to the one before. It does not wait for the receiver.
    Send {
        is_forward: bool,
    },
    Receive {
        is_forward: bool,
    },
}

/// The step of a pipeline's `stage`, in the one-forward-one-backward schedule.
pub fn of_stage(job: &Job, stage: u32) -> Vec<Op> {
    let Job { layout, work, .. } = job;
    let (is_first, is_last) = (stage == 0, stage + 1 == layout.stages);
    let weight = if is_last && !is_first { work.last_stage } else { 1.0 };
    let forward_ms = weight * work.compute_ms / f64::from(3 * work.layers * work.microbatches);
    let collective = |axis| (layout.size(axis) > 1).then_some(Op::Collective(axis));
    // HSDP reduces each layer's shard across the replicas, and DDP all gradients at the end.
    let is_sharded = layout.shards > 1;
    let pass = |is_forward: bool| {
        let (receives, sends) =
            if is_forward { (!is_first, !is_last) } else { (!is_last, !is_first) };
        let (part_of, ms) = if is_forward {
            (Activity::Forward, forward_ms)
        } else {
            (Activity::Backward, 2.0 * forward_ms)
        };
        let layer = [
            collective(Axis::Shards),
            collective(Axis::Experts),
            Some(Op::Kernel { part_of, ms }),
            collective(Axis::Experts),
            collective(Axis::Tensor),
            collective(Axis::Shards).filter(|_| !is_forward),
            collective(Axis::Replicas).filter(|_| !is_forward && is_sharded),
        ];
        let layers = (0..work.layers).flat_map(move |_| layer.into_iter().flatten());
        (receives.then_some(Op::Receive { is_forward }).into_iter())
            .chain(layers)
            .chain(sends.then_some(Op::Send { is_forward }))
    };

    let ahead = (layout.stages - 1 - stage).min(work.microbatches);
    let passes = (0..ahead)
        .map(|_| true)
        .chain((ahead..work.microbatches).flat_map(|_| [true, false]))
        .chain((0..ahead).map(|_| false));
    let update = Op::Kernel { part_of: Activity::Update, ms: work.optimizer_ms };
    let reduction = collective(Axis::Replicas).filter(|_| !is_sharded);
    passes.flat_map(pass).chain(reduction).chain([update]).collect()
}
