//! Who answers a client: this process's own recorder, or those of the service.

use std::sync::mpsc::Sender;

use anyhow::{Context as _, Result, anyhow};
use systrace_control::{Overview, Reply, Request};
use tokio::sync::{oneshot, watch};

use crate::{messages::ControlCommand, service::Directory};

#[derive(Clone)]
pub enum Backend {
    Recorder { commands: Sender<ControlCommand>, overview: watch::Receiver<Option<Overview>> },
    Service(Directory),
}

impl Backend {
    pub async fn answer(&self, request: Request) -> Result<Reply> {
        let (commands, overview) = match self {
            Self::Service(directory) => return directory.answer(request).await,
            Self::Recorder { commands, overview } => (commands, overview),
        };
        let (reply, replied) = oneshot::channel();
        let _ = commands.send(match request {
            Request::Top {} => return overview.borrow().clone().map(Reply::Top).context("the live verdict has failed; see the daemon's log. Recording goes on, so use `systrace report`"),
            Request::Status {} => ControlCommand::Status(reply),
            Request::Enable { collector, settings } => ControlCommand::Enable(collector, settings, reply),
            Request::Disable { collector } => ControlCommand::Disable(collector, reply),
        });
        replied.await.map_err(|_| anyhow!("the recording has ended"))
    }

    pub fn is_healthy(&self) -> bool {
        match self {
            Self::Recorder { overview, .. } => overview.has_changed().is_ok(),
            Self::Service(directory) => directory.is_healthy(),
        }
    }
}
