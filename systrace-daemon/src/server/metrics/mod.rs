//! The daemon's metrics, and who may see the names of scripts in them.

mod families;
mod own_cost;

use std::net::SocketAddr;

use anyhow::{Result, bail};
use systrace_control::{JobOverview, Reply, Request, is_owned_by};
use systrace_metrics::{Client, Source};

use super::Backend;

#[derive(Clone)]
pub struct Metrics<B> {
    pub backend: B,
    /// A script is named only to root and to its job's owner.
    pub hides_scripts: bool,
}

impl<B: Backend> Source for Metrics<B> {
    async fn scrape(&self, client: Client) -> Result<String> {
        let ask = |request| self.backend.answer(request);
        match tokio::join!(ask(Request::Top {}), ask(Request::Status {})) {
            (Reply::Top(mut overview), Reply::Status(status)) => {
                if self.hides_scripts {
                    let user = tokio::task::spawn_blocking(move || user_of(client)).await?;
                    overview.jobs.iter_mut().for_each(|job| hide_script(job, user));
                }
                families::text(&overview, &status, own_cost::measure())
            }
            (Reply::Error(reason), _) | (_, Reply::Error(reason)) => bail!(reason),
            _ => bail!("the recorder sent an unexpected reply"),
        }
    }

    fn is_healthy(&self) -> bool {
        self.backend.is_healthy()
    }
}

/// It is known only on loopback, where the client's socket is one of this host's.
fn user_of(Client { from, to }: Client) -> Option<u32> {
    let plain = |it: SocketAddr| (it.ip().to_canonical(), it.port());
    plain(from).0.is_loopback().then_some(())?;
    let sockets = [procfs::net::tcp, procfs::net::tcp6].into_iter().flat_map(|it| it()).flatten();
    // A socket that its process has let go of reads as root's.
    let mut open = sockets.filter(|it| it.inode != 0);
    let ends = [from, to].map(plain);
    open.find(|it| [it.local_address, it.remote_address].map(plain) == ends).map(|it| it.uid)
}

fn hide_script(job: &mut JobOverview, user: Option<u32>) {
    if !user.is_some_and(|user| user == 0 || is_owned_by(&job.labels, user)) {
        let ids = [("slurm_job", "job"), ("pod", "pod"), ("uid", "a job of user")];
        let name = |(label, what): (&str, _)| Some(format!("{what} {}", job.labels.get(label)?));
        job.name = ids.into_iter().find_map(name).unwrap_or_default();
    }
}
