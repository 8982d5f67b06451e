//! What a job will run out of if it goes on as it does.

use std::{collections::BTreeMap, ops::Range};

use bytesize::ByteSize;
use itertools::Itertools as _;
use systrace_recording::{
    History,
    proto::{Process, Resource, ResourceUse},
    words::period,
};

use crate::{
    Cause, Finding, Shortage, Status, Verdict, Warning, job_view::JobView, leak::MIN_RESERVE_STEPS,
    trend::Trend,
};

/// What is further off than this is no warning.
const HORIZON_S: f64 = 7.0 * 86_400.0;
/// Growth must have taken this share of the room that there was.
const MIN_SHARE: f64 = 0.02;
/// A host's memory comes and goes with all that runs on it. Without a leak of the job's, it is a
/// warning only from this share of the limit on.
const FULL_MEMORY: f64 = 0.9;
/// A rank is named if it has taken this share of what the job has.
const MAIN_SHARE: f64 = 0.75;
const MIN_STEPS: f64 = 20.0;
const MAX_WARNINGS: usize = 8;

/// By process, how much more of a resource it has than before.
pub struct Takers(BTreeMap<u32, f64>);

impl Takers {
    pub fn of<'a>(uses: impl Iterator<Item = &'a ResourceUse>) -> Self {
        let changes = uses.flat_map(|it| &it.taken).map(|(id, amount)| (*id, *amount as f64));
        Self(changes.into_grouping_map().sum().into_iter().filter(|(_, sum)| *sum > 0.0).collect())
    }

    fn total(&self) -> f64 {
        self.0.values().sum()
    }

    fn top(&self) -> Option<u32> {
        self.0.iter().max_by(|one, other| one.1.total_cmp(other.1)).map(|(id, _)| *id)
    }

    /// The rank that has taken most of it together with its workers, and more than `least`.
    pub fn main_lead(&self, processes: &BTreeMap<u32, Process>, least: u64) -> Option<u32> {
        let leads = self.0.iter().filter_map(|(id, sum)| Some((processes.get(id)?.lead, *sum)));
        let least = (MAIN_SHARE * self.total()).max(least as f64);
        leads.into_grouping_map().sum().into_iter().find(|(_, sum)| *sum > least).map(|it| it.0)
    }
}

/// It must follow the rule on leaks, whose finding it takes up.
pub fn find(job: &JobView<'_>, history: &History, verdict: &mut Verdict) {
    let has_failed = verdict.findings.iter().any(|it| it.status() == Status::Failed);
    let Some((times, step_s)) = stepping_times(job).filter(|_| !has_failed) else { return };
    let leak = verdict.findings.iter().find(|it| it.cause == Cause::Leak);
    let leak = leak.and_then(|it| Some((it, it.leak.as_ref()?.seconds_until_full?)));
    let tightest_memory = (history.resources.iter())
        .filter(|((resource, _), _)| *resource == Resource::Memory)
        .filter_map(|(_, uses)| uses.iter().rfind(|it| it.time_ns <= times.end))
        .min_by_key(|it| room(it));
    let of_leak = leak.zip(tightest_memory).map(|((finding, seconds_left), last)| {
        let (evidence, advice) = (vec![how_full(last)], "see the leak above".into());
        warning(Finding { evidence, advice, ..finding.clone() }, last, seconds_left)
    });
    let is_covered = |resource| resource == Resource::Memory && of_leak.is_some();
    let others = history.resources.iter().filter(|((resource, _), _)| !is_covered(*resource));
    let others =
        Vec::from_iter(others.filter_map(|(_, uses)| of_uses(job, uses, times.clone(), step_s)));
    verdict
        .warnings
        .extend(of_leak.into_iter().chain(others).filter(|it| it.seconds_left() <= HORIZON_S));
    keep_nearest(&mut verdict.warnings);
}

pub fn keep_nearest(warnings: &mut Vec<Warning>) {
    warnings.sort_by(|one, other| one.seconds_left().total_cmp(&other.seconds_left()));
    warnings.truncate(MAX_WARNINGS);
}

/// From the job's first step to its last, and the usual seconds of one. A job that is setting up or
/// ending takes and frees much.
fn stepping_times(job: &JobView<'_>) -> Option<(Range<u64>, f64)> {
    let steps = job.steps_of(job.ranks[0]).collect_vec();
    let step_s = steps.iter().map(|row| row.length_ms() / 1e3).sum::<f64>() / steps.len() as f64;
    Some((steps.first()?.start_ns()..steps.last()?.end_ns(), step_s))
}

