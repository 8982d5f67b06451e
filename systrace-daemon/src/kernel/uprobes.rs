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

use super::{OBJECT, multi::MultiProgram, program, site_key, sys};

/// By [`Trap::is_at_return`].
const PROGRAMS: [&str; 2] = ["call", "call_returned"];
const MAX_LINKS: u64 = 16384;

pub enum Method {
    Multi([MultiProgram; 2]),
    OneByOne([ProgramFd; 2]),
}

/// A place in a file that is to trap.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Trap {
    /// It is a function's entry, and the kernel is to divert the function's return.
    pub is_at_return: bool,
    pub offset: u64,
    /// The offset of a count that the kernel is to raise meanwhile, or zero.
    pub semaphore: u64,
}

/// Probes that are attached until this is dropped. That can take long: see [`Uprobes::detach`].
#[derive(Default)]
pub struct Attachment(Vec<Link>);

struct Link {
    _descriptor: OwnedFd,
    _counted: Arc<()>,
}

pub struct Uprobes {
    method: Method,
    sites: HashMap<MapData, [u8; size_of::<SiteKey>()], [u8; size_of::<Site>()]>,
    /// Each link holds a clone, also while it waits to be detached.
    links: Arc<()>,
    detacher: mpsc::Sender<Attachment>,
}

pub(super) fn load(ebpf: &mut Ebpf, classic_only: bool) -> Result<Method> {
    if !classic_only {
        let load = |name| MultiProgram::load(OBJECT, name, ebpf);
        match load(PROGRAMS[0]).and_then(|first| Ok([first, load(PROGRAMS[1])?])) {
            Ok(programs) => return Ok(Method::Multi(programs)),
            Err(error) => log::debug!("attaching uprobes one by one: {error:#}"),
        }
    }
    let mut load = |name| -> Result<ProgramFd> {
        let probe: &mut UProbe = program(ebpf, name)?;
        probe.load().context("loading the call probe")?;
        Ok(probe.fd()?.try_clone()?)
    };
    Ok(Method::OneByOne([load(PROGRAMS[0])?, load(PROGRAMS[1])?]))
}

impl Uprobes {
    pub(super) fn new(sites: Map, method: Method) -> Result<Self> {
        let (detacher, unwanted) = mpsc::channel();
        thread::Builder::new()
            .name("detach".into())
            .spawn(|| unwanted.into_iter().for_each(drop))?;
        Ok(Self { method, sites: sites.try_into()?, links: Arc::default(), detacher })
    }

    pub fn detaches_quickly(&self) -> bool {
        matches!(self.method, Method::Multi(_))
    }

    pub fn can_share_a_link(&self, one: &Trap, other: &Trap) -> bool {
        self.detaches_quickly() && one.is_at_return == other.is_at_return
    }

    /// Sets `traps`, which are in order, in `file`, for process `pid` alone.
    pub fn attach(&self, file: &Path, traps: &[Trap], pid: u32) -> Result<Attachment> {
        // To the kernel, that would mean every process.
        ensure!(pid != 0, "there is no process 0");
        // The other half of the descriptors is for the recording and the libraries.
        let limit = (getrlimit(Resource::RLIMIT_NOFILE)?.0 / 2).min(MAX_LINKS) as usize;
        let is_one_link = |one: &Trap, other: &Trap| self.can_share_a_link(one, other);
        ensure!(
            Arc::strong_count(&self.links) + traps.chunk_by(is_one_link).count() <= limit,
            "{limit} probes are attached or still detaching, which is the limit"
        );
        let file = CString::new(file.as_os_str().as_bytes())?;
        let mut attachment = Attachment::default();
        for traps in traps.chunk_by(is_one_link) {
            let which = usize::from(traps[0].is_at_return);
            let linked = match &self.method {
                Method::Multi(programs) => programs[which].link(&file, traps, pid),
                Method::OneByOne(programs) => {
                    sys::uprobe(programs[which].as_fd(), pid, &file, traps[0])
                }
            };
            match linked {
                Ok(_descriptor) => {
                    attachment.0.push(Link { _descriptor, _counted: self.links.clone() })
                }
                Err(error) => {
                    self.detach(attachment);
                    return Err(error.into());
                }
            }
        }
        Ok(attachment)
    }

    /// Detaches in the background.
    pub fn detach(&self, attachment: Attachment) {
        // If that thread is gone, the error holds the attachment and drops it here.
        let _ = self.detacher.send(attachment);
    }

    pub fn arm(&mut self, pid: u32, address: u64, site: Site) -> Result<()> {
        let site: [u8; _] = cast(site);
        self.sites
            .insert(site_key(pid, address), site, 0)
            .context("the table of probe sites is full")
    }

    pub fn disarm(&mut self, pid: u32, address: u64) {
        let _ = self.sites.remove(&site_key(pid, address));
    }
}
