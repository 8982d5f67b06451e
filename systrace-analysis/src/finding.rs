//! What a diagnosis says.

use std::fmt;

use serde::Serialize;
use systrace_recording::{Frame, Printable, Stack, words};

use super::Layout;

/// How a job is doing. The later ones are worse.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// Nothing was found in what was checked.
    #[default]
    Healthy,
    /// Nothing was found, but too little was seen to call it healthy.
    Unknown,
    /// It is slow, or leaks.
    Degraded,
    /// It has stopped.
    Hung,
    /// A rank has died.
    Failed,
}

/// What a finding blames.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd, Serialize)]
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
            Self::Leak => "memory growth",
            Self::Hang => "a hang",
            Self::RankExit => "an exit",
            Self::Unknown => "an unknown cause",
        }
    }
}

/// How a slowdown is spread over the ranks.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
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
#[derive(Clone, Debug, Serialize)]
#[expect(missing_docs, reason = "as in the report's ranks")]
pub struct Culprit {
    pub rank: Option<u32>,
    pub host: String,
    pub pid: u32,
}

/// The figures of a [`Cause::Leak`].
#[derive(Clone, Debug, Serialize)]
pub struct Leak {
    /// Such as `resident memory`.
    pub pool: String,
    /// The recent rate of growth.
    pub bytes_per_step: f64,
    /// The time left at that rate, from the end of the recording, if the room is known.
    pub seconds_until_full: Option<f64>,
}

/// One thing that is wrong.
#[derive(Clone, Debug, Default, Serialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Finding {
    pub cause: Cause,
    /// The culprits' numbers. Empty if they are not known, or not in the recording.
    pub ranks: Vec<u32>,
    /// The culprits' processes, including those that have no number.
    pub culprits: Vec<Culprit>,
    /// The culprits' hosts, if the fault is on most of their ranks and not everywhere.
    pub nodes: Vec<String>,
    /// The mean over the steps that it affects. For a job without steps, per second.
    pub lost_ms_per_step: f64,
    /// What has become of the job, such as `SLOW since step 30`.
    pub headline: String,
    /// Who, why and how much.
    pub summary: String,
    /// What shows it, a sentence each.
    pub evidence: Vec<String>,
    pub advice: String,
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
    /// The share of the step that it takes.
    #[serde(skip)]
    pub(super) share: f64,
}

impl Finding {
    /// The status that this finding gives its job.
    pub fn status(&self) -> Status {
        match self.cause {
            Cause::Hang => Status::Hung,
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
    /// What is wrong, the worst first.
    pub findings: Vec<Finding>,
    /// What was looked for, and not found.
    pub checked: Vec<Cause>,
    /// It had steps enough to judge its speed by.
    pub has_steps: bool,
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
        let is_judged = self.has_steps || self.checked.contains(&Cause::Device);
        let otherwise = if is_judged { Status::Healthy } else { Status::Unknown };
        self.findings.iter().map(Finding::status).max().unwrap_or(otherwise)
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
            None if self.status() == Status::Unknown => "NO VERDICT: too little was recorded",
            None => "HEALTHY",
        }
    }

    /// The job, and its headline.
    pub fn heading(&self) -> String {
        format!("{}  {}  {}", self.name, self.size(), self.headline())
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
        for (index, finding) in self.findings.iter().enumerate() {
            if index > 0 {
                line("ALSO", &finding.headline)?;
            }
            line("CULPRIT", &finding.summary)?;
            finding.evidence.iter().try_for_each(|sentence| line("", sentence))?;
            finding.waiting().iter().try_for_each(|waiting| line("WAITING", waiting))?;
            line("TRY", &finding.advice)?;
        }
        self.layout.iter().try_for_each(|layout| line("GROUPS", &layout.to_string()))?;
        self.checked_in_words().iter().try_for_each(|checked| line("CHECKED", checked))
    }
}
