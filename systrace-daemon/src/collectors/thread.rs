//! Running a collector that needs no eBPF. It has a thread, which sends messages to the recorder.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::SyncSender,
    },
    thread::{self, JoinHandle},
};

use crate::{messages::RecorderMessage, target::ProcessList};

/// What a collector's thread works with.
pub struct ThreadContext {
    recorder: SyncSender<RecorderMessage>,
    pub processes: ProcessList,
    /// Where the host's drivers and `/sys` are.
    pub driver_root: PathBuf,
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
    ) -> Self {
        Self { recorder, processes, driver_root, progress: Arc::default() }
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
