//! A profile of allocations.

use std::io;

use anyhow::{Result, ensure};
use systrace_analysis::heap::Grouping;
use systrace_recording::{Event, Recording, Space};

use super::profile::{Bytes, Drawing, Key, Profile, ProfileOptions};
use crate::{
    feed::{Place, Sink, feed},
    filter::Filter,
    heaps::{Heaps, NO_ALLOCATIONS},
};

const TYPES: [(&str, &str); 5] = [
    ("alloc_objects", "count"),
    ("alloc_space", "bytes"),
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
    ("peak_space", "bytes"),
];

impl Sink for Heaps<'_> {
    fn takes_other_steps(&self) -> bool {
        true
    }

    fn other_step(&mut self, place: Place<'_>, event: &Event) {
        self.add_unwanted(place, event);
    }

    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()> {
        self.add(place, event);
        Ok(())
    }
}

pub fn of(
    recording: &mut Recording,
    filter: &Filter,
    options: ProfileOptions,
    which: Bytes,
) -> Result<Profile> {
    let mut heaps = Heaps::new(filter, Grouping::Stacks);
    feed(recording, filter, &mut heaps)?;
    let mut profile = Profile::default();
    let mut overlaps = false;
    for (_, process, heap) in heaps.all(&recording.jobs) {
        let on_device =
            || heap.pools.iter().map(|usage| usage.pool).filter(|pool| pool.space == Space::Device);
        overlaps |=
            on_device().any(|pool| pool.is_tensors) && on_device().any(|pool| !pool.is_tensors);
        for site in &heap.sites {
            let (process, rank) = options.labels(process);
            let key = Key {
                process,
                rank,
                part: ("pool", heap.pools[site.pool].pool.to_string()),
                detail: site.stage.as_ref().map(|stage| ("stage", stage.to_string())),
                frames: profile.number(site.stack.as_deref(), None),
            };
            let (all, live) = (site.allocated, site.live);
            profile.add(
                key,
                &[all.blocks, all.bytes, live.blocks, live.bytes, heap.at_peak(site).bytes],
            );
        }
    }
    ensure!(!profile.samples.is_empty(), NO_ALLOCATIONS);
    if overlaps {
        crate::say(
            "warning",
            "tensors lie inside the device's memory, so look at one `pool` at a time",
        );
    }

    let (shown, title) = match which {
        Bytes::Allocated => (1, "Allocated memory"),
        Bytes::Live => (3, "Live memory"),
        Bytes::Peak => (4, "Memory at each pool's peak"),
    };
    let subtitle = "Of what was allocated during the recording. Python is green.".into();
    (profile.types, profile.shown) = (TYPES.into(), shown);
    profile.drawing = Drawing { title, subtitle, unit: ("bytes", 1) };
    let jobs = recording.jobs.iter();
    profile.start_ns = jobs.clone().map(|job| job.origin.realtime_ns).min().unwrap_or(0);
    profile.end_ns = jobs.map(|job| job.unix_ns(job.end_ns)).max().unwrap_or(0);
    Ok(profile)
}
