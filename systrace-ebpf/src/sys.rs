//! Safe wrappers around the helpers and raw pointers that the programs need.

use core::{
    intrinsics::{AtomicOrdering, atomic_xadd},
    mem::MaybeUninit,
    ptr::NonNull,
};

use aya_ebpf::{
    EbpfContext, Global,
    helpers::{bpf_probe_read_kernel, generated},
    maps::{
        Array, HashMap, LruHashMap, PerCpuArray, ProgramArray, RingBuf, ring_buf::RingBufEntry,
    },
    programs::PerfEventContext,
};
use bytemuck::Pod;
use systrace_common::{
    event::{Call, CallWithText, MAX_TEXT},
    kernel::{FileLayout, PidNamespace, SchedLayout, SocketLayout, StackLayout, TaskLayout},
    probe::Registers,
    process::Followed,
    python::{HEAD_WORDS, Head, Memory},
    wait::{FileCall, MAX_NAME, MAX_PATH},
};

/// The kernel offers its memory-reading helpers only to GPL-compatible programs.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[cfg(bpf_target_arch = "x86_64")]
pub const REGISTERS: Registers = systrace_common::probe::X86_64;
#[cfg(bpf_target_arch = "aarch64")]
pub const REGISTERS: Registers = systrace_common::probe::AARCH64;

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
    STACK_LAYOUT: StackLayout,
    FILE_LAYOUT: FileLayout,
    SOCKET_LAYOUT: SocketLayout,
    PID_NAMESPACE: PidNamespace,
    WAKE_AT_BYTES: u64,
    COPIES_MESSAGES: u64
);

/// Makes global functions, which the verifier checks once, whatever calls them and how often.
/// Checked anew for each path and each turn of a loop, a stack is more than Linux 5.10 allows.
/// They can take and return only integers.
macro_rules! verified_once {
    ($($(#[$doc:meta])* $visibility:vis fn $name:ident $arguments:tt -> u64 $body:block)*) => {$(
        $(#[$doc])*
        #[expect(unsafe_code, reason = "only an exported function is global")]
        #[unsafe(no_mangle)]
        #[inline(never)]
        $visibility extern "C" fn $name $arguments -> u64 $body
    )*};
}
pub(crate) use verified_once;

/// An integer, for which any bytes are a valid value.
pub trait Word {}
impl Word for u8 {}
impl Word for u32 {}
impl Word for u64 {}

pub fn now_ns() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_ktime_get_boot_ns() }
}

pub fn random() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { generated::bpf_get_prandom_u32() }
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

/// Zero if it cannot be read. In a loop, LLVM may take the payload of a `None` from a stack slot
/// that it has never written, which Linux 5.10 refuses.
#[inline(always)]
pub fn kernel_word<T: Word + Pod>(base: u64, offset: u32) -> T {
    let mut word = [T::zeroed()];
    copy_kernel(&mut word, base.wrapping_add(offset.into()));
    word[0]
}

/// Fills `into` from the kernel's memory, or with zeros.
#[inline(always)]
pub fn copy_kernel<T: Pod>(into: &mut [T], address: u64) {
    let (bytes, into) = (size_of_val(into) as u32, into.as_mut_ptr().cast());
    // SAFETY: the helper turns a fault into an error, and any bytes are a valid `T`.
    unsafe { generated::bpf_probe_read_kernel(into, bytes, address as *const _) };
}

/// Fills `into` from the current process's memory, or with zeros. Returns whether it could read.
#[inline(always)]
pub fn copy_user<T: Pod>(into: &mut T, address: u64) -> bool {
    let (bytes, into) = (size_of::<T>() as u32, core::ptr::from_mut(into).cast());
    // SAFETY: as in `copy_kernel`.
    unsafe { generated::bpf_probe_read_user(into, bytes, address as *const _) == 0 }
}

