//! Who answers a client: this process's own recorder, or those of the service.

use std::sync::mpsc::Sender;

use anyhow::{Result, anyhow};
use systrace_control::{Overview, Reply, Request};
use tokio::sync::{oneshot, watch};

use super::Order;
use crate::service::Directory;

#[derive(Clone)]
pub enum Backend {
    Recorder { orders: Sender<Order>, overview: watch::Receiver<Overview> },
    Service(Directory),
}

impl Backend {
    pub async fn answer(&self, request: Request) -> Result<Reply> {
        let (orders, overview) = match self {
            Self::Service(directory) => return directory.answer(request).await,
            Self::Recorder { orders, overview } => (orders, overview),
        };
        let (reply, replied) = oneshot::channel();
        let _ = orders.send(match request {
            Request::Top {} => return Ok(Reply::Top(overview.borrow().clone())),
            Request::Status {} => Order::Status(reply),
            Request::Enable { collector, settings } => Order::Enable(collector, settings, reply),
            Request::Disable { collector } => Order::Disable(collector, reply),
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
