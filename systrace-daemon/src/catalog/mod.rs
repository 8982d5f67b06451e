//! What the daemon knows of frameworks, vendors and launchers. All of it is data, in TOML.

mod field;
mod frames;
mod function;
mod launcher;
mod location;
mod probe;
mod spec;
mod symbols;
pub mod tensor;

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::{Context as _, Result, anyhow, ensure};
pub use field::Field;
pub use frames::FramePatterns;
pub use frames::MatchCache;
pub use function::{Entry, Function, Spawner};
pub use launcher::{Environment, Launchers};
pub use probe::{
    Action, Alloc, Collective, Connect, Free, KernelName, Place, Probe, Runtime, Source,
};
use serde::Deserialize;
use systrace_common::{
    probe::{Report, Site},
    process::{COUNTERS, UNCOUNTED},
};
pub use systrace_recording::Pattern;
use systrace_recording::device::ACTIVITY;
use systrace_recording::{FramePattern, Inside, Printable, Role};
use toml::Spanned;

pub use self::symbols::Symbol;
use self::{field::Tables, spec::ProbeSpec, symbols::Symbols};

/// The collector that `--api` adds probes to.
pub const API: &str = "api";

const BUILT_IN: &[&str] = &[
    include_str!("../../catalog/cpython.toml"),
    include_str!("../../catalog/cxx.toml"),
    include_str!("../../catalog/functions.toml"),
    include_str!("../../catalog/launchers.toml"),
    include_str!("../../catalog/pytorch.toml"),
    include_str!("../../catalog/ascend.toml"),
    include_str!("../../catalog/cuda.toml"),
    include_str!("../../catalog/nccl.toml"),
    include_str!("../../catalog/rocm.toml"),
    include_str!("../../catalog/waits.toml"),
    include_str!("../../catalog/bridge.toml"),
];

/// Probes that make sense only together, so they are attached all or none.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    /// A group without a collector only serves the others, and is attached only beside them.
    pub collector: Option<String>,
    /// What it records, in words for the user.
    pub sees: String,
    #[serde(default)]
    pub libraries: Vec<Pattern>,
    /// It is for the file that holds CPython. For `gc`, only if no watchpoint can be set.
    #[serde(default)]
    pub in_python: bool,
    /// Whether it is also attached to a rank's workers, which come and go with each epoch.
    #[serde(default)]
    pub in_workers: bool,
    /// It records ranges, which the guard takes off a job that opens very many.
    #[serde(default)]
    pub ranges: bool,
    /// Its functions are a vendor's plain C ones.
    pub runtime: Option<Runtime>,
    #[serde(rename = "probe")]
    specs: Vec<Spanned<ProbeSpec>>,
    #[serde(skip)]
    pub probes: Vec<Probe>,
}

/// A collector's entry in `[collectors]`.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    pub sees: String,
    /// It is off unless the user asks for it.
    #[serde(default)]
    pub window: bool,
    /// What it costs the job, in words for the user who turns it on.
    pub costs: Option<String>,
    /// Shorter calls are not recorded, unless the user says otherwise.
    pub shortest_ns: Option<u64>,
}

/// The functions of a vendor's that the user can choose from.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Selectable {
    libraries: Vec<Pattern>,
    symbols: Vec<Pattern>,
    #[serde(default)]
    except: Vec<Pattern>,
    runtime: Runtime,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    backward_threads: Vec<Pattern>,
    backward_thread_frames: Vec<FramePattern>,
    worker_processes: Vec<Pattern>,
    parked: Vec<FramePattern>,
    model_calls: Vec<FramePattern>,
    not_inference: Vec<FramePattern>,
    inside: BTreeMap<Inside, Vec<FramePattern>>,
    roles: BTreeMap<Pattern, Role>,
    not_a_rank: BTreeMap<String, String>,
    debug_variables: Vec<String>,
    pool_variables: Vec<String>,
    launcher: Vec<launcher::Launcher>,
    spawner: Vec<Spawner>,
    function: Vec<Function>,
    collectors: BTreeMap<String, Description>,
    names: Tables,
    selectable: Vec<Selectable>,
    group: Vec<Group>,
}

#[derive(Debug, Default)]
pub struct Catalog {
    /// Where two want the same function, the first gets it.
    pub groups: Vec<Group>,
    pub launchers: Launchers,
    pub spawners: Vec<Spawner>,
    pub functions: Vec<Function>,
    /// Names of threads that run backward for another.
    pub backward_threads: Vec<Pattern>,
    /// Names of processes that are never ranks.
    pub worker_processes: Vec<Pattern>,
    pub frame_patterns: FramePatterns,
    /// In the order of their loss counters.
    pub collectors: Vec<String>,
    /// Some collectors have no description.
    pub descriptions: BTreeMap<String, Description>,
    pub symbols: Symbols,
    selectable: Vec<Selectable>,
    roles: Vec<(Pattern, Role)>,
    /// Each probe with the index of its group, by the number that its sites carry.
    numbered: Vec<(usize, Probe)>,
}

