//! The `sched` collector: when each thread was blocked, when it waited for a CPU, and who had it.
//!
//! Whether the cgroup is throttled is read only as a wait begins, so a quota that runs out later is
//! not noticed. On x86-64, the time of interrupts leaves out the timer's own interrupt and those
//! between CPUs.

use std::{collections::BTreeMap, mem, sync::Arc};

use systrace_common::event::{Header, Kind, Neighbour, SwitchIn, SwitchOut, Wakeup};
use systrace_recording::{
    End, Event, Role, arg,
    ledger::{InFlight, OnCpu, total},
};

use super::{Context, Output};
use crate::{
    detail::{Focus, MIN_NEIGHBOUR_WAIT_NS},
    kernel::{Hook, KernelEvent, Requirement, until_nul},
    stacks::{Cache, Lookup, PendingStack},
    target::ThreadState,
};

pub static HOOK: Hook = Hook {
    requires: Some(Requirement::Scheduler),
    tracepoints: &[
        ("sched_wakeup", "sched_wakeup"),
        ("sched_wakeup", "sched_wakeup_new"),
        ("sched_switch", "sched_switch"),
        ("interrupt_exit", "irq_handler_exit"),
        ("interrupt_exit", "softirq_exit"),
        ("interrupt_entry", "irq_handler_entry"),
        ("interrupt_entry", "softirq_entry"),
    ],
    ..Hook::EMPTY
};

/// These events do not show that the thread which they name is running.
const NOT_FROM_THE_THREAD: [Kind; 7] = [
    Kind::FORK,
    Kind::PROCESS_EXIT,
    Kind::THREAD_START,
    Kind::STALL,
    Kind::FILE_STALL,
    Kind::HOLDER,
    Kind::ACTIVITY,
];
/// A pid can go to another process, and a process to another cgroup.
const NEIGHBOUR_TTL_NS: u64 = 5_000_000_000;
const MAX_NEIGHBOURS: usize = 1024;

#[derive(Clone, Copy, Default, Eq, PartialEq)]
enum State {
    #[default]
    Running,
    Blocked,
    Queued,
}

/// The time that a thread has spent in one state.
#[derive(Clone, Copy, Default)]
struct StateSpan {
    state: State,
    since_ns: u64,
    /// Read from `/proc`, so it began at some earlier time that is not known.
    assumed: bool,
    is_throttled: bool,
    /// Who preempted it.
    neighbour: Neighbour,
}

#[derive(Default)]
struct Thread {
    /// `None` until the thread's next event shows what it is doing.
    current: Option<StateSpan>,
    /// A wait whose end brought no event: some kernels leave out a switch now and then. The CPU
    /// time at the next switch tells when it ended.
    unended: Option<StateSpan>,
    /// As of the last time that it left a CPU.
    cpu_ns: Option<u64>,
    name: Vec<u8>,
}

pub struct Sched {
    threads: BTreeMap<u32, Thread>,
    spans: Spans,
    daemon_pid: u32,
    /// By pid and period of [`NEIGHBOUR_TTL_NS`].
    neighbours: Cache<(u32, u64), PendingStack, MAX_NEIGHBOURS>,
}

/// Makes the events for the states of threads.
struct Spans {
    process: u32,
    off_cpu: Arc<str>,
    run_queue: Arc<str>,
}

impl Sched {
    pub fn new(process: u32) -> Self {
        let spans = Spans { process, off_cpu: "off CPU".into(), run_queue: "run queue".into() };
        let (threads, neighbours) = Default::default();
        Self { threads, spans, daemon_pid: std::process::id(), neighbours }
    }

    pub fn knows(&self, tid: u32) -> bool {
        self.threads.contains_key(&tid)
    }

    /// How long a thread that has had `cpu_ns` in all has run since it last left a CPU.
    pub fn ran_ns(&self, tid: u32, cpu_ns: u64) -> Option<u64> {
        Some(cpu_ns.saturating_sub(self.threads.get(&tid)?.cpu_ns?))
    }

    /// Without this, a thread that is stuck from before the attach would never show.
    pub fn assume(&mut self, thread: &ThreadState, since_ns: u64) {
        let state = if thread.runnable { State::Running } else { State::Blocked };
        let current = Some(StateSpan { state, since_ns, assumed: true, ..Default::default() });
        let new = || Thread { name: thread.name.clone().into(), ..Thread::default() };
        let known = self.threads.entry(thread.tid).or_insert_with(new);
        known.current = known.current.or(current);
    }

