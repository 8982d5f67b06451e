//! Reading one blocked thread.

use std::sync::Arc;

use systrace_common::{
    probe::REGISTERS,
    python::MAX_THREADS,
    stack::{Inspection, TaskState, UserState},
    torchscript::{self, ScriptFrame},
};

use super::{Reader, Wait};
use crate::{
    kernel::Tasks,
    python::Frames,
    stacks::{Cache, Capture, PendingStack, capture::NativeStack},
    target::{Image, KernelStack, Target},
};

/// A thread that has not run for this long may be stuck, so it is read without waiting for its turn.
const STILL_NS: u64 = 2_000_000_000;
/// A library's thread is looked for among so few of Python's newest states, unless its wait lasts.
const NEW_PYTHON_STATES: usize = 32;
const MAX_PLACES: usize = 64;
/// A larger argument is a pointer, which says nothing about where the kernel waits.
const MAX_DESCRIPTOR: u64 = 1 << 20;

#[derive(Default)]
pub struct Thread {
    pub wait: Option<Reading>,
    /// Its state when it was last looked at.
    pub state: TaskState,
    /// The ticks of the last listing that had it, and of its last update.
    pub listed: u32,
    pub updated: u32,
    /// Its count of switches at the last listing, and when that was last seen to change.
    pub listed_switches: u64,
    pub switched_ns: u64,
    /// It has no Python frames, and is not the main thread.
    pub is_helper: bool,
    /// Where its `PyThreadState` was last found, or zero.
    python_state: u64,
    /// The kernel's frames when it last blocked at each place.
    kernel_stacks: Cache<Place, KernelStack, MAX_PLACES>,
}

pub struct Reading {
    /// The reading is current for as long as the thread's count of switches stays at this.
    switches: u64,
    pub wait: Arc<Wait>,
    /// Its kernel frames are those of an earlier wait, or the search for Python's was cut short.
    is_hasty: bool,
}

/// A thread's instruction and stack pointers, and the descriptor that it may be waiting on.
type Place = [u64; 3];

impl Thread {
    pub fn is_as_read(&self) -> bool {
        let TaskState { switches, is_on_cpu, .. } = self.state;
        self.wait.as_ref().is_some_and(|it| it.switches == switches && is_on_cpu == 0)
    }

    /// It wakes now and then, and has blocked again since it was read.
    pub fn is_dozing(&self, time_ns: u64) -> bool {
        let is_blocked_anew =
            self.state.is_blocked != 0 && self.wait.is_some() && !self.is_as_read();
        is_blocked_anew && time_ns < self.switched_ns + STILL_NS
    }

    pub(super) fn update(&mut self, reader: &mut Reader, target: &Arc<Target>, tick: u32) {
        let (Reader { tasks, stacks, cache }, state) = (reader, &self.state.clone());
        self.updated = tick;
        let last = self.wait.take().filter(|last| last.switches == state.switches);
        if state.is_blocked == 0 || state.is_on_cpu != 0 {
            return;
        }
        let is_lasting = last.is_some();
        if let Some(last) =
            last.filter(|last| !last.is_hasty && !last.wait.stack.is_shed_or_missed())
        {
            self.wait = Some(last);
            return;
        }

        let searched = if self.is_helper && !is_lasting { NEW_PYTHON_STATES } else { MAX_THREADS };
        let (mut wait, mut is_hasty) =
            (Wait { tid: state.tid, python: None, stack: PendingStack::missed() }, false);
        if let Some((mut capture, place)) =
            capture(tasks, target, state, &mut self.python_state, searched)
        {
            // The kernel is slow to name its frames, so a short wait takes those of the last.
            let known = self.kernel_stacks.get(&place).filter(|_| !is_lasting).cloned();
            is_hasty = known.is_some() || searched < MAX_THREADS;
            capture.kernel = known
                .or_else(|| self.read_kernel_stack(tasks, target, state, place))
                .unwrap_or_default();
            self.is_helper = capture.python.frames.is_empty() && state.tid != target.pid;
            wait.python = Some(capture.python.clone());
            wait.stack = stacks.recognise(target, capture, cache);
        }
        self.wait = Some(Reading { switches: state.switches, wait: wait.into(), is_hasty });
    }

    fn read_kernel_stack(
        &mut self,
        tasks: &Tasks,
        target: &Target,
        state: &TaskState,
        place: Place,
    ) -> Option<KernelStack> {
        let stack = target.kernel_stack(state.tid);
        if_still_there(tasks, state)?;
        Some(self.kernel_stacks.insert(place, stack, 1).clone())
    }
}

fn if_still_there(tasks: &Tasks, then: &TaskState) -> Option<UserState> {
    let Inspection { state, user } = tasks.inspect(then.task)?;
    ((state.tid, state.switches, state.is_on_cpu) == (then.tid, then.switches, 0)).then_some(user)
}

/// What changes when the thread runs is read first, to keep that moment short.
fn capture(
    tasks: &Tasks,
    target: &Target,
    thread: &TaskState,
    python_state: &mut u64,
    searched: usize,
) -> Option<(Capture, Place)> {
    let (memory, Image { python, torchscript, .. }) = (target.memory(), target.image().clone());
    let user = if_still_there(tasks, thread)?;
    let mut native = NativeStack::new(user);
    memory.read(native.start, &mut native.bytes);
    let mut frames = python.as_ref().map_or_else(Frames::default, |python| {
        let interpreter = python.interpreter();
        // A search takes a system call for each thread of the process.
        let (layout, known) = (interpreter.layout, *python_state);
        if !layout.is_running_on(&memory, known, user.thread_pointer) {
            *python_state = match interpreter.thread(&memory, user.thread_pointer, searched) {
                // An autograd thread keeps its state between its calls of Python.
                0 if layout.is_of(&memory, known, user.thread_pointer) => known,
                found => found,
            };
        }
        python.frames(&memory, *python_state)
    });
    let mut script = <[ScriptFrame; _]>::default();
    if let Some(addresses) = torchscript.and_then(|it| it.frames(&memory, user.thread_pointer)) {
        torchscript::read(&memory, addresses, &mut script);
    }
    if_still_there(tasks, thread)?;

    if let Some(python) = python {
        for frame in frames.frames.iter_mut().filter(|frame| !python.is_shim(frame)) {
            frame.fingerprint = python.fingerprint(&memory, frame.code);
        }
    }
    let [instruction, stack, argument] =
        [REGISTERS.instruction, REGISTERS.stack, REGISTERS.arguments[0]]
            .map(|index| user.registers[usize::from(index)]);
    let place = [instruction, stack, argument.min(MAX_DESCRIPTOR)];
    let mut capture =
        Capture { native: Some(native), python: frames, is_recurring: true, ..Capture::default() };
    capture.set_script(&script);
    Some((capture, place))
}
