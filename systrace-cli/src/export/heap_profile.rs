//! A profile of allocations.

use anyhow::{Result, ensure};
use systrace_analysis::heap::{Grouping, Heaps};
use systrace_recording::{Recording, Space};

use super::profile::{Bytes, Drawing, Key, Profile, ProfileOptions};
use crate::{feed::feed, filter::Filter};

pub const NO_ALLOCATIONS: &str = "there are no such allocations. A job whose pools have stopped \
    growing makes none: record with --enable tensors to see each tensor";
const TYPES: [(&str, &str); 5] = [
    ("alloc_objects", "count"),
    ("alloc_space", "bytes"),
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
    ("peak_space", "bytes"),
];

pub fn of(
    recording: &Recording,
    filter: &Filter,
    options: ProfileOptions,
    which: Bytes,
) -> Result<Profile> {
    let mut heaps = Heaps::new(filter.steps.clone(), Grouping::Stacks);
    feed(recording, filter, &mut heaps)?;
    let mut profile = Profile::default();
    let mut overlaps = false;
    for (_, process, heap) in heaps.all(&recording.nodes) {
        let on_device =
            || heap.pools.iter().map(|usage| usage.pool).filter(|pool| pool.space == Space::Device);
        overlaps |=
            on_device().any(|pool| pool.is_tensors) && on_device().any(|pool| !pool.is_tensors);
        for site in &heap.sites {
            let (process, rank) = options.labels(process);
            let part = ("pool", heap.pools[site.pool].pool.to_string());
            let detail = site.stage.as_ref().map(|stage| ("stage", stage.to_string()));
            let frames = profile.number(site.stack.as_deref(), None);
            let (all, live, peak) = (site.allocated, site.live, heap.at_peak(site));
            let values = [all.blocks, all.bytes, live.blocks, live.bytes, peak.bytes];
            profile.add(Key { process, rank, part, detail, frames }, &values);
        }
    }
    ensure!(!profile.samples.is_empty(), NO_ALLOCATIONS);
    if overlaps {
        let overlap = "tensors lie inside the device's memory, so look at one `pool` at a time";
        crate::say("warning", overlap);
    }
    let (shown, title) = match which {
        Bytes::Allocated => (1, "Allocated memory"),
        Bytes::Live => (3, "Live memory"),
        Bytes::Peak => (4, "Memory at each pool's peak"),
    };
    let subtitle = "Of what was allocated during the recording. Python is green.".into();
    (profile.types, profile.shown) = (TYPES.into(), shown);
    profile.drawing = Drawing { title, subtitle, unit: ("bytes", 1) };
    let nodes = recording.nodes.iter();
    profile.start_ns = nodes.clone().map(|node| node.origin.realtime_ns).min().unwrap_or(0);
    profile.end_ns = nodes.map(|node| node.unix_ns(node.end_ns)).max().unwrap_or(0);
    Ok(profile)
}
