//! Events as programs handle them: with text in place of table references, and absolute times.

use std::sync::Arc;

use serde::Serialize;

use crate::{End, Language, Memory, Role};

/// Something that happened in a traced process.
#[derive(Clone, Debug, PartialEq)]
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
    /// Where it happened.
    pub stack: Option<Stack>,
    /// Whatever else is known.
    pub args: Vec<(Arc<str>, Value)>,
    /// What sort of event it is.
    pub kind: Kind,
}

/// The sorts of [`Event`].
#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// An interval.
    Span {
        /// What it means.
        role: Role,
        /// When it ended, if that is known.
        end_ns: Option<u64>,
        /// How it ended.
        end: End,
    },
    /// A moment.
    Instant {
        /// The bytes that a failed allocation asked for.
        size: Option<u64>,
    },
    /// A reading.
    Counter {
        /// What was read.
        value: f64,
        /// Such as `bytes`.
        unit: Arc<str>,
    },
    /// A sampled stack.
    Sample,
    /// A successful allocation.
    Alloc(Memory),
    /// A successful release.
    Free(Memory),
}

/// The value of one of an event's `args`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[expect(missing_docs, reason = "the variants are their types")]
pub enum Value {
    Integer(i64),
    Real(f64),
    Text(Arc<str>),
    Flag(bool),
}

/// Frames, innermost first.
pub type Stack = Arc<[Frame]>;

/// One function in a [`Stack`]. What is unknown is `None`.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq, Serialize)]
pub struct Frame {
    /// Its demangled name.
    pub function: Option<Arc<str>>,
    /// Its source file.
    pub file: Option<Arc<str>>,
    /// The line in that file.
    pub line: Option<u32>,
    /// What sort of code it is.
    pub lang: Language,
    /// The library or program that holds native code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<Arc<str>>,
    /// Into the module's file.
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

    /// The end of a span, if that is known.
    pub fn end_ns(&self) -> Option<u64> {
        match self.kind {
            Kind::Span { end_ns, .. } => end_ns,
            _ => None,
        }
    }
}
