//! Copying the current thread's stack. The daemon unwinds and names it.

use aya_ebpf::{
    macros::{map, perf_event, raw_tracepoint},
    maps::{Array, HashMap, LruHashMap},
    programs::{PerfEventContext, RawTracePointContext},
};
use bytemuck::{Pod, Zeroable};
use systrace_common::{
    event::{Header, Kind},
    process::{MAX_PROCESSES, STACKS_COUNTER},
    python::{Interpreter, MAX_FRAMES, MAX_THREADS, RawFrame},
    stack::{
        FRAMES_PER_PIECE, MAX_PAGES, PythonFrames, StackPage, StackStart, UserState, end_of_page,
        extent,
    },
    torchscript::{self, Locator, ScriptFrames},
};

use crate::{
    ring,
    switches::takes_stacks,
    sys::{self, REGISTERS, STACK_LAYOUT, UserMemory, kernel_word, read_kernel, verified_once},
    task::{Task, Thread},
};

/// Marks a stack that may have functions which the daemon has not seen. It is a flag in the
/// lowest bit of a frame's address.
const IS_NEW: u64 = 1;

/// A fingerprint takes five reads, and all else of a frame one. So code that has stayed in its
/// place is trusted to stay a little longer. Only other code that took the address within that
/// time, and stood at the same instruction, would be named wrongly.
const AGE_PER_TRUST: u64 = 16;
const MAX_TRUST_NS: u64 = 100_000_000;

const FINGERPRINT_BITS: u32 = 15;

/// By a hash of code, instruction and process. A hash map would cost as much as the reads.
#[map]
static FINGERPRINTS: Array<Trusted> = Array::with_max_entries(1 << FINGERPRINT_BITS, 0);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Trusted {
    /// The hash, mixed with the fingerprint so that the halves of two writes match nothing.
    check: u64,
    fingerprint: u64,
    since_ns: u64,
    until_ns: u64,
}

#[map]
pub static INTERPRETERS: HashMap<u32, Interpreter> = HashMap::with_max_entries(MAX_PROCESSES, 0);

#[map]
static TORCHSCRIPTS: HashMap<u32, Locator> = HashMap::with_max_entries(MAX_PROCESSES, 0);

/// Hashes of the chains of Python functions that the daemon has been shown.
#[map]
static KNOWN_STACKS: LruHashMap<u64, u8> = LruHashMap::with_max_entries(65536, 0);

/// Each task's Python thread state. This spares the search, which an idle thread's state can also break off: NUMA
/// balancing unmaps pages until they are used.
#[map]
static THREAD_STATES: LruHashMap<u64, u64> = LruHashMap::with_max_entries(65536, 0);

/// How far into a task's kernel stack its user registers are.
#[map]
static REGISTERS_AT: Array<u64> = Array::with_max_entries(1, 0);

/// Names live in the process's memory, and go when it does. So the daemon is woken for a stack
/// that may have new ones.
#[derive(Clone, Copy)]
pub enum Stack {
    Known,
    New,
}

#[derive(Clone, Copy)]
pub enum Depth {
    /// Python's frames, or the native ones of a thread that has none.
    Lines,
    Whole,
}

/// Linux 5.10 has no `bpf_task_pt_regs`, and the place depends on how the kernel was built. This
/// is attached to `sys_enter` for a moment, which is handed those very registers.
#[raw_tracepoint]
fn locate_registers(ctx: RawTracePointContext) {
    let stack = read_kernel::<u64>(sys::current_task(), STACK_LAYOUT.load().stack);
    if let (Some(at), Some(stack)) = (sys::only(&REGISTERS_AT), stack) {
        *at = ctx.arg::<u64>(0).wrapping_sub(stack);
    }
}

/// Runs on a timer on every CPU.
#[perf_event]
fn sample(_: PerfEventContext) {
    if let Some(thread) = Thread::current().filter(|_| !Task(sys::current_task()).is_exiting()) {
        let header = thread.header(Kind::SAMPLE);
        let depth = if thread.takes_native_sample() { Depth::Whole } else { Depth::Lines };
        let stack = send(&header, depth, STACKS_COUNTER);
        ring::send_after(stack, &header, thread.process, STACKS_COUNTER);
        thread.charge(STACKS_COUNTER, header.time_ns);
    }
}

impl Task {
    /// The address of its `pt_regs`.
    #[inline(always)]
    pub fn registers(self) -> Option<u64> {
        let at = *sys::only(&REGISTERS_AT).filter(|at| **at != 0)?;
        Some(read_kernel::<u64>(self.0, STACK_LAYOUT.load().stack)?.wrapping_add(at))
    }

    #[inline(always)]
    pub fn thread_pointer(self) -> u64 {
        kernel_word(self.0, STACK_LAYOUT.load().thread_pointer)
    }

