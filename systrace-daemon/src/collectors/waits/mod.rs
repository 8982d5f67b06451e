//! Why a thread was blocked: for the GIL, a lock, a file or a page.
//!
//! One wait can block several times. The ledger gets each time, and the recording one span.

mod files;
mod locks;

use std::{collections::BTreeMap, hash::BuildHasher as _, sync::Arc};

use foldhash::fast::FixedState;
use systrace_common::{
    event::{Header, Kind, SwitchOut},
    wait::{Cause, FileCall, FileReturn, Holder, Stall},
};
use systrace_recording::{End, Event, Role, arg, ledger::total};

use self::{files::Files, locks::Locks};
use super::{Context, Handler, IO_CALLS, OpenSpans, Output, SCHED, Setup, Update, sched::Sched};
use crate::{
    catalog::Catalog,
    kernel::{Hook, KernelEvent, Requirement},
    stacks::{Lookup, PendingStack},
};

/// It must be attached after the scheduler's hook, so that a stall follows its switch in the ring.
pub static BLOCKS: Hook = Hook {
    requires: Some(Requirement::Syscalls),
    tracepoints: &[("explain_wait", "sched_switch")],
    ..Hook::EMPTY
};
pub static WAKERS: Hook = Hook { tracepoints: &[("name_waker", "sched_waking")], ..Hook::EMPTY };
pub static FILE_CALLS: Hook = Hook {
    requires: Some(Requirement::Syscalls),
    tracepoints: &[("file_call_returned", "sys_exit"), ("file_call_entered", "sys_enter")],
    ..Hook::EMPTY
};

/// A thread that blocks again within this much of its own time is still in the same wait.
const MAX_GAP_NS: u64 = 200_000;
/// The same limit for a file call, if the kernel's count of finished calls confirms it.
const MAX_FILE_CALL_GAP_NS: u64 = 20_000_000;

struct Wait {
    span: Event,
    stack: PendingStack,
    /// The same for each time that it blocks.
    identity: u64,
    max_gap_ns: u64,
    blocked_ns: u64,
    woken_ns: Option<u64>,
    scheduled_ns: Option<u64>,
}

struct Waits {
    process: u32,
    pid: u32,
    /// `None` while the `sched` collector is off. Nothing would end a wait then.
    sched: Option<Sched>,
    /// By thread, the wait that it is in or may yet go back to.
    threads: BTreeMap<u32, Wait>,
    locks: Locks,
    files: Files,
}

pub fn handler(Setup { process, pid, with_sched, .. }: Setup) -> Box<dyn Handler> {
    let (sched, (threads, locks, files)) =
        (with_sched.then(|| Sched::new(process)), Default::default());
    Box::new(Waits { process, pid, sched, threads, locks, files })
}

