//! Recognising a stack without unwinding it.
//!
//! Training makes its calls from the same places again and again. A stack is one that was seen
//! before if it has the same Python frames, start and depth, and each return address in its place.

use std::{
    hash::BuildHasher as _,
    sync::{Arc, OnceLock},
};

use foldhash::fast::FixedState;
use systrace_common::probe::REGISTERS;

use super::{Cache, Capture, PendingStack, capture::NativeStack, unwind::Unwound};
use crate::target::Image;

/// Backward runs many operators from one line, and some of those at the same depth.
const MAX_ALIKE: usize = 16;
/// Each entry keeps a resolved stack of some kilobytes alive.
const MAX_STACKS: usize = 2048;

/// The return addresses of a stack, each with its distance from the stack pointer. It is empty if
/// they do not identify the whole stack.
#[derive(Clone, Default)]
pub struct ReturnSlots(Arc<OnceLock<Vec<(u64, u64)>>>);

#[derive(Default)]
pub struct StackCache(Cache<Vec<u64>, Vec<(ReturnSlots, PendingStack)>, MAX_STACKS>);

impl ReturnSlots {
    pub fn fill(&self, stack: &NativeStack, unwound: &Unwound, is_patched: bool) {
        // The innermost frame may keep its return address in a register, and the root has none.
        let callers = unwound.frames.split_last().map_or(&[][..], |(_, callers)| callers);
        let saved = callers
            .iter()
            .enumerate()
            .filter(|(index, frame)| *index > 0 || frame.return_slot.is_some());
        let step =
            |slot: Option<u64>| Some((slot?.wrapping_sub(stack.pointer()), stack.word(slot?)?));
        let steps: Option<_> = saved.map(|(_, frame)| step(frame.return_slot)).collect();
        let _ =
            self.0.set(steps.filter(|_| unwound.is_seamless() && !is_patched).unwrap_or_default());
    }

    fn is_useless(&self) -> bool {
        self.0.get().is_some_and(Vec::is_empty)
    }

    fn matches(&self, stack: &NativeStack) -> bool {
        let is_there = |&(distance, address): &(u64, u64)| {
            stack.word(stack.pointer().wrapping_add(distance)) == Some(address)
        };
        self.0.get().is_some_and(|steps| !steps.is_empty() && steps.iter().all(is_there))
    }
}

impl StackCache {
    pub fn contains(&mut self, pid: u32, image: &Image, capture: &Capture) -> bool {
        let alike = key(pid, image, capture).and_then(|key| self.0.get(&key));
        alike.is_some_and(|alike| find(alike, capture).is_some())
    }

    /// Returns the cached stack that equals `capture`, or else has `unwind` resolve it.
    pub fn resolve(
        &mut self,
        pid: u32,
        image: &Image,
        capture: Capture,
        unwind: impl FnOnce(Capture, ReturnSlots) -> PendingStack,
    ) -> PendingStack {
        let Some(key) = key(pid, image, &capture) else {
            return unwind(capture, ReturnSlots::default());
        };
        if let Some(pending) = self.0.get(&key).and_then(|alike| find(alike, &capture)) {
            return pending.clone();
        }
        let mut alike = self.0.remove(&key).unwrap_or_default();
        let slots = ReturnSlots::default();
        let pending = unwind(capture, slots.clone());
        alike.retain(|(slots, _)| !slots.is_useless());
        if alike.len() < MAX_ALIKE && !pending.is_shed_or_missed() {
            alike.push((slots, pending.clone()));
        }
        let weight = alike.len().max(1);
        self.0.insert(key, alike, weight);
        pending
    }
}

fn find<'a>(
    alike: &'a [(ReturnSlots, PendingStack)],
    capture: &Capture,
) -> Option<&'a PendingStack> {
    let is_same = |(slots, _): &&(ReturnSlots, PendingStack)| {
        capture.native.as_ref().is_none_or(|stack| slots.matches(stack))
    };
    alike.iter().find(is_same).map(|(_, pending)| pending)
}

/// `None` for a stack that does not recur, and for one that has to be completed from the process.
fn key(pid: u32, image: &Image, capture: &Capture) -> Option<Vec<u64>> {
    let Capture { native, python, is_recurring, .. } = capture;
    let is_read = python.are_whole() && python.frames.iter().all(|frame| frame.code != 0);
    (*is_recurring && is_read).then_some(())?;
    let python = image.python.as_deref();
    let mut words =
        vec![pid.into(), image.code.as_ptr() as u64, capture.python.frames.len() as u64];
    for frame in &capture.python.frames {
        // A shim's fields are whatever was on the stack.
        let is_shim = python?.is_shim(frame);
        (is_shim || frame.fingerprint != 0).then_some(())?;
        let marks = u64::from(frame.fingerprint) << 8 | u64::from(frame.marker);
        words.extend(if is_shim { [0; 3] } else { [frame.code, frame.instruction, marks] });
    }
    words.extend(bytemuck::cast_slice(&capture.script));
    words.push(FixedState::default().hash_one(&capture.kernel));
    if let Some(NativeStack { user, bytes, start, .. }) = native {
        let register = |index: u8| user.registers[usize::from(index)];
        let depth = start.wrapping_add(bytes.len() as u64).wrapping_sub(register(REGISTERS.stack));
        words.extend([depth, register(REGISTERS.instruction), REGISTERS.link.map_or(0, register)]);
        let diversions = user.diversions.iter().take_while(|each| each.stack_pointer != 0);
        words.extend(diversions.map(|each| each.return_address));
    }
    Some(words)
}
