//! The command line.

use std::{collections::BTreeSet, ffi::OsString, path::PathBuf, time::Duration};

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use clap::{ArgGroup, Parser};
use systrace_timeline::{MIN_DISK_CAP, Role};

use crate::{
    catalog::{API, Catalog, Entry, Function, GC, PYTHON, Pattern, SCHED, STACKS, STAGES, SYNC},
    kernel::{KERNEL_BTF, Settings},
    stacks::symbol_server,
};

const MAX_RING_BYTES: u64 = 1 << 30;

/// Records a running training job from outside, with eBPF. Read the recording with `systrace`.
#[derive(Debug, Parser)]
#[command(override_usage = "systrace-daemon [OPTIONS] --pid <PID>
       systrace-daemon [OPTIONS] -- <COMMAND>...
       systrace-daemon [OPTIONS] --check")]
#[command(version, group = ArgGroup::new("target").required(true))]
pub struct Options {
    /// A rank, or a launcher whose descendants are followed. Repeatable
    #[arg(long, group = "target", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: Vec<u32>,

    /// Say what works on this host, and the remedy for what does not
    #[arg(long, group = "target")]
    pub check: bool,

    /// Where the recording goes
    #[arg(long, short, value_name = "DIR", default_value = "systrace-out")]
    pub output: PathBuf,

    /// Stop recording after this long, such as 30s or 5min
    #[arg(long, value_parser = duration)]
    pub duration: Option<Duration>,

    /// Collectors to turn on: api, tensors. On by default are stages, collectives, sync, memory, sched, stacks, python and gc
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    enable: Vec<String>,

    /// Collectors to turn off
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    disable: Vec<String>,

    /// ACL, HIP, HSA or CUDA functions to time, such as hipEvent*. This turns api on
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    pub api: Vec<Pattern>,

    /// The most that the default collectors may slow the job. Nothing limits them yet
    #[arg(long, value_parser = ["off"])]
    budget: Option<String>,

    /// A Python function to time, as module@function or module@Class@method. Repeatable
    #[arg(long, value_name = "ENTRY", value_delimiter = ',')]
    py_func: Vec<Entry>,

    /// A file with one such entry a line, as sysTrace's PyFuncList. Repeatable
    #[arg(long, value_name = "FILE")]
    py_func_list: Vec<PathBuf>,

    /// The Python function that runs one training step. Each call then ends a step
    #[arg(long, value_name = "ENTRY")]
    py_step: Option<Entry>,

    /// Stack samples a second, for each thread
    #[arg(long, value_name = "HZ", default_value_t = 49, value_parser = clap::value_parser!(u32).range(1..=1000))]
    sample_rate: u32,

    /// The most that this recording may take. Its oldest events are deleted first
    #[arg(long, value_name = "SIZE", default_value = "10GiB", value_parser = disk_cap)]
    pub max_disk: u64,

    /// The kernel's buffer for events, rounded up to a power of two
    #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = ring_size)]
    ring_size: u32,

    /// Attach probes one by one, as on kernels without uprobe_multi. They detach slowly
    #[arg(long)]
    classic_uprobes: bool,

    /// Set no hardware watchpoints, as on hosts that have none. Python spans are then estimates
    #[arg(long)]
    no_watchpoints: bool,

    /// A catalog file with more probes or launchers. Repeatable
    #[arg(long, value_name = "FILE")]
    pub catalog: Vec<PathBuf>,

    /// The running kernel's type information
    #[arg(long, value_name = "FILE", default_value = KERNEL_BTF)]
    pub btf: PathBuf,

    #[arg(long = symbol_server::OPTION, group = "target", hide = true)]
    pub symbol_server: bool,

    /// A job to start as the calling user, and trace. The daemon exits with its status
    #[arg(last = true, group = "target")]
    pub command: Vec<OsString>,
}

impl Options {
    pub fn kernel_settings(&self, disabled: &BTreeSet<String>) -> Settings {
        Settings {
            ring_bytes: self.ring_size,
            with_sched: !disabled.contains(SCHED),
            sample_period: (!disabled.contains(STACKS)).then(|| self.sample_period()),
            with_watchpoints: !self.no_watchpoints
                && (!disabled.contains(PYTHON) || !disabled.contains(GC)),
            with_patterns: !self.api.is_empty(),
            classic_uprobes: self.classic_uprobes,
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
        for path in &self.py_func_list {
            let listed =
                std::fs::read(path).map_err(Into::into).and_then(|bytes| Entry::list(&bytes));
            entries.extend(
                listed
                    .with_context(|| format!("cannot use the function list {}", path.display()))?,
            );
        }
        if disabled.contains(PYTHON) {
            ensure!(
                entries.is_empty(),
                "Python functions are named, but `{PYTHON}` is in --disable. Leave out one of the two"
            );
            return Ok(Vec::new());
        }
        let mut functions: Vec<Function> = Vec::new();
        for entry in entries {
            let role = (self.py_step.as_ref() == Some(&entry)).then_some(Role::Step);
            if functions.iter().all(|function| function.entry != entry) {
                functions.push(Function::asked_for(entry, role));
            }
        }
        let is_wanted = |function: &&Function| match function.role {
            Some(Role::Step) if self.py_step.is_some() => false,
            // It would stand in for probes that the user has turned off.
            Some(Role::DeviceWait) => !disabled.contains(SYNC),
            _ => !(function.fallback && disabled.contains(STAGES)),
        };
        functions.extend(catalog.functions.iter().filter(is_wanted).cloned());
        Ok(functions)
    }

    /// The collectors that are turned off.
    pub fn disabled(&self, catalog: &Catalog) -> Result<BTreeSet<String>> {
        let [enabled, disabled] = [&self.enable, &self.disable].map(|names| {
            names
                .iter()
                .map(|name| name.trim().to_owned())
                .filter(|name| !name.is_empty())
                .collect::<BTreeSet<_>>()
        });
        for name in enabled.union(&disabled) {
            ensure!(
                catalog.collectors.contains(name),
                "there is no collector `{name}`. Choose from {}",
                catalog.collectors.join(", ")
            );
            ensure!(
                !enabled.contains(name) || !disabled.contains(name),
                "`{name}` is in both --enable and --disable"
            );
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
}

fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "write a time above zero, such as 30s or 5min".into())
}

fn size(text: &str) -> Result<u64, String> {
    text.trim()
        .parse()
        .map(|ByteSize(bytes)| bytes)
        .map_err(|_| "write a size such as 512KiB or 10GiB".into())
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
