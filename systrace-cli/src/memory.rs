//! `systrace memory` for a terminal.

use std::fmt;

use bytesize::ByteSize;
use systrace_analysis::memory::{Failure, Growing, Holder, MemoryReport, ProcessMemory, Verdict};
use systrace_recording::{Language, Printable, Value, proto::process::Part};

const FRAMES: usize = 6;

pub fn write(out: &mut fmt::Formatter<'_>, report: &MemoryReport) -> fmt::Result {
    report
        .processes
        .iter()
        .try_for_each(|process| write_process(out, process).and(writeln!(out)))?;
    report.unseen.iter().try_for_each(|sentence| line(out, "UNSEEN", sentence))
}

fn write_process(out: &mut fmt::Formatter<'_>, process: &ProcessMemory) -> fmt::Result {
    let who = match (process.rank, process.part) {
        (Some(rank), Part::Worker) => format!("worker of rank {rank}"),
        (Some(rank), _) => format!("rank {rank}"),
        (None, _) => process.name.clone(),
    };
    let steps = process.steps.map_or("no steps".into(), |steps| counted(steps, "step"));
    let (who, host) = (Printable(&who), Printable(&process.host));
    writeln!(out, "{who} ({host}, pid {}), {steps}", process.pid)?;
    let mut row = |cells: [&str; 4]| {
        writeln!(out, "  {:<18}{:>12}{:>12}{:>14}", cells[0], cells[1], cells[2], cells[3])
    };
    row(["", "live", "peak", &format!("per {}", process.growth_per)])?;
    let pools = process.pools.iter();
    let pools = pools.map(|it| (&*it.name, it.live_bytes, it.peak_bytes, it.growth_bytes));
    let resident =
        process.resident.map(|it| ("resident", it.bytes, it.peak_bytes, it.growth_bytes));
    for (name, live, peak, growth) in pools.chain(resident) {
        row([name, &size(live), &size(peak), &signed(growth)])?;
    }

    process.growing.iter().try_for_each(|growing| write_growing(out, process, growing))?;
    process.caveats.iter().try_for_each(|sentence| line(out, "DOUBT", sentence))?;
    process.failures.iter().try_for_each(|failure| write_failure(out, failure))?;
    if process.failed_allocations > process.failures.len() as u64 {
        let count = counted(process.failed_allocations, "allocation");
        line(out, "", &format!("{count} failed in all"))?;
    }
    for pool in &process.pools {
        if pool.live_blocks > 0 {
            line(out, "LIVE", &format!("{}, {}", pool.name, size(pool.live_bytes)))?;
            write_holders(out, &pool.holders)?;
        }
        if pool.peak_bytes > pool.live_bytes {
            let (peak, step) = (size(pool.peak_bytes), in_step(pool.peak_step));
            line(out, "PEAK", &format!("{}, {peak}{step}", pool.name))?;
            write_holders(out, &pool.peak_holders)?;
        }
    }
    Ok(())
}

fn write_growing(
    out: &mut fmt::Formatter<'_>,
    process: &ProcessMemory,
    growing: &Growing,
) -> fmt::Result {
    let Growing { verdict, growth_bytes, rises, holder } = growing;
    let label = match verdict {
        Verdict::Leak => "LEAK",
        Verdict::PoolGrowth => "GROWS",
        Verdict::Doubtful => "UNSURE",
    };
    let often =
        process.steps.map_or(String::new(), |steps| format!(", in {rises} of {steps} steps"));
    let growth =
        format!("{} of {} per {}{often}", signed(*growth_bytes), holder.pool, process.growth_per);
    line(out, label, &format!("{}: {growth}", place(holder)))?;
    let stack = holder.stack.as_deref().unwrap_or_default();
    let has_python = stack.iter().any(|frame| frame.lang == Language::Python);
    let shown = stack.iter().filter(|frame| frame.lang == Language::Python || !has_python);
    shown.take(FRAMES).try_for_each(|frame| line(out, "", &format!("  {}", frame.located())))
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
        let (bytes, blocks) = (size(holder.bytes), counted(holder.blocks, "block") + " ");
        line(out, "", &format!("{bytes:>10}  {blocks:<12}{}", place(holder)))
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
