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
        let plain = row[1..].iter().map(|it| it.replace('*', "\\*").replace('$', "\\$"));
        table += &format!("| `{}` | {} |\n", row[0], Vec::from_iter(plain).join(" | "));
    }
    table
}

fn section(title: &str, command: &Command, explained: &mut BTreeSet<[String; 2]>) -> String {
    let is_shown = |it: &&Arg| !it.is_hide_set() && !["help", "version"].contains(&it.get_id().as_str());
    let (new, shared): (Vec<_>, Vec<_>) =
        command.get_arguments().filter(is_shown).map(row).partition(|it| explained.insert(it.clone()));
    let about = command.get_about().map(ToString::to_string).unwrap_or_default();
    let mut section = format!("{title}\n\n{}.", about.trim_end_matches('.'));
    if !shared.is_empty() {
        let names = shared.iter().filter_map(|[usage, _]| usage.split(' ').next());
        section += &format!(" It takes `{}`, as above.", Vec::from_iter(names).join("`, `"));
    }
    section += "\n";
    if !new.is_empty() {
        section += &table(["Argument", "Meaning"], new);
    }
    section
}

fn row(argument: &Arg) -> [String; 2] {
    let mut help = argument.get_help().map(ToString::to_string).unwrap_or_default();
    if argument.get_action().takes_values() {
        let values = Vec::from_iter(argument.get_possible_values().iter().map(|it| it.get_name().to_owned()));
        if !values.is_empty() {
            help += &format!(" [one of: {}]", values.join(", "));
        }
        if let [default] = argument.get_default_values() {
            help += &format!(" [default: {}]", default.display());
        }
    }
    [argument.to_string().replace(['<', '>'], ""), help]
}
