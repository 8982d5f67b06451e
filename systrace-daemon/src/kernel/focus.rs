//! Telling the programs what a brief recording keeps.

use std::collections::BTreeSet;

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, HashMap, MapData},
};
use systrace_common::process::IN_FOCUS;

use super::take_map;

pub struct FocusTables {
    is_brief: Array<MapData, u32>,
    threads: IdSet,
    device_users: IdSet,
}

/// The threads in focus, and the processes whose samples all take native frames.
#[derive(Default)]
pub struct Kept {
    pub tids: BTreeSet<u32>,
    pub device_users: BTreeSet<u32>,
}

/// A map, and what has been put in it.
struct IdSet(HashMap<MapData, u32, u8>, BTreeSet<u32>);

impl FocusTables {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let mut set = |name| anyhow::Ok(IdSet(take_map(ebpf, name)?.try_into()?, BTreeSet::new()));
        let (threads, device_users) = (set("FOCUS")?, set("DEVICE_USERS")?);
        Ok(Self { is_brief: take_map(ebpf, "IS_BRIEF")?.try_into()?, threads, device_users })
    }

    /// `None` is for a full recording, which is also what there is if the tables have no room.
    pub fn set(&mut self, kept: Option<Kept>) {
        let is_brief = kept.is_some_and(|Kept { tids, device_users }| {
            self.threads.set(&tids).and(self.device_users.set(&device_users)).is_ok()
        });
        let _ = self.is_brief.set(0, u32::from(is_brief), 0);
    }
}

impl IdSet {
    fn set(&mut self, ids: &BTreeSet<u32>) -> Result<()> {
        let Self(map, known) = self;
        known.extract_if(.., |id| !ids.contains(id)).for_each(|id| drop(map.remove(&id)));
        for &id in ids {
            if !known.contains(&id) {
                map.insert(id, IN_FOCUS, 0)?;
                known.insert(id);
            }
        }
        Ok(())
    }
}
