//! `--html`: the report as one page that needs no other file and no network.

mod bars;
mod curves;
mod flames;
mod heat_map;

use std::{collections::BTreeSet, ops::Range, path::Path};

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use systrace_analysis::{
    Finding,
    report::{Job, RankReport, Report},
};
use systrace_recording::{Printable, Recording, proto::LedgerRow};

use super::devices;
use crate::{json_name, output::write_whole};

/// Nothing is fetched, even if text from the job were to get past the escaping.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

pub fn write(report: &Report, recording: &Recording, path: &Path) -> Result<()> {
    let flames = flames::draw(report, recording)?;
    // Drawing reads events too, and may have come upon more damage.
    let mut unseen = recording.damage.sentences();
    unseen.retain(|sentence| !report.unseen.contains(sentence));
    let title = report.jobs.first().map(|it| it.verdict.heading()).unwrap_or_default();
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
                @for each in &report.jobs {
                    (job(report, recording, each))
                }
                (flames)
                section #unseen {
                    h2 { "Not seen" }
                    ul {
                        li { (report.lost_events) " events were lost" }
                        @for sentence in unseen.iter().chain(&report.unseen) { li { (Printable(sentence)) } }
                    }
                }
            } }
        }
    };
    write_whole(path, "--html", |file| Ok(file.write_all(page.0.as_bytes())?))
}

fn job(report: &Report, recording: &Recording, job: &Job) -> Markup {
    let (verdict, ranks) = (&job.verdict, &report.ranks[job.ranks.clone()]);
    let detailed =
        Vec::from_iter(job.detailed(&report.ranks).into_iter().map(|it| &report.ranks[it]));
    // Of a cluster, memory is shown for the first culprit's node.
    let index = ranks.iter().find(|rank| job.blames(rank)).unwrap_or(&ranks[0]).node;
    let (about, neighbours) =
        (&report.nodes[index], Vec::from_iter(ranks.iter().filter(|it| it.node == index)));
    let place = match BTreeSet::from_iter(ranks.iter().map(|rank| &rank.host)).len() {
        1 => about.host.clone(),
        count => format!("{count} nodes"),
    };
    let status = json_name(verdict.status());
    html! {
        header class=(status) {
            p.about {
                b { (Printable(&verdict.name)) } " · " (verdict.size()) " on " (Printable(&place))
                " · " (format!("{:.1} s", about.seconds)) " from " (about.started)
            }
            h1 { (verdict.headline()) }
            @for finding in &verdict.findings { (card(finding)) }
            @for warning in &verdict.warnings { h2 { "Warning: " (warning.finding.headline) } (card(&warning.finding)) }
            @if let Some(layout) = verdict.layout { p.about { "Parallel groups: " (layout) } }
            @if let Some(checked) = verdict.checked_in_words() { p.about { "Checked, and not found: " (checked) } }
            @if let Some(sensitivity) = verdict.sensitivity { p.about { "Looked for slowdowns down to " (sensitivity) } }
        }
        (heat_map::draw(recording, &report.scope, job, ranks))
        (bars::draw(job, &detailed))
        (curves::draw(&recording.nodes[index].loaded(), &report.scope, &neighbours))
        @let devices = std::fmt::from_fn(|out| devices::write(out, &detailed)).to_string();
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

fn extent<'a>(rows: impl Iterator<Item = &'a LedgerRow>) -> Option<Range<u64>> {
    let both =
        |one: Range<u64>, other: Range<u64>| one.start.min(other.start)..one.end.max(other.end);
    rows.map(|row| row.start_ns..row.end_ns).reduce(both)
}
