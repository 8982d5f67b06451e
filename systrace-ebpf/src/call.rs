//! The generic call probe. One program serves every entry and return instruction in the catalog.

use aya_ebpf::{
    EbpfContext,
    macros::{map, uprobe},
    maps::{HashMap, LruHashMap},
    programs::ProbeContext,
};
use aya_log_ebpf::debug;
use bytemuck::Zeroable as _;
use systrace_common::{
    activity::Activity,
    event::{Call, Kind},
    probe::{Edge, Fetch, Report, Site, SiteKey},
    process::{GC_COUNTER, UNCOUNTED},
};

use crate::{
    incident, ring,
    stack::{self, Depth, INTERPRETERS, Stack},
    switches::is_on,
    sys::{self, REGISTERS, kernel_word},
    task::Thread,
    watch,
};

/// In place of a stack pointer in a key of [`IN_FLIGHT`].
const OUTERMOST_LAYER: u64 = 0;
/// No runtime's layers lie further apart on the stack, so a more distant entry is a dead thread's.
const MAX_LAYER_DISTANCE: u64 = 1 << 20;

/// The loader sets the size.
#[map]
static SITES: HashMap<SiteKey, Site> = HashMap::with_max_entries(0, 0);

/// By thread and stack pointer, a call's output pointer; and by thread, the stack pointer of its
/// outermost [`Report::LAYER`]. A call that throws leaves its entries behind, hence the LRU. The
/// loader sets the size.
#[map]
static IN_FLIGHT: LruHashMap<[u64; 2], u64> = LruHashMap::with_max_entries(0, 0);

#[uprobe]
fn call(ctx: ProbeContext) {
    let Some(thread) = Thread::current() else { return };
    let registers = Registers(ctx.as_ptr() as u64);
    let key = SiteKey { address: registers.get(REGISTERS.instruction), pid: thread.pid.into() };
    let Some(site) = sys::get(&SITES, &key) else {
        debug!(&ctx, "process {} hit a probe at {:x} that is not armed", thread.pid, key.address);
        return;
    };
    let mut call = begin(thread, registers.get(REGISTERS.stack));
    if !is_on(site.counter) {
        return;
    }
    if site.report == Report::COLLECTION {
        collect(site.edge, &mut call, thread);
    } else if site.report == Report::ACTIVITY {
        pass_on(site, registers, &mut call, thread);
    } else if site.report == Report::EXCEPTION {
        if site.values[0].wanted == 0 || registers.fetch(&site.values[0], &mut call.values[0]) {
            incident::report_exception(&call.header, site.probe, call.values[0]);
        }
    } else if site.edge == Edge::ENTRY {
        call.function = key.address;
        enter(site, registers, &mut call, thread);
    } else {
        if site.edge == Edge::RETURN {
            add_results(registers, &mut call);
        }
        ring::send(&call, thread.process, UNCOUNTED);
    }
    thread.charge(site.payer, call.header.time_ns.wrapping_sub(site.surcharge_ns.into()));
}

#[inline(always)]
fn begin(thread: Thread, stack_pointer: u64) -> Call {
    let header = thread.header(Kind::RETURN);
    Call { header, stack_pointer, ..Call::zeroed() }
}

#[inline(always)]
fn enter(site: &Site, registers: Registers, call: &mut Call, thread: Thread) {
    (call.header.kind, call.probe, call.symbol) = (Kind::ENTER, site.probe, site.symbol);
    for (index, (fetch, value)) in site.values.iter().zip(&mut call.values).enumerate() {
        if fetch.wanted == 0 {
            break;
        }
        call.valid |= u64::from(registers.fetch(fetch, value)) << index;
    }
    let (tid, mut address) = (thread.tid.into(), 0);
    let is_inner = is_inside_a_layer(tid, call.stack_pointer);
    if site.output.wanted != 0 && registers.fetch(&site.output, &mut address) {
        // If this fails, the return reports its output as unread.
        let _ = IN_FLIGHT.insert([tid, call.stack_pointer], address, 0);
    }
    if site.text.wanted != 0 && registers.fetch(&site.text, &mut address) {
        return ring::send_with_text(call, address, thread.process, site.counter);
    }
    if site.report == Report::LAYER {
        if is_inner {
            return ring::send(call, thread.process, UNCOUNTED);
        }
        let _ = IN_FLIGHT.insert([tid, OUTERMOST_LAYER], call.stack_pointer, 0);
    }
    let stack = if site.report == Report::CALL {
        Stack::Known
    } else {
        let depth = if site.report == Report::CALL_AND_LINES { Depth::Lines } else { Depth::Whole };
        stack::send(&call.header, depth, site.counter)
    };
    ring::send_after(stack, call, thread.process, site.counter);
}

