//! Finding, as events come, the stretches in which a rank does something other than training.
//!
//! Frames tell most of them. An evaluation in plain PyTorch has none of its own. It shows as a gap
//! between backward passes that has more batches than usual, or calls the model from another place.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::{BuildHasher as _, Hash as _, Hasher as _},
    mem,
    ops::Range,
};

use foldhash::{HashSet, fast::FixedState};
use systrace_recording::{
    Activity, Batch, Event, Frame, History, Inside, Language, Role,
    proto::{Pause, process::Part},
};

use crate::{catalog::Labeller, statistics::median};

/// Events come out of order by up to this much, as samples wait for their stacks.
const DELAY_NS: u64 = 1_000_000_000;
/// A pause that goes on is given out in parts of this length.
const PART_NS: u64 = 5_000_000_000;
/// What is usual is the median of this many steps, of which the second number must be known.
const STEPS: usize = 15;
const MIN_STEPS: usize = 3;
/// A gap is long if it takes twice as long as is usual, and this much more.
const LONG_GAP_NS: f64 = 50e6;
const MIN_STRAY_SAMPLES: u64 = 3;
const MAX_SITES: usize = 1024;

#[derive(Default)]
pub struct PauseFinder {
    labeller: Labeller,
    ranks: BTreeMap<u32, Rank>,
}

#[derive(Clone, Copy)]
enum Sign {
    /// `site` stands for the place from which the model is called, if it is.
    Sample {
        end_ns: u64,
        activity: Option<Activity>,
        site: Option<u64>,
    },
    /// A batch is fetched, or a forward pass begins.
    Batch {
        is_forward: bool,
    },
    Backward,
    AfterBackward,
    Update,
}

#[derive(Default)]
struct Rank {
    is_announced: bool,
    /// What has not waited for [`DELAY_NS`] yet.
    signs: Vec<(u64, Sign)>,
    settled_ns: u64,
    /// The pause that the latest samples' frames show.
    current: Option<(Activity, Range<u64>)>,
    gap: Option<Gap>,
    /// There has been a backward pass since the last update.
    has_backward: bool,
    /// When the last one began.
    backward_ns: Option<u64>,
    /// Its script trains as it is imported, so imports are no pause.
    trains_in_import: bool,
    /// For the latest steps: the length and the batches of their largest gaps. The last is not over.
    largest: VecDeque<[f64; 2]>,
    /// The places from which the model is called in gaps of the usual length.
    training_sites: HashSet<u64>,
}

/// The time since the last backward pass or update.
#[derive(Default)]
struct Gap {
    start_ns: u64,
    batches: u64,
    /// From the start of the first batch to that of the last, which is the one that trains.
    batch_times: Option<Range<u64>>,
    first_forward_ns: Option<u64>,
    /// The samples in calls of the model from places that are not known to train.
    strays: u64,
    stray_times: Option<Range<u64>>,
    stray_sites: HashSet<u64>,
    /// How far it has been given out.
    reported_ns: u64,
}

impl PauseFinder {
    /// Returns the pauses that have become certain. `history` has taken in the batch.
    pub fn see(&mut self, batch: &Batch, history: &History) -> Vec<Pause> {
        for event in batch.events.iter().chain(&batch.in_flight) {
            let process = history.processes.get(&event.process);
            let Some(process) = process.filter(|it| it.part() != Part::Worker) else { continue };
            if event.tid == history.ledger(process.id).last().map_or(process.pid, |row| row.tid) {
                let signs = self.signs(event);
                let rank = self.ranks.entry(process.id).or_default();
                rank.signs.extend(signs.into_iter().flatten());
            }
        }
        let mut pauses = Vec::new();
        self.ranks.retain(|&process, rank| {
            let is_over = batch.is_last
                || history.processes.get(&process).is_none_or(|it| it.exit_ns.is_some());
            let until_ns = if is_over { u64::MAX } else { batch.time_ns.saturating_sub(DELAY_NS) };
            rank.settle(until_ns, &mut |activity: Activity, times| {
                let (activity, Range { start: start_ns, end: end_ns }) = (activity.into(), times);
                pauses.push(Pause { process, activity, start_ns, end_ns });
            });
            !is_over
        });
        pauses
    }

    fn signs(&mut self, event: &Event) -> [Option<(u64, Sign)>; 2] {
        let (start, end) = (|it| Some((event.start_ns, it)), |it| Some((event.end_ns()?, it)));
        match event.role() {
            // A span in flight is listed again and again.
            Some(role @ (Role::Data | Role::Forward)) if event.end_ns().is_some() => {
                [start(Sign::Batch { is_forward: role == Role::Forward }), None]
            }
            Some(Role::Backward) => [start(Sign::Backward), end(Sign::AfterBackward)],
            Some(Role::Optimizer | Role::GradientReset) => [end(Sign::Update), None],
            _ => [self.sample(event).and_then(start), None],
        }
    }

