//! Feeding made-up kernel events to handlers.

use bytemuck::{Pod, Zeroable as _, bytes_of};
use systrace_common::event::{Header, Kind};

use super::{Context, StackSource};
use crate::{
    catalog::Catalog,
    kernel::KernelEvent,
    stacks::{Lookup, PendingStack},
};

pub struct NoStacks;

impl StackSource for NoStacks {
    fn stack(&mut self) -> PendingStack {
        PendingStack::missed()
    }

    fn look_up(&mut self, _: Lookup) -> PendingStack {
        PendingStack::missed()
    }
}

pub fn context(catalog: &Catalog) -> Context<'_> {
    let stacks = Box::leak(Box::new(NoStacks));
    Context { catalog, python: None, shortest_ns: &[0; _], stacks, focus: None }
}

/// The header of an event in process 1.
pub fn header(kind: Kind, tid: u32, time_ns: u64) -> Header {
    Header { time_ns, pid: 1, tid, kind, ..Header::zeroed() }
}

pub fn event<T: Pod>(layout: &T) -> KernelEvent<'_> {
    KernelEvent::parse(bytes_of(layout)).unwrap()
}
