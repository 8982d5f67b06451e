//! The one way out to the daemon.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    macros::map,
    maps::RingBuf,
};
use systrace_common::{
    event::{Call, CallWithText},
    process::UNCOUNTED,
};

use crate::sys::{self, Process, WAKE_AT_BYTES};

/// The loader sets the size.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(0, 0);

/// Sends an event for the daemon's next round, or counts it as dropped.
#[inline(always)]
pub fn send<T>(event: &T, process: Process, counter: u16) {
    if EVENTS.output::<T>(event, wake_if_filling()).is_err() {
        process.count_drop(counter);
    }
}

/// Sends an event that the daemon should act on at once.
#[inline(always)]
pub fn send_now<T>(event: &T, process: Process) {
    if EVENTS.output::<T>(event, BPF_RB_FORCE_WAKEUP.into()).is_err() {
        process.count_drop(UNCOUNTED);
    }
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
/// only as the ring fills past a mark.
#[inline(always)]
fn wake_if_filling() -> u64 {
    const WIDER_THAN_ANY_EVENT: u64 = 2 * size_of::<CallWithText>() as u64;
    let past_mark = EVENTS.query(BPF_RB_AVAIL_DATA.into()).wrapping_sub(WAKE_AT_BYTES.load());
    if past_mark < WIDER_THAN_ANY_EVENT { BPF_RB_FORCE_WAKEUP } else { BPF_RB_NO_WAKEUP }.into()
}
