//! Events out of the ring buffer.

use std::{os::fd::AsFd as _, time::Duration};

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use bytemuck::{Pod, try_from_bytes};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use systrace_common::event::Header;

/// An event in the ring. Its header's kind says which layout it has.
#[derive(Clone, Copy, Debug)]
pub struct KernelEvent<'a> {
    pub header: Header,
    bytes: &'a [u8],
}

impl<'a> KernelEvent<'a> {
    /// `bytes` must be aligned to eight bytes, as the ring aligns them.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Some(Self { header: *try_from_bytes(bytes.get(..size_of::<Header>())?).ok()?, bytes })
    }

    /// The event as a `T`, unless it is too short for that.
    pub fn read<T: Pod>(&self) -> Option<&'a T> {
        try_from_bytes(self.bytes.get(..size_of::<T>())?).ok()
    }
}

pub struct Ring {
    events: RingBuf<MapData>,
    logger: EbpfLogger<&'static dyn log::Log>,
}

impl Ring {
    pub(super) fn new(events: Map, logger: EbpfLogger<&'static dyn log::Log>) -> Result<Self> {
        Ok(Self { events: events.try_into()?, logger })
    }

    /// Sleeps if the ring is empty, until the programs ask for attention or `timeout` passes.
    pub fn wait(&mut self, timeout: Duration) {
        self.logger.flush();
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        // A signal only cuts the sleep short.
        let _ = poll(&mut [PollFd::new(self.events.as_fd(), PollFlags::POLLIN)], timeout);
    }

    /// Hands out the events up to `until_ns`, and one later at most, so that a busy job cannot
    /// keep the caller here.
    pub fn drain(&mut self, until_ns: u64, mut handle: impl FnMut(KernelEvent<'_>)) {
        while let Some(item) = self.events.next() {
            let Some(event) = KernelEvent::parse(&item) else { continue };
            handle(event);
            if event.header.time_ns > until_ns {
                break;
            }
        }
    }
}
