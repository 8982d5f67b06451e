//! Sampling the threads that are blocked, which no CPU's timer finds.
//!
//! A stack at every switch would cost the job dearly. So at each tick the daemon reads those that
//! are blocked just then, from outside, and keeps a reading only if the thread has not run since.

use std::{
    io,
    sync::{Arc, Weak, mpsc},
    thread,
    time::Duration,
};

use foldhash::HashMap;
use systrace_common::stack::TaskState;

use super::{Capture, Stacks, Ticket, capture::NativeStack};
use crate::{clock, kernel::Tasks, python::Frames, target::Target};

/// One time that a thread blocked. All the ticks that find it there share this.
#[derive(Debug)]
pub struct Wait {
    pub tid: u32,
    /// `None` if the thread woke while they were read.
    pub python: Option<Frames>,
    pub stack: Ticket,
}

/// The blocked threads of one process at one moment.
#[derive(Debug)]
pub struct Tick {
    pub pid: u32,
    /// The process's id in the recording.
    pub process: u32,
    pub time_ns: u64,
    /// When the last of them had been read.
    pub read_ns: u64,
    pub waits: Vec<Arc<Wait>>,
}

/// The recorder's end. The thread ends when this is dropped.
pub struct Sampler {
    pub processes: mpsc::Sender<(u32, Weak<Target>)>,
    /// In the order of their times.
    pub ticks: mpsc::Receiver<Tick>,
}

struct Sampled {
    id: u32,
    target: Weak<Target>,
    /// The kernel's task for its main thread, or zero.
    leader: u64,
    has_python: bool,
    /// By tid, with the count of the thread's switches that each holds for.
    waits: HashMap<u32, (u64, Arc<Wait>)>,
}

impl Sampler {
    pub fn start(tasks: Tasks, stacks: Stacks, period: Duration) -> io::Result<Self> {
        let (processes, added) = mpsc::channel();
        let (send, ticks) = mpsc::channel();
        let period_ns = period.as_nanos() as u64;
        let mut sampled = Vec::new();
        let run = move || loop {
            thread::sleep(Duration::from_nanos(period_ns - clock::now_ns() % period_ns));
            loop {
                match added.try_recv() {
                    Ok((id, target)) => sampled.push(Sampled {
                        id,
                        target,
                        leader: 0,
                        has_python: false,
                        waits: HashMap::default(),
                    }),
                    Err(mpsc::TryRecvError::Empty) => break,
                    Err(mpsc::TryRecvError::Disconnected) => return,
                }
            }
            sampled.retain_mut(|process| {
                process.tick(&tasks, &stacks).is_some_and(|tick| send.send(tick).is_ok())
            });
        };
        thread::Builder::new().name("sample".into()).spawn(run)?;
        Ok(Self { processes, ticks })
    }
}

impl Sampled {
    /// `None` once the process is gone.
    fn tick(&mut self, tasks: &Tasks, stacks: &Stacks) -> Option<Tick> {
        let target = self.target.upgrade()?;
        let time_ns = clock::now_ns();
        let mut threads: Vec<_> =
            if self.leader == 0 { Vec::new() } else { tasks.threads(self.leader).collect() };
        // When another thread calls exec, its task becomes the main one.
        if threads.first().is_none_or(|leader| leader.tid != target.pid) {
            let leader = tasks.processes().find(|process| process.tid == target.pid);
            target.is_alive().then_some(())?;
            self.leader = leader.map_or(0, |leader| leader.task);
            threads = leader.into_iter().flat_map(|leader| tasks.threads(leader.task)).collect();
        }

        let mut before = std::mem::take(&mut self.waits);
        // A thread may never wake, so a reading that falls short is not kept.
        let has_python = target.image().python.is_some();
        if std::mem::replace(&mut self.has_python, has_python) != has_python {
            before.clear();
        }
        before.retain(|_, (_, wait)| !wait.stack.is_void());
        for thread in
            threads.iter().filter(|thread| thread.is_blocked != 0 && thread.is_on_cpu == 0)
        {
            let known =
                before.remove(&thread.tid).filter(|(switches, _)| *switches == thread.switches);
            let wait = known
                .map_or_else(|| Arc::new(read(tasks, stacks, &target, thread)), |(_, wait)| wait);
            self.waits.insert(thread.tid, (thread.switches, wait));
        }
        let waits = self.waits.values().map(|(_, wait)| wait.clone()).collect();
        Some(Tick { pid: target.pid, process: self.id, time_ns, read_ns: clock::now_ns(), waits })
    }
}

fn read(tasks: &Tasks, stacks: &Stacks, target: &Arc<Target>, thread: &TaskState) -> Wait {
    match capture(tasks, target, thread) {
        Some(capture) => Wait {
            tid: thread.tid,
            python: Some(capture.python.clone()),
            stack: stacks.resolve(target, capture),
        },
        None => Wait { tid: thread.tid, python: None, stack: Ticket::missed() },
    }
}

/// What changes when the thread runs is read first, to keep that moment short.
fn capture(tasks: &Tasks, target: &Target, thread: &TaskState) -> Option<Capture> {
    let if_still_there = || {
        let is_same = |now: &TaskState| {
            (now.tid, now.switches, now.is_on_cpu) == (thread.tid, thread.switches, 0)
        };
        tasks.inspect(thread.task).filter(|inspection| is_same(&inspection.state))
    };
    let (memory, python) = (target.memory(), target.image().python.clone());
    let mut native = NativeStack::new(if_still_there()?.user);
    memory.read(native.start, &mut native.bytes);
    let mut frames = python.as_ref().map_or_else(Frames::default, |python| {
        python.frames(&memory, python.interpreter().thread(&memory, native.user.thread_pointer))
    });
    if_still_there()?;

    let kernel = Some(target.kernel_stack(thread.tid)).filter(|_| if_still_there().is_some());
    if let Some(python) = python {
        for frame in frames.frames.iter_mut().filter(|frame| !python.is_shim(frame)) {
            frame.fingerprint = python.fingerprint(&memory, frame.code);
        }
    }
    Some(Capture {
        native: Some(native),
        python: frames,
        kernel: kernel.unwrap_or_default(),
        is_at_probe: false,
    })
}
