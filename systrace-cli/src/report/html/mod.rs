//! `--html`: the report as one page that needs no other file and no network.

mod bars;
mod curves;
mod flames;
mod heat_map;

use std::{ops::Range, path::Path};

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use systrace_timeline::{
    Printable, Recording,
    diagnosis::{Finding, Verdict},
    proto::LedgerRow,
};

use super::{RankReport, Report, device::Devices};
use crate::{json_name, output::write_whole};

/// Nothing is fetched, even if text from the job were to get past the escaping.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

pub fn write(report: &Report, recording: &mut Recording, path: &Path) -> Result<()> {
    let flames = flames::draw(report, recording)?;
    let title = report.verdicts.first().map(|(_, verdict)| verdict.heading()).unwrap_or_default();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                title { (Printable(&title)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { main {
                @for (index, verdict) in &report.verdicts {
                    (training(report, recording, *index, verdict))
                }
                (flames)
                section #unseen {
                    h2 { "Not seen" }
                    ul {
                        li { (report.lost_events) " events were lost" }
                        @for sentence in &report.unseen { li { (Printable(sentence)) } }
                    }
                }
            } }
        }
    };
    write_whole(path, "--html", |file| Ok(file.write_all(page.0.as_bytes())?))
}

fn training(report: &Report, recording: &Recording, index: usize, verdict: &Verdict) -> Markup {
    let (job, about) = (&recording.jobs[index], &report.jobs[index]);
    let is_its =
        |rank: &&RankReport| rank.job == index && verdict.processes.contains(&rank.process);
    let ranks: Vec<_> = report.ranks.iter().filter(is_its).collect();
    let status =
        if verdict.is_undecided() { "undecided".into() } else { json_name(verdict.status()) };
    html! {
        header class=(status) {
            p.about {
                b { (Printable(&verdict.name)) } " · " (verdict.size()) " on " (Printable(&about.host))
                " · " (format!("{:.1} s", about.seconds)) " from " (about.started)
            }
            h1 { (verdict.headline()) }
            @for finding in &verdict.findings { (card(finding)) }
            @if let Some(checked) = verdict.checked_in_words() { p.about { "Checked, and not found: " (checked) } }
        }
        (heat_map::draw(job, &report.scope, verdict, &ranks))
        (bars::draw(verdict, &ranks))
        (curves::draw(job, &report.scope, &ranks))
        @let devices = Devices(&ranks).to_string();
        @if !devices.is_empty() { section.devices { h2 { "Devices" } pre { (devices.trim_start_matches('\n')) } } }
    }
}

fn card(finding: &Finding) -> Markup {
    html! {
        dl.finding {
            dt { "Culprit" }
            dd {
                b { (Printable(&finding.summary)) }
                @for sentence in &finding.evidence { p { (Printable(sentence)) } }
            }
            @if let Some(waiting) = finding.waiting() { dt { "Waiting" } dd { (Printable(&waiting)) } }
            dt { "Try" } dd { (Printable(&finding.advice)) }
            @if let Some((first, callers)) = finding.stack.split_first() {
                dt { "Line" }
                dd { details {
                    summary { code { (Printable(&first.located())) } }
                    @for frame in callers { code { (Printable(&frame.located())) } }
                } }
            }
        }
    }
}

fn is_culprit(verdict: &Verdict, rank: &RankReport) -> bool {
    verdict.findings.iter().flat_map(|finding| &finding.culprits).any(|it| it.pid == rank.pid)
}

fn extent<'a>(rows: impl Iterator<Item = &'a LedgerRow>) -> Option<Range<u64>> {
    let both =
        |one: Range<u64>, other: Range<u64>| one.start.min(other.start)..one.end.max(other.end);
    rows.map(|row| row.start_ns..row.end_ns).reduce(both)
}
