//! The programs that the service puts on the scheduler's tracepoints for all of its jobs.
//!
//! A recorder enters its own programs and processes in their tables, in place of attaching.

use anyhow::{Context as _, Result, ensure};
use aya::{
    Ebpf, EbpfLoader,
    maps::{HashMap, Map, MapData, ProgramArray},
    programs::RawTracePoint,
};
use bytemuck::bytes_of;
use serde::{Deserialize, Serialize};
use systrace_common::dispatch::{Route, SLOTS};

use super::{
    Layout,
    hooks::{Link, tracepoint_link},
};

const OBJECT: &[u8] = aya::include_bytes_aligned!("../../objects/dispatcher.o");
/// Pairs of program and tracepoint. Those on one tracepoint run in this order.
const TRACEPOINTS: [(&str, &str); 12] = [
    ("forget_process", "sched_process_exit"),
    ("follow_child", "sched_process_fork"),
    ("sched_wakeup", "sched_wakeup"),
    ("sched_wakeup", "sched_wakeup_new"),
    ("name_waker", "sched_waking"),
    ("switch_out", "sched_switch"),
    ("switch_in", "sched_switch"),
    ("explain_wait", "sched_switch"),
    ("interrupt_exit", "irq_handler_exit"),
    ("interrupt_exit", "softirq_exit"),
    ("interrupt_entry", "irq_handler_entry"),
    ("interrupt_entry", "softirq_entry"),
];

/// It is detached when this is dropped.
pub struct Dispatcher {
    _ebpf: Ebpf,
    _links: Vec<Link>,
    /// Those of its maps.
    ids: (u32, u32),
}

/// One job's place in a dispatcher, in a form that can be sent to its recorder.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub struct DispatcherSlot {
    owners_id: u32,
    programs_id: u32,
    number: u32,
}

/// A program is called until this is dropped.
struct Entry(ProgramArray<MapData>, u32);

impl Dispatcher {
    pub fn attach(layout: &Layout) -> Result<Self> {
        ensure!(layout.namespace.inode == 0, "it knows only the pids of the host's namespace");
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("TASK_LAYOUT", bytes_of(&layout.task), true)
            .load(OBJECT)?;
        let id = |name| match ebpf.map(name) {
            Some(Map::HashMap(map) | Map::ProgramArray(map)) => Ok(map.info()?.id()),
            _ => anyhow::bail!("the map {name} is missing"),
        };
        let ids = (id("OWNERS")?, id("PROGRAMS")?);
        let link = |(name, tracepoint)| tracepoint_link(&mut ebpf, name, tracepoint);
        let _links = TRACEPOINTS.into_iter().map(link).collect::<Result<_>>()?;
        Ok(Self { _ebpf: ebpf, _links, ids })
    }

    pub fn slots(&self) -> impl Iterator<Item = DispatcherSlot> {
        let (owners_id, programs_id) = self.ids;
        (0..SLOTS).map(move |number| DispatcherSlot { owners_id, programs_id, number })
    }
}

impl DispatcherSlot {
    /// Takes out the programs that a killed recorder has left, which hold its maps.
    pub fn clear(self) -> Result<()> {
        Route::ALL.into_iter().try_for_each(|(route, _)| self.entry(route).map(drop))
    }

    pub(super) fn add_process(self, pid: u32) -> Result<()> {
        let mut owners = HashMap::try_from(Map::HashMap(MapData::from_id(self.owners_id)?))?;
        Ok(owners.insert(pid, self.number, 0)?)
    }

    /// `None` if the dispatcher does not call the program `name`.
    pub(super) fn link(self, ebpf: &mut Ebpf, name: &str) -> Result<Option<Link>> {
        let Some((route, _)) = Route::ALL.into_iter().find(|it| it.1 == name) else {
            return Ok(None);
        };
        let mut entry = self.entry(route)?;
        entry.0.set(entry.1, loaded!(ebpf, name, RawTracePoint).fd()?, 0)?;
        Ok(Some(Box::new(entry)))
    }

    fn entry(self, route: Route) -> Result<Entry> {
        let programs = Map::ProgramArray(MapData::from_id(self.programs_id)?);
        Ok(Entry(programs.try_into()?, route.index(self.number)))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let _ = self.0.clear_index(&self.1);
    }
}
