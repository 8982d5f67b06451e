//! The daemon's control protocol. A client connects to a Unix socket and sends an [`Envelope`] as
//! one line of JSON. It gets a [`Reply`] in the same way, and the connection ends.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

/// The socket's name in the daemon's output folder.
pub const SOCKET_NAME: &str = "control.sock";
/// Each daemon also listens on an abstract socket whose name starts like this, so that it can be
/// found in `/proc/net/unix`.
pub const ABSTRACT_PREFIX: &str = "systrace-control/";
/// A longer request is refused.
pub const MAX_REQUEST_BYTES: u64 = 16 << 10;

/// Keys and their values, such as `duration`.
pub type Settings = BTreeMap<String, String>;

/// A request, and which of the service's jobs it is about.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Envelope {
    /// What the job [is named](is_named). Without it, all jobs that the client may see are meant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// Its fields stand beside `job`.
    #[serde(flatten)]
    pub request: Request,
}

/// What a client wants.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    /// A [`Status`].
    Status {},
    /// An [`Overview`].
    Top {},
    /// Turn a collector on. Root may, and a job's owner within limits.
    Enable {
        /// The collector's name.
        collector: String,
        /// The valid keys depend on the collector.
        #[serde(default)]
        settings: Settings,
    },
    /// Turn a collector off. Root may, and a job's owner within limits.
    Disable {
        /// The collector's name.
        collector: String,
    },
    /// The service's recordings.
    Jobs {},
    /// What is in a folder of one of those.
    List {
        /// It is relative to the output folder.
        path: PathBuf,
    },
    /// A segment of one of those. Its descriptor comes with the reply, as `SCM_RIGHTS`.
    Open {
        /// It is relative to the output folder.
        path: PathBuf,
    },
}

/// What the daemon answers.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// Nothing has changed. This says why, and what to do.
    Error(String),
    /// The change is made. These sentences say what it means.
    Done(Vec<String>),
    /// The answer to [`Request::Status`].
    Status(Status),
    /// The answer to [`Request::Top`].
    Top(Overview),
    /// The answer to [`Request::Jobs`], the oldest first.
    Jobs(Vec<RecordedJob>),
    /// The answer to [`Request::List`]: each path, and whether it is a folder.
    Entries(Vec<(PathBuf, bool)>),
    /// There is no such file or folder that the client may see.
    NotFound,
}

/// One of the service's recordings.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RecordedJob {
    /// The name of its folder.
    pub recording: String,
    /// Such as `uid` and `slurm_job`.
    pub labels: BTreeMap<String, String>,
    /// The Unix time at which it began.
    pub start_ns: u64,
    /// It is still being written.
    pub is_running: bool,
}

/// Whether `id` is a job's Slurm id, pod or container, or the name of its `recording`.
pub fn is_named(recording: &str, labels: &BTreeMap<String, String>, id: &str) -> bool {
    let label = |name: &str| labels.get(name).cloned();
    let in_namespace = label("namespace").zip(label("pod")).map(|(it, pod)| format!("{it}/{pod}"));
    let names = ["slurm_job", "pod", "pod_uid", "container"].into_iter().filter_map(label);
    names.chain(in_namespace).chain([recording.into()]).any(|it| it.eq_ignore_ascii_case(id.trim()))
}

/// Whether the service has labelled a job as that of `user`.
pub fn is_owned_by(labels: &BTreeMap<String, String>, user: u32) -> bool {
    labels.get("uid") == Some(&user.to_string())
}

/// How the jobs that a daemon traces are doing, as of a moment ago.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Overview {
    /// One for each job, and for each of its restarts.
    pub jobs: Vec<JobOverview>,
    /// The events that were dropped or not written since the daemon started.
    pub lost_events: u64,
    /// The jobs beyond `--max-jobs`.
    pub untraced_jobs: usize,
}

/// One job in an [`Overview`].
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct JobOverview {
    /// The name of the job's script.
    pub name: String,
    /// Its recording's folder, and a number that tells it from the others there.
    pub run: String,
    /// The labels of the job's recording.
    pub labels: BTreeMap<String, String>,
    /// The job's status, as a report names it.
    pub status: String,
    /// All its ranks have exited.
    pub has_ended: bool,
    /// The findings that are not over.
    pub findings: Vec<FindingOverview>,
    /// What it will run out of, the nearest first.
    #[serde(default)]
    pub warnings: Vec<WarningOverview>,
    /// The faults of the machine that its findings and warnings name.
    #[serde(default)]
    pub faults: Vec<FaultOverview>,
    /// The share of its latest time that each activity has.
    #[serde(default)]
    pub goodput: BTreeMap<String, f64>,
    /// The lines with which its report would begin.
    pub verdict: Vec<String>,
    /// The ranks, in order.
    pub ranks: Vec<RankOverview>,
}

