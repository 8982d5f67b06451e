//! The rules on simulated jobs that have noise, and hosts that run ahead of their devices.

#![cfg(test)]

use itertools::iproduct;
use systrace_analysis::{Cause, FailureKind, Scope, Verdict, diagnose};
use systrace_recording::Recording;
use systrace_simulator::{Attach, Family, Fault, FaultKind, Hang, HangKind, Job, Periodic};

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
fn healthy_jobs_have_no_finding() {
    for (seed, family) in (0..).zip(Family::ALL) {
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

#[test]
fn each_kind_of_fault_is_found_with_its_cost_in_each_family() {
    for (seed, family) in (0..).zip(Family::ALL) {
        let kind = FaultKind::ALL[seed as usize % FaultKind::ALL.len()];
        let mut job = Job::random(family, 8, 200, seed);
        job.accelerator.iter_mut().for_each(|it| it.is_timed = true);
        let fault = job.random_fault(kind, 0.25);
        job.faults.push(fault.clone());
        let [finding] = &verdict(&job).findings[..] else {
            panic!("{family:?}: {}", verdict(&job))
        };
        assert_eq!(
            (format!("{:?}", finding.cause), &*finding.ranks),
            (format!("{kind:?}"), &[fault.rank][..])
        );
        assert!((finding.lost_ms_per_step / job.cost_ms(0) - 1.0).abs() < 0.2, "{finding:#?}");
    }
}

#[test]
fn a_slow_device_is_singled_out_without_its_kernels_times() {
    for family in [Family::Ddp, Family::Fsdp, Family::Hsdp, Family::Tensor, Family::Experts] {
        let mut job = Job { routine: Default::default(), ..Job::random(family, 8, 200, 3) };
        job.accelerator.iter_mut().for_each(|it| it.is_timed = false);
        job.faults.push(job.random_fault(FaultKind::Device, 0.2));
        assert_eq!(blamed(&job), [(Cause::Device, vec![job.faults[0].rank])], "{family:?}");
        assert!(!verdict(&job).findings[0].advice.contains("take it out"));
    }
}

#[test]
fn a_slowdown_as_large_as_the_sensitivity_is_found_on_cpus_that_drift_by_more() {
    let mut job = Job { routine: Default::default(), ..Job::random(Family::Gloo, 2, 600, 5) };
    let healthy = verdict(&job);
    let sensitivity = healthy.sensitivity.unwrap().extra_work;
    assert!(healthy.findings.is_empty() && sensitivity < 0.04, "{healthy}");
    let ms = sensitivity * job.usual_step_ms();
    job.faults.push(Fault { kind: FaultKind::Compute, rank: 1, steps: 0..600, ms });
    assert_eq!(blamed(&job), [(Cause::Compute, vec![1])]);
}

#[test]
fn a_heavy_last_stage_is_uneven_work_and_no_slow_device() {
    let mut job = Job::random(Family::Pipeline, 8, 60, 2);
    job.accelerator.iter_mut().for_each(|it| it.is_timed = true);
    (job.routine, job.work.last_stage) = (Default::default(), 1.6);
    assert_eq!(blamed(&job), [(Cause::Imbalance, vec![6, 7])]);
    let mut even = job.clone();
    (even.work.compute_ms, even.work.last_stage) = (job.work.compute_ms * 4.6 / 4.0, 1.0);
    let gain_ms = job.usual_step_ms() - even.usual_step_ms();
    assert!((verdict(&job).findings[0].lost_ms_per_step / gain_ms - 1.0).abs() < 0.2, "{gain_ms}");
}

#[test]
fn experts_are_no_pipeline_and_sharding_is_no_tensor_parallelism() {
    let sizes = |family| {
        let layout = verdict(&Job::random(family, 8, 20, 1)).layout;
        layout.map(|it| (it.tensor.size, it.pipeline.size))
    };
    let families = [Family::Experts, Family::Hsdp, Family::Tensor, Family::Pipeline];
    assert_eq!(families.map(sizes), [None, None, Some((4, 1)), Some((1, 4))]);
}

#[test]
fn checkpoints_are_named_as_periodic_work() {
    let mut job = running_ahead(1);
    job.routine.checkpoint = Some(Periodic { every: 30, ms: 10.0 * job.work.compute_ms });
    let verdict = verdict(&job);
    let is_it = |it: &String| it.contains("every 30 steps") && it.ends_with("file I/O on rank 0");
    assert!(verdict.findings.is_empty() && verdict.unseen.iter().any(is_it), "{verdict:#?}");
}

#[test]
fn long_pauses_that_move_from_rank_to_rank_are_a_finding() {
    let mut job = Job { routine: Default::default(), ..Job::random(Family::Gloo, 8, 200, 1) };
    let ms = job.work.compute_ms;
    let pause =
        |step: u32| Fault { kind: FaultKind::Gc, rank: step / 7 % 8, steps: step..step + 1, ms };
    job.faults = (3..200).step_by(7).map(pause).collect();
    assert_eq!(blamed(&job), [(Cause::Gc, (0..8).collect())]);
}

#[test]
fn a_rank_that_is_always_slow_is_not_lost_in_another_ranks_short_episode() {
    let mut job = Job { routine: Default::default(), ..Job::random(Family::Gloo, 4, 200, 1) };
    job.faults = [(1, 0..200, 0.6), (2, 80..120, 4.0)]
        .map(|(rank, steps, share)| Fault {
            kind: FaultKind::Io,
            rank,
            steps,
            ms: share * job.work.compute_ms,
        })
        .into();
    let findings = verdict(&job).findings;
    let found = Vec::from_iter(findings.iter().map(|it| (it.ranks.clone(), it.until_step)));
    assert_eq!(found, [(vec![2], Some(120)), (vec![1], None)]);
}

#[test]
fn a_hidden_delay_is_not_blamed_for_a_longer_slowdown_that_it_lies_in() {
    let mut job = running_ahead(1);
    let ms = job.work.compute_ms;
    job.faults = vec![
        Fault { kind: FaultKind::Device, rank: 0, steps: 50..150, ms: 0.4 * ms },
        Fault { kind: FaultKind::Io, rank: 2, steps: 80..110, ms: 0.3 * ms },
    ];
    assert_eq!(blamed(&job), [(Cause::Device, vec![0])]);
}

#[test]
fn each_kind_of_hang_names_its_culprit_across_groups_however_late_the_attach() {
    use HangKind::{Device, Extra, Host, Missing, Order, Size};
    let kinds = [Missing, Extra, Size, Order, Host, Device];
    let attaches = [Attach::AtTheStart, Attach::Midway, Attach::WhenHung];
    let families = [Family::Ddp, Family::Hsdp, Family::Tensor, Family::Pipeline];
    for (seed, (family, kind, attach)) in (0..).zip(iproduct!(families, kinds, attaches)) {
        let (job, output) = (Job::random(family, 8, 10, seed), tempfile::tempdir().unwrap());
        let hang = Hang::random(&job, kind, attach, true);
        hang.record(&job, output.path()).unwrap();
        let verdict =
            diagnose(&Recording::open(&[output.path()]).unwrap().nodes[0], &Scope::default())
                .remove(0);
        let finding = &verdict.findings[0];
        // Mostly nothing tells a device whose kernel never ends from the others.
        let is_open = kind == Device && finding.kind == Some(FailureKind::AllWaiting);
        let expected = if is_open { vec![] } else { vec![hang.rank] };
        assert_eq!(
            (finding.cause, &finding.ranks),
            (Cause::Hang, &expected),
            "{family:?} {hang:?}\n{verdict}"
        );
    }
}
