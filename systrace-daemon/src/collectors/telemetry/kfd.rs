//! KFD's stream of events on one AMD device: faults, throttling, resets and evictions.

use std::{
    fs::File,
    io::{self, Read as _, Write as _},
    os::fd::{AsRawFd as _, FromRawFd as _},
    path::Path,
};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::reader::Incident;

pub const THERMAL: &str = "thermal throttling";
/// `AMDKFD_IOC_SMI_EVENTS`.
const SUBSCRIBE: libc::c_ulong = 0xc008_4b1f;
const VM_FAULT: u32 = 1;
const THERMAL_THROTTLE: u32 = 2;
const PRE_RESET: u32 = 3;
const POST_RESET: u32 = 4;
const QUEUE_EVICTION: u32 = 9;
const QUEUE_RESTORE: u32 = 10;
const ALL_PROCESSES: u32 = 64;
/// More than the driver keeps.
const BUFFER_BYTES: usize = 16 << 10;

pub struct Events(File);

impl Events {
    #[expect(unsafe_code, reason = "no crate has this ioctl")]
    pub fn open(kfd: &Path, gpu_id: u32) -> io::Result<Self> {
        let kfd = File::options().read(true).write(true).open(kfd)?;
        let mut id_and_descriptor = [gpu_id, 0];
        // SAFETY: it reads the first word, and on success has put a new descriptor in the second.
        let mut stream = unsafe {
            if libc::ioctl(kfd.as_raw_fd(), SUBSCRIBE, &raw mut id_and_descriptor) != 0 {
                return Err(io::Error::last_os_error());
            }
            File::from_raw_fd(id_and_descriptor[1].cast_signed())
        };
        let events = (VM_FAULT..=POST_RESET).chain([QUEUE_EVICTION, QUEUE_RESTORE, ALL_PROCESSES]);
        let mask: u64 = events.map(|event| 1 << (event - 1)).sum();
        stream.write_all(&mask.to_ne_bytes())?;
        fcntl(&stream, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self(stream))
    }

    /// Those that have no time of their own get `now_ns`.
    pub fn read(&mut self, now_ns: u64) -> Vec<Incident> {
        let mut bytes = vec![0; BUFFER_BYTES];
        let length = self.0.read(&mut bytes).unwrap_or(0);
        String::from_utf8_lossy(&bytes[..length])
            .lines()
            .filter_map(|it| parse(it, now_ns))
            .collect()
    }
}

fn parse(line: &str, now_ns: u64) -> Option<Incident> {
    let hexadecimal = |text| u32::from_str_radix(text, 16).ok();
    let mut words = line.split_whitespace();
    let (name, time_ns, pid) = match hexadecimal(words.next()?)? {
        VM_FAULT => ("memory fault", now_ns, Some(hexadecimal(words.next()?.split(':').next()?)?)),
        THERMAL_THROTTLE => (THERMAL, now_ns, None),
        PRE_RESET => ("reset", now_ns, None),
        POST_RESET => ("reset done", now_ns, None),
        // The restore was only put off.
        QUEUE_RESTORE if line.ends_with(" R") => return None,
        event @ (QUEUE_EVICTION | QUEUE_RESTORE) => {
            let name = if event == QUEUE_EVICTION { "queues evicted" } else { "queues restored" };
            let time_ns = words.next()?.parse().ok()?;
            (name, time_ns, Some(words.next()?.strip_prefix('-')?.parse().ok()?))
        }
        _ => return None,
    };
    Some(Incident { time_ns, name: name.into(), pid })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_kernels_lines_and_skips_others() {
        let read = |line| parse(line, 5).map(|it| (it.name, it.time_ns, it.pid));
        assert_eq!(read("1 4d2:python 3"), Some(("memory fault".into(), 5, Some(1234))));
        assert_eq!(read("9 777 -1234 a1b2 3"), Some(("queues evicted".into(), 777, Some(1234))));
        assert_eq!(read("a 888 -1234 a1b2 0"), Some(("queues restored".into(), 888, Some(1234))));
        assert_eq!(read("3 2 job timeout"), Some(("reset".into(), 5, None)));
        assert_eq!(["", "9 777", "5 1 -2 @3", "a 8 -2 a1 R"].map(read), [None, None, None, None]);
    }
}
