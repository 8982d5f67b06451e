//! What a probe costs the thread that hits it, which the probe's own program cannot see.

use std::{arch::naked_asm, hint::black_box, time::Instant};

use anyhow::{Context as _, Result};

use super::{Trap, Uprobes};
use crate::{
    binary::Libraries,
    target::{Target, mapping_at},
};

const CALLS: usize = 101;
const RETURN_OFFSET: u64 = if cfg!(target_arch = "aarch64") { 8 } else { 2 };

/// The kernel emulates some instructions and steps through others. This has an entry and a return
/// like those that a job is probed at.
#[unsafe(naked)]
extern "C" fn typical_function() {
    cfg_select! {
        target_arch = "aarch64" => naked_asm!("sub sp, sp, 16", "add sp, sp, 16", "ret"),
        _ => naked_asm!("push rbp", "pop rbp", "ret"),
    }
}

/// The mean nanoseconds of a trap, measured on the daemon itself.
pub fn trap_ns(uprobes: &Uprobes) -> Result<u64> {
    let myself = Target::open(std::process::id())?;
    let (address, code) = (typical_function as *const () as u64, myself.refresh_code());
    let mapping = mapping_at(&code, address).context("/proc does not show this program")?;
    let program = myself.library(mapping, &Libraries::default())?;
    let traps = [0, RETURN_OFFSET]
        .map(|offset| Trap { offset: mapping.offset_of(address) + offset, ..Trap::default() });
    let attach = |traps| uprobes.attach(&program.path(), traps, myself.pid);
    let links = traps.chunks(uprobes.traps_per_link()).map(attach).collect::<Result<Vec<_>>>()?;
    let mut times = [(); CALLS].map(|()| {
        let before = Instant::now();
        black_box(typical_function as extern "C" fn())();
        before.elapsed()
    });
    uprobes.in_background(|| drop(links));
    times.sort_unstable();
    Ok(times[CALLS / 2].as_nanos() as u64 / traps.len() as u64)
}
