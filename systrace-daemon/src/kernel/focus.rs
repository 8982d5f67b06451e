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
pub struct InFocus {
    pub tids: BTreeSet<u32>,
    pub device_users: BTreeSet<u32>,
}

struct IdSet {
    map: HashMap<MapData, u32, u8>,
    inserted: BTreeSet<u32>,
}

impl FocusTables {
    pub(super) fn new(ebpf: &mut Ebpf) -> Result<Self> {
        let mut set = |name| {
            anyhow::Ok(IdSet { map: take_map(ebpf, name)?.try_into()?, inserted: BTreeSet::new() })
        };
        let (threads, device_users) = (set("FOCUS")?, set("DEVICE_USERS")?);
        Ok(Self { is_brief: take_map(ebpf, "IS_BRIEF")?.try_into()?, threads, device_users })
    }

    /// `None` is for a full recording, which is also what there is if the tables have no room.
    pub fn set(&mut self, in_focus: Option<InFocus>) {
        let is_brief = in_focus.is_some_and(|InFocus { tids, device_users }| {
            self.threads.set(tids).and(self.device_users.set(device_users)).is_ok()
        });
        let _ = self.is_brief.set(0, u32::from(is_brief), 0);
    }
}

impl IdSet {
    /// Inserts all of them again, since the programs remove a thread that ends and its id can return.
    fn set(&mut self, ids: BTreeSet<u32>) -> Result<()> {
        let Self { map, inserted } = self;
        inserted.difference(&ids).for_each(|id| drop(map.remove(id)));
        *inserted = ids;
        Ok(inserted.iter().try_for_each(|id| map.insert(id, IN_FOCUS, 0))?)
    }
}
