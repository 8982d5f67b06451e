//! The command line.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::File,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use clap::{ArgGroup, Parser};
use serde::{Deserialize, Serialize, Serializer};
use systrace_control::{normalize_keys, parse_duration, parse_setting};
use systrace_recording::{MIN_DISK_CAP, Role};

use crate::{
    catalog::{API, Catalog, Entry, Function, Pattern},
    collectors::{self, CollectorSettings, FTRACE, PYTHON, telemetry},
    kernel::{KERNEL_BTF, Settings, detaching, tracefs},
    stacks::symbol_server,
    sys_trace,
};

const MAX_RING_BYTES: u64 = 1 << 30;
const USER_WINDOWS: &str = "api,tensors,io-calls,gil-handover,pthread";

/// Records a running training job from outside, with eBPF. Read the recording with `systrace`.
#[derive(Debug, Parser)]
#[command(override_usage = "systrace-daemon [OPTIONS] --pid <PID>
       systrace-daemon [OPTIONS] -- <COMMAND>...
       systrace-daemon [OPTIONS] --discover
       systrace-daemon [OPTIONS] --check")]
#[command(version, group = ArgGroup::new("target").required(true))]
pub struct Options {
    /// A rank, or a launcher whose descendants are followed. Repeatable
    #[arg(long, group = "target", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: Vec<u32>,

    /// Run as a service: find training jobs as they start, and record each
    #[arg(long, group = "target")]
    pub discover: bool,

    /// Say what works on this host, and the remedy for what does not
    #[arg(long, group = "target")]
    pub check: bool,

    /// A TOML file with any of the other options. Variables such as $SYSTRACE_MAX_DISK override it, and flags override those
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Stop recording after this long, such as 30s or 5min
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub duration: Option<Duration>,

    /// Where to listen for `systrace status`, `enable` and `disable` [default: control.sock in the output folder]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,

    /// Also listen for openEuler sysTrace's client in this folder. The client expects /tmp
    #[arg(long, value_name = "DIR")]
    pub compat_socket: Option<PathBuf>,

    /// Where to serve /metrics for Prometheus and /healthz, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<String>,

    #[arg(long = telemetry::OPTION, group = "target", hide = true)]
    pub telemetry_reader: Option<telemetry::Source>,

    #[arg(long = tracefs::CLEANER_OPTION, group = "target", hide = true)]
    pub tracefs_cleaner: Option<String>,

    #[arg(long = detaching::DETACHER_OPTION, group = "target", hide = true)]
    pub detacher: bool,

    #[arg(long = symbol_server::OPTION, group = "target", hide = true)]
    pub symbol_server: bool,

    /// A job to start as the calling user, and trace. The daemon exits with its status
    #[arg(last = true, group = "target")]
    pub command: Vec<OsString>,

    /// Record one job for the service, which is on standard input
    #[arg(long, group = "target", hide = true)]
    pub recorder: bool,

    #[command(flatten)]
    pub recording: RecordingOptions,

    #[command(flatten)]
    pub service: ServiceOptions,
}

// How a job is recorded. The service sends these to each of its recorders.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, clap::Args)]
pub struct RecordingOptions {
    /// Where the recording goes. With --discover, the default is /var/lib/systrace
    #[arg(long, short, value_name = "DIR", default_value = "systrace-out")]
    pub output: PathBuf,

    #[arg(help = format!("Windows to open: {}. A default collector that is named here records everything, whatever the budget", collectors::names(true)))]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    enable: Vec<String>,

    #[arg(help = format!("Collectors to turn off: {}", collectors::names(false)))]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    disable: Vec<String>,

    /// ACL, HIP, HSA or CUDA functions to time, such as hipEvent*. This turns api on
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    #[serde(serialize_with = "as_strings")]
    pub api: Vec<Pattern>,

