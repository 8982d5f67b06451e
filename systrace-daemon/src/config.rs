//! Options from three places. Flags beat the environment, which beats the file.
//!
//! The other two are turned into flags, so that each option is defined and checked only once.

use std::{collections::BTreeMap, ffi::OsString, fs, path::Path};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use clap::{
    Arg, ArgAction, ArgMatches, CommandFactory as _, FromArgMatches as _, error::ErrorKind,
    parser::ValueSource,
};
use toml::{Spanned, Value};

use crate::{
    options::{Options, SERVICE},
    server::sys_trace,
};

/// What says what to do, rather than how.
const ONLY_FLAGS: [&str; 4] = ["pid", "check", "discover", "config"];
/// What the service does not pass on to the recorders of its jobs.
const NOT_FORWARDED: [&str; 4] = ["duration", "socket", "compat-socket", "metrics"];

/// One option's flags, and where they are from.
struct Given {
    id: String,
    flags: Vec<OsString>,
    origin: String,
}

/// Exits on a bad flag, or for `--help`.
pub fn load() -> Result<Options> {
    let arguments: Vec<_> = std::env::args_os().collect();
    merge(&arguments, &Options::command().get_matches_from(&arguments), |it| std::env::var_os(it))
}

fn merge(
    arguments: &[OsString],
    matches: &ArgMatches,
    variable: impl Fn(&str) -> Option<OsString>,
) -> Result<Options> {
    let (command, flagged) = (Options::command(), Options::from_arg_matches(matches)?);
    let is_flagged = |id: &str| matches.value_source(id) == Some(ValueSource::CommandLine);
    let is_misplaced = |arg: &&Arg| is_of_service(arg) && is_flagged(arg.get_id().as_str());
    if let Some(arg) = command.get_arguments().find(is_misplaced).filter(|_| !flagged.discover) {
        bail!("--{} is for the service. Add --discover, or leave it out", long(arg));
    }
    if flagged.supervised.is_some() || flagged.symbol_server || flagged.ftrace_cleaner.is_some() {
        return Ok(flagged);
    }

    let mut given = Vec::new();
    for arg in command.get_arguments().filter(|arg| is_settable(arg)) {
        let name = format!("SYSTRACE_{}", long(arg).to_uppercase().replace('-', "_"));
        let alias = (long(arg) == "output").then(|| sys_trace::OUTPUT_VARIABLE.to_owned());
        let set = |name: String| Some((variable(&name).filter(|value| !value.is_empty())?, name));
        if let Some((value, name)) = [name].into_iter().chain(alias).find_map(set) {
            given.push(Given::of(arg, vec![value], format!("${name}"))?);
        }
    }
    let path = flagged
        .config
        .or_else(|| variable("SYSTRACE_CONFIG").filter(|it| !it.is_empty()).map(Into::into));
    for from_file in path.map(|path| read(&path)).transpose()?.into_iter().flatten() {
        if given.iter().all(|known| known.id != from_file.id) {
            given.push(from_file);
        }
    }
    given.retain(|given| !is_flagged(&given.id));

    let parse = |without: Option<&Given>| {
        let kept = given.iter().filter(|it| without.is_none_or(|without| it.id != without.id));
        let all = arguments[..1].iter().chain(kept.flat_map(|it| &it.flags)).chain(&arguments[1..]);
        let matches = Options::command().try_get_matches_from(all)?;
        let mut options = Options::from_arg_matches(&matches)?;
        options.forwarded = forwarded(&matches);
        // `--check` lists such faults among the others.
        (!options.check && !given.is_empty() || options.discover)
            .then(|| options.validate())
            .transpose()?;
        anyhow::Ok(options)
    };
    parse(None).map_err(|error| match given.iter().find(|it| parse(Some(it)).is_ok()) {
        Some(culprit) => error.context(culprit.origin.clone()),
        None => error,
    })
}

fn read(path: &Path) -> Result<Vec<Given>> {
    let bytes = fs::read(path)
        .with_context(|| format!("cannot read {}. Check --config", path.display()))?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_start_matches('\u{feff}');
    let place = |offset: usize| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}", path.display())
    };
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(|error| {
        anyhow!("{}: {}", place(error.span().map_or(0, |span| span.start)), error.message())
    })?;
    let command = Options::command();
    let entry = |(key, value): (Spanned<String>, Value)| {
        let (origin, name) = (place(key.span().start), key.get_ref().replace('_', "-"));
        let arg = command.get_arguments().find(|arg| is_settable(arg) && long(arg) == name);
        let arg = arg.with_context(|| {
            format!(
                "{origin}: there is no setting {:?}. They are named as in --help",
                key.get_ref()
            )
        })?;
        let word = |value: Value| match value {
            Value::String(text) => Ok(text.into()),
            Value::Integer(number) => Ok(number.to_string().into()),
            Value::Boolean(flag) => Ok(flag.to_string().into()),
            _ => bail!("{origin}: `{name}` takes text in quotes, or a list of that"),
        };
        let values = if let Value::Array(values) = value { values } else { vec![value] };
        Given::of(arg, values.into_iter().map(word).collect::<Result<_>>()?, origin.clone())
    };
    table.into_iter().map(entry).collect()
}

