//! Visiting the events of one rank.

use std::{convert::Infallible, ops::Range};

use super::{Job, Stream};
use crate::{Event, device::Usage, proto::Process};

/// An event is written up to this long after its end, when it waits for its stack.
const LATENESS_NS: u64 = 6_000_000_000;

impl Job {
    /// Those events of `rank` in `times` that a [`Usage`] may have a use for.
    pub fn each_device_event(
        &self,
        rank: &Process,
        times: Range<u64>,
        mut visit: impl FnMut(&Event),
    ) {
        let written = times.start..times.end.saturating_add(LATENESS_NS);
        self.each_event_of(
            |it| it.lead() == Some(rank.lead),
            written,
            |event| {
                if event.process == rank.id
                    && Usage::takes(event)
                    && times.contains(&event.origin_ns())
                {
                    visit(event);
                }
            },
        );
    }

    /// The events of `rank` and its workers that overlap `times`.
    pub fn each_clue(&self, rank: &Process, times: Range<u64>, mut visit: impl FnMut(&Event)) {
        self.each_event(rank.id, times.start..times.end.saturating_add(LATENESS_NS), |event| {
            let end_ns = event.end_ns().unwrap_or(match event.role() {
                Some(_) => u64::MAX,
                None => event.start_ns.saturating_add(LATENESS_NS),
            });
            if event.start_ns < times.end && end_ns > times.start {
                visit(event);
            }
        });
    }

    /// Those that the daemon recorded.
    pub fn each_event(&self, lead: u32, times: Range<u64>, visit: impl FnMut(&Event)) {
        self.each_event_of(|it| it.lead() == Some(lead) && !it.is_imported(), times, visit);
    }

    fn each_event_of(
        &self,
        is_wanted: impl Fn(&Stream) -> bool,
        times: Range<u64>,
        mut visit: impl FnMut(&Event),
    ) {
        for stream in self.streams.iter().filter(|stream| is_wanted(stream)) {
            // The ledger's reader has told of the damage that it can see.
            let Ok(()) = stream.read_during::<Infallible>(
                self,
                times.clone(),
                &mut Vec::new(),
                |events, _| {
                    events.iter().for_each(&mut visit);
                    Ok(())
                },
            );
        }
    }
}
