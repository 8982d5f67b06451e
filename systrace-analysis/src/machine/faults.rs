//! The faults of the machine that concern one job, with all the records of each together.

use std::{collections::BTreeMap, ops::Range, ptr};

use systrace_recording::{
    fault::{OF_ANOTHER_PROCESS, REPEAT_NS, SHARED},
    proto::Process,
};

use crate::{
    FaultyPart,
    catalog::{self, Effect, KnownFault},
    job_view::JobView,
};

const SECOND: u64 = 1_000_000_000;
/// A fault is found this long before or after the steps that it slows.
const SLACK_NS: u64 = 4 * SECOND;
/// A fault is new if it comes so many times as often as in this much time before.
const NEW_RATIO: f64 = 3.0;
const EARLIER_NS: u64 = 60 * SECOND;

pub struct MachineFault<'a> {
    pub known: &'static KnownFault,
    pub part: FaultyPart,
    pub detail: &'a str,
    /// Those that it hit. Empty if it may concern all on its node.
    pub ranks: Vec<&'a Process>,
    /// By Unix time, the count of each record.
    pub records: BTreeMap<u64, u64>,
}

impl<'a> MachineFault<'a> {
    /// In the order in which they began.
    pub fn all(job: &JobView<'a>) -> Vec<Self> {
        let mut all = BTreeMap::<_, Self>::new();
        let homes = Vec::from_iter(job.ranks.iter().map(|&rank| (job.home(rank.id), rank)));
        for here in homes.chunk_by(|(one, _), (next, _)| ptr::eq(one.0, next.0)) {
            let node = here[0].0.0;
            let own = || here.iter().filter_map(|((_, id), _)| node.processes.get(id));
            let start_ns = own().map(|it| it.start_ns).min().unwrap_or(0);
            let end_ns =
                own().map(|it| it.exit_ns.map_or(u64::MAX, |ns| ns.saturating_add(SLACK_NS))).max();
            for fault in node
                .faults
                .iter()
                .filter(|it| (start_ns..end_ns.unwrap_or(0)).contains(&it.time_ns))
            {
                let lead = node.processes.get(&fault.process).map(|it| it.lead);
                let rank =
                    here.iter().find(|((_, id), _)| Some(*id) == lead).map(|(_, rank)| *rank);
                let Some(known) =
                    catalog::fault(&fault.name).filter(|_| rank.is_some() || fault.process == 0)
                else {
                    continue;
                };
                let is_anothers = fault.detail == OF_ANOTHER_PROCESS;
                if is_anothers && known.effect == Some(Effect::Application) {
                    continue;
                }
                let detail = if is_anothers { "" } else { &*fault.detail };
                let its = all.entry((&node.host, &fault.part, &fault.name, detail)).or_insert_with(
                    || {
                        let part = FaultyPart {
                            host: node.host.clone(),
                            part: fault.part.clone(),
                            fault: fault.name.clone(),
                        };
                        Self { known, part, detail, ranks: Vec::new(), records: BTreeMap::new() }
                    },
                );
                its.ranks.extend(rank.filter(|rank| its.ranks.iter().all(|it| it.id != rank.id)));
                // Each user of a device has a record of the same error.
                let count = its.records.entry(node.unix_ns(fault.time_ns)).or_default();
                *count = fault.count.max(*count);
            }
        }
        let mut all = Vec::from_iter(all.into_values());
        all.sort_by_key(Self::since_ns);
        all
    }

    pub fn since_ns(&self) -> u64 {
        self.records.keys().next().copied().unwrap_or(0)
    }

    pub fn has(&self, effect: Effect) -> bool {
        self.known.effect == Some(effect)
    }

    pub fn is_in(&self, times: Range<u64>) -> bool {
        self.records.keys().any(|it| times.contains(it))
    }

    /// Whether it goes on through `times`, which are Unix times.
    pub fn lasts_through(&self, times: &Range<u64>) -> bool {
        let from_ns = times.start.saturating_sub(REPEAT_NS);
        let count = self.records.keys().filter(|it| (from_ns..times.end).contains(it)).count();
        count as u64 > times.end.saturating_sub(times.start) / (3 * REPEAT_NS)
    }

    /// Whether it came much less often before `times`, back to the Unix time `earliest_ns`.
    pub fn begins_with(&self, times: &Range<u64>, earliest_ns: u64) -> bool {
        let start_ns = times.start.saturating_sub(SLACK_NS);
        let rate = |times: Range<u64>| {
            let records = self.records.iter().filter(|(ns, _)| times.contains(ns));
            let sum: f64 = records.map(|(_, &count)| count.max(1) as f64).sum();
            sum / times.end.saturating_sub(times.start).max(1) as f64
        };
        // Another job takes a device a good while before it gives that any work.
        let came_during = (earliest_ns
            .saturating_add(SLACK_NS)
            .max(times.start.saturating_sub(EARLIER_NS))..times.start)
            .contains(&self.since_ns());
        came_during && self.part.fault == SHARED
            || self.is_in(start_ns..times.start.saturating_add(REPEAT_NS))
                && rate(start_ns..times.end)
                    > NEW_RATIO
                        * rate(earliest_ns.max(start_ns.saturating_sub(EARLIER_NS))..start_ns)
    }

    /// Such as `device 2 (0000:9b:00.0) on n1 has had an error on an NVLink (Xid 74, 3 times)`.
    pub fn in_words(&self) -> String {
        let FaultyPart { host, part, fault } = &self.part;
        let count = self.records.values().fold(0, |sum: u64, it| sum.saturating_add(*it));
        let is_a_code = fault.contains(|letter: char| letter.is_ascii_digit());
        let more = [
            is_a_code.then(|| fault.clone()),
            Some(self.detail.to_owned()).filter(|it| !it.is_empty()),
            (count > 1).then(|| format!("{count} times")),
        ];
        let more = Vec::from_iter(more.into_iter().flatten()).join(", ");
        let more = if more.is_empty() { more } else { format!(" ({more})") };
        format!("{part}, on {host}, {}{more}", self.known.what)
    }
}
