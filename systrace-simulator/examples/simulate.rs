//! Records the random job that its argument describes in JSON, and prints the truth about it.

use std::{env, error::Error, path::PathBuf};

use serde::Deserialize;
use serde_json::json;
use systrace_simulator::{Attach, Family, FaultKind, Hang, HangKind, Job};

#[derive(Deserialize)]
struct Trial {
    output: PathBuf,
    family: Family,
    ranks: u32,
    steps: u32,
    seed: u64,
    fault: Option<Wanted>,
    hang: Option<WantedHang>,
}

#[derive(Deserialize)]
struct WantedHang {
    kind: HangKind,
    attach: Attach,
    has_flight_recorder: bool,
}

#[derive(Deserialize)]
struct Wanted {
    kind: FaultKind,
    /// As a share of a step.
    cost: f64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let trial: Trial = serde_json::from_str(&env::args().nth(1).ok_or("usage: simulate JSON")?)?;
    let mut job = Job::random(trial.family, trial.ranks, trial.steps, trial.seed);
    if let Some(WantedHang { kind, attach, has_flight_recorder }) = trial.hang {
        let hang = Hang::random(&job, kind, attach, has_flight_recorder);
        hang.record(&job, &trial.output)?;
        println!("{}", json!({ "hang": hang }));
        return Ok(());
    }
    let step_ms = job.usual_step_ms();
    job.faults.extend(trial.fault.map(|it| job.random_fault(it.kind, it.cost)));
    job.record(&trial.output)?;
    let truth = json!({
        "fault": job.faults.first(),
        "cost_ms": job.faults.first().map(|_| job.cost_ms(0)),
        "step_ms": step_ms,
        "times_kernels": job.accelerator.is_some_and(|it| it.is_timed),
    });
    println!("{truth}");
    Ok(())
}