#[inline(always)]
fn add_results(registers: Registers, call: &mut Call) {
    let tid = call.header.tid.into();
    call.values[Call::RETURNED] = registers.get(REGISTERS.returned);
    call.valid = 1 << Call::RETURNED;
    if let Some(output) = sys::take(&IN_FLIGHT, &[tid, call.stack_pointer]) {
        let is_read = sys::copy_user(&mut call.values[Call::OUTPUT], output);
        call.valid |= u64::from(is_read) << Call::OUTPUT;
    }
    is_inside_a_layer(tid, call.stack_pointer);
}

/// Forgets the thread's outermost layer once it is back at that depth, by a return or a throw.
#[inline(always)]
fn is_inside_a_layer(tid: u64, stack_pointer: u64) -> bool {
    let key = [tid, OUTERMOST_LAYER];
    let Some(outermost) = sys::copy(&IN_FLIGHT, &key) else { return false };
    let is_inside = (1..MAX_LAYER_DISTANCE).contains(&outermost.wrapping_sub(stack_pointer));
    if !is_inside {
        let _ = IN_FLIGHT.remove(key);
    }
    is_inside
}

#[inline(always)]
fn collect(edge: Edge, call: &mut Call, thread: Thread) {
    let Some(interpreter) = sys::get(&INTERPRETERS, &thread.pid) else { return };
    let is_begin = edge == Edge::ENTRY;
    call.header.kind = if is_begin { Kind::GC_BEGIN } else { Kind::GC_END };
    let stack =
        if is_begin { stack::send(&call.header, Depth::Lines, GC_COUNTER) } else { Stack::Known };
    watch::send_collection(stack, &call.header, interpreter.collecting, thread);
}

#[inline(always)]
fn pass_on(site: &Site, registers: Registers, call: &mut Call, thread: Thread) {
    let (mut address, mut count) = (0, 0);
    registers.fetch(&site.values[0], &mut address);
    registers.fetch(&site.values[1], &mut count);
    call.header.kind = Kind::ACTIVITY;
    let fill = |activity: &mut Activity| {
        (activity.header, activity.count) = (call.header, count);
        sys::copy_user(&mut activity.batch, address);
    };
    if !ring::send_bulk(fill) {
        thread.process.count_lost(site.counter, count as u32);
    }
}

/// The address of the kernel's `pt_regs`.
#[derive(Clone, Copy)]
struct Registers(u64);

impl Registers {
    /// The verifier forbids indexing the context by a variable, but allows a checked read of it.
    #[inline(always)]
    fn get(self, index: u8) -> u64 {
        kernel_word(self.0, u32::from(index) * 8)
    }

    /// Returns whether it could be read.
    #[inline(always)]
    fn fetch(self, fetch: &Fetch, value: &mut u64) -> bool {
        *value = self.get(fetch.register);
        for (index, &offset) in fetch.offsets.iter().enumerate() {
            let address = value.wrapping_add_signed(offset.into());
            if index < fetch.loads.into() && !sys::copy_user(value, address) {
                return false;
            }
        }
        let mask = u64::MAX.wrapping_shr(fetch.unused_bits.into());
        *value = (*value & mask).wrapping_add_signed(fetch.addend.into());
        true
    }
}