impl Handler for Waits {
    fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let (Header { kind, tid, time_ns, .. }, catalog) = (event.header, context.catalog);
        match kind {
            Kind::FILE_CALL if let Some(call) = event.read() => {
                self.finish(tid, End::Lost, None, catalog, out);
                self.files.enter(self.process, call, out);
            }
            Kind::FILE_RETURN if let Some(&FileReturn { value, .. }) = event.read() => {
                let wait = self.threads.get(&tid).filter(|wait| wait.span.role() == Some(Role::Io));
                let stack = wait.map(|wait| wait.stack.clone());
                self.finish(tid, End::Lost, None, catalog, out);
                let call = self.files.leave(tid, time_ns, value);
                out.extend(call.map(|span| Output::RecordOnly(span, stack)));
            }
            Kind::THREAD_EXIT => {
                self.finish(tid, End::Exited, Some(time_ns), catalog, out);
                self.files.end_where(|its| its == tid, End::Exited, Some(time_ns), out);
            }
            _ if self.sched.is_none() => {}
            Kind::STALL if let Some(stall) = event.read() => self.stall(stall, context, out),
            Kind::FILE_STALL if let Some(call) = event.read() => {
                self.file_stall(call, context, out)
            }
            Kind::HOLDER if let Some(holder) = event.read() => self.name_holder(holder, context),
            Kind::WOKEN => self.wake(tid, time_ns, catalog, out),
            Kind::SCHEDULED => self.resume(tid, time_ns, catalog, out),
            Kind::BLOCKED | Kind::PREEMPTED if let Some(switch) = event.read::<SwitchOut>() => {
                let ran_ns = self.sched.as_ref().and_then(|sched| sched.ran_ns(tid, switch.cpu_ns));
                self.resume_unseen(tid, time_ns, ran_ns, catalog, out);
            }
            _ => {}
        }
        if let Some(sched) = &mut self.sched {
            sched.handle(event, context, out);
        }
    }

    fn update(&mut self, update: &Update<'_>, catalog: &Catalog, out: &mut Vec<Output>) {
        match *update {
            Update::Adopted { threads, time_ns } if let Some(sched) = &mut self.sched => {
                threads.iter().for_each(|thread| sched.assume(thread, time_ns));
            }
            Update::Focused(focus) if let Some(sched) = &mut self.sched => {
                sched.focus_on(focus);
                // The programs were not told to send what ends these.
                let unseen =
                    Vec::from_iter(self.threads.keys().copied().filter(|&it| !focus.has(it)));
                unseen.into_iter().for_each(|tid| self.finish(tid, End::Lost, None, catalog, out));
            }
            Update::Switched { collector: SCHED, is_on: true } => {
                self.sched.get_or_insert_with(|| Sched::new(self.process));
            }
            Update::Switched { collector: SCHED, is_on: false } => {
                self.end_all(End::Lost, None, catalog, out);
                self.sched = None;
            }
            Update::Switched { collector: IO_CALLS, is_on: false } => {
                self.end_file_calls(End::Lost, None, out)
            }
            Update::Flush { now_ns, is_last } => {
                let is_over = |(_, wait): &(&u32, &Wait)| {
                    wait.woken_ns.is_some() && (is_last || !wait.may_go_on(now_ns))
                };
                let over: Vec<u32> =
                    self.threads.iter().filter(is_over).map(|(&tid, _)| tid).collect();
                over.into_iter()
                    .for_each(|tid| self.finish(tid, End::Returned, None, catalog, out));
                self.locks.classify(catalog, is_last, out);
                self.files.flush(self.process, out);
            }
            _ => {}
        }
    }

    fn end_all(
        &mut self,
        how: End,
        time_ns: Option<u64>,
        catalog: &Catalog,
        out: &mut Vec<Output>,
    ) {
        while let Some((&tid, _)) = self.threads.first_key_value() {
            self.finish(tid, how, time_ns, catalog, out);
        }
        self.end_file_calls(how, time_ns, out);
        self.locks.classify(catalog, how == End::Exited, out);
        if let Some(sched) = &mut self.sched {
            sched.end_all(how, time_ns, out);
        }
    }

    fn list_open(&self, catalog: &Catalog, open: &mut OpenSpans) {
        if let Some(sched) = &self.sched {
            sched.list_open(&mut open.for_ledger);
        }
        let is_listed = |wait: &&Wait| {
            let is_lock = wait.span.role() == Some(Role::LockWait);
            let is_contended =
                || locks::is_contention(&wait.span, &wait.stack, catalog) == Some(true);
            wait.woken_ns.is_none() && (!is_lock || is_contended())
        };
        let span = |wait: &Wait| wait.stack.attach_if_ready(wait.span.clone());
        open.for_ledger.spans.extend(self.threads.values().filter(is_listed).map(span));
        open.undecided_ns = self.locks.undecided_ns();
    }
}

impl Waits {
    fn end_file_calls(&mut self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        self.files.end_where(|_| true, how, time_ns, out);
        self.files.flush(self.process, out);
    }

