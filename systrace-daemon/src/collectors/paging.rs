//! The `paging` collector: reclaim, compaction, and counts of page faults.
//!
//! A fault that blocks is a wait like any other, so `waits` records those.

use std::{collections::BTreeMap, mem};

use aya::programs::perf_event::SoftwareEvent;
use systrace_common::{
    event::Kind,
    wait::{Cause, Stall},
};
use systrace_recording::{End, Event, Role};

use super::{Context, Handler, OpenSpans, Output, Reading, SCHED, Setup, Update};
use crate::{
    catalog::Catalog,
    kernel::{Hook, KernelEvent},
    stacks::PendingStack,
    target::Target,
};

pub const NAME: &str = "paging";

pub static HOOK: Hook = Hook {
    perf_event: Some(("major_fault", SoftwareEvent::PageFaultsMaj, Some(1))),
    tracepoints: &[
        ("housekeeping_end", "mm_vmscan_direct_reclaim_end"),
        ("reclaim_begin", "mm_vmscan_direct_reclaim_begin"),
    ],
    // A kernel without these has no such work either.
    optional: &[
        ("housekeeping_end", "mm_vmscan_memcg_reclaim_end"),
        ("reclaim_begin", "mm_vmscan_memcg_reclaim_begin"),
        ("housekeeping_end", "mm_compaction_end"),
        ("compaction_begin", "mm_compaction_begin"),
    ],
    ..Hook::EMPTY
};

struct Paging {
    process: u32,
    /// By thread, the outermost first.
    open: BTreeMap<u32, Vec<(Event, PendingStack)>>,
}

pub fn handler(setup: Setup) -> Box<dyn Handler> {
    Box::new(Paging { process: setup.process, open: BTreeMap::new() })
}

pub fn poll(target: &Target) -> Vec<Reading> {
    let counts =
        ["minor faults", "major faults"].into_iter().zip(target.faults().into_iter().flatten());
    counts.map(|(name, count)| (name, "count", count)).collect()
}

impl Handler for Paging {
    fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let (tid, time_ns) = (event.header.tid, event.header.time_ns);
        let name = match (event.header.kind, event.read::<Stall>().map(|stall| stall.cause)) {
            (Kind::STALL, Some(Cause::RECLAIM)) => "reclaim",
            (Kind::STALL, Some(Cause::COMPACTION)) => "compaction",
            (Kind::STALL, Some(Cause::HOUSEKEEPING_END)) => {
                let innermost = self.open.get_mut(&tid).and_then(Vec::pop);
                return out.extend(innermost.map(|it| ended(it, End::Returned, Some(time_ns))));
            }
            (Kind::THREAD_EXIT, _) => return drop(self.open.remove(&tid)),
            _ => return,
        };
        let span = Event::open_span(self.process, tid, time_ns, name.into(), Role::Paging);
        self.open.entry(tid).or_default().push((span, context.stacks.stack()));
    }

    fn update(&mut self, update: &Update<'_>, catalog: &Catalog, out: &mut Vec<Output>) {
        if let Update::Switched { collector: NAME | SCHED, is_on: false } = update {
            self.end_all(End::Lost, None, catalog, out);
        }
    }

    fn end_all(&mut self, how: End, time_ns: Option<u64>, _: &Catalog, out: &mut Vec<Output>) {
        let all = mem::take(&mut self.open).into_values().flatten();
        out.extend(all.map(|it| ended(it, how, time_ns)));
    }

    fn list_open(&self, _: &Catalog, open: &mut OpenSpans) {
        let all = self.open.values().flatten();
        open.for_ledger.spans.extend(all.map(|(span, stack)| stack.attach_if_ready(span.clone())));
    }
}

fn ended((span, stack): (Event, PendingStack), how: End, time_ns: Option<u64>) -> Output {
    Output::Stacked(span.ended(how, time_ns), stack)
}
