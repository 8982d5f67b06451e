//! The offsets that the programs need, from the kernel's BTF.

use std::{fs, path::Path};

use anyhow::{Context as _, Result, anyhow};
use bytemuck::Zeroable as _;
use systrace_common::kernel::{
    FileLayout, PidNamespace, SchedLayout, SocketLayout, StackLayout, TaskLayout,
};

use super::{btf::Btf, host};

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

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
    /// Without this, waits cannot be explained.
    pub files: Result<FileLayout>,
    /// Without this, resets of connections are not seen.
    pub sockets: Result<SocketLayout>,
}

impl Layout {
    pub fn read(path: &Path) -> Result<Self> {
        let unusable = |error: &dyn std::fmt::Display| {
            anyhow!(
                "cannot read the kernel's BTF from {}: {error}. Use a kernel built with \
                 CONFIG_DEBUG_INFO_BTF=y, or give --btf a BTF file made for this very kernel",
                path.display()
            )
        };
        let bytes = fs::read(path).map_err(|error| unusable(&error))?;
        let btf =
            Btf::parse(&bytes).ok_or_else(|| unusable(&"it is not valid little-endian BTF"))?;
        let missing = |what: &str| {
            format!("the BTF in {} has no {what}: is it this kernel's?", path.display())
        };
        let at = |field| btf.offset(field).with_context(|| missing(field));

        // Some kernels are built without these fields. The programs take zero to mean absent.
        let both = |one, other| btf.offset(one).zip(btf.offset(other)).unwrap_or_default();

        let task = TaskLayout {
            pid: at("task_struct.pid")?,
            tgid: at("task_struct.tgid")?,
            // It had another name before Linux 5.5, and so in the kernels of RHEL 8.
            start_boottime: at("task_struct.real_start_time")
                .or_else(|_| at("task_struct.start_boottime"))?,
            signal: at("task_struct.signal")?,
            signal_live: at("signal_struct.live")?,
            exit_code: at("task_struct.exit_code")?,
            signal_oom: at("signal_struct.oom_mm")?,
        };
        let namespace = match host::pid_namespace() {
            None => PidNamespace::zeroed(),
            Some(inode) => PidNamespace {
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
                let (flags, name) = (at("task_struct.flags")?, at("task_struct.comm")?);
                let (queue, queue_throttles) =
                    both("task_struct.se.cfs_rq", "cfs_rq.throttle_count");
                Ok(SchedLayout { state, flags, cpu_time, name, queue, queue_throttles })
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
        let (reads, writes) = both("task_struct.ioac.syscr", "task_struct.ioac.syscw");
        let files = || {
            Ok(FileLayout {
                files: at("task_struct.files")?,
                table: at("files_struct.fdt")?,
                table_size: at("fdtable.max_fds")?,
                table_files: at("fdtable.fd")?,
                file_inode: at("file.f_inode")?,
                file_entry: at("file.f_path.dentry")?,
                file_mount: at("file.f_path.mnt")?,
                inode_mode: at("inode.i_mode")?,
                entry_parent: at("dentry.d_parent")?,
                entry_name: at("dentry.d_name.name")?,
                mount_public: at("mount.mnt")?,
                mount_root: at("mount.mnt.mnt_root")?,
                mount_parent: at("mount.mnt_parent")?,
                mount_point: at("mount.mnt_mountpoint")?,
                reads,
                writes,
            })
        };
        let sockets = || {
            Ok(SocketLayout {
                owner: at("sock.sk_socket")?,
                state: at("sock.__sk_common.skc_state")?,
                family: at("sock.__sk_common.skc_family")?,
                peer_v4: at("sock.__sk_common.skc_daddr")?,
                peer_v6: btf.offset("sock.__sk_common.skc_v6_daddr").unwrap_or(0),
                _reserved: 0,
            })
        };
        Ok(Self { task, namespace, stack: stack(), files: files(), sockets: sockets(), sched })
    }
}
