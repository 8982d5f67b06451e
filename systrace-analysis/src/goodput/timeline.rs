//! The steps and pauses of one launch of a job, on the wall clock.

use std::{collections::BTreeMap, ops::Range};

use systrace_recording::{
    Activity, Column, History,
    proto::{LedgerRow, Process},
};

use super::Goodput;
use crate::{Scope, intervals::Intervals, statistics::median};

/// What is usual for a step is the median of so many around it.
const NEIGHBOURS: usize = 101;
/// A step that takes this many times as long has stalled.
const STALL: f64 = 2.0;
/// Long waits for the device are routine if so many of those steps have one.
const MIN_DRAINS: usize = 2;
/// The first steps of a launch fill its caches.
const WARM_UP_STEPS: u64 = 3;
/// A rank that is younger than this when the recording begins may still be starting.
const STARTING_NS: u64 = 600_000_000_000;
/// A host that waits for room in its device's queue for this share of a step is ahead of it.
const AHEAD_SHARE: f64 = 0.1;

/// [`Self::add`] must be given some of its ranks in turn. All times are Unix times.
#[derive(Default)]
pub struct Timeline {
    /// From the start of its ranks or of the recording, to their end.
    pub times: Option<Range<u64>>,
    /// Those of the first rank that has any.
    pub steps: Vec<Step>,
    /// What any rank has done, as all wait for it.
    pauses: BTreeMap<Activity, Vec<Range<u64>>>,
    is_starting: bool,
    is_inference: bool,
}

pub struct Step {
    pub number: u64,
    pub times: Range<u64>,
    /// The longest that a rank waited for data, unless its device had work meanwhile.
    data_ns: u64,
    device_wait_ns: u64,
}

impl Timeline {
    pub fn add(&mut self, node: &History, rank: &Process, scope: &Scope) {
        let unix = |start_ns, end_ns| {
            let start_ns = node.unix_ns(start_ns);
            start_ns..node.unix_ns(end_ns).max(start_ns)
        };
        let rows =
            node.ledger(rank.id).iter().filter(|it| it.is_whole_step() && scope.has(node, it));
        self.is_inference |= node.inferring.contains(&rank.id);
        if self.steps.is_empty() {
            let step = |row: &LedgerRow| {
                Some(Step {
                    number: row.step?,
                    times: unix(row.start_ns, row.end_ns),
                    data_ns: 0,
                    device_wait_ns: row.ns(Column::DeviceWait),
                })
            };
            self.steps.extend(rows.clone().filter_map(step));
        }
        for row in rows {
            let found = self.steps.binary_search_by_key(&row.step, |step| Some(step.number));
            found
                .into_iter()
                .for_each(|it| self.steps[it].data_ns = self.steps[it].data_ns.max(data_ns(row)));
        }
        for pause in node.pauses_of(rank.id) {
            self.pauses
                .entry(pause.activity())
                .or_default()
                .push(unix(pause.start_ns, pause.end_ns));
        }
        // A rank that is older than the recording steps unseen until its probes are attached.
        let probes = node.statuses_of(rank.id).filter(|it| it.collector == "stages" && !it.late);
        let recorded_ns = probes.map(|it| it.since_ns).fold(node.origin.boottime_ns, u64::max);
        self.is_starting |= rank.start_ns.saturating_add(STARTING_NS) > recorded_ns;
        let own = unix(rank.start_ns.max(recorded_ns), rank.exit_ns.unwrap_or(node.end_ns));
        let known = self.times.take().unwrap_or(own.clone());
        let all = known.start.min(own.start).max(scope.since_ns)..known.end.max(own.end);
        self.times = Some(self.stepping_times().filter(|_| scope.steps.is_some()).unwrap_or(all));
    }

    pub fn stepping_times(&self) -> Option<Range<u64>> {
        Some(self.steps.first()?.times.start..self.steps.last()?.times.end)
    }

    /// No moment is in two of them.
    pub fn pauses(&self) -> Vec<(Activity, Intervals)> {
        let mut taken = Intervals::default();
        let own = |(&activity, all): (&Activity, &Vec<Range<u64>>)| {
            let own = Intervals::from_iter(all.iter().cloned()).without(&taken);
            taken = taken.iter().chain(own.iter()).cloned().collect();
            (activity, own)
        };
        self.pauses.iter().rev().map(own).collect()
    }