/// One finding in a [`JobOverview`].
#[derive(Clone, Debug, Deserialize, Serialize)]
#[expect(missing_docs, reason = "as in a report")]
pub struct FindingOverview {
    pub cause: String,
    pub ranks: Vec<u32>,
    pub lost_ms_per_step: f64,
    pub seconds_until_full: Option<f64>,
}

/// One warning in a [`JobOverview`].
#[derive(Clone, Debug, Deserialize, Serialize)]
#[expect(missing_docs, reason = "as in a report")]
pub struct WarningOverview {
    pub resource: String,
    pub ranks: Vec<u32>,
    pub seconds_left: f64,
}

/// One fault of the machine in a [`JobOverview`].
#[derive(Clone, Debug, Deserialize, Serialize)]
#[expect(missing_docs, reason = "as in a report")]
pub struct FaultOverview {
    pub part: String,
    pub fault: String,
    pub action: String,
}

/// One rank in a [`JobOverview`].
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RankOverview {
    /// `None` where it is not known.
    pub rank: Option<u32>,
    /// The rank's process.
    pub pid: u32,
    /// Its part in the findings that are not over.
    pub standing: Standing,
    /// The last step that the rank has finished.
    pub step: Option<u64>,
    /// The mean length of the latest steps.
    pub step_ms_mean: Option<f64>,
    /// The mean of each column over the latest steps, or without steps over the latest seconds.
    pub ledger_ms: BTreeMap<String, f64>,
    /// The memory held in each pool.
    pub memory_bytes: BTreeMap<String, u64>,
}

/// The part of a [`RankOverview`] in what is wrong.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// The rank has no part in any finding.
    Fine,
    /// It is to blame.
    Culprit,
    /// It waits for a culprit.
    Waiting,
    /// It is gone.
    Exited,
}

/// What a daemon is doing.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Status {
    /// The daemon's pid.
    pub pid: u32,
    /// The recording's folder.
    pub folder: String,
    /// How long it has recorded.
    pub seconds: f64,
    /// The number of processes that it follows.
    pub processes: usize,
    /// The pids of those processes.
    #[serde(default)]
    pub pids: Vec<u32>,
    /// What the default collectors may cost a process, or `None` if nothing limits them.
    pub budget_percent: Option<f64>,
    /// The collectors, sorted by name.
    pub collectors: Vec<Collector>,
}

/// One collector in a [`Status`].
#[derive(Debug, Deserialize, Serialize)]
pub struct Collector {
    /// The name that `enable` takes.
    pub name: String,
    /// Whether it records.
    pub state: State,
    /// How often its programs have run for the job.
    pub events: u64,
    /// Its records that were dropped.
    pub lost: u64,
    /// What it has lately cost the process that it costs most, as a share of one CPU. `None` if
    /// that cannot be measured.
    pub cost_percent: Option<f64>,
    /// Until it is turned off, or until the guard opens or closes a window of it.
    pub seconds_left: Option<f64>,
    /// The reason for its state, or its settings.
    pub note: String,
}

/// Whether a [`Collector`] records.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It records.
    On,
    /// It records, but the guard has shed its stacks.
    Stackless,
    /// The guard has it record only some steps, and not the present one.
    Shed,
    /// It has stopped, and the job still pays for some of its probes.
    Detaching,
    /// It has stopped.
    Off,
    /// It cannot work here.
    Broken,
}

/// Reads a number of seconds, or a time with its unit such as `5min`, in any letter case.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let seconds = text.trim().parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    seconds.or_else(|| humantime::parse_duration(&text.trim().to_lowercase()).ok())
}

/// Spells the keys of `settings` as collectors do: in lower case, and with underscores.
pub fn normalize_keys(settings: impl IntoIterator<Item = (String, String)>) -> Settings {
    let normalize = |key: String| key.trim().to_lowercase().replace('-', "_");
    settings.into_iter().map(|(key, value)| (normalize(key), value)).collect()
}

/// Reads `key=value`.
pub fn parse_setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write a setting like duration=10")?;
    Ok((key.trim().into(), value.trim().into()))
}
