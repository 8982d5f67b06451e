//! The kinds of hangs and deaths.

use schemars::JsonSchema;
use serde::Serialize;

use crate::Action;

/// Divides the causes `hang` and `rank_exit` further.
#[derive(Clone, Copy, Debug, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FailureKind {
    /// A rank has left out a collective.
    MissingCollective,
    /// It has called one that the others do not.
    ExtraCollective,
    /// It has called one with another number of elements.
    SizeMismatch,
    /// It has called one with another type of elements.
    TypeMismatch,
    /// It has called one on another group.
    WrongGroup,
    /// It has called them in another order.
    WrongOrder,
    /// The ranks call different collectives, and nothing shows how that came about.
    Mismatch,
    /// A rank has left out a backward pass.
    SkippedBackward,
    /// Its loader has ended before the others'.
    OutOfData,

    /// It waits for a lock.
    Lock,
    /// It waits for a lock that was held when its process was forked.
    ForkedLock,
    /// It waits for the other end of a pipe.
    Pipe,
    /// It waits for the peer of a socket.
    Socket,
    /// It looks for a file again and again.
    Polling,
    /// It is in a debugger.
    Debugger,
    /// A signal or the freezer has stopped it.
    Suspended,
    /// It waits for a worker that is dead or stuck.
    Worker,
    /// It waits in a call on a file, or uninterruptibly.
    BlockedIo,
    /// Its device does not get through its work.
    Device,
    /// It works for longer than the others can wait.
    Busy,
    /// It gets nowhere for another reason.
    Stuck,
    /// All ranks wait, and none departs from the others.
    AllWaiting,

    /// A part of the machine has failed. This is a kind of hang and of death.
    MachineFault,
    /// Nothing has come from a node since the job stopped. This is a kind of hang and of death.
    SilentNode,

    /// A device has stopped one of the job's kernels for an error in it.
    KernelError,
    /// A Python exception.
    Exception,
    /// An uncaught C++ exception.
    CxxException,
    /// A signal that the process has caused itself.
    FatalSignal,
    /// A signal from another process, to one rank or worker.
    Killed,
    /// A signal from outside, to the launcher or to all ranks.
    JobStopped,
    /// The kernel's OOM killer.
    OutOfMemory,
    /// An allocation on a device has failed.
    DeviceOutOfMemory,
    /// A call has failed for want of shared memory, disk, descriptors, threads or mappings.
    Exhausted,
    /// A rank has exited in good order while others still needed it.
    EarlyExit,
    /// Nothing more is known of it.
    Exit,
}

impl FailureKind {
    /// What helps against it, unless more is known.
    pub(crate) fn action(self) -> Action {
        use FailureKind::*;
        match self {
            MissingCollective | ExtraCollective | SizeMismatch | TypeMismatch | WrongGroup
            | WrongOrder | Mismatch | SkippedBackward | OutOfData | Lock | ForkedLock
            | KernelError | Exception | CxxException | FatalSignal | OutOfMemory
            | DeviceOutOfMemory | Exhausted | EarlyExit => Action::FixCode,
            Worker | Device | AllWaiting | Killed => Action::Restart,
            Pipe | Socket | Polling | Debugger | Suspended | BlockedIo | Busy | Stuck
            | MachineFault | SilentNode | JobStopped | Exit => Action::None,
        }
    }
}
