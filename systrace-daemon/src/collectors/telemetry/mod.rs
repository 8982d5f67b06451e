//! The `telemetry` collector: devices' gauges and the machine's faults, with nothing in the job.
//!
//! A driver or its library can hang or crash, so each vendor is read by a process of its own.

mod amd;
mod dcmi;
mod faults;
mod forwarder;
mod gpm;
mod kernel_log;
mod kfd;
mod nvml;
mod reader;
mod supervisor;

use std::{sync::mpsc, thread};

use anyhow::Result;
pub use reader::{OPTION, Source, read};
use systrace_recording::device::TELEMETRY;

use self::{forwarder::Forwarder, kernel_log::Logged, reader::Reading};
use super::{CollectorSettings, CollectorThread, ThreadContext};

/// The window for devices' hardware counters.
pub const COUNTERS: &str = "device-counters";

enum Message {
    Readings(Source, Vec<Reading>),
    Failure(Source, String),
    /// The host has no devices of that source.
    Absent,
    Logged(Logged),
    Stop,
}

/// A traced process.
#[derive(Clone, Copy)]
struct Member {
    id: u32,
    pid: u32,
}

pub fn start(_: &CollectorSettings, context: ThreadContext) -> Result<CollectorThread> {
    run(TELEMETRY, &[Source::Amd, Source::Ascend, Source::Nvidia], context)
}

pub fn start_counters(_: &CollectorSettings, context: ThreadContext) -> Result<CollectorThread> {
    let has_amd = context.driver_root.join(amd::KFD).exists();
    let mut running = run(COUNTERS, &[Source::NvidiaCounters], context)?;
    let limit =
        "AMD's counters come only from a job that has the bridge and SYSTRACE_DEVICE_COUNTERS=1";
    running.limit = has_amd.then(|| limit.into());
    Ok(running)
}

/// The threads that read are never joined, as each may wait for ever: for a line, or for a driver.
fn run(name: &'static str, sources: &[Source], context: ThreadContext) -> Result<CollectorThread> {
    let (send, messages) = mpsc::sync_channel(16);
    for &source in sources {
        let (root, send) = (context.driver_root.clone(), send.clone());
        thread::Builder::new()
            .name(name.into())
            .spawn(move || supervisor::run(source, &root, &send))?;
    }
    let log = match (name == TELEMETRY).then(|| kernel_log::open(&context.driver_root)) {
        Some(Ok(file)) => {
            let send = send.clone();
            thread::Builder::new()
                .name(name.into())
                .spawn(move || kernel_log::follow(file, &send))?;
            Some(Ok(()))
        }
        Some(Err(error)) => Some(Err(error)),
        None => None,
    };
    let count = sources.len();
    let mut running = context
        .spawn(name, move |context| Forwarder::new(name, context, log, count).run(&messages))?;
    running.switch_off = Some(Box::new(move || drop(send.try_send(Message::Stop))));
    Ok(running)
}
