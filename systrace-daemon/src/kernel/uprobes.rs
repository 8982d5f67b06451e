//! Putting the call probe on instructions of one process, and taking it off again.
//!
//! Attaching makes an instruction trap; arming makes the trap an event. They are separate so
//! that a whole set of probes starts to record at one moment, however long it took to attach.

use std::{
    ffi::CString,
    os::{
        fd::{AsFd as _, OwnedFd},
        unix::ffi::OsStrExt as _,
    },
    path::Path,
    sync::{Arc, RwLock, mpsc},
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

use super::{OBJECT, calibrate, multi::MultiProgram, site_key, sys, tracefs::Reservation};
use crate::clock;

const PROGRAM: &str = "call";
const MAX_LINKS: u64 = 16384;

/// Each thread holds this for reading while it detaches a link.
static DETACHING: RwLock<()> = RwLock::new(());

/// Detaching waits for a grace period for each link, so the more traps one holds the better.
pub enum Method {
    Multi(MultiProgram),
    /// Classic uprobes that share an event in tracefs.
    Grouped(ProgramFd, Arc<Reservation>),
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
    descriptor: Option<OwnedFd>,
    _event: Option<ProbeEvent>,
    _counted: Arc<()>,
}

/// It is removed from tracefs when this is dropped.
struct ProbeEvent(Arc<Reservation>, u64);

impl Drop for ProbeEvent {
    fn drop(&mut self) {
        let _ = self.0.remove_probe_event(self.1);
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let _detaching = DETACHING.read();
        self.descriptor = None;
    }
}

/// Waits for the links that are being detached, and leaves the rest to the process's exit.
///
/// An exit kills the other threads. One that is detaching then cannot write to the job's memory,
/// and the kernel leaves the breakpoint there for good.
pub fn stop_detaching() {
    std::mem::forget(DETACHING.write());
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
            Err(error) => log::debug!("attaching classic uprobes: {error:#}"),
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
        let mut uprobes =
            Self { method, sites: sites.try_into()?, links: Arc::default(), detacher };
        if let Err(error) = uprobes.group_if_classic() {
            log::debug!("attaching uprobes one by one: {error:#}");
        }
        Ok(uprobes)
    }

    /// Before Linux 5.4 an event had one probe, and before 5.10.83 and 5.15.6 only its first was set
    /// in the process. So this tries it.
    fn group_if_classic(&mut self) -> Result<()> {
        let Method::OneByOne(program) = &self.method else { return Ok(()) };
        let grouped = Method::Grouped(program.try_clone()?, Reservation::new()?.into());
        let one_by_one = std::mem::replace(&mut self.method, grouped);
        calibrate::check_that_all_traps_are_set(self).inspect_err(|_| self.method = one_by_one)
    }

    pub fn detaches_quickly(&self) -> bool {
        matches!(self.method, Method::Multi(_))
    }

    pub fn traps_per_link(&self) -> usize {
        if matches!(self.method, Method::OneByOne(_)) { 1 } else { usize::MAX }
    }

    /// Sets `traps` in `file`, for process `pid` alone. They must be sorted, and fit in one link.
    pub fn attach(&self, file: &Path, traps: &[Trap], pid: u32) -> Result<Attachment> {
        // To the kernel, pid 0 would mean every process.
        ensure!(pid != 0, "there is no process 0");
        // The other half of the descriptors is for the recording and the libraries.
        let limit = (getrlimit(Resource::RLIMIT_NOFILE)?.0 / 2).min(MAX_LINKS) as usize;
        let has_room = Arc::strong_count(&self.links) < limit;
        ensure!(has_room, "{limit} probes are attached or still detaching, which is the limit");
        let (name, mut _event) = (CString::new(file.as_os_str().as_bytes())?, None);
        let descriptor = match &self.method {
            Method::Multi(program) => program.link(&name, traps, pid)?,
            Method::Grouped(program, tracefs) => {
                let ProbeEvent(_, event) =
                    _event.insert(ProbeEvent(tracefs.clone(), clock::now_ns()));
                let open = |id| sys::probe_event(program.as_fd(), pid, id);
                tracefs.add_probe_event(*event, (file, traps), open)?
            }
            Method::OneByOne(program) => sys::uprobe(program.as_fd(), pid, &name, traps[0])?,
        };
        Ok(Attachment { descriptor: Some(descriptor), _event, _counted: self.links.clone() })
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
