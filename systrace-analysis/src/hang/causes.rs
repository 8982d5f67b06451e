//! What keeps a rank that is stuck by itself from going on.

use std::{collections::BTreeMap, ops::Range, slice};

use itertools::Itertools as _;
use systrace_recording::{Frame, Inside, Role, Stack, arg, incident, proto::Process, words};

use super::{
    stall::Stall,
    state::{Activity, State},
};
use crate::{
    FailureKind,
    death::{self, STOPPING_SIGNALS},
    evidence::{Evidence, EvidenceSet, Note},
    explanation::Explanation,
    job_view::JobView,
    lines::{Tally, heaviest, line, place, waits_on_queue},
};

/// Parts of the paths of Python's debuggers.
const DEBUGGERS: [&str; 4] = ["/bdb.py", "/pdb.py", "/pudb/", "/pydevd.py"];
const STANDARD_STREAMS: [&str; 3] = ["standard input", "standard output", "standard error"];
/// The file in which a DataLoader's worker calls the dataset.
const FETCHER: &str = "/torch/utils/data/_utils/fetch.py";
const MIN_POLLS: usize = 2;
const LISTED_WORKERS: usize = 3;
/// A worker can die this long before its rank runs out of batches.
const PREFETCH_NS: u64 = 60_000_000_000;

/// One thread of a rank or of its worker, during a stall.
struct Thread<'a> {
    job: &'a JobView<'a>,
    stall: &'a Stall,
    events: &'a EvidenceSet,
    process: &'a Process,
    tid: u32,
    stack: Option<Stack>,
}

/// Its `what` begins with a verb.
pub fn explain(job: &JobView<'_>, state: &State<'_>, stall: &Stall) -> Explanation {
    let events =
        &job.evidence(state.rank, stall.times.start.saturating_sub(PREFETCH_NS)..stall.times.end);
    let thread = Thread {
        job,
        stall,
        events,
        process: state.rank,
        tid: state.tid,
        stack: state.stack.clone(),
    };
    let otherwise = || {
        let what = format!("is {} at {}", state.how(), thread.place());
        let (kind, advice) = match state.activity {
            Activity::LongTask | Activity::Working => (
                FailureKind::Busy,
                "share that work out among the ranks, or raise the collectives' timeout".into(),
            ),
            _ => (
                FailureKind::Stuck,
                format!("see why it does not get past {}", line(state.stack.as_deref())),
            ),
        };
        thread.explanation(kind, what, advice)
    };
    thread.cause().or_else(|| thread.worker()).unwrap_or_else(otherwise)
}

