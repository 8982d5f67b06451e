//! The facts that still hold, which each new segment repeats so that it stands alone.

use std::collections::BTreeMap;

use crate::proto::{Affinity, CollectorStatus, Device, Facts, Group, Process, Thread};

#[derive(Default)]
pub struct CurrentFacts {
    processes: BTreeMap<u32, Process>,
    threads: BTreeMap<(u32, u32), Thread>,
    statuses: BTreeMap<(u32, String, String), CollectorStatus>,
    devices: BTreeMap<(u32, u32), Device>,
    groups: BTreeMap<(u32, String), Group>,
    affinities: BTreeMap<u32, Affinity>,
}

impl CurrentFacts {
    pub fn learn(&mut self, facts: &Facts) {
        for process in &facts.processes {
            self.processes.insert(process.id, process.clone());
        }
        for thread in &facts.threads {
            self.threads.insert((thread.process, thread.tid), thread.clone());
        }
        for device in &facts.devices {
            self.devices.insert((device.process, device.number), device.clone());
        }
        for group in &facts.groups {
            self.groups.insert((group.process, group.name.clone()), group.clone());
        }
        self.affinities.extend(facts.affinities.iter().map(|it| (it.process, it.clone())));
        for status in &facts.statuses {
            let key = (status.process, status.collector.clone(), status.subject.clone());
            self.statuses.insert(key, status.clone());
        }
    }

    pub fn process(&self, id: u32) -> Option<&Process> {
        self.processes.get(&id)
    }

    pub fn forget_thread(&mut self, process: u32, tid: u32) {
        self.threads.remove(&(process, tid));
    }

    /// Forgets the processes that have exited, but not one that still leads a live process.
    pub fn forget_exited(&mut self) {
        let live = self.processes.values().filter(|process| process.exit_ns.is_none());
        let needed: std::collections::BTreeSet<_> =
            live.flat_map(|process| [process.id, process.lead]).collect();
        if needed.len() != self.processes.len() {
            self.processes.retain(|id, _| needed.contains(id));
            self.threads.retain(|(id, _), _| needed.contains(id));
            self.devices.retain(|(id, _), _| needed.contains(id));
            self.groups.retain(|(id, _), _| needed.contains(id));
            self.affinities.retain(|id, _| needed.contains(id));
            self.statuses.retain(|(id, ..), _| *id == 0 || needed.contains(id));
        }
    }

    /// `new_facts`, after everything that still holds.
    pub fn followed_by(&self, new_facts: &Facts) -> Facts {
        let mut facts = new_facts.clone();
        facts.processes.retain(|process| !self.processes.contains_key(&process.id));
        facts.processes.extend(self.processes.values().cloned());
        facts.threads.retain(|thread| !self.threads.contains_key(&(thread.process, thread.tid)));
        facts.threads.extend(self.threads.values().cloned());
        facts
            .statuses
            .retain(|status| status.process != 0 && !self.processes.contains_key(&status.process));
        facts.statuses.extend(self.statuses.values().cloned());
        facts.affinities.extend(self.affinities.values().cloned());
        facts.devices.extend(self.devices.values().cloned());
        facts.groups.extend(self.groups.values().cloned());
        facts
    }

    /// Those of `facts` that are about the processes under `lead`.
    pub fn of_lead(&self, lead: u32, facts: &Facts) -> Facts {
        let belongs = |id| self.process(id).is_some_and(|process| process.lead == lead);
        fn select<T: Clone>(all: &[T], keep: impl Fn(&T) -> bool) -> Vec<T> {
            all.iter().filter(|fact| keep(fact)).cloned().collect()
        }
        Facts {
            clocks: facts.clocks.clone(),
            processes: select(&facts.processes, |process| belongs(process.id)),
            threads: select(&facts.threads, |thread| belongs(thread.process)),
            statuses: select(&facts.statuses, |status| {
                status.process == 0 || belongs(status.process)
            }),
            losses: select(&facts.losses, |loss| belongs(loss.process)),
            rows: select(&facts.rows, |row| belongs(row.process)),
            changes: facts.changes.clone(),
            files: select(&facts.files, |file| belongs(file.process)),
            levels: select(&facts.levels, |level| belongs(level.process)),
            costs: Vec::new(),
            faults: Vec::new(),
            devices: select(&facts.devices, |device| belongs(device.process)),
            groups: select(&facts.groups, |group| belongs(group.process)),
            resources: select(&facts.resources, |it| belongs(it.process)),
            pauses: select(&facts.pauses, |it| belongs(it.process)),
            affinities: select(&facts.affinities, |it| belongs(it.process)),
            addenda: select(&facts.addenda, |addendum| belongs(addendum.process)),
        }
    }
}
