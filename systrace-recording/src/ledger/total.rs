//! The names of those of a row's [totals](crate::proto::LedgerRow::totals) that readers go by.

/// File calls that blocked, in a rank and its workers.
pub const IO_CALLS: &str = "io_calls";
/// The bytes that those asked for.
pub const IO_BYTES: &str = "io_bytes";
/// Their durations.
pub const IO_TIME: &str = "io_ns";
/// What interrupts took from a rank's threads while those had a CPU.
pub const INTERRUPT_TIME: &str = "interrupt_ns";
/// The kernels that a rank launched, other than those of collectives, as the bridge saw them run.
pub const KERNELS: &str = "kernels";
/// Their durations.
pub const KERNEL_TIME: &str = "kernel_ns";
/// Those that are not of the `counters` window.
pub const ALWAYS_ON: [&str; 6] =
    [IO_CALLS, IO_BYTES, IO_TIME, INTERRUPT_TIME, KERNELS, KERNEL_TIME];
/// The CPU time of all a rank's threads, which that window has on every host.
pub const CPU_TIME: &str = "cpu_ns";
