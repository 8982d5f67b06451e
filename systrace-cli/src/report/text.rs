//! The report for a terminal.

use std::{collections::BTreeSet, fmt};

use bytesize::ByteSize;
use systrace_timeline::{Printable, ledger::COLUMNS, proto::Exit};

use super::{JobReport, RankReport, Report, amounts::File};
use crate::json_name;

const FILES: usize = 5;

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, job) in self.jobs.iter().enumerate() {
            let ranks: Vec<_> = self.ranks.iter().filter(|rank| rank.job == index).collect();
            heading(out, job, &ranks)?;
            for (unit, title) in
                [("step", "Milliseconds per step"), ("second", "No steps; milliseconds per second")]
            {
                let ranks: Vec<_> =
                    ranks.iter().copied().filter(|rank| rank.ledger_per == unit).collect();
                if !ranks.is_empty() {
                    writeln!(out, "\n{title}")?;
                    ledgers(out, &ranks)?;
                    totals(out, &ranks, unit)?;
                }
            }
            ranks.iter().try_for_each(|rank| files(out, rank).and_then(|()| exit(out, rank)))?;
            writeln!(out)?;
        }
        writeln!(out, "LOST    {} events", self.lost_events)?;
        for (index, sentence) in self.unseen.iter().enumerate() {
            writeln!(out, "{:8}{}", if index == 0 { "UNSEEN" } else { "" }, Printable(sentence))?;
        }
        Ok(())
    }
}

fn heading(out: &mut fmt::Formatter<'_>, job: &JobReport, ranks: &[&RankReport]) -> fmt::Result {
    let name = ranks.first().map_or("", |rank| &rank.name);
    let (count, plural) = (ranks.len(), if ranks.len() == 1 { "" } else { "s" });
    let so_far = if job.finished { "" } else { " so far" };
    let JobReport { host, started, seconds, .. } = job;
    writeln!(
        out,
        "{}  {count} rank{plural} on {}  {seconds:.1} s{so_far} from {started}",
        Printable(name),
        Printable(host)
    )
}

fn who(rank: &RankReport) -> String {
    rank.rank.map_or(format!("pid {}", rank.pid), |number| format!("rank {number}"))
}

fn exit(out: &mut fmt::Formatter<'_>, rank: &RankReport) -> fmt::Result {
    let how = match rank.exit {
        Some(Exit { oom_killed: true, .. }) => "was killed by the kernel for want of memory".into(),
        Some(Exit { signal: Some(signal), .. }) => format!("was ended by signal {signal}"),
        Some(Exit { status: Some(status @ 1..), .. }) => format!("exited with status {status}"),
        _ => return Ok(()),
    };
    writeln!(out, "\n{} {how}", who(rank))
}

fn files(out: &mut fmt::Formatter<'_>, rank: &RankReport) -> fmt::Result {
    if !rank.files.is_empty() {
        writeln!(out, "\nFiles of {}, in all", who(rank))?;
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
    let mut table = Table::new(ranks);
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
    let mut table = Table::new(ranks);
    let mut add = |title: &str, cell: &dyn Fn(&RankReport) -> String| table.add(title, cell);
    let milliseconds = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.1}"));

    if ranks.iter().any(|rank| rank.restarts > 0) {
        add("restart", &|rank| rank.restarts.to_string());
    }
    add("pid", &|rank| rank.pid.to_string());
    if ranks.iter().any(|rank| rank.steps > 0) {
        add("steps", &|rank| rank.steps.to_string());
        add("mean", &|rank| milliseconds(rank.step_ms_mean));
        add("median", &|rank| milliseconds(rank.step_ms_median));
        add("p99", &|rank| milliseconds(rank.step_ms_p99));
        add("max", &|rank| milliseconds(rank.step_ms_max));
    }
    add("|", &|_| "|".into());
    for column in COLUMNS
        .into_iter()
        .filter(|column| ranks.iter().any(|rank| rank.ledger_ms.contains_key(column)))
    {
        add(&json_name(column), &|rank| milliseconds(rank.ledger_ms.get(&column).copied()));
    }

    write!(out, "{table}")
}

/// A line for each rank.
struct Table<'a> {
    ranks: &'a [&'a RankReport],
    /// Each starts with its title.
    columns: Vec<Vec<String>>,
}

impl<'a> Table<'a> {
    fn new(ranks: &'a [&'a RankReport]) -> Self {
        let mut table = Self { ranks, columns: Vec::new() };
        table.add("rank", |rank| {
            let mark = if rank.rank_guessed { "?" } else { "" };
            rank.rank.map_or("-".into(), |number| format!("{number}{mark}"))
        });
        table
    }

    fn add(&mut self, title: &str, cell: impl Fn(&RankReport) -> String) {
        let cells = self.ranks.iter().map(|rank| cell(rank));
        self.columns.push([title.into()].into_iter().chain(cells).collect());
    }
}

impl fmt::Display for Table<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |cells: &Vec<String>| cells.iter().map(String::len).max().unwrap_or(0);
        let widths: Vec<_> = self.columns.iter().map(width).collect();
        for line in 0..=self.ranks.len() {
            let cell = |(cells, width): (&Vec<String>, &usize)| format!("{:>width$}", cells[line]);
            let cells: Vec<_> = self.columns.iter().zip(&widths).map(cell).collect();
            writeln!(out, "{}", cells.join("  "))?;
        }
        Ok(())
    }
}
