//! Events as programs handle them: with text in place of table references, and absolute times.

use std::sync::Arc;

use derive_more::From;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::value::StrDeserializer};
use serde_variant::to_variant_name;

use crate::{End, Language, Memory, Role, Space, arg};

/// The name of the counter of a process's resident host memory, in bytes.
pub const RESIDENT_MEMORY: &str = "resident memory";

/// The name of the level of what a forked process no longer shares with its parent.
pub const PRIVATE_MEMORY: &str = "private memory";

/// In place of a collector's name, in the changes between a full and a brief recording.
pub const DETAIL: &str = "detail";

/// Something that happened in a traced process.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Event {
    /// The [id](crate::proto::Process::id) of the process.
    pub process: u32,
    /// The thread, or 0 if it belongs to no one thread.
    pub tid: u32,
    /// On `CLOCK_BOOTTIME`.
    pub start_ns: u64,
    /// May come from the traced process, and hold any character.
    pub name: Arc<str>,
    /// Whether its edges were inferred.
    pub estimated: bool,
    pub stack: Option<Stack>,
    pub args: Vec<(Arc<str>, Value)>,
    pub kind: Kind,
}

/// The sorts of [`Event`].
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Kind {
    Span {
        role: Role,
        end_ns: Option<u64>,
        end: End,
    },
    Instant {
        /// The bytes that a failed allocation asked for.
        size: Option<u64>,
    },
    Counter {
        value: f64,
        unit: Arc<str>,
    },
    Sample,
    /// A successful allocation.
    Alloc(Memory),
    /// A successful release.
    Free(Memory),
}

/// What a [`Kind::Sample`] stands for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Sample {
    /// The thread was waiting, not running.
    pub is_blocked: bool,
    /// The time from one sample to the next.
    pub period_ns: u64,
    /// How many samples in a row found the thread in the same wait.
    pub count: u64,
}

/// What a sample's stack shows its thread to be in, even if that began before the attach. Where
/// several apply, the first wins.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Inside {
    /// A signal, a debugger or the freezer holds it.
    Stopped,
    /// A wait for other ranks.
    PeerWait,
    /// A call that queues work for a device, and waits if that queue is full.
    Launch,
    /// A wait for the device.
    DeviceWait,
    /// A wait for a lock.
    LockWait,
    /// Writing a checkpoint or compiling, which may take minutes.
    Chore,
    /// Backward, which other threads may be running for it.
    Backward,
}

impl Inside {
    /// The inverse of [`Self::name`].
    pub fn named(name: &str) -> Option<Self> {
        Self::deserialize(StrDeserializer::<serde::de::value::Error>::new(name)).ok()
    }

    /// As it is written in a recording.
    pub fn name(self) -> &'static str {
        to_variant_name(&self).unwrap_or_default()
    }
}

const BLOCKED: &str = "blocked";
const PERIOD: &str = "period_ns";
const COUNT: &str = "count";
/// A daemon writes a wait in parts of seconds. This is six hours at the default rate.
const MAX_SPLIT_SAMPLES: u64 = 1 << 20;

/// The value of one of an event's `args`.
#[derive(Clone, Debug, From, JsonSchema, PartialEq, Serialize)]
#[serde(untagged)]
#[expect(missing_docs, reason = "the variants are their types")]
pub enum Value {
    #[from]
    Integer(i64),
    Real(f64),
    #[from(Arc<str>, &str)]
    Text(Arc<str>),
    #[from]
    Flag(bool),
    Stack(Stack),
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self::Integer(number.cast_signed())
    }
}

impl Space {
    /// As it is written in text and JSON.
    pub fn name(self) -> &'static str {
        to_variant_name(&self).unwrap_or_default()
    }
}

/// Frames, innermost first.
pub type Stack = Arc<[Frame]>;

/// One function in a stack, whose innermost frame comes first.
#[derive(Clone, Debug, Default, Eq, Hash, JsonSchema, PartialEq, Serialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Frame {
    /// Its demangled name.
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub lang: Language,
    /// The library or program that holds native code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<Arc<str>>,
    /// The offset into the module's file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
}

impl Event {
    /// An exact event with no stack and no arguments.
    pub fn new(process: u32, tid: u32, start_ns: u64, name: Arc<str>, kind: Kind) -> Self {
        Self { process, tid, start_ns, name, estimated: false, stack: None, args: Vec::new(), kind }
    }

    /// A span that has begun and not ended.
    pub fn open_span(process: u32, tid: u32, start_ns: u64, name: Arc<str>, role: Role) -> Self {
        Self::new(process, tid, start_ns, name, Kind::Span { role, end_ns: None, end: End::Open })
    }

