//! The keys of the event [`args`](crate::Event::args) that readers rely on.

/// What a failed call returned, or `exception`.
pub const STATUS: &str = "status";
/// On memory: the stage that the thread was in.
pub const STAGE: &str = "stage";
/// On memory: the stage was inferred, since nothing marked it.
pub const STAGE_ESTIMATED: &str = "stage_estimated";
/// On memory: the block is a tensor, and may lie inside a block that is counted too.
pub const TENSOR: &str = "tensor";
/// On an allocation: nothing showed whether it is the device's or the host's.
pub const SPACE_GUESSED: &str = "space_guessed";
/// On a failed allocation: the [name](crate::Space::name) of its space.
pub const SPACE: &str = "space";
/// On a failed allocation, a gauge or a device's work: the device.
pub const DEVICE: &str = "device";
/// On a launch: the kernel's name.
pub const KERNEL: &str = "kernel";
/// On a device's work: the vendor's number for its stream or queue.
pub const STREAM: &str = "stream";
/// On a device's work and its launch: the id that pairs the two.
pub const CORRELATION: &str = "correlation";
/// On an imported event: the tool that made the trace.
pub const IMPORTED: &str = "imported";
/// On the gauge of throttling: the reasons that the driver gives.
pub const REASONS: &str = "reasons";
/// On queued work: how long before its start it was submitted. That moment decides its step.
pub const QUEUED: &str = "queued_ns";
/// On a copy, collective or file call: its size.
pub const BYTES: &str = "bytes";
/// On a collective that only enqueues: the vendor's function. On a Python function: its number.
pub const CALL: &str = "call";
/// On a collective: how many elements it has.
pub const COUNT: &str = "count";
/// On a collective: the type of its elements.
pub const DTYPE: &str = "dtype";
/// On a collective: its communicator.
pub const GROUP: &str = "group";
/// On a collective that has no [`GROUP`]: a number that tells its communicator within its process.
pub const COMMUNICATOR: &str = "communicator";
/// How a [`GROUP`] starts that other ranks do not know by that name.
pub const LOCAL_GROUP: &str = "local-";
/// On a collective: the number of this process in its communicator.
pub const GROUP_RANK: &str = "group_rank";
/// On a collective: how many ranks its communicator has.
pub const GROUP_SIZE: &str = "group_size";
/// On the launch of a graph: its handle.
pub const GRAPH: &str = "graph";
/// On a collective: its number on its communicator.
pub const SEQ: &str = "seq";
/// On a collective: how often its [`SEQ`] may have missed some.
pub const GAPS: &str = "gaps";
/// On a send or receive: the other rank, as the communicator numbers it.
pub const PEER: &str = "peer";
/// On a wait: the stack of the thread that held the lock or the GIL.
pub const HOLDER_STACK: &str = "holder_stack";
/// Its stack has no native frames.
pub const STACK_PYTHON_ONLY: &str = "stack_python_only";
/// On a file call or a fault: the file.
pub const PATH: &str = "path";
/// On a span: what the thread holds exclusively meanwhile, such as the GIL.
pub const HOLDS: &str = "holds";
/// On an event from ftrace: the CPU that it happened on.
pub const CPU: &str = "cpu";
/// On a sample: the [name](crate::Inside::name) of what its stack shows it to be in.
pub const INSIDE: &str = "inside";
/// On a wait: the thread that held the lock or the GIL.
pub const HOLDER_TID: &str = "holder_tid";
/// On a collection: which generation it was of.
pub const GENERATION: &str = "generation";
/// On a collection: how many objects it freed.
pub const COLLECTED: &str = "collected";
/// On a collection: how many objects it could not free.
pub const UNCOLLECTABLE: &str = "uncollectable";
/// On a wait for a CPU: the job's cgroup had used up its quota.
pub const THROTTLED: &str = "throttled";
/// On a wait for a CPU: the process that had it last.
pub const NEIGHBOUR_PID: &str = "neighbour_pid";
/// On a wait for a CPU: the name of the process that had it last.
pub const NEIGHBOUR_PROCESS: &str = "neighbour_process";
/// On a wait for a CPU: the thread that had it last.
pub const NEIGHBOUR_TID: &str = "neighbour_tid";
/// On a wait for a CPU: the name of the thread that had it last.
pub const NEIGHBOUR_THREAD: &str = "neighbour_thread";
/// On a wait for a CPU: the cgroup of the process that had it last.
pub const NEIGHBOUR_CGROUP: &str = "neighbour_cgroup";
