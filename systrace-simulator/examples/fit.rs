//! Prints the noise of some times, which it reads as JSON: one list for each rank.

use std::{error::Error, io};

use systrace_simulator::Noise;

fn main() -> Result<(), Box<dyn Error>> {
    let times: Vec<Vec<f64>> = serde_json::from_reader(io::stdin().lock())?;
    println!("{}", serde_json::to_string(&Noise::fit(&times))?);
    Ok(())
}
