//! The clocks. Every recorded time is `CLOCK_BOOTTIME`, which eBPF and the vendors' tools share.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use systrace_recording::proto::ClockSnapshot;

pub fn now_ns() -> u64 {
    read(ClockId::CLOCK_BOOTTIME)
}

/// The tightest of a few tries, since the thread can be preempted between two clocks.
pub fn snapshot() -> ClockSnapshot {
    let attempt = |_| {
        let before_ns = now_ns();
        let realtime_ns = read(ClockId::CLOCK_REALTIME);
        let monotonic_ns = read(ClockId::CLOCK_MONOTONIC);
        let monotonic_raw_ns = read(ClockId::CLOCK_MONOTONIC_RAW);
        let spread_ns = now_ns() - before_ns;
        let boottime_ns = before_ns + spread_ns / 2;
        (spread_ns, ClockSnapshot { boottime_ns, realtime_ns, monotonic_ns, monotonic_raw_ns })
    };
    (0..5).map(attempt).min_by_key(|&(spread_ns, _)| spread_ns).unwrap_or_default().1
}

fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock).expect("every supported kernel has these clocks");
    Duration::from(time).as_nanos() as u64
}

/// The CPU time that the calling thread has had.
pub fn thread_cpu_ns() -> u64 {
    read(ClockId::CLOCK_THREAD_CPUTIME_ID)
}
