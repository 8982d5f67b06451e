//! Making one stack of a capture: kernel, native and Python frames in the order of their calls.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use systrace_common::python::RawFrame;
use systrace_timeline::{Frame, Language, Stack};

use super::{
    Capture,
    merge::{self, Host},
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

    pub fn resolve(&mut self, target: &Target, image: Image, mut capture: Capture) -> Resolved {
        // A capture can be made before the recorder has heard of the interpreter.
        let python = image.python.or_else(|| target.image().python.clone());
        let python = python.as_deref();
        // Python's names first, since they last only as long as the process.
        let memory = target.memory();
        let mut is_patched =
            python.is_some_and(|python| python.complete(&memory, &mut capture.python));
        let raw = &capture.python.frames;
        let described: Vec<_> =
            raw.iter().map(|frame| self.describe(target, python, &memory, frame)).collect();

        let mut process = Process { files: &mut self.files, target, code: image.code };
        let mut unwound = Unwound::default();
        if let Some(stack) = &mut capture.native {
            unwound = unwind(stack, &mut process);
            if !unwound.is_seamless() && process.refresh() {
                unwound = unwind(stack, &mut process);
            }
            if !unwound.reaches_root && stack.fill_holes(&memory) {
                (unwound, is_patched) = (unwind(stack, &mut process), true);
            }
        }
        let native = unwound.frames.get(capture.is_at_probe.into()..).unwrap_or_default();
        let hosts = python.map_or_else(Vec::new, |python| hosts(python, native, &process));
        // The innermost loop may not have its frame yet, but any other has.
        let has_lost_python =
            raw.is_empty() && hosts.iter().filter(|host| host.is_eval_loop).count() > 1;
        let is_python_cut = has_lost_python || !capture.python.are_whole();
        let are_whole = unwound.reaches_root && !is_python_cut;
        let places = python
            .map_or_else(|| vec![None; raw.len()], |python| place(python, raw, &hosts, are_whole));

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
            is_guessed: is_patched
                || native.iter().any(|frame| frame.address.is_none())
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
        // Without its own fingerprint, a frame is taken to be of the code that is there now.
        let fingerprint = if frame.fingerprint == 0 {
            python.fingerprint(memory, frame.code)
        } else {
            frame.fingerprint
        };
        let key = (target.pid, target.start_ns, frame.code, fingerprint);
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

fn hosts(python: &Python, native: &[NativeFrame], process: &Process<'_>) -> Vec<Host> {
    let host = |frame: &NativeFrame| {
        let function = process.library_of(frame).zip(frame.function);
        let is_eval_loop =
            function.is_some_and(|(library, start)| python.is_eval_loop(library, start));
        Host { stack: frame.stack.clone(), is_eval_loop }
    };
    native.iter().map(host).collect()
}

/// For each Python frame, the index of the native frame that runs it.
fn place(python: &Python, raw: &[RawFrame], hosts: &[Host], are_whole: bool) -> Vec<Option<usize>> {
    let groups = || raw.split_inclusive(|frame| python.is_entry(frame));
    let anchor = |group: &[RawFrame]| {
        group.last().filter(|frame| python.is_shim(frame)).map(|shim| shim.address)
    };
    let places = merge::hosts(&groups().map(anchor).collect::<Vec<_>>(), hosts, are_whole);
    groups().zip(places).flat_map(|(group, host)| std::iter::repeat_n(host, group.len())).collect()
}
