//! What a thread's innermost frames say of it: that it is idle, or in a call that began unseen.

use std::sync::Arc;

use foldhash::HashMap;
use serde::Deserialize;
use systrace_recording::{Frame, Inside, Language};

use super::Pattern;

/// To tell that a thread is parked, since the innermost may be no more than a lock's `__enter__`,
/// and to tell what it is inside.
const PYTHON_FRAMES: (usize, usize) = (2, 4);
/// Of those inside them, or of a thread that has none.
const MAX_FRAMES: usize = 32;
const MAX_TOLD_FRAMES: usize = 8192;

/// What it leaves out may be anything.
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

/// What the frames that were matched lately have said. Most of them recur in every sample.
#[derive(Default)]
pub struct MatchCache(HashMap<Frame, Vec<Inside>>);

impl FramePatterns {
    pub fn is_parked(&self, stack: &[Frame]) -> bool {
        innermost(stack, PYTHON_FRAMES.0)
            .any(|frame| self.parked.iter().any(|parked| parked.matches(frame)))
    }

    pub fn inside(&self, stack: &[Frame], MatchCache(told): &mut MatchCache) -> Option<Inside> {
        if told.len() > MAX_TOLD_FRAMES {
            told.clear();
        }
        let mut found = Vec::new();
        for frame in innermost(stack, PYTHON_FRAMES.1) {
            found.extend_from_slice(match told.get(frame) {
                Some(known) => known,
                None => {
                    let matching = self.inside.iter().filter(|(_, it)| it.matches(frame));
                    told.entry(frame.clone()).or_insert(matching.map(|it| it.0).collect())
                }
            });
        }
        found.sort();
        found.dedup();
        found.into_iter().find(|&inside| inside != Inside::LockWait || !self.is_parked(stack))
    }
}

fn innermost(stack: &[Frame], python_frames: usize) -> impl Iterator<Item = &Frame> {
    let is_python = |frame: &&Frame| frame.lang == Language::Python;
    let native = stack.iter().take_while(move |frame| !is_python(frame)).take(MAX_FRAMES);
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
