//! Where a job's time goes: its goodput, what to change, and its top lines.

use maud::{Markup, html};
use systrace_analysis::{Goodput, profile::Line, report::Job};
use systrace_recording::{Printable, words::ms};

use crate::json_name;

pub fn goodput(goodput: &Goodput) -> Markup {
    html! {
        p.about { "Goodput: " (goodput) }
        div.bar.goodput {
            @for (name, share) in goodput.shares().map(|(it, share)| (json_name(it), 100.0 * share)) {
                i class=(name) style=(format!("width:{share:.2}%")) title=(format!("{name} {share:.1}%")) {
                    @if share >= 8.0 { (name) }
                }
            }
        }
    }
}

pub fn draw(job: &Job) -> Markup {
    html! {
        @if !job.opportunities.is_empty() {
            section.opportunities {
                h2 { "What to change" }
                @for it in &job.opportunities { (super::card(&it.finding, "Gain", Some(&it.finding.headline))) }
            }
        }
        @if let Some(breakdown) = &job.breakdown {
            section.lines {
                h2 { "Stages and lines" }
                p.about { "Mean milliseconds per step: " (breakdown.stages_in_words()) }
                (lines(&breakdown.top_lines))
            }
        }
    }
}

pub fn lines(lines: &[Line]) -> Markup {
    html! {
        @for line in lines {
            details.line {
                summary { code { (ms(line.ms_per_step)) " ms " (Printable(&line.in_words())) } }
                @for frame in line.stack.iter() { code { (Printable(&frame.located())) } }
            }
        }
    }
}
