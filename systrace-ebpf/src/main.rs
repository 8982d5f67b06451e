//! systrace's eBPF programs. They only filter and copy; pairing and judging happen in the daemon.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has no stable atomic add")]

mod call;
mod files;
mod focus;
mod incident;
mod inspect;
mod lifecycle;
mod reset;
mod ring;
mod sched;
mod stack;
mod switches;
#[expect(unsafe_code, reason = "the one place that touches raw memory")]
mod sys;
mod task;
mod wait;
mod watch;
