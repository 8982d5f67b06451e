//! The watcher's metrics. They name no script, since anyone who can reach them can read them.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use systrace_analysis::{LatestVerdict, Status};
use systrace_metrics::{Client, Families, PLACE_LABELS, Source, places};

use super::findings::Item;
use crate::{json_name, say, store::locked};

const MAX_CULPRITS: usize = 64;
/// The watcher is unhealthy if no round has ended for this long.
const ROUND_TIMEOUT: Duration = Duration::from_secs(600);

/// How things stood at the end of a round.
pub struct Snapshot {
    pub verdicts: Vec<Arc<LatestVerdict>>,
    /// The subjects of the findings that have been said.
    pub confirmed: BTreeSet<String>,
    /// Each with whether it could be read.
    pub sources: Vec<(String, bool)>,
    pub recordings: usize,
    pub undelivered: usize,
    pub round: Duration,
}

#[derive(Clone)]
pub struct Metrics(Arc<Mutex<(Instant, Option<Snapshot>)>>);

impl Metrics {
    pub fn serve(address: &str) -> Result<Self> {
        let metrics = Self(Mutex::new((Instant::now(), None)).into());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (url, task) =
            runtime.block_on(async { systrace_metrics::listen(address, metrics.clone()) })?;
        thread::Builder::new().name("metrics".into()).spawn(move || runtime.block_on(task))?;
        say("note", &format!("metrics at {url}"));
        Ok(metrics)
    }

    pub fn publish(&self, snapshot: Snapshot) {
        *locked(&self.0) = (Instant::now(), Some(snapshot));
    }
}

impl Source for Metrics {
    async fn scrape(&self, _: Client) -> Result<String> {
        locked(&self.0).1.as_ref().context("the recordings are still being read")?.text()
    }

    fn is_healthy(&self) -> bool {
        locked(&self.0).0.elapsed() < ROUND_TIMEOUT
    }
}

impl Snapshot {
    fn text(&self) -> Result<String> {
        let families = Families::default();
        let up = families.gauge(
            "watch_source_up",
            "1 if a folder or bucket can be read.",
            &["source"],
        )?;
        self.sources.iter().for_each(|(name, is_up)| up.set(&[name], u8::from(*is_up).into()));
        let running = self.verdicts.iter().filter(|job| !job.has_ended).count();
        for (name, help, value) in [
            ("watch_jobs", "Jobs that are running.", running as f64),
            ("watch_recordings", "Recordings that are followed.", self.recordings as f64),
            (
                "watch_undelivered_findings",
                "Those that --on-finding has yet to take.",
                self.undelivered as f64,
            ),
            (
                "watch_round_seconds",
                "What it last took to read and judge.",
                self.round.as_secs_f64(),
            ),
        ] {
            families.gauge(name, help, &[])?.set(&[], value);
        }
        self.of_jobs(&families)?;
        families.text()
    }

    fn of_jobs(&self, families: &Families) -> Result<()> {
        let gauge =
            |name, help, more: &[&str]| families.gauge(name, help, &[&["run"], more].concat());
        let info = gauge("watch_job_info", "Where a job runs.", &PLACE_LABELS)?;
        let status =
            gauge("watch_job_status", "1 for the status that a report would give.", &["status"])?;
        let ranks = gauge("watch_job_ranks", "The ranks that are recorded.", &[])?;
        let step = gauge("watch_step_seconds", "The mean of a job's latest steps.", &[])?;
        let silent =
            gauge("watch_node_silent", "1 for each node from which nothing comes.", &["node"])?;
        let labels = ["cause", "kind", "action", "node", "rank"];
        let found =
            gauge("watch_finding", "1 for each culprit of a finding that is not over.", &labels)?;
        let lost =
            gauge("watch_finding_lost_seconds", "What a finding costs each step.", &["cause"])?;
        let labels = ["resource", "node", "rank"];
        let left =
            gauge("watch_warning_seconds_left", "When a resource will have run out.", &labels)?;

        for job in
            self.verdicts.iter().filter(|it| !it.has_ended || it.verdict.status() == Status::Failed)
        {
            let run = &*job.run;
            info.set(&[&[run][..], &places(&job.labels)].concat(), 1.0);
            status.set(&[run, json_name(job.verdict.status())], 1.0);
            ranks.set(&[run], job.verdict.processes.len() as f64);
            job.step_ms.iter().for_each(|ms| step.set(&[run], ms / 1e3));
            job.silent_hosts.iter().for_each(|host| silent.set(&[run, host], 1.0));
            let is_shown =
                |it: &Item<'_>| it.is_ongoing() && self.confirmed.contains(&it.subject());
            for item in Item::all(job).filter(is_shown) {
                let (finding, cause) = (item.finding, json_name(item.finding.cause));
                let (kind, action) =
                    (finding.kind.map_or("", json_name), json_name(finding.action));
                for (node, rank) in culprits(item) {
                    match item.shortage() {
                        Some(it) => {
                            left.set(&[run, json_name(it.resource), node, &rank], it.seconds_left)
                        }
                        None => found.set(&[run, cause, kind, action, node, &rank], 1.0),
                    }
                }
                if item.warning.is_none() {
                    lost.set(&[run, cause], finding.lost_ms_per_step / 1e3);
                }
            }
        }
        Ok(())
    }
}

/// Nodes and ranks. What is not known is empty.
fn culprits(Item { finding, .. }: Item<'_>) -> Vec<(&str, String)> {
    let ranks = finding.culprits.iter().map(|it| (&*it.host, it.rank.map(|it| it.to_string())));
    let has_no_rank = |node: &&String| finding.culprits.iter().all(|it| it.host != **node);
    let all = ranks.chain(finding.nodes.iter().filter(has_no_rank).map(|it| (&**it, None)));
    let all =
        Vec::from_iter(all.take(MAX_CULPRITS).map(|(node, it)| (node, it.unwrap_or_default())));
    if all.is_empty() { vec![("", String::new())] } else { all }
}
