//! `cluster DIR RANKS STEPS` writes the simulated recordings of a job with one slow rank, for the
//! benchmark and the tests of the reader. It prints that rank's number.

#[path = "../tests/cluster/simulation.rs"]
mod simulation;

use std::{env, error::Error, path::Path, thread};

use simulation::{Job, RANKS_PER_NODE, chance};

fn culprit(job: &Job) -> u32 {
    chance(job.ranks.into(), job.steps as u64, job.ranks.into()) as u32
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(env::args());
    let [_, folder, ranks, steps] = &arguments[..] else {
        return Err("give DIR RANKS STEPS".into());
    };
    let job = &Job {
        ranks: ranks.parse()?,
        tensor: RANKS_PER_NODE,
        pipeline: 8,
        steps: steps.parse()?,
        fault: |job, rank, step| {
            50_000_000 * u64::from(rank == culprit(job) && 5 * step >= 2 * job.steps)
        },
        stuck: None,
        saw_groups: true,
        disk_cap: 1 << 30,
    };
    let edges = &job.edges();
    let record = |first| {
        let mut nodes = (first..job.ranks / RANKS_PER_NODE).step_by(2);
        nodes.try_for_each(|number| job.record(&job.node(number), edges, Path::new(folder)))
    };
    thread::scope(|scope| {
        let odd = scope.spawn(|| record(1));
        record(0).and(odd.join().unwrap_or(Ok(())))
    })?;
    println!("{}", culprit(job));
    Ok(())
}