    /// A setting for the collectors in --enable that take it, such as duration=10. Repeatable
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_setting)]
    settings: Vec<(String, String)>,

    /// The share of a CPU that the default collectors may cost a process, or off
    #[arg(long, value_name = "PERCENT", default_value = "1%", value_parser = budget)]
    pub budget: Budget,

    /// What to call this host in the recording [default: its own name]
    #[arg(long, value_name = "NAME")]
    pub host: Option<String>,

    /// Something to note in the recording, such as team=vision. Repeatable
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    pub label: Vec<(String, String)>,

    /// A Python function to time, as module@function or module@Class@method. Repeatable
    #[arg(long, value_name = "ENTRY", value_delimiter = ',')]
    py_func: Vec<Entry>,

    /// A file with one such entry a line, as sysTrace's PyFuncList. Repeatable [default: /etc/systrace/config/PyFuncList, if it is there]
    #[arg(long, value_name = "FILE")]
    py_func_list: Vec<PathBuf>,

    /// The Python function that runs one training step. Each call then ends a step
    #[arg(long, value_name = "ENTRY")]
    py_step: Option<Entry>,

    /// Also record the messages of Python's exceptions, which can hold the job's data
    #[arg(long, value_parser = boolean)]
    exception_messages: bool,

    /// Stack samples a second for each thread, up to 1000
    #[arg(long, value_name = "HZ", default_value_t = 49, value_parser = clap::value_parser!(u32).range(1..=1000))]
    sample_rate: u32,

    /// The most that this recording may take, or with --discover all together. The oldest events are deleted first
    #[arg(long, value_name = "SIZE", default_value = "10GiB", value_parser = disk_cap)]
    pub max_disk: u64,

    /// The kernel's buffer for events, rounded up to a power of two. Raise it if events are lost
    #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = ring_size)]
    ring_size: u32,

    /// Attach probes as on kernels without uprobe_multi, where they detach more slowly
    #[arg(long, value_parser = boolean)]
    classic_uprobes: bool,

    /// Set no hardware watchpoints, as on hosts that have none. Python spans are then estimates
    #[arg(long, value_parser = boolean)]
    no_watchpoints: bool,

    /// A catalog file with more probes or launchers. Repeatable
    #[arg(long, value_name = "FILE")]
    pub catalog: Vec<PathBuf>,

    /// The running kernel's type information
    #[arg(long, value_name = "FILE", default_value = KERNEL_BTF)]
    pub btf: PathBuf,

    /// Where the host's drivers and /sys are, for telemetry from inside a container
    #[arg(long, value_name = "DIR", default_value = "/")]
    pub driver_root: PathBuf,
}

pub const SERVICE_HEADING: &str = "With --discover";

#[derive(Debug, clap::Args)]
#[command(next_help_heading = SERVICE_HEADING)]
pub struct ServiceOptions {
    /// Trace only processes in or below this cgroup: its folder, or its path with * for any text. Repeatable
    #[arg(long, value_name = "PATH")]
    pub cgroup: Vec<String>,

    /// Trace only this user's processes, by name or number. Repeatable
    #[arg(long)]
    pub user: Vec<String>,

    /// Trace only processes whose command line has this in it, with * for any text. Repeatable
    #[arg(long = "command", value_name = "TEXT")]
    pub command_pattern: Vec<String>,

    /// Trace no process in or below this cgroup. Repeatable
    #[arg(long, value_name = "PATH")]
    pub exclude_cgroup: Vec<String>,

    /// Trace no process of this user's. Repeatable
    #[arg(long, value_name = "USER")]
    pub exclude_user: Vec<String>,

    /// Trace no process whose command line has this in it. Repeatable
    #[arg(long, value_name = "TEXT")]
    pub exclude_command: Vec<String>,

    /// How many jobs to record at once
    #[arg(long, value_name = "N", default_value_t = 8)]
    pub max_jobs: usize,

    /// How long to keep what is recorded, such as 12h or 30d
    #[arg(long, value_name = "TIME", default_value = "14d", value_parser = max_age)]
    pub max_age: Duration,

    /// Let only root and the group systrace see jobs. Recordings then name other users' processes too
    #[arg(long, value_parser = boolean)]
    pub no_user_access: bool,

    /// The windows that users may open on their own jobs, or none
    #[arg(long, value_name = "A,B", value_delimiter = ',', default_value = USER_WINDOWS)]
    user_windows: Vec<String>,

    /// The longest that a user may open a window for
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    pub max_user_window: Duration,