impl Catalog {
    /// The user's `files`, whose entries win, and then the built-in ones. `collectors` are
    /// numbered in their order, and those that only the files name come after them.
    pub fn load(collectors: Vec<(String, Description)>, files: &[PathBuf]) -> Result<Self> {
        let names = collectors.iter().map(|(name, _)| name.clone()).collect();
        let mut catalog = Self { collectors: names, ..Self::default() };
        for path in files {
            fs::File::open(path)
                .and_then(crate::text::read)
                .map_err(anyhow::Error::from)
                .and_then(|text| catalog.add(&text))
                .with_context(|| format!("cannot use the catalog file {}", path.display()))?;
        }
        BUILT_IN.iter().try_for_each(|text| catalog.add(text))?;
        catalog.describe(collectors);
        Ok(catalog)
    }

    /// Adds a span for each vendor's function that one of the user's `patterns` matches.
    pub fn select(&mut self, patterns: &[Pattern]) -> Result<()> {
        self.symbols.selected = patterns.into();
        for Selectable { libraries, symbols, except, runtime } in
            std::mem::take(&mut self.selectable)
        {
            for pattern in patterns {
                let (among, except) = (symbols.clone(), except.clone());
                let place = Place::Selected { pattern: pattern.clone(), among, except };
                self.add_group(Group {
                    ranges: false,
                    collector: Some(API.into()),
                    sees: pattern.to_string(),
                    libraries: libraries.clone(),
                    in_python: false,
                    in_workers: false,
                    runtime: Some(runtime.clone()),
                    specs: Vec::new(),
                    probes: vec![Probe::new(place, Action::Call { role: Role::Api })],
                })?;
            }
        }
        Ok(())
    }

    fn add_group(&mut self, mut group: Group) -> Result<()> {
        let Group { sees, libraries, collector, .. } = &group;
        ensure!(group.in_python || !libraries.is_empty(), "the group for {sees} needs `libraries`");
        self.collectors.extend(collector.clone().filter(|name| !self.collectors.contains(name)));
        ensure!(self.collectors.len() <= COUNTERS, "there can be at most {COUNTERS} collectors");
        let counter = self.collectors.iter().position(|name| Some(name) == collector.as_ref());
        let index = self.groups.len();
        for probe in &mut group.probes {
            probe.runtime = group.runtime.clone().map(|runtime| (index, runtime));
            probe.site.probe = self.numbered.len() as u32;
            probe.site.counter =
                counter.filter(|_| probe.begins_a_record()).map_or(UNCOUNTED, |n| n as u16);
            self.numbered.push((index, probe.clone()));
            if probe.runtime.is_some() && probe.is_useful_without_returns() {
                let mut site = Site { probe: self.numbered.len() as u32, ..probe.site };
                // Without a return, the kernel would take later calls to be inside this layer.
                if site.report == Report::LAYER {
                    site.report = Report::CALL_AND_STACK;
                }
                probe.entry_only_site = Some(site);
                self.numbered.push((index, Probe { is_entry_only: true, ..probe.clone() }));
            }
        }
        self.groups.push(group);
        Ok(())
    }

    fn add(&mut self, text: &str) -> Result<()> {
        let error_at = |at: usize, message: &str| {
            anyhow!("line {}: {message}", text[..at].matches('\n').count() + 1)
        };
        let file: File = toml::from_str(text).map_err(|error| {
            error_at(error.span().map_or(0, |span| span.start), error.message())
        })?;
        let compile = |probe: Spanned<ProbeSpec>| {
            let at = probe.span().start;
            probe
                .into_inner()
                .compile(&file.names)
                .map_err(|error| error_at(at, &error))
                .transpose()
        };
        for mut group in file.group {
            group.probes = group.specs.drain(..).filter_map(compile).collect::<Result<_>>()?;
            self.add_group(group)?;
        }
        self.describe(file.collectors);
        self.selectable.extend(file.selectable);
        self.launchers.extend(file.launcher, file.not_a_rank);
        self.launchers.list(file.debug_variables, file.pool_variables);
        self.spawners.extend(file.spawner);
        self.functions.extend(file.function);
        self.backward_threads.extend(file.backward_threads);
        self.worker_processes.extend(file.worker_processes);
        self.frame_patterns.backward_thread_frames.extend(file.backward_thread_frames);
        self.frame_patterns.parked.extend(file.parked);
        self.frame_patterns.model_calls.extend(file.model_calls);
        self.frame_patterns.not_inference.extend(file.not_inference);
        for (inside, frames) in file.inside {
            self.frame_patterns.inside.extend(frames.into_iter().map(|frame| (inside, frame)));
        }
        self.roles.extend(file.roles);
        Ok(())
    }

