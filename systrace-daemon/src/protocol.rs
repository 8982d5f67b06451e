//! What the service and a recorder send each other, as lines of JSON on a socket pair.
//!
//! The recorder stops when its input ends, so also when the service is killed.

use std::io;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use systrace_control::{Overview, Reply, Request};
use tokio::{
    io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader},
    net::unix::{OwnedReadHalf, OwnedWriteHalf},
};

use crate::{kernel::DispatcherSlot, options::RecordingOptions};

/// The first message to a recorder.
#[derive(Deserialize, Serialize)]
pub struct Start {
    /// They include the job's labels.
    pub options: RecordingOptions,
    /// The user and group that own the recording.
    pub owner: Option<(u32, u32)>,
    /// The user who may read it through the service.
    pub user: Option<u32>,
    pub roots: Vec<ProcessId>,
    /// Without one, the recorder attaches to the scheduler itself.
    pub slot: Option<DispatcherSlot>,
}

#[derive(Deserialize, Serialize)]
pub enum ToRecorder {
    Follow(ProcessId),
    /// The reply bears the same number.
    Request(u64, Request),
}

#[derive(Deserialize, Serialize)]
pub enum FromRecorder {
    /// The probes are attached. The summary is for the log.
    Ready {
        /// The name of its folder.
        recording: String,
        summary: String,
    },
    Reply(u64, Reply),
    Finished(Overview),
}

/// The start time tells a process from a later one with the same pid.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct ProcessId {
    pub pid: u32,
    pub start_ns: u64,
}

pub async fn send(socket: &mut OwnedWriteHalf, message: &impl Serialize) -> io::Result<()> {
    let line = serde_json::to_string(message).inspect_err(|it| {
        log::error!("cannot send a message between the service and a recorder: {it}")
    })?;
    socket.write_all((line + "\n").as_bytes()).await
}

/// Returns `None` once the other side has closed the socket.
pub async fn receive<T: DeserializeOwned>(socket: &mut BufReader<OwnedReadHalf>) -> Option<T> {
    serde_json::from_str(&socket.lines().next_line().await.ok()??)
        .inspect_err(|it| {
            log::error!("cannot read a message between the service and a recorder: {it}")
        })
        .ok()
}
