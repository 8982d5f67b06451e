//! What the eBPF programs and the daemon must agree on, byte for byte.

#![no_std]

pub mod activity;
pub mod dispatch;
pub mod event;
pub mod incident;
pub mod kernel;
pub mod probe;
pub mod process;
pub mod python;
pub mod stack;
pub mod torchscript;
pub mod wait;
pub mod watch;
