//! The rules on simulated jobs that have noise, and hosts that run ahead of their devices.

#![cfg(test)]

use systrace_analysis::{Cause, Scope, Verdict, diagnose};
use systrace_recording::Recording;
use systrace_simulator::{Family, Fault, FaultKind, Job, Periodic};

fn verdict(job: &Job) -> Verdict {
    let output = tempfile::tempdir().unwrap();
    job.record(output.path()).unwrap();
    diagnose(&Recording::open(&[output.path()]).unwrap().nodes[0], &Scope::default()).remove(0)
}

/// On an accelerator that never waits for its device, with no evaluation or checkpoint.
fn running_ahead(seed: u64) -> Job {
    let mut job = Job::random(Family::Ddp, 4, 150, seed);
    job.accelerator
        .iter_mut()
        .for_each(|it| (it.sync_every, it.queue_steps, it.is_timed) = (u32::MAX, 1.0, false));
    Job { routine: Default::default(), ..job }
}

fn blamed(job: &Job) -> Vec<(Cause, Vec<u32>)> {
    verdict(job).findings.into_iter().map(|it| (it.cause, it.ranks)).collect()
}

#[test]
fn healthy_jobs_on_accelerators_have_no_finding() {
    for (seed, family) in (0..).zip(Family::ALL).skip(1) {
        assert_eq!(blamed(&Job::random(family, 8, 150, seed)), [], "{family:?}");
    }
}

#[test]
fn a_slow_host_is_named_only_once_its_queue_runs_dry() {
    for seed in 0..3 {
        let mut job = running_ahead(seed);
        let fault = |share| Fault {
            kind: FaultKind::Compute,
            rank: 2,
            steps: 50..150,
            ms: share * job.work.compute_ms,
        };
        let [hidden, costly] = [0.2, 1.5].map(fault);
        job.faults = vec![hidden];
        assert_eq!(blamed(&job), [], "{seed}");
        job.faults = vec![costly];
        assert_eq!(blamed(&job), [(Cause::Compute, vec![2])], "{seed}");
        let found_ms = verdict(&job).findings[0].lost_ms_per_step;
        assert!((found_ms / job.cost_ms(0) - 1.0).abs() < 0.2, "{seed}: {found_ms}");
    }
}

#[test]
fn each_episode_is_reported_with_its_own_cost_among_many_checkpoints() {
    let mut job = Job::random(Family::Gloo, 2, 400, 1);
    let step_ms = job.work.compute_ms;
    job.routine.checkpoint = Some(Periodic { every: 25, ms: 30.0 * step_ms });
    job.faults = [(1, 40..90, 2.0), (1, 330..380, 1.5)]
        .map(|(rank, steps, share)| Fault { kind: FaultKind::Io, rank, steps, ms: share * step_ms })
        .into();
    let findings = verdict(&job).findings;
    assert_eq!(findings.len(), 2, "{findings:#?}");
    for (index, (finding, fault)) in findings.iter().zip(&job.faults).enumerate() {
        assert_eq!((finding.cause, &*finding.ranks), (Cause::Io, &[1][..]));
        assert!(
            finding.since_step.unwrap().abs_diff(fault.steps.start.into()) <= 2,
            "{finding:#?}"
        );
        assert!((finding.lost_ms_per_step / job.cost_ms(index) - 1.0).abs() < 0.25, "{finding:#?}");
    }
}