    fn stall(&mut self, stall: &Stall, context: &mut Context<'_>, out: &mut Vec<Output>) {
        let (tid, time_ns) = (stall.header.tid, stall.header.time_ns);
        let (name, role) = match stall.cause {
            Cause::GIL => ("GIL", Role::GilWait),
            Cause::MUTEX => ("mutex", Role::LockWait),
            Cause::RWLOCK => ("rwlock", Role::LockWait),
            Cause::SEMAPHORE => (locks::SEMAPHORE, Role::LockWait),
            Cause::FAULT => ("page fault", Role::Paging),
            Cause::MAJOR_FAULT => return self.end_fault(stall, context, out),
            _ => return,
        };
        let mut span = Event::open_span(self.process, tid, time_ns, name.into(), role);
        // It began just as the recording became brief, and nothing will end it.
        if role != Role::Paging && context.focus.is_some_and(|focus| !focus.has(tid)) {
            return;
        }
        if role == Role::LockWait {
            span.set("address", stall.address);
            // In a container it is another namespace's number.
            if self.sched.as_ref().is_some_and(|sched| sched.knows(stall.owner))
                && stall.owner != tid
            {
                span.set(arg::HOLDER_TID, u64::from(stall.owner));
            }
        }
        self.block(span, stall.address, MAX_GAP_NS, context, out);
    }

    fn file_stall(&mut self, call: &FileCall, context: &mut Context<'_>, out: &mut Vec<Output>) {
        let Some(span) = files::span_of(self.process, call) else { return };
        let is_counted = call.finished != 0 && span.arg(arg::BYTES).is_some();
        let identity = (call.syscall, call.finished, span.text(arg::PATH));
        let identity = FixedState::default().hash_one(identity);
        self.block(
            span,
            identity,
            if is_counted { MAX_FILE_CALL_GAP_NS } else { MAX_GAP_NS },
            context,
            out,
        );
    }

    fn block(
        &mut self,
        span: Event,
        identity: u64,
        max_gap_ns: u64,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let (tid, time_ns) = (span.tid, span.start_ns);
        if let Some(wait) = self.threads.get_mut(&tid) {
            // A thread that must give up the GIL first waits for someone to take it.
            let is_handover =
                span.role() == Some(Role::GilWait) && wait.span.arg(arg::HOLDER_TID).is_none();
            let is_same = wait.span.name == span.name && (wait.identity == identity || is_handover);
            if is_same && wait.may_go_on(time_ns) {
                (wait.identity, wait.blocked_ns) = (identity, time_ns);
                return (wait.woken_ns, wait.scheduled_ns) = (None, None);
            }
            self.finish(tid, End::Lost, None, context.catalog, out);
        }
        let (stack, woken_ns, scheduled_ns) = (context.stacks.stack(), None, None);
        let wait =
            Wait { span, stack, identity, max_gap_ns, blocked_ns: time_ns, woken_ns, scheduled_ns };
        self.threads.insert(tid, wait);
    }

    /// The latest report wins, because by then the holder has reached the code that keeps the lock.
    fn name_holder(&mut self, holder: &Holder, context: &mut Context<'_>) {
        let wait = self.threads.get_mut(&holder.header.tid);
        let Some(wait) = wait.filter(|wait| wait.woken_ns.is_none()) else { return };
        wait.span.set(arg::HOLDER_TID, u64::from(holder.tid));
        if holder.pid != self.pid {
            wait.span.set("holder_pid", u64::from(holder.pid));
        }
        wait.stack = wait.stack.with(context.stacks.stack());
    }

    fn wake(&mut self, tid: u32, time_ns: u64, catalog: &Catalog, out: &mut Vec<Output>) {
        let wait = self.threads.get_mut(&tid);
        let Some(wait) = wait.filter(|wait| wait.woken_ns.is_none()) else { return };
        wait.woken_ns = Some(time_ns);
        if wait.span.role() == Some(Role::LockWait) {
            return self.finish(tid, End::Returned, None, catalog, out);
        }
        out.push(wait.ledger_span(time_ns));
    }

