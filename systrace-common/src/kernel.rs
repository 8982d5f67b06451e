//! Byte offsets into kernel structures. rustc emits no CO-RE relocations, so the daemon looks
//! them up in the kernel's BTF and sets them as globals.

use bytemuck::{Pod, Zeroable};

/// What following a process needs.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TaskLayout {
    /// `task_struct.pid`
    pub pid: u32,
    /// `task_struct.tgid`
    pub tgid: u32,
    /// `task_struct.start_boottime`
    pub start_boottime: u32,
    /// `task_struct.signal`
    pub signal: u32,
    /// `signal_struct.live`
    pub signal_live: u32,
    /// `task_struct.exit_code`
    pub exit_code: u32,
    /// `signal_struct.oom_mm`
    pub signal_oom: u32,
}

/// What the scheduler's programs need besides [`TaskLayout`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SchedLayout {
    /// `task_struct.__state`, or `state` before Linux 5.14
    pub state: u32,
    /// `task_struct.flags`
    pub flags: u32,
    /// `task_struct.se.sum_exec_runtime`
    pub cpu_time: u32,
    /// `task_struct.comm`
    pub name: u32,
    /// `task_struct.se.cfs_rq`, or zero in a kernel that cannot throttle
    pub queue: u32,
    /// `cfs_rq.throttle_count`
    pub queue_throttles: u32,
}

/// What naming a descriptor's file needs.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct FileLayout {
    /// `task_struct.files`
    pub files: u32,
    /// `files_struct.fdt`
    pub table: u32,
    /// `fdtable.max_fds`
    pub table_size: u32,
    /// `fdtable.fd`
    pub table_files: u32,
    /// `file.f_inode`
    pub file_inode: u32,
    /// `file.f_path.dentry`
    pub file_entry: u32,
    /// `file.f_path.mnt`
    pub file_mount: u32,
    /// `inode.i_mode`
    pub inode_mode: u32,
    /// `dentry.d_parent`
    pub entry_parent: u32,
    /// `dentry.d_name.name`
    pub entry_name: u32,
    /// `mount.mnt`
    pub mount_public: u32,
    /// `mount.mnt.mnt_root`
    pub mount_root: u32,
    /// `mount.mnt_parent`
    pub mount_parent: u32,
    /// `mount.mnt_mountpoint`
    pub mount_point: u32,
    /// `task_struct.ioac.syscr`, or zero in a kernel that does not count
    pub reads: u32,
    /// `task_struct.ioac.syscw`, or zero in a kernel that does not count
    pub writes: u32,
}

/// What naming a connection's peer needs. It is all zero if the kernel lacks a field.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SocketLayout {
    /// `sock.sk_socket`
    pub owner: u32,
    /// `sock_common.skc_state`
    pub state: u32,
    /// `sock_common.skc_family`
    pub family: u32,
    /// `sock_common.skc_daddr`
    pub peer_v4: u32,
    /// `sock_common.skc_v6_daddr`, or zero in a kernel without IPv6
    pub peer_v6: u32,
    /// Keeps the size a multiple of eight.
    pub _reserved: u32,
}

/// What reading stacks needs besides [`TaskLayout`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct StackLayout {
    /// `task_struct.stack`
    pub stack: u32,
    /// `task_struct.thread.fsbase`, or `thread.uw.tp_value` on aarch64
    pub thread_pointer: u32,
    /// `task_struct.mm`
    pub mm: u32,
    /// `mm_struct.start_stack`
    pub mm_start_stack: u32,
    /// `task_struct.on_cpu`
    pub on_cpu: u32,
    /// `task_struct.nvcsw`
    pub voluntary_switches: u32,
    /// `task_struct.nivcsw`
    pub involuntary_switches: u32,
    /// `task_struct.group_leader`
    pub group_leader: u32,
    /// `task_struct.tasks`
    pub process_node: u32,
    /// `task_struct.thread_node`
    pub thread_node: u32,
    /// `signal_struct.thread_head`
    pub signal_threads: u32,
    /// `task_struct.utask`
    pub uprobe_task: u32,
    /// `uprobe_task.return_instances`
    pub diversions: u32,
    /// `return_instance.stack`
    pub diverted_stack: u32,
    /// `return_instance.orig_ret_vaddr`
    pub diverted_return: u32,
    /// `return_instance.next`
    pub next_diversion: u32,
}

/// What a daemon inside a pid namespace needs to number tasks as its `/proc` does.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PidNamespace {
    /// The namespace's inode number; zero for the initial one, which needs none of the rest.
    pub inode: u32,
    /// `task_struct.group_leader`
    pub group_leader: u32,
    /// `task_struct.thread_pid`
    pub thread_pid: u32,
    /// `pid.level`
    pub level: u32,
    /// `pid.numbers`
    pub numbers: u32,
    /// The size of `upid`
    pub upid_size: u32,
    /// `upid.nr`
    pub upid_nr: u32,
    /// `upid.ns`
    pub upid_ns: u32,
    /// `pid_namespace.ns.inum`
    pub ns_inode: u32,
}
