//! What a thread's innermost frames say of it: that it is idle, or in a call that began unseen.

use std::{num::NonZeroUsize, sync::Arc};

use itertools::Itertools as _;
use lru::LruCache;
use serde::Deserialize;
use systrace_recording::{Frame, Inside, Language};

use super::Pattern;

/// Two, because the innermost Python frame may be no more than a lock's `__enter__`.
const PARKED_PYTHON_FRAMES: usize = 2;
const INSIDE_PYTHON_FRAMES: usize = 4;
const MAX_NATIVE_FRAMES: usize = 32;
const MAX_CACHED_FRAMES: NonZeroUsize = NonZeroUsize::new(8192).unwrap();

/// A field that is left out matches anything.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FramePattern {
    function: Option<Pattern>,
    file: Option<Pattern>,
    module: Option<Pattern>,
    /// The module of the frame that called it.
    caller_module: Option<Pattern>,
}

#[derive(Debug, Default)]
pub struct FramePatterns {
    /// Frames in which threads wait for work.
    pub parked: Vec<FramePattern>,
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

    pub fn inside(&self, stack: &[Frame], cache: &mut MatchCache) -> Option<Inside> {
        let mut found = Vec::new();
        let mut frames = innermost(stack, INSIDE_PYTHON_FRAMES).peekable();
        while let Some(frame) = frames.next() {
            let matching = || self.inside.iter().positions(|(_, it)| it.matches(frame)).collect();
            let caller_module = frames.peek().and_then(|caller| caller.module.as_ref());
            let matches = cache.0.get_or_insert_ref(frame, matching).iter();
            let matches = matches.map(|&position| &self.inside[position]);
            let called = matches.filter(|(_, it)| fits(&it.caller_module, caller_module));
            found.extend(called.map(|&(inside, _)| inside));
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

impl FramePattern {
    fn matches(&self, frame: &Frame) -> bool {
        fits(&self.function, frame.function.as_ref())
            && fits(&self.file, frame.file.as_ref())
            && fits(&self.module, frame.module.as_ref())
    }
}

fn fits(pattern: &Option<Pattern>, text: Option<&Arc<str>>) -> bool {
    pattern.as_ref().is_none_or(|pattern| text.is_some_and(|text| pattern.matches(text.as_bytes())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Catalog;

    #[test]
    fn a_read_of_an_eventfd_is_a_launch_only_if_torch_npu_makes_it() {
        let patterns = Catalog::load(Vec::new(), &[]).unwrap().frame_patterns;
        let cache = &mut MatchCache::default();
        let found = ["/opt/torch_npu/lib/libtorch_npu.so", "/usr/lib/libuv.so.1"].map(|caller| {
            let read = Frame { function: Some("eventfd_read".into()), ..Frame::default() };
            let caller = Frame { module: Some(caller.into()), ..Frame::default() };
            patterns.inside(&[read, caller], cache)
        });
        assert_eq!(found, [Some(Inside::Launch), None]);
    }
}