    pub fn focus_on(&mut self, focus: &Focus) {
        for (_, thread) in self.threads.iter_mut().filter(|(tid, _)| !focus.has(**tid)) {
            *thread = Thread { name: mem::take(&mut thread.name), ..Thread::default() };
        }
    }

    pub fn handle(
        &mut self,
        event: &KernelEvent<'_>,
        context: &mut Context<'_>,
        out: &mut Vec<Output>,
    ) {
        let Header { kind, tid, time_ns, .. } = event.header;
        if NOT_FROM_THE_THREAD.contains(&kind) {
            return;
        }
        let thread = self.threads.entry(tid).or_default();
        let switch = [Kind::BLOCKED, Kind::PREEMPTED].contains(&kind).then(|| event.read());
        let switch: Option<&SwitchOut> = switch.flatten();
        if let Some(name) = switch.map(|it| until_nul(&it.name)).filter(|it| thread.name != *it) {
            thread.name = name.into();
            out.push(Output::ThreadNamed { tid, name: String::from_utf8_lossy(name).into() });
        }
        if kind != Kind::THREAD_EXIT && context.focus.is_some_and(|focus| !focus.has(tid)) {
            return;
        }
        let before =
            thread.current.filter(|current| !current.assumed || current.since_ns <= time_ns);
        let wait = before.filter(|current| current.state != State::Running);
        let begin = |state| StateSpan { state, since_ns: time_ns, ..Default::default() };

        match kind {
            // One that is woken before it has left the CPU just runs on.
            Kind::WOKEN if before.is_some_and(|current| current.state != State::Blocked) => {}
            Kind::WOKEN => {
                let is_throttled = event.read::<Wakeup>().is_some_and(|it| it.is_throttled != 0);
                thread.current = Some(StateSpan { is_throttled, ..begin(State::Queued) });
                out.extend(
                    wait.map(|wait| self.spans.end(tid, wait, End::Returned, Some(time_ns))),
                );
            }
            Kind::SCHEDULED if let Some(SwitchIn { previous, .. }) = event.read() => {
                thread.current = Some(begin(State::Running));
                let is_behind_daemon = |wait: &StateSpan| {
                    let is_first = [0, self.daemon_pid].contains(&wait.neighbour.pid);
                    wait.state == State::Queued && is_first && previous.pid == self.daemon_pid
                };
                if let Some(wait) = wait.filter(is_behind_daemon) {
                    out.push(Output::Displaced { tid, ns: time_ns.saturating_sub(wait.since_ns) });
                }
                return out.extend(
                    wait.map(|wait| self.end_run_queue_wait(tid, wait, time_ns, previous, context)),
                );
            }
            // A thread must be running to make any other event.
            _ if wait.is_some() || before.is_none() => {
                thread.unended = wait.filter(|wait| !wait.assumed);
                thread.current = Some(begin(State::Running));
            }
            _ => {}
        }

        if let Some(switch) = switch {
            let (cpu_ns, amount) = (switch.cpu_ns, switch.interrupt_ns);
            out.push(Output::Total { name: total::INTERRUPT_TIME, amount, time_ns });
            let ran_ns =
                thread.cpu_ns.replace(cpu_ns).map(|before_ns| cpu_ns.saturating_sub(before_ns));
            self.spans.leave_cpu(tid, thread, time_ns, ran_ns, out);
            let current =
                begin(if kind == Kind::PREEMPTED { State::Queued } else { State::Blocked });
            let (is_throttled, neighbour) = (switch.is_throttled != 0, switch.next);
            thread.current = Some(StateSpan { is_throttled, neighbour, ..current });
        } else if kind == Kind::THREAD_EXIT {
            self.spans.end_thread(tid, thread, End::Exited, Some(time_ns), out);
            self.threads.remove(&tid);
        }
    }

