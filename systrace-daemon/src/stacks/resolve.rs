//! Making one stack of a capture: kernel, native and Python frames in the order of their calls.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use systrace_common::python::RawFrame;
use systrace_timeline::{Frame, Language, Stack};

use super::{
    Capture,
    merge::{Host, hosts},
    native::{Files, Process},
    ticket::Resolved,
    unwind::{NativeFrame, Unwound, unwind},
};
use crate::{
    binary::Libraries,
    python::{Code, Python},
    target::{Image, Remote, Target},
};

const MAX_CODE_BYTES: usize = 16 << 20;
const MAX_RECENT_FRAMES: usize = 32 << 10;

/// A process's pid and start, and a code object's address and fingerprint.
type CodeKey = (u32, u64, u64, u32);

pub struct Resolver {
    files: Files,
    /// Kept after the process has freed them, or exited.
    codes: HashMap<CodeKey, Code>,
    code_bytes: usize,
    /// Events that come fast have the same stacks, and share them while they wait to be written.
    recent: HashSet<Stack>,
    recent_frames: usize,
}

impl Resolver {
    pub fn new(libraries: Arc<Libraries>) -> Self {
        let (codes, recent) = Default::default();
        Self { files: Files::new(libraries), codes, code_bytes: 0, recent, recent_frames: 0 }
    }

    pub fn resolve(&mut self, target: &Target, image: Image, capture: &Capture) -> Resolved {
        // A capture can be made before the recorder has heard of the interpreter.
        let python = image.python.or_else(|| target.image().python.clone());
        let (python, raw) = (python.as_deref(), &capture.python.frames);
        // Python's names first, since they last only as long as the process.
        let memory = target.memory();
        let described: Vec<_> =
            raw.iter().map(|frame| self.describe(target, python, &memory, frame)).collect();

        let mut process = Process { files: &mut self.files, target, code: image.code };
        let mut unwound = Unwound::default();
        if let Some(stack) = &capture.native {
            unwound = unwind(stack, &mut process);
            let is_seamless =
                unwound.reaches_root && unwound.frames.iter().all(|frame| frame.address.is_some());
            if !is_seamless && process.refresh() {
                unwound = unwind(stack, &mut process);
            }
        }
        let native = unwound.frames.get(capture.is_at_probe.into()..).unwrap_or_default();
        let is_python_cut =
            capture.python.is_cut || raw.last().is_some_and(|frame| frame.code == 0);
        let are_whole = unwound.reaches_root && !is_python_cut;
        let places = python.map_or_else(
            || vec![None; raw.len()],
            |python| place(python, raw, native, &process, are_whole),
        );

        let kernel = |name: &Arc<str>| Frame {
            function: Some(name.clone()),
            lang: Language::Kernel,
            ..Frame::default()
        };
        let mut frames: Vec<Frame> = capture.kernel.iter().map(kernel).collect();
        let mut callers = Vec::new();
        let mut python_frames = described.into_iter().zip(&places).peekable();
        let mut add_python = |frames: &mut Vec<Frame>, host: Option<usize>| {
            while let Some((frame, _)) = python_frames.next_if(|(_, place)| **place == host) {
                frames.extend(frame);
                callers.push(frames.len());
            }
        };
        for (index, functions) in process.names(native).iter().enumerate() {
            // What the eval loop has inlined, it calls on behalf of the Python frames.
            let Some((outermost, inlined)) = functions.split_last() else { continue };
            frames.extend_from_slice(inlined);
            add_python(&mut frames, Some(index));
            frames.push(outermost.clone());
        }
        add_python(&mut frames, None);

        Resolved {
            stack: self.share(frames),
            callers,
            is_cut: is_python_cut || (capture.native.is_some() && !unwound.reaches_root),
            is_guessed: native.iter().any(|frame| frame.address.is_none())
                || (are_whole && places.contains(&None)),
            is_python_only: capture.native.is_none(),
        }
    }

    /// `None` for a frame that no traceback would show.
    fn describe(
        &mut self,
        target: &Target,
        python: Option<&Python>,
        memory: &Remote,
        frame: &RawFrame,
    ) -> Option<Frame> {
        let unknown = Frame { lang: Language::Python, ..Frame::default() };
        let Some(python) = python else { return Some(unknown) };
        if python.is_shim(frame) {
            return None;
        }
        let key = (target.pid, target.start_ns, frame.code, frame.fingerprint);
        if !self.codes.contains_key(&key) {
            let Some(code) = Code::read(python, memory, frame) else { return Some(unknown) };
            if self.code_bytes > MAX_CODE_BYTES {
                (self.codes, self.code_bytes) = Default::default();
            }
            self.code_bytes += code.bytes();
            self.codes.insert(key, code);
        }
        let code = &self.codes[&key];
        (!code.is_hidden).then(|| code.describe(python, memory, frame))
    }

    fn share(&mut self, frames: Vec<Frame>) -> Stack {
        if let Some(known) = self.recent.get(&frames[..]) {
            return known.clone();
        }
        if self.recent_frames > MAX_RECENT_FRAMES {
            (self.recent, self.recent_frames) = Default::default();
        }
        self.recent_frames += frames.len();
        let stack = Stack::from(frames);
        self.recent.insert(stack.clone());
        stack
    }
}

/// For each Python frame, the index of the native frame that runs it.
fn place(
    python: &Python,
    raw: &[RawFrame],
    native: &[NativeFrame],
    process: &Process<'_>,
    are_whole: bool,
) -> Vec<Option<usize>> {
    let groups = || raw.split_inclusive(|frame| python.is_entry(frame));
    let anchor = |group: &[RawFrame]| {
        group.last().filter(|frame| python.is_shim(frame)).map(|shim| shim.address)
    };
    let host = |frame: &NativeFrame| Host {
        stack: frame.stack.clone(),
        is_eval_loop: process
            .library_of(frame)
            .zip(frame.function)
            .is_some_and(|(library, function)| python.is_eval_loop(library, function)),
    };
    let anchors: Vec<_> = groups().map(anchor).collect();
    let hosts = hosts(&anchors, &native.iter().map(host).collect::<Vec<_>>(), are_whole);
    groups().zip(hosts).flat_map(|(group, host)| std::iter::repeat_n(host, group.len())).collect()
}
