//! The few system calls that aya does not wrap.

#![expect(unsafe_code, reason = "raw bpf() and perf_event_open() calls")]

use std::{
    ffi::CStr,
    fs, io, mem,
    os::fd::{AsRawFd as _, BorrowedFd, FromRawFd as _, OwnedFd},
};

use aya_obj::generated::{bpf_attr, bpf_cmd, perf_event_attr, perf_type_id::PERF_TYPE_BREAKPOINT};
use nix::errno::Errno;

use super::Trap;

const UPROBE_TYPE: &str = "/sys/bus/event_source/devices/uprobe/type";
const UPROBE_SEMAPHORE_SHIFT: u32 = 32;
const HW_BREAKPOINT_W: u32 = 2;
const PERF_FORMAT_TIMES_AND_GROUP: u64 = 0b1011;
const PERF_FLAG_FD_CLOEXEC: libc::c_ulong = 8;
const PERF_EVENT_IOC_SET_BPF: libc::Ioctl = libc::_IOW::<u32>(b'$' as u32, 8);

pub fn zeroed_attributes() -> bpf_attr {
    // SAFETY: the union holds only integers, and the kernel wants the unused ones zero.
    unsafe { mem::zeroed() }
}

/// # Safety
///
/// `command` must return a descriptor, and the pointers in `attributes` must be valid for it.
pub unsafe fn bpf_open(command: bpf_cmd, attributes: &bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the command and its attributes.
    unsafe { own(libc::syscall(libc::SYS_bpf, command as u32, attributes, size_of::<bpf_attr>())) }
}

/// Runs a raw tracepoint program once, on this thread.
pub fn run(program: BorrowedFd<'_>, argument: u64) -> io::Result<()> {
    let mut attributes = zeroed_attributes();
    attributes.test.prog_fd = program.as_raw_fd().cast_unsigned();
    attributes.test.ctx_in = &raw const argument as u64;
    attributes.test.ctx_size_in = size_of_val(&argument) as u32;
    let command = bpf_cmd::BPF_PROG_TEST_RUN as u32;
    // SAFETY: the argument outlives the call, which writes only to the attributes.
    let status = unsafe {
        libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size_of::<bpf_attr>())
    };
    Ok(Errno::result(status).map(drop)?)
}

/// Runs `program` whenever thread `tid` writes the four bytes at `address`, and with `inherit`,
/// also the threads that it goes on to start. That needs Linux 5.13: plain inheritance would
/// follow into child processes, where the address means something else.
pub fn watch(
    program: BorrowedFd<'_>,
    tid: u32,
    address: u64,
    inherit: bool,
) -> io::Result<OwnedFd> {
    let mut attributes = event_attributes(PERF_TYPE_BREAKPOINT as u32);
    attributes.bp_type = HW_BREAKPOINT_W;
    attributes.__bindgen_anon_1.sample_period = 1;
    attributes.__bindgen_anon_3.bp_addr = address;
    attributes.__bindgen_anon_4.bp_len = 4;
    attributes.set_exclude_kernel(1);
    attributes.set_exclude_hv(1);
    attributes.set_inherit(inherit.into());
    attributes.set_inherit_thread(inherit.into());
    attributes.set_remove_on_exec(inherit.into());
    // SAFETY: the attributes hold no pointer.
    set_program(unsafe { perf_event_open(&mut attributes, tid, None) }?, program)
}

/// Runs `program` whenever process `pid` reaches `trap` in `file`. aya cannot give the kernel a
/// semaphore to raise.
pub fn uprobe(program: BorrowedFd<'_>, pid: u32, file: &CStr, trap: Trap) -> io::Result<OwnedFd> {
    let kind = fs::read_to_string(UPROBE_TYPE)?.trim().parse().map_err(io::Error::other)?;
    let mut attributes = event_attributes(kind);
    attributes.config = trap.semaphore << UPROBE_SEMAPHORE_SHIFT;
    attributes.__bindgen_anon_3.uprobe_path = file.as_ptr() as u64;
    attributes.__bindgen_anon_4.probe_offset = trap.offset;
    // SAFETY: the path outlives the call.
    set_program(unsafe { perf_event_open(&mut attributes, pid, None) }?, program)
}

/// Counts an event of thread `tid`, in the group of `leader` if there is one. Reading a leader
/// gives the size of its group, the times for which it was enabled and running, and the counts.
pub fn open_counter(
    kind: u32,
    event: u64,
    tid: u32,
    leader: Option<BorrowedFd<'_>>,
) -> io::Result<OwnedFd> {
    let mut attributes = event_attributes(kind);
    attributes.config = event;
    attributes.read_format = PERF_FORMAT_TIMES_AND_GROUP;
    // SAFETY: the attributes hold no pointer.
    unsafe { perf_event_open(&mut attributes, tid, leader) }
}

fn event_attributes(kind: u32) -> perf_event_attr {
    // SAFETY: as in `zeroed_attributes`.
    let zeroed = unsafe { mem::zeroed() };
    perf_event_attr { size: size_of::<perf_event_attr>() as u32, type_: kind, ..zeroed }
}

/// # Safety
///
/// `attributes` and the pointers in them must be valid.
unsafe fn perf_event_open(
    attributes: *mut perf_event_attr,
    tid: u32,
    leader: Option<BorrowedFd<'_>>,
) -> io::Result<OwnedFd> {
    let (any_cpu, group) = (-1, leader.map_or(-1, |leader| leader.as_raw_fd()));
    let (call, flags) = (libc::SYS_perf_event_open, PERF_FLAG_FD_CLOEXEC);
    // SAFETY: the caller vouches for the attributes, and the call returns a descriptor.
    unsafe { own(libc::syscall(call, attributes, tid, any_cpu, group, flags)) }
}

fn set_program(event: OwnedFd, program: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    // SAFETY: the request takes a descriptor by value.
    let status =
        unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()) };
    Ok(Errno::result(status).map(|_| event)?)
}

/// # Safety
///
/// `result` must be an error or a new descriptor.
unsafe fn own(result: libc::c_long) -> io::Result<OwnedFd> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as i32) })?)
}
