//! What the daemon's own processes use.

use procfs::process::Process;

#[derive(Clone, Copy, Default)]
pub struct OwnCost {
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
}

/// Adds up this process, its recorders and their symbol servers, but not a job that it started.
pub fn measure() -> OwnCost {
    let mut cost = OwnCost::default();
    let program = std::fs::read_link("/proc/self/exe").ok();
    let mut left = Vec::from_iter(Process::myself().ok());
    while let Some(process) = left.pop() {
        let Some(stat) = process.stat().ok().filter(|_| process.exe().ok() == program) else {
            continue;
        };
        let reaped = stat.cutime.saturating_add(stat.cstime).unsigned_abs();
        cost.cpu_seconds +=
            (stat.utime + stat.stime + reaped) as f64 / procfs::ticks_per_second() as f64;
        cost.resident_bytes += stat.rss * procfs::page_size();
        let children = process
            .tasks()
            .into_iter()
            .flatten()
            .flatten()
            .flat_map(|it| it.children().unwrap_or_default());
        left.extend(children.filter_map(|pid| Process::new(pid.cast_signed()).ok()));
    }
    cost
}
