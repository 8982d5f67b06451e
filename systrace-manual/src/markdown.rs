//! The pages of `docs/reference/`.

use std::collections::BTreeSet;

use clap::{Arg, Command};

/// A page with each command and option. One that several commands share is explained only once.
pub fn reference(mut command: Command) -> String {
    command.build();
    let (name, mut explained) = (command.get_name(), BTreeSet::new());
    let mut page = section(&format!("# {name}"), &command, &mut explained);
    for subcommand in command.get_subcommands().filter(|it| it.get_name() != "help") {
        let title = format!("\n## {name} {}", subcommand.get_name());
        page += &section(&title, subcommand, &mut explained);
    }
    page
}

/// A table whose first column is code.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = format!("\n| {} |\n{}|\n", headings.join(" | "), "|---".repeat(N));
    for row in rows {
        let plain = row[1..].iter().map(|it| escaped(it));
        table += &format!("| `{}` | {} |\n", row[0], Vec::from_iter(plain).join(" | "));
    }
    table
}

fn section(title: &str, command: &Command, explained: &mut BTreeSet<[String; 2]>) -> String {
    let is_shown =
        |it: &&Arg| !it.is_hide_set() && !["help", "version"].contains(&it.get_id().as_str());
    let shown = command.get_arguments().filter(is_shown);
    let (new, shared): (Vec<_>, Vec<_>) = shown.partition(|it| explained.insert(row(it)));
    let about = command.get_about().map(ToString::to_string).unwrap_or_default();
    let mut section = format!("{title}\n\n{}.", about.trim_end_matches('.'));
    if !shared.is_empty() {
        let name = |it: &&Arg| it.get_long().map_or_else(|| usage(it), |long| format!("--{long}"));
        let names = shared.iter().map(name);
        section += &format!(" It takes `{}`, as above.", Vec::from_iter(names).join("`, `"));
    }
    section += "\n";
    for alike in new.chunk_by(|it, next| it.get_help_heading() == next.get_help_heading()) {
        let heading = alike[0].get_help_heading().unwrap_or("Argument");
        section += &table([&escaped(heading), "Meaning"], alike.iter().copied().map(row));
    }
    section
}

fn row(argument: &Arg) -> [String; 2] {
    let mut help = argument.get_help().map(ToString::to_string).unwrap_or_default();
    if argument.get_action().takes_values() {
        let values = Vec::from_iter(
            argument.get_possible_values().iter().map(|it| it.get_name().to_owned()),
        );
        if !values.is_empty() {
            help += &format!(" [one of: {}]", values.join(", "));
        }
        if let [default] = argument.get_default_values() {
            help += &format!(" [default: {}]", default.display());
        }
    }
    [usage(argument), help]
}

fn usage(argument: &Arg) -> String {
    argument.to_string().replace(['<', '>'], "")
}

fn escaped(text: &str) -> String {
    text.replace('*', "\\*").replace('$', "\\$")
}