    /// Name scripts to anyone who reads the metrics, not only to root and their owners on loopback
    #[arg(long, value_parser = boolean)]
    pub scripts_in_metrics: bool,
}

impl ServiceOptions {
    pub fn user_windows(&self, catalog: &Catalog) -> Result<BTreeSet<String>> {
        let is_named = |name: &&String| !name.trim().eq_ignore_ascii_case("none");
        let named = Vec::from_iter(self.user_windows.iter().filter(is_named).cloned());
        let windows = names(&named, catalog)?;
        match windows.iter().find(|it| !catalog.is_window(it) || *it == FTRACE) {
            Some(name) => {
                bail!("`{name}` is no window that a user can have. Take it out of --user-windows")
            }
            None => Ok(windows),
        }
    }
}

impl RecordingOptions {
    /// Whether they turn on what records other users' processes.
    pub fn has_ftrace(&self) -> bool {
        self.enable.iter().any(|name| name.trim().eq_ignore_ascii_case(FTRACE))
    }

    /// Fails as starting to record with these options would.
    pub fn validate(&self) -> Result<()> {
        let catalog = self.load_catalog()?;
        self.asked_for(&catalog, &self.functions(&catalog, &self.disabled(&catalog)?)?).map(drop)
    }

    pub fn load_catalog(&self) -> Result<Catalog> {
        let mut catalog = collectors::load_catalog(&self.catalog)?;
        catalog.select(&self.api)?;
        Ok(catalog)
    }

    pub fn kernel_settings(&self) -> Settings {
        Settings {
            ring_bytes: self.ring_size,
            sample_period: self.sample_period(),
            with_watchpoints: !self.no_watchpoints,
            with_patterns: !self.api.is_empty(),
            classic_uprobes: self.classic_uprobes,
            with_messages: self.exception_messages,
            slot: None,
        }
    }

    pub fn sample_period(&self) -> Duration {
        Duration::from_secs(1) / self.sample_rate
    }

    /// The Python functions to time: the user's, and then the catalog's.
    pub fn functions(
        &self,
        catalog: &Catalog,
        disabled: &BTreeSet<String>,
    ) -> Result<Vec<Function>> {
        let mut entries: Vec<_> = self.py_step.iter().chain(&self.py_func).cloned().collect();
        let stock = PathBuf::from(sys_trace::FUNCTION_LIST);
        let is_stock_due =
            self.py_func_list.is_empty() && !disabled.contains(PYTHON) && stock.exists();
        for path in self.py_func_list.iter().chain(is_stock_due.then_some(&stock)) {
            let listed = File::open(path).map_err(Into::into).and_then(Entry::list);
            entries.extend(
                listed
                    .with_context(|| format!("cannot use the function list {}", path.display()))?,
            );
        }
        ensure!(
            entries.is_empty() || !disabled.contains(PYTHON),
            "Python functions are named, but `{PYTHON}` is in --disable. Leave out one of the two"
        );
        let mut functions: Vec<Function> = Vec::new();
        for entry in entries {
            let role = (self.py_step.as_ref() == Some(&entry)).then_some(Role::Step);
            if functions.iter().all(|function| function.entry != entry) {
                functions.push(Function::asked_for(entry, role));
            }
        }
        let is_wanted =
            |function: &&Function| function.role != Some(Role::Step) || self.py_step.is_none();
        functions.extend(catalog.functions.iter().filter(is_wanted).cloned());
        Ok(functions)
    }

    /// The collectors that are turned off.
    pub fn disabled(&self, catalog: &Catalog) -> Result<BTreeSet<String>> {
        let (enabled, disabled) = (names(&self.enable, catalog)?, names(&self.disable, catalog)?);
        if let Some(name) = enabled.intersection(&disabled).next() {
            bail!("`{name}` is in both --enable and --disable");
        }
        ensure!(
            self.api.is_empty() || !disabled.contains(API),
            "--api names functions, but `{API}` is in --disable. Leave out one of the two"
        );
        let is_asked_for =
            |name: &String| enabled.contains(name) || name == API && !self.api.is_empty();
        let closed =
            catalog.collectors.iter().filter(|name| catalog.is_window(name) && !is_asked_for(name));
        Ok(closed.cloned().chain(disabled).collect())
    }

