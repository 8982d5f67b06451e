//! The names of the [faults](Fault) that are not taken from a driver's own codes.

use crate::proto::Fault;

/// A fault that lasts is recorded again after this long.
pub const REPEAT_NS: u64 = 10_000_000_000;

/// A device no longer answers its driver.
pub const DEVICE_LOST: &str = "device lost";
/// A device's count of uncorrected memory errors has risen.
pub const UNCORRECTED_ERRORS: &str = "uncorrected errors";
/// A device waits for a reset to retire bad memory, or has failed to retire it.
pub const BAD_MEMORY: &str = "bad memory";
/// A busy device's clock is held down, by something other than its ordinary power limit.
pub const THROTTLED: &str = "throttled";
/// A busy device's PCIe link is narrower or slower than it can be.
pub const SLOW_LINK: &str = "slow link";
/// Processes that are not the job's use its device.
pub const SHARED: &str = "shared";
/// An RDMA port that was active is not, or has been down since it was last read.
pub const PORT_DOWN: &str = "port down";
/// An RDMA port runs below its earlier rate, or below that of all ports like it.
pub const SLOW_PORT: &str = "slow port";
/// An RDMA port has counted damaged packets.
pub const PORT_ERRORS: &str = "port errors";
/// An RDMA port has sent packets again.
pub const PORT_RETRIES: &str = "port retries";
/// An RDMA port has been told to slow down, or has had to drop packets.
pub const CONGESTION: &str = "congestion";
/// TCP has sent lost packets again.
pub const RETRANSMITS: &str = "retransmits";
/// TCP has timed out several times in a row.
pub const NO_ANSWER: &str = "no answer";
/// The other end has reset a connection that was in use.
pub const CONNECTION_RESET: &str = "connection reset";

/// The detail of an error that a driver lays to another process on the same device.
pub const OF_ANOTHER_PROCESS: &str = "in another process";

impl Fault {
    /// One that lasts, and concerns all processes.
    pub fn new(name: &str, part: &str, time_ns: u64) -> Self {
        Self { name: name.into(), part: part.into(), time_ns, ..Self::default() }
    }
}
