//! The report for a terminal.

mod devices;
pub mod html;
mod scope;
mod time;

use std::{collections::BTreeSet, fmt};

use bytesize::ByteSize;
use systrace_analysis::report::{File, Job, NodeReport, Owner, RankReport, Report};
use systrace_recording::Printable;

use self::scope::written;
use crate::table::Table;

pub use self::scope::ScopeOptions;

const FILES: usize = 5;

pub fn write(out: &mut fmt::Formatter<'_>, report: &Report) -> fmt::Result {
    match &report.step {
        Some(step) => time::write_step(out, step)?,
        None => report
            .jobs
            .iter()
            .try_for_each(|it| write!(out, "{}", it.verdict).and_then(|()| time::write(out, it)))?,
    }
    writeln!(out, "LOST     {} events", report.lost_events)?;
    for (index, sentence) in report.unseen.iter().enumerate() {
        writeln!(out, "{:9}{}", if index == 0 { "UNSEEN" } else { "" }, Printable(sentence))?;
    }
    let detailed =
        |it: &Job| it.detailed(&report.ranks).into_iter().map(|index| &report.ranks[index]);
    let mut by_node: Vec<Vec<&Job>> = vec![Vec::new(); report.nodes.len()];
    let mut jobs = Vec::from_iter(&report.jobs);
    jobs.sort_by_key(|job| job.ranks.start);
    for job in jobs {
        let all = &report.ranks[job.ranks.clone()];
        if job.cluster.is_none() {
            by_node[all[0].node].push(job);
            continue;
        }
        let hosts = BTreeSet::from_iter(all.iter().map(|rank| &rank.host)).len();
        let place = format!("{hosts} node{}", if hosts == 1 { "" } else { "s" });
        heading(out, &report.nodes[all[0].node], &job.verdict.name, all.len(), &place)?;
        tables(out, report, &Vec::from_iter(detailed(job)), all.len())?;
    }
    let joined = BTreeSet::from_iter(report.ranks.iter().map(|rank| rank.node));
    for (index, (node, its)) in report.nodes.iter().zip(by_node).enumerate() {
        let ranks = Vec::from_iter(its.iter().flat_map(|job| detailed(job)));
        let count = its.iter().map(|job| job.ranks.len()).sum();
        if count > 0 || !joined.contains(&index) {
            heading(out, node, ranks.first().map_or("", |rank| &rank.name), count, &node.host)?;
            tables(out, report, &ranks, count)?;
        }
    }
    Ok(())
}

/// `ranks` are those that are shown, out of `count`.
fn tables(
    out: &mut fmt::Formatter<'_>,
    report: &Report,
    ranks: &[&RankReport],
    count: usize,
) -> fmt::Result {
    if ranks.len() < count {
        writeln!(out, "These are {} of them, with the culprits. --json has all", ranks.len())?;
    }
    if let Some(steps) = &report.scope.baseline {
        let before: Vec<_> = ranks.iter().filter_map(|it| it.baseline.as_deref()).collect();
        writeln!(out, "\nMilliseconds per step, in steps {}", written(steps))?;
        ledgers(out, &before)?;
    }
    let steps = report.scope.steps.as_ref().map(|it| format!(", in steps {}", written(it)));
    for (unit, title) in
        [("step", "Milliseconds per step"), ("second", "No steps; milliseconds per second")]
    {
        let is_shown = |rank: &&RankReport| rank.ledger_per == unit && !rank.ledger_ms.is_empty();
        let ranks: Vec<_> = ranks.iter().copied().filter(is_shown).collect();
        if !ranks.is_empty() {
            writeln!(out, "\n{title}{}", steps.as_deref().unwrap_or_default())?;
            ledgers(out, &ranks)?;
            changes(out, &ranks)?;
            totals(out, &ranks, unit)?;
        }
    }
    devices::write(out, ranks)?;
    ranks.iter().try_for_each(|rank| files(out, rank).and_then(|()| exit(out, rank)))
}

fn heading(
    out: &mut fmt::Formatter<'_>,
    node: &NodeReport,
    name: &str,
    count: usize,
    place: &str,
) -> fmt::Result {
    let plural = if count == 1 { "" } else { "s" };
    let so_far = if node.finished { "" } else { " so far" };
    let NodeReport { labels, started, seconds, .. } = node;
    let labels: String = labels.iter().map(|(name, value)| format!("  {name}={value}")).collect();
    let (name, place, labels) = (Printable(name), Printable(place), Printable(&labels));
    let when = format!("{seconds:.1} s{so_far} from {started}");
    writeln!(out, "\n{name}  {count} rank{plural} on {place}  {when}{labels}")
}