    fn sample(&mut self, event: &Event) -> Option<Sign> {
        let (sample, stack) = (event.as_sample()?, event.stack.as_deref()?);
        let python = stack.iter().rev().filter(|frame| frame.lang == Language::Python);
        let (mut callers, mut site, mut activity) =
            (FixedState::default().build_hasher(), None, None);
        for frame in python {
            let labels = self.labeller.of_frame(frame);
            activity = activity.max(labels.activity);
            if labels.is_forward {
                site.get_or_insert(callers.finish());
            } else if site.is_none() {
                let Frame { function, line, .. } = frame;
                (function, line).hash(&mut callers);
            }
        }
        let waits_for_peers = event.inside() == Some(Inside::PeerWait);
        let end_ns = event.start_ns.saturating_add(sample.count.saturating_mul(sample.period_ns));
        Some(Sign::Sample { end_ns, activity, site: site.filter(|_| !waits_for_peers) })
    }
}

impl Rank {
    fn settle(&mut self, until_ns: u64, found: &mut dyn FnMut(Activity, Range<u64>)) {
        let mut due = Vec::from_iter(self.signs.extract_if(.., |(ns, _)| *ns <= until_ns));
        due.sort_by_key(|(time_ns, _)| *time_ns);
        let settled_ns = mem::replace(&mut self.settled_ns, until_ns);
        for (time_ns, sign) in due {
            match sign {
                Sign::Sample { end_ns, activity, site } => {
                    self.sample(time_ns..end_ns, activity, found);
                    let gap = self.gap.as_mut().zip(site);
                    gap.into_iter().for_each(|(gap, site)| {
                        gap.call(time_ns..end_ns, site, &self.training_sites)
                    });
                }
                Sign::Batch { is_forward } => {
                    self.gap.iter_mut().for_each(|gap| gap.batch(time_ns, is_forward))
                }
                Sign::Backward if time_ns <= settled_ns => {}
                Sign::Backward => {
                    self.has_backward = true;
                    self.trains_in_import |= self.is_importing_since_backward();
                    self.backward_ns = Some(time_ns);
                    self.close_gap(time_ns, found);
                }
                Sign::AfterBackward | Sign::Update => {
                    self.close_gap(time_ns, found);
                    self.gap = Some(Gap { start_ns: time_ns, ..Gap::default() });
                    if matches!(sign, Sign::Update) && mem::take(&mut self.has_backward) {
                        self.largest.push_back([0.0; 2]);
                        self.largest.drain(..self.largest.len().saturating_sub(STEPS + 1));
                    }
                }
            }
        }
        let least_ns = if until_ns == u64::MAX { 1 } else { PART_NS };
        if let Some((activity, times)) = &mut self.current
            && times.end - times.start >= least_ns
        {
            found(*activity, mem::replace(&mut times.start, times.end)..times.end);
        }
        self.report_evaluation(least_ns, found);
    }

    fn sample(
        &mut self,
        times: Range<u64>,
        activity: Option<Activity>,
        found: &mut dyn FnMut(Activity, Range<u64>),
    ) {
        if !mem::replace(&mut self.is_announced, true) {
            found(Activity::Training, times.start..times.start);
        }
        let activity = activity.filter(|it| *it != Activity::Startup || !self.trains_in_import);
        // A thread that waits for a CPU gets no sample, so only another kind of sample ends a pause.
        let ended = self.current.take_if(|(current, _)| Some(*current) != activity);
        ended.into_iter().filter(|(_, it)| !it.is_empty()).for_each(|(it, times)| found(it, times));
        if let Some(activity) = activity {
            let (_, known) = self.current.get_or_insert((activity, times.clone()));
            known.end = known.end.max(times.end);
        }
    }

    /// Whether one import has gone on through a whole step.
    fn is_importing_since_backward(&self) -> bool {
        self.current.as_ref().zip(self.backward_ns).is_some_and(|((activity, times), ns)| {
            *activity == Activity::Startup && times.start < ns && ns < times.end
        })
    }

    fn close_gap(&mut self, time_ns: u64, found: &mut dyn FnMut(Activity, Range<u64>)) {
        self.report_evaluation(1, found);
        let Some(gap) = self.gap.take() else { return };
        let length_ns = time_ns.saturating_sub(gap.start_ns) as f64;
        let is_usual = self.usual().is_none_or(|[usual_ns, _]| !is_long(length_ns, usual_ns));
        if is_usual && self.training_sites.len() < MAX_SITES {
            self.training_sites.extend(gap.stray_sites);
        }
        let [longest_ns, most] = self.largest.pop_back().unwrap_or_default();
        self.largest.push_back([longest_ns.max(length_ns), most.max(gap.batches as f64)]);
    }

