//! The events of a rank and its workers, cut down to what the rules go by.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use derive_more::Deref;
use systrace_recording::{
    End, Event, Frame, Inside, Kind, Language, Role, Stack, Value, arg,
    flight_recorder::{self, Entry, FLIGHT_RECORDER},
    incident,
};

use crate::{Wait, catalog::Labeller, lines::ShortStacks};

/// Shorter waits are many, and add up to little.
const SHORTEST_WAIT_NS: u64 = 200_000;
/// The most that is kept of incidents, of long waits, and of the events of a snapshot.
const MAX_NOTES: usize = 4096;
/// What a thread waits for shows in this many of its innermost frames.
const WAIT_FRAMES: usize = 24;
/// Part of the path of every installed Python package.
const PACKAGES: &str = "-packages/";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EvidenceKind {
    Span(Role, End),
    Sample { is_blocked: bool, inside: Option<Inside>, period_ns: u64 },
}

/// A span, or some samples in a row.
#[derive(Clone, Debug)]
pub struct Evidence {
    pub process: u32,
    pub tid: u32,
    pub times: Range<u64>,
    pub kind: EvidenceKind,
    pub name: Arc<str>,
    pub stack: Option<Stack>,
    /// For a wait: the thread that had the GIL, the lock or the CPU.
    pub holder_tid: Option<u32>,
    pub holder_stack: Option<Stack>,
    pub neighbour_pid: Option<u32>,
    pub generation: Option<u8>,
    pub is_throttled: bool,
    /// For a sample: it is in an installed package's native code, such as a matrix product.
    pub is_in_extension: bool,
    /// For a blocked sample: what its frames show it to wait for.
    pub wait: Option<Wait>,
    /// The file, the neighbour's name, or the native function that a sample is blocked in.
    pub detail: Option<Arc<str>>,
    pub collective: Option<Box<Collective>>,
}

/// The arguments of a collective, as far as they are known.
#[derive(Clone, Debug)]
pub struct Collective {
    pub group: Option<Arc<str>>,
    pub group_size: Option<u64>,
    /// Its number, if that and the group's name are the same on all ranks.
    pub seq: Option<u64>,
    pub count: Option<u64>,
    pub dtype: Option<Arc<str>>,
    pub is_transfer: bool,
}

/// A rare instant, which is kept whole: a signal, an exception, a long wait or a failed allocation.
#[derive(Clone, Debug, Deref)]
pub struct Note {
    #[deref]
    event: Event,
    /// Its Python frames, or else its innermost native ones.
    pub lines: Option<Stack>,
}

#[derive(Clone, Debug, Default)]
pub struct EvidenceSet {
    ended: VecDeque<Evidence>,
    /// Those that have ended. The many samples of a long hang must not push them out.
    collectives: VecDeque<Evidence>,
    in_flight: Vec<Evidence>,
    notes: VecDeque<Note>,
    /// The latest of each thread.
    long_waits: BTreeMap<u32, Note>,
    /// The latest of the Flight Recorder of each process.
    snapshots: BTreeMap<u32, Vec<Event>>,
    stacks: ShortStacks,
    labeller: Labeller,
}

impl Evidence {
    pub fn is(&self, wanted: Role) -> bool {
        matches!(self.kind, EvidenceKind::Span(role, _) if role == wanted)
    }

    pub fn is_sample(&self) -> bool {
        matches!(self.kind, EvidenceKind::Sample { .. })
    }

    pub fn is_blocked(&self) -> bool {
        matches!(self.kind, EvidenceKind::Sample { is_blocked: true, .. })
    }

    /// Whether it is a sample of a thread that runs an installed package's code.
    pub fn is_running_package(&self) -> bool {
        let file = self.stack.as_ref().and_then(|stack| stack[0].file.as_deref());
        !self.is_blocked() && (self.is_in_extension || file.is_some_and(|it| it.contains(PACKAGES)))
    }

    pub fn inside(&self) -> Option<Inside> {
        if let EvidenceKind::Sample { inside, .. } = self.kind { inside } else { None }
    }

    pub fn period_ns(&self) -> Option<u64> {
        if let EvidenceKind::Sample { period_ns, .. } = self.kind { Some(period_ns) } else { None }
    }

    /// Whether it is a file call that only asks whether a file is there.
    pub fn is_poll(&self) -> bool {
        self.is(Role::Io) && (self.name.contains("stat") || self.name.contains("access"))
    }

