//! Hardware watchpoints on words of a traced process.

use std::{
    io,
    os::fd::{AsFd as _, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use aya::{
    Ebpf,
    maps::{HashMap, MapData},
    programs::{PerfEvent, ProgramFd},
    util::KernelVersion,
};
use bytemuck::cast;
use nix::sys::resource::{Resource, getrlimit};
use systrace_common::{probe::SiteKey, watch::Watch};

use super::{host, site_key, sys};

/// x86-64 has four debug registers, and aarch64 at least as many in practice. One is left for a
/// debugger.
pub const WATCHPOINTS: usize = 3;
const MAX_EVENTS: usize = 16 << 10;
/// The limit on watchpoints times CPUs, for kernels that walk them all at each change.
const MAX_WALK: usize = 256 << 10;
const TRIAL_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Watchpoints {
    program: ProgramFd,
    watches: HashMap<MapData, [u8; size_of::<SiteKey>()], [u8; size_of::<Watch>()]>,
    /// Whether a new thread gets the watchpoints of the one that started it.
    pub are_inherited: bool,
    max_events: usize,
    /// Each event holds a clone.
    events: Arc<()>,
}

/// One thread traps on one address until this is dropped.
pub struct WatchEvent {
    _descriptor: OwnedFd,
    _counted: Arc<()>,
}

impl Watchpoints {
    pub(super) fn load(ebpf: &mut Ebpf) -> Result<Self> {
        let program = loaded!(ebpf, "watch", PerfEvent).fd()?.try_clone()?;
        let watches = super::take_map(ebpf, "WATCHES")?.try_into()?;
        // Before Linux 6.1, a watchpoint that comes or goes has the kernel walk all others once
        // for each CPU. No thread of the job should pay much for that, and none as it starts.
        let is_cheap = host::check_kernel()? >= KernelVersion::new(6, 1, 0);
        let cpus = host::cpus()?;
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE)?.0 as usize / 4;
        let max_events = descriptors.min(if is_cheap { MAX_EVENTS } else { MAX_WALK / cpus });
        let watchpoints =
            Self { program, watches, are_inherited: is_cheap, max_events, events: Arc::default() };
        watchpoints.try_on_a_thread().map(|()| watchpoints)
    }

    pub fn attach(&self, tid: u32, address: u64) -> io::Result<WatchEvent> {
        if Arc::strong_count(&self.events) > self.max_events {
            return Err(io::Error::other("the jobs have too many threads for this kernel"));
        }
        let descriptor = sys::watch(self.program.as_fd(), tid, address, self.are_inherited)?;
        Ok(WatchEvent { _descriptor: descriptor, _counted: self.events.clone() })
    }

    /// Makes the traps on `address` record events.
    pub fn arm(&mut self, pid: u32, address: u64, watch: Watch) -> Result<()> {
        let watch: [u8; _] = cast(watch);
        self.watches.insert(site_key(pid, address), watch, 0).context("too much is watched")
    }

    pub fn disarm(&mut self, pid: u32, address: u64) {
        let _ = self.watches.remove(&site_key(pid, address));
    }

    /// Tests a watchpoint on a thread of the daemon. On older aarch64 kernels a thread never gets
    /// past a watched write, until the watchpoint is removed.
    fn try_on_a_thread(&self) -> Result<()> {
        let word = Arc::new(AtomicU32::new(0));
        let (to_parent, from_thread) = mpsc::channel();
        let (to_thread, from_parent) = mpsc::channel::<Arc<AtomicU32>>();
        thread::Builder::new().name("trial".into()).spawn(move || {
            let tid = nix::unistd::gettid().as_raw().cast_unsigned();
            to_parent.send(tid).ok()?;
            from_parent.recv().ok()?.store(1, Ordering::Relaxed);
            to_parent.send(tid).ok()
        })?;
        let event = self.attach(from_thread.recv()?, word.as_ptr() as u64);
        let _event = event.context("this host offers no hardware watchpoints")?;
        to_thread.send(word.clone())?;
        ensure!(
            from_thread.recv_timeout(TRIAL_TIMEOUT).is_ok(),
            "on this kernel, a hardware watchpoint hangs the thread. Kernels updated since late 2023 do not"
        );
        Ok(())
    }
}
