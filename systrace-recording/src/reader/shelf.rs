//! Letting go of a job's ledgers, of which a cluster has too many to hold, and reading them again.

use std::{
    borrow::Cow,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use super::{Job, JobFiles, line_up};

/// Most of a remote read is waiting.
const REMOTE_THREADS_PER_CPU: usize = 4;
const MAX_THREADS: usize = 32;

impl Job {
    /// Keeps of each ledger only the last row, and no levels or files.
    pub(super) fn shelve(&mut self, files: JobFiles) {
        self.ledgers.values_mut().for_each(|rows| *rows = Vec::from_iter(rows.pop()));
        (self.levels, self.files, self.shelved) = (<_>::default(), <_>::default(), Some(files));
    }

    /// The job with all its rows, levels and files, which a large [`Recording`](super::Recording)
    /// does not hold.
    pub fn loaded(&self) -> Cow<'_, Self> {
        // Its damage was told when it was first read.
        let whole = self.shelved.as_ref().and_then(|files| Self::read(files, &mut Vec::new()));
        let Some(Self { ledgers, levels, files, .. }) = whole else { return Cow::Borrowed(self) };
        let mut job = Self { ledgers, levels, files, shelved: None, ..self.clone() };
        for (id, shifts) in &self.step_shifts {
            job.ledgers.get_mut(id).into_iter().for_each(|rows| line_up::renumber(rows, shifts));
        }
        Cow::Owned(job)
    }
}

/// What `work` makes of each of `items`, in their order.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    is_remote: bool,
    work: impl Fn(usize, &T) -> R + Sync,
) -> Vec<R> {
    let cpus = thread::available_parallelism().map_or(1, usize::from);
    let threads = (cpus * if is_remote { REMOTE_THREADS_PER_CPU } else { 1 }).min(MAX_THREADS);
    let next = AtomicUsize::new(0);
    let share = || {
        let indexes = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        let taken = indexes.map_while(|index| Some((index, items.get(index)?)));
        Vec::from_iter(taken.map(|(index, item)| (index, work(index, item))))
    };
    let mut results = thread::scope(|scope| {
        let helpers = Vec::from_iter((1..threads.min(items.len())).map(|_| scope.spawn(share)));
        let mut results = share();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|it| std::panic::resume_unwind(it)));
        }
        results
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
