//! What every stack needs of the kernel, and the timers that sample running threads.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use aya::{
    Ebpf,
    maps::Array,
    programs::{
        PerfEvent, RawTracePoint,
        perf_event::{PerfEventConfig, PerfEventScope, SamplePolicy, SoftwareEvent},
    },
};

use super::program;

/// Has the programs find out where a task's user registers are.
pub fn locate_registers(ebpf: &mut Ebpf) -> Result<()> {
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

/// A timer for each CPU, not for each thread: that would be reprogrammed at every switch.
pub fn start_timers(ebpf: &mut Ebpf, period: Duration) -> Result<()> {
    let sampler: &mut PerfEvent = program(ebpf, "sample")?;
    sampler.load().context("loading the sampler")?;
    for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
        sampler
            .attach(
                PerfEventConfig::Software(SoftwareEvent::CpuClock),
                PerfEventScope::AllProcessesOneCpu { cpu },
                SamplePolicy::Period(period.as_nanos() as u64),
                false,
            )
            .with_context(|| format!("starting the sampling timer of CPU {cpu}"))?;
    }
    Ok(())
}