    /// `None` if it has no steps, so that nothing tells training from the rest.
    pub fn goodput(&self, is_hung: bool) -> Option<Goodput> {
        let (times, stepping, pauses) =
            (self.times.clone()?, self.stepping_times()?, self.pauses());
        let mut goodput = Goodput::default();
        if self.is_inference {
            let (before, after) = (times.start..stepping.start, stepping.end..times.end);
            let busy: f64 = self.steps.iter().map(|step| seconds(&step.times)).sum();
            goodput.add(Activity::Inference, busy);
            goodput.add(Activity::Idle, (seconds(&stepping) - busy).max(0.0));
            goodput.add(if is_hung { Activity::Stalled } else { Activity::Idle }, seconds(&after));
            // Its first calls come before its model is known, and are not timed.
            goodput.add(Activity::Other, seconds(&before));
            return Some(goodput);
        }
        let paused = |times: Range<u64>| {
            pauses.iter().map(move |(it, all)| (*it, all.ns_in(times.clone()) as f64 / 1e9))
        };
        let unpaused =
            |times: Range<u64>| seconds(&times) - paused(times).map(|(_, it)| it).sum::<f64>();

        let (mut usual, mut end_ns) = (Vec::new(), stepping.start);
        for steps in
            self.steps.chunks(self.steps.len().div_ceil(self.steps.len().div_ceil(NEIGHBOURS)))
        {
            let data = |step: &Step| step.data_ns as f64 / 1e9;
            let usual_work =
                median(steps.iter().map(|it| (unpaused(it.times.clone()) - data(it)).max(0.0)));
            let usual_data = median(steps.iter().map(data));
            // A host that synchronises every so many steps pays for all of them in one.
            let is_drain = |it: &Step| {
                2.0 * it.device_wait_ns as f64 / 1e9 > seconds(&it.times)
                    && seconds(&it.times) > STALL * usual_work
            };
            let has_drains = steps.iter().filter(|it| is_drain(it)).count() >= MIN_DRAINS;
            usual.push(usual_work + usual_data);
            for step in steps {
                let (own, skipped) =
                    (step.times.start.max(end_ns)..step.times.end, end_ns..step.times.start);
                end_ns = end_ns.max(own.end);
                goodput.add(Activity::Other, unpaused(skipped));
                let rest = unpaused(own.clone());
                let longest = paused(own).max_by(|one, other| one.1.total_cmp(&other.1));
                let longest = longest.filter(|(_, seconds)| *seconds > usual_work);
                // An evaluation fetches batches too.
                let data = if longest.is_some() { usual_data } else { data(step) }.min(rest);
                let excess = rest - data - usual_work;
                // Samples make a pause too long as often as too short, so it also gives time back.
                let excess = if longest.is_some() { excess } else { excess.max(0.0) };
                let odd = match longest {
                    // Samples miss a pause's edges, and the ranks meet again after it.
                    Some((activity, seconds)) if excess < seconds => activity,
                    _ if rest - data <= STALL * usual_work => Activity::Training,
                    _ if has_drains && is_drain(step) => Activity::Training,
                    _ if step.number < WARM_UP_STEPS && self.is_starting => Activity::Startup,
                    _ if self.pauses.is_empty() => Activity::Other,
                    _ => Activity::Stalled,
                };
                goodput.add(Activity::Data, data);
                goodput.add(odd, excess);
                goodput.add(Activity::Training, rest - data - excess);
            }
        }

        let before = if self.is_starting { Activity::Startup } else { Activity::Other };
        let after = if is_hung { Activity::Stalled } else { Activity::Other };
        let ends = [
            (times.start..stepping.start, before, usual[0]),
            (end_ns..times.end, after, usual[usual.len() - 1]),
        ];
        for (times, activity, step) in ends {
            // The steps at both ends are not seen whole.
            let rest = unpaused(times);
            goodput.add(Activity::Training, rest.min(step));
            goodput.add(activity, (rest - step).max(0.0));
        }
        let whole = times.start.min(stepping.start)..times.end.max(end_ns);
        paused(whole).for_each(|(activity, seconds)| goodput.add(activity, seconds));
        (goodput.seconds > 0.0).then_some(goodput)
    }
}

fn seconds(times: &Range<u64>) -> f64 {
    times.end.saturating_sub(times.start) as f64 / 1e9
}

fn data_ns(row: &LedgerRow) -> u64 {
    let is_ahead = row.full_queue_ns() as f64 >= AHEAD_SHARE * (row.end_ns - row.start_ns) as f64;
    if is_ahead { 0 } else { row.ns(Column::Data) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    #[test]
    fn a_pause_has_its_length_whether_samples_make_it_longer_or_shorter() {
        for sampled_ms in [41, 50, 59] {
            let (mut timeline, mut start_ns) = (Timeline::default(), 0);
            for number in 0..30 {
                let pause_ms = if number % 3 == 1 { 50 } else { 0 };
                let times = start_ns..start_ns + (20 + pause_ms) * MS;
                let pauses = timeline.pauses.entry(Activity::Generation).or_default();
                pauses.extend((pause_ms > 0).then_some(start_ns..start_ns + sampled_ms * MS));
                start_ns = times.end;
                timeline.steps.push(Step { number, times, data_ns: 0, device_wait_ns: 0 });
            }
            timeline.times = timeline.stepping_times();
            let seconds = timeline.goodput(false).unwrap().by_activity[&Activity::Generation];
            assert!((seconds - 0.5).abs() < 1e-9, "{seconds} s from {sampled_ms} ms");
        }
    }
}