    fn describe(&mut self, collectors: impl IntoIterator<Item = (String, Description)>) {
        for (name, description) in collectors {
            self.descriptions.entry(name).or_insert(description);
        }
    }

    /// Whether a default collector probes a library with one of these file names.
    pub fn has_framework<'a>(&self, files: impl Iterator<Item = &'a str> + Clone) -> bool {
        // A bridge that is preloaded is in every shell too.
        let is_default = |group: &&Group| {
            group.collector.as_ref().is_some_and(|it| !self.is_window(it) && it != ACTIVITY)
        };
        self.groups
            .iter()
            .filter(is_default)
            .any(|group| files.clone().any(|file| Pattern::any(&group.libraries, file.as_bytes())))
    }

    pub fn is_window(&self, collector: &str) -> bool {
        self.descriptions.get(collector).is_some_and(|description| description.window)
    }

    pub fn shortest_ns(&self, collector: &str) -> Option<u64> {
        self.descriptions.get(collector)?.shortest_ns
    }

    /// What a collector records, in words.
    pub fn sees<'a>(&'a self, collector: &'a str) -> &'a str {
        let described = self.descriptions.get(collector).map(|description| &description.sees);
        let of_a_group = || Some(&self.first_group(collector)?.sees);
        described.or_else(of_a_group).map_or(collector, String::as_str)
    }

    /// Whether a collector uses probes in libraries.
    pub fn is_probed(&self, collector: &str) -> bool {
        self.first_group(collector).is_some()
    }

    fn first_group(&self, collector: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.collector.as_deref() == Some(collector))
    }

    pub fn number_of(&self, collector: &str) -> Result<usize> {
        self.collectors.iter().position(|name| name == collector).with_context(|| {
            let (name, all) = (Printable(collector), self.collectors.join(", "));
            format!("there is no collector `{name}`. Choose from {all}")
        })
    }

    /// The number of a group's collector.
    pub fn owner(&self, group: usize) -> Option<usize> {
        let collector = self.groups[group].collector.as_ref()?;
        self.collectors.iter().position(|name| name == collector)
    }

    pub fn owner_of_probe(&self, number: u32) -> Option<usize> {
        self.owner(self.numbered.get(number as usize)?.0)
    }

    /// The probe whose site carries `number`.
    pub fn probe(&self, number: u32) -> Option<&Probe> {
        Some(&self.numbered.get(number as usize)?.1)
    }

    /// The stages that the probes of a group can give.
    pub fn roles_of(&self, group: usize) -> impl Iterator<Item = Role> {
        let probes = self.groups[group].probes.iter();
        probes.flat_map(|probe| probe.roles(self.roles.iter().map(|&(_, role)| role)))
    }

    /// The stage that a range of this name stands for.
    pub fn role_of(&self, range: &str) -> Option<Role> {
        self.roles.iter().find_map(|(name, role)| name.matches(range.as_bytes()).then_some(*role))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXTRA: &str = "[[group]]\ncollector = 'sync'\nsees = 'waits'\nlibraries = ['libx.so']\n\n\
                         [[group.probe]]\naction = 'call'\nsymbols = ['x']\nname = 'x'\nrole = 'device_wait'\n";

    fn load(text: impl AsRef<[u8]>) -> Result<Catalog> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, text)?;
        Catalog::load(Vec::new(), &[file.path().into()])
    }

    #[test]
    fn a_file_reads_the_same_however_it_is_saved() {
        let clean = load(EXTRA).unwrap();
        assert_eq!(clean.groups[0].sees, "waits");
        for end in ["  \r\n", "\r"] {
            let text = format!("\u{feff}{end}# A comment{end}{}", EXTRA.replace('\n', end));
            let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            for saved in [text.into_bytes(), utf16] {
                assert_eq!(format!("{:?}", load(saved).unwrap()), format!("{clean:?}"));
            }
        }
    }

    #[test]
    fn a_mistake_is_reported_with_its_line() {
        for (right, wrong, expected) in [
            ("device_wait", "nap", "line 10: unknown variant `nap`"),
            ("name = 'x'", "nmae = 'x'", "line 9: unknown field `nmae`"),
            ("role = 'device_wait'", "", "line 6: this action needs `role`"),
            ("name = 'x'", "name = 'x'\nsize = 'arg1'", "line 6: this action takes no `size`"),
            ("name = 'x'", "args = { size = 'rdi' }", "line 6: `rdi` is not a location"),
            ("name = 'x'", "args = { a = 'arg0 as b' }", "line 6: this file has no [names.b]"),
            ("symbols = ['x']", "usdt = 'a:b'", "line 6: `usdt` serves mark, alloc, free and"),
        ] {
            let message = format!("{:#}", load(EXTRA.replace(right, wrong)).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
