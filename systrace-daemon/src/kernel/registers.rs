//! Finding a task's user registers, which every stack and every wait needs.

use anyhow::{Context as _, Result, ensure};
use aya::{Ebpf, maps::Array};

use super::hooks::tracepoint_link;

/// Has the programs find out where a task's user registers are.
pub fn locate(ebpf: &mut Ebpf) -> Result<()> {
    // Detaching takes a system call, so the program has run by then.
    drop(tracepoint_link(ebpf, "locate_registers", "sys_enter")?);
    let found: Array<_, u64> = ebpf.map("REGISTERS_AT").context("a map is missing")?.try_into()?;
    ensure!(
        (1..1 << 20).contains(&found.get(&0, 0)?),
        "a task's registers are not where the BTF says. Is it this kernel's?"
    );
    Ok(())
}
