//! Sampling the threads that are blocked, which no CPU's timer finds.
//!
//! A stack at every switch would slow the job too much. So at each tick the daemon reads those that
//! are blocked just then, from outside, and keeps a reading only if the thread has not run since.
//!
//! The work of a tick is bounded. In a crowd of workers or of threads, each is looked at only at
//! some ticks, and what is read then stands for the others.

mod thread;

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::Duration,
};

use foldhash::HashMap;
use systrace_common::stack::{Inspection, TaskState};

use self::thread::Thread;
use super::{PendingStack, Stacks};
use crate::{clock, kernel::Tasks, python::Frames, target::Target};

/// A library's own threads are most of those that keep waking. What is read of one stands for
/// this many ticks.
const TICKS_PER_HELPER_READING: u32 = 4;
/// With more workers than this, they take turns.
const WORKERS_PER_TICK: usize = 8;
/// So do the threads of a process that has more than this.
const CROWD_OF_THREADS: usize = 128;
const THREADS_PER_TICK: usize = 32;
/// Each has its turn at least this often.
const LONGEST_TURN: Duration = Duration::from_millis(400);
/// A thread in a crowd is busy if it has left a CPU once in this many ticks.
const TICKS_PER_BUSY_SWITCH: u32 = 2;
/// The others share one reading in this many ticks.
const TICKS_PER_DOZING_READING: u32 = 2;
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
    /// How many periods it stands for, of which its own is the last.
    pub periods: u32,
    /// When the last thread had been read.
    pub read_ns: u64,
    /// Each comes with whether this tick saw the thread in that wait.
    pub waits: Vec<(Arc<Wait>, bool)>,
}

/// The recorder's handle to the sampler's thread, which ends when this is dropped.
pub struct Sampler {
    /// A process is sent again when it proves to be a worker, or none.
    pub processes: mpsc::Sender<Subject>,
    /// In the order of their times.
    pub ticks: mpsc::Receiver<Tick>,
}

/// A process to be sampled.
#[derive(Default)]
pub struct Subject {
    pub id: u32,
    pub target: Weak<Target>,
    pub is_worker: bool,
}

#[derive(Default)]
struct Sampled {
    subject: Subject,
    /// The kernel's task for its main thread, or zero.
    leader: u64,
    has_python: bool,
    has_torchscript: bool,
    ticks: u32,
    /// The tick at which all its threads were last listed.
    listed: u32,
    /// By tid.
    threads: HashMap<u32, Thread>,
}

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
        let longest_turn = (LONGEST_TURN.as_nanos() as u64 / period_ns).max(1) as u32;
        let (mut sampled, mut number) = (BTreeMap::<u32, Sampled>::new(), 0_u32);
        let run = move || loop {
            std::thread::sleep(Duration::from_nanos(period_ns - clock::now_ns() % period_ns));
            loop {
                match added.try_recv() {
                    Ok(subject @ Subject { id, .. }) => {
                        sampled.entry(id).or_default().subject = subject
                    }
                    Err(mpsc::TryRecvError::Empty) => break,
                    Err(mpsc::TryRecvError::Disconnected) => return,
                }
            }
            number = number.wrapping_add(1);
            let workers = sampled.values().filter(|it| it.subject.is_worker).count();
            let turn = (workers.div_ceil(WORKERS_PER_TICK) as u32).min(longest_turn);
            sampled.retain(|id, process| {
                let periods = if process.subject.is_worker { turn } else { 1 };
                if !number.wrapping_add(*id).is_multiple_of(periods) {
                    return true;
                }
                let is_on = is_on.load(Ordering::Relaxed);
                let tick = process.tick(&tasks, &stacks, is_on, longest_turn / periods);
                tick.is_some_and(|tick| send.send(Tick { periods, ..tick }).is_ok())
            });
        };
        std::thread::Builder::new().name("sample".into()).spawn(run)?;
        Ok(Self { processes, ticks })
    }
}

