//! Options from three places. Flags beat the environment, which beats the file.
//!
//! clap does the layering: it reads the variables, and takes the file's values as its defaults.

use std::{collections::BTreeMap, env, fs::File, path::Path};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use clap::{
    Arg, ArgAction, Command, CommandFactory as _, FromArgMatches as _, parser::ValueSource,
};
use toml::{Spanned, Value};

use crate::{
    options::{Options, SERVICE_HEADING},
    service::Rules,
    sys_trace, text,
};

/// These say what to do, rather than how.
const ONLY_FLAGS: [&str; 4] = ["pid", "check", "discover", "config"];
const SERVICE_OUTPUT: &str = "/var/lib/systrace";

/// An option that is set in a variable or in the file.
struct Setting {
    id: clap::Id,
    source: Source,
    /// The variable, or the file and line, for error messages.
    origin: String,
}

enum Source {
    Variable(String),
    File(Vec<String>),
}

/// Exits on a bad flag, or for `--help`.
pub fn load() -> Result<Options> {
    let (command, matches) = (Options::command(), Options::command().get_matches());
    let flags = Options::from_arg_matches(&matches)?;
    let is_misplaced = |arg: &&Arg| {
        arg.get_help_heading() == Some(SERVICE_HEADING)
            && matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    if let Some(arg) = command.get_arguments().find(is_misplaced).filter(|_| !flags.discover) {
        bail!("--{} is for the service. Add --discover, or leave it out", long(arg));
    }
    let is_helper = flags.telemetry_reader.is_some() || flags.tracefs_cleaner.is_some();
    if is_helper || flags.recorder || flags.symbol_server || flags.detacher {
        return Ok(flags);
    }

    let settable: Vec<_> = command.get_arguments().filter(|arg| is_settable(arg)).collect();
    let mut settings: Vec<_> = settable.iter().filter_map(|arg| from_variable(arg)).collect();
    if let Some(path) = flags.config.or_else(|| variable("SYSTRACE_CONFIG").map(Into::into)) {
        settings.extend(from_file(&path, &settable)?);
    }
    let mut base = Options::command();
    if flags.discover {
        base = base.mut_arg("output", |arg| arg.default_value(SERVICE_OUTPUT));
    }
    parse(&base, &settings).map_err(|error| {
        // The setting at fault is the one with which this error first appears.
        let fails_alike = |&count: &usize| {
            parse(&base, &settings[..count])
                .is_err_and(|other| other.to_string() == error.to_string())
        };
        match (0..=settings.len()).find(fails_alike) {
            Some(count @ 1..) => error.context(settings[count - 1].origin.clone()),
            _ => error,
        }
    })
}

fn parse(base: &Command, settings: &[Setting]) -> Result<Options> {
    let command = settings.iter().fold(base.clone(), |command, setting| {
        command.mut_arg(&setting.id, |arg| match &setting.source {
            Source::Variable(name) => arg.env(name),
            Source::File(values) => arg.default_values(values),
        })
    });
    let matches = command.try_get_matches().map_err(|error| {
        let text = error.to_string();
        anyhow!("{}", text.lines().next().unwrap_or_default().trim_start_matches("error: "))
    })?;
    let options = Options::from_arg_matches(&matches)?;
    // `--check` lists such faults among the others.
    if !options.check {
        options.recording.validate()?;
        Rules::of(&options.service)?;
        options.service.user_windows(&options.recording.load_catalog()?)?;
    }
    Ok(options)
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn from_variable(arg: &Arg) -> Option<Setting> {
    let name = format!("SYSTRACE_{}", long(arg).to_uppercase().replace('-', "_"));
    let alias = (long(arg) == "output").then(|| sys_trace::OUTPUT_VARIABLE.to_owned());
    let name = [name].into_iter().chain(alias).find(|name| variable(name).is_some())?;
    let origin = format!("${name}");
    Some(Setting { id: arg.get_id().clone(), source: Source::Variable(name), origin })
}

fn from_file(path: &Path, settable: &[&Arg]) -> Result<Vec<Setting>> {
    let text = File::open(path)
        .and_then(text::read)
        .with_context(|| format!("cannot read {}. Check --config", path.display()))?;
    let place = |offset: usize| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}", path.display())
    };
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
        let (place, cause) = (place(error.span().map_or(0, |span| span.start)), error.message());
        anyhow!("{place}: {cause}. Write TOML, such as max-age = \"14d\" or no-watchpoints = true")
    })?;
    let mut settings: Vec<Setting> = Vec::new();
    for (key, value) in table {
        let (origin, key) = (place(key.span().start), key.into_inner());
        let name = key.trim().to_lowercase().replace('_', "-");
        let Some(arg) = settable.iter().find(|arg| long(arg) == name) else {
            bail!("{origin}: there is no setting {key:?}. They are named as in --help");
        };
        if let Some(other) = settings.iter().find(|other| other.id == *arg.get_id()) {
            bail!("{origin}: `{name}` is also set at {}. Keep one of the two", other.origin);
        }
        let word = |value: Value| match value {
            Value::String(text) => Ok(text),
            Value::Integer(number) => Ok(number.to_string()),
            Value::Float(number) => Ok(number.to_string()),
            Value::Boolean(flag) => Ok(flag.to_string()),
            _ => bail!("{origin}: `{name}` takes text in quotes, or a list of that"),
        };
        let values = if let Value::Array(values) = value { values } else { vec![value] };
        let is_repeatable = matches!(arg.get_action(), ArgAction::Append);
        ensure!(is_repeatable || values.len() <= 1, "{origin}: give only one value");
        let source = Source::File(values.into_iter().map(word).collect::<Result<_>>()?);
        settings.push(Setting { id: arg.get_id().clone(), source, origin });
    }
    Ok(settings)
}

fn long(arg: &Arg) -> &str {
    arg.get_long().unwrap_or_default()
}

fn is_settable(arg: &Arg) -> bool {
    arg.get_long().is_some_and(|long| !ONLY_FLAGS.contains(&long)) && !arg.is_hide_set()
}