    /// A sample, as yet without its stack.
    pub fn sample(process: u32, tid: u32, start_ns: u64, sample: Sample) -> Self {
        let name = if sample.is_blocked { BLOCKED } else { "running" };
        let mut event = Self::new(process, tid, start_ns, name.into(), Kind::Sample);
        event.set(PERIOD, sample.period_ns);
        if sample.count != 1 {
            event.set(COUNT, sample.count);
        }
        event
    }

    /// What it stands for, if it is a sample.
    pub fn as_sample(&self) -> Option<Sample> {
        (self.kind == Kind::Sample).then(|| Sample {
            is_blocked: &*self.name == BLOCKED,
            period_ns: self.number(PERIOD).unwrap_or(0),
            count: self.number(COUNT).unwrap_or(1),
        })
    }

    /// What the stack of a sample shows its thread to be in.
    pub fn inside(&self) -> Option<Inside> {
        Inside::named(self.text(arg::INSIDE)?)
    }

    /// Calls `visit` with the event, or with each of the samples that it stands for. A count that
    /// runs past `end_ns` is not believed, and an absurd one is left in the event.
    pub fn each_sample<E>(
        &self,
        end_ns: u64,
        mut visit: impl FnMut(&Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(sample) = self.as_sample().filter(|sample| sample.count != 1) else {
            return visit(self);
        };
        let room = end_ns.saturating_sub(self.start_ns).checked_div(sample.period_ns).unwrap_or(0);
        let count = sample.count.min(room.saturating_add(2));
        if count > MAX_SPLIT_SAMPLES {
            return visit(self);
        }
        let mut single = self.clone();
        single.args.retain(|(name, _)| &**name != COUNT);
        (0..count).try_for_each(|index| {
            single.start_ns = self.start_ns.saturating_add(index.saturating_mul(sample.period_ns));
            visit(&single)
        })
    }

    /// One of its `args`.
    pub fn arg(&self, name: &str) -> Option<&Value> {
        self.args.iter().find(|(key, _)| **key == *name).map(|(_, value)| value)
    }

    /// One of its `args`, if that is a number and not negative.
    pub fn number(&self, name: &str) -> Option<u64> {
        match self.arg(name)? {
            &Value::Integer(integer) => u64::try_from(integer).ok(),
            _ => None,
        }
    }

    /// One of its `args`, if that is text.
    pub fn text(&self, name: &str) -> Option<&Arc<str>> {
        match self.arg(name)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Adds or replaces one of its `args`.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        match self.args.iter_mut().find(|(key, _)| **key == *name) {
            Some((_, known)) => *known = value.into(),
            None => self.args.push((name.into(), value.into())),
        }
    }

    /// The time that decides its step: when it was asked for, if it went through a queue.
    pub fn origin_ns(&self) -> u64 {
        self.start_ns.saturating_sub(self.number(arg::QUEUED).unwrap_or(0))
    }

    /// Ends a span, never before its start. Other events are returned as they are.
    #[must_use]
    pub fn ended(mut self, how: End, time_ns: Option<u64>) -> Self {
        if let Kind::Span { end_ns, end, .. } = &mut self.kind {
            *end_ns = time_ns.map(|time_ns| time_ns.max(self.start_ns));
            *end = how;
        }
        self
    }

    /// The role of a span.
    pub fn role(&self) -> Option<Role> {
        match self.kind {
            Kind::Span { role, .. } => Some(role),
            _ => None,
        }
    }

    /// Whether it is a kernel, copy or collective as a device ran it.
    pub fn is_on_device(&self) -> bool {
        self.tid == 0 && matches!(self.role(), Some(Role::Kernel | Role::Copy | Role::Collective))
    }

    /// The end of a span, if that is known.
    pub fn end_ns(&self) -> Option<u64> {
        match self.kind {
            Kind::Span { end_ns, .. } => end_ns,
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    fn counts_after_splitting(count: u64, end_ns: u64) -> Vec<u64> {
        let event = Event::sample(1, 1, 0, Sample { is_blocked: true, period_ns: 10, count });
        let mut counts = Vec::new();
        let Ok(()) = event.each_sample(end_ns, |it| {
            counts.push(it.as_sample().unwrap().count);
            assert!(counts.len() < 10);
            Ok::<_, Infallible>(())
        });
        counts
    }

    #[test]
    fn a_corrupt_count_does_not_split_into_endless_samples() {
        assert_eq!(counts_after_splitting(3, u64::MAX), [1, 1, 1]);
        assert_eq!(counts_after_splitting(1 << 31, 10), [1, 1, 1]);
        assert_eq!(counts_after_splitting(1 << 31, u64::MAX), [1 << 31]);
    }
}
