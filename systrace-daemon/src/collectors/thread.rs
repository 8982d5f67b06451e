//! Running a collector that needs no eBPF. It has a thread, which sends messages to the recorder.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::{self, SyncSender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::{
    clock,
    detail::Detail,
    messages::RecorderMessage,
    target::{ProcessList, Target},
};

/// The traced processes, with their ids.
pub type Processes = [(u32, Arc<Target>)];

/// Takes the processes. Returns what it has read of them, and how long to wait before
/// the next time.
pub type Poll = Box<dyn FnMut(&Processes) -> (Vec<RecorderMessage>, Duration) + Send>;

/// How soon a poll is repeated while there is no process yet.
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A paced poll waits this many times as long as it took, so that it costs little in any job.
const IDLE_RATIO: u32 = 1000;
/// What cheap polls leave of that is saved up, and lets the first costly ones come sooner. A trend in
/// new workers then shows within seconds.
const MAX_SAVINGS: Duration = Duration::from_millis(500);
const SAVINGS_IDLE_RATIO: u32 = 60;
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(60);

/// What a collector's thread works with.
pub struct ThreadContext {
    recorder: SyncSender<RecorderMessage>,
    pub processes: ProcessList,
    /// Where the host's drivers and `/sys` are.
    pub driver_root: PathBuf,
    pub detail: Detail,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    is_closed: AtomicBool,
    events: AtomicU64,
    lost: AtomicU64,
}

/// The collector runs until this is closed or dropped.
pub struct CollectorThread {
    /// What the collector cannot see on this host.
    pub limit: Option<String>,
    progress: Arc<Progress>,
    /// Stops the kernel's side at once, whatever the thread is busy with.
    pub switch_off: Option<Box<dyn FnOnce() + Send>>,
    thread: Option<JoinHandle<()>>,
}

impl ThreadContext {
    pub fn new(
        recorder: SyncSender<RecorderMessage>,
        processes: ProcessList,
        driver_root: PathBuf,
        detail: Detail,
    ) -> Self {
        Self { recorder, processes, driver_root, detail, progress: Arc::default() }
    }

    pub fn spawn(
        self,
        name: &str,
        run: impl FnOnce(Self) + Send + 'static,
    ) -> io::Result<CollectorThread> {
        let progress = self.progress.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(|| run(self))?;
        Ok(CollectorThread { limit: None, progress, switch_off: None, thread: Some(thread) })
    }

    /// Repeats each of `polls` on a thread of its own. Those are never joined, since a read of a stuck
    /// process or file system may never return.
    pub fn poll(self, name: &str, polls: Vec<Poll>) -> io::Result<CollectorThread> {
        let (send, results) = mpsc::sync_channel(polls.len());
        for mut poll in polls {
            let (processes, progress, send) =
                (self.processes.clone(), self.progress.clone(), send.clone());
            let repeat = move || {
                while !progress.is_closed.load(Relaxed) {
                    let (messages, interval) = match &*processes.all() {
                        [] => (Vec::new(), FIRST_POLL_INTERVAL),
                        all => poll(all),
                    };
                    if !messages.is_empty() && send.send(messages).is_err() {
                        return;
                    }
                    thread::sleep(interval);
                }
            };
            thread::Builder::new().name(name.into()).spawn(repeat)?;
        }
        let mut running = self.spawn(name, move |context| {
            let while_open = results.iter().take_while(|_| context.is_open());
            while_open.flatten().for_each(|message| context.send(message));
        })?;
        running.switch_off = Some(Box::new(move || drop(send.try_send(Vec::new()))));
        Ok(running)
    }

    /// While the recording is brief, `poll` is repeated at most once in `least`.
    pub fn slower_while_brief(&self, mut poll: Poll, least: Duration) -> Poll {
        let detail = self.detail.clone();
        Box::new(move |processes| {
            let (messages, interval) = poll(processes);
            (messages, if detail.is_brief() { interval.max(least) } else { interval })
        })
    }

    pub fn is_open(&self) -> bool {
        !self.progress.is_closed.load(Relaxed)
    }

    /// Waits while the recorder is behind.
    pub fn send(&self, message: RecorderMessage) {
        match &message {
            RecorderMessage::Events(events) => {
                self.progress.events.fetch_add(events.len() as u64, Relaxed)
            }
            RecorderMessage::Lost(loss) => self.progress.lost.fetch_add(loss.count, Relaxed),
            _ => 0,
        };
        let _ = self.recorder.send(message);
    }
}

impl CollectorThread {
    pub fn events(&self) -> u64 {
        self.progress.events.load(Relaxed)
    }

    pub fn lost(&self) -> u64 {
        self.progress.lost.load(Relaxed)
    }

    /// Its thread goes on until it has sent all that it has.
    pub fn close(&mut self) {
        self.progress.is_closed.store(true, Relaxed);
        self.switch_off.take().into_iter().for_each(|switch_off| switch_off());
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for CollectorThread {
    fn drop(&mut self) {
        self.close();
        self.thread.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}

/// Repeats `read` as often as it can afford to.
pub fn paced(mut read: impl FnMut(&Processes) -> Vec<RecorderMessage> + Send + 'static) -> Poll {
    let mut savings = MAX_SAVINGS;
    Box::new(move |processes| {
        let began_ns = clock::thread_cpu_ns();
        let messages = read(processes);
        let took = Duration::from_nanos(clock::thread_cpu_ns() - began_ns);
        let ratio = if savings > took { SAVINGS_IDLE_RATIO } else { IDLE_RATIO };
        let interval = (took * ratio).clamp(MIN_INTERVAL, MAX_INTERVAL);
        savings = (savings + interval / IDLE_RATIO).saturating_sub(took).min(MAX_SAVINGS);
        (messages, interval)
    })
}
