//! The kernel-side tables of followed processes and of their interpreters.

use anyhow::{Context as _, Result};
use aya::maps::{Array, HashMap, Map, MapData};
use bytemuck::{Pod, Zeroable as _, cast};
use systrace_common::process::{Followed, MAX_PROCESSES};

use super::DispatcherSlot;

const BPF_NOEXIST: u64 = 1;

pub struct ProcessTable {
    processes: HashMap<MapData, u32, [u8; size_of::<Followed>()]>,
    unfollowed: Array<MapData, u64>,
    slot: Option<DispatcherSlot>,
}

impl ProcessTable {
    pub(super) fn new(ebpf: &mut aya::Ebpf, slot: Option<DispatcherSlot>) -> Result<Self> {
        let processes = super::take_map(ebpf, "PROCESSES")?.try_into()?;
        Ok(Self { processes, unfollowed: super::take_map(ebpf, "UNFOLLOWED")?.try_into()?, slot })
    }

    /// Starts following a process, unless the programs already do.
    pub fn follow(&mut self, pid: u32, start_ns: u64, parent: u32) -> Result<()> {
        self.slot.map_or(Ok(()), |slot| slot.add_process(pid))?;
        let entry = Followed { start_ns, parent, ..Followed::zeroed() };
        let inserted = self.processes.insert(pid, cast::<_, [u8; _]>(entry), BPF_NOEXIST);
        inserted.or_else(|error| self.get(pid).map(drop).ok_or(error)).with_context(|| {
            format!("cannot follow more than {MAX_PROCESSES} processes. Name the job's own launcher with --pid")
        })
    }

    pub fn get(&self, pid: u32) -> Option<Followed> {
        self.processes.get(&pid, 0).ok().map(cast)
    }

    pub fn all(&self) -> Vec<(u32, Followed)> {
        self.processes.iter().flatten().map(|(pid, entry)| (pid, cast(entry))).collect()
    }

    /// Removes the entry, unless its pid has gone to a process with another start time.
    pub fn forget(&mut self, pid: u32, start_ns: u64) {
        if self.get(pid).is_some_and(|entry| entry.start_ns == start_ns) {
            let _ = self.processes.remove(&pid);
        }
    }

    /// How many children have not fitted in the table.
    pub fn unfollowed(&self) -> u64 {
        self.unfollowed.get(&0, 0).unwrap_or(0)
    }
}

/// What the programs need to read one kind of interpreter, by pid.
pub struct Interpreters<T>(HashMap<MapData, u32, Entry<T>>);

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Entry<T>(T);

// SAFETY: both traits promise the same, and the wrapper is transparent.
#[expect(unsafe_code, reason = "aya has a trait of its own for plain data")]
unsafe impl<T: Pod> aya::Pod for Entry<T> {}

impl<T: Pod> Interpreters<T> {
    pub(super) fn new(map: Map) -> Result<Self> {
        Ok(Self(map.try_into()?))
    }

    pub fn insert(&mut self, pid: u32, interpreter: T) -> Result<()> {
        self.0.insert(pid, Entry(interpreter), 0).context("there are too many interpreters")
    }

    pub fn remove(&mut self, pid: u32) {
        let _ = self.0.remove(&pid);
    }
}
