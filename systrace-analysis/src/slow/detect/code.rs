//! Code that takes a larger share of a rank's samples than of its peers', or than it did.
//!
//! A slower CPU leaves those shares as they are. So this sees a few percent of new work on a machine
//! whose speed drifts by far more.

use std::{collections::BTreeMap, ops::Range};

use foldhash::HashMap;
use systrace_recording::Frame;

use super::{Against, Episode, Stretch, baseline, stretches};
use crate::{
    job_view::JobView,
    slow::{
        limits::{MIN_COST, MIN_STEPS, significance},
        model::{Metric, Table},
        samples::{CODES, MIN_RATIO, RankSteps},
    },
    statistics::sample,
    statistics::{share, standard_errors},
};

/// Reading events takes time, so only this many ranks are searched, each against this many peers.
pub const MAX_SUSPECTS: usize = 8;
const MAX_PEERS: usize = 3;
/// One sample in a step is no burst, however regularly the sampler and the steps meet.
pub const MIN_BURST_MS: f64 = 30.0;
/// Code with fewer samples cannot be significant.
const MIN_SAMPLES: f64 = 10.0;
/// How many standard errors it takes to say that an episode began or ended.
const EDGE_SIGNIFICANCE: f64 = 4.0;

/// How many samples each step has, from the first that is read.
type Counts = Vec<f64>;
/// The index of a way to tell code apart, and the code.
type Key = (usize, Option<Frame>);

/// The samples of some ranks while they ran.
#[derive(Default)]
struct Profile {
    first_step: usize,
    all: Counts,
    by_code: HashMap<Key, Counts>,
}

pub struct Search<'a> {
    table: &'a Table<'a>,
    suspects: Vec<(usize, Vec<usize>)>,
    profiles: BTreeMap<usize, Profile>,
    /// The steps that have samples.
    pub steps: Range<usize>,
}

impl<'a> Search<'a> {
    /// `suspects` has all ranks, the likeliest first.
    pub fn new(job: &JobView<'_>, table: &'a Table<'a>, suspects: &[usize]) -> Self {
        let suspects = &suspects[..suspects.len().min(MAX_SUSPECTS)];
        let peers_of = |&rank: &usize| {
            let others = Vec::from_iter(table.peers.sample_beside(rank));
            let cleared =
                Vec::from_iter(others.iter().copied().filter(|it| !suspects.contains(it)));
            let peers = if cleared.len() >= MAX_PEERS {
                sample(&cleared, MAX_PEERS)
            } else {
                sample(&others, MAX_SUSPECTS)
            };
            (rank, peers.collect())
        };
        let suspects: Vec<(usize, Vec<usize>)> = suspects.iter().map(peers_of).collect();
        let first_read =
            RankSteps::latest(table, 0, table.judged.clone().collect()).first().copied();
        let read = first_read.unwrap_or(table.judged.end)..table.judged.end;
        let mut profiles = BTreeMap::new();
        for &rank in suspects.iter().flat_map(|(rank, peers)| peers.iter().chain([rank])) {
            profiles.entry(rank).or_insert_with(|| Profile::of(job, table, rank, read.clone()));
        }
        let first =
            |it: &Profile| Some(it.first_step + it.all.iter().position(|&count| count > 0.0)?);
        let start = profiles.values().filter_map(first).max().unwrap_or(table.judged.end);
        Self { table, suspects, profiles, steps: start..table.judged.end }
    }

