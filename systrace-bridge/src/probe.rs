//! The probe points, `systrace:activity` and `systrace:device_counters`.

use std::{
    arch::asm,
    sync::atomic::{AtomicU16, Ordering},
};

use systrace_common::activity::Batch;

/// The kernel counts the probes in these, and takes that back however their owner ends.
#[unsafe(link_section = ".probes")]
static ACTIVITY: AtomicU16 = AtomicU16::new(0);
#[unsafe(link_section = ".probes")]
static COUNTERS: AtomicU16 = AtomicU16::new(0);

#[derive(Clone, Copy)]
pub enum Probe {
    Activity,
    Counters,
}

/// A `nop`, and the note that tells tracers of it, as in SystemTap's `sdt.h`.
macro_rules! marker {
    ($name:literal, $semaphore:ident, $arguments:literal, $($operands:tt)*) => {
        asm!(
            "990: nop",
            ".pushsection .note.stapsdt, \"\", \"note\"",
            ".balign 4",
            ".4byte 8, 992f - 991f, 3",
            ".asciz \"stapsdt\"",
            "991: .8byte 990b, 0, {semaphore}",
            concat!(".asciz \"systrace\", \"", $name, "\", \"", $arguments, "\""),
            "992: .balign 4",
            ".popsection",
            semaphore = sym $semaphore,
            $($operands)*
        )
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! pass {
    ($name:literal, $semaphore:ident, $address:expr, $count:expr) => {
        marker!($name, $semaphore, "8@%rdi 8@%rsi", in("rdi") $address, in("rsi") $count, options(att_syntax, nostack))
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! pass {
    ($name:literal, $semaphore:ident, $address:expr, $count:expr) => {
        marker!($name, $semaphore, "8@x0 8@x1", in("x0") $address, in("x1") $count, options(nostack))
    };
}

impl Probe {
    pub fn listeners(self) -> u16 {
        let semaphore = match self {
            Self::Activity => &ACTIVITY,
            Self::Counters => &COUNTERS,
        };
        // The compiler cannot see the kernel write it.
        std::hint::black_box(semaphore).load(Ordering::Relaxed)
    }

    #[inline(never)]
    pub fn fire(self, batch: &Batch, count: u64) {
        // SAFETY: each runs only the `nop`.
        unsafe {
            match self {
                Self::Activity => pass!("activity", ACTIVITY, batch.as_ptr(), count),
                Self::Counters => pass!("device_counters", COUNTERS, batch.as_ptr(), count),
            }
        }
    }
}
