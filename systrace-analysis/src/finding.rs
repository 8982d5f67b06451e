//! What a diagnosis says.

use std::{collections::BTreeMap, fmt, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use systrace_recording::{Frame, Printable, Stack, proto::Resource, words};

use super::{FailureKind, Goodput, Layout};

/// How a job is doing. The later ones are worse.
#[derive(Clone, Copy, Debug, Default, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// Nothing was found in what was checked.
    #[default]
    Healthy,
    /// Nothing was found, but too little was seen to call it healthy.
    Unknown,
    /// A signal from outside has ended it.
    Stopped,
    /// It is slow, or leaks.
    Degraded,
    /// It makes no more steps.
    Hung,
    /// A rank has died.
    Failed,
}

/// What a finding blames.
#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, Ord, PartialEq, PartialOrd, Serialize,
)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "`title` says what each is")]
pub enum Cause {
    Gc,
    Gil,
    Lock,
    Data,
    Io,
    Paging,
    CpuContention,
    Compute,
    Device,
    Network,
    Hardware,
    Imbalance,
    Exhaustion,
    Leak,
    Hang,
    RankExit,
    #[default]
    Unknown,
}

impl Cause {
    /// The cause as a report words it.
    pub fn title(self) -> &'static str {
        match self {
            Self::Gc => "Python GC",
            Self::Gil => "GIL waits",
            Self::Lock => "lock waits",
            Self::Data => "data loading",
            Self::Io => "file I/O",
            Self::Paging => "paging",
            Self::CpuContention => "CPU contention",
            Self::Compute => "compute",
            Self::Device => "a slow device",
            Self::Network => "the network",
            Self::Hardware => "the host's hardware",
            Self::Imbalance => "uneven work",
            Self::Exhaustion => "running out of a resource",
            Self::Leak => "memory growth",
            Self::Hang => "a hang",
            Self::RankExit => "an exit",
            Self::Unknown => "an unknown cause",
        }
    }

    /// What helps against it, unless more is known.
    pub(crate) fn action(self) -> Action {
        use Cause::{Compute, Data, Gc, Gil, Imbalance, Leak, Lock};
        match self {
            Gc | Gil | Lock | Data | Compute | Imbalance | Leak => Action::FixCode,
            _ => Action::None,
        }
    }
}

/// What would help, for a program that acts on findings.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Someone has to look.
    #[default]
    None,
    /// The job's code or settings must change, and a restart alone would not help.
    FixCode,
    /// The job is lost, but would likely run if it were started again.
    Restart,
    /// The hardware of the finding's `nodes` is at fault.
    DrainNode,
}

/// A part of a machine that has gone wrong.
#[derive(Clone, Debug, Eq, JsonSchema, PartialEq, Serialize)]
pub struct FaultyPart {
    /// The node that has it.
    pub host: String,
    /// Such as `device 2 (0000:9b:00.0)`.
    pub part: String,
    /// Such as `Xid 119`.
    pub fault: String,
}

/// How a slowdown is spread over the ranks.
#[derive(Clone, Copy, Debug, Eq, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// Always the same rank.
    Fixed,
    /// Now one rank, now another.
    Moving,
    /// Some ranks together.
    Group,
    /// All together.
    Everyone,
}

/// A process to blame.
#[derive(Clone, Debug, JsonSchema, Serialize)]
#[expect(missing_docs, reason = "as in the report's ranks")]
pub struct Culprit {
    pub rank: Option<u32>,
    pub host: String,
    pub pid: u32,
}

/// The figures of a leak.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Leak {
    /// Such as `resident memory`.
    pub pool: String,
    /// The recent rate of growth.
    pub bytes_per_step: f64,
    /// The time left at that rate, from the end of the recording, if the room is known.
    pub seconds_until_full: Option<f64>,
}