    pub fn is_open(&self) -> bool {
        matches!(self.kind, EvidenceKind::Span(_, End::Open))
    }

    /// How much of it lies in `times`, which are in order and do not overlap. A sample is wholly
    /// where it was taken, or a short span would get the samples from before it.
    pub fn ns_in(&self, times: &[Range<u64>]) -> u64 {
        let Range { start, end } = self.times;
        let grain_ns = self.period_ns().unwrap_or(1);
        let grains_before = |time_ns: u64| (time_ns.clamp(start, end) - start).div_ceil(grain_ns);
        let later = &times[times.partition_point(|range| range.end <= start)..];
        let touched = later.iter().take_while(|range| range.start < end);
        let grains =
            touched.map(|it| grains_before(it.end).saturating_sub(grains_before(it.start)));
        grains.sum::<u64>().saturating_mul(grain_ns)
    }
}

impl Note {
    pub fn signal(&self) -> Option<u32> {
        self.number(incident::NUMBER)?.try_into().ok()
    }

    /// The name of its Python exception, without its module.
    pub fn exception(&self) -> Option<&str> {
        self.text(incident::TYPE).filter(|_| self.signal().is_none())?.rsplit('.').next()
    }

    /// Such as `bash (pid 7)`: a signal's sender, a debugger, or the other end of a pipe.
    pub fn other_process(&self) -> Option<String> {
        let name = self.text(incident::OTHER_NAME).map_or("a process", |it| it);
        Some(match self.number(incident::OTHER_PID)? {
            0 => format!("{name}, from outside the container"),
            pid => format!("{name} (pid {pid})"),
        })
    }
}

impl Collective {
    fn of(event: &Event) -> Self {
        let own =
            || Some(format!("{}{}", arg::LOCAL_GROUP, event.number(arg::COMMUNICATOR)?).into());
        Self {
            group: event.text(arg::GROUP).cloned().or_else(own),
            group_size: event.number(arg::GROUP_SIZE),
            seq: event.number(arg::SEQ).filter(|_| !event.estimated),
            count: event.number(arg::COUNT),
            dtype: event.text(arg::DTYPE).cloned(),
            is_transfer: event.arg(arg::PEER).is_some(),
        }
    }
}

impl EvidenceSet {
    pub fn iter(&self) -> impl Iterator<Item = &Evidence> + Clone {
        self.ended.iter().chain(&self.collectives).chain(&self.in_flight)
    }

    /// The item at a position of [`Self::iter`].
    pub fn get(&self, position: usize) -> Option<&Evidence> {
        self.iter().nth(position)
    }

    /// The signals, exceptions and failed allocations of a process.
    pub fn notes(&self, process: u32) -> impl DoubleEndedIterator<Item = &Note> + Clone {
        self.notes.iter().filter(move |note| note.process == process)
    }

    pub fn long_wait(&self, tid: u32) -> Option<&Note> {
        self.long_waits.get(&tid)
    }

    /// The time and the entries of a process's last snapshot.
    pub fn snapshot(&self, process: u32) -> Option<(u64, Vec<Entry>)> {
        Entry::last_snapshot(self.snapshots.get(&process)?.iter())
    }

    pub fn add(&mut self, event: &Event) {
        if let Kind::Instant { size } = event.kind {
            return self.add_instant(event, size.is_some());
        }
        match self.cut_down(event) {
            Some(evidence) if evidence.is_open() => self.in_flight.push(evidence),
            Some(evidence) if evidence.is(Role::Collective) => self.collectives.push_back(evidence),
            evidence => self.ended.extend(evidence),
        }
    }

    fn add_instant(&mut self, event: &Event, is_allocation: bool) {
        let mut note = || Note {
            lines: self.stacks.intern(event.stack.as_deref().unwrap_or_default()),
            event: event.clone(),
        };
        match &*event.name {
            incident::LONG_WAIT => {
                let note = note();
                self.long_waits.insert(event.tid, note);
            }
            name if is_allocation || incident::FAILURES.contains(&name) => {
                let note = note();
                self.notes.push_back(note);
            }
            FLIGHT_RECORDER => drop(self.snapshots.insert(event.process, vec![event.clone()])),
            _ if flight_recorder::is_in_snapshot(event) => {
                let events =
                    self.snapshots.get_mut(&event.process).filter(|it| it.len() < MAX_NOTES);
                events.into_iter().for_each(|events| events.push(event.clone()));
            }
            _ => {}
        }
        self.notes.drain(..self.notes.len().saturating_sub(MAX_NOTES));
    }

