//! The recordings of a cluster as one witness, and what is said only of a cluster.

use std::{borrow::Cow, ops::Range};

use systrace_recording::{
    Job, Kind,
    cluster::{Basis, Cluster},
    device::Usage,
    proto::Process,
    words,
};

use super::{
    Cause, Verdict,
    clues::Clues,
    cohort::Cohort,
    witness::{Grower, Witness},
};

const LISTED_HOSTS: usize = 4;
/// A clock that is further off is worth a word.
const NOTABLE_OFFSET_MS: f64 = 10.0;

pub struct Joined<'a> {
    pub cluster: &'a Cluster,
    pub jobs: &'a [Job],
}

impl Joined<'_> {
    fn original(&self, id: u32) -> (&Job, &Process) {
        let (job, own) = self.cluster.home(id);
        (&self.jobs[job], &self.jobs[job].processes[&own])
    }

    /// What is missing, and how the rest was lined up.
    pub fn gaps(&self) -> Vec<String> {
        let Cluster { nodes, missing, late, apart, duplicates, .. } = self.cluster;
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
        for (basis, what) in [
            (
                Basis::Steps,
                "no collective was seen to end, so times are lined up only to about a step",
            ),
            (
                Basis::WallClock,
                "steps were too few or too regular to check the clock by, so it is trusted",
            ),
            (Basis::Nothing, "no whole step was seen, so the clock is trusted"),
        ] {
            let those = nodes.iter().filter(|node| node.basis == basis);
            let hosts = Vec::from_iter(those.map(|node| &*self.jobs[node.job].host));
            sentences.extend(
                (!hosts.is_empty())
                    .then(|| format!("{}: {what}", words::some_of(&hosts, LISTED_HOSTS))),
            );
        }
        let offset_ms = |node: &&systrace_recording::cluster::Node| node.clock_offset_ms.abs();
        let worst = nodes.iter().max_by(|one, other| offset_ms(one).total_cmp(&offset_ms(other)));
        let worst = worst.filter(|node| offset_ms(node) > NOTABLE_OFFSET_MS).map(|node| {
            let host = &self.jobs[node.job].host;
            format!(". The furthest off is {host}'s, by {:+.3} s", node.clock_offset_ms / 1e3)
        });
        let spread_ms = nodes.iter().filter_map(|node| node.spread_ms).max_by(f64::total_cmp);
        sentences.extend(spread_ms.map(|ms| {
            let worst = worst.unwrap_or_default();
            format!(
                "clocks are estimated from collectives, which then end within {ms:.2} ms{worst}"
            )
        }));
        sentences
    }
}

/// Says which ranks' recordings stop early. If nothing else explains a hang, their node may be down.
pub fn mention_silent(cohort: &Cohort<'_>, silent: &[&Process], verdict: &mut Verdict) {
    let Some(last_ns) = silent.iter().map(|rank| cohort.heard_until(rank)).max() else { return };
    let (who, clock) = (cohort.introduce(silent), cohort.clock(last_ns));
    let sentence =
        format!("{who}: recorded only until {clock}, so a hang or an exit there is not seen");
    let is_unexplained =
        |it: &&mut super::Finding| it.culprits.is_empty() && it.cause >= Cause::Hang;
    let is_cut_off = silent.iter().any(|rank| !cohort.home(rank.id).0.finished);
    if let Some(finding) = verdict.findings.iter_mut().find(is_unexplained).filter(|_| is_cut_off) {
        finding.evidence.insert(0, format!("the recording of {who} breaks off at {clock}"));
        finding.advice = format!("see whether that node is down. If not, {}", finding.advice);
    }
    verdict.unseen.push(sentence);
}

impl Witness for Joined<'_> {
    fn clues(&self, rank: &Process, times: Range<u64>) -> Cow<'_, Clues> {
        let mut clues = Clues::default();
        let ids = rank.rank.as_ref().and_then(|it| self.cluster.ranks.get(&it.number));
        let mut until_ns = u64::MAX;
        for &id in ids.into_iter().flatten() {
            let (job, process) = self.original(id);
            let begun_ns = job.unix_ns(job.origin.boottime_ns);
            job.each_clue(process, job.own_times(times.start..times.end.min(until_ns)), |event| {
                let mut event = event.clone();
                event.start_ns = job.unix_ns(event.start_ns);
                let is_own = event.process == process.id;
                event.process =
                    if is_own { rank.id } else { event.process.wrapping_add(id - process.id) };
                if let Kind::Span { end_ns, .. } = &mut event.kind {
                    // What was in flight as an earlier recording ended did not last.
                    let cut_ns = (id != rank.id).then_some(job.end_ns);
                    *end_ns = end_ns.or(cut_ns).map(|it| job.unix_ns(it));
                }
                clues.add(&event);
            });
            until_ns = until_ns.min(begun_ns);
            if until_ns <= times.start {
                break;
            }
        }
        Cow::Owned(clues)
    }

    /// Leaks are found node by node.
    fn grower(&self, _: &Process, _: &str) -> Option<Grower> {
        None
    }

    fn usage(&self, rank: &Process, times: Range<u64>) -> Usage {
        let (job, process) = self.original(rank.id);
        job.usage(process, job.own_times(times))
    }

    fn home(&self, id: u32) -> Option<(&Job, u32)> {
        let (job, own) = self.cluster.home(id);
        Some((&self.jobs[job], own))
    }
}
