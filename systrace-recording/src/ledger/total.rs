//! The names of the row [totals](crate::proto::LedgerRow::totals) that readers rely on.

/// File calls that blocked, in a rank and its workers.
pub const IO_CALLS: &str = "io_calls";
/// The bytes that the blocking file calls asked for.
pub const IO_BYTES: &str = "io_bytes";
/// The time in the blocking file calls.
pub const IO_TIME: &str = "io_ns";
/// What interrupts took from a rank's threads while those had a CPU.
pub const INTERRUPT_TIME: &str = "interrupt_ns";
/// The kernels that a rank launched, other than those of collectives, as the bridge saw them run.
pub const KERNELS: &str = "kernels";
/// The time that the kernels ran.
pub const KERNEL_TIME: &str = "kernel_ns";
/// The time that samples found the stepping thread running in a launch. Readers move it to
/// `device_wait`, and leave [`LAUNCH_WAIT`] in its place.
pub const RUNNING_IN_LAUNCH: &str = "running_in_launch_ns";
/// The time that samples found the stepping thread blocked in a launch. Readers move it too.
pub const BLOCKED_IN_LAUNCH: &str = "blocked_in_launch_ns";
/// The part of `device_wait` that is estimated from samples in launches.
pub const LAUNCH_WAIT: &str = "launch_wait_ns";
/// The page faults of a rank that needed no disk. They are read about once a second.
pub const SOFT_FAULTS: &str = "soft_faults";
/// The time that a rank's threads ran in the kernel, which is read with those.
pub const SYSTEM_TIME: &str = "system_ns";
/// The totals that are measured without the `counters` window.
pub const ALWAYS_ON: [&str; 9] = [
    IO_CALLS,
    IO_BYTES,
    IO_TIME,
    INTERRUPT_TIME,
    KERNELS,
    KERNEL_TIME,
    LAUNCH_WAIT,
    SOFT_FAULTS,
    SYSTEM_TIME,
];
/// The CPU time of all a rank's threads. The `counters` window measures it on every host.
pub const CPU_TIME: &str = "cpu_ns";