    /// The length and the batches of a step's largest gap.
    fn usual(&self) -> Option<[f64; 2]> {
        let whole = self.largest.len().checked_sub(1).filter(|count| *count >= MIN_STEPS)?;
        Some([0, 1].map(|part| median(self.largest.iter().take(whole).map(|it| it[part]))))
    }

    /// Gives out what is new of an evaluation in the present gap, if that is at least so long.
    fn report_evaluation(&mut self, least_ns: u64, found: &mut dyn FnMut(Activity, Range<u64>)) {
        let Some(([usual_ns, usual_batches], gap)) = self.usual().zip(self.gap.as_mut()) else {
            return;
        };
        let by_batches = gap.batch_times.clone().filter(|times| {
            gap.batches as f64 > usual_batches + 2.0
                && gap.first_forward_ns.is_some_and(|ns| ns < times.end)
        });
        let has_strayed = gap.strays >= MIN_STRAY_SAMPLES && !self.training_sites.is_empty();
        let Some(times) = by_batches.or(gap.stray_times.clone().filter(|_| has_strayed)) else {
            return;
        };
        let start_ns = times.start.max(gap.reported_ns);
        if is_long(usual_ns + (times.end - times.start) as f64, usual_ns)
            && times.end >= start_ns.saturating_add(least_ns)
        {
            gap.reported_ns = times.end;
            found(Activity::Evaluation, start_ns..times.end);
        }
    }
}

impl Gap {
    fn batch(&mut self, time_ns: u64, is_forward: bool) {
        self.batches += 1;
        extend(&mut self.batch_times, time_ns..time_ns);
        self.first_forward_ns = self.first_forward_ns.or(is_forward.then_some(time_ns));
    }

    fn call(&mut self, times: Range<u64>, site: u64, training_sites: &HashSet<u64>) {
        self.first_forward_ns.get_or_insert(times.start);
        if !training_sites.contains(&site) {
            self.strays += 1;
            self.stray_sites.extend((self.stray_sites.len() < MAX_SITES).then_some(site));
            extend(&mut self.stray_times, times);
        }
    }
}

fn extend(known: &mut Option<Range<u64>>, times: Range<u64>) {
    let known = known.get_or_insert(times.clone());
    known.end = known.end.max(times.end);
}

fn is_long(gap_ns: f64, usual_ns: f64) -> bool {
    gap_ns > 2.0 * usual_ns + LONG_GAP_NS
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK_NS: u64 = 20_000_000;

    /// Each letter takes a tick: `d`ata, `f`orward, `e` for forward from another place, `b`ackward,
    /// `o`ptimizer, `c`heckpoint, and `.` for anything else. Returns it with pauses in capitals.
    fn mark(script: &str) -> String {
        let (mut rank, mut marked) = (Rank::default(), script.as_bytes().to_vec());
        for (tick, letter) in (1..).zip(script.chars()) {
            let (start_ns, end_ns) = (tick * TICK_NS, (tick + 1) * TICK_NS - 1);
            let site = "fe".find(letter).map(|it| it as u64);
            let activity = (letter == 'c').then_some(Activity::Checkpoint);
            rank.signs.push((start_ns, Sign::Sample { end_ns, activity, site }));
            rank.signs.extend(match letter {
                'd' => vec![(start_ns, Sign::Batch { is_forward: false })],
                'b' => vec![(start_ns, Sign::Backward), (end_ns, Sign::AfterBackward)],
                'o' => vec![(end_ns, Sign::Update)],
                _ => Vec::new(),
            });
        }
        rank.settle(u64::MAX, &mut |_, times| {
            let ticks = times.start.div_ceil(TICK_NS)..times.end.div_ceil(TICK_NS);
            ticks.for_each(|tick| marked[tick as usize - 1].make_ascii_uppercase());
        });
        String::from_utf8(marked).unwrap()
    }

    #[test]
    fn only_passes_that_train_nothing_are_an_evaluation() {
        for (shape, step, odd) in [
            ("a loader, and one function for both", "dfbo", "DFDFDFDFDFdfbo"),
            ("no loader", "fbo", "EE.EEEEEfbo"),
            ("a checkpoint", "dfbo", "CCCdfbo"),
            ("a slow forward pass", "dfbo", "dffffffffffffffbo"),
            ("a slow batch", "dfbo", "d...............fbo"),
            ("accumulation", "ddddfbfbfbfbo", "dddd...........fbfbfbfbo"),
            ("a pipeline", "dfdfdfdfbbbbo", "dfdfdfdfffffffffffffffbbbbo"),
            ("a teacher in each step", "deeeeefbo", "deeeeeeeeeeeeeeeeeeeeeeefbo"),
        ] {
            let expected = [&step.repeat(6), odd, step].concat();
            assert_eq!(mark(&expected.to_lowercase()), expected, "{shape}");
        }
    }
}
