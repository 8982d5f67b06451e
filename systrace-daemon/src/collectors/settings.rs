//! The `key=value` settings of a collector. None reaches a shell, or a file unchecked.

use std::{collections::BTreeSet, str::FromStr, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use systrace_control::{Settings, parse_duration};
use systrace_recording::Printable;

use super::{
    Collector, FTRACE,
    counters::Counter,
    ftrace::{self, Scope, Tracer},
};
use crate::{catalog::Catalog, kernel::host};

const DURATION: &str = "duration";
const PERF_EVENTS: &str = "perf_events";
const PID: &str = "pid";
const MIN_DURATION_NS: &str = "min_dur_ns";
pub const COUNTERS_KEYS: [&str; 2] = [PID, PERF_EVENTS];
pub const FTRACE_KEYS: [&str; 6] =
    ["events", "func", "function_tracer", "cpu_list", PID, "buffer_size_kb"];
const MAX_DURATION: Duration = Duration::from_secs(366 * 86_400);
const MAX_BUFFER_KB: u32 = 256 << 10;

#[derive(Clone, Debug, Default)]
pub struct CollectorSettings {
    /// Zero for no limit.
    pub duration: Option<Duration>,
    /// Only these processes.
    pub pids: Option<BTreeSet<u32>>,
    /// Shorter calls are not recorded.
    pub shortest_ns: u64,
    pub ftrace: ftrace::Settings,
    /// The events to count besides the default ones.
    pub counters: BTreeSet<Counter>,
    /// The settings as the user gave them.
    pub text: String,
}

/// The settings that `collector` takes.
pub fn setting_keys(collector: &str, catalog: &Catalog) -> Vec<&'static str> {
    let own: &[_] = match Collector::named(collector).settings {
        [] if catalog.shortest_ns(collector).is_some() => &[PID, MIN_DURATION_NS],
        [] if catalog.is_probed(collector) && catalog.is_window(collector) => &[PID],
        own => own,
    };
    [&[DURATION], own].concat()
}

impl Catalog {
    /// The number of the collector that a user means by `name`, whatever its letter case.
    pub fn find_collector(&self, name: &str) -> Result<usize> {
        let name = name.trim();
        let alike = self.collectors.iter().position(|known| known.eq_ignore_ascii_case(name));
        self.number_of(name).or_else(|error| alike.ok_or(error))
    }
}

impl CollectorSettings {
    pub fn parse(collector: &str, given: &Settings, catalog: &Catalog) -> Result<Self> {
        let known = setting_keys(collector, catalog);
        let shortest_ns = catalog.shortest_ns(collector).unwrap_or(0);
        let mut settings = Self { shortest_ns, ..Self::default() };
        for (key, value) in given {
            let (shown, choice) = (Printable(key), known.join(", "));
            ensure!(
                known.contains(&&**key),
                "`{collector}` has no setting `{shown}`. It takes {choice}"
            );
            settings
                .set(collector, key, value.trim())
                .with_context(|| format!("`{key}={}` will not do", Printable(value)))?;
        }
        settings.text =
            Vec::from_iter(given.iter().map(|(key, value)| format!("{key}={value}"))).join(" ");
        let ftrace::Settings { events, functions, tracer, .. } = &mut settings.ftrace;
        if !functions.is_empty() {
            tracer.get_or_insert(Tracer::Function);
        }
        ensure!(
            collector != FTRACE || tracer.is_some() || !events.is_empty(),
            "say what to trace, as in events=sched:sched_switch,block:* or func=vfs_read"
        );
        Ok(settings)
    }

    fn set(&mut self, collector: &str, key: &str, value: &str) -> Result<()> {
        let ftrace = &mut self.ftrace;
        match key {
            DURATION => {
                let duration = parse_duration(value).filter(|&duration| duration <= MAX_DURATION);
                self.duration = Some(duration.context("write seconds, or 0 for no limit")?);
            }
            MIN_DURATION_NS => self.shortest_ns = number(value)?,
            PID if collector == FTRACE && value.eq_ignore_ascii_case("all") => {
                ftrace.scope = Scope::Host
            }
            PID => {
                let pids: BTreeSet<u32> = value.split(',').map(number).collect::<Result<_>>()?;
                (ftrace.scope, self.pids) = (Scope::Processes(pids.clone()), Some(pids));
            }
            PERF_EVENTS => {
                self.counters = value.split(',').map(Counter::named).collect::<Result<_>>()?
            }
            "events" => ftrace.events = names(value, "_-*:")?,
            // A colon would make it a command, and some of those dump or stop the host's traces.
            "func" => ftrace.functions = names(value, "_.*")?,
            "function_tracer" => {
                ftrace.tracer = Some(match &*value.to_lowercase() {
                    "function" => Tracer::Function,
                    "function_graph" => Tracer::Graph,
                    _ => bail!("write function or function_graph"),
                })
            }
            "cpu_list" => {
                let range = |text: &str| {
                    let (first, last) = text.split_once('-').unwrap_or((text, text));
                    let range = number::<u16>(first)?..=number(last)?;
                    ensure!(
                        usize::from(*range.end()) < host::cpus()?,
                        "there is no CPU {}",
                        range.end()
                    );
                    ensure!(!range.is_empty(), "write CPUs like 0-3,8");
                    Ok(range)
                };
                let ranges = value.split(',').map(range).collect::<Result<Vec<_>>>()?;
                ftrace.cpus = ranges.into_iter().flatten().collect();
            }
            _ => {
                let kilobytes = number(value)?;
                ensure!((4..=MAX_BUFFER_KB).contains(&kilobytes), "write 4 to {MAX_BUFFER_KB}");
                ftrace.buffer_kb = Some(kilobytes);
            }
        }
        Ok(())
    }
}

fn number<T: FromStr>(text: &str) -> Result<T> {
    text.trim().parse().ok().context("write a whole number")
}

fn names(text: &str, signs: &str) -> Result<Vec<String>> {
    let name = |text: &str| {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || signs.contains(letter);
        let is_sound = !text.is_empty() && text.chars().all(is_allowed);
        ensure!(is_sound, "write names with commas between them, and * for any text");
        Ok(text.into())
    };
    text.split(',').map(str::trim).map(name).collect()
}
