//! A stack, or the name of a kernel, that may not be ready yet.

use std::sync::{Arc, OnceLock};

use systrace_timeline::{Event, Stack, Value};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Resolved {
    pub stack: Stack,
    /// For each raw Python frame, where in `stack` its callers begin.
    pub callers: Vec<usize>,
    /// Its outer frames are missing.
    pub is_cut: bool,
    /// It was pieced together across code that cannot be unwound.
    pub is_guessed: bool,
    pub is_python_only: bool,
}

#[derive(Debug, PartialEq)]
enum Outcome {
    Resolved(Resolved),
    /// Not a stack, but what is known of a kernel.
    Kernel(Arc<str>, Value),
    /// The daemon or the ring had no room for it.
    Shed,
    /// Its thread woke while it was read.
    Missed,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ticket {
    outcome: Arc<OnceLock<Outcome>>,
    /// Only the callers of this raw Python frame are wanted.
    callers_of: Option<usize>,
}

impl Ticket {
    pub fn shed() -> Self {
        Self { outcome: Arc::new(Outcome::Shed.into()), callers_of: None }
    }

    pub fn missed() -> Self {
        Self { outcome: Arc::new(Outcome::Missed.into()), callers_of: None }
    }

    pub fn callers_of(&self, frame: usize) -> Self {
        Self { callers_of: Some(frame), ..self.clone() }
    }

    pub fn is_ready(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Whether it is known to bring no stack.
    pub fn is_void(&self) -> bool {
        matches!(self.outcome.get(), Some(Outcome::Shed | Outcome::Missed))
    }

    /// Whether taking it now would lose a stack that the daemon should have had.
    pub fn is_a_loss(&self) -> bool {
        matches!(self.outcome.get(), None | Some(Outcome::Shed))
    }

    /// Gives `event` the stack and its caveats, or marks it as having none.
    pub fn attach(&self, mut event: Event) -> Event {
        if let Some(Outcome::Kernel(name, value)) = self.outcome.get() {
            event.args.push((name.clone(), value.clone()));
            return event;
        }
        let mut flag = |name: &str, is_set: bool| {
            event.args.extend(is_set.then(|| (name.into(), Value::Flag(true))));
        };
        let Some(Outcome::Resolved(resolved)) = self.outcome.get() else {
            flag("stack_lost", true);
            return event;
        };
        flag("stack_cut", resolved.is_cut);
        flag("stack_guessed", resolved.is_guessed);
        flag("stack_python_only", resolved.is_python_only);
        event.stack = Some(match self.callers_of.and_then(|frame| resolved.callers.get(frame)) {
            Some(&first) => resolved.stack[first..].into(),
            None => resolved.stack.clone(),
        });
        event
    }

    /// For a span in flight, which is listed again once its stack is there.
    pub fn attach_if_ready(&self, event: Event) -> Event {
        if self.is_ready() { self.attach(event) } else { event }
    }

    pub(super) fn fill_kernel(&self, (name, value): (&str, Value)) {
        let _ = self.outcome.set(Outcome::Kernel(name.into(), value));
    }

    pub(super) fn fill(&self, resolved: Resolved) {
        let _ = self.outcome.set(Outcome::Resolved(resolved));
    }
}
