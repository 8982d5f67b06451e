//! `systrace memory` for a terminal.

use std::fmt;

use bytesize::ByteSize;
use systrace_recording::{Language, Printable, Value, proto::process::Part};

use super::{Failure, Growing, Holder, MemoryReport, ProcessMemory, Verdict};

const FRAMES: usize = 6;

impl fmt::Display for MemoryReport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.processes.iter().try_for_each(|process| writeln!(out, "{process}"))?;
        self.unseen.iter().try_for_each(|sentence| line(out, "UNSEEN", sentence))
    }
}

impl fmt::Display for ProcessMemory {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = match (self.rank, self.part) {
            (Some(rank), Part::Worker) => format!("worker of rank {rank}"),
            (Some(rank), _) => format!("rank {rank}"),
            (None, _) => self.name.clone(),
        };
        let steps = self.steps.map_or("no steps".into(), |steps| counted(steps, "step"));
        writeln!(
            out,
            "{} ({}, pid {}), {steps}",
            Printable(&who),
            Printable(&self.host),
            self.pid
        )?;

        let mut row = |cells: [&str; 4]| {
            writeln!(out, "  {:<18}{:>12}{:>12}{:>14}", cells[0], cells[1], cells[2], cells[3])
        };
        row(["", "live", "peak", &format!("per {}", self.growth_per)])?;
        let pools = self
            .pools
            .iter()
            .map(|pool| (&*pool.name, pool.live_bytes, pool.peak_bytes, pool.growth_bytes));
        let resident = self.resident.map(|resident| {
            ("resident", resident.bytes, resident.peak_bytes, resident.growth_bytes)
        });
        for (name, live, peak, growth) in pools.chain(resident) {
            row([name, &size(live), &size(peak), &signed(growth)])?;
        }

        self.growing.iter().try_for_each(|growing| self.write_growing(out, growing))?;
        self.doubts.iter().try_for_each(|sentence| line(out, "DOUBT", sentence))?;
        self.failures.iter().try_for_each(|failure| write_failure(out, failure))?;
        if self.failed_allocations > self.failures.len() as u64 {
            line(
                out,
                "",
                &format!("{} failed in all", counted(self.failed_allocations, "allocation")),
            )?;
        }
        for pool in &self.pools {
            if pool.live_blocks > 0 {
                line(out, "LIVE", &format!("{}, {}", pool.name, size(pool.live_bytes)))?;
                write_holders(out, &pool.holders)?;
            }
            if pool.peak_bytes > pool.live_bytes {
                line(
                    out,
                    "PEAK",
                    &format!("{}, {}{}", pool.name, size(pool.peak_bytes), in_step(pool.peak_step)),
                )?;
                write_holders(out, &pool.peak_holders)?;
            }
        }
        Ok(())
    }
}

impl ProcessMemory {
    fn write_growing(&self, out: &mut fmt::Formatter<'_>, growing: &Growing) -> fmt::Result {
        let Growing { verdict, growth_bytes, rises, holder } = growing;
        let label = match verdict {
            Verdict::Leak => "LEAK",
            Verdict::PoolGrowth => "GROWS",
            Verdict::Doubtful => "UNSURE",
        };
        let often =
            self.steps.map_or(String::new(), |steps| format!(", in {rises} of {steps} steps"));
        let growth =
            format!("{} of {} per {}{often}", signed(*growth_bytes), holder.pool, self.growth_per);
        line(out, label, &format!("{}: {growth}", place(holder)))?;
        let stack = holder.stack.as_deref().unwrap_or_default();
        let has_python = stack.iter().any(|frame| frame.lang == Language::Python);
        let shown = stack.iter().filter(|frame| frame.lang == Language::Python || !has_python);
        shown.take(FRAMES).try_for_each(|frame| line(out, "", &format!("  {}", frame.located())))
    }
}

fn write_failure(out: &mut fmt::Formatter<'_>, failure: &Failure) -> fmt::Result {
    let status = match &failure.status {
        Some(Value::Integer(status)) => format!("status {status}"),
        _ => "an exception".into(),
    };
    let Failure { call, pool, line: at, .. } = failure;
    let asked = format!("{call} of {} of {pool}{}", size(failure.size), in_step(failure.step));
    line(out, "FAILED", &format!("{asked}, with {status}, at {at}"))?;
    for (pool, &bytes) in &failure.live_bytes {
        line(out, "", &format!("{pool} then: {}", size(bytes)))?;
    }
    write_holders(out, &failure.holders)
}

fn write_holders(out: &mut fmt::Formatter<'_>, holders: &[Holder]) -> fmt::Result {
    holders.iter().try_for_each(|holder| {
        line(
            out,
            "",
            &format!(
                "{:>10}  {:<12}{}",
                size(holder.bytes),
                counted(holder.blocks, "block") + " ",
                place(holder)
            ),
        )
    })
}

fn line(out: &mut fmt::Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    writeln!(out, "{label:8}{}", Printable(text))
}

fn place(holder: &Holder) -> String {
    match (&holder.stage, holder.stage_estimated) {
        (Some(stage), false) => format!("{}, in {stage}", holder.line),
        (Some(stage), true) => format!("{}, likely in {stage}", holder.line),
        (None, _) => holder.line.clone(),
    }
}

fn in_step(step: Option<u64>) -> String {
    step.map_or(String::new(), |step| format!(" in step {step}"))
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

fn signed(bytes: f64) -> String {
    match bytes.abs().round() as u64 {
        0 => "0".into(),
        whole => format!("{}{}", if bytes < 0.0 { '-' } else { '+' }, size(whole)),
    }
}