/// One thing that is wrong.
#[derive(Clone, Debug, Default, JsonSchema, Serialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Finding {
    pub cause: Cause,
    /// What kind of hang or death it is.
    pub kind: Option<FailureKind>,
    /// The culprits' numbers. Empty if they are not known or not in the recording, and for an
    /// opportunity that all ranks have.
    pub ranks: Vec<u32>,
    /// The culprits' processes, including those that have no number.
    pub culprits: Vec<Culprit>,
    /// The hosts of `parts`. Or else the culprits', if it is on most of their ranks and not everywhere.
    pub nodes: Vec<String>,
    /// The faults of the machine that explain it.
    pub parts: Vec<FaultyPart>,
    /// The mean over the steps that it affects. For a job without steps, per second. For an
    /// opportunity, the saving.
    pub lost_ms_per_step: f64,
    /// What has become of the job, such as `SLOW since step 30`.
    pub headline: String,
    /// Who, why and how much.
    pub summary: String,
    /// What shows it, a sentence each.
    pub evidence: Vec<String>,
    pub advice: String,
    pub action: Action,
    /// The code to change, and its callers. Empty if there is none, or it was not recorded.
    pub stack: Stack,
    /// The ranks that wait for the culprits.
    pub waiting_ranks: Vec<u32>,
    /// The collective that those ranks wait in.
    pub waiting_in: Option<String>,
    pub shape: Option<Shape>,
    /// The first step that it affects.
    pub since_step: Option<u64>,
    /// The step after the last, if it is over.
    pub until_step: Option<u64>,
    /// Unix time.
    pub since_ns: u64,
    pub leak: Option<Leak>,
    /// The mean length of the steps that it affects, and what all of those lost together.
    #[serde(skip)]
    pub(super) step_ms: f64,
    #[serde(skip)]
    pub(super) lost_ms: f64,
    /// How much longer those steps are than the ones before, if that is known.
    #[serde(skip)]
    pub(super) growth_ms: Option<f64>,
    /// The Unix time at which the last of those steps ended.
    #[serde(skip)]
    pub(super) until_ns: u64,
    /// It may have begun before its first step.
    #[serde(skip)]
    pub(super) began_unseen: bool,
}

/// Something that will end the job if it goes on, or a fault of the machine that has cost nothing yet.
#[derive(Clone, Debug, JsonSchema, Serialize)]
pub struct Warning {
    /// Who or what it is about, and what to do.
    #[serde(flatten)]
    pub finding: Finding,
    /// Absent for a fault of the machine.
    #[serde(flatten)]
    pub shortage: Option<Shortage>,
}

/// A resource that is running out.
#[derive(Clone, Copy, Debug, JsonSchema, Serialize)]
pub struct Shortage {
    /// What runs out.
    pub resource: Resource,
    /// Bytes or a count, at the end of the recording.
    pub used: u64,
    /// How much there is.
    pub limit: u64,
    /// At the recent rate, from the end of the recording.
    pub seconds_left: f64,
}

impl Warning {
    /// Orders warnings. Hardware that has failed may end the job at any moment.
    pub fn seconds_left(&self) -> f64 {
        let of_fault = if self.finding.action == Action::None { f64::INFINITY } else { 0.0 };
        self.shortage.map_or(of_fault, |it| it.seconds_left)
    }
}

/// A window that would tell more of a finding.
#[derive(Clone, Debug, PartialEq)]
pub struct Investigation {
    /// The window's name.
    pub collector: &'static str,
    /// The process that it is about.
    pub pid: u32,
    /// How long it needs.
    pub duration: Duration,
}

/// The smallest slowdowns of one rank that a recording would have shown, as shares of a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sensitivity {
    /// Waits, or code that its peers do not run.
    pub extra_work: f64,
    /// A CPU or a device that is slower at everything.
    pub uniform: f64,
}

impl Sensitivity {
    /// What holds for both.
    pub fn worse(self, other: Self) -> Self {
        Self {
            extra_work: self.extra_work.max(other.extra_work),
            uniform: self.uniform.max(other.uniform),
        }
    }
}

impl From<f64> for Sensitivity {
    fn from(share: f64) -> Self {
        Self { extra_work: share, uniform: share }
    }
}

impl fmt::Display for Sensitivity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [extra_work, uniform] = [self.extra_work, self.uniform].map(|it| (100.0 * it).ceil());
        write!(out, "{extra_work}% of a step on one rank")?;
        if uniform > extra_work {
            write!(out, ", or {uniform}% if it is slower at everything")
        } else {
            Ok(())
        }
    }
}

