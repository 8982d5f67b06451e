//! System calls on files. A path is read at once, since the descriptor may soon be reused.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::Array,
    programs::RawTracePointContext,
};
use systrace_common::{
    event::{Header, Kind},
    process::{IO_CALLS_COUNTER, UNCOUNTED},
    wait::{FileCall, FileReturn, MAX_PATH, MAX_SYSCALLS, Subject},
};

use crate::{
    ring,
    sys::{self, FILE_LAYOUT, kernel_word, verified_once},
    task::{Task, Thread},
};

/// Folders and mounts that a path is followed through.
const MAX_PARTS: usize = 32;
const S_IFMT: u32 = 0o170_000;
const S_IFSOCK: u32 = 0o140_000;
const S_IFDIR: u32 = 0o040_000;
const S_IFCHR: u32 = 0o020_000;

/// What each system call is about, by its number. The loader fills it.
#[map]
static SYSCALLS: Array<Subject> = Array::with_max_entries(MAX_SYSCALLS, 0);

#[inline(always)]
pub fn subject(number: i64) -> Subject {
    SYSCALLS.get(number as u32).copied().unwrap_or(Subject::NONE)
}

/// Attached to `sys_enter`, and only in a window: every system call of the host pays for it.
#[raw_tracepoint]
fn file_call_entered(ctx: RawTracePointContext) {
    let Some(thread) = calling_on_a_file(ctx.arg(1)) else { return };
    let time_ns = sys::now_ns();
    if is_on_a_file() != 0 {
        send_call(time_ns, IO_CALLS_COUNTER.into());
    }
    thread.charge(IO_CALLS_COUNTER, time_ns);
}

#[raw_tracepoint]
fn file_call_returned(ctx: RawTracePointContext) {
    if Thread::current().is_some()
        && let Some(thread) = calling_on_a_file(Task(sys::current_task()).syscall().number)
    {
        let event = FileReturn { header: thread.header(Kind::FILE_RETURN), value: ctx.arg(1) };
        ring::send(&event, thread.process, UNCOUNTED);
        thread.charge(IO_CALLS_COUNTER, event.header.time_ns);
    }
}

#[inline(always)]
fn calling_on_a_file(number: i64) -> Option<Thread> {
    if let Subject::NONE | Subject::FUTEX = subject(number) { None } else { Thread::current() }
}

#[inline(always)]
fn has_descriptor(number: i64, is_blocked: bool) -> bool {
    let subject = subject(number);
    subject == Subject::DESCRIPTOR || (subject == Subject::CLOSE && !is_blocked)
}

/// The `struct file` behind one of the current thread's descriptors, or zero.
#[inline(always)]
fn file_of(descriptor: u64) -> u64 {
    let layout = FILE_LAYOUT.load();
    let table: u64 = kernel_word(kernel_word(sys::current_task(), layout.files), layout.table);
    if descriptor as u32 >= kernel_word(table, layout.table_size) {
        return 0;
    }
    kernel_word(kernel_word(table, layout.table_files), (descriptor as u32).wrapping_mul(8))
}

verified_once! {
    /// Returns 0 if the current system call is on a socket, a pipe, a device or the like.
    pub fn is_on_a_file() -> u64 {
        let task = Task(sys::current_task());
        let syscall = task.syscall();
        if !has_descriptor(syscall.number, !task.can_run()) {
            return 1;
        }
        let (layout, file) = (FILE_LAYOUT.load(), file_of(syscall.arguments[0]));
        let entry: u64 = kernel_word(file, layout.file_entry);
        let is_named = kernel_word::<u64>(entry, layout.entry_parent) != entry;
        match kernel_word::<u32>(kernel_word(file, layout.file_inode), layout.inode_mode) & S_IFMT {
            0 | S_IFSOCK | S_IFCHR => 0,
            kind => (is_named || kind == S_IFDIR).into(),
        }
    }

    /// Sends the current system call for the collector with `counter`. Returns 1 if there was room.
    pub fn send_call(time_ns: u64, counter: u32) -> u64 {
        let Some(thread) = Thread::current() else { return 0 };
        let is_blocked = counter != u32::from(IO_CALLS_COUNTER);
        let kind = if is_blocked { Kind::FILE_STALL } else { Kind::FILE_CALL };
        let fill = |call: &mut FileCall| {
            let (task, layout) = (Task(sys::current_task()), FILE_LAYOUT.load());
            call.header = Header { time_ns, ..thread.header(kind) };
            (call.syscall, call.length, call.is_whole) = (task.syscall(), 0, 0);
            let count = |at| if at == 0 { 0 } else { kernel_word::<u64>(task.0, at) };
            call.finished = count(layout.reads).wrapping_add(count(layout.writes));
            let [first, second, _] = call.syscall.arguments;
            match subject(call.syscall.number) {
                _ if has_descriptor(call.syscall.number, is_blocked) => write_path(call, file_of(first)),
                Subject::PATH => call.length = sys::copy_user_text(&mut call.path, first),
                Subject::PATH_AT => call.length = sys::copy_user_text(&mut call.path, second),
                _ => {}
            }
        };
        ring::send_in_place(fill, thread.process, counter as u16).into()
    }
}

/// `bpf_d_path` is not available in a tracepoint.
#[inline(always)]
fn write_path(call: &mut FileCall, file: u64) {
    let layout = FILE_LAYOUT.load();
    let mut entry: u64 = kernel_word(file, layout.file_entry);
    let mut mount =
        kernel_word::<u64>(file, layout.file_mount).wrapping_sub(layout.mount_public.into());
    for _ in 0..MAX_PARTS {
        if entry == kernel_word(mount, layout.mount_root) {
            let parent: u64 = kernel_word(mount, layout.mount_parent);
            if parent == mount {
                call.is_whole = 1;
                break;
            }
            (entry, mount) = (kernel_word(mount, layout.mount_point), parent);
        } else if call.length as usize <= MAX_PATH {
            sys::append_name(call, kernel_word(entry, layout.entry_name));
            entry = kernel_word(entry, layout.entry_parent);
        }
    }
}
