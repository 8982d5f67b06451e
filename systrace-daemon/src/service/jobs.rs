//! Keeping one recorder on each job.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use systrace_control::{Reply, Request};
use systrace_recording::Owner;
use tokio::sync::mpsc::UnboundedSender;

use super::{
    Directory, Event,
    recorder::{Ending, Recorder, belongs},
    scanner::Candidate,
};
use crate::{logging::log_line, options::Options};

/// How long a process waits for a recorder after its first has failed, and at most.
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

pub struct Jobs {
    recorders: Vec<Recorder>,
    /// By pid and start time: when to try again, and the wait before that.
    retries: BTreeMap<(u32, u64), (Instant, Duration)>,
    /// The `tracing` lines of the jobs that were there at the start, until all have given theirs.
    held_back: Option<Vec<String>>,
    owner: Option<Owner>,
    directory: Directory,
    events: UnboundedSender<Event>,
}

impl Jobs {
    pub fn new(owner: Option<Owner>, directory: Directory, events: UnboundedSender<Event>) -> Self {
        Self {
            recorders: Vec::new(),
            retries: BTreeMap::new(),
            held_back: Some(Vec::new()),
            owner,
            directory,
            events,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.recorders.is_empty()
    }

    pub async fn take_in(&mut self, mut candidates: Vec<Candidate>, options: &Options) {
        let key = |candidate: &Candidate| (candidate.pid, candidate.start_ns);
        self.retries.retain(|known, _| candidates.iter().any(|it| key(it) == *known));
        for recorder in &mut self.recorders {
            // The last stays, so that a rank which is started again finds its job.
            let is_there = |root: &Candidate| candidates.iter().any(|it| key(it) == key(root));
            if recorder.roots.iter().any(is_there) {
                recorder.roots.retain(is_there);
            }
        }
        let is_root = |it: &Candidate| {
            self.recorders.iter().flat_map(|r| &r.roots).any(|root| key(root) == key(it))
        };
        let is_due = |it: &Candidate| {
            self.retries.get(&key(it)).is_none_or(|(due, _)| *due <= Instant::now())
        };
        candidates.retain(|candidate| !is_root(candidate) && is_due(candidate));
        if !candidates.is_empty() {
            // One that has lost its parent is still followed.
            for reply in self.directory.ask_all(&Request::Status {}).await {
                if let Reply::Status(status) = reply {
                    candidates.retain(|candidate| !status.pids.contains(&candidate.pid));
                }
            }
        }

        let mut new: Vec<Vec<Candidate>> = Vec::new();
        for candidate in candidates {
            if let Some(recorder) = self.recorders.iter_mut().find(|it| it.wants(&candidate)) {
                recorder.follow(candidate);
            } else if let Some(roots) = new.iter_mut().find(|roots| belongs(roots, &candidate)) {
                roots.push(candidate);
            } else {
                new.push(vec![candidate]);
            }
        }
        let room = options.service.max_jobs.saturating_sub(self.recorders.len());
        let untraced = new.len().saturating_sub(room);
        if untraced > std::mem::replace(&mut self.directory.entries().untraced_jobs, untraced) {
            log::warn!(
                "jobs that are not traced, as --max-jobs are already: {untraced}. Raise that"
            );
        }
        for roots in new.into_iter().take(room) {
            match Recorder::start(
                roots.clone(),
                &options.forwarded,
                self.owner,
                self.events.clone(),
            ) {
                Ok(recorder) => self.recorders.push(recorder),
                Err(error) => self.failed(&roots, &error.to_string()),
            }
        }
        self.publish();
    }

    pub fn said(&mut self, pid: u32, line: String) {
        if !line.starts_with("tracing ") {
            return log_line(format_args!("{line}"));
        }
        self.recorders.iter_mut().filter(|it| it.pid == pid).for_each(|it| it.is_attached = true);
        match &mut self.held_back {
            Some(lines) => lines.push(line),
            None => log_line(format_args!("{line}")),
        }
        self.publish();
    }

    pub fn ended(&mut self, pid: u32, Ending { status, last_word }: Ending) {
        let Some(recorder) = self.recorders.extract_if(.., |it| it.pid == pid).next() else {
            return;
        };
        last_word.into_iter().for_each(|overview| self.directory.remember(overview));
        match status {
            Ok(status) if status.success() => {}
            Ok(status) => self.failed(&recorder.roots, &status.to_string()),
            Err(error) => self.failed(&recorder.roots, &error.to_string()),
        }
        self.publish();
    }

    /// Those that are still wanted get new recorders.
    pub fn stop(&mut self, is_it: impl Fn(&Candidate) -> bool) {
        self.recorders.iter_mut().filter(|it| it.roots.iter().any(&is_it)).for_each(Recorder::stop);
    }

    fn failed(&mut self, roots: &[Candidate], why: &str) {
        for root in roots {
            let before = self.retries.get(&(root.pid, root.start_ns));
            let wait = before.map_or(RETRY.0, |(_, wait)| RETRY.1.min(2 * *wait));
            self.retries.insert((root.pid, root.start_ns), (Instant::now() + wait, wait));
        }
        log::warn!(
            "the recorder of pid {} failed ({why}). It is tried again if that lives",
            roots[0].pid
        );
    }

    fn publish(&mut self) {
        let mut entries = self.directory.entries();
        entries.recorders = self.recorders.iter().map(|it| (it.pid, it.socket.clone())).collect();
        if let Some(lines) =
            self.held_back.take_if(|_| self.recorders.iter().all(|it| it.is_attached))
        {
            log_line(format_args!(
                "tracing jobs as they start ({} so far) into {}",
                lines.len(),
                entries.folder
            ));
            lines.iter().for_each(|line| log_line(format_args!("{line}")));
        }
    }
}
