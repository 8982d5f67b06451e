//! Keeping each process's probes in step with the libraries that it has mapped.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Context as _, Result, ensure};
use systrace_common::probe::{Edge, Site};
use systrace_timeline::{
    Role,
    proto::{CollectorStatus, collector_status::State},
};

use crate::{
    binary::{self, Libraries, Library, LibraryId, Plan},
    catalog::{Catalog, Group, Pattern},
    kernel::{Attachment, Uprobes},
    target::{Mapping, Target},
};

const MAX_REMEMBERED_PLANS: usize = 4096;

/// The probes of one process.
#[derive(Default)]
pub struct Probed {
    /// An address in the code of a CPython whose collector needs probes.
    pub python: Option<u64>,
    /// Kept until the process exits: the kernel puts them back if it maps the file again, even
    /// after an exec.
    attachments: Vec<Attachment>,
    trapping: HashMap<LibraryId, BTreeSet<u64>>,
    armed: BTreeMap<u64, Site>,
    /// What was last reported of each group.
    reported: HashMap<usize, (State, String)>,
}

impl Probed {
    /// The stages that they give.
    pub fn roles(&self, catalog: &Catalog) -> BTreeSet<Role> {
        let attached = self.reported.iter().filter(|(_, (state, _))| *state == State::Attached);
        attached.flat_map(|(&group, _)| catalog.roles_of(group)).collect()
    }
}

/// A group of the catalog, in a file that the process has mapped.
struct Wanted<'a> {
    group: usize,
    mapping: &'a Mapping,
    library: Arc<Library>,
    sites: BTreeMap<u64, Site>,
}

pub struct Prober {
    uprobes: Uprobes,
    catalog: Arc<Catalog>,
    libraries: Arc<Libraries>,
    disabled: BTreeSet<String>,
    plans: HashMap<(LibraryId, usize), Plan>,
}

impl Prober {
    pub fn new(
        uprobes: Uprobes,
        catalog: Arc<Catalog>,
        libraries: Arc<Libraries>,
        disabled: BTreeSet<String>,
    ) -> Self {
        Self { uprobes, catalog, libraries, disabled, plans: HashMap::new() }
    }

    /// Attaches and arms what the process's code calls for, and returns the news.
    pub fn update(
        &mut self,
        id: u32,
        target: &Target,
        is_worker: bool,
        probed: &mut Probed,
    ) -> Vec<CollectorStatus> {
        let code = target.code();
        let mut outcomes: BTreeMap<usize, (State, String)> = BTreeMap::new();
        let wanted = self.plan(target, &code, is_worker, probed.python, &mut outcomes);

        let mut sites = BTreeMap::new();
        for same_file in wanted.chunk_by(|one, other| one.library.id == other.library.id) {
            let attached = self.attach(target, same_file, probed);
            for Wanted { group, mapping, sites: planned, .. } in same_file {
                let Err(error) = &attached else {
                    sites.extend(
                        planned.iter().filter_map(|(&offset, &site)| {
                            Some((mapping.address_of(offset)?, site))
                        }),
                    );
                    outcomes.entry(*group).or_insert((State::Attached, String::new()));
                    continue;
                };
                outcomes.insert(
                    *group,
                    (State::Broken, format!("cannot attach to {}: {error:#}", mapping.file_name())),
                );
            }
        }
        if let Err(error) = self.arm(target.pid, sites, probed) {
            let attached = outcomes.values_mut().filter(|(state, _)| *state == State::Attached);
            attached.for_each(|outcome| *outcome = (State::Broken, error.to_string()));
        }

        // A process that is on its way out fails in all sorts of ways that are not news.
        outcomes.retain(|group, outcome| {
            probed.reported.get(group) != Some(outcome) && target.code_size() > Some(0)
        });
        probed.reported.extend(outcomes.clone());
        let status = |(group, outcome): (usize, (State, String))| {
            let Group { collector, sees, .. } = &self.catalog.groups[group];
            Some(super::status(id, collector.as_ref()?, sees, outcome))
        };
        outcomes.into_iter().filter_map(status).collect()
    }

    fn disarm(&mut self, pid: u32, probed: &mut Probed) {
        std::mem::take(&mut probed.armed)
            .into_keys()
            .for_each(|address| self.uprobes.disarm(pid, address));
    }

