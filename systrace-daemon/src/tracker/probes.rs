//! Keeping each process's probes in step with the libraries that it has mapped.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::{Result, ensure};
use systrace_common::{
    probe::{Edge, Site},
    process::UNCOUNTED,
};
use systrace_recording::{
    Role,
    proto::{CollectorStatus, collector_status::State},
};

use super::{
    links::{Link, LinkCount, Links},
    placing::{JumpTargets, Placement, Placer, ProcessView},
};
use crate::{
    binary::{Libraries, LibraryId},
    catalog::{Catalog, Group, Pattern},
    collectors::{GC, STAGES},
    kernel::{Trap, TrapCosts, Uprobes},
    messages::{Outcome, Selection, status},
    target::Target,
};

/// The probes of one process.
#[derive(Default)]
pub struct ProbeState {
    /// An address in its CPython's code.
    pub python: Option<u64>,
    /// Python functions mark its steps, in place of its ranges.
    pub is_without_ranges: bool,
    links: Links,
    armed: BTreeMap<u64, Site>,
    pub jump_targets: JumpTargets,
    /// What was last reported of each group.
    reported: HashMap<usize, Outcome>,
}

impl ProbeState {
    /// The stages that its probes record, or did before its ranges were shed.
    pub fn roles(&self, catalog: &Catalog) -> BTreeSet<Role> {
        let attached = self.reported.iter().filter(|(_, (state, _))| *state == State::Attached);
        attached.flat_map(|(&group, _)| catalog.roles_of(group)).collect()
    }

    fn wants(&self, group: &Group) -> bool {
        !(group.ranges && self.is_without_ranges)
    }

    pub fn outcomes(&self, collector: usize, catalog: &Catalog) -> impl Iterator<Item = Outcome> {
        let is_its = move |&(&group, _): &(&usize, _)| catalog.owner(group) == Some(collector);
        self.reported.iter().filter(is_its).map(|(_, outcome)| outcome.clone())
    }
}

pub struct Prober {
    uprobes: Uprobes,
    catalog: Arc<Catalog>,
    pub selection: Selection,
    /// By collector.
    link_counts: Vec<LinkCount>,
    placer: Placer,
    trap_costs: TrapCosts,
}

impl Prober {
    pub fn new(
        uprobes: Uprobes,
        catalog: Arc<Catalog>,
        libraries: Arc<Libraries>,
        selection: Selection,
        link_counts: Vec<LinkCount>,
        trap_costs: TrapCosts,
    ) -> Self {
        let placer = Placer::new(catalog.clone(), libraries);
        Self { uprobes, catalog, selection, link_counts, placer, trap_costs }
    }

    /// Attaches and arms what the process's code calls for, and returns the changed statuses.
    pub fn update(
        &mut self,
        id: u32,
        target: &Target,
        is_worker: bool,
        probed: &mut ProbeState,
    ) -> Vec<CollectorStatus> {
        let mut outcomes = BTreeMap::new();
        let mut placed = self.place(target, is_worker, probed, &mut outcomes);

        // If two groups want one trap, it is set for the collector that is not a short window.
        // Ranges have a link of their own, so that they can be detached alone.
        let link_of = |it: &Placement| {
            (it.library.id, self.catalog.owner(it.group), self.catalog.groups[it.group].ranges)
        };
        let is_window = |owner: usize| self.catalog.is_window(&self.catalog.collectors[owner]);
        placed.sort_by_key(|it| (link_of(it).1.is_some_and(is_window), link_of(it), it.trap));
        let outdated = self.take_outdated(target.pid, &placed, probed);
        let mut failed = BTreeSet::new();
        for placements in placed.chunk_by(|one, other| link_of(one) == link_of(other)) {
            if let Err(error) = self.attach(target, placements, &mut probed.links) {
                for Placement { group, .. } in placements {
                    failed.insert(*group);
                    outcomes.insert(*group, (State::Broken, format!("cannot attach: {error:#}")));
                }
            }
        }
        // If two groups want one instruction, the first in the catalog is armed last and wins.
        placed.sort_by_key(|placed| std::cmp::Reverse(placed.group));
        let sound = placed.iter().filter(|placed| !failed.contains(&placed.group));
        let site = |placed: &Placement| {
            let payer = self.catalog.owner(placed.group).map_or(UNCOUNTED, |it| it as u16);
            let is_emulated = placed.library.is_emulated(placed.trap.offset);
            let surcharge_ns = if is_emulated { 0 } else { self.trap_costs.surcharge_ns() };
            (placed.address, Site { payer, surcharge_ns, ..placed.site })
        };
        if let Err(error) = self.arm(target.pid, sound.map(site).collect(), probed) {
            let attached = outcomes.values_mut().filter(|(state, _)| *state == State::Attached);
            attached.for_each(|outcome| *outcome = (State::Broken, error.to_string()));
        }
        probed.links.detach(&self.uprobes, outdated);

        probed.reported.retain(|&group, _| self.is_on(self.catalog.owner(group), target.pid));
        // An exiting process causes errors that are not worth reporting.
        outcomes.retain(|group, outcome| {
            probed.reported.get(group) != Some(outcome) && target.code_size() > Some(0)
        });
        probed.reported.extend(outcomes.clone());
        let status = |(group, outcome): (usize, Outcome)| {
            let Group { collector, sees, .. } = &self.catalog.groups[group];
            // A watchpoint may yet take the place of the garbage collector's probes.
            Some(status(id, collector.as_ref().filter(|it| *it != GC)?, sees, outcome))
        };
        outcomes.into_iter().filter_map(status).collect()
    }

