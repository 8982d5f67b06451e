//! Columns of figures for a terminal.

use std::fmt;

/// A line for each of some things.
pub struct Table<'a, T> {
    rows: &'a [T],
    /// Each starts with its title.
    columns: Vec<Vec<String>>,
}

impl<'a, T> Table<'a, T> {
    pub fn new(rows: &'a [T]) -> Self {
        Self { rows, columns: Vec::new() }
    }

    pub fn add(&mut self, title: &str, cell: impl Fn(&T) -> String) {
        self.columns.push([title.into()].into_iter().chain(self.rows.iter().map(cell)).collect());
    }

    pub fn add_ms(&mut self, title: &str, cell: impl Fn(&T) -> Option<f64>) {
        self.add(title, |row| cell(row).map_or("-".into(), |value| format!("{value:.1}")));
    }
}

impl<T> fmt::Display for Table<'_, T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |cells: &Vec<String>| cells.iter().map(String::len).max().unwrap_or(0);
        let widths: Vec<_> = self.columns.iter().map(width).collect();
        for line in 0..=self.rows.len() {
            let cell = |(cells, width): (&Vec<String>, &usize)| format!("{:>width$}", cells[line]);
            let cells: Vec<_> = self.columns.iter().zip(&widths).map(cell).collect();
            writeln!(out, "{}", cells.join("  ").trim_end())?;
        }
        Ok(())
    }
}