    /// The episodes in which one rank runs code that its peers hardly do.
    pub fn against_peers(&self) -> Vec<Episode> {
        let mut found = Vec::new();
        for (rank, peers) in self.suspects.iter().filter(|(_, peers)| !peers.is_empty()) {
            let (own, theirs) = (&self.profiles[rank], self.pooled(peers.iter()));
            for code in own.by_code.keys() {
                let reference = |steps: &Range<usize>| theirs.count(code, steps.clone());
                let (usual, whole) = (reference(&self.steps), own.count(code, self.steps.clone()));
                if whole.0 < MIN_SAMPLES
                    || share(whole) < MIN_RATIO / 2.0 * share(usual)
                    || usual.1 == 0.0
                {
                    continue;
                }
                for steps in self.stretches(*rank, own, code, share(usual)) {
                    let before = self.steps.start..steps.start;
                    let start = if own.differs(code, &steps, before) {
                        steps.start
                    } else {
                        self.steps.start
                    };
                    let steps = start..steps.end;
                    let excess = self.excess(own.count(code, steps.clone()), reference(&steps));
                    let episode = self.episode(*rank, Against::Peers, steps, excess);
                    found.extend(episode.map(|it| Episode { ranks: vec![*rank], ..it }));
                }
            }
        }
        largest_first(found)
    }

    /// The episodes in which the ranks run code that they hardly did before.
    pub fn against_past(&self) -> Vec<Episode> {
        let (rank, all) = (self.suspects[0].0, self.pooled(self.profiles.keys()));
        let first = self.steps.start
            ..self.steps.start + (self.steps.len() / 8).max(MIN_STEPS).min(self.steps.len());
        let mut found = Vec::new();
        for code in all.by_code.keys() {
            let (at_first, whole) =
                (all.count(code, first.clone()), all.count(code, self.steps.clone()));
            if whole.0 < MIN_SAMPLES || share(whole) <= share(at_first) {
                continue;
            }
            for steps in self.stretches(rank, &all, code, share(at_first)) {
                let before = self.steps.start..steps.start;
                let excess =
                    self.excess(all.count(code, steps.clone()), all.count(code, before.clone()));
                let slowest = before
                    .clone()
                    .map(|it| self.table.value(Metric::RUNNING, self.table.slowest[it], it));
                let against = Against::Past(super::mean(slowest));
                found.extend(
                    self.episode(rank, against, steps, excess)
                        .filter(|_| before.len() >= MIN_STEPS),
                );
            }
        }
        largest_first(found)
    }

    /// The least milliseconds of new code in each step that would be significant on one rank.
    pub fn least_visible_ms(&self) -> Option<f64> {
        let (rank, peers) = self.suspects.first()?;
        let count = |rank| self.profiles[rank].sum(&self.profiles[rank].all, &self.steps);
        let (own, theirs) = (count(rank), peers.iter().map(count).sum::<f64>());
        let theirs = if peers.is_empty() { own } else { theirs };
        let needed = self.limit().powi(2) / (2.0 * (1.0 + theirs / own).ln());
        (own > needed)
            .then(|| needed / own * self.table.mean(Metric::RUNNING, *rank, self.steps.clone()))
    }

    fn limit(&self) -> f64 {
        significance(self.suspects.len(), MIN_STEPS * 4)
    }