    fn disarm(&mut self, pid: u32, probed: &mut ProbeState) {
        std::mem::take(&mut probed.armed)
            .into_keys()
            .for_each(|address| self.uprobes.disarm(pid, address));
    }

    pub fn release(&mut self, pid: u32, mut probed: ProbeState) {
        self.disarm(pid, &mut probed);
        probed.links.release(&self.uprobes);
    }

    fn is_on(&self, collector: Option<usize>, pid: u32) -> bool {
        collector
            .is_none_or(|number| self.selection.is_on_in(&self.catalog.collectors[number], pid))
    }

    /// Removes the links that are no longer wanted, to be detached once the others are armed.
    fn take_outdated(&self, pid: u32, placed: &[Placement], probed: &mut ProbeState) -> Vec<Link> {
        let (has_shed_ranges, stages) =
            (probed.is_without_ranges, self.catalog.number_of(STAGES).ok());
        let wanted: BTreeSet<(LibraryId, Trap)> =
            placed.iter().map(|it| (it.library.id, it.trap)).collect();
        let count_wanted = |link: &Link| {
            link.traps.iter().filter(|&&trap| wanted.contains(&(link.library, trap))).count()
        };
        let mut outdated = probed.links.take_out(|link| {
            let is_owned =
                self.is_on(link.owner, pid) && (link.owner.is_some() || !placed.is_empty());
            (!is_owned || has_shed_ranges && link.owner == stages)
                && count_wanted(link) < link.traps.len()
        });
        // A link with traps that are still wanted is detached now, before they are set again.
        outdated.retain(|link| count_wanted(link) == 0);
        outdated
    }

    fn place(
        &mut self,
        target: &Target,
        is_worker: bool,
        probed: &mut ProbeState,
        outcomes: &mut BTreeMap<usize, Outcome>,
    ) -> Vec<Placement> {
        let is_on = |group: &Group| {
            // A runtime's many probes would take longer to detach than a worker lives.
            let suits_workers =
                group.in_workers && (group.runtime.is_none() || self.uprobes.detaches_quickly());
            let is_selected = |name: &String| self.selection.is_on_in(name, target.pid);
            (suits_workers || !is_worker) && group.collector.as_ref().is_none_or(is_selected)
        };
        let groups = self.catalog.groups.iter().enumerate();
        let on: Vec<_> = groups.filter(|(_, group)| is_on(group) && probed.wants(group)).collect();
        let code = target.code();
        let mut view = ProcessView::new(target, &code);
        let mut placed = Vec::new();
        for mapping in code.iter() {
            let is_python = probed.python.is_some_and(|it| mapping.addresses.contains(&it));
            let is_in_file = |(_, group): &&(usize, &Group)| {
                Pattern::any(&group.libraries, mapping.file_name().as_bytes())
                    || group.in_python && is_python
            };
            let groups: Vec<_> = on.iter().filter(is_in_file).map(|&(index, _)| index).collect();
            if !groups.is_empty() {
                placed.extend(self.placer.place(&mut view, mapping, &groups, outcomes));
            }
        }
        probed.jump_targets = view.jump_targets;
        if placed.iter().all(|placed| self.catalog.groups[placed.group].collector.is_none()) {
            placed.clear();
        }
        placed
    }

    /// `placements` must be sorted, and belong to one file and one collector.
    fn attach(&self, target: &Target, placements: &[Placement], links: &mut Links) -> Result<()> {
        let (library, mut trapping) =
            (&placements[0].library, links.traps_in(placements[0].library.id));
        let new: Vec<_> =
            placements.iter().map(|it| it.trap).filter(|&trap| trapping.insert(trap)).collect();
        if new.is_empty() {
            return Ok(());
        }
        let owner = self
            .catalog
            .owner(placements[0].group)
            .map(|number| (number, &self.link_counts[number]));
        links.attach(&self.uprobes, (library, target.pid), &new, owner)?;
        // The pid may have gone to another process meanwhile.
        ensure!(target.is_alive(), "the process has exited");
        Ok(())
    }

    /// Arms ends before beginnings, so that no span can begin and then miss its end.
    fn arm(&mut self, pid: u32, sites: BTreeMap<u64, Site>, probed: &mut ProbeState) -> Result<()> {
        let stale = probed.armed.extract_if(.., |address, site| sites.get(address) != Some(site));
        stale.for_each(|(address, _)| self.uprobes.disarm(pid, address));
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
