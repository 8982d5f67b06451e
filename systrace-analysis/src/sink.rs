//! What takes in the events of a recording, one at a time.

use std::io;

use systrace_recording::{
    Event, History, NodeRecording,
    proto::{Loss, Process},
};

use crate::heap::Heaps;

/// Where in a recording something happened.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Place<'a> {
    pub node: &'a NodeRecording,
    pub process: &'a Process,
    pub step: Option<u64>,
}

/// A process is known by the start of its recording and its id there.
pub type ProcessKey = (u64, u32);

/// Tells a process from those of all other nodes.
pub fn process_key(node: &History, process: &Process) -> ProcessKey {
    (node.origin.realtime_ns, process.id)
}

/// A consumer of events.
pub trait Sink {
    /// Whether it shows the numbers of collectives, which can take a pass of their own.
    const NUMBERS_COLLECTIVES: bool = false;
    /// Whether it wants the samples of a long wait one by one.
    const SPLITS_SAMPLES: bool = false;
    /// Events that are further than this from the end of their recording need not be read.
    const LOOKBACK_NS: u64 = u64::MAX;

    /// A sample may stand for [several](systrace_recording::Sample::count).
    fn event(&mut self, place: Place<'_>, event: &Event) -> io::Result<()>;

    /// The heaps that it keeps. They also need the allocations from before the wanted steps.
    fn heaps(&mut self) -> Option<&mut Heaps> {
        None
    }

    /// `process` is `None` for a loss that concerns the whole recording.
    fn loss(
        &mut self,
        _job: &NodeRecording,
        _process: Option<&Process>,
        _loss: &Loss,
    ) -> io::Result<()> {
        Ok(())
    }
}
