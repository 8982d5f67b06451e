//! One traced process, as `/proc` shows it. Everything here only reads, and with bounds.

mod code;
mod environ;
mod facts;
mod list;
mod memory;
mod resources;
mod thread_ids;
mod title;
pub mod tree;
mod wait;

use std::{
    collections::BTreeSet,
    io::Read as _,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

pub use code::{Mapping, mapping_at};
pub use environ::LiveEnvironment;
pub use list::ProcessList;
pub use memory::cgroup_path;
use procfs::{
    ProcResult,
    process::{Process, Stat},
};
pub use resources::{Usage, mount_of};
use systrace_common::torchscript::Locator;

pub use self::thread_ids::ThreadIds;
use crate::{python::Python, remote::Remote};

/// A handle to one process. It never refers to a later process with the same pid.
#[derive(Debug)]
pub struct Target {
    pub pid: u32,
    /// Its start time, rounded by [`tick_of`].
    pub start_ns: u64,
    /// Holds the process's folder in `/proc` open.
    process: Process,
    image: Mutex<Image>,
}

/// What is known of the program that a process runs.
#[derive(Clone, Debug, Default)]
pub struct Image {
    /// Its code mappings, in order.
    pub code: Arc<[Mapping]>,
    /// The [`Target::code_size`] that they were read at.
    code_size: Option<u64>,
    pub python: Option<Arc<Python>>,
    pub torchscript: Option<Locator>,
}

/// The kernel's functions that a blocked thread is in, innermost first.
pub type KernelStack = Arc<[Arc<str>]>;

/// A thread as it was when its process was adopted.
#[derive(Debug)]
pub struct ThreadState {
    pub tid: u32,
    pub name: String,
    pub runnable: bool,
}

/// Rounds a start time down to what `/proc` can tell apart.
pub fn tick_of(start_ns: u64) -> u64 {
    start_ns - start_ns % tick_ns()
}

/// The first word after `name` in `/proc/PID/status`. procfs's parser would refuse the whole file
/// if the process's name is not UTF-8.
fn status_field<'a>(status: &'a [u8], name: &str) -> Option<&'a str> {
    let mut lines = status.split(|&byte| byte == b'\n').flat_map(str::from_utf8);
    lines.find_map(|line| line.strip_prefix(name)?.split_whitespace().next())
}

fn tick_ns() -> u64 {
    1_000_000_000 / procfs::ticks_per_second()
}

impl Target {
    pub fn open(pid: u32) -> ProcResult<Self> {
        let process = Process::new(pid.cast_signed())?;
        let start_ns = process.stat()?.starttime * tick_ns();
        Ok(Self { pid, start_ns, process, image: Mutex::default() })
    }

    /// Opens `pid` only if it is still the process that started at `start_ns`.
    pub fn open_exactly(pid: u32, start_ns: u64) -> Option<Self> {
        Self::open(pid).ok().filter(|target| target.start_ns == tick_of(start_ns))
    }

    pub fn memory(&self) -> Remote {
        Remote::new(self.pid)
    }

    pub fn is_alive(&self) -> bool {
        self.code_size().is_some()
    }

    /// A number that changes when code is loaded or unloaded, and is far cheaper to read than
    /// the mappings. `None` once the process has exited.
    pub fn code_size(&self) -> Option<u64> {
        let status = match self.read("status", 16 << 10) {
            Ok(status) => status,
            Err(procfs::ProcError::NotFound(_)) => return None,
            Err(procfs::ProcError::Io(error, _)) if error.raw_os_error() == Some(libc::ESRCH) => {
                return None;
            }
            // A shortage in the daemon says nothing about the process.
            Err(_) => return Some(0),
        };
        let field = |name| status_field(&status, name);
        let kilobytes = |name| field(name).and_then(|value| value.parse().ok()).unwrap_or(0_u64);
        let has_exited = matches!(field("State:"), Some("Z" | "X"))
            && matches!(field("Threads:"), Some("0" | "1"));
        (!has_exited).then(|| kilobytes("VmExe:") + kilobytes("VmLib:"))
    }

    pub fn resident_bytes(&self) -> Option<u64> {
        let pages = self.process.statm().ok()?.resident;
        (pages > 0).then(|| pages * procfs::page_size())
    }

    /// Its minor and major page faults since it started.
    pub fn faults(&self) -> Option<[u64; 2]> {
        self.process.stat().ok().map(|stat| [stat.minflt, stat.majflt])
    }

    pub fn threads(&self) -> Vec<ThreadState> {
        let tasks = self.process.tasks().into_iter().flatten().flatten();
        let state = |Stat { pid, state, comm: name, .. }| {
            let thread = ThreadState { tid: pid.cast_unsigned(), name, runnable: state == 'R' };
            (!matches!(state, 'Z' | 'X')).then_some(thread)
        };
        tasks.flat_map(|task| task.stat()).filter_map(state).collect()
    }

    /// The code mappings as they were last read.
    pub fn code(&self) -> Arc<[Mapping]> {
        self.image().code.clone()
    }

    pub fn image(&self) -> MutexGuard<'_, Image> {
        self.image.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn tids(&self) -> BTreeSet<u32> {
        let tasks = self.process.tasks().into_iter().flatten().flatten();
        tasks.map(|task| task.tid.cast_unsigned()).collect()
    }

    pub fn has_thread(&self, tid: u32) -> bool {
        self.process.task_from_tid(tid.cast_signed()).is_ok()
    }

    pub fn kernel_stack(&self, tid: u32) -> KernelStack {
        let lines = self.read(&format!("task/{tid}/stack"), 16 << 10).unwrap_or_default();
        // As in `[<0>] do_nanosleep+0x5f/0x140`.
        let function = |line: &str| Some(line.split_once("] ")?.1.split_once('+')?.0.into());
        String::from_utf8_lossy(&lines).lines().filter_map(function).collect()
    }

    fn read(&self, name: &str, limit: u64) -> ProcResult<Vec<u8>> {
        let mut bytes = Vec::with_capacity(2048);
        self.process.open_relative(name)?.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_handle_is_to_one_process_only() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let target = Target::open(child.id()).unwrap();
        assert!(target.is_alive());
        assert!(Target::open_exactly(child.id(), target.start_ns + 1).is_some());
        assert!(Target::open_exactly(child.id(), target.start_ns + tick_ns()).is_none());
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(!target.is_alive());
    }
}