impl Finding {
    /// Its summary, as evidence for a deeper cause.
    pub(crate) fn as_a_result(&self) -> String {
        let (who, what) = self.summary.split_once(": ").unwrap_or(("", &self.summary));
        match self.culprits.is_empty() {
            true => format!("as a result: {what}"),
            false => format!("as a result, {who} {what}"),
        }
    }

    /// The share of each step that it takes.
    pub fn share(&self) -> f64 {
        if self.step_ms > 0.0 { self.lost_ms_per_step / self.step_ms } else { 0.0 }
    }

    /// Whether it may have begun before [`Self::since_ns`].
    pub fn may_be_older(&self) -> bool {
        self.began_unseen || self.shape.is_none() && !self.is_fatal()
    }

    /// Whether it is a hang or a death.
    pub fn is_fatal(&self) -> bool {
        matches!(self.cause, Cause::Hang | Cause::RankExit)
    }

    /// The Unix time at which it was over, if it is.
    pub fn end_ns(&self) -> Option<u64> {
        self.until_step.map(|_| self.until_ns)
    }

    /// For a log.
    pub fn in_one_line(&self, script: &str, labels: &BTreeMap<String, String>) -> String {
        let Self { headline, summary, evidence, advice, .. } = self;
        let evidence = evidence.first().map(|first| format!("; {first}")).unwrap_or_default();
        let labels: String = labels.iter().map(|(name, it)| format!(" {name}={it}")).collect();
        format!("{script}{labels} {headline}. {summary}{evidence}. Try: {advice}")
    }

    /// The status that this finding gives its job.
    pub fn status(&self) -> Status {
        match self.cause {
            Cause::Hang => Status::Hung,
            Cause::RankExit if self.kind == Some(FailureKind::JobStopped) => Status::Stopped,
            Cause::RankExit => Status::Failed,
            _ => Status::Degraded,
        }
    }

    /// Who waits, and in what.
    pub fn waiting(&self) -> Option<String> {
        let what = self.waiting_in.as_ref().map(|what| format!(", in {what}")).unwrap_or_default();
        let ranks = words::ranks(self.waiting_ranks.iter().copied());
        (!self.waiting_ranks.is_empty()).then(|| ranks + &what)
    }

    /// The headline of a slowdown.
    pub(super) fn slow_headline(&self) -> String {
        let clock = words::clock(self.since_ns);
        let Some(since) = self.since_step else { return format!("SLOW since {clock} or earlier") };
        let when = match self.until_step {
            Some(until) => format!("in steps {since}:{until} (from {clock})"),
            None if self.began_unseen => format!("since {clock} or earlier"),
            None => format!("since step {since} ({clock})"),
        };
        let was = self.growth_ms.map(|it| format!("{} -> ", words::ms(self.step_ms - it)));
        format!("SLOW {when}: mean step {}{} ms", was.unwrap_or_default(), words::ms(self.step_ms))
    }

    /// Such as `20 of the 24 ms lost per step`.
    pub(super) fn loss_in_words(&self, unit: &str) -> String {
        let (cost_ms, ms) = (self.lost_ms_per_step, words::ms);
        match self.growth_ms.filter(|&it| it >= cost_ms || ms(it) == ms(cost_ms)) {
            Some(growth_ms) => {
                format!("{} of the {} ms lost per {unit}", ms(cost_ms), ms(growth_ms))
            }
            None => format!("{} ms lost per {unit}", ms(cost_ms)),
        }
    }

    pub(super) fn point_at(&mut self, stack: &[Frame]) {
        self.stack = words::from_own_line(stack).into();
    }
}

