//! Safe wrappers around the helpers and raw pointers that the programs need.

use core::{
    intrinsics::{AtomicOrdering, atomic_xadd},
    mem::MaybeUninit,
    ptr::NonNull,
};

use aya_ebpf::{
    Global,
    helpers::{bpf_probe_read_kernel, bpf_probe_read_user, generated},
    maps::{HashMap, LruHashMap, ring_buf::RingBufEntry},
};
use systrace_common::{
    event::{Call, CallWithText, MAX_TEXT},
    kernel::{PidNamespace, SchedLayout, TaskLayout},
    process::Followed,
};

/// The kernel offers its memory-reading helpers only to GPL-compatible programs.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

macro_rules! set_by_the_loader {
    ($($name:ident: $type:ty),*) => {$(
        #[unsafe(no_mangle)]
        // SAFETY: these types hold only integers.
        pub static $name: Global<$type> = Global::new(unsafe { core::mem::zeroed() });
    )*};
}

set_by_the_loader!(
    TASK_LAYOUT: TaskLayout,
    SCHED_LAYOUT: SchedLayout,
    PID_NAMESPACE: PidNamespace,
    WAKE_AT_BYTES: u64
);

/// An integer, for which any bytes are a valid value.
pub trait Word {}
impl Word for u32 {}
impl Word for u64 {}

pub fn now_ns() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_ktime_get_boot_ns() }
}

pub fn current_task() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_get_current_task() }
}

#[inline(always)]
pub fn read_kernel<T: Word>(base: u64, offset: u32) -> Option<T> {
    // SAFETY: the helper turns a fault into an error.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset.into()) as *const T) }.ok()
}

#[inline(always)]
pub fn read_user(address: u64) -> Option<u64> {
    // SAFETY: the helper turns a fault into an error.
    unsafe { bpf_probe_read_user(address as *const u64) }.ok()
}

/// Fills `slot` in place, since the text is too large to pass through the 512-byte stack.
#[inline(always)]
pub fn write_with_text(slot: &mut RingBufEntry<CallWithText>, call: &Call, address: u64) {
    let slot = MaybeUninit::as_mut_ptr(slot);
    // SAFETY: both writes stay inside the reserved slot. On a fault the helper zeroes the text.
    unsafe {
        (&raw mut (*slot).call).write(*call);
        let text = &raw mut (*slot).text;
        generated::bpf_probe_read_user_str(text.cast(), MAX_TEXT as u32, address as *const _);
    }
}

#[inline(always)]
pub fn get<K, V>(map: &'static HashMap<K, V>, key: &K) -> Option<&'static V> {
    // SAFETY: the maps are preallocated, so the memory outlives a concurrent removal.
    unsafe { map.get(key) }
}

#[inline(always)]
pub fn take<K>(map: &LruHashMap<K, u64>, key: &K) -> Option<u64> {
    // SAFETY: the value is copied at once, and only this thread uses the key.
    let value = *unsafe { map.get(key) }?;
    map.remove(key).ok().map(|()| value)
}

/// Adds one to a counter in a map, which other CPUs may be raising too.
#[inline(always)]
pub fn increment(counter: *mut u64) {
    // SAFETY: the verifier accepts only an aligned pointer into a map's value.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
}

/// An entry of the process table, shared with other CPUs.
#[derive(Clone, Copy)]
pub struct Process(NonNull<Followed>);

impl Process {
    /// The entry of `pid`, unless that process has exited.
    #[inline(always)]
    pub fn live(table: &HashMap<u32, Followed>, pid: u32) -> Option<Self> {
        let entry = NonNull::new(table.get_ptr_mut(pid)?)?;
        // SAFETY: the table is preallocated, so the memory outlives a concurrent removal.
        (unsafe { (*entry.as_ptr()).exited } == 0).then_some(Self(entry))
    }

    pub fn drops(self) -> u32 {
        // SAFETY: as in `live`.
        unsafe { (*self.0.as_ptr()).drops as u32 }
    }

    pub fn mark_exited(self) {
        // SAFETY: as in `live`.
        unsafe { (*self.0.as_ptr()).exited = 1 }
    }

    #[inline(always)]
    pub fn count_drop(self, counter: u16) {
        // SAFETY: as in `live`.
        let entry = unsafe { &mut *self.0.as_ptr() };
        increment(&raw mut entry.drops);
        if let Some(lost) = entry.lost.get_mut(usize::from(counter)) {
            increment(lost);
        }
    }
}
