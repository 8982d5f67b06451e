//! The recordings of a cluster as one source of events, and what is said only of a cluster.

use std::{borrow::Cow, ops::Range};

use systrace_recording::{
    Event, History, Kind, NodeRecording,
    cluster::{Basis, Cluster},
    in_parallel,
    proto::Process,
    words,
};

use super::{
    evidence::EvidenceSet,
    source::{EventSource, each_overlapping_event},
    usage::Usage,
};

const LISTED_HOSTS: usize = 4;
/// A clock that is further off is mentioned.
const NOTABLE_OFFSET_MS: f64 = 10.0;

pub struct ClusterSource<'a> {
    pub cluster: &'a Cluster,
    pub nodes: &'a [NodeRecording],
}

impl ClusterSource<'_> {
    fn original(&self, id: u32) -> (&NodeRecording, &Process) {
        let (node, own) = self.cluster.home(id);
        (&self.nodes[node], &self.nodes[node].processes[&own])
    }

    /// What is missing, and how the rest was lined up.
    pub fn gaps(&self) -> Vec<String> {
        let Cluster { members, missing, late, apart, duplicates, .. } = self.cluster;
        let of_ranks = [
            (missing, "in no recording, and may be at fault unseen"),
            (late, "recorded only from well after the others, and judged from then"),
            (apart, "recorded at another time, and judged apart"),
            (duplicates, "in more than one recording. The process that stepped last is judged"),
        ];
        let of_ranks = of_ranks.into_iter().filter(|(ranks, _)| !ranks.is_empty());
        let mut sentences = Vec::from_iter(
            of_ranks.map(|(it, what)| format!("{}: {what}", words::ranks(it.iter().copied()))),
        );
        let by_steps = "no collective was seen to end, so times are lined up only to about a step";
        let by_clock = "steps were too few or too regular to check the clock by, so it is trusted";
        for (basis, what) in [
            (Basis::Steps, by_steps),
            (Basis::WallClock, by_clock),
            (Basis::Nothing, "no whole step was seen, so the clock is trusted"),
        ] {
            let those = members.iter().filter(|member| member.basis == basis);
            let hosts = Vec::from_iter(those.map(|member| &*self.nodes[member.node].host));
            sentences.extend(
                (!hosts.is_empty())
                    .then(|| format!("{}: {what}", words::some_of(&hosts, LISTED_HOSTS))),
            );
        }
        let offset_ms =
            |member: &&systrace_recording::cluster::Member| member.clock_offset_ms.abs();
        let worst = members.iter().max_by(|one, other| offset_ms(one).total_cmp(&offset_ms(other)));
        let worst = worst.filter(|member| offset_ms(member) > NOTABLE_OFFSET_MS).map(|member| {
            let host = &self.nodes[member.node].host;
            format!(". The furthest off is {host}'s, by {:+.3} s", member.clock_offset_ms / 1e3)
        });
        let spread_ms = members.iter().filter_map(|member| member.spread_ms).max_by(f64::total_cmp);
        sentences.extend(spread_ms.map(|ms| {
            let worst = worst.unwrap_or_default();
            format!(
                "clocks are estimated from collectives, which then end within {ms:.2} ms{worst}"
            )
        }));
        sentences
    }
}

impl EventSource for ClusterSource<'_> {
    fn evidence(&self, rank: &Process, times: Range<u64>) -> Cow<'_, EvidenceSet> {
        let mut events = EvidenceSet::default();
        let ids = rank.rank.as_ref().and_then(|it| self.cluster.ranks.get(&it.number));
        let mut until_ns = u64::MAX;
        for &id in ids.into_iter().flatten() {
            let (node, process) = self.original(id);
            let begun_ns = node.unix_ns(node.origin.boottime_ns);
            let own_times = node.own_times(times.start..times.end.min(until_ns));
            each_overlapping_event(node, process, own_times, |mut event| {
                event.start_ns = node.unix_ns(event.start_ns);
                let is_own = event.process == process.id;
                event.process =
                    if is_own { rank.id } else { event.process.wrapping_add(id - process.id) };
                if let Kind::Span { end_ns, .. } = &mut event.kind {
                    // What was in flight as an earlier recording ended did not last.
                    let cut_ns = (id != rank.id).then_some(node.end_ns);
                    *end_ns = end_ns.or(cut_ns).map(|it| node.unix_ns(it));
                }
                events.add(&event);
            });
            until_ns = until_ns.min(begun_ns);
            if until_ns <= times.start {
                break;
            }
        }
        Cow::Owned(events)
    }

    fn evidence_of_each(&self, wanted: &[(&Process, Range<u64>)]) -> Vec<Cow<'_, EvidenceSet>> {
        let is_remote = wanted.iter().any(|(rank, _)| self.original(rank.id).0.is_remote());
        in_parallel(wanted, is_remote, |_, (rank, times)| self.evidence(rank, times.clone()))
    }

    fn neighbour_evidence(
        &self,
        rank: &Process,
        lead: &Process,
        times: Range<u64>,
    ) -> Cow<'_, EvidenceSet> {
        let ((node, _), mut events) = (self.original(rank.id), EvidenceSet::default());
        each_overlapping_event(node, lead, node.own_times(times), |event| {
            if let Kind::Instant { .. } | Kind::Sample = event.kind {
                events.add(&Event { start_ns: node.unix_ns(event.start_ns), ..event });
            }
        });
        Cow::Owned(events)
    }

    fn usage(&self, rank: &Process, times: Range<u64>) -> Usage {
        let (node, process) = self.original(rank.id);
        node.usage(process, node.own_times(times))
    }

    fn home(&self, id: u32) -> (&History, u32) {
        let (index, own) = self.cluster.home(id);
        (&self.nodes[index], own)
    }

    fn unix_ns(&self, time_ns: u64) -> u64 {
        time_ns
    }

    fn shared_time(&self, rank: &Process, time_ns: u64) -> u64 {
        self.original(rank.id).0.unix_ns(time_ns)
    }

    fn imported_times(&self, rank: &Process) -> Option<Range<u64>> {
        let (node, process) = self.original(rank.id);
        node.imported_times(process)
    }
}
