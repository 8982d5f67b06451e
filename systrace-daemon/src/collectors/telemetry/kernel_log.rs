//! The faults that drivers and the kernel write to its log.

use std::{
    fmt,
    fs::File,
    io::{self, BufRead as _, BufReader},
    path::Path,
    sync::mpsc::SyncSender,
    thread,
    time::Duration,
};

use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;
use systrace_recording::proto::Fault;

use super::Message;
use crate::clock;

/// The kernel refuses a read that has no room for a whole record.
const RECORD_BYTES: usize = 8192;
/// A higher priority is that of a line which a program has written to the log.
const LAST_KERNEL_PRIORITY: u32 = 7;
/// A line that was logged this shortly before the attach has the time at which it is read.
const RECENT_NS: u64 = 1_000_000_000;

/// A fault whose process is not known yet, nor its part if it has a `device`.
#[derive(Debug)]
pub struct Logged {
    pub fault: Fault,
    pub device: Option<DeviceName>,
    pub pid: Option<u32>,
}

/// What a driver calls a device.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum DeviceName {
    Bus(String),
    PhysicalId(u32),
}

impl fmt::Display for DeviceName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bus(address) => write!(out, "the device at {address}"),
            Self::PhysicalId(id) => write!(out, "the device with the physical id {id}"),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    name: String,
    #[serde(default)]
    part: String,
    pattern: String,
}

struct Patterns(Vec<(Regex, Line)>);

pub fn open(root: &Path) -> io::Result<File> {
    File::open(root.join("dev/kmsg"))
}

/// Reads the log from its start, since a job may be hung for what happened before the attach.
/// Returns once nobody listens.
pub fn follow(log: File, messages: &SyncSender<Message>) {
    let (patterns, start) = (Patterns::built_in(), clock::snapshot());
    let (mut log, mut record) = (BufReader::with_capacity(RECORD_BYTES, log), Vec::new());
    loop {
        record.clear();
        match log.read_until(b'\n', &mut record) {
            // The kernel has overwritten records that were not read yet, and goes on after them.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            Err(error) => return log::warn!("cannot read the kernel's log any more: {error}"),
            // Only a plain file has an end.
            Ok(0) => thread::sleep(Duration::from_millis(200)),
            Ok(_) => {}
        }
        let Some(mut logged) = patterns.parse(&record) else { continue };
        // The log's clock drifts, and stands still in a suspend.
        let logged_ns = logged.fault.time_ns;
        logged.fault.time_ns = match logged_ns.saturating_add(RECENT_NS) < start.monotonic_raw_ns {
            true => (logged_ns + start.boottime_ns).saturating_sub(start.monotonic_raw_ns),
            false => clock::now_ns(),
        };
        if messages.send(Message::Logged(logged)).is_err() {
            return;
        }
    }
}

impl Patterns {
    #[expect(clippy::unwrap_used, reason = "the file is built in, and every test reads it")]
    fn built_in() -> Self {
        #[derive(Deserialize)]
        struct Lines {
            line: Vec<Line>,
        }
        let file: Lines = toml::from_str(include_str!("../../../catalog/kernel_log.toml")).unwrap();
        let compile =
            |it: Line| (RegexBuilder::new(&it.pattern).unicode(false).build().unwrap(), it);
        Self(file.line.into_iter().map(compile).collect())
    }

