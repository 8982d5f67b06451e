//! What the daemon knows of frameworks, vendors and launchers. All of it is data, in TOML.

mod function;
mod launcher;
mod location;
mod probe;

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::{Context as _, Result, anyhow, ensure};
pub use function::{Entry, Function, Spawner};
pub use launcher::{Environment, Launchers};
pub use probe::{Action, Probe};
use serde::Deserialize;
use systrace_common::process::{
    COUNTERS, GC_COUNTER, PYTHON_COUNTER, SCHED_COUNTER, STACKS_COUNTER, UNCOUNTED,
};
use systrace_timeline::Role;

pub const SCHED: &str = "sched";
pub const STAGES: &str = "stages";
pub const STACKS: &str = "stacks";
pub const PYTHON: &str = "python";
pub const GC: &str = "gc";

const BUILT_IN: [&str; 6] = [
    include_str!("../../catalog/cpython.toml"),
    include_str!("../../catalog/cxx.toml"),
    include_str!("../../catalog/functions.toml"),
    include_str!("../../catalog/launchers.toml"),
    include_str!("../../catalog/pytorch.toml"),
    include_str!("../../catalog/rocm.toml"),
];

/// A name, or with a final `*`, all names that start so.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd)]
pub struct Pattern(String);

impl Pattern {
    pub fn matches(&self, name: &[u8]) -> bool {
        match self.0.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix.as_bytes()),
            None => name == self.0.as_bytes(),
        }
    }

    pub fn any(patterns: &[Self], name: &[u8]) -> bool {
        patterns.iter().any(|pattern| pattern.matches(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Probes that make sense only together, so they are attached all or none.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// A group without one only serves the others, and is attached only beside them.
    pub collector: Option<String>,
    /// What it records, in words for the user.
    pub sees: String,
    #[serde(default)]
    pub libraries: Vec<Pattern>,
    /// It is for the file that holds CPython, and only where the collector cannot be watched.
    #[serde(default)]
    pub in_python: bool,
    /// Whether it is also attached to a rank's workers, which come and go with each epoch.
    #[serde(default)]
    pub in_workers: bool,
    #[serde(rename = "probe")]
    pub probes: Vec<Probe>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    backward_threads: Vec<Pattern>,
    worker_processes: Vec<Pattern>,
    roles: BTreeMap<Pattern, Role>,
    not_a_rank: BTreeMap<String, String>,
    launcher: Vec<launcher::Launcher>,
    spawner: Vec<Spawner>,
    function: Vec<Function>,
    group: Vec<Group>,
}

#[derive(Debug, Default)]
pub struct Catalog {
    pub groups: Vec<Group>,
    pub launchers: Launchers,
    pub spawners: Vec<Spawner>,
    pub functions: Vec<Function>,
    /// Names of threads that run backward for another.
    pub backward_threads: Vec<Pattern>,
    /// Names of processes that are never ranks.
    pub worker_processes: Vec<Pattern>,
    /// In the order of their loss counters.
    pub collectors: Vec<String>,
    roles: Vec<(Pattern, Role)>,
    /// The group and position of each probe, by its number.
    numbered: Vec<(usize, usize)>,
}

impl Catalog {
    /// The user's `files`, whose entries win, and then the built-in ones.
    pub fn load(files: &[PathBuf]) -> Result<Self> {
        let mut catalog = Self::default();
        for (counter, name) in [
            (SCHED_COUNTER, SCHED),
            (STACKS_COUNTER, STACKS),
            (PYTHON_COUNTER, PYTHON),
            (GC_COUNTER, GC),
        ] {
            catalog.collectors.insert(counter.into(), name.into());
        }
        for path in files {
            let text = fs::read_to_string(path).map_err(anyhow::Error::from);
            text.and_then(|text| catalog.add(&text))
                .with_context(|| format!("cannot use the catalog file {}", path.display()))?;
        }
        BUILT_IN.into_iter().try_for_each(|text| catalog.add(text))?;
        Ok(catalog)
    }

    fn add(&mut self, text: &str) -> Result<()> {
        let mut file: File = toml::from_str(text).map_err(|error| {
            let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
            anyhow!("line {line}: {}", error.message())
        })?;
        for (index, group) in (self.groups.len()..).zip(&mut file.group) {
            ensure!(
                group.in_python || !group.libraries.is_empty(),
                "the group for {} needs `libraries`",
                group.sees
            );
            self.collectors
                .extend(group.collector.clone().filter(|name| !self.collectors.contains(name)));
            ensure!(
                self.collectors.len() <= COUNTERS,
                "there can be at most {COUNTERS} collectors"
            );
            let counter =
                self.collectors.iter().position(|name| Some(name) == group.collector.as_ref());
            for (position, probe) in group.probes.iter_mut().enumerate() {
                probe.site.probe = self.numbered.len() as u32;
                probe.site.counter =
                    counter.filter(|_| probe.begins_a_record()).map_or(UNCOUNTED, |n| n as u16);
                self.numbered.push((index, position));
            }
        }
        self.groups.extend(file.group);
        self.launchers.extend(file.launcher, file.not_a_rank);
        self.spawners.extend(file.spawner);
        self.functions.extend(file.function);
        self.backward_threads.extend(file.backward_threads);
        self.worker_processes.extend(file.worker_processes);
        self.roles.extend(file.roles);
        Ok(())
    }

    /// The probe whose site carries `number`.
    pub fn probe(&self, number: u32) -> Option<&Probe> {
        let &(group, position) = self.numbered.get(number as usize)?;
        Some(&self.groups[group].probes[position])
    }

    /// The stages that the probes of a group can give.
    pub fn roles_of(&self, group: usize) -> impl Iterator<Item = Role> {
        let probes = self.groups[group].probes.iter();
        probes.flat_map(|probe| probe.roles(self.roles.iter().map(|&(_, role)| role)))
    }

    /// The stage that a range of this name stands for.
    pub fn role_of(&self, range: &str) -> Option<Role> {
        self.roles
            .iter()
            .find(|(pattern, _)| pattern.matches(range.as_bytes()))
            .map(|&(_, role)| role)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXTRA: &str = "[[group]]\ncollector = 'sync'\nsees = 'waits'\nlibraries = ['libx.so']\n\n\
                         [[group.probe]]\naction = 'call'\nsymbols = ['x']\nname = 'x'\nrole = 'device_wait'\n";

    fn load(text: &str) -> Result<Catalog> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, text)?;
        Catalog::load(&[file.path().into()])
    }

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let saved = format!("\u{feff}\r\n{}", EXTRA.replace('\n', "  \r\n"));
        assert_eq!(format!("{:?}", load(&saved).unwrap()), format!("{:?}", load(EXTRA).unwrap()));
        assert_eq!(load(&saved).unwrap().collectors[..5], [SCHED, STACKS, PYTHON, GC, "sync"]);
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        for (right, wrong, expected) in [
            ("device_wait", "nap", "line 10: unknown variant `nap`"),
            ("name = 'x'", "nmae = 'x'", "line 9: unknown field `nmae`"),
            ("role = 'device_wait'", "", "line 6: this action needs `role`"),
            ("name = 'x'", "name = 'x'\nsize = 'arg1'", "line 6: this action takes no `size`"),
            ("name = 'x'", "name = 'x'\nsize = 'rdi'", "line 10: `rdi` is not a location"),
        ] {
            let message = format!("{:#}", load(&EXTRA.replace(right, wrong)).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
