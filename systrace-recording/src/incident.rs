//! The names and arguments of the instants that tell why a process has stopped or died.

use serde_variant::to_variant_name;

use crate::proto::Resource;

/// A signal was sent to the process. One from the process itself has the sender's stack.
pub const SIGNAL: &str = "signal";
/// An exception has reached the top of the main thread. Its stack is its traceback.
pub const UNCAUGHT_EXCEPTION: &str = "uncaught exception";
/// Python code formats an exception, or one in the chain that it prints.
pub const PRINTED_EXCEPTION: &str = "printed exception";
/// `sys.exit` or `os._exit`. While an exception is handled, it has that one's type and traceback.
pub const EXIT_CALL: &str = "exit call";
/// The four above.
pub const FAILURES: [&str; 4] = [SIGNAL, UNCAUGHT_EXCEPTION, PRINTED_EXCEPTION, EXIT_CALL];
/// A thread has been in one wait for a second. Its arguments say what for.
pub const LONG_WAIT: &str = "long wait";
/// A main thread was found waiting on a socket, whose [`ADDRESS`] this has.
pub const SOCKET_WAIT: &str = "socket wait";

/// On a signal: its number.
pub const NUMBER: &str = "number";
/// On an exception, or the abort that a C++ exception has led to: its type.
pub const TYPE: &str = "type";
/// On an exception, if the user has asked for that: its message.
pub const MESSAGE: &str = "message";
/// On an `OSError`: its number.
pub const ERRNO: &str = "errno";
/// The sender of a signal, the debugger of a thread, or the other end of a pipe. A signal that has
/// none is the kernel's.
pub const OTHER_PID: &str = "other_pid";
/// The name of that process.
pub const OTHER_NAME: &str = "other_name";
/// On a wait: one of the five values below.
pub const WAITS_FOR: &str = "waits_for";
/// A debugger has stopped the thread.
pub const DEBUGGER: &str = "debugger";
/// It reads or writes a pipe.
pub const PIPE: &str = "pipe";
/// It waits on a socket.
pub const SOCKET: &str = "socket";
/// It sleeps uninterruptibly, or in a call on a file.
pub const FILE: &str = "file";
/// It waits for a futex that only its own process can release, and that process is a fork.
pub const FUTEX_IN_FORK: &str = "futex_in_fork";
/// On a wait: the descriptor.
pub const DESCRIPTOR: &str = "descriptor";
/// On a wait for a descriptor: it writes.
pub const WRITES: &str = "writes";
/// On a wait for a socket: the address of its peer.
pub const ADDRESS: &str = "address";
/// On a wait for a file: the mount that has it.
pub const MOUNT: &str = "mount";

impl Resource {
    /// As it is written in JSON.
    pub fn name(self) -> &'static str {
        to_variant_name(&self).unwrap_or_default()
    }

    /// The keys under which a signal or an exception has the use of this resource and its limit.
    pub fn keys(self) -> [String; 2] {
        ["used", "limit"].map(|what| format!("{}_{what}", self.name()))
    }
}
