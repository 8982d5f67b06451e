//! The `args` that sysTrace hands to a shell, for `perf stat` and `trace-cmd`. Here they are read.

use anyhow::{Context as _, Result, ensure};
use systrace_control::Settings;
use systrace_recording::Printable;

const ARGS: &str = "args";
const DURATION: &str = "duration";
const TIMEOUT: &str = "--timeout";
const SLEEP: &str = "sleep";

/// Each option, with the setting that its value goes to.
type Options = [(&'static str, &'static str)];

const PERF_STAT: &Options = &[
    ("-e", "perf_events"),
    ("--event", "perf_events"),
    ("-p", "pid"),
    ("--pid", "pid"),
    (TIMEOUT, DURATION),
    (SLEEP, DURATION),
];
const TRACE_CMD: &Options = &[
    ("-e", "events"),
    ("-p", "function_tracer"),
    ("-l", "func"),
    ("-P", "pid"),
    ("-b", "buffer_size_kb"),
    (SLEEP, DURATION),
];

pub fn of_perf_stat(settings: &mut Settings) -> Result<()> {
    read(settings, PERF_STAT, &["stat"])
}

pub fn of_trace_cmd(settings: &mut Settings) -> Result<()> {
    read(settings, TRACE_CMD, &["record", "start"])
}

pub fn ends_a_trace(settings: &Settings) -> bool {
    settings.get(ARGS).is_some_and(|args| ["stop", "reset"].contains(&args.trim()))
}

pub fn append(settings: &mut Settings, key: &str, item: &str) {
    let list = settings.entry(key.into()).or_default();
    list.extend([if list.is_empty() { "" } else { "," }, item]);
}

fn read(settings: &mut Settings, options: &Options, verbs: &[&str]) -> Result<()> {
    let args = settings.remove(ARGS).unwrap_or_default();
    let words = args.split_whitespace().map(|word| word.trim_matches(['"', '\'']));
    let mut words = words.filter(|&word| word != "--").peekable();
    words.next_if(|word| verbs.contains(word));
    while let Some(word) = words.next() {
        let (name, attached) = split(word);
        let (_, key) = options.iter().find(|(option, _)| *option == name).with_context(|| {
            let known = Vec::from_iter(options.iter().map(|(option, _)| *option)).join(", ");
            format!(
                "`{}` in args is refused, as no program is run. It may have {known}",
                Printable(name)
            )
        })?;
        let value = attached.or_else(|| words.next());
        let value = value.with_context(|| format!("`{name}` in args needs a value"))?;
        if *key == DURATION {
            let is_time =
                if name == TIMEOUT { value.parse::<u32>().is_ok() } else { is_seconds(value) };
            ensure!(is_time, "`{}` after {name} in args is no number", Printable(value));
            let unit = if name == TIMEOUT { "ms" } else { "" };
            settings.entry(DURATION.into()).or_insert(format!("{value}{unit}"));
        } else {
            append(settings, key, value);
        }
    }
    Ok(())
}

fn is_seconds(text: &str) -> bool {
    systrace_control::parse_duration(text).is_some()
}

/// An option, and its value if that is in the same word.
fn split(word: &str) -> (&str, Option<&str>) {
    let halves = match word.as_bytes() {
        [b'-', b'-', ..] => word.split_once('='),
        [b'-', _, _, ..] => word.split_at_checked(2),
        _ => None,
    };
    halves.map_or((word, None), |(name, value)| (name, Some(value)))
}
