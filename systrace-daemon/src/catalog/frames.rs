//! What a thread's innermost frames say of it: that it is idle, or in a call that began unseen.

use std::num::NonZeroUsize;

use itertools::Itertools as _;
use lru::LruCache;
use systrace_recording::{Frame, FramePattern, Inside, Language};

/// Two, because the innermost Python frame may be no more than a lock's `__enter__`.
const PARKED_PYTHON_FRAMES: usize = 2;
const INSIDE_PYTHON_FRAMES: usize = 4;
const CHORE_PYTHON_FRAMES: usize = 64;
const MAX_NATIVE_FRAMES: usize = 32;
/// Those that a thread starts in, with those of libc and of `std::thread`.
const ROOT_FRAMES: usize = 16;
const MAX_CACHED_FRAMES: NonZeroUsize = NonZeroUsize::new(8192).unwrap();

#[derive(Debug, Default)]
pub struct FramePatterns {
    /// Frames in which threads wait for work.
    pub parked: Vec<FramePattern>,
    /// Frames that call a model, and those under which that is no inference.
    pub model_calls: Vec<FramePattern>,
    pub not_inference: Vec<FramePattern>,
    /// Frames in which a thread starts that runs backward for others.
    pub backward_thread_frames: Vec<FramePattern>,
    pub inside: Vec<(Inside, FramePattern)>,
}

/// The patterns that recent frames match. Most frames recur in every sample.
pub struct MatchCache(LruCache<Frame, Vec<usize>>);

impl Default for MatchCache {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_CACHED_FRAMES))
    }
}

impl FramePatterns {
    pub fn is_parked(&self, stack: &[Frame]) -> bool {
        innermost(stack, PARKED_PYTHON_FRAMES)
            .any(|frame| self.parked.iter().any(|parked| parked.matches(frame)))
    }

    pub fn is_of_backward_thread(&self, stack: &[Frame]) -> bool {
        let mut roots = stack.iter().rev().take(ROOT_FRAMES);
        roots.any(|frame| self.backward_thread_frames.iter().any(|it| it.matches(frame)))
    }

    /// A thread that `is_blocked` may be waiting for a chore far below the frame that shows it.
    pub fn inside(
        &self,
        stack: &[Frame],
        is_blocked: bool,
        cache: &mut MatchCache,
    ) -> Option<Inside> {
        let mut found = Vec::new();
        let near = innermost(stack, INSIDE_PYTHON_FRAMES).count();
        let depth = if is_blocked { CHORE_PYTHON_FRAMES } else { INSIDE_PYTHON_FRAMES };
        let mut frames = innermost(stack, depth).enumerate().peekable();
        while let Some((position, frame)) = frames.next() {
            let matching = || self.inside.iter().positions(|(_, it)| it.matches(frame)).collect();
            let caller_module = frames.peek().and_then(|(_, caller)| caller.module.as_ref());
            let matches = cache.0.get_or_insert_ref(frame, matching).iter();
            let matches = matches.map(|&position| &self.inside[position]);
            let called = matches.filter(|(_, it)| it.allows_caller(caller_module));
            let called = called.map(|&(inside, _)| inside);
            found.extend(called.filter(|&inside| position < near || inside == Inside::Chore));
        }
        found.sort();
        found.dedup();
        found.into_iter().find(|&inside| inside != Inside::LockWait || !self.is_parked(stack))
    }
}

fn innermost(stack: &[Frame], python_frames: usize) -> impl Iterator<Item = &Frame> {
    let is_python = |frame: &&Frame| frame.lang == Language::Python;
    let native = stack.iter().take_while(move |frame| !is_python(frame)).take(MAX_NATIVE_FRAMES);
    native.chain(stack.iter().filter(is_python).take(python_frames))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Catalog;

    #[test]
    fn compiling_is_a_chore_and_running_what_was_compiled_is_not() {
        let patterns = Catalog::load(Vec::new(), &[]).unwrap().frame_patterns;
        let inside = |file: &str, function: &str, depth| {
            let frame = |file: &str| Frame {
                file: Some(file.into()),
                function: Some(function.into()),
                lang: Language::Python,
                ..Frame::default()
            };
            let mut stack = vec![frame("/lib/python3/subprocess.py"); depth];
            stack.push(frame(&format!("/site-packages/torch/{file}")));
            patterns.inside(&stack, true, &mut MatchCache::default())
        };
        assert_eq!(inside("_inductor/compile_fx.py", "compile_fx_inner", 9), Some(Inside::Chore));
        assert_eq!(inside("_inductor/output_code.py", "CompiledFxGraph.__call__", 1), None);
    }

    #[test]
    fn a_read_of_an_eventfd_is_a_launch_only_if_torch_npu_makes_it() {
        let patterns = Catalog::load(Vec::new(), &[]).unwrap().frame_patterns;
        let cache = &mut MatchCache::default();
        let found = ["/opt/torch_npu/lib/libtorch_npu.so", "/usr/lib/libuv.so.1"].map(|caller| {
            let read = Frame { function: Some("eventfd_read".into()), ..Frame::default() };
            let caller = Frame { module: Some(caller.into()), ..Frame::default() };
            patterns.inside(&[read, caller], true, cache)
        });
        assert_eq!(found, [Some(Inside::Launch), None]);
    }
}
