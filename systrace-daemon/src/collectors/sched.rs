//! The `sched` collector: when each thread was blocked, when it waited for a CPU, and who had it.

use std::{collections::BTreeMap, mem, sync::Arc};

use foldhash::HashMap;
use systrace_common::event::{Header, Kind, Neighbour, SwitchIn, SwitchOut, Wakeup};
use systrace_recording::{
    End, Event, Role, arg,
    ledger::{InFlight, OnCpu, total},
};

use super::{Context, Output};
use crate::{
    kernel::{Hook, KernelEvent, Requirement, until_nul},
    stacks::{Lookup, PendingStack},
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
/// A shorter wait for a CPU is not put down to another task.
const NEIGHBOUR_AFTER_NS: u64 = 200_000;
/// A pid can go to another process, and a process to another cgroup.
const NEIGHBOURS_LAST_NS: u64 = 5_000_000_000;

#[derive(Clone, Copy, Eq, PartialEq)]
enum State {
    Running,
    Blocked,
    Queued,
}

#[derive(Clone, Copy)]
struct Interval {
    state: State,
    since_ns: u64,
    /// Read from `/proc`, so it began at some earlier time that is not known.
    assumed: bool,
    is_throttled: bool,
    /// Who preempted it.
    neighbour: Neighbour,
}

impl Interval {
    fn new(state: State, since_ns: u64) -> Self {
        Self {
            state,
            since_ns,
            assumed: false,
            is_throttled: false,
            neighbour: Neighbour::default(),
        }
    }
}

#[derive(Default)]
struct Thread {
    /// `None` until the thread's next event shows what it is doing.
    interval: Option<Interval>,
    /// A wait whose end brought no event: some kernels leave out a switch now and then. The CPU
    /// time at the next switch tells when it ended.
    unended: Option<Interval>,
    /// As of the last time that it left a CPU.
    cpu_ns: Option<u64>,
    name: Vec<u8>,
}

pub struct Sched {
    threads: BTreeMap<u32, Thread>,
    spans: Spans,
    /// By pid, and when the first of them was asked about.
    neighbours: (HashMap<u32, PendingStack>, u64),
}

/// Makes the records of intervals.
struct Spans {
    process: u32,
    off_cpu: Arc<str>,
    run_queue: Arc<str>,
}

impl Sched {
    pub fn new(process: u32) -> Self {
        let spans = Spans { process, off_cpu: "off CPU".into(), run_queue: "run queue".into() };
        Self { threads: BTreeMap::new(), spans, neighbours: Default::default() }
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
        let interval = Some(Interval { assumed: true, ..Interval::new(state, since_ns) });
        self.threads.entry(thread.tid).or_insert_with(|| Thread {
            interval,
            name: thread.name.clone().into(),
            ..Thread::default()
        });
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
        let before =
            thread.interval.filter(|interval| !interval.assumed || interval.since_ns <= time_ns);
        let wait = before.filter(|interval| interval.state != State::Running);
        let begin = |state| Interval::new(state, time_ns);

        match kind {
            // One that is woken before it has left the CPU just runs on.
            Kind::WOKEN if before.is_some_and(|interval| interval.state != State::Blocked) => {}
            Kind::WOKEN => {
                let is_throttled = event.read::<Wakeup>().is_some_and(|it| it.is_throttled != 0);
                thread.interval = Some(Interval { is_throttled, ..begin(State::Queued) });
                out.extend(
                    wait.map(|wait| self.spans.end(tid, wait, End::Returned, Some(time_ns))),
                );
            }
            Kind::SCHEDULED if let Some(SwitchIn { previous, .. }) = event.read() => {
                thread.interval = Some(begin(State::Running));
                return out
                    .extend(wait.map(|wait| self.blame(tid, wait, time_ns, previous, context)));
            }
            // A thread must be running to make any other event.
            _ if wait.is_some() || before.is_none() => {
                thread.unended = wait.filter(|wait| !wait.assumed);
                thread.interval = Some(begin(State::Running));
            }
            _ => {}
        }

        if let Kind::BLOCKED | Kind::PREEMPTED = kind
            && let Some(switch) = event.read::<SwitchOut>()
        {
            let (runnable, name) = (kind == Kind::PREEMPTED, until_nul(&switch.name));
            let (cpu_ns, amount) = (switch.cpu_ns, switch.interrupt_ns);
            out.push(Output::Total { name: total::INTERRUPT_TIME, amount, time_ns });
            if thread.name != name {
                thread.name = name.into();
                out.push(Output::ThreadNamed { tid, name: String::from_utf8_lossy(name).into() });
            }
            let ran_ns =
                thread.cpu_ns.replace(cpu_ns).map(|before_ns| cpu_ns.saturating_sub(before_ns));
            self.spans.leave_cpu(tid, thread, time_ns, ran_ns, out);
            let interval = begin(if runnable { State::Queued } else { State::Blocked });
            thread.interval = Some(Interval {
                is_throttled: switch.is_throttled != 0,
                neighbour: switch.next,
                ..interval
            });
        } else if kind == Kind::THREAD_EXIT {
            self.spans.end_thread(tid, thread, End::Exited, Some(time_ns), out);
            self.threads.remove(&tid);
        }
    }

    /// Ends a wait for a CPU. Of several who had that meanwhile, it names the last.
    fn blame(
        &mut self,
        tid: u32,
        wait: Interval,
        time_ns: u64,
        last: &Neighbour,
        context: &mut Context<'_>,
    ) -> Output {
        let mut span = self.spans.open(tid, wait).ended(End::Returned, Some(time_ns));
        let is_long = time_ns.saturating_sub(wait.since_ns) >= NEIGHBOUR_AFTER_NS;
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
        if time_ns.saturating_sub(self.neighbours.1) > NEIGHBOURS_LAST_NS {
            self.neighbours = (HashMap::default(), time_ns);
        }
        let known = self
            .neighbours
            .0
            .entry(pid)
            .or_insert_with(|| context.stacks.look_up(Lookup::Neighbour { pid }));
        Output::Stacked(span, known.clone())
    }

    pub fn end_all(&mut self, how: End, time_ns: Option<u64>, out: &mut Vec<Output>) {
        for (tid, thread) in mem::take(&mut self.threads) {
            self.spans.end_thread(tid, &thread, how, time_ns, out);
        }
    }

    pub fn list_open(&self, in_flight: &mut InFlight) {
        for (&tid, thread) in &self.threads {
            match thread.interval {
                Some(Interval { state: State::Running, since_ns, .. }) => {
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
        let mut start_ns = thread.interval.map_or(time_ns, |run| run.since_ns.min(time_ns));
        if let Some(wait) = thread.unended.take() {
            let end_ns = ran_ns
                .map(|ran_ns| time_ns.saturating_sub(ran_ns).min(start_ns).max(wait.since_ns));
            let span = self
                .open(tid, wait)
                .ended(if end_ns.is_some() { End::Returned } else { End::Lost }, end_ns);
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
        out.extend(match thread.interval {
            Some(Interval { state: State::Running, since_ns, .. }) => time_ns
                .map(|end_ns| Output::Ran(OnCpu { tid, start_ns: since_ns.min(end_ns), end_ns })),
            wait => wait.map(|wait| self.end(tid, wait, how, time_ns)),
        });
    }

    fn end(&self, tid: u32, wait: Interval, how: End, time_ns: Option<u64>) -> Output {
        Output::Event(self.open(tid, wait).ended(how, time_ns))
    }

    fn open(&self, tid: u32, wait: Interval) -> Event {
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
