//! One node's recording, and whether it has fallen silent.

use std::{
    collections::BTreeSet,
    io,
    time::{Duration, Instant},
};

use systrace_analysis::HistoryLimit;
use systrace_recording::{Contact, Followed, Tail, proto::process::Part};

/// A node is silent once nothing has come from it for this long, and for so many of its longest gaps.
const MIN_SILENCE: Duration = Duration::from_secs(12);
const GAPS_PER_SILENCE: u32 = 3;
/// After this long it counts as lost.
const MAX_SILENCE: Duration = Duration::from_secs(120);
/// If nothing at all has come for this long, the fault is not any one node's.
const OUTAGE: Duration = Duration::from_secs(7);
/// A node on which no step has ended for this long is judged before others.
const TROUBLE_NS: u64 = 5_000_000_000;

/// The launcher's identity and the world size. Only nodes that agree in them can have one job.
pub type Launch = (String, Option<u32>);

pub struct Node {
    pub followed: Followed,
    pub grown: Instant,
    /// When something last happened that can change a verdict.
    pub changed: Instant,
    /// Why it could not be read just now.
    pub error: Option<io::Error>,
    has_just_grown: bool,
    /// For how long other recordings have grown since this one did.
    quiet: Duration,
    longest_gap: Duration,
}

/// Tells a silent node from a slow upload, and from an outage that all nodes have.
#[derive(Default)]
pub struct Traffic {
    updated: Option<Instant>,
    last_growth: Option<Instant>,
}

impl Node {
    pub fn new(tail: Tail) -> Self {
        let (followed, now) = (Followed::new(tail), Instant::now());
        let (quiet, longest_gap) = Default::default();
        Self {
            followed,
            grown: now,
            changed: now,
            error: None,
            has_just_grown: false,
            quiet,
            longest_gap,
        }
    }

    pub fn catch_up(&mut self, limit: HistoryLimit) {
        let end_ns = self.followed.history.end_ns;
        self.error = self.followed.catch_up(|history| limit.trim(history)).err();
        if self.followed.history.end_ns > end_ns {
            (self.grown, self.changed, self.has_just_grown) =
                (Instant::now(), Instant::now(), true);
        }
    }

    pub fn ranks(&self) -> usize {
        self.followed.history.processes.values().filter(|it| it.part() == Part::Rank).count()
    }

    /// Those of its ranks. It is never empty.
    pub fn launches(&self) -> BTreeSet<Launch> {
        let ranks = self.followed.history.processes.values().filter(|it| it.part() == Part::Rank);
        let ranks = ranks.filter_map(|it| it.rank.as_ref());
        let all = BTreeSet::from_iter(ranks.map(|it| (it.job.clone(), it.world_size)));
        if all.is_empty() { [Launch::default()].into() } else { all }
    }

    pub fn may_be_in_trouble(&self) -> bool {
        let history = &self.followed.history;
        let lasts = history.ledgers.values().filter_map(|rows| rows.last());
        let stepped_ns = lasts.filter(|row| row.step.is_some()).map(|row| row.end_ns).max();
        history.finished
            || stepped_ns.is_some_and(|it| it.saturating_add(TROUBLE_NS) < history.end_ns)
    }
}

impl Traffic {
    /// `nodes` are those in the sources that could be read.
    pub fn update(&mut self, nodes: Vec<&mut Node>) {
        self.update_at(Instant::now(), nodes)
    }

    fn update_at(&mut self, now: Instant, nodes: Vec<&mut Node>) {
        let elapsed = self.updated.replace(now).map_or(Duration::ZERO, |then| now - then);
        let was_flowing = self.last_growth.is_some_and(|then| now - then < OUTAGE + elapsed);
        if nodes.iter().any(|node| node.has_just_grown) {
            self.last_growth = Some(now);
        }
        for node in nodes {
            let history = &mut node.followed.history;
            let before = history.contact;
            if std::mem::take(&mut node.has_just_grown) {
                node.longest_gap = node.longest_gap.max(node.quiet);
                (node.quiet, history.contact) = (Duration::ZERO, Contact::Heard);
            } else if !was_flowing || node.error.is_some() {
                node.quiet = Duration::ZERO;
            } else if !history.finished {
                // A round that was held up says nothing of the time in between.
                node.quiet += elapsed.min(OUTAGE);
                let least = (GAPS_PER_SILENCE * node.longest_gap).clamp(MIN_SILENCE, MAX_SILENCE);
                if node.quiet >= least && self.last_growth == Some(now) {
                    let is_lost = node.quiet >= MAX_SILENCE || before == Contact::Lost;
                    history.contact = if is_lost { Contact::Lost } else { Contact::Silent };
                }
            }
            if history.contact != before {
                node.changed = now;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use systrace_recording::{Disk, Storage};

    use super::*;

    /// The first second in which the second of two nodes has that `contact`. Each grows by its rule.
    fn first(contact: Contact, grows: [fn(u64) -> bool; 2]) -> Option<u64> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("ledger-000001.seg"), "").unwrap();
        let tail = Tail::of(&(Arc::new(Disk) as Arc<dyn Storage>), folder.path()).unwrap().unwrap();
        let mut nodes = [Node::new(tail.clone()), Node::new(tail)];
        let (mut traffic, start) = (Traffic::default(), Instant::now());
        (0..300).find(|&second| {
            nodes.iter_mut().zip(grows).for_each(|(node, it)| node.has_just_grown = it(second));
            traffic.update_at(start + Duration::from_secs(second), nodes.iter_mut().collect());
            nodes[1].followed.history.contact == contact
        })
    }

    #[test]
    fn a_node_is_silent_only_while_others_are_heard_and_for_longer_than_it_usually_takes() {
        assert_eq!(first(Contact::Silent, [|it| it % 2 == 0, |it| it <= 20]), Some(32));
        assert_eq!(first(Contact::Silent, [|_| true, |it| it <= 50 && it % 10 == 0]), Some(77));
        assert_eq!(first(Contact::Lost, [|_| true, |it| it <= 20]), Some(140));
        let outage: [fn(u64) -> bool; 2] =
            [|it| !(20..100).contains(&it), |it| !(20..108).contains(&it)];
        assert_eq!(first(Contact::Silent, outage), None);
    }
}
