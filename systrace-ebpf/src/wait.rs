//! Why threads wait: for the GIL, for locks, and for pages. Nothing here is on an uncontended path.

use aya_ebpf::{
    macros::{map, perf_event, raw_tracepoint},
    maps::LruHashMap,
    programs::{PerfEventContext, RawTracePointContext},
};
use systrace_common::{
    event::{Header, Kind},
    process::{GIL_COUNTER, IO_COUNTER, LOCKS_COUNTER, PAGING_COUNTER, UNCOUNTED},
    python::{Interpreter, MAX_PTHREAD_BYTES, MAX_THREADS, Memory as _},
    wait::{Cause, Holder, Stall, Subject, Syscall},
};

use crate::{
    files, ring,
    stack::{self, Depth, INTERPRETERS, Stack},
    switches::is_on,
    sys::{self, STACK_LAYOUT, TASK_LAYOUT, UserMemory, kernel_word, verified_once},
    task::{Task, Thread},
};

/// After a shorter wait, the stack would cost the holder a good part of it.
const HOLDER_STACK_AFTER_NS: u64 = 200_000;

/// By task, when it blocked for a lock.
#[map]
static LOCK_WAITS: LruHashMap<u64, u64> = LruHashMap::with_max_entries(65536, 0);

/// Attached to `sched_switch`, where the saved registers tell what tracing every system call would.
#[raw_tracepoint]
fn explain_wait(ctx: RawTracePointContext) {
    let task = Task(ctx.arg(1));
    if ctx.arg::<u8>(0) != 0 {
        return;
    }
    let Some(thread) = Thread::current().filter(|_| !task.can_run() && !task.is_exiting()) else {
        return;
    };
    let syscall = task.syscall();
    let mut stall =
        Stall { header: thread.header(Kind::STALL), address: 0, cause: Cause::FAULT, owner: 0 };
    let counter = match files::subject(syscall.number) {
        _ if syscall.number < 0 && task.is_in_deep_sleep() => PAGING_COUNTER,
        Subject::NONE => return,
        Subject::FUTEX if !thread.is_in_focus() => return,
        Subject::FUTEX => match futex(&syscall, &mut stall) {
            Some(counter) => counter,
            None => return,
        },
        _ => IO_COUNTER,
    };
    if !is_on(counter) || (counter == IO_COUNTER && files::is_on_a_file() == 0) {
        return;
    }
    if !thread.is_in_focus() && !thread.follow_until_next_switch() {
        return thread.process.count_drop(counter);
    }
    if counter == LOCKS_COUNTER {
        let _ = LOCK_WAITS.insert(task.0, stall.header.time_ns, 0);
    }
    // Only native frames tell a lock from a queue that is made of one.
    let depth = if counter == LOCKS_COUNTER { Depth::Whole } else { Depth::Lines };
    let stack = stack::send(&stall.header, depth, counter);
    if counter == IO_COUNTER {
        files::send_call(stall.header.time_ns, counter.into());
    } else {
        ring::send_after(stack, &stall, thread.process, counter);
    }
    if counter == GIL_COUNTER {
        send_gil_holder(thread);
    }
    thread.charge(counter, stall.header.time_ns);
}

/// Fills in `stall`, and returns its collector's counter.
#[inline(always)]
fn futex(syscall: &Syscall, stall: &mut Stall) -> Option<u16> {
    let [address, ..] = syscall.arguments;
    let gil = sys::get(&INTERPRETERS, &stall.header.pid).map(|interpreter| &interpreter.gil);
    if let Some(gil) = gil.filter(|gil| (gil.start..gil.end).contains(&address)) {
        (stall.cause, stall.address) = (Cause::GIL, UserMemory.word(gil.switches));
        return Some(GIL_COUNTER);
    }
    (stall.cause, stall.owner) = syscall.lock(&UserMemory)?;
    stall.address = address;
    Some(LOCKS_COUNTER)
}

