//! Finding a task's user registers, which every stack and every wait needs.

use anyhow::{Context as _, Result, ensure};
use aya::{Ebpf, maps::Array, programs::RawTracePoint};

use super::program;

/// Has the programs find out where a task's user registers are.
pub fn locate(ebpf: &mut Ebpf) -> Result<()> {
    let locator: &mut RawTracePoint = program(ebpf, "locate_registers")?;
    locator.load().context("loading locate_registers")?;
    let link = locator.attach("sys_enter").context("attaching to the tracepoint sys_enter")?;
    // Detaching takes a system call, so the program has run by then.
    locator.detach(link)?;
    let found: Array<_, u64> = ebpf.map("REGISTERS_AT").context("a map is missing")?.try_into()?;
    ensure!(
        (1..1 << 20).contains(&found.get(&0, 0)?),
        "a task's registers are not where the BTF says. Is it this kernel's?"
    );
    Ok(())
}
