//! Keeping each process's probes in step with the libraries that it has mapped.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Result, ensure};
use systrace_common::probe::{Edge, Site};
use systrace_timeline::{
    Role,
    proto::{CollectorStatus, collector_status::State},
};

use super::placing::{Outcome, Placed, Placer, View};
use crate::{
    binary::{Libraries, Library, LibraryId},
    catalog::{Catalog, Group, Pattern},
    kernel::{Attachment, Trap, Uprobes},
    target::Target,
};

/// The probes of one process.
#[derive(Default)]
pub struct Probed {
    /// An address in the code of a CPython whose collector needs probes.
    pub python: Option<u64>,
    /// Kept until the process exits: the kernel puts them back if it maps the file again, even
    /// after an exec.
    attachments: Vec<Attachment>,
    trapping: HashMap<LibraryId, BTreeSet<Trap>>,
    /// Return probes are not kept, once the return instructions are known.
    diverting: HashMap<LibraryId, (Vec<Trap>, Attachment)>,
    /// Those that are to go as soon as what replaces them is armed.
    outdated: Vec<Attachment>,
    armed: BTreeMap<u64, Site>,
    /// What was last reported of each group.
    reported: HashMap<usize, Outcome>,
}

impl Probed {
    /// The stages that they give.
    pub fn roles(&self, catalog: &Catalog) -> BTreeSet<Role> {
        let attached = self.reported.iter().filter(|(_, (state, _))| *state == State::Attached);
        attached.flat_map(|(&group, _)| catalog.roles_of(group)).collect()
    }
}

pub struct Prober {
    uprobes: Uprobes,
    catalog: Arc<Catalog>,
    disabled: BTreeSet<String>,
    placer: Placer,
}

impl Prober {
    pub fn new(
        uprobes: Uprobes,
        catalog: Arc<Catalog>,
        libraries: Arc<Libraries>,
        disabled: BTreeSet<String>,
    ) -> Self {
        Self { uprobes, placer: Placer::new(catalog.clone(), libraries), catalog, disabled }
    }

    pub fn is_on(&self, collector: &str) -> bool {
        !self.disabled.contains(collector)
    }

    /// Attaches and arms what the process's code calls for, and returns the news.
    pub fn update(
        &mut self,
        id: u32,
        target: &Target,
        is_worker: bool,
        probed: &mut Probed,
    ) -> Vec<CollectorStatus> {
        let mut outcomes = BTreeMap::new();
        let mut placed = self.place(target, is_worker, probed.python, &mut outcomes);

        let mut failed = BTreeSet::new();
        placed.sort_by_key(|placed| placed.library.id);
        for same_file in placed.chunk_by(|one, other| one.library.id == other.library.id) {
            let traps = same_file.iter().map(|placed| placed.trap).collect();
            if let Err(error) = self.attach(target, &same_file[0].library, traps, probed) {
                for Placed { group, .. } in same_file {
                    failed.insert(*group);
                    outcomes.insert(*group, (State::Broken, format!("cannot attach: {error:#}")));
                }
            }
        }
        // Of two that want an instruction, the later one in this order has it.
        placed.sort_by_key(|placed| std::cmp::Reverse(placed.group));
        let sound = placed.iter().filter(|placed| !failed.contains(&placed.group));
        let sites = sound.filter_map(|placed| placed.site).collect();
        if let Err(error) = self.arm(target.pid, sites, probed) {
            let attached = outcomes.values_mut().filter(|(state, _)| *state == State::Attached);
            attached.for_each(|outcome| *outcome = (State::Broken, error.to_string()));
        }

        probed.outdated.drain(..).for_each(|attachment| self.uprobes.detach(attachment));

        // A process that is on its way out fails in all sorts of ways that are not news.
        outcomes.retain(|group, outcome| {
            probed.reported.get(group) != Some(outcome) && target.code_size() > Some(0)
        });
        probed.reported.extend(outcomes.clone());
        let status = |(group, outcome): (usize, Outcome)| {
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
        let diversions = probed.diverting.into_values().map(|(_, attachment)| attachment);
        for attachment in probed.attachments.into_iter().chain(diversions) {
            self.uprobes.detach(attachment);
        }
    }

    fn place(
        &mut self,
        target: &Target,
        is_worker: bool,
        python: Option<u64>,
        outcomes: &mut BTreeMap<usize, Outcome>,
    ) -> Vec<Placed> {
        let is_on = |group: &Group| {
            // A runtime's many probes would take longer to detach than a worker lives.
            let suits_workers =
                group.in_workers && (group.runtime.is_none() || self.uprobes.detaches_quickly());
            (suits_workers || !is_worker)
                && group.collector.as_ref().is_none_or(|name| self.is_on(name))
        };
        let groups = self.catalog.groups.iter().enumerate();
        let on: Vec<_> = groups.filter(|(_, group)| is_on(group)).collect();
        let code = target.code();
        let view = View::new(target, &code);
        let mut placed = Vec::new();
        for mapping in code.iter() {
            let holds_python = python.is_some_and(|address| mapping.addresses.contains(&address));
            let is_in_file = |(_, group): &&(usize, &Group)| {
                Pattern::any(&group.libraries, mapping.file_name().as_bytes())
                    || group.in_python && holds_python
            };
            let groups: Vec<_> = on.iter().filter(is_in_file).map(|&(index, _)| index).collect();
            if !groups.is_empty() {
                placed.extend(self.placer.place(&view, mapping, &groups, outcomes));
            }
        }
        if placed.iter().all(|placed| self.catalog.groups[placed.group].collector.is_none()) {
            placed.clear();
        }
        placed
    }

    fn attach(
        &mut self,
        target: &Target,
        library: &Library,
        traps: BTreeSet<Trap>,
        probed: &mut Probed,
    ) -> Result<()> {
        let trapping = probed.trapping.entry(library.id).or_default();
        let (diverted, new): (Vec<Trap>, Vec<Trap>) =
            traps.difference(trapping).partition(|trap| trap.is_at_return);
        let (were_diverted, diversion) = probed.diverting.entry(library.id).or_default();
        if new.is_empty() && diverted == *were_diverted {
            return Ok(());
        }
        probed.attachments.push(self.uprobes.attach(&library.path(), &new, target.pid)?);
        trapping.extend(new);
        if diverted != *were_diverted {
            let attachment = self.uprobes.attach(&library.path(), &diverted, target.pid)?;
            probed.outdated.push(std::mem::replace(diversion, attachment));
            *were_diverted = diverted;
        }
        // The kernel took a pid, which may have gone to another process meanwhile.
        ensure!(target.is_alive(), "the process has exited");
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
