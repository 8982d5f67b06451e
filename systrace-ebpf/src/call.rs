//! The generic call probe. One program serves every entry and return instruction in the catalog.

use aya_ebpf::{
    EbpfContext,
    macros::{map, uprobe},
    maps::{HashMap, LruHashMap},
    programs::ProbeContext,
};
use aya_log_ebpf::debug;
use systrace_common::{
    event::{Call, Kind},
    probe::{Edge, Fetch, MAX_VALUES, Report, Site, SiteKey},
};

use crate::{
    ring,
    stack::{self, INTERPRETERS, Stack},
    sys::{self, REGISTERS},
    task::Thread,
    watch,
};

#[map]
static SITES: HashMap<SiteKey, Site> = HashMap::with_max_entries(16384, 0);

/// Output pointers of calls in flight, by thread and stack pointer. A call that throws never
/// collects its entry, hence the LRU. The loader sets the size.
#[map]
static OUTPUTS: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(0, 0);

#[uprobe]
fn call(ctx: ProbeContext) {
    handle(&ctx);
}

#[inline(always)]
fn handle(ctx: &ProbeContext) -> Option<()> {
    let thread = Thread::current()?;
    let key = SiteKey { address: register(ctx, REGISTERS.instruction)?, pid: thread.pid.into() };
    let Some(site) = sys::get(&SITES, &key) else {
        debug!(ctx, "process {} hit a probe at {:x} that is not armed", thread.pid, key.address);
        return None;
    };
    let mut call = Call {
        header: thread.header(if site.edge == Edge::ENTRY { Kind::ENTER } else { Kind::RETURN }),
        stack_pointer: register(ctx, REGISTERS.stack)?,
        values: [0; MAX_VALUES],
        probe: site.probe,
        valid: 0,
    };
    let frame = [thread.tid.into(), call.stack_pointer];

    if site.edge == Edge::ENTRY {
        for (index, value) in site.values.iter().enumerate() {
            store(&mut call, index, fetch(ctx, value));
        }
        if let Some(output) = fetch(ctx, &site.output) {
            // If this fails, the return reports its output as unread.
            let _ = OUTPUTS.insert(frame, output, 0);
        }
        if let Some(text) = fetch(ctx, &site.text) {
            ring::send_with_text(&call, text, thread.process, site.counter);
            return Some(());
        }
    } else if site.edge == Edge::RETURN {
        store(&mut call, Call::RETURNED, register(ctx, REGISTERS.returned));
        if site.output.wanted != 0 {
            store(&mut call, Call::OUTPUT, sys::take(&OUTPUTS, &frame).and_then(sys::read_user));
        }
    }
    let is_collection = site.report == Report::COLLECTION;
    let with_stack =
        site.report == Report::CALL_AND_STACK || (is_collection && site.edge == Edge::ENTRY);
    let stack =
        if with_stack { stack::send(&call.header, !is_collection) } else { Stack::Familiar };
    if is_collection {
        call.header.kind = if site.edge == Edge::ENTRY { Kind::GC_BEGIN } else { Kind::GC_END };
        watch::send_collection(
            stack,
            call.header,
            sys::get(&INTERPRETERS, &thread.pid)?.collecting,
            thread,
        );
    } else {
        ring::send_after(stack, &call, thread.process, site.counter);
    }
    Some(())
}

/// The verifier forbids indexing the context by a variable, but allows a checked read of it.
#[inline(always)]
fn register(ctx: &ProbeContext, index: u8) -> Option<u64> {
    sys::read_kernel(ctx.as_ptr() as u64, u32::from(index) * 8)
}

#[inline(always)]
fn fetch(ctx: &ProbeContext, fetch: &Fetch) -> Option<u64> {
    if fetch.wanted == 0 {
        return None;
    }
    let mut value = register(ctx, fetch.register)?;
    for (index, &offset) in fetch.offsets.iter().enumerate() {
        if index < fetch.loads.into() {
            value = sys::read_user(value.wrapping_add(offset.into()))?;
        }
    }
    Some(value)
}

#[inline(always)]
fn store(call: &mut Call, index: usize, value: Option<u64>) {
    if let (Some(slot), Some(value)) = (call.values.get_mut(index), value) {
        *slot = value;
        call.valid |= 1 << index;
    }
}
