//! Lost packets and unanswered ones on the job's TCP connections, by peer.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
};

use itertools::Itertools as _;
use systrace_recording::{
    fault,
    proto::{Fault, collector_status::State},
};

use super::{
    NAME,
    sock_diag::{self, Connection},
};
use crate::{
    clock,
    collectors::{lasting::LastingFaults, thread::Processes},
    messages::{RecorderMessage, status},
    target::Target,
};

/// This many timeouts in a row take over a second.
const MIN_TIMEOUTS: u8 = 3;
/// Each poll records only the peers with the most losses.
pub const MAX_PEERS: usize = 8;

#[derive(Default)]
pub struct Connections {
    /// By inode.
    namespaces: BTreeMap<String, Namespace>,
    lasting: LastingFaults,
    has_failed: bool,
}

#[derive(Default)]
struct Namespace {
    /// The retransmits of all its connections, which are cheap to read. Unless they rise, or something
    /// is unsettled, nothing else is read.
    retransmits: Option<u64>,
    is_unsettled: bool,
    /// By inode.
    sockets: BTreeMap<u64, Losses>,
    read_ns: u64,
}

/// A packet that was only late counts as lost until the peer says so. So a loss is recorded only
/// if it still stands at the next poll.
#[derive(Clone, Copy, Default)]
struct Losses {
    recorded: u32,
    last: u32,
}

/// What has gone wrong on one connection.
struct Trouble {
    inode: u64,
    peer: IpAddr,
    lost: u32,
    is_unanswered: bool,
}

impl Connections {
    pub fn poll(&mut self, processes: &Processes) -> Vec<RecorderMessage> {
        let (mut before, mut messages) = (mem::take(&mut self.namespaces), Vec::new());
        let (mut losses, mut unanswered) = (BTreeMap::<_, (u64, u64)>::new(), BTreeSet::new());
        let alive = processes.iter().filter(|(_, target)| target.is_alive());
        for (name, members) in alive.into_group_map_by(|(_, target)| target.network_namespace()) {
            let (mut namespace, target) = (before.remove(&name).unwrap_or_default(), &members[0].1);
            let (since_ns, retransmits) = (namespace.read_ns, target.tcp_retransmits());
            if mem::replace(&mut namespace.retransmits, retransmits) != retransmits
                || namespace.is_unsettled
            {
                match sock_diag::connections(target.pid) {
                    Ok(connections) => {
                        let troubles = namespace.update(connections);
                        for (process, it) in owners(&members, troubles) {
                            losses.entry((process, it.peer)).or_insert((0, since_ns)).0 +=
                                u64::from(it.lost);
                            unanswered.extend(it.is_unanswered.then_some((process, it.peer)));
                        }
                    }
                    Err(error)
                        if target.is_alive() && !mem::replace(&mut self.has_failed, true) =>
                    {
                        let outcome = (State::Broken, format!("{error:#}"));
                        messages.push(RecorderMessage::Status(status(
                            0,
                            NAME,
                            "TCP retransmits",
                            outcome,
                        )));
                    }
                    Err(_) => {}
                }
            }
            self.namespaces.insert(name, namespace);
        }
        let worst = losses
            .into_iter()
            .filter(|(_, (count, _))| *count > 0)
            .k_largest_by_key(MAX_PEERS, |it| it.1);
        let lost =
            worst.map(|(key, (count, ns))| Fault { count, ..fault(fault::RETRANSMITS, key, ns) });
        let unanswered = unanswered
            .into_iter()
            .take(MAX_PEERS)
            .map(|it| fault(fault::NO_ANSWER, it, clock::now_ns()));
        messages.extend(
            lost.chain(self.lasting.update(unanswered.collect())).map(RecorderMessage::Fault),
        );
        messages
    }
}

pub fn fault(name: &str, (process, peer): (u32, IpAddr), time_ns: u64) -> Fault {
    Fault { process, ..Fault::new(name, &format!("the connection to {peer}"), time_ns) }
}

impl Namespace {
    fn update(&mut self, connections: Vec<Connection>) -> Vec<Trouble> {
        let (before, is_first) = (mem::take(&mut self.sockets), self.read_ns == 0);
        (self.read_ns, self.is_unsettled) = (clock::now_ns(), false);
        let mut troubles = Vec::new();
        for Connection { inode, peer, lost: now, timeouts } in connections {
            // What was lost before the first poll has no known time.
            let earlier = if is_first { now } else { 0 };
            let known =
                before.get(&inode).copied().unwrap_or(Losses { recorded: earlier, last: earlier });
            let lost = known.last.min(now).saturating_sub(known.recorded);
            let (recorded, is_unanswered) = (known.recorded + lost, timeouts >= MIN_TIMEOUTS);
            self.sockets.insert(inode, Losses { recorded, last: now });
            self.is_unsettled |= now > recorded || is_unanswered;
            troubles.extend((lost > 0 || is_unanswered).then_some(Trouble {
                inode,
                peer,
                lost,
                is_unanswered,
            }));
        }
        troubles
    }
}

/// The troubles that are the job's, each with the first process that has the socket open.
fn owners(
    members: &[&(u32, std::sync::Arc<Target>)],
    mut troubles: Vec<Trouble>,
) -> Vec<(u32, Trouble)> {
    let mut owned = Vec::new();
    for (id, target) in members {
        if troubles.is_empty() {
            break;
        }
        let inodes = target.sockets();
        owned.extend(troubles.extract_if(.., |it| inodes.contains(&it.inode)).map(|it| (*id, it)));
    }
    owned
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_counts_once_and_only_if_it_still_stands_at_the_next_poll() {
        let mut namespace = Namespace::default();
        let recorded = [50, 53, 50, 54, 54, 54].map(|lost| {
            let connection = Connection { inode: 1, peer: [10, 0, 0, 1].into(), lost, timeouts: 0 };
            namespace.update(vec![connection]).iter().map(|it| it.lost).sum::<u32>()
        });
        assert_eq!((recorded, namespace.is_unsettled), ([0, 0, 0, 0, 4, 0], false));
    }
}