    /// Forgets what is in flight, and all but the last `count` of the rest.
    pub fn forget(&mut self, count: usize) {
        self.in_flight.clear();
        self.ended.drain(..self.ended.len().saturating_sub(count));
        self.collectives.drain(..self.collectives.len().saturating_sub(count / 2));
        self.notes.drain(..self.notes.len().saturating_sub(count / 32));
        while self.long_waits.len() > MAX_NOTES {
            self.long_waits.pop_last();
        }
        while self.snapshots.len() > count / 512 {
            self.snapshots.pop_last();
        }
        self.stacks.forget_unused(count / 8);
    }

    fn cut_down(&mut self, event: &Event) -> Option<Evidence> {
        let (kind, end_ns) = kind_of(event)?;
        let frames = event.stack.as_deref().unwrap_or_default();
        let inner = frames.iter().take_while(|frame| frame.lang != Language::Python);
        let native = inner.filter(|it| it.lang == Language::Native);
        let blocked_in = || native.clone().find_map(|it| it.function.as_ref());
        let is_installed =
            |it: &Frame| it.module.as_deref().is_some_and(|it| it.contains(PACKAGES));
        let detail = match kind {
            EvidenceKind::Sample { is_blocked, .. } => is_blocked.then(blocked_in).flatten(),
            EvidenceKind::Span(..) => [arg::PATH, arg::NEIGHBOUR_PROCESS, arg::NEIGHBOUR_THREAD]
                .into_iter()
                .find_map(|name| event.text(name)),
        };
        let is_users_wait =
            matches!(kind, EvidenceKind::Sample { is_blocked: true, inside: None, .. })
                && frames.iter().any(Frame::is_users);
        let id = |name| u32::try_from(event.number(name)?).ok();
        Some(Evidence {
            process: event.process,
            tid: event.tid,
            times: event.start_ns..end_ns,
            kind,
            name: event.name.clone(),
            stack: self.stacks.intern(frames),
            holder_tid: id(arg::HOLDER_TID).or_else(|| id(arg::NEIGHBOUR_TID)),
            holder_stack: match event.arg(arg::HOLDER_STACK) {
                Some(Value::Stack(stack)) => self.stacks.intern(stack),
                _ => None,
            },
            neighbour_pid: id(arg::NEIGHBOUR_PID),
            generation: event.number(arg::GENERATION).map(|generation| generation as u8),
            is_throttled: event.arg(arg::THROTTLED).is_some(),
            is_in_extension: matches!(kind, EvidenceKind::Sample { .. })
                && native.clone().any(is_installed),
            wait: is_users_wait
                .then(|| self.labeller.of_stack(frames.iter().take(WAIT_FRAMES)).wait)
                .flatten(),
            detail: detail.cloned(),
            collective: (event.role() == Some(Role::Collective))
                .then(|| Collective::of(event).into()),
        })
    }
}

/// The event's kind and end. `None` if no rule has a use for the event.
fn kind_of(event: &Event) -> Option<(EvidenceKind, u64)> {
    if let Some(sample) = event.as_sample() {
        let inside = event.inside();
        let end_ns = event.start_ns.saturating_add(sample.count.saturating_mul(sample.period_ns));
        let (is_blocked, period_ns) = (sample.is_blocked, sample.period_ns.max(1));
        return Some((EvidenceKind::Sample { is_blocked, inside, period_ns }, end_ns));
    }
    let Kind::Span { role, end_ns, end } = event.kind else { return None };
    (!event.is_on_device()).then_some(())?;
    let end_ns = end_ns.or((end == End::Open).then_some(u64::MAX))?;
    let is_wanted = match role {
        Role::Data | Role::Forward | Role::Backward | Role::Optimizer => true,
        Role::Collective | Role::PeerWait | Role::DeviceWait => true,
        Role::Gc | Role::GilWait | Role::LockWait | Role::Io | Role::Paging | Role::RunQueue => {
            end_ns.saturating_sub(event.start_ns) >= SHORTEST_WAIT_NS
                || matches!(role, Role::Io | Role::Paging)
        }
        Role::OffCpu => end == End::Open,
        _ => false,
    };
    is_wanted.then_some((EvidenceKind::Span(role, end), end_ns))
}
