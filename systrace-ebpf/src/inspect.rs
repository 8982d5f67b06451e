//! Programs that the daemon runs itself, to look at threads that are not running.
//!
//! They follow the kernel's lists without a lock. A task that has gone gives garbage or nothing,
//! which the daemon detects by its tid.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::Array,
    programs::RawTracePointContext,
};
use systrace_common::stack::{Inspection, TaskList, TaskState};

use crate::{
    sys::{self, STACK_LAYOUT, TASK_LAYOUT, kernel_word},
    task::Task,
};

#[map]
static TASKS: Array<TaskList> = Array::with_max_entries(1, 0);

#[map]
static INSPECTED: Array<Inspection> = Array::with_max_entries(1, 0);

/// Lists processes from the given one, or from the caller's. The list is a ring.
#[raw_tracepoint]
fn list_processes(ctx: RawTracePointContext) {
    let layout = STACK_LAYOUT.load();
    let first = match ctx.arg(0) {
        0 => kernel_word(sys::current_task(), layout.group_leader),
        task => task,
    };
    list(first, layout.process_node, 0);
}

/// Lists a process's threads from the given one.
#[raw_tracepoint]
fn list_threads(ctx: RawTracePointContext) {
    let (layout, first) = (STACK_LAYOUT.load(), ctx.arg(0));
    let signal: u64 = kernel_word(first, TASK_LAYOUT.load().signal);
    list(first, layout.thread_node, signal.wrapping_add(layout.signal_threads.into()));
}

#[raw_tracepoint]
fn inspect(ctx: RawTracePointContext) {
    let task = Task(ctx.arg(0));
    if let Some(Inspection { state, user }) = sys::only(&INSPECTED) {
        task.read_user_state(task.registers().unwrap_or(0), user);
        *state = state_of(task);
    }
}

/// Follows the links at `node` in each task, until one leads to `head`.
#[inline(always)]
fn list(mut task: u64, node: u32, head: u64) {
    let Some(list) = sys::only(&TASKS) else { return };
    for slot in &mut list.tasks {
        *slot = state_of(Task(task));
        if task == 0 {
            break;
        }
        let next: u64 = kernel_word(task, node);
        task = if next == head || next == 0 { 0 } else { next.wrapping_sub(node.into()) };
    }
    list.next = task;
}

/// What cannot be read is zero.
#[inline(always)]
fn state_of(task: Task) -> TaskState {
    let layout = STACK_LAYOUT.load();
    let count = |field| kernel_word::<u64>(task.0, field);
    let is_blocked = !task.can_run() && !task.is_exiting();
    // In this order: a thread counts a switch before it gives up its CPU.
    let is_on_cpu = kernel_word::<u8>(task.0, layout.on_cpu) != 0;
    TaskState {
        task: task.0,
        switches: count(layout.voluntary_switches).wrapping_add(count(layout.involuntary_switches)),
        tid: task.tid().unwrap_or(0),
        is_on_cpu: is_on_cpu.into(),
        is_blocked: is_blocked.into(),
    }
}
