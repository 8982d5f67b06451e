//! The collectors that need no eBPF. Each has a thread, which reads the kernel and tells the recorder.

pub mod counters;
pub mod ftrace;

use std::{
    io,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::SyncSender,
    },
    thread::{self, JoinHandle},
};

use crate::{recorder::News, target::Target};

/// The processes that are followed, with their ids.
#[derive(Clone, Default)]
pub struct Roster(Arc<Mutex<Vec<Member>>>);

type Member = (u32, Weak<Target>);

/// A window's way to the recorder.
pub struct Outlet {
    news: SyncSender<News>,
    pub roster: Roster,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    is_closed: AtomicBool,
    events: AtomicU64,
    lost: AtomicU64,
}

/// A window is open until this is closed or dropped.
pub struct Running {
    /// What it cannot see here.
    pub limit: Option<String>,
    progress: Arc<Progress>,
    /// Stops the kernel's side at once, whatever the thread is busy with.
    pub switch_off: Option<Box<dyn FnOnce() + Send>>,
    thread: Option<JoinHandle<()>>,
}

impl Roster {
    pub fn add(&self, id: u32, target: &Arc<Target>) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(_, target)| target.strong_count() > 0);
        all.push((id, Arc::downgrade(target)));
    }

    pub fn all(&self) -> Vec<(u32, Arc<Target>)> {
        let all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        all.iter().filter_map(|(id, target)| Some((*id, target.upgrade()?))).collect()
    }
}

impl Outlet {
    pub fn new(news: SyncSender<News>, roster: Roster) -> Self {
        Self { news, roster, progress: Arc::default() }
    }

    pub fn spawn(self, name: &str, run: impl FnOnce(Self) + Send + 'static) -> io::Result<Running> {
        let progress = self.progress.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(|| run(self))?;
        Ok(Running { limit: None, progress, switch_off: None, thread: Some(thread) })
    }

    pub fn is_open(&self) -> bool {
        !self.progress.is_closed.load(Relaxed)
    }

    /// Waits while the recorder is behind.
    pub fn send(&self, news: News) {
        match &news {
            News::Events(events) => self.progress.events.fetch_add(events.len() as u64, Relaxed),
            News::Lost(loss) => self.progress.lost.fetch_add(loss.count, Relaxed),
            _ => 0,
        };
        let _ = self.news.send(news);
    }
}

impl Running {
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

impl Drop for Running {
    fn drop(&mut self) {
        self.close();
        self.thread.take().into_iter().for_each(|thread| drop(thread.join()));
    }
}