/// The diagnosis of one training job, between its restarts.
#[derive(Clone, Debug, Default)]
pub struct Verdict {
    /// The name of the job's script.
    pub name: String,
    /// The ids of its ranks' processes.
    pub processes: Vec<u32>,
    /// How many ranks it has in all, if that is known.
    pub world_size: Option<u32>,
    /// Its ranks only run a model: they are a server, or the rollout workers of a job that trains.
    pub is_inference: bool,
    /// What is wrong, the worst first.
    pub findings: Vec<Finding>,
    /// What will end the job, the nearest first.
    pub warnings: Vec<Warning>,
    /// What its time has gone to.
    pub goodput: Option<Goodput>,
    /// The windows that a running daemon should open.
    pub investigations: Vec<Investigation>,
    /// What was looked for, and not found.
    pub checked: Vec<Cause>,
    /// Enough was seen to call it healthy if nothing was found.
    pub is_conclusive: bool,
    /// It makes no steps, and only ranks that are not in the recording could tell why.
    pub waits_for_absent: bool,
    /// It makes no steps, but may be waiting for a rollout, here or on another node.
    pub waits_for_rollout: bool,
    /// How hard its speed was looked at, if it was.
    pub sensitivity: Option<Sensitivity>,
    /// What could not be judged, a sentence each.
    pub unseen: Vec<String>,
    /// Its parallel groups, if it is known to have any.
    pub layout: Option<Layout>,
    /// The verdict covers only the leaks on one node of a cluster.
    pub is_partial: bool,
}

impl Verdict {
    /// The status of the worst finding, if there is one.
    pub fn status(&self) -> Status {
        let is_healthy = self.is_conclusive && !self.waits_for_absent && !self.waits_for_rollout;
        let otherwise = if is_healthy { Status::Healthy } else { Status::Unknown };
        self.findings.iter().map(Finding::status).max().unwrap_or(otherwise)
    }

    /// Whether it has stopped stepping, with no rank seen to be at work.
    pub fn is_stalled(&self) -> bool {
        self.status() == Status::Hung || self.waits_for_absent
    }

    /// Such as `2 of 8 ranks`.
    pub fn size(&self) -> String {
        let count = self.processes.len();
        match self.world_size {
            Some(size) if size > 1 => format!("{count} of {size} ranks"),
            _ => format!("{count} rank{}", if count == 1 { "" } else { "s" }),
        }
    }

    /// How the job is doing.
    pub fn headline(&self) -> &str {
        match self.findings.first() {
            Some(finding) => &finding.headline,
            None if self.waits_for_absent => "NO VERDICT: it waits for ranks on other nodes",
            None if self.waits_for_rollout => "NO VERDICT: it may be waiting for a rollout",
            None if self.status() == Status::Unknown => "NO VERDICT: too little was recorded",
            None => "HEALTHY",
        }
    }

    /// The job, and its headline.
    pub fn heading(&self) -> String {
        let role = if self.is_inference { " for inference" } else { "" };
        format!("{}  {}{role}  {}", self.name, self.size(), self.headline())
    }

    /// The causes that were checked, or `None` if there are none.
    pub fn checked_in_words(&self) -> Option<String> {
        let titles: Vec<_> = self.checked.iter().map(|cause| cause.title()).collect();
        (!titles.is_empty()).then(|| titles.join(", "))
    }
}

/// The verdict as `systrace top` and the report print it, without what is unseen.
impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", Printable(&self.heading()))?;
        let mut line = |label: &str, text: &str| writeln!(out, "{label:9}{}", Printable(text));
        self.goodput.iter().try_for_each(|goodput| line("GOODPUT", &goodput.to_string()))?;
        let warnings = self.warnings.iter().map(|warning| &warning.finding);
        for (index, finding) in self.findings.iter().chain(warnings).enumerate() {
            if index >= self.findings.len() {
                line("WARNING", &finding.headline)?;
            } else if index > 0 {
                line("ALSO", &finding.headline)?;
            }
            line("CULPRIT", &finding.summary)?;
            finding.evidence.iter().try_for_each(|sentence| line("", sentence))?;
            finding.waiting().iter().try_for_each(|waiting| line("WAITING", waiting))?;
            line("TRY", &finding.advice)?;
        }
        self.layout.iter().try_for_each(|layout| line("GROUPS", &layout.to_string()))?;
        self.checked_in_words().iter().try_for_each(|checked| line("CHECKED", checked))?;
        self.sensitivity.iter().try_for_each(|it| line("DOWN TO", &it.to_string()))
    }
}
