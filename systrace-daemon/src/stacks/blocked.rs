//! Sampling the threads that are blocked, which no CPU's timer finds.
//!
//! A stack at every switch would slow the job too much. So at each tick the daemon reads those that
//! are blocked just then, from outside, and keeps a reading only if the thread has not run since.

use std::{
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use foldhash::HashMap;
use systrace_common::{
    probe::REGISTERS,
    stack::{Inspection, TaskState, UserState},
    torchscript::{self, ScriptFrame},
};

use super::{Cache, Capture, PendingStack, Stacks, capture::NativeStack};
use crate::{
    clock,
    kernel::Tasks,
    python::Frames,
    target::{Image, KernelStack, Target},
};

/// A library's own threads are most of those that keep waking. What is read of one stands for
/// this many ticks.
const TICKS_PER_HELPER_READING: u32 = 4;
const MAX_PLACES: usize = 64;
/// A larger argument is a pointer, which says nothing about where the kernel waits.
const MAX_DESCRIPTOR: u64 = 1 << 20;

/// One time that a thread blocked. All the ticks that find it there share this.
#[derive(Debug)]
pub struct Wait {
    pub tid: u32,
    /// `None` if the thread woke while its frames were read.
    pub python: Option<Frames>,
    pub stack: PendingStack,
}

/// The blocked threads of one process at one moment.
#[derive(Debug)]
pub struct Tick {
    pub pid: u32,
    /// The process's id in the recording.
    pub process: u32,
    pub time_ns: u64,
    /// When the last thread had been read.
    pub read_ns: u64,
    /// Each comes with whether this tick saw the thread in that wait.
    pub waits: Vec<(Arc<Wait>, bool)>,
}

/// The recorder's handle to the sampler's thread, which ends when this is dropped.
pub struct Sampler {
    pub processes: mpsc::Sender<(u32, Weak<Target>)>,
    /// In the order of their times.
    pub ticks: mpsc::Receiver<Tick>,
}

#[derive(Default)]
struct Sampled {
    id: u32,
    target: Weak<Target>,
    /// The kernel's task for its main thread, or zero.
    leader: u64,
    /// Whether its Python and its TorchScript were known at the last tick.
    interpreters: [bool; 2],
    ticks: u32,
    /// By tid.
    threads: HashMap<u32, Thread>,
}

#[derive(Default)]
struct Thread {
    wait: Option<Reading>,
    /// It has no Python frames, and is not the main thread.
    is_helper: bool,
    /// Where its `PyThreadState` was last found, or zero.
    python_state: u64,
    /// The kernel's frames when it last blocked at each place.
    kernel_stacks: Cache<Place, KernelStack, MAX_PLACES>,
}

struct Reading {
    /// The reading is current for as long as the thread's count of switches stays at this.
    switches: u64,
    wait: Arc<Wait>,
    /// Its kernel frames are those of an earlier wait.
    is_borrowed: bool,
}

/// A thread's instruction and stack pointers, and the descriptor that it may be waiting on.
type Place = [u64; 3];

impl Sampler {
    pub fn start(
        tasks: Tasks,
        stacks: Stacks,
        period: Duration,
        is_on: Arc<AtomicBool>,
    ) -> io::Result<Self> {
        let (processes, added) = mpsc::channel();
        let (send, ticks) = mpsc::channel();
        let period_ns = period.as_nanos() as u64;
        let mut sampled = Vec::new();
        let run = move || loop {
            thread::sleep(Duration::from_nanos(period_ns - clock::now_ns() % period_ns));
            loop {
                match added.try_recv() {
                    Ok((id, target)) => sampled.push(Sampled { id, target, ..Sampled::default() }),
                    Err(mpsc::TryRecvError::Empty) => break,
                    Err(mpsc::TryRecvError::Disconnected) => return,
                }
            }
            sampled.retain_mut(|process| {
                let tick = process.tick(&tasks, &stacks, is_on.load(Ordering::Relaxed));
                tick.is_some_and(|tick| send.send(tick).is_ok())
            });
        };
        thread::Builder::new().name("sample".into()).spawn(run)?;
        Ok(Self { processes, ticks })
    }
}

impl Sampled {
    /// `None` once the process is gone.
    fn tick(&mut self, tasks: &Tasks, stacks: &Stacks, is_on: bool) -> Option<Tick> {
        let target = self.target.upgrade()?;
        let time_ns = clock::now_ns();
        let states = if is_on { self.list(tasks, &target)? } else { Vec::new() };
        // A thread may never wake, so a reading from before an interpreter was known is not kept.
        let known = {
            let image = target.image();
            [image.python.is_some(), image.torchscript.is_some()]
        };
        if std::mem::replace(&mut self.interpreters, known) != known {
            self.threads.clear();
        }
        self.ticks = self.ticks.wrapping_add(1);

        let mut before = std::mem::take(&mut self.threads);
        let mut waits = Vec::new();
        for state in states {
            let mut thread = before.remove(&state.tid).unwrap_or_default();
            if !thread.is_helper || self.ticks.is_multiple_of(TICKS_PER_HELPER_READING) {
                thread.update(tasks, stacks, &target, &state);
            }
            if let Some(Reading { switches, wait, .. }) = &thread.wait {
                waits.push((wait.clone(), *switches == state.switches && state.is_on_cpu == 0));
            }
            self.threads.insert(state.tid, thread);
        }
        Some(Tick { pid: target.pid, process: self.id, time_ns, read_ns: clock::now_ns(), waits })
    }

    fn list(&mut self, tasks: &Tasks, target: &Target) -> Option<Vec<TaskState>> {
        let threads: Vec<_> =
            if self.leader == 0 { Vec::new() } else { tasks.threads(self.leader).collect() };
        // When another thread calls exec, its task becomes the main one.
        if threads.first().is_some_and(|leader| leader.tid == target.pid) {
            return Some(threads);
        }
        let leader = tasks.processes().find(|process| process.tid == target.pid);
        self.leader = leader.map_or(0, |leader| leader.task);
        target
            .is_alive()
            .then(|| leader.into_iter().flat_map(|leader| tasks.threads(leader.task)).collect())
    }
}

impl Thread {
    fn update(&mut self, tasks: &Tasks, stacks: &Stacks, target: &Arc<Target>, state: &TaskState) {
        let last = self.wait.take().filter(|last| last.switches == state.switches);
        if state.is_blocked == 0 || state.is_on_cpu != 0 {
            return;
        }
        let is_lasting = last.is_some();
        if let Some(last) =
            last.filter(|last| !last.is_borrowed && !last.wait.stack.is_shed_or_missed())
        {
            self.wait = Some(last);
            return;
        }

        let (mut wait, mut is_borrowed) =
            (Wait { tid: state.tid, python: None, stack: PendingStack::missed() }, false);
        if let Some((mut capture, place)) = capture(tasks, target, state, &mut self.python_state) {
            // The kernel is slow to name its frames, so a brief wait takes those of the last.
            let known = self.kernel_stacks.get(&place).filter(|_| !is_lasting).cloned();
            is_borrowed = known.is_some();
            capture.kernel = known
                .or_else(|| self.read_kernel_stack(tasks, target, state, place))
                .unwrap_or_default();
            self.is_helper = capture.python.frames.is_empty() && state.tid != target.pid;
            wait.python = Some(capture.python.clone());
            wait.stack = stacks.resolve(target, capture, Default::default());
        }
        self.wait = Some(Reading { switches: state.switches, wait: wait.into(), is_borrowed });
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
) -> Option<(Capture, Place)> {
    let (memory, Image { python, torchscript, .. }) = (target.memory(), target.image().clone());
    let user = if_still_there(tasks, thread)?;
    let mut native = NativeStack::new(user);
    memory.read(native.start, &mut native.bytes);
    let mut frames = python.as_ref().map_or_else(Frames::default, |python| {
        let interpreter = python.interpreter();
        // A search takes a system call for each thread of the process.
        if !interpreter.layout.is_running_on(&memory, *python_state, user.thread_pointer) {
            *python_state = interpreter.thread(&memory, user.thread_pointer);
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
    let mut capture = Capture { native: Some(native), python: frames, ..Capture::default() };
    capture.set_script(&script);
    Some((capture, place))
}