/// The holder's frames are read while it runs, since it may never let go.
#[inline(always)]
fn send_gil_holder(thread: Thread) {
    let Some(Interpreter { gil, layout, .. }) = sys::get(&INTERPRETERS, &thread.pid) else {
        return;
    };
    let state = UserMemory.word(gil.holder);
    let tid = thread_with_id(UserMemory.field(state, layout.thread_id)) as u32;
    // A thread that was made to drop the GIL waits for another to take it, and is still its holder.
    if tid != 0 && tid != thread.tid {
        let holder = Holder { header: thread.header(Kind::HOLDER), pid: thread.pid, tid };
        let stack = stack::send_lines_of(&holder.header, state, GIL_COUNTER);
        ring::send_after(stack, &holder, thread.process, UNCOUNTED);
    }
}

verified_once! {
    /// The tid of the current process's thread with that `pthread_self`, or zero.
    fn thread_with_id(id: u64) -> u64 {
        let (layout, current) = (STACK_LAYOUT.load(), sys::current_task());
        let signal: u64 = kernel_word(current, TASK_LAYOUT.load().signal);
        let head = signal.wrapping_add(layout.signal_threads.into());
        let mut node: u64 = kernel_word(head, 0);
        for _ in 0..MAX_THREADS {
            let task = Task(node.wrapping_sub(layout.thread_node.into()));
            if node == head || node == 0 {
                break;
            }
            if task.thread_pointer().wrapping_sub(id) < MAX_PTHREAD_BYTES {
                return task.tid().unwrap_or(0).into();
            }
            node = kernel_word(node, 0);
        }
        0
    }
}

/// Attached to `sched_waking`, which runs in the waker. The thread that wakes a lock's waiter held that lock.
#[raw_tracepoint]
fn name_waker(ctx: RawTracePointContext) {
    let Some(waker) = Thread::current() else { return };
    let task = Task(ctx.arg(0));
    let Some(since_ns) = sys::take(&LOCK_WAITS, &task.0) else { return };
    // A timer wakes from an interrupt, in whichever thread that finds.
    let syscall = Task(sys::current_task()).syscall();
    if files::subject(syscall.number) != Subject::FUTEX || !syscall.wakes() {
        return;
    }
    let Some(waiter) = Thread::of(task) else { return };
    let holder = Holder { header: waiter.header(Kind::HOLDER), pid: waker.pid, tid: waker.tid };
    let is_long = holder.header.time_ns.wrapping_sub(since_ns) >= HOLDER_STACK_AFTER_NS;
    let stack = if is_long && waker.pid == waiter.pid {
        stack::send(&holder.header, Depth::Lines, LOCKS_COUNTER)
    } else {
        Stack::Known
    };
    ring::send_after(stack, &holder, waiter.process, UNCOUNTED);
    waker.charge(LOCKS_COUNTER, holder.header.time_ns);
}

/// Runs for each major fault, and for no minor one.
#[perf_event]
fn major_fault(ctx: PerfEventContext) {
    report_paging(Cause::MAJOR_FAULT, sys::event_address(&ctx));
}

#[raw_tracepoint]
fn reclaim_begin(_: RawTracePointContext) {
    report_paging(Cause::RECLAIM, 0);
}

#[raw_tracepoint]
fn compaction_begin(_: RawTracePointContext) {
    report_paging(Cause::COMPACTION, 0);
}

#[raw_tracepoint]
fn housekeeping_end(_: RawTracePointContext) {
    report_paging(Cause::HOUSEKEEPING_END, 0);
}

#[inline(always)]
fn report_paging(cause: Cause, address: u64) {
    let Some(thread) = Thread::current() else { return };
    let header: Header = thread.header(Kind::STALL);
    let stall = Stall { header, address, cause, owner: 0 };
    if let Cause::RECLAIM | Cause::COMPACTION = cause {
        let stack = stack::send(&stall.header, Depth::Lines, PAGING_COUNTER);
        ring::send_after(stack, &stall, thread.process, PAGING_COUNTER);
    } else {
        ring::send(&stall, thread.process, UNCOUNTED);
    }
    thread.charge(PAGING_COUNTER, header.time_ns);
}
