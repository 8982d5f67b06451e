//! Events out of the ring buffer.

use std::{ffi::CStr, os::fd::AsFd as _, time::Duration};

use anyhow::Result;
use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use bytemuck::{Pod, try_from_bytes};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use systrace_common::{
    activity::Activity,
    event::{
        Call, CallWithText, Collection, CountChange, Exit, Fork, Header, Kind, Neighbour, SwitchIn,
        SwitchOut, Wakeup,
    },
    stack::{PythonFrames, StackPage, StackStart},
    wait::{FileCall, FileReturn, Holder, Stall},
};

#[derive(Clone, Copy, Debug)]
pub struct KernelEvent<'a> {
    pub header: Header,
    pub payload: Payload<'a>,
}

/// See [`Kind`] for what each means.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    Fork {
        start_ns: u64,
        parent: u32,
    },
    Exec,
    ThreadExit,
    ProcessExit(&'a Exit),
    SwitchOut {
        runnable: bool,
        name: &'a [u8],
        switch: &'a SwitchOut,
    },
    Woken {
        is_throttled: bool,
    },
    Scheduled {
        previous: &'a Neighbour,
    },
    Stall(&'a Stall),
    Holder(&'a Holder),
    FileStall(&'a FileCall),
    FileCall(&'a FileCall),
    FileReturn(i64),
    Enter {
        call: &'a Call,
        text: Text<'a>,
    },
    Return {
        call: &'a Call,
    },
    ThreadStart,
    Sample,
    /// The header's kind says how the count changed.
    Count(&'a CountChange),
    Gc {
        is_begin: bool,
        collection: &'a Collection,
    },
    Activity(&'a Activity),
    /// Part of the stack of an event that is about to come.
    Piece(Piece<'a>),
}

/// A string of the process's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Text<'a> {
    /// Its start. Empty if it was not asked for, or not mapped in.
    pub bytes: &'a [u8],
    pub address: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Piece<'a> {
    Start(&'a StackStart),
    Page(&'a StackPage),
    Python(&'a PythonFrames),
}

impl<'a> KernelEvent<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header: Header = *start_of(bytes)?;
        let payload = match header.kind {
            Kind::FORK => start_of(bytes)
                .map(|&Fork { start_ns, parent, .. }| Payload::Fork { start_ns, parent })?,
            Kind::EXEC => Payload::Exec,
            Kind::THREAD_EXIT => Payload::ThreadExit,
            Kind::PROCESS_EXIT => Payload::ProcessExit(start_of(bytes)?),
            Kind::BLOCKED | Kind::PREEMPTED => Payload::SwitchOut {
                runnable: header.kind == Kind::PREEMPTED,
                switch: start_of(bytes)?,
                name: text_at(bytes, std::mem::offset_of!(SwitchOut, name)),
            },
            Kind::WOKEN => {
                Payload::Woken { is_throttled: start_of::<Wakeup>(bytes)?.is_throttled != 0 }
            }
            Kind::SCHEDULED => {
                Payload::Scheduled { previous: &start_of::<SwitchIn>(bytes)?.previous }
            }
            Kind::STALL => Payload::Stall(start_of(bytes)?),
            Kind::HOLDER => Payload::Holder(start_of(bytes)?),
            Kind::FILE_STALL => Payload::FileStall(start_of(bytes)?),
            Kind::FILE_CALL => Payload::FileCall(start_of(bytes)?),
            Kind::FILE_RETURN => Payload::FileReturn(start_of::<FileReturn>(bytes)?.value),
            Kind::ENTER => Payload::Enter {
                call: start_of(bytes)?,
                text: Text {
                    bytes: text_at(bytes, std::mem::offset_of!(CallWithText, text)),
                    address: start_of::<CallWithText>(bytes).map_or(0, |event| event.address),
                },
            },
            Kind::RETURN => Payload::Return { call: start_of(bytes)? },
            Kind::THREAD_START => Payload::ThreadStart,
            Kind::SAMPLE => Payload::Sample,
            Kind::CODE_TAKEN | Kind::CODE_DROPPED | Kind::CODE_JUMPED | Kind::CODE_FREED => {
                Payload::Count(start_of(bytes)?)
            }
            Kind::GC_BEGIN | Kind::GC_END => Payload::Gc {
                is_begin: header.kind == Kind::GC_BEGIN,
                collection: start_of(bytes)?,
            },
            Kind::ACTIVITY => Payload::Activity(start_of(bytes)?),
            Kind::STACK_START => Payload::Piece(Piece::Start(start_of(bytes)?)),
            Kind::STACK_PAGE => Payload::Piece(Piece::Page(start_of(bytes)?)),
            Kind::PYTHON_FRAMES => Payload::Piece(Piece::Python(start_of(bytes)?)),
            _ => return None,
        };
        Some(Self { header, payload })
    }
}

/// The ring aligns each event to eight bytes.
fn start_of<T: Pod>(bytes: &[u8]) -> Option<&T> {
    try_from_bytes(bytes.get(..size_of::<T>())?).ok()
}

fn text_at(bytes: &[u8], offset: usize) -> &[u8] {
    bytes
        .get(offset..)
        .and_then(|text| CStr::from_bytes_until_nul(text).ok())
        .map_or(&[], CStr::to_bytes)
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
