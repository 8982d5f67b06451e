//! The one part of systrace that runs inside a job, and only if the job's environment names it.
//!
//! The vendor's runtime loads it. It sleeps until the daemon sets a probe on it, and then passes
//! the vendor's activity records through that. `docs/activity.md` has the rules that it keeps to.

#![expect(unsafe_code, reason = "all that it does is talk to C libraries")]

mod counting;
mod cupti;
mod foreign;
mod mspti;
mod outbox;
mod probe;
mod rocprofiler;
mod worker;

use std::ops::Range;

use systrace_common::activity::{Record, Sort};

/// One vendor's interface for profilers. An error is a reason for the user.
trait Vendor: Send {
    /// Makes the vendor produce records.
    fn start(&mut self) -> Result<(), String>;

    /// Hands complete records to the [`outbox`]. After an error, the vendor counts as stopped.
    fn flush(&mut self) -> Result<(), String>;

    /// Hands the last records over, and stops producing them.
    fn stop(&mut self);

    /// Its hardware counters, if those can be read only from inside the job.
    fn counters(&mut self) -> Option<&mut dyn counting::Counters> {
        None
    }
}

const INTERFACE_TAKEN: &str = "another profiler in the job holds the vendor's interface";

const COPY: &[u8] = b"copy";
const FILL: &[u8] = b"fill";
const HOST_TO_DEVICE: &[u8] = b"copy host_to_device";
const DEVICE_TO_HOST: &[u8] = b"copy device_to_host";
const DEVICE_TO_DEVICE: &[u8] = b"copy device_to_device";

/// Whether a CUDA or HIP function of that name gives the device work.
fn launches(name: &[u8]) -> bool {
    let has = |part: &[u8]| name.windows(part.len()).any(|window| window == part);
    has(b"Launch") || (has(b"Memcpy") || has(b"Memset")) && !has(b"Graph")
}

fn work(sort: Sort, times: Range<u64>, device: u32, stream: impl Into<u64>) -> Record {
    let Range { start: start_ns, end: end_ns } = times;
    Record { sort, start_ns, end_ns, place: device, stream: stream.into(), ..Record::default() }
}

fn launch(times: Range<u64>, thread: u32, correlation: u64) -> Record {
    Record { correlation, ..work(Sort::LAUNCH, times, thread, 0_u64) }
}
