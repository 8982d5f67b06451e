//! Adding up time by key, and by the line of the user's that it was spent under.

use std::{borrow::Borrow, hash::Hash, sync::Arc};

use foldhash::{HashMap, HashSet};
use itertools::Itertools as _;
use systrace_recording::{Frame, Language, Stack, words};

/// This many frames are kept of a stack that has no Python frames.
const NATIVE_FRAMES: usize = 12;

/// Nanoseconds by key. Ties go to the key that came first, so that verdicts repeat.
pub struct Tally<K>(HashMap<K, (u64, usize)>);

impl<K: Eq + Hash> FromIterator<(K, u64)> for Tally<K> {
    fn from_iter<I: IntoIterator<Item = (K, u64)>>(weighed: I) -> Self {
        let mut sums = HashMap::default();
        for (order, (key, ns)) in weighed.into_iter().enumerate().filter(|(_, (_, ns))| *ns > 0) {
            let (sum, _): &mut (u64, _) = sums.entry(key).or_insert((0, order));
            *sum = sum.saturating_add(ns);
        }
        Self(sums)
    }
}

impl<K: Eq + Hash + Clone> Tally<K> {
    pub fn total(&self) -> u64 {
        self.0.values().fold(0, |total, (ns, _)| total.saturating_add(*ns))
    }

    /// The part of the total that `key` has.
    pub fn share(&self, key: impl Borrow<K>) -> f64 {
        self.0.get(key.borrow()).map_or(0.0, |(ns, _)| *ns as f64 / self.total() as f64)
    }

    /// With their shares, the largest first.
    pub fn ranked(&self) -> Vec<(K, f64)> {
        let mut all: Vec<_> = self.0.iter().collect();
        all.sort_by_key(|(_, (ns, order))| (std::cmp::Reverse(*ns), *order));
        let total = self.total() as f64;
        all.into_iter().map(|(key, (ns, _))| (key.clone(), *ns as f64 / total)).collect()
    }

    pub fn top(&self) -> Option<K> {
        self.ranked().into_iter().next().map(|(key, _)| key)
    }
}

/// Stacks cut down to their Python frames, or else to their innermost native ones. Each is kept once.
#[derive(Clone, Debug, Default)]
pub struct ShortStacks(HashSet<Stack>);

impl ShortStacks {
    pub fn forget_unused(&mut self, above: usize) {
        if self.0.len() > above {
            self.0.retain(|stack| Arc::strong_count(stack) > 1);
        }
    }

    pub fn intern(&mut self, stack: &[Frame]) -> Option<Stack> {
        // The frames outside a forked child's start are those of its parent.
        let is_start = |frame: &Frame| {
            frame.function.as_deref().is_some_and(|it| it.ends_with("_bootstrap"))
                && frame
                    .file
                    .as_deref()
                    .is_some_and(|it| it.ends_with("/multiprocessing/process.py"))
        };
        let of = |lang| stack.iter().filter(move |frame| frame.lang == lang);
        let mut frames: Vec<_> =
            of(Language::Python).take_while_inclusive(|it| !is_start(it)).cloned().collect();
        if frames.is_empty() {
            frames.extend(of(Language::Native).take(NATIVE_FRAMES).cloned());
            // Where in a function it happens to be would make each stack a new one.
            frames.iter_mut().for_each(|frame| frame.offset = None);
        }
        (!frames.is_empty()).then_some(())?;
        self.0.get(&*frames).cloned().or_else(|| {
            let stack = Stack::from(frames);
            self.0.insert(stack.clone());
            Some(stack)
        })
    }
}

pub fn own_line(stack: &[Frame]) -> Option<&Frame> {
    words::from_own_line(stack).first()
}

/// The commonest stack under the commonest line.
pub fn heaviest<'a>(weighed: impl Iterator<Item = (Option<&'a Stack>, u64)>) -> Option<Stack> {
    let weighed: Vec<_> = weighed.filter_map(|(stack, ns)| Some((stack?, ns))).collect();
    let line =
        weighed.iter().map(|&(stack, ns)| (own_line(stack), ns)).collect::<Tally<_>>().top()?;
    let under = weighed.into_iter().filter(|(stack, _)| own_line(stack) == line);
    under.collect::<Tally<_>>().top().cloned()
}

/// Such as `load (data.py:7), in read (io.py:90)`.
pub fn place(stack: Option<&Stack>) -> String {
    let stack = stack.map_or(&[][..], |stack| stack);
    match (own_line(stack), stack.first()) {
        (Some(own), Some(inner)) if own != inner => {
            format!("{}, in {}", own.brief(), inner.brief())
        }
        _ => line(Some(stack)),
    }
}

/// Such as `load (data.py:7)`.
pub fn line(stack: Option<&[Frame]>) -> String {
    stack.and_then(own_line).map_or("a line that was not recorded".into(), Frame::brief)
}

/// Whether it is in one of the standard library's queues, and in none of the user's code there.
pub fn waits_on_queue(stack: &Stack) -> bool {
    let is_queue = |frame: &Frame| {
        let file = frame.file.as_deref().unwrap_or_default();
        file.ends_with("/queue.py") || file.ends_with("/multiprocessing/queues.py")
    };
    stack.iter().take_while(|frame| !frame.is_users()).any(is_queue)
}
