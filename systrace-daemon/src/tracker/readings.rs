//! The counters of a process that are polled from `/proc`.

use systrace_recording::{Event, Kind, RESIDENT_MEMORY, proto::Level};

use crate::{
    clock,
    collectors::{MEMORY, TABLE},
    messages::Selection,
    target::Target,
};

const LEVEL_RESOLUTION_BYTES: u64 = 64 << 10;

/// Reads the counters of the collectors that are on.
pub fn counters(id: u32, target: &Target, selection: &Selection) -> impl Iterator<Item = Event> {
    let polls = TABLE.iter().filter(|it| selection.is_on(it.name)).filter_map(|it| it.poll);
    polls.flat_map(|poll| poll(target)).map(move |(name, unit, value)| {
        let kind = Kind::Counter { value: value as f64, unit: unit.into() };
        Event::new(id, 0, clock::now_ns(), name.into(), kind)
    })
}

/// The process's resident memory, if it has changed since `before`.
pub fn level(id: u32, target: &Target, selection: &Selection, before: &mut u64) -> Option<Level> {
    let bytes = selection.is_on(MEMORY).then(|| target.anonymous_bytes())??;
    (bytes.abs_diff(*before) >= LEVEL_RESOLUTION_BYTES).then_some(())?;
    let has_risen = bytes > std::mem::replace(before, bytes);
    let room_bytes = has_risen.then(|| target.memory_use()).flatten().map(|it| it.room());
    let (time_ns, pool) = (clock::now_ns(), RESIDENT_MEMORY.into());
    Some(Level { process: id, time_ns, pool, bytes, room_bytes, tensors: false })
}
