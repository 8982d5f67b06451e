//! Calls from the writes to a watched code object's count.

use systrace_common::{
    event::{CountChange, Kind},
    watch::Reference,
};
use systrace_recording::End;

use super::{Call, Origin, Output, PythonCalls, Shared, Thread};
use crate::stacks::PendingStack;

/// The two writes of a frame's hand-over lie closer together than this.
const MAX_HANDOVER_NS: u64 = 1_000_000;
const MAX_CALL_WRITERS: usize = 256;

impl PythonCalls {
    pub fn count_changed(
        &mut self,
        change: &CountChange,
        stack: impl FnOnce() -> PendingStack,
        out: &mut Vec<Output>,
    ) {
        let CountChange { header, code, reference, .. } = *change;
        if matches!(header.kind, Kind::CODE_JUMPED | Kind::CODE_FREED) {
            return self.end_where(|call| call.code == code, End::Lost, None, out);
        }
        let (shared, thread) = (&mut self.shared, self.threads.entry(header.tid).or_default());
        thread.seen_ns = header.time_ns;
        let has_moved_on = |call: &Call| {
            call.caller.address == reference.current.address
                && !shared.is_calling(&reference.current, call)
        };
        thread.end_unseen(shared, has_moved_on, header.time_ns, out);
        if header.kind == Kind::CODE_TAKEN {
            thread.taken(shared, change, stack, out);
        } else {
            thread.dropped(shared, change, out);
        }
    }
}

impl Thread {
    fn taken(
        &mut self,
        shared: &mut Shared,
        change: &CountChange,
        stack: impl FnOnce() -> PendingStack,
        out: &mut Vec<Output>,
    ) {
        let CountChange { header, resumed_ns, code, writer, reference } = *change;
        let Some(function) = shared.functions.by_code.get(&code) else { return };
        // No call begins while an exception is on its way up. A traceback is taking the frame.
        if reference.has(Reference::RAISING) {
            return;
        }
        let span = shared.span(function, header.tid, resumed_ns);
        let is_known = shared.call_writers.contains(&writer);
        let is_in_slot = |call: &Call| call.slot == reference.slot;
        let has_same_writer =
            |call: &Call| matches!(call.origin, Origin::Write { writer: its, .. } if its == writer);
        if is_known || self.calls.iter().any(|call| is_in_slot(call) && has_same_writer(call)) {
            self.end_unseen(shared, is_in_slot, header.time_ns, out);
        }

        let may_be_an_end = shared.hands_frames_over()
            && !is_known
            && reference.has(Reference::HAS_RUN)
            && self.free_slot != reference.slot;
        let mut call = Call {
            code,
            slot: reference.slot,
            caller: reference.current,
            span,
            stack: stack(),
            origin: Origin::Write { writer, may_be_an_end },
            is_proven: false,
            seen_ns: resumed_ns,
            suspected_end_ns: None,
        };
        if is_known {
            shared.prove(&mut call, out);
        }
        self.free_slot = 0;
        self.push(call, out);
    }

    fn dropped(&mut self, shared: &mut Shared, change: &CountChange, out: &mut Vec<Output>) {
        let CountChange { header, code, reference, .. } = *change;
        if !reference.has(Reference::MAY_BE_CALL) {
            // Back at the caller, this drops the latest reference taken there: a passing one, or
            // that of a frame which a traceback had kept.
            let is_from_here = |call: &Call| {
                call.code == code
                    && call.origin != Origin::Sample
                    && shared.is_calling(&reference.current, call)
            };
            let latest = self.calls.iter().rfind(|call| is_from_here(call));
            let start_ns = latest.map(|call| call.span.start_ns);
            let is_over = |call: &Call| is_from_here(call) && Some(call.span.start_ns) == start_ns;
            self.end_unseen(shared, is_over, header.time_ns, out);
            return;
        }

        let is_candidate = |call: &Call| (call.code, call.slot) == (code, reference.slot);
        let Some(latest) = self.calls.iter().rposition(is_candidate) else {
            self.free_slot = reference.slot;
            return;
        };
        let earlier = self.calls[..latest]
            .iter()
            .rposition(is_candidate)
            .filter(|_| !self.calls[latest].is_proven);
        let index = match earlier {
            // Before the frame ran, something such as one of torch.compile's guards looked at its code.
            Some(_) if !reference.has(Reference::HAS_RUN) => {
                return drop(self.calls.remove(latest));
            }
            Some(earlier) if shared.hands_frames_over() => {
                self.calls[earlier].span.estimated = true;
                earlier
            }
            _ => latest,
        };

        let call = &mut self.calls[index];
        if let Origin::Write { writer, may_be_an_end } = call.origin {
            call.span.estimated |= may_be_an_end
                && header.time_ns.saturating_sub(call.span.start_ns) < MAX_HANDOVER_NS;
            if !call.span.estimated && reference.has(Reference::HAS_RUN) {
                self.learn_writer(shared, writer, out);
            }
        }
        let (start_ns, mut call) = (self.calls[index].span.start_ns, self.calls.remove(index));
        let is_inner = |inner: &Call| inner.span.start_ns > start_ns || is_candidate(inner);
        self.end_unseen(shared, is_inner, header.time_ns, out);
        shared.prove(&mut call, out);
        let how = if reference.has(Reference::RAISING) { End::Unwound } else { End::Returned };
        self.finish(shared, call, how, header.time_ns, out);
        self.free_slot = reference.slot;
    }

    /// Notes that `writer` begins calls, which proves all that it has begun.
    fn learn_writer(&mut self, shared: &mut Shared, writer: u64, out: &mut Vec<Output>) {
        if shared.call_writers.len() < MAX_CALL_WRITERS && shared.call_writers.insert(writer) {
            let is_its = |call: &&mut Call| matches!(call.origin, Origin::Write { writer: its, .. } if its == writer);
            self.calls.iter_mut().filter(is_its).for_each(|call| shared.prove(call, out));
        }
    }
}

impl Shared {
    /// From 3.12, a frame object that outlives its call takes a reference of its own just before
    /// the call drops one.
    fn hands_frames_over(&self) -> bool {
        self.functions.minor >= 12
    }
}
