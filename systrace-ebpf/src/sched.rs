//! Threads leaving and getting the CPU. These run for every task on the host, so the first thing
//! each does is to turn away those that are not followed.

use aya_ebpf::{
    helpers::bpf_get_current_comm, macros::raw_tracepoint, programs::RawTracePointContext,
};
use systrace_common::{
    event::{Kind, SwitchOut},
    process::{SCHED_COUNTER, UNCOUNTED},
};

use crate::{
    ring,
    sys::{SCHED_LAYOUT, read_kernel},
    task::{Task, Thread},
};

#[raw_tracepoint]
fn sched_switch(ctx: RawTracePointContext) {
    switch_out(Task(ctx.arg(1)), ctx.arg::<u8>(0) != 0);
    report(Task(ctx.arg(2)), Kind::SCHEDULED, UNCOUNTED);
}

/// Also attached to `sched_wakeup_new`.
#[raw_tracepoint]
fn sched_wakeup(ctx: RawTracePointContext) {
    report(Task(ctx.arg(0)), Kind::WOKEN, SCHED_COUNTER);
}

#[inline(always)]
fn switch_out(task: Task, preempted: bool) -> Option<()> {
    let thread = Thread::current().filter(|_| !task.is_exiting())?;
    // A thread that yields, or is preempted on its way back to user space, is not flagged as
    // preempted, but its state shows that it can still run.
    let runnable = preempted || task.can_run();
    let header = thread.header(if runnable { Kind::PREEMPTED } else { Kind::BLOCKED });
    let name = bpf_get_current_comm().ok()?;
    let cpu_ns = read_kernel(task.0, SCHED_LAYOUT.load().cpu_time)?;
    ring::send(&SwitchOut { header, cpu_ns, name }, thread.process, SCHED_COUNTER);
    Some(())
}

#[inline(always)]
fn report(task: Task, kind: Kind, counter: u16) {
    if let Some(thread) = Thread::of(task).filter(|_| !task.is_exiting()) {
        ring::send(&thread.header(kind), thread.process, counter);
    }
}
