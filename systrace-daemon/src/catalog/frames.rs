//! What a thread's innermost frames say of it: that it is idle, or in a call that began unseen.

use std::{num::NonZeroUsize, sync::Arc};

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
}

#[derive(Debug, Default)]
pub struct FramePatterns {
    /// Frames in which threads wait for work.
    pub parked: Vec<FramePattern>,
    pub inside: Vec<(Inside, FramePattern)>,
}

/// The matches of recent frames, most of which recur in every sample.
pub struct MatchCache(LruCache<Frame, Vec<Inside>>);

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
        for frame in innermost(stack, INSIDE_PYTHON_FRAMES) {
            let matching = self.inside.iter().filter(|(_, pattern)| pattern.matches(frame));
            found.extend_from_slice(
                cache.0.get_or_insert_ref(frame, || matching.map(|it| it.0).collect()),
            );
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
        let fits = |pattern: &Option<Pattern>, text: &Option<Arc<str>>| {
            let text = text.as_deref().map(str::as_bytes);
            pattern.as_ref().is_none_or(|pattern| text.is_some_and(|text| pattern.matches(text)))
        };
        fits(&self.function, &frame.function)
            && fits(&self.file, &frame.file)
            && fits(&self.module, &frame.module)
    }
}
