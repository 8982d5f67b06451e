//! Which collectors record. A switch works at once, while detaching takes its time.

use aya_ebpf::{macros::map, maps::Array};
use systrace_common::process::Switches;

#[map]
static SWITCHES: Array<Switches> = Array::with_max_entries(1, 0);

/// True for [`UNCOUNTED`](systrace_common::process::UNCOUNTED), so that what has begun can end.
#[inline(always)]
pub fn is_on(counter: u16) -> bool {
    SWITCHES.get(0).is_none_or(|switches| !has(switches.off, counter))
}

#[inline(always)]
pub fn takes_stacks(counter: u16) -> bool {
    SWITCHES.get(0).is_none_or(|switches| !has(switches.stackless, counter))
}

#[inline(always)]
fn has(bits: u32, counter: u16) -> bool {
    bits.checked_shr(counter.into()).is_some_and(|bits| bits & 1 != 0)
}
