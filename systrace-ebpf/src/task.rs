//! Kernel tasks, and which of them are followed.

use aya_ebpf::{helpers::bpf_get_current_pid_tgid, macros::map, maps::HashMap};
use systrace_common::{
    event::{Header, Kind},
    process::{Followed, MAX_PROCESSES},
    wait::Syscall,
};

use crate::sys::{
    self, PID_NAMESPACE, Process, REGISTERS, SCHED_LAYOUT, TASK_LAYOUT, kernel_word, read_kernel,
};

#[map]
pub static PROCESSES: HashMap<u32, Followed> = HashMap::with_max_entries(MAX_PROCESSES, 0);

/// How deep the daemon's own pid namespace can be nested.
const MAX_NAMESPACE_LEVEL: u32 = 4;
const TASK_RUNNING: u32 = 0;
const TASK_UNINTERRUPTIBLE: u32 = 2;
const PF_EXITING: u32 = 0x4;

/// The address of a `task_struct`.
#[derive(Clone, Copy)]
pub struct Task(pub u64);

impl Task {
    #[inline(always)]
    pub fn pid(self) -> Option<u32> {
        let namespace = PID_NAMESPACE.load();
        if namespace.inode == 0 {
            return read_kernel(self.0, TASK_LAYOUT.load().tgid);
        }
        Self(read_kernel(self.0, namespace.group_leader)?).number_in_namespace()
    }

    #[inline(always)]
    pub fn tid(self) -> Option<u32> {
        if PID_NAMESPACE.load().inode == 0 {
            return read_kernel(self.0, TASK_LAYOUT.load().pid);
        }
        self.number_in_namespace()
    }

    #[inline(always)]
    pub fn can_run(self) -> bool {
        kernel_word::<u32>(self.0, SCHED_LAYOUT.load().state) == TASK_RUNNING
    }

    /// Whether it sleeps uninterruptibly, which a stopped or traced task does not.
    #[inline(always)]
    pub fn is_in_deep_sleep(self) -> bool {
        kernel_word::<u32>(self.0, SCHED_LAYOUT.load().state) & TASK_UNINTERRUPTIBLE != 0
    }

    #[inline(always)]
    pub fn is_idle(self) -> bool {
        kernel_word::<u32>(self.0, TASK_LAYOUT.load().pid) == 0
    }

    #[inline(always)]
    pub fn is_throttled(self) -> bool {
        let layout = SCHED_LAYOUT.load();
        layout.queue != 0
            && kernel_word::<u32>(kernel_word(self.0, layout.queue), layout.queue_throttles) != 0
    }

    #[inline(always)]
    pub fn copy_name(self, into: &mut [u8; 16]) {
        sys::copy_kernel(into, self.0.wrapping_add(SCHED_LAYOUT.load().name.into()));
    }

    #[inline(always)]
    pub fn syscall(self) -> Syscall {
        let registers = self.registers().unwrap_or(0);
        let read = |index: u8| kernel_word::<u64>(registers, 8 * u32::from(index));
        let argument = |index: usize| read(REGISTERS.arguments[index]);
        let number = (read(REGISTERS.syscall) as i32).into();
        Syscall { arguments: [argument(0), argument(1), argument(2)], number }
    }

    /// A thread still runs and switches after its exit event, and would look alive forever.
    #[inline(always)]
    pub fn is_exiting(self) -> bool {
        kernel_word::<u32>(self.0, SCHED_LAYOUT.load().flags) & PF_EXITING != 0
    }

    /// `bpf_get_ns_current_pid_tgid` serves only the current task, and fails for one in a deeper
    /// namespace, so this walks the task's numbers itself.
    #[inline(always)]
    fn number_in_namespace(self) -> Option<u32> {
        let layout = PID_NAMESPACE.load();
        let pid: u64 = read_kernel(self.0, layout.thread_pid)?;
        let deepest: u32 = read_kernel(pid, layout.level)?;
        for level in 1..MAX_NAMESPACE_LEVEL + 1 {
            if level > deepest {
                break;
            }
            let upid = pid + u64::from(layout.numbers + level * layout.upid_size);
            let namespace = read_kernel(upid, layout.upid_ns)?;
            if read_kernel::<u32>(namespace, layout.ns_inode)? == layout.inode {
                return read_kernel(upid, layout.upid_nr);
            }
        }
        None
    }
}

/// A thread of a followed process.
#[derive(Clone, Copy)]
pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    pub process: Process,
}

impl Thread {
    #[inline(always)]
    pub fn of(task: Task) -> Option<Self> {
        let pid = task.pid()?;
        let process = Process::live(&PROCESSES, pid)?;
        Some(Self { pid, tid: task.tid()?, process })
    }

    #[inline(always)]
    pub fn current() -> Option<Self> {
        if PID_NAMESPACE.load().inode != 0 {
            return Self::of(Task(sys::current_task()));
        }
        let ids = bpf_get_current_pid_tgid();
        let pid = (ids >> 32) as u32;
        Some(Self { pid, tid: ids as u32, process: Process::live(&PROCESSES, pid)? })
    }

    /// Notes that a collector's program, which began at `since_ns`, has run for it.
    #[inline(always)]
    pub fn charge(self, counter: u16, since_ns: u64) {
        self.process.count_hit(counter, sys::now_ns().wrapping_sub(since_ns) as u32);
    }

    #[inline(always)]
    pub fn header(self, kind: Kind) -> Header {
        let Self { pid, tid, process } = self;
        Header { time_ns: sys::now_ns(), pid, tid, kind, drops: process.drops() }
    }
}
