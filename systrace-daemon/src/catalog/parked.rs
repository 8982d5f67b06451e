//! Telling an idle thread from one that contends for a lock.

use std::sync::Arc;

use serde::Deserialize;
use systrace_timeline::{Frame, Language};

use super::Pattern;

/// The innermost may be no more than a lock's `__enter__`.
const PYTHON_FRAMES: usize = 2;
/// Of a thread that has no Python frames.
const MAX_FRAMES: usize = 16;

/// A frame in which threads wait for work. What it leaves out may be anything.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Parked {
    function: Option<Pattern>,
    file: Option<Pattern>,
    module: Option<Pattern>,
}

impl Parked {
    pub fn any(all: &[Self], stack: &[Frame]) -> bool {
        let is_python = |frame: &&Frame| frame.lang == Language::Python;
        let native = stack.iter().take_while(|frame| !is_python(frame)).take(MAX_FRAMES);
        let mut frames = native.chain(stack.iter().filter(is_python).take(PYTHON_FRAMES));
        frames.any(|frame| all.iter().any(|parked| parked.matches(frame)))
    }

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