    fn resume(&mut self, tid: u32, time_ns: u64, catalog: &Catalog, out: &mut Vec<Output>) {
        self.wake(tid, time_ns, catalog, out);
        let wait = self.threads.get_mut(&tid);
        wait.into_iter().for_each(|wait| _ = wait.scheduled_ns.get_or_insert(time_ns));
    }

    /// A thread that leaves its CPU has been woken, even if the kernel has left out both that and
    /// its switch. The CPU time that it has had tells when.
    fn resume_unseen(
        &mut self,
        tid: u32,
        time_ns: u64,
        ran_ns: Option<u64>,
        catalog: &Catalog,
        out: &mut Vec<Output>,
    ) {
        let wait = self.threads.get_mut(&tid);
        let Some(wait) = wait.filter(|wait| wait.woken_ns.is_none()) else { return };
        let Some(ran_ns) = ran_ns else { return self.finish(tid, End::Lost, None, catalog, out) };
        wait.span.estimated = true;
        let woken_ns = time_ns.saturating_sub(ran_ns).max(wait.blocked_ns);
        self.resume(tid, woken_ns, catalog, out);
    }

    fn end_fault(&mut self, fault: &Stall, context: &mut Context<'_>, out: &mut Vec<Output>) {
        let (tid, time_ns) = (fault.header.tid, fault.header.time_ns);
        let is_its =
            |wait: &&mut Wait| wait.span.role() == Some(Role::Paging) && wait.may_go_on(time_ns);
        let Some(wait) = self.threads.get_mut(&tid).filter(is_its) else { return };
        wait.span.name = "major fault".into();
        let page = context.stacks.look_up(Lookup::Page { address: fault.address, time_ns });
        wait.stack = wait.stack.with(page);
        self.finish(tid, End::Returned, None, context.catalog, out);
    }

    /// `how` and `time_ns` are for a thread that has not been woken.
    fn finish(
        &mut self,
        tid: u32,
        how: End,
        time_ns: Option<u64>,
        catalog: &Catalog,
        out: &mut Vec<Output>,
    ) {
        let Some(Wait { span, stack, woken_ns, .. }) = self.threads.remove(&tid) else { return };
        let span = span.ended(woken_ns.map_or(how, |_| End::Returned), woken_ns.or(time_ns));
        match span.role() {
            Some(Role::LockWait) => self.locks.add(span, stack, catalog, out),
            Some(Role::Io) => {
                let end_ns = span.end_ns().unwrap_or(span.start_ns);
                let amounts = [
                    (total::IO_CALLS, 1),
                    (total::IO_BYTES, span.number(arg::BYTES).unwrap_or(0)),
                    (total::IO_TIME, end_ns - span.start_ns),
                ];
                let total =
                    |(name, amount)| Output::RankTotal { name, amount, time_ns: span.start_ns };
                out.extend(amounts.map(total));
                if !self.files.note_block(tid) {
                    out.push(Output::RecordOnly(span, Some(stack)));
                }
            }
            _ => out.push(Output::RecordOnly(span, Some(stack))),
        }
    }
}

impl Wait {
    fn may_go_on(&self, time_ns: u64) -> bool {
        let since_ns = self.scheduled_ns.unwrap_or(time_ns);
        self.woken_ns.is_some() && time_ns.saturating_sub(since_ns) < self.max_gap_ns
    }

    fn ledger_span(&self, end_ns: u64) -> Output {
        let Event { process, tid, ref name, ref kind, .. } = self.span;
        let span = Event::new(process, tid, self.blocked_ns, Arc::clone(name), kind.clone());
        Output::LedgerOnly(span.ended(End::Returned, Some(end_ns)))
    }
}

#[cfg(test)]
mod tests;
