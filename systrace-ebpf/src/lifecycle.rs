//! Fork, exec and exit. Children are followed here, so that none escapes a busy daemon.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::Array,
    programs::RawTracePointContext,
};
use aya_log_ebpf::debug;
use systrace_common::{
    event::{Exit, Fork, Kind},
    process::{Followed, UNCOUNTED},
};

use crate::{
    ring,
    stack::INTERPRETERS,
    sys::{self, TASK_LAYOUT, kernel_word, read_kernel},
    task::{PROCESSES, Task, Thread},
};

/// Children that did not fit in the process table.
#[map]
static UNFOLLOWED: Array<u64> = Array::with_max_entries(1, 0);

#[raw_tracepoint]
fn sched_process_fork(ctx: RawTracePointContext) {
    follow_child(&ctx, Task(ctx.arg(1)));
}

#[raw_tracepoint]
fn sched_process_exec(_: RawTracePointContext) {
    if let Some(thread) = Thread::current() {
        let _ = INTERPRETERS.remove(thread.pid);
        ring::send_now(&thread.header(Kind::EXEC), thread.process);
    }
}

#[raw_tracepoint]
fn sched_process_exit(ctx: RawTracePointContext) {
    let Some(thread) = Thread::current() else { return };
    thread.leave_focus();
    if live_threads(Task(ctx.arg(0))) == Some(0) {
        let _ = INTERPRETERS.remove(thread.pid);
        let (task, layout) = (ctx.arg(0), TASK_LAYOUT.load());
        let victim: u64 = kernel_word(kernel_word(task, layout.signal), layout.signal_oom);
        let exit = Exit {
            header: thread.header(Kind::PROCESS_EXIT),
            status: kernel_word(task, layout.exit_code),
            is_oom_kill: (victim != 0).into(),
        };
        ring::send_now(&exit, thread.process);
        thread.process.mark_exited();
    } else {
        ring::send(&thread.header(Kind::THREAD_EXIT), thread.process, UNCOUNTED);
    }
}

#[inline(always)]
fn follow_child(ctx: &RawTracePointContext, child: Task) -> Option<()> {
    let parent = Thread::current()?.pid;
    let pid = child.pid()?;
    if child.tid()? != pid {
        let thread = Thread::of(child)?;
        thread.follow_until_next_switch();
        ring::send_now(&thread.header(Kind::THREAD_START), thread.process);
        return None;
    }
    let start_ns = read_kernel(child.0, TASK_LAYOUT.load().start_boottime)?;
    if PROCESSES.insert(pid, Followed { start_ns, parent, ..Followed::default() }, 0).is_err() {
        debug!(ctx, "no room to follow {}, child of {}", pid, parent);
        sys::increment(UNFOLLOWED.get_ptr_mut(0)?);
        return None;
    }
    if let Some(interpreter) = sys::get(&INTERPRETERS, &parent) {
        let _ = INTERPRETERS.insert(pid, interpreter, 0);
    }
    let thread = Thread::of(child)?;
    thread.follow_until_next_switch();
    let header = thread.header(Kind::FORK);
    ring::send_now(&Fork { header, start_ns, parent, _reserved: 0 }, thread.process);
    Some(())
}

/// The kernel has already taken the exiting thread off this count.
#[inline(always)]
fn live_threads(task: Task) -> Option<u32> {
    let layout = TASK_LAYOUT.load();
    read_kernel(read_kernel(task.0, layout.signal)?, layout.signal_live)
}
