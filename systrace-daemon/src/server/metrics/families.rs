//! The metrics. No label holds a step, a pid, a path or a stack, so their number is bounded.

use anyhow::Result;
use systrace_control::{JobOverview, Overview, State, Status};
use systrace_metrics::{Families, Family, PLACE_LABELS, places};

use super::own_cost::OwnCost;

const MAX_JOBS: usize = 64;
const MAX_RANKS: usize = 64;
const MAX_POOLS: usize = 8;

pub fn text(overview: &Overview, status: &Status, cost: OwnCost) -> Result<String> {
    let families = Families::default();
    of_jobs(&families, &overview.jobs[..overview.jobs.len().min(MAX_JOBS)])?;

    let probes = families.gauge(
        "probe_cost_ratio",
        "The share of a CPU that a collector takes from the process that pays most.",
        &["collector"],
    )?;
    let shed = families.gauge(
        "collector_shed",
        "1 if a collector or its stacks are off to stay within the budget.",
        &["collector"],
    )?;
    for collector in &status.collectors {
        probes.set(&[&collector.name], collector.cost_percent.unwrap_or(0.0) / 100.0);
        let is_shed = matches!(collector.state, State::Shed | State::Stackless);
        shed.set(&[&collector.name], u8::from(is_shed).into());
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
        families.gauge(name, help, &[])?.set(&[], value);
    }
    for (name, help, value) in [
        (
            "lost_events_total",
            "Events that were dropped, or could not be written.",
            overview.lost_events as f64,
        ),
        ("daemon_cpu_seconds_total", "Of all the daemon's processes.", cost.cpu_seconds),
    ] {
        families.counter(name, help, &[])?.set(&[], value);
    }
    families.text()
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
        let set = |family: &Family, more: &[&str], value: f64| {
            family.set(&[&[&*job.name, &job.run], more].concat(), value)
        };
        set(&info, &places(&job.labels), 1.0);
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
            set(&steps, &[rank], last as f64 + 1.0);
            it.ledger_ms.iter().for_each(|(column, ms)| set(&ledger, &[rank, column], ms / 1e3));
        }
    }
    Ok(())
}
