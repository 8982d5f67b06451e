//! How the control thread answers a client's requests.

use std::time::Duration;

use anyhow::{Result, ensure};
use systrace_control::{Reply, Settings, Status};
use systrace_recording::proto::{change::Author, collector_status::State};
use tokio::sync::oneshot;

use super::{CollectorControl, deadline};
use crate::{
    collectors::CollectorSettings,
    messages::{ControlCommand, Outcome, TrackerMessage},
};

/// How long a window stays open by default, so that a forgotten one closes.
pub const DEFAULT_WINDOW: Duration = Duration::from_secs(10);

pub fn refusal(error: anyhow::Error) -> Reply {
    Reply::Error(format!("{error:#}"))
}

impl CollectorControl {
    /// Turns a collector on. The reply goes out once the tracker has set its probes.
    pub(super) fn open(&mut self, name: &str, settings: &Settings, reply: oneshot::Sender<Reply>) {
        match self.enable(name, settings, Author::User) {
            Ok(collector) => self.await_probes(collector, reply),
            Err(error) => drop(reply.send(refusal(error))),
        }
    }

    /// Opens a window for the live verdict, unless the user has it open.
    pub(super) fn investigate(&mut self, name: &str, settings: &Settings) {
        if self.collectors.iter().any(|it| it.name == name && !it.is_on())
            && let Ok(collector) = self.enable(name, settings, Author::Diagnosis)
        {
            self.await_probes(collector, oneshot::channel().0);
        }
    }

    fn await_probes(&self, collector: usize, reply: oneshot::Sender<Reply>) {
        let commands = self.channels.control.clone();
        let then = move |outcomes| {
            drop(commands.send(ControlCommand::Attached { collector, outcomes, reply }))
        };
        let _ =
            self.channels.tracker.send(TrackerMessage::ReportOutcomes(collector, Box::new(then)));
    }

    /// A collector's time counts from here, as its probes may have taken much of it.
    pub(super) fn confirm(&mut self, number: usize, outcomes: &[Outcome]) -> Reply {
        let (attached, refused): (Vec<_>, Vec<_>) =
            outcomes.iter().partition(|(state, _)| *state == State::Attached);
        let collector = &mut self.collectors[number];
        let name = collector.name.clone();
        let needs_probes = collector.is_window && collector.thread.is_none();
        if let Some((_, reason)) = refused.first().filter(|_| attached.is_empty() && needs_probes) {
            self.turn_off(number, Author::User);
            self.collectors[number].note = reason.clone();
            return Reply::Error(format!("cannot turn `{name}` on: {reason}"));
        }
        let limit = collector.settings.duration.filter(|limit| !limit.is_zero());
        if collector.is_on() {
            collector.until = deadline(limit);
        }
        let how_long = limit.map_or("until it is disabled".into(), |limit| {
            format!("for {}", humantime::format_duration(limit))
        });
        let spared = if collector.stays_on { ", whatever the budget," } else { "" };
        let mut sentences = vec![format!("`{name}` is on{spared} {how_long}")];
        let costs = self.catalog.descriptions.get(&name).and_then(|it| it.costs.as_ref());
        sentences.extend(costs.map(|costs| {
            format!(
                "cost: {costs}{}",
                if collector.has_measured_cost() { ". `systrace status` measures it" } else { "" }
            )
        }));
        sentences.extend(collector.thread.as_ref().and_then(|thread| thread.limit.clone()));
        sentences.extend(refused.first().map(|(_, reason)| format!("not everywhere: {reason}")));
        if outcomes.is_empty() && self.catalog.is_probed(&name) && needs_probes {
            sentences.push("no process has any of its libraries yet".into());
        }
        Reply::Done(sentences)
    }

    fn enable(&mut self, name: &str, settings: &Settings, author: Author) -> Result<usize> {
        let number = self.catalog.find_collector(name)?;
        let name = &self.collectors[number].name.clone();
        let mut settings = CollectorSettings::parse(name, settings, &self.catalog)?;
        let followed: Vec<_> =
            self.channels.processes.all().iter().map(|(_, target)| target.pid).collect();
        let unknown = settings.pids.iter().flatten().find(|pid| !followed.contains(pid));
        ensure!(unknown.is_none(), "the daemon follows no process {}", unknown.unwrap_or(&0));
        let collector = &self.collectors[number];
        ensure!(
            self.has_sched() || !collector.row.needs_sched(),
            "`{name}` needs `sched`. Enable that first"
        );
        if collector.is_window {
            settings.duration.get_or_insert(DEFAULT_WINDOW);
        }
        if collector.thread.is_some() {
            self.turn_off(number, Author::User);
        }
        let collector = &mut self.collectors[number];
        let is_default = collector.shed.is_some()
            || collector.is_on() && (collector.until.is_none() || collector.stays_on);
        collector.stays_on = is_default && !collector.is_window;
        (collector.until, collector.settings) = (None, settings);
        self.start(number).map_err(|error| error.context(format!("cannot turn `{name}` on")))?;
        let collector = &mut self.collectors[number];
        // This deadline closes the window even if the tracker never confirms it.
        collector.until = deadline(collector.settings.duration).map(|until| until + DEFAULT_WINDOW);
        (collector.is_asked_for, collector.shed) = (true, None);
        self.apply();
        self.announce(number, author);
        Ok(number)
    }

    pub(super) fn disable(&mut self, name: &str) -> Result<Reply> {
        let number = self.catalog.find_collector(name)?;
        let name = &self.collectors[number].name.clone();
        let collector = &self.collectors[number];
        if !collector.is_on() && collector.shed.is_none() {
            return Ok(Reply::Done(vec![format!("`{name}` was off already")]));
        }
        self.turn_off(number, Author::User);
        let note = Some(self.collectors[number].note.clone()).filter(|note| !note.is_empty());
        Ok(Reply::Done([format!("`{name}` is off")].into_iter().chain(note).collect()))
    }

    pub(super) fn status(&self) -> Status {
        let mut collectors: Vec<_> = self.collectors.iter().collect();
        collectors.sort_by_key(|collector| (collector.is_window, &collector.name));
        let pids: Vec<_> =
            self.channels.processes.all().iter().map(|(_, target)| target.pid).collect();
        Status {
            pid: std::process::id(),
            folder: self.folder.clone(),
            seconds: self.started.elapsed().as_secs_f64(),
            processes: pids.len(),
            pids,
            budget_percent: self.guard.as_ref().map(|guard| (1e6 * guard.budget).round() / 1e4),
            collectors: collectors.iter().map(|it| it.status(self.has_sched())).collect(),
        }
    }
}
