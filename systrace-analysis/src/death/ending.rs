//! How one process came to its end: by a signal, an exception or an exit.

use std::{ptr, sync::Arc};

use itertools::Itertools as _;
use systrace_recording::{
    Frame, Kind, Language, Stack, incident,
    proto::{Process, process::Part},
    words,
};

use super::{ENDING_SIGNALS, SIGABRT, SIGHUP, SIGKILL, has_crashed, shortage};
use crate::{
    FailureKind,
    evidence::{Evidence, EvidenceSet, Note},
    explanation::Explanation,
    job_view::JobView,
    lines::{line, place},
};

/// The exceptions of one chain are printed within this time, and a handler raises a signal again.
const BURST_NS: u64 = 1_000_000_000;
/// Such exceptions say how a process was asked to end, or that another has failed.
const NOT_ERRORS: [&str; 6] = [
    "SystemExit",
    "KeyboardInterrupt",
    "SignalException",
    "ChildFailedError",
    "ProcessRaisedException",
    "ProcessExitedException",
];
/// The libraries through which a process aborts itself.
const RUNTIMES: [&str; 4] = ["libc.so", "libpthread", "libstdc++", "libgcc_s"];
const GLOO_SIZE_CHECK: &str = "gloo::transport::tcp::Pair::prepareRead";
const LISTED_FRAMES: usize = 6;

/// Senders of signals by the start of their names, and what to make of each.
const SENDERS: [(&[&str], &str); 4] = [
    (&["slurm"], "Slurm sent it: `sacct` says whether for a time limit, a preemption or scancel"),
    (
        &["kubelet", "containerd", "runc", "crun", "crio", "conmon", "dockerd"],
        "the container's runtime sent it: see the pod's events for an eviction, a failed probe or a deletion",
    ),
    (
        &["systemd-oomd", "earlyoom", "oomd"],
        "that daemon kills when memory is short: give the job more",
    ),
    (&["systemd"], "systemd sent it: its unit was stopped, or the login that started it has ended"),
];

pub struct Ending<'a> {
    pub process: &'a Process,
    /// When it began.
    pub time_ns: u64,
    /// The signal, the exception or the call to exit, if that was recorded.
    pub note: Option<Note>,
    /// The exceptions that led to that one.
    chain: Vec<Note>,
    /// An allocation that failed just before.
    pub allocation: Option<Note>,
    last_sample: Option<Stack>,
}

