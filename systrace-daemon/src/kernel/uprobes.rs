//! Putting the call probe on instructions of one process, and taking it off again.
//!
//! Attaching makes an instruction trap; arming makes the trap an event. They are separate so
//! that a whole set of probes starts to record at one moment, however long it took to attach.

use std::{
    ffi::CString,
    os::{fd::AsFd as _, unix::ffi::OsStrExt as _},
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context as _, Result, ensure};
use aya::{
    Ebpf,
    maps::{HashMap, Map, MapData},
    programs::{ProgramFd, UProbe},
};
use bytemuck::cast;
use nix::sys::resource::{Resource, getrlimit};
use systrace_common::probe::{Site, SiteKey};

use super::{OBJECT, detaching::Descriptor, multi::MultiProgram, site_key, sys};

const PROGRAM: &str = "call";
const MAX_LINKS: u64 = 16384;

/// Detaching waits for a grace period for each link, so the more traps one holds the better.
pub enum Method {
    Multi(MultiProgram),
    /// Classic uprobes, each with a link of its own. They must not share an event in tracefs: before
    /// a fix of 2026 (f1d9b7a3fe99), Linux crashes if anyone removes such an event while it is in use.
    OneByOne(ProgramFd),
}

/// A place in a file that is to trap.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Trap {
    pub offset: u64,
    /// The offset of a USDT semaphore that the kernel raises while this is attached, or zero.
    pub semaphore: u64,
}

/// Probes that are attached until this is dropped, which is slow: see [`Uprobes::in_background`].
pub struct Attachment {
    _descriptor: Descriptor,
    _counted: Arc<()>,
}

pub struct Uprobes {
    method: Method,
    sites: HashMap<MapData, [u8; size_of::<SiteKey>()], [u8; size_of::<Site>()]>,
    /// Each link holds a clone, also while it waits to be detached.
    links: Arc<()>,
    detacher: mpsc::Sender<Box<dyn FnOnce() + Send>>,
}

pub(super) fn load(ebpf: &mut Ebpf, classic_only: bool) -> Result<Method> {
    if !classic_only {
        match MultiProgram::load(OBJECT, PROGRAM, ebpf) {
            Ok(program) => return Ok(Method::Multi(program)),
            Err(error) => log::debug!("attaching uprobes one by one: {error:#}"),
        }
    }
    Ok(Method::OneByOne(loaded!(ebpf, PROGRAM, UProbe).fd()?.try_clone()?))
}

impl Uprobes {
    pub(super) fn new(sites: Map, method: Method) -> Result<Self> {
        let (detacher, jobs) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        thread::Builder::new().name("detach".into()).spawn(move || {
            let mut backlog = Vec::new();
            // The newest go first, so that a window's probes do not wait for those of dead workers.
            while let Some(job) = backlog.pop().or_else(|| jobs.recv().ok()) {
                job();
                backlog.extend(jobs.try_iter());
            }
        })?;
        Ok(Self { method, sites: sites.try_into()?, links: Arc::default(), detacher })
    }

    pub fn detaches_quickly(&self) -> bool {
        matches!(self.method, Method::Multi(_))
    }

    pub fn traps_per_link(&self) -> usize {
        if self.detaches_quickly() { usize::MAX } else { 1 }
    }

    /// Sets `traps` in `file`, for process `pid` alone. They must be sorted, and fit in one link.
    pub fn attach(&self, file: &Path, traps: &[Trap], pid: u32) -> Result<Attachment> {
        // To the kernel, pid 0 would mean every process.
        ensure!(pid != 0, "there is no process 0");
        // The other half of the descriptors is for the recording and the libraries.
        let limit = (getrlimit(Resource::RLIMIT_NOFILE)?.0 / 2).min(MAX_LINKS) as usize;
        let has_room = Arc::strong_count(&self.links) < limit;
        ensure!(has_room, "{limit} probes are attached or still detaching, which is the limit");
        let file = CString::new(file.as_os_str().as_bytes())?;
        let _descriptor = match &self.method {
            Method::Multi(program) => Descriptor::multi(program.link(&file, traps, pid)?),
            Method::OneByOne(program) => {
                Descriptor::classic(sys::uprobe(program.as_fd(), pid, &file, traps[0])?, pid)
            }
        };
        Ok(Attachment { _descriptor, _counted: self.links.clone() })
    }

    /// Runs a job that drops attachments on another thread, since each waits for a grace period.
    pub fn in_background(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.detacher.send(Box::new(job));
    }

    pub fn arm(&mut self, pid: u32, address: u64, site: Site) -> Result<()> {
        let (key, site) = (site_key(pid, address), cast::<_, [u8; _]>(site));
        self.sites.insert(key, site, 0).context("the table of probe sites is full")
    }

    pub fn disarm(&mut self, pid: u32, address: u64) {
        let _ = self.sites.remove(&site_key(pid, address));
    }
}
