//! The offsets that the programs need, from the kernel's BTF.

use std::{fs, os::unix::fs::MetadataExt as _, path::Path};

use anyhow::{Context as _, Result, anyhow};
use bytemuck::Zeroable as _;
use systrace_common::kernel::{PidNamespace, SchedLayout, StackLayout, TaskLayout};

use super::btf::Btf;

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
/// `PROC_PID_INIT_INO`, which is the same on every kernel.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

const THREAD_POINTER: &str = if cfg!(target_arch = "x86_64") {
    "task_struct.thread.fsbase"
} else {
    "task_struct.thread.uw.tp_value"
};

pub struct Layout {
    pub task: TaskLayout,
    pub namespace: PidNamespace,
    /// Without this, scheduler events and stacks are lost.
    pub sched: Result<SchedLayout>,
    /// Without this, stacks and all that watchpoints see are lost.
    pub stack: Result<StackLayout>,
}

impl Layout {
    pub fn read(path: &Path) -> Result<Self> {
        let unusable = |error: &dyn std::error::Error| {
            anyhow!(
                "cannot read the kernel's BTF from {}: {error}. Use a kernel built with \
                 CONFIG_DEBUG_INFO_BTF=y, or give --btf a BTF file made for this very kernel",
                path.display()
            )
        };
        let bytes = fs::read(path).map_err(|error| unusable(&error))?;
        let btf = Btf::parse(&bytes).map_err(|error| unusable(&error))?;
        let missing = |what: &str| {
            format!("the BTF in {} has no {what}: is it this kernel's?", path.display())
        };
        let at = |field| btf.offset(field).with_context(|| missing(field));

        let task = TaskLayout {
            pid: at("task_struct.pid")?,
            tgid: at("task_struct.tgid")?,
            start_boottime: at("task_struct.start_boottime")?,
            signal: at("task_struct.signal")?,
            signal_live: at("signal_struct.live")?,
        };
        let namespace = match fs::metadata("/proc/self/ns/pid").map(|namespace| namespace.ino()) {
            // A kernel without pid namespaces has no such file.
            Ok(INITIAL_PID_NAMESPACE) | Err(_) => PidNamespace::zeroed(),
            Ok(inode) => PidNamespace {
                inode: inode as u32,
                group_leader: at("task_struct.group_leader")?,
                thread_pid: at("task_struct.thread_pid")?,
                level: at("pid.level")?,
                numbers: at("pid.numbers")?,
                upid_size: btf.size("upid").with_context(|| missing("upid"))?,
                upid_nr: at("upid.nr")?,
                upid_ns: at("upid.ns")?,
                ns_inode: at("pid_namespace.ns.inum")?,
            },
        };
        let sched =
            at("task_struct.__state").or_else(|_| at("task_struct.state")).and_then(|state| {
                let cpu_time = at("task_struct.se.sum_exec_runtime")?;
                Ok(SchedLayout { state, flags: at("task_struct.flags")?, cpu_time })
            });
        let stack = || {
            sched.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            Ok(StackLayout {
                stack: at("task_struct.stack")?,
                thread_pointer: at(THREAD_POINTER)?,
                mm: at("task_struct.mm")?,
                mm_start_stack: at("mm_struct.start_stack")?,
                on_cpu: at("task_struct.on_cpu")?,
                voluntary_switches: at("task_struct.nvcsw")?,
                involuntary_switches: at("task_struct.nivcsw")?,
                group_leader: at("task_struct.group_leader")?,
                process_node: at("task_struct.tasks")?,
                thread_node: at("task_struct.thread_node")?,
                signal_threads: at("signal_struct.thread_head")?,
                uprobe_task: at("task_struct.utask")?,
                diversions: at("uprobe_task.return_instances")?,
                diverted_stack: at("return_instance.stack")?,
                diverted_return: at("return_instance.orig_ret_vaddr")?,
                next_diversion: at("return_instance.next")?,
            })
        };
        Ok(Self { task, namespace, stack: stack(), sched })
    }
}