fn exit(out: &mut fmt::Formatter<'_>, rank: &RankReport) -> fmt::Result {
    let failure = rank.exit.filter(|exit| exit.status != Some(0));
    failure.iter().try_for_each(|exit| writeln!(out, "\n{} {exit}", rank.who()))
}

fn files(out: &mut fmt::Formatter<'_>, rank: &RankReport) -> fmt::Result {
    if !rank.files.is_empty() {
        writeln!(out, "\nFiles of {}, in all", rank.who())?;
        writeln!(out, "{:>10}{:>9}{:>12}{:>12}", "ms", "calls", "read", "written")?;
    }
    for File { path, calls, bytes_read, bytes_written, ms } in rank.files.iter().take(FILES) {
        let [read, written] = [bytes_read, bytes_written].map(|&it| ByteSize(it).to_string());
        writeln!(out, "{ms:>10.1}{calls:>9}{read:>12}{written:>12}  {}", Printable(path))?;
    }
    Ok(())
}

fn totals(out: &mut fmt::Formatter<'_>, ranks: &[&RankReport], unit: &str) -> fmt::Result {
    let names: BTreeSet<_> = ranks.iter().flat_map(|rank| rank.totals.keys()).collect();
    if names.is_empty() {
        return Ok(());
    }
    let mut table = table_of(ranks);
    for name in names {
        let (title, scale) = match name.strip_suffix("_ns") {
            Some(start) => (format!("{start}_ms"), 1e6),
            None => (name.clone(), 1.0),
        };
        let total = |rank: &RankReport| rank.totals.get(name).copied().unwrap_or(0.0) / scale;
        table.add(&Printable(&title).to_string(), |rank| format!("{:.1}", total(rank)));
    }
    write!(out, "\nTotals per {unit}, of all threads\n{table}")
}

fn ledgers(out: &mut fmt::Formatter<'_>, ranks: &[&RankReport]) -> fmt::Result {
    let mut table = table_of(ranks);
    if ranks.iter().any(|rank| rank.restarts > 0) {
        table.add("restart", |rank| rank.restarts.to_string());
    }
    if ranks.iter().any(|rank| rank.host != ranks[0].host) {
        table.add("host", |rank| Printable(&rank.host).to_string());
    }
    table.add("pid", |rank| rank.pid.to_string());
    if ranks.iter().any(|rank| rank.steps > 0) {
        table.add("steps", |rank| rank.steps.to_string());
        if ranks.iter().any(|rank| rank.paused_steps > 0) {
            table.add("paused", |rank| rank.paused_steps.to_string());
        }
        table.add_ms("mean", |rank| rank.step_ms_mean);
        table.add_ms("median", |rank| rank.step_ms_median);
        table.add_ms("p99", |rank| rank.step_ms_p99);
        table.add_ms("max", |rank| rank.step_ms_max);
    }
    table.add("|", |_| "|".into());
    for column in columns(ranks) {
        table.add_ms(column.name(), |rank| rank.ledger_ms.get(&column).copied());
    }
    write!(out, "{table}")
}

/// Writes the change from the baseline, if there is one.
fn changes(out: &mut fmt::Formatter<'_>, ranks: &[&RankReport]) -> fmt::Result {
    if ranks.iter().all(|rank| rank.baseline.is_none()) {
        return Ok(());
    }
    let change = |rank: &RankReport, figure: &dyn Fn(&RankReport) -> Option<f64>| {
        let before = rank.baseline.as_deref().filter(|it| it.ledger_per == rank.ledger_per);
        let both = figure(rank).zip(before.and_then(figure));
        both.map_or("-".into(), |(after, before)| format!("{:+.1}", after - before))
    };
    let mut table = table_of(ranks);
    table.add("mean", |rank| change(rank, &|it| it.step_ms_mean));
    table.add("|", |_| "|".into());
    for column in columns(ranks) {
        table.add(column.name(), |rank| change(rank, &|it| it.ledger_ms.get(&column).copied()));
    }
    write!(out, "\nThe change\n{table}")
}

fn columns(ranks: &[&RankReport]) -> impl Iterator<Item = Owner> {
    Owner::all().filter(|column| ranks.iter().any(|it| it.ledger_ms.contains_key(column)))
}

fn table_of<'a>(ranks: &'a [&'a RankReport]) -> Table<'a, &'a RankReport> {
    let mut table = Table::new(ranks);
    table.add("rank", |rank| rank.number());
    table
}
