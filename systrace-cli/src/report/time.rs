//! Where a job's time goes, for a terminal.

use std::fmt;

use systrace_analysis::{
    profile::Breakdown,
    report::{Job, StepReport},
};
use systrace_recording::{Printable, words::ms};

pub fn write(out: &mut fmt::Formatter<'_>, job: &Job) -> fmt::Result {
    for finding in job.opportunities.iter().map(|it| &it.finding) {
        line(out, "GAIN", &format!("{}: {}", finding.headline, finding.summary))?;
        line(out, "TRY", &finding.advice)?;
    }
    job.breakdown.iter().try_for_each(|it| breakdown(out, it))
}

pub fn write_step(out: &mut fmt::Formatter<'_>, step: &StepReport) -> fmt::Result {
    writeln!(out, "{}", step.headline)?;
    line(out, "WHY", &step.summary)?;
    breakdown(out, &step.breakdown)
}

fn breakdown(out: &mut fmt::Formatter<'_>, breakdown: &Breakdown) -> fmt::Result {
    if breakdown.stages_ms.is_empty() {
        return line(out, "STAGES", "not known, as its events are not in the recording");
    }
    let step_ms = ms(breakdown.stages_ms.values().sum());
    line(out, "STAGES", &format!("{step_ms} ms: {}", breakdown.stages_in_words()))?;
    for (index, top) in breakdown.top_lines.iter().enumerate() {
        let label = if index == 0 { "LINES" } else { "" };
        line(out, label, &format!("{:>4} ms  {}", ms(top.ms_per_step), top.in_words()))?;
    }
    Ok(())
}

fn line(out: &mut fmt::Formatter<'_>, label: &str, text: &str) -> fmt::Result {
    writeln!(out, "{label:9}{}", Printable(text))
}