    #[inline(always)]
    pub fn read_user_state(self, registers: u64, user: &mut UserState) {
        let layout = STACK_LAYOUT.load();
        let words = usize::from(REGISTERS.stack.max(REGISTERS.instruction)) + 1;
        sys::copy_kernel(&mut user.registers[..words], registers);
        user.thread_pointer = self.thread_pointer();
        user.main_stack = kernel_word(kernel_word(self.0, layout.mm), layout.mm_start_stack);
        let mut next: u64 = kernel_word(self.0, layout.uprobe_task);
        let mut link = layout.diversions;
        for diversion in &mut user.diversions {
            // A read that faults costs microseconds.
            next = if next == 0 { 0 } else { kernel_word(next, link) };
            if next == 0 {
                diversion.stack_pointer = 0;
                break;
            }
            diversion.stack_pointer = kernel_word(next, layout.diverted_stack);
            diversion.return_address = kernel_word(next, layout.diverted_return);
            link = layout.next_diversion;
        }
    }
}

/// Sends the current thread's stack, for the event of a collector's that will have `header`.
#[inline(always)]
pub fn send(header: &Header, depth: Depth, counter: u16) -> Stack {
    let Header { time_ns, pid, tid, drops, .. } = *header;
    let is_new = takes_stacks(counter) && send_stack(time_ns, pid, tid, drops, depth as u32) != 0;
    if is_new { Stack::New } else { Stack::Known }
}

/// Sends the Python frames of another thread of the same process, which has that `state`.
#[inline(always)]
pub fn send_lines_of(header: &Header, state: u64, counter: u16) -> Stack {
    let Header { time_ns, pid, tid, drops, .. } = *header;
    let is_new = takes_stacks(counter) && send_lines(time_ns, pid, tid, drops, state) != 0;
    if is_new { Stack::New } else { Stack::Known }
}

#[inline(always)]
pub fn innermost_frame(pid: u32, state: u64) -> u64 {
    // A read that faults costs microseconds.
    let interpreter = sys::get(&INTERPRETERS, &pid).filter(|_| state != 0);
    interpreter.map_or(0, |interpreter| interpreter.layout.innermost(&UserMemory, state))
}

/// Returns 1 if they are new.
#[inline(always)]
fn send_python(time_ns: u64, pid: u32, tid: u32, drops: u32, innermost: u64) -> u64 {
    let (mut next, mut any_new) = (innermost, 0);
    for _ in 0..MAX_FRAMES / FRAMES_PER_PIECE {
        if next == 0 {
            break;
        }
        next = send_frames(time_ns, pid, tid, drops, next);
        any_new |= next & IS_NEW;
        next &= !IS_NEW;
    }
    any_new
}

