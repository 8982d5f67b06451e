//! A probed function that a thread is inside, and the spans that it is recorded as.

use std::mem::{Discriminant, discriminant};

use systrace_common::{event::Call, probe::Report};
use systrace_recording::{End, Event, Kind, Role};

use super::memory::Allocation;
use crate::{
    catalog::{Action, Probe, Symbol},
    collectors::Output,
    stacks::PendingStack,
};

pub struct Frame {
    pub entry: Call,
    pub span: Event,
    pub work: Work,
    /// Its stack, or its kernel's name.
    pub pending: Option<PendingStack>,
    /// It holds the thread up until the device has caught up.
    pub waits: bool,
    /// It allocates or frees for a runtime, perhaps by way of the layers below.
    pub is_layer: bool,
    pub may_jump: bool,
    pub enqueues: bool,
    pub symbol: Symbol,
    /// Its kind of action, if a layer can pass that on to the one below, so that only one counts.
    sort: Option<Discriminant<Action>>,
}

/// What a call is recorded as.
pub enum Work {
    Span,
    /// What it asks for, and what the layers below have allocated meanwhile.
    Allocating {
        own: Box<Allocation>,
        below: Vec<Allocation>,
    },
    /// A release of this address.
    Freeing(Option<u64>),
    /// The call is not recorded, but its text and that text's address are needed at its return.
    SavingText(Vec<u8>, u64),
    Nothing,
}

impl Frame {
    pub fn new(entry: Call, probe: &Probe, symbol: Symbol, span: Event) -> Self {
        let is_layered = matches!(
            probe.action,
            Action::Copy { .. }
                | Action::Launch { .. }
                | Action::Collective(_)
                | Action::Connect(_)
                | Action::Enqueue
                | Action::Dequeue
        );
        Self {
            entry,
            work: Work::Span,
            pending: None,
            waits: probe.role() == Role::DeviceWait
                || matches!(probe.action, Action::Copy { waits: true, .. }),
            is_layer: probe.site.report == Report::LAYER,
            may_jump: probe.runtime.is_some(),
            enqueues: matches!(probe.action, Action::Enqueue),
            sort: is_layered.then(|| discriminant(&probe.action)),
            symbol,
            span,
        }
    }

    /// Whether a call inside this one is only how this one gets done.
    pub fn covers(&self, inner: &Self) -> bool {
        self.sort.is_some() && self.sort == inner.sort || self.waits && inner.waits
    }

    pub fn estimated(mut self) -> Self {
        self.span.estimated = true;
        self
    }

    pub fn emit(self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        let is_unfinished = how != End::Returned;
        for span in self.spans(is_unfinished) {
            let span = span.ended(how, time_ns);
            out.push(match &self.pending {
                Some(pending) => Output::Stacked(span, pending.clone()),
                None => Output::Event(span),
            });
        }
    }

    pub fn in_flight(&self) -> impl Iterator<Item = Event> {
        self.spans(true).map(|span| match &self.pending {
            Some(pending) => pending.attach_if_ready(span),
            None => span,
        })
    }

    fn spans(&self, is_unfinished: bool) -> impl Iterator<Item = Event> {
        let own = match self.work {
            Work::Span => self.span.role(),
            Work::Allocating { .. } | Work::Freeing(_) if is_unfinished => self.span.role(),
            _ => None,
        };
        let besides = |role, is_due: bool| (is_due && own != Some(role)).then_some(role);
        let wait = besides(Role::DeviceWait, self.waits && own.is_some());
        let selected = besides(Role::Api, self.symbol.is_selected);
        let with_role = |role| Event {
            kind: Kind::Span { role, end_ns: None, end: End::Open },
            ..self.span.clone()
        };
        [own, wait, selected].into_iter().flatten().map(with_role)
    }
}
