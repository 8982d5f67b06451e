//! What the figures of `systrace memory` leave out, and what could make them wrong.

use systrace_recording::{
    NodeRecording, Space,
    proto::{Change, Loss, Process, change::Mode, collector_status::State, loss::Cause},
};

use crate::heap::{Heap, Usage};

pub const NOTHING: &str = "no allocation was seen. A job whose pools have stopped growing makes \
    none: record with --enable tensors to see each tensor";
pub const REPLACING: &str = "blocks from before the recording were still being freed in its second \
    half, so new ones may only be taking their place. Record for longer";
const CACHED: &str = "frameworks cache device and pinned memory, so its stacks show who grew the \
    pool, not who keeps it";
const SINCE_ATTACH: &str = "live and peak bytes count only what was allocated during the recording";

/// Why bytes that look live may have been freed.
pub fn of_frees(
    node: &NodeRecording,
    process: &Process,
    heap: &Heap,
    is_damaged: bool,
) -> Vec<String> {
    let losses = |causes: &'static [Cause]| {
        let is_its = move |loss: &&Loss| {
            // Writes fail for a rank and its workers together.
            let owner = if loss.cause() == Cause::WriteFailed { process.lead } else { process.id };
            causes.contains(&loss.cause()) && loss.process == owner
        };
        node.losses.iter().filter(is_its).peekable()
    };
    let mut caveats = Vec::new();
    let mut dropped = losses(&[Cause::RingFull]);
    if dropped.peek().is_some() {
        let of_memory = dropped.filter(|loss| matches!(&*loss.collector, "memory" | "tensors"));
        let count = of_memory.fold(0_u64, |count, loss| count.saturating_add(loss.count));
        caveats.push(format!(
            "the ring buffer was full, and {count} allocations and frees are known to be lost. \
             A lost free looks like a leak: record again with a larger --ring-size"
        ));
    }
    if losses(&[Cause::WriteFailed]).peek().is_some() || is_damaged {
        caveats.push("part of the recording is missing, and may have held frees".into());
    }
    let was_interrupted = |collector: &str| {
        let mut modes =
            node.changes.iter().filter(|it| it.collector == collector).map(Change::mode);
        modes.any(|mode| mode == Mode::Off) && modes.any(|mode| mode == Mode::On)
    };
    if let Some(collector) = ["memory", "tensors"].into_iter().find(|name| was_interrupted(name)) {
        caveats
            .push(format!("`{collector}` was off for a while, and missed the frees of that time"));
    }
    if heap.anomalies.missed_frees > 0 {
        let count = heap.anomalies.missed_frees;
        caveats
            .push(format!("{count} addresses were allocated twice, so some frees were not seen"));
    }
    caveats
}

/// What holds for the figures of this process, in words that processes can share.
pub fn limits(node: &NodeRecording, process: &Process, heap: &Heap) -> Vec<String> {
    let cached = || heap.pools.iter().filter(|it| it.pool.space != Space::Host);
    let has = |is_tensors| cached().any(|it| it.pool.is_tensors == is_tensors);
    let was_asked = node.statuses_of(process.id).any(|status| status.collector == "tensors");
    let losses =
        || node.losses.iter().filter(|it| [process.id, process.lead].contains(&it.process));
    let is_lost = |cause| losses().any(|loss| loss.cause() == cause);
    let anomalies = heap.anomalies;
    let is_cached = has(false) && !has(true);
    let lacks_device = |it: &Usage| it.pool.space == Space::Device && it.pool.device.is_none();
    let mut sentences = Vec::new();
    let mut add = |holds: bool, sentence: &str| sentences.extend(holds.then(|| sentence.into()));
    add(is_cached && !was_asked, &format!("{CACHED}. Record with --enable tensors to see that"));
    add(is_cached && was_asked, &format!("{CACHED}, and no device tensor was seen"));
    add(has(false) && has(true), "tensors lie inside the device's memory: do not add the two");
    let has_closed = node.last_window("tensors").is_some_and(|open| open.end < node.end_ns);
    add(has_closed, "live tensors are those of the moment when that window closed");
    add(!heap.pools.is_empty(), SINCE_ATTACH);
    add(
        heap.pools.iter().any(lacks_device),
        "memory with no device number is from threads that were not seen to choose one",
    );
    add(is_lost(Cause::DiskCap), "the oldest allocations were deleted to stay within --max-disk");
    add(is_lost(Cause::StackShed), "some events have no stack, as there were too many at once");
    let has_unread = anomalies.unread > 0 || is_lost(Cause::ReturnMissed);
    add(has_unread, "some allocations could not be read, and are left out");
    add(
        anomalies.guessed_spaces > 0,
        "some allocations from HSA's pools may be the host's, and count as the device's",
    );
    sentences
}

pub fn blind_spots(node: &NodeRecording) -> impl Iterator<Item = String> {
    let statuses =
        node.statuses.values().filter(|status| matches!(&*status.collector, "memory" | "tensors"));
    statuses.filter_map(|status| match status.state() {
        State::Attached => status.late.then(|| {
            "a library was loaded during the recording, and what it allocated before it was probed is missing".into()
        }),
        _ => Some(crate::report::unseen::not_recorded(status)),
    })
}
