//! What becomes of the links that are still attached when the daemon exits.
//!
//! The kernel detaches them in the exit, which takes a grace period for each classic uprobe.

use std::{
    io,
    os::fd::OwnedFd,
    process::Stdio,
    sync::{
        Arc, Mutex, PoisonError, RwLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use itertools::Itertools as _;
use rustix::io::{FdFlags, fcntl_setfd};

use crate::{helper, target::Target};

/// The hidden option that makes this program the helper that detaches after the daemon's exit.
pub const DETACHER_OPTION: &str = "detacher";

/// Each thread holds this for reading while it detaches a link.
static DETACHING: RwLock<()> = RwLock::new(());
/// The lock alone would not stop a thread that takes it again at once for its next link.
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The classic uprobes, each with the pid of its process.
static CLASSIC: Mutex<Vec<(u32, Weak<OwnedFd>)>> = Mutex::new(Vec::new());

/// A link, which is detached when this is dropped.
pub struct Descriptor(Option<Arc<OwnedFd>>);

impl Descriptor {
    pub fn multi(link: OwnedFd) -> Self {
        Self(Some(link.into()))
    }

    pub fn classic(link: OwnedFd, pid: u32) -> Self {
        let (link, mut all) =
            (Arc::new(link), CLASSIC.lock().unwrap_or_else(PoisonError::into_inner));
        all.retain(|(_, link)| link.strong_count() > 0);
        all.push((pid, Arc::downgrade(&link)));
        Self(Some(link))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let _detaching = DETACHING.read();
        let link = self.0.take();
        if IS_EXITING.load(Ordering::SeqCst) {
            std::mem::forget(link);
        }
    }
}

/// Waits for the links that are being detached, and leaves the rest to the process's exit.
///
/// An exit kills the other threads. One that is detaching then cannot write to the job's memory,
/// and the kernel leaves the breakpoint there for good.
pub fn stop_detaching() {
    IS_EXITING.store(true, Ordering::SeqCst);
    drop(DETACHING.write());
    if let Err(error) = hand_over_links_of_the_dead() {
        log::warn!("the exit will take a while, as no helper can detach the probes: {error}");
    }
}

/// Nobody need wait for the probes of a process that has ended, so a helper inherits them. The
/// others stay, so that a job has no traps once the daemon has gone.
fn hand_over_links_of_the_dead() -> io::Result<()> {
    let all = CLASSIC.lock().unwrap_or_else(PoisonError::into_inner);
    let mut by_pid =
        all.iter().filter_map(|(pid, link)| Some((*pid, link.upgrade()?))).into_group_map();
    by_pid.retain(|&pid, _| !Target::open(pid).is_ok_and(|target| target.is_alive()));
    if by_pid.is_empty() {
        return Ok(());
    }
    by_pid.values().flatten().try_for_each(|link| fcntl_setfd(link, FdFlags::empty()))?;
    // Its input must stay open until the daemon's own descriptors are closed.
    std::mem::forget(helper::command(DETACHER_OPTION).stdin(Stdio::piped()).spawn()?);
    log::info!("the probes of processes that have ended are detached in the background");
    Ok(())
}

/// Waits for the daemon to exit. This process then holds the last references, and its exit detaches.
pub fn outlive_the_daemon() -> io::Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