impl<'a> Ending<'a> {
    /// An exception that it printed before `stepped_ns` is one that it got over.
    pub fn of<'n>(
        process: &'a Process,
        notes: impl DoubleEndedIterator<Item = &'n Note> + Clone,
        stepped_ns: u64,
    ) -> Self {
        let notes = notes.sorted_by_key(|it| it.start_ns).collect_vec();
        let named = |name: &'static str| notes.iter().copied().filter(move |it| &*it.name == name);
        let first_of_last_burst = |all: Vec<&'n Note>| {
            let last_ns = all.last()?.start_ns;
            all.into_iter().find(|it| it.start_ns + BURST_NS >= last_ns)
        };
        let is_error =
            |note: &&Note| note.exception().is_some_and(|it| !NOT_ERRORS[..2].contains(&it));
        let fatal = process.exit.and_then(|exit| exit.signal);
        let is_asked = |it: &&Note| {
            it.signal().is_some_and(|it| ENDING_SIGNALS.contains(&it))
                && it.start_ns + BURST_NS >= stepped_ns
        };
        let signal = [
            named(incident::SIGNAL).find(is_asked),
            first_of_last_burst(
                named(incident::SIGNAL).filter(|it| it.signal() == fatal).collect(),
            ),
        ];
        let printed = named(incident::PRINTED_EXCEPTION).filter(|it| {
            it.start_ns >= stepped_ns && fatal.is_none_or(|it| ENDING_SIGNALS.contains(&it))
        });
        let exception = (named(incident::UNCAUGHT_EXCEPTION).find(is_error))
            .or_else(|| named(incident::EXIT_CALL).find(is_error))
            .or_else(|| first_of_last_burst(printed.clone().filter(is_error).collect()));
        let exit_call = named(incident::EXIT_CALL).next().filter(|_| fatal.is_none());
        let note = signal
            .into_iter()
            .chain([exception])
            .flatten()
            .min_by_key(|it| it.start_ns)
            .or(exit_call);

        let time_ns = note.map(|it| it.start_ns).or(process.exit_ns).unwrap_or(u64::MAX);
        let is_near = |it: &&Note| it.start_ns.abs_diff(time_ns) <= BURST_NS;
        let is_other = |it: &&Note| {
            note.is_some_and(|note| {
                note.exception().is_some()
                    && (it.exception(), &it.lines) != (note.exception(), &note.lines)
            })
        };
        let is_allocation = |it: &&Note| {
            matches!(it.kind, Kind::Instant { size: Some(_) }) && it.start_ns <= time_ns
        };
        Self {
            process,
            time_ns,
            note: note.cloned(),
            chain: printed
                .filter(is_near)
                .filter(is_other)
                .unique_by(|it| it.exception())
                .cloned()
                .collect(),
            allocation: notes.iter().copied().filter(is_near).rfind(is_allocation).cloned(),
            last_sample: None,
        }
    }

    pub fn with_last_sample(self, job: &JobView<'_>, events: &EvidenceSet) -> Self {
        let tid = job.thread_of(self.process);
        let is_its = |event: &&Evidence| {
            let is_users = event.stack.as_ref().is_some_and(|it| it.iter().any(Frame::is_users));
            event.tid == tid && event.is_sample() && is_users && event.times.start <= self.time_ns
        };
        let last = events.iter().filter(is_its).max_by_key(|event| event.times.end);
        Self { last_sample: last.and_then(|event| event.stack.clone()), ..self }
    }

    pub fn has_note(&self) -> bool {
        self.note.is_some()
    }

    pub fn signal(&self) -> Option<u32> {
        self.note.as_ref().map_or_else(|| self.process.exit?.signal, Note::signal)
    }

    pub fn exception(&self) -> Option<&str> {
        self.note.as_ref()?.exception()
    }

    /// Whether gloo has aborted it for a message that was longer than its tensor.
    pub fn was_sent_too_much(&self) -> bool {
        let is_reading = |frame: &Frame| {
            frame.function.as_deref().is_some_and(|it| it.starts_with(GLOO_SIZE_CHECK))
        };
        let mut frames = self.note.iter().flat_map(|it| it.stack.as_deref()).flatten();
        self.signal() == Some(SIGABRT) && frames.any(is_reading)
    }

    pub fn sender_name(&self) -> Option<&Arc<str>> {
        self.note.as_ref()?.text(incident::OTHER_NAME)
    }

    /// The launcher or shell of the job that sent its signal. A `kill` that one started is none.
    pub fn sender<'j>(&self, job: &JobView<'j>) -> Option<&'j Process> {
        let pid = self.note.as_ref()?.number(incident::OTHER_PID)?;
        job.processes.values().find(|it| {
            let is_older = it.start_ns <= self.process.start_ns
                && it.id != self.process.id
                && it.exit_ns.is_none_or(|ns| ns + BURST_NS >= self.time_ns);
            u64::from(it.pid) == pid
                && it.part() == Part::Other
                && is_older
                && ptr::eq(job.home(it.id).0, job.home(self.process.id).0)
        })
    }

    /// Whether one of the traced processes, other than a passing `kill`, has sent its signal.
    pub fn is_asked_by_the_job(&self, job: &JobView<'_>) -> bool {
        let pid = self.note.as_ref().and_then(|note| note.number(incident::OTHER_PID));
        let is_sender = |it: &Process| {
            Some(it.pid.into()) == pid
                && it.id != self.process.id
                && it.start_ns <= self.process.start_ns
        };
        job.processes.values().any(is_sender)
    }

    pub fn is_launchers_own_error(&self) -> bool {
        self.exception().is_some_and(|it| !NOT_ERRORS.contains(&it))
    }

    /// Whether it may be how a rank tells of its worker's end. That is raised wherever the rank is.
    pub fn is_about_a_worker(&self) -> bool {
        self.exception().is_some() || !self.has_note() && self.signal().is_none()
    }

    /// Whether this end of a worker is what its rank, whose end is `later`, has raised or died of.
    pub fn has_led_to(&self, later: &Self) -> bool {
        let innermost = later.note.as_ref().and_then(|it| it.lines.as_ref()?.first());
        let is_passed_on = innermost.is_some_and(|it| !it.is_users());
        let is_reraised = self.exception().is_some()
            && (self.exception() == later.exception() || later.exception() == Some("RuntimeError"));
        // A command that a rank runs may fail every time.
        let is_killed = has_crashed(self.process) && self.signal().is_some();
        self.time_ns <= later.time_ns
            && (is_killed && (is_passed_on || !later.has_note()) || is_reraised && is_passed_on)
    }

    /// Its `what` begins with a verb.
    pub fn explain(&self, job: &JobView<'_>) -> Explanation {
        let exit = self.process.exit.unwrap_or_default();
        let explanation = match (&self.note, self.signal()) {
            _ if exit.oom_killed => {
                return shortage::of_memory(job, self).with(self.where_last_seen());
            }
            (_, Some(number)) => self.explain_signal(number),
            (Some(note), _) if note.exception().is_some() => {
                let earlier = self
                    .chain
                    .iter()
                    .map(|it| format!("printed with it: it {}", explain_exception(it).what));
                explain_exception(note).with(earlier)
            }
            (Some(note), _) => {
                let what = format!("{exit}, by a call at {}", place(note.lines.as_ref()));
                Explanation::new(FailureKind::Exit, what, "see what leads to that call")
                    .at(note.lines.as_ref())
            }
            (None, _) => Explanation::new(
                FailureKind::Exit,
                exit.to_string(),
                "read the end of that rank's log, and not the other ranks'",
            )
            .with(self.where_last_seen()),
        };
        shortage::add_cause(job, self, explanation)
    }

    fn explain_signal(&self, number: u32) -> Explanation {
        let (signal, exit) = (words::signal(number), self.process.exit.unwrap_or_default());
        let what =
            if exit.signal == Some(number) { exit.to_string() } else { format!("got {signal}") };
        let sender = self
            .note
            .as_ref()
            .filter(|it| it.number(incident::OTHER_PID) != Some(self.process.pid.into()));
        let sender = sender.and_then(Note::other_process);
        if sender.is_some() || number == SIGKILL || ENDING_SIGNALS.contains(&number) {
            let name = self.sender_name().map_or("", |it| it);
            let known =
                SENDERS.iter().find(|(names, _)| names.iter().any(|it| name.starts_with(it)));
            let advice = match known {
                Some((_, advice)) => advice,
                None if number == SIGHUP => {
                    "that comes when a login or its terminal ends: start the job with setsid, in tmux or under a scheduler"
                }
                None if sender.is_some() => "see why that process sent it",
                None => "find who sent that: a scheduler, an eviction, or a user",
            };
            let from = sender.map(|sender| format!(", sent by {sender}")).unwrap_or_default();
            return Explanation::new(FailureKind::Killed, what + &from, advice)
                .with(self.where_last_seen());
        }
        let Some(note) = self.note.as_ref().filter(|it| it.stack.is_some()) else {
            let advice = "read the end of that rank's log, and not the other ranks'";
            return Explanation::new(FailureKind::FatalSignal, what, advice)
                .with(self.where_last_seen());
        };
        let frames = note.stack.iter().flat_map(|stack| stack.iter());
        let native = frames
            .take_while(|it| it.lang != Language::Python)
            .filter(|it| it.lang == Language::Native);
        let is_raising = |frame: &&Frame| {
            frame.module.as_deref().is_some_and(|path| {
                RUNTIMES.iter().any(|it| words::file_name(path).starts_with(it))
            })
        };
        // After a fault the innermost frame is the one at fault, even in the C library.
        let native = native
            .skip_while(|it| number == SIGABRT && is_raising(it))
            .take(LISTED_FRAMES)
            .collect_vec();
        let lines = note.lines.as_ref().filter(|it| it[0].lang == Language::Python);
        let at = match (lines, native.first()) {
            (None, Some(frame)) => format!("{}, in a thread that runs no Python", frame.brief()),
            _ => place(lines),
        };
        let native = native.into_iter().map(Frame::brief).join(" < ");
        let explanation = match note.text(incident::TYPE) {
            Some(name) => Explanation::new(
                FailureKind::CxxException,
                format!("{what} for an uncaught {name}, at {at}"),
                "the exception's message is at the end of that rank's log",
            ),
            None => Explanation::new(
                FailureKind::FatalSignal,
                format!("{what} at {at}"),
                "look at the native code that it was in, and at what that line passes to it",
            ),
        };
        explanation
            .at(note.lines.as_ref())
            .with((!native.is_empty()).then(|| format!("its native stack: {native}")))
            .with(self.where_last_seen().filter(|_| lines.is_none()))
    }

    fn where_last_seen(&self) -> Option<String> {
        let at = place(Some(self.last_sample.as_ref()?));
        Some(format!("its last sample, which need not be where it ended, is at {at}"))
    }
}

pub fn explain_exception(note: &Note) -> Explanation {
    let (name, lines) = (note.exception().unwrap_or_default(), note.lines.as_ref());
    let message = note.text(incident::MESSAGE).map(|text| format!(" ({text:?})"));
    let errno = note.number(incident::ERRNO).map(|number| format!(" (errno {number})"));
    let what =
        format!("raised {name}{} at {}", message.or(errno).unwrap_or_default(), place(lines));
    let frames = words::from_own_line(lines.map_or(&[], |it| it));
    let callers = frames.iter().take(LISTED_FRAMES).map(Frame::brief).join(" < ");
    let advice = format!(
        "fix {}. The exception's message is in that rank's log",
        line(lines.map(|it| &**it))
    );
    Explanation::new(FailureKind::Exception, what, advice)
        .at(lines)
        .with((frames.len() > 1).then(|| format!("its traceback: {callers}")))
}
