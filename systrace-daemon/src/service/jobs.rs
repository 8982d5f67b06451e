//! Keeping one recorder on each job.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use systrace_control::{Reply, Request};
use systrace_recording::Owner;
use tokio::sync::mpsc::UnboundedSender;

use super::{
    aggregate::Aggregator,
    recorder::{Event, Recorder},
    scanner::Candidate,
};
use crate::{
    collectors::SCHED,
    kernel::{Dispatcher, DispatcherSlot, Layout},
    logging::log_line,
    options::{Options, RecordingOptions},
    protocol::{ProcessId, Start},
    server::Backend as _,
};

/// The wait for a new recorder after one has failed. It doubles with each failure.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);

pub struct Jobs {
    recorders: Vec<Recorder>,
    /// It is attached only while there are jobs.
    dispatcher: Option<Dispatcher>,
    /// When to try a process again, and the delay that led to that time.
    retries: BTreeMap<ProcessId, (Instant, Duration)>,
    /// The summaries of the jobs that were there at the start, until all of those are ready.
    held_back: Option<Vec<String>>,
    owner: Option<Owner>,
    aggregator: Aggregator,
    events: UnboundedSender<Event>,
}

impl Jobs {
    pub fn new(
        owner: Option<Owner>,
        aggregator: Aggregator,
        events: UnboundedSender<Event>,
    ) -> Self {
        let (recorders, dispatcher, retries) = Default::default();
        Self {
            recorders,
            dispatcher,
            retries,
            held_back: Some(Vec::new()),
            owner,
            aggregator,
            events,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.recorders.is_empty()
    }

    pub fn roots(&self) -> impl Iterator<Item = ProcessId> {
        self.recorders.iter().flat_map(|recorder| &recorder.roots).map(|root| root.id)
    }

    /// Gives each of the `candidates` of a scan to a recorder, unless it has one.
    pub async fn assign(&mut self, mut candidates: Vec<Candidate>, options: &Options) {
        let is_there = |id: ProcessId| candidates.iter().any(|it| it.id == id);
        self.retries.retain(|&id, _| is_there(id));
        for recorder in &mut self.recorders {
            // The last roots stay, so that a rank which is started again finds its job.
            if recorder.roots.iter().any(|root| is_there(root.id)) {
                recorder.roots.retain(|root| is_there(root.id));
            }
        }
        let is_due = |id| self.retries.get(&id).is_none_or(|(due, _)| *due <= Instant::now());
        candidates.retain(|it| is_due(it.id) && !self.roots().any(|root| root == it.id));
        if !candidates.is_empty() {
            // An orphan looks like a new job, but its recorder still follows it.
            for reply in self.aggregator.ask_all(&Request::Status {}).await {
                if let Reply::Status(status) = reply {
                    candidates.retain(|candidate| !status.pids.contains(&candidate.id.pid));
                }
            }
        }

        let mut new: Vec<Vec<Candidate>> = Vec::new();
        for candidate in candidates {
            if let Some(recorder) = self.recorders.iter_mut().find(|it| it.wants(&candidate)) {
                recorder.follow(candidate);
            } else if let Some(roots) = new.iter_mut().find(|roots| candidate.belongs_with(roots)) {
                roots.push(candidate);
            } else {
                new.push(vec![candidate]);
            }
        }
        let room = options.service.max_jobs.saturating_sub(self.recorders.len());
        let untraced = new.len().saturating_sub(room);
        if untraced > std::mem::replace(&mut self.aggregator.state().untraced_jobs, untraced) {
            log::warn!(
                "jobs that are not traced, as --max-jobs are already: {untraced}. Raise that"
            );
        }
        for roots in new.into_iter().take(room) {
            let user = roots[0].labels.get("uid").and_then(|uid| uid.parse().ok());
            let mut start = Start {
                options: options.recording.clone(),
                owner: self.owner.map(|owner| (owner.uid, owner.gid)),
                user: user.filter(|&uid| uid != 0 && self.aggregator.serves_users()),
                roots: roots.iter().map(|root| root.id).collect(),
                slot: self.free_slot(&options.recording),
            };
            let labels = roots[0].labels.iter().map(|(&name, value)| (name.into(), value.clone()));
            start.options.label.extend(labels);
            match Recorder::start(start, roots.clone(), self.events.clone()) {
                Ok(recorder) => self.recorders.push(recorder),
                Err(error) => self.failed(&roots, &error.to_string()),
            }
        }
        self.publish();
    }

    pub fn handle(&mut self, event: Event) {
        match event {
            Event::Ready { pid, recording, summary } => {
                if let Some(recorder) = self.recorders.iter_mut().find(|it| it.pid == pid) {
                    (recorder.is_ready, recorder.identity.recording) = (true, recording);
                }
                match &mut self.held_back {
                    Some(lines) => lines.push(summary),
                    None => log_line(format_args!("{summary}")),
                }
            }
            Event::Exited { pid, status, last_overview } => {
                let Some(index) = self.recorders.iter().position(|it| it.pid == pid) else {
                    return;
                };
                let Recorder { roots, identity, slot, .. } = self.recorders.remove(index);
                drop(slot.map(DispatcherSlot::clear));
                self.aggregator.add_finished(identity, last_overview);
                match status {
                    Ok(status) if status.success() => {}
                    Ok(status) => self.failed(&roots, &status.to_string()),
                    Err(error) => self.failed(&roots, &error.to_string()),
                }
            }
        }
        self.publish();
    }

    /// Stops the recorders that have a matching root. Jobs that are still wanted get new ones.
    pub fn stop(&mut self, matches: impl Fn(ProcessId) -> bool) {
        let is_affected = |it: &&mut Recorder| it.roots.iter().any(|root| matches(root.id));
        self.recorders.iter_mut().filter(is_affected).for_each(Recorder::stop);
    }

    fn free_slot(&mut self, options: &RecordingOptions) -> Option<DispatcherSlot> {
        let is_wanted = !options.forbidden(&options.load_catalog().ok()?).ok()?.contains(SCHED);
        if self.dispatcher.is_none() && is_wanted {
            self.dispatcher = Layout::read(&options.btf)
                .and_then(|layout| Dispatcher::attach(&layout))
                .inspect_err(|error| log::debug!("there is no dispatcher: {error:#}"))
                .ok();
        }
        let is_free = |slot: &_| self.recorders.iter().all(|it| it.slot.as_ref() != Some(slot));
        self.dispatcher.as_ref().filter(|_| is_wanted)?.slots().find(is_free)
    }

    fn failed(&mut self, roots: &[Candidate], why: &str) {
        for root in roots {
            let before = self.retries.get(&root.id);
            let delay = before.map_or(MIN_RETRY_DELAY, |(_, it)| MAX_RETRY_DELAY.min(2 * *it));
            self.retries.insert(root.id, (Instant::now() + delay, delay));
        }
        log::warn!(
            "the recorder of pid {} failed ({why}). It is tried again if that lives",
            roots[0].id.pid
        );
    }

    fn publish(&mut self) {
        self.dispatcher.take_if(|_| self.recorders.iter().all(|it| it.slot.is_none()));
        let mut state = self.aggregator.state();
        state.recorders =
            self.recorders.iter().map(|it| (it.identity.clone(), it.client.clone())).collect();
        if let Some(lines) = self.held_back.take_if(|_| self.recorders.iter().all(|it| it.is_ready))
        {
            log_line(format_args!(
                "tracing jobs as they start ({} so far) into {}",
                lines.len(),
                state.folder
            ));
            lines.iter().for_each(|line| log_line(format_args!("{line}")));
        }
    }
}