    fn pooled<'b>(&self, ranks: impl Iterator<Item = &'b usize>) -> Profile {
        let add = |sum: &mut Counts, more: &Counts| {
            sum.resize(more.len(), 0.0);
            sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
        };
        let mut pooled = Profile::default();
        for profile in ranks.map(|rank| &self.profiles[rank]) {
            pooled.first_step = profile.first_step;
            add(&mut pooled.all, &profile.all);
            for (code, counts) in &profile.by_code {
                add(pooled.by_code.entry(code.clone()).or_default(), counts);
            }
        }
        pooled
    }

    /// Where some code has more than the `usual` share of a profile. One ends only where enough later
    /// samples show that.
    fn stretches(
        &self,
        rank: usize,
        profile: &Profile,
        code: &Key,
        usual: f64,
    ) -> Vec<Range<usize>> {
        let (all, counts) = (self.steps.clone(), &profile.by_code[code]);
        let running_ms = self.table.mean(Metric::RUNNING, rank, all.clone()) * all.len() as f64;
        let sample_ms = running_ms / profile.sum(&profile.all, &all);
        let excess_ms = all
            .clone()
            .map(|step| step - profile.first_step)
            .map(|it| (counts[it] - usual * profile.all[it]) * sample_ms);
        let to_its_end = |Stretch { steps, .. }| {
            let is_over = profile.differs(code, &steps, steps.end..all.end);
            steps.start..if is_over { steps.end } else { all.end }
        };
        stretches(self.table, Metric::RUNNING, &Vec::from_iter(excess_ms), &all)
            .into_iter()
            .filter(|it| it.period.is_none())
            .map(to_its_end)
            .collect()
    }

    /// By how much the share of some code is larger `inside` than `outside`, if significantly so.
    /// Each has the count of the code's samples and of all.
    fn excess(&self, inside: (f64, f64), outside: (f64, f64)) -> Option<f64> {
        let odds = |it| share(it) / (1.0 - share(it)).max(f64::EPSILON);
        let is_significant = standard_errors(inside, outside) >= self.limit();
        (is_significant && odds(inside) >= MIN_RATIO * odds(outside))
            .then(|| (share(inside) - share(outside)) / (1.0 - share(outside)))
    }

    fn episode(
        &self,
        rank: usize,
        against: Against,
        steps: Range<usize>,
        excess: Option<f64>,
    ) -> Option<Episode> {
        let table = self.table;
        let excess_ms = excess? * table.mean(Metric::RUNNING, rank, steps.clone());
        let began_unseen = steps.start == self.steps.start;
        (excess_ms >= MIN_COST * table.step_ms(steps.clone())).then(|| Episode {
            baseline: baseline(table, &steps, |step| self.steps.contains(&step)),
            is_significant: false,
            began_unseen,
            ..Episode::new(table, Metric::RUNNING, against, steps, excess_ms)
        })
    }
}

impl Profile {
    fn of(job: &JobView<'_>, table: &Table<'_>, rank: usize, steps: Range<usize>) -> Self {
        let empty = || vec![0.0; steps.len()];
        let mut profile = Self { first_step: steps.start, all: empty(), ..Self::default() };
        let Some(examined) = RankSteps::read(job, table, rank, steps.clone().collect()) else {
            return profile;
        };
        // Stacks are shared, and going by their addresses spares hashing all their text.
        let mut by_stack = HashMap::default();
        for (step, stack, count) in examined.samples(Some(false)) {
            let step = step - steps.start;
            profile.all[step] += count as f64;
            by_stack.entry(stack.as_ptr()).or_insert((stack, Vec::new())).1.push((step, count));
        }
        for (stack, samples) in by_stack.into_values() {
            for (way, code) in CODES.iter().enumerate() {
                let counts = profile.by_code.entry((way, code(stack))).or_insert_with(empty);
                samples.iter().for_each(|&(step, count)| counts[step] += count as f64);
            }
        }
        profile
    }

    /// Whether `code` is clearly rarer `outside` an episode than `inside`.
    fn differs(&self, code: &Key, inside: &Range<usize>, outside: Range<usize>) -> bool {
        standard_errors(self.count(code, inside.clone()), self.count(code, outside))
            >= EDGE_SIGNIFICANCE
    }

    /// The number of samples in `steps` that are of `code`, and of all.
    fn count(&self, code: &Key, steps: Range<usize>) -> (f64, f64) {
        (self.by_code.get(code).map_or(0.0, |it| self.sum(it, &steps)), self.sum(&self.all, &steps))
    }

    fn sum(&self, counts: &Counts, steps: &Range<usize>) -> f64 {
        counts[steps.start - self.first_step..steps.end - self.first_step].iter().sum()
    }
}

fn largest_first(mut episodes: Vec<Episode>) -> Vec<Episode> {
    episodes.sort_by(|one, other| {
        other.total_ms().total_cmp(&one.total_ms()).then(one.steps.start.cmp(&other.steps.start))
    });
    episodes
}
