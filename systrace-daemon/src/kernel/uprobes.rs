//! Putting the call probe on instructions of one process, and taking it off again.
//!
//! Attaching makes an instruction trap; arming makes the trap an event. They are separate so
//! that a whole set of probes starts to record at one moment, however long it took to attach.

use std::{
    num::NonZeroU32,
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context as _, Result, ensure};
use aya::{
    Ebpf,
    maps::{HashMap, Map, MapData},
    programs::{UProbe, uprobe::UProbeScope},
};
use bytemuck::cast;
use nix::sys::resource::{Resource, getrlimit};
use systrace_common::probe::{Site, SiteKey};

use super::{OBJECT, multi::MultiProgram, program, site_key};

const PROGRAM: &str = "call";
const MAX_LINKS: u64 = 16384;

pub enum Method {
    Multi(MultiProgram),
    OneByOne,
}

/// Probes that are attached until this is dropped. That can take long: see [`Uprobes::detach`].
#[derive(Default)]
pub struct Attachment(Vec<Link>);

struct Link {
    _descriptor: Box<dyn Send>,
    _counted: Arc<()>,
}

pub struct Uprobes {
    ebpf: Ebpf,
    method: Method,
    sites: HashMap<MapData, [u8; size_of::<SiteKey>()], [u8; size_of::<Site>()]>,
    /// Each link holds a clone, also while it waits to be detached.
    links: Arc<()>,
    detacher: mpsc::Sender<Attachment>,
}

pub(super) fn load(ebpf: &mut Ebpf, classic_only: bool) -> Result<Method> {
    if !classic_only {
        match MultiProgram::load(OBJECT, PROGRAM, ebpf) {
            Ok(program) => return Ok(Method::Multi(program)),
            Err(error) => log::debug!("attaching uprobes one by one: {error:#}"),
        }
    }
    classic(ebpf)?.load().context("loading the call probe")?;
    Ok(Method::OneByOne)
}

fn classic(ebpf: &mut Ebpf) -> Result<&mut UProbe> {
    program(ebpf, PROGRAM)
}

impl Uprobes {
    pub(super) fn new(sites: Map, ebpf: Ebpf, method: Method) -> Result<Self> {
        let (detacher, unwanted) = mpsc::channel();
        thread::Builder::new()
            .name("detach".into())
            .spawn(|| unwanted.into_iter().for_each(drop))?;
        Ok(Self { ebpf, method, sites: sites.try_into()?, links: Arc::default(), detacher })
    }

    pub fn detaches_quickly(&self) -> bool {
        matches!(self.method, Method::Multi(_))
    }

    /// Makes the instructions at `offsets` of `file` trap, in process `pid` alone.
    pub fn attach(&mut self, file: &Path, offsets: &[u64], pid: u32) -> Result<Attachment> {
        // The other half of the descriptors is for the recording and the libraries.
        let limit = (getrlimit(Resource::RLIMIT_NOFILE)?.0 / 2).min(MAX_LINKS) as usize;
        ensure!(
            Arc::strong_count(&self.links) + offsets.len() <= limit,
            "{limit} probes are attached or still detaching, which is the limit"
        );
        let mut attachment = Attachment::default();
        match self.link_each(file, offsets, pid, &mut attachment) {
            Ok(()) => Ok(attachment),
            Err(error) => {
                self.detach(attachment);
                Err(error)
            }
        }
    }

    fn link_each(
        &mut self,
        file: &Path,
        offsets: &[u64],
        pid: u32,
        attachment: &mut Attachment,
    ) -> Result<()> {
        // To the kernel, pid 0 would mean every process.
        let pid = NonZeroU32::new(pid).context("there is no process 0")?;
        let mut keep =
            |_descriptor| attachment.0.push(Link { _descriptor, _counted: self.links.clone() });
        match &self.method {
            Method::Multi(_) if offsets.is_empty() => {}
            Method::Multi(program) => keep(Box::new(program.attach(file, offsets, pid.get())?)),
            Method::OneByOne => {
                let program = classic(&mut self.ebpf)?;
                for &offset in offsets {
                    let link = program.attach(offset, file, UProbeScope::OneProcess(pid))?;
                    keep(Box::new(program.take_link(link)?));
                }
            }
        }
        Ok(())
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