fn of_uses(
    job: &JobView<'_>,
    uses: &[ResourceUse],
    times: Range<u64>,
    step_s: f64,
) -> Option<Warning> {
    let uses = &uses[..uses.partition_point(|it| it.time_ns <= times.end)];
    let (last, points) = (uses.last()?, uses.iter().map(|it| (it.time_ns, it.used)).collect_vec());
    let resource = last.resource();
    (resource != Resource::Memory || last.used as f64 >= FULL_MEMORY * last.limit as f64)
        .then_some(())?;
    let steps = if resource == Resource::DeviceMemory { MIN_RESERVE_STEPS } else { MIN_STEPS };
    let is_enough = |it: &Trend| it.growth >= MIN_SHARE * (it.growth + room(last) as f64);
    let trend = Trend::of(&points, times, (steps * step_s * 1e9) as u64, is_enough)?;

    let takers = Takers::of(uses.iter().filter(|it| it.time_ns > trend.since_ns));
    // Far more than the growth was written to another disk.
    let is_of_job = takers.total() >= trend.growth / 2.0
        && (resource != Resource::Disk || takers.total() <= 2.0 * trend.growth);
    let lead = takers.main_lead(job.processes, 0).filter(|_| is_of_job);
    let rank = job.ranks.iter().find(|rank| Some(rank.id) == lead);
    // It is another launch's, or a launcher's.
    (rank.is_some() || !last.scope.starts_with("pid ")).then_some(())?;
    let per_step = amount(resource, trend.per_second * step_s);
    let worker = takers.top().and_then(|id| job.processes.get(&id)).filter(|it| it.id != it.lead);
    let what = match (rank, worker) {
        (Some(rank), Some(worker)) if worker.lead == rank.id => {
            format!("its worker (pid {}) takes {per_step} more with each step", worker.pid)
        }
        (Some(_), _) => format!("it takes {per_step} more with each step"),
        (None, _) if is_of_job => format!("several processes take {per_step} more with each step"),
        (None, _) => format!("the use grows by {per_step} a step, and no rank was seen to take it"),
    };
    let culprits: Vec<&Process> = rank.copied().into_iter().collect();
    let finding = Finding {
        evidence: vec![how_full(last)],
        advice: remedy(resource).into(),
        since_ns: job.unix_ns(trend.since_ns),
        ..job.finding(Cause::Exhaustion, &culprits, &what)
    };
    Some(warning(finding, last, room(last) as f64 / trend.per_second))
}

fn warning(finding: Finding, last: &ResourceUse, seconds_left: f64) -> Warning {
    let (resource, &ResourceUse { used, limit, .. }) = (last.resource(), last);
    let headline = format!("it will run out of {} in {}", title(resource), period(seconds_left));
    let finding = Finding { cause: Cause::Exhaustion, headline, leak: None, ..finding };
    Warning { finding, shortage: Some(Shortage { resource, used, limit, seconds_left }) }
}

pub fn room(last: &ResourceUse) -> u64 {
    last.limit.saturating_sub(last.used)
}

/// Such as `descriptors of pid 41: 2100 of 4096 in use`.
pub fn how_full(last: &ResourceUse) -> String {
    let (resource, scope) = (last.resource(), &last.scope);
    let [used, limit] = [last.used, last.limit].map(|it| amount(resource, it as f64));
    format!("{} of {scope}: {used} in use, and the limit is {limit}", title(resource))
}

pub fn title(resource: Resource) -> &'static str {
    match resource {
        Resource::Memory => "memory",
        Resource::DeviceMemory => "device memory",
        Resource::SharedMemory => "shared memory",
        Resource::Disk => "disk space",
        Resource::Descriptors => "file descriptors",
        Resource::Threads => "threads",
        Resource::Mappings => "memory mappings",
    }
}

pub fn remedy(resource: Resource) -> &'static str {
    match resource {
        Resource::Memory => "see what else uses that memory, or give the job more",
        Resource::DeviceMemory => {
            "`sudo systrace enable tensors` and then `systrace memory` show which line keeps tensors"
        }
        Resource::SharedMemory => {
            "make /dev/shm larger, as with --shm-size, or have fewer workers and keep no batch of theirs"
        }
        Resource::Disk => "delete old checkpoints and logs, or write them elsewhere",
        Resource::Descriptors => {
            "close what it opens, and clone() what it keeps of a worker's batch, as each such tensor holds a descriptor. Or raise `ulimit -n`"
        }
        Resource::Threads => "join the threads and processes that it starts, or raise that limit",
        Resource::Mappings => {
            "clone() what it keeps of a worker's batch or a mapped file, or raise vm.max_map_count"
        }
    }
}

fn amount(resource: Resource, amount: f64) -> String {
    match resource {
        Resource::Descriptors | Resource::Threads | Resource::Mappings => {
            format!("{amount:.*}", usize::from(amount.fract() != 0.0 && amount < 10.0))
        }
        _ => ByteSize(amount as u64).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_is_the_taker_only_if_the_others_have_not_grown_with_it() {
        let process = |(id, lead)| (id, Process { id, lead, ..Process::default() });
        let processes = [(1, 1), (2, 2), (3, 2)].map(process).into();
        let taker = |rounds: &[[i64; 3]]| {
            let record = |amounts: &[i64; 3]| ResourceUse {
                taken: (1..).zip(*amounts).collect(),
                ..ResourceUse::default()
            };
            Takers::of(rounds.iter().map(record).collect_vec().iter()).main_lead(&processes, 0)
        };
        assert_eq!(taker(&[[11, 10, 0], [11, 10, 0]]), None);
        assert_eq!(taker(&[[90, 10, 10], [-90, 10, 10]]), Some(2));
    }
}
