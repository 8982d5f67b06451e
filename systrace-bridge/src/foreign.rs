//! Calling the vendors' libraries, and being called by them.

use std::{
    ffi::{CStr, c_char, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
};

/// Small, as a vendor hands a buffer over only once all the work in it has finished.
const BUFFER_BYTES: usize = 256 << 10;

/// Declares a table of a library's functions, which all return a status.
macro_rules! functions {
    ($table:ident { $($name:ident = $symbol:literal($($argument:ty),*);)* }) => {
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> i32,)*
        }

        impl $table {
            /// `library` is a handle from `dlopen`, or `RTLD_DEFAULT`.
            fn find(library: *mut std::ffi::c_void) -> Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the signature is that of the vendor's header, and null becomes `None`.
                    $name: unsafe {
                        std::mem::transmute::<
                            *mut std::ffi::c_void,
                            Option<unsafe extern "C" fn($($argument),*) -> i32>,
                        >(libc::dlsym(library, $symbol.as_ptr()))
                    }
                    .ok_or_else(|| format!("the vendor's library has no {:?}", $symbol))?,
                )*})
            }
        }
    };
}

pub(crate) use functions;

pub fn check(what: &str, status: i32) -> Result<(), String> {
    if status == 0 { Ok(()) } else { Err(format!("{what} failed with status {status}")) }
}

/// All that the job's threads run of the bridge goes through this, so nothing unwinds into them.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// The first of `names` that the job has loaded, or else that can be. A second copy of a
/// profiling library would fight the first.
pub fn library(names: &[&CStr]) -> Option<*mut c_void> {
    let open = |flags| {
        // SAFETY: the names are the vendor's libraries, which are meant to be loaded like this.
        let mut handles = names.iter().map(|name| unsafe { libc::dlopen(name.as_ptr(), flags) });
        handles.find(|handle| !handle.is_null())
    };
    open(libc::RTLD_LAZY | libc::RTLD_NOLOAD).or_else(|| open(libc::RTLD_LAZY))
}

/// # Safety
///
/// `text` is null, or a C string that outlives the result.
pub unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: by the contract.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// Gives CUPTI or MSPTI a buffer for `free`. Without one, they count what they drop.
pub unsafe extern "C" fn lend_buffer(buffer: *mut *mut u8, size: *mut usize, most: *mut usize) {
    // SAFETY: the vendor passes three places to write to.
    unsafe {
        *buffer = libc::malloc(BUFFER_BYTES).cast();
        (*size, *most) = (if (*buffer).is_null() { 0 } else { BUFFER_BYTES }, 0);
    }
}

/// Calls `visit` with each record in such a buffer, and frees it.
///
/// # Safety
///
/// The vendor has just handed `buffer` back with `length` bytes in it, and `next` is its own.
pub unsafe fn take_buffer(
    buffer: *mut u8,
    length: usize,
    next: unsafe extern "C" fn(*mut u8, usize, *mut *const u32) -> i32,
    mut visit: impl FnMut(*const u32),
) {
    let mut record = std::ptr::null();
    // SAFETY: by the contract.
    while length > 0 && unsafe { next(buffer, length, &raw mut record) } == 0 {
        visit(record);
    }
    // SAFETY: it came from `lend_buffer`.
    unsafe { libc::free(buffer.cast()) };
}

pub fn now_ns(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only writes `time`.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
}

/// What turns a time on the vendor's clock into `CLOCK_BOOTTIME`, by a wrapping addition. It is
/// the tightest of a few tries, since the thread can be preempted between two clocks.
pub fn shift_ns(vendors_now_ns: impl Fn() -> u64) -> u64 {
    let attempt = |_| {
        let before_ns = now_ns(libc::CLOCK_BOOTTIME);
        let vendors_ns = vendors_now_ns();
        let spread_ns = now_ns(libc::CLOCK_BOOTTIME) - before_ns;
        (spread_ns, (before_ns + spread_ns / 2).wrapping_sub(vendors_ns))
    };
    (0..3).map(attempt).min().unwrap_or_default().1
}
