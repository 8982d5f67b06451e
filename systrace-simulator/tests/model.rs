//! The simulator against what can be worked out by hand.

#![cfg(test)]

use systrace_simulator::{
    Accelerator, Family, Fault, FaultKind, Job, Layout, Noise, Routine, Work,
};

const STEPS: u32 = 200;

/// A step has 60 ms of compute and nothing else.
fn noiseless(layout: Layout, microbatches: u32, accelerator: Option<Accelerator>) -> Job {
    let work = Work {
        layers: 10,
        microbatches,
        compute_ms: 60.0,
        optimizer_ms: 0.0,
        data_ms: 0.0,
        collective_ms: 0.0,
        last_stage: 1.0,
    };
    Job {
        layout,
        work,
        accelerator,
        routine: Routine::default(),
        noise: Noise::default(),
        steps: STEPS,
        faults: Vec::new(),
        seed: 1,
    }
}

fn accelerator(sync_every: u32) -> Option<Accelerator> {
    Some(Accelerator {
        queue_steps: 1.0,
        launch_ms: 20.0,
        sync_every,
        noise: Noise::default(),
        is_timed: false,
    })
}

fn cost(mut job: Job, kind: FaultKind, ms: f64) -> f64 {
    job.faults.push(Fault { kind, rank: 1, steps: 0..STEPS, ms });
    job.cost_ms(0).round()
}

#[test]
fn all_ranks_on_cpus_wait_for_the_slowest() {
    assert_eq!(cost(noiseless(Layout::replicated(4), 1, None), FaultKind::Compute, 15.0), 15.0);
}

#[test]
fn a_host_is_hidden_by_its_queue_until_it_is_slower_than_its_device() {
    let job = || noiseless(Layout::replicated(4), 1, accelerator(STEPS));
    assert_eq!([15.0, 70.0].map(|ms| cost(job(), FaultKind::Compute, ms)), [0.0, 30.0]);
    assert_eq!(cost(job(), FaultKind::Device, 15.0), 15.0);
}

#[test]
fn a_host_that_waits_for_its_device_in_each_step_hides_nothing() {
    let job = noiseless(Layout::replicated(4), 1, accelerator(1));
    assert_eq!(cost(job, FaultKind::Compute, 15.0), 15.0);
}

#[test]
fn a_pipeline_has_its_bubble() {
    let layout = Layout { stages: 4, ..Layout::replicated(2) };
    // With m microbatches and p stages, a step takes (m + p - 1) / m times its compute.
    assert_eq!(noiseless(layout, 6, None).step_ms()[100].round(), 90.0);
}

#[test]
fn every_family_runs_at_every_size_and_a_seed_decides_the_run() {
    for family in Family::ALL {
        for ranks in [2, 8, 24] {
            let [one, same, other] = [1, 1, 2].map(|seed| Job::random(family, ranks, 20, seed));
            assert_eq!(one.layout.ranks(), ranks);
            assert!(one.step_ms() == same.step_ms() && one.step_ms() != other.step_ms());
            let mean_ms = one.step_ms().iter().sum::<f64>() / 20.0;
            assert!(mean_ms > 0.7 * one.work.compute_ms, "{one:?}");
        }
    }
}
