//! Signals, and the exceptions that Python prints or exits with. None of this runs in a healthy step.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use systrace_common::{
    event::{Header, Kind, Neighbour},
    incident::{CodeCopy, Exception, MAX_COPIED_FRAMES, NOTABLE_SIGNALS, Signal},
    process::INCIDENTS_COUNTER,
    python::{Interpreter, MAX_FRAMES, Memory as _, ObjectLayout},
};

use crate::{
    ring,
    stack::{self, Depth, INTERPRETERS, Stack},
    switches::takes_stacks,
    sys::{self, COPIES_MESSAGES, UserMemory, kernel_word, verified_once},
    task::{Task, Thread},
};

/// What the kernel passes in place of a `siginfo`, for a signal of a process's and of its own.
const SEND_SIG_NOINFO: u64 = 0;
const SEND_SIG_PRIV: u64 = 1;
const SI_CODE_OFFSET: u32 = 8;
const TRACE_SIGNAL_IGNORED: u32 = 1;

/// Bits of `tp_flags`.
const IS_INTEGER: u64 = 1 << 24;
const IS_STRING: u64 = 1 << 28;
const IS_EXCEPTION: u64 = 1 << 30;
/// Bits of a string's state, from its kind on.
const COMPACT_ASCII: u64 = 0b11000;
const NO_POSITION: u64 = u64::MAX;

/// Runs in the sender. For a fault or an abort that is the failing thread itself.
#[raw_tracepoint]
fn signal_generate(ctx: RawTracePointContext) {
    let (number, info): (u32, u64) = (ctx.arg(0), ctx.arg(1));
    let is_notable = NOTABLE_SIGNALS.checked_shr(number).is_some_and(|bits| bits & 1 != 0);
    if !is_notable || ctx.arg::<u32>(4) == TRACE_SIGNAL_IGNORED {
        return;
    }
    let Some(receiver) = Thread::of(Task(ctx.arg(2))) else { return };
    let is_from_kernel = match info {
        SEND_SIG_NOINFO => false,
        SEND_SIG_PRIV => true,
        _ => kernel_word::<u32>(info, SI_CODE_OFFSET).cast_signed() > 0,
    };
    let current = Task(sys::current_task());
    let mut signal = Signal {
        header: receiver.header(Kind::SIGNAL),
        number,
        is_from_kernel: is_from_kernel.into(),
        sender: Neighbour::default(),
    };
    (signal.sender.pid, signal.sender.tid) =
        (current.pid().unwrap_or(0), current.tid().unwrap_or(0));
    current.copy_name(&mut signal.sender.name);
    if signal.sender.pid == receiver.pid {
        signal.header.tid = signal.sender.tid;
        stack::send(&signal.header, Depth::Whole, INCIDENTS_COUNTER);
        copy_running_code(signal.header.time_ns);
    }
    ring::send_after(Stack::New, &signal, receiver.process, INCIDENTS_COUNTER);
    receiver.charge(INCIDENTS_COUNTER, signal.header.time_ns);
}

/// Sends the exception at `given`, or if that is zero the one that the thread handles. Where there
/// is none either, the event has the thread's stack in place of a traceback.
///
/// This is inlined because most kernels allow a chain of calls only 512 bytes of stack in all.
#[inline(always)]
pub fn report_exception(header: &Header, probe: u32, given: u64) {
    let exception = find_exception(header.pid, given);
    if exception == 0 {
        stack::send(header, Depth::Lines, INCIDENTS_COUNTER);
        copy_running_code(header.time_ns);
    } else {
        copy_traceback(header.time_ns, exception);
    }
    send_exception(header.time_ns, probe, exception);
}

