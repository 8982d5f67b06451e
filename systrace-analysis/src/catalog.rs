//! What frames say of a sample, the known mistakes, and what faults mean. All are data, in `catalog/`.

use std::{collections::BTreeMap, sync::LazyLock};

use foldhash::HashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use systrace_recording::{Activity, Frame, FramePattern, Pattern};

use crate::{Action, Cause, opportunity::Measure};

const MAX_CACHED_FRAMES: usize = 4096;

#[expect(clippy::unwrap_used, reason = "the files are built in, and every test reads them")]
static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    let frames: Frames = toml::from_str(include_str!("../catalog/frames.toml")).unwrap();
    let mistakes: Mistakes = toml::from_str(include_str!("../catalog/mistakes.toml")).unwrap();
    let faults: Faults = toml::from_str(include_str!("../catalog/faults.toml")).unwrap();
    Catalog { frames, mistakes: mistakes.mistake, faults: faults.fault }
});

/// What a thread is blocked on, where no collector times that.
#[derive(
    Clone, Copy, Debug, Deserialize, Eq, Hash, JsonSchema, Ord, PartialEq, PartialOrd, Serialize,
)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "the names say it")]
pub enum Wait {
    Child,
    Socket,
    Pipe,
    Sleep,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mistake {
    pub fix: String,
    pub cause: Cause,
    #[serde(default)]
    pub measure: Measure,
    #[serde(default)]
    frames: Vec<FramePattern>,
    pub what: String,
    pub advice: String,
    #[serde(default)]
    pub at_most: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KnownFault {
    names: Vec<Pattern>,
    pub cause: Cause,
    pub effect: Option<Effect>,
    pub what: String,
    pub advice: String,
    #[serde(default)]
    pub action: Action,
    pub warns_from: Option<usize>,
}

/// What a fault can explain.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Stops,
    Slows,
    Application,
    Clue,
}

/// What a frame, or any frame of a stack, is part of.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Labels {
    pub is_forward: bool,
    pub is_data_worker: bool,
    pub is_thread_pool: bool,
    pub is_in_memory_driver: bool,
    pub is_server_request: bool,
    pub is_task_wait: bool,
    pub activity: Option<Activity>,
    pub wait: Option<Wait>,
    /// An index into [`mistakes`].
    pub mistake: Option<usize>,
}

/// Most frames recur in every sample, so this remembers their labels.
#[derive(Clone, Debug, Default)]
pub struct Labeller(HashMap<Frame, Labels>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Frames {
    forward: Vec<FramePattern>,
    data_worker: Vec<FramePattern>,
    thread_pool: Vec<FramePattern>,
    memory_driver: Vec<FramePattern>,
    server_request: Vec<FramePattern>,
    task_wait: Vec<FramePattern>,
    activity: BTreeMap<Activity, Vec<FramePattern>>,
    wait: BTreeMap<Wait, Vec<FramePattern>>,
}

#[derive(Deserialize)]
struct Mistakes {
    mistake: Vec<Mistake>,
}

#[derive(Deserialize)]
struct Faults {
    fault: Vec<KnownFault>,
}

struct Catalog {
    frames: Frames,
    mistakes: Vec<Mistake>,
    faults: Vec<KnownFault>,
}

pub fn fault(name: &str) -> Option<&'static KnownFault> {
    CATALOG.faults.iter().find(|it| Pattern::any(&it.names, name.as_bytes()))
}

pub fn mistakes() -> &'static [Mistake] {
    &CATALOG.mistakes
}

impl Wait {
    pub(crate) const ALL: [Self; 4] = [Self::Socket, Self::Pipe, Self::Child, Self::Sleep];

    /// Such as `a socket`.
    pub fn title(self) -> &'static str {
        match self {
            Self::Child => "a child process",
            Self::Socket => "a socket",
            Self::Pipe => "a pipe",
            Self::Sleep => "a sleep to end",
        }
    }
}

impl Labeller {
    pub fn of_frame(&mut self, frame: &Frame) -> Labels {
        if let Some(labels) = self.0.get(frame) {
            return *labels;
        }
        if self.0.len() >= MAX_CACHED_FRAMES {
            self.0.clear();
        }
        *self.0.entry(frame.clone()).or_insert(CATALOG.labels(frame))
    }

    pub fn of_stack<'a>(&mut self, frames: impl IntoIterator<Item = &'a Frame>) -> Labels {
        frames.into_iter().map(|frame| self.of_frame(frame)).fold(Labels::default(), Labels::join)
    }
}

impl Labels {
    fn join(self, other: Self) -> Self {
        Self {
            is_forward: self.is_forward || other.is_forward,
            is_data_worker: self.is_data_worker || other.is_data_worker,
            is_thread_pool: self.is_thread_pool || other.is_thread_pool,
            is_in_memory_driver: self.is_in_memory_driver || other.is_in_memory_driver,
            is_server_request: self.is_server_request || other.is_server_request,
            is_task_wait: self.is_task_wait || other.is_task_wait,
            activity: self.activity.max(other.activity),
            wait: self.wait.into_iter().chain(other.wait).min(),
            mistake: self.mistake.into_iter().chain(other.mistake).min(),
        }
    }
}

impl Catalog {
    fn labels(&self, frame: &Frame) -> Labels {
        let has = |patterns: &[FramePattern]| patterns.iter().any(|it| it.matches(frame));
        let frames @ Frames { activity, wait, .. } = &self.frames;
        Labels {
            is_forward: has(&frames.forward),
            is_data_worker: has(&frames.data_worker),
            is_thread_pool: has(&frames.thread_pool),
            is_in_memory_driver: has(&frames.memory_driver),
            is_server_request: has(&frames.server_request),
            is_task_wait: has(&frames.task_wait),
            activity: activity.iter().rfind(|(_, it)| has(it)).map(|(activity, _)| *activity),
            wait: wait.iter().find(|(_, it)| has(it)).map(|(wait, _)| *wait),
            mistake: self.mistakes.iter().position(|it| has(&it.frames)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_that_need_a_device_or_a_service_are_known_by_their_frames() {
        let fix = |frames: &[(&str, &str)]| {
            let frame = |&(file, function): &(&str, &str)| Frame {
                file: Some(format!("/venv/site-packages/{file}").into()),
                function: Some(function.into()),
                ..Frame::default()
            };
            let labels = Labeller::default().of_stack(&Vec::from_iter(frames.iter().map(frame)));
            labels.mistake.map(|index| &*mistakes()[index].fix)
        };
        let release = (
            "",
            "c10::cuda::CUDACachingAllocator::Native::DeviceCachingAllocator::release_cached_blocks",
        );
        assert_eq!(fix(&[release]), Some("expandable_segments"));
        assert_eq!(
            fix(&[release, ("torch/cuda/memory.py", "empty_cache")]),
            Some("no_empty_cache")
        );
        assert_eq!(
            fix(&[("logging/__init__.py", "info"), ("wandb/sdk/wandb_run.py", "Run.log")]),
            Some("rarer_tracking")
        );
        assert_eq!(fix(&[("torch/cuda/memory.py", "memory_allocated")]), None);
    }
}

#[test]
fn the_reference_is_current() {
    let rows = mistakes().iter().map(|it| [&it.fix, &it.what, &it.advice].map(String::clone));
    let table = systrace_manual::table(["`fix`", "The time goes to", "The advice"], rows);
    expect_test::expect_file!["../../docs/reference/mistakes.md"]
        .assert_eq(&format!("# Known mistakes\n{table}"));
}
