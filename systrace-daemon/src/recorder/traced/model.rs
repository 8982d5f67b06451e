//! Finding, from its samples, the model of a process that trains nothing.

use std::collections::BTreeMap;

use systrace_recording::{Frame, FramePattern};

use crate::{catalog::FramePatterns, messages::Model, python::Frames, stacks::PendingStack};

/// Only so many samples are examined at each flush.
const MAX_SAMPLES: usize = 8;
/// A model is chosen once it has been in this many samples, over this much time without a backward pass.
const MIN_SAMPLES: u32 = 6;
const MIN_SPAN_NS: u64 = 500_000_000;
const MAX_CANDIDATES: usize = 64;
/// Each call pays about 40 µs, so more than this many in a second would use up the default budget.
const MAX_CALLS_PER_SECOND: u64 = 250;
const RATE_WINDOW_NS: u64 = 2_000_000_000;

#[derive(Default)]
pub struct ModelSearch {
    /// The code of each raw frame of the latest samples, with their stacks.
    samples: Vec<(Vec<u64>, PendingStack)>,
    /// By code, the number of its samples and when the first was examined.
    candidates: BTreeMap<u64, (u32, u64)>,
    /// The chosen one, and its calls since a time.
    chosen: Option<(Model, u64, u64)>,
    is_over: bool,
}

/// A change in what is to be watched.
pub enum Decision {
    Watch(Model),
    /// The process trains after all.
    Trains,
    /// It calls the model too often for a watchpoint.
    TooHot,
}

impl ModelSearch {
    pub fn is_searching(&self) -> bool {
        !self.is_over && self.chosen.is_none() && self.samples.len() < MAX_SAMPLES
    }

    pub fn add_sample(&mut self, frames: &Frames, stack: PendingStack) {
        if frames.are_whole() && !frames.frames.is_empty() {
            self.samples.push((frames.frames.iter().map(|it| it.code).collect(), stack));
        }
    }

    /// Notes the end of a call of a function. Nested calls count too, as each hits the watchpoint.
    pub fn count_call(&mut self, name: &str) {
        if let Some((_, calls, _)) = self.chosen.as_mut().filter(|(model, ..)| *model.name == *name)
        {
            *calls += 1;
        }
    }

    pub fn decide(
        &mut self,
        has_trained: bool,
        now_ns: u64,
        patterns: &FramePatterns,
    ) -> Option<Decision> {
        if has_trained {
            let before = std::mem::replace(self, Self { is_over: true, ..Self::default() });
            return before.chosen.map(|_| Decision::Trains);
        }
        if let Some((_, calls, since_ns)) = &mut self.chosen {
            let elapsed_ns =
                Some(now_ns.saturating_sub(*since_ns)).filter(|ns| *ns >= RATE_WINDOW_NS)?;
            let is_too_hot =
                std::mem::take(calls) * 1_000_000_000 > MAX_CALLS_PER_SECOND * elapsed_ns;
            *since_ns = now_ns;
            return is_too_hot.then(|| {
                *self = Self { is_over: true, ..Self::default() };
                Decision::TooHot
            });
        }
        for (codes, stack) in self.samples.extract_if(.., |(_, stack)| stack.is_ready()) {
            let Some(model) = model_in(&codes, &stack, patterns) else { continue };
            if self.candidates.len() >= MAX_CANDIDATES {
                self.candidates.clear();
            }
            let (count, first_ns) = self.candidates.entry(model.code).or_insert((0, now_ns));
            *count += 1;
            if *count >= MIN_SAMPLES && now_ns >= *first_ns + MIN_SPAN_NS {
                self.chosen = Some((model.clone(), 0, now_ns));
                return Some(Decision::Watch(model));
            }
        }
        None
    }
}

/// The function that the outermost call of a model runs. Decorators come between, and are shared with
/// other functions, so a `forward` comes first.
fn model_in(codes: &[u64], stack: &PendingStack, patterns: &FramePatterns) -> Option<Model> {
    let is_any = |all: &[FramePattern], frame| all.iter().any(|it| it.matches(frame));
    let is_call = |(_, frame): &(usize, _)| is_any(&patterns.model_calls, *frame);
    let inward = Vec::from_iter(stack.python_frames().rev());
    let (callers, rest) = inward.split_at(inward.iter().position(is_call)?);
    callers.iter().all(|(_, frame)| !is_any(&patterns.not_inference, frame)).then_some(())?;
    let rest = &rest[rest.iter().position(|it| !is_call(it))?..];
    let end = rest.iter().position(is_call);
    let is_forward = |(_, frame): &&(usize, &Frame)| {
        frame.function.as_deref().is_some_and(|it| it.rsplit('.').next() == Some("forward"))
    };
    // A compiled model has only a wrapper around the call of the original.
    let (index, frame) =
        rest[..end.unwrap_or(rest.len())].iter().find(is_forward).or(end.and(rest.first()))?;
    Some(Model { code: *codes.get(*index)?, name: frame.function.clone()? })
}
