//! Vendors' traces. One is short, but its times are exact, so it is judged as a whole.

use std::ops::Range;

use systrace_recording::{Role, ledger::StepSummary, proto::Process, words::ms};

use super::{
    attribute::stages::HeavyStage,
    explain::{
        Explanation, device,
        kernels::{compare, device_faults, evidence_and_advice},
    },
    limits::{DEVICE_SPREAD, MIN_STEPS, significance},
    model::PeerGroups,
};
use crate::{
    Cause, Finding, Shape, Verdict,
    job_view::{JobView, names},
    statistics::{mean, median},
    usage::Usage,
};

/// A job whose devices are idle for more of the time than this is not called healthy.
const MAX_IDLE: f64 = 0.25;

struct Trace<'a> {
    rank: &'a Process,
    times: Range<u64>,
    usage: Usage,
}

struct Traces<'a> {
    job: &'a JobView<'a>,
    all: Vec<Trace<'a>>,
    /// The share by which healthy devices may differ.
    limit: f64,
}

/// Some traces to blame, with the share of the time that they cost.
type Blame = (Vec<usize>, f64, Explanation);

pub fn find(job: &JobView<'_>, verdict: &mut Verdict) {
    let all = Vec::from_iter(job.ranks.iter().filter_map(|rank| Trace::of(job, rank)));
    if all.len() < 2 {
        return;
    }
    let limit = significance(all.len(), MIN_STEPS) * DEVICE_SPREAD;
    let (ranks, traces) =
        (Vec::from_iter(all.iter().map(|it| it.rank)), Traces { job, all, limit });
    let (slow, unlike) = traces.slow_devices(&PeerGroups::of(&ranks, verdict.layout));
    if !unlike.is_empty() {
        verdict.unseen.push(format!(
            "{}: no other trace has the same kernels to compare with",
            names(&unlike)
        ));
    }
    let stages = match (verdict.layout, &slow) {
        (Some(layout), _) => PeerGroups::stages(&ranks, Some(layout)).groups,
        (None, Some((slow, ..))) => traces.likely_stages(slow),
        _ => Vec::new(),
    };
    let mut heavy = traces.heavy_stage(&stages);
    if let Some((.., explanation)) = heavy.as_mut().filter(|_| verdict.layout.is_none()) {
        explanation.evidence.push("they are taken for a stage because they send and receive. Give --parallel to tell that from a slow node".into());
    }
    let slow = slow.filter(|_| heavy.is_none() || verdict.layout.is_some());

    if slow.is_some() {
        // What the host's waits only suggested is now measured.
        verdict.findings.retain(|it| it.cause != Cause::Device);
    }
    verdict.findings.extend([slow, heavy].into_iter().flatten().map(|it| traces.finding(it)));
    super::sort(&mut verdict.findings);
    verdict.checked.retain(|&cause| cause != Cause::Device);
    if unlike.len() < ranks.len() && verdict.findings.iter().all(|it| it.cause != Cause::Device) {
        verdict.checked.push(Cause::Device);
        verdict.checked.sort();
        if !verdict.is_conclusive && verdict.findings.is_empty() {
            let doubt = traces.doubt();
            (verdict.is_conclusive, verdict.sensitivity) =
                (doubt.is_none(), doubt.is_none().then_some(limit.into()));
            verdict.unseen.extend(doubt);
        }
    }
}

impl<'a> Trace<'a> {
    fn of(job: &JobView<'_>, rank: &'a Process) -> Option<Self> {
        let Range { start, end } = job.source.imported_times(rank)?;
        let times = job.source.shared_time(rank, start)..job.source.shared_time(rank, end);
        let mut trace = Self { rank, times, usage: Usage::default() };
        let is_in_scope = job.unix_ns(trace.times.end) > job.scope.since_ns
            && (job.scope.steps.is_none() || trace.step_ms(job).is_some());
        is_in_scope.then_some(())?;
        trace.usage = job.source.usage(rank, trace.times.clone());
        Some(trace)
    }

    /// The share of the trace's time that this is.
    fn share(&self, ns: f64) -> f64 {
        ns / (self.times.end - self.times.start).max(1) as f64
    }

    fn share_in(&self, role: Role) -> f64 {
        self.share(self.usage.total(role).ns as f64)
    }

    /// The mean of the steps that it touches.
    fn step_ms(&self, job: &JobView<'_>) -> Option<f64> {
        let touches = |row: &StepSummary<'_>| {
            row.start_ns() < self.times.end && row.end_ns() > self.times.start
        };
        Some(mean(job.steps_of(self.rank).filter(touches).map(|row| row.length_ms())))
            .filter(|&ms| ms > 0.0)
    }
}

