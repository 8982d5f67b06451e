//! A stack, or the result of a lookup, that may not be ready yet.

use std::sync::{Arc, OnceLock};

use systrace_recording::{Event, Frame, Language, Stack, Value, arg};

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
pub enum Outcome {
    Resolved(Resolved),
    /// The result of a lookup, as arguments for the event.
    Args(Vec<(Arc<str>, Value)>),
    /// The daemon or the ring had no room for it.
    Shed,
    /// Its thread woke while it was read.
    Missed,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PendingStack {
    outcome: Arc<OnceLock<Outcome>>,
    /// Only the callers of this raw Python frame are wanted.
    callers_of: Option<usize>,
    /// The result of a lookup, or the stack of the thread that this one waits for.
    more: Option<Arc<OnceLock<Outcome>>>,
}

impl PendingStack {
    pub fn shed() -> Self {
        Self { outcome: Arc::new(Outcome::Shed.into()), ..Self::default() }
    }

    pub fn missed() -> Self {
        Self { outcome: Arc::new(Outcome::Missed.into()), ..Self::default() }
    }

    pub fn callers_of(&self, frame: usize) -> Self {
        Self { callers_of: Some(frame), ..self.clone() }
    }

    pub fn is_ready(&self) -> bool {
        self.outcome.get().is_some() && self.more.as_ref().is_none_or(|more| more.get().is_some())
    }

    pub fn with(&self, more: Self) -> Self {
        Self { more: Some(more.outcome), ..self.clone() }
    }

    pub fn frames(&self) -> Option<&Stack> {
        let Outcome::Resolved(resolved) = self.outcome.get()? else { return None };
        Some(&resolved.stack)
    }

    /// The frame that each raw Python frame has become, by its index. A hidden one is left out.
    pub fn python_frames(&self) -> impl DoubleEndedIterator<Item = (usize, &Frame)> {
        let resolved = self
            .outcome
            .get()
            .and_then(|it| if let Outcome::Resolved(it) = it { Some(it) } else { None });
        resolved.into_iter().flat_map(|Resolved { stack, callers, .. }| {
            let own = callers
                .iter()
                .enumerate()
                .filter(|&(index, end)| index == 0 || callers[index - 1] != *end);
            own.filter_map(|(index, end)| {
                Some((
                    index,
                    stack.get(end.checked_sub(1)?).filter(|it| it.lang == Language::Python)?,
                ))
            })
        })
    }

    pub fn is_shed_or_missed(&self) -> bool {
        matches!(self.outcome.get(), Some(Outcome::Shed | Outcome::Missed))
    }

    /// Whether taking it now would lose a stack that the daemon should have had.
    pub fn is_a_loss(&self) -> bool {
        matches!(self.outcome.get(), None | Some(Outcome::Shed))
    }

    /// Gives `event` the stack and its caveats, or marks it as having none.
    pub fn attach(&self, mut event: Event) -> Event {
        match self.more.as_ref().and_then(|more| more.get()) {
            Some(Outcome::Args(args)) => event.args.extend_from_slice(args),
            Some(Outcome::Resolved(holder)) => {
                event.set(arg::HOLDER_STACK, Value::Stack(holder.stack.clone()))
            }
            _ => {}
        }
        if let Some(Outcome::Args(args)) = self.outcome.get() {
            event.args.extend_from_slice(args);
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
        flag(arg::STACK_PYTHON_ONLY, resolved.is_python_only);
        event.stack = Some(match self.callers_of.and_then(|frame| resolved.callers.get(frame)) {
            Some(&first) => resolved.stack[first..].into(),
            None => resolved.stack.clone(),
        });
        event
    }

    /// A span in flight is listed at each flush, so its stack can wait for a later one.
    pub fn attach_if_ready(&self, event: Event) -> Event {
        if self.is_ready() { self.attach(event) } else { event }
    }

    pub(super) fn fill(&self, outcome: Outcome) {
        let _ = self.outcome.set(outcome);
    }
}
