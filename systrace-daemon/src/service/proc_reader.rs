//! Reading a process's files in `/proc` without waiting for it indefinitely.
//!
//! Most of those files take the process's `mmap_lock`, and even `stat` can wait for an exec. Such
//! a read cannot be cancelled, so it is left behind on its thread.

use std::{
    fs,
    os::unix::fs::MetadataExt as _,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::{Duration, Instant},
};

use tokio::{task::spawn_blocking, time::timeout};

const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout is divided among the reads that got stuck in this time, so that many processes
/// which get stuck at once, as in an outage of a file system, delay a scan only by seconds.
const BURST: Duration = Duration::from_secs(10);
const MAX_THREADS: usize = 256;
/// One user's stuck processes leave threads for those of others.
const MAX_THREADS_PER_USER: usize = 64;

#[derive(Clone, Default)]
pub struct ProcReader(Arc<Mutex<Vec<Read>>>);

struct Read {
    pid: u32,
    uid: Option<u32>,
    started: Instant,
    /// The thread holds the strong reference until the read returns.
    running: Weak<()>,
}

impl ProcReader {
    /// Runs `read` on another thread. Returns `None` if it takes too long, or if an earlier read of
    /// that process is still stuck.
    pub async fn read<T: Send + 'static>(
        &self,
        pid: u32,
        read: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        // Looking up the folder takes no lock of the process.
        let uid = fs::metadata(format!("/proc/{pid}")).ok().map(|folder| folder.uid());
        let (running, limit) = self.reserve(pid, uid)?;
        let task = spawn_blocking(move || {
            let _running = running;
            read()
        });
        let outcome = timeout(limit, task).await.inspect_err(|_| {
            log::warn!(
                "pid {pid} is stuck, and cannot be looked at for training until it moves on"
            );
        });
        outcome.ok()?.ok()
    }

    /// Takes one of the threads, and returns the timeout for its read.
    fn reserve(&self, pid: u32, uid: Option<u32>) -> Option<(Arc<()>, Duration)> {
        let mut reads = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        reads.retain(|read| read.running.strong_count() > 0);
        if reads.len() >= MAX_THREADS
            || reads.iter().any(|read| read.pid == pid)
            || reads.iter().filter(|read| read.uid == uid).count() >= MAX_THREADS_PER_USER
        {
            return None;
        }
        let running = Arc::new(());
        reads.push(Read { pid, uid, started: Instant::now(), running: Arc::downgrade(&running) });
        let recent = reads.iter().filter(|read| read.started.elapsed() < BURST).count();
        Some((running, READ_TIMEOUT / recent.max(1) as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stuck_reads_take_one_thread_for_each_process_and_leave_some_for_other_users() {
        let reader = ProcReader::default();
        let reserve_all = |uid: u32| {
            let pids = (0..100).flat_map(|index| [1000 * uid + index; 2]);
            Vec::from_iter(pids.filter_map(|pid| reader.reserve(pid, Some(uid))))
        };
        let mut stuck = Vec::from_iter((0..5).map(reserve_all));
        assert_eq!(Vec::from_iter(stuck.iter().map(Vec::len)), [64, 64, 64, 64, 0]);
        stuck[0].clear();
        assert!(reader.reserve(1000, Some(9)).is_none());
        assert!(reader.reserve(0, Some(0)).is_some());
    }
}