impl Given {
    fn of(arg: &Arg, values: Vec<OsString>, origin: String) -> Result<Self> {
        let mut flags = Vec::new();
        for value in values {
            if arg.get_action().takes_values() {
                flags.push(flag(arg, &value));
            } else if value == "true" || value == "1" {
                flags.push(format!("--{}", long(arg)).into());
            } else {
                ensure!(value == "false" || value == "0", "{origin}: write true or false");
            }
        }
        let alone = ["systrace-daemon".into(), "--check".into()].into_iter().chain(flags.clone());
        if let Err(error) = Options::command().try_get_matches_from(alone) {
            ensure!(error.kind() != ErrorKind::ArgumentConflict, "{origin}: give only one value");
            let text = error.to_string();
            bail!(
                "{origin}: {}",
                text.lines().next().unwrap_or_default().trim_start_matches("error: ")
            );
        }
        Ok(Self { id: arg.get_id().to_string(), flags, origin })
    }
}

/// The flags that say how to record.
fn forwarded(matches: &ArgMatches) -> Vec<OsString> {
    let is_wanted =
        |arg: &&Arg| is_settable(arg) && !is_of_service(arg) && !NOT_FORWARDED.contains(&long(arg));
    let flags = |arg: &Arg| match (arg.get_action(), arg.get_id().as_str()) {
        (ArgAction::SetTrue, id) => {
            Vec::from_iter(matches.get_flag(id).then(|| format!("--{}", long(arg)).into()))
        }
        (_, id) => {
            matches.get_raw(id).into_iter().flatten().map(|value| flag(arg, value)).collect()
        }
    };
    Options::command().get_arguments().filter(is_wanted).flat_map(flags).collect()
}

fn flag(arg: &Arg, value: &std::ffi::OsStr) -> OsString {
    [format!("--{}=", long(arg)).as_ref(), value].into_iter().collect()
}

fn long(arg: &Arg) -> &str {
    arg.get_long().unwrap_or_default()
}

fn is_settable(arg: &Arg) -> bool {
    arg.get_long().is_some_and(|long| !ONLY_FLAGS.contains(&long)) && !arg.is_hide_set()
}

fn is_of_service(arg: &Arg) -> bool {
    arg.get_help_heading() == Some(SERVICE)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(file: &str, variables: &[(&str, &str)], flags: &[&str]) -> Result<Options> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.toml");
        fs::write(&path, file).unwrap();
        let fixed = ["systrace-daemon", "--discover", "--config", path.to_str().unwrap()];
        let arguments: Vec<OsString> = fixed.iter().chain(flags).map(Into::into).collect();
        let variable = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
        merge(&arguments, &Options::command().get_matches_from(&arguments), variable)
    }

    #[test]
    fn flags_beat_the_environment_which_beats_the_file() {
        let file = "\u{feff}output = '/file' \r\n\r\nmax_disk = '1MiB'\r\nmax-jobs = 3\r\nno-watchpoints = true";
        let variables = [("SYSTRACE_OUTPUT", "/variable"), ("SYSTRACE_MAX_DISK", "2MiB")];
        let options = with(file, &variables, &["--output=/flag"]).unwrap();
        assert_eq!(options.output, Path::new("/flag"));
        assert_eq!((options.max_disk, options.service.max_jobs), (2 << 20, 3));
        assert!(
            ["--output=/flag", "--no-watchpoints"]
                .iter()
                .all(|&it| options.forwarded.contains(&it.into()))
        );
        assert_eq!(with("", &[], &[]).unwrap().output, Path::new("/var/lib/systrace"));
    }

    #[test]
    fn systraces_variable_names_the_output_unless_ours_does() {
        let variables = [("SYSTRACE_DUMP_PATH", "/theirs"), ("SYSTRACE_OUTPUT", "/ours")];
        let output = |count: usize| with("", &variables[..count], &[]).unwrap().output;
        assert_eq!([output(1), output(2)], ["/theirs", "/ours"].map(Path::new));
    }

    #[test]
    fn a_fault_names_its_line() {
        for (line, cause) in [
            ("budget = ", "line 3"),
            ("bugdet = '1%'", "no setting \"bugdet\""),
            ("pid = 1", "no setting"),
            ("budget = 'much'", "write a percentage"),
            ("budget = ['1%', '2%']", "only one value"),
            ("[budget]", "takes text"),
            ("no-watchpoints = 'no'", "true or false"),
            ("disable = ['gc', 'nothing']", "nothing"),
            ("user = ['no such user']", "no such user"),
        ] {
            let error =
                with(&format!("# Settings\nmax-age = '1h'\n{line}\n"), &[], &[]).unwrap_err();
            let message = format!("{error:#}");
            assert!(
                message.contains("config.toml, line 3") && message.contains(cause),
                "{message}"
            );
        }
        let error = with("", &[("SYSTRACE_BUDGET", "much")], &[]).unwrap_err();
        assert!(error.to_string().starts_with("$SYSTRACE_BUDGET: "));
    }

    #[test]
    fn the_shipped_file_is_valid_with_every_line_in_force() {
        let shipped = include_str!("../../deploy/config.toml");
        let lines = shipped
            .lines()
            .filter_map(|line| line.strip_prefix('#').filter(|it| !it.starts_with(' ')));
        let all = lines.collect::<Vec<_>>().join("\n");
        assert!(all.contains("max-age"));
        with(&all, &[], &[]).unwrap();
    }
}
