//! Saying each finding once, when it has held for long enough to be acted on.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use serde::Serialize;
use systrace_analysis::{Action, Cause, Finding, LatestVerdict, Shortage, Status, Warning};

use super::notes::{Notes, Recalled, Said};
use crate::{json_name, say};

/// Ranks that die together must be seen together, and one verdict on a slowdown can be noise.
const CONFIRMATION: Duration = Duration::from_secs(3);
/// What is missing may be in events that are still to be shipped. Growing memory may be a cache.
const LONG_CONFIRMATION: Duration = Duration::from_secs(22);
/// The culprit may be on a node whose recording is behind.
const WAIT_FOR_NODES: Duration = Duration::from_secs(60);
/// A warning is given at once if less time than this is left.
const IMMINENT_S: f64 = 120.0;

pub struct Announcer {
    skips_confirmation: bool,
    has_program: bool,
    /// Since when each finding that has not been said has held, by its [`Item::subject`].
    held: BTreeMap<String, Instant>,
    /// The subjects that are in the verdicts now and have been said.
    pub confirmed: BTreeSet<String>,
}

/// A finding or a warning, with its job.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub job: &'a LatestVerdict,
    pub finding: &'a Finding,
    pub warning: Option<&'a Warning>,
}

/// What `--on-finding` gets.
#[derive(Serialize)]
struct Message<'a> {
    id: String,
    #[serde(rename = "type")]
    sort: &'static str,
    script: &'a str,
    run: &'a str,
    labels: &'a BTreeMap<String, String>,
    #[serde(flatten)]
    finding: &'a Finding,
    #[serde(flatten)]
    shortage: Option<Shortage>,
}

impl Announcer {
    pub fn new(skips_confirmation: bool, has_program: bool) -> Self {
        Self { skips_confirmation, has_program, held: BTreeMap::new(), confirmed: BTreeSet::new() }
    }

    pub fn consider<'a>(
        &mut self,
        jobs: impl Iterator<Item = &'a Arc<LatestVerdict>>,
        horizon_ns: u64,
        notes: &mut Notes,
    ) {
        let held = std::mem::take(&mut self.held);
        self.confirmed.clear();
        let is_recent = |it: &Item<'_>| it.until_ns() >= horizon_ns;
        for item in jobs.flat_map(|job| Item::all(job)).filter(is_recent) {
            let (subject, said) = (item.subject(), item.as_said());
            match notes.recall(&said, item.finding) {
                // After a restart, an empty log must not look like a healthy cluster.
                Recalled::FromBeforeRestart if item.is_ongoing() => {
                    say("note", &format!("as was said before the restart: {}", item.line()))
                }
                Recalled::FromBeforeRestart | Recalled::Said => {}
                Recalled::New => {
                    let since = held.get(&subject).copied().unwrap_or_else(Instant::now);
                    if !self.skips_confirmation && since.elapsed() < item.confirmation() {
                        self.held.insert(subject, since);
                        continue;
                    }
                    say(item.sort(), &item.line());
                    notes.add(said, self.has_program.then(|| item.message()));
                }
            }
            self.confirmed.insert(subject);
        }
    }
}

impl<'a> Item<'a> {
    /// A job that was asked to end has no fault.
    pub fn all(job: &'a LatestVerdict) -> impl Iterator<Item = Self> {
        let findings = job.verdict.findings.iter().filter(|it| it.status() != Status::Stopped);
        let warnings = job.verdict.warnings.iter().map(|it| (&it.finding, Some(it)));
        let all = findings.map(|it| (it, None)).chain(warnings);
        all.map(move |(finding, warning)| Self { job, finding, warning })
    }

    /// What stays the same from one verdict to the next, while it lasts.
    pub fn subject(&self) -> String {
        let culprit = self.finding.culprits.first().map(|it| format!("/{}:{}", it.host, it.pid));
        format!("{}/{}{}", self.job.run, self.topic(), culprit.unwrap_or_default())
    }

    /// A death lasts for as long as its job is remembered.
    pub fn is_ongoing(&self) -> bool {
        let has_ended = self.job.has_ended && self.finding.cause != Cause::RankExit;
        self.finding.until_step.is_none() && !has_ended
    }

    pub fn shortage(&self) -> Option<Shortage> {
        self.warning?.shortage
    }

    fn drained(&self) -> impl Iterator<Item = &String> {
        self.finding.nodes.iter().filter(|_| self.finding.action == Action::DrainNode)
    }

    fn until_ns(&self) -> u64 {
        self.finding.end_ns().unwrap_or(self.job.end_ns)
    }

    fn topic(&self) -> String {
        let resource = self.shortage().map(|it| json_name(it.resource));
        let fault = self.warning.and(self.finding.parts.first()).map(|it| &*it.fault);
        let parts = [json_name(self.finding.cause)].into_iter().chain(resource).chain(fault);
        Vec::from_iter(parts).join("/")
    }

    fn sort(&self) -> &'static str {
        if self.warning.is_some() { "warning" } else { "finding" }
    }

    fn line(&self) -> String {
        self.finding.in_one_line(&self.job.verdict.name, &self.job.labels)
    }

    fn confirmation(&self) -> Duration {
        let Finding { cause, culprits, stack, .. } = self.finding;
        match cause {
            _ if self.warning.is_some_and(|it| it.seconds_left() < IMMINENT_S) => Duration::ZERO,
            Cause::Hang if !culprits.is_empty() => Duration::ZERO,
            Cause::Hang | Cause::RankExit if self.job.is_incomplete => WAIT_FOR_NODES,
            Cause::Hang | Cause::RankExit => CONFIRMATION,
            Cause::Leak | Cause::Exhaustion => LONG_CONFIRMATION,
            _ if culprits.is_empty() || stack.is_empty() => LONG_CONFIRMATION,
            _ => CONFIRMATION,
        }
    }

    fn as_said(&self) -> Said<'a> {
        Said {
            topic: self.topic(),
            ranks: Cow::Borrowed(&self.job.ranks),
            culprits: self.finding.culprits.iter().map(|it| (it.host.clone(), it.pid)).collect(),
            drained: self.drained().cloned().collect(),
            until_ns: self.until_ns(),
        }
    }

    fn message(&self) -> String {
        let &Self { job, finding, .. } = self;
        let step = finding.since_step.map(|step| format!("/{step}")).unwrap_or_default();
        let message = Message {
            id: self.subject()
                + &step
                + &String::from_iter(self.drained().map(|it| format!("/drain:{it}"))),
            sort: self.sort(),
            script: &job.verdict.name,
            run: &job.run,
            labels: &job.labels,
            finding,
            shortage: self.shortage(),
        };
        serde_json::to_string(&message).unwrap_or_default()
    }
}
