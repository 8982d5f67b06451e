//! The metrics. No label holds a step, a pid, a path or a stack, so their number is bounded.

use anyhow::Result;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use systrace_control::{JobOverview, Overview, State, Status};

use super::own_cost::OwnCost;

const MAX_JOBS: usize = 64;
const MAX_RANKS: usize = 64;
const MAX_POOLS: usize = 8;
const MAX_LABEL_CHARS: usize = 100;
const PLACES: [&str; 4] = ["container", "namespace", "pod", "slurm_job"];
/// Prometheus gives a target labels of those names too.
const PLACE_LABELS: [&str; 4] = ["job_container", "job_namespace", "job_pod", "slurm_job"];

struct Families(Registry);

impl Families {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        let family = GaugeVec::new(Opts::new(name, help).namespace("systrace"), labels)?;
        Ok(self.0.register(Box::new(family.clone())).map(|()| family)?)
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<CounterVec> {
        let family = CounterVec::new(Opts::new(name, help).namespace("systrace"), labels)?;
        Ok(self.0.register(Box::new(family.clone())).map(|()| family)?)
    }
}

pub fn text(overview: &Overview, status: &Status, cost: OwnCost) -> Result<String> {
    let families = Families(Registry::new());
    of_jobs(&families, &overview.jobs[..overview.jobs.len().min(MAX_JOBS)])?;

    let probes = families.gauge(
        "probe_cost_ratio",
        "The share of a CPU that a collector takes from the process that pays most.",
        &["collector"],
    )?;
    let shed = families.gauge(
        "collector_shed",
        "1 if the guard has turned a collector or its stacks off.",
        &["collector"],
    )?;
    for collector in &status.collectors {
        probes
            .with_label_values(&[&collector.name])
            .set(collector.cost_percent.unwrap_or(0.0) / 100.0);
        let is_shed = matches!(collector.state, State::Shed | State::Stackless);
        shed.with_label_values(&[&collector.name]).set(u8::from(is_shed).into());
    }
    let live = overview.jobs.iter().filter(|job| !job.has_ended).count();
    for (name, help, value) in [
        ("jobs", "Jobs that are traced.", live as f64),
        ("untraced_jobs", "Jobs beyond --max-jobs.", overview.untraced_jobs as f64),
        (
            "daemon_resident_memory_bytes",
            "Of all the daemon's processes.",
            cost.resident_bytes as f64,
        ),
    ] {
        families.gauge(name, help, &[])?.with_label_values::<&str>(&[]).set(value);
    }
    for (name, help, value) in [
        (
            "lost_events_total",
            "Events that were dropped, or could not be written.",
            overview.lost_events as f64,
        ),
        ("daemon_cpu_seconds_total", "Of all the daemon's processes.", cost.cpu_seconds),
    ] {
        families.counter(name, help, &[])?.with_label_values::<&str>(&[]).inc_by(value);
    }
    Ok(TextEncoder::new().encode_to_string(&families.0.gather())?)
}

fn of_jobs(families: &Families, jobs: &[JobOverview]) -> Result<()> {
    let gauge = |name, help, more: &[&str]| {
        families.gauge(name, help, &[&["script", "run"], more].concat())
    };
    let info = gauge("job_info", "Where a job runs.", &PLACE_LABELS)?;
    let hung = gauge("job_hung", "1 if a job is hung.", &[])?;
    let failed = gauge("job_failed", "1 if a rank of a job has died.", &[])?;
    let finding =
        gauge("finding", "1 for each culprit of a finding that is not over.", &["cause", "rank"])?;
    let lost = gauge("finding_lost_seconds", "What a finding costs each step.", &["cause"])?;
    let until_full =
        gauge("leak_seconds_until_full", "When a leak will have used up the memory.", &[])?;
    let left =
        gauge("warning_seconds_left", "When a resource will have run out.", &["resource", "rank"])?;
    let fault = gauge(
        "machine_fault",
        "1 for each part of the machine that has gone wrong.",
        &["part", "fault", "action"],
    )?;
    let goodput =
        gauge("goodput_ratio", "The share of the latest time in an activity.", &["activity"])?;
    let step = gauge("step_seconds", "The mean of a rank's latest steps.", &["rank"])?;
    let ledger = gauge("ledger_seconds", "Where the time of those goes.", &["rank", "column"])?;
    let memory = gauge("memory_bytes", "What a rank holds.", &["rank", "pool"])?;
    let steps =
        families.counter("steps_total", "Steps since the attach.", &["script", "run", "rank"])?;

    for job in jobs {
        let labels = |more: &[&str]| -> Vec<String> {
            let all = [&*job.name, &job.run].into_iter().chain(more.iter().copied());
            all.map(|text| {
                text.chars().filter(|it| !it.is_control()).take(MAX_LABEL_CHARS).collect()
            })
            .collect()
        };
        let set = |family: &GaugeVec, more: &[&str], value: f64| {
            family.with_label_values(&labels(more)).set(value)
        };
        set(&info, &PLACES.map(|name| job.labels.get(name).map_or("", |value| value)), 1.0);
        set(&hung, &[], u8::from(job.status == "hung" && !job.has_ended).into());
        set(&failed, &[], u8::from(job.status == "failed").into());
        for it in job.findings.iter().filter(|it| !job.has_ended || it.cause == "rank_exit") {
            set(&lost, &[&it.cause], it.lost_ms_per_step / 1e3);
            it.seconds_until_full.into_iter().for_each(|seconds| set(&until_full, &[], seconds));
            let ranks = it.ranks.iter().take(MAX_RANKS).map(u32::to_string);
            for rank in ranks.chain(it.ranks.is_empty().then(String::new)) {
                set(&finding, &[&it.cause, &rank], 1.0);
            }
        }
        for it in job.faults.iter().take(MAX_RANKS) {
            set(&fault, &[&it.part, &it.fault, &it.action], 1.0);
        }
        for (activity, &share) in job.goodput.iter().filter(|_| !job.has_ended) {
            set(&goodput, &[activity], share);
        }
        // The nearest comes first, and is set last.
        for it in job.warnings.iter().rev().filter(|_| !job.has_ended) {
            let rank = it.ranks.first().map(u32::to_string).unwrap_or_default();
            set(&left, &[&it.resource, &rank], it.seconds_left);
        }
        for it in job.ranks.iter().take(MAX_RANKS).filter(|_| !job.has_ended) {
            let rank = &*it.rank.map(|number| number.to_string()).unwrap_or_default();
            for (pool, &bytes) in it.memory_bytes.iter().take(MAX_POOLS) {
                set(&memory, &[rank, pool], bytes as f64);
            }
            let (Some(mean_ms), Some(last)) = (it.step_ms_mean, it.step) else { continue };
            set(&step, &[rank], mean_ms / 1e3);
            steps.with_label_values(&labels(&[rank])).inc_by(last as f64 + 1.0);
            it.ledger_ms.iter().for_each(|(column, ms)| set(&ledger, &[rank, column], ms / 1e3));
        }
    }
    Ok(())
}