verified_once! {
    /// Returns 1 if the stack is new.
    fn send_stack(time_ns: u64, pid: u32, tid: u32, drops: u32, depth: u32) -> u64 {
        let innermost = innermost_frame(pid, python_thread(pid));
        let any_new = send_python(time_ns, pid, tid, drops, innermost);
        if (depth == Depth::Whole as u32 || innermost == 0) && ring::has_room_for_native_stack() {
            send_script_frames(time_ns, pid, tid, drops);
            send_native(time_ns, pid, tid, drops);
        }
        any_new
    }

    /// Sends Python frames only. Returns 1 if they are new.
    fn send_lines(time_ns: u64, pid: u32, tid: u32, drops: u32, state: u64) -> u64 {
        send_python(time_ns, pid, tid, drops, innermost_frame(pid, state))
    }

    /// The current thread's state in the interpreter of its process `pid`, or zero.
    pub fn python_thread(pid: u32) -> u64 {
        let Some(interpreter) = sys::get(&INTERPRETERS, &pid) else { return 0 };
        let (layout, task) = (&interpreter.layout, sys::current_task());
        let thread_pointer = Task(task).thread_pointer();
        let known = sys::copy(&THREAD_STATES, &task).unwrap_or(0);
        if known != 0 && layout.is_running_on(&UserMemory, known, thread_pointer) {
            return known;
        }
        match interpreter.thread(&UserMemory, thread_pointer, MAX_THREADS) {
            0 if known != 0 && layout.is_of(&UserMemory, known, thread_pointer) => known,
            0 => 0,
            found => {
                let _ = THREAD_STATES.insert(task, found, 0);
                found
            }
        }
    }

    /// Sends a piece from frame `first` on. Returns the frame after it or zero, and [`IS_NEW`].
    fn send_frames(time_ns: u64, pid: u32, tid: u32, drops: u32, first: u64) -> u64 {
        let Some(Interpreter { layout, .. }) = sys::get(&INTERPRETERS, &pid) else { return 0 };
        let (mut next, mut hash) = (first, u64::from(pid));
        let frame_head = layout.frame_head();
        let is_sent = ring::send_piece(|piece: &mut PythonFrames| {
            piece.header = Header { time_ns, pid, tid, kind: Kind::PYTHON_FRAMES, drops };
            // The ring's memory is in the daemon's cache. This fetches it all at once, where each
            // read below would wait for one line.
            piece.frames.iter_mut().for_each(|slot| slot.address = 0);
            for slot in &mut piece.frames {
                if next == 0 {
                    break;
                }
                let head = sys::copy_user_head(&mut piece.head, next, frame_head);
                let frame = layout.frame(&head, 0);
                let fingerprint = fingerprint(time_ns, pid, frame.code, frame.instruction) as u32;
                *slot = RawFrame { address: next, fingerprint, ..frame };
                hash = hash.rotate_left(7) ^ u64::from(fingerprint);
                next = layout.previous(&head, 0);
            }
            piece.next = next;
        });
        if !is_sent {
            return 0;
        }
        let is_new = KNOWN_STACKS.get_ptr(hash).is_none() && KNOWN_STACKS.insert(hash, 0, 0).is_ok();
        next & !IS_NEW | u64::from(is_new)
    }

    /// The fingerprint of `code`, which a frame is running at `instruction`.
    fn fingerprint(time_ns: u64, pid: u32, code: u64, instruction: u64) -> u64 {
        let mix = |word: u64| (word ^ word >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = mix(mix(code ^ u64::from(pid) << 40) ^ instruction);
        let index = (hash >> (u64::BITS - FINGERPRINT_BITS)) as u32;
        let Some(trusted) = sys::element(&FINGERPRINTS, index) else { return 0 };
        let known = trusted.fingerprint;
        if trusted.check == hash ^ known && time_ns < trusted.until_ns {
            return known;
        }
        let Some(Interpreter { layout, .. }) = sys::get(&INTERPRETERS, &pid) else { return 0 };
        let read = layout.fingerprint(&UserMemory, code).into();
        if trusted.check != hash ^ read || read == 0 {
            trusted.since_ns = time_ns;
        }
        let trust_ns = (time_ns.saturating_sub(trusted.since_ns) / AGE_PER_TRUST).min(MAX_TRUST_NS);
        (trusted.until_ns, trusted.fingerprint) = (time_ns + trust_ns, read);
        trusted.check = hash ^ read;
        read
    }

    /// Returns 1 if the thread is in TorchScript's interpreter, and there was room.
    fn send_script_frames(time_ns: u64, pid: u32, tid: u32, drops: u32) -> u64 {
        let Some(locator) = sys::get(&TORCHSCRIPTS, &pid) else { return 0 };
        let thread_pointer = Task(sys::current_task()).thread_pointer();
        let Some(frames) = locator.frames(&UserMemory, thread_pointer) else { return 0 };
        let fill = |piece: &mut ScriptFrames| {
            piece.header = Header { time_ns, pid, tid, kind: Kind::SCRIPT_FRAMES, drops };
            torchscript::read(&UserMemory, frames, &mut piece.frames);
        };
        ring::send_piece(fill).into()
    }

    /// Returns how many pages were sent.
    fn send_native(time_ns: u64, pid: u32, tid: u32, drops: u32) -> u64 {
        let task = Task(sys::current_task());
        let Some(registers) = task.registers() else { return 0 };
        let mut addresses = 0..0;
        ring::send_piece(|start: &mut StackStart| {
            start.header = Header { time_ns, pid, tid, kind: Kind::STACK_START, drops };
            let user = &mut start.user;
            task.read_user_state(registers, user);
            let stack_pointer = user.registers[usize::from(REGISTERS.stack)];
            addresses = extent(stack_pointer, user.thread_pointer, user.main_stack);
        });
        let (ids, mut address) = (u64::from(pid) << 32 | u64::from(tid), addresses.start);
        for page in 0..MAX_PAGES {
            if address >= addresses.end || send_page(time_ns, ids, drops, address, addresses.end) == 0 {
                return page as u64;
            }
            address = end_of_page(address);
        }
        MAX_PAGES as u64
    }

    /// Sends from `address` to the end of its page, or to `end`. The pid and the tid share `ids`, as
    /// there can be only five arguments. Returns 1 if there was room.
    fn send_page(time_ns: u64, ids: u64, drops: u32, address: u64, end: u64) -> u64 {
        let (pid, tid) = ((ids >> 32) as u32, ids as u32);
        let length = end_of_page(address).min(end).wrapping_sub(address);
        let fill = |piece: &mut StackPage| {
            piece.header = Header { time_ns, pid, tid, kind: Kind::STACK_PAGE, drops };
            piece.address = address;
            piece.is_read = sys::copy_user_part(&mut piece.bytes, address, length).into();
        };
        ring::send_piece(fill).into()
    }
}