verified_once! {
    fn send_exception(time_ns: u64, probe: u32, exception: u64) -> u64 {
        let Some(thread) = Thread::current() else { return 0 };
        let Some(Interpreter { objects, .. }) = sys::get(&INTERPRETERS, &thread.pid) else { return 0 };
        let header = Header { time_ns, ..thread.header(Kind::EXCEPTION) };
        let fill = |event: &mut Exception| {
            (event.header, event.probe, event.number) = (header, probe, 0);
            (event.name[0], event.message[0]) = (0, 0);
            if exception != 0 {
                describe(objects, exception, event);
            }
        };
        ring::send_in_place_now(fill, thread.process, INCIDENTS_COUNTER);
        0
    }

    /// Returns zero if there is none.
    fn find_exception(pid: u32, given: u64) -> u64 {
        let Some(Interpreter { objects, .. }) = sys::get(&INTERPRETERS, &pid) else { return 0 };
        let mut object = given;
        if object == 0 {
            let handled = UserMemory.field(stack::python_thread(pid), objects.thread_handled);
            object = UserMemory.field(handled, objects.handled_value);
        }
        if has_flag(objects, object, IS_EXCEPTION) { object } else { 0 }
    }

    /// Sends the innermost entries of an exception's traceback, the outermost of them first.
    fn copy_traceback(time_ns: u64, exception: u64) -> u64 {
        let Some(thread) = Thread::current() else { return 0 };
        let Some(Interpreter { layout, objects, .. }) = sys::get(&INTERPRETERS, &thread.pid) else { return 0 };
        let outermost = UserMemory.field(exception, objects.exception_traceback);
        let mut entry = innermost_entries(outermost, objects.traceback_next);
        for _ in 0..MAX_COPIED_FRAMES {
            if entry == 0 {
                break;
            }
            let mut frame = UserMemory.field(entry, objects.traceback_frame);
            if objects.frame_object_frame != 0 {
                frame = UserMemory.field(frame, objects.frame_object_frame);
            }
            let position = UserMemory.field(entry, objects.traceback_position) as u32;
            copy_code(time_ns, layout.frame(&UserMemory, frame).code, position.into());
            entry = UserMemory.field(entry, objects.traceback_next);
        }
        0
    }

    /// The first of the last entries of a traceback that are to be copied.
    fn innermost_entries(outermost: u64, next: u32) -> u64 {
        let (mut first, mut last) = (outermost, outermost);
        for index in 0..MAX_FRAMES + MAX_COPIED_FRAMES {
            if last == 0 {
                break;
            }
            last = UserMemory.field(last, next);
            if index >= MAX_COPIED_FRAMES {
                first = UserMemory.field(first, next);
            }
        }
        first
    }

    /// Sends the code of the current thread's innermost frames.
    fn copy_running_code(time_ns: u64) -> u64 {
        let Some(Thread { pid, .. }) = Thread::current() else { return 0 };
        let Some(Interpreter { layout, .. }) = sys::get(&INTERPRETERS, &pid) else { return 0 };
        let mut frame = stack::innermost_frame(pid, stack::python_thread(pid));
        for _ in 0..MAX_COPIED_FRAMES {
            if frame == 0 {
                break;
            }
            copy_code(time_ns, layout.frame(&UserMemory, frame).code, NO_POSITION);
            frame = layout.previous(&UserMemory, frame);
        }
        0
    }

    fn copy_code(time_ns: u64, code: u64, position: u64) -> u64 {
        let Some(thread) = Thread::current().filter(|_| takes_stacks(INCIDENTS_COUNTER)) else { return 0 };
        let Some(Interpreter { layout, objects, .. }) = sys::get(&INTERPRETERS, &thread.pid) else { return 0 };
        let fill = |copy: &mut CodeCopy| {
            copy.header = Header { time_ns, ..thread.header(Kind::CODE_COPY) };
            (copy.code, copy.position) = (code, position as i32);
            copy.fingerprint = layout.fingerprint(&UserMemory, code);
            copy.first_line = UserMemory.field(code, layout.code_first_line) as u32;
            copy.instructions = UserMemory.field(code, objects.object_size) as u32;
            copy_string(objects, UserMemory.field(code, objects.code_full_name), &mut copy.name);
            copy_string(objects, UserMemory.field(code, layout.code_file), &mut copy.file);
            let lines = UserMemory.field(code, layout.code_lines);
            let (start, length) =
                (lines.wrapping_add(objects.bytes_data.into()), UserMemory.field(lines, objects.object_size));
            copy.line_bytes = sys::copy_user_bytes(&mut copy.lines, start, length);
        };
        ring::send_piece(fill).into()
    }
}

#[inline(always)]
fn describe(objects: &ObjectLayout, exception: u64, event: &mut Exception) {
    let its_type = UserMemory.field(exception, objects.object_type);
    sys::copy_user_text(&mut event.name, UserMemory.field(its_type, objects.type_name));
    let arguments = UserMemory.field(exception, objects.exception_args);
    if UserMemory.field(arguments, objects.object_size) == 0 {
        return;
    }
    let first = UserMemory.field(arguments, objects.tuple_items);
    if has_flag(objects, first, IS_INTEGER) {
        event.number = UserMemory.field(first, objects.object_size.wrapping_add(8)) as u32;
    } else if COPIES_MESSAGES.load() != 0 && has_flag(objects, first, IS_STRING) {
        copy_string(objects, first, &mut event.message);
    }
}

#[inline(always)]
fn has_flag(objects: &ObjectLayout, object: u64, flag: u64) -> bool {
    UserMemory.field(UserMemory.field(object, objects.object_type), objects.type_flags) & flag != 0
}

#[inline(always)]
fn copy_string<const N: usize>(objects: &ObjectLayout, string: u64, into: &mut [u8; N]) {
    into[0] = 0;
    let state =
        UserMemory.field(string, objects.string_state).wrapping_shr(objects.string_kind_bit);
    if state & COMPACT_ASCII == COMPACT_ASCII {
        sys::copy_user_text(into, string.wrapping_add(objects.string_ascii_data.into()));
    }
}
