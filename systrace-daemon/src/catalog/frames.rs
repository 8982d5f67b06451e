//! What a thread's innermost frames say of it: that it is idle, or in a call that began unseen.

use std::sync::Arc;

use serde::Deserialize;
use systrace_timeline::{Frame, Inside, Language};

use super::Pattern;

/// To tell that a thread is parked, since the innermost may be no more than a lock's `__enter__`,
/// and to tell what it is inside.
const PYTHON_FRAMES: (usize, usize) = (2, 4);
/// Of those inside them, or of a thread that has none.
const MAX_FRAMES: usize = 32;

/// What it leaves out may be anything.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FramePattern {
    function: Option<Pattern>,
    file: Option<Pattern>,
    module: Option<Pattern>,
}

#[derive(Debug, Default)]
pub struct Telltales {
    /// Frames in which threads wait for work.
    pub parked: Vec<FramePattern>,
    pub inside: Vec<(Inside, FramePattern)>,
}

impl Telltales {
    pub fn is_parked(&self, stack: &[Frame]) -> bool {
        innermost(stack, PYTHON_FRAMES.0)
            .any(|frame| self.parked.iter().any(|parked| parked.matches(frame)))
    }

    pub fn inside(&self, stack: &[Frame]) -> Option<Inside> {
        let of = |frame| self.inside.iter().filter(move |(_, pattern)| pattern.matches(frame));
        let found = innermost(stack, PYTHON_FRAMES.1).flat_map(of).map(|&(inside, _)| inside);
        found.filter(|&inside| inside != Inside::LockWait || !self.is_parked(stack)).min()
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
