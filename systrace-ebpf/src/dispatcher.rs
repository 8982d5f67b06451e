//! The service's one set of programs on the scheduler's tracepoints. They pass each event on to the
//! job that it concerns, so other processes pay the same however many jobs are traced.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has no stable atomic add")]

#[expect(unsafe_code, reason = "the one place that touches raw memory")]
#[expect(unused, reason = "most of it is for a job's programs")]
mod sys;

use aya_ebpf::{
    helpers::bpf_get_current_pid_tgid,
    macros::{map, raw_tracepoint},
    maps::{HashMap, ProgramArray},
    programs::RawTracePointContext,
};
use systrace_common::{
    dispatch::{Route, SLOTS},
    process::MAX_PROCESSES,
};

use crate::sys::{TASK_LAYOUT, kernel_word};

/// By pid, the slot of the job. An entry that is out of date does no harm, as the job's programs
/// check their own table.
#[map]
static OWNERS: HashMap<u32, u32> = HashMap::with_max_entries(8 * MAX_PROCESSES, 0);

#[map]
static PROGRAMS: ProgramArray = ProgramArray::with_max_entries(SLOTS * Route::ALL.len() as u32, 0);

#[inline(always)]
fn current_pid() -> u32 {
    (bpf_get_current_pid_tgid() >> 32) as u32
}

#[inline(always)]
fn pid_of(task: u64) -> u32 {
    kernel_word(task, TASK_LAYOUT.load().tgid)
}

#[inline(always)]
fn slot_of(pid: u32) -> Option<u32> {
    sys::get(&OWNERS, &pid).copied()
}

/// If the job has such a program, this does not return.
#[inline(always)]
fn dispatch(ctx: &RawTracePointContext, slot: Option<u32>, route: Route) {
    if let Some(slot) = slot {
        sys::tail_call(ctx, &PROGRAMS, route.index(slot));
    }
}

#[raw_tracepoint]
fn switch_out(ctx: RawTracePointContext) {
    dispatch(&ctx, slot_of(current_pid()), Route::SchedSwitch);
}

/// A job's program handles both sides of a switch, so one within a job is passed on only once.
#[raw_tracepoint]
fn switch_in(ctx: RawTracePointContext) {
    let slot = slot_of(pid_of(ctx.arg(2))).filter(|&it| Some(it) != slot_of(current_pid()));
    dispatch(&ctx, slot, Route::SchedSwitch);
}

#[raw_tracepoint]
fn explain_wait(ctx: RawTracePointContext) {
    dispatch(&ctx, slot_of(current_pid()), Route::ExplainWait);
}

#[raw_tracepoint]
fn sched_wakeup(ctx: RawTracePointContext) {
    dispatch(&ctx, slot_of(pid_of(ctx.arg(0))), Route::SchedWakeup);
}

#[raw_tracepoint]
fn name_waker(ctx: RawTracePointContext) {
    dispatch(&ctx, slot_of(current_pid()), Route::NameWaker);
}

#[raw_tracepoint]
fn interrupt_entry(ctx: RawTracePointContext) {
    dispatch(&ctx, slot_of(current_pid()), Route::InterruptEntry);
}

#[raw_tracepoint]
fn interrupt_exit(ctx: RawTracePointContext) {
    dispatch(&ctx, slot_of(current_pid()), Route::InterruptExit);
}

#[raw_tracepoint]
fn follow_child(ctx: RawTracePointContext) {
    let (parent, child) = (current_pid(), pid_of(ctx.arg(1)));
    if let Some(slot) = slot_of(parent).filter(|_| child != parent) {
        let _ = OWNERS.insert(child, slot, 0);
    }
}

/// The kernel has already taken the exiting thread off the count of live ones.
#[raw_tracepoint]
fn forget_process(ctx: RawTracePointContext) {
    let layout = TASK_LAYOUT.load();
    if kernel_word::<u32>(kernel_word(ctx.arg(0), layout.signal), layout.signal_live) == 0 {
        let _ = OWNERS.remove(current_pid());
    }
}
