//! Counting each process's calls on each communicator, which shows how a job is laid out.

use std::{collections::BTreeMap, sync::Arc};

use systrace_recording::{Event, Role, arg, proto::Group};

const MAX_GROUPS: usize = 4096;
const MAX_PEERS: usize = 8;

#[derive(Default)]
pub struct Groups(BTreeMap<(u32, Arc<str>), Group>);

impl Groups {
    /// If a count has doubled or there is a new peer, returns all groups of the event's process, so
    /// that their counts can be compared.
    pub fn count(&mut self, event: &Event) -> Option<impl Iterator<Item = Group>> {
        let name = event.text(arg::GROUP).filter(|_| event.role() == Some(Role::Collective))?;
        let (process, key) = (event.process, (event.process, name.clone()));
        (self.0.len() < MAX_GROUPS || self.0.contains_key(&key)).then_some(())?;
        let new = || Group { process, name: name.to_string(), ..Group::default() };
        let group = self.0.entry(key).or_insert_with(new);
        let peer = event.number(arg::PEER).and_then(|peer| u32::try_from(peer).ok());
        let new_peer = peer.filter(|it| group.peers.len() < MAX_PEERS && !group.peers.contains(it));
        group.peers.extend(new_peer);
        group.all_reduces += u64::from(&*event.name == "all_reduce");
        group.reduce_scatters += u64::from(&*event.name == "reduce_scatter");
        let count = if peer.is_some() { &mut group.transfers } else { &mut group.collectives };
        *count += 1;
        (count.is_power_of_two() || new_peer.is_some()).then_some(())?;
        let from_its_first = self.0.range((process, Arc::default())..).map(|(_, group)| group);
        Some(from_its_first.take_while(move |group| group.process == process).cloned())
    }

    pub fn retain(&mut self, is_alive: impl Fn(u32) -> bool) {
        self.0.retain(|(process, _), _| is_alive(*process));
    }
}
