//! Compressing and writing batches, off the thread that drains the ring.

use std::{
    io, mem,
    path::PathBuf,
    sync::mpsc::{self, Receiver, SyncSender, TrySendError},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use systrace_recording::{Batch, Writer};

use super::privacy::Privacy;
use crate::live::{Feedback, LiveAnalysis};

/// While the disk is further behind than this, events wait in the ring, which counts what it drops.
const MAX_QUEUED_BATCHES: usize = 4;
const LAST_VERDICT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct WriterThread {
    batches: SyncSender<Batch>,
    batch_capacity: usize,
    thread: JoinHandle<Result<PathBuf>>,
}

impl WriterThread {
    /// Each batch goes on to the `analysis` once it is written.
    pub fn start(writer: Writer, analysis: LiveAnalysis) -> io::Result<Self> {
        let ((batches, queue), batch_capacity) =
            (mpsc::sync_channel(MAX_QUEUED_BATCHES), writer.batch_capacity());
        let thread = thread::Builder::new()
            .name("write".into())
            .spawn(move || run(writer, analysis, &queue))?;
        Ok(Self { batches, batch_capacity, thread })
    }

    pub fn is_full(&self, batch: &Batch) -> bool {
        batch.events.len() >= self.batch_capacity
    }

    /// Takes the contents of `batch`. If the disk is behind, a batch that still has room keeps them.
    pub fn submit(&self, batch: &mut Batch) {
        if self.is_full(batch) {
            // If the thread has ended, `finish` says why.
            let _ = self.batches.send(mem::take(batch));
        } else if let Err(TrySendError::Full(refused)) = self.batches.try_send(mem::take(batch)) {
            *batch = refused;
        }
    }

    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    /// Seals the recording after `batch`, and returns its folder.
    pub fn finish(self, batch: Batch) -> Result<PathBuf> {
        let _ = self.batches.send(Batch { is_last: true, ..batch });
        drop(self.batches);
        self.thread.join().map_err(|_| {
            anyhow!("writing stopped because of a fault in the daemon. Please report it")
        })?
    }
}

fn run(mut writer: Writer, mut analysis: LiveAnalysis, queue: &Receiver<Batch>) -> Result<PathBuf> {
    // The user is told of each kind of failure once, not at every write.
    let mut reported = Vec::new();
    let mut privacy = writer.header().user.map(Privacy::new);
    for mut batch in queue {
        privacy.iter_mut().for_each(|it| it.apply(&mut batch));
        let mut timeout = Duration::ZERO;
        if batch.is_last {
            // There is no later batch, so wait for the analysis and write its results into this one.
            batch.redact();
            analysis.submit(batch.clone(), writer.unwritten());
            timeout = LAST_VERDICT_TIMEOUT;
        }
        let own_facts = (batch.facts.levels.len(), batch.facts.groups.len());
        for feedback in analysis.feedback(timeout) {
            match feedback {
                Feedback::Facts(facts) => {
                    batch.facts.levels.extend(facts.levels);
                    batch.facts.groups.extend(facts.groups);
                    batch.facts.pauses.extend(facts.pauses);
                }
                Feedback::NewFinding => writer.mark_finding(),
            }
        }
        let result = writer.write(&mut batch);
        ensure!(
            !writer.is_deleted(),
            "{} was deleted while it was being written, so the recording is lost and has stopped. Start the daemon again",
            writer.path().display()
        );
        if let Err(error) = result
            && !reported.contains(&error.kind())
        {
            reported.push(error.kind());
            warn(&writer, &error);
        }
        if !batch.is_last {
            // The analysis already has the facts that it gave back.
            batch.facts.levels.truncate(own_facts.0);
            batch.facts.groups.truncate(own_facts.1);
            batch.facts.pauses.clear();
            analysis.submit(batch, writer.unwritten());
        }
    }
    Ok(writer.current_path())
}

fn warn(writer: &Writer, error: &io::Error) {
    let path = writer.path().display();
    if error.kind() == io::ErrorKind::NotFound {
        log::warn!("{path} is incomplete: {error}. Recording goes on in new files");
    } else {
        log::warn!(
            "cannot write to {path}: {error}. Make room there, or change --max-disk or --output. \
             What is recorded stays readable, and what is dropped meanwhile is counted"
        );
    }
}
