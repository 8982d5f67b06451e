//! What costs a job time and is no fault, and what to change.

mod cpus;
mod data;
mod device;
mod steps;

use itertools::Itertools as _;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use systrace_recording::{
    Activity, Column, Stack,
    words::{self, ms},
};

use crate::{
    Culprit, Finding,
    catalog::{Mistake, mistakes},
    goodput::timeline::Timeline,
    lines::{line, own_line},
    profile::{Moment, Profile, Stage, stack_of},
    statistics::mean,
};

/// The least that is worth a change, as a share of a step and in milliseconds.
const MIN_SHARE: f64 = 0.03;
const MIN_MS: f64 = 0.5;
/// Fewer samples are too rough a measure.
const MIN_SAMPLES: usize = 8;
const MAX_OPPORTUNITIES: usize = 6;

/// How the time that a mistake costs is found.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    #[default]
    Frames,
    FramesBetweenStages,
    WorkerStarts,
    TooFewWorkers,
    CostlyBatches,
    SlowStorage,
    TooManyThreads,
    TooManyWorkers,
    Confined,
    CpuQuota,
    PageFaults,
    RemoteDevice,
    LaunchBlocking,
    Reallocation,
    SyncInEachStep,
    UnalignedGc,
    ReduceForEachBatch,
    Recompiling,
    Checkpoints,
    Evaluation,
    Generation,
    OtherWaits,
    OtherWork,
}

/// A change that would make the job faster.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Opportunity {
    /// What it would save, where, and how.
    #[serde(flatten)]
    pub finding: Finding,
    /// The change's name in the catalog.
    pub fix: &'static str,
}

/// What is known of one launch of a job.
pub struct Sources<'a> {
    pub profiles: &'a [Profile],
    pub timeline: &'a Timeline,
    pub findings: &'a [Finding],
    /// Reads where a rank was during a pause of this kind.
    pub stack_in: &'a dyn Fn(Activity) -> Option<Stack>,
}

/// What one rank loses in a step.
#[derive(Default)]
struct Loss {
    ms: f64,
    stack: Option<Stack>,
    /// It goes on from the mistake's own words.
    detail: String,
}

/// What the job would gain in a step.
struct Gain<'a> {
    loss: Loss,
    /// The mean step that it is part of.
    step_ms: f64,
    /// Empty if all ranks are alike in it.
    ranks: Vec<&'a Profile>,
}

/// The largest first.
pub fn find(sources: &Sources<'_>) -> Vec<Opportunity> {
    let of_mistake = |(index, mistake): (usize, &'static Mistake)| {
        let is_large = |it: &Gain<'_>| it.loss.ms >= MIN_MS.max(MIN_SHARE * it.step_ms);
        // These two would say no more than the finding does.
        let is_told = move |it: &Gain<'_>| {
            let line = it.loss.stack.as_deref().and_then(own_line);
            matches!(mistake.measure, Measure::OtherWaits | Measure::OtherWork)
                && sources.findings.iter().any(|found| found.stack.first() == line)
        };
        let gains = gains(sources, index, mistake).into_iter().filter(is_large);
        gains.filter(move |it| !is_told(it)).map(move |it| it.describe(mistake))
    };
    let all = mistakes().iter().enumerate().flat_map(of_mistake);
    let all = all.sorted_by(|one, other| {
        other.finding.lost_ms_per_step.total_cmp(&one.finding.lost_ms_per_step)
    });
    all.take(MAX_OPPORTUNITIES).collect()
}

fn gains<'a>(sources: &Sources<'a>, index: usize, mistake: &Mistake) -> Vec<Gain<'a>> {
    let profiles = sources.profiles;
    let of_each =
        |measure: &dyn Fn(&Profile) -> Option<Loss>| Vec::from_iter(Gain::of(profiles, measure));
    let of_pauses = |activity, least| Vec::from_iter(steps::pauses(sources, activity, least));
    let is_its = |it: &Moment| it.labels.mistake == Some(index) && is_own_cost(it);
    match mistake.measure {
        Measure::Frames => of_each(&|it| Loss::at(it, is_its)),
        Measure::FramesBetweenStages => {
            of_each(&|it| Loss::at(it, |moment| is_its(moment) && moment.stage == Stage::Other))
        }
        Measure::WorkerStarts => of_each(&|it| data::worker_starts(it, index)),
        Measure::TooFewWorkers => of_each(&data::too_few_workers),
        Measure::CostlyBatches => of_each(&data::costly_batches),
        Measure::SlowStorage => of_each(&data::slow_storage),
        Measure::TooManyThreads => of_each(&cpus::too_many_threads),
        Measure::TooManyWorkers => of_each(&cpus::too_many_workers),
        Measure::Confined => of_each(&cpus::confined),
        Measure::CpuQuota => of_each(&cpus::quota),
        Measure::PageFaults => of_each(&cpus::page_faults),
        Measure::RemoteDevice => of_each(&device::remote_device),
        Measure::LaunchBlocking => of_each(&device::launch_blocking),
        Measure::Reallocation => of_each(&|it| device::reallocation(it, index)),
        Measure::SyncInEachStep => of_each(&steps::sync_in_each_step),
        Measure::ReduceForEachBatch => of_each(&steps::reduce_for_each_batch),
        Measure::UnalignedGc => Vec::from_iter(steps::unaligned_gc(profiles)),
        Measure::Recompiling => of_pauses(Activity::Compile, 4),
        Measure::Checkpoints => of_pauses(Activity::Checkpoint, 2),
        Measure::Evaluation => of_pauses(Activity::Evaluation, 2),
        Measure::Generation => of_pauses(Activity::Generation, 2),
        Measure::OtherWaits => by_line(profiles, &steps::is_other_wait, &steps::awaited),
        Measure::OtherWork => by_line(profiles, &steps::is_other_work, &|_, _| String::new()),
    }
}

