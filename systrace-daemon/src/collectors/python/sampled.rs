//! Calls from samples. Each edge is put half a period before the sample that shows it.
//!
//! Such calls have their stage's role, but never end a step or count in the ledger. With the
//! `stacks` collector off there are none, and a watched call whose end was not seen can stay open.

use foldhash::HashMap;
use systrace_common::python::RawFrame;

use super::{Call, Origin, Output, PythonCalls};
use crate::{python::Frames, stacks::PendingStack};

impl PythonCalls {
    /// Notes that thread `tid` had `frames` at `time_ns`, which `stack` will name.
    pub fn sample(
        &mut self,
        tid: u32,
        time_ns: u64,
        frames: &Frames,
        stack: &PendingStack,
        out: &mut Vec<Output>,
    ) {
        let (shared, are_whole, frames) = (&mut self.shared, frames.are_whole(), &frames.frames);
        let listed = |(index, frame): (usize, &RawFrame)| {
            let function = shared.functions.by_code.get(&frame.code)?;
            frame.has_fingerprint(function.fingerprint).then(|| (index, function.clone()))
        };
        let found: Vec<_> = frames.iter().enumerate().filter_map(listed).collect();
        if found.is_empty() && self.threads.get(&tid).is_none_or(|thread| thread.calls.is_empty()) {
            return;
        }
        let thread = self.threads.entry(tid).or_default();
        if time_ns < thread.seen_ns || !are_whole {
            return;
        }
        let edge_ns = time_ns
            .saturating_sub(shared.period_ns / 2)
            .max(std::mem::replace(&mut thread.seen_ns, time_ns));

        let caller_of = |index: usize| frames.get(index + 1).copied().unwrap_or_default();
        let has_frame_stack = shared.functions.minor >= 11;
        let slot_of = |index: usize| {
            if has_frame_stack { frames[index].address } else { caller_of(index).address }
        };
        let by_address: HashMap<_, _> = frames.iter().map(|frame| (frame.address, frame)).collect();
        let by_slot: HashMap<_, _> =
            found.iter().map(|&(index, _)| (slot_of(index), frames[index].code)).collect();
        // A watched call is judged by its caller, since its own frame is linked only after the
        // write, and never under torch.compile.
        let is_over = |call: &Call| {
            let is_called = call.caller.address == 0
                || by_address
                    .get(&call.caller.address)
                    .is_some_and(|frame| shared.is_calling(frame, call));
            !is_called
                || (call.origin == Origin::Sample && by_slot.get(&call.slot) != Some(&call.code))
        };
        // One sample can catch the interpreter between two stores, and must not end an exact call.
        let has_ended = |call: &Call| {
            is_over(call) && (call.origin == Origin::Sample || call.suspected_end_ns.is_some())
        };
        thread.end_unseen(shared, has_ended, edge_ns, out);
        for call in &mut thread.calls {
            call.suspected_end_ns = is_over(call).then_some(edge_ns);
        }

        let running = thread.calls.iter_mut().filter(|call| call.suspected_end_ns.is_none());
        let mut known: HashMap<_, _> = running.map(|call| ((call.code, call.slot), call)).collect();
        let mut new = Vec::new();
        for (index, function) in found.into_iter().rev() {
            let (code, slot) = (frames[index].code, slot_of(index));
            if let Some(call) = known.get_mut(&(code, slot)) {
                call.seen_ns = time_ns;
                shared.prove(call, out);
                continue;
            }
            let mut span = shared.span(&function, tid, edge_ns);
            span.estimated = true;
            let (caller, stack) = (caller_of(index), stack.callers_of(index));
            let mut call = Call {
                code,
                slot,
                caller,
                span,
                stack,
                origin: Origin::Sample,
                is_proven: false,
                seen_ns: time_ns,
                suspected_end_ns: None,
            };
            shared.prove(&mut call, out);
            new.push(call);
        }
        new.into_iter().for_each(|call| thread.push(call, out));
    }
}
