//! A cap on open connections that idle or slow clients cannot use to keep others out.

use std::sync::{Arc, Weak};

use tokio::task::{AbortHandle, JoinSet, yield_now};

const MAX_CONNECTIONS: usize = 64;

/// Connections, the oldest first. They are closed when this is dropped.
#[derive(Default)]
pub struct Connections {
    tasks: JoinSet<()>,
    open: Vec<(AbortHandle, Weak<()>)>,
}

/// Tells [`Connections`] whether a connection waits for the daemon or for its client.
pub struct Activity(Arc<()>);

impl Activity {
    /// While the daemon works on `answer`, the connection is the last to be closed.
    pub async fn while_answering<T>(&self, answer: impl Future<Output = T>) -> T {
        let _second_reference = self.0.clone();
        answer.await
    }
}

impl Connections {
    /// Serves a new connection. At the cap, the oldest that waits for its client is closed.
    pub async fn add<F>(&mut self, serve: impl FnOnce(Activity) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        while self.tasks.try_join_next().is_some() {}
        self.open.retain(|(task, _)| !task.is_finished());
        if self.open.len() >= MAX_CONNECTIONS {
            let idle = self.open.iter().position(|(_, activity)| activity.strong_count() < 2);
            self.open.remove(idle.unwrap_or(0)).0.abort();
        }
        let activity = Arc::new(());
        let watched = Arc::downgrade(&activity);
        self.open.push((self.tasks.spawn(serve(Activity(activity))), watched));
        // The new connection reads its request, and the old one closes, before more are accepted.
        yield_now().await;
    }
}