impl Sampled {
    /// `None` once the process is gone. `longest_turn` is in its own ticks.
    fn tick(
        &mut self,
        tasks: &Tasks,
        stacks: &Stacks,
        is_on: bool,
        longest_turn: u32,
    ) -> Option<Tick> {
        let target = self.subject.target.upgrade()?;
        let time_ns = clock::now_ns();
        // A thread may never wake, so a reading from before an interpreter was known is not kept.
        let known = {
            let image = target.image();
            (image.python.is_some(), image.torchscript.is_some())
        };
        if !is_on || known != (self.has_python, self.has_torchscript) {
            (self.has_python, self.has_torchscript) = known;
            self.threads.clear();
        }
        self.ticks = self.ticks.wrapping_add(1);

        let crowd = Some(self.threads.len()).filter(|&count| count > CROWD_OF_THREADS);
        let turn = (crowd.unwrap_or(1).div_ceil(THREADS_PER_TICK) as u32).min(longest_turn);
        let since_listed = self.ticks.wrapping_sub(self.listed);
        if is_on && since_listed >= turn {
            let states = self.list(tasks, &target)?;
            self.take_listing(&states, target.pid, time_ns, turn > 1);
        } else {
            self.look_at_the_busy(tasks);
        }

        let (now, mut dozing) = (self.ticks, Vec::new());
        for thread in self.threads.values_mut().filter(|thread| thread.looked == now) {
            if thread.is_helper && now.wrapping_sub(thread.updated) < TICKS_PER_HELPER_READING {
                continue;
            }
            if turn > 1 && thread.is_dozing(time_ns) {
                dozing.push(thread);
            } else {
                thread.update(tasks, stacks, &target);
            }
        }
        dozing.sort_unstable_by_key(|thread| Reverse(now.wrapping_sub(thread.updated)));
        let readings = since_listed.min(turn).div_ceil(TICKS_PER_DOZING_READING) as usize;
        dozing.into_iter().take(readings).for_each(|thread| thread.update(tasks, stacks, &target));

        let wait = |thread: &Thread| {
            Some((thread.wait.as_ref()?.wait.clone(), thread.looked == now && thread.is_as_read()))
        };
        let waits = self.threads.values().filter_map(wait).collect();
        let (pid, process) = (target.pid, self.subject.id);
        Some(Tick { pid, process, time_ns, periods: 1, read_ns: clock::now_ns(), waits })
    }

    fn take_listing(&mut self, states: &[TaskState], pid: u32, time_ns: u64, is_crowd: bool) {
        let now = self.ticks;
        let ticks = now.wrapping_sub(std::mem::replace(&mut self.listed, now));
        let mut room = THREADS_PER_TICK;
        for &state in states {
            let thread = self.threads.entry(state.tid).or_default();
            let before = std::mem::replace(&mut thread.listed_switches, state.switches);
            let switches =
                if thread.state.task == 0 { 0 } else { state.switches.wrapping_sub(before) };
            if switches > 0 {
                thread.switched_ns = time_ns;
            }
            let is_busy = switches >= ticks.div_ceil(TICKS_PER_BUSY_SWITCH).into();
            // The main thread is listed first.
            thread.is_busy = is_crowd && room > 0 && (is_busy || state.tid == pid);
            room -= usize::from(thread.is_busy);
            (thread.state, thread.looked) = (state, now);
        }
        self.threads.retain(|_, thread| thread.looked == now);
    }

    fn look_at_the_busy(&mut self, tasks: &Tasks) {
        for thread in self.threads.values_mut().filter(|thread| thread.is_busy) {
            match tasks.inspect(thread.state.task).filter(|it| it.state.tid == thread.state.tid) {
                Some(Inspection { state, .. }) => {
                    (thread.state, thread.looked) = (state, self.ticks)
                }
                None => (thread.wait, thread.is_busy) = (None, false),
            }
        }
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
