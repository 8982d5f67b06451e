//! Diagnosis while the recording is made: it logs each finding once, and keeps `systrace top` fed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::mpsc::Sender,
};

use systrace_analysis::{Cause, Finding, Investigation, LiveDiagnosis};
use systrace_control::Overview;
use systrace_recording::{
    Batch, Printable, Writer,
    proto::{Facts, Resource},
};

use super::{Analysis, overview};
use crate::{collectors, detail::Detail, logging::log_line, messages::ControlCommand};

/// A line in a log cannot be taken back, so a slowdown or a leak must hold for this long first.
const CONFIRMATION_NS: u64 = 3_000_000_000;
/// A slowdown that takes this share of each step is beyond doubt, and is logged at once.
const SEVERE_SHARE: f64 = 1.0 / 3.0;
/// A leak must hold longer, since growing memory is mostly a cache that fills.
const LEAK_CONFIRMATION_NS: u64 = 10_000_000_000;
/// An exit is logged after this long, so that ranks which die together are seen together.
const EXIT_CONFIRMATION_NS: u64 = 1_500_000_000;
/// A finding that was absent for this long is logged again.
const FORGET_AFTER_NS: u64 = 60_000_000_000;

/// A warning is logged at once if less time than this is left.
const IMMINENT_S: f64 = 120.0;

/// The first process of its job, its cause, and for a warning what runs out or which fault it is.
type Key = (u32, Cause, Option<Resource>, Option<String>);

struct Known {
    first_ns: u64,
    last_ns: u64,
    /// The pids that it has been logged for, if it has.
    logged: Option<BTreeSet<u32>>,
}

pub struct Diagnosis {
    rules: LiveDiagnosis,
    /// The name of the recording's folder.
    recording: String,
    judged_ns: u64,
    known: BTreeMap<Key, Known>,
    /// The episodes that are over and have been logged, with the time at which each began.
    finished: BTreeSet<(Key, u64)>,
    lost_events: u64,
    investigator: Investigator,
}

/// Opens the windows that verdicts ask for, each once for a process.
pub struct Investigator {
    pub control: Sender<ControlCommand>,
    /// The collectors that the user has turned off.
    pub forbidden: BTreeSet<String>,
    pub detail: Detail,
    pub opened: BTreeSet<(&'static str, u32)>,
}

impl Investigator {
    fn open(&mut self, &Investigation { collector, pid, duration }: &Investigation) {
        if !self.forbidden.contains(collector) && self.opened.insert((collector, pid)) {
            let duration = ("duration".into(), duration.as_secs().to_string());
            let pid = (collector != collectors::IO_CALLS).then(|| ("pid".into(), pid.to_string()));
            let settings = [duration].into_iter().chain(pid).collect();
            drop(self.control.send(ControlCommand::Investigate(collector.into(), settings)));
        }
    }
}

impl Diagnosis {
    pub fn new(writer: &Writer, investigator: Investigator) -> Self {
        let rules = LiveDiagnosis::new(writer.header().clone());
        let recording = writer.path().file_name().unwrap_or_default().to_string_lossy().into();
        let (known, finished) = Default::default();
        Self { rules, recording, judged_ns: 0, lost_events: 0, known, finished, investigator }
    }
}

impl Analysis for Diagnosis {
    fn see(&mut self, batch: &Batch, is_whole: bool) -> Facts {
        let losses = batch.facts.losses.iter().filter(|it| it.is_of_events());
        self.lost_events += losses.map(|it| it.count).sum::<u64>();
        if !is_whole {
            self.rules.skip_events();
        }
        let facts = self.rules.ingest(batch);
        if self.rules.has_just_slowed() {
            self.investigator.detail.look_closely(batch.time_ns);
        }
        facts
    }

    fn is_urgent(&self) -> bool {
        self.rules.has_just_slowed()
    }

    fn can_wait(&self) -> bool {
        self.investigator.detail.is_brief()
    }

    fn judge(&mut self, now_ns: u64, is_last: bool) -> (Overview, bool) {
        let before_ns = std::mem::replace(&mut self.judged_ns, now_ns);
        let (history, verdicts) = self.rules.judge();
        let mut has_new_finding = false;
        self.known.retain(|_, known| match known.logged {
            Some(_) => now_ns < known.last_ns + FORGET_AFTER_NS,
            None => known.last_ns == before_ns,
        });
        let finished = std::mem::take(&mut self.finished);
        for verdict in &verdicts {
            verdict.investigations.iter().for_each(|it| self.investigator.open(it));
            let warnings = verdict.warnings.iter().map(|it| (&it.finding, Some(it)));
            for (finding, warning) in verdict.findings.iter().map(|it| (it, None)).chain(warnings) {
                // One that is over stays in the verdict, and must not keep the next from being logged.
                let resource = warning.and_then(|it| Some(it.shortage?.resource));
                let fault = warning.and(finding.parts.first()).map(|it| it.fault.clone());
                let key = (verdict.processes[0], finding.cause, resource, fault);
                if finding.until_step.is_some()
                    && finished.contains(&(key.clone(), finding.since_ns))
                {
                    self.finished.insert((key, finding.since_ns));
                    continue;
                }
                let new = Known { first_ns: now_ns, last_ns: now_ns, logged: None };
                if !self.known.contains_key(&key) && finding.until_step.is_none() {
                    self.investigator.detail.look_closely(now_ns);
                }
                let known = self.known.entry(key.clone()).or_insert(new);
                let is_urgent = is_last || warning.is_some_and(|it| it.seconds_left() < IMMINENT_S);
                if known.is_due_to_log(finding, now_ns, is_urgent) {
                    has_new_finding = true;
                    let label = if warning.is_some() { "warning" } else { "finding" };
                    log_line(format_args!(
                        "{label}: {}",
                        Printable(&finding.in_one_line(&verdict.name, &history.labels))
                    ));
                }
                let is_done = finding.until_step.is_some() && known.logged.is_some();
                self.finished.extend(is_done.then_some((key, finding.since_ns)));
            }
        }
        self.investigator
            .opened
            .retain(|(_, pid)| history.processes.values().any(|it| it.pid == *pid));
        let jobs = verdicts.iter().map(|it| overview::of(&history, it, &self.recording)).collect();
        (Overview { jobs, lost_events: self.lost_events, untraced_jobs: 0 }, has_new_finding)
    }
}

impl Known {
    fn is_due_to_log(&mut self, finding: &Finding, now_ns: u64, is_urgent: bool) -> bool {
        self.last_ns = now_ns;
        let confirmation_ns = match finding.cause {
            Cause::Hang => 0,
            Cause::RankExit => EXIT_CONFIRMATION_NS,
            Cause::Leak | Cause::Exhaustion => LEAK_CONFIRMATION_NS,
            _ if finding.share() >= SEVERE_SHARE => 0,
            _ => CONFIRMATION_NS,
        };
        let mut pids = finding.culprits.iter().map(|culprit| culprit.pid);
        let has_any = |it: &BTreeSet<u32>| pids.clone().any(|pid| it.contains(&pid));
        let is_known = self.logged.as_ref().is_some_and(|it| has_any(it) || pids.len() == 0);
        if is_known || !is_urgent && now_ns < self.first_ns + confirmation_ns {
            return false;
        }
        self.logged.get_or_insert_default().extend(&mut pids);
        true
    }
}
