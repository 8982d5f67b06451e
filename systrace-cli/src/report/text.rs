//! The report for a terminal.

use std::fmt;

use systrace_timeline::{Printable, ledger::COLUMNS};

use super::{JobReport, RankReport, Report};
use crate::json_name;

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
                    table(out, &ranks)?;
                }
            }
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

fn table(out: &mut fmt::Formatter<'_>, ranks: &[&RankReport]) -> fmt::Result {
    let mut columns: Vec<Vec<String>> = Vec::new();
    let mut add = |title: &str, cell: &dyn Fn(&RankReport) -> String| {
        columns
            .push([title.into()].into_iter().chain(ranks.iter().map(|rank| cell(rank))).collect());
    };
    let milliseconds = |value: Option<f64>| value.map_or("-".into(), |value| format!("{value:.1}"));

    add("rank", &|rank| {
        rank.rank.map_or("-".into(), |number| {
            format!("{number}{}", if rank.rank_guessed { "?" } else { "" })
        })
    });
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

    let widths: Vec<_> =
        columns.iter().map(|cells| cells.iter().map(String::len).max().unwrap_or(0)).collect();
    for line in 0..=ranks.len() {
        let cells: Vec<_> = columns
            .iter()
            .zip(&widths)
            .map(|(cells, width)| format!("{:>width$}", cells[line]))
            .collect();
        writeln!(out, "{}", cells.join("  "))?;
    }
    Ok(())
}
