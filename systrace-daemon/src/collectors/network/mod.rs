//! The `network` collector: faults of the job's TCP connections, and of the host's RDMA ports.

mod ports;
pub mod resets;
mod sock_diag;
mod tcp;

use anyhow::Result;

use super::{CollectorSettings, CollectorThread, ThreadContext, thread::paced};
use crate::messages::RecorderMessage;

pub const NAME: &str = "network";

pub fn start(_: &CollectorSettings, context: ThreadContext) -> Result<CollectorThread> {
    let (mut connections, mut ports) = (tcp::Connections::default(), ports::Ports::default());
    let folder = context.driver_root.join("sys/class/infiniband");
    let polls = vec![
        paced(move |processes| connections.poll(processes)),
        paced(move |processes| {
            // The ports of a job that cannot use them are no concern of its.
            let mut code = processes.iter().map(|(_, target)| target.code());
            let uses_rdma =
                code.any(|it| it.iter().any(|it| it.file_name().starts_with("libibverbs")));
            let faults = if uses_rdma { ports.poll(&folder) } else { Vec::new() };
            faults.into_iter().map(RecorderMessage::Fault).collect()
        }),
    ];
    Ok(context.poll(NAME, polls)?)
}
