//! Sampling the threads that are blocked, which no CPU's timer finds.
//!
//! A stack at every switch would slow the job too much. So at each tick the daemon reads those that
//! are blocked just then, from outside, and keeps a reading only if the thread has not run since.
//!
//! The work of a tick is bounded. In a crowd of workers or of threads, and out of focus in a brief
//! recording, each is looked at only at some ticks, and what is read then stands for the others.

mod process;
mod thread;

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::Duration,
};

use self::process::Sampled;
use super::{PendingStack, StackCache, Stacks};
use crate::{clock, detail::Focus, kernel::Tasks, python::Frames, target::Target};

/// With more workers than this, they take turns.
const WORKERS_PER_TICK: usize = 8;
/// Each has its turn at least this often.
const LONGEST_TURN: Duration = Duration::from_millis(400);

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
    /// A thread that is not among these is taken to be where it last was.
    pub sightings: Vec<Sighting>,
}

#[derive(Debug)]
pub struct Sighting {
    pub tid: u32,
    /// `None` if it is not blocked, or is gone.
    pub wait: Option<Arc<Wait>>,
    /// The thread has not run since that wait was read.
    pub is_current: bool,
    pub is_in_focus: bool,
}

/// The recorder's handle to the sampler's thread, which ends when this is dropped.
pub struct Sampler {
    /// A process is sent again when its part or its focus changes.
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
    /// Set while the recording is brief.
    pub focus: Option<Focus>,
}

/// What threads are read with.
struct Reader {
    tasks: Tasks,
    stacks: Stacks,
    cache: StackCache,
}

impl Tick {
    /// The waits that threads were seen to be in at this tick.
    pub fn current_waits(&self) -> impl Iterator<Item = &Arc<Wait>> {
        self.sightings.iter().filter(|it| it.is_current).flat_map(|it| &it.wait)
    }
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
        let mut reader = Reader { tasks, stacks, cache: StackCache::default() };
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
                let periods = match &process.subject {
                    Subject { focus: Some(Focus(tids)), .. } if tids.is_empty() => longest_turn,
                    Subject { is_worker: true, .. } => turn,
                    _ => 1,
                };
                if !number.wrapping_add(*id).is_multiple_of(periods) {
                    return true;
                }
                let is_on = is_on.load(Ordering::Relaxed);
                let tick = process.tick(&mut reader, is_on, periods, longest_turn / periods);
                tick.is_some_and(|tick| send.send(tick).is_ok())
            });
        };
        std::thread::Builder::new().name("sample".into()).spawn(run)?;
        Ok(Self { processes, ticks })
    }
}