/// A gain for each line that has moments of which `is_it` holds.
fn by_line<'a>(
    profiles: &'a [Profile],
    is_it: &dyn Fn(&Moment) -> bool,
    detail: &dyn Fn(&Profile, &[&Moment]) -> String,
) -> Vec<Gain<'a>> {
    let is_unclaimed = |it: &Moment| it.labels.mistake.is_none() && is_own_cost(it) && is_it(it);
    let moments = profiles.iter().flat_map(|it| &it.moments).filter(|it| is_unclaimed(it));
    let lines = moments.filter_map(|it| own_line(it.stack.as_deref()?)).counts();
    let lines = lines.into_iter().filter(|(_, count)| *count >= MIN_SAMPLES).map(|(line, _)| line);
    let gain = |line| {
        let is_there =
            |it: &Moment| is_unclaimed(it) && it.stack.as_deref().and_then(own_line) == Some(line);
        Gain::of(profiles, &|profile| {
            let there = profile.moments.iter().filter(|it| is_there(it)).collect_vec();
            Some(Loss { detail: detail(profile, &there), ..Loss::at(profile, is_there)? })
        })
    };
    lines.sorted_by_key(|line| (&line.file, line.line)).filter_map(gain).collect()
}

/// Whether it is neither hidden behind the device nor part of a pause.
fn is_own_cost(moment: &Moment) -> bool {
    !moment.is_hidden && moment.labels.activity <= Some(Activity::Startup)
}

impl Loss {
    /// The time of those moments, if they are enough to go by.
    fn at(profile: &Profile, is_it: impl Fn(&Moment) -> bool) -> Option<Self> {
        let moments = profile.moments.iter().filter(|it| is_it(it)).collect_vec();
        let seen = moments.iter().filter(|it| !it.has_borrowed_labels).count();
        let moments = (seen >= MIN_SAMPLES).then(|| moments.iter().copied())?;
        Some(Self {
            ms: profile.ms_of(moments.clone()),
            stack: stack_of(moments),
            ..Self::default()
        })
    }
}

impl<'a> Gain<'a> {
    /// A step is as long as its busiest rank needs, so what a rank loses while it would wait for
    /// another anyway is no gain.
    fn of(profiles: &'a [Profile], measure: &dyn Fn(&Profile) -> Option<Loss>) -> Option<Self> {
        let losses = profiles.iter().map(|it| (it, measure(it).unwrap_or_default())).collect_vec();
        let busy_ms = |it: &Profile| it.step_ms() - it.column_ms(Column::PeerWait);
        let longest = |without: f64| {
            losses.iter().map(|(it, loss)| busy_ms(it) - without * loss.ms).fold(0.0, f64::max)
        };
        let most_ms = losses.iter().map(|(_, loss)| loss.ms).fold(0.0, f64::max);
        let ranks =
            losses.iter().filter(|(_, loss)| loss.ms >= most_ms / 2.0).map(|it| it.0).collect_vec();
        let is_everywhere = ranks.len() == profiles.len();
        let ms = match () {
            () if is_everywhere => mean(losses.iter().map(|(_, loss)| loss.ms)),
            // On a device, a rank's wait for the others is part of its wait for that device.
            () if profiles.iter().any(Profile::runs_ahead) => most_ms,
            () => longest(0.0) - longest(1.0),
        };
        let (_, loss) = losses.into_iter().find(|(_, loss)| loss.ms == most_ms)?;
        Some(Self {
            loss: Loss { ms, ..loss },
            step_ms: mean(profiles.iter().map(Profile::step_ms)),
            ranks: if is_everywhere { Vec::new() } else { ranks },
        })
    }

    fn describe(self, mistake: &'static Mistake) -> Opportunity {
        let Self { loss: Loss { ms: lost_ms, stack, detail }, step_ms, ranks } = self;
        let culprit = |it: &&Profile| Culprit {
            rank: it.rank.rank_number(),
            host: it.host.clone(),
            pid: it.rank.pid,
        };
        let numbers = ranks.iter().filter_map(|it| it.rank.rank_number()).collect_vec();
        let who = (!numbers.is_empty()).then(|| format!("{}: ", words::ranks(numbers.clone())));
        let at = stack.as_ref().map(|stack| format!(", at {}", line(Some(stack))));
        let (bound, share) =
            (if mistake.at_most { "up to " } else { "" }, 100.0 * lost_ms / step_ms);
        let mut finding = Finding {
            cause: mistake.cause,
            ranks: numbers,
            culprits: ranks.iter().map(culprit).collect(),
            lost_ms_per_step: lost_ms,
            headline: format!("{bound}{} ms of each step ({share:.0}%)", ms(lost_ms)),
            summary: format!(
                "{}{}{detail}{}",
                who.unwrap_or_default(),
                mistake.what,
                at.unwrap_or_default()
            ),
            advice: mistake.advice.clone(),
            action: crate::Action::FixCode,
            ..Finding::default()
        };
        finding.point_at(stack.as_deref().unwrap_or_default());
        Opportunity { finding, fix: &mistake.fix }
    }
}
