//! Threads leaving and getting the CPU. These run for every task on the host, so the first thing
//! each does is to turn away those that are not followed.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::PerCpuArray,
    programs::RawTracePointContext,
};
use bytemuck::{Pod, Zeroable};
use systrace_common::{
    event::{Kind, Neighbour, SwitchIn, SwitchOut, Wakeup},
    process::{SCHED_COUNTER, UNCOUNTED},
};

use crate::{
    ring,
    sys::{self, SCHED_LAYOUT, kernel_word},
    task::{Task, Thread},
};

/// What it takes to find that a thread is out of focus. Timing that would take as long again.
const LOOKUPS_NS: u32 = 50;

/// What interrupts have taken from the thread that has this CPU.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Interrupts {
    is_followed: u32,
    /// A hard interrupt can come inside a soft one.
    depth: u32,
    since_ns: u64,
    total_ns: u64,
}

#[map]
static INTERRUPTS: PerCpuArray<Interrupts> = PerCpuArray::with_max_entries(1, 0);

#[raw_tracepoint]
fn sched_switch(ctx: RawTracePointContext) {
    let (previous, next) = (Task(ctx.arg(1)), Task(ctx.arg(2)));
    let Some(interrupts) = sys::this_cpus(&INTERRUPTS) else { return };
    switch_out(previous, next, ctx.arg::<u8>(0) != 0, interrupts.total_ns);
    let is_followed = switch_in(next, previous).is_some().into();
    *interrupts = Interrupts { is_followed, ..Interrupts::zeroed() };
}

/// Also attached to `sched_wakeup_new`.
#[raw_tracepoint]
fn sched_wakeup(ctx: RawTracePointContext) {
    let task = Task(ctx.arg(0));
    if let Some(thread) = Thread::of(task).filter(|it| admit(*it, task)) {
        let header = thread.header(Kind::WOKEN);
        let event = Wakeup { header, is_throttled: task.is_throttled().into() };
        ring::send(&event, thread.process, SCHED_COUNTER);
        thread.charge(SCHED_COUNTER, header.time_ns);
    }
}

#[raw_tracepoint]
fn interrupt_entry(_: RawTracePointContext) {
    if let Some(interrupts) = sys::this_cpus(&INTERRUPTS).filter(|it| it.is_followed != 0) {
        interrupts.depth = interrupts.depth.wrapping_add(1);
        if interrupts.depth == 1 {
            interrupts.since_ns = sys::now_ns();
        }
    }
}

#[raw_tracepoint]
fn interrupt_exit(_: RawTracePointContext) {
    if let Some(interrupts) = sys::this_cpus(&INTERRUPTS).filter(|it| it.depth != 0) {
        if interrupts.depth == 1 {
            interrupts.total_ns += sys::now_ns().saturating_sub(interrupts.since_ns);
        }
        interrupts.depth -= 1;
    }
}

/// Returns whether its event is to be sent, and otherwise charges it for having got here.
#[inline(always)]
fn admit(thread: Thread, task: Task) -> bool {
    if !thread.has_switches_sent() {
        thread.process.count_hit(SCHED_COUNTER, LOOKUPS_NS);
        return false;
    }
    !task.is_exiting()
}

#[inline(always)]
fn switch_out(task: Task, next: Task, preempted: bool, interrupt_ns: u64) -> Option<()> {
    let thread = Thread::current().filter(|it| admit(*it, task))?;
    thread.stop_following_if_due();
    // A thread that yields, or is preempted on its way back to user space, is not flagged as
    // preempted, but its state shows that it can still run.
    let runnable = preempted || task.can_run();
    let header = thread.header(if runnable { Kind::PREEMPTED } else { Kind::BLOCKED });
    let mut event = SwitchOut { header, interrupt_ns, ..SwitchOut::zeroed() };
    task.copy_name(&mut event.name);
    event.cpu_ns = kernel_word(task.0, SCHED_LAYOUT.load().cpu_time);
    if runnable {
        describe(next, &mut event.next);
        event.is_throttled = task.is_throttled().into();
    }
    ring::send(&event, thread.process, SCHED_COUNTER);
    thread.charge(SCHED_COUNTER, header.time_ns);
    Some(())
}

#[inline(always)]
fn switch_in(task: Task, previous: Task) -> Option<()> {
    let thread = Thread::of(task).filter(|it| admit(*it, task))?;
    let mut event = SwitchIn { header: thread.header(Kind::SCHEDULED), ..SwitchIn::zeroed() };
    describe(previous, &mut event.previous);
    ring::send(&event, thread.process, UNCOUNTED);
    thread.charge(SCHED_COUNTER, event.header.time_ns);
    Some(())
}

#[inline(always)]
fn describe(task: Task, neighbour: &mut Neighbour) {
    if !task.is_idle() {
        (neighbour.pid, neighbour.tid) = (task.pid().unwrap_or(0), task.tid().unwrap_or(0));
        task.copy_name(&mut neighbour.name);
    }
}
