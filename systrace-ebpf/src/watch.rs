//! The handler of all hardware watchpoints.

use aya_ebpf::{
    macros::{map, perf_event},
    maps::HashMap,
    programs::PerfEventContext,
};
use bytemuck::Zeroable as _;
use systrace_common::{
    event::{Collection, CountChange, Header, Kind},
    probe::SiteKey,
    process::{GC_COUNTER, MAX_PROCESSES, PYTHON_COUNTER, UNCOUNTED},
    python::Memory as _,
    watch::{Reference, Subject, Watch},
};

use crate::{
    ring,
    stack::{self, Depth, INTERPRETERS, Stack},
    sys::{self, REGISTERS, UserMemory, kernel_word, read_kernel},
    task::{Task, Thread},
};

/// Native frames are most of a stack's cost. Writes that come faster than this get Python's alone.
const NATIVE_STACK_INTERVAL_NS: u64 = 10_000_000;

/// An inherited watchpoint can lose its cookie, so it goes by process and address.
#[map]
static WATCHES: HashMap<SiteKey, Watch> = HashMap::with_max_entries(4 * MAX_PROCESSES, 0);

#[perf_event]
fn watch(ctx: PerfEventContext) {
    let Some(thread) = Thread::current() else { return };
    let (header, address) = (thread.header(Kind::SAMPLE), sys::event_address(&ctx));
    let Some(watch) = sys::get_mut(&WATCHES, &SiteKey { address, pid: thread.pid.into() }) else {
        return;
    };
    handle(thread, header, address, watch);
    thread.charge(counter_of(watch), header.time_ns);
}

#[inline(always)]
fn counter_of(watch: &Watch) -> u16 {
    if watch.subject == Subject::COLLECTING { GC_COUNTER } else { PYTHON_COUNTER }
}

#[inline(always)]
fn handle(thread: Thread, header: Header, address: u64, watch: &mut Watch) -> Option<()> {
    let registers = Task(sys::current_task()).registers()?;
    let writer = read_kernel(registers, u32::from(REGISTERS.instruction) * 8)?;
    let value = written(address, registers, writer)?;
    let change = value.wrapping_sub(core::mem::replace(&mut watch.value, value)).cast_signed();

    let mut event = CountChange { header, code: address, writer, ..CountChange::zeroed() };
    event.header.kind = match (watch.subject, value, change) {
        (Subject::COLLECTING, 0, _) => Kind::GC_END,
        (Subject::COLLECTING, ..) => Kind::GC_BEGIN,
        (Subject::CODE, 0, _) => {
            // The address will soon be some other object's.
            watch.subject = Subject::NONE;
            Kind::CODE_FREED
        }
        (Subject::CODE, _, -1 | 1) => {
            observe(&mut event, watch, registers, change > 0).then_some(())?;
            if change < 0 {
                Kind::CODE_DROPPED
            } else {
                event.reference.has(Reference::MAY_BE_CALL).then_some(Kind::CODE_TAKEN)?
            }
        }
        (Subject::CODE, ..) => Kind::CODE_JUMPED,
        _ => return None,
    };

    let kind = event.header.kind;
    let stack = match kind {
        Kind::GC_BEGIN | Kind::CODE_TAKEN => send_stack(&event.header, watch),
        Kind::CODE_FREED => Stack::New,
        _ => Stack::Known,
    };
    if watch.subject == Subject::COLLECTING {
        send_collection(stack, &event.header, address, thread);
    } else {
        let counter = if kind == Kind::CODE_TAKEN { PYTHON_COUNTER } else { UNCOUNTED };
        event.resumed_ns = sys::now_ns();
        ring::send_after(stack, &event, thread.process, counter);
    }
    Some(())
}

/// Returns whether the process has a Python. Inlined, it would leave too little stack for the
/// functions that copy the thread's.
#[inline(never)]
fn observe(event: &mut CountChange, watch: &mut Watch, registers: u64, is_rise: bool) -> bool {
    let pid = event.header.pid;
    let Some(interpreter) = sys::get(&INTERPRETERS, &pid) else { return false };
    let (layout, state) = (&interpreter.layout, stack::python_thread(pid));
    let words = (0..REGISTERS.dwarf.len() as u32).map(|index| kernel_word(registers, 8 * index));
    event.reference =
        Reference::observe(layout, &UserMemory, state, event.code, watch, is_rise, words);
    true
}

#[inline(always)]
fn send_stack(header: &Header, watch: &mut Watch) -> Stack {
    let with_native = header.time_ns.wrapping_sub(watch.native_stack_ns) > NATIVE_STACK_INTERVAL_NS;
    if with_native {
        watch.native_stack_ns = header.time_ns;
    }
    stack::send(header, if with_native { Depth::Whole } else { Depth::Lines }, counter_of(watch))
}

/// `collecting` is the address of the collector's flag.
#[inline(never)]
pub fn send_collection(stack: Stack, header: &Header, collecting: u64, thread: Thread) {
    let mut event = Collection { header: *header, ..Collection::zeroed() };
    let stats = collecting.wrapping_sub(size_of_val(&event.stats) as u64);
    sys::copy_user(&mut event.stats, stats);
    let counter = if header.kind == Kind::GC_BEGIN { GC_COUNTER } else { UNCOUNTED };
    ring::send_after(stack, &event, thread.process, counter);
}

/// The low half of the watched word once it is written.
#[inline(always)]
fn written(address: u64, registers: u64, writer: u64) -> Option<u32> {
    if cfg!(bpf_target_arch = "x86_64") {
        return Some(UserMemory.word(address) as u32);
    }
    // aarch64 traps before the store, whose lowest bits name its source. The last is zero.
    match UserMemory.word(writer) as u32 & 31 {
        31 => Some(0),
        source => read_kernel(registers, source * 8),
    }
}