impl<'a> Traces<'a> {
    /// Also returns the ranks that cannot be compared.
    fn slow_devices(&self, peers: &PeerGroups) -> (Option<Blame>, Vec<&'a Process>) {
        let (mut slow, mut unlike) = (Vec::new(), Vec::new());
        for (index, own) in self.all.iter().enumerate() {
            let theirs =
                Vec::from_iter(peers.sample_beside(index).map(|peer| &self.all[peer].usage));
            match compare(&own.usage, &theirs) {
                Some(it) if own.share(it.extra_ns) >= self.limit => {
                    slow.push((index, own.share(it.extra_ns), it, theirs))
                }
                Some(_) => {}
                None => unlike.push(own.rank),
            }
        }
        let culprits = Vec::from_iter(slow.iter().map(|it| it.0));
        let worst = slow.into_iter().max_by(|one, other| one.1.total_cmp(&other.1));
        let blame = worst.map(|(index, share, slowness, theirs)| {
            let (mut evidence, advice) = evidence_and_advice(&self.all[index].usage, &theirs);
            evidence.insert(0, slowness.describe());
            (
                culprits,
                share,
                Explanation { cause: Cause::Device, evidence, advice, ..Explanation::default() },
            )
        });
        (blame, unlike)
    }

    /// In a job that sends and receives, neighbouring ranks that are slow alike are taken for a stage.
    fn likely_stages(&self, slow: &[usize]) -> Vec<Vec<usize>> {
        let own = |&index: &usize| &self.all[index];
        let sends = |it: &Trace<'_>| {
            let names = it.usage.work.keys().filter(|(role, _)| *role == Role::Collective);
            names
                .map(|(_, name)| name.to_lowercase())
                .any(|it| it.contains("send") || it.contains("recv") || it.contains("receive"))
        };
        let (least, most) = slow
            .iter()
            .map(|it| own(it).share_in(Role::Kernel))
            .fold((f64::MAX, 0.0_f64), |all, it| (all.0.min(it), all.1.max(it)));
        let all = Vec::from_iter(0..self.all.len());
        let is_a_stage = slow.len() > 1
            && all.len().is_multiple_of(slow.len())
            && all.chunks(slow.len()).any(|stage| stage == slow)
            && most <= least * (1.0 + self.limit)
            && slow.iter().map(own).all(|it| sends(it) && device_faults(&it.usage, &[]).is_empty());
        all.chunks(slow.len()).filter(|_| is_a_stage).map(<[_]>::to_vec).collect()
    }

    fn heavy_stage(&self, stages: &[Vec<usize>]) -> Option<Blame> {
        let work = |stage: &Vec<usize>| {
            median(stage.iter().map(|&it| self.all[it].share_in(Role::Kernel)))
        };
        let heavy = HeavyStage::find(&Vec::from_iter(stages.iter().map(work)), 1.0, self.limit)?;
        let (ranks, name) =
            (stages[heavy.stage].clone(), format!("stage {} of {}", heavy.stage + 1, stages.len()));
        let unit_ms = self.all[ranks[0]].step_ms(self.job).unwrap_or(1e3);
        let explanation = device::heavy_stage(
            &name,
            heavy.work_ms * unit_ms,
            heavy.usual_ms * unit_ms,
            ranks.len() == 1,
        );
        Some((ranks, heavy.cost_ms, explanation))
    }

    /// Why the traces cannot show that the job is healthy, if they cannot.
    fn doubt(&self) -> Option<String> {
        let idle = |it: &Trace<'_>| {
            1.0 - [Role::Kernel, Role::Copy, Role::Collective]
                .map(|role| it.share_in(role))
                .iter()
                .sum::<f64>()
        };
        let (idle, absent) = (median(self.all.iter().map(idle)), self.job.absent());
        let doubts = [
            (idle > MAX_IDLE).then(|| format!("the devices are idle for {:.0}% of the time, and a trace shows only in which operators. To see why, record the job with `systrace-daemon --pid`", 100.0 * idle)),
            (absent > 0).then(|| format!("{absent} of the job's ranks have no trace, and may be at fault: import theirs too")),
        ];
        doubts.into_iter().flatten().reduce(|one, other| format!("{one}. Also, {other}"))
    }

    fn finding(&self, (culprits, share, explanation): Blame) -> Finding {
        let (job, trace) = (self.job, &self.all[culprits[0]]);
        let (unit, step_ms) = trace.step_ms(job).map_or(("second", 1e3), |ms| ("step", ms));
        let Explanation { cause, evidence, advice, .. } = explanation;
        let what = format!("{}, {} ms lost per {unit}", cause.title(), ms(share * step_ms));
        Finding {
            lost_ms_per_step: share * step_ms,
            headline: format!("SLOW in the traces from {}", job.clock(trace.times.start)),
            evidence,
            advice,
            shape: Some(if culprits.len() == 1 { Shape::Fixed } else { Shape::Group }),
            since_ns: job.unix_ns(trace.times.start),
            step_ms,
            lost_ms: share * (trace.times.end - trace.times.start) as f64 / 1e6,
            ..job.finding(
                cause,
                &Vec::from_iter(culprits.iter().map(|&it| self.all[it].rank)),
                &what,
            )
        }
    }
}
