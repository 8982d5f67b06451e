//! Records the random job that its argument describes in JSON, and prints the truth about it.

use std::{env, error::Error, path::PathBuf};

use serde::Deserialize;
use serde_json::json;
use systrace_simulator::{Family, FaultKind, Job};

#[derive(Deserialize)]
struct Trial {
    output: PathBuf,
    family: Family,
    ranks: u32,
    steps: u32,
    seed: u64,
    /// With the share of a step's compute that it takes.
    fault: Option<(FaultKind, f64)>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let trial: Trial = serde_json::from_str(&env::args().nth(1).ok_or("usage: simulate JSON")?)?;
    let mut job = Job::random(trial.family, trial.ranks, trial.steps, trial.seed);
    let mut healthy = job.step_ms();
    healthy.sort_by(f64::total_cmp);
    job.faults.extend(trial.fault.map(|(kind, share)| job.random_fault(kind, share)));
    job.record(&trial.output)?;
    let truth = json!({
        "fault": job.faults.first(),
        "cost_ms": job.faults.first().map(|_| job.cost_ms(0)),
        "step_ms": healthy[healthy.len() / 2],
        "times_kernels": job.accelerator.is_some_and(|it| it.is_timed),
    });
    println!("{truth}");
    Ok(())
}
