//! Reading a running CPython from outside.
//!
//! Its memory is untrusted, and changes meanwhile. Every read is bounded, and what makes no
//! sense comes back as `None`.

mod code;
mod detect;
mod layout;
mod lines;
mod lookup;
mod objects;

pub use code::Code;
pub use detect::{Build, Runtime};
#[cfg(any(test, feature = "fuzz"))]
pub use lines::line;
pub use lookup::{Callable, Modules};
use systrace_common::python::{Gil, Interpreter, MAX_FRAMES, MAX_THREADS, Memory as _, RawFrame};

use self::{layout::Layout, objects::Objects};
use crate::{binary::LibraryId, catalog::Spawner, remote::Remote};

/// The main interpreter of a process, once it has started.
#[derive(Debug)]
pub struct Python {
    /// The minor version.
    pub minor: u8,
    pub is_free_threaded: bool,
    pub address: u64,
    /// The address of its collector's `collecting` flag.
    pub collecting: Option<u64>,
    pub gil: Option<Gil>,
    layout: Layout,
    runtime: u64,
    eval_loop: (LibraryId, Vec<u64>),
}

/// The Python frames of one thread, innermost first.
#[derive(Clone, Debug, Default)]
pub struct Frames {
    pub frames: Vec<RawFrame>,
    /// There are more, which could not be read.
    pub is_cut: bool,
}

impl Frames {
    /// Whether they include the outermost frame.
    pub fn are_whole(&self) -> bool {
        !self.is_cut && self.frames.last().is_none_or(|frame| frame.code != 0)
    }
}

impl Python {
    /// An interpreter of the usual build that is taken to be at `address`, without any check.
    #[cfg(any(test, feature = "fuzz"))]
    pub fn at(address: u64, minor: u8, is_free_threaded: bool) -> Option<Self> {
        let layout =
            Layout::usual(&format!("3.{minor}{}", if is_free_threaded { "t" } else { "" }))?;
        let (collecting, gil, runtime, eval_loop) = Default::default();
        Some(Self { minor, is_free_threaded, address, collecting, gil, layout, runtime, eval_loop })
    }

    pub fn interpreter(&self) -> Interpreter {
        let threads = self.address.wrapping_add(self.layout.interpreter_threads.into());
        Interpreter {
            threads,
            collecting: self.collecting.unwrap_or(0),
            gil: self.gil.unwrap_or_default(),
            layout: self.layout.frames,
            objects: self.layout.objects,
        }
    }

    /// Whether the native function that starts at `address` of `library` runs Python frames.
    pub fn is_eval_loop(&self, library: LibraryId, address: u64) -> bool {
        self.eval_loop.0 == library && self.eval_loop.1.contains(&address)
    }

    /// Whether `frame` is no function's, but only marks a native call of the eval loop. It then
    /// lies on the native stack.
    pub fn is_shim(&self, frame: &RawFrame) -> bool {
        self.minor >= 12 && frame.marker >= self.layout.first_shim_owner
    }

    /// Whether `frame` is the outermost that its native call of the eval loop runs.
    pub fn is_entry(&self, frame: &RawFrame) -> bool {
        match self.minor {
            ..=10 => true,
            11 => frame.marker != 0,
            _ => self.is_shim(frame),
        }
    }

    /// The frames of `thread`, without their fingerprints.
    pub fn frames(&self, memory: &Remote, thread: u64) -> Frames {
        let mut frames = Frames::default();
        self.walk(memory, self.layout.frames.innermost(memory, thread), &mut frames);
        frames
    }

    /// If `frames` end at one that eBPF could not read, reads the rest and returns true.
    pub fn complete(&self, memory: &Remote, frames: &mut Frames) -> bool {
        let Some(unread) = frames.frames.pop_if(|frame| frame.code == 0) else { return false };
        self.walk(memory, unread.address, frames);
        true
    }

    fn walk(&self, memory: &Remote, mut next: u64, Frames { frames, is_cut }: &mut Frames) {
        let layout = &self.layout.frames;
        while next != 0 && frames.len() < MAX_FRAMES {
            frames.push(layout.frame(memory, next));
            next = layout.previous(memory, next);
        }
        *is_cut = next != 0;
    }

    pub fn fingerprint(&self, memory: &Remote, code: u64) -> u32 {
        self.layout.frames.fingerprint(memory, code)
    }

    /// The number that one of `spawners` was called with on the main thread, and its name.
    pub fn spawn_index<'a>(
        &self,
        memory: &Remote,
        spawners: &'a [Spawner],
    ) -> Option<(u32, &'a str)> {
        let (layout, objects) = (&self.layout, self.objects(memory));
        let follow = |&thread: &u64| objects.pointer(thread, layout.frames.thread_next);
        // CPython puts new threads first, so the main thread is the last.
        let first = objects.pointer(self.interpreter().threads, 0);
        let main = std::iter::successors(first, follow).take(MAX_THREADS).last()?;
        let frames = self.frames(memory, main).frames;
        frames.iter().filter(|frame| !self.is_shim(frame)).find_map(|frame| {
            let text = |field| objects.string(memory.field(frame.code, field));
            let function = text(layout.frames.code_name)?;
            let is_in_file =
                |file| text(layout.frames.code_file).is_some_and(|it| it.ends_with(file));
            let spawner =
                spawners.iter().find(|it| it.function == function && is_in_file(&it.file))?;
            let slot = layout.frame_locals + 8 * u32::from(spawner.argument);
            Some((objects.small_integer(memory.field(frame.address, slot) & !1)?, &*spawner.name))
        })
    }

    fn objects<'a>(&'a self, memory: &'a Remote) -> Objects<'a> {
        Objects { minor: self.minor, layout: &self.layout, memory }
    }
}
