//! Copying the current thread's stack. The daemon unwinds and names it.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::{map, perf_event, raw_tracepoint},
    maps::{Array, HashMap, LruHashMap},
    programs::{PerfEventContext, RawTracePointContext},
};
use systrace_common::{
    event::{Header, Kind},
    process::{MAX_PROCESSES, STACKS_COUNTER},
    python::{Interpreter, MAX_FRAMES, RawFrame},
    stack::{
        FRAMES_PER_PIECE, MAX_PAGES, PAGE_BYTES, PythonFrames, StackPage, StackStart, UserState,
        extent,
    },
};

use crate::{
    ring,
    sys::{self, REGISTERS, STACK_LAYOUT, UserMemory, read_kernel},
    task::{Task, Thread},
};

#[map]
pub static INTERPRETERS: HashMap<u32, Interpreter> = HashMap::with_max_entries(MAX_PROCESSES, 0);

/// Hashes of the chains of Python functions that the daemon has been shown.
#[map]
static FAMILIAR: LruHashMap<u64, u8> = LruHashMap::with_max_entries(65536, 0);

/// How far into a task's kernel stack its user registers are.
#[map]
static REGISTERS_AT: Array<u64> = Array::with_max_entries(1, 0);

/// Names live in the process's memory, and go when it does. So the daemon is woken for a stack
/// that may have new ones.
#[derive(Clone, Copy)]
pub enum Stack {
    Familiar,
    Novel,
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
        ring::send_after(send(&header, true), &header, thread.process, STACKS_COUNTER);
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
        read_kernel(self.0, STACK_LAYOUT.load().thread_pointer).unwrap_or(0)
    }

    #[inline(always)]
    pub fn read_user_state(self, registers: u64, user: &mut UserState) {
        let layout = STACK_LAYOUT.load();
        let words = usize::from(REGISTERS.stack.max(REGISTERS.instruction)) + 1;
        sys::copy_kernel(&mut user.registers[..words], registers);
        user.thread_pointer = self.thread_pointer();
        user.main_stack = read_kernel(self.0, layout.mm)
            .and_then(|mm| read_kernel(mm, layout.mm_start_stack))
            .unwrap_or(0);
    }
}

/// Sends the current thread's stack, for the event that will have `header`.
#[inline(always)]
pub fn send(header: &Header, with_native: bool) -> Stack {
    let Some(registers) = Task(sys::current_task()).registers() else { return Stack::Familiar };
    let hash = send_python(header);
    if with_native || hash == 0 {
        send_native(header, registers);
    }
    if hash != 0 && FAMILIAR.get_ptr(hash).is_none() {
        let _ = FAMILIAR.insert(hash, 0, BPF_NOEXIST.into());
        return Stack::Novel;
    }
    Stack::Familiar
}

/// The current thread's state in `interpreter`, or zero.
#[inline(never)]
pub fn python_thread(interpreter: &Interpreter) -> u64 {
    interpreter.thread(&UserMemory, Task(sys::current_task()).thread_pointer())
}

/// Returns a hash of the functions, or zero if there are none.
#[inline(never)]
fn send_python(header: &Header) -> u64 {
    let Some(interpreter) = sys::get(&INTERPRETERS, &header.pid) else { return 0 };
    let layout = &interpreter.layout;
    let mut next = layout.innermost(&UserMemory, python_thread(interpreter));
    let mut hash = 0_u64;
    for _ in 0..MAX_FRAMES / FRAMES_PER_PIECE {
        if next == 0 {
            break;
        }
        let fill = |piece: &mut PythonFrames| {
            piece.header = Header { kind: Kind::PYTHON_FRAMES, ..*header };
            for slot in &mut piece.frames {
                if next == 0 {
                    slot.address = 0;
                    break;
                }
                let frame = layout.frame(&UserMemory, next);
                let fingerprint = layout.fingerprint(&UserMemory, frame.code);
                *slot = RawFrame { fingerprint, ..frame };
                hash = hash.rotate_left(7) ^ u64::from(fingerprint ^ header.pid);
                next = layout.previous(&UserMemory, next);
            }
            piece.next = next;
            true
        };
        if !ring::send_piece(fill) {
            break;
        }
    }
    hash
}

#[inline(never)]
fn send_native(header: &Header, registers: u64) {
    let mut addresses = 0..0;
    ring::send_piece(|StackStart { header: its_header, user }| {
        *its_header = Header { kind: Kind::STACK_START, ..*header };
        Task(sys::current_task()).read_user_state(registers, user);
        let stack_pointer = user.registers[usize::from(REGISTERS.stack)];
        addresses = extent(stack_pointer, user.thread_pointer, user.main_stack);
        true
    });
    for page in 0..MAX_PAGES {
        let address = addresses.start.wrapping_add((page * PAGE_BYTES) as u64);
        let fill = |piece: &mut StackPage| {
            piece.header = Header { kind: Kind::STACK_PAGE, ..*header };
            piece.address = address;
            sys::copy_user(&mut piece.bytes, address)
        };
        if address >= addresses.end || !ring::send_piece(fill) {
            break;
        }
    }
}
