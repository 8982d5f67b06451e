//! `--html`: the report as one page that needs no other file and no network.

mod bars;
mod curves;
mod flames;
mod heat_map;
mod steps;
mod time;

use std::{collections::BTreeSet, ops::Range, path::Path};

use anyhow::Result;
use itertools::Itertools as _;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use systrace_analysis::{
    Finding, Status,
    report::{Job, RankReport, Report},
};
use systrace_recording::{Printable, Recording, proto::LedgerRow};

use super::devices;
use crate::{filter::Filter, json_name, output::write_whole, stacks::Stacks};

/// Nothing is fetched, even if text from the job were to get past the escaping.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
const MAX_SIDES: usize = 4;

pub fn write(report: &Report, recording: &Recording, path: &Path) -> Result<()> {
    let flames = flames::draw(report, recording)?;
    let jobs: Vec<_> = report.jobs.iter().map(|it| job(report, recording, it)).try_collect()?;
    let hang = hung_ranks(report, recording);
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
                @for job in jobs { article { (job) } }
                (hang)
                (flames)
                section #unseen {
                    h2 { "Not seen" }
                    ul {
                        li { (report.lost_events) " events were lost" }
                        @for sentence in unseen.iter().chain(&report.unseen) { li { (Printable(sentence)) } }
                    }
                }
            } script { (PreEscaped(include_str!("page.js"))) } }
        }
    };
    write_whole(path, "--html", |file| Ok(file.write_all(page.0.as_bytes())?))
}

fn job(report: &Report, recording: &Recording, job: &Job) -> Result<Markup> {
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
    Ok(html! {
        header class=(status) {
            p.about {
                b { (Printable(&verdict.name)) } " · " (verdict.size()) " on " (Printable(&place))
                " · " (format!("{:.1} s", about.seconds)) " from " (about.started)
            }
            h1 { (verdict.headline()) }
            @if let Some(goodput) = &verdict.goodput { (time::goodput(goodput)) }
            @for finding in &verdict.findings { (card(finding, "Culprit", None)) }
            @for warning in &verdict.warnings { h2 { "Warning: " (warning.finding.headline) } (card(&warning.finding, "Culprit", None)) }
            @if let Some(layout) = verdict.layout { p.about { "Parallel groups: " (layout) } }
            @if let Some(checked) = verdict.checked_in_words() { p.about { "Checked, and not found: " (checked) } }
            @if let Some(sensitivity) = verdict.sensitivity { p.about { "Looked for slowdowns down to " (sensitivity) } }
        }
        (time::draw(job))
        (steps::draw(report, recording, job)?)
        (heat_map::draw(recording, &report.scope, job, ranks))
        (bars::draw(job, &detailed))
        (curves::draw(&recording.nodes[index].loaded(), &report.scope, &neighbours))
        @let devices = std::fmt::from_fn(|out| devices::write(out, &detailed)).to_string();
        @if !devices.is_empty() { section.devices { h2 { "Devices" } pre { (devices.trim_start_matches('\n')) } } }
    })
}

/// Where the ranks of a hung job are, with alike ones together and the odd ones first.
fn hung_ranks(report: &Report, recording: &Recording) -> Markup {
    let stacks = (report.status == Status::Hung)
        .then(|| Stacks::of(recording, &Filter::default(), false).ok());
    html! {
        @if let Some(stacks) = stacks.flatten() {
            section.hang {
                h2 { "Where the ranks are" }
                div.sides {
                    @for (heading, lines) in stacks.of_ranks().take(MAX_SIDES) {
                        div { b { (Printable(&heading)) } @for line in lines { code { (Printable(line)) } } }
                    }
                }
            }
        }
    }
}

fn card(finding: &Finding, label: &str, lead: Option<&str>) -> Markup {
    html! {
        dl.card.finding[lead.is_none()] {
            dt { (label) }
            dd {
                b { @if let Some(lead) = lead { (lead) ": " } (Printable(&finding.summary)) }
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