    /// Ends a wait for a CPU. If several tasks ran on it meanwhile, the last is named.
    fn end_run_queue_wait(
        &mut self,
        tid: u32,
        wait: StateSpan,
        time_ns: u64,
        last: &Neighbour,
        context: &mut Context<'_>,
    ) -> Output {
        let mut span = self.spans.open(tid, wait).ended(End::Returned, Some(time_ns));
        let is_long = time_ns.saturating_sub(wait.since_ns) >= MIN_NEIGHBOUR_WAIT_NS;
        let neighbour = [last, &wait.neighbour].into_iter().find(|it| **it != Neighbour::default());
        let is_due = is_long && wait.state == State::Queued && !wait.is_throttled;
        let Some(&Neighbour { pid, tid, ref name }) = neighbour.filter(|_| is_due) else {
            return Output::Event(span);
        };
        span.set(arg::NEIGHBOUR_THREAD, &*String::from_utf8_lossy(until_nul(name)));
        if ![0, pid].contains(&wait.neighbour.pid) {
            span.set("first_neighbour_pid", u64::from(wait.neighbour.pid));
        }
        if pid == 0 {
            return Output::Event(span);
        }
        span.set(arg::NEIGHBOUR_PID, u64::from(pid));
        span.set(arg::NEIGHBOUR_TID, u64::from(tid));
        let look_up = || context.stacks.look_up(Lookup::Neighbour { pid });
        let known = self.neighbours.get_or_insert((pid, time_ns / NEIGHBOUR_TTL_NS), look_up);
        Output::Stacked(span, known.clone())
    }

    pub fn end_all(&mut self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        for (tid, thread) in mem::take(&mut self.threads) {
            self.spans.end_thread(tid, &thread, how, time_ns, out);
        }
    }

    pub fn list_open(&self, in_flight: &mut InFlight) {
        for (&tid, thread) in &self.threads {
            match thread.current {
                Some(StateSpan { state: State::Running, since_ns, .. }) => {
                    in_flight.on_cpu.push(OnCpu { tid, start_ns: since_ns, end_ns: u64::MAX });
                }
                wait => in_flight.spans.extend(wait.map(|wait| self.spans.open(tid, wait))),
            }
        }
    }
}

impl Spans {
    /// Ends the thread's run, which took `ran_ns` of CPU time if that is known.
    fn leave_cpu(
        &self,
        tid: u32,
        thread: &mut Thread,
        time_ns: u64,
        ran_ns: Option<u64>,
        out: &mut Vec<Output>,
    ) {
        let mut start_ns = thread.current.map_or(time_ns, |run| run.since_ns.min(time_ns));
        if let Some(wait) = thread.unended.take() {
            let end_ns = ran_ns
                .map(|ran_ns| time_ns.saturating_sub(ran_ns).min(start_ns).max(wait.since_ns));
            let span =
                self.open(tid, wait).ended(end_ns.map_or(End::Lost, |_| End::Returned), end_ns);
            out.push(Output::Event(Event { estimated: end_ns.is_some(), ..span }));
            start_ns = end_ns.unwrap_or(start_ns);
        }
        out.push(Output::Ran(OnCpu { tid, start_ns, end_ns: time_ns }));
    }

    fn end_thread(
        &self,
        tid: u32,
        thread: &Thread,
        how: End,
        time_ns: Option<u64>,
        out: &mut Vec<Output>,
    ) {
        out.extend(thread.unended.map(|wait| self.end(tid, wait, End::Lost, None)));
        out.extend(match thread.current {
            Some(StateSpan { state: State::Running, since_ns, .. }) => time_ns
                .map(|end_ns| Output::Ran(OnCpu { tid, start_ns: since_ns.min(end_ns), end_ns })),
            wait => wait.map(|wait| self.end(tid, wait, how, time_ns)),
        });
    }

    fn end(&self, tid: u32, wait: StateSpan, how: End, time_ns: Option<u64>) -> Output {
        Output::Event(self.open(tid, wait).ended(how, time_ns))
    }

    fn open(&self, tid: u32, wait: StateSpan) -> Event {
        let (name, role) = if wait.state == State::Blocked {
            (&self.off_cpu, Role::OffCpu)
        } else {
            (&self.run_queue, Role::RunQueue)
        };
        let mut span = Event::open_span(self.process, tid, wait.since_ns, name.clone(), role);
        span.estimated = wait.assumed;
        if wait.is_throttled {
            span.set(arg::THROTTLED, true);
        }
        span
    }
}
