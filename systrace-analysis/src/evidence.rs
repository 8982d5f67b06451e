//! The events of a rank and its workers, cut down to what the rules go by.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use foldhash::HashSet;
use systrace_recording::{End, Event, Frame, Inside, Kind, Language, Role, Stack, Value, arg};

/// Shorter waits are many, and add up to little.
const SHORTEST_WAIT_NS: u64 = 200_000;
/// This many frames are kept of a stack that has no Python frames.
const NATIVE_FRAMES: usize = 12;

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
    /// The file, the neighbour's name, or the native function that a sample is blocked in.
    pub detail: Option<Arc<str>>,
}

#[derive(Clone, Debug, Default)]
pub struct EvidenceSet {
    ended: VecDeque<Evidence>,
    in_flight: Vec<Evidence>,
    stacks: HashSet<Stack>,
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

    pub fn inside(&self) -> Option<Inside> {
        if let EvidenceKind::Sample { inside, .. } = self.kind { inside } else { None }
    }

    pub fn period_ns(&self) -> Option<u64> {
        if let EvidenceKind::Sample { period_ns, .. } = self.kind { Some(period_ns) } else { None }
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

impl EvidenceSet {
    pub fn iter(&self) -> impl Iterator<Item = &Evidence> + Clone {
        self.ended.iter().chain(&self.in_flight)
    }

    /// The item at a position of [`Self::iter`].
    pub fn get(&self, position: usize) -> Option<&Evidence> {
        self.ended.get(position).or_else(|| self.in_flight.get(position - self.ended.len()))
    }

    pub fn add(&mut self, event: &Event) {
        let Some(evidence) = self.cut_down(event) else { return };
        if evidence.is_open() {
            self.in_flight.push(evidence)
        } else {
            self.ended.push_back(evidence)
        }
    }

    /// Forgets what is in flight, and all but the last `count` of the rest.
    pub fn forget(&mut self, count: usize) {
        self.in_flight.clear();
        self.ended.drain(..self.ended.len().saturating_sub(count));
        if self.stacks.len() > count / 8 {
            self.stacks.retain(|stack| Arc::strong_count(stack) > 1);
        }
    }

    fn cut_down(&mut self, event: &Event) -> Option<Evidence> {
        let (kind, end_ns) = kind_of(event)?;
        let frames = event.stack.as_deref().unwrap_or_default();
        let blocked_in = || {
            let inner = frames.iter().take_while(|frame| frame.lang != Language::Python);
            inner.filter(|it| it.lang == Language::Native).find_map(|it| it.function.as_ref())
        };
        let detail = match kind {
            EvidenceKind::Sample { is_blocked, .. } => is_blocked.then(blocked_in).flatten(),
            EvidenceKind::Span(..) => [arg::PATH, arg::NEIGHBOUR_PROCESS, arg::NEIGHBOUR_THREAD]
                .into_iter()
                .find_map(|name| event.text(name)),
        };
        let id = |name| u32::try_from(event.number(name)?).ok();
        Some(Evidence {
            process: event.process,
            tid: event.tid,
            times: event.start_ns..end_ns,
            kind,
            name: event.name.clone(),
            stack: self.intern(frames),
            holder_tid: id(arg::HOLDER_TID).or_else(|| id(arg::NEIGHBOUR_TID)),
            holder_stack: match event.arg(arg::HOLDER_STACK) {
                Some(Value::Stack(stack)) => self.intern(stack),
                _ => None,
            },
            neighbour_pid: id(arg::NEIGHBOUR_PID),
            generation: event.number(arg::GENERATION).map(|generation| generation as u8),
            is_throttled: event.arg(arg::THROTTLED).is_some(),
            detail: detail.cloned(),
        })
    }

    fn intern(&mut self, stack: &[Frame]) -> Option<Stack> {
        // The frames outside a forked child's start are those of its parent.
        let is_start = |frame: &&Frame| {
            frame.file.as_deref().is_some_and(|it| it.ends_with("/multiprocessing/popen_fork.py"))
        };
        let of = |lang| stack.iter().filter(move |frame| frame.lang == lang);
        let mut frames: Vec<_> =
            of(Language::Python).take_while(|it| !is_start(it)).cloned().collect();
        if frames.is_empty() {
            frames.extend(of(Language::Native).take(NATIVE_FRAMES).cloned());
            // Where in a function it happens to be would make each stack a new one.
            frames.iter_mut().for_each(|frame| frame.offset = None);
        }
        (!frames.is_empty()).then_some(())?;
        self.stacks.get(&*frames).cloned().or_else(|| {
            let stack = Stack::from(frames);
            self.stacks.insert(stack.clone());
            Some(stack)
        })
    }
}

/// The event's kind and end. `None` if no rule has a use for the event.
fn kind_of(event: &Event) -> Option<(EvidenceKind, u64)> {
    if let Some(sample) = event.as_sample() {
        let inside = event.text(arg::INSIDE).and_then(|name| Inside::named(name));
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