    pub fn release(&mut self, pid: u32, mut probed: Probed) {
        self.disarm(pid, &mut probed);
        probed.attachments.into_iter().for_each(|attachment| self.uprobes.detach(attachment));
    }

    fn plan<'a>(
        &mut self,
        target: &Target,
        code: &'a [Mapping],
        is_worker: bool,
        python: Option<u64>,
        outcomes: &mut BTreeMap<usize, (State, String)>,
    ) -> Vec<Wanted<'a>> {
        let catalog = self.catalog.clone();
        let mut wanted = Vec::new();
        for mapping in code {
            let in_file = |(_, group): &(usize, &Group)| {
                Pattern::any(&group.libraries, mapping.file_name().as_bytes())
                    || group.in_python
                        && python.is_some_and(|address| mapping.addresses.contains(&address))
            };
            let groups: Vec<_> = catalog.groups.iter().enumerate().filter(in_file).collect();
            for &(index, group) in &groups {
                let is_off =
                    group.collector.as_ref().is_some_and(|name| self.disabled.contains(name));
                if is_off || (is_worker && !group.in_workers) {
                    continue;
                }
                let planned = match target.library(mapping, &self.libraries) {
                    Ok(library) => self
                        .plan_file(&library, &groups, index)
                        .map(|sites| (library, sites))
                        .map_err(|reason| (State::Absent, reason)),
                    // Unmapped since the mappings were read.
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                    Err(error) => Err((State::Broken, error.to_string())),
                };
                match planned {
                    Ok((library, sites)) => {
                        wanted.push(Wanted { group: index, mapping, library, sites })
                    }
                    Err((state, reason)) => drop(
                        outcomes
                            .insert(index, (state, format!("{}: {reason}", mapping.file_name()))),
                    ),
                }
            }
        }
        if wanted.iter().all(|wanted| catalog.groups[wanted.group].collector.is_none()) {
            wanted.clear();
        }
        wanted
    }

    /// Plans all the file's `groups` at once, since the cost is in reading its symbols.
    fn plan_file(&mut self, library: &Library, groups: &[(usize, &Group)], index: usize) -> Plan {
        if !self.plans.contains_key(&(library.id, index)) {
            if self.plans.len() >= MAX_REMEMBERED_PLANS {
                self.plans.clear();
            }
            let (indexes, groups): (Vec<_>, Vec<_>) = groups.iter().copied().unzip();
            self.plans.extend(
                indexes
                    .into_iter()
                    .map(|index| (library.id, index))
                    .zip(binary::plan(library, &groups)),
            );
        }
        self.plans[&(library.id, index)].clone()
    }

    fn attach(
        &mut self,
        target: &Target,
        same_file: &[Wanted<'_>],
        probed: &mut Probed,
    ) -> Result<()> {
        let library = &same_file.first().context("nothing to attach")?.library;
        let trapping = probed.trapping.entry(library.id).or_default();
        let offsets: BTreeSet<u64> =
            same_file.iter().flat_map(|wanted| wanted.sites.keys()).copied().collect();
        let new: Vec<u64> = offsets.difference(trapping).copied().collect();
        if new.is_empty() {
            return Ok(());
        }
        let attachment = self.uprobes.attach(&library.path(), &new, target.pid)?;
        // The kernel took a pid, which may have gone to another process meanwhile.
        let is_alive = target.is_alive();
        probed.attachments.push(attachment);
        ensure!(is_alive, "the process has exited");
        trapping.extend(new);
        Ok(())
    }

    /// Arms ends before beginnings, so that no span can begin and then miss its end.
    fn arm(&mut self, pid: u32, sites: BTreeMap<u64, Site>, probed: &mut Probed) -> Result<()> {
        for (address, _) in
            probed.armed.extract_if(.., |address, site| sites.get(address) != Some(site))
        {
            self.uprobes.disarm(pid, address);
        }
        let mut new: Vec<_> =
            sites.into_iter().filter(|(address, _)| !probed.armed.contains_key(address)).collect();
        new.sort_by_key(|(_, site)| {
            site.edge == Edge::ENTRY
                && self.catalog.probe(site.probe).is_some_and(|probe| probe.begins_a_record())
        });
        for (address, site) in new {
            if let Err(error) = self.uprobes.arm(pid, address, site) {
                self.disarm(pid, probed);
                return Err(error);
            }
            probed.armed.insert(address, site);
        }
        Ok(())
    }
}
