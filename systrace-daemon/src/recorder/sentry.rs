//! Diagnosis while the recording is made: it logs each finding once, and keeps `systrace top` fed.

use std::collections::{BTreeMap, BTreeSet};

use systrace_analysis::diagnosis::{Cause, Finding, Verdict, Watch};
use systrace_control::Overview;
use systrace_recording::{Event, Job, Printable, Writer};
use tokio::sync::watch;

use super::overview;
use crate::clock;

/// Between these, it judges as often as keeps it to one part in so many of a CPU.
const INTERVAL_NS: (u64, u64) = (1_000_000_000, 2_500_000_000);
const THRIFT: u64 = 1000;
/// A line in a log cannot be taken back, so a slowdown or a leak must hold for this long first.
const CONFIRMATION_NS: u64 = 3_000_000_000;
/// Memory that grows is mostly a cache that fills.
const LEAK_CONFIRMATION_NS: u64 = 10_000_000_000;
/// So that all who die together have died.
const EXIT_CONFIRMATION_NS: u64 = 1_500_000_000;
/// After this long without it, a finding is a new one.
const MEMORY_NS: u64 = 60_000_000_000;

/// The first process of its job, and its cause.
type Key = (u32, Cause);

struct Known {
    first_ns: u64,
    last_ns: u64,
    /// The pids that it has been logged for, if it has.
    logged: Option<BTreeSet<u32>>,
}

pub struct Sentry {
    watch: Watch,
    judged_ns: u64,
    due_ns: u64,
    known: BTreeMap<Key, Known>,
    lost_events: u64,
    pub overview: watch::Sender<Overview>,
}

impl Sentry {
    pub fn new(writer: &Writer, overview: watch::Sender<Overview>) -> Self {
        let watch = Watch::new(writer.header().clone());
        Self { watch, judged_ns: 0, due_ns: 0, lost_events: 0, known: BTreeMap::new(), overview }
    }

    /// Looks at what `writer` is about to flush.
    pub fn see(&mut self, now_ns: u64, writer: &mut Writer, in_flight: &[Event]) {
        let (facts, events) = writer.pending();
        self.lost_events +=
            facts.losses.iter().filter(|it| it.is_of_events()).map(|it| it.count).sum::<u64>();
        self.watch.see(now_ns, facts, events, in_flight);
    }

    pub fn judge(&mut self, now_ns: u64, is_last: bool, writer: &Writer) {
        if !is_last && now_ns < self.due_ns {
            return;
        }
        let before_ns = std::mem::replace(&mut self.judged_ns, now_ns);
        let began_ns = clock::now_ns();
        let (job, verdicts) = self.watch.judge();
        self.due_ns =
            now_ns + (THRIFT * (clock::now_ns() - began_ns)).clamp(INTERVAL_NS.0, INTERVAL_NS.1);
        self.known.retain(|_, known| match known.logged {
            Some(_) => now_ns < known.last_ns + MEMORY_NS,
            None => known.last_ns == before_ns,
        });
        for verdict in &verdicts {
            for finding in &verdict.findings {
                let new = Known { first_ns: now_ns, last_ns: now_ns, logged: None };
                let known = self.known.entry((verdict.processes[0], finding.cause)).or_insert(new);
                if known.is_news(finding, now_ns, is_last) {
                    writer.mark_finding();
                    crate::say(format_args!(
                        "finding: {}",
                        Printable(&line(&job, verdict, finding))
                    ));
                }
            }
        }
        let recording = writer.path().file_name().unwrap_or_default().to_string_lossy();
        self.overview.send_replace(Overview {
            jobs: verdicts.iter().map(|verdict| overview::of(&job, verdict, &recording)).collect(),
            lost_events: self.lost_events + writer.unwritten(),
            untraced_jobs: 0,
        });
    }
}

impl Known {
    fn is_news(&mut self, finding: &Finding, now_ns: u64, is_last: bool) -> bool {
        self.last_ns = now_ns;
        let confirmation_ns = match finding.cause {
            Cause::Hang => 0,
            Cause::RankExit => EXIT_CONFIRMATION_NS,
            Cause::Leak => LEAK_CONFIRMATION_NS,
            _ => CONFIRMATION_NS,
        };
        let mut pids = finding.culprits.iter().map(|culprit| culprit.pid);
        let is_known = self
            .logged
            .as_ref()
            .is_some_and(|it| pids.clone().any(|pid| it.contains(&pid)) || pids.len() == 0);
        if is_known || !is_last && now_ns < self.first_ns + confirmation_ns {
            return false;
        }
        self.logged.get_or_insert_default().extend(&mut pids);
        true
    }
}

fn line(job: &Job, verdict: &Verdict, finding: &Finding) -> String {
    let Finding { headline, summary, evidence, advice, .. } = finding;
    let evidence = evidence.first().map(|first| format!("; {first}")).unwrap_or_default();
    let labels: String = job.labels.iter().map(|(name, it)| format!(" {name}={it}")).collect();
    format!("{}{labels} {headline}. {summary}{evidence}. Try: {advice}", verdict.name)
}