    /// `record` is `PRIORITY,NUMBER,MICROSECONDS,FLAGS;TEXT`.
    fn parse(&self, record: &[u8]) -> Option<Logged> {
        let (header, text) = record.split_at(record.iter().position(|&byte| byte == b';')? + 1);
        let mut fields = str::from_utf8(header).ok()?.split(',');
        fields.next()?.parse().ok().filter(|it: &u32| *it <= LAST_KERNEL_PRIORITY)?;
        let time_ns = fields.nth(1)?.parse::<u64>().ok()?.checked_mul(1000)?;
        let (groups, line) =
            self.0.iter().find_map(|(regex, line)| Some((regex.captures(text)?, line)))?;
        let expand = |template: &str| {
            let mut text = Vec::new();
            groups.expand(template.as_bytes(), &mut text);
            String::from_utf8_lossy(&text).into_owned()
        };
        let fault =
            Fault { count: 1, ..Fault::new(&expand(&line.name), &expand(&line.part), time_ns) };
        let bus = Some(expand("$bus")).filter(|it| !it.is_empty()).map(DeviceName::Bus);
        let device = bus.or_else(|| expand("$id").parse().ok().map(DeviceName::PhysicalId));
        Some(Logged { fault, device, pid: expand("$pid").parse().ok() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn each_kind_of_line_gives_its_fault() {
        let patterns = Patterns::built_in();
        for (line, expected) in [
            (
                "NVRM: Xid (PCI:0000:00:06): 43, pid=1122, name=python, channel 0xb",
                "Xid 43 0000:00:06 1122",
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 48, pid='<unknown>', name=<unknown>",
                "Xid 48 0000:3b:00",
            ),
            (
                "NVRM: Xid (PCI:0000:3b:00): 79, pid=5, GPU has fallen off the bus.",
                "device lost 0000:3b:00",
            ),
            ("NVRM: GPU 0000:18:00.0: GPU has fallen off the bus.", "device lost 0000:18:00.0"),
            (
                "nvidia-nvswitch1: SXid (PCI:0000:10:00.0): 20034, Fatal, Link 1",
                "fatal SXid 20034 NVSwitch 1",
            ),
            (
                "nvidia-nvswitch3: SXid (PCI:0000:10:00.0): 12028, Non-fatal, Link 1",
                "SXid 12028 NVSwitch 3",
            ),
            (
                "amdgpu 0000:c3:00.0: amdgpu: [gfxhub0] no-retry page fault (src_id:0",
                "memory fault 0000:c3:00.0",
            ),
            ("amdgpu 0000:c3:00.0: amdgpu: GPU reset begin!", "reset 0000:c3:00.0"),
            (
                "amdgpu 0000:c3:00.0: {1}2 uncorrectable hardware errors detected in umc block",
                "uncorrected errors 0000:c3:00.0",
            ),
            (
                "amdgpu 0000:c3:00.0: amdgpu: 0 uncorrectable hardware errors detected in umc block",
                "",
            ),
            (
                "[ascend] [ERROR] [drv_soft_fault] [judge 204] <kworker/3:1:70,70> Heartbeat lost! (device_id=5; old_count=9;",
                "heartbeat lost #5",
            ),
            (
                "[ascend] [dms_module] [check 399] <a b:7:7> The device urgent heartbeat is lost! (device=12) ",
                "heartbeat lost #12",
            ),
            (
                "[ascend] [ERROR] [drv_pcie] [detected 111] <irq:7:7> Channel is blocked. (dev_id=1; aer",
                "PCIe error #1",
            ),
            (
                "[ascend] [drv_pcie] [reset 6385] <npu-smi:7:7> Device hot reset begin. (dev_id=2)",
                "reset #2",
            ),
            (
                "[ascend] [drv_pcie] [send 1239] <kworker/u385:0:152:152> Device is abnormal. (dev_id=5; msg_type=3",
                "",
            ),
            (
                "pcieport 0000:40:01.1: PCIe Bus Error: severity=Uncorrected (Fatal)",
                "PCIe error 0000:40:01.1",
            ),
            ("pcieport 0000:40:01.1: PCIe Bus Error: severity=Corrected, type=Physical", ""),
            ("mce: [Hardware Error]: Machine check events logged", "machine check the host"),
            (
                "EDAC MC0: 1 UE memory read error on DIMM",
                "uncorrected machine check the host's memory",
            ),
            ("I/O error, dev nvme0n1, sector 8 op 0x0:(READ)", "I/O error disk nvme0n1"),
            ("I/O error, dev loop3, sector 0 op 0x0:(READ)", ""),
            (
                "nfs: server files.example not responding, still trying",
                "server not responding the NFS server files.example",
            ),
            ("python[7]: segfault in NVRM: Xid (PCI:0000:00:06): 48,", ""),
        ] {
            let found = patterns.parse(format!("4,17,2500,-;{line}\n").as_bytes()).map(|it| {
                assert_eq!(it.fault.time_ns, 2_500_000);
                let pid = it.pid.map(|pid| format!(" {pid}")).unwrap_or_default();
                let part = match it.device {
                    Some(DeviceName::Bus(address)) => address,
                    Some(DeviceName::PhysicalId(id)) => format!("#{id}"),
                    None => it.fault.part,
                };
                format!("{} {part}{pid}", it.fault.name)
            });
            assert_eq!(found.unwrap_or_default(), expected, "{line}");
        }
    }

    #[test]
    fn a_line_that_a_program_has_written_or_that_is_cut_off_is_no_fault() {
        let patterns = Patterns::built_in();
        assert!(patterns.parse(b"12,1,1,-;NVRM: Xid (PCI:0000:3b:00): 48, x").is_none());
        assert!(patterns.parse(b"4,1,1,-;NVRM: Xid (PCI:0000:3b:00): 11").is_none());
    }

    #[test]
    fn no_record_gives_a_fault_with_text_that_is_not_plain() {
        let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() };
        let patterns = Patterns::built_in();
        proptest!(config, |(record in "[0-9,]{0,9}4,1,[0-9]{1,22},-;nfs: server .{0,9} not responding")| {
            let part = patterns.parse(record.as_bytes()).map(|it| it.fault.part).unwrap_or_default();
            prop_assert!(part.chars().all(|it| it == ' ' || it.is_ascii_graphic()));
        });
    }
}
