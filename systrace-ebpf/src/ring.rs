//! The one way out to the daemon.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_CONS_POS, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    macros::map,
    maps::{Array, RingBuf},
};
use bytemuck::Pod;
use systrace_common::{
    event::{Call, CallWithText},
    process::UNCOUNTED,
    stack::StackPage,
};

use crate::{
    stack::Stack,
    sys::{self, Process, WAKE_AT_BYTES},
};

/// How far the daemon had read when it was last woken because the ring was filling.
#[map]
static WOKEN_AT: Array<u64> = Array::with_max_entries(1, 0);

/// The loader sets the size.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(0, 0);

/// Sends an event for the daemon's next round, or counts it as dropped.
#[inline(always)]
pub fn send<T>(event: &T, process: Process, counter: u16) {
    send_after(Stack::Known, event, process, counter);
}

/// Sends an event that the daemon should act on at once.
#[inline(always)]
pub fn send_now<T>(event: &T, process: Process) {
    send_after(Stack::New, event, process, UNCOUNTED);
}

/// Sends the event that a stack belongs to.
#[inline(always)]
pub fn send_after<T>(stack: Stack, event: &T, process: Process, counter: u16) {
    let flags = match stack {
        Stack::Known => wake_if_filling(),
        Stack::New => BPF_RB_FORCE_WAKEUP.into(),
    };
    if EVENTS.output::<T>(event, flags).is_err() {
        process.count_drop(counter);
    }
}

/// Sends an event that is too large for the stack. Returns whether there was room.
#[inline(always)]
pub fn send_in_place<T: Pod>(fill: impl FnOnce(&mut T), process: Process, counter: u16) -> bool {
    let is_sent = sys::build_in(&EVENTS, wake_if_filling(), fill);
    if !is_sent {
        process.count_drop(counter);
    }
    is_sent
}

/// Like [`send_in_place`], for an event that the daemon should act on at once.
#[inline(always)]
pub fn send_in_place_now<T: Pod>(fill: impl FnOnce(&mut T), process: Process, counter: u16) {
    if !sys::build_in(&EVENTS, BPF_RB_FORCE_WAKEUP.into(), fill) {
        process.count_drop(counter);
    }
}

/// As the ring fills, native frames are shed first, then Python's, and events last.
#[inline(always)]
pub fn has_room_for_native_stack() -> bool {
    has_page_free_in(2)
}

#[inline(always)]
fn has_page_free_in(quarters: u64) -> bool {
    let used = EVENTS.query(BPF_RB_AVAIL_DATA.into());
    used + size_of::<StackPage>() as u64 <= quarters * WAKE_AT_BYTES.load()
}

/// Sends a piece of a stack. Returns whether there was room.
#[inline(always)]
pub fn send_piece<T: Pod>(fill: impl FnOnce(&mut T)) -> bool {
    // Its event wakes the daemon if need be.
    has_page_free_in(3) && sys::build_in(&EVENTS, BPF_RB_NO_WAKEUP.into(), fill)
}

/// Sends what must leave room for the host's events. Returns whether there was enough.
#[inline(always)]
pub fn send_bulk<T: Pod>(fill: impl FnOnce(&mut T)) -> bool {
    has_page_free_in(3) && sys::build_in(&EVENTS, wake_if_filling(), fill)
}

/// Sends `call` with the string at `text` in the current process.
#[inline(always)]
pub fn send_with_text(call: &Call, text: u64, process: Process, counter: u16) {
    let flags = wake_if_filling();
    let Some(mut slot) = EVENTS.reserve::<CallWithText>(0) else {
        return process.count_drop(counter);
    };
    sys::write_with_text(&mut slot, call, text);
    slot.submit(flags);
}

/// A wake-up costs the traced thread an interrupt, so the daemon reads on a timer, and is woken
/// only when the ring is filled past a mark, and once for as long as it reads nothing.
#[inline(always)]
fn wake_if_filling() -> u64 {
    if EVENTS.query(BPF_RB_AVAIL_DATA.into()) >= WAKE_AT_BYTES.load()
        && let Some(woken_at) = sys::only(&WOKEN_AT)
    {
        // One more, so that a ring that was never read differs from the map's first value.
        let position = EVENTS.query(BPF_RB_CONS_POS.into()) + 1;
        if core::mem::replace(woken_at, position) != position {
            return BPF_RB_FORCE_WAKEUP.into();
        }
    }
    BPF_RB_NO_WAKEUP.into()
}
