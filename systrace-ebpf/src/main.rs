//! systrace's eBPF programs. They only filter and copy; pairing and judging happen in the daemon.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has no stable atomic add")]

mod call;
mod lifecycle;
mod ring;
mod sched;
#[expect(unsafe_code, reason = "the one place that touches raw memory")]
mod sys;
mod task;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses any program that can get here.
    loop {}
}
