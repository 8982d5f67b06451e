//! Calls from samples. Each edge is put half a period before the sample that shows it.

use foldhash::HashMap;
use systrace_common::python::RawFrame;

use super::{Call, Origin, Output, PythonCalls};
use crate::{python::Frames, stacks::Ticket};

impl PythonCalls {
    /// Takes in that thread `tid` had `frames` at `time_ns`, which `stack` will name.
    pub fn sample(
        &mut self,
        tid: u32,
        time_ns: u64,
        frames: &Frames,
        stack: &Ticket,
        out: &mut Vec<Output>,
    ) {
        let (book, Frames { frames, is_cut }) = (&mut self.book, frames);
        let listed = |frame: &RawFrame| {
            book.functions
                .by_code
                .get(&frame.code)
                .filter(|function| function.fingerprint == frame.fingerprint)
        };
        let found: Vec<_> = frames
            .iter()
            .enumerate()
            .filter_map(|(index, frame)| Some((index, listed(frame)?.clone())))
            .collect();
        if found.is_empty() && self.threads.get(&tid).is_none_or(|thread| thread.calls.is_empty()) {
            return;
        }
        let thread = self.threads.entry(tid).or_default();
        if time_ns < thread.seen_ns || *is_cut || frames.last().is_some_and(|frame| frame.code == 0)
        {
            return;
        }
        let edge_ns = time_ns
            .saturating_sub(book.period_ns / 2)
            .max(std::mem::replace(&mut thread.seen_ns, time_ns));

        let caller_of = |index: usize| frames.get(index + 1).copied().unwrap_or_default();
        let has_frame_stack = book.functions.minor >= 11;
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
                    .is_some_and(|frame| book.is_calling(frame, call));
            !is_called
                || (call.origin == Origin::Sample && by_slot.get(&call.slot) != Some(&call.code))
        };
        thread.outlive(book, is_over, edge_ns, out);

        let mut known: HashMap<_, _> =
            thread.calls.iter_mut().map(|call| ((call.code, call.slot), call)).collect();
        let mut new = Vec::new();
        for (index, function) in found.into_iter().rev() {
            let (code, slot) = (frames[index].code, slot_of(index));
            if let Some(call) = known.get_mut(&(code, slot)) {
                call.seen_ns = time_ns;
                book.prove(call, out);
                continue;
            }
            let mut span = book.span(&function, tid, edge_ns);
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
            };
            book.prove(&mut call, out);
            new.push(call);
        }
        new.into_iter().for_each(|call| thread.push(call, out));
    }
}