    /// The collectors that the user has turned off by name, and that no rule may turn on.
    pub fn forbidden(&self, catalog: &Catalog) -> Result<BTreeSet<String>> {
        names(&self.disable, catalog)
    }

    /// The collectors that the user has named in some way, with their settings.
    pub fn asked_for(
        &self,
        catalog: &Catalog,
        functions: &[Function],
    ) -> Result<BTreeMap<String, CollectorSettings>> {
        let mut names = names(&self.enable, catalog)?;
        let given = normalize_keys(self.settings.clone());
        names.extend((!self.api.is_empty()).then(|| API.into()));
        let takes = |name: &str, key: &str| collectors::setting_keys(name, catalog).contains(&key);
        for key in given.keys() {
            ensure!(
                names.iter().any(|name| takes(name, key)),
                "no collector in --enable takes the setting `{key}`. Enable one that does, or leave it out"
            );
        }
        let settings = |name: String| {
            let its = given.clone().into_iter().filter(|(key, _)| takes(&name, key)).collect();
            CollectorSettings::parse(&name, &its, catalog).map(|settings| (name, settings))
        };
        let mut all: BTreeMap<_, _> = names.into_iter().map(settings).collect::<Result<_>>()?;
        if functions.iter().any(|function| function.is_asked_for) {
            all.entry(PYTHON.into()).or_default();
        }
        Ok(all)
    }
}

fn as_strings<S: Serializer>(patterns: &[Pattern], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(patterns.iter().map(Pattern::to_string))
}

/// The collectors in `list`, as the catalog spells them.
fn names(list: &[String], catalog: &Catalog) -> Result<BTreeSet<String>> {
    let find = |name: &str| Ok(catalog.collectors[catalog.find_collector(name)?].clone());
    list.iter().map(|name| name.trim()).filter(|name| !name.is_empty()).map(find).collect()
}

/// A share of one CPU.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Budget(pub Option<f64>);

fn budget(text: &str) -> Result<Budget, &'static str> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(Budget(None));
    }
    let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
    let percent = percent.filter(|percent: &f64| *percent > 0.0 && *percent <= 100.0);
    percent
        .map(|percent| Budget(Some(percent / 100.0)))
        .ok_or("write a percentage such as 1%, or off")
}

fn boolean(text: &str) -> Result<bool, &'static str> {
    match &*text.trim().to_lowercase() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("write true or false"),
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    parse_duration(text)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "write a time above zero, such as 30s or 5min".into())
}

/// A wrong guess at the unit would delete recordings, so none is made.
fn max_age(text: &str) -> Result<Duration, String> {
    if let Ok(number) = text.trim().parse::<f64>() {
        return Err(format!("it has no unit. Write {number}d for days, or {number}h for hours"));
    }
    if text.split(|letter: char| !letter.is_alphabetic()).any(|it| it.eq_ignore_ascii_case("m")) {
        return Err("m could be minutes or months. Write min or months".into());
    }
    duration(text).map_err(|_| "write a time above zero, such as 12h or 30d".into())
}

/// A bare number is refused: taken as bytes, it would cost recordings or events.
fn size(text: &str) -> Result<u64, String> {
    if let Ok(number) = text.trim().parse::<f64>() {
        return Err(format!("it has no unit. Write {number}GiB, {number}MiB or {number}B"));
    }
    let size = text.trim().parse().map_err(|_| "write a size such as 512KiB or 10GiB");
    Ok(size.map(|ByteSize(bytes)| bytes)?)
}

fn disk_cap(text: &str) -> Result<u64, String> {
    Some(size(text)?)
        .filter(|&bytes| bytes >= MIN_DISK_CAP)
        .ok_or_else(|| format!("the least is {}", ByteSize(MIN_DISK_CAP)))
}

fn ring_size(text: &str) -> Result<u32, String> {
    match size(text)? {
        bytes @ ..=MAX_RING_BYTES => Ok(bytes.max(procfs::page_size()).next_power_of_two() as u32),
        _ => Err(format!("the most is {}", ByteSize(MAX_RING_BYTES))),
    }
}
