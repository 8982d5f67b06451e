//! `systrace top`: a running daemon's ranks against the ledger's columns, with the culprit marked.

use std::{
    fmt,
    io::{self, Write as _},
    time::Duration,
};

use anyhow::Result;
use crossterm::{
    cursor,
    event::{self, Event, KeyCode, KeyModifiers},
    execute, queue,
    style::{Print, Stylize as _},
    terminal::{
        self, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen,
        LeaveAlternateScreen,
    },
};
use systrace_control::{Overview, RankOverview, Standing};
use systrace_recording::{Printable, ledger::COLUMNS};

use crate::{control::Daemon, json_name, table::Table};

const REFRESH: Duration = Duration::from_secs(1);
const CULPRIT: &str = "CULPRIT";

/// Redraws until the user quits or the daemon ends.
pub fn watch(daemon: &Daemon) -> Result<()> {
    let mut top = daemon.overview()?;
    let _screen = Screen::enter()?;
    loop {
        draw(&top)?;
        if event::poll(REFRESH)?
            && let Event::Key(key) = event::read()?
        {
            let is_interrupt =
                key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL;
            if is_interrupt || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc) {
                return Ok(());
            }
        }
        top = daemon.overview()?;
    }
}

fn draw(top: &Overview) -> io::Result<()> {
    let (mut out, text) =
        (io::stdout().lock(), format!("{}q quits", fmt::from_fn(|out| write(out, top))));
    let height =
        terminal::size().ok().map(|(_, rows)| rows).filter(|&it| it > 0).unwrap_or(u16::MAX);
    for (row, line) in (0..height).zip(text.lines()) {
        let line = if line.contains(CULPRIT) { line.red().bold() } else { line.stylize() };
        queue!(out, cursor::MoveTo(0, row), Print(line), terminal::Clear(ClearType::UntilNewLine))?;
    }
    queue!(out, terminal::Clear(ClearType::FromCursorDown))?;
    out.flush()
}

/// Gives the terminal back as it was.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), EnterAlternateScreen, DisableLineWrap, cursor::Hide)?;
        Ok(screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, EnableLineWrap, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}

pub fn write(out: &mut fmt::Formatter<'_>, overview: &Overview) -> fmt::Result {
    if overview.jobs.is_empty() {
        writeln!(out, "the daemon has seen no rank yet")?;
    }
    for job in &overview.jobs {
        let labels: Vec<_> = job.labels.iter().map(|(name, it)| format!("{name}={it}")).collect();
        if !labels.is_empty() {
            writeln!(out, "{}", Printable(&labels.join("  ")))?;
        }
        job.verdict.iter().try_for_each(|line| writeln!(out, "{}", Printable(line)))?;
        let mut table = Table::new(&job.ranks);
        table.add("", |rank| match rank.standing {
            Standing::Culprit => CULPRIT.into(),
            Standing::Fine => String::new(),
            other => json_name(other).into(),
        });
        table.add("rank", |rank| rank.rank.map_or("-".into(), |number| number.to_string()));
        table.add("pid", |rank| rank.pid.to_string());
        table.add("step", |rank| rank.step.map_or("-".into(), |step| step.to_string()));
        table.add_ms("mean", |rank| rank.step_ms_mean);
        table.add("|", |_| "|".into());
        for name in COLUMNS.map(json_name) {
            let cell = |rank: &RankOverview| rank.ledger_ms.get(name).copied();
            if job.ranks.iter().any(|rank| cell(rank).is_some()) {
                table.add_ms(name, cell);
            }
        }
        let unit = if job.ranks.iter().any(|it| it.step.is_some()) { "step" } else { "second" };
        writeln!(out, "\nMilliseconds per {unit}, lately\n{table}")?;
    }
    Ok(())
}