/// Fills the first `bytes` of `into` from the current process's memory, or with zeros.
#[inline(always)]
pub fn copy_user_head(into: &mut [u64; HEAD_WORDS], address: u64, bytes: u32) -> Head<'_> {
    let bytes = u64::from(bytes).min(size_of_val(into) as u64) as u32;
    // SAFETY: as in `copy_kernel`.
    unsafe { generated::bpf_probe_read_user(into.as_mut_ptr().cast(), bytes, address as *const _) };
    Head(into)
}

/// Fills the first `bytes` of `into` from the current process's memory, and returns how many that is.
#[inline(always)]
pub fn copy_user_bytes<const N: usize>(into: &mut [u8; N], address: u64, bytes: u64) -> u64 {
    let (into, bytes) = (into.as_mut_ptr().cast(), bytes.min(N as u64));
    // SAFETY: as in `copy_kernel`.
    unsafe { generated::bpf_probe_read_user(into, bytes as u32, address as *const _) };
    bytes
}

/// Fills the first `bytes` of `into` from the current process's memory. Returns whether it could read.
#[inline(always)]
pub fn copy_user_part<const N: usize>(into: &mut [u8; N], address: u64, bytes: u64) -> bool {
    // Otherwise the bound is optimised away where the verifier cannot see why it holds.
    let (into, bytes) = (into.as_mut_ptr().cast(), core::hint::black_box(bytes).min(N as u64));
    // SAFETY: as in `copy_kernel`.
    unsafe { generated::bpf_probe_read_user(into, bytes as u32, address as *const _) == 0 }
}

/// Copies a string of the current process's, and returns its length with the NUL, or zero.
#[inline(always)]
pub fn copy_user_text<const N: usize>(into: &mut [u8; N], address: u64) -> u32 {
    let into = into.as_mut_ptr().cast();
    // SAFETY: as in `copy_kernel`.
    unsafe { generated::bpf_probe_read_user_str(into, N as u32, address as *const _) }.max(0) as u32
}

/// Adds a string of the kernel's to the path of `call`.
#[inline(always)]
pub fn append_name(call: &mut FileCall, address: u64) {
    // SAFETY: the field is valid. Read like this, its bound is not optimised away, and the
    // verifier has no values to tell one turn of a loop from the next by.
    let length = unsafe { (&raw const call.length).read_volatile() };
    let into = call.path.as_mut_ptr().wrapping_add(length as usize & MAX_PATH).cast();
    // SAFETY: as in `copy_kernel`, and the path has room for one more name.
    let added =
        unsafe { generated::bpf_probe_read_kernel_str(into, MAX_NAME as u32, address as *const _) };
    call.length = length.wrapping_add(added as u32);
}

/// The memory of the current process.
pub struct UserMemory;

impl Memory for UserMemory {
    #[inline(always)]
    fn word(&self, address: u64) -> u64 {
        let mut word = MaybeUninit::<u64>::uninit();
        // SAFETY: the helper writes all of the word, with zeros if it cannot read.
        unsafe {
            generated::bpf_probe_read_user(word.as_mut_ptr().cast(), 8, address as *const _);
            word.assume_init()
        }
    }
}

/// Builds an event in the ring itself. Returns whether there was room.
#[inline(always)]
pub fn build_in<T: Pod>(ring: &RingBuf, flags: u64, fill: impl FnOnce(&mut T)) -> bool {
    let Some(mut slot) = ring.reserve::<T>(0) else { return false };
    // SAFETY: the slot holds zeros or earlier events, and any bytes are a valid `T`.
    fill(unsafe { slot.assume_init_mut() });
    slot.submit(flags);
    true
}

/// The address of the watchpoint that fired, or of the fault.
#[inline(always)]
pub fn event_address(ctx: &PerfEventContext) -> u64 {
    // SAFETY: the kernel passes a valid context.
    unsafe { (*ctx.ctx).addr }
}

