//! The facts about a process that discovery and the collectors ask for.

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt as _};

use procfs::process::{FDTarget, StatFlags};

use super::{Target, status_field, tick_ns};

const MAX_COMMAND_BYTES: u64 = 16 << 10;
const MAX_ENVIRONMENT_BYTES: u64 = 4 << 20;
const MAX_VALUE_CHARS: usize = 256;

/// Fields of `/proc/PID/stat`, which is read without touching the process's memory.
pub struct ProcessStat {
    pub start_ns: u64,
    pub parent: u32,
    /// The size of its address space.
    pub size: u64,
    pub is_kernel_thread: bool,
}

impl Target {
    /// `None` for a thread, and for a process that has exited.
    pub fn stat(pid: u32) -> Option<ProcessStat> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The process's name ends at the last parenthesis, and can hold any bytes.
        let rest = &stat[stat.iter().rposition(|&byte| byte == b')')? + 1..];
        let fields: Vec<_> = str::from_utf8(rest).ok()?.split_whitespace().collect();
        // Fields are numbered as in proc_pid_stat(5). A thread has -1 as its exit signal, field 38.
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        field(38).filter(|_| fields[0] != "Z" || field(20) > Some(1))?;
        Some(ProcessStat {
            start_ns: field(22)? * tick_ns(),
            parent: field(4)? as u32,
            size: field(23)?,
            is_kernel_thread: field(9)? & u64::from(StatFlags::PF_KTHREAD.bits()) != 0,
        })
    }

    /// The lines of its `cgroup` file.
    pub fn cgroups(&self) -> String {
        String::from_utf8_lossy(&self.read("cgroup", 16 << 10).unwrap_or_default()).into()
    }

    /// Its real user id.
    pub fn uid(&self) -> Option<u32> {
        status_field(&self.read("status", 16 << 10).ok()?, "Uid:")?.parse().ok()
    }

    /// Its command line, with spaces between the words.
    pub fn command_line(&self) -> Vec<u8> {
        let words = self.read("cmdline", MAX_COMMAND_BYTES).unwrap_or_default();
        words.into_iter().map(|byte| if byte == 0 { b' ' } else { byte }).collect()
    }

    /// An environment variable as it was at exec.
    pub fn initial_variable(&self, name: &str) -> Option<String> {
        let entries = self.read("environ", MAX_ENVIRONMENT_BYTES).ok()?;
        let value = entries
            .split(|&byte| byte == 0)
            .find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(String::from_utf8_lossy(value).trim().chars().take(MAX_VALUE_CHARS).collect())
    }

    /// Those of its whole network namespace.
    pub fn tcp_retransmits(&self) -> Option<u64> {
        // The `procfs` crate refuses this file unless the kernel has every counter that it knows.
        let text = fs::read_to_string(format!("/proc/{}/net/snmp", self.pid)).ok()?;
        let mut lines = text.lines().filter(|it| it.starts_with("Tcp:")).map(str::split_whitespace);
        let mut counters = lines.next()?.zip(lines.next()?);
        counters.find(|(name, _)| *name == "RetransSegs")?.1.parse().ok()
    }

    /// The inodes of its sockets.
    pub fn sockets(&self) -> BTreeSet<u64> {
        let descriptors = self.process.fd().into_iter().flatten().flatten();
        descriptors
            .filter_map(
                |it| if let FDTarget::Socket(inode) = it.target { Some(inode) } else { None },
            )
            .collect()
    }

    pub fn network_namespace(&self) -> String {
        let namespace = fs::metadata(format!("/proc/{}/ns/net", self.pid));
        namespace.map(|it| it.ino().to_string()).unwrap_or_default()
    }
}
