//! Making one stack of a capture: kernel, native, TorchScript and Python frames in the order of
//! their calls.

use std::{rc::Rc, sync::Arc};

use systrace_common::{incident::CodeCopy, python::RawFrame, torchscript::MAX_SCRIPT_FRAMES};
use systrace_recording::{Frame, Language, Value};

use super::{
    Cache, Capture, Lookup,
    cache::ReturnSlots,
    lookups::Lookups,
    merge::{self, HostFrame},
    native::{Files, Process},
    pending::Resolved,
    torchscript,
    unwind::{NativeFrame, Unwound, unwind},
};
use crate::{
    binary::Libraries,
    python::{Code, Python},
    remote::Remote,
    target::{Image, KernelStack, Target},
};

const MAX_CODE_BYTES: usize = 16 << 20;
const MAX_RECENT_FRAMES: usize = 32 << 10;

/// A code object's address and fingerprint, which are the same in all forks of its process.
type CodeKey = (u64, u32);

/// Captures with the same signature resolve to the same stack.
#[derive(Eq, Hash, PartialEq)]
struct Signature {
    words: Vec<u64>,
    kernel: KernelStack,
}

pub struct Resolver {
    files: Files,
    /// Code objects, which are kept after the process has freed them or exited.
    codes: Cache<CodeKey, Rc<Code>, MAX_CODE_BYTES>,
    /// Training repeats its stacks, and threads block in the same places.
    recent: Cache<Signature, Resolved, MAX_RECENT_FRAMES>,
    lookups: Lookups,
}

impl Resolver {
    pub fn new(libraries: Arc<Libraries>) -> Self {
        let (codes, recent, lookups) = Default::default();
        Self { files: Files::new(libraries), codes, recent, lookups }
    }

    pub fn look_up(&mut self, target: &Target, lookup: Lookup) -> Vec<(Arc<str>, Value)> {
        // Reading a new process's mappings takes a millisecond.
        let is_of_code = matches!(lookup, Lookup::Kernel(_));
        let code = if is_of_code { target.current_code() } else { target.code() };
        let process = Process { files: &mut self.files, target, code };
        self.lookups.look_up(process, lookup)
    }

    pub fn resolve(
        &mut self,
        target: &Target,
        image: Image,
        mut capture: Capture,
        slots: &ReturnSlots,
    ) -> Resolved {
        // A capture can be made before the recorder knows of the interpreter.
        let python = image.python.or_else(|| target.image().python.clone());
        let python = python.as_deref();
        let memory = target.memory();
        let mut is_patched =
            python.is_some_and(|python| python.complete(&memory, &mut capture.python));
        let traceback = capture.copies.iter().rev().filter_map(|it| python?.traceback_frame(it));
        capture.python.frames.extend(traceback);
        // Python's names first, since they last only as long as the process.
        let code = |frame| self.code(python?, &memory, frame, &capture.copies);
        let codes: Vec<_> = capture.python.frames.iter().map(code).collect();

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
            slots.fill(stack, &unwound, is_patched);
        }

        let signature = Signature::of(&process, &capture, &unwound, &codes);
        let mut resolved = self.recent.get(&signature).cloned().unwrap_or_else(|| {
            let describe = |(frame, code): (&RawFrame, &Option<Rc<Code>>)| match (python, code) {
                (Some(python), _) if python.is_shim(frame) => None,
                (Some(python), Some(code)) => {
                    (!code.is_hidden).then(|| code.describe(python, &memory, frame))
                }
                _ => Some(Frame { lang: Language::Python, ..Frame::default() }),
            };
            let described = capture.python.frames.iter().zip(&codes).map(describe).collect();
            let script = torchscript::describe(&memory, &capture.script);
            let resolved = assemble(&mut process, python, &capture, &unwound, described, script);
            self.recent.insert(signature, resolved.clone(), resolved.stack.len() + 1);
            resolved
        });
        resolved.is_guessed |= is_patched;
        resolved
    }

    fn code(
        &mut self,
        python: &Python,
        memory: &Remote,
        frame: &RawFrame,
        copies: &[CodeCopy],
    ) -> Option<Rc<Code>> {
        (!python.is_shim(frame)).then_some(())?;
        // Without its own fingerprint, a frame is taken to be of the code that is there now.
        let own = Some(frame.fingerprint).filter(|&own| own != 0);
        let fingerprint = own.unwrap_or_else(|| python.fingerprint(memory, frame.code));
        let key = (frame.code, fingerprint);
        if let Some(known) = self.codes.get(&key) {
            return Some(known.clone());
        }
        let copied = || Code::copied(copies.iter().find(|it| it.code == frame.code)?);
        let code = Rc::new(Code::read(python, memory, frame).or_else(copied)?);
        if fingerprint != 0 {
            self.codes.insert(key, code.clone(), code.bytes());
        }
        Some(code)
    }
}

