//! What a probe costs the thread that hits it, which the probe's own program cannot see.

use std::{arch::naked_asm, hint::black_box, time::Instant};

use anyhow::{Context as _, Result};

use super::{Trap, Uprobes};
use crate::{
    binary::Libraries,
    target::{Target, mapping_at},
};

const CALLS: usize = 101;
/// The places in [`typical_function`] of an instruction that is emulated, and of one that is not.
const OFFSETS: [u64; 2] = if cfg!(target_arch = "aarch64") { [8, 0] } else { [0, 2] };

/// The kernel emulates a few instructions. Any other it steps through, which takes a second trap.
#[derive(Clone, Copy, Debug)]
pub struct TrapCosts {
    pub emulated_ns: u64,
    pub stepped_ns: u64,
}

/// Each instance is a function of its own, with an entry and a return like those of a job.
#[unsafe(naked)]
extern "C" fn typical_function<const INSTANCE: usize>() {
    cfg_select! {
        target_arch = "aarch64" => naked_asm!("sub sp, sp, 16", "add sp, sp, 16", "ret"),
        _ => naked_asm!("push rbp", "pop rbp", "ret"),
    }
}

impl TrapCosts {
    /// For where they cannot be measured.
    pub const TYPICAL: Self = Self { emulated_ns: 1500, stepped_ns: 6000 };

    /// Measures them on the daemon itself.
    pub fn measure(uprobes: &Uprobes) -> Result<Self> {
        let emulated_ns = trap_ns(uprobes, typical_function::<0>, OFFSETS[0])?;
        let stepped_ns = trap_ns(uprobes, typical_function::<1>, OFFSETS[1])?;
        Ok(Self { emulated_ns, stepped_ns })
    }

    pub fn surcharge_ns(self) -> u16 {
        self.stepped_ns.saturating_sub(self.emulated_ns).try_into().unwrap_or(u16::MAX)
    }
}

fn trap_ns(uprobes: &Uprobes, function: extern "C" fn(), offset: u64) -> Result<u64> {
    let myself = Target::open(std::process::id())?;
    let (address, code) = (function as *const () as u64, myself.refresh_code());
    let mapping = mapping_at(&code, address).context("/proc does not show this program")?;
    let program = myself.library(mapping, &Libraries::default())?;
    let trap = Trap { offset: mapping.offset_of(address) + offset, ..Trap::default() };
    let link = uprobes.attach(&program.path(), &[trap], myself.pid)?;
    let mut times = [(); CALLS].map(|()| {
        let before = Instant::now();
        black_box(function)();
        before.elapsed()
    });
    uprobes.in_background(|| drop(link));
    times.sort_unstable();
    Ok(times[CALLS / 2].as_nanos() as u64)
}
