//! The probe point, `systrace:activity`.

use std::{
    arch::asm,
    sync::atomic::{AtomicU16, Ordering},
};

use systrace_common::activity::Batch;

/// The kernel counts the probes here, and takes that back however their owner ends.
#[unsafe(link_section = ".probes")]
static SEMAPHORE: AtomicU16 = AtomicU16::new(0);

pub fn listeners() -> u16 {
    // The compiler cannot see the kernel write it.
    std::hint::black_box(&SEMAPHORE).load(Ordering::Relaxed)
}

/// A `nop`, and the note that tells tracers of it, as in SystemTap's `sdt.h`.
macro_rules! marker {
    ($arguments:literal, $($operands:tt)*) => {
        asm!(
            "990: nop",
            ".pushsection .note.stapsdt, \"\", \"note\"",
            ".balign 4",
            ".4byte 8, 992f - 991f, 3",
            ".asciz \"stapsdt\"",
            "991: .8byte 990b, 0, {semaphore}",
            concat!(".asciz \"systrace\", \"activity\", \"", $arguments, "\""),
            "992: .balign 4",
            ".popsection",
            semaphore = sym SEMAPHORE,
            $($operands)*
        )
    };
}

#[inline(never)]
pub fn fire(batch: &Batch, count: u64) {
    let address = batch.as_ptr();
    // SAFETY: it runs only the `nop`.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        marker!("8@%rdi 8@%rsi", in("rdi") address, in("rsi") count, options(att_syntax, nostack));
    }
    // SAFETY: it runs only the `nop`.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        marker!("8@x0 8@x1", in("x0") address, in("x1") count, options(nostack));
    }
}