impl Signature {
    fn of(
        process: &Process<'_>,
        capture: &Capture,
        unwound: &Unwound,
        codes: &[Option<Rc<Code>>],
    ) -> Self {
        let Process { target, code, .. } = process;
        let mut words = vec![target.pid.into(), target.start_ns, code.as_ptr() as u64];
        let flags = [capture.is_at_probe, capture.python.is_cut, unwound.reaches_root];
        words.extend(flags.map(u64::from).into_iter().chain([codes.len() as u64]));
        for (frame, code) in capture.python.frames.iter().zip(codes) {
            // A shim has no code, and its other fields are whatever was on the stack.
            let (address, instruction, fingerprint) = if code.is_some() {
                (frame.code, frame.instruction, frame.fingerprint)
            } else {
                (frame.code.min(1), 0, 0)
            };
            words.extend([address, instruction, fingerprint.into(), frame.marker.into()]);
        }
        words.extend(bytemuck::cast_slice(&capture.script));
        words.extend(unwound.frames.iter().map(|frame| frame.address.unwrap_or(0)));
        Self { words, kernel: capture.kernel.clone() }
    }
}

/// `described` has an entry for each raw Python frame: `None` if no traceback would show it.
fn assemble(
    process: &mut Process<'_>,
    python: Option<&Python>,
    capture: &Capture,
    unwound: &Unwound,
    described: Vec<Option<Frame>>,
    mut script: Vec<Frame>,
) -> Resolved {
    let raw = &capture.python.frames;
    let native = unwound.frames.get(capture.is_at_probe.into()..).unwrap_or_default();
    let hosts = python.map_or_else(Vec::new, |python| hosts(python, native, process));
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
    for (index, functions) in native.iter().map(|frame| process.name(frame)).enumerate() {
        // What the eval loop has inlined, it calls on behalf of the Python frames.
        let Some((outermost, inlined)) = functions.split_last() else { continue };
        frames.extend_from_slice(inlined);
        add_python(&mut frames, Some(index));
        if torchscript::is_interpreter(outermost) {
            frames.append(&mut script);
        }
        frames.push(outermost.clone());
    }
    add_python(&mut frames, None);

    Resolved {
        stack: frames.into(),
        callers,
        is_cut: is_python_cut
            || capture.script.len() == MAX_SCRIPT_FRAMES
            || (capture.native.is_some() && !unwound.reaches_root),
        is_guessed: native.iter().any(|frame| frame.address.is_none())
            || (are_whole && places.contains(&None)),
        is_python_only: capture.native.is_none(),
    }
}

fn hosts(python: &Python, native: &[NativeFrame], process: &Process<'_>) -> Vec<HostFrame> {
    let host = |frame: &NativeFrame| {
        let function = process.library_of(frame).zip(frame.function);
        let is_eval_loop =
            function.is_some_and(|(library, start)| python.is_eval_loop(library, start));
        HostFrame { stack: frame.stack.clone(), is_eval_loop }
    };
    native.iter().map(host).collect()
}

/// For each Python frame, the index of the native frame that runs it.
fn place(
    python: &Python,
    raw: &[RawFrame],
    hosts: &[HostFrame],
    are_whole: bool,
) -> Vec<Option<usize>> {
    let groups = || raw.split_inclusive(|frame| python.is_entry(frame));
    let anchor = |group: &[RawFrame]| {
        group.last().filter(|frame| python.is_shim(frame)).map(|shim| shim.address)
    };
    let places = merge::hosts(&groups().map(anchor).collect::<Vec<_>>(), hosts, are_whole);
    groups().zip(places).flat_map(|(group, host)| std::iter::repeat_n(host, group.len())).collect()
}
