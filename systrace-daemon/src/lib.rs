//! `systrace-daemon`: records a running training job from outside, with eBPF.
//!
//! `ARCHITECTURE.md` shows how the parts fit together, and `tests/layers.rs` says which
//! module may use which.

mod binary;
mod caller;
mod catalog;
mod check;
mod cli;
mod clock;
mod collectors;
mod config;
mod control;
mod detail;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod helper;
mod kernel;
mod live;
mod logging;
mod messages;
mod options;
mod protocol;
mod python;
mod recorder;
mod remote;
mod server;
mod service;
mod stacks;
mod supervise;
mod sys_trace;
mod target;
mod text;
mod trace;
mod tracker;

pub use cli::main;