impl Thread<'_> {
    fn cause(&self) -> Option<Explanation> {
        (self.stopped())
            .or_else(|| self.debugger())
            .or_else(|| self.exiting())
            .or_else(|| self.lock())
            .or_else(|| self.descriptor())
            .or_else(|| self.polling())
    }

    fn explanation(
        &self,
        kind: FailureKind,
        what: String,
        advice: impl Into<String>,
    ) -> Explanation {
        Explanation::new(kind, what, advice).at(self.stack.as_ref())
    }

    fn place(&self) -> String {
        place(self.stack.as_ref())
    }

    /// The events of its process in `times`, with how long each lasts there.
    fn events_in<'a>(
        &'a self,
        times: &'a Range<u64>,
    ) -> impl Iterator<Item = (&'a Evidence, u64)> + Clone {
        let weighed = self.events.iter().map(|event| (event, event.ns_in(slice::from_ref(times))));
        weighed.filter(|(event, ns)| event.process == self.process.id && *ns > 0)
    }

    fn samples(&self, tid: u32) -> impl Iterator<Item = (&Evidence, u64)> {
        self.events_in(&self.stall.window)
            .filter(move |(event, _)| event.tid == tid && event.is_sample())
    }

    fn stack_of(&self, tid: u32) -> Option<Stack> {
        heaviest(self.samples(tid).map(|(event, ns)| (event.stack.as_ref(), ns)))
    }

    fn inside(&self) -> Option<Inside> {
        self.samples(self.tid).map(|(it, ns)| (it.inside(), ns)).collect::<Tally<_>>().top()?
    }

    /// What it waits for, if it has not moved since that was looked up.
    fn wait(&self) -> Option<&Note> {
        self.wait_of(self.tid, &self.stack).filter(|it| it.start_ns >= self.stall.times.start)
    }

    fn wait_of(&self, tid: u32, stack: &Option<Stack>) -> Option<&Note> {
        let wait = self.events.long_wait(tid)?;
        let later =
            self.samples(tid).map(|(sample, _)| sample).filter(|it| it.times.end > wait.start_ns);
        later.map(|it| (it.is_blocked(), &it.stack)).all(|it| it == (true, stack)).then_some(wait)
    }

    fn waits_for(&self, what: &str) -> Option<&Note> {
        self.wait().filter(|wait| wait.text(incident::WAITS_FOR).is_some_and(|it| &**it == what))
    }

    fn stopped(&self) -> Option<Explanation> {
        (self.inside() == Some(Inside::Stopped)).then_some(())?;
        let at = self.place();
        if let Some(wait) = self.waits_for(incident::DEBUGGER) {
            let who = wait.other_process().unwrap_or_default();
            return Some(self.explanation(
                FailureKind::Debugger,
                format!("is held by the debugger {who} at {at}"),
                "detach that debugger, or let it continue",
            ));
        }
        let stop = self
            .events
            .notes(self.process.id)
            .rfind(|it| it.signal().is_some_and(|it| STOPPING_SIGNALS.contains(&it)));
        let by = stop.and_then(|stop| {
            let sender = stop.other_process().unwrap_or("the kernel".into());
            Some(format!("{} from {sender}", words::signal(stop.signal()?)))
        });
        let by = by.unwrap_or("a signal, a debugger or the freezer".into());
        Some(self.explanation(
            FailureKind::Suspended,
            format!("is stopped by {by} at {at}"),
            format!("resume it: kill -CONT {}", self.process.pid),
        ))
    }

    fn debugger(&self) -> Option<Explanation> {
        let is_debuggers = |frame: &Frame| {
            frame.file.as_deref().is_some_and(|file| DEBUGGERS.iter().any(|it| file.contains(it)))
        };
        self.stack
            .as_ref()?
            .iter()
            .take_while(|frame| !frame.is_users())
            .any(is_debuggers)
            .then_some(())?;
        let what = format!("is in a Python debugger at {}", line(self.stack.as_deref()));
        Some(self.explanation(
            FailureKind::Debugger,
            what,
            "remove that breakpoint, or use torch.distributed.breakpoint()",
        ))
    }

    /// An exception has ended its work, and it does not get through its exit.
    fn exiting(&self) -> Option<Explanation> {
        let raised = self
            .events
            .notes(self.process.id)
            .find(|it| &*it.name == incident::UNCAUGHT_EXCEPTION)?;
        let explanation = death::explain_exception(raised);
        Some(Explanation {
            what: format!("{}, but has not exited", explanation.what),
            ..explanation
        })
    }

    fn lock(&self) -> Option<Explanation> {
        let is_lock_wait = |event: &Evidence| {
            event.times.end >= self.stall.window.end && event.is(Role::LockWait)
                || event.inside() == Some(Inside::LockWait)
        };
        let mut holders: BTreeMap<u32, Option<u32>> = BTreeMap::new();
        for (wait, _) in self.events_in(&self.stall.window).filter(|(event, _)| is_lock_wait(event))
        {
            let holder = holders.entry(wait.tid).or_default();
            *holder = holder.or(wait.holder_tid);
        }
        // A wait whose beginning was not seen has no span.
        for (&tid, holder) in holders.iter_mut().filter(|(_, holder)| holder.is_none()) {
            let wait = self.wait_of(tid, &self.stack_of(tid));
            *holder = wait.and_then(|it| it.number(arg::HOLDER_TID)?.try_into().ok());
        }
        (holders.contains_key(&self.tid) && !self.stack.as_ref().is_some_and(waits_on_queue))
            .then_some(())?;
        let what = format!("is waiting for a lock at {}", self.place());

        let threads = self
            .events_in(&self.stall.window)
            .filter(|(it, _)| it.is_sample())
            .map(|(it, _)| it.tid)
            .unique();
        let could_release = |&tid: &u32| {
            tid != self.tid && self.stack_of(tid).is_some_and(|it| it.iter().any(Frame::is_users))
        };
        let others = threads.filter(could_release).collect_vec();
        if self.waits_for(incident::FUTEX_IN_FORK).is_some() && others.is_empty() {
            let advice = "start workers with multiprocessing_context=\"spawn\", or make that lock anew with os.register_at_fork()";
            let evidence = "it is a fork with no other thread that could release that lock, so the lock was held when it was forked";
            return Some(
                self.explanation(FailureKind::ForkedLock, what, advice).with([evidence.into()]),
            );
        }
        let at = |&tid: &u32| {
            format!(
                "{} at {}",
                self.job.thread_name(self.process.id, tid),
                place(self.stack_of(tid).as_ref())
            )
        };
        let in_order = "take locks in the same order on every thread";
        let (evidence, advice) = match follow(&holders, self.tid) {
            (chain, true) => (
                Some(format!("a lock cycle: {}", chain.iter().map(at).join(" waits for "))),
                in_order,
            ),
            (chain, false) if chain.len() > 1 => (
                Some(format!("a chain of locks: {}", chain.iter().map(at).join(" waits for "))),
                "see why the last of those threads does not release its lock",
            ),
            _ if holders.len() > 1 => (
                Some(format!(
                    "likely a lock cycle, though no owner is known: {}",
                    holders.keys().map(at).join(" and ")
                )),
                in_order,
            ),
            _ => {
                let listed = others.iter().take(LISTED_WORKERS).map(at).join(", or ");
                (
                    (!others.is_empty())
                        .then(|| format!("its owner is not known, and may be {listed}")),
                    "see which thread should release that lock",
                )
            }
        };
        Some(self.explanation(FailureKind::Lock, what, advice).with(evidence))
    }

    fn descriptor(&self) -> Option<Explanation> {
        let (wait, at) = (
            self.wait().filter(|_| !self.stack.as_ref().is_some_and(waits_on_queue))?,
            self.place(),
        );
        let writes = wait.arg(incident::WRITES).is_some();
        let (kind, what, advice) = match &**wait.text(incident::WAITS_FOR)? {
            incident::PIPE => {
                let stream = wait
                    .number(incident::DESCRIPTOR)
                    .and_then(|it| STANDARD_STREAMS.get(it as usize));
                let pipe = stream.map_or("a pipe".into(), |stream| format!("its {stream}, a pipe"));
                let other = wait.other_process().unwrap_or("the process at its other end".into());
                match writes {
                    true => (
                        FailureKind::Pipe,
                        format!("is blocked writing to {pipe} that {other} does not read"),
                        "have that process read the pipe, or send the output to a file",
                    ),
                    false => (
                        FailureKind::Pipe,
                        format!("is blocked reading {pipe} that {other} does not write to"),
                        "see why that process does not answer",
                    ),
                }
            }
            incident::SOCKET => {
                let peer = wait.text(incident::ADDRESS).map_or("its peer", |it| it);
                (
                    FailureKind::Socket,
                    format!("is blocked on a socket, waiting for {peer}"),
                    "see why that peer does not answer, and give the call a timeout",
                )
            }
            incident::FILE => {
                let path =
                    wait.text(arg::PATH).map(|path| format!(" on {path}")).unwrap_or_default();
                let mount = wait
                    .text(incident::MOUNT)
                    .map(|mount| format!(", under the mount {mount}"))
                    .unwrap_or_default();
                (
                    FailureKind::BlockedIo,
                    format!("is blocked in I/O{path}{mount}"),
                    "see whether that file system answers, and who else has the file open or locked",
                )
            }
            _ => return None,
        };
        Some(self.explanation(kind, format!("{what}, at {at}"), advice))
    }

    fn polling(&self) -> Option<Explanation> {
        (!self.stack.as_ref().is_some_and(waits_on_queue)).then_some(())?;
        let calls = self
            .events_in(&self.stall.times)
            .map(|(call, _)| call)
            .filter(|it| it.tid == self.tid && it.is_poll());
        let (path, count) = calls
            .filter_map(|it| it.detail.as_ref())
            .counts()
            .into_iter()
            .max_by_key(|&(path, count)| (count, path))?;
        let what = format!("is polling for {path} at {}", self.place());
        (count >= MIN_POLLS).then(|| {
            self.explanation(
                FailureKind::Polling,
                what,
                "see who should write that file, and whether this node can see it",
            )
        })
    }

    /// It waits for a batch, from a worker or a thread that is dead or stuck.
    fn worker(&self) -> Option<Explanation> {
        self.stack.as_ref().is_some_and(waits_on_queue).then_some(())?;
        let workers =
            self.job.processes.values().filter(|it| it.lead == self.process.id && it.id != it.lead);
        let is_lately_dead = |it: &&Process| {
            death::has_crashed(it)
                && it.exit_ns >= Some(self.stall.times.start.saturating_sub(PREFETCH_NS))
        };
        let waits = format!("waits at {} for", line(self.stack.as_deref()));
        if let Some(dead) = workers.clone().find(is_lately_dead) {
            let death = death::explain_end(self.job, dead, self.events);
            return Some(Explanation {
                kind: FailureKind::Worker,
                what: format!("{waits} its worker (pid {}), which {}", dead.pid, death.what),
                ..death
            });
        }
        let of_workers = workers.map(|process| (process, process.pid));
        let samples = self.events_in(&self.stall.window).filter(|(it, _)| it.is_sample());
        let own = samples.map(|(it, _)| it.tid).unique().map(|tid| (self.process, tid));
        // A helper such as the resource tracker is always asleep, in none of the job's own work.
        let is_of_job = |frame: &Frame| {
            frame.is_users() || frame.file.as_deref().is_some_and(|it| it.ends_with(FETCHER))
        };
        let mut stuck = of_workers.chain(own).filter_map(|(process, tid)| {
            let thread = Thread { process, tid, stack: None, ..*self };
            let stack = thread
                .stack_of(tid)
                .filter(|it| !waits_on_queue(it) && it.iter().any(is_of_job))?;
            Some(Thread { stack: Some(stack), ..thread })
        });
        let name = |other: &Thread<'_>| match other.process.id == self.process.id {
            true => format!("its {}", self.job.thread_name(self.process.id, other.tid)),
            false => format!("its worker (pid {})", other.process.pid),
        };
        let first = stuck.next()?;
        let cause = first.cause().unwrap_or_else(|| {
            let advice = format!("see why it does not get past {}", line(first.stack.as_deref()));
            first.explanation(FailureKind::Worker, format!("is at {}", first.place()), advice)
        });
        let more =
            stuck.take(LISTED_WORKERS).map(|it| format!("{} is at {}", name(&it), it.place()));
        Some(
            Explanation {
                what: format!("{waits} {}, which {}", name(&first), cause.what),
                ..cause
            }
            .with(more),
        )
    }
}

/// From `tid` through each lock's holder, and whether that came back to a thread on the way.
fn follow(holders: &BTreeMap<u32, Option<u32>>, tid: u32) -> (Vec<u32>, bool) {
    let mut chain = vec![tid];
    while let Some(&Some(holder)) = holders.get(&chain[chain.len() - 1]) {
        let is_cycle = chain.contains(&holder);
        chain.push(holder);
        if is_cycle {
            return (chain, true);
        }
    }
    (chain, false)
}