/// The one element of a map that no two programs write at once.
#[inline(always)]
pub fn only<V: Pod>(map: &'static Array<V>) -> Option<&'static mut V> {
    element(map, 0)
}

/// An element whose readers can live with a half-written one.
#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the value is the kernel's, and the map only a handle")]
pub fn element<V: Pod>(map: &'static Array<V>, index: u32) -> Option<&'static mut V> {
    // SAFETY: an array's memory lives as long as the program.
    map.get_ptr_mut(index).map(|value| unsafe { &mut *value })
}

/// This CPU's one element. Programs that interrupt each other must leave it as they found it.
#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "as for `element`")]
pub fn this_cpus<V: Pod>(map: &'static PerCpuArray<V>) -> Option<&'static mut V> {
    // SAFETY: as in `element`.
    map.get_ptr_mut(0).map(|value| unsafe { &mut *value })
}

/// A value whose writers take turns, or can live with a lost update.
#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the value is the kernel's, and the map only a handle")]
pub fn get_mut<K, V: Pod>(map: &'static HashMap<K, V>, key: &K) -> Option<&'static mut V> {
    // SAFETY: as in `get`, and any bytes are a valid `V`.
    map.get_ptr_mut(key).map(|value| unsafe { &mut *value })
}

/// Fills `slot` in place, since the text is too large to pass through the 512-byte stack.
#[inline(always)]
pub fn write_with_text(slot: &mut RingBufEntry<CallWithText>, call: &Call, address: u64) {
    let slot = MaybeUninit::as_mut_ptr(slot);
    // SAFETY: all writes stay inside the reserved slot. On a fault the helper zeroes the text.
    unsafe {
        (&raw mut (*slot).call).write(*call);
        (&raw mut (*slot).address).write(address);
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
pub fn copy<K, V: Pod>(map: &LruHashMap<K, V>, key: &K) -> Option<V> {
    // SAFETY: the value is copied at once, and any bytes are a valid `V`.
    unsafe { map.get(key) }.copied()
}

#[inline(always)]
pub fn take<K>(map: &LruHashMap<K, u64>, key: &K) -> Option<u64> {
    copy(map, key).filter(|_| map.remove(key).is_ok())
}

/// Adds one to a counter in a map, which other CPUs may be raising too.
#[inline(always)]
pub fn increment(counter: *mut u64) {
    // SAFETY: the verifier accepts only an aligned pointer into a map's value.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, 1) };
}

#[inline(always)]
fn add(counter: *mut u32, amount: u32) {
    // SAFETY: as in `increment`.
    unsafe { atomic_xadd::<u32, u32, { AtomicOrdering::Relaxed }>(counter, amount) };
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
            add(lost, 1);
        }
    }

    /// For records whose loss leaves no gap in the threads' own events.
    #[inline(always)]
    pub fn count_lost(self, counter: u16, count: u32) {
        // SAFETY: as in `live`.
        let entry = unsafe { &mut *self.0.as_ptr() };
        if let Some(lost) = entry.lost.get_mut(core::hint::black_box(usize::from(counter))) {
            add(lost, count);
        }
    }

    #[inline(always)]
    pub fn count_hit(self, counter: u16, spent_ns: u32) {
        // SAFETY: as in `live`.
        let entry = unsafe { &mut *self.0.as_ptr() };
        // Otherwise one copy of it is checked and another used, which older verifiers refuse.
        let index = core::hint::black_box(usize::from(counter));
        if let Some((hits, spent)) = entry.hits.get_mut(index).zip(entry.spent_ns.get_mut(index)) {
            add(hits, 1);
            add(spent, spent_ns);
        }
    }
}

/// Goes on in the program at `index`, and returns only if there is none.
#[inline(always)]
#[allow(dead_code, reason = "only the dispatcher uses it")]
pub fn tail_call(ctx: &impl EbpfContext, programs: &ProgramArray, index: u32) {
    // SAFETY: the kernel admits only programs of the caller's type to the array.
    unsafe { programs.tail_call(ctx, index) };
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses any program that can get here.
    loop {}
}
